//! A simulated kubelet, which computes a pod's status. The image `bad` never starts, `unready`
//! never turns ready, `crashing` waits for its first restart, `slow` is never pulled, and there is no room for a limit of `1Ti`.

use serde_json::{Value, json};

use super::Object;

pub(super) fn status(pod: &Value, now: &Value) -> Value {
    let old = &pod["status"];
    let container = |spec: &Value| {
        let before = old
            .list("/containerStatuses")
            .iter()
            .find(|status| status["name"] == spec["name"])
            .unwrap_or(&Value::Null);
        if before["image"] == spec["image"] {
            return before.clone();
        }
        let restarts = before["restartCount"]
            .as_i64()
            .map_or(0, |restarts| restarts + 1);
        let state = if spec["image"] == "bad" {
            json!({"waiting": {"reason": "ImagePullBackOff"}})
        } else if spec["image"] == "slow" {
            json!({"waiting": {"reason": "ContainerCreating"}})
        } else if spec["image"] == "crashing" {
            json!({"waiting": {"reason": "CrashLoopBackOff"}})
        } else {
            json!({"running": {}})
        };
        let is_ready = state["running"].is_object() && spec["image"] != "unready";
        let repository = spec.text("/image").split([':', '@']).next().unwrap();
        let image_id =
            (!["bad", "slow"].contains(&repository)).then(|| format!("{repository}@sha256:1"));
        json!({"name": spec["name"], "image": spec["image"], "imageID": image_id.unwrap_or_default(), "containerID": restarts.to_string(), "restartCount": restarts, "state": state, "ready": is_ready})
    };
    let containers: Vec<_> = pod.list("/spec/containers").iter().map(container).collect();
    let is_open = |gate: &Value| pod.condition(gate.text("/conditionType"))["status"] == "True";
    let is_ready = containers.iter().all(|status| status["ready"] == true)
        && pod.list("/spec/readinessGates").iter().all(is_open);

    let ready = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }, "lastTransitionTime": now});
    let mut conditions = vec![if pod.condition("Ready")["status"] == ready["status"] {
        pod.condition("Ready").clone()
    } else {
        ready
    }];
    conditions.extend(
        old.list("/conditions")
            .iter()
            .filter(|condition| condition.text("/type").contains('/'))
            .cloned(),
    );
    if pod.text("/spec/containers/0/resources/limits/memory") == "1Ti"
        && pod["metadata"]["generation"] != 1
    {
        conditions.push(json!({"type": "PodResizePending", "status": "True", "reason": "Infeasible", "message": "no room"}));
    }
    conditions.sort_by_key(|condition| condition["type"].to_string());
    json!({"phase": "Running", "observedGeneration": pod["metadata"]["generation"], "conditions": conditions, "containerStatuses": containers})
}
