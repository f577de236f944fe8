//! How long a container can stay frozen before its liveness probe makes the kubelet kill it. A
//! snapshot's Job freezes, that is stops, a container's processes while it saves the files.

use drover_runtime::json::items;
use serde_json::{Value, json};

use crate::model::{committer_pod::CONTAINER, json::positive};

const VARIABLE: &str = "SOURCE_LIVENESS_SECONDS";

/// Tells the committer in `job` how long each container of `pod` that has a liveness probe can stay
/// frozen.
pub(super) fn limit_freeze(job: &mut Value, pod: Value) {
    let limit = |container: &Value| {
        let (name, probe) = (container["name"].as_str()?, &container["livenessProbe"]);
        probe
            .is_object()
            .then(|| format!("{name}:{}", seconds_until_kill(probe)))
    };
    let sources = items(pod["spec"].get("containers"));
    let limits: Vec<_> = sources.filter_map(limit).collect();
    let containers = job.pointer_mut("/spec/template/spec/containers");
    let containers = containers.and_then(Value::as_array_mut);
    let committer = containers.and_then(|all| all.iter_mut().find(|it| it["name"] == CONTAINER));
    if !limits.is_empty()
        && let Some(env) = committer.and_then(|it| it.get_mut("env")?.as_array_mut())
    {
        env.push(json!({"name": VARIABLE, "value": limits.join(" ")}));
    }
}

/// At worst, the first probe to fail begins just as the container is frozen.
fn seconds_until_kill(probe: &Value) -> u32 {
    let field = |name: &str, default: u32| positive(&probe[name]).unwrap_or(default);
    // A container runtime refuses an exec probe in a frozen container at once. Any other probe
    // waits for its time-out.
    let wait = if probe["exec"].is_object() {
        0
    } else {
        field("timeoutSeconds", 1)
    };
    let interval = field("periodSeconds", 10).max(wait);
    let retries = field("failureThreshold", 3) - 1;
    retries.saturating_mul(interval).saturating_add(wait)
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
