//! The ledger, in which the pool reconciler stores its grants. It is an annotation, so any Pool CRD
//! can hold it.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, OnceLock, Weak},
};

use drover_api::{sandbox::Pool, schema::is_default};
use drover_core::meta::MetaExt;
use drover_runtime::Write;
use kube::ResourceExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::pool_pod::{Holder, PoolPod};

const ANNOTATION: &str = "drover.dev/ledger";
/// A Pool has this finalizer while its ledger has grants, because the garbage collector would
/// delete the granted pods together with the Pool.
const FINALIZER: &str = "drover.dev/unmarked-grants";

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct LedgerEntries {
    /// A part of the names of new pods. Each grant raises it, so a name that a sandbox has seen is
    /// never reused.
    pub(crate) epoch: u64,
    /// The grants whose pods are not marked yet, by the UID of their holder.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) grants: BTreeMap<String, Grant>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) alias: Option<RevisionAlias>,
    /// How many pods in a row have ended before the replacement that is still to be created.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) failures: u32,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Grant {
    /// The holder's name.
    pub(crate) name: String,
    /// The time of the grant, in seconds since 1970.
    pub(crate) at: i64,
    /// How often the containers of each pod had exited at that time, by the name of the pod.
    pub(crate) pods: BTreeMap<String, i32>,
}

/// The revision that OpenSandbox's controller, which hashes differently, gave to the template whose
/// hash is `ours`.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct RevisionAlias {
    pub(crate) ours: String,
    pub(crate) theirs: String,
}

impl LedgerEntries {
    pub(crate) fn store(&self, pool: &Pool) -> Write {
        let annotations = json!({ANNOTATION: json!(self).to_string()});
        let others = pool
            .finalizers()
            .iter()
            .map(String::as_str)
            .filter(|held| *held != FINALIZER);
        let finalizers: Vec<_> = others
            .chain(self.needs_finalizer(pool).then_some(FINALIZER))
            .collect();
        Write::patch(
            pool,
            json!({"metadata": {"annotations": annotations, "finalizers": finalizers}}),
        )
        .tagged("ledger")
    }

    /// Whether `pool` still has the finalizer, though these entries no longer need it.
    pub(crate) fn can_remove_finalizer(&self, pool: &Pool) -> bool {
        pool.has_finalizer(FINALIZER) && !self.needs_finalizer(pool)
    }

    /// No finalizer can be added to an object that is being deleted.
    fn needs_finalizer(&self, pool: &Pool) -> bool {
        !self.grants.is_empty() && (!pool.is_terminating() || pool.has_finalizer(FINALIZER))
    }
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    pub(crate) entries: LedgerEntries,
    holders: HashMap<String, Holder>,
}

impl Ledger {
    /// A ledger that cannot be parsed counts as empty. The sandboxes' own lists then decide who
    /// holds the unmarked pods.
    pub(crate) fn of(pool: &Pool) -> Self {
        let entries: LedgerEntries = pool.json_annotation(ANNOTATION).unwrap_or_default();
        let holders = entries.grants.iter().flat_map(|(uid, grant)| {
            let holder = |restarts| Holder {
                name: grant.name.clone(),
                uid: uid.clone(),
                restarts,
            };
            grant
                .pods
                .iter()
                .map(move |(pod, restarts)| (pod.clone(), holder(*restarts)))
        });
        Self {
            holders: holders.collect(),
            entries,
        }
    }

    pub(crate) fn holder_of<'a>(&'a self, pod: &'a PoolPod) -> Option<&'a Holder> {
        pod.holder.as_ref().or_else(|| self.holders.get(pod.name()))
    }

    pub(crate) fn mentions(&self, pod: &PoolPod) -> bool {
        self.holders.contains_key(pod.name())
    }
}

/// Parses the ledger of each version of a pool once. In a burst, a thousand sandboxes read a ledger
/// with a thousand grants.
#[derive(Clone, Default)]
pub(crate) struct Ledgers(Arc<Mutex<Vec<Version>>>);

type Version = (Weak<Pool>, Parsed);

type Parsed = Arc<OnceLock<Arc<Ledger>>>;

impl Ledgers {
    pub(crate) fn of(&self, pool: &Arc<Pool>) -> Arc<Ledger> {
        let parsed = {
            let mut versions = self.0.lock();
            match versions
                .iter()
                .rfind(|(version, _)| version.as_ptr() == Arc::as_ptr(pool))
            {
                Some((_, parsed)) => parsed.clone(),
                None => {
                    versions.retain(|(version, _)| version.strong_count() > 0);
                    versions
                        .push_mut((Arc::downgrade(pool), Parsed::default()))
                        .1
                        .clone()
                }
            }
        };
        parsed.get_or_init(|| Arc::new(Ledger::of(pool))).clone()
    }
}
