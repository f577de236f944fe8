//! Evaluates one PodTransitionRule for the pods that wait for it.

use std::collections::{BTreeMap, HashSet};

use drover_core::{
    conditions::{Cause, Readiness},
    meta::MetaExt,
};
use jiff::Timestamp;
use kube::{ResourceExt, core::SelectorExt};

use super::observe::Observed;
use crate::{
    api::{PodVerdict, Rejection},
    model::{
        decoration::SetWithPods,
        lifecycle::{Request, Stage},
        pod::Pod,
        rules::{NamespaceRules, Rule, RuleSet},
    },
    reasons,
};

/// This limit keeps the object well within the size that the API server stores. Further pods are
/// listed, and can pass, once earlier ones have left the list.
const MAX_LISTED: usize = 2000;

pub(super) struct Decision {
    pub(super) now: Timestamp,
    /// The names of the selected pods.
    pub(super) targets: Vec<String>,
    pub(super) results: Vec<PodVerdict>,
    /// Whether a pod has passed and now waits for that result to be stored.
    pub(super) has_new_pass: bool,
    /// Why rules cannot be evaluated.
    pub(super) errors: Vec<Cause>,
    pub(super) readiness: Readiness,
}

struct Inputs<'a> {
    rule_set: RuleSet,
    others: NamespaceRules,
    /// The active pods that the object selects.
    targets: Vec<&'a Pod>,
    missing_pods: Vec<MissingPods<'a>>,
}

/// The number of pods that a set lacks, and the labels of its template.
struct MissingPods<'a> {
    set: &'a str,
    labels: BTreeMap<String, String>,
    pods: usize,
}

fn missing_pods(SetWithPods { set, pods, .. }: &SetWithPods) -> Option<MissingPods<'_>> {
    let pods = usize::try_from(set.replicas())
        .ok()?
        .saturating_sub(pods.len());
    (pods > 0 && !set.is_terminating()).then(|| MissingPods {
        set: set.name(),
        labels: set.template_labels(),
        pods,
    })
}

pub(super) fn decide(observed: &Observed, now: Timestamp) -> Decision {
    let rule_set = RuleSet::parse(observed.object.clone());
    let pods = observed.pods.iter().map(|pod| &**pod);
    let inputs = Inputs {
        others: NamespaceRules::parse(&observed.all),
        targets: pods
            .filter(|pod| pod.is_active() && rule_set.selects(pod))
            .collect(),
        missing_pods: observed.sets.iter().filter_map(missing_pods).collect(),
        rule_set,
    };
    let results = results(&inputs);
    fn passes(results: &[PodVerdict]) -> HashSet<[&String; 3]> {
        results
            .iter()
            .filter(|result| result.passed)
            .map(|result| [&result.name, &result.stage, &result.stamp])
            .collect()
    }
    let stored = observed
        .object
        .status
        .as_ref()
        .map_or(&[][..], |status| &status.details);
    let has_new_pass = !passes(&results).is_subset(&passes(stored));
    let errors: Vec<_> = inputs
        .rule_set
        .rules
        .iter()
        .filter_map(|rule| rule.requirements.as_ref().err().cloned())
        .collect();
    let held = results.iter().filter(|result| !result.passed).count();
    let readiness = match errors.first() {
        Some(cause) => Readiness::Stalled(cause.clone()),
        None => Readiness::done(
            reasons::EVALUATED,
            format!("{held} of {} pods are held", inputs.targets.len()),
        ),
    };
    let targets = inputs
        .targets
        .iter()
        .take(MAX_LISTED)
        .map(|pod| pod.name().to_owned())
        .collect();
    Decision {
        now,
        targets,
        results,
        has_new_pass,
        errors,
        readiness,
    }
}

fn results(inputs: &Inputs<'_>) -> Vec<PodVerdict> {
    let rules = &inputs.rule_set;
    let mut requests = Vec::new();
    for pod in &inputs.targets {
        let all = Stage::ALL
            .into_iter()
            .flat_map(|stage| pod.lifecycle.requests(stage));
        requests.extend(all.map(|request| (&**pod, request)));
    }
    // Requests are evaluated in the order in which they were made.
    requests.sort_by_key(|(pod, request)| (request.timestamp.len(), request.timestamp, pod.name()));

    // A pod that has passed may be leaving service at this moment, so that result is final.
    let (passed, waiting): (Vec<_>, Vec<_>) = requests
        .into_iter()
        .partition(|(pod, request)| rules.has_passed(pod, *request));
    let mut results: Vec<_> = passed
        .iter()
        .filter_map(|(pod, request)| rules.result(pod, *request).cloned())
        .collect();
    let mut availability =
        Availability::count(inputs, passed.iter().map(|(pod, _)| pod.name()).collect());
    results.extend(
        waiting
            .into_iter()
            .map(|(pod, request)| evaluate(inputs, &mut availability, pod, request)),
    );
    results.sort_by_key(|result| !result.passed);
    results.truncate(MAX_LISTED);
    results.sort_by(|a, b| (&a.name, &a.stage, &a.stamp).cmp(&(&b.name, &b.stage, &b.stamp)));
    results
}

fn evaluate<'a>(
    inputs: &'a Inputs<'_>,
    availability: &mut Availability<'a>,
    pod: &'a Pod,
    request: Request<'_>,
) -> PodVerdict {
    let mut result = PodVerdict {
        name: pod.name().into(),
        stage: request.stage.name().into(),
        stamp: request.timestamp.into(),
        ..Default::default()
    };
    for (position, rule) in inputs.rule_set.applicable(pod, request) {
        let availability_violation = || {
            let (available, total) = *availability.counts.get(position)?;
            rule.availability_violation(available, total)
                .or_else(|| prior_blocker(inputs, pod, request))
        };
        // A pod that is already out of service reduces no availability, and its update may be the
        // fix.
        match rule.rejection(pod).or_else(|| {
            (rule.limits_availability() && availability.is_serving(pod))
                .then(availability_violation)?
        }) {
            Some(reason) => result.reject_info.push(Rejection {
                rule_name: rule.name.clone(),
                reason,
            }),
            None => result.passed_rules.push(rule.name.clone()),
        }
    }
    result.passed = result.reject_info.is_empty();
    if result.passed {
        availability.mark_leaving(&inputs.rule_set.rules, pod);
    }
    result
}

/// Names another object that the pod has to pass first. A pod counts against an availability limit
/// only once no other rule rejects it, and it passes objects in order of name. Two objects that
/// each let a different pod through would otherwise deadlock.
fn prior_blocker(inputs: &Inputs<'_>, pod: &Pod, request: Request<'_>) -> Option<String> {
    let name = inputs.rule_set.object.name();
    let other = inputs.others.0.iter().find(|other| {
        other.object.name() != name
            && (other.object.name() < name || other.rejects(pod, request))
            && other.blocker(pod, request).is_some()
    })?;
    Some(format!(
        "it has yet to pass PodTransitionRule {}",
        other.object.name()
    ))
}

struct Availability<'a> {
    /// The pods that have passed, and are about to leave service.
    leaving: HashSet<&'a str>,
    /// For each rule, how many pods are available and how many there should be.
    counts: Vec<(usize, usize)>,
}

impl<'a> Availability<'a> {
    fn count(inputs: &'a Inputs<'_>, leaving: HashSet<&'a str>) -> Self {
        let mut availability = Self {
            leaving,
            counts: Vec::new(),
        };
        let count = |rule: &Rule| {
            let pods = || {
                inputs
                    .targets
                    .iter()
                    .filter(|pod| rule.filter.matches(pod.labels()))
            };
            // A pod that is being recreated is as unavailable as one that is being updated in
            // place.
            let is_subject = |labels| {
                [&rule.filter]
                    .into_iter()
                    .chain(&inputs.rule_set.selector)
                    .all(|s| s.matches(labels))
            };
            let missing = inputs.missing_pods.iter().filter(|missing| {
                is_subject(&missing.labels) || pods().any(|pod| pod.set_name() == Some(missing.set))
            });
            let missing: usize = missing.map(|missing| missing.pods).sum();
            (
                pods().filter(|pod| availability.is_serving(pod)).count(),
                pods().count() + missing,
            )
        };
        availability.counts = inputs.rule_set.rules.iter().map(count).collect();
        availability
    }

    fn is_serving(&self, pod: &Pod) -> bool {
        pod.is_available()
            && !pod.lifecycle.is_out_of_service()
            && !self.leaving.contains(pod.name())
    }

    fn mark_leaving(&mut self, rules: &[Rule], pod: &'a Pod) {
        if self.is_serving(pod) {
            self.leaving.insert(pod.name());
            let concerned = rules
                .iter()
                .zip(&mut self.counts)
                .filter(|(rule, _)| rule.filter.matches(pod.labels()));
            concerned.for_each(|(_, (available, _))| *available = available.saturating_sub(1));
        }
    }
}
