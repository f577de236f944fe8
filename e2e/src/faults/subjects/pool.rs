//! The invariants and scenarios of the sandbox controller's pools and tasks.
//!
//! A sandbox is a BatchSandbox, OpenSandbox's resource for a group of isolated pods. A Pool keeps
//! idle pods ready, and grants (allocates) them to sandboxes. The sandbox that has a pool pod is
//! the pod's holder. A Pool recycles a released pod by deleting it, restarting it or leaving it as
//! it is. A task is a command that a sandbox runs in each of its pods, through a server in the pod
//! that is called the executor.

use std::{collections::HashSet, time::Duration};

use serde_json::{Value, json};

use super::{PodLoss, condition_summary, disrupt_pod, is_observed, sandbox::scale, status_fields};
use crate::{
    Binary, Json,
    faults::{
        Edit, Invariant, NamespaceState, PARENT, Scenario, Step, Subject, Transition,
        recorder::version,
    },
    kinds::{POD, POOL, SANDBOX},
    sandboxes::*,
};

pub(super) const SUBJECT: Subject = Subject {
    name: "pool",
    binary: Binary::Sandbox,
    flags: &[],
    watched: &[SANDBOX, POOL, POD],
    recorded: &[],
    quiet_period: Duration::from_millis(500),
    invariants: &[
        Invariant {
            name: "one holder per pod",
            holds: |transition| {
                let (mut seen, namespace) = (HashSet::new(), transition.namespace);
                let published_pods = namespace
                    .live(SANDBOX)
                    .into_iter()
                    .flat_map(allocated_pods)
                    .chain(namespace.all(SANDBOX).into_iter().flat_map(endpoints));
                Some(
                    published_pods
                        .filter(|pod| !pod.is_empty())
                        .all(|pod| seen.insert(pod)),
                )
            },
        },
        Invariant {
            name: "a used pod is recycled before it is granted again",
            holds: |transition| {
                let (old, new) = transition.updated(SANDBOX)?;
                Some(
                    allocated_pods(new)
                        .iter()
                        .filter(|pod| !allocated_pods(old).contains(pod))
                        .all(|pod| was_recycled(transition, pod) != Some(false)),
                )
            },
        },
        Invariant {
            name: "a pod in use is never deleted",
            holds: |transition| {
                let pod = transition.deleted(POD)?.name().to_owned();
                Some(
                    transition
                        .namespace
                        .live(SANDBOX)
                        .iter()
                        .all(|sandbox| !allocated_pods(sandbox).contains(&pod)),
                )
            },
        },
    ],
    is_settled,
    state,
    side_effects: |_| Value::Null,
    scenarios,
    random_step: |rng| match rng.u8(..4) {
        0 => disrupt_pod(PodLoss::Deletion, rng.usize(..9), |namespace| {
            let held = namespace
                .get(SANDBOX, PARENT)
                .map(allocated_pods)
                .unwrap_or_default();
            held.iter()
                .filter_map(|pod| namespace.get(POD, pod))
                .collect()
        }),
        1 => Step::new(
            "create or delete a second sandbox",
            |namespace| match namespace.get(SANDBOX, "y") {
                Some(_) => vec![Edit::Delete(SANDBOX, "y".into())],
                None => vec![Edit::Create(SANDBOX, "y".into(), pooled_sandbox(1))],
            },
        ),
        _ => scale(rng.usize(..4)),
    },
};

/// Returns a task that fails if it has run in this pod before, or if an earlier sandbox's task
/// still runs there.
fn checked_task(name: &str, end: &str) -> Value {
    task(&format!(
        "mkdir {name} || exit 8; kill -0 \"$(cat pid)\" && exit 9; echo $$ >pid; {end}"
    ))
}

fn scenarios() -> Vec<Scenario> {
    let create_pool_and_sandbox = |pool: Value, sandbox: Value| {
        Step::new("create a pool and a sandbox", move |_| {
            vec![
                Edit::Create(POOL, POOL_NAME.into(), pool.clone()),
                Edit::Create(SANDBOX, PARENT.into(), sandbox.clone()),
            ]
        })
    };
    let next = |sandbox: Value| {
        Step::new("create a second sandbox", move |_| {
            vec![Edit::Create(SANDBOX, "y".into(), sandbox.clone())]
        })
    };
    let delete =
        || Step::new("delete it", |_| vec![Edit::Delete(SANDBOX, PARENT.into())]).deleting_parent();
    let force_delete = |name: &'static str| {
        let edits = move |_: &NamespaceState| {
            let remove_finalizers = Edit::Patch(
                SANDBOX,
                name.into(),
                json!({"metadata": {"finalizers": null}}),
            );
            vec![
                remove_finalizers,
                Edit::Delete(SANDBOX, name.into()),
                Edit::Create(SANDBOX, "z".into(), pooled_sandbox(1)),
            ]
        };
        Step::new("force its deletion and create another", edits).while_down()
    };
    let with_executors = |recycle| {
        with_spec(
            pool(1, 1, recycle),
            json!({"template": executor_template()}),
        )
    };
    let capacity = |max: usize| json!({"capacitySpec": pool(0, max, "")["spec"]["capacitySpec"]});
    let running = with_spec(
        pooled_sandbox(1),
        json!({"taskTemplate": checked_task("x", "exec sleep 300")}),
    );
    let releasing = |name| json!({"taskTemplate": checked_task(name, "exit 0"), "taskResourcePolicyWhenCompleted": "Release"});
    let own_pods = with_spec(
        json!({"spec": {"replicas": 2, "template": executor_template(), "shardTaskPatches": [task("exit 3")]}}),
        releasing("x"),
    );
    [
        (
            "delete",
            vec![
                create_pool_and_sandbox(pool(1, 9, "Delete"), pooled_sandbox(2)),
                disrupt_pod(PodLoss::Deletion, 0, pods_with_a_holder),
                scale(1),
                force_delete(PARENT).deleting_parent(),
            ],
        ),
        (
            "reuse",
            vec![
                create_pool_and_sandbox(with_executors("Noop"), running.clone()),
                next(with_spec(pooled_sandbox(1), releasing("y"))),
                delete(),
            ],
        ),
        (
            "vanish",
            vec![
                create_pool_and_sandbox(
                    with_spec(with_executors("Noop"), capacity(2)),
                    with_spec(running, json!({"replicas": 2})),
                ),
                next(pooled_sandbox(1)),
                scale(1),
                force_delete(PARENT).deleting_parent(),
            ],
        ),
        (
            "restart",
            vec![
                create_pool_and_sandbox(pool(1, 1, "Restart"), pooled_sandbox(1)),
                next(pooled_sandbox(1)),
                delete(),
                force_delete("y"),
            ],
        ),
        ("own-tasks", vec![Step::create(SANDBOX, own_pods), delete()]),
    ]
    .map(|(name, steps)| Scenario {
        name: format!("pool/{name}"),
        steps,
    })
    .into()
}

fn pods_with_a_holder(namespace: &NamespaceState) -> Vec<&Value> {
    namespace
        .all(POD)
        .into_iter()
        .filter(|pod| !pod.annotation(HOLDER_ANNOTATION).is_empty())
        .collect()
}

/// Whether the pool has recycled `pod` since the pod was granted to its last holder. The result is
/// `None` if no sandbox had the pod.
fn was_recycled(transition: &Transition<'_>, pod: &String) -> Option<bool> {
    let last_holder = transition
        .earlier(SANDBOX)
        .filter(|sandbox| allocated_pods(sandbox).contains(pod))
        .last()?;
    let holder_last_version = transition
        .earlier(SANDBOX)
        .filter(|sandbox| sandbox.uid() == last_holder.uid())
        .last()?;
    let was_released =
        holder_last_version.is_terminating() || !allocated_pods(holder_last_version).contains(pod);
    let first_with_pod = transition.earlier(SANDBOX).find(|sandbox| {
        sandbox.uid() == last_holder.uid() && allocated_pods(sandbox).contains(pod)
    })?;
    let pod_before_grant = transition
        .earlier(POD)
        .filter(|earlier| earlier.name() == pod && version(earlier) < version(first_with_pod))
        .last()?;
    let now = transition.namespace.get(POD, pod)?;
    let container = "/status/containerStatuses/0/containerID";
    Some(
        match transition
            .namespace
            .get(POOL, POOL_NAME)?
            .text("/spec/recycleStrategy/type")
        {
            "Noop" => was_released,
            "Restart" => was_released && pod_before_grant.at(container) != now.at(container),
            _ => pod_before_grant.uid() != now.uid(),
        },
    )
}

fn is_settled(namespace: &NamespaceState) -> bool {
    let (pods, sandboxes) = (namespace.all(POD), namespace.all(SANDBOX));
    let is_served = |sandbox: &&Value| {
        let addresses = allocated_pods(sandbox).into_iter().map(|name| {
            let pod = namespace
                .get(POD, &name)
                .filter(|pod| pod.annotation(HOLDER_ANNOTATION).contains(sandbox.uid()));
            pod.map_or("none", |pod| pod.text("/status/podIP"))
        });
        let TaskCounts {
            running,
            succeeded,
            failed,
            ..
        } = task_counts(sandbox);
        let replicas = sandbox.at("/spec/replicas");
        let is_complete = match (
            sandbox.text("/spec/taskResourcePolicyWhenCompleted"),
            sandbox.at("/spec/taskTemplate"),
        ) {
            ("Release", _) => *replicas == succeeded + failed && allocated_pods(sandbox).is_empty(),
            (_, task) => {
                *replicas == allocated_pods(sandbox).len()
                    && (task.is_null() || *replicas == running + failed)
            }
        };
        is_observed(sandbox)
            && !sandbox.is_terminating()
            && addresses.eq(endpoints(sandbox))
            && *sandbox.at("/status/ready") == allocated_pods(sandbox).len()
            && pods_in_annotation(sandbox, ALLOC_RELEASE_ANNOTATION)
                == pods_in_annotation(sandbox, ALLOC_RELEASED_ANNOTATION)
            && (sandbox.is("PoolAllocationPending") || (is_complete && !sandbox.is("Reconciling")))
    };
    let in_use: usize = sandboxes
        .iter()
        .map(|sandbox| allocated_pods(sandbox).len())
        .sum();
    let waiting = sandboxes
        .iter()
        .filter(|sandbox| sandbox.is("PoolAllocationPending"))
        .count();
    let is_full = |pool: &Value| {
        let [buffer, max] = ["bufferMin", "poolMax"]
            .map(|bound| pool["spec"]["capacitySpec"][bound].as_u64().unwrap_or(0) as usize);
        pool.is("Ready")
            && !pool.annotation("drover.dev/ledger").contains("grants")
            && pods.len() == max.min(in_use + buffer)
            && ["total", "allocated", "available", "waiting"]
                .map(|count| pool["status"][count].as_u64().unwrap_or(0) as usize)
                == [pods.len(), in_use, pods.len() - in_use, waiting]
            && (waiting == 0 || in_use == max)
    };
    sandboxes.iter().all(is_served)
        && pods
            .iter()
            .all(|pod| pod.is("Ready") && !pod.is_terminating())
        && pods_with_a_holder(namespace).len() == in_use
        && namespace
            .get(POOL, POOL_NAME)
            .map_or(pods.is_empty(), is_full)
}

fn state(namespace: &NamespaceState) -> Value {
    let sandbox = |sandbox: &&Value| {
        json!([
            sandbox.name(),
            status_fields(sandbox, &["phase", "replicas", "ready"]),
            format!("{:?}", task_counts(sandbox)),
            condition_summary(sandbox)
        ])
    };
    let pool = namespace.get(POOL, POOL_NAME).map(|pool| {
        [
            status_fields(pool, &["total", "allocated", "available"]),
            condition_summary(pool),
        ]
    });
    json!([
        namespace
            .all(SANDBOX)
            .iter()
            .map(sandbox)
            .collect::<Value>(),
        pool
    ])
}
