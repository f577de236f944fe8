//! The PodTransitionRule kind, which says when a pod may be taken out of service or put back.

use crate::{
    cel::one_of_in_list,
    schema::{is_default, keyed_by_type},
};
use drover_core::{
    conditions::Condition,
    status::{Summarize, Summary},
};
use k8s_openapi::{
    api::core::v1::ObjectFieldSelector,
    apimachinery::pkg::{
        apis::meta::v1::{LabelSelector, Time},
        util::intstr::IntOrString,
    },
};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The rules, and the pods that they apply to. The rules control operations, such as an update or a scale-in,
/// for which a pod is taken out of service.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "apps.kusionstack.io",
    version = "v1alpha1",
    kind = "PodTransitionRule"
)]
#[kube(namespaced, shortname = "ptr", status = "PodTransitionRuleStatus")]
#[kube(doc = "Checks that a pod must pass before it is taken out of service, or put back.")]
pub struct PodTransitionRuleSpec {
    /// Selects the pods in this namespace that the rules apply to. If unset, no pod is selected.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<LabelSelector>,
    /// The rules. A pod waits at each stage until it has passed all rules of that stage.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rules: Vec<TransitionRule>,
}

/// One check that a pod must pass.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TransitionRule {
    /// The name of the rule, by which the status refers to it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: String,
    /// If true, every pod passes the rule.
    #[serde(default, skip_serializing_if = "is_default")]
    pub disabled: bool,
    /// When the rule is checked: PreCheck, before the pod is taken out of service, or PostCheck, before it is
    /// put back into service. Defaults to PreCheck.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = one_of_in_list(&["PreCheck", "PostCheck"]))]
    pub stage: Option<String>,
    /// The types of operation that the rule applies to, such as update, scale-in and delete. If empty, it
    /// applies to all.
    #[serde(default, skip_serializing_if = "is_default")]
    pub conditions: Vec<String>,
    /// Limits the rule to some of the pods that spec.selector selects.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filter: Option<RuleFilter>,
    /// Makes a pod wait if taking it out of service would leave too few pods available.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub available_policy: Option<AvailablePolicy>,
    /// Makes a pod wait until it has certain labels.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label_check: Option<LabelCheck>,
    /// Makes a pod wait until a web service approves it. The controller's --webhook-hosts must list the host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub webhook: Option<Webhook>,
}

/// Limits a rule to some of the selected pods.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RuleFilter {
    /// Selects the pods that the rule checks and counts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label_selector: Option<LabelSelector>,
}

/// Limits how many pods are unavailable.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AvailablePolicy {
    /// The maximum number of unavailable pods, as a number or as a percentage that is rounded up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_unavailable_value: Option<IntOrString>,
    /// The minimum number of available pods, as a number or as a percentage that is rounded down.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_available_value: Option<IntOrString>,
    /// The maximum number of unavailable pods, computed from the total number of pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_unavailable_policy: Option<AdaptiveLimit>,
    /// The minimum number of available pods, computed from the total number of pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_available_policy: Option<AdaptiveLimit>,
}

/// A limit that depends on the number of pods.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AdaptiveLimit {
    /// Computes the limit as coeff * pods^pow, where pods is the total number of pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exp_func: Option<PowerFunction>,
}

/// A coefficient and an exponent.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct PowerFunction {
    /// The coefficient, as a decimal number in a string. Defaults to "1".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub coeff: Option<String>,
    /// The exponent, as a decimal number in a string. Defaults to "1".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pow: Option<String>,
}

/// Requires labels on a pod.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct LabelCheck {
    /// The label selector that a pod must match to pass the rule.
    pub requires: LabelSelector,
}

/// A web service that decides whether pods pass a rule.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Webhook {
    /// How to connect to the webhook.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_config: Option<WebhookClient>,
    /// Has no effect. If a call fails, the pods always wait.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure_policy: Option<String>,
    /// The values to send to the webhook for each pod.
    #[serde(default, skip_serializing_if = "is_default")]
    pub parameters: Vec<WebhookParameter>,
}

/// How to connect to a webhook.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WebhookClient {
    /// The URL of the webhook.
    pub url: String,
    /// The CA certificates that verify the webhook's certificate, as base64-encoded PEM.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ca_bundle: String,
    /// How to poll for the result, if the webhook answers asynchronously.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub poll: Option<WebhookPoll>,
}

/// How to poll for the result of a webhook that answers asynchronously.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WebhookPoll {
    /// The URL to poll.
    pub url: String,
    /// The CA certificates that verify the server's certificate, as base64-encoded PEM.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ca_bundle: String,
    /// The name of the query parameter that carries the ID of the webhook's task. Defaults to task-id.
    #[serde(default, skip_serializing_if = "is_default")]
    pub raw_query_key: String,
    /// The number of seconds between two polls. Defaults to 5.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interval_seconds: Option<i64>,
    /// The number of seconds after which polling stops, and the webhook is called again. Defaults to 60.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_seconds: Option<i64>,
}

/// A value to send to a webhook for each pod.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WebhookParameter {
    /// The name of the parameter.
    #[serde(default, skip_serializing_if = "is_default")]
    pub key: String,
    /// A fixed value for the parameter.
    #[serde(default, skip_serializing_if = "is_default")]
    pub value: String,
    /// Takes the parameter's value from the pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value_from: Option<ParameterSource>,
}

/// The part of a pod from which a parameter's value is taken.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ParameterSource {
    /// The type of the source.
    #[serde(rename = "type", default, skip_serializing_if = "is_default")]
    pub type_: String,
    /// Selects a field of the pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field_ref: Option<ObjectFieldSelector>,
}

/// The most recently observed results of the rules.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct PodTransitionRuleStatus {
    /// The generation of the spec that this status describes. It is -1 before the first reconcile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// When this status last changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub update_time: Option<Time>,
    /// The names of the pods that the selector matches, up to 2,000.
    #[serde(default, skip_serializing_if = "is_default")]
    pub targets: Vec<String>,
    /// The result for each pod that is at the PreCheck or the PostCheck stage.
    #[serde(default, skip_serializing_if = "is_default")]
    pub details: Vec<PodVerdict>,
    /// The tasks that each webhook rule is polling.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rule_states: Vec<RuleState>,
    /// Ready is true when all rules can be evaluated. Otherwise Stalled gives the cause.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = keyed_by_type)]
    pub conditions: Vec<Condition>,
}

impl Summarize for PodTransitionRuleStatus {
    fn summary(&self) -> Summary {
        Summary::new(self.observed_generation, &self.conditions)
    }
}

/// The result of the rules for one pod.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodVerdict {
    /// The pod's name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: String,
    /// The stage that the pod is at: PreCheck or PostCheck.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stage: String,
    /// The timestamp in the pod's pre-check or post-check label. It ties the result to one operation, so that
    /// a later operation is checked again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stamp: String,
    /// Whether the pod has passed all rules of the stage.
    pub passed: bool,
    /// The names of the rules that the pod has passed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub passed_rules: Vec<String>,
    /// The rules that the pod has not passed, each with the reason.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reject_info: Vec<Rejection>,
}

/// A rule that a pod has not passed.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Rejection {
    /// The name of the rule.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rule_name: String,
    /// Why the pod has not passed the rule.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: String,
    /// Whether the rule's webhook has refused the pod, rather than not having answered.
    #[serde(default, skip_serializing_if = "is_default")]
    pub refused: bool,
}

/// The state of one rule.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RuleState {
    /// The name of the rule.
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: String,
    /// The rule's webhook requests.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub webhook_status: Option<WebhookStatus>,
}

/// A rule's webhook requests.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WebhookStatus {
    /// The pending requests.
    #[serde(default, skip_serializing_if = "is_default")]
    pub task_states: Vec<WebhookTask>,
    /// The finished requests, which only KusionStack's controller records.
    #[serde(default, skip_serializing_if = "is_default")]
    pub history: Vec<WebhookTask>,
}

/// One webhook request.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WebhookTask {
    /// The ID that the webhook has given to the request.
    #[serde(default, skip_serializing_if = "is_default")]
    pub task_id: String,
    /// The names of the pods that are waiting for the result.
    #[serde(default, skip_serializing_if = "is_default")]
    pub processing: Vec<String>,
    /// The names of the pods that the webhook has approved.
    #[serde(default, skip_serializing_if = "is_default")]
    pub approved: Vec<String>,
    /// When the request was first sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub begin_time: Option<Time>,
    /// When the result was last polled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_time: Option<Time>,
    /// The webhook's last message.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: String,
}
