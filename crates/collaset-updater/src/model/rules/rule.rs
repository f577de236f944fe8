//! One parsed rule of a PodTransitionRule.

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::spec::{self, IntOrPercent};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};
use serde::Deserialize;

use crate::{
    api::{AdaptiveLimit, TransitionRule},
    model::{
        lifecycle::{Request, Stage},
        pod::Pod,
    },
};

/// An annotation with the names of rules that a pod is exempt from.
const SKIP: &str = "podtransitionrule.kusionstack.io/skip-rule-conditions";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Skip {
    skip_rules: Vec<String>,
}

pub(crate) struct Rule {
    pub(crate) name: String,
    stage: Stage,
    types: Vec<String>,
    pub(crate) filter: Selector,
    /// A rule that cannot be evaluated holds its pods, because it may be their only protection.
    pub(crate) requirements: Result<Requirements, Cause>,
}

pub(crate) struct Requirements {
    labels: Selector,
    max_unavailable: Vec<Limit>,
    min_available: Vec<Limit>,
}

enum Limit {
    IntOrPercent(IntOrPercent),
    Power { coefficient: f64, exponent: f64 },
}

impl Rule {
    pub(crate) fn parse(position: usize, rule: &TransitionRule) -> Self {
        let field = format!("spec.rules[{position}]");
        let stage = rule
            .stage
            .as_deref()
            .filter(|stage| !stage.is_empty())
            .unwrap_or(Stage::PreCheck.name());
        let stage = (Stage::ALL.into_iter().find(|known| known.name() == stage)).ok_or_else(|| {
            spec::invalid(&format!("{field}.stage"), "must be PreCheck or PostCheck")
        });
        let filter = rule
            .filter
            .as_ref()
            .and_then(|filter| filter.label_selector.clone())
            .unwrap_or_default();
        let filter = spec::selector(&format!("{field}.filter.labelSelector"), &filter);
        Self {
            requirements: stage
                .clone()
                .and(filter.clone())
                .and_then(|_| Requirements::parse(&field, rule)),
            name: rule.name.clone(),
            stage: stage.unwrap_or(Stage::PreCheck),
            types: rule.conditions.clone(),
            filter: filter.unwrap_or_default(),
        }
    }

    /// The rule that replaces all rules of an object whose selector is invalid.
    pub(crate) fn invalid(cause: Cause) -> Self {
        Self {
            name: String::new(),
            stage: Stage::PreCheck,
            types: Vec::new(),
            filter: Selector::default(),
            requirements: Err(cause),
        }
    }

    pub(crate) fn applies(&self, pod: &Pod, request: Request<'_>) -> bool {
        self.stage == request.stage
            && (self.types.is_empty() || self.types.iter().any(|type_| type_ == request.type_))
            && self.filter.matches(pod.labels())
            && pod
                .json_annotation(SKIP)
                .is_none_or(|skip: Skip| !skip.skip_rules.contains(&self.name))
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

    pub(crate) fn limits_availability(&self) -> bool {
        self.requirements.as_ref().is_ok_and(|requirements| {
            requirements.max_unavailable.len() + requirements.min_available.len() > 0
        })
    }

    /// Why no more pods may leave service.
    pub(crate) fn availability_violation(&self, available: usize, total: usize) -> Option<String> {
        let requirements = self.requirements.as_ref().ok()?;
        let most = requirements
            .max_unavailable
            .iter()
            .map(|limit| limit.of(total, f64::ceil))
            .min();
        let fewest = requirements
            .min_available
            .iter()
            .map(|limit| limit.of(total, f64::floor))
            .max();
        let unavailable = total.saturating_sub(available);
        match (
            most.filter(|most| unavailable >= *most),
            fewest.filter(|fewest| available <= *fewest),
        ) {
            (Some(most), _) => Some(format!(
                "{unavailable} of {total} pods are unavailable, and the most allowed is {most}"
            )),
            (_, Some(fewest)) => Some(format!(
                "{available} of {total} pods are available, and the fewest allowed is {fewest}"
            )),
            (None, None) => None,
        }
    }
}

impl Requirements {
    fn parse(field: &str, rule: &TransitionRule) -> Result<Self, Cause> {
        spec::refuse_unsupported([(&*format!("{field}.webhook"), rule.webhook.is_some())])?;
        let labels = rule.label_check.clone().unwrap_or_default().requires;
        let policy = rule.available_policy.clone().unwrap_or_default();
        let limits = |name: &str, value, adaptive| {
            Limit::parse(&format!("{field}.availablePolicy.{name}"), value, adaptive)
        };
        Ok(Self {
            labels: spec::selector(&format!("{field}.labelCheck.requires"), &labels)?,
            max_unavailable: limits(
                "maxUnavailable",
                policy.max_unavailable_value,
                policy.max_unavailable_policy,
            )?,
            min_available: limits(
                "minAvailable",
                policy.min_available_value,
                policy.min_available_policy,
            )?,
        })
    }
}

impl Limit {
    fn parse(
        field: &str,
        value: Option<IntOrString>,
        adaptive: Option<AdaptiveLimit>,
    ) -> Result<Vec<Self>, Cause> {
        let number = |name: &str, text: Option<String>| {
            let number = text.map_or(Some(1.0), |text| text.parse::<f64>().ok());
            (number.filter(|number| number.is_finite() && *number >= 0.0)).ok_or_else(|| {
                spec::invalid(
                    &format!("{field}Policy.expFunc.{name}"),
                    "must be a number, and not negative",
                )
            })
        };
        let fixed = value.map(|value| {
            IntOrPercent::parse(&format!("{field}Value"), &value).map(Self::IntOrPercent)
        });
        let power = adaptive
            .and_then(|adaptive| adaptive.exp_func)
            .map(|function| {
                Ok(Self::Power {
                    coefficient: number("coeff", function.coeff)?,
                    exponent: number("pow", function.pow)?,
                })
            });
        fixed.into_iter().chain(power).collect()
    }

    fn of(&self, total: usize, round: fn(f64) -> f64) -> usize {
        let total = total as f64;
        match *self {
            Self::IntOrPercent(IntOrPercent::Number(number)) => number,
            Self::IntOrPercent(IntOrPercent::Percent(percent)) => {
                round(total * percent as f64 / 100.0) as usize
            }
            Self::Power {
                coefficient,
                exponent,
            } => round(coefficient * total.powf(exponent)) as usize,
        }
    }
}
