//! Builds the Job template of a component, as Radix's own operator does.
//!
//! A *component* is a job definition in a RadixDeployment of the Radix application platform.

use std::collections::BTreeMap;

use drover_api::batch::APP_LABEL;
use drover_core::names::is_dns_subdomain;
use drover_runtime::template::PodTemplate;
use serde_json::{Value, json};

use super::{
    component::ComponentRef,
    deployment::Component,
    mounts::{Mounts, Variable, variable_from},
    resources::{
        COMPONENT_LABEL, CONFIG_MAP, JOB_TYPE, JOB_TYPE_LABEL, REGISTRATION, of_component,
    },
};
use crate::{
    inputs::{Blocked, InputObject, Inputs, Kind, Query},
    model::template::{JobTemplate, container_resources},
    options::Options,
    reasons,
};

const GENERATION_ANNOTATION: &str = "radix.equinor.com/radix-deployment-observed-generation";

/// The template for the Jobs of the component. It fails while an object that the pods need is missing.
pub(crate) fn job_template(
    reference: &ComponentRef,
    inputs: &Inputs<'_>,
    options: &Options,
) -> Result<JobTemplate, Blocked> {
    let (deployment, component) = (&reference.deployment, reference.component());
    // All queries are made before the first error is returned, so that they are read concurrently.
    let labels = labels(reference, inputs);
    let variables = variables(reference, inputs, options);
    let secrets = secrets(component, inputs);
    let mounts = Mounts::of(deployment, component, inputs)?;
    let mut env = variables?;
    env.extend(secrets?.into_iter().chain(mounts.variables));

    let seccomp = json!({"type": "RuntimeDefault"});
    let ports = component.ports.iter();
    let ports = ports.map(|port| json!({"name": port.name, "containerPort": port.port}));
    let mut pull_secrets = deployment.spec.image_pull_secrets.clone();
    let default_secret = options.pull_secret.iter().filter(|name| !name.is_empty());
    pull_secrets.extend(default_secret.map(|name| json!({"name": name})));
    let has_identity = component.identity.azure.is_some();
    let pod = PodTemplate::parse(json!({"spec": {
        "activeDeadlineSeconds": component.time_limit_seconds,
        "automountServiceAccountToken": false,
        "serviceAccountName": if has_identity { format!("{}-sa", component.name) } else { "default".into() },
        "imagePullSecrets": pull_secrets,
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
    let identity_label = has_identity.then_some(("azure.workload.identity/use", "true"));
    let generation = deployment.metadata.generation.unwrap_or_default();
    Ok(JobTemplate {
        labels: labels?,
        pod: pod.map_err(Blocked::Waiting)?.with_labels(identity_label),
        job_annotations: [(GENERATION_ANNOTATION.into(), generation.to_string())].into(),
        payload_path: component.payload.clone().unwrap_or_default().path,
    })
}

const APP_ID_LABEL: &str = "radix-app-id";
/// The keys of the labels that a component adds to a Job, its Service and its pods.
pub(crate) const LABELS: [&str; 4] = [APP_LABEL, COMPONENT_LABEL, JOB_TYPE_LABEL, APP_ID_LABEL];

fn labels(
    reference: &ComponentRef,
    inputs: &Inputs<'_>,
) -> Result<BTreeMap<String, String>, Blocked> {
    let app = &reference.deployment.spec.appname;
    let mut labels = BTreeMap::from([
        (APP_LABEL.into(), app.clone()),
        (COMPONENT_LABEL.into(), reference.referred_as.clone()),
        (JOB_TYPE_LABEL.into(), JOB_TYPE.into()),
    ]);
    // Radix parses the ID as a ULID, so an ID of only zeros means none, and the label is in upper case.
    if is_dns_subdomain(app)
        && let [registration] = inputs.get(Query::Get(REGISTRATION, app.clone()))?
        && let Some(id) = registration.spec["appID"].as_str()
        && id.bytes().any(|digit| digit != b'0')
    {
        labels.insert(APP_ID_LABEL.into(), id.to_ascii_uppercase());
    }
    Ok(labels)
}

fn literal(name: &str, value: &str) -> Variable {
    (name.into(), json!({"name": name, "value": value}))
}

/// The environment variables that do not come from a Secret, by name.
fn variables(
    reference: &ComponentRef,
    inputs: &Inputs<'_>,
    options: &Options,
) -> Result<BTreeMap<String, Value>, Blocked> {
    let (spec, component) = (&reference.deployment.spec, reference.component());
    let declared = component.environment_variables.iter();
    let mut env: BTreeMap<_, _> = declared.map(|(name, value)| literal(name, value)).collect();
    // This ConfigMap holds the edits that were made in Radix's web console.
    let config_map = format!("env-vars-{}", component.name);
    for edits in inputs.get(Query::Get(CONFIG_MAP, config_map))? {
        let is_reserved =
            |name: &str| name.starts_with("RADIX_") || name.starts_with("RADIXOPERATOR_");
        let names = edits.data.keys().filter(|name| !is_reserved(name));
        env.extend(names.map(|name| variable_from(name, "configMapKeyRef", edits.name())));
    }
    env.extend([
        literal("RADIX_APP", &spec.appname),
        literal("RADIX_ENVIRONMENT", &spec.environment),
        literal("RADIX_COMPONENT", &component.name),
    ]);
    let of_cluster = options.cluster_variables();
    env.extend(of_cluster.map(|(name, value)| literal(name, value)));
    if !component.ports.is_empty() {
        let ports = || component.ports.iter();
        let numbers: Vec<_> = ports().map(|port| port.port.to_string()).collect();
        let names: Vec<_> = ports().map(|port| &*port.name).collect();
        env.extend([
            literal("RADIX_PORTS", &format!("({})", numbers.join(" "))),
            literal("RADIX_PORT_NAMES", &format!("({})", names.join(" "))),
        ]);
    }
    Ok(env)
}

/// The environment variables that come from the component's Secret. Radix derives the suffix of the Secret's
/// name with Go's random generator, so the Secret is found by its labels and the pattern of its name.
fn secrets(component: &Component, inputs: &Inputs<'_>) -> Result<Vec<Variable>, Blocked> {
    if component.secrets.is_empty() {
        return Ok(Vec::new());
    }
    let name = &component.name;
    let is_match = |secret: &&InputObject| {
        let suffix = secret.name().strip_prefix(&format!("{name}-"));
        secret.label("radix-app-external-alias") == Some("false")
            && suffix.is_some_and(|suffix| suffix.len() == 8 && !suffix.contains(['-', '.']))
    };
    let all = inputs.get(of_component(Kind::SECRET, component))?;
    let found: Vec<_> = all.iter().filter(is_match).collect();
    let [secret] = found[..] else {
        let message = format!(
            "the component's secrets need one Secret {name}-<8 characters> with the labels \
             radix-component={name} and radix-app-external-alias=false, and there are {}",
            found.len()
        );
        return Err(Blocked::waiting(reasons::SECRET_NOT_FOUND, message));
    };
    let variable = |key: &String| variable_from(key, "secretKeyRef", secret.name());
    Ok(component.secrets.iter().map(variable).collect())
}
