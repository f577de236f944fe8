//! The filters that say whether a Pool's pods suit a sandbox whose `poolRef` is `*`. They compare the
//! sandbox's pod template and labels with those of the Pool.

use std::{cmp::Ordering, collections::BTreeMap};

use drover_api::sandbox::{BatchSandbox, Pool};
use drover_core::{conditions::Cause, meta::MetaExt, quantity};
use drover_runtime::{json::items, template::INVALID_TEMPLATE};
use k8s_openapi::api::core::v1::{Affinity, NodeSelector, NodeSelectorRequirement};
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::Value;

use crate::sandbox::spec::ParsedSandbox;

/// The fields of a template that the filters read. A sandbox's template only guides the choice, so
/// it may be a fragment.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "a pod template")]
struct Template {
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "a pod spec")]
struct Spec {
    containers: Option<Vec<Container>>,
    node_selector: Option<BTreeMap<String, String>>,
    affinity: Option<Affinity>,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a container")]
struct Container {
    image: String,
    resources: Value,
}

impl Spec {
    fn images(&self) -> Vec<&str> {
        let images = self.containers.iter().flatten().map(|it| &*it.image);
        images.filter(|image| !image.is_empty()).collect()
    }

    /// The summed requests of all containers, or `None` if a quantity cannot be parsed.
    fn requests(&self) -> Option<BTreeMap<&str, i128>> {
        let mut sums = BTreeMap::new();
        let containers = self.containers.iter().flatten();
        let requests = containers.filter_map(|it| it.resources["requests"].as_object());
        for (resource, amount) in requests.flatten() {
            let sum: &mut i128 = sums.entry(&**resource).or_default();
            *sum = sum.saturating_add(quantity::of_json(amount)?);
        }
        Some(sums)
    }

    fn required_node_affinity(&self) -> Option<&NodeSelector> {
        let affinity = self.affinity.as_ref()?.node_affinity.as_ref()?;
        affinity
            .required_during_scheduling_ignored_during_execution
            .as_ref()
    }

    /// Whether a node with these labels satisfies the node selector and the required node affinity.
    fn fits_node(&self, labels: &BTreeMap<String, String>) -> bool {
        let mut selector = self.node_selector.iter().flatten();
        let affinity = self.required_node_affinity();
        let terms = affinity.map_or(&[][..], |it| &it.node_selector_terms);
        let matches_a_term = terms.iter().any(|term| {
            let mut rules = term.match_expressions.iter().flatten();
            rules.all(|rule| is_satisfied(rule, labels.get(&rule.key)))
        });
        selector.all(|(key, value)| labels.get(key) == Some(value))
            && (terms.is_empty() || matches_a_term)
    }
}

/// What a sandbox requires of a Pool.
pub(super) struct Requirements<'a> {
    sandbox: &'a BatchSandbox,
    spec: Spec,
}

impl<'a> Requirements<'a> {
    pub(super) fn of(sandbox: &'a ParsedSandbox) -> Result<Self, Cause> {
        let Template { spec } = match &sandbox.templates.pod {
            Some(template) => serde_path_to_error::deserialize(template)
                .map_err(|error| Cause::new(INVALID_TEMPLATE, format!("spec.template: {error}")))?,
            None => Template::default(),
        };
        Ok(Self { sandbox, spec })
    }

    /// Whether `pool` passes `filter`. Every Pool passes an unknown filter.
    pub(super) fn passes(&self, filter: &str, arguments: &Value, pool: &Pool) -> bool {
        let template = pool.spec.template.as_ref();
        let template = template.and_then(|raw| raw.parse::<Template>().ok());
        let (wanted, offered) = (&self.spec, template.unwrap_or_default().spec);
        match filter {
            "image" => {
                let (wanted, offered) = (wanted.images(), offered.images());
                wanted.is_empty() || wanted.iter().any(|image| offered.contains(image))
            }
            "resource" => wanted.requests().is_some_and(|wanted| {
                let offered = offered.requests().unwrap_or_default();
                let is_met = |(resource, amount)| *offered.get(resource).unwrap_or(&0) >= amount;
                wanted.into_iter().all(is_met)
            }),
            "nodeselector" => {
                let mut labels = pool.labels().clone();
                labels.extend(offered.node_selector.unwrap_or_default());
                wanted.fits_node(&labels)
            }
            "labelselector" => items(&arguments["keys"])
                .filter_map(Value::as_str)
                .all(|key| pool.label(key).is_some() && pool.label(key) == self.sandbox.label(key)),
            _ => true,
        }
    }
}

fn is_satisfied(rule: &NodeSelectorRequirement, label: Option<&String>) -> bool {
    let values = rule.values.as_deref().unwrap_or_default();
    let number = |text: Option<&String>| text?.parse::<i64>().ok();
    let order = || Some(number(label)?.cmp(&number(values.first())?));
    match &*rule.operator {
        "In" => label.is_some_and(|label| values.contains(label)),
        "NotIn" => label.is_none_or(|label| !values.contains(label)),
        "Exists" => label.is_some(),
        "DoesNotExist" => label.is_none(),
        "Gt" => order().is_some_and(Ordering::is_gt),
        "Lt" => order().is_some_and(Ordering::is_lt),
        _ => false,
    }
}
