//! The invariants and scenarios of the CollaSet controller.
//!
//! A CollaSet is KusionStack's resource for a set of replicated pods that can be updated in place.
//! Each replica has an instance ID, which outlives its pods and has an entry in the set's
//! ResourceContext.

use std::{collections::HashSet, time::Duration};

use drover_cluster::images::{MISSING, NEW, NEW_ALIAS, OLD};
use serde_json::{Value, json};

use super::{
    PodLoss, condition_summary, disrupt_pod, is_observed, live_pods, sorted, status_fields,
};
use crate::{
    Binary, Json,
    collasets::{
        IN_SERVICE_LABEL, INSTANCE_ID_LABEL, UPDATE_ANNOTATION, idle_containers,
        is_fully_in_service, is_pull_pod, pvc_templates,
    },
    faults::{Edit, Invariant, NamespaceState, PARENT, Scenario, Step, Subject, Transition},
    fixtures,
    kinds::{COLLASET, POD, PVC, RESOURCE_CONTEXT, REVISION},
};

pub(super) const IMAGE: &str = "/spec/containers/0/image";
/// A change of this field requires a new pod.
const WORKING_DIR: &str = "/spec/containers/0/workingDir";
const MOUNTED_PVC: &str = "/spec/volumes/0/persistentVolumeClaim/claimName";
const MAX_UNAVAILABLE: usize = 1;

pub(super) const SUBJECT: Subject = Subject {
    name: "collaset",
    binary: Binary::CollaSet,
    flags: &[],
    watched: &[COLLASET, POD, REVISION, RESOURCE_CONTEXT, PVC],
    recorded: &[],
    quiet_period: Duration::from_millis(400),
    invariants: &[
        Invariant {
            name: "an in-place update deletes no pod",
            holds: |transition| {
                let pod = transition
                    .deleted(POD)
                    .filter(|pod| pod.text("/status/phase") != "Failed" && !is_pull_pod(pod))?;
                let must_be_recreated = transition.specs().any(|spec| {
                    spec["template"].at(WORKING_DIR) != pod.at(WORKING_DIR)
                        || asks_for_new_pvc(spec, transition.namespace, pod)
                });
                Some(
                    must_be_recreated
                        || active_pods(transition.namespace).len()
                            >= transition.replicas().min()?,
                )
            },
        },
        Invariant {
            name: "no image changes, and no pod is deleted, while the pod takes traffic",
            holds: |transition| {
                let changed = transition
                    .updated(POD)
                    .filter(|(old, new)| old.at(IMAGE) != new.at(IMAGE));
                let pod = changed.map(|(old, _)| old).or(transition.deleted(POD))?;
                Some(is_pull_pod(pod) || pod.condition("Ready")["status"] != "True")
            },
        },
        Invariant {
            name: "the controller never takes more than maxUnavailable pods out of service",
            holds: |transition| {
                transition.updated(POD).filter(|(old, new)| {
                    is_in_service(old) && new.is("Ready") && !is_in_service(new)
                })?;
                let in_service = active_pods(transition.namespace)
                    .into_iter()
                    .filter(|pod| is_in_service(pod))
                    .count();
                Some(in_service + MAX_UNAVAILABLE >= transition.replicas().min()?)
            },
        },
        Invariant {
            name: "no PVC is deleted unless the spec asks for it",
            holds: may_delete_pvc,
        },
        Invariant {
            name: "two pods never use one PVC",
            holds: |transition| {
                let pvc = transition
                    .created(POD)
                    .filter(|pod| !is_pull_pod(pod))?
                    .text(MOUNTED_PVC);
                let has_ended =
                    |pod: &Value| ["Failed", "Succeeded"].contains(&pod.text("/status/phase"));
                let users = transition
                    .namespace
                    .all(POD)
                    .into_iter()
                    .filter(|pod| pod.text(MOUNTED_PVC) == pvc && !has_ended(pod));
                Some(users.count() == 1)
            },
        },
        Invariant {
            name: "never more pods than replicas, plus one replacement",
            holds: |transition| {
                let is_replacement = !transition
                    .created(POD)
                    .filter(|pod| !is_pull_pod(pod))?
                    .label("collaset.kusionstack.io/replace-pair-origin-name")
                    .is_empty();
                let is_replacing = is_replacement
                    || transition
                        .earlier(COLLASET)
                        .any(|set| set["spec"].to_string().contains("Replace"));
                Some(
                    active_pods(transition.namespace).len()
                        <= transition.replicas().max()? + usize::from(is_replacing),
                )
            },
        },
        Invariant {
            name: "an instance id never has two pods",
            holds: |transition| {
                let mut ids = HashSet::new();
                Some(
                    active_pods(transition.namespace)
                        .iter()
                        .all(|pod| ids.insert(pod.label(INSTANCE_ID_LABEL))),
                )
            },
        },
        Invariant {
            name: "an update is not reported as finished before the new image runs",
            holds: |transition| {
                let (old, new) = transition.updated(POD)?;
                (is_updating(old) && !is_updating(new)).then(|| runs_its_image(new))
            },
        },
    ],
    is_settled,
    state,
    side_effects: |namespace| {
        sorted(
            namespace
                .all(REVISION)
                .iter()
                .map(|revision| json!([revision.name(), revision["revision"]])),
        )
    },
    scenarios: || {
        let scenario = |name: &str, first: Step, steps: Vec<Step>| Scenario {
            name: format!("collaset/{name}"),
            steps: [first].into_iter().chain(steps).collect(),
        };
        let existing_set = |replicas| create(replicas).without_faults();
        vec![
            scenario(
                "update",
                create(2),
                vec![set_container("image", NEW_ALIAS), set_label(1)],
            ),
            scenario(
                "rollback",
                existing_set(2),
                vec![set_container("image", MISSING), set_container("image", NEW)],
            ),
            scenario(
                "scale",
                existing_set(2),
                vec![allow_new_pvcs(), scale(1), scale(2)],
            ),
            scenario("retain", existing_set(1), vec![scale(0), scale(1)]),
            scenario(
                "pvcs",
                existing_set(1),
                vec![set_pvc(1, None), set_pvc(1, Some("fast")), allow_new_pvcs()],
            ),
            scenario(
                "recreate",
                existing_set(1),
                vec![set_container("workingDir", "/tmp")],
            ),
            scenario(
                "replace",
                existing_set(1),
                vec![set_policy("Replace"), set_container("image", OLD)],
            ),
        ]
    },
    random_step: |rng| match rng.u8(..8) {
        0 | 1 => set_container("image", [OLD, NEW, NEW_ALIAS][rng.usize(..3)]),
        2 => set_container("workingDir", ["/tmp", "/etc"][rng.usize(..2)]),
        3 => set_label(rng.u8(..3)),
        4 => scale(rng.usize(..4)),
        5 => set_policy(["Replace", "InPlaceIfPossible"][rng.usize(..2)]),
        6 => set_pvc(rng.u8(..3), None),
        _ => {
            let loss = if rng.bool() {
                PodLoss::Deletion
            } else {
                PodLoss::Failure
            };
            disrupt_pod(loss, rng.usize(..9), live_pods)
        }
    },
};

fn create(replicas: usize) -> Step {
    let mut set = fixtures::collaset(replicas, idle_containers(NEW));
    set["spec"]["volumeClaimTemplates"] = pvc_templates("1Gi");
    set["spec"]["updateStrategy"] = json!({"rollingUpdate": {"maxUnavailable": MAX_UNAVAILABLE}});
    Step::create(COLLASET, set)
}

pub(super) fn scale(replicas: usize) -> Step {
    Step::patch(COLLASET, json!({"replicas": replicas}))
}

fn set_policy(policy: &str) -> Step {
    let mut change = if policy == "Replace" {
        disposable_pvcs()
    } else {
        json!({})
    };
    change["updateStrategy"] = json!({"podUpgradePolicy": policy});
    Step::patch(COLLASET, change)
}

/// Returns the part of a spec that lets pods get new PVCs, and has the old PVCs deleted.
fn disposable_pvcs() -> Value {
    let retention = json!({"persistentVolumeClaimRetentionPolicy": {"whenScaled": "Delete"}});
    json!({"claimUpdatePolicy": "Recreate", "scaleStrategy": retention})
}

fn allow_new_pvcs() -> Step {
    Step::patch(COLLASET, disposable_pvcs())
}

/// Sets a PVC template with a label, which can be patched, and with a storage class, which cannot.
fn set_pvc(backup: u8, class: Option<&str>) -> Step {
    let mut templates = pvc_templates("1Gi");
    templates[0]["metadata"]["labels"] = json!({"backup": backup.to_string()});
    class
        .into_iter()
        .for_each(|class| templates[0]["spec"]["storageClassName"] = json!(class));
    Step::patch(COLLASET, json!({"volumeClaimTemplates": templates}))
}

fn set_label(value: u8) -> Step {
    Step::patch(
        COLLASET,
        json!({"template": {"metadata": {"labels": {"tier": value.to_string()}}}}),
    )
}

pub(super) fn set_container(field: &'static str, value: &'static str) -> Step {
    let edited = move |set: &Value| {
        let mut template = set.at("/spec/template").clone();
        template["spec"]["containers"][0][field] = json!(value);
        Edit::spec(COLLASET, json!({"template": template}))
    };
    Step::new(format!("set {field} to {value}"), move |namespace| {
        namespace
            .get(COLLASET, PARENT)
            .map(edited)
            .into_iter()
            .collect()
    })
    .changing_only_the_spec()
}

fn retains_pvcs(spec: &Value) -> bool {
    spec.text("/scaleStrategy/persistentVolumeClaimRetentionPolicy/whenScaled") != "Delete"
}

/// A PVC may be deleted only under `whenScaled: Delete`, only if no pod mounts it, and only if the
/// PVCs that remain cover the lowest replica count since the set was last ready.
fn may_delete_pvc(transition: &Transition<'_>) -> Option<bool> {
    let pvc = transition.deleted(PVC)?;
    let versions: Vec<_> = transition.earlier(COLLASET).collect();
    let since_last_ready = &versions[versions.iter().rposition(|set| set.is("Ready"))?..];
    let fewest = since_last_ready
        .iter()
        .filter_map(|set| set.at("/spec/replicas").as_u64())
        .min()?;
    Some(
        !transition.specs().all(retains_pvcs)
            && active_pods(transition.namespace)
                .iter()
                .all(|pod| pod.text(MOUNTED_PVC) != pvc.name())
            && transition.namespace.live(PVC).len() as u64 >= fewest,
    )
}

const CLASS: &str = "/spec/storageClassName";

fn has_wrong_class(spec: &Value, namespace: &NamespaceState, pod: &Value) -> bool {
    let pvc = namespace.get(PVC, pod.text(MOUNTED_PVC));
    pvc.is_some_and(|pvc| pvc.at(CLASS) != spec.at("/volumeClaimTemplates/0").at(CLASS))
}

fn asks_for_new_pvc(spec: &Value, namespace: &NamespaceState, pod: &Value) -> bool {
    spec["claimUpdatePolicy"] == "Recreate" && has_wrong_class(spec, namespace, pod)
}

/// Returns the pods that count as replicas, because they are neither terminating nor failed.
pub(super) fn active_pods(namespace: &NamespaceState) -> Vec<&Value> {
    namespace
        .live(POD)
        .into_iter()
        .filter(|pod| pod.text("/status/phase") != "Failed" && !is_pull_pod(pod))
        .collect()
}

pub(super) fn is_in_service(pod: &Value) -> bool {
    !pod.label(IN_SERVICE_LABEL).is_empty() && pod.condition("Ready")["status"] == "True"
}

fn is_updating(pod: &Value) -> bool {
    !pod.annotation(UPDATE_ANNOTATION).is_empty()
}

/// The simulated node reports the tag that a container was started from; a real one need not.
pub(super) fn runs_its_image(pod: &Value) -> bool {
    pod.at("/status/containerStatuses/0/image") == pod.at(IMAGE)
}

fn is_settled(namespace: &NamespaceState) -> bool {
    let (Some(set), pods) = (namespace.get(COLLASET, PARENT), namespace.all(POD)) else {
        return false;
    };
    let template = set.at("/spec/template");
    if template.text(IMAGE) == MISSING {
        return is_observed(set)
            && set.condition("Reconciling")["reason"] == "ImagePullBackOff"
            && pods
                .iter()
                .all(|pod| is_pull_pod(pod) || is_fully_in_service(pod));
    }
    if pods
        .iter()
        .any(|pod| has_wrong_class(&set["spec"], namespace, pod))
    {
        return set.at("/spec/claimUpdatePolicy").is_null()
            && set.is("Stalled")
            && pods.iter().all(|pod| is_fully_in_service(pod));
    }
    let backup = set.at("/spec/volumeClaimTemplates/0").label("backup");
    let is_current = |pod: &&Value| {
        [IMAGE, WORKING_DIR, "/metadata/labels/tier"]
            .iter()
            .all(|field| pod.at(field) == template.at(field))
            && pod.label("controller-revision-hash") == set.text("/status/updatedRevision")
            && pod.is("Ready")
            && runs_its_image(pod)
            && is_fully_in_service(pod)
            && !pod.is_terminating()
            && namespace
                .get(PVC, pod.text(MOUNTED_PVC))
                .is_some_and(|pvc| {
                    pvc.label(INSTANCE_ID_LABEL) == pod.label(INSTANCE_ID_LABEL)
                        && pvc.label("backup") == backup
                })
    };
    let entries = namespace
        .get(RESOURCE_CONTEXT, PARENT)
        .map_or(&[][..], |context| context.list("/spec/contexts"));
    let has_no_pending_operation = |entry: &Value| {
        entry["data"] == json!({"Owner": PARENT, "Revision": set.at("/status/updatedRevision")})
    };
    set.is("Ready")
        && set.at("/spec/replicas") == pods.len()
        && set.at("/status/terminatingReplicas").is_null()
        && pods.iter().all(is_current)
        && entries.len() == pods.len()
        && entries.iter().all(has_no_pending_operation)
}

fn state(namespace: &NamespaceState) -> Value {
    let set = namespace.get(COLLASET, PARENT).unwrap_or(&Value::Null);
    let counts = [
        "replicas",
        "availableReplicas",
        "updatedAvailableReplicas",
        "operatingReplicas",
    ];
    json!([
        status_fields(set, &counts),
        status_fields(
            set,
            &["currentRevision", "updatedRevision", "collisionCount"]
        ),
        condition_summary(set),
        namespace.live(PVC).len(),
    ])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::faults::{invariant, recorder::Change};

    /// Checks a history in which a set is scaled to 0 under `policy`, and its PVC is deleted.
    fn check(policy: Value) -> anyhow::Result<()> {
        let stored = |kind, object: Value| Change {
            kind,
            object: object.into(),
            removed: false,
        };
        let retention = json!({"persistentVolumeClaimRetentionPolicy": {"whenScaled": policy}});
        let set = json!({
            "metadata": {"name": PARENT},
            "spec": {"replicas": 0, "scaleStrategy": retention},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        });
        let pvc = json!({"metadata": {"name": "c", "uid": "c"}});
        let changes = [
            stored(COLLASET, set),
            stored(PVC, pvc.clone()),
            Change {
                removed: true,
                ..stored(PVC, pvc)
            },
        ];
        invariant::check(&SUBJECT, &changes, &HashSet::new())
    }

    #[test]
    fn a_deleted_pvc_breaks_the_invariant_unless_the_policy_is_delete() {
        let broken = check(Value::Null).unwrap_err().to_string();
        assert!(
            broken.contains("no PVC is deleted unless the spec asks for it"),
            "{broken}"
        );
        check(json!("Delete")).unwrap();
    }
}
