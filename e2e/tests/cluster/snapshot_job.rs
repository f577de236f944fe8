//! Tests of where the commit Job runs, what its pod looks like, and what a snapshot reports when
//! the pod cannot start.

use anyhow::Result;
use drover_cluster::{NODE_IP, images::NEW};
use drover_e2e::{
    Binary::Sandbox, Json, Lab, Objects, Process, admission::Webhook, cases, fixtures::*, images,
    kinds::*, manifests,
};
use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};

use crate::{
    charts::render,
    pool::take,
    snapshot_freeze::{failure, set_quota, snapshot, start},
};

cases! {
    LocalKubelet: [
        the_job_is_in_the_controllers_namespace_and_pushes_to_the_tenants_repository,
        a_missing_socket_is_named,
        the_job_passes_a_compute_quota_and_opts_out_of_sidecars,
        a_patch_shapes_the_jobs_pod,
    ],
    Local: [the_chart_keeps_the_job_out_of_tenants_namespaces, the_chart_refuses_a_registry_on_loopback],
    OwnControlPlane: [
        another_runtime_than_containerd_is_refused_without_a_job,
        a_full_node_is_named,
        an_injected_sidecar_does_not_hide_the_committers_failure,
        a_suspended_job_is_named,
    ],
}

/// Sets the Pod Security level of the lab's namespace.
pub async fn enforce(lab: &Lab, level: &str) -> Result<()> {
    let labels = Patch::Merge(
        json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": level}}}),
    );
    Api::<Namespace>::all(lab.cluster.client())
        .patch(&lab.namespace, &PatchParams::default(), &labels)
        .await?;
    Ok(())
}

async fn the_job_is_in_the_controllers_namespace_and_pushes_to_the_tenants_repository(
    lab: Lab,
) -> Result<()> {
    images::push_committer(&lab).await?;
    enforce(&lab, "baseline").await?;
    let registry = format!("--snapshot-registry={NODE_IP}:5000/saved");
    let socket = "--containerd-socket-path=/run/containerd/containerd.sock";
    let _controller = lab
        .start_inside(
            Sandbox,
            &[&registry, "--snapshot-registry-insecure", socket],
        )
        .await?;
    take(&lab, "s", sandbox(1)).await?;
    snapshot(&lab, "n").await?;
    assert_eq!(failure(&lab, "n").await?, "");
    let image = lab
        .of(SNAPSHOT)
        .get("n")
        .await?
        .text("/status/containers/0/imageUri")
        .to_owned();
    let repository = format!("{NODE_IP}:5000/saved/{}:snap-", lab.namespace);
    assert!(
        image.starts_with(&repository) && image.contains("-s-c-"),
        "{image}"
    );

    // Outside a pod, the controller's namespace is that of its kubeconfig's context.
    let jobs = Objects::new(lab.cluster.client(), "default", JOB);
    let is_ours =
        |job: &Value| job.annotation("drover.dev/snapshot") == format!("{}/n", lab.namespace);
    assert!(jobs.all().await?.iter().any(is_ours) && lab.of(JOB).all().await?.is_empty());
    lab.of(SNAPSHOT).delete("n").await?;
    jobs.until_all("it went with its snapshot", |all| !all.iter().any(is_ours))
        .await
        .map(drop)
}

async fn a_missing_socket_is_named(lab: Lab) -> Result<()> {
    let absent = format!(
        "--containerd-socket-path={}/absent.sock",
        lab.cluster.directory().display()
    );
    let _running = start(&lab, &[&absent]).await?;
    take(&lab, "s", sandbox(1)).await?;
    snapshot(&lab, "n").await?;
    let message = failure(&lab, "n").await?;
    assert!(
        message.contains("absent.sock; set --containerd-socket-path (snapshots.containerdSocket"),
        "{message}"
    );
    lab.of(JOB)
        .until_all("it is given up", <[Value]>::is_empty)
        .await
        .map(drop)
}

async fn the_job_passes_a_compute_quota_and_opts_out_of_sidecars(lab: Lab) -> Result<()> {
    let _running = start(&lab, &[]).await?;
    take(&lab, "s", sandbox(1)).await?;
    set_quota(
        &lab,
        json!({"requests.cpu": 1, "requests.memory": "1Gi", "limits.cpu": 1, "limits.memory": "1Gi"}),
    )
    .await?;
    snapshot(&lab, "n").await?;
    assert_eq!(failure(&lab, "n").await?, "");
    let pod = committer(&lab).await?;
    assert_eq!(
        (
            pod.label("sidecar.istio.io/inject"),
            pod.annotation("linkerd.io/inject")
        ),
        ("false", "disabled")
    );
    Ok(())
}

async fn committer(lab: &Lab) -> Result<Value> {
    lab.of(POD)
        .until_any("the committer is made", |pod| {
            pod.label("drover.dev/image-committer") == "true"
        })
        .await
}

async fn a_patch_shapes_the_jobs_pod(lab: Lab) -> Result<()> {
    let misspelt = r#"--commit-job-pod-patch={"spec": {"serviceAcountName": "pusher"}}"#;
    assert_eq!(
        lab.spawn(Sandbox, &["--namespace", &lab.namespace, misspelt])?
            .exit()
            .await?
            .code(),
        Some(2)
    );

    lab.of(SERVICE_ACCOUNT).create("pusher", json!({})).await?;
    let container = json!({"name": "commit", "resources": {"limits": {"memory": "200Mi"}}});
    let pod = json!({"serviceAccountName": "pusher", "tolerations": [{"key": "a", "operator": "Exists"}], "containers": [container]});
    let patch = json!({"metadata": {"annotations": {"team": "a"}}, "spec": pod});
    let _running = start(&lab, &[&format!("--commit-job-pod-patch={patch}")]).await?;
    take(&lab, "s", sandbox(1)).await?;
    snapshot(&lab, "n").await?;
    assert_eq!(failure(&lab, "n").await?, "");
    let pod = committer(&lab).await?;
    let fields = [
        "/spec/serviceAccountName",
        "/spec/tolerations/0/key",
        "/spec/containers/0/resources/limits/memory",
    ];
    assert_eq!(
        (pod.annotation("team"), fields.map(|field| pod.text(field))),
        ("a", ["pusher", "a", "200Mi"])
    );
    Ok(())
}

async fn the_chart_keeps_the_job_out_of_tenants_namespaces(lab: Lab) -> Result<()> {
    // The result has the controller's arguments, its namespace, and the namespace in which it may
    // create Jobs.
    let install = async |mut snapshots: Value| {
        snapshots["registry"] = json!("saved.test");
        let values = json!({"watchNamespace": "tenant", "imagePullSecrets": [{"name": "pull"}], "snapshots": snapshots});
        let objects = render(&lab, Sandbox, &values).await?;
        let deployment = objects
            .iter()
            .find(|it| it["kind"] == "Deployment")
            .unwrap();
        let role = objects
            .iter()
            .find(|it| it.at("/rules/0/resources/0") == "jobs")
            .unwrap();
        let args = deployment
            .list("/spec/template/spec/containers/0/args")
            .iter()
            .map(|arg| arg.text(""));
        let [own, granted] = [deployment, role].map(|it| it.text("/metadata/namespace").to_owned());
        anyhow::Ok((args.collect::<Vec<_>>().join(" "), own, granted))
    };
    let (args, own, granted) = install(json!({})).await?;
    assert!(
        granted == own && args.contains(&format!("--commit-job-namespace={own} ")),
        "{granted}: {args}"
    );
    assert!(
        args.contains(r#"--commit-job-pod-patch={"spec":{"imagePullSecrets":[{"name":"pull"}]}}"#),
        "{args}"
    );

    let patch = json!({"metadata": {"annotations": {"a": "b: \"c\""}}});
    let (args, _, granted) =
        install(json!({"jobInSandboxNamespace": true, "jobPodPatch": patch})).await?;
    assert!(
        granted == "tenant" && !args.contains("--commit-job-namespace"),
        "{granted}: {args}"
    );
    assert!(
        args.contains(&format!(
            "--commit-job-in-sandbox-namespace=true --commit-job-pod-patch={patch} "
        )),
        "{args}"
    );
    Ok(())
}

async fn the_chart_refuses_a_registry_on_loopback(lab: Lab) -> Result<()> {
    let mut values = json!({"snapshots": {"registry": "localhost:5000"}});
    let refusal = render(&lab, Sandbox, &values)
        .await
        .err()
        .map(|error| error.to_string());
    assert!(
        refusal.is_some_and(|refusal| refusal.contains("snapshots.registry is a loopback address"))
    );
    values["snapshots"]["jobPodPatch"] = spec(json!({"hostNetwork": true}));
    render(&lab, Sandbox, &values).await.map(drop)
}

/// Starts a controller and the sandbox `s` on a simulated node.
async fn start_simulated(lab: &Lab, committer: &str) -> Result<Process> {
    manifests::install_all_crds(&lab.cluster.client()).await?;
    let flags = [
        "--snapshot-registry=saved.test",
        "--commit-job-namespace",
        &lab.namespace,
        "--image-committer-image",
        committer,
    ];
    let controller = lab.start_with(Sandbox, &flags).await?;
    take(lab, "s", sandbox(1)).await?;
    Ok(controller)
}

async fn another_runtime_than_containerd_is_refused_without_a_job(lab: Lab) -> Result<()> {
    let mut controller = start_simulated(&lab, "committer").await?;
    controller.stop().await?;
    let mut statuses = lab
        .of(POD)
        .get("s-0")
        .await?
        .at("/status/containerStatuses")
        .clone();
    statuses[0]["containerID"] = json!("cri-o://1");
    lab.of(POD)
        .patch_subresource(
            "s-0",
            "status",
            json!({"status": {"containerStatuses": statuses}}),
        )
        .await?;
    let flags = [
        "--snapshot-registry=saved.test",
        "--commit-job-namespace",
        &lab.namespace,
    ];
    let _controller = lab.start_with(Sandbox, &flags).await?;
    snapshot(&lab, "n").await?;
    let message = failure(&lab, "n").await?;
    assert!(
        message.contains("its node runs cri-o") && lab.of(JOB).all().await?.is_empty(),
        "{message:?}"
    );
    Ok(())
}

async fn a_full_node_is_named(lab: Lab) -> Result<()> {
    let _controller = start_simulated(&lab, "committer").await?;
    // The test acts as that node's kubelet.
    let _webhook = Webhook::start(&lab, &["CREATE"], &["pods"], |pod| {
        pod["spec"]["nodeName"] = json!("full")
    })
    .await?;
    snapshot(&lab, "n").await?;
    let rejected = json!({"status": {"phase": "Failed", "reason": "OutOfpods", "message": "Pod was rejected"}});
    lab.of(POD)
        .patch_subresource(committer(&lab).await?.name(), "status", rejected)
        .await?;
    assert_eq!(
        failure(&lab, "n").await?,
        "the committer cannot start: OutOfpods: Pod was rejected"
    );
    Ok(())
}

async fn an_injected_sidecar_does_not_hide_the_committers_failure(lab: Lab) -> Result<()> {
    let _controller = start_simulated(&lab, "committer:failing").await?;
    let inject = |pod: &mut Value| {
        pod["spec"]["containers"]
            .as_array_mut()
            .into_iter()
            .for_each(|all| all.push(container("proxy", NEW, IDLE)));
    };
    let _webhook = Webhook::start(&lab, &["CREATE"], &["pods"], inject).await?;
    snapshot(&lab, "n").await?;
    let message = failure(&lab, "n").await?;
    assert!(
        message.starts_with("the committer exited with code 1"),
        "{message}"
    );
    Ok(())
}

async fn a_suspended_job_is_named(lab: Lab) -> Result<()> {
    let _controller = start_simulated(&lab, "committer").await?;
    set_quota(&lab, json!({"pods": 0})).await?;
    snapshot(&lab, "n").await?;
    let job = lab.of(JOB).until_any("the Job is made", |_| true).await?;
    lab.of(JOB)
        .patch(job.name(), spec(json!({"suspend": true})))
        .await?;
    let message = failure(&lab, "n").await?;
    assert!(message.contains("is suspended"), "{message}");
    Ok(())
}
