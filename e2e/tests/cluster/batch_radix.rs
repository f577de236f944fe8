//! Tests of batches that take their pod template from a RadixDeployment, and of the Secrets,
//! volumes and other objects that Radix's operator provides for them.
//!
//! A batch is a RadixBatch, the Radix platform's resource for a list of jobs. Each job runs as a
//! Kubernetes Job, and has an entry in the batch's `status.jobStatuses`.

use std::time::Duration;

use anyhow::Result;
use drover_e2e::{
    Binary::Batch, Json, TestEnv, cases, fixtures::*, kinds::*, manifests, poll, root,
};
use kube::api::{Api, DynamicObject, PostParams};
use serde_json::{Value, json};

use crate::batch::phases;

cases! {
    Namespace: [
        the_scope_flag_leaves_batches_of_radix_apps_to_the_radix_operator,
        a_job_waits_for_its_pvc_and_its_key_vault,
    ],
    LocalKubelet: [a_job_gets_its_secret_its_payload_edited_variables_and_a_service],
    OwnControlPlane: [a_job_waits_for_crds_that_are_not_installed_yet],
}

async fn until_job_reason(env: &TestEnv, reason: &str) -> Result<Value> {
    env.api(BATCH)
        .until("b", reason, |b| {
            b.text("/status/jobStatuses/0/reason") == reason
        })
        .await
}

async fn the_scope_flag_leaves_batches_of_radix_apps_to_the_radix_operator(
    env: TestEnv,
) -> Result<()> {
    let mut radix_batch = batch(json!([{"name": "x"}]));
    radix_batch["metadata"] = json!({"labels": {"radix-app": "app"}});
    let radix_batch = env.api(BATCH).create("theirs", radix_batch).await?;
    let _controller = env
        .start_with(Batch, &["--scope=without-radix-app"])
        .await?;
    env.api(BATCH)
        .create("ours", batch(json!([{"name": "x"}])))
        .await?;
    env.api(BATCH).until_is("ours", "Complete").await?;
    assert_eq!(
        (
            env.api(BATCH).get("theirs").await?,
            names(&env.api(JOB).all().await?)
        ),
        (radix_batch, vec!["ours-x"])
    );
    Ok(())
}

async fn a_job_gets_its_secret_its_payload_edited_variables_and_a_service(
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start_with(Batch, &["--cluster-name=here"]).await?;
    let serve = r#"echo "$TOKEN $GREETING $RADIX_CLUSTERNAME $(cat /in/payload)" >/scratch/index.html; exec httpd -f -p 8080 -h /scratch"#;
    let mut deployment = radix_deployment(serve);
    let more_fields = json!({
        "secrets": ["TOKEN"], "payload": {"path": "/in"}, "ports": [{"name": "http", "port": 8080}], "readOnlyFileSystem": true,
        "volumeMounts": [{"name": "scratch", "path": "/scratch", "emptyDir": {"sizeLimit": "1Mi"}}],
    });
    deployment["spec"]["jobs"][0]
        .as_object_mut()
        .unwrap()
        .extend(more_fields.as_object().unwrap().clone());
    env.api(RADIX_DEPLOYMENT).create("d", deployment).await?;
    env.api(CONFIG_MAP)
        .create("env-vars-compute", json!({"data": {"GREETING": "edited"}}))
        .await?;
    env.api(SECRET)
        .create("payloads", json!({"stringData": {"x": "input"}}))
        .await?;
    env.api(BATCH)
        .create(
            "b",
            batch_from_deployment(
                json!([{"name": "x", "payloadSecretRef": {"name": "payloads", "key": "x"}}]),
            ),
        )
        .await?;
    until_job_reason(&env, "SecretNotFound").await?;

    let labels = json!({"radix-component": "compute", "radix-app-external-alias": "false"});
    env.api(SECRET)
        .create(
            "compute-abcdefgh",
            json!({"metadata": {"labels": labels}, "stringData": {"TOKEN": "hush"}}),
        )
        .await?;
    until_job_reason(&env, "InvalidPayload").await?;
    assert_eq!(
        env.api(JOB).all().await?.len() + env.api(SERVICE).all().await?.len(),
        0
    );
    let labels = json!({"radix-component": "compute", "radix-job-type": "job-scheduler", "radix-batch-name": "another"});
    env.api(SECRET)
        .patch("payloads", json!({"metadata": {"labels": labels}}))
        .await?;
    let running = env
        .api(BATCH)
        .until("b", "runs", |b| {
            phases(b) == ["Running"] && b.at("/status/jobStatuses/0/podStatuses/0").is_object()
        })
        .await?;
    assert!(
        running.at("/status/jobStatuses/0/reason").is_null()
            && running.text("/status/reconcileStatus") == "Succeeded",
        "{running}"
    );

    let url = format!(
        "http://{}:8080",
        env.api(SERVICE).get("b-x").await?.text("/spec/clusterIP")
    );
    let page = poll("an answer through the Service", || async {
        let mut wget = tokio::process::Command::from(env.cluster.tool_command("busybox")?);
        // Until kube-proxy knows the Service, a request gets no answer at all.
        let request = wget
            .args(["wget", "-qO-", &url])
            .kill_on_drop(true)
            .output();
        let output = tokio::time::timeout(Duration::from_secs(2), request)
            .await
            .ok()
            .transpose()?;
        Ok(output
            .filter(|output| output.status.success())
            .map(|output| output.stdout))
    });
    assert_eq!(String::from_utf8(page.await?)?, "hush edited here input\n");
    env.api(BATCH)
        .patch("b", spec(json!({"jobs": [{"name": "x", "stop": true}]})))
        .await?;
    env.api(SERVICE).until_gone("b-x").await
}

async fn a_job_waits_for_its_pvc_and_its_key_vault(env: TestEnv) -> Result<()> {
    let _controller = env.start(Batch).await?;
    let mut deployment = radix_deployment("true");
    let component = &mut deployment["spec"]["jobs"][0];
    component["volumeMounts"] =
        json!([{"name": "data", "path": "/data", "blobFuse2": {"container": "c"}}]);
    component["secretRefs"] = json!({"azureKeyVaults": [{"name": "vault"}]});
    // With two PVCs, the volume of the Deployment `<component>-aux`, which Radix creates, tells the
    // controller which one is current.
    for name in ["old", "new"] {
        let mut pvc = drover_e2e::collasets::pvc_templates("1Gi")[0].take();
        pvc["metadata"]["labels"] =
            json!({"radix-component": "compute", "radix-volume-mount-name": "data"});
        env.api(PVC).create(name, pvc).await?;
    }
    let mut template = idle_pod();
    template["metadata"] = json!({"labels": {"app": "aux"}});
    template["spec"]["volumes"] =
        json!([{"name": "data", "persistentVolumeClaim": {"claimName": "new"}}]);
    let auxiliary =
        json!({"replicas": 0, "selector": {"matchLabels": {"app": "aux"}}, "template": template});
    env.api(DEPLOYMENT)
        .create("compute-aux", spec(auxiliary))
        .await?;
    env.api(RADIX_DEPLOYMENT).create("d", deployment).await?;
    env.api(BATCH)
        .create("b", batch_from_deployment(json!([{"name": "x"}])))
        .await?;
    until_job_reason(&env, "SecretProviderClassNotFound").await?;
    assert_eq!(env.api(JOB).all().await?.len(), 0);
    Ok(())
}

async fn a_job_waits_for_crds_that_are_not_installed_yet(env: TestEnv) -> Result<()> {
    let client = env.cluster.client();
    manifests::install_all_crds(&client).await?;
    let _controller = env.start_with(Batch, &["--platform=radix"]).await?;
    let mut deployment = radix_deployment("exit 0");
    deployment["spec"]["jobs"][0]["secretRefs"] =
        json!({"azureKeyVaults": [{"name": "vault", "items": [{"name": "key", "envVar": "KEY"}]}]});
    deployment["spec"]["jobs"][0]["volumeMounts"] =
        json!([{"name": "blob", "path": "/b", "type": "azure-blob", "storage": "data"}]);
    env.api(RADIX_DEPLOYMENT).create("d", deployment).await?;
    let pvc = json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim",
        "metadata": {"name": "claim", "labels": {"radix-component": "compute", "radix-volume-mount-name": "blob"}},
        "spec": {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Mi"}}},
    });
    env.apply(vec![pvc]).await?;
    env.api(BATCH)
        .create("b", batch_from_deployment(json!([{"name": "x"}])))
        .await?;
    until_job_reason(&env, "SecretProviderClassNotFound").await?;

    manifests::install_crds(&client, &root().join("e2e/fixtures/platform.yaml")).await?;
    let registration = Kind {
        api_version: "radix.equinor.com/v1",
        name: "RadixRegistration",
        plural: "radixregistrations",
    };
    let app =
        DynamicObject::new("app", &registration.resource()).data(spec(json!({"appID": "01id"})));
    Api::all_with(client, &registration.resource())
        .create(&PostParams::default(), &app)
        .await?;
    let class = json!({
        "apiVersion": "secrets-store.csi.x-k8s.io/v1", "kind": "SecretProviderClass",
        "metadata": {"name": "class", "labels": {"radix-component": "compute", "radix-deployment": "d", "radix-secret-ref-name": "vault"}},
        "spec": {"provider": "azure", "secretObjects": [{"secretName": "synced", "type": "Opaque"}]},
    });
    env.apply(vec![class]).await?;
    env.api(BATCH).until_is("b", "Complete").await?;
    let pod = env.api(POD).all().await?.remove(0);
    let seen = [
        "volumes/0/persistentVolumeClaim/claimName",
        "volumes/1/csi/volumeAttributes/secretProviderClass",
        "tolerations/0/key",
    ];
    assert_eq!(
        seen.map(|field| pod.text(&format!("/spec/{field}"))),
        ["claim", "class", "nodepooltasks"]
    );
    assert_eq!(pod.label("radix-app-id"), "01ID");
    Ok(())
}
