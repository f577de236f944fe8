//! What the pool reconciler reads: a pool, its pods by state, and the sandboxes that wait for pods.
//!
//! A pod's holder is the sandbox to which the pool has granted the pod. The [`Ledger`] is an
//! annotation of the pool with the grants that are not yet recorded on their pods.

use std::{collections::HashMap, sync::Arc};

use drover_api::sandbox::{EVICT_LABEL, Pool, REVISION_LABEL};
use drover_core::{
    conditions::{STALLED, is_true},
    meta::MetaExt,
};
use drover_demand::{Demand, Recorder};
use drover_runtime::{FieldValidation, Index, Key, Tasks};
use kube::ResourceExt;

use super::{
    holders::{FoundSandbox, HeldPod, Holders, WaitingSandbox},
    restarter::{RestartAttempt, Restarter},
    sandboxes::{PoolSandbox, PoolSandboxes},
    spec::ValidatedSpec,
};
use crate::{
    caches::Caches,
    compat::{adoption, revision_alias},
    model::{
        fork::{Fork, ResolvedFork},
        ledger::{Ledger, RevisionAlias},
        network::{ObservedPolicies, PolicyChange, SelectedPods, Subject},
        pool_pod::PoolPod,
        template_record::TemplateRecord,
        workspace::{self, Workspace},
    },
    options::SnapshotOptions,
    signing_keys::keyring::Keyring,
};

/// The caches, indexes and background tasks that [`observe`] reads.
pub(super) struct Sources {
    pub(super) caches: Caches,
    pub(super) pods: Index<PoolPod>,
    /// The workspaces that were made for the pods of a pool, by the pool's name.
    pub(super) workspaces: Index<Workspace>,
    pub(super) options: Arc<SnapshotOptions>,
    pub(super) sandboxes: PoolSandboxes,
    pub(super) demand: Recorder,
    pub(super) restarts: Arc<Tasks<Restarter>>,
}

pub(super) fn observe(pool: Arc<Pool>, sources: &Sources) -> Observed {
    let caches = &sources.caches;
    // The background tasks are read before the pods, so that a restart which ends in between
    // does not look as if it had no effect.
    let restarts = sources.restarts.of(&Key::of(&*pool)).into_iter();
    let sandboxes = caches.sandboxes_by_pool.get(&*pool, pool.name());
    let reference = pool.spec.snapshot_ref.as_ref();
    let snapshot = reference.and_then(|it| {
        caches
            .snapshots
            .get(&Key::in_namespace_of(&*pool, &it.name))
    });
    let inputs = Inputs {
        fork: Fork::resolve(reference, snapshot.as_deref(), &sources.options),
        workspaces: sources.workspaces.get(&*pool, pool.name()),
        policies: caches
            .policies
            .observe(Subject::Pool, &*pool, &caches.pods_by_pool_name),
        running_restarts: restarts
            .filter(|(_, task)| task.is_running)
            .map(|(pod, task)| (pod, task.input))
            .collect(),
        ledger: caches.ledgers.of(&pool),
        pods: sources.pods.get(&*pool, pool.uid_str()),
        sandboxes: sources.sandboxes.oldest_first(sandboxes),
        find_sandbox: &|name| caches.sandboxes.lookup(&Key::in_namespace_of(&*pool, name)),
        find_pod: &|name| caches.pool_pods.get(&Key::in_namespace_of(&*pool, name)),
        keys: caches.keys.get(),
        demand: sources.demand.demand(&*pool),
    };
    Observed::new(pool.clone(), inputs)
}

/// What [`Observed::new`] reads from the caches and the background tasks.
pub(super) struct Inputs<'a> {
    pub(super) ledger: Arc<Ledger>,
    pub(super) pods: Vec<Arc<PoolPod>>,
    /// The sandboxes that take pods from this pool, oldest first.
    pub(super) sandboxes: Vec<Arc<PoolSandbox>>,
    pub(super) running_restarts: HashMap<String, RestartAttempt>,
    /// Finds a holder that is not among `sandboxes`, because its `poolRef` no longer names this
    /// pool.
    pub(super) find_sandbox: &'a dyn Fn(&str) -> Option<FoundSandbox>,
    /// Finds a pod of any pool.
    pub(super) find_pod: &'a dyn Fn(&str) -> Option<Arc<PoolPod>>,
    pub(super) keys: Arc<Keyring>,
    pub(super) fork: ResolvedFork,
    pub(super) workspaces: Vec<Arc<Workspace>>,
    pub(super) policies: ObservedPolicies,
    pub(super) demand: Option<Demand>,
}

pub(super) struct Observed {
    pub(super) pool: Arc<Pool>,
    pub(super) ledger: Arc<Ledger>,
    pub(super) spec: ValidatedSpec,
    /// The value of the revision label on the pods of the current template.
    pub(super) revision: String,
    pub(super) alias: Option<RevisionAlias>,
    /// The pods that have a holder and are not being deleted.
    pub(super) held: Vec<HeldPod>,
    /// The live pods that have no holder, whether they are ready or not.
    pub(super) idle: Vec<Arc<PoolPod>>,
    /// The pods that have no holder and are labelled for eviction.
    pub(super) evicted: Vec<Arc<PoolPod>>,
    /// The pods that have no holder and will never be ready again.
    pub(super) ended: Vec<Arc<PoolPod>>,
    pub(super) terminating: Vec<Arc<PoolPod>>,
    /// The sandboxes that lack pods, oldest first.
    pub(super) waiting: Vec<WaitingSandbox>,
    /// The restart commands that may still be running, by the UID of the pod.
    pub(super) running_restarts: HashMap<String, RestartAttempt>,
    /// The workspaces that were made for the pool's pods, by name, whoever has them now.
    pub(super) workspaces: HashMap<String, Arc<Workspace>>,
    pub(super) policy: PolicyChange,
    /// This is `None` unless the pool has `capacitySpec.target`.
    pub(super) demand: Option<Demand>,
    /// The keys that sign calls to task executors.
    pub(super) keys: Arc<Keyring>,
}

impl Observed {
    pub(super) fn new(pool: Arc<Pool>, inputs: Inputs<'_>) -> Self {
        let ledger = inputs.ledger;
        let mut holders = Holders::new(inputs.sandboxes);
        let mut adopted = adoption::holders_by_pod(holders.allocations(), &inputs.pods, &ledger);
        let [mut idle, mut evicted, mut ended, mut terminating] = [const { Vec::new() }; 4];
        let mut held = Vec::new();
        for pod in inputs.pods {
            let holder = ledger.holder_of(&pod).cloned();
            match holder.or_else(|| adopted.remove(pod.name())) {
                _ if pod.is_terminating() => terminating.push(pod),
                Some(holder) => {
                    let state = holders.add_pod(&pod, &holder, inputs.find_sandbox);
                    held.push(HeldPod { pod, holder, state });
                }
                None if pod.label(EVICT_LABEL).is_some() => evicted.push(pod),
                None if pod.view.is_permanently_down() => ended.push(pod),
                None => idle.push(pod),
            }
        }
        let waiting = holders.into_waiting(|name| {
            (inputs.find_pod)(name)
                .is_some_and(|pod| pod.is_alive() && !pod.is_controlled_by(&pool))
        });
        let spec = ValidatedSpec::new(&pool.spec, inputs.fork);
        let (revision, alias) =
            revision_alias::resolve(&pool, spec.revision(), ledger.entries.alias.as_ref());
        let with_name = |workspace: Arc<Workspace>| (workspace.name().to_owned(), workspace);
        Self {
            workspaces: inputs.workspaces.into_iter().map(with_name).collect(),
            policy: policy_change(
                &pool,
                &spec,
                &inputs.policies,
                held.iter().map(|it| &it.pod).chain(&idle),
            ),
            pool,
            ledger,
            spec,
            revision,
            alias,
            held,
            idle,
            evicted,
            ended,
            terminating,
            waiting,
            running_restarts: inputs.running_restarts,
            keys: inputs.keys,
            demand: inputs.demand,
        }
    }

    /// The pods that could be granted now.
    pub(super) fn available(&self) -> impl Iterator<Item = &Arc<PoolPod>> {
        self.idle.iter().filter(|pod| self.is_available(pod))
    }

    /// Whether an idle pod can be granted. A pod that was given no public key would let anyone run
    /// commands in the sandbox, and a workspace that the pod does not control may be another tenant's.
    pub(super) fn is_available(&self, pod: &PoolPod) -> bool {
        let controls = |name: String| {
            self.workspaces
                .get(&name)
                .is_some_and(|it| it.is_controlled_by(pod) && !it.is_terminating())
        };
        workspace::names_of_pool_pod(pod).all(controls)
            && pod.view.is_serving()
            && !pod.view.status.pod_ip.is_empty()
            && self.keys.protects(&pod.view)
    }

    /// The pods that are not being deleted.
    pub(super) fn non_terminating(&self) -> impl Iterator<Item = &Arc<PoolPod>> {
        let held = self.held.iter().map(|held| &held.pod);
        held.chain(
            [&self.idle, &self.evicted, &self.ended]
                .into_iter()
                .flatten(),
        )
    }

    /// Whether the pod has an older template, or an older public key, than a new pod would get.
    pub(super) fn is_outdated(&self, pod: &PoolPod) -> bool {
        !self.has_current_template(pod) || !self.keys.is_current_in(&pod.view)
    }

    pub(super) fn has_current_template(&self, pod: &PoolPod) -> bool {
        pod.label(REVISION_LABEL) == Some(&self.revision)
    }

    pub(super) fn has_pod_of_current_template(&self) -> bool {
        self.non_terminating()
            .any(|pod| self.has_current_template(pod))
    }

    /// The [`TemplateRecord`] to store, if the pool has none. It exempts the template from the
    /// check for unknown fields if an earlier controller, which had no such check, has used it.
    ///
    /// A status that names the current revision does not prove such use, because `kubectl replace`
    /// drops the record too. The template must also have a pod, or not be `Stalled`.
    pub(super) fn missing_template_record(&self) -> Option<TemplateRecord> {
        if self.pool.annotation(TemplateRecord::ANNOTATION).is_some() {
            return None;
        }
        let mut record = TemplateRecord::default();
        if let Some(status) = &self.pool.status
            && !status.revision.is_empty()
            && status.revision == self.revision
            && (self.has_pod_of_current_template() || !is_true(&status.conditions, STALLED))
        {
            record.exempt_pod_template_hash = self.spec.template_hash();
        }
        Some(record)
    }

    pub(super) fn field_validation(&self) -> FieldValidation {
        let record = TemplateRecord::stored(&*self.pool).unwrap_or_default();
        record.validation(&self.spec.template_hash())
    }

    /// The number of pods that the waiting sandboxes lack.
    pub(super) fn shortfall(&self) -> usize {
        self.waiting.iter().map(|waiter| waiter.shortfall).sum()
    }
}

fn policy_change<'a>(
    pool: &Pool,
    spec: &ValidatedSpec,
    policies: &ObservedPolicies,
    pods: impl Iterator<Item = &'a Arc<PoolPod>>,
) -> PolicyChange {
    let template = spec.template.as_ref().ok();
    match &spec.network {
        // The policy depends on the template and on any snapshot, so it stays as it is until both can be used.
        _ if template.is_none() => PolicyChange::default(),
        None => policies.remove(),
        Some(network) => {
            let pods = SelectedPods {
                subject: Subject::Pool,
                owner: pool.name(),
                template,
                labels: pods.map(|pod| pod.view.labels()).collect(),
                // A template does not always show that its image runs the executor.
                controller_ports: vec![drover_executor::api::PORT.into()],
            };
            policies.apply(network, &pods)
        }
    }
}
