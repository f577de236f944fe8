//! The objects that Radix creates for a component, and the labels by which they are found.
//!
//! A *component* is a job definition in a RadixDeployment of the Radix application platform.

use drover_api::batch::BATCH_LABEL;

use super::deployment::Component;
use crate::{
    inputs::{Blocked, InputObject, Kind, Query},
    reasons,
};

const COMPONENTS_VALUE: &str = "radix.components";

pub(crate) const CONFIG_MAP: Kind = Kind::new("ConfigMap", "api/v1", "configmaps");
pub(crate) const DEPLOYMENT: Kind =
    Kind::new("Deployment", "apis/apps/v1", "deployments").granted_by(COMPONENTS_VALUE);
pub(crate) const PVC: Kind = Kind::new("PersistentVolumeClaim", "api/v1", "persistentvolumeclaims")
    .granted_by(COMPONENTS_VALUE);
pub(crate) const SECRET_PROVIDER_CLASS: Kind = Kind {
    lists_specs: true,
    ..Kind::new(
        "SecretProviderClass",
        "apis/secrets-store.csi.x-k8s.io/v1",
        "secretproviderclasses",
    )
    .granted_by(COMPONENTS_VALUE)
};
/// A RadixRegistration describes an application. It supplies only an optional label, and a controller that
/// is confined to one namespace is not allowed to read it.
pub(crate) const REGISTRATION: Kind = Kind {
    is_namespaced: false,
    is_optional: true,
    ..Kind::new(
        "RadixRegistration",
        "apis/radix.equinor.com/v1",
        "radixregistrations",
    )
};

pub(super) const COMPONENT_LABEL: &str = "radix-component";
pub(super) const JOB_TYPE_LABEL: &str = "radix-job-type";
pub(super) const JOB_TYPE: &str = "job-scheduler";

/// The query for the objects of `kind` that belong to `component`.
pub(super) fn of_component(kind: Kind, component: &Component) -> Query {
    Query::List(kind, format!("{COMPONENT_LABEL}={}", component.name))
}

/// Checks that `secret` is labelled as a payload, or input file, of `component`. Only these labels prevent the
/// author of a batch from mounting any Secret in the namespace, or from learning its keys.
pub(crate) fn check_payload(secret: &InputObject, component: &Component) -> Result<(), Blocked> {
    let (secret_name, component_name) = (secret.name(), &component.name);
    if secret.label(JOB_TYPE_LABEL) == Some(JOB_TYPE)
        && secret.label(COMPONENT_LABEL) == Some(component_name)
        && secret.label(BATCH_LABEL).is_some()
    {
        return Ok(());
    }
    let message = format!(
        "Secret {secret_name} is not a payload: it needs the labels {JOB_TYPE_LABEL}={JOB_TYPE}, \
         {COMPONENT_LABEL}={component_name} and {BATCH_LABEL}"
    );
    Err(Blocked::waiting(reasons::INVALID_PAYLOAD, message))
}
