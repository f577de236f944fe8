//! Sends the writes of one pass.

use std::{
    any::TypeId,
    borrow::Cow,
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use drover_core::{conditions::Cause, status::is_object_missing, text::error_chain};
use futures::future::join_all;
use parking_lot::RwLock;
use serde_json::Value;
use tracing::debug;

use super::events::Severity;
use crate::{
    Failure, FieldValidation, Key, Refusal, Write,
    cache::{Live, Writable},
    error::status_code,
    failure::UNKNOWN_FIELD,
    plan::{Group, WRITES_PER_PASS},
    write::{Guard, Target},
};

/// Enough for the longest chain of dependent steps, with conflicts on the way.
const ROUNDS_PER_PASS: usize = 12;
/// Where doubling stops. HTTP/1.1 needs a connection for each request in flight.
const LARGEST_BATCH: usize = 16;

/// The process's caches, by the type of their view.
pub(crate) type Caches = Arc<RwLock<HashMap<TypeId, Arc<dyn Writable>>>>;

pub(super) struct Actor<'a> {
    caches: &'a Caches,
    object: &'a Key,
    doubts: &'a mut Vec<Target>,
    /// The last write to each object.
    sent: HashMap<Target, Sent>,
    writes: usize,
    rounds: usize,
    failures: Vec<Failure>,
}

struct Sent {
    write: Write,
    /// What to report if it is planned again.
    failure: Failure,
    /// Its outcome would be the same with another body, such as one with a later time in it.
    is_conclusive: bool,
    was_accepted: bool,
}

impl Sent {
    fn is_repeated_by(&self, write: &Write) -> bool {
        self.write == *write || (self.is_conclusive && self.write.attempts_the_same_as(write))
    }
}

enum Reply {
    /// With a warning about the fields that the API server has dropped, if the write asks for one.
    Done(Option<Cause>),
    /// The cache was behind, and has been brought up to date.
    Stale(Failure),
    Refused(Failure),
    /// The write may have been applied.
    Unknown(Failure),
}

impl<'a> Actor<'a> {
    pub(super) fn new(caches: &'a Caches, object: &'a Key, doubts: &'a mut Vec<Target>) -> Self {
        Self {
            caches,
            object,
            doubts,
            sent: HashMap::new(),
            writes: 0,
            rounds: 0,
            failures: Vec::new(),
        }
    }

    pub(super) async fn resolve_doubts(&mut self) -> kube::Result<()> {
        while let Some(target) = self.doubts.last() {
            self.refresh(target).await?;
            self.doubts.pop();
        }
        Ok(())
    }

    pub(super) fn must_stop(&self) -> bool {
        !self.failures.is_empty()
            || self.writes >= WRITES_PER_PASS
            || self.rounds >= ROUNDS_PER_PASS
    }

    pub(super) fn into_failures(self) -> Vec<Failure> {
        self.failures
    }

    /// Sends each group in batches that double in size, and returns the events of what succeeded.
    /// Beyond the usual share, it goes on only while the spec `still_holds`.
    pub(super) async fn act(
        &mut self,
        groups: Vec<Group>,
        still_holds: impl Fn() -> bool,
    ) -> Vec<(Severity, Cause)> {
        self.rounds += 1;
        let mut announcements = Vec::new();
        let (mut groups, mut renaming) = (VecDeque::from(groups), None);
        while let Some(Group { mut writes, alike }) = groups.pop_front() {
            let mut size = 1;
            while !writes.is_empty() {
                let batch: Vec<_> = writes.drain(..size.min(writes.len())).collect();
                let replies = join_all(batch.iter().map(|write| self.send(write))).await;
                self.writes += batch.len();
                for (write, reply) in batch.into_iter().zip(replies) {
                    match reply {
                        Reply::Done(warning) => {
                            let warning = warning.map(|warning| (Severity::Warning, warning));
                            announcements
                                .extend(warning.filter(|warning| !announcements.contains(warning)));
                            announcements.extend(write.announcement.clone());
                            let failure = Failure::new(
                                &write,
                                "the write had no lasting effect",
                                Refusal::Transient,
                            );
                            self.sent.insert(
                                write.target.clone(),
                                Sent {
                                    write,
                                    failure,
                                    is_conclusive: true,
                                    was_accepted: true,
                                },
                            );
                        }
                        Reply::Stale(failure) => {
                            let is_conclusive = failure.refusal == Refusal::NameTaken;
                            self.sent.insert(
                                write.target.clone(),
                                Sent {
                                    write,
                                    failure,
                                    is_conclusive,
                                    was_accepted: false,
                                },
                            );
                        }
                        Reply::Refused(failure)
                            if failure.refusal == Refusal::NameTaken
                                && write.renaming.is_some() =>
                        {
                            renaming = write.renaming;
                        }
                        Reply::Refused(failure) => {
                            // One object's fault does not speak for the others.
                            if alike && !self.sent.contains_key(&write.target) {
                                writes.clear();
                            }
                            let had_no_effect =
                                (self.sent.get(&write.target)).is_some_and(|sent| {
                                    sent.was_accepted && sent.is_repeated_by(&write)
                                });
                            let fallback = match had_no_effect {
                                true => write.no_effect_fallback.map(|fallback| *fallback),
                                false => fallback(write, &failure),
                            };
                            match fallback {
                                Some(fallback) => groups.push_front(Group {
                                    writes: vec![fallback],
                                    alike: false,
                                }),
                                None => self.failures.push(failure),
                            }
                        }
                        Reply::Unknown(failure) => {
                            self.doubts.push(write.target);
                            self.failures.push(failure);
                        }
                    }
                }
                // The API server is in trouble, and what was decided may no longer hold.
                if !self.doubts.is_empty() {
                    return announcements;
                }
                if self.writes >= WRITES_PER_PASS && !still_holds() {
                    return announcements;
                }
                // The rest of the plan has names that no longer hold.
                if let Some(renaming) = renaming.take() {
                    groups = [Group {
                        writes: vec![*renaming],
                        alike: false,
                    }]
                    .into();
                    break;
                }
                size = (size * 2).min(LARGEST_BATCH);
            }
        }
        announcements
    }

    async fn send(&self, write: &Write) -> Reply {
        // The same write on a cache that has seen its outcome would have the same outcome, for ever.
        if let Some(sent) = self
            .sent
            .get(&write.target)
            .filter(|sent| sent.is_repeated_by(write))
        {
            return Reply::Refused(sent.failure.clone());
        }
        let write = &*match self.pass_guards(write).await {
            Ok(write) => write,
            Err(reply) => return reply,
        };
        let (mut result, mut warning) = (self.request(write).await, None);
        if write.field_validation == FieldValidation::Warn
            && let Some(fields) = result.as_ref().err().and_then(unknown_fields)
        {
            let message = format!(
                "the {} template has fields that are ignored: {fields}",
                write.target.kind
            );
            warning = Some(Cause::new(UNKNOWN_FIELD, message));
            result = self
                .request(&write.clone().validating_fields(FieldValidation::Ignore))
                .await;
        }
        match result {
            Ok(_) => {
                debug!(%write, "sent");
                Reply::Done(warning)
            }
            Err(error) => self.failed(write, &error).await,
        }
    }

    async fn failed(&self, write: &Write, error: &kube::Error) -> Reply {
        let failed = failure(write, error);
        debug!(error = failed.cause.message, "not sent");
        match (status_code(error), failed.refusal) {
            (Some(404), Refusal::Forbidden) if write.subresource.is_some() => {
                Reply::Refused(failed)
            }
            (Some(404 | 409), _) => match self.refresh(&write.target).await {
                Ok(_) => Reply::Stale(failed),
                Err(error) => Reply::Unknown(Failure::new(
                    write,
                    &error_chain(&error),
                    Refusal::Transient,
                )),
            },
            (_, Refusal::Transient) => Reply::Unknown(failed),
            _ => Reply::Refused(failed),
        }
    }

    /// The write to send, or why none is.
    async fn pass_guards<'w>(&self, write: &'w Write) -> Result<Cow<'w, Write>, Reply> {
        let transient = |answer: &str| Failure::new(write, answer, Refusal::Transient);
        let read = async |target: &Target, uid: &str| match self.refresh(target).await {
            Ok(live) => Ok(live.filter(|live| live.uid == uid)),
            Err(error) => Err(Reply::Refused(transient(&error_chain(&error)))),
        };
        let mut passed = Cow::Borrowed(write);
        for guard in &write.guards {
            match guard {
                Guard::Trial(trial) => {
                    let Err(error) = self.request(trial).await else {
                        continue;
                    };
                    let failure = failure(trial, &error);
                    // The object's predecessors may be what fills the quota.
                    if failure.refusal != Refusal::NameTaken && !is_over_quota(&failure) {
                        return Err(match self.failed(trial, &error).await {
                            Reply::Unknown(failure) => Reply::Refused(failure),
                            reply => reply,
                        });
                    }
                }
                Guard::DryRuns(trials, fill) => {
                    let mut objects = Vec::new();
                    for trial in trials {
                        objects.push(
                            match self
                                .request(trial)
                                .await
                                .map_err(|error| failure(trial, &error))
                            {
                                Ok(json) => serde_json::from_str(&json).unwrap_or_default(),
                                Err(failure)
                                    if matches!(
                                        failure.refusal,
                                        Refusal::Transient | Refusal::Unauthorized
                                    ) =>
                                {
                                    return Err(Reply::Refused(failure));
                                }
                                Err(_) => Value::Null,
                            },
                        );
                    }
                    fill.0(&mut passed.to_mut().body, objects.into());
                }
                Guard::Gone(target, uid) => {
                    if read(target, uid).await?.is_some() {
                        return Err(Reply::Stale(transient(&format!(
                            "{} still exists",
                            target.name
                        ))));
                    }
                }
                Guard::Alive(target, uid) => {
                    if read(target, uid)
                        .await?
                        .is_none_or(|live| live.is_terminating)
                    {
                        return Err(Reply::Stale(transient(&format!(
                            "{} is being deleted",
                            target.name
                        ))));
                    }
                }
                Guard::Source(target, uid, fill) => {
                    let source = read(target, uid)
                        .await?
                        .and_then(|live| serde_json::from_str(&live.json).ok());
                    let source = source.ok_or_else(|| {
                        Reply::Stale(transient(&format!("{} is gone", target.name)))
                    })?;
                    fill.0(&mut passed.to_mut().body, source);
                }
            }
        }
        Ok(passed)
    }

    async fn request(&self, write: &Write) -> kube::Result<String> {
        self.cache(&write.target)?
            .send(&write.target.key(self.object), write)
            .await
    }

    async fn refresh(&self, target: &Target) -> kube::Result<Option<Live>> {
        self.cache(target)?.refresh(&target.key(self.object)).await
    }

    fn cache(&self, target: &Target) -> kube::Result<Arc<dyn Writable>> {
        let unwatched = || {
            kube::Error::Service(format!("the controller does not watch {}", target.kind).into())
        };
        self.caches
            .read()
            .get(&target.view)
            .cloned()
            .ok_or_else(unwatched)
    }
}

fn is_over_quota(failure: &Failure) -> bool {
    failure.refusal == Refusal::Forbidden && failure.cause.message.contains("exceeded quota")
}

/// The part of a refusal by strict field validation that names the fields.
fn unknown_fields(error: &kube::Error) -> Option<&str> {
    let kube::Error::Api(status) = error else {
        return None;
    };
    status
        .message
        .split_once("strict decoding error: ")
        .map(|(_, fields)| fields)
}

/// What to send in place of `write`, after `failure`.
fn fallback(write: Write, failure: &Failure) -> Option<Write> {
    let is_final = matches!(failure.refusal, Refusal::Invalid | Refusal::Forbidden)
        && !(write.waits_for_quota && is_over_quota(failure));
    let (mut fallback, explain) = *write.fallback.filter(|_| is_final)?;
    explain.0(&mut fallback.body, failure.cause.message.clone().into());
    Some(fallback)
}

fn failure(write: &Write, error: &kube::Error) -> Failure {
    if let Some(fields) = unknown_fields(error) {
        return Failure::of_unknown_fields(write, fields);
    }
    let refusal = match error {
        kube::Error::Api(status) if status.is_already_exists() => Refusal::NameTaken,
        kube::Error::Api(status)
            if status.is_not_found()
                && status
                    .details
                    .as_ref()
                    .is_some_and(|details| details.kind == "namespaces") =>
        {
            Refusal::Forbidden
        }
        // The authorizer's answer. Admission's is a 403 too, and does not name the user.
        kube::Error::Api(status)
            if status.code == 403 && status.message.contains("forbidden: User \"") =>
        {
            Refusal::Unauthorized
        }
        _ => match status_code(error) {
            // This version of Kubernetes has no such subresource.
            Some(404) if write.subresource.is_some() && !is_object_missing(error) => {
                Refusal::Forbidden
            }
            Some(400 | 413 | 422) => Refusal::Invalid,
            Some(401) => Refusal::Unauthorized,
            Some(403 | 405) => Refusal::Forbidden,
            _ => Refusal::Transient,
        },
    };
    Failure::new(write, &error_chain(error), refusal)
}
