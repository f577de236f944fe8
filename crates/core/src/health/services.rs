//! The health of a Service, an Ingress, an APIService and a PersistentVolumeClaim (PVC).

use serde::{Deserialize, de::IgnoredAny};

use super::{Code, Health};
use crate::conditions::{self, Condition};

/// The union of the fields that are read from a Service, Ingress, APIService or
/// PersistentVolumeClaim.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Object {
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    r#type: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    conditions: Vec<Condition>,
    load_balancer: LoadBalancer,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct LoadBalancer {
    ingress: Vec<IgnoredAny>,
}

pub(super) fn service(service: Object) -> Health {
    if service.spec.r#type == "LoadBalancer" {
        load_balancer(service)
    } else {
        Health::healthy()
    }
}

pub(super) fn load_balancer(object: Object) -> Health {
    if object.status.load_balancer.ingress.is_empty() {
        return Health::progressing("the load balancer has no address yet");
    }
    Health::healthy()
}

pub(super) fn api_service(service: Object) -> Health {
    match conditions::find(&service.status.conditions, "Available") {
        Some(available) if available.is_true() => Health::healthy(),
        available => {
            let message = available.map_or("", |available| &available.message);
            Health::with_fallback(Code::Progressing, message, "the API is not available yet")
        }
    }
}

pub(super) fn pvc(pvc: Object) -> Health {
    match pvc.status.phase.as_str() {
        "Bound" => Health::healthy(),
        "Pending" => Health::progressing("the PVC is not bound to a volume yet"),
        "Lost" => Health::new(Code::Degraded, "the PVC has lost its volume"),
        other => Health::new(Code::Unknown, format!("the PVC's phase is {other:?}")),
    }
}
