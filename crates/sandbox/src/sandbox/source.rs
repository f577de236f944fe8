//! A sandbox's pods, as far as a snapshot may read them.

use std::sync::Arc;

use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    pod::{Phase, PodView},
};
use drover_runtime::template::{PodTemplate, text};

use super::{
    blueprint::{self, Processes},
    executors::protection,
    observe::{Member, Observed},
    pause::pool_template,
    tasks,
};
use crate::{api::BatchSandbox, containers, grant::PoolPod, snapshot};

pub(crate) struct Source {
    pub(crate) sandbox: Arc<BatchSandbox>,
    /// The running pods that it has and is keeping, by index. `None` while it is not known which it has.
    pub(crate) pods: Option<Vec<SourcePod>>,
}

pub(crate) struct SourcePod {
    pub(crate) view: Arc<PodView>,
    pub(crate) pool_pod: Option<Arc<PoolPod>>,
    /// Those to save. One that admission has added to the template's is added again at a resume.
    pub(crate) containers: Result<Vec<String>, Cause>,
    /// The `emptyDir` volumes of its template, if that is known.
    pub(crate) template_volumes: Option<Vec<String>>,
}

impl Source {
    pub(super) fn of(observed: &Observed) -> Self {
        let is_usable = |member: &&Member| {
            member.pod.status.phase == Phase::Running
                && !member.pod.is_terminating()
                && !tasks::is_leaving(observed, member)
        };
        let pod = |member: &Member| {
            let template = template(observed, member);
            SourcePod {
                view: member.pod.clone(),
                pool_pod: member.grant.clone(),
                containers: check_executor(observed, member)
                    .and_then(|()| containers(&member.pod, template.as_ref())),
                template_volumes: containers::template_volumes(&member.pod)
                    .or_else(|| template.as_ref().map(snapshot::empty_dirs)),
            }
        };
        let pods = (!observed.is_undecided())
            .then(|| observed.pods.iter().filter(is_usable).map(pod).collect());
        Self {
            sandbox: observed.sandbox.clone(),
            pods,
        }
    }
}

/// An executor that accepts unsigned calls is OpenSandbox's or an old one, and has its task's environment on disk.
/// A pause deletes that task first.
fn check_executor(observed: &Observed, member: &Member) -> Result<(), Cause> {
    let has_environment = || {
        let process =
            Processes::of(&observed.sandbox).and_then(|processes| processes.get(member.index).ok());
        process.is_some_and(|process| !process.env.is_empty())
    };
    if observed.sandbox.is_suspended()
        || !protection::is_open(observed, &member.pod)
        || !has_environment()
    {
        return Ok(());
    }
    let message = format!(
        "the task executor of pod {} accepts unsigned calls, so it may be one that stores its task's environment in \
         the files to be saved; use a current drover-task-executor with its key",
        member.pod.name()
    );
    Err(Cause::new(protection::UNPROTECTED, message))
}

/// For a pod that does not list its template's containers: the template that tells them from those that admission
/// has added. A pool's template does so only for pods of its present revision.
fn template(observed: &Observed, member: &Member) -> Option<PodTemplate> {
    if member.pod.annotation(containers::ANNOTATION).is_some() {
        return None;
    }
    if member.grant.is_none() {
        return blueprint::pod(&observed.sandbox.spec, member.index).ok();
    }
    PodTemplate::parse(pool_template::unchanged(member)?).ok()
}

fn containers(pod: &PodView, template: Option<&PodTemplate>) -> Result<Vec<String>, Cause> {
    let running: Vec<_> = pod
        .spec
        .containers
        .iter()
        .map(|container| container.name.clone())
        .collect();
    let Some(template) = template else {
        return Ok(running);
    };
    let wanted: Vec<_> = template
        .containers
        .iter()
        .map(|container| text(container, "name"))
        .collect();
    let (own, others): (Vec<_>, Vec<_>) = running
        .into_iter()
        .partition(|name| wanted.contains(&&**name));
    match others.first().filter(|_| own.len() < wanted.len()) {
        Some(renamed) => Err(Cause::new(
            "NoContainers",
            format!(
                "the template has changed its containers since, so the files of {renamed:?} would be lost"
            ),
        )),
        None => Ok(own),
    }
}
