//! Lowers the requests of an idle sandbox's containers in place, and raises them again.
//!
//! A pod's [original requests](crate::model::original_requests) are stored on it before the first resize, and are
//! removed after the last.

use std::collections::BTreeMap;

use drover_api::sandbox::IdleRequests;
use drover_core::{
    conditions::{self, Cause},
    meta::MetaExt,
    quantity,
};
use drover_runtime::{Failure, Write, json::items, spec::invalid};
use serde_json::{Value, json};

use crate::{
    model::original_requests::{ANNOTATION, Requests},
    reasons,
    sandbox::{assessment::Assessment, pods::SandboxPod},
};

/// The quantity of each resource.
type Amounts = BTreeMap<String, String>;

#[derive(Default)]
pub(in crate::sandbox) struct Shrinking<'a> {
    pub(in crate::sandbox) writes: Vec<Write>,
    /// The cause of the condition `Shrunk`.
    pub(in crate::sandbox) shrunk: Option<Cause>,
    /// Why the requests are not lowered. The sandbox works all the same.
    pub(in crate::sandbox) problem: Option<Cause>,
    /// The failures that are only such a problem.
    pub(in crate::sandbox) failures: Vec<&'a Failure>,
    /// Why a pod has not got its requests back yet.
    pub(in crate::sandbox) pending_growth: Option<Cause>,
}

impl<'a> Shrinking<'a> {
    pub(in crate::sandbox) fn of(assessed: &Assessment<'_>, failures: &'a [Failure]) -> Self {
        let (sandbox, mut shrinking) = (&assessed.sandbox, Self::default());
        if !sandbox.wants_pods() {
            return shrinking;
        }
        if assessed.idleness.is_unknown {
            shrinking.shrunk = sandbox.condition(reasons::SHRUNK);
            shrinking.problem = sandbox.condition(reasons::SHRINK_FAILED);
            return shrinking;
        }
        let policy = sandbox
            .spec
            .idle_policy
            .as_ref()
            .and_then(|it| it.shrink.as_ref());
        let target = policy
            .map(|it| amounts(&it.requests))
            .transpose()
            .unwrap_or_else(|cause| {
                shrinking.problem = Some(cause);
                None
            });
        let target = target.filter(|_| assessed.idleness.should_shrink);
        for pod in assessed
            .live_pods()
            .filter(|pod| !pod.is_finished() && !assessed.is_unwanted(pod))
        {
            match &target {
                Some(target) => shrinking.lower(pod, target, failures),
                None => shrinking.raise(pod, policy.is_some()),
            }
        }
        shrinking
    }

    fn lower(&mut self, pod: &SandboxPod, target: &Amounts, failures: &'a [Failure]) {
        let write = match pod.json_annotation::<Requests>(ANNOTATION) {
            None => {
                let targets: Requests = pod
                    .spec
                    .containers
                    .iter()
                    .map(|it| (it.name.clone(), target.clone()))
                    .collect();
                let patch =
                    json!({"metadata": {"annotations": {ANNOTATION: json!(targets).to_string()}}});
                Some(
                    pod.filled(pod.patch(patch), choose_originals)
                        .tagged("shrink"),
                )
            }
            Some(originals) if originals.is_empty() => {
                let message = format!(
                    "pod {} has no request that can be lowered in place: each is already low or needs a restart, or the pod's QoS class is Guaranteed",
                    pod.name()
                );
                self.problem
                    .get_or_insert(Cause::new(reasons::SHRINK_FAILED, message));
                return;
            }
            Some(mut requests) => {
                for (resource, amount) in requests.values_mut().flatten() {
                    let is_lower =
                        |lower: &&String| quantity::nanos(lower) < quantity::nanos(amount);
                    if let Some(lower) = target.get(resource).filter(is_lower) {
                        amount.clone_from(lower);
                    }
                }
                resize(pod, &requests).map(|write| write.tagged("shrink"))
            }
        };
        let Some(write) = write else {
            self.shrunk = Some(Cause::new(
                reasons::IDLE,
                "the requests are lowered until the next activity",
            ));
            return;
        };
        if let Some(failure) = write.failure(failures) {
            self.problem
                .get_or_insert(Cause::new(reasons::SHRINK_FAILED, &failure.cause.message));
            self.failures.push(failure);
        }
        self.writes.push(write);
    }

    fn raise(&mut self, pod: &SandboxPod, has_policy: bool) {
        if pod.annotation(ANNOTATION).is_some() {
            let originals = pod.json_annotation(ANNOTATION).unwrap_or_default();
            let forget = || pod.patch(json!({"metadata": {"annotations": {ANNOTATION: null}}}));
            self.writes.push(
                resize(pod, &originals)
                    .unwrap_or_else(forget)
                    .tagged("grow"),
            );
        }
        if has_policy
            && let Some(pending) = conditions::find_true(&pod.status.conditions, "PodResizePending")
        {
            let message = format!(
                "pod {} runs with lowered requests until its node has room: {}",
                pod.name(),
                pending.message
            );
            self.pending_growth
                .get_or_insert(Cause::new(reasons::RESIZE_PENDING, message));
        }
    }
}

fn amounts(requests: &IdleRequests) -> Result<Amounts, Cause> {
    let mut amounts = Amounts::new();
    for (resource, amount) in [("cpu", &requests.cpu), ("memory", &requests.memory)] {
        let Some(amount) = amount else { continue };
        if quantity::nanos(&amount.0).is_none_or(|nanos| nanos <= 0) {
            let field = format!("spec.idlePolicy.shrink.requests.{resource}");
            return Err(invalid(
                &field,
                "must be a quantity above 0, such as 10m or 64Mi",
            ));
        }
        amounts.insert(resource.into(), amount.0.clone());
    }
    Ok(amounts)
}

/// The write that gives the containers of `pod` these requests, or `None` if they have them.
fn resize(pod: &SandboxPod, requests: &Requests) -> Option<Write> {
    let differs = |(name, amounts): &(&String, &Amounts)| {
        let container = pod.spec.containers.iter().find(|it| it.name == **name);
        container.is_some_and(|container| {
            let current = container
                .resources
                .as_deref()
                .cloned()
                .unwrap_or_default()
                .requests;
            let of = |resource: &str| {
                if resource == "cpu" {
                    current.cpu
                } else {
                    current.memory
                }
            };
            amounts
                .iter()
                .any(|(resource, amount)| quantity::nanos(amount) != Some(of(resource)))
        })
    };
    let changed = requests.iter().filter(differs);
    let containers = Vec::from_iter(
        changed.map(|(name, amounts)| json!({"name": name, "resources": {"requests": amounts}})),
    );
    (!containers.is_empty()).then(|| pod.resize(json!({"spec": {"containers": containers}})))
}

/// Replaces the targets in the annotation of `patch` with the requests of `pod` that can be lowered to them. A resize
/// cannot change the QoS class, and one that restarts a container would lose its files.
fn choose_originals(patch: &mut Value, pod: Value) {
    let annotation = &mut patch["metadata"]["annotations"][ANNOTATION];
    let targets: Requests =
        serde_json::from_str(annotation.as_str().unwrap_or_default()).unwrap_or_default();
    let mut originals = Requests::new();
    for container in
        items(&pod["spec"]["containers"]).filter(|_| pod["status"]["qosClass"] != "Guaranteed")
    {
        let name = container["name"].as_str().unwrap_or_default();
        for (resource, target) in targets.get(name).into_iter().flatten() {
            let restarts = items(&container["resizePolicy"]).any(|it| {
                it["resourceName"] == *resource && it["restartPolicy"] == "RestartContainer"
            });
            if let Some(request) = container["resources"]["requests"][resource].as_str()
                && (!restarts && quantity::nanos(request) > quantity::nanos(target))
            {
                originals
                    .entry(name.into())
                    .or_default()
                    .insert(resource.clone(), request.into());
            }
        }
    }
    *annotation = json!(originals).to_string().into();
}
