//! The newest known version of each object, whether it came from the watch or from the reply to a request.
//!
//! Versions are compared as numbers, which Kubernetes guarantees to work within one resource.

use std::collections::{BTreeSet, HashMap, HashSet};

use drover_core::meta::MetaExt;

use super::{Key, View, decode::Decoded, index::IndexContents};

pub(super) struct Store<V> {
    entries: HashMap<Key, Entry<V>>,
    indexes: Vec<IndexContents<V>>,
    /// The watch has delivered every change up to this version, so an older reply is ignored.
    watched_version: u64,
    /// While a list is in flight: the objects that a reply has changed since the list began.
    replied_during_list: Option<HashSet<Key>>,
}

struct Entry<V> {
    object: Decoded<V>,
    /// If a reply has shown that the object is gone, every version up to this one is outdated. The entry
    /// stays as a tombstone until the watch reports the deletion, to hide the events that arrive before that.
    gone_through_version: Option<u64>,
}

impl<V: View> Entry<V> {
    fn live(object: Decoded<V>) -> Option<Self> {
        Some(Self {
            object,
            gone_through_version: None,
        })
    }

    fn is_gone(&self) -> bool {
        self.gone_through_version.is_some()
    }

    /// Whether this entry is at least as recent as `other`, which is another version under the same
    /// key. A tombstone also supersedes the versions that it hides.
    fn supersedes(&self, other: &Decoded<V>) -> bool {
        let is_ruled_out = self
            .gone_through_version
            .is_some_and(|last| other.version_number() <= last);
        self.object.version_number() >= other.version_number()
            || (is_ruled_out && self.object.uid_str() == other.uid_str())
    }
}

/// A change of one object that is visible to the readers of the cache.
pub(super) struct Change<V> {
    pub(super) old: Option<Decoded<V>>,
    pub(super) new: Option<Decoded<V>>,
}

impl<V: View> Store<V> {
    pub(super) fn new() -> Self {
        Self {
            entries: HashMap::new(),
            indexes: Vec::new(),
            watched_version: 0,
            replied_during_list: None,
        }
    }

    /// Adds an index to a store that is still empty, and returns the position of the index.
    pub(super) fn add_index(&mut self, index: IndexContents<V>) -> usize {
        self.indexes.push(index);
        self.indexes.len() - 1
    }

    pub(super) fn index(&self, position: usize) -> &IndexContents<V> {
        &self.indexes[position]
    }

    pub(super) fn get(&self, key: &Key) -> Option<&Decoded<V>> {
        self.entries
            .get(key)
            .filter(|entry| !entry.is_gone())
            .map(|entry| &entry.object)
    }

    pub(super) fn scan(&self, predicate: impl Fn(&V) -> bool) -> Vec<Key> {
        let passes = |key: &&Key| {
            self.get(key)
                .is_some_and(|object| object.0.as_deref().is_ok_and(&predicate))
        };
        self.entries.keys().filter(passes).cloned().collect()
    }

    pub(super) fn watch_applied(&mut self, object: Decoded<V>) -> Option<Change<V>> {
        self.watched_version = self.watched_version.max(object.version_number());
        self.put_if_newer(object)
    }

    pub(super) fn watch_deleted(&mut self, object: &Decoded<V>) -> Option<Change<V>> {
        self.watched_version = self.watched_version.max(object.version_number());
        let key = Key::of(object);
        let entry = self.entries.get(&key)?;
        let is_about_entry = if entry.is_gone() {
            entry.object.uid_str() == object.uid_str()
        } else {
            entry.object.version_number() <= object.version_number()
        };
        if is_about_entry {
            self.set(key, None)
        } else {
            None
        }
    }

    /// Call this just before a list is requested.
    pub(super) fn begin_list(&mut self) {
        self.replied_during_list = Some(HashSet::new());
    }

    /// Replaces the contents with a list that has this `version`. Writes go on while a list is in flight,
    /// so the replies that are newer than the list stay.
    pub(super) fn listed(&mut self, objects: Vec<Decoded<V>>, version: u64) -> Vec<Change<V>> {
        self.watched_version = version;
        let replied = self.replied_during_list.take().unwrap_or_default();
        let mut unlisted: BTreeSet<Key> = self.entries.keys().cloned().collect();
        let mut changes = Vec::new();
        for object in objects {
            let key = Key::of(&object);
            unlisted.remove(&key);
            let stays = self
                .entries
                .get(&key)
                .is_some_and(|known| match replied.contains(&key) {
                    true => known.supersedes(&object),
                    false => {
                        known.object.version_number() == object.version_number() && !known.is_gone()
                    }
                });
            if !stays {
                changes.extend(self.set(key, Entry::live(object)));
            }
        }
        for key in unlisted {
            let is_newer = self
                .entries
                .get(&key)
                .is_some_and(|known| known.object.version_number() > version);
            if !(is_newer && replied.contains(&key)) {
                changes.extend(self.set(key, None));
            }
        }
        changes
    }

    pub(super) fn replied(&mut self, object: Decoded<V>) -> Option<Change<V>> {
        if object.version_number() <= self.watched_version {
            return None;
        }
        self.note_reply(&Key::of(&object));
        self.put_if_newer(object)
    }

    /// Records a reply which shows that the object with this UID is gone.
    pub(super) fn replied_gone(&mut self, key: &Key, uid: &str) -> Option<Change<V>> {
        self.set_tombstone(key, uid, u64::MAX)
    }

    /// Records a reply whose object does not match the watch's label selector. A later version of
    /// the object may match again.
    pub(super) fn replied_unselected(&mut self, object: &Decoded<V>) -> Option<Change<V>> {
        let key = Key::of(object);
        if self.get(&key)?.version_number() > object.version_number() {
            return None;
        }
        self.set_tombstone(&key, object.uid_str(), object.version_number())
    }

    fn set_tombstone(
        &mut self,
        key: &Key,
        uid: &str,
        gone_through_version: u64,
    ) -> Option<Change<V>> {
        let object = self
            .get(key)
            .filter(|object| object.uid_str() == uid)?
            .clone();
        self.note_reply(key);
        self.set(
            key.clone(),
            Some(Entry {
                object,
                gone_through_version: Some(gone_through_version),
            }),
        )
    }

    fn note_reply(&mut self, key: &Key) {
        if let Some(replied) = &mut self.replied_during_list {
            replied.insert(key.clone());
        }
    }

    fn put_if_newer(&mut self, object: Decoded<V>) -> Option<Change<V>> {
        let key = Key::of(&object);
        if self
            .entries
            .get(&key)
            .is_some_and(|known| known.supersedes(&object))
        {
            return None;
        }
        self.set(key, Entry::live(object))
    }

    fn set(&mut self, key: Key, entry: Option<Entry<V>>) -> Option<Change<V>> {
        let visible = |entry: &Entry<V>| (!entry.is_gone()).then(|| entry.object.clone());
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
        store.add_index(IndexContents::new(
            Box::new(|pod: &PodView| vec![(&pod.spec.node_name).into()]),
            false,
        ));
        store
    }

    fn seen(store: &Store<PodView>) -> Option<u64> {
        store.get(&Key::new("ns", "p")).map(Decoded::version_number)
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
        store.replied_unselected(&pod("p", "u", 10, ""));
        assert_eq!(seen(&store), Some(11));
        store.replied_unselected(&pod("p", "u", 12, ""));
        assert_eq!(seen(&store), None);
    }

    #[test]
    fn a_relist_reports_what_changed_or_vanished_and_nothing_else() {
        let mut store = by_node();
        store.listed(
            vec![
                pod("same", "1", 1, "a"),
                pod("moved", "2", 2, "a"),
                pod("gone", "3", 3, "a"),
            ],
            9,
        );
        let changes = store.listed(vec![pod("same", "1", 1, "a"), pod("moved", "2", 7, "b")], 9);
        let summary: Vec<_> = changes
            .iter()
            .map(|c| (c.old.as_ref().unwrap().name(), c.new.is_some()))
            .collect();
        assert_eq!(summary, [("moved", true), ("gone", false)]);
        assert_eq!(store.index(0).get("ns", "a").len(), 1);
        assert_eq!(store.index(0).get("ns", "b")[0].name(), "moved");
        assert!(store.index(0).get("other", "b").is_empty());
    }

    #[test]
    fn an_index_has_the_newest_version_also_if_its_value_stays() {
        let mut store = by_node();
        store.watch_applied(pod("p", "u", 1, "a"));
        store.watch_applied(pod("p", "u", 2, "a"));
        let found = store.index(0).get("ns", "a");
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
        Put {
            ours: bool,
        },
        Delete {
            ours: bool,
        },
        Deliver,
        /// The watch is lost, and the API server reads the list.
        BeginList,
        EndList,
    }

    fn any_step() -> impl Strategy<Value = Step> {
        prop_oneof![
            any::<bool>().prop_map(|ours| Step::Put { ours }),
            any::<bool>().prop_map(|ours| Step::Delete { ours }),
            Just(Step::Deliver),
            Just(Step::BeginList),
            Just(Step::EndList),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// This process and other clients write to one name, while the watch lags by any amount or
        /// is replaced by a new list.
        #[test]
        fn own_writes_are_always_visible_and_the_store_converges(steps in prop::collection::vec(any_step(), 0..30)) {
            let (mut store, key) = (by_node(), Key::new("ns", "p"));
            let mut live: Option<Decoded<PodView>> = None;
            let mut events = std::collections::VecDeque::new();
            let mut own_version = 0;
            let mut list = None;
            let catch_up = [Step::EndList].into_iter().chain([Step::Deliver; 30]);
            for (version, step) in (1..).zip(steps.into_iter().chain(catch_up)) {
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
                    Step::BeginList => {
                        store.begin_list();
                        events.clear();
                        list = Some((Vec::from_iter(live.clone()), version));
                    }
                    Step::EndList => drop(list.take().map(|(objects, version)| store.listed(objects, version))),
                    Step::Deliver if list.is_some() => {}
                    Step::Deliver => match events.pop_front() {
                        Some((true, object)) => drop(store.watch_applied(object)),
                        Some((false, object)) => drop(store.watch_deleted(&object)),
                        None => {}
                    },
                }
                prop_assert!(seen(&store).is_none_or(|seen| seen >= own_version));
            }
            prop_assert_eq!(seen(&store), live.as_ref().map(Decoded::version_number));
            prop_assert_eq!(store.entries.len(), usize::from(live.is_some()));
            prop_assert_eq!(store.index(0).value_count(), store.entries.len());
        }
    }
}
