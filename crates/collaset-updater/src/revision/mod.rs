//! Revisions: the templates that a set has had, stored as ControllerRevisions.

mod meaning;

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{
    json::as_go_prints,
    names,
    template::{PodTemplate, controlled_by},
};
use k8s_openapi::{api::apps::v1::ControllerRevision, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::Resource;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::CollaSet;

pub(crate) const HASH_LABEL: &str = "controller.kubernetes.io/hash";
const COLLISION_LABEL: &str = "controller.kubernetes.io/collision";

/// A pod template as written, and in a form to compare.
#[derive(Clone, Debug)]
pub(crate) struct Template {
    pub(crate) written: PodTemplate,
    pub(crate) meaning: PodTemplate,
}

impl Template {
    pub(crate) fn parse(json: &Value) -> Result<Self, Cause> {
        let written = PodTemplate::parse(json)?;
        Ok(Self { meaning: meaning::of(written.clone()), written })
    }
}

/// A ControllerRevision, decoded once when it enters the cache.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = ControllerRevision)]
#[serde(from = "Stored")]
pub(crate) struct Revision {
    pub(crate) metadata: ObjectMeta,
    pub(crate) number: i64,
    /// `None` if it is not a CollaSet's, or holds more than a pod template that we can read.
    pub(crate) template: Option<Box<Template>>,
}

#[derive(Deserialize)]
struct Stored {
    #[serde(deserialize_with = "drover_core::meta::slim")]
    metadata: ObjectMeta,
    #[serde(default)]
    revision: i64,
    #[serde(default)]
    data: Value,
}

impl From<Stored> for Revision {
    fn from(Stored { metadata, revision, data }: Stored) -> Self {
        let mut revision = Self { metadata, number: revision, template: None };
        let spec = &data["spec"];
        if revision.controller().is_some_and(|owner| owner.kind == CollaSet::kind(&()))
            && spec["volumeClaimTemplates"].is_null()
        {
            revision.template = Template::parse(&spec["template"]).ok().map(Box::new);
        }
        revision
    }
}

impl Revision {
    pub(crate) fn collision_count(&self) -> i32 {
        self.label(COLLISION_LABEL).and_then(|count| count.parse().ok()).unwrap_or(0)
    }
}

/// A revision that has yet to be stored.
pub(crate) struct Draft {
    pub(crate) name: String,
    hash: String,
    collision_count: i32,
    data: Value,
}

impl Draft {
    /// The revision of `template`, under the first of its possible names that is free.
    pub(crate) fn new(set: &CollaSet, template: &PodTemplate, is_taken: impl Fn(&str) -> bool) -> Self {
        let data = data(template.clone());
        let mut collision_count = set.status.as_ref().map_or(0, |status| status.collision_count);
        loop {
            let hash = hash(&data, collision_count);
            let name = name(set.name(), &hash);
            if !is_taken(&name) {
                return Self { name, hash, collision_count, data };
            }
            collision_count = collision_count.wrapping_add(1);
        }
    }

    pub(crate) fn to_json(&self, set: &CollaSet, number: i64) -> Value {
        let mut labels =
            set.spec.selector.as_ref().and_then(|selector| selector.match_labels.clone()).unwrap_or_default();
        labels.extend([
            (HASH_LABEL.into(), self.hash.clone()),
            (COLLISION_LABEL.into(), self.collision_count.to_string()),
        ]);
        json!({"metadata": {"labels": labels, "ownerReferences": [controlled_by(set)]}, "revision": number, "data": self.data})
    }
}

/// In the shape that KusionStack's Go types give, so that a simple template gets the same name.
fn data(mut template: PodTemplate) -> Value {
    for container in &mut template.containers {
        container.entry("resources").or_insert(json!({}));
    }
    let mut template = template.into_json();
    if let Value::Object(metadata) = &mut template["metadata"] {
        metadata.retain(|_, value| *value != json!({}) && *value != json!([]));
        metadata.insert("creationTimestamp".into(), Value::Null);
    }
    template["$patch"] = json!("replace");
    json!({"spec": {"template": template}})
}

/// 32-bit FNV-1 of the data as Go prints it, in Kubernetes' alphabet without vowels.
fn hash(data: &Value, collision_count: i32) -> String {
    let text = format!("{}{collision_count}", as_go_prints(data));
    let hash =
        text.bytes().fold(0x811c_9dc5_u32, |hash, byte| hash.wrapping_mul(0x0100_0193) ^ u32::from(byte));
    hash.to_string().bytes().map(|digit| char::from(b"456789bcdf"[usize::from(digit - b'0')])).collect()
}

fn name(owner: &str, hash: &str) -> String {
    let name = names::join(&owner.replace('.', "-"), hash);
    match name.find(|c: char| c.is_ascii_alphabetic()) {
        Some(first_letter) => name[first_letter..].to_owned(),
        None => name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_simple_template_gets_kusionstacks_hash() {
        let template = json!({"metadata": {"labels": {"app": "foo"}}, "spec": {"containers": [{"name": "c", "image": "a"}]}});
        assert_eq!(hash(&data(PodTemplate::parse(template).unwrap()), 0), "64785cc885");
    }

    #[test]
    fn a_name_is_fit_for_a_label() {
        assert_eq!(name("7-up.example", "64785cc885"), "up-example-64785cc885");
        assert_eq!(name(&"a".repeat(253), "64785cc885").len(), 63);
    }
}
