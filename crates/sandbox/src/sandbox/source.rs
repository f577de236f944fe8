//! A sandbox's pods, as far as a snapshot may read them.

use std::sync::Arc;

use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    pod::{Phase, PodView},
};
use drover_runtime::template::{PodTemplate, text};

use super::{
    blueprint,
    observe::{Member, Observed},
    tasks,
};
use crate::{
    api::{BatchSandbox, REVISION_LABEL},
    grant::PoolPod,
    snapshot,
};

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
                containers: containers(&member.pod, template.as_ref()),
                template_volumes: template.as_ref().map(snapshot::empty_dirs),
            }
        };
        let pods =
            (!observed.is_undecided()).then(|| observed.pods.iter().filter(is_usable).map(pod).collect());
        Self { sandbox: observed.sandbox.clone(), pods }
    }
}

/// The template that tells the pod's own containers and volumes from those that admission has added. A
/// pool's template does so only for pods of its present revision.
fn template(observed: &Observed, member: &Member) -> Option<PodTemplate> {
    if member.grant.is_none() {
        return blueprint::pod(&observed.sandbox.spec, member.index).ok();
    }
    let pool = observed.holdings.as_ref()?.pool.as_ref()?;
    let status =
        pool.status.as_ref().filter(|status| status.observed_generation == pool.metadata.generation)?;
    let is_current = member.pod.controller().is_some_and(|owner| owner.uid == pool.id())
        && member.pod.label(REVISION_LABEL) == Some(&status.revision);
    PodTemplate::parse(pool.spec.template.as_ref().filter(|_| is_current)?).ok()
}

fn containers(pod: &PodView, template: Option<&PodTemplate>) -> Result<Vec<String>, Cause> {
    let running: Vec<_> = pod.spec.containers.iter().map(|container| container.name.clone()).collect();
    let Some(template) = template else { return Ok(running) };
    let wanted: Vec<_> = template.containers.iter().map(|container| text(container, "name")).collect();
    let (own, others): (Vec<_>, Vec<_>) = running.into_iter().partition(|name| wanted.contains(&&**name));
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
