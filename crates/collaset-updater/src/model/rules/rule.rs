//! One rule of a PodTransitionRule: a check that a pod must pass before it is taken out of service,
//! or put back.

use std::sync::Arc;

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::spec::{self, IntOrPercent};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};
use serde::Deserialize;

use super::webhook::Webhook;
use crate::{
    api::{AdaptiveLimit, TransitionRule},
    model::{
        lifecycle::{RuleRequest, Stage},
        pod::Pod,
    },
};

/// An annotation with the names of rules that a pod is exempt from.
const SKIP_RULES_ANNOTATION: &str = "podtransitionrule.kusionstack.io/skip-rule-conditions";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Skip {
    skip_rules: Vec<String>,
}

pub(crate) struct Rule {
    pub(crate) name: String,
    pub(crate) stage: Stage,
    /// The types of operation that the rule is for. An empty list stands for all types.
    types: Vec<String>,
    pub(crate) filter: Selector,
    /// A rule that cannot be evaluated blocks its pods, because it may be their only protection.
    pub(crate) requirements: Result<Requirements, Cause>,
}

pub(crate) struct Requirements {
    labels: Selector,
    max_unavailable: Vec<Limit>,
    min_available: Vec<Limit>,
    webhook: Option<Arc<Webhook>>,
}

enum Limit {
    IntOrPercent(IntOrPercent),
    /// The limit is `coeff` times the number of pods to the power of `pow`.
    Power {
        coeff: f64,
        pow: f64,
    },
}

impl Rule {
    pub(crate) fn parse(position: usize, rule: &TransitionRule) -> Self {
        let field = format!("spec.rules[{position}]");
        let stage_field = format!("{field}.stage");
        let stage = match rule.stage.as_deref() {
            None | Some("" | "PreCheck") => Ok(Stage::PreCheck),
            Some("PostCheck") => Ok(Stage::PostCheck),
            Some(_) => Err(spec::invalid(&stage_field, "must be PreCheck or PostCheck")),
        };
        let filter = rule.filter.clone().unwrap_or_default().label_selector;
        let filter_field = format!("{field}.filter.labelSelector");
        let filter = spec::selector(&filter_field, &filter.unwrap_or_default());
        Self {
            requirements: match (&stage, &filter) {
                (Err(cause), _) | (_, Err(cause)) => Err(cause.clone()),
                _ => Requirements::parse(&field, rule),
            },
            name: rule.name.clone(),
            stage: stage.unwrap_or(Stage::PreCheck),
            types: rule.conditions.clone(),
            filter: filter.unwrap_or_default(),
        }
    }

    /// The rule that replaces all rules of a PodTransitionRule whose selector is invalid.
    pub(crate) fn invalid(cause: Cause) -> Self {
        Self {
            requirements: Err(cause),
            ..Self::parse(0, &TransitionRule::default())
        }
    }

    pub(crate) fn applies(&self, pod: &Pod, request: RuleRequest<'_>) -> bool {
        let skips_rule = |skip: Skip| skip.skip_rules.contains(&self.name);
        self.stage == request.stage
            && (self.types.is_empty() || self.types.iter().any(|type_| type_ == request.type_))
            && self.filter.matches(pod.labels())
            && !pod
                .json_annotation(SKIP_RULES_ANNOTATION)
                .is_some_and(skips_rule)
    }

    /// Why the pod cannot pass, whatever other pods do.
    pub(crate) fn rejection(&self, pod: &Pod) -> Option<String> {
        match &self.requirements {
            Err(cause) => Some(cause.message.clone()),
            Ok(Requirements { labels, .. }) => {
                (!labels.matches(pod.labels())).then(|| format!("its labels do not match {labels}"))
            }
        }
    }

    pub(crate) fn webhook(&self) -> Option<&Arc<Webhook>> {
        self.requirements.as_ref().ok()?.webhook.as_ref()
    }

    pub(crate) fn limits_availability(&self) -> bool {
        self.requirements.as_ref().is_ok_and(|requirements| {
            requirements.max_unavailable.len() + requirements.min_available.len() > 0
        })
    }

    /// Why no more pods may leave service.
    pub(crate) fn availability_violation(&self, available: usize, total: usize) -> Option<String> {
        let requirements = self.requirements.as_ref().ok()?;
        let (upper, lower) = (&requirements.max_unavailable, &requirements.min_available);
        let most = upper.iter().map(|limit| limit.of(total, f64::ceil)).min();
        let fewest = lower.iter().map(|limit| limit.of(total, f64::floor)).max();
        let unavailable = total.saturating_sub(available);
        match (most, fewest) {
            (Some(most), _) if unavailable >= most => Some(format!(
                "{unavailable} of {total} pods are unavailable, and the most allowed is {most}"
            )),
            (_, Some(fewest)) if available <= fewest => Some(format!(
                "{available} of {total} pods are available, and the fewest allowed is {fewest}"
            )),
            _ => None,
        }
    }
}

impl Requirements {
    fn parse(field: &str, rule: &TransitionRule) -> Result<Self, Cause> {
        let webhook = rule
            .webhook
            .as_ref()
            .map(|it| Webhook::parse(&format!("{field}.webhook"), it));
        let labels = rule.label_check.clone().unwrap_or_default().requires;
        let policy = rule.available_policy.clone().unwrap_or_default();
        let max = (policy.max_unavailable_value, policy.max_unavailable_policy);
        let min = (policy.min_available_value, policy.min_available_policy);
        Ok(Self {
            labels: spec::selector(&format!("{field}.labelCheck.requires"), &labels)?,
            webhook: webhook.transpose()?.map(Arc::new),
            max_unavailable: Limit::parse(&format!("{field}.availablePolicy.maxUnavailable"), max)?,
            min_available: Limit::parse(&format!("{field}.availablePolicy.minAvailable"), min)?,
        })
    }
}

impl Limit {
    /// Parses the fields `<field>Value` and `<field>Policy`. If both are set, both limits apply.
    fn parse(
        field: &str,
        (value, policy): (Option<IntOrString>, Option<AdaptiveLimit>),
    ) -> Result<Vec<Self>, Cause> {
        let number = |name: &str, text: Option<String>| {
            let field = format!("{field}Policy.expFunc.{name}");
            match text.map_or(Ok(1.0), |text| text.parse::<f64>()) {
                Ok(number) if number.is_finite() && number >= 0.0 => Ok(number),
                _ => Err(spec::invalid(&field, "must be a number, and not negative")),
            }
        };
        let mut limits = Vec::new();
        if let Some(value) = value {
            let limit = IntOrPercent::parse(&format!("{field}Value"), &value)?;
            limits.push(Self::IntOrPercent(limit));
        }
        if let Some(function) = policy.and_then(|policy| policy.exp_func) {
            let coeff = number("coeff", function.coeff)?;
            let pow = number("pow", function.pow)?;
            limits.push(Self::Power { coeff, pow });
        }
        Ok(limits)
    }

    /// The limit as a number, given that there are `total` pods.
    fn of(&self, total: usize, round: fn(f64) -> f64) -> usize {
        let total = total as f64;
        match *self {
            Self::IntOrPercent(IntOrPercent::Number(number)) => number,
            Self::IntOrPercent(IntOrPercent::Percent(percent)) => {
                round(total * percent as f64 / 100.0) as usize
            }
            Self::Power { coeff, pow } => round(coeff * total.powf(pow)) as usize,
        }
    }
}
