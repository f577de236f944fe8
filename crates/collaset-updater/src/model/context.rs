//! A cached ResourceContext, which is the object in which CollaSets store the state of their
//! instances.
//!
//! An instance is one replica of a set. It has a numeric id, and outlives its pods. Its stored
//! state is called its entry. Several sets can share one ResourceContext, so that their ids are
//! distinct.

use std::{collections::BTreeMap, sync::Arc};

use drover_core::names::{SUFFIX_LENGTH, is_dns_subdomain};
use drover_runtime::{
    Write,
    spec::{OBJECT_SIZE_LIMIT, json_size},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Resource;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::{InstanceContext, ResourceContext, ResourceContextSpec},
    model::revision::Variant,
};

// The keys of a stored entry.
const OWNER: &str = "Owner";
const REVISION: &str = "Revision";
const DECORATIONS: &str = "PodDecorationRevisions";
const NEW: &str = "PodJustCreate";
const RECREATING: &str = "PodRecreateUpdate";
const SCALING_IN: &str = "ScaleIn";
const REPLACEMENT: &str = "ReplaceNewPodID";
const ORIGIN: &str = "ReplaceOriginPodID";
const SUFFIX: &str = "drover.dev/suffix";
const SURGE: &str = "drover.dev/surge";
const UID_TO_DELETE: &str = "drover.dev/to-delete";

/// Entries grow while their pods are updated, recreated or scaled in. Updates therefore leave this
/// many bytes for recreating lost pods and scaling in, and scaling out leaves as many for updates.
const RESERVE: usize = 32 * 1024;
/// The most bytes to which an update may grow a context.
pub(crate) const UPDATE_SIZE_LIMIT: usize = OBJECT_SIZE_LIMIT - RESERVE;
/// The most bytes to which scaling out may grow a context.
pub(crate) const SCALE_OUT_SIZE_LIMIT: usize = UPDATE_SIZE_LIMIT - RESERVE;
/// An upper bound on the size of a new context without entries.
const EMPTY_SIZE: usize = 512;

type Data = BTreeMap<String, String>;

/// [`Data`] as it is cached. There is one for each pod, and a map with two keys would take four times the memory.
#[derive(Clone, Debug)]
struct CachedData(Box<[(String, String)]>);

impl CachedData {
    fn to_map(&self) -> Data {
        self.0.iter().cloned().collect()
    }
}

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = ResourceContext)]
#[serde(from = "Stored")]
pub(crate) struct ResourceContextView {
    metadata: ObjectMeta,
    /// The parsed and the stored form of each entry.
    entries: BTreeMap<i64, (Entry, CachedData)>,
    /// The size of the whole object as JSON, in bytes.
    size: usize,
}

#[derive(Deserialize)]
struct Stored {
    #[serde(deserialize_with = "drover_core::meta::slim")]
    metadata: ObjectMeta,
    #[serde(default)]
    spec: ResourceContextSpec,
}

/// The stored state of one instance.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Entry {
    /// The set's name.
    pub(crate) owner: Arc<str>,
    /// The revisions from which the instance's pod is rendered.
    pub(crate) variant: Variant,
    /// The instance has not had a pod yet.
    pub(crate) is_new: bool,
    /// An update deletes the pod and creates another.
    pub(crate) is_recreating: bool,
    /// Once the pod is gone, the retention policy is applied to the PVCs and the entry is removed.
    pub(crate) is_scaling_in: bool,
    /// The instance is one of the extra ones for `maxSurge`.
    pub(crate) is_surge: bool,
    /// The id of the instance that replaces this one.
    pub(crate) replacement: Option<i64>,
    /// The id of the instance that this one replaces.
    pub(crate) origin: Option<i64>,
    /// The suffix of the next pod's name. It is stored before the pod is created, so that a
    /// repeated create makes only one pod.
    pub(crate) suffix: Option<Arc<str>>,
    /// The UID of the pod that `podToDelete` refers to, if all pods of the instance have one name.
    pub(crate) uid_to_delete: Option<Arc<str>>,
}

/// The new entries by id. `None` removes an entry.
pub(crate) type EntryChanges = BTreeMap<i64, Option<Entry>>;

impl From<Stored> for ResourceContextView {
    fn from(Stored { metadata, spec }: Stored) -> Self {
        let parse = |InstanceContext { id, data }| {
            (
                id,
                (Entry::parse(&data), CachedData(data.into_iter().collect())),
            )
        };
        Self {
            size: EMPTY_SIZE + json_size(&metadata) + json_size(&spec),
            metadata,
            entries: spec.contexts.into_iter().map(parse).collect(),
        }
    }
}

impl Entry {
    /// Whether the entry stands for one of `spec.replicas`.
    pub(crate) fn is_replica(&self) -> bool {
        !self.is_scaling_in && !self.is_surge && self.origin.is_none()
    }

    fn parse(data: &Data) -> Self {
        let text = |key| data.get(key).map(|value| Arc::<str>::from(&**value));
        let flag = |key| data.get(key).is_some_and(|value| value == "true");
        let id = |key| data.get(key)?.parse().ok();
        let decorations = data.get(DECORATIONS).map_or("", String::as_str);
        let decorations: Vec<_> = serde_json::from_str(decorations).unwrap_or_default();
        Self {
            owner: text(OWNER).unwrap_or_default(),
            variant: Variant::new(text(REVISION).unwrap_or_default(), decorations),
            is_new: flag(NEW),
            is_recreating: flag(RECREATING),
            is_scaling_in: flag(SCALING_IN),
            is_surge: flag(SURGE),
            replacement: id(REPLACEMENT),
            origin: id(ORIGIN),
            // The suffix becomes part of object names.
            suffix: text(SUFFIX)
                .filter(|suffix| suffix.len() == SUFFIX_LENGTH && is_dns_subdomain(suffix)),
            uid_to_delete: text(UID_TO_DELETE),
        }
    }

    /// Writes the entry into `data`, keeping the keys that other controllers have added.
    fn merged_into(&self, mut data: Data) -> Data {
        let flag = |flag: bool| flag.then(|| "true".to_owned());
        let text = |text: &Option<Arc<str>>| text.as_deref().map(str::to_owned);
        let is_decorated = !self.variant.decorations().is_empty();
        let decorations = is_decorated.then(|| self.variant.decorations_as_json());
        let values = [
            (OWNER, Some(self.owner.to_string())),
            (REVISION, Some(self.variant.revision.to_string())),
            (DECORATIONS, decorations),
            (NEW, flag(self.is_new)),
            (RECREATING, flag(self.is_recreating)),
            (SCALING_IN, flag(self.is_scaling_in)),
            (SURGE, flag(self.is_surge)),
            (REPLACEMENT, self.replacement.map(|id| id.to_string())),
            (ORIGIN, self.origin.map(|id| id.to_string())),
            (SUFFIX, text(&self.suffix)),
            (UID_TO_DELETE, text(&self.uid_to_delete)),
        ];
        for (key, value) in values {
            data.remove(key);
            data.extend(value.map(|value| (key.to_owned(), value)));
        }
        data
    }
}

impl ResourceContextView {
    pub(crate) fn entries(&self) -> impl Iterator<Item = (i64, &Entry)> {
        self.entries.iter().map(|(id, (entry, _))| (*id, entry))
    }

    pub(crate) fn entries_of<'a>(&'a self, set: &'a str) -> impl Iterator<Item = (i64, &'a Entry)> {
        self.entries()
            .filter(move |(_, entry)| *entry.owner == *set)
    }

    pub(crate) fn get(&self, id: i64) -> Option<&Entry> {
        self.entries.get(&id).map(|(entry, _)| entry)
    }
}

/// The write that makes `changes` to the context called `name`. An empty context is deleted.
pub(crate) fn write(
    stored: Option<&ResourceContextView>,
    name: &str,
    changes: &EntryChanges,
) -> Option<Write> {
    if changes.is_empty() {
        return None;
    }
    let old = stored.iter().flat_map(|context| &context.entries);
    let mut all: BTreeMap<_, _> = old.map(|(id, (_, data))| (*id, data.to_map())).collect();
    for (id, entry) in changes {
        let data = all.remove(id).unwrap_or_default();
        all.extend(entry.as_ref().map(|entry| (*id, entry.merged_into(data))));
    }
    if all.is_empty() {
        return stored.map(Write::delete);
    }
    let item = |(id, data)| json!({"id": id, "data": data});
    let contexts = Value::from_iter(all.into_iter().map(item));
    let body = Value::from_iter([("spec", Value::from_iter([("contexts", contexts)]))]);
    Some(match stored {
        Some(context) => Write::patch(context, body),
        None => Write::create::<ResourceContextView>(name, body),
    })
}

/// The size of the whole context after `changes`, in bytes. It includes the entries of all sets.
pub(crate) fn size_after(stored: Option<&ResourceContextView>, changes: &EntryChanges) -> usize {
    let mut size = stored.map_or(EMPTY_SIZE, |context| context.size);
    for (id, entry) in changes {
        size = size.saturating_add_signed(growth(stored, *id, entry.as_ref()));
    }
    size
}

/// The `changes` for which the context has room. The others have to wait until entries shrink.
pub(crate) fn changes_that_fit(
    stored: Option<&ResourceContextView>,
    changes: &EntryChanges,
) -> EntryChanges {
    let is_stored = |id: i64| stored.is_some_and(|context| context.get(id).is_some());
    let may_use_reserve = |id: i64| match changes.get(&id) {
        Some(Some(new)) if is_stored(id) => {
            new.suffix.is_some() || new.is_scaling_in || new.uid_to_delete.is_some()
        }
        _ => false,
    };
    // The entry of a new replacement is stored together with the change to its origin's entry.
    // Otherwise the changes to many origins could take all the room, and no replacement could
    // start.
    let mut groups = BTreeMap::<i64, (isize, EntryChanges)>::new();
    for (&id, entry) in changes {
        let group_id = match entry.as_ref().and_then(|entry| entry.origin) {
            Some(origin) if !is_stored(id) && !may_use_reserve(origin) => origin,
            _ => id,
        };
        let (bytes, group) = groups.entry(group_id).or_default();
        *bytes += growth(stored, id, entry.as_ref());
        group.insert(id, entry.clone());
    }
    let mut groups = Vec::from_iter(groups);
    // Changes that free room go first, and then those that may use the reserve.
    groups.sort_by_key(|(id, (bytes, _))| (*bytes > 0, !may_use_reserve(*id)));
    let mut size = stored.map_or(EMPTY_SIZE, |context| context.size);
    let mut fitting = EntryChanges::new();
    for (id, (bytes, group)) in groups {
        let limit = if may_use_reserve(id) {
            OBJECT_SIZE_LIMIT
        } else {
            UPDATE_SIZE_LIMIT
        };
        if bytes <= 0 || size.saturating_add_signed(bytes) <= limit {
            size = size.saturating_add_signed(bytes);
            fitting.extend(group);
        }
    }
    fitting
}

/// The number of bytes by which the context grows if `id` gets the entry `new`.
fn growth(stored: Option<&ResourceContextView>, id: i64, new: Option<&Entry>) -> isize {
    let size = |data: &Data| r#"{"id":,"data":},"#.len() + json_size(&id) + json_size(data);
    let old = stored.and_then(|context| Some(context.entries.get(&id)?.1.to_map()));
    let new = new.map(|entry| entry.merged_into(old.clone().unwrap_or_default()));
    new.as_ref().map_or(0, size) as isize - old.as_ref().map_or(0, size) as isize
}
