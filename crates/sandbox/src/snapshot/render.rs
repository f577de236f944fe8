//! The writes that create a snapshot's Jobs. The Jobs run the committer, a program that works
//! through the node's containerd. In the commit Job, it freezes the pod's processes and saves each
//! container's files as an image. In the unpause Job, it lets frozen processes continue. A third
//! Job deletes the images.

use std::fmt::Display;

use drover_core::{job::JobView, meta::MetaExt, names::LABEL_LIMIT, pod::PodView};
use drover_runtime::{Key, View, Write, template::controlled_by};
use serde_json::{Value, json};

use super::{
    job::{self, CommitPod, JobRole, SNAPSHOT_LABEL},
    observe::Observed,
    probes,
    target::{self, Target},
    volumes,
};
use crate::{
    model::{
        committer_pod::{self, CommitterInputs, SNAPSHOT_ANNOTATION},
        snapshots::CONTAINERD,
    },
    options::SnapshotOptions,
    reasons,
};

const PRIVILEGE_LABEL: &str = "sandbox.opensandbox.io/privileged-node-access";
const UNPAUSE_SECONDS: u64 = 60;

fn common_inputs<'a>(observed: &'a Observed, pod: &'a PodView) -> CommitterInputs<'a> {
    let (key, options) = (Key::of(&*observed.snapshot), &observed.options);
    let mut env = vec![("SOURCE_POD_UID", pod.uid_str().to_owned())];
    if target::should_leave_pod_frozen(&observed.snapshot) {
        env.push(("SNAPSHOT_FOR_PAUSE", "true".into()));
    }
    // With volumes, all containers are frozen, so the Job that thaws them must know too.
    let volumes = volumes::chosen(&observed.snapshot);
    if !volumes.is_empty() {
        env.push(("SNAPSHOT_VOLUMES", join_pairs(volumes.into_iter())));
    }
    CommitterInputs {
        snapshot: key.to_string(),
        node: &pod.spec.node_name,
        image: &options.committer_image,
        socket: &options.socket,
        push_secret: None,
        args: vec![pod.name().to_owned(), key.namespace().to_owned()],
        env,
    }
}

/// Creates the Job that saves the containers of `target`.
pub(super) fn commit(observed: &Observed, target: &Target<'_>) -> Write {
    let (snapshot, options, pod) = (&*observed.snapshot, &observed.options, &*target.pod.view);
    let mut inputs = common_inputs(observed, pod);
    for container in snapshot.containers() {
        let (name, image) = (&container.container_name, &container.image_uri);
        inputs.args.push(format!("{name}:{image}"));
    }
    let ids = target.ids.iter();
    let ids = ids.map(|(name, id)| (name, id.trim_start_matches(CONTAINERD)));
    let env = &mut inputs.env;
    env.push(("SOURCE_CONTAINER_IDS", join_pairs(ids)));
    if options.allows_public {
        env.push(("SNAPSHOT_REGISTRY_ALLOW_PUBLIC", "true".into()));
    }
    let spec = use_registry(&mut inputs, options);
    // The caches do not hold a pod's probes.
    create(observed, JobRole::Commit, spec, &inputs).filled_from(pod, probes::limit_freeze)
}

/// Gives the committer access to the registry, and returns the spec of its Job, without the template.
fn use_registry<'a>(inputs: &mut CommitterInputs<'a>, options: &'a SnapshotOptions) -> Value {
    if options.is_insecure {
        inputs
            .env
            .push(("SNAPSHOT_REGISTRY_INSECURE", "true".into()));
    }
    inputs.push_secret = Some(&*options.push_secret).filter(|secret| !secret.is_empty());
    json!({
        "backoffLimit": 3,
        "activeDeadlineSeconds": options.timeout.as_secs().max(1),
        // The committer has already retried temporary errors, and each new attempt at a commit would
        // freeze the sandbox again.
        "podFailurePolicy": {"rules": [{"action": "FailJob", "onExitCodes": {"operator": "In", "values": [1]}}]},
    })
}

/// Creates the Job that deletes the `images` of `snapshot` from the registry. It can run on any node.
pub(super) fn delete_images<'a>(
    name: &str,
    owner: &impl View,
    snapshot: &Key,
    images: impl Iterator<Item = &'a str>,
    options: &SnapshotOptions,
) -> Write {
    let mut inputs = CommitterInputs {
        snapshot: snapshot.to_string(),
        image: &options.committer_image,
        args: ["delete"]
            .into_iter()
            .chain(images)
            .map(String::from)
            .collect(),
        ..CommitterInputs::default()
    };
    let mut spec = use_registry(&mut inputs, options);
    spec["template"] = committer_pod::without_node(patched_template(&inputs, options));
    let labels = job_labels(&spec["template"], snapshot.name());
    let metadata = json!({"labels": labels, "ownerReferences": [owner.controller_owner_ref(&())]});
    Write::create::<JobView>(name, json!({"metadata": metadata, "spec": spec}))
}

fn patched_template(inputs: &CommitterInputs<'_>, options: &SnapshotOptions) -> Value {
    let template = committer_pod::template(inputs);
    match &options.pod_patch {
        Some(patch) => patch.apply(template),
        None => template,
    }
}

/// A Job has its pod's labels, so that the patch can also name a queue of Kueue.
fn job_labels(template: &Value, snapshot: &str) -> Value {
    let mut labels = template["metadata"]["labels"].clone();
    let truncated = snapshot.get(..LABEL_LIMIT).unwrap_or(snapshot);
    labels[SNAPSHOT_LABEL] = json!(truncated.trim_end_matches(['-', '.']));
    labels
}

/// Formats pairs as `a:1 b:2`.
fn join_pairs(pairs: impl Iterator<Item = (impl Display, impl Display)>) -> String {
    let words = pairs.map(|(name, value)| format!("{name}:{value}"));
    words.collect::<Vec<_>>().join(" ")
}

/// Creates the Job that lets the frozen processes of `pod` continue.
pub(super) fn unpause(observed: &Observed, pod: &PodView) -> Write {
    let mut inputs = common_inputs(observed, pod);
    inputs.args.insert(0, "unpause".into());
    for container in observed.snapshot.containers() {
        inputs.args.push(container.container_name.clone());
    }
    let spec = json!({"backoffLimit": 0, "activeDeadlineSeconds": UNPAUSE_SECONDS});
    create(observed, JobRole::Unpause, spec, &inputs)
}

fn create(
    observed: &Observed,
    role: JobRole,
    mut spec: Value,
    inputs: &CommitterInputs<'_>,
) -> Write {
    let (snapshot, options) = (&*observed.snapshot, &observed.options);
    let name = job::name(snapshot, role, options);
    let template = patched_template(inputs, options);
    spec["template"] = template.clone();
    // Together with `activeDeadlineSeconds`, the TTL removes a Job that has no owner even if the
    // snapshot loses its finalizer.
    spec["ttlSecondsAfterFinished"] = json!(300);
    let mut labels = job_labels(&template, snapshot.name());
    labels[PRIVILEGE_LABEL] = json!("true");
    let metadata = json!({
        "labels": labels,
        "annotations": {SNAPSHOT_ANNOTATION: inputs.snapshot},
        "ownerReferences": options.job_namespace.is_none().then(|| [controlled_by(snapshot)]),
    });
    let message = match &options.job_namespace {
        Some(namespace) => format!("Created Job {name} in namespace {namespace}"),
        None => format!("Created Job {name}"),
    };
    // The API server accepts a Job whose pod admission would refuse, and that Job would idle until
    // its deadline.
    Write::create::<JobView>(&name, json!({"metadata": metadata, "spec": spec}))
        .if_valid::<CommitPod>(&name, template)
        .in_namespace(options.job_namespace.as_deref())
        .with_event(reasons::CREATED_JOB, message)
}
