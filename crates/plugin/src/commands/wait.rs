//! `wait`.

use std::{pin::pin, time::Duration};

use drover_core::text::error_chain;
use futures::StreamExt;
use indicatif::{ProgressBar, ProgressStyle};

use super::status;
use crate::{
    cli::Format,
    cluster::{Cluster, within},
    error::Error,
    object::Object,
    report::{self, Family, Node, Outcome, Progress},
    target::Target,
    terminal,
};

/// How long the search for a cause may delay the end. Without it, the object's own words are used.
const DIAGNOSIS_LIMIT: Duration = Duration::from_secs(5);

pub(super) async fn run(
    cluster: &Cluster,
    target: &Target,
    timeout: Duration,
    output: Option<Format>,
) -> Result<(), Error> {
    let (mut latest, mut meter) = (None, Meter::new());
    let outcome = within(timeout, follow(cluster, target, &mut latest, &mut meter)).await;
    meter.bar.finish_and_clear();
    let timed_out = |cause: &str| Error::TimedOut {
        target: target.clone(),
        timeout,
        cause: cause.to_owned(),
    };
    let (outcome, Some(object)) = (outcome.transpose()?, latest) else {
        return Err(timed_out("the API server has not answered"));
    };

    let mut node = Node::of(&object, &Family::default());
    if outcome != Some(Outcome::Done) {
        node = within(DIAGNOSIS_LIMIT, status::tree(cluster, &object))
            .await
            .unwrap_or(node);
    }
    node.children.clear();
    let printed = match output {
        Some(Format::Json) => terminal::print_json(&node),
        None if outcome == Some(Outcome::Done) => terminal::print(&format!(
            "{target} is done: {}\n",
            terminal::inert(&summary(&node))
        )),
        None => Ok(()),
    };
    match outcome {
        Some(Outcome::Done) => printed,
        Some(Outcome::Failed) => Err(Error::Failed {
            target: target.clone(),
            cause: node.explanation().into(),
        }),
        None => Err(timed_out(&summary(&node))),
    }
}

/// Keeps `latest` up to date until there is an outcome.
async fn follow(
    cluster: &Cluster,
    target: &Target,
    latest: &mut Option<Object>,
    meter: &mut Meter,
) -> Result<Outcome, Error> {
    let object = latest.insert(cluster.get(target).await?);
    let mut versions = pin!(cluster.watch(target));
    loop {
        if let Some(outcome) = report::outcome(object) {
            return Ok(outcome);
        }
        meter.show(&Node::of(object, &Family::default()));
        match versions.next().await {
            Some(Ok(Some(version))) if version.uid() == object.uid() => {
                (*object, meter.outage) = (version, None)
            }
            Some(Err(error)) if matches!(error.code(), Some(401 | 403 | 404)) => return Err(error),
            // The server ends a watch that has fallen behind, and the stream starts another.
            Some(Err(error)) if error.code() == Some(410) => {}
            Some(Err(error)) => meter.report(error_chain(&error)),
            Some(Ok(_)) | None => return Err(Error::Deleted(object.target())),
        }
    }
}

/// The progress and the cause. Many causes begin with the same count.
fn summary(node: &Node) -> String {
    let words = node.explanation();
    let is_said = |progress: &Progress| {
        [
            progress.to_string(),
            format!("{} of {} ", progress.done, progress.total),
        ]
        .iter()
        .any(|count| words.starts_with(count))
    };
    node.progress
        .filter(|progress| !is_said(progress))
        .map_or_else(
            || words.to_owned(),
            |progress| format!("{progress}; {words}"),
        )
}

/// Shows progress on standard error: a bar on a terminal, and elsewhere a line for each change.
struct Meter {
    bar: ProgressBar,
    shown: String,
    /// The last error that was reported, until the watch works again.
    outage: Option<String>,
}

impl Meter {
    fn new() -> Self {
        let style = ProgressStyle::with_template("[{bar:24}] {elapsed:>3} {wide_msg}");
        let style = style
            .unwrap_or_else(|_| ProgressStyle::default_bar())
            .progress_chars("=> ");
        Self {
            bar: ProgressBar::new(1).with_style(style),
            shown: String::new(),
            outage: None,
        }
    }

    fn report(&mut self, error: String) {
        if self.outage.as_ref() != Some(&error) {
            self.bar
                .suspend(|| terminal::warn(&format!("{error}; trying again")));
        }
        self.outage = Some(error);
    }

    fn show(&mut self, node: &Node) {
        let line = summary(node);
        if !self.bar.is_hidden() {
            let (done, total) = node
                .progress
                .map_or((0, 1), |progress| (progress.done, progress.total));
            self.bar.set_length(total);
            self.bar.set_position(done);
            self.bar.set_message(terminal::inert(&line));
            self.bar.enable_steady_tick(Duration::from_millis(500));
        } else if line != self.shown {
            terminal::note(&format!("waiting: {line}"));
        }
        self.shown = line;
    }
}
