//! The invariants and scenarios of sandboxes with workspaces, a Service and a network policy, while they are paused,
//! idle, or moved off a node.
//!
//! A workspace is a PersistentVolumeClaim of one pod. Each sandbox is a tenant.

use std::{collections::BTreeSet, time::Duration};

use drover_cluster::ONLY_NODE;
use serde_json::{Value, json};

use super::{PodLoss, disrupt_pod, is_observed, live_pods, sorted, status_fields};
use crate::{
    Binary, Json, collasets,
    faults::{Edit, Invariant, NamespaceState, PARENT, Scenario, Step, Subject, Transition},
    fixtures,
    kinds::{DISRUPTION_BUDGET, NETWORK_POLICY, POD, POOL, PVC, SANDBOX, SERVICE},
    sandboxes::*,
};

const ACTIVE_AT_ANNOTATION: &str = "drover.dev/active-at";
const SERVICE_LABEL: &str = "drover.dev/service-of";
const CPU_REQUEST: &str = "/spec/containers/0/resources/requests/cpu";

pub(super) const SUBJECT: Subject = Subject {
    name: "workspace",
    binary: Binary::Sandbox,
    flags: &["--watch-nodes"],
    watched: &[SANDBOX, POOL, POD, PVC, NETWORK_POLICY],
    recorded: &[SERVICE, DISRUPTION_BUDGET],
    quiet_period: Duration::from_millis(700),
    invariants: &[
        Invariant {
            name: "a volume never reaches another tenant",
            holds: keeps_volumes_apart,
        },
        Invariant {
            name: "no volume that a sandbox has used is deleted before the sandbox",
            holds: |transition| {
                let claim = transition.deleted(PVC)?;
                let tenants = tenants(transition, claim.name());
                Some(
                    transition
                        .namespace
                        .live(SANDBOX)
                        .iter()
                        .all(|it| !tenants.contains(it.uid())),
                )
            },
        },
        Invariant {
            name: "no pod is without its network policy",
            holds: |transition| {
                let policies = transition.namespace.all(NETWORK_POLICY);
                let selects = |policy: &Value, pod: &Value| {
                    let mut labels = policy
                        .at("/spec/podSelector/matchLabels")
                        .as_object()
                        .into_iter()
                        .flatten();
                    labels.all(|(key, value)| value == pod.label(key))
                };
                Some(
                    transition
                        .namespace
                        .all(POD)
                        .iter()
                        .all(|pod| policies.iter().any(|it| selects(it, pod))),
                )
            },
        },
        Invariant {
            name: "a Service selects only the pods of its own sandbox",
            holds: |transition| {
                let (_, sandbox) = transition.updated(SANDBOX)?;
                let labels = pods_of(transition.namespace, sandbox)
                    .into_iter()
                    .map(|pod| pod.label(SERVICE_LABEL));
                Some(
                    labels
                        .filter(|it| !["", "withdrawn"].contains(it))
                        .all(|it| it == sandbox.uid()),
                )
            },
        },
    ],
    is_settled,
    state: |namespace| {
        let sandboxes = namespace
            .all(SANDBOX)
            .into_iter()
            .map(|it| status_fields(it, &["phase", "ready", "pause"]));
        let requests = sorted(
            namespace
                .all(POD)
                .into_iter()
                .map(|pod| pod.at(CPU_REQUEST).clone()),
        );
        let counts = [PVC, SERVICE, DISRUPTION_BUDGET].map(|kind| namespace.all(kind).len());
        json!([Value::from_iter(sandboxes), requests, counts])
    },
    side_effects: |_| Value::Null,
    scenarios,
    random_step: |rng| match rng.u8(..3) {
        0 => disrupt_pod(PodLoss::Deletion, rng.usize(..9), live_pods),
        _ => set_pause(rng.bool()),
    },
};

fn pod_fields() -> Value {
    let mut template = fixtures::idle_pod();
    template["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": "50m"}});
    json!({"template": template, "volumeClaimTemplates": collasets::pvc_templates("1Gi"), "network": {"egress": "None"}})
}

fn tenant(source: Value) -> Value {
    with_spec(
        fixtures::spec(json!({"pauseMode": "Volumes", "service": {"ports": [{"port": 80}]}})),
        source,
    )
}

fn set_pause(pause: bool) -> Step {
    Step::patch(SANDBOX, json!({"pause": pause}))
}

fn scenarios() -> Vec<Scenario> {
    let create = |replicas: usize| {
        Step::create(
            SANDBOX,
            with_spec(tenant(pod_fields()), json!({"replicas": replicas})),
        )
    };
    let delete =
        || Step::new("delete it", |_| vec![Edit::Delete(SANDBOX, PARENT.into())]).deleting_parent();
    let pooled = || tenant(json!({"poolRef": POOL_NAME}));
    let create_pooled = Step::new("create a pool and two sandboxes", move |_| {
        vec![
            Edit::Create(
                POOL,
                POOL_NAME.into(),
                with_spec(pool(0, 2, "Noop"), pod_fields()),
            ),
            Edit::Create(SANDBOX, PARENT.into(), pooled()),
            Edit::Create(SANDBOX, "y".into(), pooled()),
        ]
    });
    let replace_tenant = Step::new("replace the second sandbox", move |_| {
        vec![
            Edit::Delete(SANDBOX, "y".into()),
            Edit::Create(SANDBOX, "z".into(), pooled()),
        ]
    });
    let idle = |policy: Value| Step::patch(SANDBOX, json!({"idlePolicy": policy}));
    let touch = Step::new("touch it", |_| {
        vec![Edit::Patch(
            SANDBOX,
            PARENT.into(),
            json!({"metadata": {"annotations": {ACTIVE_AT_ANNOTATION: "now"}}}),
        )]
    });
    // The taint stays, and concerns only the sandboxes that should move. Their new pods come back to the same node.
    let drain = Step::new("drain the node", |_| {
        let taint = json!({"key": "ToBeDeletedByClusterAutoscaler", "effect": "PreferNoSchedule"});
        vec![
            Edit::PatchNode(ONLY_NODE, fixtures::spec(json!({"taints": [taint]}))),
            Edit::spec(SANDBOX, json!({"onNodeDrain": "Move"})),
        ]
    });
    let shrink = json!({"shrink": {"afterSeconds": 1, "requests": {"cpu": "5m"}}});
    [
        (
            "own",
            vec![create(2), set_pause(true), set_pause(false), delete()],
        ),
        (
            "pooled",
            vec![
                create_pooled,
                replace_tenant,
                set_pause(true),
                set_pause(false),
                delete(),
            ],
        ),
        (
            "idle",
            vec![
                create(1).without_faults(),
                idle(shrink),
                idle(json!({"pauseAfterSeconds": 1})),
                touch,
                idle(Value::Null),
            ],
        ),
        ("drain", vec![create(1).without_faults(), drain]),
    ]
    .map(|(name, steps)| Scenario {
        name: format!("workspace/{name}"),
        steps,
    })
    .into()
}

fn claim_of(pod: &Value) -> &str {
    let claims = pod
        .list("/spec/volumes")
        .iter()
        .map(|it| it.text("/persistentVolumeClaim/claimName"));
    claims.max().unwrap_or_default()
}

fn is_pod_of(pod: &Value, sandbox: &Value) -> bool {
    pod.text("/metadata/ownerReferences/0/uid") == sandbox.uid()
        || allocated_pods(sandbox).iter().any(|it| it == pod.name())
}

fn pods_of<'a>(namespace: &'a NamespaceState, sandbox: &Value) -> Vec<&'a Value> {
    Vec::from_iter(
        namespace
            .all(POD)
            .into_iter()
            .filter(|pod| is_pod_of(pod, sandbox)),
    )
}

/// The UIDs of the sandboxes that have ever had a pod with `claim`.
fn tenants<'a>(transition: &'a Transition<'_>, claim: &str) -> BTreeSet<&'a str> {
    let all = |kind| {
        transition
            .earlier(kind)
            .chain(transition.namespace.all(kind))
    };
    let mut pods = Vec::from_iter(all(POD).filter(|pod| claim_of(pod) == claim));
    pods.dedup_by_key(|pod| pod.uid());
    all(SANDBOX)
        .filter(|sandbox| pods.iter().any(|pod| is_pod_of(pod, sandbox)))
        .map(Json::uid)
        .collect()
}

/// Each claim has one tenant, and each index of a sandbox keeps its claim.
fn keeps_volumes_apart(transition: &Transition<'_>) -> Option<bool> {
    if let Some(pod) = transition.created(POD) {
        let is_predecessor = |it: &&Value| {
            it.name() == pod.name()
                && it.at("/metadata/ownerReferences/0") == pod.at("/metadata/ownerReferences/0")
        };
        let has_same_claim = transition
            .earlier(POD)
            .filter(is_predecessor)
            .all(|it| claim_of(it) == claim_of(pod));
        return Some(
            has_same_claim
                && !claim_of(pod).is_empty()
                && tenants(transition, claim_of(pod)).len() <= 1,
        );
    }
    let (old, new) = transition
        .updated(SANDBOX)
        .filter(|(old, new)| allocated_pods(old) != allocated_pods(new))?;
    Some(
        [old, new]
            .iter()
            .flat_map(|it| pods_of(transition.namespace, it))
            .all(|pod| tenants(transition, claim_of(pod)).len() <= 1),
    )
}

fn is_served(namespace: &NamespaceState, sandbox: &Value) -> bool {
    let (pods, policy) = (pods_of(namespace, sandbox), sandbox.at("/spec/idlePolicy"));
    let should_be_paused =
        *sandbox.at("/spec/pause") == true || policy["pauseAfterSeconds"].is_number();
    let has_seen_activity = policy.is_null()
        || sandbox.text("/status/idle/activeAt") == sandbox.annotation(ACTIVE_AT_ANNOTATION);
    let is_idle = policy.is_null() || sandbox.at("/status/idle/since").is_string();
    // A pod that has come to the node during its drain is not protected.
    let is_moved = |pod: &Value| {
        pod.text("/metadata/creationTimestamp") > sandbox.text("/status/nodeDrain/startTime")
            && pod.label("drover.dev/budget-of").is_empty()
    };
    let is_in_service = |pod: &&Value| {
        pod.is("Ready")
            && !pod.is_terminating()
            && pod.label(SERVICE_LABEL) == sandbox.uid()
            && endpoints(sandbox)
                .iter()
                .any(|it| it == pod.text("/status/podIP"))
            && (!pod.name().starts_with("p-") || !pod.annotation(HOLDER_ANNOTATION).is_empty())
            && (sandbox.at("/spec/onNodeDrain").is_null()
                || (sandbox.at("/status/nodeDrain/startTime").is_string() && is_moved(pod)))
    };
    let has_phase = if should_be_paused {
        sandbox.is("Paused") && pods.is_empty()
    } else {
        sandbox.is("AllReady")
            && sandbox.is("Shrunk") == policy["shrink"].is_object()
            && *sandbox.at("/spec/replicas") == pods.len()
    };
    is_observed(sandbox)
        && !sandbox.is_terminating()
        && has_phase
        && has_seen_activity
        && is_idle
        && pods.iter().all(is_in_service)
        && sandbox.at("/status/address").is_string()
}

fn is_settled(namespace: &NamespaceState) -> bool {
    let sandboxes = namespace.all(SANDBOX);
    let has_owner = |child: &Value| {
        let owner = child.text("/metadata/ownerReferences/0/uid");
        !child.is_terminating() && sandboxes.iter().any(|it| it.uid() == owner)
    };
    let has_own_pods = |it: &&&Value| {
        it.at("/spec/poolRef").is_null() || !it.annotation("drover.dev/left-pool").is_empty()
    };
    let pods: usize = sandboxes
        .iter()
        .map(|it| pods_of(namespace, it).len())
        .sum();
    sandboxes
        .iter()
        .all(|sandbox| is_served(namespace, sandbox))
        && namespace.all(POD).len() == pods
        && [PVC, SERVICE, DISRUPTION_BUDGET]
            .iter()
            .flat_map(|kind| namespace.all(*kind))
            .all(has_owner)
        && namespace.all(NETWORK_POLICY).len()
            == namespace.all(POOL).len() + sandboxes.iter().filter(has_own_pods).count()
}
