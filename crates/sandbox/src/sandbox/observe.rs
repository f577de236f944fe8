//! A sandbox and its pods, read once for a decision.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use drover_core::{conditions::Cause, meta::MetaExt, pod::PodView};
use drover_runtime::{Write, spec};
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;

use super::{
    assign, blueprint,
    executors::{Access, Report},
    holdings::{Holdings, PoolSight},
    losses, ownership,
    pause::{self, Restore, Step},
    restarts,
    tasks::Tasks,
};
use crate::{
    api::{ANY_POOL, BatchSandbox, ENDPOINTS_ANNOTATION, INDEX_LABEL, Pool, SandboxSnapshot},
    containers,
    grant::{Allocation, MAX_POOLED, Notes, Outcome, PauseRequest, PodRecord, PodRecords, PoolPod},
    options::SnapshotOptions,
    signing_keys::Keyring,
};

/// The endpoints of this many fit the API server's 256 KiB for annotations, even as IPv6 addresses.
pub(super) const MAX_REPLICAS: usize = 5000;

pub(super) struct Surroundings<'a> {
    pub(super) own_pods: Vec<Arc<PodView>>,
    /// The pods that have the sandbox's name in their label, and no controller.
    pub(super) orphans: Vec<Arc<PodView>>,
    pub(super) pool: PoolSight<'a>,
    /// For a sandbox that takes any pool: those of its namespace.
    pub(super) candidates: Vec<Arc<Pool>>,
    pub(super) profiles: Option<Arc<ConfigMap>>,
    /// What each pod's executor has said, by the pod's UID.
    pub(super) reports: HashMap<String, Report>,
    pub(super) executor_access: HashMap<String, Access>,
    pub(super) keys: Arc<Keyring>,
    /// Whatever has the name of the snapshot for its pause.
    pub(super) snapshot: Option<Arc<SandboxSnapshot>>,
    pub(super) options: &'a SnapshotOptions,
}

pub(crate) struct Observed {
    pub(super) sandbox: Arc<BatchSandbox>,
    /// As they are stored.
    pub(super) notes: Notes,
    /// By index, then name.
    pub(super) pods: Vec<Member>,
    /// For a pooled sandbox.
    pub(super) holdings: Option<Holdings>,
    /// For a sandbox that takes any pool: the best, or why none fits.
    pub(super) assignment: Option<Result<String, Cause>>,
    /// The writes that must come before all else, since they decide which pods are the sandbox's.
    pub(super) ownership: Vec<Write>,
    /// The records of its own pods, as they are to be stored.
    pub(super) records: PodRecords,
    /// The pods that it has lost since its notes were stored.
    pub(super) lost: Vec<String>,
    pub(super) pause_request: Option<PauseRequest>,
    /// A warning of the volumes that its pause has left out.
    pub(super) unsaved_volumes: Option<Cause>,
    pub(super) tasks: Tasks,
    /// Whom each pod's executor serves, by the pod's UID.
    pub(super) executor_access: HashMap<String, Access>,
    pub(super) keys: Arc<Keyring>,
    pub(super) step: Step,
    /// Why it can get no pod.
    pub(super) fault: Option<Cause>,
    /// Why the first of the pods that it lacks and cannot have cannot be made.
    pub(super) bad_shard: Option<Cause>,
    /// The value that the endpoints annotation should have, if it has another.
    pub(super) unpublished_endpoints: Option<String>,
}

pub(super) struct Member {
    /// `usize::MAX` for a pod that has none, which makes it one too many.
    pub(super) index: usize,
    /// Without the containers that admission has injected.
    pub(super) pod: Arc<PodView>,
    /// How often its containers had exited when it was handed over; `None` until then.
    pub(super) exits_at_handover: Option<i32>,
    /// For a pool's pod: itself.
    pub(super) grant: Option<Arc<PoolPod>>,
    /// For a pool's pod: that Pool, unless it is gone or being deleted.
    pub(super) pool: Option<Arc<Pool>>,
    /// Whether the stored sandbox shows that it has the pod.
    pub(super) is_listed: bool,
    pub(super) is_given_back: bool,
}

impl Member {
    fn own(
        sandbox: &BatchSandbox,
        notes: &Notes,
        pod: Arc<PodView>,
        reports: &HashMap<String, Report>,
    ) -> Self {
        let index = if sandbox.is_pooled() {
            usize::MAX
        } else {
            index_of(&pod)
        };
        let pod = containers::without_injected(pod);
        let has_task = reports
            .get(pod.uid_str())
            .is_some_and(|report| report.seen.task().is_some());
        let exits_at_handover = restarts::exits_at_handover(sandbox, notes, index, &pod, has_task);
        Self {
            index,
            pod,
            exits_at_handover,
            grant: None,
            pool: None,
            is_listed: true,
            is_given_back: false,
        }
    }
}

impl Observed {
    pub(super) fn new(sandbox: Arc<BatchSandbox>, surroundings: Surroundings<'_>) -> Self {
        let Surroundings {
            own_pods,
            orphans,
            pool,
            candidates,
            profiles,
            reports,
            snapshot,
            options,
            ..
        } = surroundings;
        let (allocation, notes) = Allocation::of(&sandbox);
        let (holdings, pool_pods) =
            Holdings::new(&sandbox, allocation, !notes.uid.is_empty(), &pool);
        let ownership = ownership::writes(
            &sandbox,
            &own_pods,
            &pool_pods,
            &orphans,
            snapshot.as_deref(),
        );
        let has_containers = own_pods
            .iter()
            .chain(pool.marked.iter().map(|pod| &pod.view))
            .any(|pod| !pod.is_finished());
        let (holdings, mut pods) = if sandbox.is_pooled() {
            (Some(holdings), pool_pods)
        } else {
            (None, Vec::new())
        };
        pods.extend(
            own_pods
                .into_iter()
                .map(|pod| Member::own(&sandbox, &notes, pod, &reports)),
        );
        pods.sort_by(|a, b| (a.index, a.pod.name()).cmp(&(b.index, b.pod.name())));

        let unsaved_volumes = snapshot
            .as_deref()
            .and_then(crate::snapshot::unsaved_volumes);
        let pause_request = pause::request::record(&sandbox, &notes);
        let inputs = pause::Inputs {
            sandbox: &sandbox,
            request: pause_request.as_ref(),
            pods: &pods,
            has_containers,
            pool: pool.pool.as_deref(),
            snapshot,
            options,
        };
        let step = inputs.step();
        let (records, lost) = match &holdings {
            Some(_) if step.is_saved() || matches!(step, Step::Saving) => Default::default(),
            Some(holdings) => (PodRecords::default(), holdings.lost.clone()),
            None => losses::compare(&sandbox, &notes, &pods, &step),
        };
        let mut observed = Self {
            assignment: (sandbox.pool() == ANY_POOL)
                .then(|| assign::choose(&sandbox, &candidates, profiles.as_deref())),
            fault: check(&sandbox, holdings.as_ref()).err(),
            tasks: Tasks::new(&sandbox, &notes, &pods, holdings.as_ref(), reports),
            executor_access: surroundings.executor_access,
            keys: surroundings.keys,
            bad_shard: None,
            unpublished_endpoints: None,
            ownership,
            records,
            lost,
            pause_request,
            unsaved_volumes: unsaved_volumes.filter(|_| step.is_saved()),
            step,
            sandbox,
            notes,
            pods,
            holdings,
        };
        let bad_shard = observed
            .patched_vacancies()
            .find_map(|index| blueprint::full_template(&observed.sandbox, index).err());
        observed.bad_shard = bad_shard;
        observed.unpublished_endpoints = observed.new_endpoints();
        observed
    }

    fn new_endpoints(&self) -> Option<String> {
        let is_offered = |member: &&Member| {
            // The write that gives a surplus pod back must withdraw it, and at a resume a leaving pod is the saved one.
            let is_surplus = member.grant.is_some() && member.index >= self.sandbox.replicas();
            let is_saved = matches!(self.step, Step::Resuming(_)) && member.pod.is_terminating();
            !(self.step.withdraws_endpoints() || is_surplus || is_saved)
        };
        // The address of a pod that has ended may be another tenant's by now.
        let offered = self.members().filter(is_offered).map(|member| &member.pod);
        let addresses: Vec<_> = offered
            .map(|pod| {
                if pod.is_finished() {
                    ""
                } else {
                    &pod.status.pod_ip
                }
            })
            .collect();
        let endpoints = json!(addresses).to_string();
        let is_news = match self.sandbox.annotation(ENDPOINTS_ANNOTATION) {
            Some(published) => published != endpoints,
            None => addresses.iter().any(|address| !address.is_empty()),
        };
        is_news.then_some(endpoints)
    }

    /// The pods that are the user's to use.
    pub(super) fn members(&self) -> impl Iterator<Item = &Member> {
        self.pods.iter().filter(|member| !member.is_given_back)
    }

    pub(super) fn views(&self) -> impl Iterator<Item = &PodView> {
        self.members().map(|member| &*member.pod)
    }

    pub(super) fn has_completed(&self, index: usize) -> bool {
        self.records.0.get(&index) == Some(&PodRecord::Completed)
    }

    /// Whether the sandbox needs no more of a pod of its own at `index`.
    fn is_done(&self, index: usize) -> bool {
        self.has_completed(index)
            || self
                .tasks
                .outcomes
                .get(&index)
                .is_some_and(Outcome::is_released)
    }

    /// How many ready pods it is to have: its replicas, less those that it is done with.
    pub(super) fn wanted(&self) -> usize {
        let replicas = self.sandbox.replicas();
        match &self.holdings {
            Some(holdings) => holdings.current.wanted(replicas),
            None => {
                replicas
                    - (0..replicas.min(MAX_REPLICAS))
                        .filter(|index| self.is_done(*index))
                        .count()
            }
        }
    }

    /// The indexes to make a pod for. A pod that is finished or being deleted still has its name.
    pub(super) fn vacancies(&self) -> impl Iterator<Item = usize> {
        let may_create = self.fault.is_none()
            && !self.sandbox.is_pooled()
            && self.sandbox.wants_pods()
            && self.step.allows_new_pods();
        let taken: HashSet<_> = self.pods.iter().map(|member| member.index).collect();
        (0..if may_create {
            self.sandbox.replicas()
        } else {
            0
        })
            .filter(move |index| !taken.contains(index) && !self.is_done(*index))
    }

    /// Those of them, all at the start, whose pod may differ from the others: by a shard patch, or by saved files.
    pub(super) fn patched_vacancies(&self) -> impl Iterator<Item = usize> {
        let shards = self
            .sandbox
            .spec
            .shard_patches
            .as_ref()
            .and_then(|patches| patches.as_array())
            .map_or(0, Vec::len);
        let restored = usize::from(self.sandbox.annotation(Restore::ANNOTATION).is_some());
        self.vacancies()
            .take_while(move |index| *index < shards.max(restored))
    }

    /// Whether nothing may be concluded yet from the pods that it seems to lack.
    pub(super) fn is_undecided(&self) -> bool {
        self.holdings
            .as_ref()
            .is_some_and(|holdings| holdings.undecided)
    }

    /// Whether a client that reads the annotation finds a pod that is ready.
    pub(super) fn is_reachable(&self) -> bool {
        let published: HashSet<&str> = self
            .sandbox
            .json_annotation(ENDPOINTS_ANNOTATION)
            .unwrap_or_default();
        self.views()
            .any(|pod| pod.is_serving() && published.contains(&*pod.status.pod_ip))
    }
}

pub(super) fn index_of(pod: &PodView) -> usize {
    let from_name = || pod.name().rsplit_once('-')?.1.parse().ok();
    pod.label(INDEX_LABEL)
        .and_then(|index| index.parse().ok())
        .or_else(from_name)
        .unwrap_or(usize::MAX)
}

fn check(sandbox: &BatchSandbox, holdings: Option<&Holdings>) -> Result<(), Cause> {
    let keeps_notes = sandbox.is_pooled() || sandbox.spec.task_template.is_some();
    spec::count(
        "spec.replicas",
        sandbox.spec.replicas,
        if keeps_notes {
            MAX_POOLED
        } else {
            MAX_REPLICAS
        },
    )?;
    match holdings {
        Some(holdings) => holdings.stored.as_ref().map(drop).map_err(Cause::clone),
        None => blueprint::check(sandbox),
    }
}
