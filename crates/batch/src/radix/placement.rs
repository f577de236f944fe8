//! Turns a job's `runtime` and `node` into node affinity and tolerations for Radix's node labels.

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
    // Only Radix's own clusters have a node pool for jobs.
    let on_job_pool = component.is_some() && options.platform == Platform::Radix;
    let (node_type, architecture) = runtime.map_or(("", ""), |runtime| {
        (&runtime.node_type, &runtime.architecture)
    });
    let tolerate = |key: &str| json!({"key": key, "operator": "Exists", "effect": "NoSchedule"});
    let (rules, toleration) = if !node_type.is_empty() {
        (
            vec![rule(NODE_TYPE, "In", &[node_type])],
            Some(
                json!({"key": NODE_TYPE, "operator": "Equal", "value": node_type, "effect": "NoSchedule"}),
            ),
        )
    } else if let Some(rules) = node.and_then(gpu_rules) {
        (rules, Some(tolerate(GPU_COUNT)))
    } else if on_job_pool {
        let architecture = if architecture.is_empty() {
            "amd64"
        } else {
            architecture
        };
        (
            vec![
                rule(JOB_POOL, "Exists", &[]),
                rule("kubernetes.io/os", "In", &["linux"]),
                rule(ARCHITECTURE, "In", &[architecture]),
            ],
            Some(tolerate(JOB_POOL)),
        )
    } else if !architecture.is_empty() {
        (vec![rule(ARCHITECTURE, "In", &[architecture])], None)
    } else {
        return;
    };
    if let Some(toleration) = toleration
        && let Some(tolerations) = list_at(&mut pod.spec, "tolerations")
    {
        tolerations.push(toleration);
    }
    require(pod, &rules);
}

/// Returns `None` if no GPU type is named, or if the count is not a positive number.
fn gpu_rules(node: &Node) -> Option<Vec<Value>> {
    let count = match node.gpu_count.trim() {
        "" => None,
        count => Some(count.parse::<u32>().ok()?.checked_sub(1)?),
    };
    let list = node.gpu.to_lowercase();
    let (excluded, included): (Vec<_>, Vec<_>) = list
        .split(',')
        .map(str::trim)
        .partition(|gpu| gpu.starts_with('-'));
    let excluded = excluded.into_iter().map(|gpu| gpu[1..].trim()).collect();
    let by_type = [("In", included), ("NotIn", excluded)].map(|(operator, mut gpus)| {
        gpus.retain(|gpu| !gpu.is_empty());
        (!gpus.is_empty()).then(|| rule(GPU, operator, &gpus))
    });
    let by_count = count.map(|fewer| rule(GPU_COUNT, "Gt", &[&fewer.to_string()]));
    by_type
        .iter()
        .any(Option::is_some)
        .then(|| [by_count].into_iter().chain(by_type).flatten().collect())
}

/// Adds `rules` to every node selector term of the pod, because a node has to match only one term.
fn require(pod: &mut PodTemplate, rules: &[Value]) -> Option<()> {
    let affinity = object_at(object_at(&mut pod.spec, "affinity")?, "nodeAffinity")?;
    let terms = list_at(
        object_at(affinity, "requiredDuringSchedulingIgnoredDuringExecution")?,
        "nodeSelectorTerms",
    )?;
    terms.extend(terms.is_empty().then(|| json!({})));
    terms.iter_mut().try_for_each(|term| {
        list_at(term.as_object_mut()?, "matchExpressions").map(|own| own.extend_from_slice(rules))
    })
}
