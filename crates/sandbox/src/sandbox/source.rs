//! A sandbox's pods, as far as a snapshot may read them.

use std::sync::Arc;

use drover_core::{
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
    pub(crate) containers: Vec<String>,
}

impl Source {
    pub(super) fn of(observed: &Observed) -> Self {
        let is_usable = |member: &&Member| {
            member.pod.status.phase == Phase::Running
                && !member.pod.is_terminating()
                && !tasks::is_leaving(observed, member)
        };
        let pod = |member: &Member| {
            let template = member
                .grant
                .is_none()
                .then(|| blueprint::pod(&observed.sandbox.spec, member.index).ok())
                .flatten();
            let is_own = |name: &String| {
                template
                    .as_ref()
                    .is_none_or(|template| template.containers.iter().any(|own| text(own, "name") == name))
            };
            SourcePod {
                view: member.pod.clone(),
                pool_pod: member.grant.as_ref().map(|(pod, _)| pod.clone()),
                containers: member
                    .pod
                    .spec
                    .containers
                    .iter()
                    .map(|container| container.name.clone())
                    .filter(is_own)
                    .collect(),
            }
        };
        let pods =
            (!observed.is_undecided()).then(|| observed.pods.iter().filter(is_usable).map(pod).collect());
        Self { sandbox: observed.sandbox.clone(), pods }
    }
}
