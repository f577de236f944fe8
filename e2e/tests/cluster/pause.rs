//! Tests of pause, resume and snapshots, on real containerd and a registry that requires a
//! password.

use anyhow::Result;
use drover_cluster::images::{NEW, OLD};
use drover_e2e::{
    Binary::Sandbox,
    Json, Lab, Process, audit, cases,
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
    pool::{take, until_counts},
};

cases! {
    LocalKubelet: [
        own_pods_come_back_with_exactly_their_files,
        pool_pods_come_back_with_exactly_their_files,
        a_pause_that_fails_leaves_the_sandbox_running_and_can_be_retried,
        a_pause_that_times_out_thaws_the_pod,
        a_sidecar_of_many_platforms_is_saved_or_named,
        tenants_at_baseline_pause_through_the_job_namespace,
        a_snapshot_is_of_the_sandboxs_own_pod_which_is_never_reused,
    ],
    OwnControlPlane: [snapshots_of_one_sandbox_run_one_after_the_other],
}

/// A registry, and the flags with which a controller pushes snapshots to it.
pub struct SnapshotRegistry {
    registry: Registry,
    flags: Vec<String>,
}

impl SnapshotRegistry {
    /// Starts the registry, and creates the push Secret in `lab`.
    pub async fn new(lab: &Lab) -> Result<Self> {
        images::push_committer(lab).await?;
        images::push_executor(lab).await?;
        let (registry, authority) = Registry::start_with_tls(lab).await?;
        let data = json!({".dockerconfigjson": registry.pull_secret(), "ca.crt": authority});
        lab.of(SECRET)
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

    /// Starts a controller that creates its Jobs in `lab`, unless `more` names another namespace.
    pub async fn controller(&self, lab: &Lab, more: &[&str]) -> Result<Process> {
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
        lab.start_inside(Sandbox, &flags).await
    }
}

/// Asks for a pause or a resume as OpenSandbox's server does, and returns the sandbox once its
/// status has the result.
pub async fn ask(lab: &Lab, pause: bool) -> Result<Value> {
    lab.of(SANDBOX)
        .patch("s", spec(json!({"pause": null})))
        .await?;
    let generation = lab
        .of(SANDBOX)
        .patch("s", spec(json!({"pause": pause})))
        .await?
        .at("/metadata/generation")
        .as_i64();
    let is_answered = |s: &Value| {
        s.at("/status/pauseObservedGeneration").as_i64() >= generation
            && (s.is("Paused") || s.is("AllReady") || s.is("Stalled"))
    };
    lab.of(SANDBOX)
        .until("s", "has answered", is_answered)
        .await
}

pub async fn pause(lab: &Lab, pod: &str) -> Result<()> {
    let paused = ask(lab, true).await?;
    assert!(
        paused.text("/status/phase") == "Paused" && endpoints(&paused).is_empty(),
        "{}",
        paused["status"]
    );
    lab.of(POD).until_gone(pod).await
}

pub async fn resume(lab: &Lab) -> Result<()> {
    let resumed = ask(lab, false).await?;
    assert!(
        resumed.is("AllReady") && endpoints(&resumed).len() == 1,
        "{}",
        resumed["status"]
    );
    lab.of(SNAPSHOT).until_gone("s-pause").await
}

/// The task executor, and a sidecar of another image.
fn two_containers() -> Value {
    let mut template = executor();
    template["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .push(container("egress", OLD, IDLE));
    template
}

async fn own_pods_come_back_with_exactly_their_files(lab: Lab) -> Result<()> {
    come_back_twice(&lab, spec(json!({"template": two_containers()}))).await
}

async fn pool_pods_come_back_with_exactly_their_files(lab: Lab) -> Result<()> {
    lab.of(POOL)
        .create(
            POOL_NAME,
            with(pool(0, 1, "Noop"), json!({"template": two_containers()})),
        )
        .await?;
    // In a pooled sandbox the template only guides the choice of a pool, so the resumed pod must
    // keep nothing from it.
    come_back_twice(
        &lab,
        with(
            pooled(1),
            json!({"template": {"spec": {"nodeSelector": {"no": "such"}}}}),
        ),
    )
    .await?;
    let sandbox = lab.of(SANDBOX).get("s").await?;
    assert!(
        sandbox.at("/spec/poolRef").is_null()
            && !sandbox.to_string().contains("pool-name")
            && !sandbox.to_string().contains(HOLDER),
        "{sandbox}"
    );
    Ok(())
}

async fn come_back_twice(lab: &Lab, sandbox: Value) -> Result<()> {
    const LIST: &str = "cd /; find work etc/version bin/vi bin/ls 2>&- | sort | xargs stat -c '%n %a %u'; cat work/*.txt";
    let edits = [
        "mkdir -p /work/dir; echo one >/work/a.txt; echo $RANDOM >/work/b.txt; touch /work/dir/f; chown 7 /work/dir/f; rm /bin/vi",
        "echo two >>/work/a.txt; chmod 600 /work/a.txt; rm -r /work/dir /etc/version; echo $RANDOM >/work/c.txt",
    ];
    let snapshots = SnapshotRegistry::new(lab).await?;
    let mut controller = snapshots.controller(lab, &[]).await?;
    let granted = take(
        lab,
        "s",
        with(sandbox, json!({"taskTemplate": task("echo run >>/runs")})),
    )
    .await?;
    let mut pod = granted.first().map_or("s-0", String::as_str);
    let has_run = |s: &Value| s.is("AllReady") && task_counts(s)[1] == 1;
    for edit in edits {
        lab.of(SANDBOX)
            .until("s", "has run its task", has_run)
            .await?;
        let mut files = Vec::new();
        for container in ["c", "egress"] {
            files.push((
                container,
                lab.exec(pod, container, &format!("{edit}; {LIST}")).await?,
            ));
        }
        assert!(
            files[0].1.contains("work/a.txt")
                && !files[0].1.contains("bin/vi")
                && files[0].1 != files[1].1,
            "{files:?}"
        );
        pause(lab, pod).await?;

        let saved = lab.of(SNAPSHOT).get("s-pause").await?;
        controller.stop().await?;
        controller = snapshots.controller(lab, &[]).await?;
        let renewal = json!({"metadata": {"labels": {"edited": saved.uid()}}, "spec": {"expireTime": format!("{}-01-01T00:00:00Z", 2900 + edit.len() % 99)}});
        lab.of(SANDBOX).patch("s", renewal).await?;
        let renewed = lab.of(SANDBOX).until_is("s", "Paused").await?;
        assert_eq!(
            (
                lab.of(SNAPSHOT).get("s-pause").await?,
                renewed.at("/status/pauseObservedGeneration")
            ),
            (saved.clone(), renewed.at("/metadata/generation"))
        );

        resume(lab).await?;
        pod = "s-0";
        let pinned = format!(
            "{}@{}",
            saved.text("/status/containers/1/imageUri"),
            saved.text("/status/containers/1/imageDigest")
        );
        assert_eq!(
            lab.of(POD).get(pod).await?.text("/spec/containers/1/image"),
            pinned
        );
        for (container, before) in files {
            assert_eq!(lab.exec(pod, container, LIST).await?, before);
        }
    }
    lab.of(SANDBOX)
        .until("s", "has run its task", has_run)
        .await?;
    assert_eq!(lab.exec(pod, "c", "cat /runs").await?, "run");
    Ok(())
}

/// Starts the sandbox `s`, with a task that keeps running.
pub async fn start_busy(lab: &Lab) -> Result<Value> {
    take(
        lab,
        "s",
        spec(json!({"template": executor(), "taskTemplate": task("sleep 999")})),
    )
    .await?;
    lab.of(POD).get("s-0").await
}

/// Asks for a pause that must fail, checks that the sandbox is unchanged, and returns the cause of
/// the failure.
pub async fn fail_to_pause(lab: &Lab, pod: &Value) -> Result<String> {
    let refused = ask(lab, true).await?;
    assert!(
        refused.text("/status/phase") == "Succeed" && refused.is("PauseFailed"),
        "{}",
        refused["status"]
    );
    assert_eq!(endpoints(&refused), [pod.text("/status/podIP")]);
    lab.of(SANDBOX)
        .until("s", "runs its task", |s| task_counts(s)[0] == 1)
        .await?;
    // No command runs in a frozen container.
    assert_eq!(
        lab.exec(
            "s-0",
            "c",
            "until pidof sleep >/dev/null; do usleep 50000; done; pidof sleep | wc -w"
        )
        .await?,
        "1"
    );
    assert_eq!(
        lab.of(POD)
            .get("s-0")
            .await?
            .at("/status/containerStatuses/0/containerID"),
        pod.at("/status/containerStatuses/0/containerID")
    );
    Ok(refused.condition("PauseFailed").text("/message").to_owned())
}

async fn a_pause_that_fails_leaves_the_sandbox_running_and_can_be_retried(lab: Lab) -> Result<()> {
    let mut snapshots = SnapshotRegistry::new(&lab).await?;
    let _controller = snapshots.controller(&lab, &[]).await?;
    let pod = start_busy(&lab).await?;
    snapshots.registry.stop().await?;
    let down = fail_to_pause(&lab, &pod).await?;
    assert!(
        down.contains(r#"container "c""#) && down.to_lowercase().contains("connection refused"),
        "{down}"
    );
    snapshots.registry.start_again().await?;

    let store = async |config: String| {
        lab.of(SECRET)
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
    let wrong = fail_to_pause(&lab, &pod).await?;
    assert!(
        wrong.contains("refused the credentials") && !wrong.contains("wrong-word"),
        "{wrong}"
    );
    store(snapshots.registry.pull_secret()).await?;
    pause(&lab, "s-0").await?;
    assert!(!lab.of(SANDBOX).get("s").await?.is("PauseFailed"));
    Ok(())
}

async fn a_pause_that_times_out_thaws_the_pod(lab: Lab) -> Result<()> {
    let snapshots = SnapshotRegistry::new(&lab).await?;
    let mut controller = snapshots
        .controller(&lab, &["--commit-job-timeout=12s"])
        .await?;
    let pod = start_busy(&lab).await?;
    // The sparse file takes no disk space, but takes minutes to compress.
    lab.exec("s-0", "c", "truncate -s 200G /hole").await?;
    // The committer is killed with no time to thaw the pod, so only the controller's second Job can
    // thaw it.
    let kill_the_committer = async {
        let container = Container::of(&lab, &pod, 0);
        poll("the freeze", || async {
            Ok((container.state().await? == "PAUSED").then_some(()))
        })
        .await?;
        let runs = |pod: &Value| {
            pod.name().starts_with("s-pause-commit") && pod.text("/status/phase") == "Running"
        };
        let committer = lab.of(POD).until_any("the committer runs", runs).await?;
        let id = committer
            .text("/status/containerStatuses/0/containerID")
            .trim_start_matches("containerd://");
        ctr(&lab, &["tasks", "kill", "--signal=SIGKILL", id]).await
    };
    let (late, _) = tokio::try_join!(fail_to_pause(&lab, &pod), kill_the_committer)?;
    assert!(late.contains("--commit-job-timeout"), "{late}");

    lab.exec("s-0", "c", "rm /hole").await?;
    controller.stop().await?;
    let _controller = snapshots.controller(&lab, &[]).await?;
    pause(&lab, "s-0").await
}

async fn tenants_at_baseline_pause_through_the_job_namespace(jobs: Lab) -> Result<()> {
    let snapshots = SnapshotRegistry::new(&jobs).await?;
    let tenant = async || {
        let lab = Lab::create(jobs.cluster.clone(), jobs.binaries.clone()).await?;
        let baseline =
            json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}});
        Api::<Namespace>::all(lab.cluster.client())
            .patch(
                &lab.namespace,
                &PatchParams::default(),
                &Patch::Merge(baseline),
            )
            .await?;
        let mut controller = snapshots.controller(&lab, &[]).await?;
        let pod = start_busy(&lab).await?;
        let refusal = fail_to_pause(&lab, &pod).await?;
        assert!(
            refusal.contains("--commit-job-namespace (snapshots.jobNamespace"),
            "{refusal}"
        );
        controller.stop().await?;

        let controller = snapshots
            .controller(&lab, &["--commit-job-namespace", &jobs.namespace])
            .await?;
        lab.exec("s-0", "c", &format!("echo {} >/whose", lab.namespace))
            .await?;
        pause(&lab, "s-0").await?;
        anyhow::Ok((lab, controller))
    };
    let both = tokio::try_join!(tenant(), tenant())?;
    assert_eq!(jobs.of(JOB).all().await?.len(), 2);
    let mut images = Vec::new();
    for (lab, _controller) in [both.0, both.1] {
        images.push(
            lab.of(SNAPSHOT)
                .get("s-pause")
                .await?
                .text("/status/containers/0/imageUri")
                .to_owned(),
        );
        resume(&lab).await?;
        assert_eq!(lab.exec("s-0", "c", "cat /whose").await?, lab.namespace);
        assert!(
            !audit::writes(&lab.cluster, Sandbox, &lab.namespace)?
                .iter()
                .any(|write| write.contains(" jobs "))
        );
        lab.remove().await?;
    }
    assert_ne!(images[0], images[1]);
    jobs.of(JOB)
        .until_all("both are deleted", <[Value]>::is_empty)
        .await
        .map(drop)
}

async fn a_snapshot_is_of_the_sandboxs_own_pod_which_is_never_reused(lab: Lab) -> Result<()> {
    let snapshots = SnapshotRegistry::new(&lab).await?;
    let _controller = snapshots.controller(&lab, &[]).await?;
    let snapshots = lab.of(SNAPSHOT);
    lab.of(POOL).create(POOL_NAME, pool(0, 1, "Noop")).await?;
    let pod = take(&lab, "s", pooled(1)).await?.remove(0);
    lab.exec(&pod, "c", "echo mine >/kept").await?;
    let mut copy = pooled(1);
    copy["metadata"] = json!({"annotations": {ALLOC_STATUS: json!({"pods": [pod]}).to_string()}});
    lab.of(SANDBOX).create("copy", copy).await?;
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

    let mut restored = idle();
    restored["spec"]["containers"][0]["image"] = snapshots
        .get("first")
        .await?
        .at("/status/containers/0/imageUri")
        .clone();
    assert_ne!(restored.text("/spec/containers/0/image"), NEW);
    take(&lab, "restored", spec(json!({"template": restored}))).await?;
    assert_eq!(lab.exec("restored-0", "c", "cat /kept").await?, "mine");
    lab.of(SANDBOX).delete("s").await?;
    assert_ne!(
        allocated_pods(&lab.of(SANDBOX).until_is("copy", "AllReady").await?),
        [pod]
    );
    until_counts(&lab, [1, 1, 0]).await?;
    for name in ["first", "second"] {
        snapshots.delete(name).await?;
    }
    lab.of(JOB)
        .until_all("they went with their snapshots", <[Value]>::is_empty)
        .await
        .map(drop)
}

async fn a_sidecar_of_many_platforms_is_saved_or_named(lab: Lab) -> Result<()> {
    let snapshots = SnapshotRegistry::new(&lab).await?;
    let _controller = snapshots.controller(&lab, &[]).await?;
    let mut template = executor();
    let (many, _) = multi_platform_image(&lab).await?;
    template["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .push(container("many", &many, IDLE));
    take(
        &lab,
        "s",
        spec(json!({"template": template, "taskTemplate": task("sleep 999")})),
    )
    .await?;
    lab.exec("s-0", "many", "echo kept >/file").await?;

    // The node keeps the sidecar's image, but loses the index that lists the image's manifests.
    let image = format!("docker.io/library/{many}");
    let listed = ctr(&lab, &["images", "list", &format!("name=={image}")]).await?;
    let index = listed
        .split_whitespace()
        .find(|word| word.starts_with("sha256:"))
        .unwrap();
    let file = lab
        .cluster
        .directory()
        .join("containerd/io.containerd.content.v1.content/blobs")
        .join(index.replace(':', "/"));
    let contents = std::fs::read(&file)?;
    std::fs::write(&file, " ".repeat(contents.len()))?;
    let cause = fail_to_pause(&lab, &lab.of(POD).get("s-0").await?).await?;
    assert!(cause.starts_with(r#"container "many": "#), "{cause}");
    std::fs::write(&file, contents)?;
    pause(&lab, "s-0").await?;
    resume(&lab).await?;
    assert_eq!(lab.exec("s-0", "many", "cat /file").await?, "kept");
    Ok(())
}

async fn snapshots_of_one_sandbox_run_one_after_the_other(lab: Lab) -> Result<()> {
    manifests::install_all_crds(&lab.cluster.client()).await?;
    let start = || {
        lab.start_with(
            Sandbox,
            &[
                "--snapshot-registry=saved.test",
                "--commit-job-in-sandbox-namespace",
            ],
        )
    };
    let mut controller = start().await?;
    take(&lab, "s", sandbox(1)).await?;
    controller.stop().await?;
    // This keeps every Job from ending.
    lab.of(QUOTA)
        .create("q", spec(json!({"hard": {"pods": 0}})))
        .await?;
    lab.of(QUOTA)
        .until("q", "is in force", |quota| {
            quota.at("/status/used").is_object()
        })
        .await?;
    for name in ["a", "b", "c", "d"] {
        lab.of(SNAPSHOT)
            .create(name, spec(json!({"sandboxName": "s"})))
            .await?;
    }
    let controller = start().await?;
    lab.of(SNAPSHOT)
        .until_any("one commits", |it| it.text("/status/phase") == "Committing")
        .await?;
    controller.until_idle_after_reconciles(4.0).await?;
    assert_eq!(lab.of(JOB).all().await?.len(), 1);
    Ok(())
}
