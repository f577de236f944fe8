//! Tests of where the commit Job runs, what its pod looks like, and what a snapshot reports when
//! the pod cannot start.
//!
//! A sandbox is a BatchSandbox, OpenSandbox's resource for a group of isolated pods. For a
//! snapshot, a Job runs the committer, a program that freezes (suspends) the pod's containers,
//! pushes their files as images and thaws (resumes) them.

use anyhow::Result;
use drover_cluster::{NODE_IP, images::NEW};
use drover_e2e::{
    Binary::Sandbox, Json, Objects, Process, TestEnv, admission::Webhook, cases, fixtures::*,
    images, kinds::*, manifests,
};
use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};

use crate::{
    charts::render,
    pool::create_ready_sandbox,
    snapshot_freeze::{create_snapshot, set_quota, snapshot_failure, start_with_registry},
};

cases! {
    LocalKubelet: [
        the_job_is_in_the_controllers_namespace_and_pushes_to_the_tenants_repository,
        a_missing_containerd_socket_is_reported,
        the_job_passes_a_compute_quota_and_opts_out_of_sidecars,
        the_pod_patch_flag_applies_to_the_jobs_pod,
    ],
    Local: [
        the_chart_keeps_the_job_out_of_tenants_namespaces,
        the_chart_refuses_a_registry_on_loopback,
    ],
    OwnControlPlane: [
        another_runtime_than_containerd_is_refused_without_a_job,
        a_full_node_is_reported,
        an_injected_sidecar_does_not_hide_the_committers_failure,
        a_suspended_job_is_reported,
    ],
}

/// Sets the Pod Security level of the test's namespace.
pub async fn set_pod_security_level(env: &TestEnv, level: &str) -> Result<()> {
    let labels = Patch::Merge(
        json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": level}}}),
    );
    Api::<Namespace>::all(env.cluster.client())
        .patch(&env.namespace, &PatchParams::default(), &labels)
        .await?;
    Ok(())
}

async fn the_job_is_in_the_controllers_namespace_and_pushes_to_the_tenants_repository(
    env: TestEnv,
) -> Result<()> {
    images::push_committer(&env).await?;
    set_pod_security_level(&env, "baseline").await?;
    let registry = format!("--snapshot-registry={NODE_IP}:5000/saved");
    let socket = "--containerd-socket-path=/run/containerd/containerd.sock";
    let _controller = env
        .start_in_cluster_network(
            Sandbox,
            &[&registry, "--snapshot-registry-insecure", socket],
        )
        .await?;
    create_ready_sandbox(&env, "s", sandbox(1)).await?;
    create_snapshot(&env, "n").await?;
    assert_eq!(snapshot_failure(&env, "n").await?, "");
    let image = env
        .api(SNAPSHOT)
        .get("n")
        .await?
        .text("/status/containers/0/imageUri")
        .to_owned();
    let repository = format!("{NODE_IP}:5000/saved/{}:snap-", env.namespace);
    assert!(
        image.starts_with(&repository) && image.contains("-s-c-"),
        "{image}"
    );

    // Outside a pod, the controller's namespace is that of its kubeconfig's context.
    let jobs = Objects::new(env.cluster.client(), "default", JOB);
    let is_ours =
        |job: &Value| job.annotation("drover.dev/snapshot") == format!("{}/n", env.namespace);
    assert!(jobs.all().await?.iter().any(is_ours) && env.api(JOB).all().await?.is_empty());
    env.api(SNAPSHOT).delete("n").await?;
    jobs.until_all("the Job is deleted with its snapshot", |all| {
        !all.iter().any(is_ours)
    })
    .await
    .map(drop)
}

async fn a_missing_containerd_socket_is_reported(env: TestEnv) -> Result<()> {
    let absent = format!(
        "--containerd-socket-path={}/absent.sock",
        env.cluster.directory().display()
    );
    let _registry_and_controller = start_with_registry(&env, &[&absent]).await?;
    create_ready_sandbox(&env, "s", sandbox(1)).await?;
    create_snapshot(&env, "n").await?;
    let message = snapshot_failure(&env, "n").await?;
    assert!(
        message.contains("absent.sock; set --containerd-socket-path (snapshots.containerdSocket"),
        "{message}"
    );
    env.api(JOB)
        .until_all("the Job is deleted", <[Value]>::is_empty)
        .await
        .map(drop)
}

async fn the_job_passes_a_compute_quota_and_opts_out_of_sidecars(env: TestEnv) -> Result<()> {
    let _registry_and_controller = start_with_registry(&env, &[]).await?;
    create_ready_sandbox(&env, "s", sandbox(1)).await?;
    set_quota(
        &env,
        json!({"requests.cpu": 1, "requests.memory": "1Gi", "limits.cpu": 1, "limits.memory": "1Gi"}),
    )
    .await?;
    create_snapshot(&env, "n").await?;
    assert_eq!(snapshot_failure(&env, "n").await?, "");
    let pod = until_committer_pod(&env).await?;
    assert_eq!(
        (
            pod.label("sidecar.istio.io/inject"),
            pod.annotation("linkerd.io/inject")
        ),
        ("false", "disabled")
    );
    Ok(())
}

async fn until_committer_pod(env: &TestEnv) -> Result<Value> {
    env.api(POD)
        .until_any("the committer's pod exists", |pod| {
            pod.label("drover.dev/image-committer") == "true"
        })
        .await
}

async fn the_pod_patch_flag_applies_to_the_jobs_pod(env: TestEnv) -> Result<()> {
    let misspelt = r#"--commit-job-pod-patch={"spec": {"serviceAcountName": "pusher"}}"#;
    assert_eq!(
        env.spawn(Sandbox, &["--namespace", &env.namespace, misspelt])?
            .exit()
            .await?
            .code(),
        Some(2)
    );

    env.api(SERVICE_ACCOUNT).create("pusher", json!({})).await?;
    let container = json!({"name": "commit", "resources": {"limits": {"memory": "200Mi"}}});
    let pod = json!({"serviceAccountName": "pusher", "tolerations": [{"key": "a", "operator": "Exists"}], "containers": [container]});
    let patch = json!({"metadata": {"annotations": {"team": "a"}}, "spec": pod});
    let _registry_and_controller =
        start_with_registry(&env, &[&format!("--commit-job-pod-patch={patch}")]).await?;
    create_ready_sandbox(&env, "s", sandbox(1)).await?;
    create_snapshot(&env, "n").await?;
    assert_eq!(snapshot_failure(&env, "n").await?, "");
    let pod = until_committer_pod(&env).await?;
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

async fn the_chart_keeps_the_job_out_of_tenants_namespaces(env: TestEnv) -> Result<()> {
    // The result has the controller's arguments, the controller's namespace, and the namespace in
    // which the controller may create Jobs.
    let install = async |mut snapshots: Value| {
        snapshots["registry"] = json!("saved.test");
        let values = json!({"watchNamespace": "tenant", "imagePullSecrets": [{"name": "pull"}], "snapshots": snapshots});
        let objects = render(&env, Sandbox, &values).await?;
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

async fn the_chart_refuses_a_registry_on_loopback(env: TestEnv) -> Result<()> {
    let mut values = json!({"snapshots": {"registry": "localhost:5000"}});
    let refusal = render(&env, Sandbox, &values)
        .await
        .err()
        .map(|error| error.to_string());
    assert!(
        refusal.is_some_and(|refusal| refusal.contains("snapshots.registry is a loopback address"))
    );
    values["snapshots"]["jobPodPatch"] = spec(json!({"hostNetwork": true}));
    render(&env, Sandbox, &values).await.map(drop)
}

/// Starts a controller and the sandbox `s` on a simulated node.
async fn start_simulated(env: &TestEnv, committer: &str) -> Result<Process> {
    manifests::install_all_crds(&env.cluster.client()).await?;
    let flags = [
        "--snapshot-registry=saved.test",
        "--commit-job-namespace",
        &env.namespace,
        "--image-committer-image",
        committer,
    ];
    let controller = env.start_with(Sandbox, &flags).await?;
    create_ready_sandbox(env, "s", sandbox(1)).await?;
    Ok(controller)
}

async fn another_runtime_than_containerd_is_refused_without_a_job(env: TestEnv) -> Result<()> {
    let mut controller = start_simulated(&env, "committer").await?;
    controller.stop().await?;
    let mut statuses = env
        .api(POD)
        .get("s-0")
        .await?
        .at("/status/containerStatuses")
        .clone();
    statuses[0]["containerID"] = json!("cri-o://1");
    env.api(POD)
        .patch_subresource(
            "s-0",
            "status",
            json!({"status": {"containerStatuses": statuses}}),
        )
        .await?;
    let flags = [
        "--snapshot-registry=saved.test",
        "--commit-job-namespace",
        &env.namespace,
    ];
    let _controller = env.start_with(Sandbox, &flags).await?;
    create_snapshot(&env, "n").await?;
    let message = snapshot_failure(&env, "n").await?;
    assert!(
        message.contains("its node runs cri-o") && env.api(JOB).all().await?.is_empty(),
        "{message:?}"
    );
    Ok(())
}

async fn a_full_node_is_reported(env: TestEnv) -> Result<()> {
    let _controller = start_simulated(&env, "committer").await?;
    // The webhook assigns the committer's pod to a node `full`, and the test acts as that node's
    // kubelet.
    let _webhook = Webhook::start(&env, &["CREATE"], &["pods"], |pod| {
        pod["spec"]["nodeName"] = json!("full")
    })
    .await?;
    create_snapshot(&env, "n").await?;
    let rejected = json!({"status": {"phase": "Failed", "reason": "OutOfpods", "message": "Pod was rejected"}});
    env.api(POD)
        .patch_subresource(until_committer_pod(&env).await?.name(), "status", rejected)
        .await?;
    assert_eq!(
        snapshot_failure(&env, "n").await?,
        "the committer cannot start: OutOfpods: Pod was rejected"
    );
    Ok(())
}

async fn an_injected_sidecar_does_not_hide_the_committers_failure(env: TestEnv) -> Result<()> {
    let _controller = start_simulated(&env, "committer:failing").await?;
    let inject = |pod: &mut Value| {
        pod["spec"]["containers"]
            .as_array_mut()
            .into_iter()
            .for_each(|all| all.push(container("proxy", NEW, IDLE_SCRIPT)));
    };
    let _webhook = Webhook::start(&env, &["CREATE"], &["pods"], inject).await?;
    create_snapshot(&env, "n").await?;
    let message = snapshot_failure(&env, "n").await?;
    assert!(
        message.starts_with("the committer exited with code 1"),
        "{message}"
    );
    Ok(())
}

async fn a_suspended_job_is_reported(env: TestEnv) -> Result<()> {
    let _controller = start_simulated(&env, "committer").await?;
    set_quota(&env, json!({"pods": 0})).await?;
    create_snapshot(&env, "n").await?;
    let job = env.api(JOB).until_any("the Job exists", |_| true).await?;
    env.api(JOB)
        .patch(job.name(), spec(json!({"suspend": true})))
        .await?;
    let message = snapshot_failure(&env, "n").await?;
    assert!(message.contains("is suspended"), "{message}");
    Ok(())
}
