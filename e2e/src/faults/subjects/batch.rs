use std::{collections::HashSet, time::Duration};

use drover_cluster::images;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::{condition_summary, end_pod, is_observed, pick, status_fields};
use crate::{
    Binary, Json,
    faults::{Edit, Invariant, MAIN, Scenario, Step, Subject, Transition, World},
    fixtures::{self, IDLE},
    kinds::{BATCH, JOB, POD, RADIX_DEPLOYMENT},
};

const RUN: &str = "drover.dev/restart";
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
                    .world
                    .get(BATCH, MAIN)
                    .map(|batch| entry(batch, job.label(JOB_LABEL)))
                    .is_some_and(|entry| {
                        is_final(entry) && entry.text("/restart") == job.annotation(RUN)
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
                        .world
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
                    running_pods(transition.world)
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
                    .world
                    .all(JOB)
                    .into_iter()
                    .filter(|job| !has_ended(job))
                    .chain(running_pods(transition.world));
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
            restore_by_reference(),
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
        fixtures::spec(json!({"template": fixtures::idle(), "maxParallel": 2, "jobs": jobs}));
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

/// The first restart ends a run and keeps its slot, so the second restart has to wait for that
/// slot.
fn restart_twice() -> Scenario {
    let jobs = json!([{"name": "j0"}, {"name": "j1"}]);
    let batch =
        fixtures::spec(json!({"template": fixtures::idle(), "maxParallel": 1, "jobs": jobs}));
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

/// Restarts a job as Radix's scheduler does. The step is never immediate, because a run that is
/// skipped would leave its slot to another job.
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

/// The first job may run again, and the others may not. Each pod exits with 0, so each Job is `Complete`.
fn disrupt() -> Scenario {
    let jobs = json!([{"name": "j0", "safeToRestart": true}, {"name": "j1"}, {"name": "j2"}]);
    let batch =
        fixtures::spec(json!({"template": fixtures::idle(), "maxParallel": 2, "jobs": jobs}));
    let steps = vec![
        Step::create(BATCH, batch).swept_elsewhere(),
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
        let announce = |reason: &str, phase: &str| {
            let mut conditions = pod.list("/status/conditions").to_vec();
            // Kubernetes withdraws a condition that is old, or has no time.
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
            Disruption::Eviction => vec![announce("EvictionByEvictionAPI", "Running"), delete],
            Disruption::Deletion => vec![delete],
            Disruption::NodeShutdown => vec![announce("TerminationByKubelet", "Succeeded")],
        }
    };
    Step::new(format!("disrupt a job: {disruption:?}"), move |world| {
        pick(pods_of_running_jobs(world), position)
            .map(edits)
            .unwrap_or_default()
    })
}

/// Whether the newest of the pods that `among` picks was deleted or marked for disruption before it had ended.
fn was_last_pod_disrupted(transition: &Transition<'_>, among: impl Fn(&Value) -> bool) -> bool {
    let mut seen = HashSet::new();
    let newest = transition
        .earlier(POD)
        .filter(|pod| among(pod) && seen.insert(pod.uid()))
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
        .world
        .get(BATCH, MAIN)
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
            earlier.name() == job.name() && earlier.annotation(RUN) == job.annotation(RUN)
        })
        .filter(move |earlier| !(may_run_again && was_disrupted(earlier)))
}

fn has_exited(pod: &Value) -> bool {
    ["Succeeded", "Failed"].contains(&pod.text("/status/phase"))
}

fn pods_of_running_jobs(world: &World) -> Vec<&Value> {
    let batch = world.get(BATCH, MAIN).unwrap_or(&Value::Null);
    world
        .live(POD)
        .into_iter()
        .filter(|pod| entry(batch, pod.label(JOB_LABEL))["phase"] == "Running")
        .collect()
}

fn running_pods(world: &World) -> impl Iterator<Item = &Value> {
    world.all(POD).into_iter().filter(|pod| !has_exited(pod))
}

fn restore_by_reference() -> Scenario {
    let restored = json!({"jobStatuses": [{"name": "done", "phase": "Succeeded"}]});
    let batch = json!({
        "metadata": {"annotations": {"equinor.com/velero-restored-status": restored.to_string()}},
        "spec": {"radixDeploymentJobRef": {"name": "d", "job": "c"}, "jobs": [{"name": "done"}, {"name": "left"}]},
    });
    let deployment = fixtures::spec(
        json!({"appname": "app", "jobs": [fixtures::container("c", images::NEW, IDLE)]}),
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
    Step::new(format!("end a job as {phase}"), move |world| {
        pick(pods_of_running_jobs(world), position)
            .map(|pod| end_pod(pod, phase))
            .into_iter()
            .collect()
    })
}

fn expire_a_job() -> Step {
    Step::new("expire a finished Job", |world| {
        world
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
    Step::new(description, move |world| {
        world.get(BATCH, MAIN).map(&edited).into_iter().collect()
    })
    .of_spec_only()
}

fn entry<'a>(batch: &'a Value, job: &str) -> &'a Value {
    batch
        .list("/status/jobStatuses")
        .iter()
        .find(|entry| entry["name"] == job)
        .unwrap_or(&Value::Null)
}

fn is_final(entry: &Value) -> bool {
    matches!(entry.text("/phase"), "Succeeded" | "Failed" | "Stopped")
}

fn has_ended(job: &Value) -> bool {
    job.is("Complete") || job.is("Failed")
}

fn is_settled(world: &World) -> bool {
    let Some(batch) = world.get(BATCH, MAIN) else {
        return false;
    };
    let unfinished = world
        .all(JOB)
        .into_iter()
        .filter(|job| !has_ended(job))
        .count();
    let unresolved = batch.at("/spec/template").is_null() && world.all(RADIX_DEPLOYMENT).is_empty();
    let has_settled = |spec: &Value| {
        let name = spec.text("/name");
        let job = world.get(JOB, &format!("{MAIN}-{name}"));
        let pod = world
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
                job.is_none() && (unresolved || batch.at("/spec/maxParallel") == unfinished)
            }
            _ => false,
        }
    };
    let is_held = |pod: &Value| {
        pod.list("/metadata/finalizers")
            .iter()
            .any(|name| name == "drover.dev/job-result")
    };
    is_observed(batch)
        && !world
            .all(POD)
            .into_iter()
            .any(|pod| has_exited(pod) && is_held(pod))
        && batch.list("/spec/jobs").iter().all(has_settled)
        && (batch.text("/status/condition/reason") == "InvalidDeploymentReference")
            == (unresolved && !batch.is("Finished"))
}

fn state(world: &World) -> Value {
    let batch = world.get(BATCH, MAIN).unwrap_or(&Value::Null);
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
    let jobs: Vec<_> = world.all(JOB).into_iter().map(Json::name).collect();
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

    /// Checks a history in which a job's pod goes through `versions`, and the job then ends in `phase`.
    fn check(versions: &[(&str, bool)], phase: &str) -> anyhow::Result<()> {
        let change = |kind, object: Value| Change {
            kind,
            object: object.into(),
            removed: false,
        };
        let batch = |phase| {
            let status = json!({"jobStatuses": [{"name": "j0", "phase": phase}]});
            change(BATCH, json!({"metadata": {"name": MAIN}, "status": status}))
        };
        let pod = |(phase, is_deleted): &(&str, bool)| {
            let mut metadata = json!({"name": "p", "uid": "p", "labels": {JOB_LABEL: "j0"}});
            if *is_deleted {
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
        let deleted_first = [("Running", false), ("Running", true), ("Succeeded", true)];
        let broken = check(&deleted_first, "Succeeded").unwrap_err().to_string();
        assert!(
            broken.contains("a disrupted job is never Succeeded"),
            "{broken}"
        );
        check(&deleted_first, "Failed").unwrap();
        check(
            &[
                ("Running", false),
                ("Succeeded", false),
                ("Succeeded", true),
            ],
            "Succeeded",
        )
        .unwrap();
    }
}
