//! Takes one target of an OperationJob a step further.

use drover_core::{
    conditions::{Cause, stored_time},
    meta::MetaExt,
};
use drover_runtime::Write;
use jiff::{SignedDuration, Timestamp};

use super::{marks, observe::Observed};
use crate::{
    api::{OperationProgress, TargetError, TargetStatus, keys},
    model::{pod::Pod, restart::RestartRequest},
    reasons,
};

pub(super) const RESTART: &str = "Restart";
const DEFAULT_DEADLINE_SECONDS: i32 = 3 * 3600;

// The keys of `extraInfo`.
const POD_UID: &str = "PodUID";
const SET_UID: &str = "CollaSetUID";
const INSTANCE_ID: &str = "InstanceID";
const NEW_POD: &str = "NewPod";

pub(super) struct Target<'a> {
    pub(super) observed: &'a Observed,
    /// The stored status, which [`advance`](Self::advance) updates.
    pub(super) status: TargetStatus,
    pub(super) containers: &'a [String],
    pub(super) now: Timestamp,
}

#[expect(
    clippy::large_enum_variant,
    reason = "a value is matched at once, and is never stored"
)]
enum Outcome {
    Waiting(Option<Write>),
    Succeeded,
}

fn not_found(message: String) -> Cause {
    Cause::new(reasons::POD_NOT_FOUND, message)
}

impl<'a> Target<'a> {
    pub(super) fn progress(&self) -> OperationProgress {
        self.status.progress.unwrap_or_default()
    }

    fn info(&self, key: &str) -> Option<&str> {
        self.status.extra_info.get(key).map(String::as_str)
    }

    /// The pod that the target was started for. KusionStack's controller stores no UID.
    fn pod(&self) -> Option<&'a Pod> {
        let pod = self.observed.pod(&self.status.name);
        pod.filter(|pod| self.info(POD_UID).is_none_or(|uid| uid == pod.uid_str()))
    }

    /// The write that removes the job's marks from the pod.
    pub(super) fn release(&self) -> Option<Write> {
        let pod = self
            .pod()
            .filter(|_| self.progress() != OperationProgress::Pending)?;
        marks::release(&self.observed.job, pod)
    }

    /// When the target fails, unless it has finished.
    pub(super) fn deadline(&self) -> Option<Timestamp> {
        let seconds = self
            .observed
            .job
            .spec
            .active_deadline_seconds
            .unwrap_or(DEFAULT_DEADLINE_SECONDS);
        let start = self
            .status
            .start_time
            .as_ref()
            .filter(|_| !self.progress().is_finished())?;
        start
            .0
            .checked_add(SignedDuration::from_secs(seconds.into()))
            .ok()
    }

    /// Updates the status, and returns the next write to the pod.
    pub(super) fn advance(&mut self) -> Option<Write> {
        let outcome = match self.progress() {
            OperationProgress::Pending => self.start(),
            OperationProgress::Processing if self.observed.job.spec.action == RESTART => {
                self.restart()
            }
            OperationProgress::Processing => self.replace(),
            OperationProgress::Succeeded | OperationProgress::Failed => return self.release(),
        };
        let error = match outcome {
            Ok(Outcome::Succeeded) => None,
            Ok(Outcome::Waiting(write)) if self.deadline().is_none_or(|it| self.now < it) => {
                return write;
            }
            Ok(Outcome::Waiting(_)) => Some(Cause::new(
                reasons::DEADLINE_EXCEEDED,
                "activeDeadlineSeconds has passed",
            )),
            Err(cause) => Some(cause),
        };
        self.status.progress = Some(if error.is_some() {
            OperationProgress::Failed
        } else {
            OperationProgress::Succeeded
        });
        self.status.error = error.map(|Cause { reason, message }| TargetError { reason, message });
        self.status.end_time = Some(stored_time(self.now));
        None
    }

    fn start(&mut self) -> Result<Outcome, Cause> {
        let name = &self.status.name;
        let pod = self.pod().filter(|pod| pod.is_active());
        let pod =
            pod.ok_or_else(|| not_found(format!("no CollaSet has a running pod {name:?}")))?;
        let (Some(_), Some(set), Some(id)) = (pod.set_name(), pod.controller(), pod.instance_id)
        else {
            return Err(Cause::new(
                reasons::NOT_IN_COLLASET,
                format!("pod {name} belongs to no CollaSet"),
            ));
        };
        if let Some(unknown) = self.containers.iter().find(|name| !pod.keeps_running(name)) {
            let message = format!("pod {name} has no container or native sidecar {unknown:?}");
            return Err(Cause::new(reasons::CONTAINER_NOT_FOUND, message));
        }
        let info = [
            (POD_UID, pod.uid_str().to_owned()),
            (SET_UID, set.uid.clone()),
            (INSTANCE_ID, id.to_string()),
        ];
        self.status.extra_info = info.map(|(key, value)| (key.to_owned(), value)).into();
        self.status.progress = Some(OperationProgress::Processing);
        self.status.start_time = Some(stored_time(self.now));
        Ok(Outcome::Waiting(None))
    }

    fn replace(&mut self) -> Result<Outcome, Cause> {
        let (observed, stored) = (self.observed, self.info(NEW_POD).map(str::to_owned));
        let lost = || not_found("the pod was deleted before a replacement was available".into());
        let Some(pod) = self.pod() else {
            let new = stored
                .and_then(|name| observed.pod(&name))
                .filter(|new| new.is_active())
                .ok_or_else(lost)?;
            let is_done = new.is_available() && !new.has_label(keys::PAIR_ORIGIN_NAME_LABEL);
            return Ok(if is_done {
                Outcome::Succeeded
            } else {
                Outcome::Waiting(None)
            });
        };
        let pair = pod.controller().zip(pod.label(keys::PAIR_NEW_ID_LABEL));
        let successor = pair.and_then(|(set, id)| observed.pod_of_instance(&set.uid, id));
        self.status
            .extra_info
            .extend(successor.map(|new| (NEW_POD.to_owned(), new.name().to_owned())));
        Ok(Outcome::Waiting(match self.info(NEW_POD) {
            _ if pod.is_active() => marks::request_replacement(&observed.job, pod),
            None => return Err(lost()),
            name => self.release().filter(|_| name == stored.as_deref()),
        }))
    }

    fn restart(&mut self) -> Result<Outcome, Cause> {
        let (observed, job) = (self.observed, &*self.observed.job);
        let is_back = |pod: &Pod| pod.is_available() && pod.progress.is_none();
        let Some(pod) = self.pod().filter(|pod| pod.is_active()) else {
            // The set recreates a pod that it cannot restart in place.
            let instance = self.info(SET_UID).zip(self.info(INSTANCE_ID));
            let Some(new) = instance
                .and_then(|(set, id)| observed.pod_of_instance(set, id))
                .filter(|it| is_back(it))
            else {
                return Ok(Outcome::Waiting(None));
            };
            self.status
                .extra_info
                .insert(NEW_POD.to_owned(), new.name().to_owned());
            return Ok(Outcome::Succeeded);
        };
        Ok(match RestartRequest::of(&pod.view) {
            None => Outcome::Waiting(Some(marks::request_restart(job, pod, self.containers))),
            Some(request)
                if request.job == job.uid_str()
                    && RestartRequest::pending(&pod.view).is_none()
                    && is_back(pod) =>
            {
                Outcome::Succeeded
            }
            Some(_) => Outcome::Waiting(None),
        })
    }
}
