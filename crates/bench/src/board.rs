//! The latest version of each object of a kind. A change wakes only those who wait for that object, so
//! that watching thousands costs the machine little.

use std::{collections::HashMap, sync::Arc, time::Instant};

use anyhow::Result;
use drover_e2e::{Json, Objects};
use futures::future::try_join_all;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{sync::watch, task::JoinSet};

/// An object, which is null while there is none, and when the watch brought it.
pub(crate) type Sight = (Arc<Value>, Instant);
type Slots = Mutex<HashMap<String, watch::Sender<Sight>>>;

pub(crate) struct Board {
    slots: Arc<Slots>,
    _watch: JoinSet<()>,
}

impl Board {
    pub(crate) async fn of(objects: Objects) -> Result<Self> {
        let (slots, mut history) = (Arc::<Slots>::default(), objects.history().await?);
        let posted = slots.clone();
        let post = move |(object, removed): (Value, bool)| {
            let slot = slot(&posted, object.name());
            slot.send_replace((
                Arc::new(if removed { Value::Null } else { object }),
                Instant::now(),
            ));
        };
        history
            .latest()
            .into_iter()
            .for_each(|object| post((object, false)));
        let follow = async move {
            loop {
                history.next_changes().await.into_iter().for_each(&post);
            }
        };
        Ok(Self {
            slots,
            _watch: JoinSet::from_iter([follow]),
        })
    }

    /// It has no time limit: the whole trial has one.
    pub(crate) async fn until(&self, name: &str, test: impl Fn(&Value) -> bool) -> Result<Sight> {
        Ok(slot(&self.slots, name)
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

fn slot(slots: &Slots, name: &str) -> watch::Sender<Sight> {
    let empty = || watch::Sender::new((Arc::default(), Instant::now()));
    slots
        .lock()
        .entry(name.to_owned())
        .or_insert_with(empty)
        .clone()
}
