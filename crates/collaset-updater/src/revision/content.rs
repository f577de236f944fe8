//! What a revision holds.

use std::sync::Arc;

use drover_core::conditions::Cause;
use drover_core::names::{LABEL_LIMIT, is_dns_subdomain};
use drover_runtime::{
    spec,
    template::{Object, PodTemplate},
};
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{hash, meaning, typed};
use crate::{
    api::{CollaSetSpec, DecorationTemplate, PodDecorationSpec, keys},
    decoration,
};

/// A plan holds a copy for each pod or claim that it creates.
const SIZE_LIMIT: usize = 256 * 1024;

#[derive(Clone, Debug)]
pub(crate) struct Content {
    /// The same for all spellings.
    pub(super) meaning: String,
    parts: Parts,
}

#[derive(Clone, Debug)]
enum Parts {
    Set(Arc<Blueprint>),
    Decoration(Box<Decor>),
}

/// What a set's pods are made from.
#[derive(Clone, Debug)]
pub(crate) struct Blueprint {
    pub(crate) pod: PodTemplate,
    /// In order of name.
    pub(crate) claims: Vec<ClaimTemplate>,
}

#[derive(Clone, Debug)]
pub(crate) struct ClaimTemplate {
    pub(crate) name: String,
    pub(crate) written: Value,
    pub(crate) hash: String,
    meaning: Object,
}

/// What a decoration adds to a pod.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Decor {
    #[serde(default)]
    pub(crate) template: DecorationTemplate,
    #[serde(default)]
    pub(crate) weight: Option<i32>,
}

/// The fields of a set's spec that make a revision.
pub(crate) fn of_set(set: &CollaSetSpec) -> Value {
    json!({"template": set.template, "volumeClaimTemplates": set.volume_claim_templates})
}

/// Those of a decoration's, with the defaults that KusionStack's webhook stores.
pub(crate) fn of_decoration(decoration: &PodDecorationSpec) -> Value {
    json!({"template": decoration::with_defaults(decoration.template.clone()), "weight": decoration.weight})
}

/// The `data` of the revision of such fields.
pub(super) fn data(mut fields: Value) -> Value {
    fields
        .as_object_mut()
        .into_iter()
        .for_each(|fields| typed::rewrite("", fields));
    if let Value::Object(template) = &mut fields["template"] {
        template.insert("$patch".into(), json!("replace"));
    }
    json!({"spec": fields})
}

impl Content {
    pub(crate) fn parse_set(fields: &Value) -> Result<Self, Cause> {
        if fields["template"].is_null() {
            return Err(spec::invalid("spec.template", "is required"));
        }
        let pod = PodTemplate::parse(&fields["template"])?;
        let written = &fields["volumeClaimTemplates"];
        spec::within(
            "the size of spec.volumeClaimTemplates in bytes",
            spec::json_size(written),
            SIZE_LIMIT,
        )?;
        let mut claims = Vec::<ClaimTemplate>::new();
        for (position, written) in written.as_array().into_iter().flatten().enumerate() {
            let claim = ClaimTemplate::new(written.as_object().cloned().unwrap_or_default());
            let is_legal = is_dns_subdomain(&claim.name)
                && !claim.name.contains('.')
                && claim.name.len() <= LABEL_LIMIT;
            if !is_legal || claims.iter().any(|other| other.name == claim.name) {
                let field = format!("spec.volumeClaimTemplates[{position}].metadata.name");
                return Err(spec::invalid(
                    &field,
                    "must be a volume's name, and differ from the others",
                ));
            }
            claims.push(claim);
        }
        claims.sort_by(|a, b| a.name.cmp(&b.name));
        let of_claims: Vec<_> = claims.iter().map(|claim| &claim.meaning).collect();
        let meaning = json!([meaning::of_template(pod.clone()).into_json(), of_claims]).to_string();
        Ok(Self {
            meaning,
            parts: Parts::Set(Arc::new(Blueprint { pod, claims })),
        })
    }

    pub(crate) fn parse_decoration(fields: &Value) -> Result<Self, Cause> {
        spec::within(
            "the size of spec.template in bytes",
            spec::json_size(fields),
            SIZE_LIMIT,
        )?;
        let decor = Decor::deserialize(fields)
            .map_err(|error| spec::invalid("spec", &error.to_string()))?;
        let decor = Decor {
            template: decoration::with_defaults(decor.template),
            ..decor
        };
        let mut template = json!(decor.template);
        template
            .as_object_mut()
            .into_iter()
            .for_each(|template| meaning::normalize("", template));
        Ok(Self {
            meaning: json!([template, decor.weight.unwrap_or(0)]).to_string(),
            parts: Parts::Decoration(Box::new(decor)),
        })
    }

    pub(crate) fn decor(&self) -> Option<&Decor> {
        if let Parts::Decoration(decor) = &self.parts {
            Some(decor)
        } else {
            None
        }
    }

    pub(crate) fn blueprint(&self) -> Option<&Arc<Blueprint>> {
        if let Parts::Set(blueprint) = &self.parts {
            Some(blueprint)
        } else {
            None
        }
    }
}

impl Blueprint {
    pub(crate) fn has_claim(&self, name: &str) -> bool {
        self.claims.iter().any(|template| template.name == name)
    }

    pub(crate) fn has_the_claim_names_of(&self, other: &Self) -> bool {
        self.claims
            .iter()
            .map(|claim| &claim.name)
            .eq(other.claims.iter().map(|claim| &claim.name))
    }

    pub(crate) fn is_selected_by(&self, selector: &Selector) -> bool {
        let mut labels = self.pod.labels.clone();
        labels.insert(keys::CONTROL.into(), "true".into());
        selector.matches(&labels)
    }
}

impl ClaimTemplate {
    fn new(mut written: Object) -> Self {
        typed::rewrite("volumeClaimTemplates", &mut written);
        let mut meaning = written.clone();
        meaning::normalize("", &mut meaning);
        meaning.retain(|key, _| !["apiVersion", "kind", "status"].contains(&&**key));
        let written = Value::from(written);
        let name = written["metadata"]["name"]
            .as_str()
            .unwrap_or_default()
            .to_owned();
        Self {
            name,
            hash: hash(&typed::print_claim(&written)),
            written,
            meaning,
        }
    }

    pub(crate) fn means(&self, other: &Self) -> bool {
        self.meaning == other.meaning
    }

    /// The fields that differ from `other`'s and that an existing claim cannot take.
    pub(crate) fn immutable_differences(&self, other: &Self) -> Vec<String> {
        let immutable = |template: &Self| {
            let mut spec = template.meaning.get("spec").cloned().unwrap_or_default();
            spec.pointer_mut("/resources/requests")
                .and_then(Value::as_object_mut)
                .map(|requests| requests.remove("storage"));
            spec.as_object().cloned().unwrap_or_default()
        };
        let (ours, theirs) = (immutable(self), immutable(other));
        let finalizers = |template: &Self| template.written["metadata"]["finalizers"].clone();
        (meaning::differing(&ours, &theirs).map(|key| format!("spec.{key}")))
            .chain((finalizers(self) != finalizers(other)).then(|| "metadata.finalizers".into()))
            .collect()
    }
}
