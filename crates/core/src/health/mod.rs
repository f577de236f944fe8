//! Assesses whether an object is healthy, and explains why if it is not. The rules are based on
//! Argo's health checks, and `docs/health.md` lists them.
//!
//! ```
//! use drover_core::health::{self, Code};
//!
//! let pvc = serde_json::json!({
//!     "apiVersion": "v1", "kind": "PersistentVolumeClaim", "status": {"phase": "Lost"},
//! });
//! assert_eq!(health::assess(&pvc).unwrap().status, Code::Degraded);
//! ```

mod autoscaler;
mod custom;
mod pods;
mod radix_batch;
mod services;
#[cfg(test)]
mod tests;
mod workloads;

pub use pods::{Lifetime, of_job, of_pod};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

/// A health status. The variants are ordered from best to worst, so the maximum of several is their
/// overall status.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum Code {
    /// The object is in its desired state.
    Healthy,
    /// The object was suspended on purpose.
    Suspended,
    /// The object was paused on purpose. This crate never returns it; it is for callers' own rules.
    Paused,
    /// The object is not healthy, but may still become healthy.
    Progressing,
    /// The object is not in the cluster. This crate never returns it; it is for callers' own rules.
    Missing,
    /// The object has failed or has exceeded a deadline.
    Degraded,
    /// The health could not be assessed.
    Unknown,
}

/// A health status and its explanation. Every status except `Healthy` has a message.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct Health {
    /// The health status.
    pub status: Code,
    /// The explanation of the status.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
}

impl Health {
    fn new(status: Code, message: impl Into<String>) -> Self {
        Self {
            status,
            message: message.into(),
        }
    }

    /// Uses the object's own `message`, or `fallback` if that is empty.
    fn with_fallback(status: Code, message: &str, fallback: &str) -> Self {
        Self::new(
            status,
            if message.is_empty() {
                fallback
            } else {
                message
            },
        )
    }

    fn healthy() -> Self {
        Self::new(Code::Healthy, "")
    }

    fn progressing(message: impl Into<String>) -> Self {
        Self::new(Code::Progressing, message)
    }

    fn being_deleted() -> Self {
        Self::progressing("Pending deletion")
    }

    /// Returns `Progressing` if the controller has not observed the latest generation.
    fn if_stale(generation: Option<i64>, observed: i64) -> Option<Self> {
        let generation = generation.filter(|generation| *generation > observed)?;
        Some(Self::progressing(format!(
            "generation {generation} has not been observed yet"
        )))
    }
}

/// Assesses the health of any object, given as JSON. Built-in kinds have their own rules, and other
/// kinds are assessed by their conditions. Returns `None` for an object that reports no health,
/// such as a ConfigMap.
pub fn assess(object: &Value) -> Option<Health> {
    let text = |key: &str| object.get(key).and_then(Value::as_str).unwrap_or_default();
    let group = text("apiVersion")
        .split_once('/')
        .map_or("", |(group, _)| group);
    let object = &without_nulls(object);
    let by_conditions = || match decode(object) {
        Ok(decoded) => custom::health(decoded),
        Err(unknown) => Some(unknown),
    };
    match (group, text("kind")) {
        // A Job is assessed before the check for deletion, because a terminating Job still has a
        // valid result.
        ("batch", "Job") => Some(apply_rule(object, |job| of_job(&job))),
        _ if object.pointer("/metadata/deletionTimestamp").is_some() => {
            Some(Health::being_deleted())
        }
        ("", "Pod") => Some(apply_rule(object, |pod| of_pod(&pod, Lifetime::FromSpec))),
        ("", "PersistentVolumeClaim") => Some(apply_rule(object, services::pvc)),
        ("", "Service") => Some(apply_rule(object, services::service)),
        ("networking.k8s.io" | "extensions", "Ingress") => {
            Some(apply_rule(object, services::load_balancer))
        }
        ("apiregistration.k8s.io", "APIService") => Some(apply_rule(object, services::api_service)),
        ("apps", "Deployment") => Some(apply_rule(object, workloads::deployment)),
        ("apps", "StatefulSet") => Some(apply_rule(object, workloads::stateful_set)),
        ("apps", "DaemonSet") => Some(apply_rule(object, workloads::daemon_set)),
        ("apps", "ReplicaSet") => Some(apply_rule(object, workloads::replica_set)),
        ("autoscaling", "HorizontalPodAutoscaler") => Some(apply_rule(object, autoscaler::health)),
        ("radix.equinor.com", "RadixBatch") => radix_batch::health(object).or_else(by_conditions),
        _ => by_conditions(),
    }
}

/// Decodes the object for `rule`. An object that cannot be decoded has the health `Unknown`.
fn apply_rule<T: DeserializeOwned>(object: &Value, rule: impl FnOnce(T) -> Health) -> Health {
    match decode(object) {
        Ok(decoded) => rule(decoded),
        Err(unknown) => unknown,
    }
}

fn decode<T: DeserializeOwned>(object: &Value) -> Result<T, Health> {
    serde_path_to_error::deserialize(object)
        .map_err(|error| Health::new(Code::Unknown, format!("cannot read {error}")))
}

/// Removes null fields. The API server treats them as absent, and manifests often contain them.
fn without_nulls(value: &Value) -> Value {
    match value {
        Value::Object(fields) => (fields.iter())
            .filter(|(_, field)| !field.is_null())
            .map(|(key, field)| (key.clone(), without_nulls(field)))
            .collect(),
        Value::Array(items) => items.iter().map(without_nulls).collect(),
        scalar => scalar.clone(),
    }
}
