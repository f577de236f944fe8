//! Tests of pause, resume and snapshots, on real containerd and a registry that requires a
//! password.
//!
//! A sandbox is a BatchSandbox, OpenSandbox's resource for a group of isolated pods. A pause takes
//! a snapshot of the sandbox's pod and deletes the pod, and a resume starts a new pod from the
//! snapshot. For a snapshot, a Job runs the committer, a program that freezes (suspends) the pod's
//! containers, pushes their files as images and thaws (resumes) them.

use anyhow::Result;
use drover_cluster::images::{NEW, OLD};
use drover_e2e::{
    Binary::Sandbox,
    Json, Process, TestEnv, audit, cases,
    fixtures::*,
    images,
    kinds::*,
    manifests, poll,
    registry::{PASSWORD, Registry},
    sandboxes::*,
};
use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};

use crate::{
    committer::{
        harness::{Container, ctr},
        multi_platform_image,
    },
    pool::{create_ready_sandbox, until_total_allocated_available},
};

cases! {
    LocalKubelet: [
        a_sandbox_with_a_template_resumes_with_exactly_its_files,
        a_sandbox_from_a_pool_resumes_with_exactly_its_files,
        a_sandbox_that_needs_no_privileges_resumes_with_its_files,
        a_pause_that_fails_leaves_the_sandbox_running_and_can_be_retried,
        a_pause_that_times_out_thaws_the_pod,
        a_multi_platform_sidecar_is_saved_or_named_in_the_error,
        a_pause_under_baseline_pod_security_needs_a_separate_job_namespace,
        a_snapshot_saves_only_the_sandboxs_pod_and_the_pool_never_reuses_that_pod,
    ],
    OwnControlPlane: [snapshots_of_one_sandbox_run_one_after_the_other],
}

/// A registry, and the flags with which a controller pushes snapshots to it.
pub struct SnapshotRegistry {
    pub registry: Registry,
    flags: Vec<String>,
}

impl SnapshotRegistry {
    /// Starts the registry, and creates the push Secret in `env`.
    pub async fn new(env: &TestEnv) -> Result<Self> {
        images::push_committer(env).await?;
        images::push_executor(env).await?;
        let (registry, authority) = Registry::start_with_tls(env).await?;
        let data = json!({".dockerconfigjson": registry.pull_secret(), "ca.crt": authority});
        env.api(SECRET)
            .create("push", json!({"stringData": data}))
            .await?;
        let flags = [
            &format!("--snapshot-registry={}/saved", registry.address()),
            "--snapshot-push-secret=push",
            "--containerd-socket-path=/run/containerd/containerd.sock",
        ];
        Ok(Self {
            flags: flags.map(String::from).into(),
            registry,
        })
    }

    /// Starts a controller that creates its Jobs in `env`, unless the flags in `more` name another
    /// namespace.
    pub async fn start_controller(&self, env: &TestEnv, more: &[&str]) -> Result<Process> {
        let mut flags: Vec<_> = self
            .flags
            .iter()
            .map(String::as_str)
            .chain(more.iter().copied())
            .collect();
        if !more
            .iter()
            .any(|flag| flag.starts_with("--commit-job-namespace"))
        {
            flags.push("--commit-job-in-sandbox-namespace");
        }
        env.start_in_cluster_network(Sandbox, &flags).await
    }
}

/// What a user asks of a sandbox through `spec.pause`.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Action {
    Pause,
    Resume,
}

/// Asks for a pause or a resume as OpenSandbox's server does, and returns the sandbox once its
/// status has the result.
pub async fn request(env: &TestEnv, action: Action) -> Result<Value> {
    let pause = action == Action::Pause;
    env.api(SANDBOX)
        .patch("s", spec(json!({"pause": null})))
        .await?;
    let generation = env
        .api(SANDBOX)
        .patch("s", spec(json!({"pause": pause})))
        .await?
        .at("/metadata/generation")
        .as_i64();
    let has_result = |s: &Value| {
        s.at("/status/pauseObservedGeneration").as_i64() >= generation
            && (s.is("Paused") || s.is("AllReady") || s.is("Stalled"))
    };
    env.api(SANDBOX)
        .until("s", "reports the result", has_result)
        .await
}

pub async fn pause(env: &TestEnv, pod: &str) -> Result<()> {
    let paused = request(env, Action::Pause).await?;
    assert!(
        paused.text("/status/phase") == "Paused" && endpoints(&paused).is_empty(),
        "{}",
        paused["status"]
    );
    env.api(POD).until_gone(pod).await
}

pub async fn resume(env: &TestEnv) -> Result<()> {
    let resumed = request(env, Action::Resume).await?;
    assert!(
        resumed.is("AllReady") && endpoints(&resumed).len() == 1,
        "{}",
        resumed["status"]
    );
    env.api(SNAPSHOT).until_gone("s-pause").await
}

/// Returns a template with the task executor, which runs a sandbox's commands, and a sidecar of
/// another image.
fn two_containers() -> Value {
    let mut template = executor_template();
    template["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .push(container("egress", OLD, IDLE_SCRIPT));
    template
}

async fn a_sandbox_with_a_template_resumes_with_exactly_its_files(env: TestEnv) -> Result<()> {
    assert_files_survive_two_pauses(&env, spec(json!({"template": two_containers()}))).await
}

async fn a_sandbox_from_a_pool_resumes_with_exactly_its_files(env: TestEnv) -> Result<()> {
    env.api(POOL)
        .create(
            POOL_NAME,
            with_spec(pool(0, 1, "Noop"), json!({"template": two_containers()})),
        )
        .await?;
    // In a pooled sandbox the template only guides the choice of a pool, so the resumed pod must
    // keep nothing from it.
    assert_files_survive_two_pauses(
        &env,
        with_spec(
            pooled_sandbox(1),
            json!({"template": {"spec": {"nodeSelector": {"no": "such"}}}}),
        ),
    )
    .await?;
    let sandbox = env.api(SANDBOX).get("s").await?;
    assert!(
        sandbox.at("/spec/poolRef").is_null()
            && !sandbox.to_string().contains("pool-name")
            && !sandbox.to_string().contains(HOLDER_ANNOTATION),
        "{sandbox}"
    );
    Ok(())
}

/// The chart's test runs this under the strict profile, where the pod has an arbitrary UID and a sidecar.
async fn a_sandbox_that_needs_no_privileges_resumes_with_its_files(env: TestEnv) -> Result<()> {
    const READ: &str = "cat /tmp/a /work/b; stat -c %u /tmp/a /work/b";
    let for_jobs = TestEnv::create(env.cluster.clone(), env.binaries.clone()).await?;
    let flag = format!("--commit-job-namespace={}", for_jobs.namespace);
    let snapshots = SnapshotRegistry::new(&for_jobs).await?;
    let _controller = snapshots.start_controller(&env, &[&flag]).await?;
    let mut template = idle_pod();
    template["spec"]["volumes"] = json!([{"name": "work", "emptyDir": {}}]);
    template["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "work", "mountPath": "/work"}]);
    let with_volume = with_spec(pool(0, 1, "Delete"), json!({"template": template}));
    env.api(POOL).create(POOL_NAME, with_volume).await?;
    let pod = create_ready_sandbox(&env, "s", pooled_sandbox(1))
        .await?
        .remove(0);
    let before = env
        .exec(
            &pod,
            "c",
            &format!("echo 1 >/tmp/a; echo 2 >/work/b; {READ}"),
        )
        .await?;
    assert!(before.starts_with("1\n2\n"), "{before}");
    pause(&env, &pod).await?;
    resume(&env).await?;
    assert_eq!(env.exec("s-0", "c", READ).await?, before);
    env.api(SNAPSHOT).until_gone("s-pause").await?;
    for_jobs.remove().await
}

async fn assert_files_survive_two_pauses(env: &TestEnv, sandbox: Value) -> Result<()> {
    const LIST: &str = "cd /; find work etc/version bin/vi bin/ls 2>&- | sort | xargs stat -c '%n %a %u'; cat work/*.txt";
    let edits = [
        "mkdir -p /work/dir; echo one >/work/a.txt; echo $RANDOM >/work/b.txt; touch /work/dir/f; chown 7 /work/dir/f; rm /bin/vi",
        "echo two >>/work/a.txt; chmod 600 /work/a.txt; rm -r /work/dir /etc/version; echo $RANDOM >/work/c.txt",
    ];
    let snapshots = SnapshotRegistry::new(env).await?;
    let mut controller = snapshots.start_controller(env, &[]).await?;
    let granted = create_ready_sandbox(
        env,
        "s",
        with_spec(sandbox, json!({"taskTemplate": task("echo run >>/runs")})),
    )
    .await?;
    let mut pod = granted.first().map_or("s-0", String::as_str);
    let has_run = |s: &Value| s.is("AllReady") && task_counts(s).succeeded == 1;
    for edit in edits {
        env.api(SANDBOX)
            .until("s", "has run its task", has_run)
            .await?;
        let mut files = Vec::new();
        for container in ["c", "egress"] {
            files.push((
                container,
                env.exec(pod, container, &format!("{edit}; {LIST}")).await?,
            ));
        }
        assert!(
            files[0].1.contains("work/a.txt")
                && !files[0].1.contains("bin/vi")
                && files[0].1 != files[1].1,
            "{files:?}"
        );
        pause(env, pod).await?;

        let saved = env.api(SNAPSHOT).get("s-pause").await?;
        controller.stop().await?;
        controller = snapshots.start_controller(env, &[]).await?;
        let new_expiry = json!({"metadata": {"labels": {"edited": saved.uid()}}, "spec": {"expireTime": format!("{}-01-01T00:00:00Z", 2900 + edit.len() % 99)}});
        env.api(SANDBOX).patch("s", new_expiry).await?;
        let renewed = env.api(SANDBOX).until_is("s", "Paused").await?;
        assert_eq!(
            (
                env.api(SNAPSHOT).get("s-pause").await?,
                renewed.at("/status/pauseObservedGeneration")
            ),
            (saved.clone(), renewed.at("/metadata/generation"))
        );

        resume(env).await?;
        pod = "s-0";
        let pinned = format!(
            "{}@{}",
            saved.text("/status/containers/1/imageUri"),
            saved.text("/status/containers/1/imageDigest")
        );
        assert_eq!(
            env.api(POD)
                .get(pod)
                .await?
                .text("/spec/containers/1/image"),
            pinned
        );
        for (container, before) in files {
            assert_eq!(env.exec(pod, container, LIST).await?, before);
        }
    }
    env.api(SANDBOX)
        .until("s", "has run its task", has_run)
        .await?;
    assert_eq!(env.exec(pod, "c", "cat /runs").await?, "run");
    Ok(())
}

/// Starts the sandbox `s`, with a task that keeps running.
pub async fn create_busy_sandbox(env: &TestEnv) -> Result<Value> {
    create_ready_sandbox(
        env,
        "s",
        spec(json!({"template": executor_template(), "taskTemplate": task("sleep 999")})),
    )
    .await?;
    env.api(POD).get("s-0").await
}

/// Asks for a pause that must fail, checks that the sandbox is unchanged, and returns the cause of
/// the failure.
pub async fn fail_to_pause(env: &TestEnv, pod: &Value) -> Result<String> {
    let refused = request(env, Action::Pause).await?;
    assert!(
        refused.text("/status/phase") == "Succeed" && refused.is("PauseFailed"),
        "{}",
        refused["status"]
    );
    assert_eq!(endpoints(&refused), [pod.text("/status/podIP")]);
    env.api(SANDBOX)
        .until("s", "runs its task", |s| task_counts(s).running == 1)
        .await?;
    // No command runs in a frozen container.
    assert_eq!(
        env.exec(
            "s-0",
            "c",
            "until pidof sleep >/dev/null; do usleep 50000; done; pidof sleep | wc -w"
        )
        .await?,
        "1"
    );
    assert_eq!(
        env.api(POD)
            .get("s-0")
            .await?
            .at("/status/containerStatuses/0/containerID"),
        pod.at("/status/containerStatuses/0/containerID")
    );
    Ok(refused.condition("PauseFailed").text("/message").to_owned())
}

async fn a_pause_that_fails_leaves_the_sandbox_running_and_can_be_retried(
    env: TestEnv,
) -> Result<()> {
    let mut snapshots = SnapshotRegistry::new(&env).await?;
    let _controller = snapshots.start_controller(&env, &[]).await?;
    let pod = create_busy_sandbox(&env).await?;
    snapshots.registry.stop().await?;
    let outage_message = fail_to_pause(&env, &pod).await?;
    assert!(
        outage_message.contains(r#"container "c""#)
            && outage_message.to_lowercase().contains("connection refused"),
        "{outage_message}"
    );
    snapshots.registry.start_again().await?;

    let store = async |config: String| {
        env.api(SECRET)
            .patch("push", json!({"stringData": {".dockerconfigjson": config}}))
            .await
    };
    store(
        snapshots
            .registry
            .pull_secret()
            .replace(PASSWORD, "wrong-word"),
    )
    .await?;
    let credentials_message = fail_to_pause(&env, &pod).await?;
    assert!(
        credentials_message.contains("refused the credentials")
            && !credentials_message.contains("wrong-word"),
        "{credentials_message}"
    );
    store(snapshots.registry.pull_secret()).await?;
    pause(&env, "s-0").await?;
    assert!(!env.api(SANDBOX).get("s").await?.is("PauseFailed"));
    Ok(())
}

async fn a_pause_that_times_out_thaws_the_pod(env: TestEnv) -> Result<()> {
    let snapshots = SnapshotRegistry::new(&env).await?;
    let mut controller = snapshots
        .start_controller(&env, &["--commit-job-timeout=12s"])
        .await?;
    let pod = create_busy_sandbox(&env).await?;
    // The sparse file takes no disk space, but takes minutes to compress.
    env.exec("s-0", "c", "truncate -s 200G /hole").await?;
    // The committer is killed with no time to thaw the pod, so only the controller's second Job can
    // thaw it.
    let kill_the_committer = async {
        let container = Container::of(&env, &pod, 0);
        poll("the container to be frozen", || async {
            Ok((container.state().await? == "PAUSED").then_some(()))
        })
        .await?;
        let runs = |pod: &Value| {
            pod.name().starts_with("s-pause-commit") && pod.text("/status/phase") == "Running"
        };
        let committer = env.api(POD).until_any("the committer runs", runs).await?;
        let id = committer
            .text("/status/containerStatuses/0/containerID")
            .trim_start_matches("containerd://");
        ctr(&env, &["tasks", "kill", "--signal=SIGKILL", id]).await
    };
    let (timeout_message, _) = tokio::try_join!(fail_to_pause(&env, &pod), kill_the_committer)?;
    assert!(
        timeout_message.contains("--commit-job-timeout"),
        "{timeout_message}"
    );

    env.exec("s-0", "c", "rm /hole").await?;
    controller.stop().await?;
    let _controller = snapshots.start_controller(&env, &[]).await?;
    pause(&env, "s-0").await
}

async fn a_pause_under_baseline_pod_security_needs_a_separate_job_namespace(
    jobs: TestEnv,
) -> Result<()> {
    let snapshots = SnapshotRegistry::new(&jobs).await?;
    let tenant = async || {
        let env = TestEnv::create(jobs.cluster.clone(), jobs.binaries.clone()).await?;
        let baseline =
            json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}});
        Api::<Namespace>::all(env.cluster.client())
            .patch(
                &env.namespace,
                &PatchParams::default(),
                &Patch::Merge(baseline),
            )
            .await?;
        let mut controller = snapshots.start_controller(&env, &[]).await?;
        let pod = create_busy_sandbox(&env).await?;
        let refusal = fail_to_pause(&env, &pod).await?;
        assert!(
            refusal.contains("--commit-job-namespace (snapshots.jobNamespace"),
            "{refusal}"
        );
        controller.stop().await?;

        let controller = snapshots
            .start_controller(&env, &["--commit-job-namespace", &jobs.namespace])
            .await?;
        env.exec("s-0", "c", &format!("echo {} >/whose", env.namespace))
            .await?;
        pause(&env, "s-0").await?;
        anyhow::Ok((env, controller))
    };
    let both = tokio::try_join!(tenant(), tenant())?;
    assert_eq!(jobs.api(JOB).all().await?.len(), 2);
    let mut images = Vec::new();
    for (env, _controller) in [both.0, both.1] {
        images.push(
            env.api(SNAPSHOT)
                .get("s-pause")
                .await?
                .text("/status/containers/0/imageUri")
                .to_owned(),
        );
        resume(&env).await?;
        assert_eq!(env.exec("s-0", "c", "cat /whose").await?, env.namespace);
        assert!(
            !audit::writes(&env.cluster, Sandbox, &env.namespace)?
                .iter()
                .any(|write| write.contains(" jobs "))
        );
        env.remove().await?;
    }
    assert_ne!(images[0], images[1]);
    jobs.api(JOB)
        .until_all("both are deleted", <[Value]>::is_empty)
        .await
        .map(drop)
}

async fn a_snapshot_saves_only_the_sandboxs_pod_and_the_pool_never_reuses_that_pod(
    env: TestEnv,
) -> Result<()> {
    let snapshots = SnapshotRegistry::new(&env).await?;
    let _controller = snapshots.start_controller(&env, &[]).await?;
    let snapshots = env.api(SNAPSHOT);
    env.api(POOL).create(POOL_NAME, pool(0, 1, "Noop")).await?;
    let pod = create_ready_sandbox(&env, "s", pooled_sandbox(1))
        .await?
        .remove(0);
    env.exec(&pod, "c", "echo mine >/kept").await?;
    let mut copy = pooled_sandbox(1);
    copy["metadata"] =
        json!({"annotations": {ALLOC_STATUS_ANNOTATION: json!({"pods": [pod]}).to_string()}});
    env.api(SANDBOX).create("copy", copy).await?;
    for (name, sandbox) in [
        ("of-copy", "copy"),
        ("of-none", "none"),
        ("first", "s"),
        ("second", "s"),
    ] {
        snapshots
            .create(name, spec(json!({"sandboxName": sandbox})))
            .await?;
    }
    for (name, reason) in [
        ("of-copy", "SourcePodNotFound"),
        ("of-none", "BatchSandboxLookupFailed"),
    ] {
        assert_eq!(
            snapshots
                .until_is(name, "Failed")
                .await?
                .condition("Failed")["reason"],
            reason
        );
    }
    let mut history = snapshots.history().await?;
    for state in history
        .until("both are ready", |all| {
            all.iter().filter(|snapshot| snapshot.is("Ready")).count() == 2
        })
        .await?
    {
        assert!(
            state
                .iter()
                .filter(|snapshot| snapshot.text("/status/phase") == "Committing")
                .count()
                <= 1
        );
    }

    let mut restored = idle_pod();
    restored["spec"]["containers"][0]["image"] = snapshots
        .get("first")
        .await?
        .at("/status/containers/0/imageUri")
        .clone();
    assert_ne!(restored.text("/spec/containers/0/image"), NEW);
    create_ready_sandbox(&env, "restored", spec(json!({"template": restored}))).await?;
    assert_eq!(env.exec("restored-0", "c", "cat /kept").await?, "mine");
    env.api(SANDBOX).delete("s").await?;
    assert_ne!(
        allocated_pods(&env.api(SANDBOX).until_is("copy", "AllReady").await?),
        [pod]
    );
    until_total_allocated_available(&env, [1, 1, 0]).await?;
    for name in ["first", "second"] {
        snapshots.delete(name).await?;
    }
    env.api(JOB)
        .until_all("all are deleted with their snapshots", <[Value]>::is_empty)
        .await
        .map(drop)
}

async fn a_multi_platform_sidecar_is_saved_or_named_in_the_error(env: TestEnv) -> Result<()> {
    let snapshots = SnapshotRegistry::new(&env).await?;
    let _controller = snapshots.start_controller(&env, &[]).await?;
    let mut template = executor_template();
    let (many, _) = multi_platform_image(&env).await?;
    template["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .push(container("many", &many, IDLE_SCRIPT));
    create_ready_sandbox(
        &env,
        "s",
        spec(json!({"template": template, "taskTemplate": task("sleep 999")})),
    )
    .await?;
    env.exec("s-0", "many", "echo kept >/file").await?;

    // The node keeps the sidecar's image, but loses the index that lists the image's manifests.
    let image = format!("docker.io/library/{many}");
    let listed = ctr(&env, &["images", "list", &format!("name=={image}")]).await?;
    let index = listed
        .split_whitespace()
        .find(|word| word.starts_with("sha256:"))
        .unwrap();
    let file = env
        .cluster
        .directory()
        .join("containerd/io.containerd.content.v1.content/blobs")
        .join(index.replace(':', "/"));
    let contents = std::fs::read(&file)?;
    std::fs::write(&file, " ".repeat(contents.len()))?;
    let cause = fail_to_pause(&env, &env.api(POD).get("s-0").await?).await?;
    assert!(cause.starts_with(r#"container "many": "#), "{cause}");
    std::fs::write(&file, contents)?;
    pause(&env, "s-0").await?;
    resume(&env).await?;
    assert_eq!(env.exec("s-0", "many", "cat /file").await?, "kept");
    Ok(())
}

async fn snapshots_of_one_sandbox_run_one_after_the_other(env: TestEnv) -> Result<()> {
    manifests::install_all_crds(&env.cluster.client()).await?;
    let start = || {
        env.start_with(
            Sandbox,
            &[
                "--snapshot-registry=saved.test",
                "--commit-job-in-sandbox-namespace",
            ],
        )
    };
    let mut controller = start().await?;
    create_ready_sandbox(&env, "s", sandbox(1)).await?;
    controller.stop().await?;
    // The quota keeps every Job from ending.
    env.api(QUOTA)
        .create("q", spec(json!({"hard": {"pods": 0}})))
        .await?;
    env.api(QUOTA)
        .until("q", "is enforced", |quota| {
            quota.at("/status/used").is_object()
        })
        .await?;
    for name in ["a", "b", "c", "d"] {
        env.api(SNAPSHOT)
            .create(name, spec(json!({"sandboxName": "s"})))
            .await?;
    }
    let controller = start().await?;
    env.api(SNAPSHOT)
        .until_any("one is Committing", |it| {
            it.text("/status/phase") == "Committing"
        })
        .await?;
    controller.until_idle_after_reconciles(4.0).await?;
    assert_eq!(env.api(JOB).all().await?.len(), 1);
    Ok(())
}
