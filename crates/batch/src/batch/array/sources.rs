//! Reads the ConfigMaps that hold an array's items, in background tasks.
//!
//! They are not watched, and only a few are in memory at once, since together they can have hundreds of
//! megabytes.

use std::{cell::RefCell, collections::HashMap, ops::Range, sync::Arc};

use drover_api::batch::{ItemFormat, ItemSource, SourceStatus, check_item, item_lines, items_hash};
use drover_core::{conditions::Cause, text::error_chain};
use drover_runtime::{Manager, Task, TaskContext, TaskStatus};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};

use crate::{inputs::Blocked, reasons};

/// The most ConfigMaps of one batch that are in memory.
pub(super) const MAX_LOADED: usize = 4;
/// A client often creates the ConfigMaps just after their batch, so the first retry comes soon.
const RETRY_DELAYS: Range<SignedDuration> =
    SignedDuration::from_secs(1)..SignedDuration::from_secs(10);

pub(in crate::batch) type SourceReads = HashMap<ItemSource, TaskStatus<SourceReader>>;

/// The items of one source.
#[derive(Debug, PartialEq)]
pub(in crate::batch) struct Lines {
    text: String,
    /// The position of each item in `text`.
    items: Vec<Range<u32>>,
    hash: String,
}

impl Lines {
    /// Fails with the fault of the first line that cannot be an item.
    fn parse(text: String, format: Option<ItemFormat>) -> Result<Self, String> {
        let mut items = Vec::new();
        for (number, line) in item_lines(&text) {
            check_item(line, format).map_err(|fault| format!("line {number} {fault}"))?;
            let start = (line.as_ptr().addr() - text.as_ptr().addr()) as u32;
            items.push(start..start + line.len() as u32);
        }
        let hash = items_hash(&text);
        Ok(Self { text, items, hash })
    }

    pub(super) fn item(&self, index: usize) -> Option<&str> {
        let range = self.items.get(index)?;
        self.text.get(range.start as usize..range.end as usize)
    }

    pub(super) fn status(&self) -> SourceStatus {
        SourceStatus {
            items: drover_runtime::spec::count_i32(0..self.items.len()),
            hash: self.hash.clone(),
        }
    }

    pub(super) fn is_described_by(&self, status: &SourceStatus) -> bool {
        self.hash == status.hash
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(in crate::batch) struct SourceRead {
    lines: Result<Arc<Lines>, Cause>,
    time: Timestamp,
}

/// Reads one source. A new input, which is the time of the request, makes it read again.
pub(in crate::batch) struct SourceReader {
    client: Client,
    clock: Box<dyn Fn() -> Timestamp + Send + Sync>,
}

impl SourceReader {
    pub(in crate::batch) fn new(manager: &Manager) -> Self {
        Self {
            client: manager.client(),
            clock: Box::new(manager.clock()),
        }
    }

    async fn read(&self, namespace: &str, source: &ItemSource) -> Result<Lines, Cause> {
        let (name, key) = (&source.config_map, &source.key);
        let invalid =
            |fault: String| Cause::new(reasons::INVALID_ITEMS, format!("ConfigMap {name} {fault}"));
        let api = Api::<ConfigMap>::namespaced(self.client.clone(), namespace);
        let config_map = api.get_opt(name).await.map_err(|error| {
            Cause::new(
                reasons::FAILED_READ,
                format!("cannot read the ConfigMap {name}: {}", error_chain(&error)),
            )
        })?;
        let config_map = config_map.ok_or_else(|| {
            Cause::new(
                reasons::ITEMS_NOT_FOUND,
                format!("there is no ConfigMap {name}"),
            )
        })?;
        if config_map.immutable != Some(true) {
            return Err(invalid(
                "must have immutable: true, so that each index keeps its item".into(),
            ));
        }
        let text = config_map.data.unwrap_or_default().remove(key);
        let text = text.ok_or_else(|| invalid(format!("has no key {key:?} with UTF-8 text")))?;
        Lines::parse(text, source.format).map_err(|fault| invalid(format!("key {key:?}: {fault}")))
    }
}

impl Task for SourceReader {
    type Id = ItemSource;
    type Input = Timestamp;
    type Output = SourceRead;

    async fn run(&self, context: &TaskContext<Self>) {
        context.input();
        let lines = self.read(context.object().namespace(), context.id()).await;
        context.report(SourceRead {
            lines: lines.map(Arc::new),
            time: (self.clock)(),
        });
    }
}

/// Answers one decision from the reads that have ended, and records which sources it needs.
pub(in crate::batch) struct Sources<'a> {
    reads: &'a SourceReads,
    now: Timestamp,
    retry_delay: SignedDuration,
    /// The needed sources, and whether each has to be read again.
    used: RefCell<Vec<(&'a ItemSource, bool)>>,
}

impl<'a> Sources<'a> {
    /// The retries slow down with the `age` of the batch.
    pub(in crate::batch) fn new(
        reads: &'a SourceReads,
        age: SignedDuration,
        now: Timestamp,
    ) -> Self {
        Self {
            reads,
            now,
            retry_delay: (age / 10).clamp(RETRY_DELAYS.start, RETRY_DELAYS.end),
            used: RefCell::default(),
        }
    }

    /// The items of `source`, which must be those that `expected` describes.
    pub(super) fn get(
        &self,
        source: &'a ItemSource,
        expected: Option<&SourceStatus>,
    ) -> Result<&'a Lines, Blocked> {
        let read = self.reads.get(source).and_then(|task| task.output.as_ref());
        let lines = match read.map(|read| &read.lines) {
            None => Err(Blocked::Reading),
            Some(Err(cause)) => Err(Blocked::Waiting(cause.clone())),
            Some(Ok(lines)) if expected.is_some_and(|status| !lines.is_described_by(status)) => {
                let message = format!(
                    "ConfigMap {} has other items than when the batch began",
                    source.config_map
                );
                Err(Blocked::waiting(reasons::INVALID_ITEMS, message))
            }
            Some(Ok(lines)) => Ok(&**lines),
        };
        let mut used = self.used.borrow_mut();
        if !used.iter().any(|(known, _)| *known == source) {
            used.push((source, matches!(lines, Err(Blocked::Waiting(_)))));
        }
        lines
    }

    /// The tasks that the plan must declare, and when a failed read is next repeated. While the batch
    /// `is_unfinished`, sources that are not needed now stay in memory as far as there is room.
    pub(in crate::batch) fn into_tasks(
        self,
        is_unfinished: bool,
    ) -> (HashMap<ItemSource, Timestamp>, Option<Timestamp>) {
        let (mut tasks, mut retries) = (HashMap::new(), Vec::new());
        for (source, has_failed) in self.used.take().into_iter().take(MAX_LOADED) {
            let task = self.reads.get(source);
            let ended = task
                .filter(|task| has_failed && !task.is_running)
                .and_then(|task| task.output.as_ref());
            let retry_at = ended.and_then(|read| read.time.checked_add(self.retry_delay).ok());
            let is_due = retry_at.is_some_and(|time| time <= self.now);
            retries.extend(retry_at.filter(|_| !is_due));
            tasks.insert(
                source.clone(),
                task.filter(|_| !is_due).map_or(self.now, |task| task.input),
            );
        }
        let mut others: Vec<_> = self.reads.iter().filter(|_| is_unfinished).collect();
        others.sort_by_key(|(_, task)| std::cmp::Reverse(task.input));
        for (source, task) in others {
            if tasks.len() < MAX_LOADED {
                tasks.entry(source.clone()).or_insert(task.input);
            }
        }
        (tasks, retries.into_iter().min())
    }
}
