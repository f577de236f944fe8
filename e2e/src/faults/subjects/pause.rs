//! The invariants and scenarios of pausing and resuming a sandbox.
//!
//! A sandbox is a BatchSandbox, OpenSandbox's resource for a group of isolated pods. A pause takes
//! a snapshot of the sandbox's pod and deletes the pod, and a resume starts a new pod from the
//! snapshot. For a snapshot, a Job runs the committer, a program that freezes (suspends) the pod's
//! containers, pushes their files as images and thaws (resumes) them.

use std::time::Duration;

use serde_json::{Value, json};

use super::{condition_summary, is_observed, status_fields};
use crate::{
    Binary, Json,
    faults::{
        Edit, Invariant, NamespaceState, PARENT, Scenario, Step, Subject, Transition,
        recorder::version,
    },
    fixtures,
    kinds::{JOB, POD, POOL, SANDBOX, SNAPSHOT},
    sandboxes::*,
};

const REGISTRY_FLAG: &str = "--snapshot-registry=saved.test";
/// The Jobs must be in the test's namespace, because the invariants see no other namespace.
const JOBS_IN_SANDBOX_NAMESPACE: &str = "--commit-job-in-sandbox-namespace";

/// Every snapshot succeeds, unless a fault restarts its container. The harness simulates the
/// committer.
pub(super) const SUBJECT: Subject = Subject {
    name: "pause",
    binary: Binary::Sandbox,
    flags: &[
        REGISTRY_FLAG,
        JOBS_IN_SANDBOX_NAMESPACE,
        "--image-committer-image=committer:waiting",
    ],
    watched: &[SANDBOX, SNAPSHOT, JOB, POD],
    recorded: &[POOL],
    // The Job controller batches its work for a second.
    quiet_period: Duration::from_millis(1500),
    invariants: &[
        Invariant {
            name: "the pod or a pushed snapshot of it exists at every moment",
            holds: |transition| {
                let has_run = transition
                    .earlier(SANDBOX)
                    .any(|sandbox| sandbox.text("/status/phase") == "Succeed");
                has_run.then(|| user_files_exist(transition))
            },
        },
        Invariant {
            name: "no pod is frozen while it is among the endpoints",
            holds: |transition| {
                transition
                    .created(JOB)
                    .filter(|job| job.name().ends_with("-commit"))?;
                Some(endpoints(transition.namespace.get(SANDBOX, PARENT)?).is_empty())
            },
        },
        Invariant {
            name: "a sandbox that reports Paused resumes with its files",
            holds: |transition| {
                has_saved_the_users_container(transition)
                    .or_else(|| starts_from_the_snapshot(transition))
            },
        },
        Invariant {
            name: "no container runs once a sandbox reports Paused",
            holds: |transition| {
                turns_paused(transition)?;
                Some(
                    sandbox_pods(transition.namespace)
                        .iter()
                        .all(|pod| pod.text("/status/phase") != "Running"),
                )
            },
        },
    ],
    is_settled,
    state: |namespace| {
        let sandbox = namespace.get(SANDBOX, PARENT).map(|sandbox| {
            [
                status_fields(sandbox, &["phase", "replicas", "ready"]),
                condition_summary(sandbox),
            ]
        });
        let snapshots: Value = namespace
            .all(SNAPSHOT)
            .into_iter()
            .map(condition_summary)
            .collect();
        json!([sandbox, snapshots, sandbox_pods(namespace).len()])
    },
    side_effects: |namespace| {
        sandbox_pods(namespace)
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
            pause(),
            edit_spec(),
            resume(),
        ];
        let pooled = vec![create_pool_and_sandbox(), pause(), resume()];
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
            pause_or_resume(rng)
        }
    },
};

/// The committer's Job fails for every snapshot.
pub(super) const FAILING_COMMITS: Subject = Subject {
    name: "failed-pause",
    flags: &[
        REGISTRY_FLAG,
        JOBS_IN_SANDBOX_NAMESPACE,
        "--image-committer-image=committer:failing",
    ],
    scenarios: || {
        vec![Scenario {
            name: "failed-pause/pooled".into(),
            steps: vec![create_pool_and_sandbox(), pause()],
        }]
    },
    // Each step waits for the previous one. Otherwise timing would decide whether the controller
    // sees a request to pause.
    random_step: |rng| Step {
        spec_only: false,
        ..pause_or_resume(rng)
    },
    ..SUBJECT
};

fn create_pool_and_sandbox() -> Step {
    Step::new("create a pool and a sandbox", |_| {
        vec![
            Edit::Create(POOL, POOL_NAME.into(), pool(0, 1, "Noop")),
            Edit::Create(SANDBOX, PARENT.into(), pooled_sandbox(1)),
        ]
    })
}

fn pause() -> Step {
    Step::patch(SANDBOX, json!({"pause": true}))
}

fn resume() -> Step {
    Step::patch(SANDBOX, json!({"pause": false}))
}

fn pause_or_resume(rng: &mut fastrand::Rng) -> Step {
    if rng.bool() { pause() } else { resume() }
}

/// Returns an edit that raises the generation, as a change of `expireTime` does, but sets no timer.
fn edit_spec() -> Step {
    let edit = |namespace: &NamespaceState| {
        // The sandbox has no task, so the policy changes nothing else.
        let policy = namespace
            .get(SANDBOX, PARENT)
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
    Step::new("edit the spec", edit).changing_only_the_spec()
}

/// Returns the pods that do not belong to a Job.
pub(super) fn sandbox_pods(namespace: &NamespaceState) -> Vec<&Value> {
    namespace
        .all(POD)
        .into_iter()
        .filter(|pod| pod.text("/metadata/ownerReferences/0/kind") != "Job")
        .collect()
}

fn turns_paused(transition: &Transition<'_>) -> Option<()> {
    let (old, new) = transition.updated(SANDBOX)?;
    (old.text("/status/phase") != "Paused" && new.text("/status/phase") == "Paused").then_some(())
}

/// Whether the last commit saved the same container that the user had.
fn has_saved_the_users_container(transition: &Transition<'_>) -> Option<bool> {
    turns_paused(transition)?;
    let running_versions = || {
        transition
            .earlier(SANDBOX)
            .filter(|sandbox| sandbox.text("/status/phase") == "Succeed")
    };
    let address = running_versions()
        .filter_map(|sandbox| endpoints(sandbox).pop())
        .last()?;
    let first_published =
        running_versions().find(|sandbox| endpoints(sandbox).contains(&address))?;
    let is_before_publication = |pod: &&Value| {
        pod.text("/status/podIP") == address && version(pod) < version(first_published)
    };
    let container = transition
        .earlier(POD)
        .filter(is_before_publication)
        .last()?
        .at("/status/containerStatuses/0/containerID");
    let result = |pod: &Value| {
        serde_json::from_str(pod.text("/status/containerStatuses/0/state/terminated/message")).ok()
    };
    Some(
        transition
            .earlier(POD)
            .filter_map(result)
            .last()
            .is_some_and(|result: Value| result["saved"] == *container),
    )
}

fn starts_from_the_snapshot(transition: &Transition<'_>) -> Option<bool> {
    let pod = transition.created(POD).filter(|pod| pod.name() == "x-0")?;
    transition
        .earlier(SANDBOX)
        .find(|sandbox| sandbox.text("/status/phase") == "Paused")?;
    let saved = transition
        .earlier(SNAPSHOT)
        .filter(|snapshot| snapshot.text("/status/phase") == "Succeed")
        .last();
    Some(saved.is_some_and(|saved| {
        saved.at("/status/containers/0/imageUri") == pod.at("/spec/containers/0/image")
    }))
}

/// Whether the user's last pod exists, or a snapshot of that same pod does.
fn user_files_exist(transition: &Transition<'_>) -> bool {
    let running = transition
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
    let Some(used) = transition.earlier(POD).filter(is_in_use).last() else {
        return false;
    };
    let is_pushed = |snapshot: &Value| {
        let pushes = |pod: &&Value| {
            pod.text("/spec/containers/0/args/2")
                .ends_with(snapshot.text("/status/containers/0/imageUri"))
        };
        transition
            .earlier(POD)
            .filter(pushes)
            .any(|pod| pod.text("/status/phase") == "Succeeded")
    };
    let is_snapshot_of_pod = |snapshot: &Value| {
        snapshot.is("Ready")
            && is_pushed(snapshot)
            && snapshot.annotation("drover.dev/source-pod-uid") == used.uid()
    };
    transition
        .namespace
        .live(POD)
        .iter()
        .any(|pod| pod.uid() == used.uid())
        || transition
            .namespace
            .live(SNAPSHOT)
            .into_iter()
            .any(is_snapshot_of_pod)
}

fn is_settled(namespace: &NamespaceState) -> bool {
    let Some(sandbox) = namespace.get(SANDBOX, PARENT) else {
        return false;
    };
    let (pods, snapshots) = (sandbox_pods(namespace), namespace.all(SNAPSHOT));
    let addresses: Vec<_> = pods.iter().map(|pod| pod.text("/status/podIP")).collect();
    let phases: Vec<_> = snapshots
        .iter()
        .map(|snapshot| snapshot.text("/status/phase"))
        .collect();
    let has_pod = pods.len() == 1 && pods[0].is("Ready") && !pods[0].is_terminating();
    let runs = has_pod && sandbox.is("Ready");
    let was_restarted = sandbox.condition("PodFailed")["reason"] == "ContainerRestarted";
    let is_own_or_has_holder =
        |pod: &&Value| pod.name() == "x-0" || !pod.annotation(HOLDER_ANNOTATION).is_empty();
    is_observed(sandbox)
        && sandbox.at("/status/pauseObservedGeneration") == sandbox.at("/metadata/generation")
        && *sandbox.at("/status/replicas") == pods.len()
        && endpoints(sandbox) == addresses
        && pods.iter().all(is_own_or_has_holder)
        && namespace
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
