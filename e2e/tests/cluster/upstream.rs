//! Tests of compatibility with other projects' own files, which are not in this repository.
//!
//! These tests exist only if `DROVER_UPSTREAM` names a directory that holds `<controller>/crds` and
//! `<controller>/samples` for each controller, and Argo CD's health manifests in `health`.
//!
//! The original projects are OpenSandbox, Radix, KusionStack and MatrixOne, whose APIs Drover's
//! controllers serve.

use std::{env, fs, path::PathBuf};

use anyhow::Result;
use drover_cluster::images::{NEW, OLD};
use drover_core::health;
use drover_e2e::{
    Binary, Json, TestEnv, cases, collasets, fixtures::*, kinds::*, manifests, root, sandboxes,
    suite::Case,
};
use kube::api::{Api, DynamicObject, Patch, PatchParams};
use serde_json::{Value, json};

use crate::{batch, examples::assert_reconciles_write_nothing};

cases! {
    Namespace: [
        every_health_manifest_gets_the_expected_health_status,
        no_field_of_a_sample_is_pruned,
        the_collaset_sample_gets_the_revision_name_in_kusionstacks_manual,
    ],
    OwnControlPlane: [
        the_samples_run_and_the_controllers_stop_writing_on_the_original_crds,
        pools_and_pauses_work_on_the_original_crds,
        jobs_stop_and_restart_on_the_original_crd,
        a_bad_update_strategy_stops_only_updates_on_the_original_crd,
    ],
}

const DIRECTORY: &str = "DROVER_UPSTREAM";

/// Returns `cases` if the other projects' files are available, and no tests otherwise.
pub fn if_files_are_available(cases: Vec<Case>) -> Vec<Case> {
    if env::var_os(DIRECTORY).is_some() {
        cases
    } else {
        Vec::new()
    }
}

pub fn upstream(path: &str) -> PathBuf {
    root().join(env::var_os(DIRECTORY).unwrap()).join(path)
}

async fn every_health_manifest_gets_the_expected_health_status(_: TestEnv) -> Result<()> {
    let table = fs::read_to_string(upstream("health/expected.tsv"))?;
    let rows: Vec<Vec<_>> = table
        .lines()
        .skip(1)
        .map(|row| row.split('\t').collect())
        .collect();
    let manifests = fs::read_dir(upstream("health"))?
        .flatten()
        .filter(|file| file.path().extension().is_some_and(|e| e == "yaml"));
    assert_eq!(rows.len(), manifests.count());
    for row in rows {
        let (file, expected) = (row[0], if row[2] == "-" { row[1] } else { row[2] });
        let health = health::assess(&manifests::read(&upstream("health").join(file))?[0]).unwrap();
        assert_eq!(json!(health.status), expected, "{file}: {health:?}");
        assert!(
            expected == "Healthy" || !health.message.is_empty(),
            "{file}"
        );
    }
    Ok(())
}

fn contains(whole: &Value, part: &Value) -> bool {
    match part {
        Value::Object(fields) => fields
            .iter()
            .all(|(key, value)| contains(&whole[key], value)),
        _ => whole == part,
    }
}

async fn no_field_of_a_sample_is_pruned(env: TestEnv) -> Result<()> {
    let mut count = 0;
    for binary in Binary::ALL {
        for sample in manifests::read(&upstream(binary.short_name()).join("samples"))? {
            let stored =
                manifests::apply(&env.cluster.client(), &env.namespace, sample.clone()).await?;
            assert!(contains(&stored["spec"], &sample["spec"]), "{stored}");
            count += 1;
        }
    }
    assert!(count >= Binary::ALL.len());
    Ok(())
}

async fn the_collaset_sample_gets_the_revision_name_in_kusionstacks_manual(
    env: TestEnv,
) -> Result<()> {
    // The test adds the defaults that KusionStack's webhook stored when its manual, which shows the
    // revision name, was written.
    let mut set = manifests::read(&upstream("collaset/samples"))?.remove(0);
    set["spec"]["replicas"] = json!(0);
    let pod = &mut set["spec"]["template"]["spec"];
    let defaults = json!({
        "dnsPolicy": "ClusterFirst", "restartPolicy": "Always", "schedulerName": "default-scheduler",
        "securityContext": {}, "terminationGracePeriodSeconds": 30,
    });
    pod.as_object_mut()
        .unwrap()
        .extend(defaults.as_object().unwrap().clone());
    let defaults = json!({"imagePullPolicy": "IfNotPresent", "terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "File"});
    pod["containers"][0]
        .as_object_mut()
        .unwrap()
        .extend(defaults.as_object().unwrap().clone());
    let _controller = env.start(Binary::CollaSet).await?;
    env.apply(vec![set]).await?;
    let set = env
        .api(COLLASET)
        .until_is("collaset-sample", "Ready")
        .await?;
    assert_eq!(
        set.text("/status/updatedRevision"),
        "collaset-sample-6d7b7c58f"
    );
    Ok(())
}

async fn the_samples_run_and_the_controllers_stop_writing_on_the_original_crds(
    env: TestEnv,
) -> Result<()> {
    let client = env.cluster.client();
    manifests::install_crds(&client, &upstream("batch/foreign")).await?;
    let sample = |path: &str, name: &str| -> Result<Value> {
        let mut sample = manifests::read(&upstream(path))?.remove(0);
        sample["metadata"]["name"] = json!(name);
        Ok(sample)
    };
    for binary in Binary::ALL {
        manifests::install_crds(&client, &upstream(binary.short_name()).join("crds")).await?;
        let controller = env.start(binary).await?;
        let (kind, name, _) = binary.example();
        let (objects, pointer, done) = match binary {
            Binary::Sandbox => (manifests::example(binary)?, "/status/ready", json!(2)),
            Binary::Batch => (
                vec![
                    sample("batch/samples/radixdeployment.yaml", "demo-v1")?,
                    sample("batch/samples/radixbatch.yaml", name)?,
                ],
                "/status/condition/type",
                json!("Completed"),
            ),
            Binary::CollaSet => (
                vec![sample("collaset/samples", name)?],
                "/status/updatedAvailableReplicas",
                json!(3),
            ),
            Binary::ClaimSet => (
                manifests::example(binary)?,
                "/status/readyReplicas",
                json!(3),
            ),
        };
        env.apply(objects).await?;
        env.api(kind)
            .until(name, "is done", |object| *object.at(pointer) == done)
            .await?;
        env.api(JOB)
            .until_all("all have a TTL", |all| {
                all.iter()
                    .all(|job| job.at("/spec/ttlSecondsAfterFinished").is_number())
            })
            .await?;
        assert_reconciles_write_nothing(&env, binary, &controller).await?;
    }

    // Drover's CRD must let the owner edit and delete an object that was stored under the original
    // CRD.
    let legacy = spec(
        json!({"updateStrategy": {"podUpgradePolicy": "Sometimes", "operationDelaySeconds": -1}}),
    );
    env.api(COLLASET).create("legacy", legacy).await?;
    let ours = manifests::read(&root().join("crds/collaset/collasets.yaml"))?.remove(0);
    let crds = Api::<DynamicObject>::all_with(client, &CRD.resource());
    crds.patch(
        ours.name(),
        &PatchParams::apply("upgrade").force(),
        &Patch::Apply(&ours),
    )
    .await?;
    let is_defaulted = || async {
        Ok(env
            .api(COLLASET)
            .get("legacy")
            .await?
            .get("status")
            .map(drop))
    };
    drover_e2e::poll("our CRD to be served", is_defaulted).await?;
    env.api(COLLASET)
        .patch("legacy", spec(json!({"historyLimit": 3})))
        .await?;
    env.api(COLLASET).delete("legacy").await
}

async fn pools_and_pauses_work_on_the_original_crds(env: TestEnv) -> Result<()> {
    manifests::install_crds(&env.cluster.client(), &upstream("sandbox/crds")).await?;
    let controller = env
        .start_with(Binary::Sandbox, &["--snapshot-registry=saved.test"])
        .await?;
    let (_, name, _) = Binary::Sandbox.example();
    env.api(SANDBOX)
        .create(name, sandboxes::pooled_sandbox(1))
        .await?;
    env.api(SANDBOX).until_is(name, "Progressing").await?;
    env.api(POOL)
        .create(sandboxes::POOL_NAME, sandboxes::pool(0, 1, "Delete"))
        .await?;
    for (pause, condition) in [
        (Value::Null, "Ready"),
        (json!(true), "Paused"),
        (json!(false), "Ready"),
    ] {
        env.api(SANDBOX)
            .patch(name, spec(json!({"pause": pause})))
            .await?;
        env.api(SANDBOX).until_is(name, condition).await?;
    }
    env.api(SNAPSHOT)
        .until_all(
            "the snapshot is deleted after the resume",
            <[Value]>::is_empty,
        )
        .await?;
    let pods = env
        .api(POD)
        .until_all("only the resumed pod is left", |all| all.len() == 1)
        .await?;
    assert!(
        pods[0]
            .text("/spec/containers/0/image")
            .starts_with("saved.test/")
    );
    env.api(POOL)
        .until(sandboxes::POOL_NAME, "is empty", |pool| {
            pool.at("/status/total") == 0
        })
        .await?;
    assert_reconciles_write_nothing(&env, Binary::Sandbox, &controller)
        .await
        .map(drop)
}

async fn jobs_stop_and_restart_on_the_original_crd(env: TestEnv) -> Result<()> {
    manifests::install_crds(&env.cluster.client(), &upstream("batch/crds")).await?;
    manifests::install_crds(
        &env.cluster.client(),
        &root().join("e2e/fixtures/radixdeployments.yaml"),
    )
    .await?;
    let mut controller = env.start(Binary::Batch).await?;
    let ((_, name, _), batches) = (Binary::Batch.example(), env.api(BATCH));
    env.api(RADIX_DEPLOYMENT)
        .create("d", radix_deployment(IDLE_SCRIPT))
        .await?;
    batches
        .create(name, batch_from_deployment(json!([{"name": "x"}])))
        .await?;
    batches
        .until(name, "runs", |b| batch::phases(b) == ["Running"])
        .await?;
    for (stop, restart, phase) in [
        (true, "", "Stopped"),
        (false, "1", "Running"),
        (true, "1", "Stopped"),
    ] {
        batches
            .patch(
                name,
                spec(json!({"jobs": [{"name": "x", "stop": stop, "restart": restart}]})),
            )
            .await?;
        let has_phase = |b: &Value| {
            batch::phases(b) == [phase] && b.text("/status/jobStatuses/0/restart") == restart
        };
        batches.until(name, phase, has_phase).await?;
    }
    for kind in [POD, JOB] {
        env.api(kind)
            .until_all("none is left", <[Value]>::is_empty)
            .await?;
    }
    assert_reconciles_write_nothing(&env, Binary::Batch, &controller).await?;

    // A new process does not know yet what this CRD prunes. Its first write must change nothing.
    controller.stop().await?;
    let old = json!({"status": {"reconciled": "2020-01-01T00:00:00Z"}});
    let before = batches.patch_subresource(name, "status", old).await?;
    env.start(Binary::Batch)
        .await?
        .until_idle_after_reconciles(1.0)
        .await?;
    assert_eq!(batches.get(name).await?, before);
    Ok(())
}

async fn a_bad_update_strategy_stops_only_updates_on_the_original_crd(env: TestEnv) -> Result<()> {
    manifests::install_crds(&env.cluster.client(), &upstream("collaset/crds")).await?;
    let (_controller, before) =
        collasets::start_with_set(&env, collaset(2, collasets::idle_containers(OLD))).await?;
    let template = json!({"spec": {"containers": collasets::idle_containers(NEW)}});
    collasets::patch_spec(
        &env,
        json!({"template": template, "updateStrategy": {"podUpgradePolicy": "Inplace"}}),
    )
    .await?;
    let stalled = env.api(COLLASET).until_is("s", "Stalled").await?;
    assert!(
        stalled
            .condition("Stalled")
            .text("/message")
            .contains("podUpgradePolicy"),
        "{stalled}"
    );

    env.api(POD).delete(before[0].name()).await?;
    collasets::patch_spec(&env, json!({"replicas": 3})).await?;
    let are_in_service = |all: &[Value]| {
        all.len() == 3
            && all
                .iter()
                .all(|pod| pod.uid() != before[0].uid() && collasets::is_fully_in_service(pod))
    };
    env.api(POD)
        .until_all(
            "the replacement and one more pod are in service",
            are_in_service,
        )
        .await?;
    assert_eq!(
        env.api(POD)
            .get(before[1].name())
            .await?
            .text("/spec/containers/0/image"),
        OLD
    );
    Ok(())
}
