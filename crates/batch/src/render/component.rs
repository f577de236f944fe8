//! The pod of a RadixDeployment's job component.

use std::collections::BTreeMap;

use drover_core::conditions::Cause;
use drover_core::names::is_dns_subdomain;
use drover_runtime::template::PodTemplate;
use serde_json::{Value, json};

use super::{Blueprint, mounts::Mounts, overrides};
use crate::{
    Options,
    api::APP_LABEL,
    deployment::{Component, RadixDeployment},
    inputs::{Hold, Inputs, Kind, Query},
};

pub(super) fn blueprint(
    deployment: &RadixDeployment,
    component: &Component,
    referred_as: &str,
    inputs: &Inputs,
    options: &Options,
) -> Result<Blueprint, Hold> {
    // Each is asked before any is judged, so that they are read together.
    let app = &deployment.spec.appname;
    let registration = if is_dns_subdomain(app) {
        inputs.get(Query::Named(Kind::RadixRegistration, app.clone()))
    } else {
        Ok(&[][..])
    };
    let (variables, secrets) = (
        variables(deployment, component, inputs, options),
        secrets(component, inputs),
    );
    let mounts = Mounts::of(deployment, component, inputs)?;
    let mut env = variables?;
    env.extend(secrets?.into_iter().chain(mounts.variables));

    let seccomp = json!({"type": "RuntimeDefault"});
    let ports = component
        .ports
        .iter()
        .map(|port| json!({"name": port.name, "containerPort": port.port}));
    let own_secret = options
        .pull_secret
        .iter()
        .filter(|name| !name.is_empty())
        .map(|name| json!({"name": name}));
    let has_identity = component.identity.azure.is_some();
    let pod = PodTemplate::parse(json!({"spec": {
        "activeDeadlineSeconds": component.time_limit_seconds,
        "automountServiceAccountToken": false,
        "serviceAccountName": if has_identity { format!("{}-sa", component.name) } else { "default".into() },
        "imagePullSecrets": deployment.spec.image_pull_secrets.iter().cloned().chain(own_secret).collect::<Value>(),
        "securityContext": {"runAsNonRoot": true, "seccompProfile": seccomp},
        "volumes": mounts.volumes,
        "containers": [{
            "name": component.name,
            "image": component.image,
            "imagePullPolicy": "Always",
            "command": component.command,
            "args": component.args,
            "env": env.into_values().collect::<Value>(),
            "ports": ports.collect::<Value>(),
            "resources": overrides::resources(&component.resources),
            "volumeMounts": mounts.mounts,
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": component.run_as_user,
                "readOnlyRootFilesystem": component.read_only_file_system,
                "privileged": false,
                "allowPrivilegeEscalation": false,
                "seccompProfile": seccomp,
            },
        }],
    }}));
    // Radix reads it as a ULID: all zeros mean none, and its label is in upper case.
    let app_id = registration?
        .first()
        .and_then(|registration| registration.spec["appID"].as_str())
        .filter(|id| id.bytes().any(|digit| digit != b'0'))
        .map(str::to_ascii_uppercase);
    let labels = [
        (APP_LABEL, &**app),
        ("radix-component", referred_as),
        ("radix-job-type", "job-scheduler"),
    ];
    let generation = deployment
        .metadata
        .generation
        .unwrap_or_default()
        .to_string();
    Ok(Blueprint {
        pod: pod
            .map_err(Hold::Waiting)?
            .with_labels(has_identity.then_some(("azure.workload.identity/use", "true"))),
        labels: labels
            .into_iter()
            .chain(app_id.as_deref().map(|id| ("radix-app-id", id)))
            .map(|(key, value)| (key.into(), value.into()))
            .collect(),
        job_annotations: [(
            "radix.equinor.com/radix-deployment-observed-generation".into(),
            generation,
        )]
        .into(),
        payload_path: component
            .payload
            .as_ref()
            .map(|payload| payload.path.clone())
            .unwrap_or_default(),
        component: Some(component.clone()),
    })
}

/// An entry of `env`, under its name.
pub(super) type Variable = (String, Value);

fn literal(name: &str, value: &str) -> Variable {
    (name.into(), json!({"name": name, "value": value}))
}

/// `kind` is `secretKeyRef` or `configMapKeyRef`.
pub(super) fn reference(name: &str, kind: &str, object: &str) -> Variable {
    (
        name.into(),
        json!({"name": name, "valueFrom": {kind: {"name": object, "key": name}}}),
    )
}

fn variables(
    deployment: &RadixDeployment,
    component: &Component,
    inputs: &Inputs,
    options: &Options,
) -> Result<BTreeMap<String, Value>, Hold> {
    let mut env: BTreeMap<_, _> = component
        .environment_variables
        .iter()
        .map(|(name, value)| literal(name, value))
        .collect();
    // It holds the edits that were made in Radix's console.
    for edits in inputs.get(Query::Named(
        Kind::ConfigMap,
        format!("env-vars-{}", component.name),
    ))? {
        let names = edits
            .data
            .keys()
            .filter(|name| !name.starts_with("RADIX_") && !name.starts_with("RADIXOPERATOR_"));
        env.extend(names.map(|name| reference(name, "configMapKeyRef", edits.name())));
    }
    let spec = &deployment.spec;
    let own = [
        ("RADIX_APP", &*spec.appname),
        ("RADIX_ENVIRONMENT", &spec.environment),
        ("RADIX_COMPONENT", &component.name),
    ];
    env.extend(
        own.into_iter()
            .chain(options.cluster_variables())
            .map(|(name, value)| literal(name, value)),
    );
    if !component.ports.is_empty() {
        let (numbers, names): (Vec<_>, Vec<_>) = component
            .ports
            .iter()
            .map(|p| (p.port.to_string(), &*p.name))
            .unzip();
        env.extend([
            literal("RADIX_PORTS", &format!("({})", numbers.join(" "))),
            literal("RADIX_PORT_NAMES", &format!("({})", names.join(" "))),
        ]);
    }
    Ok(env)
}

/// Radix derives the Secret's suffix with Go's random generator, so it is found by its shape and labels.
fn secrets(component: &Component, inputs: &Inputs) -> Result<Vec<Variable>, Hold> {
    if component.secrets.is_empty() {
        return Ok(Vec::new());
    }
    let name = &component.name;
    let has_shape = |secret: &str| {
        secret
            .strip_prefix(&format!("{name}-"))
            .is_some_and(|suffix| suffix.len() == 8 && !suffix.contains(['-', '.']))
    };
    let all = inputs
        .get(Query::OfComponent(Kind::Secret, name.clone()))?
        .iter();
    let found: Vec<_> = all
        .filter(|secret| secret.label("radix-app-external-alias") == Some("false"))
        .map(|secret| secret.name())
        .filter(|name| has_shape(name))
        .collect();
    let [secret] = found[..] else {
        let wanted = format!(
            "one Secret {name}-<8 characters> with the labels radix-component={name} and radix-app-external-alias=false"
        );
        return Err(Hold::Waiting(Cause::new(
            "SecretNotFound",
            format!(
                "the component's secrets need {wanted}, and there are {}",
                found.len()
            ),
        )));
    };
    Ok(component
        .secrets
        .iter()
        .map(|variable| reference(variable, "secretKeyRef", secret))
        .collect())
}
