//! The invariants and scenarios of the claim set controller.
//!
//! A claim is a CNClaim, MatrixOne's resource that is bound to one pod from a pool of labelled idle
//! pods. A claim set (CNClaimSet) keeps a number of claims. A migration moves a claim to another
//! pod.

use std::{collections::HashSet, time::Duration};

use serde_json::{Value, json};

use super::{PodLoss, condition_summary, disrupt_pod, is_observed, pick, status_fields};
use crate::{
    Binary, Json,
    faults::{Edit, Invariant, NamespaceState, PARENT, Scenario, Step, Subject, Transition},
    fixtures,
    kinds::{CLAIM, CLAIM_SET, DEPLOYMENT, POD, REPLICA_SET},
};

pub(super) const PHASE_LABEL: &str = "pool.matrixorigin.io/phase";
pub(super) const CLAIMED_BY_LABEL: &str = "pool.matrixorigin.io/claimed-by";
const OUTDATED_LABEL: &str = "matrixorigin.io/outdated";
/// The field of a claim's status that has the name of its pod.
pub(super) const BOUND_POD: &str = "/status/store/string";
const POOL_NAME: &str = "warm";
/// Scenarios change the pool's template through this annotation.
pub(super) const VERSION_ANNOTATION: &str = "version";

pub(super) const SUBJECT: Subject = Subject {
    name: "claimset",
    binary: Binary::ClaimSet,
    flags: &["--drain-min-delay=0s", "--migration-delay=0s"],
    watched: &[CLAIM_SET, CLAIM, POD, REPLICA_SET],
    recorded: &[DEPLOYMENT],
    quiet_period: Duration::from_millis(400),
    invariants: &[
        Invariant {
            name: "one claim per pod",
            holds: has_one_claim_per_pod,
        },
        Invariant {
            name: "one pod per claim, outside a migration",
            holds: |transition| {
                let name = transition.updated(POD).or(transition.updated(CLAIM)).map(
                    |(_, new)| match new.label(CLAIMED_BY_LABEL) {
                        "" => new.name(),
                        holder => holder,
                    },
                )?;
                let is_migrating = transition
                    .namespace
                    .get(CLAIM, name)?
                    .at("/spec/sourcePod")
                    .is_object();
                let held = bound_pods(transition.namespace)
                    .into_iter()
                    .filter(|pod| pod.label(CLAIMED_BY_LABEL) == name);
                Some(held.count() <= 1 + usize::from(is_migrating))
            },
        },
        Invariant {
            name: "the controller never takes the ready claims below the replicas",
            holds: keeps_its_ready_claims,
        },
        Invariant {
            name: "never more claims than replicas, plus one in a rollout",
            holds: |transition| {
                transition.created(CLAIM)?;
                let counted = transition
                    .namespace
                    .live(CLAIM)
                    .into_iter()
                    .filter(|claim| claim.text("/status/phase") != "Lost");
                let surge = transition
                    .earlier(CLAIM)
                    .any(|claim| claim.text("/status/phase") == "Outdated");
                Some(counted.count() <= transition.replicas().max()? + usize::from(surge))
            },
        },
        Invariant {
            name: "a Deployment's pod serves one claim only, which owns it meanwhile",
            holds: |transition| {
                let (old, new) = transition
                    .updated(POD)
                    .filter(|(_, new)| !new.annotation(VERSION_ANNOTATION).is_empty())?;
                Some(match new.label(PHASE_LABEL) {
                    "Idle" => old.label(PHASE_LABEL) == "Idle",
                    "Bound" => {
                        let owners = new.list("/metadata/ownerReferences");
                        owners
                            .iter()
                            .any(|owner| owner["name"] == new.label(CLAIMED_BY_LABEL))
                    }
                    _ => true,
                })
            },
        },
    ],
    is_settled,
    state,
    side_effects: |namespace| json!(pods_in_pool_phase(namespace, "Idle").len()),
    scenarios: || {
        let pool = || {
            vec![Edit::Create(
                DEPLOYMENT,
                POOL_NAME.into(),
                pool_deployment(),
            )]
        };
        let ownerless_pods = || {
            ["p1", "p2"]
                .map(|name| Edit::Create(POD, name.into(), fixtures::idle_pool_pod()))
                .into()
        };
        let delete_all = |_: &NamespaceState| {
            vec![
                Edit::Delete(CLAIM_SET, PARENT.into()),
                Edit::Delete(DEPLOYMENT, POOL_NAME.into()),
            ]
        };
        let scenario = |name: &str, steps| Scenario {
            name: format!("claimset/{name}"),
            steps,
        };
        vec![
            scenario("rollout", vec![create(pool), change_template(), scale(0)]),
            scenario("migrate", vec![create(ownerless_pods), migrate(0)]),
            scenario(
                "loss",
                vec![
                    create(pool),
                    disrupt_pod(PodLoss::Deletion, 0, bound_pods),
                    Step::new("delete it all", delete_all).deleting_parent(),
                ],
            ),
        ]
    },
    random_step: |rng| match rng.usize(..10) {
        replicas @ 0..4 => scale(replicas),
        4 | 5 => change_template(),
        6 => mark_as_outdated(rng.usize(..9)),
        7 => migrate(rng.usize(..9)),
        _ => {
            let loss = if rng.bool() {
                PodLoss::Deletion
            } else {
                PodLoss::Failure
            };
            disrupt_pod(loss, rng.usize(..9), bound_pods)
        }
    },
};

pub(super) fn has_one_claim_per_pod(transition: &Transition<'_>) -> Option<bool> {
    let taken_over = transition.updated(POD).is_some_and(|(old, new)| {
        old.label(PHASE_LABEL) != "Idle"
            && new.label(PHASE_LABEL) == "Bound"
            && old.label(CLAIMED_BY_LABEL) != new.label(CLAIMED_BY_LABEL)
    });
    let mut pods = HashSet::new();
    Some(
        !taken_over
            && ready_claims(transition.namespace)
                .iter()
                .all(|claim| pods.insert(claim.text(BOUND_POD))),
    )
}

/// The controller could lower the number of ready claims by deleting a claim, releasing its pod or
/// marking it pending. A claim may stop being ready only because its pod was lost.
fn keeps_its_ready_claims(transition: &Transition<'_>) -> Option<bool> {
    let ready = ready_claims(transition.namespace);
    if let Some((old, new)) = transition.updated(POD) {
        let is_released = old.label(PHASE_LABEL) == "Bound" && new.label(PHASE_LABEL) != "Bound";
        return is_released.then(|| {
            ready
                .iter()
                .all(|claim| claim.text(BOUND_POD) != new.name())
        });
    }
    if transition.deleted(CLAIM).is_some_and(is_ready) {
        return Some(ready.len() >= transition.replicas().min()?);
    }
    let (old, _) = transition
        .updated(CLAIM)
        .filter(|(old, new)| is_ready(old) && !is_ready(new))?;
    // A deleted claim was checked at its deletion. Such a claim reports `Lost` once it has released
    // its pod.
    let has_released = |pod: &Value| {
        old.is_terminating()
            && (pod.label(PHASE_LABEL), pod.label(CLAIMED_BY_LABEL)) != ("Bound", old.name())
    };
    let pod = transition.namespace.get(POD, old.text(BOUND_POD));
    Some(pod.is_none_or(|pod| pod.is_terminating() || !pod.is("Ready") || has_released(pod)))
}

fn pool_deployment() -> Value {
    let mut template = fixtures::idle_pool_pod();
    template["metadata"]["annotations"] = json!({VERSION_ANNOTATION: "0"});
    let selector = json!({"matchLabels": template["metadata"]["labels"]});
    fixtures::spec(json!({"replicas": 1, "selector": selector, "template": template}))
}

/// Creates a set of one claim, and the pool that `pool` describes.
fn create(pool: fn() -> Vec<Edit>) -> Step {
    let set = Edit::Create(CLAIM_SET, PARENT.into(), fixtures::claim_set(1));
    Step::new("create it and its pool", move |_| {
        pool().into_iter().chain([set.clone()]).collect()
    })
}

fn scale(replicas: usize) -> Step {
    Step::patch(CLAIM_SET, json!({"replicas": replicas}))
}

fn change_template() -> Step {
    let change = |pool: &Value| {
        let template = json!({"metadata": {"annotations": {VERSION_ANNOTATION: pool.at("/metadata/generation").to_string()}}});
        Edit::Patch(
            DEPLOYMENT,
            POOL_NAME.into(),
            fixtures::spec(json!({"template": template})),
        )
    };
    Step::new("change the pool's template", move |namespace| {
        namespace
            .get(DEPLOYMENT, POOL_NAME)
            .map(change)
            .into_iter()
            .collect()
    })
}

fn mark_as_outdated(position: usize) -> Step {
    let label = |pod: &Value| {
        Edit::Patch(
            POD,
            pod.name().into(),
            json!({"metadata": {"labels": {OUTDATED_LABEL: "y"}}}),
        )
    };
    Step::new("mark a bound pod as outdated", move |namespace| {
        pick(bound_pods(namespace), position)
            .map(label)
            .into_iter()
            .collect()
    })
}

fn migrate(position: usize) -> Step {
    let edit = |(claim, target): (&Value, &Value)| {
        let spec =
            json!({"podName": target.name(), "sourcePod": {"podName": claim.at("/spec/podName")}});
        Edit::Patch(CLAIM, claim.name().into(), fixtures::spec(spec))
    };
    Step::new("move a claim to an idle pod", move |namespace| {
        pick(namespace.all(CLAIM), position)
            .zip(pods_in_pool_phase(namespace, "Idle").pop())
            .map(edit)
            .into_iter()
            .collect()
    })
}

pub(super) fn pods_in_pool_phase<'a>(namespace: &'a NamespaceState, phase: &str) -> Vec<&'a Value> {
    namespace
        .all(POD)
        .into_iter()
        .filter(|pod| pod.label(PHASE_LABEL) == phase)
        .collect()
}

pub(super) fn bound_pods(namespace: &NamespaceState) -> Vec<&Value> {
    pods_in_pool_phase(namespace, "Bound")
}

fn is_ready(claim: &Value) -> bool {
    matches!(claim.text("/status/phase"), "Bound" | "Outdated")
}

pub(super) fn ready_claims(namespace: &NamespaceState) -> Vec<&Value> {
    namespace
        .live(CLAIM)
        .into_iter()
        .filter(|claim| is_ready(claim))
        .collect()
}

fn is_settled(namespace: &NamespaceState) -> bool {
    let (claims, pods, bound) = (
        namespace.all(CLAIM),
        namespace.all(POD),
        bound_pods(namespace),
    );
    let Some(set) = namespace.get(CLAIM_SET, PARENT) else {
        return claims.is_empty() && pods.is_empty();
    };
    let is_bound_correctly = |pod: &&Value| {
        let holds = |claim: &Value| {
            [claim.text("/spec/podName"), claim.text(BOUND_POD)] == [pod.name(); 2]
                && claim.text("/status/phase") == "Bound"
                && claim.is("Ready")
                && claim.at("/spec/sourcePod").is_null()
                && claim.at("/status/migrate").is_null()
        };
        let listed = set
            .list("/status/claims")
            .iter()
            .any(|claim| claim.text("/store/string") == pod.name());
        listed
            && namespace
                .get(CLAIM, pod.label(CLAIMED_BY_LABEL))
                .is_some_and(holds)
            && pod.label(OUTDATED_LABEL).is_empty()
    };
    let idle = pods_in_pool_phase(namespace, "Idle").len();
    let is_full = |pool: &Value| {
        let version = pool.at("/spec/template").annotation(VERSION_ANNOTATION);
        is_observed(pool)
            && pool.at("/spec/replicas") == idle
            && pods
                .iter()
                .all(|pod| pod.annotation(VERSION_ANNOTATION) == version)
    };
    set.is("Ready")
        && [set.at("/spec/replicas"); 2] == [claims.len(), bound.len()]
        && bound.iter().all(is_bound_correctly)
        && pods.len() == bound.len() + idle
        && pods.iter().all(|pod| pod.is("Ready"))
        && namespace.get(DEPLOYMENT, POOL_NAME).is_none_or(is_full)
        && !pods
            .iter()
            .chain(&claims)
            .chain([&set])
            .any(|object| object.is_terminating())
}

fn state(namespace: &NamespaceState) -> Value {
    let counts = ["replicas", "readyReplicas", "updatedReplicas"];
    json!(
        namespace
            .get(CLAIM_SET, PARENT)
            .map(|set| [status_fields(set, &counts), condition_summary(set)])
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::faults::{invariant::check, recorder::Change};

    #[test]
    fn a_claim_with_a_live_pod_may_be_lost_only_once_it_is_deleted_and_has_released_the_pod() {
        let may_be_lost = |deleted: Option<&str>, pods_phase: &str| {
            let pod = json!({
                "metadata": {"name": "p", "labels": {PHASE_LABEL: pods_phase, CLAIMED_BY_LABEL: "c"}},
                "status": {"conditions": [{"type": "Ready", "status": "True"}]},
            });
            let claim = |phase: &str| {
                let status = json!({"phase": phase, "store": {"string": "p"}});
                json!({"metadata": {"name": "c", "deletionTimestamp": deleted}, "status": status})
            };
            let changes = [(POD, pod), (CLAIM, claim("Bound")), (CLAIM, claim("Lost"))].map(
                |(kind, object)| Change {
                    kind,
                    object: object.into(),
                    removed: false,
                },
            );
            check(&SUBJECT, &changes, &HashSet::new()).is_ok()
        };
        let deleted = Some("2026-01-01T00:00:00Z");
        assert!(may_be_lost(deleted, "Draining"));
        assert!(!may_be_lost(deleted, "Bound"));
        assert!(!may_be_lost(None, "Draining"));
    }
}
