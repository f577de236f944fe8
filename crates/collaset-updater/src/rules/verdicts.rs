//! What the rules have said. A verdict counts once it is stored, so that a crash cannot grant a place twice.

use std::sync::Arc;

use drover_core::meta::MetaExt;
use drover_runtime::spec;
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

use super::check::Check;
use crate::{
    api::{PodTransitionRule, PodVerdict},
    lifecycle::Request,
    pod::Pod,
};

/// The PodTransitionRules of a namespace that are in force, in order of name.
#[derive(Default)]
pub(crate) struct Verdicts(pub(super) Vec<Rules>);

impl Verdicts {
    pub(crate) fn of(objects: Vec<Arc<PodTransitionRule>>) -> Self {
        Self(
            objects
                .into_iter()
                .filter(|object| !object.is_terminating())
                .map(Rules::read)
                .collect(),
        )
    }

    /// Why the request may not pass.
    pub(crate) fn objection(&self, pod: &Pod, request: Request<'_>) -> Option<String> {
        // An object that only waits for another has less to say than that one.
        let hold = self
            .0
            .iter()
            .find(|rules| rules.holds(pod, request) && !rules.has_passed(pod, request));
        hold.into_iter()
            .chain(&self.0)
            .find_map(|rules| rules.objection(pod, request))
    }
}

/// One PodTransitionRule.
pub(super) struct Rules {
    pub(super) object: Arc<PodTransitionRule>,
    /// `None` selects no pod.
    pub(super) selector: Option<Selector>,
    pub(super) checks: Vec<Check>,
}

impl Rules {
    pub(super) fn read(object: Arc<PodTransitionRule>) -> Self {
        let enabled = object
            .spec
            .rules
            .iter()
            .enumerate()
            .filter(|(_, rule)| !rule.disabled);
        let checks = enabled
            .map(|(position, rule)| Check::read(position, rule))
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
                checks,
            },
            Err(cause) => Self {
                object,
                selector: Some(Selector::default()),
                checks: vec![Check::broken(cause)],
            },
        }
    }

    pub(super) fn selects(&self, pod: &Pod) -> bool {
        self.selector
            .as_ref()
            .is_some_and(|selector| selector.matches(pod.labels()))
    }

    /// The checks that apply, with their positions.
    pub(super) fn checks<'a>(
        &'a self,
        pod: &'a Pod,
        request: Request<'a>,
    ) -> impl Iterator<Item = (usize, &'a Check)> {
        let is_selected = self.selects(pod);
        self.checks
            .iter()
            .enumerate()
            .filter(move |(_, check)| is_selected && check.applies(pod, request))
    }

    pub(super) fn holds(&self, pod: &Pod, request: Request<'_>) -> bool {
        self.checks(pod, request)
            .any(|(_, check)| check.hold(pod).is_some())
    }

    pub(super) fn verdict(&self, pod: &Pod, request: Request<'_>) -> Option<&PodVerdict> {
        let status = self.object.status.as_ref()?;
        // They are stored in order of name.
        let first = status
            .details
            .partition_point(|verdict| *verdict.name < *pod.name());
        let its = status.details[first..]
            .iter()
            .take_while(|verdict| verdict.name == pod.name());
        let is_meant = |verdict: &&PodVerdict| {
            verdict.stage == request.stage.name() && verdict.stamp == request.stamp
        };
        // Operations that begin in one write have one stamp, and pass together.
        its.filter(is_meant).min_by_key(|verdict| verdict.passed)
    }

    pub(super) fn has_passed(&self, pod: &Pod, request: Request<'_>) -> bool {
        self.verdict(pod, request)
            .is_some_and(|verdict| verdict.passed)
    }

    pub(super) fn objection(&self, pod: &Pod, request: Request<'_>) -> Option<String> {
        self.checks(pod, request).next()?;
        let name = self.object.name();
        match self.verdict(pod, request) {
            Some(verdict) if verdict.passed => None,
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
