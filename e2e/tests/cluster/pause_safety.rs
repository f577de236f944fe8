//! Tests that a pause saves the user's files or leaves the pod running, and that no later edit
//! discards the files.

use anyhow::Result;
use drover_cluster::images::NEW;
use drover_e2e::{
    Binary::Sandbox, Json, Lab, Process, admission, cases, fixtures::*, kinds::*, manifests,
    sandboxes::*,
};
use kube::api::DeleteParams;
use serde_json::{Value, json};

use crate::{
    pause::SnapshotRegistry,
    pool::{annotations, take},
    sandbox_files::until_warning,
};

cases! {
    LocalKubelet: [
        a_crash_at_the_moment_of_a_pause_is_never_saved_as_whole,
        nothing_runs_once_it_is_paused,
        a_lost_pod_goes_back_to_the_snapshot_whatever_the_manifest_says,
    ],
    OwnControlPlane: [
        a_renewal_does_not_retry_a_failed_pause,
        a_paused_sandboxs_snapshot_outlives_its_deletion,
        a_recreated_sandbox_adopts_the_snapshot_of_its_pause,
        a_resumed_pod_keeps_the_pull_secrets_of_its_service_account,
        a_pool_pod_resumes_without_what_was_added_to_it,
        a_sandbox_that_could_not_resume_is_not_paused,
    ],
}

/// On a simulated node, a commit Job's pod exits with 0 at once.
async fn start_simulated(lab: &Lab, more: &[&str]) -> Result<Process> {
    manifests::install_all_crds(&lab.cluster.client()).await?;
    lab.start_with(
        Sandbox,
        &[&["--snapshot-registry=saved.test"], more].concat(),
    )
    .await
}

/// Sets `spec.pause`, and returns the sandbox once its status has the result.
async fn ask(lab: &Lab, name: &str, pause: bool) -> Result<Value> {
    let asked = lab
        .of(SANDBOX)
        .patch(name, spec(json!({"pause": pause})))
        .await?;
    let is_answered = |s: &Value| {
        s.at("/status/pauseObservedGeneration").as_i64()
            >= asked.at("/metadata/generation").as_i64()
            && !["Pausing", "Resuming"].contains(&s.text("/status/phase"))
    };
    lab.of(SANDBOX)
        .until(name, "has answered", is_answered)
        .await
}

async fn a_crash_at_the_moment_of_a_pause_is_never_saved_as_whole(lab: Lab) -> Result<()> {
    let snapshots = SnapshotRegistry::new(&lab).await?;
    let _controller = snapshots.controller(&lab, &[]).await?;
    // The trigger file is in memory, so that a snapshot never contains it.
    let template = running("until rm /dev/shm/die 2>&-; do usleep 50000; done; exit 1");
    for (name, delay) in [("a", "0"), ("b", "0.1"), ("c", "1")] {
        let pod = format!("{name}-0");
        take(&lab, name, spec(json!({"template": template}))).await?;
        lab.exec(
            &pod,
            "c",
            &format!("echo precious >/file; (sleep {delay}; touch /dev/shm/die) >/dev/null 2>&1 &"),
        )
        .await?;
        let answered = ask(&lab, name, true).await?;
        if answered.is("Paused") {
            // In this case the container was frozen before it crashed.
            ask(&lab, name, false).await?;
            assert_eq!(lab.exec(&pod, "c", "cat /file").await?, "precious");
        } else {
            assert!(answered.is("PauseFailed"), "{answered}");
            until_warning(&lab, name, "ContainerRestarted").await?;
        }
    }
    Ok(())
}

async fn nothing_runs_once_it_is_paused(lab: Lab) -> Result<()> {
    let snapshots = SnapshotRegistry::new(&lab).await?;
    let _controller = snapshots.controller(&lab, &[]).await?;
    // The script ignores SIGTERM, and writes a counter both to a file that is saved and to a file
    // on the node.
    let mut template = running(
        "[ -e /saved ] && sleep inf; while :; do echo >>/saved; echo >>/node/$HOSTNAME; usleep 20000; done",
    );
    template["spec"]["terminationGracePeriodSeconds"] = json!(300);
    let on_node =
        json!({"path": lab.cluster.directory().join(&lab.namespace), "type": "DirectoryOrCreate"});
    template["spec"]["volumes"] = json!([{"name": "node", "hostPath": on_node}]);
    template["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "node", "mountPath": "/node"}]);
    lab.of(POOL)
        .create(
            POOL_NAME,
            with(pool(0, 1, "Delete"), json!({"template": template})),
        )
        .await?;

    for (name, sandbox) in [
        ("own", spec(json!({"template": template}))),
        ("pooled", pooled(1)),
    ] {
        let pod = take(&lab, name, sandbox)
            .await?
            .pop()
            .unwrap_or(format!("{name}-0"));
        let paused = ask(&lab, name, true).await?;
        assert!(paused.is("Paused") && !paused.is("PodReplaced"), "{paused}");
        if let Ok(left) = lab.of(POD).get(&pod).await {
            assert!(
                left.at("/status/containerStatuses/0/state/running")
                    .is_null(),
                "{left}"
            );
        }
        ask(&lab, name, false).await?;
        let count = format!("echo $(($(wc -l </saved) - $(wc -l </node/{pod}))); rm /node/{pod}");
        let unsaved = lab.exec(&format!("{name}-0"), "c", &count).await?;
        // The freeze may fall between the two writes.
        assert!(["0", "1"].contains(&&*unsaved), "{unsaved}");
        lab.of(SANDBOX).delete(name).await?;
        lab.of(POD)
            .delete_with(
                &format!("{name}-0"),
                &DeleteParams::default().grace_period(1),
            )
            .await?;
    }
    Ok(())
}

async fn a_lost_pod_goes_back_to_the_snapshot_whatever_the_manifest_says(lab: Lab) -> Result<()> {
    let snapshots = SnapshotRegistry::new(&lab).await?;
    let _controller = snapshots.controller(&lab, &[]).await?;
    take(&lab, "s", sandbox(1)).await?;
    lab.exec("s-0", "c", "echo v1 >/file").await?;
    ask(&lab, "s", true).await?;
    assert!(!ask(&lab, "s", false).await?.is("PodReplaced"));
    lab.of(SNAPSHOT).until_gone("s-pause").await?;

    let lose_the_pod = async |count: usize| {
        lab.of(SANDBOX).until_is("s", "AllReady").await?;
        lab.exec("s-0", "c", "echo v2 >/file").await?;
        lab.of(POD).delete("s-0").await?;
        let counts = format!("pods lost with their files: {count};");
        let is_replaced = |s: &Value| {
            s.is("AllReady")
                && s.condition("PodReplaced")
                    .text("/message")
                    .starts_with(&counts)
        };
        let replaced = lab
            .of(SANDBOX)
            .until("s", "has a new pod", is_replaced)
            .await?;
        let has_gone_back = replaced
            .condition("PodReplaced")
            .text("/message")
            .contains("went back to the snapshot of 20");
        anyhow::Ok((has_gone_back, lab.exec("s-0", "c", "cat /file 2>&-").await?))
    };
    // The first edit is what `kubectl apply` sends, and the second is what `kubectl replace` sends.
    lab.of(SANDBOX)
        .patch("s", with(sandbox(1), json!({"pause": null})))
        .await?;
    assert_eq!(lose_the_pod(1).await?, (true, "v1".into()));
    assert!(
        until_warning(&lab, "s", "PodLost")
            .await?
            .contains("went back to the snapshot")
    );
    lab.of(SANDBOX).patch("s", annotations(Value::Null)).await?;
    lab.of(SANDBOX)
        .until("s", "knows its snapshot", |s| {
            !s.annotation("drover.dev/restore").is_empty()
        })
        .await?;
    assert_eq!(lose_the_pod(1).await?, (true, "v1".into()));

    lab.of(SANDBOX)
        .patch("s", annotations(json!({"drover.dev/restore": "{}"})))
        .await?;
    assert_eq!(lose_the_pod(2).await?, (false, String::new()));
    Ok(())
}

async fn a_renewal_does_not_retry_a_failed_pause(lab: Lab) -> Result<()> {
    let mut controller =
        start_simulated(&lab, &["--image-committer-image=committer:failing"]).await?;
    take(&lab, "s", sandbox(1)).await?;
    assert!(ask(&lab, "s", true).await?.is("PauseFailed"));
    controller.stop().await?;

    // From here on a pause would succeed. The controller sees the first two renewals as one edit.
    let renew = async |year: i32| {
        lab.of(SANDBOX)
            .patch(
                "s",
                spec(json!({"expireTime": format!("{year}-01-01T00:00:00Z")})),
            )
            .await
    };
    renew(2997).await?;
    renew(2998).await?;
    let mut controller = start_simulated(&lab, &[]).await?;
    assert_eq!(ask(&lab, "s", true).await?.text("/status/phase"), "Succeed");
    renew(2999).await?;
    assert_eq!(ask(&lab, "s", true).await?.text("/status/phase"), "Succeed");

    // OpenSandbox's server retries a pause in this way.
    controller.stop().await?;
    lab.of(SANDBOX)
        .patch("s", spec(json!({"pause": null})))
        .await?;
    lab.of(SANDBOX)
        .patch("s", spec(json!({"pause": true})))
        .await?;
    let _controller = start_simulated(&lab, &[]).await?;
    assert!(ask(&lab, "s", true).await?.is("Paused"));
    Ok(())
}

async fn a_paused_sandboxs_snapshot_outlives_its_deletion(lab: Lab) -> Result<()> {
    let _controller = start_simulated(&lab, &[]).await?;
    for name in ["resumed", "deleted"] {
        take(&lab, name, sandbox(1)).await?;
        ask(&lab, name, true).await?;
        let snapshot = format!("{name}-pause");
        lab.of(SNAPSHOT).delete(&snapshot).await?;
        until_warning(&lab, &snapshot, "SnapshotInUse").await?;
        if name == "resumed" {
            assert!(ask(&lab, name, false).await?.is("AllReady"));
            assert!(
                lab.of(POD)
                    .get("resumed-0")
                    .await?
                    .text("/spec/containers/0/image")
                    .starts_with("saved.test/")
            );
        } else {
            lab.of(SANDBOX).delete(name).await?;
        }
        lab.of(SNAPSHOT).until_gone(&snapshot).await?;
    }
    Ok(())
}

async fn a_recreated_sandbox_adopts_the_snapshot_of_its_pause(lab: Lab) -> Result<()> {
    let _controller = start_simulated(&lab, &[]).await?;
    lab.of(POOL).create(POOL_NAME, pool(1, 3, "Delete")).await?;
    for (name, sandbox) in [("own", sandbox(1)), ("pooled", pooled(1))] {
        take(&lab, name, sandbox.clone()).await?;
        ask(&lab, name, true).await?;
        lab.orphan(SANDBOX, name, SNAPSHOT).await?;
        let is_orphaned = |snapshot: &Value| snapshot.list("/metadata/ownerReferences").is_empty();
        lab.of(SNAPSHOT)
            .until(&format!("{name}-pause"), "has no owner", is_orphaned)
            .await?;

        lab.of(SANDBOX).create(name, sandbox).await?;
        let again = lab
            .of(SANDBOX)
            .until(name, "has settled", |s| s.is("Paused") || s.is("AllReady"))
            .await?;
        assert!(
            again.is("Paused") && ask(&lab, name, false).await?.is("AllReady"),
            "{again}"
        );
        assert!(
            lab.of(POD)
                .get(&format!("{name}-0"))
                .await?
                .text("/spec/containers/0/image")
                .starts_with("saved.test/")
        );
    }
    Ok(())
}

async fn a_resumed_pod_keeps_the_pull_secrets_of_its_service_account(lab: Lab) -> Result<()> {
    let _controller = start_simulated(&lab, &["--resume-pull-secret=saved"]).await?;
    lab.of(SERVICE_ACCOUNT)
        .create("agent", json!({"imagePullSecrets": [{"name": "own"}]}))
        .await?;
    let template = json!({"template": with(idle(), json!({"serviceAccountName": "agent"}))});
    lab.of(POOL)
        .create(POOL_NAME, with(pool(0, 1, "Delete"), template.clone()))
        .await?;
    for (name, sandbox) in [("own", spec(template)), ("pooled", pooled(1))] {
        take(&lab, name, sandbox).await?;
        ask(&lab, name, true).await?;
        ask(&lab, name, false).await?;
        let pod = lab.of(POD).get(&format!("{name}-0")).await?;
        assert_eq!(
            *pod.at("/spec/imagePullSecrets"),
            json!([{"name": "own"}, {"name": "saved"}])
        );
    }
    Ok(())
}

async fn a_pool_pod_resumes_without_what_was_added_to_it(lab: Lab) -> Result<()> {
    const ENI: &str = "vpc.amazonaws.com/pod-eni";
    let _controller = start_simulated(&lab, &[]).await?;
    let inject = |pod: &mut Value| {
        if pod.label("app") == "mine" {
            pod["spec"]["containers"]
                .as_array_mut()
                .unwrap()
                .push(container("proxy", NEW, IDLE));
        }
    };
    let _webhook = admission::Webhook::start(&lab, &["CREATE"], &["pods"], inject).await?;
    let has_eni =
        format!("has(object.metadata.annotations) && '{ENI}' in object.metadata.annotations");
    admission::refuse(
        &lab,
        "CREATE",
        &has_eni,
        "only the network plugin sets this",
    )
    .await?;
    let mut template = idle();
    template["metadata"] = json!({"labels": {"app": "mine"}, "annotations": {"own": "1"}});
    lab.of(POOL)
        .create(
            POOL_NAME,
            with(pool(0, 2, "Delete"), json!({"template": template})),
        )
        .await?;
    for name in ["unchanged", "edited"] {
        let pod = take(&lab, name, pooled(1)).await?.remove(0);
        lab.of(POD)
            .patch(&pod, annotations(json!({ENI: "[]"})))
            .await?;
    }

    for name in ["unchanged", "edited"] {
        if name == "edited" {
            lab.of(POOL)
                .patch(
                    POOL_NAME,
                    spec(json!({"template": running("sleep inf # another program")})),
                )
                .await?;
        }
        assert!(ask(&lab, name, true).await?.is("Paused"));
        assert_eq!(
            lab.of(SNAPSHOT)
                .get(&format!("{name}-pause"))
                .await?
                .list("/status/containers")
                .len(),
            1
        );
        lab.of(SANDBOX)
            .patch(name, spec(json!({"pause": false})))
            .await?;
        lab.of(SANDBOX).until_is(name, "AllReady").await?;
        let pod = lab.of(POD).get(&format!("{name}-0")).await?;
        assert_eq!(
            (
                pod.annotation("own"),
                pod.text("/spec/containers/0/command/2")
            ),
            ("1", IDLE)
        );
        assert_eq!(pod.list("/spec/containers").len(), 2);
    }
    Ok(())
}

async fn a_sandbox_that_could_not_resume_is_not_paused(lab: Lab) -> Result<()> {
    let _controller = start_simulated(&lab, &[]).await?;
    lab.of(POOL).create(POOL_NAME, pool(0, 1, "Delete")).await?;
    let is_saved = "object.spec.containers[0].image.startsWith('saved.test/')";
    admission::refuse(&lab, "CREATE", is_saved, "this registry is not allowed").await?;
    for (name, sandbox) in [("own", sandbox(1)), ("pooled", pooled(1))] {
        take(&lab, name, sandbox).await?;
        let before = endpoints(&lab.of(SANDBOX).get(name).await?);
        let refused = ask(&lab, name, true).await?;
        let failure = refused.condition("PauseFailed");
        assert!(
            failure["reason"] == "NotResumable" && failure.text("/message").contains("not allowed"),
            "{refused}"
        );
        assert_eq!(
            (refused.text("/status/phase"), endpoints(&refused)),
            ("Succeed", before)
        );
        lab.of(SNAPSHOT)
            .until_gone(&format!("{name}-pause"))
            .await?;
    }
    Ok(())
}
