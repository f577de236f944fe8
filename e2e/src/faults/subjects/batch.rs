//! The invariants and scenarios of the batch controller.
//!
//! A batch is a RadixBatch, the Radix platform's resource for a list of jobs. Each job runs as a
//! Kubernetes Job, and has an entry in the batch's `status.jobStatuses`. A job runs once for each
//! value of its field `restart`. A slot is one unit of `maxParallel`.

use std::{collections::HashSet, time::Duration};

use drover_cluster::images;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::{condition_summary, end_pod, is_observed, pick, status_fields};
use crate::{
    Binary, Json,
    faults::{Edit, Invariant, NamespaceState, PARENT, Scenario, Step, Subject, Transition},
    fixtures::{self, IDLE_SCRIPT},
    kinds::{BATCH, JOB, POD, RADIX_DEPLOYMENT},
};

const RESTART_ANNOTATION: &str = "drover.dev/restart";
const JOB_LABEL: &str = "radix-batch-job-name";

pub(super) const SUBJECT: Subject = Subject {
    name: "batch",
    binary: Binary::Batch,
    flags: &[],
    watched: &[BATCH, JOB, POD, RADIX_DEPLOYMENT],
    recorded: &[],
    // The Job controller waits a second before it looks at a pod's change.
    quiet_period: Duration::from_millis(1400),
    invariants: &[
        Invariant {
            name: "a finished job never runs again",
            holds: |transition| {
                let job = transition.created(JOB)?;
                let recorded = transition
                    .namespace
                    .get(BATCH, PARENT)
                    .map(|batch| entry(batch, job.label(JOB_LABEL)))
                    .is_some_and(|entry| {
                        is_final(entry)
                            && entry.text("/restart") == job.annotation(RESTART_ANNOTATION)
                    });
                Some(!recorded && !earlier_jobs_of_run(transition, job).any(has_ended))
            },
        },
        Invariant {
            name: "a final entry changes only by a restart",
            holds: |transition| {
                let (old, new) = transition.updated(BATCH)?;
                Some(
                    old.list("/status/jobStatuses")
                        .iter()
                        .filter(|old| is_final(old))
                        .map(|old| (old, entry(new, old.text("/name"))))
                        .all(|(old, new)| {
                            old["restart"] != new["restart"]
                                || ["phase", "reason", "endTime"]
                                    .iter()
                                    .all(|field| old[field] == new[field])
                        }),
                )
            },
        },
        Invariant {
            name: "a job is not Stopped while its Job exists",
            holds: |transition| {
                let (_, batch) = transition.updated(BATCH)?;
                Some(
                    transition
                        .namespace
                        .live(JOB)
                        .iter()
                        .all(|job| entry(batch, job.label(JOB_LABEL))["phase"] != "Stopped"),
                )
            },
        },
        Invariant {
            name: "one restart value gives one run",
            holds: |transition| {
                let job = transition.created(JOB)?;
                Some(
                    !earlier_jobs_of_run(transition, job)
                        .any(|earlier| earlier.at("/status/startTime").is_string()),
                )
            },
        },
        Invariant {
            name: "a disrupted job is never Succeeded",
            holds: |transition| {
                let (old, new) = transition.updated(BATCH)?;
                let has_succeeded = |batch, job| entry(batch, job)["phase"] == "Succeeded";
                let jobs = new
                    .list("/status/jobStatuses")
                    .iter()
                    .map(|entry| entry.text("/name"));
                let mut succeeded =
                    jobs.filter(|job| has_succeeded(new, job) && !has_succeeded(old, job));
                Some(succeeded.all(|job| {
                    !was_last_pod_disrupted(transition, |pod| pod.label(JOB_LABEL) == job)
                }))
            },
        },
        Invariant {
            name: "one live pod per job",
            holds: |transition| {
                let job = transition.created(POD)?.label(JOB_LABEL);
                Some(
                    running_pods(transition.namespace)
                        .filter(|pod| pod.label(JOB_LABEL) == job)
                        .count()
                        <= 1,
                )
            },
        },
        Invariant {
            name: "never more than maxParallel",
            holds: |transition| {
                transition.created(JOB)?;
                let limit = transition
                    .specs()
                    .filter_map(|spec| spec["maxParallel"].as_u64())
                    .max()?;
                let busy = transition
                    .namespace
                    .all(JOB)
                    .into_iter()
                    .filter(|job| !has_ended(job))
                    .chain(running_pods(transition.namespace));
                Some(
                    busy.map(|object| object.label(JOB_LABEL))
                        .collect::<HashSet<_>>()
                        .len() as u64
                        <= limit,
                )
            },
        },
    ],
    is_settled,
    state,
    side_effects: |_| Value::Null,
    scenarios: || {
        vec![
            run_and_stop(),
            restart_twice(),
            restore_from_backup(),
            disrupt(),
        ]
    },
    random_step: |rng| match rng.u8(..7) {
        0 | 1 => end_job(
            rng.usize(..9),
            if rng.bool() { "Succeeded" } else { "Failed" },
        ),
        2 => stop(rng.usize(..9)),
        3 => expire_a_job(),
        4 => restart(rng.usize(..9), rng.u32(..)),
        5 => disrupt_job(rng.usize(..9), Disruption::Eviction),
        _ => edit_jobs("add a job", |_, jobs| {
            jobs.push(json!({"name": format!("j{}", jobs.len())}))
        }),
    },
};

fn run_and_stop() -> Scenario {
    let jobs = json!([{"name": "j0"}, {"name": "j1"}, {"name": "j2"}]);
    let batch =
        fixtures::spec(json!({"template": fixtures::idle_pod(), "maxParallel": 2, "jobs": jobs}));
    let steps = vec![
        Step::create(BATCH, batch),
        end_job(0, "Succeeded"),
        expire_a_job(),
        stop(0),
        end_job(0, "Failed"),
    ];
    Scenario {
        name: "batch/run".into(),
        steps,
    }
}

/// Restarts one job twice. At the first restart the job is running, and keeps its slot. By the
/// second restart the job has failed and the other job has the slot, so the new run has to wait.
fn restart_twice() -> Scenario {
    let jobs = json!([{"name": "j0"}, {"name": "j1"}]);
    let batch =
        fixtures::spec(json!({"template": fixtures::idle_pod(), "maxParallel": 1, "jobs": jobs}));
    let steps = vec![
        Step::create(BATCH, batch),
        restart(0, 1),
        end_job(0, "Failed"),
        restart(0, 2),
        stop(1),
    ];
    Scenario {
        name: "batch/restart".into(),
        steps,
    }
}

/// Restarts a job as Radix's scheduler does. The step always waits for the previous one to settle,
/// because timing would otherwise decide whether a run is skipped and another job gets its slot.
fn restart(position: usize, value: u32) -> Step {
    let restart = move |_: &Value, jobs: &mut Vec<Value>| {
        pick(jobs.iter_mut().collect(), position)
            .into_iter()
            .for_each(|job| {
                (job["stop"], job["restart"]) = (json!(false), json!(value.to_string()))
            });
    };
    Step {
        spec_only: false,
        ..edit_jobs("restart a job", restart)
    }
}

/// Disrupts the pods of three jobs, of which only the first may run again. Each pod exits with 0,
/// so each Job is `Complete`.
fn disrupt() -> Scenario {
    let jobs = json!([{"name": "j0", "safeToRestart": true}, {"name": "j1"}, {"name": "j2"}]);
    let batch =
        fixtures::spec(json!({"template": fixtures::idle_pod(), "maxParallel": 2, "jobs": jobs}));
    let steps = vec![
        Step::create(BATCH, batch).without_faults(),
        disrupt_job(0, Disruption::Eviction),
        disrupt_job(1, Disruption::Deletion).while_down(),
        disrupt_job(1, Disruption::NodeShutdown),
        end_job(0, "Succeeded"),
    ];
    Scenario {
        name: "batch/disrupt".into(),
        steps,
    }
}

#[derive(Clone, Copy, Debug)]
enum Disruption {
    Eviction,
    Deletion,
    NodeShutdown,
}

fn disrupt_job(position: usize, disruption: Disruption) -> Step {
    let edits = move |pod: &Value| {
        let mark_as_disrupted = |reason: &str, phase: &str| {
            let mut conditions = pod.list("/status/conditions").to_vec();
            // Kubernetes resets a `DisruptionTarget` condition that is old or has no time.
            let now = Timestamp::now().to_string();
            conditions.push(json!({"type": "DisruptionTarget", "status": "True", "reason": reason, "lastTransitionTime": now}));
            Edit::PatchStatus(
                POD,
                pod.name().into(),
                json!({"phase": phase, "conditions": conditions}),
            )
        };
        let delete = Edit::Delete(POD, pod.name().into());
        match disruption {
            Disruption::Eviction => vec![
                mark_as_disrupted("EvictionByEvictionAPI", "Running"),
                delete,
            ],
            Disruption::Deletion => vec![delete],
            Disruption::NodeShutdown => {
                vec![mark_as_disrupted("TerminationByKubelet", "Succeeded")]
            }
        }
    };
    Step::new(format!("disrupt a job: {disruption:?}"), move |namespace| {
        pick(pods_of_running_jobs(namespace), position)
            .map(edits)
            .unwrap_or_default()
    })
}

/// Whether the newest of the pods that pass `is_candidate` was deleted or marked for disruption
/// before it had ended.
fn was_last_pod_disrupted(
    transition: &Transition<'_>,
    is_candidate: impl Fn(&Value) -> bool,
) -> bool {
    let mut seen = HashSet::new();
    let newest = transition
        .earlier(POD)
        .filter(|pod| is_candidate(pod) && seen.insert(pod.uid()))
        .last();
    let is_disrupted =
        |pod: &Value| pod.is_terminating() || pod.condition("DisruptionTarget")["status"] == "True";
    let mut versions = transition
        .earlier(POD)
        .filter(|pod| newest.is_some_and(|newest| newest.uid() == pod.uid()));
    versions
        .find(|pod| is_disrupted(pod) || has_exited(pod))
        .is_some_and(is_disrupted)
}

/// Returns the earlier versions of the Jobs of `job`'s run, except the Jobs that a disruption
/// allows `job` to replace.
fn earlier_jobs_of_run<'a>(
    transition: &'a Transition<'_>,
    job: &'a Value,
) -> impl Iterator<Item = &'a Value> {
    let is_this_job = |spec: &&Value| spec["name"] == job.label(JOB_LABEL);
    let spec = transition
        .namespace
        .get(BATCH, PARENT)
        .and_then(|batch| batch.list("/spec/jobs").iter().find(is_this_job));
    let may_run_again = spec.is_some_and(|spec| spec["safeToRestart"] == true);
    let was_disrupted = move |earlier: &Value| {
        was_last_pod_disrupted(transition, |pod| {
            pod.text("/metadata/ownerReferences/0/uid") == earlier.uid()
        })
    };
    transition
        .earlier(JOB)
        .filter(move |earlier| {
            earlier.name() == job.name()
                && earlier.annotation(RESTART_ANNOTATION) == job.annotation(RESTART_ANNOTATION)
        })
        .filter(move |earlier| !(may_run_again && was_disrupted(earlier)))
}

pub(super) fn has_exited(pod: &Value) -> bool {
    ["Succeeded", "Failed"].contains(&pod.text("/status/phase"))
}

fn pods_of_running_jobs(namespace: &NamespaceState) -> Vec<&Value> {
    let batch = namespace.get(BATCH, PARENT).unwrap_or(&Value::Null);
    namespace
        .live(POD)
        .into_iter()
        .filter(|pod| entry(batch, pod.label(JOB_LABEL))["phase"] == "Running")
        .collect()
}

fn running_pods(namespace: &NamespaceState) -> impl Iterator<Item = &Value> {
    namespace
        .all(POD)
        .into_iter()
        .filter(|pod| !has_exited(pod))
}

/// Starts from a batch whose status a backup tool has saved in an annotation, and whose pod
/// template is in a RadixDeployment that does not exist yet.
fn restore_from_backup() -> Scenario {
    let restored = json!({"jobStatuses": [{"name": "done", "phase": "Succeeded"}]});
    let batch = json!({
        "metadata": {"annotations": {"equinor.com/velero-restored-status": restored.to_string()}},
        "spec": {"radixDeploymentJobRef": {"name": "d", "job": "c"}, "jobs": [{"name": "done"}, {"name": "left"}]},
    });
    let deployment = fixtures::spec(
        json!({"appname": "app", "jobs": [fixtures::container("c", images::NEW, IDLE_SCRIPT)]}),
    );
    let steps = vec![
        Step::create(BATCH, batch),
        Step::new("create its deployment", move |_| {
            vec![Edit::Create(
                RADIX_DEPLOYMENT,
                "d".into(),
                deployment.clone(),
            )]
        }),
        Step::new("delete its deployment", |_| {
            vec![Edit::Delete(RADIX_DEPLOYMENT, "d".into())]
        }),
        stop(0),
    ];
    Scenario {
        name: "batch/restore".into(),
        steps,
    }
}

fn end_job(position: usize, phase: &'static str) -> Step {
    Step::new(format!("end a job as {phase}"), move |namespace| {
        pick(pods_of_running_jobs(namespace), position)
            .map(|pod| end_pod(pod, phase))
            .into_iter()
            .collect()
    })
}

fn expire_a_job() -> Step {
    Step::new("expire a finished Job", |namespace| {
        namespace
            .all(JOB)
            .into_iter()
            .find(|job| has_ended(job))
            .map(|job| Edit::Delete(JOB, job.name().into()))
            .into_iter()
            .collect()
    })
}

fn stop(position: usize) -> Step {
    edit_jobs("stop a job", move |batch, jobs| {
        let stoppable = jobs
            .iter_mut()
            .filter(|job| job["stop"] != true && !is_final(entry(batch, job.text("/name"))));
        pick(stoppable.collect(), position)
            .into_iter()
            .for_each(|job| job["stop"] = json!(true));
    })
}

fn edit_jobs(
    description: &str,
    edit: impl Fn(&Value, &mut Vec<Value>) + Send + Sync + 'static,
) -> Step {
    let edited = move |batch: &Value| {
        let mut jobs = batch.list("/spec/jobs").to_vec();
        edit(batch, &mut jobs);
        Edit::spec(BATCH, json!({"jobs": jobs}))
    };
    Step::new(description, move |namespace| {
        namespace
            .get(BATCH, PARENT)
            .map(&edited)
            .into_iter()
            .collect()
    })
    .changing_only_the_spec()
}

pub(super) fn entry<'a>(batch: &'a Value, job: &str) -> &'a Value {
    batch
        .list("/status/jobStatuses")
        .iter()
        .find(|entry| entry["name"] == job)
        .unwrap_or(&Value::Null)
}

pub(super) fn is_final(entry: &Value) -> bool {
    matches!(entry.text("/phase"), "Succeeded" | "Failed" | "Stopped")
}

pub(super) fn has_ended(job: &Value) -> bool {
    job.is("Complete") || job.is("Failed")
}

fn is_settled(namespace: &NamespaceState) -> bool {
    let Some(batch) = namespace.get(BATCH, PARENT) else {
        return false;
    };
    let unfinished = namespace
        .all(JOB)
        .into_iter()
        .filter(|job| !has_ended(job))
        .count();
    let lacks_deployment =
        batch.at("/spec/template").is_null() && namespace.all(RADIX_DEPLOYMENT).is_empty();
    let is_job_settled = |spec: &Value| {
        let name = spec.text("/name");
        let job = namespace.get(JOB, &format!("{PARENT}-{name}"));
        let pod = namespace
            .live(POD)
            .into_iter()
            .find(|pod| pod.label(JOB_LABEL) == name);
        let last_attempt = entry(batch, name)
            .list("/podStatuses")
            .last()
            .unwrap_or(&Value::Null);
        let attempt = last_attempt.text("/phase");
        match entry(batch, name).text("/phase") {
            _ if spec["stop"] != true
                && spec.text("/restart") != entry(batch, name).text("/restart") =>
            {
                false
            }
            "Stopped" => job.is_none(),
            "Succeeded" | "Failed" => {
                job.is_none_or(|job| job.at("/spec/ttlSecondsAfterFinished").is_number())
                    && !["Pending", "Running"].contains(&attempt)
            }
            _ if spec["stop"] == true => false,
            "Running" => {
                pod.is_some_and(|pod| {
                    pod.is("Ready") && !has_exited(pod) && last_attempt["name"] == pod.name()
                }) && attempt == "Running"
            }
            "Waiting" => {
                job.is_none() && (lacks_deployment || batch.at("/spec/maxParallel") == unfinished)
            }
            _ => false,
        }
    };
    let has_result_finalizer = |pod: &Value| {
        pod.list("/metadata/finalizers")
            .iter()
            .any(|name| name == "drover.dev/job-result")
    };
    is_observed(batch)
        && !namespace
            .all(POD)
            .into_iter()
            .any(|pod| has_exited(pod) && has_result_finalizer(pod))
        && batch.list("/spec/jobs").iter().all(is_job_settled)
        && (batch.text("/status/condition/reason") == "InvalidDeploymentReference")
            == (lacks_deployment && !batch.is("Finished"))
}

fn state(namespace: &NamespaceState) -> Value {
    let batch = namespace.get(BATCH, PARENT).unwrap_or(&Value::Null);
    let entries = batch.list("/status/jobStatuses").iter();
    let entries: Value = entries
        .map(|entry| {
            json!([
                entry["name"],
                entry["phase"],
                entry["reason"],
                entry["failed"]
            ])
        })
        .collect();
    let jobs: Vec<_> = namespace.all(JOB).into_iter().map(Json::name).collect();
    json!([
        batch.at("/status/condition/type"),
        status_fields(batch, &["counts", "reconcileStatus"]),
        condition_summary(batch),
        entries,
        jobs
    ])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::faults::{invariant, recorder::Change};

    /// One version of a pod, with its phase.
    enum Pod {
        Live(&'static str),
        Terminating(&'static str),
    }

    /// Checks a history in which a job's pod goes through `versions`, and the job then ends in
    /// `phase`.
    fn check(versions: &[Pod], phase: &str) -> anyhow::Result<()> {
        let change = |kind, object: Value| Change {
            kind,
            object: object.into(),
            removed: false,
        };
        let batch = |phase| {
            let status = json!({"jobStatuses": [{"name": "j0", "phase": phase}]});
            change(
                BATCH,
                json!({"metadata": {"name": PARENT}, "status": status}),
            )
        };
        let pod = |version: &Pod| {
            let (Pod::Live(phase) | Pod::Terminating(phase)) = version;
            let mut metadata = json!({"name": "p", "uid": "p", "labels": {JOB_LABEL: "j0"}});
            if matches!(version, Pod::Terminating(_)) {
                metadata["deletionTimestamp"] = json!("2020-01-01T00:00:00Z");
            }
            change(
                POD,
                json!({"metadata": metadata, "status": {"phase": phase}}),
            )
        };
        let changes: Vec<_> = [batch("Running")]
            .into_iter()
            .chain(versions.iter().map(pod))
            .chain([batch(phase)])
            .collect();
        invariant::check(&SUBJECT, &changes, &HashSet::new())
    }

    #[test]
    fn a_success_breaks_the_invariant_only_if_the_pod_was_deleted_before_it_ended() {
        let deleted_first = [
            Pod::Live("Running"),
            Pod::Terminating("Running"),
            Pod::Terminating("Succeeded"),
        ];
        let broken = check(&deleted_first, "Succeeded").unwrap_err().to_string();
        assert!(
            broken.contains("a disrupted job is never Succeeded"),
            "{broken}"
        );
        check(&deleted_first, "Failed").unwrap();
        check(
            &[
                Pod::Live("Running"),
                Pod::Live("Succeeded"),
                Pod::Terminating("Succeeded"),
            ],
            "Succeeded",
        )
        .unwrap();
    }
}
