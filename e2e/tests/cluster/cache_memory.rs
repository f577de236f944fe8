//! Tests of the memory that cached templates and revisions take.
//!
//! The four controllers serve BatchSandboxes (sandboxes), RadixBatches (batches), CollaSets and
//! CNClaimSets (claim sets).

use anyhow::Result;
use drover_cluster::images::NEW;
use drover_e2e::{Binary, Json, Process, TestEnv, cases, fixtures::*, kinds::*, manifests, poll};
use serde_json::{Value, json};

cases! {
    OwnControlPlane: [cached_templates_and_revisions_take_at_most_twice_their_json],
}

/// Each controller gets this many templates of 100 KB, so that the allocator's noise is small.
const TEMPLATES: usize = 100;
/// A CollaSet holds one template, and each of its revisions holds another.
const REVISIONS_PER_SET: usize = 4;

async fn cached_templates_and_revisions_take_at_most_twice_their_json(env: TestEnv) -> Result<()> {
    manifests::install_all_crds(&env.cluster.client()).await?;
    let (sets, sandboxes, batches) = tokio::try_join!(
        memory_per_json(
            &env,
            Binary::CollaSet,
            COLLASET,
            TEMPLATES / (1 + REVISIONS_PER_SET)
        ),
        memory_per_json(&env, Binary::Sandbox, SANDBOX, TEMPLATES),
        memory_per_json(&env, Binary::Batch, BATCH, TEMPLATES),
    )?;
    assert!(
        sets.max(sandboxes).max(batches) <= 2.0,
        "the ratio of memory to JSON is {sets:.1} for CollaSets, {sandboxes:.1} for sandboxes and {batches:.1} for batches"
    );
    Ok(())
}

/// Creates `count` objects, and divides the controller's growth by the size of their templates.
async fn memory_per_json(env: &TestEnv, binary: Binary, kind: Kind, count: usize) -> Result<f64> {
    let controller = env.start(binary).await?;
    // The first object allocates what a reconcile needs regardless of the number of objects.
    add_object(env, &controller, kind, "first").await?;
    let before = controller.anonymous_mib()?;
    let mut bytes = 0;
    for number in 0..count {
        bytes += add_object(env, &controller, kind, &format!("x{number}")).await?;
    }
    let growth = controller.anonymous_mib()? - before;
    let json = f64::from(u32::try_from(bytes)?) / f64::from(1 << 20);
    eprintln!(
        "{} grew by {growth:.1} MiB for {json:.1} MiB of JSON",
        binary.name()
    );
    Ok(growth / json)
}

/// Returns a container with many small fields, which is the shape that costs most as a parsed tree.
fn large_container(version: usize) -> Value {
    let variable = |number| json!({"name": format!("VARIABLE_{number:04}"), "value": format!("{version:040}")});
    let mut container = container("c", NEW, IDLE_SCRIPT);
    container["env"] = (0..1300).map(variable).collect();
    container
}

/// Creates an object that needs no pod, and returns the size of its templates as JSON.
async fn add_object(env: &TestEnv, controller: &Process, kind: Kind, name: &str) -> Result<usize> {
    let containers = |version| json!([large_container(version)]);
    let mut object = match kind {
        COLLASET => collaset(0, Value::Null),
        SANDBOX => sandbox(0),
        _ => batch(json!([{"name": "j", "stop": true}])),
    };
    object["spec"]["template"]["spec"]["containers"] = containers(0);
    let size = object["spec"]["template"].to_string().len();
    env.api(kind).create(name, object).await?;
    until_observed(env, controller, kind, name).await?;
    if kind != COLLASET {
        return Ok(size);
    }
    for version in 1..REVISIONS_PER_SET {
        let template = json!({"template": {"spec": {"containers": containers(version)}}});
        env.api(kind).patch(name, spec(template)).await?;
        until_observed(env, controller, kind, name).await?;
    }
    Ok(size * (1 + REVISIONS_PER_SET))
}

/// Polls one object, because a watch would begin with a list of all of them.
async fn until_observed(env: &TestEnv, controller: &Process, kind: Kind, name: &str) -> Result<()> {
    poll(&format!("{name} to be reconciled"), || async {
        controller.until_idle_after_reconciles(1.0).await?;
        let object = env.api(kind).get(name).await?;
        let is_observed =
            object.at("/status/observedGeneration") == object.at("/metadata/generation");
        assert!(
            !object.is("Stalled") || kind == BATCH,
            "{}",
            object["status"]
        );
        Ok(is_observed.then_some(()))
    })
    .await
}
