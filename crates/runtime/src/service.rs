//! A Service that gives the pods of an object one address.
//!
//! The Service selects a label whose value is the object's UID. The object's controller puts that label on the
//! pods that should get traffic, which need not be pods that it has created.

use drover_core::{meta::MetaExt, names::LABEL_LIMIT};
use k8s_openapi::api::core::v1::Service;
use serde::Serialize;
use serde_json::{Value, json};

use crate::{AppliedView, View, Write, json::items, names, template::controlled_by};

/// The label of the Service and of the pods that it selects.
pub const LABEL: &str = "drover.dev/service-of";

/// A cached Service.
pub type ServiceView = AppliedView<Service>;

/// The write that gives `owner` a Service with `ports`, or that deletes the `existing` one if there are none.
/// Returns `None` if nothing has to change.
pub fn sync(
    owner: &impl View,
    ports: Option<impl Serialize>,
    existing: Option<&ServiceView>,
) -> Option<Write> {
    let Some(ports) = ports else {
        return existing
            .filter(|it| !it.is_terminating())
            .map(Write::delete);
    };
    let labels = json!({LABEL: owner.uid_str()});
    let ports: Vec<_> = items(&json!(ports)).map(with_name).collect();
    let service = json!({
        "metadata": {"labels": labels, "ownerReferences": [controlled_by(owner)]},
        "spec": {"selector": labels, "ports": ports},
    });
    let name = existing.map_or_else(|| name(owner), |it| it.name().to_owned());
    Write::apply(&name, service, existing)
}

/// The DNS name of `service` within the cluster.
pub fn address(service: &ServiceView) -> String {
    let namespace = kube::Resource::meta(service)
        .namespace
        .as_deref()
        .unwrap_or_default();
    format!("{}.{namespace}.svc", service.name())
}

/// A Service with several ports needs a name for each.
fn with_name(port: &Value) -> Value {
    let mut port = port.clone();
    if port["name"].is_null() {
        let protocol = port["protocol"].as_str().unwrap_or("TCP").to_lowercase();
        port["name"] = format!("{protocol}-{}", port["port"]).into();
    }
    port
}

/// The owner's name, if a Service may have it.
fn name(owner: &impl View) -> String {
    let name = owner.name();
    if name.len() <= LABEL_LIMIT && name.starts_with(char::is_alphabetic) && !name.contains('.') {
        return name.to_owned();
    }
    names::join(
        &format!("s-{}", name.replace('.', "-")),
        &names::suffix([name]),
    )
}
