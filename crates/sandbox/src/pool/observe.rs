//! A pool, what each of its pods is to it, and who waits for one.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use drover_core::{
    conditions::{self, Cause, STALLED},
    meta::MetaExt,
};
use drover_runtime::{
    FieldValidation, Undecodable,
    spec::{self, IntOrPercent},
    template::PodTemplate,
};
use sha2::{Digest, Sha256};

use crate::{
    api::{
        BatchSandbox, ENDPOINTS_ANNOTATION, EVICT_LABEL, Pace, Pool, PoolSpec, REVISION_LABEL,
        SandboxPhase, TASK_FINALIZER,
    },
    containers,
    grant::{Alias, Allocation, Holder, Ledger, MAX_POOLED, Notes, PoolPod},
    signing_keys::Keyring,
    template_record::{self, TemplateRecord},
};

pub(super) struct Surroundings<'a> {
    pub(super) ledger: Arc<Ledger>,
    pub(super) pods: Vec<Arc<PoolPod>>,
    pub(super) sandboxes: Vec<Arc<BatchSandbox>>,
    /// The UIDs of the pods in which a restart command may be running.
    pub(super) restarting: HashSet<String>,
    /// The version at which each sandbox, by UID, was first seen waiting.
    pub(super) arrivals: HashMap<String, u64>,
    /// For a holder that is not among `sandboxes`, since its `poolRef` no longer names this pool.
    pub(super) find_sandbox: &'a dyn Fn(&str) -> Option<FoundSandbox>,
    /// Finds a pod of any pool.
    pub(super) find_pod: &'a dyn Fn(&str) -> Option<Arc<PoolPod>>,
    pub(super) keys: Arc<Keyring>,
}

type FoundSandbox = Result<Arc<BatchSandbox>, Arc<Undecodable>>;

pub(super) struct Observed {
    pub(super) pool: Arc<Pool>,
    pub(super) ledger: Arc<Ledger>,
    pub(super) recipe: Recipe,
    pub(super) revision: String,
    pub(super) alias: Option<Alias>,
    pub(super) held: Vec<Held>,
    /// Alive, wanted and nobody's; ready or not.
    pub(super) idle: Vec<Arc<PoolPod>>,
    /// Nobody's, and labelled for eviction.
    pub(super) evicted: Vec<Arc<PoolPod>>,
    /// Nobody's, and never to be ready again.
    pub(super) finished: Vec<Arc<PoolPod>>,
    pub(super) terminating: Vec<Arc<PoolPod>>,
    /// Oldest first.
    pub(super) waiters: Vec<Waiter>,
    pub(super) restarting: HashSet<String>,
    pub(super) keys: Arc<Keyring>,
}

/// How to make and replace pods. A fault in one part stops only what that part governs.
pub(super) struct Recipe {
    pub(super) template: Result<PodTemplate, Cause>,
    scale_pace: Result<IntOrPercent, Cause>,
    /// `None` if an update may delete no ready pod before its replacement is ready.
    pub(super) max_unavailable: Result<Option<IntOrPercent>, Cause>,
}

impl Recipe {
    /// An invalid one counts as the slowest, since lost pods must still be replaced.
    pub(super) fn scale_pace(&self) -> IntOrPercent {
        *self.scale_pace.as_ref().unwrap_or(&IntOrPercent::Number(1))
    }

    pub(super) fn fault(&self) -> Option<&Cause> {
        self.template
            .as_ref()
            .err()
            .or(self.scale_pace.as_ref().err())
            .or(self.max_unavailable.as_ref().err())
    }
}

pub(super) struct Held {
    pub(super) pod: Arc<PoolPod>,
    pub(super) holder: Holder,
    pub(super) standing: Standing,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Standing {
    /// Its holder does not show it to its user yet.
    Granted,
    InUse,
    /// It was given back or has ended, but may still run a task or be among its holder's endpoints.
    Stopping,
    Returned,
    /// Its holder is gone, so nobody can vouch for what runs in it.
    Orphaned,
    /// It has ended, or its holder has left the pool.
    Spent,
}

pub(super) struct Waiter {
    pub(super) sandbox: Arc<BatchSandbox>,
    pub(super) allocation: Allocation,
    pub(super) short: usize,
}

struct Tenant {
    sandbox: Arc<BatchSandbox>,
    allocation: Option<Allocation>,
    notes: Notes,
    indexes: HashMap<String, usize>,
    pods_in_use: usize,
}

impl Observed {
    pub(super) fn new(pool: Arc<Pool>, surroundings: Surroundings<'_>) -> Self {
        let Surroundings {
            ledger,
            pods,
            mut sandboxes,
            restarting,
            arrivals,
            find_sandbox,
            find_pod,
            keys,
        } = surroundings;
        // Creation times are whole seconds, so within one the order of arrival decides.
        sandboxes.sort_by_cached_key(|sandbox| {
            let arrival = arrivals
                .get(sandbox.uid_str())
                .copied()
                .unwrap_or_else(|| version(sandbox));
            (sandbox.metadata.creation_timestamp.clone(), arrival)
        });
        let mut tenants: Vec<_> = sandboxes.iter().cloned().map(Tenant::new).collect();
        let mut by_uid: HashMap<_, _> = sandboxes
            .iter()
            .map(|sandbox| sandbox.uid_str().to_owned())
            .zip(0..)
            .collect();
        let mut adopted = adoptions(&tenants, &pods, &ledger);

        let recipe = recipe(&pool.spec);
        let (revision, alias) = revision(
            &pool,
            recipe.template.is_ok(),
            ledger.entries.alias.as_ref(),
        );
        let [mut idle, mut evicted, mut finished, mut terminating] = [const { Vec::new() }; 4];
        let mut held = Vec::new();
        for pod in pods {
            match ledger
                .holder_of(&pod)
                .cloned()
                .or_else(|| adopted.remove(pod.name()))
            {
                _ if pod.is_terminating() => terminating.push(pod),
                Some(holder) => {
                    let position = by_uid.get(&holder.uid).copied().map_or_else(
                        || {
                            tenants.push(Tenant::new(former_tenant(
                                &holder,
                                find_sandbox(&holder.name),
                            )?));
                            by_uid.insert(holder.uid.clone(), tenants.len() - 1);
                            Ok(tenants.len() - 1)
                        },
                        Ok,
                    );
                    let standing =
                        position.map_or_else(|standing| standing, |at| tenants[at].take(&pod));
                    held.push(Held {
                        pod,
                        holder,
                        standing,
                    });
                }
                None if pod.label(EVICT_LABEL).is_some() => evicted.push(pod),
                None if pod.view.is_permanently_down() => finished.push(pod),
                None => idle.push(pod),
            }
        }
        let is_elsewhere =
            |name: &str| find_pod(name).is_some_and(|pod| pod.is_alive() && !pod.is_of(&pool));
        tenants.truncate(sandboxes.len());
        let waiters = tenants
            .into_iter()
            .filter_map(|tenant| tenant.into_waiter(is_elsewhere))
            .collect();
        Self {
            pool,
            ledger,
            recipe,
            revision,
            alias,
            held,
            idle,
            evicted,
            finished,
            terminating,
            waiters,
            restarting,
            keys,
        }
    }

    /// The pods that could be granted now.
    pub(super) fn available(&self) -> impl Iterator<Item = &Arc<PoolPod>> {
        self.idle.iter().filter(|pod| self.is_available(pod))
    }

    /// Whether an idle pod can be granted. One without a key would let anyone run commands in the sandbox.
    pub(super) fn is_available(&self, pod: &PoolPod) -> bool {
        pod.view.is_serving() && !pod.view.status.pod_ip.is_empty() && self.keys.protects(&pod.view)
    }

    /// The pods that are not being deleted.
    pub(super) fn present(&self) -> impl Iterator<Item = &Arc<PoolPod>> {
        self.held
            .iter()
            .map(|held| &held.pod)
            .chain(&self.idle)
            .chain(&self.evicted)
            .chain(&self.finished)
    }

    pub(super) fn is_outdated(&self, pod: &PoolPod) -> bool {
        !self.has_present_template(pod) || !self.keys.is_current_in(&pod.view)
    }

    pub(super) fn has_present_template(&self, pod: &PoolPod) -> bool {
        pod.label(REVISION_LABEL) == Some(&self.revision)
    }

    pub(super) fn template_hash(&self) -> String {
        template_record::hash(self.pool.spec.template.as_ref(), None)
    }

    /// The record to store, if the pool has none. A status that names the present revision is then from a
    /// controller that did not check for unknown fields, or else `kubectl replace` has dropped the record. So
    /// the template must also have a pod, or a status that is not `Stalled`.
    pub(super) fn missing_template_record(&self) -> Option<TemplateRecord> {
        if self.pool.annotation(TemplateRecord::ANNOTATION).is_some() {
            return None;
        }
        let stored = self
            .pool
            .status
            .as_ref()
            .filter(|status| !status.revision.is_empty());
        let has_pod = self.present().any(|pod| self.has_present_template(pod));
        let was_in_use = stored.is_some_and(|status| {
            status.revision == self.revision
                && (has_pod || !conditions::is_true(&status.conditions, STALLED))
        });
        let exempt_pod_template_hash = if was_in_use {
            self.template_hash()
        } else {
            String::new()
        };
        Some(TemplateRecord {
            exempt_pod_template_hash,
            ..TemplateRecord::default()
        })
    }

    pub(super) fn field_validation(&self) -> FieldValidation {
        TemplateRecord::stored(&*self.pool)
            .unwrap_or_default()
            .validation(&self.template_hash())
    }

    pub(super) fn shortfall(&self) -> usize {
        self.waiters.iter().map(|waiter| waiter.short).sum()
    }
}

pub(super) fn version(sandbox: &BatchSandbox) -> u64 {
    sandbox
        .metadata
        .resource_version
        .as_deref()
        .and_then(|version| version.parse().ok())
        .unwrap_or(0)
}

/// The holder of a pod, whose `poolRef` no longer names this pool. The error is the pod's standing without it.
fn former_tenant(
    holder: &Holder,
    found: Option<FoundSandbox>,
) -> Result<Arc<BatchSandbox>, Standing> {
    match found {
        Some(Err(unreadable)) if unreadable.uid() == holder.uid => Err(Standing::InUse),
        Some(Ok(sandbox)) if sandbox.uid_str() == holder.uid && sandbox.has_left_pool() => {
            Err(Standing::Spent)
        }
        Some(Ok(sandbox)) if sandbox.uid_str() == holder.uid => Ok(sandbox),
        _ => Err(Standing::Orphaned),
    }
}

impl Tenant {
    fn new(sandbox: Arc<BatchSandbox>) -> Self {
        let (allocation, notes) = Allocation::of(&sandbox);
        let indexes = allocation
            .iter()
            .flat_map(|lists| lists.pods.iter().cloned().enumerate().rev());
        let indexes = indexes.map(|(index, pod)| (pod, index)).collect();
        Self {
            sandbox,
            indexes,
            allocation: allocation.ok(),
            notes,
            pods_in_use: 0,
        }
    }

    /// Counts `pod` as this tenant's, and says what it is to it.
    fn take(&mut self, pod: &PoolPod) -> Standing {
        let sandbox = &*self.sandbox;
        let index = self.indexes.get(pod.name());
        let given_back = self
            .allocation
            .as_ref()
            .is_some_and(|lists| lists.gives_back(pod.name()));
        if pod.view.is_finished() {
            // Its status says how the task has died, which the sandbox stores as it takes the pod off its list.
            let is_evidence = sandbox.has_finalizer(TASK_FINALIZER)
                && !sandbox.is_terminating()
                && index.is_some()
                && !given_back;
            return if is_evidence {
                Standing::Stopping
            } else {
                Standing::Spent
            };
        }
        if pod.restart_record(sandbox.uid_str()).is_some() {
            return Standing::Returned;
        }
        if sandbox.is_terminating() {
            let let_go = !sandbox.has_finalizer(TASK_FINALIZER)
                && sandbox.annotation(ENDPOINTS_ANNOTATION).is_none();
            return if let_go {
                Standing::Returned
            } else {
                Standing::Stopping
            };
        }
        if given_back {
            // A pod that is not listed has neither a task nor an endpoint.
            let let_go = index.is_none_or(|index| self.notes.stopped.contains(index));
            return if let_go {
                Standing::Returned
            } else {
                Standing::Stopping
            };
        }
        self.pods_in_use += 1;
        let shown = index.is_some()
            && !matches!(sandbox.stored_phase(), None | Some(SandboxPhase::Pending));
        if shown || pod.mark.is_some() {
            Standing::InUse
        } else {
            Standing::Granted
        }
    }

    fn into_waiter(self, is_elsewhere: impl Fn(&str) -> bool) -> Option<Waiter> {
        let Self {
            sandbox,
            allocation,
            pods_in_use,
            ..
        } = self;
        let replicas = usize::try_from(sandbox.spec.replicas)
            .ok()
            .filter(|replicas| *replicas <= MAX_POOLED)?;
        let allocation = allocation?;
        let mut short = allocation.wanted(replicas).saturating_sub(pods_in_use);
        if short > 0 {
            let kept = allocation
                .pods
                .iter()
                .take(replicas)
                .filter(|pod| !allocation.gives_back(pod));
            short = short.saturating_sub(kept.filter(|pod| is_elsewhere(pod)).count());
        }
        (short > 0 && sandbox.wants_pods()).then_some(Waiter {
            sandbox,
            allocation,
            short,
        })
    }
}

/// The holders of the pods that only a sandbox's own word gives to it. Of two, the older is
/// believed, and a list before a hint.
fn adoptions(
    tenants: &[Tenant],
    pods: &[Arc<PoolPod>],
    ledger: &Ledger,
) -> HashMap<String, Holder> {
    let unheld: HashMap<_, _> = pods
        .iter()
        .filter(|pod| ledger.holder_of(pod).is_none())
        .map(|pod| (pod.name(), pod))
        .collect();
    let mut adopted = HashMap::new();
    let (readable, garbled): (Vec<_>, Vec<_>) = tenants
        .iter()
        .partition(|tenant| tenant.allocation.is_some());
    for Tenant {
        sandbox,
        allocation,
        ..
    } in readable.into_iter().chain(garbled)
    {
        let claimed: Vec<_> = match allocation {
            Some(lists) => {
                let listed = lists
                    .pods
                    .iter()
                    .filter(|pod| !lists.released.contains(*pod));
                listed.filter_map(|pod| unheld.get(&**pod)).collect()
            }
            None => unheld
                .values()
                .filter(|pod| Allocation::hints_at(sandbox, pod))
                .collect(),
        };
        for pod in claimed
            .into_iter()
            .filter(|pod| pod.is_open_to(sandbox.uid_str()))
        {
            let holder = || Holder {
                name: sandbox.name().into(),
                uid: sandbox.uid_str().into(),
                restarts: containers::exits(&pod.view),
            };
            adopted.entry(pod.name().to_owned()).or_insert_with(holder);
        }
    }
    adopted
}

fn recipe(pool: &PoolSpec) -> Recipe {
    let pace = |field, pace: &Option<Pace>| {
        let value = pace.as_ref().and_then(|pace| pace.max_unavailable.as_ref());
        value
            .map(|value| IntOrPercent::parse(field, value))
            .transpose()
    };
    let scale_pace = pace("spec.scaleStrategy.maxUnavailable", &pool.scale_strategy);
    let max_unavailable = pace("spec.updateStrategy.maxUnavailable", &pool.update_strategy);
    Recipe {
        template: template(pool),
        scale_pace: scale_pace.map(|share| share.unwrap_or(IntOrPercent::Percent(25))),
        max_unavailable: max_unavailable.map(|share| {
            share.filter(|share| {
                !matches!(share, IntOrPercent::Number(0) | IntOrPercent::Percent(0))
            })
        }),
    }
}

fn template(pool: &PoolSpec) -> Result<PodTemplate, Cause> {
    let mut template = PodTemplate::parse(
        pool.template
            .as_ref()
            .ok_or_else(|| spec::invalid("spec.template", "is required"))?,
    )?;
    PoolPod::strip_marks(&mut template);
    // Each pod would be evicted at birth, for ever.
    template.labels.remove(EVICT_LABEL);
    Ok(template)
}

/// The name of the present template, and the alias to keep. A name that another controller has given
/// to this very spec stays, or a takeover would replace every idle pod.
fn revision(pool: &Pool, is_valid: bool, alias: Option<&Alias>) -> (String, Option<Alias>) {
    let stored = pool
        .status
        .as_ref()
        .filter(|status| !status.revision.is_empty());
    if !is_valid {
        return (
            stored
                .map(|status| status.revision.clone())
                .unwrap_or_default(),
            alias.cloned(),
        );
    }
    let digest = Sha256::digest(
        pool.spec
            .template
            .as_ref()
            .map(ToString::to_string)
            .unwrap_or_default(),
    );
    let ours: String = digest
        .iter()
        .take(8)
        .map(|byte| format!("{byte:02x}"))
        .collect();
    // The revision in a status that reports an invalid spec may be that of an earlier template.
    let current = stored.filter(|status| {
        let stalled = conditions::find_true(&status.conditions, STALLED);
        status.observed_generation == pool.metadata.generation
            && stalled.is_none_or(|it| it.reason != spec::INVALID_SPEC)
    });
    let alias = match current {
        Some(status) => (status.revision != ours).then(|| Alias {
            ours: ours.clone(),
            theirs: status.revision.clone(),
        }),
        None => alias.filter(|alias| alias.ours == ours).cloned(),
    };
    (
        alias.as_ref().map_or(ours, |alias| alias.theirs.clone()),
        alias,
    )
}
