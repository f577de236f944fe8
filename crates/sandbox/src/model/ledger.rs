//! The ledger: the annotation in which a Pool stores its grants. It is an annotation, so any Pool
//! CRD can hold it.
//!
//! A grant assigns pods to a sandbox, which is then their holder. A pod stays in the ledger until
//! it is marked, which means that the pod's own annotation names the holder.

use std::collections::{BTreeMap, HashMap};

use drover_api::{sandbox::Pool, schema::is_default};
use drover_core::meta::MetaExt;
use drover_runtime::Write;
use kube::ResourceExt;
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
    /// A counter from which the names of new pods are derived. Each grant raises it, so a name
    /// that a sandbox has seen is never reused.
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

/// The revision that the controller of OpenSandbox, the project that defines this API, gave to the
/// template whose hash is `ours`. That controller hashes templates differently.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct RevisionAlias {
    pub(crate) ours: String,
    pub(crate) theirs: String,
}

impl LedgerEntries {
    pub(crate) fn store(&self, pool: &Pool) -> Write {
        let annotations = json!({ANNOTATION: json!(self).to_string()});
        let mut finalizers = pool.finalizers().to_vec();
        finalizers.retain(|finalizer| finalizer != FINALIZER);
        if self.needs_finalizer(pool) {
            finalizers.push(FINALIZER.into());
        }
        let patch = json!({"metadata": {"annotations": annotations, "finalizers": finalizers}});
        Write::patch(pool, patch).tagged("ledger")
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
    /// The holder of each pod in `entries`, by the name of the pod.
    holders: HashMap<String, Holder>,
}

impl Ledger {
    /// A ledger that cannot be parsed counts as empty. The sandboxes' own lists then decide who
    /// holds the unmarked pods.
    pub(crate) fn of(pool: &Pool) -> Self {
        let entries: LedgerEntries = pool.json_annotation(ANNOTATION).unwrap_or_default();
        let mut holders = HashMap::new();
        for (uid, grant) in &entries.grants {
            for (pod, &restarts) in &grant.pods {
                let holder = Holder {
                    name: grant.name.clone(),
                    uid: uid.clone(),
                    restarts,
                };
                holders.insert(pod.clone(), holder);
            }
        }
        Self { entries, holders }
    }

    pub(crate) fn holder_of<'a>(&'a self, pod: &'a PoolPod) -> Option<&'a Holder> {
        pod.holder.as_ref().or_else(|| self.holders.get(pod.name()))
    }

    pub(crate) fn mentions(&self, pod: &PoolPod) -> bool {
        self.holders.contains_key(pod.name())
    }
}
