//! Evaluates one PodTransitionRule for the pods that wait for it.
//!
//! A pod must pass the object's rules before it is taken out of service for an operation such as an
//! update, and again before it is put back. The pod's labels ask for the evaluation with a
//! [`RuleRequest`].

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
};

use drover_core::{
    conditions::{Cause, Readiness},
    meta::MetaExt,
};
use drover_runtime::Write;
use jiff::Timestamp;
use kube::{ResourceExt, core::SelectorExt};

use super::{
    observe::Observed,
    webhook::{self, Answer, Question},
};
use crate::{
    api::{CollaSet, PodVerdict, Rejection, RuleState, WebhookStatus},
    compat::transition_rules::finalizer_removal,
    model::{
        decoration::SetWithPods,
        lifecycle::{RuleRequest, Stage},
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
    /// Whether a pod has passed and waits for that result to be stored.
    pub(super) has_new_pass: bool,
    /// The background task for each webhook that pods wait for.
    pub(super) calls: Vec<((Option<i64>, usize), webhook::Input)>,
    pub(super) rule_states: Vec<RuleState>,
    /// The write that lets the deletion of the object finish.
    pub(super) write: Option<Write>,
    /// Why rules cannot be evaluated. A terminating object has no warnings.
    pub(super) warnings: Vec<Cause>,
    pub(super) readiness: Readiness,
}

pub(super) fn decide(observed: &Observed, now: Timestamp) -> Decision {
    let mut rule_set = RuleSet::parse(observed.object.clone());
    for rule in &mut rule_set.rules {
        if let Some(host) = rule
            .webhook()
            .and_then(|it| it.forbidden_host(&observed.allowed_hosts))
        {
            let message = format!(
                "the controller may not call {host}; add it to the chart's value webhookHosts"
            );
            rule.requirements = Err(Cause::new(reasons::HOST_NOT_ALLOWED, message));
        }
    }
    let mut targets: Vec<_> = observed.pods.iter().map(Arc::as_ref).collect();
    targets.retain(|pod| pod.is_active() && rule_set.selects(pod));
    let (results, mut questions) = evaluate_all(observed, &rule_set, &targets);

    let error = |rule: &Rule| rule.requirements.as_ref().err().cloned();
    let errors: Vec<_> = rule_set.rules.iter().filter_map(error).collect();
    let held = results.iter().filter(|result| !result.passed).count();
    let summary = format!("{held} of {} pods are held", targets.len());
    let stored = observed.object.status.as_ref();
    let stored = stored.map_or(&[][..], |status| &status.details);
    targets.truncate(MAX_LISTED);
    let readiness = match errors.first() {
        Some(cause) => Readiness::Stalled(cause.clone()),
        None => Readiness::done(reasons::EVALUATED, summary),
    };
    let (write, warnings) = if observed.object.is_terminating() {
        questions.clear();
        (finalizer_removal(&observed.object), Vec::new())
    } else {
        (None, errors)
    };
    Decision {
        now,
        targets: targets.iter().map(|pod| pod.name().to_owned()).collect(),
        has_new_pass: !passes(&results).is_subset(&passes(stored)),
        results,
        rule_states: questions
            .keys()
            .filter_map(|it| rule_state(observed, &rule_set, *it))
            .collect(),
        calls: questions
            .into_iter()
            .filter_map(|it| call(&rule_set, it))
            .collect(),
        write,
        warnings,
        readiness,
    }
}

/// The pods that wait for the webhook of each rule, by the position of the rule.
type Questions = BTreeMap<usize, BTreeSet<Question>>;

fn call(
    rule_set: &RuleSet,
    (position, questions): (usize, BTreeSet<Question>),
) -> Option<((Option<i64>, usize), webhook::Input)> {
    let rule = rule_set.rules.get(position)?;
    let input = webhook::Input {
        webhook: rule.webhook()?.clone(),
        rule_name: rule.name.clone(),
        stage: rule.stage.name(),
        questions,
    };
    Some(((rule_set.object.metadata.generation, position), input))
}

fn rule_state(observed: &Observed, rule_set: &RuleSet, position: usize) -> Option<RuleState> {
    let task_states =
        Some(observed.answers.get(&position)?.tasks.clone()).filter(|it| !it.is_empty())?;
    Some(RuleState {
        name: rule_set.rules.get(position)?.name.clone(),
        webhook_status: Some(WebhookStatus {
            task_states,
            history: Vec::new(),
        }),
    })
}

/// The fields that identify the request which `result` answers.
fn request_key(result: &PodVerdict) -> [&str; 3] {
    [&result.name, &result.stage, &result.stamp]
}

fn passes(results: &[PodVerdict]) -> HashSet<[&str; 3]> {
    let passed = results.iter().filter(|result| result.passed);
    passed.map(request_key).collect()
}

/// The result of each request of the `targets`, which are the active pods that the object selects.
fn evaluate_all(
    observed: &Observed,
    rule_set: &RuleSet,
    targets: &[&Pod],
) -> (Vec<PodVerdict>, Questions) {
    let mut evaluator = Evaluator {
        observed,
        questions: Questions::new(),
        rule_set,
        all: NamespaceRules::parse(&observed.all),
        leaving: HashSet::new(),
        counts: Vec::new(),
    };
    let mut requests = Vec::new();
    for &pod in targets {
        for stage in Stage::ALL {
            requests.extend(pod.lifecycle.requests(stage).map(|request| (pod, request)));
        }
    }
    // Requests are evaluated in the order in which they were made.
    requests.sort_by_key(|(pod, request)| (request.timestamp.len(), request.timestamp, pod.name()));

    let (mut results, mut waiting) = (Vec::new(), Vec::new());
    for (pod, request) in requests {
        match rule_set.result(pod, request) {
            // A pod that has passed may be leaving service at this moment, so that result is final.
            Some(result) if result.passed => {
                evaluator.leaving.insert(pod.name());
                results.push(result.clone());
            }
            _ => waiting.push((pod, request)),
        }
    }
    for rule in &rule_set.rules {
        let counts = evaluator.count(rule, targets, &observed.sets);
        evaluator.counts.push(counts);
    }
    for (pod, request) in waiting {
        results.push(evaluator.evaluate(pod, request));
    }
    results.sort_by_key(|result| !result.passed);
    results.truncate(MAX_LISTED);
    results.sort_by(|a, b| request_key(a).cmp(&request_key(b)));
    (results, evaluator.questions)
}

/// Evaluates requests one after another. Each pod that passes counts as unavailable for the next.
struct Evaluator<'a> {
    observed: &'a Observed,
    questions: Questions,
    rule_set: &'a RuleSet,
    all: NamespaceRules,
    /// The names of the pods that have passed, and are about to leave service.
    leaving: HashSet<&'a str>,
    /// For each rule, how many pods are available and how many there should be.
    counts: Vec<(usize, usize)>,
}

impl<'a> Evaluator<'a> {
    /// How many of the pods that `rule` is for are available, and how many there should be.
    fn count(&self, rule: &Rule, targets: &[&Pod], sets: &[SetWithPods]) -> (usize, usize) {
        let mut pods = targets.to_vec();
        pods.retain(|pod| rule.filter.matches(pod.labels()));
        let is_covered = |set: &CollaSet| {
            let labels = set.template_labels();
            let mut selectors = self.rule_set.selector.iter().chain([&rule.filter]);
            selectors.all(|selector| selector.matches(&labels))
                || pods.iter().any(|pod| pod.set_name() == Some(set.name()))
        };
        // A pod that is being recreated is as unavailable as one that is being updated in place.
        let mut total = pods.len();
        for with_pods @ SetWithPods { set, .. } in sets {
            if with_pods.missing_pods() > 0 && !set.is_terminating() && is_covered(set) {
                total += with_pods.missing_pods();
            }
        }
        let available = pods.iter().filter(|pod| self.is_serving(pod)).count();
        (available, total)
    }

    fn is_serving(&self, pod: &Pod) -> bool {
        pod.is_available()
            && !pod.lifecycle.is_out_of_service()
            && !self.leaving.contains(pod.name())
    }

    fn evaluate(&mut self, pod: &'a Pod, request: RuleRequest<'_>) -> PodVerdict {
        let mut result = PodVerdict {
            name: pod.name().into(),
            stage: request.stage.name().into(),
            stamp: request.timestamp.into(),
            ..Default::default()
        };
        let rejection = |rule: &Rule, reason, refused| Rejection {
            rule_name: rule.name.clone(),
            reason,
            refused,
        };
        let mut with_webhook = Vec::new();
        for (position, rule) in self.rule_set.applicable(pod, request) {
            let mut reason = rule.rejection(pod);
            // Availability limits do not apply to a pod that is already out of service, because its
            // update costs no availability and may repair the pod.
            if reason.is_none() && rule.limits_availability() && self.is_serving(pod) {
                let (available, total) = self.counts[position];
                let violation = rule.availability_violation(available, total);
                reason = violation.or_else(|| self.prior_blocker(pod, request));
            }
            match reason {
                Some(reason) => result.reject_info.push(rejection(rule, reason, false)),
                None if rule.webhook().is_some() => with_webhook.push((position, rule)),
                None => result.passed_rules.push(rule.name.clone()),
            }
        }
        // A webhook is asked last, and its approval lapses if another rule holds the pod. So the approval is fresh when
        // the pod passes.
        if !result.reject_info.is_empty() {
            with_webhook.clear();
        }
        for (position, rule) in with_webhook {
            match self.answer(position, rule, pod, request) {
                Answer::Approved => result.passed_rules.push(rule.name.clone()),
                Answer::Refused(why) => result.reject_info.push(rejection(rule, why, true)),
                Answer::Pending(why) => result.reject_info.push(rejection(rule, why, false)),
            }
        }
        result.passed = result.reject_info.is_empty();
        if result.passed && self.is_serving(pod) {
            self.leaving.insert(pod.name());
            for (rule, (available, _)) in self.rule_set.rules.iter().zip(&mut self.counts) {
                if rule.filter.matches(pod.labels()) {
                    *available = available.saturating_sub(1);
                }
            }
        }
        result
    }

    /// The answer of the webhook of `rule`, which is at `position`.
    fn answer(
        &mut self,
        position: usize,
        rule: &Rule,
        pod: &Pod,
        request: RuleRequest<'_>,
    ) -> Answer {
        let (object, rules, name) = (&self.rule_set.object, &self.rule_set.rules, &rule.name);
        // The status names the rules that a pod has passed, which tells them apart only if the names differ.
        let is_reliable = rules.iter().filter(|rule| rule.name == *name).count() == 1
            && object
                .status
                .as_ref()
                .is_some_and(|it| it.observed_generation == object.metadata.generation);
        if is_reliable
            && self
                .rule_set
                .result(pod, request)
                .is_some_and(|it| it.passed_rules.contains(name))
        {
            return Answer::Approved;
        }
        let question = Question {
            pod: pod.name().to_owned(),
            uid: pod.uid_str().to_owned(),
            stamp: request.timestamp.to_owned(),
        };
        let answer = self
            .observed
            .answers
            .get(&position)
            .and_then(|it| it.answers.get(&question))
            .cloned();
        self.questions.entry(position).or_default().insert(question);
        answer.unwrap_or_else(|| Answer::Pending("its webhook has yet to answer".into()))
    }

    /// Names another PodTransitionRule that the pod has to pass first. A pod counts against an
    /// availability limit only once no other rule rejects it, and it passes PodTransitionRules in
    /// order of name. Two PodTransitionRules that each let a different pod through would otherwise
    /// deadlock.
    fn prior_blocker(&self, pod: &Pod, request: RuleRequest<'_>) -> Option<String> {
        let own_name = self.rule_set.object.name();
        self.all.0.iter().find_map(|other| {
            let name = other.object.name();
            let goes_first = name < own_name || (name != own_name && other.rejects(pod, request));
            (goes_first && other.blocker(pod, request).is_some())
                .then(|| format!("it has yet to pass PodTransitionRule {name}"))
        })
    }
}
