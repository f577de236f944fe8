//! A workspace is a PersistentVolumeClaim (PVC) that is made for one pod from an entry of `volumeClaimTemplates`.
//!
//! Ownership decides who may mount a workspace. A Pool's pod controls its own PVCs, so they are deleted with it.
//! A sandbox takes them over before it publishes the pod, and from then on they outlive the pod.

use drover_api::{sandbox::INDEX_LABEL, schema::RawObject};
use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    names::{LABEL_LIMIT, is_dns_subdomain},
};
use drover_runtime::{FieldValidation, Write, pvc, spec::invalid};
use k8s_openapi::{
    api::core::v1::PersistentVolumeClaim, apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::Resource;
use serde::Deserialize;
use serde_json::{Value, json};

/// The label of a workspace, with the name of its volume.
pub(crate) const LABEL: &str = "drover.dev/workspace";
/// The annotation of a pool pod with the names of its workspaces' volumes, separated by commas.
pub(crate) const POD_ANNOTATION: &str = "drover.dev/workspaces";

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = PersistentVolumeClaim)]
pub(crate) struct Workspace {
    #[serde(deserialize_with = "drover_core::meta::slim")]
    metadata: ObjectMeta,
}

impl Workspace {
    /// The name of the volume in the pod.
    pub(crate) fn volume(&self) -> &str {
        self.label(LABEL).unwrap_or_default()
    }

    /// The index of the sandbox's pod that mounts the workspace.
    pub(crate) fn index(&self) -> Option<usize> {
        self.label(INDEX_LABEL)?.parse().ok()
    }

    pub(crate) fn is_controlled_by(&self, owner: &impl MetaExt) -> bool {
        self.controller()
            .is_some_and(|it| it.uid == owner.uid_str())
    }
}

/// A valid entry of `volumeClaimTemplates`.
#[derive(Clone, Debug)]
pub(crate) struct ClaimTemplate {
    pub(crate) volume: String,
    json: Value,
}

impl ClaimTemplate {
    pub(crate) fn parse_all(templates: &[RawObject]) -> Result<Vec<Self>, Cause> {
        let mut all = Vec::<Self>::new();
        for (position, template) in templates.iter().enumerate() {
            let json = template.to_value();
            let volume = json["metadata"]["name"]
                .as_str()
                .unwrap_or_default()
                .to_owned();
            let field = format!("spec.volumeClaimTemplates[{position}].metadata.name");
            if volume.len() > LABEL_LIMIT || volume.contains('.') || !is_dns_subdomain(&volume) {
                return Err(invalid(
                    &field,
                    "must be a volume's name: up to 63 lower-case letters, digits and dashes",
                ));
            }
            if all.iter().any(|other| other.volume == volume) {
                return Err(invalid(&field, "is also the name of an earlier template"));
            }
            all.push(Self { volume, json });
        }
        Ok(all)
    }

    /// The write that creates the workspace `name`, which `owner` controls.
    pub(crate) fn create<'a>(
        &'a self,
        name: &str,
        owner: &impl Resource<DynamicType = ()>,
        labels: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Write {
        let labels = labels.into_iter().chain([(LABEL, &*self.volume)]);
        let mut claim = pvc::from_template(self.json.clone(), labels);
        claim["metadata"]["ownerReferences"] = json!([owner.controller_owner_ref(&())]);
        Write::create::<Workspace>(name, claim).with_field_validation(FieldValidation::Strict)
    }
}

/// The name of the workspace that a pool pod mounts as `volume`.
pub(crate) fn name_in_pool(pod: &str, volume: &str) -> String {
    format!("{pod}-{volume}")
}

/// The name of each workspace of a pool pod.
pub(crate) fn names_of_pool_pod(pod: &impl MetaExt) -> impl Iterator<Item = String> {
    let volumes = pod
        .annotation(POD_ANNOTATION)
        .into_iter()
        .flat_map(|it| it.split(','));
    volumes.map(|volume| name_in_pool(pod.name(), volume))
}
