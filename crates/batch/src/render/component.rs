//! The pod of a RadixDeployment's job component.

use std::collections::BTreeMap;

use drover_core::conditions::Cause;
use drover_runtime::{spec, template::PodTemplate};
use serde_json::{Value, json};

use super::{Blueprint, Origin, overrides};
use crate::deployment::{Component, RadixDeployment};

/// Three days: a pod that may run for longer must not keep its node from being scaled away.
const LONG_LIVED_SECONDS: i64 = 259_200;

/// `referred_as` is the component's name as the batch spells it, which is what the labels hold.
pub(super) fn blueprint(
    deployment: &RadixDeployment,
    component: &Component,
    referred_as: &str,
) -> Result<Blueprint, Cause> {
    // A job must never start with a secret or a mount left out.
    spec::refuse_unsupported([
        ("the component's field secrets", !component.secrets.is_empty()),
        ("the component's field secretRefs", !component.secret_refs.azure_key_vaults.is_empty()),
        ("the component's field volumeMounts", !component.volume_mounts.is_empty()),
        ("the component's field identity", component.identity.azure.is_some()),
        ("the component's field node", !component.node.gpu.is_empty()),
    ])?;
    let seccomp = json!({"type": "RuntimeDefault"});
    let ports = component.ports.iter().map(|port| json!({"name": port.name, "containerPort": port.port}));
    let pod = PodTemplate::parse(json!({"spec": {
        "activeDeadlineSeconds": component.time_limit_seconds,
        "automountServiceAccountToken": false,
        "serviceAccountName": "default",
        "imagePullSecrets": deployment.spec.image_pull_secrets,
        "securityContext": {"runAsNonRoot": true, "seccompProfile": seccomp},
        "containers": [{
            "name": component.name,
            "image": component.image,
            "imagePullPolicy": "Always",
            "command": component.command,
            "args": component.args,
            "env": environment(deployment, component),
            "ports": ports.collect::<Value>(),
            "resources": overrides::resources(&component.resources),
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": component.run_as_user,
                "readOnlyRootFilesystem": component.read_only_file_system,
                "privileged": false,
                "allowPrivilegeEscalation": false,
                "seccompProfile": seccomp,
            },
        }],
    }}))?;
    let labels = [
        ("radix-app", &*deployment.spec.appname),
        ("radix-component", referred_as),
        ("radix-job-type", "job-scheduler"),
    ];
    let generation = deployment.metadata.generation.unwrap_or_default().to_string();
    Ok(Blueprint {
        pod,
        labels: labels.map(|(key, value)| (key.into(), value.into())).into(),
        job_annotations: [("radix.equinor.com/radix-deployment-observed-generation".into(), generation)]
            .into(),
        backoff_limit: component.backoff_limit,
        failure_policy: component.failure_policy.clone(),
        runtime: component.runtime.clone(),
        origin: Origin::Component { safe_to_restart: component.safe_to_restart },
    })
}

pub(super) fn is_long_lived(pod: &PodTemplate) -> bool {
    pod.spec
        .get("activeDeadlineSeconds")
        .and_then(Value::as_i64)
        .is_none_or(|limit| limit >= LONG_LIVED_SECONDS)
}

/// Sorted by name.
fn environment(deployment: &RadixDeployment, component: &Component) -> Value {
    let mut variables: BTreeMap<&str, String> =
        component.environment_variables.iter().map(|(name, value)| (&**name, value.clone())).collect();
    variables.extend([
        ("RADIX_APP", deployment.spec.appname.clone()),
        ("RADIX_ENVIRONMENT", deployment.spec.environment.clone()),
        ("RADIX_COMPONENT", component.name.clone()),
    ]);
    if !component.ports.is_empty() {
        let (numbers, names): (Vec<_>, Vec<_>) =
            component.ports.iter().map(|p| (p.port.to_string(), &*p.name)).unzip();
        variables.insert("RADIX_PORTS", format!("({})", numbers.join(" ")));
        variables.insert("RADIX_PORT_NAMES", format!("({})", names.join(" ")));
    }
    variables.into_iter().map(|(name, value)| json!({"name": name, "value": value})).collect()
}
