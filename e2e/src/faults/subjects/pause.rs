use std::time::Duration;

use serde_json::{Value, json};

use super::{figures, is_observed, verdicts};
use crate::{
    Binary, Json,
    faults::{Edit, Invariant, MAIN, Moment, Scenario, Step, Subject, World, recorder::version},
    fixtures,
    kinds::{JOB, POD, POOL, SANDBOX, SNAPSHOT},
    sandboxes::*,
};

const REGISTRY: &str = "--snapshot-registry=saved.test";
/// The invariants see only the lab's namespace.
const JOBS_IN_THE_LAB: &str = "--commit-job-in-sandbox-namespace";

/// The harness plays the committer.
pub(super) const SUBJECT: Subject = Subject {
    name: "pause",
    binary: Binary::Sandbox,
    flags: &[
        REGISTRY,
        JOBS_IN_THE_LAB,
        "--image-committer-image=committer:waiting",
    ],
    watched: &[SANDBOX, SNAPSHOT, JOB, POD],
    recorded: &[POOL],
    // The Job controller batches its work for a second.
    lull: Duration::from_millis(1500),
    invariants: &[
        Invariant {
            name: "the pod or a pushed snapshot of it exists at every moment",
            holds: |moment| {
                let has_run = moment
                    .earlier(SANDBOX)
                    .any(|sandbox| sandbox.text("/status/phase") == "Succeed");
                has_run.then(|| has_its_files(moment))
            },
        },
        Invariant {
            name: "no pod is frozen while it is among the endpoints",
            holds: |moment| {
                moment
                    .created(JOB)
                    .filter(|job| job.name().ends_with("-commit"))?;
                Some(endpoints(moment.world.get(SANDBOX, MAIN)?).is_empty())
            },
        },
        Invariant {
            name: "a sandbox that reports Paused resumes with its files",
            holds: |moment| {
                has_saved_the_users_container(moment).or_else(|| starts_from_the_snapshot(moment))
            },
        },
        Invariant {
            name: "no container runs once a sandbox reports Paused",
            holds: |moment| {
                turns_paused(moment)?;
                Some(
                    own_pods(moment.world)
                        .iter()
                        .all(|pod| pod.text("/status/phase") != "Running"),
                )
            },
        },
    ],
    is_settled,
    state: |world| {
        let sandbox = world.get(SANDBOX, MAIN).map(|sandbox| {
            [
                figures(sandbox, &["phase", "replicas", "ready"]),
                verdicts(sandbox),
            ]
        });
        let snapshots: Value = world.all(SNAPSHOT).into_iter().map(verdicts).collect();
        json!([sandbox, snapshots, own_pods(world).len()])
    },
    traces: |world| {
        own_pods(world)
            .iter()
            .map(|pod| {
                pod.text("/spec/containers/0/image")
                    .starts_with("saved.test/")
            })
            .collect()
    },
    scenarios: || {
        let own = vec![
            Step::create(SANDBOX, fixtures::sandbox(1)),
            pause(true),
            edit_spec(),
            pause(false),
        ];
        let pooled = vec![from_a_pool(), pause(true), pause(false)];
        vec![
            Scenario {
                name: "pause/own".into(),
                steps: own,
            },
            Scenario {
                name: "pause/pooled".into(),
                steps: pooled,
            },
        ]
    },
    random_step: |rng| {
        if rng.u8(..4) == 0 {
            edit_spec()
        } else {
            pause(rng.bool())
        }
    },
};

/// Every commit Job fails.
pub(super) const FAILING: Subject = Subject {
    name: "failed-pause",
    flags: &[
        REGISTRY,
        JOBS_IN_THE_LAB,
        "--image-committer-image=committer:failing",
    ],
    scenarios: || {
        vec![Scenario {
            name: "failed-pause/pooled".into(),
            steps: vec![from_a_pool(), pause(true)],
        }]
    },
    // Whether a immediate request is ever seen, and so fails, would depend on timing.
    random_step: |rng| Step {
        spec_only: false,
        ..pause(rng.bool())
    },
    ..SUBJECT
};

fn from_a_pool() -> Step {
    Step::new("create a pool and a sandbox", |_| {
        vec![
            Edit::Create(POOL, POOL_NAME.into(), pool(0, 1, "Noop")),
            Edit::Create(SANDBOX, MAIN.into(), pooled(1)),
        ]
    })
}

fn pause(pause: bool) -> Step {
    Step::patch(SANDBOX, json!({"pause": pause}))
}

/// An edit that raises the generation, as a renewal does, and sets no timer.
fn edit_spec() -> Step {
    let edit = |world: &World| {
        // The sandbox has no task, so the policy changes nothing else.
        let policy = world
            .get(SANDBOX, MAIN)
            .map(|it| it.text("/spec/taskResourcePolicyWhenCompleted"));
        let other = if policy == Some("Release") {
            "Retain"
        } else {
            "Release"
        };
        vec![Edit::spec(
            SANDBOX,
            json!({"taskResourcePolicyWhenCompleted": other}),
        )]
    };
    Step::new("edit the spec", edit).of_spec_only()
}

/// Not those of Jobs.
fn own_pods(world: &World) -> Vec<&Value> {
    world
        .all(POD)
        .into_iter()
        .filter(|pod| pod.text("/metadata/ownerReferences/0/kind") != "Job")
        .collect()
}

fn turns_paused(moment: &Moment<'_>) -> Option<()> {
    let (old, new) = moment.updated(SANDBOX)?;
    (old.text("/status/phase") != "Paused" && new.text("/status/phase") == "Paused").then_some(())
}

/// Whether the last commit has saved the very container that the user was handed.
fn has_saved_the_users_container(moment: &Moment<'_>) -> Option<bool> {
    turns_paused(moment)?;
    let running = || {
        moment
            .earlier(SANDBOX)
            .filter(|sandbox| sandbox.text("/status/phase") == "Succeed")
    };
    let address = running()
        .filter_map(|sandbox| endpoints(sandbox).pop())
        .last()?;
    let handover = running().find(|sandbox| endpoints(sandbox).contains(&address))?;
    let is_handed_over =
        |pod: &&Value| pod.text("/status/podIP") == address && version(pod) < version(handover);
    let container = moment
        .earlier(POD)
        .filter(is_handed_over)
        .last()?
        .at("/status/containerStatuses/0/containerID");
    let result = |pod: &Value| {
        serde_json::from_str(pod.text("/status/containerStatuses/0/state/terminated/message")).ok()
    };
    Some(
        moment
            .earlier(POD)
            .filter_map(result)
            .last()
            .is_some_and(|result: Value| result["saved"] == *container),
    )
}

fn starts_from_the_snapshot(moment: &Moment<'_>) -> Option<bool> {
    let pod = moment.created(POD).filter(|pod| pod.name() == "x-0")?;
    moment
        .earlier(SANDBOX)
        .find(|sandbox| sandbox.text("/status/phase") == "Paused")?;
    let saved = moment
        .earlier(SNAPSHOT)
        .filter(|snapshot| snapshot.text("/status/phase") == "Succeed")
        .last();
    Some(saved.is_some_and(|saved| {
        saved.at("/status/containers/0/imageUri") == pod.at("/spec/containers/0/image")
    }))
}

/// Whether the pod that its user had last is there, or a snapshot of that very pod.
fn has_its_files(moment: &Moment<'_>) -> bool {
    let running = moment
        .earlier(SANDBOX)
        .filter(|sandbox| sandbox.text("/status/phase") == "Succeed")
        .last()
        .map(endpoints);
    let is_in_use = |pod: &&Value| {
        running
            .iter()
            .flatten()
            .any(|address| address == pod.text("/status/podIP"))
    };
    let Some(used) = moment.earlier(POD).filter(is_in_use).last() else {
        return false;
    };
    let is_pushed = |snapshot: &Value| {
        let pushes = |pod: &&Value| {
            pod.text("/spec/containers/0/args/2")
                .ends_with(snapshot.text("/status/containers/0/imageUri"))
        };
        moment
            .earlier(POD)
            .filter(pushes)
            .any(|pod| pod.text("/status/phase") == "Succeeded")
    };
    let is_of_it = |snapshot: &Value| {
        snapshot.is("Ready")
            && is_pushed(snapshot)
            && snapshot.annotation("drover.dev/source-pod-uid") == used.uid()
    };
    moment
        .world
        .live(POD)
        .iter()
        .any(|pod| pod.uid() == used.uid())
        || moment.world.live(SNAPSHOT).into_iter().any(is_of_it)
}

fn is_settled(world: &World) -> bool {
    let Some(sandbox) = world.get(SANDBOX, MAIN) else {
        return false;
    };
    let (pods, snapshots) = (own_pods(world), world.all(SNAPSHOT));
    let addresses: Vec<_> = pods.iter().map(|pod| pod.text("/status/podIP")).collect();
    let phases: Vec<_> = snapshots
        .iter()
        .map(|snapshot| snapshot.text("/status/phase"))
        .collect();
    let has_pod = pods.len() == 1 && pods[0].is("Ready") && !pods[0].is_terminating();
    let runs = has_pod && sandbox.is("Ready");
    let was_restarted = sandbox.condition("PodFailed")["reason"] == "ContainerRestarted";
    let is_marked = |pod: &&Value| pod.name() == "x-0" || !pod.annotation(HOLDER).is_empty();
    is_observed(sandbox)
        && sandbox.at("/status/pauseObservedGeneration") == sandbox.at("/metadata/generation")
        && *sandbox.at("/status/replicas") == pods.len()
        && endpoints(sandbox) == addresses
        && pods.iter().all(is_marked)
        && world
            .all(JOB)
            .iter()
            .all(|job| !snapshots.is_empty() && (job.is("Complete") || job.is("Failed")))
        && snapshots.iter().all(|snapshot| !snapshot.is_terminating())
        && match (sandbox.is("PauseFailed"), sandbox.at("/spec/pause") == true) {
            _ if was_restarted => {
                has_pod
                    && phases
                        .iter()
                        .all(|phase| ["Failed", "Succeed"].contains(phase))
            }
            (true, _) => runs && phases == ["Failed"],
            (false, true) => sandbox.is("Paused") && pods.is_empty() && phases == ["Succeed"],
            (false, false) => runs && phases.is_empty(),
        }
}
