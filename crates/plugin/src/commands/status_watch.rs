//! `status --watch`, which prints an object's tree again whenever the tree changes.

use std::{collections::BTreeMap, pin::pin, time::Duration};

use drover_core::text::error_chain;
use futures::{StreamExt, stream};
use kube::{ResourceExt, api::DynamicObject, runtime::watcher::Event};
use tokio::time::{Instant, sleep_until};

use super::status::View;
use crate::{
    cli::Format,
    cluster::Cluster,
    diagnosis::{Evidence, Query},
    error::Error,
    object::Object,
    target::Target,
    terminal,
};

/// How long further changes are collected before the tree is built again.
const BATCHING: Duration = Duration::from_millis(300);
/// How often the Leases and the log are read when nothing changes.
const REFRESH: Duration = Duration::from_secs(10);

/// The objects of one watch.
#[derive(Default)]
struct Store {
    objects: BTreeMap<String, Object>,
    /// The objects of a list that is not complete yet.
    listed: BTreeMap<String, Object>,
    /// Whether the first list has arrived or failed.
    is_answered: bool,
    is_unreadable: bool,
}

impl Store {
    fn apply(&mut self, query: Query, event: Result<Event<DynamicObject>, Error>) {
        let object = |stored| Object::new(query.kind, stored);
        match event {
            Ok(Event::Init) => self.listed.clear(),
            Ok(Event::InitApply(it)) => drop(self.listed.insert(it.name_any(), object(it))),
            Ok(Event::InitDone) => {
                self.objects = std::mem::take(&mut self.listed);
                (self.is_answered, self.is_unreadable) = (true, false);
            }
            Ok(Event::Apply(it)) => drop(self.objects.insert(it.name_any(), object(it))),
            Ok(Event::Delete(it)) => drop(self.objects.remove(&it.name_any())),
            // The kind is not installed, or the watch has fallen behind and starts again.
            Err(error) if matches!(error.code(), Some(404 | 410)) => self.is_answered = true,
            Err(error) => {
                terminal::warn_once(&error_chain(&error));
                self.is_unreadable |= !self.is_answered;
                self.is_answered = true;
            }
        }
    }
}

/// Runs until the object is deleted.
pub(super) async fn run(cluster: &Cluster, target: &Target, view: View) -> Result<(), Error> {
    let mut root = cluster.get(target).await?;
    let queries = Vec::from_iter(Query::descendants(&root).chain(Query::CLUES));
    let mut stores = BTreeMap::from_iter(queries.iter().map(|query| (*query, Store::default())));
    let watch = |query: Query| {
        cluster
            .watch_all(query.kind, query.fields)
            .map(move |event| (query, event))
            .boxed_local()
    };
    let mut changes = stream::select_all(queries.into_iter().map(watch));
    let mut versions = pin!(cluster.watch(target));
    let (mut shown, mut due) = (String::new(), Instant::now() + REFRESH);
    loop {
        tokio::select! {
            biased;
            () = sleep_until(due) => {
                due = Instant::now() + REFRESH;
                if stores.values().all(|store| store.is_answered) {
                    let text = view.render(cluster, &root, &evidence(&root, &stores)).await?;
                    show_if_changed(text, &mut shown, view)?;
                }
                continue;
            }
            Some(version) = versions.next() => match version {
                Ok(Some(version)) if version.uid() == root.uid() => root = version,
                Ok(_) => return Err(Error::Deleted(target.clone())),
                Err(error) if matches!(error.code(), Some(401 | 403 | 404)) => return Err(error),
                Err(error) if error.code() == Some(410) => {}
                Err(error) => terminal::warn_once(&error_chain(&error)),
            },
            Some((query, event)) = changes.next() => stores.entry(query).or_default().apply(query, event),
        }
        due = due.min(Instant::now() + BATCHING);
    }
}

fn evidence(root: &Object, stores: &BTreeMap<Query, Store>) -> Evidence {
    Evidence {
        objects: stores
            .values()
            .flat_map(|store| store.objects.values().cloned())
            .collect(),
        is_partial: Query::descendants(root)
            .any(|query| stores.get(&query).is_some_and(|it| it.is_unreadable)),
    }
}

/// Replaces the text on a terminal, and appends it anywhere else.
fn show_if_changed(text: String, shown: &mut String, view: View) -> Result<(), Error> {
    if text == *shown {
        return Ok(());
    }
    let separator = match view.output {
        Some(Format::Yaml) => "---\n",
        Some(Format::Json) => "",
        None if terminal::clear_screen() || shown.is_empty() => "",
        None => "\n",
    };
    *shown = text;
    terminal::print(&format!("{separator}{shown}"))
}
