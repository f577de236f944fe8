//! PodTransitionRules, and the results that their controller has stored in their status. A result
//! counts only once it is stored. Otherwise a crash could let more pods leave service than a limit
//! allows.

mod rule;

use std::sync::Arc;

use drover_core::meta::MetaExt;
use drover_runtime::spec;
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

pub(crate) use rule::Rule;

use crate::{
    api::{PodTransitionRule, PodVerdict},
    model::{lifecycle::Request, pod::Pod},
};

/// The PodTransitionRules of a namespace that are not terminating, in order of name.
pub(crate) struct NamespaceRules(pub(crate) Vec<RuleSet>);

impl NamespaceRules {
    pub(crate) fn parse(objects: &[Arc<PodTransitionRule>]) -> Self {
        Self(
            objects
                .iter()
                .filter(|object| !object.is_terminating())
                .cloned()
                .map(RuleSet::parse)
                .collect(),
        )
    }

    /// Why the request may not pass.
    pub(crate) fn blocker(&self, pod: &Pod, request: Request<'_>) -> Option<String> {
        // An object that rejects the pod explains more than one that only waits for that object.
        let rejection = self
            .0
            .iter()
            .find(|rules| rules.rejects(pod, request) && !rules.has_passed(pod, request));
        rejection
            .into_iter()
            .chain(&self.0)
            .find_map(|rules| rules.blocker(pod, request))
    }
}

/// One parsed PodTransitionRule.
pub(crate) struct RuleSet {
    pub(crate) object: Arc<PodTransitionRule>,
    /// `None` selects no pod.
    pub(crate) selector: Option<Selector>,
    pub(crate) rules: Vec<Rule>,
}

impl RuleSet {
    pub(crate) fn parse(object: Arc<PodTransitionRule>) -> Self {
        let enabled = object
            .spec
            .rules
            .iter()
            .enumerate()
            .filter(|(_, rule)| !rule.disabled);
        let rules = enabled
            .map(|(position, rule)| Rule::parse(position, rule))
            .collect();
        match object
            .spec
            .selector
            .as_ref()
            .map(|selector| spec::selector("spec.selector", selector))
            .transpose()
        {
            Ok(selector) => Self {
                object,
                selector,
                rules,
            },
            Err(cause) => Self {
                object,
                selector: Some(Selector::default()),
                rules: vec![Rule::invalid(cause)],
            },
        }
    }

    pub(crate) fn selects(&self, pod: &Pod) -> bool {
        self.selector
            .as_ref()
            .is_some_and(|selector| selector.matches(pod.labels()))
    }

    /// The rules that apply to `request`, with their positions.
    pub(crate) fn applicable<'a>(
        &'a self,
        pod: &'a Pod,
        request: Request<'a>,
    ) -> impl Iterator<Item = (usize, &'a Rule)> {
        let is_selected = self.selects(pod);
        self.rules
            .iter()
            .enumerate()
            .filter(move |(_, rule)| is_selected && rule.applies(pod, request))
    }

    pub(crate) fn rejects(&self, pod: &Pod, request: Request<'_>) -> bool {
        self.applicable(pod, request)
            .any(|(_, rule)| rule.rejection(pod).is_some())
    }

    pub(crate) fn result(&self, pod: &Pod, request: Request<'_>) -> Option<&PodVerdict> {
        let status = self.object.status.as_ref()?;
        // The results are stored in order of pod name.
        let first = status
            .details
            .partition_point(|result| *result.name < *pod.name());
        let of_pod = status.details[first..]
            .iter()
            .take_while(|result| result.name == pod.name());
        let is_for_request = |result: &&PodVerdict| {
            result.stage == request.stage.name() && result.stamp == request.timestamp
        };
        // Operations that begin in one write have the same timestamp, and pass together.
        of_pod
            .filter(is_for_request)
            .min_by_key(|result| result.passed)
    }

    pub(crate) fn has_passed(&self, pod: &Pod, request: Request<'_>) -> bool {
        self.result(pod, request)
            .is_some_and(|result| result.passed)
    }

    pub(crate) fn blocker(&self, pod: &Pod, request: Request<'_>) -> Option<String> {
        self.applicable(pod, request).next()?;
        let name = self.object.name();
        match self.result(pod, request) {
            Some(result) if result.passed => None,
            Some(PodVerdict { reject_info, .. }) if let Some(rejection) = reject_info.first() => {
                Some(format!(
                    "the rule {:?} of PodTransitionRule {name} holds it: {}",
                    rejection.rule_name, rejection.reason
                ))
            }
            _ => Some(format!("PodTransitionRule {name} has yet to judge it")),
        }
    }
}
