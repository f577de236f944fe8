//! The caches that more than one reconciler reads.

use drover_api::sandbox::{BatchSandbox, NAME_LABEL, POOL_LABEL, Pool, SandboxSnapshot};
use drover_core::{meta::MetaExt, pod::PodView};
use drover_runtime::{Cache, Derived, Index, Manager, Watch};

use crate::{
    model::{
        ledger::Ledger,
        network::PolicyCaches,
        pool_pod::PoolPod,
        workspace::{self, Workspace},
    },
    options::Options,
    signing_keys::{self, keyring::SigningKeys},
};

#[derive(Clone)]
pub(crate) struct Caches {
    pub(crate) sandboxes: Cache<BatchSandbox>,
    pub(crate) sandboxes_by_pool: Index<BatchSandbox>,
    /// The sandboxes by the name in their `snapshotRef`.
    pub(crate) sandboxes_by_snapshot: Index<BatchSandbox>,
    /// The pods that sandboxes have created.
    pub(crate) own_pods: Cache<PodView>,
    pub(crate) pods_by_sandbox_name: Index<PodView>,
    pub(crate) pools: Cache<Pool>,
    pub(crate) pools_by_snapshot: Index<Pool>,
    pub(crate) pods_by_pool_name: Index<PoolPod>,
    pub(crate) pool_pods: Cache<PoolPod>,
    /// The marked pool pods, by the UID of their holder.
    pub(crate) pods_by_holder: Index<PoolPod>,
    pub(crate) snapshots: Cache<SandboxSnapshot>,
    pub(crate) workspaces: Cache<Workspace>,
    pub(crate) policies: PolicyCaches,
    /// The parsed ledger of each pool. In a burst, a thousand sandboxes read a ledger with a thousand grants.
    pub(crate) ledgers: Derived<Pool, Ledger>,
    /// The keys that sign calls to task executors.
    pub(crate) keys: SigningKeys,
}

impl Caches {
    pub(crate) fn watch(manager: &mut Manager, options: &Options) -> Self {
        let sandboxes = manager.watch::<BatchSandbox>(Watch::all());
        let pool_pods = manager.watch::<PoolPod>(Watch::labelled(POOL_LABEL));
        let mut snapshots = Watch::all();
        if !options.snapshots.is_configured() {
            snapshots = snapshots.if_installed();
        }
        let pools = manager.watch::<Pool>(Watch::all().if_installed());
        let own_pods = manager.watch::<PodView>(Watch::labelled(NAME_LABEL));
        Self {
            sandboxes_by_snapshot: sandboxes.index(|it| Some(&it.spec.snapshot_ref.as_ref()?.name)),
            pools_by_snapshot: pools.index(|it| Some(&it.spec.snapshot_ref.as_ref()?.name)),
            pods_by_sandbox_name: own_pods.index(|pod| pod.label(NAME_LABEL)),
            own_pods,
            pods_by_pool_name: pool_pods.index(|pod| pod.label(POOL_LABEL)),
            workspaces: manager.watch(Watch::labelled(workspace::LABEL)),
            policies: PolicyCaches::watch(manager),
            sandboxes_by_pool: sandboxes.index(|it| it.is_pooled().then(|| it.pool())),
            sandboxes,
            ledgers: pools.derive(Ledger::of),
            pools,
            pods_by_holder: pool_pods.index(|pod| Some(&pod.holder.as_ref()?.uid)),
            pool_pods,
            snapshots: manager.watch(snapshots),
            keys: signing_keys::watch(manager, &options.keys),
        }
    }
}
