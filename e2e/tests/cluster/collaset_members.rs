//! Tests of how a set's instance IDs, PVCs and pods are created and deleted.

use anyhow::Result;
use drover_cluster::images::{MISSING, NEW, NEW_ALIAS, OLD};
use drover_e2e::{
    Binary::CollaSet, Json, Lab, Process, cases, collasets::*, fixtures::*, kinds::*, manifests,
};
use kube::api::DeleteParams;
use serde_json::{Value, json};

cases! {
    Namespace: [
        a_replacement_by_hand_that_meets_an_update_ends_in_one_pod,
        a_pod_is_excluded_and_included_again,
        pvcs_and_revisions_that_nothing_uses_are_deleted,
        a_deleted_set_takes_its_pods_along_unless_it_orphans_them,
        a_foreign_pod_under_a_sequence_name_is_reported_and_left,
    ],
    // The simulated node runs a pod whose PVCs are unbound and so cannot be expanded.
    OwnControlPlane: [pvcs_change_with_an_image_and_outlive_their_set_by_policy],
}

async fn a_replacement_by_hand_that_meets_an_update_ends_in_one_pod(lab: Lab) -> Result<()> {
    let mut set = collaset(1, on(OLD));
    set["spec"]["updateStrategy"] = json!({"podUpgradePolicy": "Replace"});
    set["spec"]["template"]["spec"]["readinessGates"] =
        json!([{"conditionType": "example.com/go"}]);
    let controller = lab.start(CollaSet).await?;
    lab.of(COLLASET).create("s", set).await?;
    let pods = lab.of(POD);
    let let_start = async |image: &str| {
        let is_waiting =
            |pod: &Value| pod.text("/spec/containers/0/image") == image && pod.is(GATE);
        let pod = pods.until_any("waits for its gate", is_waiting).await?;
        let go = json!({"status": {"conditions": [{"type": "example.com/go", "status": "True"}]}});
        let api = kube::Api::<k8s_openapi::api::core::v1::Pod>::namespaced(
            lab.cluster.client(),
            &lab.namespace,
        );
        anyhow::Ok(
            api.patch_status(
                pod.name(),
                &Default::default(),
                &kube::api::Patch::Strategic(go),
            )
            .await?,
        )
    };
    let_start(OLD).await?;
    let origin = rolled_out(&lab).await?.remove(0);
    let mut history = pods.history().await?;

    pods.patch(
        origin.name(),
        json!({"metadata": {"labels": {"collaset.kusionstack.io/to-replace": "1"}}}),
    )
    .await?;
    pods.until_all("there is a replacement", |all| all.len() == 2)
        .await?;
    set_containers(&lab, on(NEW)).await?;
    let_start(NEW).await?;
    let after = rolled_out(&lab).await?;
    assert_eq!(each(&after, "/spec/containers/0/image"), [NEW]);
    assert!(
        !after[0]["metadata"]["labels"]
            .to_string()
            .contains("replace")
    );
    let entries = lab.of(CONTEXT).get("s").await?;
    assert_eq!(
        entries.list("/spec/contexts"),
        [
            json!({"id": 1, "data": {"Owner": "s", "Revision": after[0].label("controller-revision-hash")}})
        ]
    );
    let states = history
        .until("one is left", |all| {
            all.len() == 1 && all[0].uid() == after[0].uid()
        })
        .await?;
    assert!(
        states
            .iter()
            .all(|all| all.iter().any(|pod| !pod.label(AVAILABLE).is_empty()))
    );
    controller.until_idle_after_reconciles(1.0).await
}

async fn a_pod_is_excluded_and_included_again(lab: Lab) -> Result<()> {
    let (_controller, before) = settled(&lab, collaset(2, on(NEW))).await?;
    let name = before[0].name();
    edit(
        &lab,
        json!({"replicas": 1, "scaleStrategy": {"podToExclude": [name]}}),
    )
    .await?;
    assert_eq!(names(&rolled_out(&lab).await?), [before[1].name()]);
    assert_eq!(
        lab.of(POD)
            .get(name)
            .await?
            .label("collaset.kusionstack.io/orphaned"),
        "true"
    );

    edit(
        &lab,
        json!({"replicas": 2, "scaleStrategy": {"podToExclude": null, "podToInclude": [name, "absent"]}}),
    )
    .await?;
    assert_eq!(
        each(&rolled_out(&lab).await?, "/metadata/uid"),
        each(&before, "/metadata/uid")
    );
    assert!(
        lab.until_event("s", "IncludeNotAllowed")
            .await?
            .contains("absent")
    );
    Ok(())
}

async fn pvcs_and_revisions_that_nothing_uses_are_deleted(lab: Lab) -> Result<()> {
    let (_controller, _) = settled(&lab, collaset(0, on(NEW))).await?;
    for image in [OLD, NEW, MISSING, NEW_ALIAS] {
        edit(
            &lab,
            json!({"historyLimit": 1, "template": {"spec": {"containers": on(image)}}}),
        )
        .await?;
        rolled_out(&lab).await?;
    }
    lab.of(REVISION)
        .until_all("the updated one and one more are left", |all| {
            all.len() == 2
        })
        .await?;

    let retention =
        |policy: Value| json!({"scaleStrategy": {"persistentVolumeClaimRetentionPolicy": policy}});
    edit(
        &lab,
        retention(json!({"whenScaled": "Delete", "whenDeleted": "Delete"})),
    )
    .await?;
    edit(
        &lab,
        json!({"replicas": 1, "volumeClaimTemplates": pvc_templates("1Gi")}),
    )
    .await?;
    lab.of(POD).until_any("exists", |_| true).await?;
    edit(&lab, retention(json!({"whenDeleted": null}))).await?;
    lab.of(PVC)
        .until_any("has no owner", |pvc| {
            pvc.list("/metadata/ownerReferences").is_empty()
        })
        .await?;
    edit(&lab, json!({"replicas": 0})).await?;
    lab.of(PVC)
        .until_all("it is deleted", <[_]>::is_empty)
        .await
        .map(drop)
}

async fn a_deleted_set_takes_its_pods_along_unless_it_orphans_them(lab: Lab) -> Result<()> {
    let _controller = lab.start(CollaSet).await?;
    for (options, left) in [
        (DeleteParams::background(), 0),
        (DeleteParams::foreground(), 0),
        (DeleteParams::orphan(), 2),
    ] {
        lab.of(COLLASET).create("s", collaset(2, on(NEW))).await?;
        rolled_out(&lab).await?;
        lab.of(COLLASET).delete_with("s", &options).await?;
        lab.of(COLLASET).until_gone("s").await?;
        let pods = lab.of(POD).all().await?;
        assert!(
            pods.len() == left
                && pods
                    .iter()
                    .all(|pod| is_clean(pod) && !pod.is_terminating()),
            "{pods:?}"
        );
        assert_eq!(lab.of(CONTEXT).all().await?.len(), 0);
    }
    Ok(())
}

async fn a_foreign_pod_under_a_sequence_name_is_reported_and_left(lab: Lab) -> Result<()> {
    let foreign = lab
        .of(POD)
        .create("s-0", json!({"spec": {"containers": on(MISSING)}}))
        .await?;
    let _controller = lab.start(CollaSet).await?;
    let mut set = collaset(2, on(NEW));
    set["spec"]["namingStrategy"] = json!({"podNamingSuffixPolicy": "PersistentSequence"});
    lab.of(COLLASET).create("s", set).await?;
    assert_eq!(
        until_ready_message(&lab, "s-0").await?.condition("Scale")["reason"],
        "ScaleOutFailed"
    );
    lab.of(POD).until("s-1", "is in service", is_clean).await?;
    assert_eq!(lab.of(POD).get("s-0").await?.uid(), foreign.uid());
    lab.of(POD)
        .delete_with("s-0", &DeleteParams::default().grace_period(0))
        .await?;
    assert_eq!(names(&rolled_out(&lab).await?), ["s-0", "s-1"]);
    Ok(())
}

async fn with_pvcs(lab: &Lab, retention: Value) -> Result<(Process, Vec<Value>)> {
    let mut set = collaset(2, on(OLD));
    set["spec"]["volumeClaimTemplates"] = pvc_templates("1Gi");
    set["spec"]["claimUpdatePolicy"] = json!("Recreate");
    set["spec"]["scaleStrategy"] = json!({"persistentVolumeClaimRetentionPolicy": retention});
    settled(lab, set).await
}

async fn pvcs_change_with_an_image_and_outlive_their_set_by_policy(lab: Lab) -> Result<()> {
    const MOUNTED: &str = "/spec/volumes/0/persistentVolumeClaim/claimName";
    const SIZE: &str = "/spec/resources/requests/storage";
    manifests::install_all_crds(&lab.cluster.client()).await?;
    for (policy, sizes) in [
        ("Delete", &["2Gi"; 2][..]),
        ("Retain", &["1Gi", "1Gi", "2Gi", "2Gi"]),
    ] {
        let lab = Lab::create(lab.cluster.clone(), lab.binaries.clone()).await?;
        let (mut controller, before) =
            with_pvcs(&lab, json!({"whenScaled": policy, "whenDeleted": policy})).await?;
        edit(&lab, json!({"volumeClaimTemplates": pvc_templates("2Gi"), "template": {"spec": {"containers": on(NEW)}}})).await?;
        let after = rolled_out(&lab).await?;
        for (old, new) in before.iter().zip(&after) {
            assert!(new.label(ID) == old.label(ID) && new.uid() != old.uid());
            assert_eq!(lab.of(PVC).get(new.text(MOUNTED)).await?.text(SIZE), "2Gi");
        }
        controller.until_idle_after_reconciles(1.0).await?;
        let mut pvcs = lab
            .of(PVC)
            .until_all("the old go by policy", |all| all.len() == sizes.len())
            .await?;
        pvcs.sort_by_key(|pvc| pvc.text(SIZE).to_owned());
        assert_eq!(each(&pvcs, SIZE), sizes);

        // The garbage collector deletes dependents at once, so the controller could not remove an
        // owner reference in time.
        let set = lab.of(COLLASET).get("s").await?;
        controller.stop().await?;
        lab.of(COLLASET)
            .delete_with("s", &DeleteParams::foreground())
            .await?;
        lab.of(COLLASET)
            .until("s", "has no dependents", |set| {
                set.list("/metadata/finalizers").len() == 1
            })
            .await?;
        let _controller = lab.start(CollaSet).await?;
        lab.of(COLLASET).until_gone("s").await?;
        lab.of(COLLASET)
            .create("s", spec(set["spec"].clone()))
            .await?;
        assert_eq!(
            each(&rolled_out(&lab).await?, MOUNTED) == each(&after, MOUNTED),
            policy == "Retain"
        );
    }
    Ok(())
}
