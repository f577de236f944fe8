//! Tests that no ordinary edit or event deletes a CollaSet's data.

use anyhow::Result;
use drover_cluster::images::{NEW, OLD};
use drover_e2e::{
    Binary::CollaSet, Json, Lab, Process, cases, collasets::*, fixtures::*, kinds::*, manifests,
    root,
};
use kube::api::DeleteParams;
use serde_json::{Value, json};

cases! {
    LocalKubelet: [
        labels_annotations_and_size_are_patched_onto_the_pvcs,
        a_refused_expansion_holds_the_update_until_it_is_allowed,
        another_storage_class_holds_the_update_until_new_pvcs_are_asked_for,
        data_outlives_a_scale_in_and_the_set,
        a_restored_set_adopts_its_pods,
        a_successor_waits_for_the_terminating_pod_that_uses_its_pvc,
    ],
}

const MOUNTED: &str = "/spec/volumes/0/persistentVolumeClaim/claimName";
const SIZE: &str = "/spec/resources/requests/storage";
const UID: &str = "/metadata/uid";

/// Creates a StorageClass with four PersistentVolumes, and returns its name.
async fn storage_class(lab: &Lab, suffix: &str, allows_expansion: bool) -> Result<String> {
    let class = format!("{}-{suffix}", lab.namespace);
    let fields =
        json!({"provisioner": "example.com/none", "allowVolumeExpansion": allows_expansion});
    lab.cluster_wide(STORAGE_CLASS)
        .create(&class, fields)
        .await?;
    for number in 0..4 {
        let name = format!("{class}-{number}");
        let volume = json!({
            "storageClassName": class,
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce"],
            "hostPath": {"path": lab.cluster.directory().join(&name), "type": "DirectoryOrCreate"},
        });
        lab.cluster_wide(VOLUME).create(&name, spec(volume)).await?;
    }
    Ok(class)
}

fn of_class(class: &str, size: &str) -> Value {
    let mut templates = pvc_templates(size);
    templates[0]["spec"]["storageClassName"] = json!(class);
    templates
}

fn mounting(image: &str) -> Value {
    let mut containers = on(image);
    containers[0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
    containers
}

fn database(class: &str) -> Value {
    let mut set = collaset(2, mounting(OLD));
    set["spec"]["volumeClaimTemplates"] = of_class(class, "1Gi");
    set
}

/// Runs `set`, and has each pod write its id into its volume.
async fn with_data(lab: &Lab, set: Value) -> Result<(Process, Vec<Value>)> {
    let (controller, pods) = settled(lab, set).await?;
    for pod in &pods {
        lab.exec(
            pod.name(),
            "c",
            &format!("echo {} >/data/id", pod.label(ID)),
        )
        .await?;
    }
    Ok((controller, pods))
}

async fn data(lab: &Lab, pods: &[Value]) -> Result<Vec<String>> {
    let mut data = Vec::new();
    for pod in pods {
        data.push(
            lab.exec(pod.name(), "c", "cat /data/id 2>/dev/null")
                .await?,
        );
    }
    Ok(data)
}

async fn labels_annotations_and_size_are_patched_onto_the_pvcs(lab: Lab) -> Result<()> {
    let class = storage_class(&lab, "a", true).await?;
    let mut set = database(&class);
    set["spec"]["volumeClaimTemplates"][0]["metadata"]["labels"] = json!({"dropped": "1"});
    let (_controller, before) = with_data(&lab, set).await?;
    let pvcs = lab.of(PVC).all().await?;

    let mut templates = of_class(&class, "2Gi");
    templates[0]["metadata"] =
        json!({"name": "data", "labels": {"backup": "daily"}, "annotations": {"a": "1"}});
    edit(&lab, json!({"volumeClaimTemplates": templates})).await?;
    let after = rolled_out(&lab).await?;
    assert_eq!(data(&lab, &after).await?, ["0", "1"]);
    let container = "/status/containerStatuses/0/containerID";
    assert_eq!(each(&after, container), each(&before, container));
    let patched = lab.of(PVC).all().await?;
    assert_eq!(each(&patched, UID), each(&pvcs, UID));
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

async fn a_refused_expansion_holds_the_update_until_it_is_allowed(lab: Lab) -> Result<()> {
    let class = storage_class(&lab, "a", false).await?;
    let (_controller, before) = with_data(&lab, database(&class)).await?;
    let template = json!({"spec": {"containers": mounting(NEW)}});
    edit(
        &lab,
        json!({"volumeClaimTemplates": of_class(&class, "2Gi"), "template": template}),
    )
    .await?;
    let stalled = lab.of(COLLASET).until_is("s", "Stalled").await?;
    let message = stalled.condition("Stalled").text("/message");
    assert!(
        message.contains("must support resize") && message.contains("claimUpdatePolicy"),
        "{message}"
    );
    assert_eq!(
        each(&live_pods(&lab).await?, "/spec/containers/0/image"),
        [OLD; 2]
    );
    assert_eq!(stalled.at("/status/availableReplicas"), 2);

    lab.cluster_wide(STORAGE_CLASS)
        .patch(&class, json!({"allowVolumeExpansion": true}))
        .await?;
    let after = rolled_out(&lab).await?;
    assert_eq!(
        (each(&after, UID), data(&lab, &after).await?),
        (each(&before, UID), vec!["0".into(), "1".into()])
    );
    assert_eq!(each(&lab.of(PVC).all().await?, SIZE), ["2Gi"; 2]);
    Ok(())
}

async fn another_storage_class_holds_the_update_until_new_pvcs_are_asked_for(
    lab: Lab,
) -> Result<()> {
    let (slow, fast) = (
        storage_class(&lab, "a", true).await?,
        storage_class(&lab, "b", true).await?,
    );
    let mut set = database(&slow);
    set["spec"]["scaleStrategy"] =
        json!({"persistentVolumeClaimRetentionPolicy": {"whenScaled": "Delete"}});
    let (_controller, before) = with_data(&lab, set).await?;
    edit(
        &lab,
        json!({"volumeClaimTemplates": of_class(&fast, "1Gi")}),
    )
    .await?;
    let stalled = lab.of(COLLASET).until_is("s", "Stalled").await?;
    let message = stalled.condition("Stalled").text("/message");
    assert!(
        message.contains("storageClassName") && message.contains("claimUpdatePolicy"),
        "{message}"
    );

    lab.of(POD).delete(before[0].name()).await?;
    lab.of(POD)
        .until_any("is back", |pod| {
            before.iter().all(|old| old.uid() != pod.uid()) && is_clean(pod)
        })
        .await?;
    assert_eq!(data(&lab, &live_pods(&lab).await?).await?, ["0", "1"]);

    edit(&lab, json!({"claimUpdatePolicy": "Recreate"})).await?;
    assert_eq!(data(&lab, &rolled_out(&lab).await?).await?, ["", ""]);
    let pvcs = lab
        .of(PVC)
        .until_all("the old ones are gone", |all| all.len() == 2)
        .await?;
    assert_eq!(each(&pvcs, "/spec/storageClassName"), [&*fast; 2]);
    for old in before.iter().map(|pod| pod.text(MOUNTED)) {
        let names_it =
            |event: &Value| event["reason"] == "DeletedPVC" && event.text("/message").contains(old);
        assert_eq!(
            lab.of(EVENT)
                .until_any("reports the deletion", names_it)
                .await?["type"],
            "Warning"
        );
    }
    Ok(())
}

async fn data_outlives_a_scale_in_and_the_set(lab: Lab) -> Result<()> {
    let mut set = manifests::read(&root().join("examples/collaset-volumes.yaml"))?.remove(0);
    set["spec"]["volumeClaimTemplates"][0]["spec"]["storageClassName"] =
        json!(storage_class(&lab, "a", true).await?);
    set["spec"]["template"]["spec"]["containers"][0]["name"] = json!("c");
    let (_controller, before) = with_data(&lab, set.clone()).await?;
    // The newest pod now has the lowest ordinal.
    lab.of(POD).delete("s-0").await?;
    lab.of(POD)
        .until("s-0", "is back", |pod| {
            pod.uid() != before[0].uid() && is_clean(pod)
        })
        .await?;

    edit(&lab, json!({"replicas": null})).await?;
    lab.of(POD)
        .until_all("one is left", |all| all.len() < 2)
        .await?;
    assert_eq!(names(&rolled_out(&lab).await?), ["s-0"]);
    edit(&lab, json!({"replicas": 2})).await?;
    assert_eq!(data(&lab, &rolled_out(&lab).await?).await?, ["0", "1"]);

    for pvc in lab.of(PVC).all().await? {
        assert!(
            pvc.annotation("argocd.argoproj.io/sync-options")
                .contains("Prune=false"),
            "{pvc}"
        );
    }
    lab.of(COLLASET)
        .delete_with("s", &DeleteParams::foreground())
        .await?;
    lab.of(COLLASET).until_gone("s").await?;
    lab.of(COLLASET).create("s", set).await?;
    assert_eq!(data(&lab, &rolled_out(&lab).await?).await?, ["0", "1"]);
    Ok(())
}

async fn a_restored_set_adopts_its_pods(lab: Lab) -> Result<()> {
    let mut set = database(&storage_class(&lab, "a", true).await?);
    // A revision must be restored byte for byte, and backup tools escape an ampersand where this test does not.
    set["spec"]["template"]["spec"]["containers"][0]["command"] = json!(["sleep", "inf"]);
    let (mut controller, _) = with_data(&lab, set).await?;
    controller.stop().await?;
    let mut backup = Vec::new();
    for kind in [POD, REVISION, CONTEXT, COLLASET] {
        backup.push((kind, lab.of(kind).all().await?));
    }
    lab.of(COLLASET)
        .patch("s", json!({"metadata": {"finalizers": null}}))
        .await?;
    lab.of(COLLASET)
        .delete_with("s", &DeleteParams::orphan())
        .await?;
    lab.of(COLLASET).until_gone("s").await?;
    for (kind, objects) in &backup[..3] {
        for object in objects {
            lab.of(*kind).delete(object.name()).await?;
        }
        lab.of(*kind)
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
            lab.of(kind).create(&name, object).await?;
        }
    }
    let restored = lab.of(POD).all().await?;
    let _controller = lab.start(CollaSet).await?;
    let members = rolled_out(&lab).await?;
    assert_eq!(each(&lab.of(POD).all().await?, UID), each(&restored, UID));
    assert_eq!(data(&lab, &members).await?, ["0", "1"]);
    Ok(())
}

async fn a_successor_waits_for_the_terminating_pod_that_uses_its_pvc(lab: Lab) -> Result<()> {
    let mut set = database(&storage_class(&lab, "a", true).await?);
    set["spec"]["replicas"] = json!(1);
    // The shell is the container's first process, so it ignores SIGTERM.
    set["spec"]["template"]["spec"]["containers"][0]["command"] = json!(["sleep", "inf"]);
    let (controller, before) = with_data(&lab, set).await?;
    let stuck = before[0].name();
    lab.of(POD)
        .delete_with(stuck, &DeleteParams::default().grace_period(600))
        .await?;
    until_ready_message(&lab, &format!("pod {stuck} still uses its PVC")).await?;
    controller.until_idle_after_reconciles(1.0).await?;
    assert_eq!(names(&lab.of(POD).all().await?), [stuck]);

    lab.of(POD)
        .delete_with(stuck, &DeleteParams::default().grace_period(0))
        .await?;
    assert_eq!(data(&lab, &rolled_out(&lab).await?).await?, ["0"]);
    Ok(())
}
