//! The newest known version of each object, from the watch or from a reply, whichever came first.
//!
//! Versions are compared as numbers, which Kubernetes guarantees within one resource.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use drover_core::meta::MetaExt;

use super::{Key, View, decode::Decoded};

pub(super) type Indexer<V> = Box<dyn Fn(&V) -> Option<&str> + Send + Sync>;

pub(super) struct Store<V> {
    entries: HashMap<Key, Entry<V>>,
    indexes: Vec<Index<V>>,
    /// The watch has delivered everything up to here, so an older reply is no news.
    watched: u64,
}

struct Entry<V> {
    object: Decoded<V>,
    /// A reply has shown that the object is gone. The entry stays until the watch agrees, to hide
    /// the events that were still on their way.
    gone: bool,
}

struct Index<V> {
    indexer: Indexer<V>,
    /// From a namespace and an indexed value to the objects that have it, by name.
    members: HashMap<Key, BTreeMap<Arc<str>, Arc<V>>>,
}

/// A change of what readers see.
pub(super) struct Change<V> {
    pub(super) old: Option<Decoded<V>>,
    pub(super) new: Option<Decoded<V>>,
}

impl<V: View> Store<V> {
    pub(super) fn new() -> Self {
        Self {
            entries: HashMap::new(),
            indexes: Vec::new(),
            watched: 0,
        }
    }

    /// For an empty store only.
    pub(super) fn add_index(&mut self, indexer: Indexer<V>) -> usize {
        self.indexes.push(Index {
            indexer,
            members: HashMap::new(),
        });
        self.indexes.len() - 1
    }

    pub(super) fn get(&self, key: &Key) -> Option<&Decoded<V>> {
        self.entries
            .get(key)
            .filter(|entry| !entry.gone)
            .map(|entry| &entry.object)
    }

    /// The objects that have `value` in an index, by name.
    pub(super) fn indexed(&self, index: usize, value: &Key) -> Vec<Arc<V>> {
        self.indexes[index]
            .members
            .get(value)
            .into_iter()
            .flat_map(BTreeMap::values)
            .cloned()
            .collect()
    }

    pub(super) fn scan(&self, test: impl Fn(&V) -> bool) -> Vec<Key> {
        let passes = |key: &&Key| {
            self.get(key)
                .is_some_and(|object| object.0.as_deref().is_ok_and(&test))
        };
        self.entries.keys().filter(passes).cloned().collect()
    }

    pub(super) fn watch_applied(&mut self, object: Decoded<V>) -> Option<Change<V>> {
        self.watched = self.watched.max(object.revision());
        self.put_if_newer(object)
    }

    pub(super) fn watch_deleted(&mut self, object: &Decoded<V>) -> Option<Change<V>> {
        self.watched = self.watched.max(object.revision());
        let key = Key::of(object);
        let entry = self.entries.get(&key)?;
        let ends_entry = if entry.gone {
            entry.object.uid_str() == object.uid_str()
        } else {
            entry.object.revision() <= object.revision()
        };
        ends_entry.then(|| self.set(key, None))?
    }

    /// Starts over from a list, which must have begun after every reply that was taken in so far.
    pub(super) fn relisted(&mut self, objects: Vec<Decoded<V>>) -> Vec<Change<V>> {
        self.watched = objects.iter().map(Decoded::revision).max().unwrap_or(0);
        let mut vanished: BTreeSet<Key> = self.entries.keys().cloned().collect();
        let mut changes = Vec::new();
        for object in objects {
            let key = Key::of(&object);
            vanished.remove(&key);
            if self
                .get(&key)
                .is_none_or(|known| known.revision() != object.revision())
            {
                changes.extend(self.set(
                    key,
                    Some(Entry {
                        object,
                        gone: false,
                    }),
                ));
            }
        }
        changes.extend(vanished.into_iter().filter_map(|key| self.set(key, None)));
        changes
    }

    pub(super) fn replied(&mut self, object: Decoded<V>) -> Option<Change<V>> {
        (object.revision() > self.watched).then(|| self.put_if_newer(object))?
    }

    /// A reply has shown that the object with this UID is gone.
    pub(super) fn replied_gone(&mut self, key: &Key, uid: &str) -> Option<Change<V>> {
        let object = self
            .get(key)
            .filter(|object| object.uid_str() == uid)?
            .clone();
        self.set(key.clone(), Some(Entry { object, gone: true }))
    }

    /// A reply has shown a version that is outside the watch. A later one may be inside again.
    pub(super) fn replied_outside(&mut self, object: &Decoded<V>) -> Option<Change<V>> {
        let key = Key::of(object);
        (self.get(&key)?.revision() <= object.revision())
            .then(|| self.replied_gone(&key, object.uid_str()))?
    }

    fn put_if_newer(&mut self, object: Decoded<V>) -> Option<Change<V>> {
        let key = Key::of(&object);
        let outdated = self.entries.get(&key).is_some_and(|known| {
            known.object.revision() >= object.revision()
                || (known.gone && known.object.uid_str() == object.uid_str())
        });
        (!outdated).then(|| {
            self.set(
                key,
                Some(Entry {
                    object,
                    gone: false,
                }),
            )
        })?
    }

    fn set(&mut self, key: Key, entry: Option<Entry<V>>) -> Option<Change<V>> {
        let visible = |entry: &Entry<V>| (!entry.gone).then(|| entry.object.clone());
        let new = entry.as_ref().and_then(visible);
        let old = match entry {
            Some(entry) => self.entries.insert(key.clone(), entry),
            None => self.entries.remove(&key),
        };
        let old = old.as_ref().and_then(visible);
        for index in &mut self.indexes {
            index.update(&key, old.as_ref(), new.as_ref());
        }
        (old.is_some() || new.is_some()).then_some(Change { old, new })
    }
}

impl<V> Index<V> {
    fn update(&mut self, key: &Key, old: Option<&Decoded<V>>, new: Option<&Decoded<V>>) {
        let [old, new] = [old, new].map(|object| {
            let object = object?.0.as_ref().ok()?;
            Some(((self.indexer)(object)?, object))
        });
        if let Some((value, object)) = new {
            self.members
                .entry(key.sibling(value))
                .or_default()
                .insert(key.name.clone(), object.clone());
        }
        let left = old
            .map(|(value, _)| value)
            .filter(|old| new.is_none_or(|(new, _)| new != *old));
        if let Some(value) = left.map(|value| key.sibling(value))
            && let Some(members) = self.members.get_mut(&value)
        {
            members.remove(&key.name);
            if members.is_empty() {
                self.members.remove(&value);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use drover_core::pod::PodView;
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;

    fn pod(name: &str, uid: &str, version: u64, node: &str) -> Decoded<PodView> {
        let metadata = json!({"namespace": "ns", "name": name, "uid": uid, "resourceVersion": version.to_string()});
        Decoded::from_json(&json!({"metadata": metadata, "spec": {"nodeName": node}}).to_string())
            .unwrap()
    }

    fn by_node() -> Store<PodView> {
        let mut store = Store::<PodView>::new();
        store.add_index(Box::new(|pod| Some(&pod.spec.node_name)));
        store
    }

    fn seen(store: &Store<PodView>) -> Option<u64> {
        store.get(&Key::new("ns", "p")).map(Decoded::revision)
    }

    #[test]
    fn a_reply_is_seen_at_once_and_older_events_do_not_undo_it() {
        let mut store = by_node();
        assert!(store.replied(pod("p", "u", 5, "")).is_some());
        assert!(store.watch_applied(pod("p", "u", 4, "")).is_none());
        assert!(store.watch_applied(pod("p", "u", 5, "")).is_none());
        assert_eq!(seen(&store), Some(5));
    }

    #[test]
    fn a_late_reply_does_not_bring_back_a_deleted_object() {
        let mut store = by_node();
        store.watch_applied(pod("p", "u", 5, ""));
        store.watch_deleted(&pod("p", "u", 6, ""));
        store.replied(pod("p", "u", 5, ""));
        assert_eq!(seen(&store), None);
    }

    #[test]
    fn a_late_reply_does_not_hide_an_object_that_is_back_in_the_watch() {
        let mut store = by_node();
        store.watch_applied(pod("p", "u", 11, ""));
        store.replied_outside(&pod("p", "u", 10, ""));
        assert_eq!(seen(&store), Some(11));
        store.replied_outside(&pod("p", "u", 12, ""));
        assert_eq!(seen(&store), None);
    }

    #[test]
    fn a_relist_reports_what_changed_or_vanished_and_nothing_else() {
        let mut store = by_node();
        store.relisted(vec![
            pod("same", "1", 1, "a"),
            pod("moved", "2", 2, "a"),
            pod("gone", "3", 3, "a"),
        ]);
        let changes = store.relisted(vec![pod("same", "1", 1, "a"), pod("moved", "2", 7, "b")]);
        let summary: Vec<_> = changes
            .iter()
            .map(|c| (c.old.as_ref().unwrap().name(), c.new.is_some()))
            .collect();
        assert_eq!(summary, [("moved", true), ("gone", false)]);
        assert_eq!(store.indexed(0, &Key::new("ns", "a")).len(), 1);
        assert_eq!(store.indexed(0, &Key::new("ns", "b"))[0].name(), "moved");
        assert!(store.indexed(0, &Key::new("other", "b")).is_empty());
    }

    #[test]
    fn an_index_has_the_newest_version_also_if_its_value_stays() {
        let mut store = by_node();
        store.watch_applied(pod("p", "u", 1, "a"));
        store.watch_applied(pod("p", "u", 2, "a"));
        let found = store.indexed(0, &Key::new("ns", "a"));
        assert_eq!(
            Vec::from_iter(
                found
                    .iter()
                    .map(|pod| pod.metadata.resource_version.as_deref())
            ),
            [Some("2")]
        );
    }

    #[derive(Clone, Copy, Debug)]
    enum Step {
        Put { ours: bool },
        Delete { ours: bool },
        Deliver,
    }

    fn any_step() -> impl Strategy<Value = Step> {
        prop_oneof![
            any::<bool>().prop_map(|ours| Step::Put { ours }),
            any::<bool>().prop_map(|ours| Step::Delete { ours }),
            Just(Step::Deliver),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// One name is written by us and by others while the watch lags by any amount.
        #[test]
        fn own_writes_are_never_unseen_and_the_store_converges(steps in prop::collection::vec(any_step(), 0..30)) {
            let (mut store, key) = (by_node(), Key::new("ns", "p"));
            let mut live: Option<Decoded<PodView>> = None;
            let mut events = std::collections::VecDeque::new();
            let mut own_version = 0;
            let drain = [Step::Deliver; 30];
            for (version, step) in (1..).zip(steps.into_iter().chain(drain)) {
                let uid = live.as_ref().map_or(version.to_string(), |live| live.uid_str().to_owned());
                let object = pod("p", &uid, version, &format!("n{}", version % 2));
                match step {
                    Step::Put { ours } => {
                        live = Some(object.clone());
                        events.push_back((true, object.clone()));
                        if ours {
                            store.replied(object);
                            own_version = version;
                            prop_assert_eq!(seen(&store), Some(version));
                        }
                    }
                    Step::Delete { ours } if live.take().is_some() => {
                        events.push_back((false, object));
                        // Our deletes have preconditions, so they succeed only for an object that we know.
                        if ours && store.replied_gone(&key, &uid).is_some() {
                            own_version = version;
                        }
                    }
                    Step::Delete { .. } => {}
                    Step::Deliver => match events.pop_front() {
                        Some((true, object)) => drop(store.watch_applied(object)),
                        Some((false, object)) => drop(store.watch_deleted(&object)),
                        None => {}
                    },
                }
                prop_assert!(seen(&store).is_none_or(|seen| seen >= own_version));
            }
            prop_assert_eq!(seen(&store), live.as_ref().map(Decoded::revision));
            prop_assert_eq!(store.entries.len(), usize::from(live.is_some()));
            prop_assert_eq!(store.indexes[0].members.len(), store.entries.len());
        }
    }
}
