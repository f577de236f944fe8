//! The three reconcilers together, on the in-memory API server.
//!
//! No sandbox here has a task or an executor, so nothing calls a pod.

use std::time::Duration;

use drover_api::sandbox::{ENDPOINTS_ANNOTATION, HOLDER_ANNOTATION};
use drover_runtime::{
    Verb,
    testing::{Cluster, parse_args, refusal},
};
use serde_json::{Value, json};

use crate::{register, testing::*};

const WEBHOOK_DOWN: &str = "failed calling webhook";

fn cluster() -> Cluster {
    Cluster::new(|manager| register(manager, &parse_args(&["--snapshot-registry=r.example/s"])))
}

fn template(image: &str) -> Value {
    json!({"spec": {"containers": [{"name": "c", "image": image}]}})
}

fn create_pool(cluster: &mut Cluster, buffer: i32, max: i32, recycling: &str) {
    let spec = json!({
        "template": template("1"),
        "capacitySpec": {"bufferMin": buffer, "bufferMax": max, "poolMin": 0, "poolMax": max},
        "scaleStrategy": {"maxUnavailable": "100%"},
        "recycleStrategy": {"type": recycling},
    });
    cluster.create("Pool", "p", json!({"spec": spec})).settle();
}

fn create_pooled(cluster: &mut Cluster, name: &str) {
    cluster
        .create("BatchSandbox", name, json!({"spec": {"poolRef": "p"}}))
        .settle();
}

fn pod_names(cluster: &Cluster) -> Vec<String> {
    let name = |pod: &Value| pod["metadata"]["name"].as_str().unwrap().to_owned();
    cluster.all("Pod").iter().map(name).collect()
}

/// Does what the scheduler and the kubelet would do.
fn start_pod(cluster: &mut Cluster, name: &str) {
    let running = json!({"spec": {"nodeName": "n"}, "status": pool_pod(name)["status"]});
    cluster.patch("Pod", name, running);
}

fn start_pods(cluster: &mut Cluster) {
    for name in pod_names(cluster) {
        start_pod(cluster, &name);
    }
    cluster.settle();
}

/// A cluster with the running sandbox `s`, which has its own pod.
fn with_running_sandbox() -> Cluster {
    let mut cluster = cluster();
    cluster
        .create(
            "BatchSandbox",
            "s",
            json!({"spec": {"template": template("1")}}),
        )
        .settle();
    start_pods(&mut cluster);
    cluster
}

fn phase(cluster: &Cluster, name: &str) -> Value {
    cluster.get("BatchSandbox", name)["status"]["phase"].take()
}

fn message(cluster: &Cluster, kind: &str, name: &str, type_: &str) -> String {
    let conditions = cluster.get(kind, name)["status"]["conditions"].take();
    let found = conditions
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["type"] == type_);
    found
        .map(|it| it["message"].to_string())
        .unwrap_or_default()
}

#[test]
fn a_pool_marks_reuses_and_deletes_pods_while_no_pod_can_be_created() {
    let mut cluster = cluster();
    create_pool(&mut cluster, 1, 2, "Noop");
    start_pods(&mut cluster);
    let [pod] = &pod_names(&cluster)[..] else {
        panic!()
    };
    cluster.refuse(Verb::Create, "Pod", 500, WEBHOOK_DOWN);
    for name in ["first", "second"] {
        create_pooled(&mut cluster, name);
        assert_eq!(phase(&cluster, name), "Succeed");
        assert!(cluster.get("Pod", pod)["metadata"]["annotations"][HOLDER_ANNOTATION].is_string());
        assert!(message(&cluster, "Pool", "p", "Reconciling").contains(WEBHOOK_DOWN));
        cluster.delete("BatchSandbox", name).settle();
        assert_eq!(cluster.find("BatchSandbox", name), None);
    }
}

#[test]
fn a_failing_dry_run_for_an_outdated_pod_delays_no_other_deletion() {
    let mut cluster = cluster();
    create_pool(&mut cluster, 2, 2, "Delete");
    start_pods(&mut cluster);
    create_pooled(&mut cluster, "s");
    cluster.refuse(Verb::Create, "Pod", 500, WEBHOOK_DOWN);
    let edit = json!({"template": template("2"), "updateStrategy": {"maxUnavailable": 1}});
    cluster.patch("Pool", "p", json!({"spec": edit})).settle();
    assert_eq!(pod_names(&cluster).len(), 2);
    cluster.delete("BatchSandbox", "s").settle();
    assert_eq!(
        (cluster.find("BatchSandbox", "s"), pod_names(&cluster).len()),
        (None, 1)
    );
}

/// Lets some minutes pass, in which all pods but `old` start. The reconciles must come to an end.
fn run_pool(cluster: &mut Cluster, old: &str) -> Vec<String> {
    let others =
        |cluster: &Cluster| Vec::from_iter(pod_names(cluster).into_iter().filter(|it| it != old));
    for _ in 0..10 {
        for name in others(cluster) {
            start_pod(cluster, &name);
        }
        cluster.advance(Duration::from_secs(60));
        assert!((0..50).any(|_| !cluster.step()), "the pool never settles");
    }
    others(cluster)
}

#[test]
fn a_pod_whose_deletion_is_refused_is_replaced_and_holds_up_no_update() {
    let phases = ["Failed", "Succeeded", "Running", "Pending"];
    let settings = [(4, None), (8, None), (4, Some(1)), (8, Some(1))];
    for (phase, (buffer_max, max_unavailable)) in phases
        .into_iter()
        .flat_map(|phase| settings.map(|it| (phase, it)))
    {
        let case = format!("{phase}, bufferMax {buffer_max}, maxUnavailable {max_unavailable:?}");
        let mut cluster = cluster();
        create_pool(&mut cluster, 4, 4, "Delete");
        start_pods(&mut cluster);
        let old = pod_names(&cluster).remove(0);
        let protected = old.clone();
        cluster.admit(move |write| {
            if write.verb == Verb::Delete && write.name == protected {
                return Err(refusal(403, "this pod is protected"));
            }
            Ok(())
        });
        let spec = json!({
            "capacitySpec": {"bufferMax": buffer_max, "poolMax": 20},
            "updateStrategy": {"maxUnavailable": max_unavailable},
        });
        cluster.patch("Pool", "p", json!({"spec": spec}));
        if phase != "Running" {
            let status = json!({"phase": phase, "conditions": null});
            cluster.patch("Pod", &old, json!({"status": status}));
        }

        // An update deletes the pod that has replaced the old pod. If `bufferMax` allows it, the old
        // pod is then replaced once more.
        for (updates, image) in ["1", "2", "3"].into_iter().enumerate() {
            cluster.patch("Pool", "p", json!({"spec": {"template": template(image)}}));
            let pods = run_pool(&mut cluster, &old);
            let is_old_pod_kept = image == "1" && matches!(phase, "Running" | "Pending");
            let buffer = pods.len() + usize::from(is_old_pod_kept);
            let allowed = 4..=(4 + updates).min(buffer_max);
            assert!(allowed.contains(&buffer), "{case}: {buffer} pods");
            for name in &pods {
                let pod = cluster.get("Pod", name);
                assert_eq!(pod["spec"]["containers"][0]["image"], image, "{case}");
            }
        }
        assert!(
            message(&cluster, "Pool", "p", "Reconciling").contains("protected"),
            "{case}"
        );

        let replacements = run_pool(&mut cluster, &old);
        run_pool(cluster.admit_all(), &old);
        assert_eq!(pod_names(&cluster), replacements, "{case}");
    }
}

#[test]
fn refused_deletions_count_against_the_max_unavailable_of_an_update() {
    let mut cluster = cluster();
    create_pool(&mut cluster, 4, 4, "Delete");
    start_pods(&mut cluster);
    cluster.refuse(Verb::Delete, "Pod", 403, "pods are protected");
    let spec = json!({
        "template": template("2"),
        "capacitySpec": {"poolMax": 20},
        "updateStrategy": {"maxUnavailable": 1},
    });
    cluster.patch("Pool", "p", json!({"spec": spec})).settle();
    cluster.advance(Duration::from_secs(60)).settle();
    assert_eq!(pod_names(&cluster).len(), 5);
}

#[test]
fn a_pool_moves_on_to_other_names_if_a_name_is_taken() {
    let mut cluster = cluster();
    create_pool(&mut cluster, 1, 1, "Delete");
    let taken = pod_names(&cluster).remove(0);
    cluster
        .patch(
            "Pod",
            &taken,
            json!({"metadata": {"labels": null, "ownerReferences": null}}),
        )
        .settle();
    assert_eq!(pod_names(&cluster).len(), 2);
    assert_eq!(cluster.get("Pool", "p")["status"]["total"], 1);
    assert!(
        !cluster
            .events()
            .iter()
            .any(|event| event.starts_with("Warning"))
    );
}

#[test]
fn sandboxes_of_one_second_are_served_in_order_of_creation_whatever_their_edits() {
    let mut cluster = cluster();
    create_pool(&mut cluster, 0, 1, "Delete");
    for name in ["z", "a"] {
        create_pooled(&mut cluster, name);
    }
    cluster
        .patch(
            "BatchSandbox",
            "z",
            json!({"metadata": {"labels": {"edited": "true"}}}),
        )
        .settle();
    start_pods(&mut cluster);
    assert_eq!(
        [phase(&cluster, "z"), phase(&cluster, "a")],
        ["Succeed", "Pending"]
    );
}

#[test]
fn the_metrics_of_a_pool_are_removed_with_the_pool() {
    let mut cluster = cluster();
    let has_series = |cluster: &Cluster| {
        cluster
            .registry()
            .gather()
            .iter()
            .any(|it| it.name().starts_with("drover_pool"))
    };
    create_pool(&mut cluster, 0, 0, "Delete");
    assert!(has_series(&cluster));
    cluster.delete("Pool", "p").settle();
    assert!(!has_series(&cluster));
}

#[test]
fn a_failing_dry_run_of_an_edited_template_delays_no_endpoints() {
    let mut cluster = with_running_sandbox();
    cluster.refuse(Verb::Create, "Pod", 500, WEBHOOK_DOWN);
    cluster
        .patch(
            "BatchSandbox",
            "s",
            json!({"spec": {"template": template("2")}}),
        )
        .settle();
    assert!(message(&cluster, "BatchSandbox", "s", "Reconciling").contains(WEBHOOK_DOWN));
    cluster
        .patch("Pod", "s-0", json!({"status": {"podIP": "10.0.0.2"}}))
        .settle();
    assert_eq!(
        cluster.get("BatchSandbox", "s")["metadata"]["annotations"][ENDPOINTS_ANNOTATION],
        r#"["10.0.0.2"]"#
    );
}

#[test]
fn a_lost_pod_without_a_record_is_replaced_only_once_the_loss_is_stored() {
    let mut cluster = with_running_sandbox();
    cluster.refuse(Verb::Update, "BatchSandbox", 500, "etcd is unavailable");
    cluster.patch(
        "BatchSandbox",
        "s",
        json!({"metadata": {"annotations": null}}),
    );
    cluster.delete("Pod", "s-0").settle();
    assert_eq!(pod_names(&cluster), [""; 0]);
    cluster
        .admit_all()
        .advance(Duration::from_secs(60))
        .settle();
    assert_eq!(pod_names(&cluster), ["s-0"]);
    assert!(message(&cluster, "BatchSandbox", "s", "PodReplaced").contains("s-0"));
}

#[test]
fn a_pause_fails_and_the_sandbox_runs_on_if_its_commit_job_is_refused() {
    let mut cluster = with_running_sandbox();
    let container = json!({"name": "c", "containerID": "containerd://1", "state": {"running": {}}});
    cluster.patch(
        "Pod",
        "s-0",
        json!({"status": {"containerStatuses": [container]}}),
    );
    cluster.admit(|write| match &*write.kind {
        "Job" => Err(refusal(403, "no Jobs here")),
        _ => Ok(()),
    });
    cluster
        .patch("BatchSandbox", "s", json!({"spec": {"pause": true}}))
        .settle();
    assert!(message(&cluster, "BatchSandbox", "s", "PauseFailed").contains("no Jobs here"));
    assert_eq!(
        (phase(&cluster, "s"), pod_names(&cluster)),
        (json!("Succeed"), vec!["s-0".into()])
    );
}

#[test]
fn a_lost_pod_is_replaced_if_a_webhook_undoes_the_record_of_the_loss() {
    let mut cluster = with_running_sandbox();
    cluster.admit(|write| {
        if write.kind == "BatchSandbox" && write.subresource.is_none() {
            write.object = write.old.clone();
        }
        Ok(())
    });
    cluster.patch(
        "BatchSandbox",
        "s",
        json!({"metadata": {"annotations": null}}),
    );
    assert_eq!(pod_names(cluster.delete("Pod", "s-0").settle()), ["s-0"]);
}
