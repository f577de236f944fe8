use std::time::Duration;

use serde_json::{Value, json};

use super::{all_pods, figures, harm_pod, is_observed, verdicts};
use crate::{
    Binary, Json,
    faults::{Invariant, MAIN, Scenario, Step, Subject, World},
    fixtures,
    kinds::{POD, SANDBOX},
    sandboxes::ENDPOINTS,
};

pub(super) const SUBJECT: Subject = Subject {
    name: "sandbox",
    binary: Binary::Sandbox,
    flags: &[],
    watched: &[SANDBOX, POD],
    recorded: &[],
    lull: Duration::from_millis(400),
    invariants: &[
        Invariant {
            name: "a wanted pod is never deleted",
            holds: |moment| Some(index(moment.deleted(POD)?)? >= moment.replicas().min()?),
        },
        Invariant {
            name: "no pod is created beyond the replicas",
            holds: |moment| Some(index(moment.created(POD)?)? < moment.replicas().max()?),
        },
        Invariant {
            name: "a sandbox does not start to run before it has an endpoint",
            holds: |moment| {
                let (old, new) = moment.updated(SANDBOX)?;
                let starts = old.text("/status/phase") != "Succeed"
                    && new.text("/status/phase") == "Succeed";
                starts.then(|| new.annotation(ENDPOINTS).contains('.'))
            },
        },
    ],
    is_settled,
    state,
    traces: |_| Value::Null,
    scenarios: || {
        let steps = vec![
            Step::create(SANDBOX, fixtures::sandbox(2)),
            scale(3),
            harm_pod(true, 0, all_pods),
            harm_pod(false, 2, all_pods),
            scale(1),
            Step::patch(SANDBOX, json!({"expireTime": "2000-01-01T00:00:00Z"})).ending_main(),
        ];
        vec![Scenario {
            name: "sandbox/life".into(),
            steps,
        }]
    },
    random_step: |rng| {
        // No pod fails: whether it outlives a immediate dip in the replicas would depend on timing.
        if rng.bool() {
            scale(rng.usize(..5))
        } else {
            harm_pod(true, rng.usize(..9), all_pods)
        }
    },
};

pub(super) fn scale(replicas: usize) -> Step {
    Step::patch(SANDBOX, json!({"replicas": replicas}))
}

fn index(pod: &Value) -> Option<usize> {
    pod.name().rsplit('-').next()?.parse().ok()
}

fn is_settled(world: &World) -> bool {
    let pods = world.all(POD);
    let Some(sandbox) = world.get(SANDBOX, MAIN) else {
        return pods.is_empty();
    };
    let ready = pods.iter().filter(|pod| pod.is("Ready")).count();
    let failed = pods
        .iter()
        .filter(|pod| pod.text("/status/phase") == "Failed")
        .count();
    let addresses: Value = pods
        .iter()
        .map(|pod| {
            if pod.is("Ready") {
                pod.text("/status/podIP")
            } else {
                ""
            }
        })
        .collect();
    is_observed(sandbox)
        && sandbox.at("/spec/expireTime").is_null()
        && pods
            .iter()
            .enumerate()
            .all(|(position, pod)| index(pod) == Some(position) && !pod.is_terminating())
        && [sandbox.at("/spec/replicas"), sandbox.at("/status/replicas")] == [ready + failed; 2]
        && (pods.len(), &json!(ready)) == (ready + failed, sandbox.at("/status/ready"))
        && serde_json::from_str::<Value>(sandbox.annotation(ENDPOINTS))
            .is_ok_and(|endpoints| endpoints == addresses)
        && sandbox.is(if failed > 0 { "Stalled" } else { "AllReady" })
}

fn state(world: &World) -> Value {
    let status = world.get(SANDBOX, MAIN).map(|sandbox| {
        [
            figures(sandbox, &["phase", "replicas", "allocated", "ready"]),
            verdicts(sandbox),
        ]
    });
    let pods: Value = world
        .all(POD)
        .iter()
        .map(|pod| (pod.name(), pod.text("/status/phase")))
        .collect();
    json!([status, pods])
}
