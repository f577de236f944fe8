//! Tests of sandboxes and pools that start from a snapshot, and of the deletion of a snapshot's images.

use anyhow::Result;
use drover_cluster::images::NEW;
use drover_e2e::{
    Json, Process, TestEnv, cases, fixtures::*, kinds::*, manifests, poll, root, sandboxes::*,
};
use serde_json::{Value, json};

use crate::{
    pause::SnapshotRegistry,
    plugin::{assert_contains, run_failing, run_ok},
    pool::create_ready_sandbox,
};

cases! {
    LocalKubelet: [
        ten_forks_have_the_files_and_leave_no_image_behind,
        a_pool_keeps_forks_warm_and_its_snapshot_outlives_the_source,
        a_paused_sandbox_is_forked_and_only_the_images_of_its_later_pause_are_deleted,
        a_registry_that_does_not_delete_is_reported_and_blocks_nothing,
    ],
}

const READ: &str = "cat /work/file /tmp/file";

/// A controller that can take snapshots, and a sandbox `agents` with a file in its root filesystem and one in a volume.
struct Prepared {
    env: TestEnv,
    for_jobs: TestEnv,
    snapshots: SnapshotRegistry,
    _controller: Process,
}

impl Prepared {
    async fn start(env: &TestEnv) -> Result<Self> {
        let for_jobs = TestEnv::create(env.cluster.clone(), env.binaries.clone()).await?;
        let snapshots = SnapshotRegistry::new(&for_jobs).await?;
        let flag = format!("--commit-job-namespace={}", for_jobs.namespace);
        let _controller = snapshots.start_controller(env, &[&flag]).await?;
        let mut source = sandbox(1);
        let pod = &mut source["spec"]["template"]["spec"];
        pod["volumes"] = json!([{"name": "work", "emptyDir": {}}]);
        pod["containers"][0]["volumeMounts"] = json!([{"name": "work", "mountPath": "/work"}]);
        env.api(SANDBOX).create("agents", source).await?;
        env.api(SANDBOX).until_is("agents", "AllReady").await?;
        env.exec(
            "agents-0",
            "c",
            "printf pre >/work/file; echo pared >/tmp/file",
        )
        .await?;
        Ok(Self {
            env: env.clone(),
            for_jobs,
            snapshots,
            _controller,
        })
    }

    /// The number of images, without the empty one by which the committer finds out whether the repository is public.
    fn image_count(&self) -> usize {
        self.snapshots
            .registry
            .manifest_count(&format!("saved/{}", self.env.namespace))
            - 1
    }

    /// Waits until the controller has no images left to delete.
    async fn until_cleaned_up(&self) -> Result<()> {
        self.env
            .api(SNAPSHOT)
            .until_all("there are none", <[_]>::is_empty)
            .await?;
        let is_record = |it: &Value| it.name().starts_with("snapshot-images-");
        let records = self.for_jobs.api(CONFIG_MAP);
        records
            .until_all("no images are recorded", |all| !all.iter().any(is_record))
            .await
            .map(drop)
    }
}

async fn ten_forks_have_the_files_and_leave_no_image_behind(env: TestEnv) -> Result<()> {
    let prepared = Prepared::start(&env).await?;
    assert_contains(
        &run_failing(&env, "fork agents agents").await?,
        "already exists",
    );
    assert_contains(
        &run_ok(&env, "fork agents forks --replicas 10 --wait").await?,
        "10 of 10 pods",
    );
    env.exec("forks-3", "c", "echo changed >>/tmp/file").await?;
    for index in 0..10 {
        let expected = if index == 3 {
            "prepared\nchanged"
        } else {
            "prepared"
        };
        assert_eq!(
            env.exec(&format!("forks-{index}"), "c", READ).await?,
            expected
        );
    }
    assert_eq!(prepared.image_count(), 2);

    // A template that names the image keeps it too, and so does a pod that belongs to no sandbox.
    let image = env
        .api(POD)
        .get("forks-0")
        .await?
        .at("/spec/containers/0/image")
        .clone();
    let mut by_hand = idle_pod();
    by_hand["spec"]["containers"][0]["image"] = image;
    env.api(POD).create("plain", by_hand.clone()).await?;
    env.api(SANDBOX)
        .create("by-hand", spec(json!({"template": by_hand})))
        .await?;
    env.api(SANDBOX).until_is("by-hand", "AllReady").await?;
    let mut jobs = prepared.for_jobs.api(JOB).history().await?;
    for name in ["agents", "forks"] {
        env.api(SANDBOX).delete(name).await?;
    }
    env.api(SNAPSHOT)
        .until_all("there are none", <[_]>::is_empty)
        .await?;
    env.api(POD)
        .until_all("two are left", |pods| names(pods) == ["by-hand-0", "plain"])
        .await?;
    env.api(SANDBOX).delete("by-hand").await?;
    env.api(POD)
        .until_all("one is left", |pods| names(pods) == ["plain"])
        .await?;
    let is_deletion = |job: &Value| job.name().ends_with("-delete");
    assert!(
        !prepared
            .for_jobs
            .api(JOB)
            .all()
            .await?
            .iter()
            .any(is_deletion)
            && prepared.image_count() == 2
    );

    env.api(POD).delete("plain").await?;
    jobs.until("the deletion starts", |all| all.iter().any(is_deletion))
        .await?;
    prepared.until_cleaned_up().await?;
    assert_eq!(prepared.image_count(), 0);
    prepared.for_jobs.remove().await
}

async fn a_pool_keeps_forks_warm_and_its_snapshot_outlives_the_source(env: TestEnv) -> Result<()> {
    let prepared = Prepared::start(&env).await?;
    let mut example = manifests::read(&root().join("examples/sandbox-fork.yaml"))?;
    example[0]["spec"]["deletionPolicy"] = json!("Retain");
    env.apply(example).await?;
    let attempt = env.api(SANDBOX).until_is("attempt", "AllReady").await?;
    assert_eq!(
        env.exec(&allocated_pods(&attempt)[0], "c", READ).await?,
        "prepared"
    );

    env.api(SANDBOX).delete("agents").await?;
    env.api(POD).until_gone("agents-0").await?;
    env.api(SNAPSHOT).delete("prepared").await?;
    assert_contains(
        &env.until_event("prepared", "SnapshotInUse").await?,
        "Pool prepared",
    );
    // The pool has two idle pods, so the third is new.
    let later = create_ready_sandbox(
        &env,
        "later",
        spec(json!({"poolRef": "prepared", "replicas": 3})),
    )
    .await?;
    for pod in later {
        assert_eq!(env.exec(&pod, "c", READ).await?, "prepared");
    }

    for (kind, name) in [(SANDBOX, "attempt"), (SANDBOX, "later"), (POOL, "prepared")] {
        env.api(kind).delete(name).await?;
    }
    prepared.until_cleaned_up().await?;
    assert_eq!(prepared.image_count(), 2);
    prepared.for_jobs.remove().await
}

async fn a_registry_that_does_not_delete_is_reported_and_blocks_nothing(
    env: TestEnv,
) -> Result<()> {
    let prepared = Prepared::start(&env).await?;
    env.api(SNAPSHOT)
        .create("n", spec(json!({"sandboxName": "agents"})))
        .await?;
    env.api(SNAPSHOT).until_is("n", "Ready").await?;
    let secrets = prepared.for_jobs.api(SECRET);
    secrets
        .patch(
            "push",
            json!({"stringData": {".dockerconfigjson": r#"{"auths": {}}"#}}),
        )
        .await?;
    env.api(SNAPSHOT).delete("n").await?;
    env.api(SNAPSHOT).until_gone("n").await?;
    let warning = prepared
        .for_jobs
        .api(EVENT)
        .until_any("a warning", |it| it["reason"] == "ImagesNotDeleted")
        .await?;
    assert_contains(
        warning.text("/message"),
        &format!("SandboxSnapshot {}/n", env.namespace),
    );
    assert_contains(
        warning.text("/message"),
        &prepared.snapshots.registry.address(),
    );
    assert_eq!(prepared.image_count(), 1);

    // Without the note of the failure, the next attempt starts at once.
    secrets
        .patch(
            "push",
            json!({"stringData": {".dockerconfigjson": prepared.snapshots.registry.pull_secret()}}),
        )
        .await?;
    let jobs = prepared.for_jobs.api(JOB);
    jobs.until_all("the failed one is gone", |all| {
        all.iter().all(|it| !it.name().ends_with("-delete"))
    })
    .await?;
    let forget = json!({"metadata": {"annotations": {"drover.dev/deletion-failed": null}}});
    prepared
        .for_jobs
        .api(CONFIG_MAP)
        .patch(warning.text("/involvedObject/name"), forget)
        .await?;
    poll("the image to be deleted", || async {
        Ok((prepared.image_count() == 0).then_some(()))
    })
    .await?;
    prepared.until_cleaned_up().await?;
    prepared.for_jobs.remove().await
}

async fn a_paused_sandbox_is_forked_and_only_the_images_of_its_later_pause_are_deleted(
    env: TestEnv,
) -> Result<()> {
    let prepared = Prepared::start(&env).await?;
    let sandboxes = env.api(SANDBOX);
    let set_idle_policy = async |policy: Value| {
        sandboxes
            .patch("agents", spec(json!({"idlePolicy": policy})))
            .await
    };
    set_idle_policy(json!({"pauseAfterSeconds": 1})).await?;
    sandboxes.until_is("agents", "Paused").await?;
    // A fork that is refused does not keep the snapshot of the pause.
    sandboxes
        .create(
            "refused",
            spec(json!({"snapshotRef": {"name": "agents-pause"}})),
        )
        .await?;
    sandboxes.until_is("refused", "Stalled").await?;
    run_ok(&env, "fork agents copy --wait").await?;
    assert_eq!(env.exec("copy-0", "c", READ).await?, "prepared");
    sandboxes.delete("copy").await?;

    env.api(SNAPSHOT)
        .create(
            "kept",
            spec(json!({"sandboxName": "agents", "deletionPolicy": "Retain"})),
        )
        .await?;
    env.api(SNAPSHOT).until_is("kept", "Ready").await?;
    env.api(SNAPSHOT).delete("kept").await?;
    env.api(SNAPSHOT).until_gone("kept").await?;
    assert_eq!(
        run_ok(&env, &format!("exec agents -c c -- {READ}")).await?,
        "prepared\n"
    );
    let is_paused_again =
        |it: &Value| it.is("Paused") && it.at("/status/idle/activeAt").is_string();
    let paused = sandboxes
        .until("agents", "is paused again", is_paused_again)
        .await?;
    assert_eq!(
        (
            prepared.image_count(),
            paused.at("/spec/template/spec/containers/0/image")
        ),
        (4, &json!(NEW))
    );

    for name in ["agents", "refused"] {
        sandboxes.delete(name).await?;
    }
    prepared.until_cleaned_up().await?;
    assert_eq!(prepared.image_count(), 2);
    prepared.for_jobs.remove().await
}
