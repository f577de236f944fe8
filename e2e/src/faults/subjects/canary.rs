//! The invariants and scenarios of a CollaSet's steps, surge pods and rollbacks.

use std::time::Duration;

use drover_api::collaset::keys;
use drover_cluster::images::{NEW, NEW_ALIAS, OLD};
use serde_json::{Value, json};

use super::{
    PodLoss,
    collaset::{IMAGE, active_pods, is_in_service, runs_its_image, scale, set_container},
    condition_summary, disrupt_pod, is_observed, sorted, status_fields,
};
use crate::{
    Binary, Json,
    collasets::{idle_containers, is_fully_in_service},
    faults::{Edit, Invariant, NamespaceState, PARENT, Scenario, Step, Subject, Transition},
    fixtures,
    kinds::{COLLASET, POD, RESOURCE_CONTEXT, REVISION},
};

/// The simulated node lets a container of this image crash.
const CRASHING: &str = "busybox:failing";
const MAX_SURGE: usize = 1;
/// The first step updates this many pods. It is followed by one for all pods, which does not wait.
const CANARIES: usize = 1;

pub(super) const SUBJECT: Subject = Subject {
    name: "canary",
    binary: Binary::CollaSet,
    flags: &[],
    watched: &[COLLASET, POD, REVISION, RESOURCE_CONTEXT],
    recorded: &[],
    quiet_period: Duration::from_millis(400),
    invariants: &[
        Invariant {
            name: "never beyond the current step",
            holds: |transition| {
                let (set, revision) = gets_updated_revision(transition)?;
                let pods = active_pods(transition.namespace);
                let updated = pods
                    .iter()
                    .filter(|pod| revision_of(pod) == revision)
                    .count();
                Some(updated <= CANARIES || set.at("/status/rollout/step").as_u64() > Some(1))
            },
        },
        Invariant {
            name: "a step that needs an approval never ends without one",
            holds: |transition| {
                let (old, new) = transition.updated(COLLASET)?;
                let (before, after) = (old.at("/status/rollout"), new.at("/status/rollout"));
                let approval = keys::approval(after.text("/revision"), 1);
                let has_ended = before["step"] != after["step"] && after["step"] == 2;
                has_ended.then(|| new.annotation(keys::APPROVE_ANNOTATION) == approval)
            },
        },
        Invariant {
            name: "never more than replicas plus maxSurge",
            holds: |transition| {
                transition
                    .created(POD)
                    .filter(|pod| !revision_of(pod).is_empty())?;
                Some(
                    active_pods(transition.namespace).len()
                        <= transition.replicas().max()? + MAX_SURGE,
                )
            },
        },
        Invariant {
            name: "with maxUnavailable 0, the controller leaves replicas pods in service",
            holds: |transition| {
                let leaves = |(old, new): &(&Value, &Value)| {
                    is_in_service(old) && new.is("Ready") && !is_in_service(new)
                };
                transition.updated(POD).filter(leaves)?;
                let pods = active_pods(transition.namespace);
                Some(
                    pods.into_iter().filter(|pod| is_in_service(pod)).count()
                        >= transition.replicas().min()?,
                )
            },
        },
        Invariant {
            name: "a revision that was rolled back is not retried unasked",
            holds: |transition| {
                if let Some((old, new)) = transition.updated(COLLASET) {
                    let is_cleared = has_failed(old)
                        && !has_failed(new)
                        && updated_revision(old) == updated_revision(new);
                    return is_cleared
                        .then(|| new.annotation(keys::RETRY_ANNOTATION) == updated_revision(new));
                }
                gets_updated_revision(transition).map(|(set, _)| !has_failed(set))
            },
        },
    ],
    is_settled,
    state,
    side_effects: |namespace| sorted(namespace.all(REVISION).iter().map(|it| json!(it.name()))),
    scenarios: || {
        let scenario = |name: &str, replicas, steps: Vec<Step>| Scenario {
            name: format!("canary/{name}"),
            steps: [create(replicas).without_faults()]
                .into_iter()
                .chain(steps)
                .collect(),
        };
        let image = |image| set_container("image", image);
        vec![
            scenario(
                "steps",
                2,
                vec![image(NEW), request(keys::APPROVE_ANNOTATION)],
            ),
            scenario(
                "rollback",
                1,
                vec![image(CRASHING), request(keys::RETRY_ANNOTATION)],
            ),
            scenario(
                "abort",
                1,
                vec![image(NEW), request(keys::ABORT_ANNOTATION)],
            ),
        ]
    },
    random_step: |rng| match rng.u8(..8) {
        0..3 => {
            let mut step = set_container("image", [OLD, NEW, NEW_ALIAS, CRASHING][rng.usize(..4)]);
            // Whether the controller sees a template decides whether an earlier rollback is forgotten.
            step.spec_only = false;
            step
        }
        3 => scale(rng.usize(1..4)),
        4 => request(keys::APPROVE_ANNOTATION),
        5 => request(keys::ABORT_ANNOTATION),
        6 => request(keys::RETRY_ANNOTATION),
        _ => disrupt_pod(PodLoss::Deletion, rng.usize(..9), active_pods),
    },
};

fn create(replicas: usize) -> Step {
    let mut set = fixtures::collaset(replicas, idle_containers(OLD));
    let steps = json!([{"update": CANARIES, "approval": true}, {"update": "100%"}]);
    set["spec"]["updateStrategy"] = json!({
        "rollingUpdate": {"maxSurge": MAX_SURGE, "maxUnavailable": 0, "steps": steps},
        "onFailure": {"action": "Rollback", "maxRestarts": 0},
    });
    Step::create(COLLASET, set)
}

/// Approves the first step, aborts the rollout or retries it, as the annotation `key` does.
fn request(key: &'static str) -> Step {
    Step::new(format!("annotate {key}"), move |namespace| {
        let annotate = |set: &Value| {
            let value = match key {
                keys::APPROVE_ANNOTATION => keys::approval(updated_revision(set), 1),
                _ => updated_revision(set).to_owned(),
            };
            Edit::Patch(
                COLLASET,
                PARENT.into(),
                json!({"metadata": {"annotations": {key: value}}}),
            )
        };
        Vec::from_iter(namespace.get(COLLASET, PARENT).map(annotate))
    })
}

fn revision_of(pod: &Value) -> &str {
    pod.label(keys::REVISION_LABEL)
}

fn updated_revision(set: &Value) -> &str {
    set.text("/status/updatedRevision")
}

fn has_failed(set: &Value) -> bool {
    set.at("/status/rollout/failure").is_object()
}

/// The set and a revision, if the change gives a pod that revision, and it is not the current one. The set counts
/// as having no rollout yet if its status is about another revision.
fn gets_updated_revision<'a>(transition: &'a Transition<'_>) -> Option<(&'a Value, &'a str)> {
    let changed = transition
        .updated(POD)
        .filter(|(old, new)| revision_of(old) != revision_of(new));
    let revision = revision_of(changed.map(|(_, new)| new).or(transition.created(POD))?);
    let set = transition.namespace.get(COLLASET, PARENT)?;
    let current = set.text("/status/currentRevision");
    let is_rolled_out = ["", current].contains(&revision) || current.is_empty();
    (!is_rolled_out).then(|| {
        (
            if updated_revision(set) == revision {
                set
            } else {
                &Value::Null
            },
            revision,
        )
    })
}

fn is_settled(namespace: &NamespaceState) -> bool {
    let (Some(set), pods) = (namespace.get(COLLASET, PARENT), namespace.all(POD)) else {
        return false;
    };
    let requests = [
        keys::APPROVE_ANNOTATION,
        keys::ABORT_ANNOTATION,
        keys::RETRY_ANNOTATION,
    ];
    let updated = pods
        .iter()
        .filter(|pod| revision_of(pod) == updated_revision(set))
        .count();
    let expected = match set.condition("Ready").text("/reason") {
        "PodsAvailable" => pods.len(),
        "AwaitingApproval" if set.at("/spec/template").text(IMAGE) != CRASHING => CANARIES,
        "RolledBack" => 0,
        _ => return false,
    };
    let entries = namespace
        .get(RESOURCE_CONTEXT, PARENT)
        .map_or(0, |it| it.list("/spec/contexts").len());
    let serves = |pod: &&Value| {
        is_fully_in_service(pod) && pod.is("Ready") && runs_its_image(pod) && !pod.is_terminating()
    };
    is_observed(set)
        && requests.iter().all(|key| set.annotation(key).is_empty())
        && updated == expected
        && set.at("/status/updatedReplicas").as_u64().unwrap_or(0) == expected as u64
        && ["/spec/replicas", "/status/availableReplicas"]
            .iter()
            .all(|field| set.at(field) == pods.len())
        && ["/status/surgeReplicas", "/status/terminatingReplicas"]
            .iter()
            .all(|field| set.at(field).is_null())
        && pods.iter().all(serves)
        && entries == pods.len()
}

fn state(namespace: &NamespaceState) -> Value {
    let set = namespace.get(COLLASET, PARENT).unwrap_or(&Value::Null);
    json!([
        status_fields(set, &["replicas", "currentRevision", "updatedRevision"]),
        set.at("/status/rollout/failure/reason"),
        condition_summary(set),
        sorted(namespace.all(POD).iter().map(|pod| pod.at(IMAGE).clone())),
    ])
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::faults::{invariant, recorder::Change};

    /// The error for a history in which a set of two pods has the `rollout` status, and `pods` pods of its updated
    /// revision are created.
    fn violation(rollout: Value, pods: usize) -> String {
        let stored = |kind, object: Value| Change {
            kind,
            object: object.into(),
            removed: false,
        };
        let status = json!({"currentRevision": "a", "updatedRevision": "b", "rollout": rollout});
        let set = json!({"metadata": {"name": PARENT}, "spec": {"replicas": 2}, "status": status});
        let pod = |id: usize| {
            let labels = json!({keys::REVISION_LABEL: "b"});
            stored(
                POD,
                json!({"metadata": {"name": id.to_string(), "uid": id.to_string(), "labels": labels}}),
            )
        };
        let changes = Vec::from_iter(
            [stored(COLLASET, set)]
                .into_iter()
                .chain((0..pods).map(pod)),
        );
        let outcome = invariant::check(&SUBJECT, &changes, &HashSet::new());
        outcome
            .err()
            .map(|error| error.to_string())
            .unwrap_or_default()
    }

    #[test]
    fn each_limit_is_broken_by_one_pod_too_many() {
        for (rollout, allowed, invariant) in [
            (json!({"step": 1}), 1, "never beyond the current step"),
            (
                json!({"step": 2}),
                3,
                "never more than replicas plus maxSurge",
            ),
            (json!({"step": 1, "failure": {}}), 0, "not retried unasked"),
        ] {
            assert_eq!(violation(rollout.clone(), allowed), "");
            assert!(
                violation(rollout, allowed + 1).contains(invariant),
                "{invariant}"
            );
        }
    }
}
