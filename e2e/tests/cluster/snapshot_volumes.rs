//! Tests of `emptyDir` volumes across a pause and a resume, on a real node.

use anyhow::Result;
use drover_cluster::images::NEW;
use drover_e2e::{Json, Lab, cases, fixtures::*, kinds::*, sandboxes::*};
use serde_json::{Value, json};

use crate::{
    committer::harness::ctr,
    pause::{SnapshotRegistry, pause, resume},
    pool::take,
    snapshot_freeze::{set_quota, start},
    snapshot_job::enforce,
};

cases! {
    LocalKubelet: [
        a_pool_pods_volumes_come_back_with_their_owners,
        a_restricted_pods_volume_is_restored_once_after_its_init_container,
    ],
}

/// Describes the files below `directory` completely, except for their access times.
fn list(directory: &str) -> String {
    format!(
        "cd {directory}; find . -mindepth 1 | sort | xargs stat -c '%N %F %a %u:%g %h %Y'; find . -type f | sort | xargs md5sum"
    )
}

async fn a_pool_pods_volumes_come_back_with_their_owners(lab: Lab) -> Result<()> {
    let _running = start(&lab, &[]).await?;
    let mut template = idle();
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
    lab.of(POOL)
        .create(
            POOL_NAME,
            with(pool(0, 1, "Delete"), json!({"template": template})),
        )
        .await?;
    let mut pod = take(&lab, "s", pooled(1)).await?.remove(0);
    let edits = [
        "mkdir -p d/empty; head -c 300000 /dev/urandom >d/f; chown 12:34 d/f; chmod 4750 d/f; ln d/f hard; ln -s /etc soft
         mkfifo pipe; touch .wh.plain $(seq -s x 70); touch -d '2001-02-03 04:05:06' d/f d; chmod 500 d; echo part >../part/f",
        "rm hard; echo more >>d/f",
    ];
    let list = format!("{}; {}", list("/v/work"), list("/v/part"));
    for edit in edits {
        let before = lab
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
        pause(&lab, &pod).await?;
        assert_eq!(
            lab.of(SNAPSHOT)
                .get("s-pause")
                .await?
                .list("/status/containers")
                .len(),
            1
        );
        resume(&lab).await?;
        pod = "s-0".into();
        assert_eq!(lab.exec(&pod, "c", &list).await?, before);
        assert_eq!(lab.exec(&pod, "c", "ls /memory").await?, "");
    }
    Ok(())
}

async fn a_restricted_pods_volume_is_restored_once_after_its_init_container(
    jobs: Lab,
) -> Result<()> {
    let (snapshots, lab) = (
        SnapshotRegistry::new(&jobs).await?,
        Lab::create(jobs.cluster.clone(), jobs.binaries.clone()).await?,
    );
    let _controller = snapshots
        .controller(&lab, &["--commit-job-namespace", &jobs.namespace])
        .await?;
    enforce(&lab, "restricted").await?;
    let amounts = json!({"cpu": "500m", "memory": "64Mi"});
    set_quota(
        &lab,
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
        "containers": [restricted("c", 1000, IDLE)],
    }));
    take(&lab, "s", spec(json!({"template": template}))).await?;
    let edit = "cd /work; rm -f open/*; echo mine >open/edited; mkdir -m 700 own; echo secret >own/f; chmod 400 own/f";
    let look = "cd /work; grep -r . . | sort; stat -c '%n %a %u' own own/f tools/t";
    let before = lab.exec("s-0", "c", &format!("{edit}; {look}")).await?;
    assert!(
        before.contains("own/f 400 1000") && !before.contains("deleted"),
        "{before}"
    );
    pause(&lab, "s-0").await?;
    resume(&lab).await?;
    assert_eq!(lab.exec("s-0", "c", look).await?, before);

    let newer = lab
        .exec(
            "s-0",
            "c",
            &format!("echo newer | tee /work/newer >/work/open/edited; {look}"),
        )
        .await?;
    run_the_init_containers_again(&lab).await?;
    assert_eq!(lab.exec("s-0", "c", look).await?, newer);
    lab.remove().await
}

/// The kubelet reruns init containers when it has to recreate a pod's sandbox, as after a reboot.
async fn run_the_init_containers_again(lab: &Lab) -> Result<()> {
    let before = lab.of(POD).get("s-0").await?;
    let uid = before.uid();
    let filter = format!(
        r#"labels."io.kubernetes.pod.uid"=="{uid}",labels."io.cri-containerd.kind"==sandbox"#
    );
    let id = ctr(lab, &["containers", "list", "--quiet", &filter]).await?;
    ctr(lab, &["tasks", "kill", "--signal=SIGKILL", id.trim()]).await?;
    let runs_again = |pod: &Value| {
        let ids = ["initContainerStatuses/1", "containerStatuses/0"]
            .map(|it| format!("/status/{it}/containerID"));
        pod.is("Ready") && ids.iter().all(|id| pod.at(id) != before.at(id))
    };
    lab.of(POD)
        .until("s-0", "runs again", runs_again)
        .await
        .map(drop)
}
