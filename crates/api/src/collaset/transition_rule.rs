use crate::{
    cel::one_of_in_list,
    schema::{is_default, keyed_by_type},
};
use drover_core::conditions::Condition;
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

/// The rules, and the pods that they are for.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "apps.kusionstack.io",
    version = "v1alpha1",
    kind = "PodTransitionRule"
)]
#[kube(namespaced, shortname = "ptr", status = "PodTransitionRuleStatus")]
#[kube(doc = "Checks that a pod must pass before it is taken out of service, or put back.")]
pub struct PodTransitionRuleSpec {
    /// Selects the pods of this namespace that the rules apply to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<LabelSelector>,
    /// A pod must pass all rules of a stage.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rules: Vec<TransitionRule>,
}

/// One check.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TransitionRule {
    /// Its name in the status.
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: String,
    /// True lets every pod pass.
    #[serde(default, skip_serializing_if = "is_default")]
    pub disabled: bool,
    /// PreCheck (the default), before an operation, or PostCheck, after it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = one_of_in_list(&["PreCheck", "PostCheck"]))]
    pub stage: Option<String>,
    /// The types of operation that the rule is for. All if empty.
    #[serde(default, skip_serializing_if = "is_default")]
    pub conditions: Vec<String>,
    /// Narrows the pods that the rule is for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filter: Option<RuleFilter>,
    /// Limits how many pods are out of service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub available_policy: Option<AvailablePolicy>,
    /// Requires labels on the pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label_check: Option<LabelCheck>,
    /// Calls a webhook. Drover does not support this, so the rule holds the pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub webhook: Option<Webhook>,
}

/// Narrows the pods that a rule is for.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RuleFilter {
    /// Selects them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label_selector: Option<LabelSelector>,
}

/// Limits how many pods are out of service.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AvailablePolicy {
    /// The most pods out of service: a number or a percentage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_unavailable_value: Option<IntOrString>,
    /// The fewest pods in service: a number or a percentage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_available_value: Option<IntOrString>,
    /// The most pods out of service, as a function of their number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_unavailable_policy: Option<AdaptiveLimit>,
    /// The fewest pods in service, as a function of their number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_available_policy: Option<AdaptiveLimit>,
}

/// A limit that depends on the number of pods.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AdaptiveLimit {
    /// The limit is coeff times the number of pods to the power of pow.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exp_func: Option<PowerFunction>,
}

/// A coefficient and an exponent.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct PowerFunction {
    /// The coefficient, as a decimal number. 1 if unset.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub coeff: Option<String>,
    /// The exponent, as a decimal number. 1 if unset.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pow: Option<String>,
}

/// Requires labels on a pod.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct LabelCheck {
    /// A pod passes if this matches it.
    pub requires: LabelSelector,
}

/// Asks a web service whether pods may pass.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Webhook {
    /// How to reach the service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_config: Option<WebhookClient>,
    /// What an error means: Ignore or Fail.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure_policy: Option<String>,
    /// Values to send with each pod.
    #[serde(default, skip_serializing_if = "is_default")]
    pub parameters: Vec<WebhookParameter>,
}

/// How to reach a web service.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WebhookClient {
    /// Where to send the request.
    pub url: String,
    /// The certificates to trust, as base64 of PEM.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ca_bundle: String,
    /// Where to ask for an answer that is not given at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub poll: Option<WebhookPoll>,
}

/// How to ask for an answer that is not given at once.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WebhookPoll {
    /// Where to ask.
    pub url: String,
    /// The certificates to trust, as base64 of PEM.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ca_bundle: String,
    /// The query parameter that carries the task's id.
    #[serde(default, skip_serializing_if = "is_default")]
    pub raw_query_key: String,
    /// The time between two polls.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interval_seconds: Option<i64>,
    /// When to give up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_seconds: Option<i64>,
}

/// A value to send with each pod.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WebhookParameter {
    /// Its name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub key: String,
    /// A fixed value.
    #[serde(default, skip_serializing_if = "is_default")]
    pub value: String,
    /// A value taken from the pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value_from: Option<ParameterSource>,
}

/// Where in a pod a value comes from.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ParameterSource {
    /// The kind of source.
    #[serde(rename = "type", default, skip_serializing_if = "is_default")]
    pub type_: String,
    /// A field of the pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field_ref: Option<ObjectFieldSelector>,
}

/// What the controller last observed.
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
    /// The pods that the selector matches.
    #[serde(default, skip_serializing_if = "is_default")]
    pub targets: Vec<String>,
    /// The result for each pod that is at a stage.
    #[serde(default, skip_serializing_if = "is_default")]
    pub details: Vec<PodVerdict>,
    /// The state that rules keep between reconciles.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rule_states: Vec<RuleState>,
    /// Ready when all rules can be evaluated; otherwise Stalled, with the cause.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = keyed_by_type)]
    pub conditions: Vec<Condition>,
}

/// The result for one pod.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodVerdict {
    /// The pod's name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: String,
    /// The stage that it is at.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stage: String,
    /// The value of its pre-check or post-check label, which tells this request from an earlier one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stamp: String,
    /// Whether it has passed all rules of that stage.
    pub passed: bool,
    /// The rules that it has passed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub passed_rules: Vec<String>,
    /// The rules that hold it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reject_info: Vec<Rejection>,
}

/// Why a rule holds a pod.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Rejection {
    /// The rule.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rule_name: String,
    /// Its reason.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: String,
}

/// The state of one rule.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RuleState {
    /// The rule.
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
    /// The finished requests.
    #[serde(default, skip_serializing_if = "is_default")]
    pub history: Vec<WebhookTask>,
}

/// One webhook request.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WebhookTask {
    /// The service's id for it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub task_id: String,
    /// The pods that wait for the answer.
    #[serde(default, skip_serializing_if = "is_default")]
    pub processing: Vec<String>,
    /// The pods that have been let through.
    #[serde(default, skip_serializing_if = "is_default")]
    pub approved: Vec<String>,
    /// When it was first asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub begin_time: Option<Time>,
    /// When it was last asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_time: Option<Time>,
    /// The service's last message.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: String,
}
