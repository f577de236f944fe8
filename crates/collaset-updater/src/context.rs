//! A ResourceContext: the instance ids that sets hold, and what the next pod of each is made from.

use std::{collections::BTreeMap, sync::Arc};

use drover_core::names::{SUFFIX_LENGTH, is_dns_subdomain};
use drover_runtime::Write;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Resource;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::{InstanceContext, ResourceContext, ResourceContextSpec},
    revision::Variant,
};

const OWNER: &str = "Owner";
const REVISION: &str = "Revision";
const DECORATIONS: &str = "PodDecorationRevisions";
const NEW: &str = "PodJustCreate";
const RECREATING: &str = "PodRecreateUpdate";
const LEAVING: &str = "ScaleIn";
const REPLACEMENT: &str = "ReplaceNewPodID";
const ORIGIN: &str = "ReplaceOriginPodID";
const SUFFIX: &str = "drover.dev/suffix";
const DOOMED: &str = "drover.dev/to-delete";

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = ResourceContext)]
#[serde(from = "Stored")]
pub(crate) struct Context {
    metadata: ObjectMeta,
    /// Each entry as it reads, and as it is stored.
    entries: BTreeMap<i64, (Entry, BTreeMap<String, String>)>,
}

#[derive(Deserialize)]
struct Stored {
    #[serde(deserialize_with = "drover_core::meta::slim")]
    metadata: ObjectMeta,
    #[serde(default)]
    spec: ResourceContextSpec,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Entry {
    /// The set's name.
    pub(crate) owner: Arc<str>,
    pub(crate) variant: Variant,
    /// It has had no pod yet.
    pub(crate) is_new: bool,
    /// Its pod is deleted for an update.
    pub(crate) is_recreating: bool,
    /// Once its pod is deleted, its claims go by their policy, and then the entry.
    pub(crate) is_leaving: bool,
    /// The id whose pod is to replace this one's.
    pub(crate) replacement: Option<i64>,
    /// The id whose pod this one's is to replace.
    pub(crate) origin: Option<i64>,
    /// Of its next pod's name. Being stored first, it makes a create that is sent twice one pod.
    pub(crate) suffix: Option<Arc<str>>,
    /// The UID of the pod that `podToDelete` means, where each pod of the id has the same name.
    pub(crate) doomed: Option<Arc<str>>,
}

/// New entries by id; `None` frees the id.
pub(crate) type Changes = BTreeMap<i64, Option<Entry>>;

impl From<Stored> for Context {
    fn from(Stored { metadata, spec }: Stored) -> Self {
        let read = |InstanceContext { id, data }| (id, (Entry::read(&data), data));
        Self {
            metadata,
            entries: spec.contexts.into_iter().map(read).collect(),
        }
    }
}

impl Entry {
    fn read(data: &BTreeMap<String, String>) -> Self {
        let text = |key| data.get(key).map(|value| Arc::<str>::from(&**value));
        let flag = |key| data.get(key).is_some_and(|value| value == "true");
        let id = |key| data.get(key)?.parse().ok();
        let decorations: Option<Vec<_>> = data
            .get(DECORATIONS)
            .and_then(|json| serde_json::from_str(json).ok());
        Self {
            owner: text(OWNER).unwrap_or_default(),
            variant: Variant::new(
                text(REVISION).unwrap_or_default(),
                decorations.unwrap_or_default(),
            ),
            is_new: flag(NEW),
            is_recreating: flag(RECREATING),
            is_leaving: flag(LEAVING),
            replacement: id(REPLACEMENT),
            origin: id(ORIGIN),
            // It goes into names.
            suffix: text(SUFFIX)
                .filter(|suffix| suffix.len() == SUFFIX_LENGTH && is_dns_subdomain(suffix)),
            doomed: text(DOOMED),
        }
    }

    /// Keys that others have added to `data` stay.
    fn written_over(&self, mut data: BTreeMap<String, String>) -> BTreeMap<String, String> {
        let flag = |flag: bool| flag.then(|| "true".to_owned());
        let is_decorated = !self.variant.decorations().is_empty();
        let values = [
            (OWNER, Some(self.owner.to_string())),
            (REVISION, Some(self.variant.revision.to_string())),
            (
                DECORATIONS,
                is_decorated.then(|| self.variant.decorations_as_json()),
            ),
            (NEW, flag(self.is_new)),
            (RECREATING, flag(self.is_recreating)),
            (LEAVING, flag(self.is_leaving)),
            (REPLACEMENT, self.replacement.map(|id| id.to_string())),
            (ORIGIN, self.origin.map(|id| id.to_string())),
            (SUFFIX, self.suffix.as_deref().map(str::to_owned)),
            (DOOMED, self.doomed.as_deref().map(str::to_owned)),
        ];
        for (key, value) in values {
            data.remove(key);
            data.extend(value.map(|value| (key.to_owned(), value)));
        }
        data
    }
}

impl Context {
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

    /// The write that makes `changes` in the context called `name`. An empty context is deleted.
    pub(crate) fn store(stored: Option<&Self>, name: &str, changes: &Changes) -> Option<Write> {
        let old = stored.iter().flat_map(|context| &context.entries);
        let mut all: BTreeMap<_, _> = old
            .filter(|_| !changes.is_empty())
            .map(|(id, (_, data))| (*id, data.clone()))
            .collect();
        for (id, entry) in changes {
            let data = all.remove(id).unwrap_or_default();
            all.extend(entry.as_ref().map(|entry| (*id, entry.written_over(data))));
        }
        let contexts: Vec<Value> = all
            .into_iter()
            .map(|(id, data)| json!({"id": id, "data": data}))
            .collect();
        let is_empty = contexts.is_empty();
        let body = Value::from_iter([("spec", Value::from_iter([("contexts", contexts)]))]);
        match stored {
            _ if changes.is_empty() => None,
            Some(context) if is_empty => Some(Write::delete(context)),
            Some(context) => Some(Write::patch(context, body)),
            None => (!is_empty).then(|| Write::create::<Self>(name, body)),
        }
    }
}
