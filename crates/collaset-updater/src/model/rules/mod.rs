//! Parsed PodTransitionRules, and the results that their controller has stored in their status.
//!
//! A PodTransitionRule holds checks that a pod must pass before it is taken out of service, or put
//! back. The pod's labels ask for the checks with a [`RuleRequest`]. A result counts only once it
//! is stored. Otherwise a crash could let more pods leave service than a limit allows.

mod rule;
pub(crate) mod webhook;

use std::sync::Arc;

use drover_core::meta::MetaExt;
use drover_runtime::spec;
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

pub(crate) use rule::Rule;

use crate::{
    api::{PodTransitionRule, PodVerdict, Rejection},
    model::{lifecycle::RuleRequest, pod::Pod},
};

/// The PodTransitionRules of a namespace that are not terminating, in order of name.
pub(crate) struct NamespaceRules(pub(crate) Vec<RuleSet>);

impl NamespaceRules {
    pub(crate) fn parse(objects: &[Arc<PodTransitionRule>]) -> Self {
        let active = objects.iter().filter(|object| !object.is_terminating());
        Self(active.cloned().map(RuleSet::parse).collect())
    }

    /// Why the request may not pass.
    pub(crate) fn blocker(&self, pod: &Pod, request: RuleRequest<'_>) -> Option<String> {
        // A PodTransitionRule that rejects the pod is reported first, because the others may only
        // be waiting for the pod to pass that one.
        let rejects =
            |rules: &&RuleSet| rules.rejects(pod, request) && !rules.has_passed(pod, request);
        let mut in_order = self.0.iter().find(rejects).into_iter().chain(&self.0);
        in_order.find_map(|rules| rules.blocker(pod, request))
    }

    /// Why a webhook has refused the request.
    pub(crate) fn refusal(&self, pod: &Pod, request: RuleRequest<'_>) -> Option<String> {
        self.0.iter().find_map(|rules| {
            let rejections = &rules.result(pod, request)?.reject_info;
            let Rejection {
                rule_name, reason, ..
            } = rejections.iter().find(|it| it.refused)?;
            Some(format!(
                "the rule {rule_name:?} of PodTransitionRule {}: {reason}",
                rules.object.name()
            ))
        })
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
        let all = object.spec.rules.iter().enumerate();
        let enabled = all.filter(|(_, rule)| !rule.disabled);
        let rules = enabled.map(|(position, rule)| Rule::parse(position, rule));
        let parse_selector = |selector| spec::selector("spec.selector", selector);
        let (selector, rules) = match object.spec.selector.as_ref().map(parse_selector) {
            // An invalid selector could be meant for any pod, so all pods are blocked.
            Some(Err(cause)) => (Some(Selector::default()), vec![Rule::invalid(cause)]),
            Some(Ok(selector)) => (Some(selector), rules.collect()),
            None => (None, rules.collect()),
        };
        Self {
            object,
            selector,
            rules,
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
        request: RuleRequest<'a>,
    ) -> impl Iterator<Item = (usize, &'a Rule)> {
        let is_selected = self.selects(pod);
        let rules = self.rules.iter().enumerate();
        rules.filter(move |(_, rule)| is_selected && rule.applies(pod, request))
    }

    /// Whether a rule rejects the pod, whatever other pods do.
    pub(crate) fn rejects(&self, pod: &Pod, request: RuleRequest<'_>) -> bool {
        self.applicable(pod, request)
            .any(|(_, rule)| rule.rejection(pod).is_some())
    }

    /// The stored result for `request`.
    pub(crate) fn result(&self, pod: &Pod, request: RuleRequest<'_>) -> Option<&PodVerdict> {
        let results = &self.object.status.as_ref()?.details;
        // The results are stored in order of pod name.
        let first = results.partition_point(|result| *result.name < *pod.name());
        // Operations that begin in one write have the same timestamp, and pass together.
        results[first..]
            .iter()
            .take_while(|result| result.name == pod.name())
            .filter(|result| result.stage == request.stage.name())
            .filter(|result| result.stamp == request.timestamp)
            .min_by_key(|result| result.passed)
    }

    pub(crate) fn has_passed(&self, pod: &Pod, request: RuleRequest<'_>) -> bool {
        self.result(pod, request)
            .is_some_and(|result| result.passed)
    }

    /// Why this PodTransitionRule does not let the request pass.
    pub(crate) fn blocker(&self, pod: &Pod, request: RuleRequest<'_>) -> Option<String> {
        self.applicable(pod, request).next()?;
        let name = self.object.name();
        match self.result(pod, request) {
            Some(result) if result.passed => None,
            Some(result) if let Some(rejection) = result.reject_info.first() => Some(format!(
                "the rule {:?} of PodTransitionRule {name} holds it: {}",
                rejection.rule_name, rejection.reason
            )),
            _ => Some(format!("waiting for PodTransitionRule {name} to check it")),
        }
    }
}
