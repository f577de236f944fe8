//! A sandbox's pods, as far as a snapshot may read them.

use std::sync::Arc;

use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    pod::{Phase, PodView},
};
use drover_runtime::template::text;

use super::{
    blueprint,
    observe::{Member, Observed},
    tasks,
};
use crate::{api::BatchSandbox, grant::PoolPod};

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
}

impl Source {
    pub(super) fn of(observed: &Observed) -> Self {
        let is_usable = |member: &&Member| {
            member.pod.status.phase == Phase::Running
                && !member.pod.is_terminating()
                && !tasks::is_leaving(observed, member)
        };
        let pod = |member: &Member| SourcePod {
            view: member.pod.clone(),
            pool_pod: member.grant.clone(),
            containers: containers(observed, member),
        };
        let pods =
            (!observed.is_undecided()).then(|| observed.pods.iter().filter(is_usable).map(pod).collect());
        Self { sandbox: observed.sandbox.clone(), pods }
    }
}

fn containers(observed: &Observed, member: &Member) -> Result<Vec<String>, Cause> {
    let running: Vec<_> = member.pod.spec.containers.iter().map(|container| container.name.clone()).collect();
    let Some(Ok(template)) =
        member.grant.is_none().then(|| blueprint::pod(&observed.sandbox.spec, member.index))
    else {
        return Ok(running);
    };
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
