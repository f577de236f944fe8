//! Tests of how a set's instance IDs, PVCs and pods are created and deleted.
//!
//! A CollaSet is KusionStack's resource for a set of replicated pods that can be updated in place.
//! Each replica has an instance ID, which outlives its pods and has an entry in the set's
//! ResourceContext.

use anyhow::Result;
use drover_cluster::images::{MISSING, NEW, NEW_ALIAS, OLD};
use drover_e2e::{
    Binary::CollaSet, Json, Process, TestEnv, cases, collasets::*, fixtures::*, kinds::*, manifests,
};
use kube::api::DeleteParams;
use serde_json::{Value, json};

cases! {
    Namespace: [
        a_manual_replacement_that_overlaps_an_update_ends_with_one_pod,
        a_pod_is_excluded_and_included_again,
        pvcs_and_revisions_that_nothing_uses_are_deleted,
        deleting_a_set_deletes_its_pods_unless_it_orphans_them,
        a_foreign_pod_with_the_name_of_a_replica_is_reported_and_not_touched,
    ],
    // The simulated node runs a pod even if its PVCs are unbound. An unbound PVC cannot be
    // expanded, so a new size needs a new PVC.
    OwnControlPlane: [pvcs_are_recreated_in_an_update_and_follow_the_retention_policy],
}

async fn a_manual_replacement_that_overlaps_an_update_ends_with_one_pod(
    env: TestEnv,
) -> Result<()> {
    let mut set = collaset(1, idle_containers(OLD));
    set["spec"]["updateStrategy"] = json!({"podUpgradePolicy": "Replace"});
    set["spec"]["template"]["spec"]["readinessGates"] =
        json!([{"conditionType": "example.com/go"}]);
    let controller = env.start(CollaSet).await?;
    env.api(COLLASET).create("s", set).await?;
    let pods = env.api(POD);
    let make_ready = async |image: &str| {
        let is_waiting =
            |pod: &Value| pod.image("/spec/containers/0/image") == image && pod.is(READINESS_GATE);
        let pod = pods
            .until_any("one waits for its readiness gate", is_waiting)
            .await?;
        let ready_status =
            json!({"status": {"conditions": [{"type": "example.com/go", "status": "True"}]}});
        let api = kube::Api::<k8s_openapi::api::core::v1::Pod>::namespaced(
            env.cluster.client(),
            &env.namespace,
        );
        anyhow::Ok(
            api.patch_status(
                pod.name(),
                &Default::default(),
                &kube::api::Patch::Strategic(ready_status),
            )
            .await?,
        )
    };
    make_ready(OLD).await?;
    let old_pod = until_rolled_out(&env).await?.remove(0);
    let mut history = pods.history().await?;

    pods.patch(
        old_pod.name(),
        json!({"metadata": {"labels": {"collaset.kusionstack.io/to-replace": "1"}}}),
    )
    .await?;
    pods.until_all("there is a replacement", |all| all.len() == 2)
        .await?;
    set_containers(&env, idle_containers(NEW)).await?;
    make_ready(NEW).await?;
    let after = until_rolled_out(&env).await?;
    assert_eq!(images_at(&after, "/spec/containers/0/image"), [NEW]);
    assert!(
        !after[0]["metadata"]["labels"]
            .to_string()
            .contains("replace")
    );
    let entries = env.api(RESOURCE_CONTEXT).get("s").await?;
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
    assert!(states.iter().all(|all| {
        all.iter()
            .any(|pod| !pod.label(IN_SERVICE_LABEL).is_empty())
    }));
    controller.until_idle_after_reconciles(1.0).await
}

async fn a_pod_is_excluded_and_included_again(env: TestEnv) -> Result<()> {
    let (_controller, before) = start_with_set(&env, collaset(2, idle_containers(NEW))).await?;
    let name = before[0].name();
    patch_spec(
        &env,
        json!({"replicas": 1, "scaleStrategy": {"podToExclude": [name]}}),
    )
    .await?;
    assert_eq!(names(&until_rolled_out(&env).await?), [before[1].name()]);
    assert_eq!(
        env.api(POD)
            .get(name)
            .await?
            .label("collaset.kusionstack.io/orphaned"),
        "true"
    );

    patch_spec(
        &env,
        json!({"replicas": 2, "scaleStrategy": {"podToExclude": null, "podToInclude": [name, "absent"]}}),
    )
    .await?;
    assert_eq!(
        values_at(&until_rolled_out(&env).await?, "/metadata/uid"),
        values_at(&before, "/metadata/uid")
    );
    assert!(
        env.until_event("s", "IncludeNotAllowed")
            .await?
            .contains("absent")
    );
    Ok(())
}

async fn pvcs_and_revisions_that_nothing_uses_are_deleted(env: TestEnv) -> Result<()> {
    let (_controller, _) = start_with_set(&env, collaset(0, idle_containers(NEW))).await?;
    for image in [OLD, NEW, MISSING, NEW_ALIAS] {
        patch_spec(
            &env,
            json!({"historyLimit": 1, "template": {"spec": {"containers": idle_containers(image)}}}),
        )
        .await?;
        until_rolled_out(&env).await?;
    }
    env.api(REVISION)
        .until_all("the current revision and one more are left", |all| {
            all.len() == 2
        })
        .await?;

    let retention =
        |policy: Value| json!({"scaleStrategy": {"persistentVolumeClaimRetentionPolicy": policy}});
    patch_spec(
        &env,
        retention(json!({"whenScaled": "Delete", "whenDeleted": "Delete"})),
    )
    .await?;
    patch_spec(
        &env,
        json!({"replicas": 1, "volumeClaimTemplates": pvc_templates("1Gi")}),
    )
    .await?;
    env.api(POD).until_any("one exists", |_| true).await?;
    patch_spec(&env, retention(json!({"whenDeleted": null}))).await?;
    env.api(PVC)
        .until_any("one has no owner", |pvc| {
            pvc.list("/metadata/ownerReferences").is_empty()
        })
        .await?;
    patch_spec(&env, json!({"replicas": 0})).await?;
    env.api(PVC)
        .until_all("it is deleted", <[_]>::is_empty)
        .await
        .map(drop)
}

async fn deleting_a_set_deletes_its_pods_unless_it_orphans_them(env: TestEnv) -> Result<()> {
    let _controller = env.start(CollaSet).await?;
    for (options, left) in [
        (DeleteParams::background(), 0),
        (DeleteParams::foreground(), 0),
        (DeleteParams::orphan(), 2),
    ] {
        env.api(COLLASET)
            .create("s", collaset(2, idle_containers(NEW)))
            .await?;
        until_rolled_out(&env).await?;
        env.api(COLLASET).delete_with("s", &options).await?;
        env.api(COLLASET).until_gone("s").await?;
        let pods = env.api(POD).all().await?;
        assert!(
            pods.len() == left
                && pods
                    .iter()
                    .all(|pod| is_fully_in_service(pod) && !pod.is_terminating()),
            "{pods:?}"
        );
        assert_eq!(env.api(RESOURCE_CONTEXT).all().await?.len(), 0);
    }
    Ok(())
}

async fn a_foreign_pod_with_the_name_of_a_replica_is_reported_and_not_touched(
    env: TestEnv,
) -> Result<()> {
    let foreign = env
        .api(POD)
        .create(
            "s-0",
            json!({"spec": {"containers": idle_containers(MISSING)}}),
        )
        .await?;
    let _controller = env.start(CollaSet).await?;
    let mut set = collaset(2, idle_containers(NEW));
    set["spec"]["namingStrategy"] = json!({"podNamingSuffixPolicy": "PersistentSequence"});
    env.api(COLLASET).create("s", set).await?;
    assert_eq!(
        until_ready_message(&env, "s-0").await?.condition("Scale")["reason"],
        "ScaleOutFailed"
    );
    env.api(POD)
        .until("s-1", "is in service", is_fully_in_service)
        .await?;
    assert_eq!(env.api(POD).get("s-0").await?.uid(), foreign.uid());
    env.api(POD)
        .delete_with("s-0", &DeleteParams::default().grace_period(0))
        .await?;
    assert_eq!(names(&until_rolled_out(&env).await?), ["s-0", "s-1"]);
    Ok(())
}

async fn start_with_pvcs(env: &TestEnv, retention: Value) -> Result<(Process, Vec<Value>)> {
    let mut set = collaset(2, idle_containers(OLD));
    set["spec"]["volumeClaimTemplates"] = pvc_templates("1Gi");
    set["spec"]["claimUpdatePolicy"] = json!("Recreate");
    set["spec"]["scaleStrategy"] = json!({"persistentVolumeClaimRetentionPolicy": retention});
    start_with_set(env, set).await
}

async fn pvcs_are_recreated_in_an_update_and_follow_the_retention_policy(
    env: TestEnv,
) -> Result<()> {
    const MOUNTED_PVC: &str = "/spec/volumes/0/persistentVolumeClaim/claimName";
    const SIZE: &str = "/spec/resources/requests/storage";
    manifests::install_all_crds(&env.cluster.client()).await?;
    for (policy, sizes) in [
        ("Delete", &["2Gi"; 2][..]),
        ("Retain", &["1Gi", "1Gi", "2Gi", "2Gi"]),
    ] {
        let env = TestEnv::create(env.cluster.clone(), env.binaries.clone()).await?;
        let (mut controller, before) =
            start_with_pvcs(&env, json!({"whenScaled": policy, "whenDeleted": policy})).await?;
        patch_spec(&env, json!({"volumeClaimTemplates": pvc_templates("2Gi"), "template": {"spec": {"containers": idle_containers(NEW)}}})).await?;
        let after = until_rolled_out(&env).await?;
        for (old, new) in before.iter().zip(&after) {
            assert!(
                new.label(INSTANCE_ID_LABEL) == old.label(INSTANCE_ID_LABEL)
                    && new.uid() != old.uid()
            );
            assert_eq!(
                env.api(PVC).get(new.text(MOUNTED_PVC)).await?.text(SIZE),
                "2Gi"
            );
        }
        controller.until_idle_after_reconciles(1.0).await?;
        let mut pvcs = env
            .api(PVC)
            .until_all("the retention policy has been applied", |all| {
                all.len() == sizes.len()
            })
            .await?;
        pvcs.sort_by_key(|pvc| pvc.text(SIZE).to_owned());
        assert_eq!(values_at(&pvcs, SIZE), sizes);

        // The garbage collector deletes dependents at once, so the controller could not remove an
        // owner reference in time.
        let set = env.api(COLLASET).get("s").await?;
        controller.stop().await?;
        env.api(COLLASET)
            .delete_with("s", &DeleteParams::foreground())
            .await?;
        env.api(COLLASET)
            .until("s", "has no dependents", |set| {
                set.list("/metadata/finalizers").len() == 1
            })
            .await?;
        let _controller = env.start(CollaSet).await?;
        env.api(COLLASET).until_gone("s").await?;
        env.api(COLLASET)
            .create("s", spec(set["spec"].clone()))
            .await?;
        assert_eq!(
            values_at(&until_rolled_out(&env).await?, MOUNTED_PVC)
                == values_at(&after, MOUNTED_PVC),
            policy == "Retain"
        );
    }
    Ok(())
}
