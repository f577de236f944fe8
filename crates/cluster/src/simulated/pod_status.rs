//! The status that a simulated kubelet reports for a pod.
//!
//! A container's behaviour is inferred from its command. A container with no command, or with
//! `sleep inf`, runs until its pod is deleted. Any other container exits at once, with the number
//! after the last `exit` in its command, or else with 0. If its command names `/dev/termination-log`,
//! its termination message is the name of its pod.
//!
//! Three image tags are special: `missing` cannot be pulled, `failing` exits with 1, and `waiting`
//! runs until a test ends its pod.

use std::net::Ipv4Addr;

use jiff::Timestamp;
use kube::{ResourceExt, api::DynamicObject};
use serde_json::{Value, json};

use crate::images;

/// An EndpointSlice cannot hold a loopback address. A simulated pod with this annotation therefore gets an address
/// that is reserved for documentation, and nothing may call it.
pub const ENDPOINT_ANNOTATION: &str = "test.drover.dev/endpoint";

/// Returns the status that a kubelet would report next for the pod.
pub(super) fn status(pod: &DynamicObject, serial: usize) -> Value {
    let (spec, old) = (&pod.data["spec"], &pod.data["status"]);
    let now = json!(Timestamp::now().strftime("%FT%TZ").to_string());
    let kubelet = Kubelet { pod, now: &now };
    let policy = spec["restartPolicy"].as_str().unwrap_or("Always");

    let init_policy = if policy == "Never" {
        policy
    } else {
        "OnFailure"
    };
    let init_may_start = true;
    let init = kubelet.containers(
        "initContainers",
        "initContainerStatuses",
        init_policy,
        init_may_start,
    );
    let initialized = init
        .iter()
        .all(|status| status["ready"] == true || status["state"]["terminated"]["exitCode"] == 0);
    let apps = kubelet.containers("containers", "containerStatuses", policy, initialized);
    let failed = |status: &Value| {
        status["state"]["terminated"]["exitCode"]
            .as_i64()
            .is_some_and(|code| code != 0)
    };
    let ended = apps
        .iter()
        .all(|status| status["state"]["terminated"].is_object());
    let phase = if init.iter().any(failed) || (ended && apps.iter().any(failed)) {
        "Failed"
    } else if ended {
        "Succeeded"
    } else if pod.metadata.deletion_timestamp.is_some() {
        "Failed"
    } else if apps.iter().any(|status| status["containerID"].is_null()) {
        "Pending"
    } else {
        "Running"
    };

    let mut conditions = list(&old["conditions"]).to_vec();
    let is_gate_true = |gate: &Value| {
        conditions.iter().any(|condition| {
            condition["type"] == gate["conditionType"] && condition["status"] == "True"
        })
    };
    let ready = apps.iter().all(|status| status["ready"] == true)
        && list(&spec["readinessGates"]).iter().all(is_gate_true);
    let ready = if ready { "True" } else { "False" };
    if !conditions
        .iter()
        .any(|condition| condition["type"] == "Ready" && condition["status"] == ready)
    {
        conditions.retain(|condition| condition["type"] != "Ready");
        conditions.push(json!({"type": "Ready", "status": ready, "lastTransitionTime": now}));
    }
    // Pod IPs are loopback addresses, so that a controller that calls a pod cannot reach outside
    // this machine.
    let new_ip = if pod.annotations().contains_key(ENDPOINT_ANNOTATION) {
        Ipv4Addr::new(192, 0, 2, 1 + (serial % 254) as u8)
    } else {
        Ipv4Addr::from(0x7f40_0000 + (serial as u32 & 0x7f_ffff))
    };
    let new_ip = json!(new_ip.to_string());
    json!({
        "phase": phase,
        "observedGeneration": pod.metadata.generation,
        "podIP": value_or(&old["podIP"], &new_ip),
        "startTime": value_or(&old["startTime"], &now),
        "conditions": conditions,
        "containerStatuses": apps,
        "initContainerStatuses": (!init.is_empty()).then_some(init),
    })
}

/// Computes the container statuses of one pod.
struct Kubelet<'a> {
    pod: &'a DynamicObject,
    now: &'a Value,
}

impl Kubelet<'_> {
    /// Returns the next status of each container in the spec's list `specs`. `statuses` names the
    /// corresponding list in the pod's status, and `policy` is the default restart policy.
    fn containers(&self, specs: &str, statuses: &str, policy: &str, may_start: bool) -> Vec<Value> {
        let statuses = list(&self.pod.data["status"][statuses]);
        let status = |spec: &Value| {
            let old = statuses
                .iter()
                .find(|status| status["name"] == spec["name"])
                .unwrap_or(&Value::Null);
            let mut status = self.container(
                spec,
                old,
                spec["restartPolicy"].as_str().unwrap_or(policy),
                may_start,
            );
            // The API server allows a resize only if the node reports the container's resources.
            status["resources"] = value_or(&spec["resources"], &json!({})).clone();
            status
        };
        list(&self.pod.data["spec"][specs])
            .iter()
            .map(status)
            .collect()
    }

    /// Returns a container's next status. The status changes only if the image has changed, the pod
    /// is being deleted, or the init containers have finished.
    fn container(&self, spec: &Value, old: &Value, policy: &str, may_start: bool) -> Value {
        let image = spec["image"].as_str().unwrap_or_default();
        let stopping =
            self.pod.metadata.deletion_timestamp.is_some() && old["state"]["running"].is_object();
        let unblocked = may_start && old["state"]["waiting"]["reason"] == "PodInitializing";
        if old["image"] == image && !stopping && !unblocked {
            return old.clone();
        }
        let has_run = old["containerID"].is_string();
        let mut status =
            json!({"name": spec["name"], "image": image, "imageID": "", "ready": false});
        status["restartCount"] = json!(old["restartCount"].as_i64().unwrap_or(0));
        let waiting = |reason: &str| json!({"waiting": {"reason": reason}});
        if !may_start || image.ends_with(":missing") {
            status["state"] = waiting(if may_start {
                "ImagePullBackOff"
            } else {
                "PodInitializing"
            });
            if has_run {
                status["containerID"] = old["containerID"].clone();
            }
            return status;
        }

        let restarts = old["restartCount"].as_i64().unwrap_or(0) + i64::from(has_run && !stopping);
        let canonical_image = if image == images::NEW_ALIAS {
            images::NEW
        } else {
            image
        };
        let digest = images::sha256(canonical_image.as_bytes());
        status["restartCount"] = json!(restarts);
        status["imageID"] = json!(format!("sha256:{digest}"));
        status["containerID"] = json!(format!(
            "containerd://simulated-{}-{}-{restarts}",
            self.pod.uid().unwrap_or_default(),
            spec["name"].as_str().unwrap_or_default()
        ));
        let Some(code) = exit_code(spec).or(stopping.then_some(0)) else {
            status["state"] = json!({"running": {"startedAt": self.now}});
            status["ready"] = json!(true);
            return status;
        };
        let reason = if code == 0 { "Completed" } else { "Error" };
        status["state"] = json!({"terminated": {"exitCode": code, "reason": reason, "startedAt": self.now, "finishedAt": self.now}});
        if spec["command"].to_string().contains("/dev/termination-log") {
            status["state"]["terminated"]["message"] = json!(self.pod.name_any());
        }
        if !stopping && (policy == "Always" || (policy == "OnFailure" && code != 0)) {
            status["lastState"] =
                std::mem::replace(&mut status["state"], waiting("CrashLoopBackOff"));
        }
        status
    }
}

/// Returns the simulated exit code, or `None` for a container that runs until it is stopped.
fn exit_code(container: &Value) -> Option<i32> {
    let image = container["image"].as_str().unwrap_or_default();
    if image.ends_with(":failing") {
        return Some(1);
    }
    if image.ends_with(":waiting") {
        return None;
    }
    let arguments = list(&container["command"])
        .iter()
        .chain(list(&container["args"]))
        .filter_map(Value::as_str);
    let words: Vec<_> = arguments
        .flat_map(|argument| argument.split([' ', ';', '\n']))
        .collect();
    if words.is_empty()
        || words
            .windows(2)
            .any(|pair| pair[0] == "sleep" && pair[1].starts_with("inf"))
    {
        return None;
    }
    Some(
        words
            .windows(2)
            .rfind(|pair| pair[0] == "exit")
            .and_then(|pair| pair[1].parse().ok())
            .unwrap_or(0),
    )
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn value_or<'a>(value: &'a Value, otherwise: &'a Value) -> &'a Value {
    if value.is_null() { otherwise } else { value }
}
