//! A cache of the latest version of each object of a kind. A change notifies only the tasks that
//! wait for that object, so watching thousands of objects is cheap.

use std::{collections::HashMap, sync::Arc, time::Instant};

use anyhow::Result;
use drover_e2e::{Json, Objects};
use futures::future::try_join_all;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{sync::watch, task::JoinSet};

/// An object, which is null if it does not exist, and the time at which the watch delivered it.
pub(crate) type Observation = (Arc<Value>, Instant);
type Entries = Mutex<HashMap<String, watch::Sender<Observation>>>;

pub(crate) struct ObjectCache {
    entries: Arc<Entries>,
    _watch: JoinSet<()>,
}

impl ObjectCache {
    pub(crate) async fn of(objects: Objects) -> Result<Self> {
        let (entries, mut history) = (Arc::<Entries>::default(), objects.history().await?);
        let shared = entries.clone();
        let store = move |name: String, object: Value| {
            entry(&shared, &name).send_replace((Arc::new(object), Instant::now()));
        };
        for object in history.latest() {
            store(object.name().to_owned(), object);
        }
        let follow = async move {
            loop {
                for (object, removed) in history.next_changes().await {
                    let name = object.name().to_owned();
                    store(name, if removed { Value::Null } else { object });
                }
            }
        };
        Ok(Self {
            entries,
            _watch: JoinSet::from_iter([follow]),
        })
    }

    /// Waits until the object passes `test`. There is no timeout, because the whole benchmark run
    /// has one.
    pub(crate) async fn until(
        &self,
        name: &str,
        test: impl Fn(&Value) -> bool,
    ) -> Result<Observation> {
        Ok(entry(&self.entries, name)
            .subscribe()
            .wait_for(|(object, _)| test(object))
            .await?
            .clone())
    }

    pub(crate) async fn until_each(
        &self,
        names: &[String],
        test: impl Fn(&Value) -> bool,
    ) -> Result<()> {
        try_join_all(names.iter().map(|name| self.until(name, &test)))
            .await
            .map(drop)
    }
}

fn entry(entries: &Entries, name: &str) -> watch::Sender<Observation> {
    let empty = || watch::Sender::new((Arc::default(), Instant::now()));
    entries
        .lock()
        .entry(name.to_owned())
        .or_insert_with(empty)
        .clone()
}
