use std::{collections::HashSet, time::Duration};

use serde_json::{Value, json};

use super::{figures, harm_pod, pick, verdicts};
use crate::{
    Binary, Json,
    faults::{Edit, Invariant, MAIN, Scenario, Step, Subject, World},
    fixtures,
    kinds::{CLAIM, CLAIM_SET, POD},
};

const PHASE: &str = "pool.matrixorigin.io/phase";
const CLAIMED_BY: &str = "pool.matrixorigin.io/claimed-by";
const OUTDATED: &str = "matrixorigin.io/outdated";
const POD_NAME: &str = "/spec/podName";

pub(super) const SUBJECT: Subject = Subject {
    name: "claimset",
    binary: Binary::ClaimSet,
    flags: &[],
    watched: &[CLAIM_SET, CLAIM, POD],
    recorded: &[],
    lull: Duration::from_millis(400),
    invariants: &[
        Invariant {
            name: "a pod never has two holders",
            holds: |moment| {
                let mut pods = HashSet::new();
                let taken_over = moment.updated(POD).is_some_and(|(old, new)| {
                    old.label(PHASE) != "Idle"
                        && new.label(PHASE) == "Bound"
                        && old.label(CLAIMED_BY) != new.label(CLAIMED_BY)
                });
                Some(
                    !taken_over
                        && ready_claims(moment.world).iter().all(|claim| pods.insert(claim.text(POD_NAME))),
                )
            },
        },
        Invariant {
            name: "a claim never changes its pod",
            holds: |moment| {
                moment
                    .updated(CLAIM)
                    .map(|(old, new)| old.at(POD_NAME).is_null() || old.at(POD_NAME) == new.at(POD_NAME))
            },
        },
        Invariant {
            name: "ready claims never drop below the target by our doing",
            holds: |moment| {
                moment.deleted(CLAIM).filter(|claim| is_ready(claim))?;
                Some(ready_claims(moment.world).len() >= moment.replicas().min()?)
            },
        },
        Invariant {
            name: "no claim beyond the replicas, but one in a rollout",
            holds: |moment| {
                moment.created(CLAIM)?;
                let counted = moment
                    .world
                    .live(CLAIM)
                    .into_iter()
                    .filter(|claim| claim.text("/status/phase") != "Lost");
                let surge = moment.earlier(CLAIM).any(|claim| claim.text("/status/phase") == "Outdated");
                Some(counted.count() <= moment.replicas().max()? + usize::from(surge))
            },
        },
    ],
    is_settled,
    state,
    traces: |world| {
        json!(
            ["Idle", "Draining"].map(|phase| world
                .all(POD)
                .iter()
                .filter(|pod| pod.label(PHASE) == phase)
                .count())
        )
    },
    scenarios: || {
        let rollout =
            vec![with_pods(3, Step::create(CLAIM_SET, fixtures::claim_set(2))), outdate(0), scale(1)];
        let loss = vec![
            with_pods(2, Step::create(CLAIM_SET, fixtures::claim_set(1))),
            harm_pod(true, 0, bound_pods),
            Step::new("delete it", |_| vec![Edit::Delete(CLAIM_SET, MAIN.into())]).ending_main(),
        ];
        vec![
            Scenario { name: "claimset/rollout".into(), steps: rollout },
            Scenario { name: "claimset/loss".into(), steps: loss },
        ]
    },
    random_step: |rng| match rng.usize(..8) {
        replicas @ 0..4 => with_pods(replicas, scale(replicas)),
        4 | 5 => with_pods(1, outdate(rng.usize(..9))),
        _ => with_pods(1, harm_pod(rng.bool(), rng.usize(..9), bound_pods)),
    },
};

fn scale(replicas: usize) -> Step {
    Step::patch(CLAIM_SET, json!({"replicas": replicas}))
}

fn outdate(position: usize) -> Step {
    let label =
        |pod: &Value| Edit::Patch(POD, pod.name().into(), json!({"metadata": {"labels": {OUTDATED: "y"}}}));
    Step::new("outdate a bound pod", move |world| {
        pick(bound_pods(world), position).map(label).into_iter().collect()
    })
}

/// `step`, after `count` more pods for the pool, so that it never runs dry.
fn with_pods(count: usize, step: Step) -> Step {
    let then = step.edits;
    let edits = move |world: &World| {
        let next =
            world.all(POD).iter().filter_map(|pod| pod.name()[1..].parse::<usize>().ok()).max().unwrap_or(0)
                + 1;
        let pods = (next..next + count)
            .map(|number| Edit::Create(POD, format!("p{number:02}"), fixtures::idle_pool_pod()));
        pods.chain(then(world)).collect()
    };
    Step { edits: Box::new(edits), ..step }
}

fn bound_pods(world: &World) -> Vec<&Value> {
    world.all(POD).into_iter().filter(|pod| pod.label(PHASE) == "Bound").collect()
}

fn is_ready(claim: &Value) -> bool {
    matches!(claim.text("/status/phase"), "Bound" | "Outdated")
}

fn ready_claims(world: &World) -> Vec<&Value> {
    world.live(CLAIM).into_iter().filter(|claim| is_ready(claim)).collect()
}

fn is_settled(world: &World) -> bool {
    let (claims, bound) = (world.all(CLAIM), bound_pods(world));
    let Some(set) = world.get(CLAIM_SET, MAIN) else { return claims.is_empty() && bound.is_empty() };
    let is_held = |pod: &&Value| {
        let holds = |claim: &Value| {
            claim.text(POD_NAME) == pod.name() && claim.text("/status/phase") == "Bound" && claim.is("Ready")
        };
        let listed = set.list("/status/claims").iter().any(|claim| claim.text("/store/string") == pod.name());
        listed
            && world.get(CLAIM, pod.label(CLAIMED_BY)).is_some_and(holds)
            && pod.is("Ready")
            && pod.label(OUTDATED).is_empty()
    };
    set.is("Ready")
        && [set.at("/spec/replicas"); 2] == [claims.len(), bound.len()]
        && bound.iter().all(is_held)
        && !world.all(POD).into_iter().chain(claims).chain([set]).any(Json::is_terminating)
}

fn state(world: &World) -> Value {
    json!(world.get(CLAIM_SET, MAIN).map(|set| [figures(set, &["replicas", "readyReplicas"]), verdicts(set)]))
}
