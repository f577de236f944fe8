//! Tests of what events, PVCs, quotas, pools and the pods themselves add to an object's status.

use super::*;

fn time(minute: u8) -> String {
    format!("2030-01-01T00:{minute:02}:00Z")
}

/// Returns an event about the container `app` of `object`.
fn event(object: &str, minute: u8, reason: &str, message: &str) -> Object {
    let involved = json!({"uid": object, "fieldPath": "spec.containers{app}"});
    let event = json!({"involvedObject": involved, "lastTimestamp": time(minute), "reason": reason, "message": message});
    Object::fake(Kind::Event, "e", event)
}

fn tree_of_set(pod: Object, mut others: Vec<Object>) -> TreeNode {
    others.push(owned_by("web", pod));
    TreeNode::of(
        &with_condition(Kind::CollaSet, "web", STARTING),
        &ChildIndex::new(&others),
    )
}

fn text(tree: &TreeNode, detail: Detail) -> String {
    anstream::adapter::strip_str(&render::tree(tree, detail).unwrap()).to_string()
}

#[test]
fn the_latest_failed_mount_is_the_cause_until_the_volumes_are_mounted() {
    let events = || {
        vec![
            event("p", 1, "FailedMount", "old"),
            event("p", 2, "FailedMount", "new"),
        ]
    };
    let mut pod = waiting("p", "ContainerCreating", "");
    assert_eq!(
        tree_of_set(pod.clone(), events()).explanation(),
        "pod p: new"
    );
    pod.json["status"]["conditions"] =
        json!([{"type": "PodReadyToStartContainers", "status": "True"}]);
    assert_eq!(tree_of_set(pod, events()).explanation(), "its own message");
}

#[test]
fn a_probe_is_blamed_only_if_the_kubelet_has_stopped_the_last_run_for_it() {
    let explanation = |exit_code: i32, minute_of_kill: Option<u8>| {
        let exit = json!({"terminated": {"exitCode": exit_code, "startedAt": time(5)}});
        let container =
            json!({"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": exit});
        let mut events = vec![event("p", 6, "Unhealthy", "Liveness probe failed: 500")];
        events.extend(
            minute_of_kill
                .map(|it| event("p", it, "Killing", "Container app failed liveness probe")),
        );
        tree_of_set(pod("p", "Running", container), events)
            .explanation()
            .to_owned()
    };
    assert_eq!(
        explanation(1, None),
        "pod p, container app: keeps crashing; last exited with code 1"
    );
    assert!(explanation(1, Some(4)).contains("keeps crashing"));
    assert!(explanation(1, Some(6)).contains("Liveness probe failed: 500"));
    assert!(explanation(143, Some(4)).contains("Liveness probe failed: 500"));
}

#[test]
fn the_log_is_that_of_the_run_that_has_failed() {
    let exit = json!({"terminated": {"exitCode": 1}});
    let is_previous = |container| {
        let tree = tree_of_set(pod("p", "Running", container), Vec::new());
        tree.cause.unwrap().log.map(|log| log.is_previous)
    };
    assert_eq!(
        is_previous(json!({"state": exit, "lastState": exit})),
        Some(false)
    );
    assert_eq!(
        is_previous(json!({"state": {"running": {}}, "lastState": exit})),
        Some(true)
    );
    assert_eq!(
        is_previous(json!({"state": {"waiting": {"reason": "ErrImagePull"}}})),
        None
    );
}

#[test]
fn an_unbound_pvc_is_the_cause_only_if_the_scheduler_says_so() {
    let tree = |refusal: &str| {
        let condition = json!({"type": "PodScheduled", "status": "False", "message": refusal});
        let volume = json!({"name": "v", "persistentVolumeClaim": {"claimName": "data"}});
        let pod = json!({"spec": {"volumes": [volume]}, "status": {"phase": "Pending", "conditions": [condition]}});
        let pvc = Object::fake(
            Kind::PersistentVolumeClaim,
            "data",
            json!({"spec": {"storageClassName": "fast"}}),
        );
        tree_of_set(Object::fake(Kind::Pod, "p", pod), vec![pvc])
    };
    assert_eq!(
        tree("pod has unbound immediate PersistentVolumeClaims").explanation(),
        "persistentvolumeclaim data: has no volume from the storage class fast"
    );
    assert!(
        tree("Insufficient cpu")
            .explanation()
            .ends_with("Insufficient cpu")
    );
}

#[test]
fn a_pvc_that_cannot_be_provisioned_is_the_cause_before_the_scheduler_gives_up() {
    let volumes = ["fine", "data"]
        .map(|name| json!({"name": name, "persistentVolumeClaim": {"claimName": name}}));
    let pod = Object::fake(
        Kind::Pod,
        "p",
        json!({"spec": {"volumes": volumes}, "status": {"phase": "Pending"}}),
    );
    let mut others = Vec::from(
        ["fine", "data"].map(|name| Object::fake(Kind::PersistentVolumeClaim, name, json!({}))),
    );
    others.push(event("data", 1, "ProvisioningFailed", "no space"));
    others[2].json["type"] = "Warning".into();
    assert!(
        tree_of_set(pod, others)
            .explanation()
            .ends_with("no storage class: no space")
    );
}

#[test]
fn the_quota_that_refuses_a_pod_is_shown_with_its_usage() {
    let mut set = with_condition(Kind::CollaSet, "web", ("Reconciling", "FailedCreate"));
    set.json["status"]["conditions"][0]["message"] =
        "forbidden: exceeded quota: team, requested: pods=1".into();
    let status = json!({"hard": {"pods": "4"}, "used": {"pods": "4"}});
    let quotas = ["team", "other"]
        .map(|name| Object::fake(Kind::ResourceQuota, name, json!({"status": status})));
    let children = TreeNode::of(&set, &ChildIndex::new(&quotas)).children;
    assert_eq!(
        Vec::from_iter(children.iter().map(|it| (&*it.name, &*it.message))),
        [("team", "pods: 4 of 4 used")]
    );
}

#[test]
fn a_waiting_claim_shows_why_a_pod_of_its_deployment_is_not_ready() {
    let status = json!({"phase": "Pending"});
    let claim = object(
        Kind::CNClaim,
        "c",
        json!({"poolName": "warm"}),
        status,
        ("Reconciling", "NoIdlePod"),
    );
    let pods = [("other", "web-1"), ("warm", "web-2")].map(|(pool, name)| {
        let mut pod = missing_image(name);
        pod.json["metadata"]["labels"] =
            json!({"pool.matrixorigin.io/phase": "Idle", "pool.matrixorigin.io/pool-name": pool});
        pod
    });
    assert_eq!(root_cause(&claim, &pods), NO_IMAGE);
}

fn verified(root: &Object, others: &[Object]) -> TreeNode {
    let index = ChildIndex::new(others);
    TreeNode::of(root, &index).verified(root, &index)
}

#[test]
fn a_paused_set_and_a_pool_with_only_granted_pods_are_contradicted_too() {
    let mut set = object(
        Kind::CollaSet,
        "web",
        json!({}),
        json!({"availableReplicas": 1}),
        ("Ready", ""),
    );
    set.json["status"]["conditions"]
        .as_array_mut()
        .unwrap()
        .push(json!({"type": "Paused", "status": "True"}));
    assert!(verified(&set, &[]).is_contradicted());

    let pool = object(
        Kind::Pool,
        "p",
        json!({}),
        json!({"available": 1}),
        ("Ready", ""),
    );
    let mut pod = owned_by("p", serving("p-1"));
    assert!(!verified(&pool, std::slice::from_ref(&pod)).is_contradicted());
    pod.json["metadata"]["annotations"] =
        json!({"drover.dev/holder": r#"{"name": "s", "uid": "s"}"#});
    assert!(verified(&pool, &[pod]).is_contradicted());
}

#[test]
fn a_healthy_status_is_contradicted_by_too_few_ready_pods() {
    let status = json!({"availableReplicas": 2, "updatedAvailableReplicas": 2});
    let set = object(
        Kind::CollaSet,
        "web",
        json!({"replicas": 2}),
        status,
        ("Ready", "PodsAvailable"),
    );
    let with = |second: Object| {
        let pods = [serving("web-1"), second].map(|pod| owned_by("web", pod));
        verified(&set, &pods)
    };
    assert_eq!(with(serving("web-2")).status, Code::Healthy);
    let tree = with(missing_image("web-2"));
    assert!(tree.is_contradicted() && tree.status == Code::Progressing);
    assert_eq!(tree.progress.unwrap().to_string(), "1/2 pods");
}

#[test]
fn a_large_tree_shows_its_failures_and_counts_the_rest() {
    let mut pods =
        Vec::from_iter((0..500).map(|id| owned_by("web", serving(&format!("web-{id}")))));
    pods[400] = owned_by("web", missing_image("web-400"));
    let tree = TreeNode::of(
        &with_condition(Kind::CollaSet, "web", STARTING),
        &ChildIndex::new(&pods),
    );
    let summary = text(&tree, Detail::Summary);
    let last = Vec::from_iter(summary.lines().rev().take(2));
    assert!(
        last[1].starts_with("├─ pod/web-400   Degraded"),
        "{summary}"
    );
    assert!(
        last[0].starts_with("└─ 490 more") && last[0].ends_with("490 Healthy; --full shows all"),
        "{summary}"
    );
    assert_eq!(text(&tree, Detail::Full).matches("─ pod/").count(), 500);
}
