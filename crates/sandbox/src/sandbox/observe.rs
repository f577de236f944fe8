//! A sandbox and its pods, read once for a decision.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use drover_core::{conditions::Cause, meta::MetaExt, pod::PodView};
use drover_runtime::spec;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;

use super::{
    assign, blueprint,
    executors::{Access, Report},
    holdings::{Holdings, PoolSight},
    pause::Step,
    tasks::Tasks,
};
use crate::{
    api::{ANY_POOL, BatchSandbox, ENDPOINTS_ANNOTATION, INDEX_LABEL, Pool, SandboxSnapshot},
    grant::{Allocation, MAX_POOLED, Notes, PoolPod},
    options::SnapshotOptions,
    signing_keys::Keyring,
};

/// The endpoints of this many fit the API server's 256 KiB for annotations, even as IPv6 addresses.
const MAX_REPLICAS: usize = 5000;

pub(super) struct Surroundings<'a> {
    pub(super) own_pods: Vec<Arc<PodView>>,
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
    pub(super) pod: Arc<PodView>,
    /// For a pool's pod: itself, and its restarts at the grant.
    pub(super) grant: Option<(Arc<PoolPod>, i32)>,
    /// Whether the stored sandbox shows that it has the pod.
    pub(super) is_listed: bool,
    pub(super) is_given_back: bool,
}

impl Observed {
    pub(super) fn new(sandbox: Arc<BatchSandbox>, surroundings: Surroundings<'_>) -> Self {
        let Surroundings { own_pods, pool, candidates, profiles, reports, snapshot, options, .. } =
            surroundings;
        let (allocation, notes) = Allocation::of(&sandbox);
        let (holdings, mut pods) = match sandbox.is_pooled() {
            true => {
                let (holdings, pods) = Holdings::new(&sandbox, allocation, !notes.uid.is_empty(), pool);
                (Some(holdings), pods)
            }
            false => (None, Vec::new()),
        };
        pods.extend(own_pods.into_iter().map(|pod| Member {
            index: if sandbox.is_pooled() { usize::MAX } else { index_of(&pod) },
            pod,
            grant: None,
            is_listed: true,
            is_given_back: false,
        }));
        pods.sort_by(|a, b| (a.index, a.pod.name()).cmp(&(b.index, b.pod.name())));

        let mut observed = Self {
            assignment: (sandbox.pool() == ANY_POOL)
                .then(|| assign::choose(&sandbox, &candidates, profiles.as_deref())),
            fault: check(&sandbox, holdings.as_ref()).err(),
            tasks: Tasks::new(&sandbox, &notes, &pods, holdings.as_ref(), reports),
            step: Step::of(&sandbox, &pods, snapshot, options),
            executor_access: surroundings.executor_access,
            keys: surroundings.keys,
            bad_shard: None,
            unpublished_endpoints: None,
            sandbox,
            notes,
            pods,
            holdings,
        };
        let bad_shard = observed
            .patched_vacancies()
            .find_map(|index| blueprint::pod(&observed.sandbox.spec, index).err());
        observed.bad_shard = bad_shard;
        let is_offered = |member: &&Member| {
            // The write that gives a surplus pod back must withdraw it, and at a resume a leaving pod is the saved one.
            let is_surplus = member.grant.is_some() && member.index >= observed.sandbox.replicas();
            let is_saved = matches!(observed.step, Step::Resuming(_)) && member.pod.is_terminating();
            !(observed.step.withdraws_endpoints() || is_surplus || is_saved)
        };
        let addresses: Vec<_> =
            observed.members().filter(is_offered).map(|member| &member.pod.status.pod_ip).collect();
        let endpoints = json!(addresses).to_string();
        let is_news = match observed.sandbox.annotation(ENDPOINTS_ANNOTATION) {
            Some(published) => published != endpoints,
            None => addresses.iter().any(|address| !address.is_empty()),
        };
        observed.unpublished_endpoints = is_news.then_some(endpoints);
        observed
    }

    /// The pods that are the user's to use.
    pub(super) fn members(&self) -> impl Iterator<Item = &Member> {
        self.pods.iter().filter(|member| !member.is_given_back)
    }

    pub(super) fn views(&self) -> impl Iterator<Item = &PodView> {
        self.members().map(|member| &*member.pod)
    }

    /// How many pods it is to have: its replicas, less those that it has given up for good.
    pub(super) fn wanted(&self) -> usize {
        let replicas = self.sandbox.replicas();
        match &self.holdings {
            Some(holdings) => holdings.current.wanted(replicas),
            None => replicas
                .saturating_sub(self.tasks.outcomes.values().filter(|outcome| outcome.is_final()).count()),
        }
    }

    /// The indexes to make a pod for. A pod that is finished or being deleted still has its name.
    pub(super) fn vacancies(&self) -> impl Iterator<Item = usize> {
        let may_create = self.fault.is_none()
            && !self.sandbox.is_pooled()
            && self.sandbox.wants_pods()
            && self.step.allows_new_pods();
        let taken: HashSet<_> = self.pods.iter().map(|member| member.index).collect();
        let is_done =
            |index: &usize| self.tasks.outcomes.get(index).is_some_and(|outcome| outcome.is_final());
        (0..if may_create { self.sandbox.replicas() } else { 0 })
            .filter(move |index| !taken.contains(index) && !is_done(index))
    }

    /// Those of them, all at the start, that the list of shard patches reaches.
    pub(super) fn patched_vacancies(&self) -> impl Iterator<Item = usize> {
        let shards = self
            .sandbox
            .spec
            .shard_patches
            .as_ref()
            .and_then(|patches| patches.as_array())
            .map_or(0, Vec::len);
        self.vacancies().take_while(move |index| *index < shards)
    }

    /// Whether nothing may be concluded yet from the pods that it seems to lack.
    pub(super) fn is_undecided(&self) -> bool {
        self.holdings.as_ref().is_some_and(|holdings| holdings.undecided)
    }

    /// Whether a client that reads the annotation finds a pod that is ready.
    pub(super) fn is_reachable(&self) -> bool {
        let published: HashSet<&str> = self.sandbox.json_annotation(ENDPOINTS_ANNOTATION).unwrap_or_default();
        self.views().any(|pod| pod.is_serving() && published.contains(&*pod.status.pod_ip))
    }
}

fn index_of(pod: &PodView) -> usize {
    let from_name = || pod.name().rsplit_once('-')?.1.parse().ok();
    pod.label(INDEX_LABEL).and_then(|index| index.parse().ok()).or_else(from_name).unwrap_or(usize::MAX)
}

fn check(sandbox: &BatchSandbox, holdings: Option<&Holdings>) -> Result<(), Cause> {
    let keeps_notes = sandbox.is_pooled() || sandbox.spec.task_template.is_some();
    spec::count("spec.replicas", sandbox.spec.replicas, if keeps_notes { MAX_POOLED } else { MAX_REPLICAS })?;
    match holdings {
        Some(holdings) => holdings.stored.as_ref().map(drop).map_err(Cause::clone),
        None => blueprint::check(&sandbox.spec),
    }
}
