//! Decides which pods a CNPool creates and deletes.
//!
//! The pool wants one idle pod for each waiting claim, and its spares, as far as `maxPods` allows. An outdated idle
//! pod is deleted only once a current one is ready in its place. A rollout may therefore need one pod beyond
//! `maxPods`, the [surge pod](PoolPod::is_surge).

use std::{collections::HashSet, iter::repeat_n, sync::Arc};

use drover_api::claimset::PoolRevision;
use drover_core::{conditions::stored_time, meta::MetaExt, pod};
use drover_runtime::{
    Failure, FailureReason, WRITES_PER_RECONCILE,
    deadline::{self, after},
    names,
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{
    observe::Observed,
    readiness::{self, Report},
    revision::has_revision,
    spec::ValidatedSpec,
};
use crate::model::{PoolPod, cn_pool};

pub(super) struct Decision<'a> {
    pub(super) changes: Changes<'a>,
    pub(super) report: Report,
    pub(super) now: Timestamp,
}

#[derive(Default)]
pub(super) struct Changes<'a> {
    /// The pods to delete, each with the reason that its event gives.
    pub(super) deletions: Vec<(&'a PoolPod, &'static str)>,
    pub(super) new_pods: Vec<NewPod<'a>>,
    /// Whether the pool needs other names, because another object has one of those that it has chosen.
    pub(super) renews_names: bool,
    /// The surge pods that lose their annotation, because the pool is within `maxPods` again.
    pub(super) former_surge_pods: Vec<&'a PoolPod>,
    /// Whether the status should record that the newest template works.
    pub(super) promotes_template: bool,
    pub(super) spares: usize,
    pub(super) surplus_since: Option<Time>,
    pub(super) deadlines: Vec<Timestamp>,
}

pub(super) struct NewPod<'a> {
    pub(super) name: String,
    pub(super) revision: &'a PoolRevision,
    pub(super) is_surge: bool,
}

/// The idle pods by their template, each list in the order of deletion.
#[derive(Default)]
pub(super) struct IdlePods<'a> {
    pub(super) current: Vec<&'a PoolPod>,
    pub(super) on_trial: Vec<&'a PoolPod>,
    /// These include the pods that have to be replaced for a node drain.
    pub(super) outdated: Vec<&'a PoolPod>,
    /// The number of current pods that the pool wants.
    pub(super) wanted: usize,
    /// The number of idle pods that `maxPods` allows.
    room: usize,
}

impl<'a> IdlePods<'a> {
    fn new(observed: &'a Observed, spec: &ValidatedSpec, spares: usize) -> Self {
        let mut pods = Vec::from_iter(observed.idle.iter().map(Arc::as_ref));
        pods.sort_by(|a, b| pod::compare(pod::DELETION_ORDER, &a.view, &b.view));
        // A surge claim may have the pod beyond `maxPods`, because the claim that it replaces then releases one.
        let limit = spec.max_pods + usize::from(observed.waiting_surge > 0);
        let allowed = limit.saturating_sub(observed.in_use.len());
        let mut idle = Self {
            wanted: (observed.waiting + spares).min(allowed),
            room: spec.max_pods.saturating_sub(observed.in_use.len()),
            ..Self::default()
        };
        let revisions = &observed.revisions;
        for pod in pods {
            let has = |revision: Option<_>| revision.is_some_and(|it| has_revision(pod, it));
            if has(revisions.on_trial()) {
                idle.on_trial.push(pod);
            } else if has(revisions.current())
                && !pod.is_labelled_outdated()
                && !observed.on_drained_nodes.contains(pod.name())
            {
                idle.current.push(pod);
            } else {
                idle.outdated.push(pod);
            }
        }
        idle
    }

    pub(super) fn ready(&self) -> usize {
        self.current
            .iter()
            .filter(|it| it.view.is_serving())
            .count()
    }
}

pub(super) fn decide<'a>(
    observed: &'a Observed,
    failures: &[Failure],
    now: Timestamp,
) -> Decision<'a> {
    let mut changes = Changes::default();
    match observed.revisions.promotion_time(observed.pods()) {
        Some(time) if time <= now => changes.promotes_template = true,
        time => changes.deadlines.extend(time),
    }
    let report = match ValidatedSpec::of(&observed.pool) {
        Ok(spec) => {
            changes.choose_spares(observed, &spec, now);
            let idle = IdlePods::new(observed, &spec, changes.spares);
            changes.delete_outdated(&idle);
            changes.delete_surplus(observed, &spec, &idle, now);
            changes.create(observed, &spec, &idle, now);
            let is_taken = |it: &Failure| it.reason == FailureReason::NameTaken;
            changes.renews_names = failures.iter().any(is_taken);
            changes.settle_surge_pods(observed, &spec, &idle);
            readiness::report(observed, &spec, &idle, &changes.new_pods, failures)
        }
        Err(cause) => Report::stalled(cause),
    };
    Decision {
        changes,
        report,
        now,
    }
}

impl<'a> Changes<'a> {
    fn choose_spares(&mut self, observed: &Observed, spec: &ValidatedSpec, now: Timestamp) {
        let target = observed.pool.spec.strategy.scale_strategy.target;
        let demand = observed.demand.as_ref().zip(target);
        let estimate = demand.map(|(demand, target)| demand.estimate(target, now));
        let estimate = estimate.unwrap_or_default();
        self.spares = estimate
            .spare_pods
            .clamp(*spec.spares.start(), *spec.spares.end());
        self.deadlines.extend(estimate.recheck_at);
    }

    fn delete(&mut self, pods: &[&'a PoolPod], why: &'static str) {
        self.deletions.extend(pods.iter().map(|pod| (*pod, why)));
    }

    fn delete_outdated(&mut self, idle: &IdlePods<'a>) {
        let ready = idle.ready();
        let is_useless = |pod: &&PoolPod| {
            let is_slower = ready > 0 && !pod.view.is_serving();
            is_slower || pod.start_error().is_some() || pod.is_labelled_outdated() || pod.is_surge()
        };
        let (useless, usable): (Vec<_>, Vec<_>) =
            idle.outdated.iter().copied().partition(is_useless);
        let needed = idle.wanted.min(idle.room).saturating_sub(ready);
        self.delete(&useless, "it is outdated");
        self.delete(
            &usable[..usable.len().saturating_sub(needed)],
            "it is outdated",
        );
    }

    /// Lets any claim bind a current surge pod once the pool is within `maxPods`. If the pool is not, and a new
    /// template needs the place for its trial, the pod is deleted.
    fn settle_surge_pods(
        &mut self,
        observed: &Observed,
        spec: &ValidatedSpec,
        idle: &IdlePods<'a>,
    ) {
        let is_deleted =
            |pod: &PoolPod| self.deletions.iter().any(|(it, _)| it.name() == pod.name());
        let mut pods = idle.current.clone();
        pods.retain(|pod| pod.is_surge() && !is_deleted(pod));
        if observed.idle.len() + observed.in_use.len() - idle.on_trial.len() <= spec.max_pods {
            self.former_surge_pods = pods;
        } else if observed.revisions.on_trial().is_some() {
            self.delete(&pods, "a new template needs its place");
        }
    }

    /// Deletes the current pods beyond `maxPods` at once, and the other unwanted ones after the delay.
    fn delete_surplus(
        &mut self,
        observed: &Observed,
        spec: &ValidatedSpec,
        idle: &IdlePods<'a>,
        now: Timestamp,
    ) {
        let mut kept = idle.room.max(idle.wanted);
        if idle.current.len().min(kept) > idle.wanted {
            let stored = observed.stored.surplus_since.clone();
            self.surplus_since = stored.or(Some(stored_time(now)));
            match after(&self.surplus_since, spec.scale_down_delay) {
                Some(end) if end > now => self.deadlines.push(end),
                _ => kept = idle.wanted,
            }
        }
        let surplus = idle.current.len().saturating_sub(kept);
        self.delete(&idle.current[..surplus], "the pool has too many pods");
    }

    fn create(
        &mut self,
        observed: &'a Observed,
        spec: &ValidatedSpec,
        idle: &IdlePods<'a>,
        now: Timestamp,
    ) {
        let live = observed.idle.len() + observed.in_use.len();
        let ends = observed.terminating.iter();
        let ends = ends.filter_map(|pod| deadline::end_of_termination(&pod.view));
        let ends = Vec::from_iter(ends.filter(|end| *end > now));
        let total = live + ends.len();
        self.deadlines.extend(ends);

        let (current, on_trial) = (observed.revisions.current(), observed.revisions.on_trial());
        let trial_pod = on_trial.filter(|_| idle.on_trial.is_empty() && total <= spec.max_pods);
        // The pod on trial has the place beyond `maxPods`, so it takes no room from the others.
        let may_surge = match on_trial {
            Some(_) => !idle.on_trial.is_empty(),
            None => !idle.outdated.is_empty() || observed.waiting_surge > 0,
        };
        let room = (spec.max_pods + usize::from(may_surge)).saturating_sub(total);
        let missing = idle.wanted.saturating_sub(idle.current.len());
        let count = missing.min(room).min(WRITES_PER_RECONCILE - 1);
        let is_surge = |position| on_trial.is_none() && live + position >= spec.max_pods;
        let revisions = current.into_iter().flat_map(|it| repeat_n(it, count));
        let pods = revisions
            .enumerate()
            .map(|(position, it)| (it, is_surge(position)));
        let pods = pods.chain(trial_pod.map(|it| (it, true)));

        // Other reconcilers tell by the stored status whether a pod is outdated, so the status comes first.
        let stored = cn_pool::revisions(&observed.pool);
        let pods = pods.filter(|(revision, _)| stored.contains(&Some(&revision.hash)));
        let pods = pods.zip(free_names(observed));
        self.new_pods
            .extend(pods.map(|((revision, is_surge), (_, name))| NewPod {
                name,
                revision,
                is_surge,
            }));
    }
}

/// The serials from `status.nextSerial` on that no pod has, each with its pod name. The retry of a create picks the
/// same name. The name of a deleted pod is not used again, because `kubectl drain` retries an eviction by name.
pub(super) fn free_names(observed: &Observed) -> impl Iterator<Item = (i64, String)> {
    let pool = &*observed.pool;
    let mut taken: HashSet<_> = observed.pods().map(|pod| pod.name().to_owned()).collect();
    let name = move |serial: i64| {
        let suffix = names::suffix([pool.uid_str(), names::salt(pool), &serial.to_string()]);
        (serial, names::join(pool.name(), &suffix))
    };
    (observed.stored.next_serial..i64::MAX)
        .map(name)
        .filter(move |(_, name)| taken.insert(name.clone()))
}
