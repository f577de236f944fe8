//! The data of a ControllerRevision: the templates of a CollaSet, or what a PodDecoration adds to
//! pods.

use std::sync::Arc;

use drover_api::schema::RawObject;
use drover_core::{
    conditions::Cause,
    names::{LABEL_LIMIT, is_dns_subdomain},
};
use drover_runtime::{
    json::items,
    spec,
    template::{Object, PodTemplate},
};
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;
use serde_json::{Value, json};

use super::normalize;
use crate::{
    api::{CollaSetSpec, DecorationTemplate, PodDecorationSpec, keys},
    compat::{decorations::with_defaults, go_types},
};

/// A reconcile holds a copy of a template for each object that it creates, so this limit bounds its
/// memory.
const SIZE_LIMIT: usize = 256 * 1024;

pub(crate) enum RevisionContent {
    Set(Arc<SetTemplates>),
    Decoration(Box<DecorationContent>),
}

/// The templates from which a set creates pods and PVCs.
#[derive(Clone, Debug)]
pub(crate) struct SetTemplates {
    pub(crate) pod: PodTemplate,
    /// The list is sorted by name.
    pub(crate) pvcs: Vec<PvcTemplate>,
}

#[derive(Clone, Debug)]
pub(crate) struct PvcTemplate {
    pub(crate) name: String,
    /// Unlike `normalized`, this form keeps the default values that the user has spelled out.
    pub(crate) written: Value,
    pub(crate) hash: String,
    normalized: Object,
}

/// What a decoration adds to a pod.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct DecorationContent {
    #[serde(default)]
    pub(crate) template: DecorationTemplate,
    /// Decorations are applied in order of rising weight.
    pub(crate) weight: Option<i32>,
}

/// The fields of a set's spec that a revision stores. `serviceName` is stored as the template's `subdomain`.
pub(crate) fn set_fields(set: &CollaSetSpec) -> Value {
    let mut pod = set.template.as_ref().map(RawObject::to_value);
    if !set.service_name.is_empty()
        && let Some(Value::Object(spec)) = pod.as_mut().and_then(|pod| pod.get_mut("spec"))
    {
        spec.insert("subdomain".into(), json!(set.service_name));
    }
    let pvcs = Value::from_iter(set.volume_claim_templates.iter().map(RawObject::to_value));
    Value::from_iter([("template", pod.into()), ("volumeClaimTemplates", pvcs)])
}

/// The fields of a decoration's spec that a revision stores.
pub(crate) fn decoration_fields(decoration: &PodDecorationSpec) -> Result<Value, Cause> {
    let template = serde_json::to_value(with_defaults(decoration.template.clone()))
        .map_err(|error| spec::invalid("spec.template", &error.to_string()))?;
    Ok(json!({"template": template, "weight": decoration.weight}))
}

/// The 32-bit FNV-1 hash of `text`, in Kubernetes' alphabet without vowels.
pub(super) fn hash(text: &str) -> String {
    let hash = text.bytes().fold(0x811c_9dc5_u32, |hash, byte| {
        hash.wrapping_mul(0x0100_0193) ^ u32::from(byte)
    });
    let encode = |digit: u8| char::from(b"456789bcdf"[usize::from(digit - b'0')]);
    hash.to_string().bytes().map(encode).collect()
}

/// The `data` of the ControllerRevision that stores `fields`.
pub(super) fn data(mut fields: Value) -> Value {
    if let Value::Object(fields) = &mut fields {
        go_types::rewrite("", fields);
    }
    if let Value::Object(template) = &mut fields["template"] {
        template.insert("$patch".into(), json!("replace"));
    }
    json!({"spec": fields})
}

fn check_size(field: &str, value: &Value) -> Result<usize, Cause> {
    let what = format!("the size of {field} in bytes");
    spec::within(&what, spec::json_size(value), SIZE_LIMIT)
}

impl RevisionContent {
    pub(crate) fn parse_set(fields: &Value) -> Result<Self, Cause> {
        if fields["template"].is_null() {
            return Err(spec::invalid("spec.template", "is required"));
        }
        let pod = PodTemplate::parse(&fields["template"])?;
        let written = &fields["volumeClaimTemplates"];
        check_size("spec.volumeClaimTemplates", written)?;
        let mut pvcs = Vec::<PvcTemplate>::new();
        for (position, written) in items(written).enumerate() {
            let pvc = PvcTemplate::new(written.as_object().cloned().unwrap_or_default());
            let is_legal = is_dns_subdomain(&pvc.name)
                && !pvc.name.contains('.')
                && pvc.name.len() <= LABEL_LIMIT;
            if !is_legal || pvcs.iter().any(|other| other.name == pvc.name) {
                let field = format!("spec.volumeClaimTemplates[{position}].metadata.name");
                let fault = "must be a volume's name, and differ from the others";
                return Err(spec::invalid(&field, fault));
            }
            pvcs.push(pvc);
        }
        pvcs.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Self::Set(Arc::new(SetTemplates { pod, pvcs })))
    }

    pub(crate) fn parse_decoration(fields: &Value) -> Result<Self, Cause> {
        check_size("spec.template", fields)?;
        let mut content = DecorationContent::deserialize(fields)
            .map_err(|error| spec::invalid("spec", &error.to_string()))?;
        content.template = with_defaults(content.template);
        Ok(Self::Decoration(Box::new(content)))
    }

    /// A value that is equal for all contents that differ only in defaults and notation.
    pub(crate) fn normalized(&self) -> Value {
        match self {
            Self::Set(templates) => {
                let pod = normalize::pod_template(templates.pod.clone()).into_json();
                let pvcs = templates.pvcs.iter().map(|pvc| json!(pvc.normalized));
                std::iter::once(pod).chain(pvcs).collect()
            }
            Self::Decoration(content) => {
                let mut template = serde_json::to_value(&content.template).unwrap_or_default();
                if let Value::Object(template) = &mut template {
                    normalize::object("", template);
                }
                Value::from([template, content.weight.unwrap_or(0).into()])
            }
        }
    }

    pub(crate) fn decoration(&self) -> Option<&DecorationContent> {
        match self {
            Self::Decoration(content) => Some(content),
            Self::Set(_) => None,
        }
    }

    pub(crate) fn templates(&self) -> Option<&Arc<SetTemplates>> {
        match self {
            Self::Set(templates) => Some(templates),
            Self::Decoration(_) => None,
        }
    }
}

impl SetTemplates {
    pub(crate) fn has_pvc(&self, name: &str) -> bool {
        self.pvcs.iter().any(|template| template.name == name)
    }

    pub(crate) fn has_same_pvc_names(&self, other: &Self) -> bool {
        let names = self.pvcs.iter().map(|pvc| &pvc.name);
        names.eq(other.pvcs.iter().map(|pvc| &pvc.name))
    }

    pub(crate) fn has_same_pvcs(&self, other: &Self) -> bool {
        let mut pairs = self.pvcs.iter().zip(&other.pvcs);
        self.pvcs.len() == other.pvcs.len() && pairs.all(|(a, b)| a.is_equivalent_to(b))
    }

    pub(crate) fn is_selected_by(&self, selector: &Selector) -> bool {
        let mut labels = self.pod.labels.clone();
        labels.insert(keys::CONTROL_LABEL.into(), "true".into());
        selector.matches(&labels)
    }
}

impl PvcTemplate {
    fn new(mut written: Object) -> Self {
        go_types::rewrite("volumeClaimTemplates", &mut written);
        let mut normalized = written.clone();
        normalize::object("", &mut normalized);
        normalized.retain(|key, _| !["apiVersion", "kind", "status"].contains(&&**key));
        let written = Value::from(written);
        let name = written["metadata"]["name"].as_str().unwrap_or_default();
        Self {
            name: name.to_owned(),
            hash: hash(&go_types::print_pvc(&written)),
            written,
            normalized,
        }
    }

    pub(crate) fn is_equivalent_to(&self, other: &Self) -> bool {
        self.normalized == other.normalized
    }

    /// The fields that differ between the two templates and are immutable in an existing PVC.
    pub(crate) fn immutable_differences(&self, other: &Self) -> Vec<String> {
        let immutable = |template: &Self| {
            let mut spec = template.normalized.get("spec").cloned().unwrap_or_default();
            if let Some(Value::Object(requests)) = spec.pointer_mut("/resources/requests") {
                requests.remove("storage");
            }
            spec.as_object().cloned().unwrap_or_default()
        };
        let (ours, theirs) = (immutable(self), immutable(other));
        let keys = normalize::differing_keys(&ours, &theirs);
        let mut fields: Vec<_> = keys.map(|key| format!("spec.{key}")).collect();
        if self.written["metadata"]["finalizers"] != other.written["metadata"]["finalizers"] {
            fields.push("metadata.finalizers".into());
        }
        fields
    }
}
