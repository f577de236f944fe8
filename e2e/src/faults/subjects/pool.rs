use std::{collections::HashSet, time::Duration};

use serde_json::{Value, json};

use super::{condition_summary, disrupt_pod, is_observed, sandbox::scale, status_fields};
use crate::{
    Binary, Json,
    faults::{
        Edit, Invariant, MAIN, Scenario, Step, Subject, Transition, World, recorder::version,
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
                let (mut seen, world) = (HashSet::new(), transition.world);
                let shown = world
                    .live(SANDBOX)
                    .into_iter()
                    .flat_map(allocated_pods)
                    .chain(world.all(SANDBOX).into_iter().flat_map(endpoints));
                Some(
                    shown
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
                        .all(|pod| is_clean(transition, pod) != Some(false)),
                )
            },
        },
        Invariant {
            name: "a pod in use is never deleted",
            holds: |transition| {
                let pod = transition.deleted(POD)?.name().to_owned();
                Some(
                    transition
                        .world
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
        0 => disrupt_pod(true, rng.usize(..9), |world| {
            let held = world
                .get(SANDBOX, MAIN)
                .map(allocated_pods)
                .unwrap_or_default();
            held.iter().filter_map(|pod| world.get(POD, pod)).collect()
        }),
        1 => Step::new("create or delete another", |world| {
            match world.get(SANDBOX, "y") {
                Some(_) => vec![Edit::Delete(SANDBOX, "y".into())],
                None => vec![Edit::Create(SANDBOX, "y".into(), pooled(1))],
            }
        }),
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
    let begin = |pool: Value, sandbox: Value| {
        Step::new("create a pool and a sandbox", move |_| {
            vec![
                Edit::Create(POOL, POOL_NAME.into(), pool.clone()),
                Edit::Create(SANDBOX, MAIN.into(), sandbox.clone()),
            ]
        })
    };
    let next = |sandbox: Value| {
        Step::new("create the next", move |_| {
            vec![Edit::Create(SANDBOX, "y".into(), sandbox.clone())]
        })
    };
    let delete =
        || Step::new("delete it", |_| vec![Edit::Delete(SANDBOX, MAIN.into())]).ending_main();
    let vanish = |name: &'static str| {
        let edits = move |_: &World| {
            let strip = Edit::Patch(
                SANDBOX,
                name.into(),
                json!({"metadata": {"finalizers": null}}),
            );
            vec![
                strip,
                Edit::Delete(SANDBOX, name.into()),
                Edit::Create(SANDBOX, "z".into(), pooled(1)),
            ]
        };
        Step::new("force its deletion and create another", edits).while_down()
    };
    let with_executors = |recycle| with(pool(1, 1, recycle), json!({"template": executor()}));
    let capacity = |most: usize| json!({"capacitySpec": pool(0, most, "")["spec"]["capacitySpec"]});
    let running = with(
        pooled(1),
        json!({"taskTemplate": checked_task("x", "exec sleep 300")}),
    );
    let releasing = |name| json!({"taskTemplate": checked_task(name, "exit 0"), "taskResourcePolicyWhenCompleted": "Release"});
    let own_pods = with(
        json!({"spec": {"replicas": 2, "template": executor(), "shardTaskPatches": [task("exit 3")]}}),
        releasing("x"),
    );
    [
        (
            "delete",
            vec![
                begin(pool(1, 9, "Delete"), pooled(2)),
                disrupt_pod(true, 0, held_pods),
                scale(1),
                vanish(MAIN).ending_main(),
            ],
        ),
        (
            "reuse",
            vec![
                begin(with_executors("Noop"), running.clone()),
                next(with(pooled(1), releasing("y"))),
                delete(),
            ],
        ),
        (
            "vanish",
            vec![
                begin(
                    with(with_executors("Noop"), capacity(2)),
                    with(running, json!({"replicas": 2})),
                ),
                next(pooled(1)),
                scale(1),
                vanish(MAIN).ending_main(),
            ],
        ),
        (
            "restart",
            vec![
                begin(pool(1, 1, "Restart"), pooled(1)),
                next(pooled(1)),
                delete(),
                vanish("y"),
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

fn held_pods(world: &World) -> Vec<&Value> {
    world
        .all(POD)
        .into_iter()
        .filter(|pod| !pod.annotation(HOLDER).is_empty())
        .collect()
}

/// Whether the pool has recycled `pod` since the last sandbox that had it. The result is `None` if
/// no sandbox had the pod.
fn is_clean(transition: &Transition<'_>, pod: &String) -> Option<bool> {
    let used = transition
        .earlier(SANDBOX)
        .filter(|sandbox| allocated_pods(sandbox).contains(pod))
        .last()?;
    let tenant_at_last = transition
        .earlier(SANDBOX)
        .filter(|sandbox| sandbox.uid() == used.uid())
        .last()?;
    let left_in_order =
        tenant_at_last.is_terminating() || !allocated_pods(tenant_at_last).contains(pod);
    let taken = transition
        .earlier(SANDBOX)
        .find(|sandbox| sandbox.uid() == used.uid() && allocated_pods(sandbox).contains(pod))?;
    let then = transition
        .earlier(POD)
        .filter(|earlier| earlier.name() == pod && version(earlier) < version(taken))
        .last()?;
    let now = transition.world.get(POD, pod)?;
    let container = "/status/containerStatuses/0/containerID";
    Some(
        match transition
            .world
            .get(POOL, POOL_NAME)?
            .text("/spec/recycleStrategy/type")
        {
            "Noop" => left_in_order,
            "Restart" => left_in_order && then.at(container) != now.at(container),
            _ => then.uid() != now.uid(),
        },
    )
}

fn is_settled(world: &World) -> bool {
    let (pods, sandboxes) = (world.all(POD), world.all(SANDBOX));
    let is_served = |sandbox: &&Value| {
        let addresses = allocated_pods(sandbox).into_iter().map(|name| {
            let pod = world
                .get(POD, &name)
                .filter(|pod| pod.annotation(HOLDER).contains(sandbox.uid()));
            pod.map_or("none", |pod| pod.text("/status/podIP"))
        });
        let [running, succeeded, failed, ..] = task_counts(sandbox);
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
            && listed(sandbox, ALLOC_RELEASE) == listed(sandbox, ALLOC_RELEASED)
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
        let [buffer, most] = ["bufferMin", "poolMax"]
            .map(|bound| pool["spec"]["capacitySpec"][bound].as_u64().unwrap_or(0) as usize);
        pool.is("Ready")
            && !pool.annotation("drover.dev/ledger").contains("grants")
            && pods.len() == most.min(in_use + buffer)
            && ["total", "allocated", "available", "waiting"]
                .map(|count| pool["status"][count].as_u64().unwrap_or(0) as usize)
                == [pods.len(), in_use, pods.len() - in_use, waiting]
            && (waiting == 0 || in_use == most)
    };
    sandboxes.iter().all(is_served)
        && pods
            .iter()
            .all(|pod| pod.is("Ready") && !pod.is_terminating())
        && held_pods(world).len() == in_use
        && world.get(POOL, POOL_NAME).map_or(pods.is_empty(), is_full)
}

fn state(world: &World) -> Value {
    let sandbox = |sandbox: &&Value| {
        json!([
            sandbox.name(),
            status_fields(sandbox, &["phase", "replicas", "ready"]),
            task_counts(sandbox),
            condition_summary(sandbox)
        ])
    };
    let pool = world.get(POOL, POOL_NAME).map(|pool| {
        [
            status_fields(pool, &["total", "allocated", "available"]),
            condition_summary(pool),
        ]
    });
    json!([
        world.all(SANDBOX).iter().map(sandbox).collect::<Value>(),
        pool
    ])
}
