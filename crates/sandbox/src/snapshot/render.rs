//! The writes that create the commit Job and the unpause Job.

use drover_api::sandbox::SandboxSnapshot;
use drover_core::{job::JobView, meta::MetaExt, names::LABEL_LIMIT, pod::PodView};
use drover_runtime::{Key, Write, template::controlled_by};
use serde_json::{Value, json};

use super::{
    job::{self, CommitPod, Role, SNAPSHOT_LABEL},
    probes, target, volumes,
};
use crate::{
    model::{
        committer_pod::{self, CommitterInputs, SNAPSHOT_ANNOTATION},
        snapshots::{CONTAINERD, ContainerIds},
    },
    options::SnapshotOptions,
    reasons,
};

const PRIVILEGE_LABEL: &str = "sandbox.opensandbox.io/privileged-node-access";
const UNPAUSE_SECONDS: u64 = 60;

fn common_inputs<'a>(
    snapshot: &SandboxSnapshot,
    pod: &'a PodView,
    options: &'a SnapshotOptions,
) -> CommitterInputs<'a> {
    let key = Key::of(snapshot);
    let mut env = vec![("SOURCE_POD_UID", pod.uid_str().to_owned())];
    env.extend(
        target::should_leave_pod_frozen(snapshot).then(|| ("SNAPSHOT_FOR_PAUSE", "true".into())),
    );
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

/// Creates the Job that saves the containers with these `ids`.
pub(super) fn commit(
    snapshot: &SandboxSnapshot,
    pod: &PodView,
    ids: &ContainerIds,
    options: &SnapshotOptions,
) -> Write {
    let mut inputs = common_inputs(snapshot, pod, options);
    inputs.args.extend(
        snapshot
            .containers()
            .iter()
            .map(|it| format!("{}:{}", it.container_name, it.image_uri)),
    );
    let ids = ids
        .iter()
        .map(|(name, id)| format!("{name}:{}", id.trim_start_matches(CONTAINERD)));
    inputs
        .env
        .push(("SOURCE_CONTAINER_IDS", ids.collect::<Vec<_>>().join(" ")));
    let volumes: Vec<_> = volumes::chosen(snapshot)
        .iter()
        .map(|(name, image)| format!("{name}:{image}"))
        .collect();
    inputs
        .env
        .extend((!volumes.is_empty()).then(|| ("SNAPSHOT_VOLUMES", volumes.join(" "))));
    inputs.env.extend(
        options
            .is_insecure
            .then(|| ("SNAPSHOT_REGISTRY_INSECURE", "true".into())),
    );
    inputs.env.extend(
        options
            .allows_public
            .then(|| ("SNAPSHOT_REGISTRY_ALLOW_PUBLIC", "true".into())),
    );
    inputs.push_secret = Some(&*options.push_secret).filter(|secret| !secret.is_empty());
    let spec = json!({
        "backoffLimit": 3,
        "activeDeadlineSeconds": options.timeout.as_secs().max(1),
        // The committer has already retried temporary errors, and each new attempt would freeze the
        // sandbox again.
        "podFailurePolicy": {"rules": [{"action": "FailJob", "onExitCodes": {"operator": "In", "values": [1]}}]},
    });
    // The caches do not hold a pod's probes.
    create(snapshot, Role::Commit, spec, &inputs, options).filled_from(pod, probes::limit_freeze)
}

/// Creates the Job that thaws the pod.
pub(super) fn unpause(
    snapshot: &SandboxSnapshot,
    pod: &PodView,
    options: &SnapshotOptions,
) -> Write {
    let mut inputs = common_inputs(snapshot, pod, options);
    inputs.args.insert(0, "unpause".into());
    inputs.args.extend(
        snapshot
            .containers()
            .iter()
            .map(|container| container.container_name.clone()),
    );
    let spec = json!({"backoffLimit": 0, "activeDeadlineSeconds": UNPAUSE_SECONDS});
    create(snapshot, Role::Unpause, spec, &inputs, options)
}

fn create(
    snapshot: &SandboxSnapshot,
    role: Role,
    mut spec: Value,
    inputs: &CommitterInputs<'_>,
    options: &SnapshotOptions,
) -> Write {
    let (name, plain) = (
        job::name(snapshot, role, options),
        committer_pod::template(inputs),
    );
    let template = options
        .pod_patch
        .iter()
        .fold(plain, |template, patch| patch.apply(template));
    spec["template"] = template.clone();
    // Together with the deadline, this removes a Job that has no owner even if the snapshot loses
    // its finalizer.
    spec["ttlSecondsAfterFinished"] = json!(300);
    let label = snapshot
        .name()
        .get(..LABEL_LIMIT)
        .unwrap_or(snapshot.name())
        .trim_end_matches(['-', '.']);
    let metadata = json!({
        "labels": {SNAPSHOT_LABEL: label, PRIVILEGE_LABEL: "true"},
        "annotations": {SNAPSHOT_ANNOTATION: inputs.snapshot},
        "ownerReferences": options.job_namespace.is_none().then(|| [controlled_by(snapshot)]),
    });
    let place = options
        .job_namespace
        .as_ref()
        .map(|namespace| format!(" in namespace {namespace}"));
    // The API server accepts a Job whose pod admission would refuse, and that Job would idle until
    // its deadline.
    Write::create::<JobView>(&name, json!({"metadata": metadata, "spec": spec}))
        .if_valid::<CommitPod>(&name, template)
        .in_namespace(options.job_namespace.as_deref())
        .with_event(
            reasons::CREATED_JOB,
            format!("Created Job {name}{}", place.unwrap_or_default()),
        )
}
