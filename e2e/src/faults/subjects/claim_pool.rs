//! The invariants and scenarios of CNPools, and of claims that expire or move off a drained node.
//!
//! A claim is a CNClaim, which is bound to one pod of a pool.

use std::time::Duration;

use serde_json::{Value, json};

use super::{
    PodLoss,
    claimset::{
        BOUND_POD, CLAIMED_BY_LABEL, PHASE_LABEL, VERSION_ANNOTATION, bound_pods,
        has_one_claim_per_pod, pods_in_pool_phase, ready_claims,
    },
    condition_summary, disrupt_pod, is_observed, pick, sorted, status_fields,
};
use crate::{
    Binary, Json,
    faults::{Edit, Invariant, NamespaceState, PARENT, Scenario, Step, Subject, Transition},
    fixtures::{self, spec},
    kinds::{CLAIM, CLAIM_POOL, CLAIM_SET, DISRUPTION_BUDGET, LEASE, POD, SERVICE},
};

const REVISION_LABEL: &str = "drover.dev/pool-revision";
const SERVICE_LABEL: &str = "drover.dev/service-of";
const BUDGET_LABEL: &str = "drover.dev/budget-of";
/// A cordoned Node without a kubelet. A scenario acts as the kubelet of its one pod there.
const DRAINED_NODE: &str = "drained";
const MAX_PODS: usize = 2;

pub(super) const SUBJECT: Subject = Subject {
    name: "cnpool",
    binary: Binary::ClaimSet,
    flags: &[
        "--drain-min-delay=0s",
        "--migration-delay=0s",
        "--watch-nodes",
    ],
    watched: &[CLAIM_POOL, CLAIM, POD, SERVICE, DISRUPTION_BUDGET, LEASE],
    recorded: &[CLAIM_SET],
    quiet_period: Duration::from_millis(400),
    invariants: &[
        Invariant {
            name: "one claim per pod",
            holds: has_one_claim_per_pod,
        },
        Invariant {
            name: "a bound pod is never scaled in",
            holds: |transition| Some(transition.deleted(POD)?.label(PHASE_LABEL) != "Bound"),
        },
        Invariant {
            name: "never more than maxPods, but for one in a rollout",
            holds: |transition| {
                transition.created(POD)?;
                let has_rollout = transition
                    .earlier(CLAIM_POOL)
                    .any(|pool| !version(pool).is_empty());
                Some(pool_pods(transition.namespace).len() <= MAX_PODS + usize::from(has_rollout))
            },
        },
        Invariant {
            name: "a pod serves one claim only",
            holds: |transition| {
                let (old, new) = transition.updated(POD)?;
                Some(new.label(PHASE_LABEL) != "Idle" || old.label(PHASE_LABEL) == "Idle")
            },
        },
        Invariant {
            name: "a pod is not released while its claim's status names it",
            holds: |transition| {
                let (_, pod) = transition
                    .updated(POD)
                    .filter(|(_, new)| new.label(PHASE_LABEL) == "Draining")?;
                Some(
                    ready_claims(transition.namespace)
                        .iter()
                        .all(|claim| claim.text(BOUND_POD) != pod.name()),
                )
            },
        },
        Invariant {
            name: "a claim's Service keeps a pod through a move",
            holds: |transition| {
                let claim = claim_that_loses_label(transition, SERVICE_LABEL)?;
                Some(!labelled(transition.namespace, SERVICE_LABEL, claim).is_empty())
            },
        },
        Invariant {
            name: "a claim's budget allows no eviction",
            holds: |transition| {
                let namespace = transition.namespace;
                Some(namespace.live(DISRUPTION_BUDGET).iter().all(|budget| {
                    let pods = namespace.live(POD).into_iter();
                    let selected =
                        pods.filter(|pod| pod.label(BUDGET_LABEL) == budget.label(BUDGET_LABEL));
                    budget.at("/spec/minAvailable").as_u64() >= Some(selected.count() as u64)
                }))
            },
        },
    ],
    is_settled,
    state,
    side_effects: |_| Value::Null,
    scenarios,
    random_step: |rng| match rng.usize(..10) {
        0..2 => set_spares(rng.usize(..3)),
        // At most one claim waits, because the order of two that were created in one second can vary.
        2..5 => add_claim(format!("c{}", rng.usize(..=MAX_PODS)), json!({})),
        5 => change_template(),
        6 => expire(rng.usize(..9)),
        7 => delete_claim(rng.usize(..9)),
        8 => disrupt_pod(PodLoss::Deletion, rng.usize(..9), pods_in_order_of_claims),
        _ => disrupt_pod(PodLoss::Deletion, 0, |it| pods_in_pool_phase(it, "Idle")),
    },
};

fn scenarios() -> Vec<Scenario> {
    let with_service = json!({"service": {"ports": [{"port": 80}]}});
    let set = spec(json!({"replicas": MAX_PODS, "template": spec(json!({"poolName": PARENT}))}));
    let add_set = Step::new("fill it with a set", move |_| {
        vec![Edit::Create(CLAIM_SET, "s".into(), set.clone())]
    });
    let abandoned = json!({"leaseDurationSeconds": 1, "ttlSecondsAfterLost": 0});
    let scale = vec![
        create(1),
        add_claim("a".into(), json!({})),
        set_spares(0),
        add_claim("b".into(), json!({})),
        add_claim("c".into(), json!({})),
        delete_claim(0),
    ];
    let expiry = vec![
        create(1).without_faults(),
        add_claim("a".into(), with_service.clone()),
        expire(0),
        add_claim("b".into(), abandoned),
    ];
    let moves = vec![
        create(1).without_faults(),
        bind_on_drained_node(with_service).without_faults(),
        Step::new("let the claim move", |_| {
            vec![Edit::Patch(
                CLAIM,
                "a".into(),
                spec(json!({"onNodeDrain": "Move"})),
            )]
        }),
    ];
    let rollout = vec![
        create(0).without_faults(),
        add_set.without_faults(),
        change_template(),
    ];
    [
        ("scale", scale),
        ("rollout", rollout),
        ("expiry", expiry),
        ("move", moves),
    ]
    .map(|(name, steps)| Scenario {
        name: format!("cnpool/{name}"),
        steps,
    })
    .into()
}

fn create(spares: usize) -> Step {
    let scale = json!({"maxIdle": spares, "maxPods": MAX_PODS, "scaleDownDelaySeconds": 0});
    let mut pool = fixtures::claim_pool(scale);
    pool["spec"]["minReadySeconds"] = 0.into();
    Step::create(CLAIM_POOL, pool)
}

fn set_spares(spares: usize) -> Step {
    Step::patch(
        CLAIM_POOL,
        json!({"strategy": {"scaleStrategy": {"maxIdle": spares}}}),
    )
}

fn change_template() -> Step {
    Step::new("change the template", |namespace| {
        let generation = namespace
            .get(CLAIM_POOL, PARENT)
            .map(|it| it.at("/metadata/generation").to_string());
        let template = json!({"metadata": {"annotations": {VERSION_ANNOTATION: generation}}});
        vec![Edit::spec(CLAIM_POOL, json!({"podTemplate": template}))]
    })
}

fn add_claim(name: String, mut claim: Value) -> Step {
    claim["poolName"] = PARENT.into();
    Step::new(format!("create claim {name}"), move |namespace| {
        let is_new = namespace.get(CLAIM, &name).is_none();
        Vec::from_iter(is_new.then(|| Edit::Create(CLAIM, name.clone(), spec(claim.clone()))))
    })
}

fn delete_claim(position: usize) -> Step {
    Step::new("delete a claim", move |namespace| {
        let claim = pick(namespace.all(CLAIM), position);
        Vec::from_iter(claim.map(|claim| Edit::Delete(CLAIM, claim.name().into())))
    })
}

fn expire(position: usize) -> Step {
    let expired = spec(json!({"expireTime": "2000-01-01T00:00:00Z", "ttlSecondsAfterLost": 0}));
    Step::new("let a claim expire", move |namespace| {
        let claim = pick(namespace.all(CLAIM), position);
        Vec::from_iter(claim.map(|claim| Edit::Patch(CLAIM, claim.name().into(), expired.clone())))
    })
}

/// Creates claim `a`, and a pod for it that is not the pool's.
fn bind_on_drained_node(mut claim: Value) -> Step {
    let mut pod = fixtures::idle_pod();
    pod["metadata"] = json!({
        "labels": {PHASE_LABEL: "Idle", "pool.matrixorigin.io/pool-name": PARENT},
        "annotations": {"matrixorigin.io/delete-on-reclaim": "true"},
    });
    pod["spec"]["nodeName"] = DRAINED_NODE.into();
    pod["spec"]["terminationGracePeriodSeconds"] = 0.into();
    claim["podName"] = "old".into();
    let ready = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
    let edits = vec![
        Edit::PatchNode(DRAINED_NODE, spec(json!({"unschedulable": true}))),
        Edit::Create(POD, "old".into(), pod),
        Edit::PatchStatus(POD, "old".into(), ready),
        Edit::Create(CLAIM, "a".into(), spec(claim)),
    ];
    Step::new("bind a claim on a drained node", move |_| edits.clone())
}

fn version(pool: &Value) -> &str {
    pool.at("/spec/podTemplate").annotation(VERSION_ANNOTATION)
}

fn pool_pods(namespace: &NamespaceState) -> Vec<&Value> {
    let mut pods = namespace.all(POD);
    pods.retain(|pod| !pod.label(REVISION_LABEL).is_empty());
    pods
}

/// The bound pods. Their own names differ from run to run.
fn pods_in_order_of_claims(namespace: &NamespaceState) -> Vec<&Value> {
    let mut pods = bound_pods(namespace);
    pods.sort_by_key(|pod| pod.label(CLAIMED_BY_LABEL));
    pods
}

/// The pods whose `label` has the UID of `claim`.
fn labelled<'a>(namespace: &'a NamespaceState, label: &str, claim: &Value) -> Vec<&'a Value> {
    let mut pods = namespace.live(POD);
    pods.retain(|pod| pod.label(label) == claim.uid());
    pods
}

/// The bound claim whose UID the change removes from a pod's `label`.
fn claim_that_loses_label<'a>(transition: &'a Transition<'_>, label: &str) -> Option<&'a Value> {
    let (old, _) = transition
        .updated(POD)
        .filter(|(_, new)| new.label(label).is_empty())?;
    let mut claims = ready_claims(transition.namespace).into_iter();
    claims.find(|claim| claim.uid() == old.label(label))
}

fn is_settled(namespace: &NamespaceState) -> bool {
    let Some(pool) = namespace.get(CLAIM_POOL, PARENT) else {
        return false;
    };
    let mut pods = namespace.all(POD);
    // The API server leaves a pod to its kubelet if the client disconnects during the deletion.
    pods.retain(|pod| !(pod.is_terminating() && pod.text("/spec/nodeName") == DRAINED_NODE));
    let (bound, idle) = (bound_pods(namespace), pods_in_pool_phase(namespace, "Idle"));
    let in_use = pool_pods(namespace).len().saturating_sub(idle.len());
    let room = MAX_PODS.saturating_sub(in_use);
    let spares = pool.at("/spec/strategy/scaleStrategy/maxIdle").as_u64();
    let claims = namespace.all(CLAIM);
    let waiting = claims
        .iter()
        .filter(|claim| claim.text("/status/phase") == "Pending")
        .count();
    let counts = [idle.len(), 0, in_use, 0, waiting];
    let has_counts = ["idle", "starting", "bound", "draining", "waiting"]
        .map(|it| &pool["status"][it])
        == counts;
    let has_all_replicas = |set: &&Value| {
        let is_current = |claim: &&Value| claim.text("/status/phase") == "Bound";
        set.is("Ready")
            && *set.at("/spec/replicas") == claims.len()
            && claims.iter().all(is_current)
    };
    is_observed(pool)
        && pool.is("Ready")
        && has_counts
        && pool.is("Exhausted") == (waiting > 0)
        && Some(idle.len() as u64) == spares.min(Some(room as u64))
        && idle
            .iter()
            .all(|pod| pod.annotation(VERSION_ANNOTATION) == version(pool))
        && pods.len() == bound.len() + idle.len()
        && pods
            .iter()
            .all(|pod| pod.is("Ready") && !pod.is_terminating())
        && bound.len() == ready_claims(namespace).len()
        && claims
            .iter()
            .all(|claim| is_claim_settled(namespace, pool, claim))
        && namespace.all(CLAIM_SET).iter().all(has_all_replicas)
        && namespace.all(SERVICE).len()
            == claims
                .iter()
                .filter(|it| it.at("/status/address").is_string())
                .count()
}

fn is_claim_settled(namespace: &NamespaceState, pool: &Value, claim: &Value) -> bool {
    let spec = &claim["spec"];
    // Such a claim expires, and is deleted at once.
    if spec["ttlSecondsAfterLost"] == 0 || claim.is_terminating() || !is_observed(claim) {
        return false;
    }
    let Some(pod) = namespace.get(POD, claim.text(BOUND_POD)) else {
        return ["PoolExhausted", "PodGone"].contains(&claim.condition("Ready").text("/reason"));
    };
    let has_label =
        |label, is_wanted: bool| (labelled(namespace, label, claim) == [pod]) == is_wanted;
    let is_current = pod.annotation(VERSION_ANNOTATION) == version(pool);
    let moves = spec["onNodeDrain"] == "Move";
    let has_budget =
        || matches!(&*namespace.all(DISRUPTION_BUDGET), [it] if *it.at("/spec/minAvailable") == 1);
    claim.is("Ready")
        && (claim.text("/status/phase") == "Bound") == is_current
        && pod.label(CLAIMED_BY_LABEL) == claim.name()
        && spec["sourcePod"].is_null()
        && claim.at("/status/nodeDrain").is_null()
        && has_label(SERVICE_LABEL, spec["service"].is_object())
        && claim.at("/status/address").is_string() == spec["service"].is_object()
        && has_label(BUDGET_LABEL, moves)
        && (!moves || (pod.text("/spec/nodeName") != DRAINED_NODE && has_budget()))
}

fn state(namespace: &NamespaceState) -> Value {
    let counts = ["idle", "bound", "waiting", "desiredIdle"];
    let pool = namespace.get(CLAIM_POOL, PARENT);
    let claims = namespace.all(CLAIM).into_iter();
    json!([
        pool.map(|pool| [status_fields(pool, &counts), condition_summary(pool)]),
        sorted(claims.map(|claim| json!(claim.text("/status/phase") == "Pending"))),
    ])
}
