//! Builds the Job template of a RadixDeployment's job component.

use std::collections::BTreeMap;

use drover_api::batch::APP_LABEL;
use drover_core::names::is_dns_subdomain;
use drover_runtime::template::PodTemplate;
use serde_json::{Value, json};

use super::{
    deployment::{Component, RadixDeployment},
    mounts::{Mounts, Variable, reference},
    resources::{
        COMPONENT_LABEL, CONFIG_MAP, JOB_TYPE, JOB_TYPE_LABEL, REGISTRATION, of_component,
    },
};
use crate::{
    inputs::{Blocked, Inputs, Kind, Query},
    model::template::{JobTemplate, container_resources},
    options::Options,
    reasons,
};

/// `referred_as` is the component's name as the batch spells it.
pub(super) fn render(
    deployment: &RadixDeployment,
    component: &Component,
    referred_as: &str,
    inputs: &Inputs<'_>,
    options: &Options,
) -> Result<JobTemplate, Blocked> {
    // All queries are made before the first error is returned, so that they are read concurrently.
    let app = &deployment.spec.appname;
    let registration = if is_dns_subdomain(app) {
        inputs.get(Query::Get(REGISTRATION, app.clone()))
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
    let extra_pull_secret = options
        .pull_secret
        .iter()
        .filter(|name| !name.is_empty())
        .map(|name| json!({"name": name}));
    let has_identity = component.identity.azure.is_some();
    let pod = PodTemplate::parse(json!({"spec": {
        "activeDeadlineSeconds": component.time_limit_seconds,
        "automountServiceAccountToken": false,
        "serviceAccountName": if has_identity { format!("{}-sa", component.name) } else { "default".into() },
        "imagePullSecrets": deployment.spec.image_pull_secrets.iter().cloned().chain(extra_pull_secret).collect::<Value>(),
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
            "resources": container_resources(&component.resources),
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
    // Radix parses the ID as a ULID, so an ID of only zeros means none, and the label is in upper case.
    let app_id = registration?
        .first()
        .and_then(|registration| registration.spec["appID"].as_str())
        .filter(|id| id.bytes().any(|digit| digit != b'0'))
        .map(str::to_ascii_uppercase);
    let labels = [
        (APP_LABEL, &**app),
        (COMPONENT_LABEL, referred_as),
        (JOB_TYPE_LABEL, JOB_TYPE),
    ];
    let generation = deployment
        .metadata
        .generation
        .unwrap_or_default()
        .to_string();
    Ok(JobTemplate {
        pod: pod
            .map_err(Blocked::Waiting)?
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
    })
}

fn literal(name: &str, value: &str) -> Variable {
    (name.into(), json!({"name": name, "value": value}))
}

fn variables(
    deployment: &RadixDeployment,
    component: &Component,
    inputs: &Inputs<'_>,
    options: &Options,
) -> Result<BTreeMap<String, Value>, Blocked> {
    let mut env: BTreeMap<_, _> = component
        .environment_variables
        .iter()
        .map(|(name, value)| literal(name, value))
        .collect();
    // This ConfigMap holds the edits that were made in Radix's console.
    for edits in inputs.get(Query::Get(
        CONFIG_MAP,
        format!("env-vars-{}", component.name),
    ))? {
        let names = edits
            .data
            .keys()
            .filter(|name| !name.starts_with("RADIX_") && !name.starts_with("RADIXOPERATOR_"));
        env.extend(names.map(|name| reference(name, "configMapKeyRef", edits.name())));
    }
    let spec = &deployment.spec;
    let radix_variables = [
        ("RADIX_APP", &*spec.appname),
        ("RADIX_ENVIRONMENT", &spec.environment),
        ("RADIX_COMPONENT", &component.name),
    ];
    env.extend(
        radix_variables
            .into_iter()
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

/// Radix derives the Secret's suffix with Go's random generator, so the Secret is found by its labels and the pattern of its name.
fn secrets(component: &Component, inputs: &Inputs<'_>) -> Result<Vec<Variable>, Blocked> {
    if component.secrets.is_empty() {
        return Ok(Vec::new());
    }
    let name = &component.name;
    let matches_pattern = |secret: &str| {
        secret
            .strip_prefix(&format!("{name}-"))
            .is_some_and(|suffix| suffix.len() == 8 && !suffix.contains(['-', '.']))
    };
    let all = inputs.get(of_component(Kind::SECRET, component))?.iter();
    let found: Vec<_> = all
        .filter(|secret| secret.label("radix-app-external-alias") == Some("false"))
        .map(|secret| secret.name())
        .filter(|name| matches_pattern(name))
        .collect();
    let [secret] = found[..] else {
        let wanted = format!(
            "one Secret {name}-<8 characters> with the labels radix-component={name} and radix-app-external-alias=false"
        );
        return Err(Blocked::waiting(
            reasons::SECRET_NOT_FOUND,
            format!(
                "the component's secrets need {wanted}, and there are {}",
                found.len()
            ),
        ));
    };
    Ok(component
        .secrets
        .iter()
        .map(|variable| reference(variable, "secretKeyRef", secret))
        .collect())
}
