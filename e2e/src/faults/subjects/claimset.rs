use std::{collections::HashSet, time::Duration};

use serde_json::{Value, json};

use super::{condition_summary, disrupt_pod, is_observed, pick, status_fields};
use crate::{
    Binary, Json,
    faults::{Edit, Invariant, MAIN, Scenario, Step, Subject, Transition, World},
    fixtures,
    kinds::{CLAIM, CLAIM_SET, DEPLOYMENT, POD, REPLICA_SET},
};

const PHASE: &str = "pool.matrixorigin.io/phase";
const CLAIMED_BY: &str = "pool.matrixorigin.io/claimed-by";
const OUTDATED: &str = "matrixorigin.io/outdated";
const BOUND_POD: &str = "/status/store/string";
const POOL: &str = "warm";
/// Scenarios change the pool's template through this annotation.
const VERSION: &str = "version";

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
                    |(_, new)| match new.label(CLAIMED_BY) {
                        "" => new.name(),
                        holder => holder,
                    },
                )?;
                let is_moving = transition
                    .world
                    .get(CLAIM, name)?
                    .at("/spec/sourcePod")
                    .is_object();
                let held = bound_pods(transition.world)
                    .into_iter()
                    .filter(|pod| pod.label(CLAIMED_BY) == name);
                Some(held.count() <= 1 + usize::from(is_moving))
            },
        },
        Invariant {
            name: "ready never falls below the target by our doing",
            holds: keeps_its_ready_claims,
        },
        Invariant {
            name: "no claim beyond the replicas, but one in a rollout",
            holds: |transition| {
                transition.created(CLAIM)?;
                let counted = transition
                    .world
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
                    .filter(|(_, new)| !new.annotation(VERSION).is_empty())?;
                Some(match new.label(PHASE) {
                    "Idle" => old.label(PHASE) == "Idle",
                    "Bound" => {
                        let owners = new.list("/metadata/ownerReferences");
                        owners
                            .iter()
                            .any(|owner| owner["name"] == new.label(CLAIMED_BY))
                    }
                    _ => true,
                })
            },
        },
    ],
    is_settled,
    state,
    side_effects: |world| json!(pods_in(world, "Idle").len()),
    scenarios: || {
        let pool = || vec![Edit::Create(DEPLOYMENT, POOL.into(), deployment())];
        let loose_pods = || {
            ["p1", "p2"]
                .map(|name| Edit::Create(POD, name.into(), fixtures::idle_pool_pod()))
                .into()
        };
        let delete_all = |_: &World| {
            vec![
                Edit::Delete(CLAIM_SET, MAIN.into()),
                Edit::Delete(DEPLOYMENT, POOL.into()),
            ]
        };
        let scenario = |name: &str, steps| Scenario {
            name: format!("claimset/{name}"),
            steps,
        };
        vec![
            scenario("rollout", vec![create(pool), change_template(), scale(0)]),
            scenario("migrate", vec![create(loose_pods), migrate(0)]),
            scenario(
                "loss",
                vec![
                    create(pool),
                    disrupt_pod(true, 0, bound_pods),
                    Step::new("delete it all", delete_all).ending_main(),
                ],
            ),
        ]
    },
    random_step: |rng| match rng.usize(..10) {
        replicas @ 0..4 => scale(replicas),
        4 | 5 => change_template(),
        6 => outdate(rng.usize(..9)),
        7 => migrate(rng.usize(..9)),
        _ => disrupt_pod(rng.bool(), rng.usize(..9), bound_pods),
    },
};

fn has_one_claim_per_pod(transition: &Transition<'_>) -> Option<bool> {
    let taken_over = transition.updated(POD).is_some_and(|(old, new)| {
        old.label(PHASE) != "Idle"
            && new.label(PHASE) == "Bound"
            && old.label(CLAIMED_BY) != new.label(CLAIMED_BY)
    });
    let mut pods = HashSet::new();
    Some(
        !taken_over
            && ready_claims(transition.world)
                .iter()
                .all(|claim| pods.insert(claim.text(BOUND_POD))),
    )
}

/// The controller could lower the count by deleting a claim, releasing its pod or marking it
/// pending. Only the loss of a pod is not the controller's doing.
fn keeps_its_ready_claims(transition: &Transition<'_>) -> Option<bool> {
    let ready = ready_claims(transition.world);
    if let Some((old, new)) = transition.updated(POD) {
        let is_released = old.label(PHASE) == "Bound" && new.label(PHASE) != "Bound";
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
        old.is_terminating() && (pod.label(PHASE), pod.label(CLAIMED_BY)) != ("Bound", old.name())
    };
    let pod = transition.world.get(POD, old.text(BOUND_POD));
    Some(pod.is_none_or(|pod| pod.is_terminating() || !pod.is("Ready") || has_released(pod)))
}

fn deployment() -> Value {
    let mut template = fixtures::idle_pool_pod();
    template["metadata"]["annotations"] = json!({VERSION: "0"});
    let selector = json!({"matchLabels": template["metadata"]["labels"]});
    fixtures::spec(json!({"replicas": 1, "selector": selector, "template": template}))
}

/// Creates a set of one claim, and the pool that `pool` describes.
fn create(pool: fn() -> Vec<Edit>) -> Step {
    let set = Edit::Create(CLAIM_SET, MAIN.into(), fixtures::claim_set(1));
    Step::new("create it and its pool", move |_| {
        pool().into_iter().chain([set.clone()]).collect()
    })
}

fn scale(replicas: usize) -> Step {
    Step::patch(CLAIM_SET, json!({"replicas": replicas}))
}

fn change_template() -> Step {
    let change = |pool: &Value| {
        let template = json!({"metadata": {"annotations": {VERSION: pool.at("/metadata/generation").to_string()}}});
        Edit::Patch(
            DEPLOYMENT,
            POOL.into(),
            fixtures::spec(json!({"template": template})),
        )
    };
    Step::new("change the pool's template", move |world| {
        world
            .get(DEPLOYMENT, POOL)
            .map(change)
            .into_iter()
            .collect()
    })
}

fn outdate(position: usize) -> Step {
    let label = |pod: &Value| {
        Edit::Patch(
            POD,
            pod.name().into(),
            json!({"metadata": {"labels": {OUTDATED: "y"}}}),
        )
    };
    Step::new("outdate a bound pod", move |world| {
        pick(bound_pods(world), position)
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
    Step::new("move a claim to an idle pod", move |world| {
        pick(world.all(CLAIM), position)
            .zip(pods_in(world, "Idle").pop())
            .map(edit)
            .into_iter()
            .collect()
    })
}

fn pods_in<'a>(world: &'a World, phase: &str) -> Vec<&'a Value> {
    world
        .all(POD)
        .into_iter()
        .filter(|pod| pod.label(PHASE) == phase)
        .collect()
}

fn bound_pods(world: &World) -> Vec<&Value> {
    pods_in(world, "Bound")
}

fn is_ready(claim: &Value) -> bool {
    matches!(claim.text("/status/phase"), "Bound" | "Outdated")
}

fn ready_claims(world: &World) -> Vec<&Value> {
    world
        .live(CLAIM)
        .into_iter()
        .filter(|claim| is_ready(claim))
        .collect()
}

fn is_settled(world: &World) -> bool {
    let (claims, pods, bound) = (world.all(CLAIM), world.all(POD), bound_pods(world));
    let Some(set) = world.get(CLAIM_SET, MAIN) else {
        return claims.is_empty() && pods.is_empty();
    };
    let is_held = |pod: &&Value| {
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
            && world.get(CLAIM, pod.label(CLAIMED_BY)).is_some_and(holds)
            && pod.label(OUTDATED).is_empty()
    };
    let idle = pods_in(world, "Idle").len();
    let is_full = |pool: &Value| {
        let version = pool.at("/spec/template").annotation(VERSION);
        is_observed(pool)
            && pool.at("/spec/replicas") == idle
            && pods.iter().all(|pod| pod.annotation(VERSION) == version)
    };
    set.is("Ready")
        && [set.at("/spec/replicas"); 2] == [claims.len(), bound.len()]
        && bound.iter().all(is_held)
        && pods.len() == bound.len() + idle
        && pods.iter().all(|pod| pod.is("Ready"))
        && world.get(DEPLOYMENT, POOL).is_none_or(is_full)
        && !pods
            .iter()
            .chain(&claims)
            .chain([&set])
            .any(|object| object.is_terminating())
}

fn state(world: &World) -> Value {
    let counts = ["replicas", "readyReplicas", "updatedReplicas"];
    json!(
        world
            .get(CLAIM_SET, MAIN)
            .map(|set| [status_fields(set, &counts), condition_summary(set)])
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::faults::{invariant::check, recorder::Change};

    #[test]
    fn a_claim_beside_its_live_pod_may_be_lost_only_once_it_is_deleted_and_has_released_it() {
        let may_be_lost = |deleted: Option<&str>, pods_phase: &str| {
            let pod = json!({
                "metadata": {"name": "p", "labels": {PHASE: pods_phase, CLAIMED_BY: "c"}},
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
