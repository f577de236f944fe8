//! The invariants and scenarios of a batch's arrays, retries and stages.
//!
//! An array is a RadixBatch whose jobs are made from numbered items. A stage is a batch or a job that
//! waits for its predecessors. No scenario here reruns an item that has succeeded.

use std::{collections::HashSet, time::Duration};

use drover_api::batch::{
    ArrayStatus, BATCH_LABEL, FinalPhase, JOB_LABEL, POD_FINALIZER, RUN_ANNOTATION,
};
use serde_json::{Value, json};

use super::{
    batch::{entry, has_ended, has_exited, is_final},
    condition_summary, is_observed, pick, status_fields,
};
use crate::{
    Binary, Json,
    faults::{Edit, Invariant, NamespaceState, PARENT, Scenario, Step, Subject, Transition},
    fixtures,
    kinds::{BATCH, CONFIG_MAP, JOB, POD},
};

/// The name of the batch that [`PARENT`] waits for.
const FIRST_STAGE: &str = "first";

pub(super) const SUBJECT: Subject = Subject {
    name: "array",
    binary: Binary::Batch,
    flags: &[],
    watched: &[BATCH, JOB, POD, CONFIG_MAP],
    recorded: &[],
    // The Job controller waits a second before it looks at a pod's change.
    quiet_period: Duration::from_millis(1400),
    invariants: &[
        Invariant {
            name: "no finished item runs again",
            holds: |transition| {
                let job = transition.created(JOB)?;
                let batch = batch_of(transition.namespace, job);
                let is_of_run = |earlier: &&Value| {
                    earlier.annotation(RUN_ANNOTATION) == job.annotation(RUN_ANNOTATION)
                };
                let earlier = || {
                    transition
                        .earlier(JOB)
                        .filter(|earlier| earlier.name() == job.name())
                };
                let failures: HashSet<_> = earlier()
                    .filter(is_of_run)
                    .filter(|it| it.is("Failed"))
                    .map(Json::uid)
                    .collect();
                let retries = batch.at("/spec/retry/limit").as_u64().unwrap_or(0);
                Some(!has_had_success(transition, job.name()) && failures.len() as u64 <= retries)
            },
        },
        Invariant {
            name: "no item is skipped",
            holds: |transition| {
                let (_, batch) = transition.updated(BATCH)?;
                Some(
                    succeeded_items(batch).all(|item| {
                        has_had_success(transition, &format!("{}-{item}", batch.name()))
                    }),
                )
            },
        },
        Invariant {
            name: "a succeeded item has its result stored",
            holds: |transition| {
                let (_, batch) = transition.updated(BATCH)?;
                let results = results(transition.namespace);
                Some(
                    succeeded_items(batch)
                        .all(|item| results[&item] == format!("Succeeded {item}")),
                )
            },
        },
        Invariant {
            name: "no job starts before its predecessors",
            holds: |transition| {
                let job = transition.created(JOB)?;
                let batch = batch_of(transition.namespace, job);
                Some(hold(transition.namespace, batch, job.label(JOB_LABEL)).is_none())
            },
        },
        Invariant {
            name: "never more than maxParallel",
            holds: |transition| {
                let batch = batch_of(transition.namespace, transition.created(JOB)?);
                let running = transition
                    .namespace
                    .all(JOB)
                    .into_iter()
                    .filter(|job| !has_ended(job));
                Some(running.count() as u64 <= batch.at("/spec/maxParallel").as_u64()?)
            },
        },
    ],
    is_settled,
    state,
    side_effects: |_| Value::Null,
    scenarios: || vec![requests(), retries(), stages()],
    random_step: |rng| match rng.u8(..6) {
        0 | 1 => end_job(rng.usize(..9), "Succeeded"),
        2 | 3 => end_job(rng.usize(..9), "Failed"),
        4 => request(json!({"action": "Stop", "indexes": rng.u8(..5).to_string()})),
        _ => request(json!({"action": "Rerun", "phases": ["Failed", "Stopped"]})),
    },
};

fn batch(mut spec: Value) -> Value {
    spec["template"] = fixtures::idle_pod();
    fixtures::spec(spec)
}

fn requests() -> Scenario {
    let steps = vec![
        Step::create(
            BATCH,
            batch(json!({"maxParallel": 2, "array": {"count": 5}})),
        ),
        end_job(0, "Succeeded"),
        end_job(0, "Failed"),
        request(json!({"action": "Stop", "indexes": "3-4"})),
        request(json!({"action": "Rerun", "phases": ["Failed"]})),
        end_job(0, "Succeeded"),
    ];
    Scenario {
        name: "array/requests".into(),
        steps,
    }
}

fn retries() -> Scenario {
    let spec =
        json!({"maxParallel": 1, "array": {"count": 2}, "retry": {"limit": 1, "delaySeconds": 1}});
    let steps = vec![
        Step::create(BATCH, batch(spec)).without_faults(),
        end_job(0, "Failed"),
        end_job(0, "Failed"),
    ];
    Scenario {
        name: "array/retries".into(),
        steps,
    }
}

/// The first stage fails and is rerun. The second then runs its two jobs in the order of their `after`.
fn stages() -> Scenario {
    let jobs = json!([{"name": "late", "after": [{"job": "early"}]}, {"name": "early"}]);
    let create = |name: &str, spec| Edit::Create(BATCH, name.into(), batch(spec));
    let edits = vec![
        create(FIRST_STAGE, json!({"array": {"count": 1}})),
        create(
            PARENT,
            json!({"after": [{"batch": FIRST_STAGE}], "jobs": jobs}),
        ),
    ];
    let steps = vec![
        Step::new("create both stages", move |_| edits.clone()).without_faults(),
        end_job(0, "Failed"),
        request(json!({"action": "Rerun", "phases": ["Failed"]})),
        end_job(0, "Succeeded"),
        end_job(0, "Succeeded"),
    ];
    Scenario {
        name: "array/stages".into(),
        steps,
    }
}

/// Ends the pod of a running job, with a termination message that names `phase` and the job.
fn end_job(position: usize, phase: &'static str) -> Step {
    let end = move |pod: &Value| {
        let (code, reason) = if phase == "Succeeded" {
            (0, "Completed")
        } else {
            (1, "Error")
        };
        let mut container = pod.at("/status/containerStatuses/0").clone();
        let message = format!("{phase} {}", pod.label(JOB_LABEL));
        container["state"] =
            json!({"terminated": {"exitCode": code, "reason": reason, "message": message}});
        let status = json!({"phase": phase, "conditions": [{"type": "Ready", "status": "False"}], "containerStatuses": [container]});
        Edit::PatchStatus(POD, pod.name().into(), status)
    };
    Step::new(format!("end a job as {phase}"), move |namespace| {
        let running = namespace
            .live(POD)
            .into_iter()
            .filter(|pod| !has_exited(pod));
        pick(running.collect(), position)
            .map(end)
            .into_iter()
            .collect()
    })
}

/// Gives the namespace's array its next request.
fn request(request: Value) -> Step {
    Step::new(format!("request {request}"), move |namespace| {
        let edit = |batch: &Value| {
            let mut request = request.clone();
            request["id"] = json!(array_status(batch).last_request + 1);
            Edit::Patch(
                BATCH,
                batch.name().into(),
                fixtures::spec(json!({"array": {"requests": [request]}})),
            )
        };
        namespace
            .all(BATCH)
            .into_iter()
            .filter(|batch| batch.at("/spec/array").is_object())
            .map(edit)
            .collect()
    })
}

fn batch_of<'a>(namespace: &'a NamespaceState, child: &Value) -> &'a Value {
    namespace
        .get(BATCH, child.label(BATCH_LABEL))
        .unwrap_or(&Value::Null)
}

fn array_status(batch: &Value) -> ArrayStatus {
    serde_json::from_value(batch.at("/status/array").clone()).unwrap_or_default()
}

fn succeeded_items(batch: &Value) -> impl Iterator<Item = String> {
    let status = array_status(batch);
    let indexes = 0..status.next.cast_unsigned();
    let names = indexes
        .filter(move |index| status.result_without_entry(*index) == Some(FinalPhase::Succeeded));
    names
        .map(|index| index.to_string())
        .filter(|name| entry(batch, name).is_null())
}

/// Whether a Job called `name` has succeeded before anyone deleted it.
fn has_had_success(transition: &Transition<'_>, name: &str) -> bool {
    let mut versions = transition
        .earlier(JOB)
        .filter(|job| job.name() == name && !job.is_terminating());
    versions.any(|job| job.is("Complete") || job.is("SuccessCriteriaMet"))
}

fn results(namespace: &NamespaceState) -> Value {
    let pages = namespace
        .all(CONFIG_MAP)
        .into_iter()
        .filter(|page| page.at("/metadata/ownerReferences").is_array());
    pages
        .flat_map(|page| page["data"].as_object().cloned().unwrap_or_default())
        .collect()
}

/// The reason for which the predecessors of `job` must hold it.
fn hold(namespace: &NamespaceState, batch: &Value, job: &str) -> Option<&'static str> {
    let of_batches = batch.list("/spec/after").iter().map(|after| {
        let predecessor = namespace
            .get(BATCH, after.text("/batch"))
            .unwrap_or(&Value::Null);
        (predecessor.is("Complete"), predecessor.is("Stalled"))
    });
    let spec = batch
        .list("/spec/jobs")
        .iter()
        .find(|spec| spec["name"] == job);
    let of_jobs = spec
        .into_iter()
        .flat_map(|spec| spec.list("/after"))
        .map(|after| {
            let predecessor = entry(batch, after.text("/job"));
            (predecessor["phase"] == "Succeeded", is_final(predecessor))
        });
    let (_, has_failed) = of_batches
        .chain(of_jobs)
        .find(|(has_succeeded, _)| !has_succeeded)?;
    Some(if has_failed {
        "PredecessorFailed"
    } else {
        "WaitingForPredecessor"
    })
}

fn is_settled(namespace: &NamespaceState) -> bool {
    let is_batch_settled = |batch: &Value| {
        let is_entry_settled = |entry: &Value| {
            let (name, last_attempt) = (
                entry.text("/name"),
                entry.list("/podStatuses").last().unwrap_or(&Value::Null),
            );
            let job = namespace.get(JOB, &format!("{}-{name}", batch.name()));
            match entry.text("/phase") {
                "Running" => namespace
                    .get(POD, last_attempt.text("/name"))
                    .is_some_and(|pod| pod.is("Ready")),
                "Waiting" => hold(namespace, batch, name) == Some(entry.text("/reason")),
                "Succeeded" | "Failed" => {
                    job.is_some_and(|job| job.at("/spec/ttlSecondsAfterFinished").is_number())
                }
                _ => false,
            }
        };
        let (status, counts) = (array_status(batch), batch.at("/status/counts"));
        let is_applied =
            |request: &Value| request["id"].as_i64() <= Some(status.last_request.into());
        let is_full =
            status.waiting().is_empty() || counts["running"] == *batch.at("/spec/maxParallel");
        is_observed(batch)
            && (batch.at("/spec/array").is_null() || (status.items.is_some() && is_full))
            && batch.list("/spec/array/requests").iter().all(is_applied)
            && status
                .stopped
                .iter()
                .all(|index| entry(batch, &index.to_string()).is_null())
            && batch
                .list("/status/jobStatuses")
                .iter()
                .all(is_entry_settled)
    };
    let has_entry = |child: &Value| {
        !child.is_terminating()
            && !entry(batch_of(namespace, child), child.label(JOB_LABEL)).is_null()
    };
    let is_pod_settled = |pod: &Value| {
        let has_job = namespace
            .all(JOB)
            .iter()
            .any(|job| job.uid() == pod.text("/metadata/ownerReferences/0/uid"));
        has_job
            && !(has_exited(pod)
                && pod
                    .list("/metadata/finalizers")
                    .contains(&json!(POD_FINALIZER)))
    };
    namespace.get(BATCH, PARENT).is_some()
        && namespace.all(BATCH).into_iter().all(is_batch_settled)
        && namespace.all(JOB).into_iter().all(has_entry)
        && namespace.all(POD).into_iter().all(is_pod_settled)
}

fn state(namespace: &NamespaceState) -> Value {
    let of_batch = |batch: &Value| {
        let of_entry = |entry: &Value| {
            json!([
                entry["name"],
                entry["phase"],
                entry["reason"],
                entry["failed"]
            ])
        };
        let entries: Value = batch
            .list("/status/jobStatuses")
            .iter()
            .map(of_entry)
            .collect();
        json!([
            status_fields(batch, &["counts", "array", "completedPredecessors"]),
            condition_summary(batch),
            entries
        ])
    };
    let batches: Value = namespace.all(BATCH).into_iter().map(of_batch).collect();
    let jobs: Vec<_> = namespace.all(JOB).into_iter().map(Json::name).collect();
    json!([batches, jobs, results(namespace)])
}
