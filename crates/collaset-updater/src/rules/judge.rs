//! Judges the pods that wait for one PodTransitionRule.

use std::collections::HashSet;

use drover_core::{
    conditions::{Editor, Readiness},
    meta::MetaExt,
};
use jiff::Timestamp;
use kube::{ResourceExt, core::SelectorExt};

use super::{Observed, check::Check};
use crate::{
    api::{PodTransitionRuleStatus, PodVerdict, Rejection},
    lifecycle::{Request, Stage},
    pod::Pod,
};

/// So that the object stays well within what the API server stores. Further pods get their turn later.
const MOST_LISTED: usize = 2000;

pub(crate) fn status(observed: &Observed, now: Timestamp) -> PodTransitionRuleStatus {
    let (rules, object) = (&observed.rules, &*observed.rules.object);
    let mut status = object.status.clone().unwrap_or_default();
    status.observed_generation = object.metadata.generation;
    status.targets = observed
        .targets
        .iter()
        .take(MOST_LISTED)
        .map(|pod| pod.name().to_owned())
        .collect();
    status.details = verdicts(observed);

    let held = status
        .details
        .iter()
        .filter(|verdict| !verdict.passed)
        .count();
    let readiness = match rules
        .checks
        .iter()
        .find_map(|check| check.demands.as_ref().err())
    {
        Some(cause) => Readiness::Stalled(cause.clone()),
        None => Readiness::done(
            "Evaluated",
            format!("{held} of {} pods are held", observed.targets.len()),
        ),
    };
    Editor::standard(&mut status.conditions, object.metadata.generation, now).readiness(&readiness);
    status
}

fn verdicts(observed: &Observed) -> Vec<PodVerdict> {
    let rules = &observed.rules;
    let mut requests = Vec::new();
    for pod in &observed.targets {
        let all = Stage::ALL
            .into_iter()
            .flat_map(|stage| pod.lifecycle.requests(stage));
        requests.extend(all.map(|request| (&**pod, request)));
    }
    // First come, first served.
    requests.sort_by_key(|(pod, request)| (request.stamp.len(), request.stamp, pod.name()));

    // A pod that has passed may be leaving service at this moment, so that verdict is final.
    let (passed, waiting): (Vec<_>, Vec<_>) = requests
        .into_iter()
        .partition(|(pod, request)| rules.has_passed(pod, *request));
    let mut verdicts: Vec<_> = passed
        .iter()
        .filter_map(|(pod, request)| rules.verdict(pod, *request).cloned())
        .collect();
    let mut census = Census::take(observed, passed.iter().map(|(pod, _)| pod.name()).collect());
    verdicts.extend(
        waiting
            .into_iter()
            .map(|(pod, request)| judge(observed, &mut census, pod, request)),
    );
    verdicts.sort_by_key(|verdict| !verdict.passed);
    verdicts.truncate(MOST_LISTED);
    verdicts.sort_by(|a, b| (&a.name, &a.stage, &a.stamp).cmp(&(&b.name, &b.stage, &b.stamp)));
    verdicts
}

fn judge<'a>(
    observed: &'a Observed,
    census: &mut Census<'a>,
    pod: &'a Pod,
    request: Request<'_>,
) -> PodVerdict {
    let mut verdict = PodVerdict {
        name: pod.name().into(),
        stage: request.stage.name().into(),
        stamp: request.stamp.into(),
        ..Default::default()
    };
    for (position, check) in observed.rules.checks(pod, request) {
        let shortage = || {
            let (available, total) = *census.counts.get(position)?;
            check
                .shortage(available, total)
                .or_else(|| precedence(observed, pod, request))
        };
        // A pod that is out of service anyway costs nothing, and may be waiting for its cure.
        match check
            .hold(pod)
            .or_else(|| (check.has_quota() && census.is_serving(pod)).then(shortage)?)
        {
            Some(reason) => verdict.reject_info.push(Rejection {
                rule_name: check.name.clone(),
                reason,
            }),
            None => verdict.passed_rules.push(check.name.clone()),
        }
    }
    verdict.passed = verdict.reject_info.is_empty();
    if verdict.passed {
        census.withdraw(&observed.rules.checks, pod);
    }
    verdict
}

/// A pod takes a place only when nothing else holds it, and from objects in order of name. Two that
/// gave their last places to different pods would wait for each other for ever.
fn precedence(observed: &Observed, pod: &Pod, request: Request<'_>) -> Option<String> {
    let name = observed.rules.object.name();
    let other = observed.others.0.iter().find(|other| {
        other.object.name() != name
            && (other.object.name() < name || other.holds(pod, request))
            && other.objection(pod, request).is_some()
    })?;
    Some(format!(
        "it has yet to pass PodTransitionRule {}",
        other.object.name()
    ))
}

struct Census<'a> {
    /// The pods that have been let through.
    leaving: HashSet<&'a str>,
    /// For each check, how many pods are available and how many there should be.
    counts: Vec<(usize, usize)>,
}

impl<'a> Census<'a> {
    fn take(observed: &'a Observed, leaving: HashSet<&'a str>) -> Self {
        let mut census = Self {
            leaving,
            counts: Vec::new(),
        };
        let count = |check: &Check| {
            let pods = || {
                observed
                    .targets
                    .iter()
                    .filter(|pod| check.filter.matches(pod.labels()))
            };
            // A pod that is being recreated is as unavailable as one that is being updated in place.
            let is_subject = |labels| {
                [&check.filter]
                    .into_iter()
                    .chain(&observed.rules.selector)
                    .all(|s| s.matches(labels))
            };
            let missing = observed.deficits.iter().filter(|deficit| {
                is_subject(&deficit.labels)
                    || pods().any(|pod| pod.set_name() == Some(&deficit.set))
            });
            let missing: usize = missing.map(|deficit| deficit.pods).sum();
            (
                pods().filter(|pod| census.is_serving(pod)).count(),
                pods().count() + missing,
            )
        };
        census.counts = observed.rules.checks.iter().map(count).collect();
        census
    }

    fn is_serving(&self, pod: &Pod) -> bool {
        pod.is_available() && !pod.lifecycle.is_withdrawn() && !self.leaving.contains(pod.name())
    }

    fn withdraw(&mut self, checks: &[Check], pod: &'a Pod) {
        if self.is_serving(pod) {
            self.leaving.insert(pod.name());
            let concerned = checks
                .iter()
                .zip(&mut self.counts)
                .filter(|(check, _)| check.filter.matches(pod.labels()));
            concerned.for_each(|(_, (available, _))| *available = available.saturating_sub(1));
        }
    }
}
