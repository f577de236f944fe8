//! Decides which idle pods a pool creates and deletes. An idle pod is one that is not assigned to
//! any sandbox.

use std::{
    collections::{HashMap, HashSet},
    iter,
    sync::Arc,
};

use drover_core::{meta::MetaExt, pod};
use drover_runtime::{
    Failure, FailureReason, Verb, WRITES_PER_RECONCILE, deadline::end_of_termination, names,
};
use jiff::Timestamp;

use super::{
    backoff, demand,
    observe::Observed,
    size::{PodCounts, bound},
    update::{self, DELETION_ORDER, REPLACES_ANNOTATION, Update},
};
use crate::model::{pool_pod::PoolPod, template_record::TemplateRecord, workspace};

#[derive(Default)]
pub(super) struct Scaling<'a> {
    /// The pods to delete, each with the reason that its event gives.
    pub(super) deletions: Vec<(&'a PoolPod, &'static str)>,
    pub(super) template_action: Option<TemplateAction<'a>>,
}

impl<'a> Scaling<'a> {
    fn delete(&mut self, pods: &[&'a Arc<PoolPod>], why: &'static str) {
        self.deletions.extend(pods.iter().map(|&pod| (&**pod, why)));
    }
}

/// What to do with the pool's template.
pub(super) enum TemplateAction<'a> {
    CreatePods(NewPods<'a>),
    /// Increment the counter from which pod names are derived, because a needed name is in use.
    RaiseEpoch,
    /// Store this record, if a dry run of the template succeeds.
    DryRun(TemplateRecord),
}

pub(super) struct NewPods<'a> {
    /// The name of each new pod, and the pod that it replaces.
    pub(super) pods: Vec<(String, Option<&'a Arc<PoolPod>>)>,
    /// The outdated pods to delete before their replacements exist.
    pub(super) outdated: Vec<&'a Arc<PoolPod>>,
    /// A free name, for the dry run that precedes each such deletion.
    pub(super) dry_run_name: String,
    /// How many pods in a row have ended before these.
    pub(super) failed_predecessors: u32,
}

/// The size of a pool, and the progress of its update to a new template.
pub(super) struct Scaler<'a> {
    observed: &'a Observed,
    now: Timestamp,
    pub(super) counts: PodCounts,
    pub(super) update: Update<'a>,
    /// The new pods whose old pod is still ready and idle.
    replacements: Vec<&'a Arc<PoolPod>>,
    /// The pods that have ended, and whose back-off is over.
    due: Vec<&'a Arc<PoolPod>>,
    /// The pods that have ended, or are outdated and not ready, and that need no replacement. They
    /// are not counted as idle, so a refusal to delete one holds up nothing else.
    discarded: Vec<&'a Arc<PoolPod>>,
    /// How many more surplus pods `scaleStrategy.maxUnavailable` lets the pool delete now.
    allowed_deletions: usize,
    /// When the next terminating pod stops counting, the next back-off ends, or the estimate may fall.
    pub(super) requeue_at: Option<Timestamp>,
}

impl<'a> Scaler<'a> {
    pub(super) fn new(observed: &'a Observed, failures: &[Failure], now: Timestamp) -> Self {
        let replacements = update::replacements(observed);
        // A pod that has ended counts as idle until it is replaced, so that the replacement can
        // back off.
        let idle = observed.idle.len() + observed.ended.len() - replacements.len();
        let ready_replacements = replacements.iter().filter(|pod| observed.is_available(pod));
        let capacity = observed.pool.spec.capacity_spec;
        let (capacity, recheck_at) = demand::narrow(capacity, observed.demand.as_ref(), now);
        let mut counts = PodCounts {
            capacity,
            held: observed.held.len(),
            idle,
            unready: idle - (observed.available().count() - ready_replacements.count()),
            extra: observed.evicted.len() + replacements.len(),
            terminating_idle: 0,
            shortfall: observed.shortfall(),
        };
        let (mut due, mut deadlines) = (Vec::new(), Vec::from_iter(recheck_at));
        for pod in &observed.terminating {
            let deadline = end_of_termination(&pod.view);
            if let Some(deadline) = deadline.filter(|deadline| *deadline > now) {
                counts.extra += 1;
                counts.terminating_idle += usize::from(pod.holder.is_none());
                deadlines.push(deadline);
            }
        }
        for pod in &observed.ended {
            match backoff::replacement_time(pod) {
                time if time > now && !observed.is_outdated(pod) => deadlines.push(time),
                _ => due.push(pod),
            }
        }
        let scale_limit = observed.spec.scale_limit().of(counts.size()).max(1);
        let mut scaler = Self {
            observed,
            now,
            update: Update::default(),
            counts,
            replacements,
            due,
            discarded: Vec::new(),
            allowed_deletions: scale_limit.saturating_sub(counts.terminating_idle),
            requeue_at: deadlines.into_iter().min(),
        };
        scaler.discard_unneeded_pods(failures);
        // An old pod whose replacement has ended needs another one.
        let mut replacements = scaler.replacements.clone();
        replacements.retain(|pod| !contains(&scaler.due, pod));
        scaler.update = update::next_step(observed, &replacements, &scaler.counts);
        let discarded = names_of(&scaler.discarded);
        scaler.due.retain(|pod| !discarded.contains(pod.name()));
        let to_delete = &mut scaler.update.to_delete;
        to_delete.retain(|pod| !discarded.contains(pod.name()));
        scaler
    }

    /// A pod needs no replacement if another pod already replaces it, or if the pool has a surplus.
    fn discard_unneeded_pods(&mut self, failures: &[Failure]) {
        let observed = self.observed;
        let mut unusable = Vec::from_iter(observed.idle.iter());
        unusable.retain(|pod| !observed.is_available(pod) && observed.is_outdated(pod));
        unusable.extend(
            self.due
                .iter()
                .filter(|pod| !contains(&self.replacements, pod)),
        );
        if unusable.is_empty() {
            return;
        }
        // A name can be used again, so a pod replaces only a pod that is no newer than itself.
        let created = |pod: &PoolPod| pod.view.metadata.creation_timestamp.clone();
        let mut replaced_at = HashMap::new();
        for pod in observed.non_terminating() {
            if let Some(name) = pod.annotation(REPLACES_ANNOTATION) {
                let time = replaced_at.entry(name).or_default();
                *time = created(pod).max(Option::take(time));
            }
        }
        let is_replaced = |pod: &PoolPod| {
            replaced_at
                .get(pod.name())
                .is_some_and(|time| *time >= created(pod))
        };
        let (mut discarded, others): (Vec<_>, Vec<_>) =
            unusable.into_iter().partition(|pod| is_replaced(pod));

        let is_refused = |pod: &PoolPod| {
            let mut failures = failures.iter();
            failures.any(|failure| failure.verb == Verb::Delete && failure.name == pod.name())
        };
        let surplus = self.counts_without(&discarded).surplus();
        for pod in others.into_iter().take(surplus) {
            let cost = usize::from(!pod.view.is_finished() && !is_refused(pod));
            if let Some(rest) = self.allowed_deletions.checked_sub(cost) {
                self.allowed_deletions = rest;
                discarded.push(pod);
            }
        }
        self.counts = self.counts_without(&discarded);
        self.discarded = discarded;
    }

    /// `unpublished` is the number of pods that were just assigned to sandboxes, and that those
    /// sandboxes have yet to list in their status.
    pub(super) fn decide(&self, unpublished: usize, failures: &[Failure]) -> Scaling<'a> {
        let mut scaling = Scaling::default();
        scaling.delete(&self.discarded, "the pool has too many pods");
        if self.counts.surplus() > 0 {
            scaling.delete(&self.surplus_pods(), "the pool has too many pods");
            return scaling;
        }
        if self.observed.spec.template.is_err() || self.observed.policy.blocker.is_some() {
            return scaling;
        }
        let unusable = self.released_by_all();
        if !unusable.is_empty() {
            scaling.delete(&unusable, "every waiting sandbox has already released it");
            return scaling;
        }

        scaling.delete(&self.update.replaced, "it has a replacement");
        // Each new pod has an item, which is the pod that it replaces, if there is one. If the
        // deletion of that pod is refused, the pool can tell that it has been replaced.
        let replaced = self.update.to_delete.iter().chain(&self.due).copied();
        let replaced = replaced.map(Some).chain(iter::repeat(None));
        let mut new_pods: Vec<_> = replaced.take(self.growth(unpublished)).collect();
        if new_pods.is_empty() && self.due.iter().all(|pod| contains(&self.replacements, pod)) {
            new_pods.extend(self.update.to_replace.iter().copied().map(Some));
        }
        if new_pods.is_empty() && self.due.is_empty() && self.update.to_delete.is_empty() {
            scaling.template_action = self.record_after_dry_run().map(TemplateAction::DryRun);
            return scaling;
        }
        let Some(names) = self.free_names(new_pods.len().max(1), failures) else {
            scaling.template_action = Some(TemplateAction::RaiseEpoch);
            return scaling;
        };
        scaling.delete(&self.due, "it has ended");
        let stored_failures = self.observed.ledger.entries.failures;
        scaling.template_action = Some(TemplateAction::CreatePods(NewPods {
            dry_run_name: names[0].clone(),
            pods: names.into_iter().zip(new_pods).collect(),
            outdated: self.update.to_delete.clone(),
            failed_predecessors: self.failure_count(|_| true).max(stored_failures),
        }));
        scaling
    }

    /// The counts after the deletion of `pods`, which must be idle or have ended.
    fn counts_without(&self, pods: &[&Arc<PoolPod>]) -> PodCounts {
        let mut counts = self.counts;
        for pod in pods {
            // A pod that still runs takes time to terminate.
            counts.extra += usize::from(!pod.view.is_finished());
            // A replacement was not counted as idle, and is created again once it is gone.
            if !contains(&self.replacements, pod) {
                counts.idle -= 1;
                let is_ready = self.observed.is_available(pod) && !pod.view.is_permanently_down();
                counts.unready -= usize::from(!is_ready);
            }
        }
        counts
    }

    /// The surplus pods that may be deleted now.
    fn surplus_pods(&self) -> Vec<&'a Arc<PoolPod>> {
        let (observed, counts) = (self.observed, self.counts);
        let mut pods: Vec<_> = observed.idle.iter().chain(&observed.ended).collect();
        let discarded = names_of(&self.discarded);
        pods.retain(|pod| !discarded.contains(pod.name()));
        pods.sort_by(|a, b| {
            let rank = |pod| (observed.is_available(pod), !observed.is_outdated(pod));
            let by_state = || pod::compare(DELETION_ORDER, &a.view, &b.view);
            rank(a).cmp(&rank(b)).then_with(by_state)
        });
        pods.truncate(counts.surplus().min(self.allowed_deletions));
        pods
    }

    /// A sandbox never gets back a pod that it has released. A pod that every waiting sandbox has
    /// released would count against the shortfall without ever reducing it.
    fn released_by_all(&self) -> Vec<&'a Arc<PoolPod>> {
        let is_released_by_all = |pod: &&Arc<PoolPod>| {
            let mut waiting = self.observed.waiting.iter();
            waiting.all(|waiter| waiter.allocation.releases(pod.name()))
        };
        let unserved = self.counts.shortfall.saturating_sub(self.counts.unready);
        let released = self.observed.available().filter(is_released_by_all);
        released.take(unserved).collect()
    }

    /// How many pods to create, given that the ended pods that are due and the update's outdated
    /// pods are being deleted.
    fn growth(&self, unpublished: usize) -> usize {
        let deleted = [&self.due[..], &self.update.to_delete].concat();
        let counts = self.counts_without(&deleted);
        // New pods would slow down the sandboxes that are updating their status. So if only those
        // sandboxes have taken the buffer below its minimum, the refill waits for them.
        let may_wait = unpublished > 0
            && counts.shortfall == 0
            && deleted.is_empty()
            && counts.idle + unpublished >= bound(counts.capacity.buffer_min);
        if may_wait {
            return 0;
        }
        let growth = counts.growth(self.counts.target(), self.observed.spec.scale_limit());
        growth.min(WRITES_PER_RECONCILE)
    }

    /// A template from which no pod is created for now gets a dry run, so that an error shows
    /// before a sandbox waits for such a pod.
    fn record_after_dry_run(&self) -> Option<TemplateRecord> {
        if self.observed.has_pod_of_current_template() {
            return None;
        }
        let record = TemplateRecord::stored(&*self.observed.pool)?;
        let checked = self.observed.spec.template_hash();
        (record.checked != checked && record.exempt_pod_template_hash != checked)
            .then_some(TemplateRecord { checked, ..record })
    }

    /// How many pods in a row have ended, as the pool's annotation should store it. A pod that has
    /// ended but still runs may have to be gone before there is room for its replacement, so the
    /// annotation keeps the count until the pool has all its pods again.
    pub(super) fn failures_to_store(&self) -> u32 {
        let (observed, idle) = (self.observed, &self.observed.idle);
        let is_replaced_later =
            |pod: &Arc<PoolPod>| !pod.view.is_finished() || contains(&self.replacements, pod);
        let count = self.failure_count(is_replaced_later);
        let are_all_outdated = !idle.is_empty() && idle.iter().all(|pod| observed.is_outdated(pod));
        if self.counts.size() < self.counts.target() || are_all_outdated {
            return count.max(observed.ledger.entries.failures);
        }
        count
    }

    /// The highest count of failures among the due pods that are up to date and pass `predicate`.
    fn failure_count(&self, predicate: impl Fn(&Arc<PoolPod>) -> bool) -> u32 {
        self.due
            .iter()
            .filter(|pod| !self.observed.is_outdated(pod) && predicate(pod))
            .map(|pod| backoff::failure_count(pod, self.now))
            .fold(0, u32::max)
    }

    /// The next `count` pod names, or `None` if one of them belongs to a pod that is being deleted
    /// or to another object. Such a name cannot be skipped: it may soon be free again, so the retry
    /// of a create would choose another name.
    fn free_names(&self, count: usize, failures: &[Failure]) -> Option<Vec<String>> {
        let (observed, update) = (self.observed, &self.update);
        let to_delete = [
            &self.due[..],
            &self.discarded,
            &update.to_delete,
            &update.replaced,
        ]
        .concat();
        let deleted = observed.terminating.iter().chain(&observed.evicted);
        let deleted: HashSet<_> = deleted.chain(to_delete).map(|pod| pod.name()).collect();
        let existing = observed.non_terminating().map(|pod| pod.name());
        let kept: HashSet<_> = existing.filter(|name| !deleted.contains(name)).collect();

        let (pool, epoch) = (&*observed.pool, observed.ledger.entries.epoch.to_string());
        let mut seen = HashSet::new();
        let names: Vec<_> = (0_u64..)
            .map(|serial| names::suffix([pool.uid_str(), &epoch, &serial.to_string()]))
            .map(|suffix| names::join(pool.name(), &suffix))
            .filter(|name| !kept.contains(&**name) && seen.insert(name.clone()))
            .take(count)
            .collect();
        let is_conflict = |failure: &Failure| {
            failure.reason == FailureReason::NameTaken && names.contains(&failure.name)
        };
        // A new pod would mount the workspace that an earlier pod of its name has left.
        let has_workspace = |pod: &str| {
            let mut templates = observed.spec.claim_templates.iter();
            templates.any(|it| {
                observed
                    .workspaces
                    .contains_key(&workspace::name_in_pool(pod, &it.volume))
            })
        };
        let is_deleted = |name: &String| deleted.contains(&**name) || has_workspace(name);
        (!failures.iter().any(is_conflict) && !names.iter().any(is_deleted)).then_some(names)
    }
}

fn names_of<'a>(pods: &[&'a Arc<PoolPod>]) -> HashSet<&'a str> {
    pods.iter().map(|pod| pod.name()).collect()
}

fn contains(pods: &[&Arc<PoolPod>], pod: &Arc<PoolPod>) -> bool {
    pods.iter().any(|other| Arc::ptr_eq(other, pod))
}
