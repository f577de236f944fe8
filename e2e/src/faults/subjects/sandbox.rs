//! The invariants and scenarios of sandboxes that create their own pods.
//!
//! A sandbox is a BatchSandbox, OpenSandbox's resource for a group of isolated pods. Its endpoints
//! are the addresses of its ready pods.

use std::time::Duration;

use serde_json::{Value, json};

use super::{PodLoss, condition_summary, disrupt_pod, is_observed, live_pods, status_fields};
use crate::{
    Binary, Json,
    faults::{Invariant, NamespaceState, PARENT, Scenario, Step, Subject},
    fixtures,
    kinds::{POD, SANDBOX},
    sandboxes::ENDPOINTS_ANNOTATION,
};

pub(super) const SUBJECT: Subject = Subject {
    name: "sandbox",
    binary: Binary::Sandbox,
    flags: &[],
    watched: &[SANDBOX, POD],
    recorded: &[],
    quiet_period: Duration::from_millis(400),
    invariants: &[
        Invariant {
            name: "no pod within the replicas is deleted",
            holds: |transition| {
                Some(index(transition.deleted(POD)?)? >= transition.replicas().min()?)
            },
        },
        Invariant {
            name: "no pod is created beyond the replicas",
            holds: |transition| {
                Some(index(transition.created(POD)?)? < transition.replicas().max()?)
            },
        },
        Invariant {
            name: "a sandbox does not start to run before it has an endpoint",
            holds: |transition| {
                let (old, new) = transition.updated(SANDBOX)?;
                let starts = old.text("/status/phase") != "Succeed"
                    && new.text("/status/phase") == "Succeed";
                starts.then(|| new.annotation(ENDPOINTS_ANNOTATION).contains('.'))
            },
        },
    ],
    is_settled,
    state,
    side_effects: |_| Value::Null,
    scenarios: || {
        let steps = vec![
            Step::create(SANDBOX, fixtures::sandbox(2)),
            scale(3),
            disrupt_pod(PodLoss::Deletion, 0, live_pods),
            disrupt_pod(PodLoss::Failure, 2, live_pods),
            scale(1),
            Step::patch(SANDBOX, json!({"expireTime": "2000-01-01T00:00:00Z"})).deleting_parent(),
        ];
        vec![Scenario {
            name: "sandbox/life".into(),
            steps,
        }]
    },
    random_step: |rng| {
        // No step fails a pod, because timing would decide whether that pod survives a brief drop
        // in the replicas.
        if rng.bool() {
            scale(rng.usize(..5))
        } else {
            disrupt_pod(PodLoss::Deletion, rng.usize(..9), live_pods)
        }
    },
};

pub(super) fn scale(replicas: usize) -> Step {
    Step::patch(SANDBOX, json!({"replicas": replicas}))
}

fn index(pod: &Value) -> Option<usize> {
    pod.name().rsplit('-').next()?.parse().ok()
}

fn is_settled(namespace: &NamespaceState) -> bool {
    let pods = namespace.all(POD);
    let Some(sandbox) = namespace.get(SANDBOX, PARENT) else {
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
        && serde_json::from_str::<Value>(sandbox.annotation(ENDPOINTS_ANNOTATION))
            .is_ok_and(|endpoints| endpoints == addresses)
        && sandbox.is(if failed > 0 { "Stalled" } else { "AllReady" })
}

fn state(namespace: &NamespaceState) -> Value {
    let status = namespace.get(SANDBOX, PARENT).map(|sandbox| {
        [
            status_fields(sandbox, &["phase", "replicas", "allocated", "ready"]),
            condition_summary(sandbox),
        ]
    });
    let pods: Value = namespace
        .all(POD)
        .iter()
        .map(|pod| (pod.name(), pod.text("/status/phase")))
        .collect();
    json!([status, pods])
}
