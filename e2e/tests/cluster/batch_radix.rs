//! Tests of batches that are made from a RadixDeployment, and of what they need from Radix's
//! platform.

use std::time::Duration;

use anyhow::Result;
use drover_e2e::{Binary::Batch, Json, Lab, cases, fixtures::*, kinds::*, manifests, poll, root};
use kube::api::{Api, DynamicObject, PostParams};
use serde_json::{Value, json};

use crate::batch::phases;

cases! {
    Namespace: [leaves_radixs_own_batches_to_its_operator_on_request, a_job_waits_for_its_pvc_and_its_key_vault],
    LocalKubelet: [a_job_gets_its_secret_payload_edits_and_service],
    OwnControlPlane: [waits_for_kinds_that_are_not_installed_yet],
}

async fn until_waits_for(lab: &Lab, reason: &str) -> Result<Value> {
    lab.of(BATCH)
        .until("b", reason, |b| {
            b.text("/status/jobStatuses/0/reason") == reason
        })
        .await
}

async fn leaves_radixs_own_batches_to_its_operator_on_request(lab: Lab) -> Result<()> {
    let mut theirs = batch(json!([{"name": "x"}]));
    theirs["metadata"] = json!({"labels": {"radix-app": "app"}});
    let theirs = lab.of(BATCH).create("theirs", theirs).await?;
    let _controller = lab
        .start_with(Batch, &["--scope=without-radix-app"])
        .await?;
    lab.of(BATCH)
        .create("ours", batch(json!([{"name": "x"}])))
        .await?;
    lab.of(BATCH).until_is("ours", "Complete").await?;
    assert_eq!(
        (
            lab.of(BATCH).get("theirs").await?,
            names(&lab.of(JOB).all().await?)
        ),
        (theirs, vec!["ours-x"])
    );
    Ok(())
}

async fn a_job_gets_its_secret_payload_edits_and_service(lab: Lab) -> Result<()> {
    let _controller = lab.start_with(Batch, &["--cluster-name=here"]).await?;
    let serve = r#"echo "$TOKEN $GREETING $RADIX_CLUSTERNAME $(cat /in/payload)" >/scratch/index.html; exec httpd -f -p 8080 -h /scratch"#;
    let mut deployment = deployment(serve);
    let more = json!({
        "secrets": ["TOKEN"], "payload": {"path": "/in"}, "ports": [{"name": "http", "port": 8080}], "readOnlyFileSystem": true,
        "volumeMounts": [{"name": "scratch", "path": "/scratch", "emptyDir": {"sizeLimit": "1Mi"}}],
    });
    deployment["spec"]["jobs"][0]
        .as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    lab.of(RADIX_DEPLOYMENT).create("d", deployment).await?;
    lab.of(CONFIG_MAP)
        .create("env-vars-compute", json!({"data": {"GREETING": "edited"}}))
        .await?;
    lab.of(SECRET)
        .create("payloads", json!({"stringData": {"x": "input"}}))
        .await?;
    lab.of(BATCH)
        .create(
            "b",
            referring(json!([{"name": "x", "payloadSecretRef": {"name": "payloads", "key": "x"}}])),
        )
        .await?;
    until_waits_for(&lab, "SecretNotFound").await?;

    let labels = json!({"radix-component": "compute", "radix-app-external-alias": "false"});
    lab.of(SECRET)
        .create(
            "compute-abcdefgh",
            json!({"metadata": {"labels": labels}, "stringData": {"TOKEN": "hush"}}),
        )
        .await?;
    until_waits_for(&lab, "InvalidPayload").await?;
    assert_eq!(
        lab.of(JOB).all().await?.len() + lab.of(SERVICE).all().await?.len(),
        0
    );
    let labels = json!({"radix-component": "compute", "radix-job-type": "job-scheduler", "radix-batch-name": "another"});
    lab.of(SECRET)
        .patch("payloads", json!({"metadata": {"labels": labels}}))
        .await?;
    let running = lab
        .of(BATCH)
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
        lab.of(SERVICE).get("b-x").await?.text("/spec/clusterIP")
    );
    let page = poll("an answer through the Service", || async {
        let mut wget = tokio::process::Command::from(lab.cluster.tool("busybox")?);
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
    lab.of(BATCH)
        .patch("b", spec(json!({"jobs": [{"name": "x", "stop": true}]})))
        .await?;
    lab.of(SERVICE).until_gone("b-x").await
}

async fn a_job_waits_for_its_pvc_and_its_key_vault(lab: Lab) -> Result<()> {
    let _controller = lab.start(Batch).await?;
    let mut deployment = deployment("true");
    let component = &mut deployment["spec"]["jobs"][0];
    component["volumeMounts"] =
        json!([{"name": "data", "path": "/data", "blobFuse2": {"container": "c"}}]);
    component["secretRefs"] = json!({"azureKeyVaults": [{"name": "vault"}]});
    // With two PVCs, the auxiliary Deployment's volume tells the controller which one is current.
    for name in ["old", "new"] {
        let mut pvc = drover_e2e::collasets::pvc_templates("1Gi")[0].take();
        pvc["metadata"]["labels"] =
            json!({"radix-component": "compute", "radix-volume-mount-name": "data"});
        lab.of(PVC).create(name, pvc).await?;
    }
    let mut template = idle();
    template["metadata"] = json!({"labels": {"app": "aux"}});
    template["spec"]["volumes"] =
        json!([{"name": "data", "persistentVolumeClaim": {"claimName": "new"}}]);
    let auxiliary =
        json!({"replicas": 0, "selector": {"matchLabels": {"app": "aux"}}, "template": template});
    lab.of(DEPLOYMENT)
        .create("compute-aux", spec(auxiliary))
        .await?;
    lab.of(RADIX_DEPLOYMENT).create("d", deployment).await?;
    lab.of(BATCH)
        .create("b", referring(json!([{"name": "x"}])))
        .await?;
    until_waits_for(&lab, "SecretProviderClassNotFound").await?;
    assert_eq!(lab.of(JOB).all().await?.len(), 0);
    Ok(())
}

async fn waits_for_kinds_that_are_not_installed_yet(lab: Lab) -> Result<()> {
    let client = lab.cluster.client();
    manifests::install_all_crds(&client).await?;
    let _controller = lab.start_with(Batch, &["--platform=radix"]).await?;
    let mut deployment = deployment("exit 0");
    deployment["spec"]["jobs"][0]["secretRefs"] =
        json!({"azureKeyVaults": [{"name": "vault", "items": [{"name": "key", "envVar": "KEY"}]}]});
    deployment["spec"]["jobs"][0]["volumeMounts"] =
        json!([{"name": "blob", "path": "/b", "type": "azure-blob", "storage": "data"}]);
    lab.of(RADIX_DEPLOYMENT).create("d", deployment).await?;
    let pvc = json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim",
        "metadata": {"name": "claim", "labels": {"radix-component": "compute", "radix-volume-mount-name": "blob"}},
        "spec": {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Mi"}}},
    });
    lab.apply(vec![pvc]).await?;
    lab.of(BATCH)
        .create("b", referring(json!([{"name": "x"}])))
        .await?;
    until_waits_for(&lab, "SecretProviderClassNotFound").await?;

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
    lab.apply(vec![class]).await?;
    lab.of(BATCH).until_is("b", "Complete").await?;
    let pod = lab.of(POD).all().await?.remove(0);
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
