//! Turns a Deployment or a StatefulSet into a CollaSet, and gives the steps that move its pods there. This module
//! does no I/O.

mod deployment;
mod stateful_set;
#[cfg(test)]
mod tests;

use drover_collaset_controller::preview;
use serde_json::{Value, json};

pub(crate) use deployment::from_deployment;
pub(crate) use stateful_set::from_stateful_set;

use crate::{
    kind::Kind,
    object::{Fields, Object},
};

/// The annotations that are about the old object, and not about the workload.
const DROPPED_ANNOTATIONS: [&str; 2] = [
    "deployment.kubernetes.io/revision",
    "kubectl.kubernetes.io/last-applied-configuration",
];

#[derive(Debug, thiserror::Error)]
pub(crate) enum ConvertError {
    #[error("it belongs to {0}, which would create it again")]
    Owned(String),
    #[error("its pods are not all on its latest revision; finish its rollout first")]
    RollingOut,
    #[error("spec.ordinals.start is not 0, and the IDs of a CollaSet begin at 0")]
    Ordinals,
    #[error("it is paused, so its template may be ahead of its pods")]
    Paused,
    #[error(
        "PVC {pvc} has another {field} than its template, so a CollaSet would hold its pod's updates"
    )]
    DifferentPvc { pvc: String, field: &'static str },
    #[error(transparent)]
    Template(#[from] preview::Error),
}

pub(crate) struct Conversion {
    pub(crate) set: Value,
    pub(crate) steps: Vec<Step>,
    /// What the CollaSet does differently, and what the steps leave to the user.
    pub(crate) notes: Vec<String>,
}

/// Some shell commands. No argument needs quoting, because each is made of names.
pub(crate) struct Step {
    pub(crate) purpose: &'static str,
    pub(crate) commands: Vec<String>,
}

impl Step {
    fn new(purpose: &'static str, commands: impl IntoIterator<Item = String>) -> Self {
        Self {
            purpose,
            commands: commands.into_iter().collect(),
        }
    }

    /// A second run of the script finds the old object gone, and goes on.
    fn check(source: &Object) -> Self {
        let (name, target) = (source.name(), source.target());
        let expected = format!("{}/{}", source.uid(), source.count("/metadata/generation"));
        Self::new(
            "Check that the old object is unchanged and that the cluster accepts the CollaSet, and keep a copy.",
            [
                format!(
                    "version=$(kubectl get {target} --ignore-not-found -o 'jsonpath={{.metadata.uid}}/{{.metadata.generation}}')"
                ),
                format!(
                    r#"[ -z "$version" ] || [ "$version" = {expected} ] || {{ echo '{target} has changed; convert it again' >&2; exit 1; }}"#
                ),
                format!("kubectl apply --dry-run=server -f {name}.yaml"),
                format!("cp {name}.yaml {name}.yaml.bak"),
            ],
        )
    }

    fn create(source: &Object) -> Self {
        let name = source.name();
        let wait = format!("kubectl wait --for=condition=Ready --timeout=30m collaset/{name}");
        Self::new(
            "Create the CollaSet, and wait for it.",
            [format!("kubectl apply -f {name}.yaml"), wait],
        )
    }
}

impl Conversion {
    /// The CollaSet with the fields that both kinds have.
    fn of(source: &Object) -> Result<Self, ConvertError> {
        if let Some(owner) = source.list("/metadata/ownerReferences").first() {
            return Err(ConvertError::Owned(format!(
                "{} {}",
                owner.text("/kind"),
                owner.text("/name")
            )));
        }
        let (resource, spec) = (Kind::CollaSet.resource(), source.at("/spec"));
        let mut annotations = source
            .at("/metadata/annotations")
            .as_object()
            .cloned()
            .unwrap_or_default();
        annotations.retain(|key, _| !DROPPED_ANNOTATIONS.contains(&&**key));
        let mut conversion = Self {
            set: json!({"apiVersion": resource.api_version, "kind": resource.kind, "spec": {"template": spec["template"]}}),
            steps: vec![Step::check(source)],
            notes: vec![format!(
                "Point autoscalers at the CollaSet, and remove the {} from your manifests.",
                source.text("/kind")
            )],
        };
        conversion.merge(json!({
            "metadata": {
                "name": source.name(),
                "namespace": source.namespace(),
                "labels": source.at("/metadata/labels"),
                "annotations": (!annotations.is_empty()).then_some(annotations),
            },
            "spec": {
                "replicas": spec["replicas"],
                "selector": spec["selector"],
                "minReadySeconds": spec["minReadySeconds"],
                "historyLimit": spec["revisionHistoryLimit"],
                "template": {"metadata": {"creationTimestamp": null}},
            },
        }));
        Ok(conversion)
    }

    /// Applies a merge patch to the CollaSet, so a field that is null is left out.
    fn merge(&mut self, patch: Value) {
        json_patch::merge(&mut self.set, &patch);
    }

    /// The lines of a shell script with the steps. `flags` are passed to each run of kubectl.
    pub(crate) fn script(&self, flags: &str) -> Vec<String> {
        let mut lines = vec![
            "set -e".to_owned(),
            format!(r#"kubectl() {{ command kubectl {flags} "$@"; }}"#),
        ];
        for Step { purpose, commands } in self.steps.iter().filter(|step| !step.commands.is_empty())
        {
            lines.push(format!("# {purpose}"));
            lines.extend_from_slice(commands);
        }
        lines.extend(self.notes.iter().map(|note| format!("# {note}")));
        lines
    }
}

/// A Deployment's or a StatefulSet's `maxUnavailable` as a number, because a CollaSet rounds a percentage up.
fn rounded_down(limit: &Value, replicas: u64) -> u64 {
    let percent = limit
        .as_str()
        .and_then(|text| text.strip_suffix('%')?.parse::<u64>().ok());
    percent.map_or(limit.as_u64().unwrap_or(0), |percent| {
        percent.saturating_mul(replicas) / 100
    })
}
