//! The writes that create a snapshot's Jobs. Both Jobs run the committer, a program that works
//! through the node's containerd. In the commit Job, it freezes the pod's processes and saves each
//! container's files as an image. In the unpause Job, it lets frozen processes continue.

use std::fmt::Display;

use drover_core::{job::JobView, meta::MetaExt, names::LABEL_LIMIT, pod::PodView};
use drover_runtime::{Key, Write, template::controlled_by};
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
    let volumes = volumes::chosen(snapshot);
    if !volumes.is_empty() {
        env.push(("SNAPSHOT_VOLUMES", join_pairs(volumes.into_iter())));
    }
    if options.is_insecure {
        env.push(("SNAPSHOT_REGISTRY_INSECURE", "true".into()));
    }
    if options.allows_public {
        env.push(("SNAPSHOT_REGISTRY_ALLOW_PUBLIC", "true".into()));
    }
    inputs.push_secret = Some(&*options.push_secret).filter(|secret| !secret.is_empty());
    let spec = json!({
        "backoffLimit": 3,
        "activeDeadlineSeconds": options.timeout.as_secs().max(1),
        // The committer has already retried temporary errors, and each new attempt would freeze the
        // sandbox again.
        "podFailurePolicy": {"rules": [{"action": "FailJob", "onExitCodes": {"operator": "In", "values": [1]}}]},
    });
    // The caches do not hold a pod's probes.
    create(observed, JobRole::Commit, spec, &inputs).filled_from(pod, probes::limit_freeze)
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
    let mut template = committer_pod::template(inputs);
    if let Some(patch) = &options.pod_patch {
        template = patch.apply(template);
    }
    spec["template"] = template.clone();
    // Together with `activeDeadlineSeconds`, the TTL removes a Job that has no owner even if the
    // snapshot loses its finalizer.
    spec["ttlSecondsAfterFinished"] = json!(300);
    let truncated = snapshot.name().get(..LABEL_LIMIT);
    let label = truncated.unwrap_or(snapshot.name());
    // The Job has its pod's labels, so that the patch can also name a queue of Kueue.
    let mut labels = template["metadata"]["labels"].clone();
    labels[SNAPSHOT_LABEL] = json!(label.trim_end_matches(['-', '.']));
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
