//! Stores the results of an object's jobs or tasks in ConfigMaps that the object controls.
//!
//! New results are appended to the last ConfigMap until that is full. The cache holds only a hash of each
//! result, which is enough to tell whether it is stored, and an [`Excerpt`].

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap, HashSet},
    fmt::Debug,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use drover_core::meta::MetaExt;
use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::Resource;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use crate::{Write, names};

/// Each write sends a whole ConfigMap to its watchers, so they stay well below the limit of 1 MiB.
const PAGE_BYTES: usize = 128 << 10;
/// Each write makes the API server track, and each watcher parse, all keys of the ConfigMap.
const PAGE_RESULTS: usize = 400;
/// The bytes that a result takes beside its text, for its key and the key's entry in `managedFields`.
const OVERHEAD_BYTES: usize = 64;

/// The part of a result that is cached.
pub trait Excerpt: Clone + Debug + Send + Sync + 'static {
    /// Takes the excerpt from the text of a result.
    fn of(result: &str) -> Self;
}

impl Excerpt for () {
    fn of(_: &str) {}
}

/// One ConfigMap of results, as it is cached.
#[derive(Clone, Debug, Deserialize)]
#[serde(bound = "E: Excerpt")]
pub struct Page<E = ()> {
    #[serde(deserialize_with = "drover_core::meta::slim")]
    metadata: ObjectMeta,
    #[serde(default = "Summary::empty", deserialize_with = "summarize")]
    data: Summary<E>,
}

// kube cannot derive this for a generic type.
impl<E> Resource for Page<E> {
    type DynamicType = ();
    type Scope = <ConfigMap as Resource>::Scope;

    fn kind((): &()) -> Cow<'_, str> {
        ConfigMap::kind(&())
    }
    fn group((): &()) -> Cow<'_, str> {
        ConfigMap::group(&())
    }
    fn version((): &()) -> Cow<'_, str> {
        ConfigMap::version(&())
    }
    fn plural((): &()) -> Cow<'_, str> {
        ConfigMap::plural(&())
    }
    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }
    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[derive(Clone, Debug)]
struct Summary<E> {
    /// The results, sorted by the hashes of their keys.
    entries: Vec<Entry<E>>,
    bytes: usize,
    /// The first and the last key, in the [order](sort_key) in which results tend to be stored.
    key_range: [Box<str>; 2],
}

/// Orders indexes as numbers.
fn sort_key(key: &str) -> (usize, &str) {
    (key.len(), key)
}

#[derive(Clone, Debug)]
struct Entry<E> {
    key_hash: u64,
    result_hash: u64,
    excerpt: E,
}

impl<E> Summary<E> {
    fn empty() -> Self {
        Self {
            entries: Vec::new(),
            bytes: 0,
            key_range: Default::default(),
        }
    }
}

fn summarize<'de, D: Deserializer<'de>, E: Excerpt>(json: D) -> Result<Summary<E>, D::Error> {
    let data = Option::<BTreeMap<String, String>>::deserialize(json)?.unwrap_or_default();
    let entry = |(key, text): (&String, &String)| Entry {
        key_hash: hash(key),
        result_hash: hash(text),
        excerpt: E::of(text),
    };
    let mut entries: Vec<_> = data.iter().map(entry).collect();
    entries.sort_unstable_by_key(|entry| entry.key_hash);
    let bytes = data.values().map(|text| size(text)).sum();
    let keys = || data.keys().map(|key| sort_key(key));
    let key_range = [keys().min(), keys().max()].map(|key| key.unwrap_or_default().1.into());
    Ok(Summary {
        entries,
        bytes,
        key_range,
    })
}

fn hash(text: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    hasher.finish()
}

fn size(result: &str) -> usize {
    result.len() + OVERHEAD_BYTES
}

impl<E> Page<E> {
    fn number(&self) -> usize {
        let number = self
            .name()
            .rsplit_once('-')
            .and_then(|(_, it)| it.parse().ok());
        number.unwrap_or(0)
    }

    /// The excerpt of the result for `key`, if this page has that result.
    pub fn excerpt(&self, key: &str) -> Option<&E> {
        Some(&self.entry(hash(key))?.excerpt)
    }

    fn entry(&self, key_hash: u64) -> Option<&Entry<E>> {
        let entries = &self.data.entries;
        entries.get(
            entries
                .binary_search_by_key(&key_hash, |entry| entry.key_hash)
                .ok()?,
        )
    }
}

/// The stored results of one object, and the limits on them.
pub struct Store<E = ()> {
    /// The ConfigMaps that the object controls.
    pub pages: Vec<Arc<Page<E>>>,
    /// The label that a new ConfigMap gets. Its value is the owner's UID.
    pub label: &'static str,
    /// The most bytes in one result.
    pub max_bytes: usize,
    /// The most bytes in all results together.
    pub max_total_bytes: usize,
}

/// What is left to do before a [`Store`] holds the wanted results.
#[derive(Default)]
pub struct Changes {
    /// The next writes. Further writes may follow once these are stored.
    pub writes: Vec<Write>,
    /// The keys that do not have the wanted result yet. The result's source must be kept until they do.
    pub pending: HashSet<String>,
    /// The keys whose result is over a limit, and is not stored.
    pub dropped: HashSet<String>,
}

impl<E: Excerpt> Store<E> {
    /// Compares the store with `wanted`: a result for each key, or `None` if the key must have none. Other
    /// keys are left alone.
    pub fn changes<'a>(
        &self,
        owner: &impl Resource<DynamicType = ()>,
        wanted: impl IntoIterator<Item = (&'a str, Option<&'a str>)>,
    ) -> Changes {
        let (mut changes, mut additions) = (Changes::default(), Vec::new());
        let mut patches = BTreeMap::<usize, Value>::new();
        let mut total: usize = self.pages.iter().map(|page| page.data.bytes).sum();
        let wanted = Vec::from_iter(wanted);
        let stored = self.find(wanted.iter().map(|(key, _)| *key));
        for (key, result) in wanted {
            match (stored.get(key).copied(), result) {
                (None, None) => continue,
                (Some((_, stored)), Some(text)) if stored == hash(text) => continue,
                // A new result may not fit the page of the old one, so the old one is removed first.
                (Some((at, _)), _) => patches.entry(at).or_default()[key] = Value::Null,
                (None, Some(text))
                    if text.len() > self.max_bytes || total + size(text) > self.max_total_bytes =>
                {
                    changes.dropped.insert(key.to_owned());
                    continue;
                }
                (None, Some(text)) => {
                    total += size(text);
                    additions.push((key, text));
                }
            }
            changes.pending.insert(key.to_owned());
        }
        changes
            .writes
            .extend(self.append(owner, &additions, &mut patches));
        let patch =
            |(at, data): (usize, Value)| Write::patch(&*self.pages[at], json!({"data": data}));
        changes.writes.extend(patches.into_iter().map(patch));
        changes
    }

    /// The position of the page and the hash of the result, for each of `keys` that is stored. A page is searched
    /// only for the keys in its range, so the pages of earlier results cost next to nothing.
    fn find<'a>(&self, keys: impl Iterator<Item = &'a str>) -> HashMap<&'a str, (usize, u64)> {
        let mut keys = Vec::from_iter(keys.map(sort_key));
        keys.sort_unstable();
        let mut found = HashMap::new();
        for (at, page) in self.pages.iter().enumerate() {
            let [first, last] = page.data.key_range.each_ref().map(|key| sort_key(key));
            let from_first = keys.iter().skip(keys.partition_point(|key| *key < first));
            for (_, key) in from_first.take_while(|key| **key <= last) {
                if let Some(entry) = page.entry(hash(key)) {
                    found.entry(*key).or_insert((at, entry.result_hash));
                }
            }
        }
        found
    }

    /// Adds as many of `additions` as fit to the patch of the last page. If none fits, returns the write that
    /// creates a new page with them.
    fn append(
        &self,
        owner: &impl Resource<DynamicType = ()>,
        additions: &[(&str, &str)],
        patches: &mut BTreeMap<usize, Value>,
    ) -> Option<Write> {
        let fill = |data: &mut Value, stored: &Summary<E>| {
            let (mut bytes, room) = (stored.bytes, PAGE_RESULTS - stored.entries.len());
            for (key, text) in additions.iter().take(room) {
                bytes += size(text);
                if bytes <= PAGE_BYTES {
                    data[*key] = json!(text);
                }
            }
        };
        let (_, first) = additions.first()?;
        let last = self
            .pages
            .iter()
            .enumerate()
            .max_by_key(|(_, page)| page.number());
        let has_room = |it: &Summary<E>| {
            it.entries.len() < PAGE_RESULTS && it.bytes + size(first) <= PAGE_BYTES
        };
        if let Some((at, page)) = last.filter(|(_, page)| has_room(&page.data)) {
            fill(patches.entry(at).or_default(), &page.data);
            return None;
        }
        // The UID keeps the name apart from the pages of a deleted object of the same name.
        let (suffix, number) = (
            names::suffix([owner.uid_str()]),
            last.map_or(0, |(_, page)| page.number() + 1),
        );
        let name = names::join(owner.name(), &format!("results-{suffix}-{number}"));
        let metadata = json!({"labels": {self.label: owner.uid_str()}, "ownerReferences": [owner.controller_owner_ref(&())]});
        let mut page = json!({"metadata": metadata});
        fill(&mut page["data"], &Summary::empty());
        Some(Write::create::<Page<E>>(&name, page))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_result_is_found_in_pages_whose_ranges_overlap() {
        let page = |keys: &[&str]| {
            let data = Value::from_iter(keys.iter().map(|key| (*key, "result")));
            Arc::new(serde_json::from_value(json!({"metadata": {}, "data": data})).unwrap())
        };
        let store = Store::<()> {
            pages: vec![
                page(&["2", "9", "11"]),
                page(&[]),
                page(&["10", "job", "1"]),
            ],
            label: "",
            max_bytes: 0,
            max_total_bytes: 0,
        };
        let found = store.find(["job", "11", "3", "1", "10", "2", "12"].into_iter());
        let pages = BTreeMap::from_iter(found.iter().map(|(key, (at, _))| (*key, *at)));
        let expected = [("1", 2), ("10", 2), ("11", 0), ("2", 0), ("job", 2)];
        assert_eq!(pages, expected.into());
    }
}
