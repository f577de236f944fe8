//! Tests of a child whose name is taken by another object, the blocker.
//!
//! A blocker with the controller's labels is in the controller's cache. A blocker without them is
//! not.
//!
//! The four controllers serve BatchSandboxes (sandboxes), RadixBatches (batches), CollaSets and
//! CNClaimSets (claim sets).

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use drover_cluster::images::NEW;
use drover_e2e::{
    Binary, Json, TestEnv, cases, collasets, faults::Proxy, fixtures::*, kinds::*, poll,
};
use serde_json::{Value, json};

cases! {
    Local: [
        a_sandbox_creates_its_pod_as_soon_as_the_name_is_free,
        a_batch_creates_its_job_as_soon_as_the_name_is_free,
        a_collaset_creates_its_pod_as_soon_as_the_name_is_free,
        a_claim_set_does_not_wait_for_a_name,
    ],
}

/// Whether the blocker has the labels by which the controller selects the children that it caches.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Blocker {
    Labelled,
    Unlabelled,
}

/// An object `x` with one child, and the patch that gives it a second child.
struct Workload {
    binary: Binary,
    kind: Kind,
    object: Value,
    scale_out: Value,
    child_kind: Kind,
    /// The names of the two children end in 0 and in 1.
    name_prefix: &'static str,
    blocker: Value,
}

/// Keeps the pods of `object` from being scheduled, so that they cost the node nothing.
fn unscheduled(mut object: Value) -> Value {
    object["spec"]["template"]["spec"]["schedulerName"] = json!("none");
    object
}

fn unscheduled_pod() -> Value {
    unscheduled(sandbox(1))["spec"]["template"].take()
}

async fn a_sandbox_creates_its_pod_as_soon_as_the_name_is_free(env: TestEnv) -> Result<()> {
    let workload = Workload {
        binary: Binary::Sandbox,
        kind: SANDBOX,
        object: unscheduled(sandbox(1)),
        scale_out: json!({"replicas": 2}),
        child_kind: POD,
        name_prefix: "x-",
        blocker: unscheduled_pod(),
    };
    with_both_blockers(&env, async |env, variant| {
        block_and_free(env, &workload, variant).await
    })
    .await
}

async fn a_batch_creates_its_job_as_soon_as_the_name_is_free(env: TestEnv) -> Result<()> {
    let mut template = idle_pod();
    template["spec"]["restartPolicy"] = json!("Never");
    let workload = Workload {
        binary: Binary::Batch,
        kind: BATCH,
        object: unscheduled(batch(json!([{"name": "j0"}]))),
        scale_out: json!({"jobs": [{"name": "j0"}, {"name": "j1"}]}),
        child_kind: JOB,
        name_prefix: "x-j",
        blocker: spec(json!({"suspend": true, "template": template})),
    };
    with_both_blockers(&env, async |env, variant| {
        block_and_free(env, &workload, variant).await
    })
    .await
}

async fn a_collaset_creates_its_pod_as_soon_as_the_name_is_free(env: TestEnv) -> Result<()> {
    let mut set = unscheduled(collaset(1, collasets::idle_containers(NEW)));
    set["spec"]["namingStrategy"] = json!({"podNamingSuffixPolicy": "PersistentSequence"});
    let workload = Workload {
        binary: Binary::CollaSet,
        kind: COLLASET,
        object: set,
        scale_out: json!({"replicas": 2}),
        child_kind: POD,
        name_prefix: "x-",
        blocker: unscheduled_pod(),
    };
    with_both_blockers(&env, async |env, variant| {
        block_and_free(env, &workload, variant).await
    })
    .await
}

/// A claim's name has a generated suffix, so the set chooses another suffix instead of waiting.
async fn a_claim_set_does_not_wait_for_a_name(env: TestEnv) -> Result<()> {
    with_both_blockers(&env, async |env, variant| {
        let _controller = env.start(Binary::ClaimSet).await?;
        let (sets, claims) = (env.api(CLAIM_SET), env.api(CLAIM));
        let set = sets.create("x", claim_set(1)).await?;
        // The set reuses the name of this claim for its next one.
        let first = claims.until_any("the set has a claim", |_| true).await?;
        sets.patch("x", spec(json!({"replicas": 0}))).await?;
        claims.until_gone(first.name()).await?;

        let mut blocker = claim();
        if variant == Blocker::Labelled {
            blocker["metadata"] = foreign_metadata(env, first.at("/metadata/labels")).await?;
        }
        let blocker = claims.create(first.name(), blocker).await?;
        sets.patch("x", spec(json!({"replicas": 1}))).await?;
        let is_owned = |claim: &Value| claim.text("/metadata/ownerReferences/0/uid") == set.uid();
        let second = claims
            .until_any("the set has a claim again", is_owned)
            .await?;
        ensure!(
            second.name() != first.name() && claims.get(first.name()).await?.uid() == blocker.uid()
        );
        Ok(())
    })
    .await
}

/// Runs `test` with a labelled and with an unlabelled blocker, each in its own namespace.
async fn with_both_blockers(
    env: &TestEnv,
    test: impl AsyncFn(&TestEnv, Blocker) -> Result<()>,
) -> Result<()> {
    let other = TestEnv::create(env.cluster.clone(), env.binaries.clone()).await?;
    let (labelled, unlabelled) = tokio::join!(
        test(env, Blocker::Labelled),
        test(&other, Blocker::Unlabelled)
    );
    other.remove().await?;
    let describe = |result: &Result<()>| {
        result
            .as_ref()
            .map_or_else(|error| format!("{error:#}"), |()| "ok".into())
    };
    ensure!(
        labelled.is_ok() && unlabelled.is_ok(),
        "with the controller's labels: {}\nwithout them: {}",
        describe(&labelled),
        describe(&unlabelled)
    );
    Ok(())
}

/// Returns metadata with `labels` and with a controller reference that prevents adoption.
async fn foreign_metadata(env: &TestEnv, labels: &Value) -> Result<Value> {
    let owner = env.api(CONFIG_MAP).create("owner", json!({})).await?;
    let reference = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": owner.uid(), "controller": true});
    Ok(json!({"labels": labels, "ownerReferences": [reference]}))
}

/// Blocks the name of the second child, frees the name, and checks that the create follows before
/// the next timed retry.
async fn block_and_free(env: &TestEnv, workload: &Workload, variant: Blocker) -> Result<()> {
    let proxy = Proxy::start(env).await?;
    let _controller = proxy.spawn(workload.binary, &[])?.ready().await?;
    let (parents, children) = (env.api(workload.kind), env.api(workload.child_kind));
    let [first, second] = [0, 1].map(|index| format!("{}{index}", workload.name_prefix));
    parents.create("x", workload.object.clone()).await?;
    let sibling = children.until(&first, "exists", |_| true).await?;

    let mut blocker = workload.blocker.clone();
    if variant == Blocker::Labelled {
        // The blocker gets the first child's labels, but with the second child's name or index.
        let mut labels = sibling.at("/metadata/labels").clone();
        for value in labels.as_object_mut().unwrap().values_mut() {
            if let Some(start) = value.text("").strip_suffix('0')
                && workload.name_prefix.ends_with(start)
            {
                *value = json!(format!("{start}1"));
            }
        }
        blocker["metadata"] = foreign_metadata(env, &labels).await?;
    }
    let blocker = children.create(&second, blocker).await?;
    let blocked_at = Instant::now();
    parents.patch("x", spec(workload.scale_out.clone())).await?;

    let creates = || -> Vec<Instant> {
        let requests = proxy.requests().into_iter();
        requests
            .filter(|request| request.resource() == workload.child_kind.plural)
            .filter(|request| request.created_name.as_ref() == Some(&second))
            .map(|request| request.at)
            .collect()
    };
    let backoff = poll("the backoff to grow", || async {
        Ok(grown_backoff(blocked_at, &creates()))
    })
    .await?;
    children.delete(&second).await?;
    let freed_at = Instant::now();
    children
        .until(&second, "is created", |child| child.uid() != blocker.uid())
        .await?;

    let delay = creates()
        .last()
        .unwrap()
        .saturating_duration_since(freed_at);
    ensure!(
        delay < backoff,
        "the create waited {delay:.1?} for its retry, after a backoff of {backoff:.1?}"
    );
    Ok(())
}

/// Returns a lower bound on the time until the next timed retry, or `None` while that bound is too
/// short for the test.
///
/// A backoff only grows, so the delay after a retry is at least as long as the delay before that
/// retry. If the controller has sent no create for three times `LONG`, its backoff counts as long
/// too.
fn grown_backoff(blocked_at: Instant, creates: &[Instant]) -> Option<Duration> {
    const LONG: Duration = Duration::from_secs(4);
    match creates {
        [.., earlier, last] if *last - *earlier >= LONG => Some(*last - *earlier),
        _ => (creates.last().unwrap_or(&blocked_at).elapsed() >= 3 * LONG).then_some(LONG),
    }
}
