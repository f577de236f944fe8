//! The network of the pods of a BatchSandbox or a Pool.

use k8s_openapi::api::networking::v1::{NetworkPolicyEgressRule, NetworkPolicyIngressRule};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::schema::is_default;

/// A NetworkPolicy for the pods, which is created before the first of them. The pods accept connections only from
/// the controller and from allowIngress. The cluster's network plugin must enforce NetworkPolicies.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Network {
    /// Where the pods may connect to. Internet allows public addresses and the cluster's DNS. None allows nothing.
    /// Open leaves egress to the namespace's other policies. Defaults to Internet.
    #[serde(default)]
    pub egress: Egress,
    /// Further destinations, as the egress rules of a NetworkPolicy. Each rule needs `to`.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 64))]
    pub allow_egress: Vec<NetworkPolicyEgressRule>,
    /// The clients that may connect, as the ingress rules of a NetworkPolicy. Each rule needs `from`.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 64))]
    pub allow_ingress: Vec<NetworkPolicyIngressRule>,
    /// Set it to true to let egress: Internet open the internet even if another NetworkPolicy limits the egress
    /// of the pods. Defaults to false, which leaves that limit in force.
    #[serde(default, skip_serializing_if = "is_default")]
    pub extend_other_policies: bool,
}

/// Where pods may connect to.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum Egress {
    /// Public addresses, and the cluster's DNS.
    #[default]
    Internet,
    /// Nothing.
    None,
    /// Whatever the namespace's other policies allow.
    Open,
}
