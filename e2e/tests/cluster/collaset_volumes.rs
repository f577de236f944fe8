//! Tests that no ordinary edit or event deletes a CollaSet's data.
//!
//! A CollaSet is KusionStack's resource for a set of replicated pods that can be updated in place.
//! Like a StatefulSet, it gives each replica its own PVCs.

use std::{fs, os::unix::fs::PermissionsExt};

use anyhow::Result;
use drover_cluster::images::{NEW, OLD};
use drover_e2e::{
    Binary::CollaSet, Json, Process, TestEnv, cases, collasets::*, fixtures::*, kinds::*,
    manifests, root,
};
use kube::api::DeleteParams;
use serde_json::{Value, json};

cases! {
    LocalKubelet: [
        labels_annotations_and_size_are_patched_onto_the_pvcs,
        a_refused_expansion_blocks_the_update_until_it_is_allowed,
        another_storage_class_blocks_the_update_until_pvcs_may_be_recreated,
        data_survives_a_scale_in_and_the_deletion_of_the_set,
        a_restored_set_adopts_its_pods,
        a_new_pod_waits_for_the_terminating_pod_that_uses_its_pvc,
    ],
}

const MOUNTED_PVC: &str = "/spec/volumes/0/persistentVolumeClaim/claimName";
const SIZE: &str = "/spec/resources/requests/storage";
const UID: &str = "/metadata/uid";

/// The value of a StorageClass's `allowVolumeExpansion`.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Expansion {
    Allowed,
    Forbidden,
}

/// Creates a StorageClass with four PersistentVolumes, and returns its name.
pub async fn create_storage_class(
    env: &TestEnv,
    suffix: &str,
    expansion: Expansion,
) -> Result<String> {
    let allows_expansion = expansion == Expansion::Allowed;
    let class = format!("{}-{suffix}", env.namespace);
    let fields =
        json!({"provisioner": "example.com/none", "allowVolumeExpansion": allows_expansion});
    env.cluster_api(STORAGE_CLASS)
        .create(&class, fields)
        .await?;
    for number in 0..4 {
        let name = format!("{class}-{number}");
        // A pod may run as any user.
        let directory = env.cluster.directory().join(&name);
        fs::create_dir_all(&directory)?;
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o777))?;
        let volume = json!({
            "storageClassName": class,
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce"],
            "hostPath": {"path": directory},
        });
        env.cluster_api(PERSISTENT_VOLUME)
            .create(&name, spec(volume))
            .await?;
    }
    Ok(class)
}

pub fn pvc_templates_of_class(class: &str, size: &str) -> Value {
    let mut templates = pvc_templates(size);
    templates[0]["spec"]["storageClassName"] = json!(class);
    templates
}

pub fn containers_with_mount(image: &str) -> Value {
    let mut containers = idle_containers(image);
    containers[0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
    containers
}

fn set_with_pvcs(class: &str) -> Value {
    let mut set = collaset(2, containers_with_mount(OLD));
    set["spec"]["volumeClaimTemplates"] = pvc_templates_of_class(class, "1Gi");
    set
}

/// Runs `set`, and has each pod write its instance ID into its volume.
async fn start_and_write_data(env: &TestEnv, set: Value) -> Result<(Process, Vec<Value>)> {
    let (controller, pods) = start_with_set(env, set).await?;
    for pod in &pods {
        env.exec(
            pod.name(),
            "c",
            &format!("echo {} >/data/id", pod.label(INSTANCE_ID_LABEL)),
        )
        .await?;
    }
    Ok((controller, pods))
}

async fn read_data(env: &TestEnv, pods: &[Value]) -> Result<Vec<String>> {
    let mut data = Vec::new();
    for pod in pods {
        data.push(
            env.exec(pod.name(), "c", "cat /data/id 2>/dev/null")
                .await?,
        );
    }
    Ok(data)
}

async fn labels_annotations_and_size_are_patched_onto_the_pvcs(env: TestEnv) -> Result<()> {
    let class = create_storage_class(&env, "a", Expansion::Allowed).await?;
    let mut set = set_with_pvcs(&class);
    set["spec"]["volumeClaimTemplates"][0]["metadata"]["labels"] = json!({"dropped": "1"});
    let (_controller, before) = start_and_write_data(&env, set).await?;
    let pvcs = env.api(PVC).all().await?;

    let mut templates = pvc_templates_of_class(&class, "2Gi");
    templates[0]["metadata"] =
        json!({"name": "data", "labels": {"backup": "daily"}, "annotations": {"a": "1"}});
    patch_spec(&env, json!({"volumeClaimTemplates": templates})).await?;
    let after = until_rolled_out(&env).await?;
    assert_eq!(read_data(&env, &after).await?, ["0", "1"]);
    let container = "/status/containerStatuses/0/containerID";
    assert_eq!(values_at(&after, container), values_at(&before, container));
    let patched = env.api(PVC).all().await?;
    assert_eq!(values_at(&patched, UID), values_at(&pvcs, UID));
    for pvc in &patched {
        assert_eq!(
            [
                pvc.label("backup"),
                pvc.label("dropped"),
                pvc.annotation("a"),
                pvc.text(SIZE)
            ],
            ["daily", "", "1", "2Gi"]
        );
    }
    Ok(())
}

async fn a_refused_expansion_blocks_the_update_until_it_is_allowed(env: TestEnv) -> Result<()> {
    let class = create_storage_class(&env, "a", Expansion::Forbidden).await?;
    let (_controller, before) = start_and_write_data(&env, set_with_pvcs(&class)).await?;
    let template = json!({"spec": {"containers": containers_with_mount(NEW)}});
    patch_spec(
        &env,
        json!({"volumeClaimTemplates": pvc_templates_of_class(&class, "2Gi"), "template": template}),
    )
    .await?;
    let stalled = env.api(COLLASET).until_is("s", "Stalled").await?;
    let message = stalled.condition("Stalled").text("/message");
    assert!(
        message.contains("must support resize") && message.contains("claimUpdatePolicy"),
        "{message}"
    );
    assert_eq!(
        values_at(&live_pods(&env).await?, "/spec/containers/0/image"),
        [OLD; 2]
    );
    assert_eq!(stalled.at("/status/availableReplicas"), 2);

    env.cluster_api(STORAGE_CLASS)
        .patch(&class, json!({"allowVolumeExpansion": true}))
        .await?;
    let after = until_rolled_out(&env).await?;
    assert_eq!(
        (values_at(&after, UID), read_data(&env, &after).await?),
        (values_at(&before, UID), vec!["0".into(), "1".into()])
    );
    assert_eq!(values_at(&env.api(PVC).all().await?, SIZE), ["2Gi"; 2]);
    Ok(())
}

async fn another_storage_class_blocks_the_update_until_pvcs_may_be_recreated(
    env: TestEnv,
) -> Result<()> {
    let (slow, fast) = (
        create_storage_class(&env, "a", Expansion::Allowed).await?,
        create_storage_class(&env, "b", Expansion::Allowed).await?,
    );
    let mut set = set_with_pvcs(&slow);
    set["spec"]["scaleStrategy"] =
        json!({"persistentVolumeClaimRetentionPolicy": {"whenScaled": "Delete"}});
    let (_controller, before) = start_and_write_data(&env, set).await?;
    patch_spec(
        &env,
        json!({"volumeClaimTemplates": pvc_templates_of_class(&fast, "1Gi")}),
    )
    .await?;
    let stalled = env.api(COLLASET).until_is("s", "Stalled").await?;
    let message = stalled.condition("Stalled").text("/message");
    assert!(
        message.contains("storageClassName") && message.contains("claimUpdatePolicy"),
        "{message}"
    );

    env.api(POD).delete(before[0].name()).await?;
    env.api(POD)
        .until_any("the deleted pod is replaced", |pod| {
            before.iter().all(|old| old.uid() != pod.uid()) && is_fully_in_service(pod)
        })
        .await?;
    assert_eq!(read_data(&env, &live_pods(&env).await?).await?, ["0", "1"]);

    patch_spec(&env, json!({"claimUpdatePolicy": "Recreate"})).await?;
    assert_eq!(
        read_data(&env, &until_rolled_out(&env).await?).await?,
        ["", ""]
    );
    let pvcs = env
        .api(PVC)
        .until_all("the old ones are gone", |all| all.len() == 2)
        .await?;
    assert_eq!(values_at(&pvcs, "/spec/storageClassName"), [&*fast; 2]);
    for old in before.iter().map(|pod| pod.text(MOUNTED_PVC)) {
        let reports_deletion =
            |event: &Value| event["reason"] == "DeletedPVC" && event.text("/message").contains(old);
        assert_eq!(
            env.api(EVENT)
                .until_any("one reports the deletion", reports_deletion)
                .await?["type"],
            "Warning"
        );
    }
    Ok(())
}

async fn data_survives_a_scale_in_and_the_deletion_of_the_set(env: TestEnv) -> Result<()> {
    let mut set = manifests::read(&root().join("examples/collaset-volumes.yaml"))?.remove(0);
    set["spec"]["volumeClaimTemplates"][0]["spec"]["storageClassName"] =
        json!(create_storage_class(&env, "a", Expansion::Allowed).await?);
    set["spec"]["template"]["spec"]["containers"][0]["name"] = json!("c");
    let (_controller, before) = start_and_write_data(&env, set.clone()).await?;
    // The newest pod now has the lowest ordinal.
    env.api(POD).delete("s-0").await?;
    env.api(POD)
        .until("s-0", "is recreated", |pod| {
            pod.uid() != before[0].uid() && is_fully_in_service(pod)
        })
        .await?;

    patch_spec(&env, json!({"replicas": null})).await?;
    env.api(POD)
        .until_all("one is left", |all| all.len() < 2)
        .await?;
    assert_eq!(names(&until_rolled_out(&env).await?), ["s-0"]);
    patch_spec(&env, json!({"replicas": 2})).await?;
    assert_eq!(
        read_data(&env, &until_rolled_out(&env).await?).await?,
        ["0", "1"]
    );

    for pvc in env.api(PVC).all().await? {
        assert!(
            pvc.annotation("argocd.argoproj.io/sync-options")
                .contains("Prune=false"),
            "{pvc}"
        );
    }
    env.api(COLLASET)
        .delete_with("s", &DeleteParams::foreground())
        .await?;
    env.api(COLLASET).until_gone("s").await?;
    env.api(COLLASET).create("s", set).await?;
    assert_eq!(
        read_data(&env, &until_rolled_out(&env).await?).await?,
        ["0", "1"]
    );
    Ok(())
}

async fn a_restored_set_adopts_its_pods(env: TestEnv) -> Result<()> {
    let mut set = set_with_pvcs(&create_storage_class(&env, "a", Expansion::Allowed).await?);
    // A revision must be restored byte for byte, and backup tools escape an ampersand where this
    // test does not.
    set["spec"]["template"]["spec"]["containers"][0]["command"] = json!(["sleep", "inf"]);
    let (mut controller, _) = start_and_write_data(&env, set).await?;
    controller.stop().await?;
    let mut backup = Vec::new();
    for kind in [POD, REVISION, RESOURCE_CONTEXT, COLLASET] {
        backup.push((kind, env.api(kind).all().await?));
    }
    env.api(COLLASET)
        .patch("s", json!({"metadata": {"finalizers": null}}))
        .await?;
    env.api(COLLASET)
        .delete_with("s", &DeleteParams::orphan())
        .await?;
    env.api(COLLASET).until_gone("s").await?;
    for (kind, objects) in &backup[..3] {
        for object in objects {
            env.api(*kind).delete(object.name()).await?;
        }
        env.api(*kind)
            .until_all("none is left", <[_]>::is_empty)
            .await?;
    }

    // A restore keeps no UID, owner or status.
    for (kind, objects) in backup {
        for mut object in objects {
            let name = object.name().to_owned();
            let metadata = object["metadata"].take();
            object["metadata"] =
                json!({"labels": metadata["labels"], "annotations": metadata["annotations"]});
            object.as_object_mut().unwrap().remove("status");
            env.api(kind).create(&name, object).await?;
        }
    }
    let restored = env.api(POD).all().await?;
    let _controller = env.start(CollaSet).await?;
    let members = until_rolled_out(&env).await?;
    assert_eq!(
        values_at(&env.api(POD).all().await?, UID),
        values_at(&restored, UID)
    );
    assert_eq!(read_data(&env, &members).await?, ["0", "1"]);
    Ok(())
}

async fn a_new_pod_waits_for_the_terminating_pod_that_uses_its_pvc(env: TestEnv) -> Result<()> {
    let mut set = set_with_pvcs(&create_storage_class(&env, "a", Expansion::Allowed).await?);
    set["spec"]["replicas"] = json!(1);
    // `sleep` is the container's first process and has no signal handler, so it ignores SIGTERM.
    set["spec"]["template"]["spec"]["containers"][0]["command"] = json!(["sleep", "inf"]);
    let (controller, before) = start_and_write_data(&env, set).await?;
    let stuck = before[0].name();
    env.api(POD)
        .delete_with(stuck, &DeleteParams::default().grace_period(600))
        .await?;
    until_ready_message(&env, &format!("pod {stuck} still uses its PVC")).await?;
    controller.until_idle_after_reconciles(1.0).await?;
    assert_eq!(names(&env.api(POD).all().await?), [stuck]);

    env.api(POD)
        .delete_with(stuck, &DeleteParams::default().grace_period(0))
        .await?;
    assert_eq!(
        read_data(&env, &until_rolled_out(&env).await?).await?,
        ["0"]
    );
    Ok(())
}
