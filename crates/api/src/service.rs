//! The Service that gives an object's pods one address.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A ClusterIP Service for the object's ready pods. Its DNS name is in status.address, and stays the same when a
/// pod is replaced.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ServiceSpec {
    /// The ports of the Service.
    #[schemars(length(min = 1, max = 32))]
    pub ports: Vec<ServicePort>,
}

/// One port of a Service.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ServicePort {
    /// The name of the port. Defaults to the protocol and the number, such as tcp-8080.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), pattern("^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))]
    pub name: Option<String>,
    /// The port that clients connect to.
    #[schemars(range(min = 1, max = 65_535))]
    pub port: i32,
    /// The port on which the pod listens. Defaults to port.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 65_535))]
    pub target_port: Option<i32>,
    /// The protocol of the port: TCP, UDP or SCTP. Defaults to TCP.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocol: Option<Protocol>,
}

/// The protocol of a port.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
    /// SCTP.
    Sctp,
}
