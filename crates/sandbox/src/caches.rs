//! The caches that more than one reconciler reads.

use drover_api::sandbox::{BatchSandbox, POOL_LABEL, Pool, SandboxSnapshot};
use drover_runtime::{Cache, Index, Manager, Watch};

use crate::{
    model::{ledger::LedgerCache, pool_pod::PoolPod},
    options::Options,
    signing_keys::{self, keyring::SigningKeys},
};

#[derive(Clone)]
pub(crate) struct Caches {
    pub(crate) sandboxes: Cache<BatchSandbox>,
    pub(crate) sandboxes_by_pool: Index<BatchSandbox>,
    pub(crate) pools: Cache<Pool>,
    pub(crate) pool_pods: Cache<PoolPod>,
    /// The marked pool pods, by the UID of their holder.
    pub(crate) pods_by_holder: Index<PoolPod>,
    pub(crate) snapshots: Cache<SandboxSnapshot>,
    /// The parsed ledger of each pool.
    pub(crate) ledgers: LedgerCache,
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
        let pools = manager.watch(Watch::all().if_installed());
        Self {
            sandboxes_by_pool: sandboxes.index(|it| it.is_pooled().then(|| it.pool())),
            sandboxes,
            ledgers: LedgerCache::track(&pools),
            pools,
            pods_by_holder: pool_pods.index(|pod| Some(&pod.holder.as_ref()?.uid)),
            pool_pods,
            snapshots: manager.watch(snapshots),
            keys: signing_keys::watch(manager, &options.keys),
        }
    }
}
