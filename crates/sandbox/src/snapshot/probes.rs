//! How long a container can stay frozen before its liveness probe makes the kubelet kill it.

use serde_json::{Value, json};

use crate::model::committer_pod::CONTAINER;

const VARIABLE: &str = "SOURCE_LIVENESS_SECONDS";

/// Gives the committer of `job` that time for each container of `pod` that has a liveness probe.
pub(super) fn limit_freeze(job: &mut Value, pod: Value) {
    let limit = |container: &Value| {
        let probe = container
            .get("livenessProbe")
            .filter(|probe| probe.is_object())?;
        Some(format!(
            "{}:{}",
            container["name"].as_str()?,
            seconds_until_kill(probe)
        ))
    };
    let limits: Vec<_> = pod["spec"]["containers"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(limit)
        .collect();
    let containers = job
        .pointer_mut("/spec/template/spec/containers")
        .and_then(Value::as_array_mut);
    let committer = containers
        .into_iter()
        .flatten()
        .find(|container| container["name"] == CONTAINER);
    if !limits.is_empty()
        && let Some(env) = committer.and_then(|it| it.get_mut("env")?.as_array_mut())
    {
        env.push(json!({"name": VARIABLE, "value": limits.join(" ")}));
    }
}

/// At worst, the first probe to fail begins just as the container is frozen.
fn seconds_until_kill(probe: &Value) -> u32 {
    let field = |name: &str, default: u32| {
        probe[name]
            .as_u64()
            .and_then(|it| it.try_into().ok())
            .filter(|it| *it > 0)
            .unwrap_or(default)
    };
    // A runtime refuses a command in a frozen container at once. Any other probe waits for its
    // time-out.
    let wait = if probe["exec"].is_object() {
        0
    } else {
        field("timeoutSeconds", 1)
    };
    let interval = field("periodSeconds", 10).max(wait);
    (field("failureThreshold", 3) - 1)
        .saturating_mul(interval)
        .saturating_add(wait)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_the_committer_when_each_probe_could_have_failed_for_the_last_time() {
        let containers = json!([
            {"name": "none"},
            {"name": "default", "livenessProbe": {"httpGet": {}}},
            {"name": "command", "livenessProbe": {"exec": {}, "timeoutSeconds": 30}},
            {"name": "patient", "livenessProbe": {"grpc": {}, "timeoutSeconds": 30}},
            {"name": "strict", "livenessProbe": {"exec": {}, "failureThreshold": 1}},
        ]);
        let mut job = json!({"spec": {"template": {"spec": {"containers": [{"name": "commit", "env": []}]}}}});
        limit_freeze(&mut job, json!({"spec": {"containers": containers}}));
        assert_eq!(
            job["spec"]["template"]["spec"]["containers"][0]["env"],
            json!([{"name": VARIABLE, "value": "default:21 command:20 patient:90 strict:0"}])
        );
    }
}
