//! Tests that a pause saves the user's files or leaves the pod running, and that no later edit
//! discards the files.
//!
//! A sandbox is a BatchSandbox, OpenSandbox's resource for a group of isolated pods. A pause takes
//! a snapshot of the sandbox's pod and deletes the pod, and a resume starts a new pod from the
//! snapshot. For a snapshot, a Job runs the committer, a program that freezes (suspends) the pod's
//! containers, pushes their files as images and thaws (resumes) them.

use anyhow::Result;
use drover_cluster::images::NEW;
use drover_e2e::{
    Binary::Sandbox, Json, Process, TestEnv, admission, cases, fixtures::*, kinds::*, manifests,
    sandboxes::*,
};
use kube::api::DeleteParams;
use serde_json::{Value, json};

use crate::{
    pause::{Action, SnapshotRegistry},
    pool::{annotations_patch, create_ready_sandbox},
    sandbox_files::until_warning,
};

cases! {
    LocalKubelet: [
        a_crash_during_a_pause_either_fails_the_pause_or_loses_no_file,
        no_process_runs_once_a_sandbox_is_paused,
        a_lost_pod_is_recreated_from_the_snapshot_after_the_manifest_is_reapplied,
    ],
    OwnControlPlane: [
        a_new_expiry_time_does_not_retry_a_failed_pause,
        a_deleted_snapshot_is_kept_while_its_sandbox_is_paused,
        a_recreated_sandbox_adopts_the_snapshot_of_its_pause,
        a_resumed_pod_keeps_the_pull_secrets_of_its_service_account,
        a_pool_pod_resumes_without_the_fields_that_others_injected,
        a_sandbox_that_could_not_resume_is_not_paused,
    ],
}

/// Starts a controller for a simulated node, on which the committer's pod exits with 0 at once.
async fn start_simulated(env: &TestEnv, more: &[&str]) -> Result<Process> {
    manifests::install_all_crds(&env.cluster.client()).await?;
    env.start_with(
        Sandbox,
        &[&["--snapshot-registry=saved.test"], more].concat(),
    )
    .await
}

/// Sets `spec.pause`, and returns the sandbox once its status has the result.
async fn request(env: &TestEnv, name: &str, action: Action) -> Result<Value> {
    let pause = action == Action::Pause;
    let patched = env
        .api(SANDBOX)
        .patch(name, spec(json!({"pause": pause})))
        .await?;
    let has_result = |s: &Value| {
        s.at("/status/pauseObservedGeneration").as_i64()
            >= patched.at("/metadata/generation").as_i64()
            && !["Pausing", "Resuming"].contains(&s.text("/status/phase"))
    };
    env.api(SANDBOX)
        .until(name, "reports the result", has_result)
        .await
}

async fn a_crash_during_a_pause_either_fails_the_pause_or_loses_no_file(
    env: TestEnv,
) -> Result<()> {
    let snapshots = SnapshotRegistry::new(&env).await?;
    let _controller = snapshots.start_controller(&env, &[]).await?;
    // The trigger file is in memory, so that a snapshot never contains it.
    let template = pod_running("until rm /dev/shm/die 2>&-; do usleep 50000; done; exit 1");
    for (name, delay) in [("a", "0"), ("b", "0.1"), ("c", "1")] {
        let pod = format!("{name}-0");
        create_ready_sandbox(&env, name, spec(json!({"template": template}))).await?;
        env.exec(
            &pod,
            "c",
            &format!("echo precious >/file; (sleep {delay}; touch /dev/shm/die) >/dev/null 2>&1 &"),
        )
        .await?;
        let result = request(&env, name, Action::Pause).await?;
        if result.is("Paused") {
            // In this case the container was frozen before it crashed.
            request(&env, name, Action::Resume).await?;
            assert_eq!(env.exec(&pod, "c", "cat /file").await?, "precious");
        } else {
            assert!(result.is("PauseFailed"), "{result}");
            until_warning(&env, name, "ContainerRestarted").await?;
        }
    }
    Ok(())
}

async fn no_process_runs_once_a_sandbox_is_paused(env: TestEnv) -> Result<()> {
    let snapshots = SnapshotRegistry::new(&env).await?;
    let _controller = snapshots.start_controller(&env, &[]).await?;
    // The script ignores SIGTERM, and writes a counter both to a file that is saved and to a file
    // on the node.
    let mut template = pod_running(
        "[ -e /saved ] && sleep inf; while :; do echo >>/saved; echo >>/node/$HOSTNAME; usleep 20000; done",
    );
    template["spec"]["terminationGracePeriodSeconds"] = json!(300);
    let on_node =
        json!({"path": env.cluster.directory().join(&env.namespace), "type": "DirectoryOrCreate"});
    template["spec"]["volumes"] = json!([{"name": "node", "hostPath": on_node}]);
    template["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "node", "mountPath": "/node"}]);
    env.api(POOL)
        .create(
            POOL_NAME,
            with_spec(pool(0, 1, "Delete"), json!({"template": template})),
        )
        .await?;

    for (name, sandbox) in [
        ("own", spec(json!({"template": template}))),
        ("pooled", pooled_sandbox(1)),
    ] {
        let pod = create_ready_sandbox(&env, name, sandbox)
            .await?
            .pop()
            .unwrap_or(format!("{name}-0"));
        let paused = request(&env, name, Action::Pause).await?;
        assert!(paused.is("Paused") && !paused.is("PodReplaced"), "{paused}");
        if let Ok(left) = env.api(POD).get(&pod).await {
            assert!(
                left.at("/status/containerStatuses/0/state/running")
                    .is_null(),
                "{left}"
            );
        }
        request(&env, name, Action::Resume).await?;
        let count = format!("echo $(($(wc -l </saved) - $(wc -l </node/{pod}))); rm /node/{pod}");
        let unsaved = env.exec(&format!("{name}-0"), "c", &count).await?;
        // The freeze may fall between the two writes.
        assert!(["0", "1"].contains(&&*unsaved), "{unsaved}");
        env.api(SANDBOX).delete(name).await?;
        env.api(POD)
            .delete_with(
                &format!("{name}-0"),
                &DeleteParams::default().grace_period(1),
            )
            .await?;
    }
    Ok(())
}

async fn a_lost_pod_is_recreated_from_the_snapshot_after_the_manifest_is_reapplied(
    env: TestEnv,
) -> Result<()> {
    let snapshots = SnapshotRegistry::new(&env).await?;
    let _controller = snapshots.start_controller(&env, &[]).await?;
    create_ready_sandbox(&env, "s", sandbox(1)).await?;
    env.exec("s-0", "c", "echo v1 >/file").await?;
    request(&env, "s", Action::Pause).await?;
    assert!(!request(&env, "s", Action::Resume).await?.is("PodReplaced"));
    env.api(SNAPSHOT).until_gone("s-pause").await?;

    let lose_the_pod = async |count: usize| {
        env.api(SANDBOX).until_is("s", "AllReady").await?;
        env.exec("s-0", "c", "echo v2 >/file").await?;
        env.api(POD).delete("s-0").await?;
        let counts = format!("pods lost with their files: {count};");
        let is_replaced = |s: &Value| {
            s.is("AllReady")
                && s.condition("PodReplaced")
                    .text("/message")
                    .starts_with(&counts)
        };
        let replaced = env
            .api(SANDBOX)
            .until("s", "has a new pod", is_replaced)
            .await?;
        let is_from_snapshot = replaced
            .condition("PodReplaced")
            .text("/message")
            .contains("went back to the snapshot of 20");
        anyhow::Ok((
            is_from_snapshot,
            env.exec("s-0", "c", "cat /file 2>&-").await?,
        ))
    };
    // The first edit is what `kubectl apply` sends, and the second is what `kubectl replace` sends.
    env.api(SANDBOX)
        .patch("s", with_spec(sandbox(1), json!({"pause": null})))
        .await?;
    assert_eq!(lose_the_pod(1).await?, (true, "v1".into()));
    assert!(
        until_warning(&env, "s", "PodLost")
            .await?
            .contains("went back to the snapshot")
    );
    env.api(SANDBOX)
        .patch("s", annotations_patch(Value::Null))
        .await?;
    env.api(SANDBOX)
        .until("s", "has its restore annotation again", |s| {
            !s.annotation("drover.dev/restore").is_empty()
        })
        .await?;
    assert_eq!(lose_the_pod(1).await?, (true, "v1".into()));

    env.api(SANDBOX)
        .patch("s", annotations_patch(json!({"drover.dev/restore": "{}"})))
        .await?;
    assert_eq!(lose_the_pod(2).await?, (false, String::new()));
    Ok(())
}

async fn a_new_expiry_time_does_not_retry_a_failed_pause(env: TestEnv) -> Result<()> {
    let mut controller =
        start_simulated(&env, &["--image-committer-image=committer:failing"]).await?;
    create_ready_sandbox(&env, "s", sandbox(1)).await?;
    assert!(request(&env, "s", Action::Pause).await?.is("PauseFailed"));
    controller.stop().await?;

    // From here on a pause would succeed. The controller sees the first two changes of `expireTime`
    // as one edit.
    let extend_expiry = async |year: i32| {
        env.api(SANDBOX)
            .patch(
                "s",
                spec(json!({"expireTime": format!("{year}-01-01T00:00:00Z")})),
            )
            .await
    };
    extend_expiry(2997).await?;
    extend_expiry(2998).await?;
    let mut controller = start_simulated(&env, &[]).await?;
    assert_eq!(
        request(&env, "s", Action::Pause)
            .await?
            .text("/status/phase"),
        "Succeed"
    );
    extend_expiry(2999).await?;
    assert_eq!(
        request(&env, "s", Action::Pause)
            .await?
            .text("/status/phase"),
        "Succeed"
    );

    // OpenSandbox's server retries a pause in this way.
    controller.stop().await?;
    env.api(SANDBOX)
        .patch("s", spec(json!({"pause": null})))
        .await?;
    env.api(SANDBOX)
        .patch("s", spec(json!({"pause": true})))
        .await?;
    let _controller = start_simulated(&env, &[]).await?;
    assert!(request(&env, "s", Action::Pause).await?.is("Paused"));
    Ok(())
}

async fn a_deleted_snapshot_is_kept_while_its_sandbox_is_paused(env: TestEnv) -> Result<()> {
    let _controller = start_simulated(&env, &[]).await?;
    for name in ["resumed", "deleted"] {
        create_ready_sandbox(&env, name, sandbox(1)).await?;
        request(&env, name, Action::Pause).await?;
        let snapshot = format!("{name}-pause");
        env.api(SNAPSHOT).delete(&snapshot).await?;
        until_warning(&env, &snapshot, "SnapshotInUse").await?;
        if name == "resumed" {
            assert!(request(&env, name, Action::Resume).await?.is("AllReady"));
            assert!(
                env.api(POD)
                    .get("resumed-0")
                    .await?
                    .text("/spec/containers/0/image")
                    .starts_with("saved.test/")
            );
        } else {
            env.api(SANDBOX).delete(name).await?;
        }
        env.api(SNAPSHOT).until_gone(&snapshot).await?;
    }
    Ok(())
}

async fn a_recreated_sandbox_adopts_the_snapshot_of_its_pause(env: TestEnv) -> Result<()> {
    let _controller = start_simulated(&env, &[]).await?;
    env.api(POOL)
        .create(POOL_NAME, pool(1, 3, "Delete"))
        .await?;
    for (name, sandbox) in [("own", sandbox(1)), ("pooled", pooled_sandbox(1))] {
        create_ready_sandbox(&env, name, sandbox.clone()).await?;
        request(&env, name, Action::Pause).await?;
        env.orphan(SANDBOX, name, SNAPSHOT).await?;
        let is_orphaned = |snapshot: &Value| snapshot.list("/metadata/ownerReferences").is_empty();
        env.api(SNAPSHOT)
            .until(&format!("{name}-pause"), "has no owner", is_orphaned)
            .await?;

        env.api(SANDBOX).create(name, sandbox).await?;
        let again = env
            .api(SANDBOX)
            .until(name, "is Paused or AllReady", |s| {
                s.is("Paused") || s.is("AllReady")
            })
            .await?;
        assert!(
            again.is("Paused") && request(&env, name, Action::Resume).await?.is("AllReady"),
            "{again}"
        );
        assert!(
            env.api(POD)
                .get(&format!("{name}-0"))
                .await?
                .text("/spec/containers/0/image")
                .starts_with("saved.test/")
        );
    }
    Ok(())
}

async fn a_resumed_pod_keeps_the_pull_secrets_of_its_service_account(env: TestEnv) -> Result<()> {
    let _controller = start_simulated(&env, &["--resume-pull-secret=saved"]).await?;
    env.api(SERVICE_ACCOUNT)
        .create("agent", json!({"imagePullSecrets": [{"name": "own"}]}))
        .await?;
    let template =
        json!({"template": with_spec(idle_pod(), json!({"serviceAccountName": "agent"}))});
    env.api(POOL)
        .create(POOL_NAME, with_spec(pool(0, 1, "Delete"), template.clone()))
        .await?;
    for (name, sandbox) in [("own", spec(template)), ("pooled", pooled_sandbox(1))] {
        create_ready_sandbox(&env, name, sandbox).await?;
        request(&env, name, Action::Pause).await?;
        request(&env, name, Action::Resume).await?;
        let pod = env.api(POD).get(&format!("{name}-0")).await?;
        assert_eq!(
            *pod.at("/spec/imagePullSecrets"),
            json!([{"name": "own"}, {"name": "saved"}])
        );
    }
    Ok(())
}

async fn a_pool_pod_resumes_without_the_fields_that_others_injected(env: TestEnv) -> Result<()> {
    const ENI: &str = "vpc.amazonaws.com/pod-eni";
    let _controller = start_simulated(&env, &[]).await?;
    let inject = |pod: &mut Value| {
        if pod.label("app") == "mine" {
            pod["spec"]["containers"]
                .as_array_mut()
                .unwrap()
                .push(container("proxy", NEW, IDLE_SCRIPT));
        }
    };
    let _webhook = admission::Webhook::start(&env, &["CREATE"], &["pods"], inject).await?;
    let has_eni =
        format!("has(object.metadata.annotations) && '{ENI}' in object.metadata.annotations");
    admission::refuse(
        &env,
        "CREATE",
        &has_eni,
        "only the network plugin sets this",
    )
    .await?;
    let mut template = idle_pod();
    template["metadata"] = json!({"labels": {"app": "mine"}, "annotations": {"own": "1"}});
    env.api(POOL)
        .create(
            POOL_NAME,
            with_spec(pool(0, 2, "Delete"), json!({"template": template})),
        )
        .await?;
    for name in ["unchanged", "edited"] {
        let pod = create_ready_sandbox(&env, name, pooled_sandbox(1))
            .await?
            .remove(0);
        env.api(POD)
            .patch(&pod, annotations_patch(json!({ENI: "[]"})))
            .await?;
    }

    for name in ["unchanged", "edited"] {
        if name == "edited" {
            env.api(POOL)
                .patch(
                    POOL_NAME,
                    spec(json!({"template": pod_running("sleep inf # another program")})),
                )
                .await?;
        }
        assert!(request(&env, name, Action::Pause).await?.is("Paused"));
        assert_eq!(
            env.api(SNAPSHOT)
                .get(&format!("{name}-pause"))
                .await?
                .list("/status/containers")
                .len(),
            1
        );
        env.api(SANDBOX)
            .patch(name, spec(json!({"pause": false})))
            .await?;
        env.api(SANDBOX).until_is(name, "AllReady").await?;
        let pod = env.api(POD).get(&format!("{name}-0")).await?;
        assert_eq!(
            (
                pod.annotation("own"),
                pod.text("/spec/containers/0/command/2")
            ),
            ("1", IDLE_SCRIPT)
        );
        assert_eq!(pod.list("/spec/containers").len(), 2);
    }
    Ok(())
}

async fn a_sandbox_that_could_not_resume_is_not_paused(env: TestEnv) -> Result<()> {
    let _controller = start_simulated(&env, &[]).await?;
    env.api(POOL)
        .create(POOL_NAME, pool(0, 1, "Delete"))
        .await?;
    let is_saved = "object.spec.containers[0].image.startsWith('saved.test/')";
    admission::refuse(&env, "CREATE", is_saved, "this registry is not allowed").await?;
    for (name, sandbox) in [("own", sandbox(1)), ("pooled", pooled_sandbox(1))] {
        create_ready_sandbox(&env, name, sandbox).await?;
        let before = endpoints(&env.api(SANDBOX).get(name).await?);
        let refused = request(&env, name, Action::Pause).await?;
        let failure = refused.condition("PauseFailed");
        assert!(
            failure["reason"] == "NotResumable" && failure.text("/message").contains("not allowed"),
            "{refused}"
        );
        assert_eq!(
            (refused.text("/status/phase"), endpoints(&refused)),
            ("Succeed", before)
        );
        env.api(SNAPSHOT)
            .until_gone(&format!("{name}-pause"))
            .await?;
    }
    Ok(())
}
