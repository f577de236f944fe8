//! What a pool's controller keeps on the pool. It is an annotation, which any Pool CRD stores.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, OnceLock, Weak},
};

use drover_api::schema::is_default;
use drover_core::meta::MetaExt;
use drover_runtime::Write;
use kube::ResourceExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Holder, PoolPod};
use crate::api::Pool;

const ANNOTATION: &str = "drover.dev/ledger";
/// On a Pool while its ledger has grants. The garbage collector would delete their pods with the Pool.
const FINALIZER: &str = "drover.dev/unmarked-grants";

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Entries {
    /// A part of new pods' names. Each grant raises it, so no name that a sandbox has seen comes again.
    pub(crate) epoch: u64,
    /// The grants whose pods are not marked yet, by the UID of their holder.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) grants: BTreeMap<String, Grant>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) alias: Option<Alias>,
    /// How many pods in a row have ended before the replacement that is still to be made.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) failures: u32,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Grant {
    /// The holder's name.
    pub(crate) name: String,
    /// When, in seconds since 1970.
    pub(crate) at: i64,
    /// How often each pod's containers had exited by then.
    pub(crate) pods: BTreeMap<String, i32>,
}

/// What OpenSandbox's controller, which hashes differently, called the template that we call `ours`.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Alias {
    pub(crate) ours: String,
    pub(crate) theirs: String,
}

impl Entries {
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
    pub(crate) entries: Entries,
    holders: HashMap<String, Holder>,
}

impl Ledger {
    /// One that cannot be read is empty. The sandboxes' own lists then speak for the unmarked pods.
    pub(crate) fn of(pool: &Pool) -> Self {
        let entries: Entries = pool.json_annotation(ANNOTATION).unwrap_or_default();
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
        pod.mark.as_ref().or_else(|| self.holders.get(pod.name()))
    }

    pub(crate) fn mentions(&self, pod: &PoolPod) -> bool {
        self.holders.contains_key(pod.name())
    }
}

/// Parses each version of a pool once. In a burst, a thousand sandboxes read a ledger of a thousand.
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
