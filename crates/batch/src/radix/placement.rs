//! Turns a job's `runtime` and `node` fields into node affinity and tolerations.
//!
//! The labels and taints are those of the nodes of Radix, the application platform that the RadixBatch API
//! comes from. A [`Component`] supplies the defaults of both fields.

use drover_api::batch::{BatchJob, Node};
use drover_runtime::template::PodTemplate;
use serde_json::{Value, json};

use super::deployment::Component;
use crate::{
    model::template::{list_at, object_at},
    options::{Options, Platform},
};

const NODE_TYPE: &str = "radix-nodetype";
const GPU: &str = "radix-node-gpu";
const GPU_COUNT: &str = "radix-node-gpu-count";
const JOB_POOL: &str = "nodepooltasks";
const ARCHITECTURE: &str = "kubernetes.io/arch";

/// A `NodeSelectorRequirement`.
fn rule(key: &str, operator: &str, values: &[&str]) -> Value {
    json!({"key": key, "operator": operator, "values": values})
}

pub(crate) fn apply(
    pod: &mut PodTemplate,
    job: &BatchJob,
    component: Option<&Component>,
    options: &Options,
) {
    let runtime = job
        .runtime
        .as_ref()
        .or(component.map(|component| &component.runtime));
    let node = job
        .node
        .as_ref()
        .or(component.map(|component| &component.node));
    let node_type = runtime.map_or("", |runtime| &runtime.node_type);
    let architecture = runtime.map(|runtime| &*runtime.architecture);
    let architecture = architecture.filter(|name| !name.is_empty());
    if !node_type.is_empty() {
        require(pod, &[rule(NODE_TYPE, "In", &[node_type])]);
        tolerate(
            pod,
            json!({"key": NODE_TYPE, "operator": "Equal", "value": node_type}),
        );
    } else if let Some(rules) = node.and_then(gpu_rules) {
        require(pod, &rules);
        tolerate(pod, json!({"key": GPU_COUNT, "operator": "Exists"}));
    } else if component.is_some() && options.platform == Platform::Radix {
        // Only Radix's own clusters have a node pool for jobs.
        let os = rule("kubernetes.io/os", "In", &["linux"]);
        let architecture = rule(ARCHITECTURE, "In", &[architecture.unwrap_or("amd64")]);
        require(pod, &[rule(JOB_POOL, "Exists", &[]), os, architecture]);
        tolerate(pod, json!({"key": JOB_POOL, "operator": "Exists"}));
    } else if let Some(architecture) = architecture {
        require(pod, &[rule(ARCHITECTURE, "In", &[architecture])]);
    }
}

/// Returns `None` if no GPU type is named, or if the count is not a positive number.
fn gpu_rules(node: &Node) -> Option<Vec<Value>> {
    let mut rules = Vec::new();
    let count = node.gpu_count.trim();
    if !count.is_empty() {
        let one_fewer = count.parse::<u32>().ok()?.checked_sub(1)?;
        rules.push(rule(GPU_COUNT, "Gt", &[&one_fewer.to_string()]));
    }
    let list = node.gpu.to_lowercase();
    let types = || list.split(',').map(str::trim);
    let included = types().filter(|gpu| !gpu.starts_with('-'));
    let excluded = types().filter_map(|gpu| Some(gpu.strip_prefix('-')?.trim()));
    let included: Vec<_> = included.filter(|gpu| !gpu.is_empty()).collect();
    let excluded: Vec<_> = excluded.filter(|gpu| !gpu.is_empty()).collect();
    for (operator, types) in [("In", &included), ("NotIn", &excluded)] {
        if !types.is_empty() {
            rules.push(rule(GPU, operator, types));
        }
    }
    (!included.is_empty() || !excluded.is_empty()).then_some(rules)
}

/// Adds `toleration` to the pod, with the effect `NoSchedule`.
fn tolerate(pod: &mut PodTemplate, mut toleration: Value) {
    toleration["effect"] = json!("NoSchedule");
    if let Some(tolerations) = list_at(&mut pod.spec, "tolerations") {
        tolerations.push(toleration);
    }
}

/// Adds `rules` to every node selector term of the pod, because a node has to match only one term. Returns
/// `None` at a field of the wrong type, which is left for the API server to refuse.
fn require(pod: &mut PodTemplate, rules: &[Value]) -> Option<()> {
    let affinity = object_at(object_at(&mut pod.spec, "affinity")?, "nodeAffinity")?;
    let selector = object_at(affinity, "requiredDuringSchedulingIgnoredDuringExecution")?;
    let terms = list_at(selector, "nodeSelectorTerms")?;
    if terms.is_empty() {
        terms.push(json!({}));
    }
    for term in terms {
        list_at(term.as_object_mut()?, "matchExpressions")?.extend_from_slice(rules);
    }
    Some(())
}
