//! Keeps a pod in service until its node has the images of the pod's update.
//!
//! A *pull pod* on that node has a container for each new image. The containers have a command that does not exist,
//! so the kubelet pulls the images and runs none of their code. Once the ResourceContext has stored a pod's update,
//! the pod needs its pull pod no more.

use std::{collections::HashMap, sync::Arc};

use drover_core::{
    conditions::{Cause, Readiness},
    meta::MetaExt,
    names::SUFFIX_LENGTH,
    pod::{ContainerStatus, PodView},
};
use drover_runtime::{
    Failure, FailureReason, Verb, Write, names,
    template::{Object, PodTemplate, controlled_by, text},
};
use jiff::{SignedDuration, Timestamp};
use kube::Resource;
use serde_json::{Value, json};

use super::{inputs::Desired, instances::Instance, writes::Writes};
use crate::{
    api::{CollaSet, keys},
    model::{pod::Pod, pod_template::RenderedTemplate, revision::Variant},
    reasons,
};

const DEFAULT_TIMEOUT_SECONDS: i32 = 600;
/// The most pull pods of one set, unless `maxUnavailable` is higher.
const MOST_PULL_PODS: usize = 10;
/// The prefix of the names of a pull pod's containers. Admission may add others.
const CONTAINER_PREFIX: &str = "pull-";
const INVALID_IMAGE_NAME: &str = "InvalidImageName";
const PULL_ERRORS: [&str; 7] = [
    "ErrImageNeverPull",
    "ErrImagePull",
    "ImageInspectError",
    "ImagePullBackOff",
    INVALID_IMAGE_NAME,
    "RegistryUnavailable",
    "SignatureValidationFailed",
];
/// The errors that the kubelet reports only after it has pulled the image.
const ERRORS_AFTER_PULL: [&str; 3] = [
    "CreateContainerConfigError",
    "CreateContainerError",
    "RunContainerError",
];
/// The fields that a pull pod takes from the template, so that it has the same credentials and passes the same
/// policies as the set's pods.
const POD_FIELDS: [&str; 7] = [
    "hostUsers",
    "imagePullSecrets",
    "os",
    "runtimeClassName",
    "securityContext",
    "serviceAccountName",
    "tolerations",
];
const CONTAINER_FIELDS: [&str; 3] = ["image", "imagePullPolicy", "securityContext"];

/// The images that one update brings.
struct Images {
    /// The revision whose template has all of the images. It is empty if a PodDecoration brings one.
    revision: String,
    rendered: Arc<RenderedTemplate>,
    containers: Vec<Object>,
    /// Tells these images apart from those of other updates, in the name of a pull pod.
    key: String,
}

/// A pull pod that some pod waits for, or has to see until its update is stored.
struct Needed {
    name: String,
    node: String,
    images: Arc<Images>,
}

#[derive(Default)]
pub(super) struct PrePulls {
    /// Why a node cannot pull an image of the updated revision.
    pub(super) failure: Option<Readiness>,
    /// Why the API server creates no pull pods. The updates then go on without.
    refusal: Option<String>,
    /// The images of each update, by its old and its new variant.
    images: HashMap<(Variant, Variant), Option<Arc<Images>>>,
    /// In the order of the updates.
    needed: Vec<Needed>,
    /// The outcome for each of the `needed` pull pods, by name.
    waits: HashMap<String, Option<Cause>>,
    skipped: Option<String>,
    next_deadline: Option<Timestamp>,
}

/// Whether `failure` is that of a write to a pull pod. It does not count as a failure of the set.
pub(super) fn is_for_pull_pod(set: &CollaSet, failure: &Failure) -> bool {
    let suffix = failure
        .name
        .get(failure.name.len().saturating_sub(SUFFIX_LENGTH)..);
    failure.kind == PodView::kind(&()) && suffix.is_some_and(|it| failure.name == pod_name(set, it))
}

fn pod_name(set: &CollaSet, suffix: &str) -> String {
    names::join(set.name(), &format!("pull-{suffix}"))
}

fn is_enabled(desired: &Desired<'_>) -> bool {
    let enabled = desired.inputs.set.spec.update_strategy.pre_pull.enabled;
    enabled.unwrap_or(desired.inputs.observed.options.pre_pull)
}

/// A failed pull of the updated revision is kept until it succeeds, even if no pod on its node waits any more.
/// Otherwise the successor of a lost pod would get the image.
fn failure_of_rollout(pull_pod: &PodView, desired: &Desired<'_>) -> Option<Cause> {
    let is_for_rollout = pull_pod.label(keys::PRE_PULL_LABEL) == Some(&desired.updated)
        && !desired.updated_is_current;
    pull_error(pull_pod).filter(|_| is_for_rollout && is_enabled(desired))
}

/// Whether one of the set's own pods cannot be created for lack of quota, which the pull pods may be using.
fn lacks_quota(desired: &Desired<'_>) -> Option<String> {
    let mut failures = desired.inputs.failures.iter();
    let failure = failures
        .find(|it| it.reason == FailureReason::QuotaExceeded && it.kind == PodView::kind(&()))?;
    Some(failure.cause.message.clone())
}

impl PrePulls {
    pub(super) fn new(desired: &Desired<'_>) -> Self {
        let (inputs, pull_pods) = (desired.inputs, &desired.inputs.observed.pull_pods);
        let failure = pull_pods
            .iter()
            .find_map(|pod| failure_of_rollout(pod, desired));
        let mut failed_writes = inputs.pull_pod_failures.iter();
        let refused = failed_writes.find(|it| it.verb == Verb::Create && !it.reason.is_transient());
        // A quota may have room again once the pulls that are running have ended.
        let is_pulling = pull_pods.iter().any(|pod| {
            !pod.is_finished() && !has_pulled(pod) && deadline(pod, inputs.set) > Some(inputs.now)
        });
        let refusal = refused
            .map(|it| it.cause.message.clone())
            .or_else(|| lacks_quota(desired));
        Self {
            refusal: refusal.filter(|_| !is_pulling && failure.is_none()),
            failure: failure.map(|cause| match &*cause.reason {
                INVALID_IMAGE_NAME => Readiness::Stalled(cause),
                _ => Readiness::Working(cause),
            }),
            ..Self::default()
        }
    }

    /// What the update in the instance's action has to wait for.
    pub(super) fn wait(
        &mut self,
        instance: &Instance,
        pod: &Pod,
        desired: &Desired<'_>,
    ) -> Option<Cause> {
        let is_stored = instance.entry.variant == instance.target;
        if !instance.awaits_downtime || is_stored || !is_enabled(desired) {
            return None;
        }
        if !pod.view.is_scheduled() {
            let failure = self
                .failure
                .as_ref()
                .filter(|_| instance.target.revision == desired.updated);
            return failure.map(|it| it.cause().clone());
        }
        // A pod that does not work has nothing to lose, and its update may repair it. The pod's Ready condition does
        // not tell, because it is also false while the pod is drained for an earlier update.
        let containers = &pod.view.status.container_statuses;
        let works = !containers.is_empty() && containers.iter().all(|it| it.ready);
        if !works && self.failure.is_none() {
            return None;
        }
        let images = self
            .images
            .entry((pod.variant.clone(), instance.target.clone()));
        let images = images
            .or_insert_with_key(|(from, to)| Images::between(from, to, desired))
            .clone()?;
        let (set, node) = (desired.inputs.set, &pod.view.spec.node_name);
        let name = pod_name(set, &names::suffix([set.uid_str(), node, &images.key]));
        if let Some(wait) = self.waits.get(&name) {
            return wait.clone();
        }
        let wait = self.wait_for(&name, node, desired);
        self.waits.insert(name.clone(), wait.clone());
        self.needed.push(Needed {
            name,
            node: node.clone(),
            images,
        });
        wait
    }

    fn wait_for(&mut self, name: &str, node: &str, desired: &Desired<'_>) -> Option<Cause> {
        let inputs = desired.inputs;
        let waiting = || {
            Cause::new(
                reasons::PULLING_IMAGES,
                format!("node {node} has yet to pull the new images"),
            )
        };
        let Some(pull_pod) = inputs
            .observed
            .pull_pods
            .iter()
            .find(|it| it.name() == name)
        else {
            self.skipped = self.skipped.take().or(self.refusal.clone());
            let failure = inputs
                .pull_pod_failures
                .first()
                .map(|it| Cause::new(reasons::PULLING_IMAGES, &it.cause.message));
            return self
                .refusal
                .is_none()
                .then(|| failure.unwrap_or_else(waiting));
        };
        if pull_pod.is_terminating() {
            return Some(waiting());
        }
        if has_pulled(pull_pod) {
            return None;
        }
        if let Some(error) = pull_error(pull_pod) {
            return Some(error);
        }
        let deadline = deadline(pull_pod, inputs.set).filter(|deadline| *deadline > inputs.now);
        let why = match deadline {
            // A node that has given up is no proof that the image exists, and another node says that it does not.
            _ if self.failure.is_some() => return Some(waiting()),
            _ if pull_pod.is_finished() => format!(
                "node {node} has refused pod {name}: {}",
                pull_pod.status.message
            ),
            None => format!("node {node} has not pulled them within prePull.timeoutSeconds"),
            Some(_) => {
                self.next_deadline = self.next_deadline.into_iter().chain(deadline).min();
                return Some(waiting());
            }
        };
        self.skipped.get_or_insert(why);
        None
    }

    /// Says why some update goes on without its images.
    pub(super) fn warning(&self) -> Option<Cause> {
        let message = format!(
            "pods are updated before their images are pulled: {}",
            self.skipped.as_ref()?
        );
        Some(Cause::new(reasons::PRE_PULL_SKIPPED, message))
    }

    /// Creates the pull pods for the next nodes, and deletes those that are no longer needed.
    pub(super) fn add_writes(&self, writes: &mut Writes, desired: &Desired<'_>) {
        let (set, existing) = (desired.inputs.set, &desired.inputs.observed.pull_pods);
        let lacks_quota = lacks_quota(desired).is_some();
        let mut room = desired.spec.update.max_unavailable.max(MOST_PULL_PODS);
        for pod in existing.iter().filter(|pod| !pod.is_terminating()) {
            let is_needed =
                self.waits.contains_key(pod.name()) && !(lacks_quota && has_pulled(pod));
            if is_needed || failure_of_rollout(pod, desired).is_some() {
                room = room.saturating_sub(1);
            } else {
                writes.pods.push(Write::delete(&**pod));
            }
        }
        let is_missing =
            |needed: &&Needed| !lacks_quota && existing.iter().all(|pod| pod.name() != needed.name);
        let missing = self.needed.iter().filter(is_missing).take(room);
        writes
            .creates
            .push(missing.map(|needed| needed.create(set)).collect());
        writes.requeue_by(self.next_deadline);
    }
}

impl Images {
    /// Returns `None` if the update brings no new image.
    fn between(from: &Variant, to: &Variant, desired: &Desired<'_>) -> Option<Arc<Self>> {
        let (old, rendered) = (
            desired.renderer.render(from).ok(),
            desired.renderer.render(to).ok()?,
        );
        let old = old.iter().flat_map(|old| old.template.all_containers());
        let mut seen = Vec::from_iter(old.map(|container| text(container, "image")));
        let (mut containers, mut key) = (Vec::new(), to.to_string());
        for container in rendered.template.all_containers() {
            let image = text(container, "image");
            if !seen.contains(&image) {
                seen.push(image);
                key += image;
                containers.push(pick(container, &CONTAINER_FIELDS));
            }
        }
        let is_in_template = |it: &Object| {
            rendered
                .source
                .pod
                .all_containers()
                .any(|own| own.get("image") == it.get("image"))
        };
        let revision = if containers.iter().all(is_in_template) {
            to.revision.to_string()
        } else {
            String::new()
        };
        let rendered = rendered.clone();
        (!containers.is_empty()).then(|| {
            Arc::new(Self {
                revision,
                rendered,
                containers,
                key,
            })
        })
    }
}

impl Needed {
    fn create(&self, set: &CollaSet) -> Write {
        let PodTemplate { spec, .. } = &self.images.rendered.template;
        // With requests of 0, the pod fits a full node. A quota may require that all four amounts are given.
        let resources = json!({"requests": {"cpu": "0", "memory": "0"}, "limits": {"cpu": "100m", "memory": "32Mi"}});
        let container = |(position, fields): (usize, &Object)| {
            let mut container = Value::from(fields.clone());
            let name = format!("{CONTAINER_PREFIX}{position}");
            json_patch::merge(
                &mut container,
                &json!({"name": name, "command": ["/drover-pre-pull"], "resources": resources}),
            );
            container
        };
        let mut spec = Value::from(pick(spec, &POD_FIELDS));
        let own = json!({
            "nodeName": self.node,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 0,
            "automountServiceAccountToken": false,
            "containers": Value::from_iter(self.images.containers.iter().enumerate().map(container)),
        });
        json_patch::merge(&mut spec, &own);
        let labels = json!({keys::PRE_PULL_LABEL: self.images.revision});
        let pod = json!({"metadata": {"labels": labels, "ownerReferences": [controlled_by(set)]}, "spec": spec});
        Write::create::<PodView>(&self.name, pod)
    }
}

fn pick(object: &Object, fields: &[&str]) -> Object {
    let field = |key: &&str| Some(((*key).to_owned(), object.get(*key)?.clone()));
    fields.iter().filter_map(field).collect()
}

fn deadline(pull_pod: &PodView, set: &CollaSet) -> Option<Timestamp> {
    let seconds = set
        .spec
        .update_strategy
        .pre_pull
        .timeout_seconds
        .unwrap_or(DEFAULT_TIMEOUT_SECONDS);
    let created = pull_pod.metadata.creation_timestamp.as_ref()?.0;
    created
        .checked_add(SignedDuration::from_secs(seconds.into()))
        .ok()
}

/// The image and the status of each container of a pull pod.
fn containers(pull_pod: &PodView) -> impl Iterator<Item = (&str, Option<&ContainerStatus>)> {
    let own = pull_pod
        .spec
        .containers
        .iter()
        .filter(|it| it.name.starts_with(CONTAINER_PREFIX));
    own.map(|container| {
        (
            &*container.image,
            pull_pod.container_status(&container.name),
        )
    })
}

fn has_pulled(pull_pod: &PodView) -> bool {
    let has_image = |status: &ContainerStatus| {
        let waiting = status.state.waiting.as_deref();
        !status.image_id.is_empty()
            || waiting.is_some_and(|it| ERRORS_AFTER_PULL.contains(&&*it.reason))
    };
    containers(pull_pod).all(|(_, status)| status.is_some_and(has_image))
}

fn pull_error(pull_pod: &PodView) -> Option<Cause> {
    containers(pull_pod).find_map(|(image, status)| {
        let waiting = status?
            .state
            .waiting
            .as_deref()
            .filter(|it| PULL_ERRORS.contains(&&*it.reason))?;
        let (node, reason) = (&pull_pod.spec.node_name, &waiting.reason);
        let message = format!(
            "node {node} cannot pull {image}: {reason}: {}",
            waiting.message
        );
        Some(Cause::new(reason, message.trim_end_matches([' ', ':'])))
    })
}
