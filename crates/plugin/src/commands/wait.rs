//! The `wait` command, which watches an object until it is done or has failed. [`report::outcome`]
//! defines those two states.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use drover_core::text::error_chain;
use futures::StreamExt;
use indicatif::{ProgressBar, ProgressStyle};

use crate::{
    cli::Format,
    cluster::{Cluster, with_timeout},
    diagnosis,
    error::Error,
    kind::Kind,
    object::Object,
    rate::Rate,
    report::{self, ChildIndex, Progress, TreeNode, WaitResult},
    target::Target,
    terminal,
};

/// The timeout for finding the root cause before exiting. After it, the object's own message is
/// used.
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(5);

/// How long an object stays unchanged before its pods and events are read for a cause.
const QUIET_PERIOD: Duration = Duration::from_secs(15);
/// How often the pods are read while they contradict the status.
const CONTRADICTION_PERIOD: Duration = Duration::from_secs(2);

/// The state that ends a wait with a success.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Until {
    Done,
    /// All jobs of a batch, or all tasks of a sandbox, have finished, whatever their results.
    Finished,
}

pub(super) async fn run(
    cluster: &Cluster,
    target: &Target,
    until: Until,
    timeout: Duration,
    output: Option<Format>,
) -> Result<(), Error> {
    let (outcome, node) = wait(cluster, target, until, timeout).await?;
    let printed = match output {
        Some(format) => terminal::print_as(format, &node),
        None if outcome == Some(WaitResult::Done) => terminal::print(&format!(
            "{target} is done: {}\n",
            terminal::sanitize(&summary(&node))
        )),
        None => Ok(()),
    };
    into_result(target, timeout, outcome, &node).and(printed)
}

/// Like [`run`], but prints only the progress.
pub(super) async fn until_done(
    cluster: &Cluster,
    target: &Target,
    timeout: Duration,
) -> Result<(), Error> {
    let (outcome, node) = wait(cluster, target, Until::Done, timeout).await?;
    into_result(target, timeout, outcome, &node)
}

fn into_result(
    target: &Target,
    timeout: Duration,
    outcome: Option<WaitResult>,
    node: &TreeNode,
) -> Result<(), Error> {
    let target = target.clone();
    match outcome {
        Some(WaitResult::Done) => Ok(()),
        Some(WaitResult::Failed) => Err(Error::Failed {
            target,
            cause: node.explanation().into(),
        }),
        None => Err(Error::TimedOut {
            target,
            timeout,
            cause: summary(node),
        }),
    }
}

/// Returns the result of the wait, or `None` after the timeout, and the object's last state.
async fn wait(
    cluster: &Cluster,
    target: &Target,
    until: Until,
    timeout: Duration,
) -> Result<(Option<WaitResult>, TreeNode), Error> {
    let mut latest = None;
    let mut display = ProgressDisplay::new();
    let outcome = with_timeout(
        timeout,
        watch_until_done(cluster, target, until, &mut latest, &mut display),
    )
    .await;
    display.bar.finish_and_clear();
    let (outcome, Some(object)) = (outcome.transpose()?, latest) else {
        let cause = "the API server has not answered".into();
        return Err(Error::TimedOut {
            target: target.clone(),
            timeout,
            cause,
        });
    };
    let mut node = TreeNode::of(&object, &ChildIndex::default());
    if outcome != Some(WaitResult::Done) {
        node = diagnose(cluster, &object).await.unwrap_or(node);
    }
    node.children.clear();
    Ok((outcome, node))
}

async fn diagnose(cluster: &Cluster, object: &Object) -> Option<TreeNode> {
    with_timeout(DIAGNOSIS_TIMEOUT, diagnosis::tree(cluster, object)).await
}

/// Watches the object and keeps `latest` up to date, until the object is done or has failed.
async fn watch_until_done(
    cluster: &Cluster,
    target: &Target,
    until: Until,
    latest: &mut Option<Object>,
    display: &mut ProgressDisplay,
) -> Result<WaitResult, Error> {
    let object = latest.insert(cluster.get(target).await?);
    let mut versions = pin!(cluster.watch(target));
    let mut is_quiet = false;
    loop {
        if until == Until::Finished && report::has_finished(object) {
            return Ok(WaitResult::Done);
        }
        let (tree, period) = match report::outcome(object) {
            Some(WaitResult::Done) if report::pods_counted_as_ready(object) > 0 => {
                let tree = diagnosis::tree(cluster, object).await;
                if !tree.is_contradicted() {
                    return Ok(WaitResult::Done);
                }
                (Some(tree), CONTRADICTION_PERIOD)
            }
            Some(outcome) => return Ok(outcome),
            None if is_quiet => (diagnose(cluster, object).await, QUIET_PERIOD),
            None => (None, QUIET_PERIOD),
        };
        display.show(&tree.unwrap_or_else(|| TreeNode::of(object, &ChildIndex::default())));
        let next = with_timeout(period, versions.next()).await;
        is_quiet = next.is_none();
        let Some(next) = next else { continue };
        match next {
            Some(Ok(Some(version))) if version.uid() == object.uid() => {
                *object = version;
                display.last_error = None;
            }
            Some(Err(error)) if matches!(error.code(), Some(401 | 403 | 404)) => return Err(error),
            // The server closes a watch that has fallen behind, and the stream starts a new one.
            Some(Err(error)) if error.code() == Some(410) => {}
            Some(Err(error)) => display.warn_once(error_chain(&error)),
            Some(Ok(_)) | None => return Err(Error::Deleted(object.target())),
        }
    }
}

/// Returns the progress, the cause, and whether a controller is missing. The progress is omitted if the cause already starts with the
/// same count.
fn summary(node: &TreeNode) -> String {
    let message = node.explanation();
    let is_in_message = |progress: &Progress| {
        [
            progress.to_string(),
            format!("{} of {} ", progress.done, progress.total),
        ]
        .iter()
        .any(|count| message.starts_with(count))
    };
    let progress = node
        .progress
        .filter(|it| !is_in_message(it))
        .map(|it| it.to_string());
    let parts = [
        progress.as_deref(),
        Some(message),
        node.no_controller.as_deref(),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join("; ")
}

/// Shows progress on standard error, as a bar on a terminal and as a line for each change
/// elsewhere.
struct ProgressDisplay {
    bar: ProgressBar,
    last_line: String,
    rate: Rate,
    /// The last watch error that was reported. It is cleared when the watch recovers.
    last_error: Option<String>,
}

impl ProgressDisplay {
    fn new() -> Self {
        let style = ProgressStyle::with_template("[{bar:24}] {elapsed:>3} {wide_msg}");
        let style = style
            .unwrap_or_else(|_| ProgressStyle::default_bar())
            .progress_chars("=> ");
        Self {
            bar: ProgressBar::new(1).with_style(style),
            last_line: String::new(),
            rate: Rate::default(),
            last_error: None,
        }
    }

    fn warn_once(&mut self, error: String) {
        if self.last_error.as_ref() != Some(&error) {
            self.bar
                .suspend(|| terminal::warn(&format!("{error}; trying again")));
        }
        self.last_error = Some(error);
    }

    fn show(&mut self, node: &TreeNode) {
        let line = summary(node);
        let of_batch = node.progress.filter(|_| node.kind == Kind::RadixBatch);
        let with_rate =
            match of_batch.and_then(|progress| self.rate.update(progress, Instant::now())) {
                Some(rate) => format!("{rate}; {line}"),
                None => line.clone(),
            };
        if !self.bar.is_hidden() {
            let (done, total) = node
                .progress
                .map_or((0, 1), |progress| (progress.done, progress.total));
            self.bar.set_length(total);
            self.bar.set_position(done);
            self.bar.set_message(terminal::sanitize(&with_rate));
            self.bar.enable_steady_tick(Duration::from_millis(500));
        } else if line != self.last_line {
            terminal::note(&format!("waiting: {with_rate}"));
        }
        self.last_line = line;
    }
}
