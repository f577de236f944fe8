//! The filters that say whether a pool's pods suit a sandbox.

use std::collections::BTreeMap;

use drover_api::sandbox::{BatchSandbox, Pool};
use drover_core::{conditions::Cause, meta::MetaExt, quantity};
use drover_runtime::template::INVALID_TEMPLATE;
use k8s_openapi::api::core::v1::{Affinity, NodeSelectorRequirement, NodeSelectorTerm};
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
    fn read(template: Option<&Value>) -> Result<Self, Cause> {
        let template = template
            .map(serde_path_to_error::deserialize::<_, Template>)
            .transpose();
        template
            .map(|template| template.unwrap_or_default().spec)
            .map_err(|error| Cause::new(INVALID_TEMPLATE, format!("spec.template: {error}")))
    }

    fn images(&self) -> impl Iterator<Item = &String> {
        self.containers
            .iter()
            .flatten()
            .map(|container| &container.image)
            .filter(|image| !image.is_empty())
    }

    /// The summed requests of all containers, or `None` if a quantity cannot be parsed.
    fn requests(&self) -> Option<BTreeMap<&str, i128>> {
        let mut sums = BTreeMap::new();
        for (resource, amount) in self
            .containers
            .iter()
            .flatten()
            .filter_map(|container| container.resources["requests"].as_object())
            .flatten()
        {
            let amount = amount
                .as_str()
                .map_or_else(|| quantity::nanos(&amount.to_string()), quantity::nanos)?;
            let sum: &mut i128 = sums.entry(&**resource).or_default();
            *sum = sum.saturating_add(amount);
        }
        Some(sums)
    }

    fn required_terms(&self) -> &[NodeSelectorTerm] {
        let required = || {
            self.affinity
                .as_ref()?
                .node_affinity
                .as_ref()?
                .required_during_scheduling_ignored_during_execution
                .as_ref()
        };
        required().map_or(&[], |required| &required.node_selector_terms)
    }
}

pub(super) struct Needs<'a> {
    sandbox: &'a BatchSandbox,
    spec: Spec,
}

impl<'a> Needs<'a> {
    pub(super) fn of(sandbox: &'a ParsedSandbox) -> Result<Self, Cause> {
        Ok(Self {
            sandbox,
            spec: Spec::read(sandbox.templates.pod.as_ref())?,
        })
    }

    /// Whether `pool` passes `filter`. Every pool passes an unknown filter.
    pub(super) fn passes(&self, filter: &str, arguments: &Value, pool: &Pool) -> bool {
        let offered = pool
            .spec
            .template
            .as_ref()
            .and_then(|raw| raw.parse::<Template>().ok());
        let (wanted, offered) = (&self.spec, offered.unwrap_or_default().spec);
        match filter {
            "image" => {
                wanted.images().next().is_none()
                    || wanted
                        .images()
                        .any(|image| offered.images().any(|other| other == image))
            }
            "resource" => wanted.requests().is_some_and(|wanted| {
                let offered = offered.requests().unwrap_or_default();
                wanted
                    .iter()
                    .all(|(resource, amount)| offered.get(resource).unwrap_or(&0) >= amount)
            }),
            "nodeselector" => {
                let mut labels = pool.labels().clone();
                labels.extend(offered.node_selector.unwrap_or_default());
                let holds = |term: &NodeSelectorTerm| {
                    term.match_expressions
                        .iter()
                        .flatten()
                        .all(|rule| holds(rule, labels.get(&rule.key)))
                };
                wanted
                    .node_selector
                    .iter()
                    .flatten()
                    .all(|(key, value)| labels.get(key) == Some(value))
                    && (wanted.required_terms().is_empty()
                        || wanted.required_terms().iter().any(holds))
            }
            "labelselector" => {
                let mut keys = arguments["keys"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter_map(Value::as_str);
                keys.all(|key| {
                    pool.label(key).is_some() && pool.label(key) == self.sandbox.label(key)
                })
            }
            _ => true,
        }
    }
}

fn holds(rule: &NodeSelectorRequirement, label: Option<&String>) -> bool {
    let values = rule.values.as_deref().unwrap_or_default();
    let order = || {
        Some(
            label?
                .parse::<i64>()
                .ok()?
                .cmp(&values.first()?.parse().ok()?),
        )
    };
    match &*rule.operator {
        "In" => label.is_some_and(|label| values.contains(label)),
        "NotIn" => label.is_none_or(|label| !values.contains(label)),
        "Exists" => label.is_some(),
        "DoesNotExist" => label.is_none(),
        "Gt" => order().is_some_and(std::cmp::Ordering::is_gt),
        "Lt" => order().is_some_and(std::cmp::Ordering::is_lt),
        _ => false,
    }
}
