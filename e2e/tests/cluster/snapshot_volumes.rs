//! Tests of `emptyDir` volumes across a pause and a resume, on a real node.
//!
//! A sandbox is a BatchSandbox, OpenSandbox's resource for a group of isolated pods. For a
//! snapshot, a Job runs the committer, a program that freezes (suspends) the pod's containers,
//! pushes their files as images and thaws (resumes) them.

use anyhow::Result;
use drover_cluster::images::NEW;
use drover_e2e::{Json, TestEnv, cases, fixtures::*, kinds::*, sandboxes::*};
use serde_json::{Value, json};

use crate::{
    committer::harness::ctr,
    pause::{SnapshotRegistry, pause, resume},
    pool::create_ready_sandbox,
    snapshot_freeze::{set_quota, start_with_registry},
    snapshot_job::set_pod_security_level,
};

cases! {
    LocalKubelet: [
        a_pool_pods_volumes_are_restored_with_their_file_owners,
        a_restricted_pods_volume_is_restored_once_after_its_init_container,
    ],
}

/// Returns a script that describes the files below `directory` completely, except for their access
/// times.
fn list_files_script(directory: &str) -> String {
    format!(
        "cd {directory}; find . -mindepth 1 | sort | xargs stat -c '%N %F %a %u:%g %h %Y'; find . -type f | sort | xargs md5sum"
    )
}

async fn a_pool_pods_volumes_are_restored_with_their_file_owners(env: TestEnv) -> Result<()> {
    let _registry_and_controller = start_with_registry(&env, &[]).await?;
    let mut template = idle_pod();
    template["spec"]["volumes"] = json!([
        {"name": "work", "emptyDir": {}},
        {"name": "parts", "emptyDir": {}},
        {"name": "unused", "emptyDir": {}},
        {"name": "memory", "emptyDir": {"medium": "Memory"}},
    ]);
    template["spec"]["containers"][0]["volumeMounts"] = json!([
        {"name": "work", "mountPath": "/v/work"},
        {"name": "parts", "mountPath": "/v/part", "subPath": "one"},
        {"name": "unused", "mountPath": "/unused"},
        {"name": "memory", "mountPath": "/memory"},
    ]);
    env.api(POOL)
        .create(
            POOL_NAME,
            with_spec(pool(0, 1, "Delete"), json!({"template": template})),
        )
        .await?;
    let mut pod = create_ready_sandbox(&env, "s", pooled_sandbox(1))
        .await?
        .remove(0);
    let edits = [
        "mkdir -p d/empty; head -c 300000 /dev/urandom >d/f; chown 12:34 d/f; chmod 4750 d/f; ln d/f hard; ln -s /etc soft
         mkfifo pipe; touch .wh.plain $(seq -s x 70); touch -d '2001-02-03 04:05:06' d/f d; chmod 500 d; echo part >../part/f",
        "rm hard; echo more >>d/f",
    ];
    let list = format!(
        "{}; {}",
        list_files_script("/v/work"),
        list_files_script("/v/part")
    );
    for edit in edits {
        let before = env
            .exec(
                &pod,
                "c",
                &format!("touch /memory/f; cd /v/work; {edit}; {list}"),
            )
            .await?;
        assert!(
            before.contains("12:34") && before.contains("/etc"),
            "{before}"
        );
        pause(&env, &pod).await?;
        assert_eq!(
            env.api(SNAPSHOT)
                .get("s-pause")
                .await?
                .list("/status/containers")
                .len(),
            1
        );
        resume(&env).await?;
        pod = "s-0".into();
        assert_eq!(env.exec(&pod, "c", &list).await?, before);
        assert_eq!(env.exec(&pod, "c", "ls /memory").await?, "");
    }
    Ok(())
}

async fn a_restricted_pods_volume_is_restored_once_after_its_init_container(
    jobs: TestEnv,
) -> Result<()> {
    let (snapshots, env) = (
        SnapshotRegistry::new(&jobs).await?,
        TestEnv::create(jobs.cluster.clone(), jobs.binaries.clone()).await?,
    );
    let _controller = snapshots
        .start_controller(&env, &["--commit-job-namespace", &jobs.namespace])
        .await?;
    set_pod_security_level(&env, "restricted").await?;
    let amounts = json!({"cpu": "500m", "memory": "64Mi"});
    set_quota(
        &env,
        json!({"requests.cpu": "500m", "limits.cpu": "500m", "limits.memory": "64Mi"}),
    )
    .await?;
    let restricted = |name, user: u32, script| {
        let mut container = container(name, NEW, script);
        container["securityContext"] = json!({"runAsUser": user, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
        container["resources"] = json!({"requests": {"cpu": "10m"}, "limits": amounts});
        container["volumeMounts"] = json!([{"name": "work", "mountPath": "/work"}]);
        container
    };
    // Like `git clone`, the init container fails if its directories exist. It runs as another user
    // than the main container.
    let fill = "cd /work; [ -e newer ] || { mkdir tools open && chmod 777 open && echo seed | tee tools/t open/edited open/deleted; }";
    let template = spec(json!({
        "terminationGracePeriodSeconds": 2,
        "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
        "volumes": [{"name": "work", "emptyDir": {}}],
        "initContainers": [restricted("fill", 2000, fill)],
        "containers": [restricted("c", 1000, IDLE_SCRIPT)],
    }));
    create_ready_sandbox(&env, "s", spec(json!({"template": template}))).await?;
    let edit = "cd /work; rm -f open/*; echo mine >open/edited; mkdir -m 700 own; echo secret >own/f; chmod 400 own/f";
    let inspect = "cd /work; grep -r . . | sort; stat -c '%n %a %u' own own/f tools/t";
    let before = env.exec("s-0", "c", &format!("{edit}; {inspect}")).await?;
    assert!(
        before.contains("own/f 400 1000") && !before.contains("deleted"),
        "{before}"
    );
    pause(&env, "s-0").await?;
    resume(&env).await?;
    assert_eq!(env.exec("s-0", "c", inspect).await?, before);

    let newer = env
        .exec(
            "s-0",
            "c",
            &format!("echo newer | tee /work/newer >/work/open/edited; {inspect}"),
        )
        .await?;
    run_the_init_containers_again(&env).await?;
    assert_eq!(env.exec("s-0", "c", inspect).await?, newer);
    env.remove().await
}

/// The kubelet reruns init containers when it has to recreate a pod's CRI sandbox (its pause
/// container), as after a reboot.
async fn run_the_init_containers_again(env: &TestEnv) -> Result<()> {
    let before = env.api(POD).get("s-0").await?;
    let uid = before.uid();
    let filter = format!(
        r#"labels."io.kubernetes.pod.uid"=="{uid}",labels."io.cri-containerd.kind"==sandbox"#
    );
    let id = ctr(env, &["containers", "list", "--quiet", &filter]).await?;
    ctr(env, &["tasks", "kill", "--signal=SIGKILL", id.trim()]).await?;
    let runs_again = |pod: &Value| {
        let ids = ["initContainerStatuses/1", "containerStatuses/0"]
            .map(|it| format!("/status/{it}/containerID"));
        pod.is("Ready") && ids.iter().all(|id| pod.at(id) != before.at(id))
    };
    env.api(POD)
        .until("s-0", "runs again", runs_again)
        .await
        .map(drop)
}
