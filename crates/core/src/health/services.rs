use serde::{Deserialize, de::IgnoredAny};

use super::{Code, Health};
use crate::conditions::{self, Condition};

/// The fields that Service, Ingress, APIService and PersistentVolumeClaim have between them.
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
            Health::quoting(Code::Progressing, message, "the API is not available yet")
        }
    }
}

pub(super) fn volume_claim(claim: Object) -> Health {
    match claim.status.phase.as_str() {
        "Bound" => Health::healthy(),
        "Pending" => Health::progressing("the claim has no volume yet"),
        "Lost" => Health::new(Code::Degraded, "the claim has lost its volume"),
        other => Health::new(Code::Unknown, format!("the claim's phase is {other:?}")),
    }
}
