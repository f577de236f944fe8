//! Checks that a controller's service account has the permissions that its chart values call for. The chart
//! lists them on the Deployment, also when the user manages the roles.

use std::fmt;

use k8s_openapi::api::rbac::v1::PolicyRule;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Check, Finding, Verdict, first_few};
use crate::object::{Fields, Object};

const PERMISSIONS_ANNOTATION: &str = "drover.dev/permissions";

#[derive(Deserialize)]
struct Role {
    /// This is empty for a ClusterRole.
    namespace: String,
    rules: Vec<PolicyRule>,
}

/// One verb on one resource.
pub(crate) struct Permission {
    pub(crate) namespace: Option<String>,
    verb: String,
    group: String,
    /// A resource such as `pods`, or a subresource such as `pods/status`.
    resource: String,
    name: Option<String>,
}

impl Permission {
    /// Returns the permissions that a controller's Deployment lists, or `None` if it has no such list.
    pub(crate) fn needed_by(deployment: &Object) -> Option<Vec<Self>> {
        let roles: Vec<Role> =
            serde_json::from_value(deployment.json_annotation(PERMISSIONS_ANNOTATION)).ok()?;
        let mut needed = Vec::new();
        for Role { namespace, rules } in roles {
            for rule in rules {
                for resource in rule.resources.iter().flatten() {
                    needed.extend(rule.verbs.iter().map(|verb| {
                        Self {
                            namespace: Some(namespace.clone()).filter(|it| !it.is_empty()),
                            verb: verb.clone(),
                            group: rule
                                .api_groups
                                .iter()
                                .flatten()
                                .next()
                                .cloned()
                                .unwrap_or_default(),
                            resource: resource.clone(),
                            name: rule.resource_names.iter().flatten().next().cloned(),
                        }
                    }));
                }
            }
        }
        Some(needed)
    }

    /// Returns the spec of an access review that asks whether the Deployment's pods have this permission.
    pub(crate) fn review(&self, deployment: &Object) -> Value {
        let (resource, subresource) = self
            .resource
            .split_once('/')
            .unwrap_or((&self.resource, ""));
        let namespace = deployment.namespace();
        json!({
            "user": format!("system:serviceaccount:{namespace}:{}", service_account(deployment)),
            "groups": ["system:authenticated", "system:serviceaccounts", format!("system:serviceaccounts:{namespace}")],
            "resourceAttributes": {
                "namespace": self.namespace,
                "verb": self.verb,
                "group": self.group,
                "resource": resource,
                "subresource": subresource,
                "name": self.name,
            },
        })
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.verb, self.resource)?;
        self.namespace
            .iter()
            .try_for_each(|it| write!(formatter, " in {it}"))
    }
}

fn service_account(deployment: &Object) -> &str {
    deployment.text("/spec/template/spec/serviceAccountName")
}

pub(crate) fn check(deployment: &Object, checked: usize, missing: &[String]) -> Finding {
    let account = format!(
        "the service account {}/{}",
        deployment.namespace(),
        service_account(deployment)
    );
    if missing.is_empty() {
        Check::Permissions.finds(
            Verdict::Passed,
            format!("{account} has all {checked} permissions that were checked"),
        )
    } else {
        Check::Permissions.finds(
            Verdict::Failed,
            format!("{account} may not {}", first_few(missing)),
        )
    }
}
