//! The Jobs that run the committer.

use std::sync::Arc;

use drover_core::names::LABEL_LIMIT;
use drover_core::{
    job::JobView,
    meta::MetaExt,
    pod::{PodStatus, PodView},
};
use drover_runtime::{Key, Write, names, template::controlled_by};
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::Resource;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    image::hash,
    pin::{self, ContainerIds},
    probes, volumes,
};
use crate::{api::SandboxSnapshot, options::SnapshotOptions};

pub(super) const SNAPSHOT_LABEL: &str = "sandbox.opensandbox.io/sandbox-snapshot-name";
const PRIVILEGE_LABEL: &str = "sandbox.opensandbox.io/privileged-node-access";
pub(super) const POD_LABEL: &str = "drover.dev/image-committer";
/// The snapshot's namespace and name.
pub(super) const SNAPSHOT_ANNOTATION: &str = "drover.dev/snapshot";
pub(super) const CONTAINER: &str = "commit";
/// The committer's path in its image.
pub(super) const COMMAND: &str = "/usr/local/bin/image-committer";
pub(super) const SOCKET_VOLUME: &str = "containerd-sock";
const SOCKET: &str = "/var/run/containerd/containerd.sock";
const UNPAUSE_SECONDS: u64 = 60;

/// A pod of one of these Jobs.
#[derive(Clone, Debug, Default, Deserialize, Resource)]
#[resource(inherit = Pod)]
#[serde(default)]
pub(super) struct CommitPod {
    #[serde(deserialize_with = "drover_core::meta::slim")]
    pub(super) metadata: ObjectMeta,
    pub(super) status: PodStatus,
}

/// The same in a sandbox's namespace, while Jobs are made in another. It is a type of its own, so that
/// these pods have a cache of their own.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "CommitPod")]
pub(super) struct EarlierPod {
    pub(super) view: Arc<CommitPod>,
}

impl From<CommitPod> for EarlierPod {
    fn from(pod: CommitPod) -> Self {
        Self {
            view: Arc::new(pod),
        }
    }
}

drover_runtime::pod_view!(EarlierPod);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Role {
    Commit,
    /// Thaws the containers, after a committer was killed or a pause was abandoned.
    Unpause,
}

/// OpenSandbox's name where that is unique: in the snapshot's own namespace, and if it need not be cut.
pub(super) fn name(snapshot: &SandboxSnapshot, role: Role, options: &SnapshotOptions) -> String {
    let role = if role == Role::Commit {
        "commit"
    } else {
        "unpause"
    };
    let plain = format!("{}-{role}", snapshot.name());
    if options.job_namespace.is_none() && plain.len() <= LABEL_LIMIT {
        return plain;
    }
    names::join(
        snapshot.name(),
        &format!("{}-{role}", hash(snapshot.uid_str(), 12)),
    )
}

pub(super) fn delete(job: &JobView, options: &SnapshotOptions) -> Write {
    Write::delete(job).in_namespace(options.job_namespace.as_deref())
}

/// What differs between the pods of these Jobs.
#[derive(Default)]
struct Inputs<'a> {
    snapshot: String,
    node: &'a str,
    image: &'a str,
    socket: &'a str,
    push_secret: Option<&'a str>,
    args: Vec<String>,
    env: Vec<(&'a str, String)>,
}

impl<'a> Inputs<'a> {
    fn new(snapshot: &SandboxSnapshot, pod: &'a PodView, options: &'a SnapshotOptions) -> Self {
        let key = Key::of(snapshot);
        let mut env = vec![("SOURCE_POD_UID", pod.uid_str().to_owned())];
        env.extend(pin::keeps_frozen(snapshot).then(|| ("SNAPSHOT_FOR_PAUSE", "true".into())));
        Self {
            snapshot: key.to_string(),
            node: &pod.spec.node_name,
            image: &options.committer_image,
            socket: &options.socket,
            push_secret: None,
            args: vec![pod.name().to_owned(), key.namespace().to_owned()],
            env,
        }
    }
}

/// Creates the Job that saves the containers with these `ids`.
pub(super) fn commit(
    snapshot: &SandboxSnapshot,
    pod: &PodView,
    ids: &ContainerIds,
    options: &SnapshotOptions,
) -> Write {
    let mut inputs = Inputs::new(snapshot, pod, options);
    inputs.args.extend(
        snapshot
            .containers()
            .iter()
            .map(|it| format!("{}:{}", it.container_name, it.image_uri)),
    );
    let ids = ids
        .iter()
        .map(|(name, id)| format!("{name}:{}", id.trim_start_matches(pin::CONTAINERD)));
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
        // The committer has retried what may pass, and each new attempt would freeze the sandbox again.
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
    let mut inputs = Inputs::new(snapshot, pod, options);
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
    inputs: &Inputs<'_>,
    options: &SnapshotOptions,
) -> Write {
    let (name, plain) = (name(snapshot, role, options), template(inputs));
    let template = options
        .pod_patch
        .iter()
        .fold(plain, |template, patch| patch.apply(template));
    spec["template"] = template.clone();
    // With the deadline, this removes a Job that has no owner even if the snapshot loses its finalizer.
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
    // A Job whose pod admission refuses is accepted, and then idles until its deadline.
    Write::create::<JobView>(&name, json!({"metadata": metadata, "spec": spec}))
        .if_valid::<CommitPod>(&name, template)
        .in_namespace(options.job_namespace.as_deref())
        .with_event(
            "CreatedJob",
            format!("Created Job {name}{}", place.unwrap_or_default()),
        )
}

/// A template with every part that a Job's may have, to try a patch on.
pub(super) fn sample_template() -> Value {
    let names = [
        "SOURCE_POD_UID",
        "SOURCE_CONTAINER_IDS",
        "SNAPSHOT_FOR_PAUSE",
        "SNAPSHOT_VOLUMES",
    ];
    let env = names.map(|name| (name, "sample".to_owned())).into();
    template(&Inputs {
        push_secret: Some("sample"),
        args: vec!["sample".into()],
        env,
        ..Inputs::default()
    })
}

fn template(inputs: &Inputs<'_>) -> Value {
    let variable = |name: &str, value: &str| json!({"name": name, "value": value});
    let mut env = vec![variable("CONTAINERD_SOCKET", SOCKET)];
    env.extend(inputs.env.iter().map(|(name, value)| variable(name, value)));
    env.push(json!({"name": "COMMITTER_POD_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}));
    let mut volumes =
        vec![json!({"name": SOCKET_VOLUME, "hostPath": {"path": inputs.socket, "type": "Socket"}})];
    let mut mounts = vec![json!({"name": SOCKET_VOLUME, "mountPath": SOCKET})];
    if let Some(secret) = inputs.push_secret {
        // Optional, so that the committer can say that it is missing. The kubelet would only wait.
        let items = json!([{"key": ".dockerconfigjson", "path": "config.json"}, {"key": "ca.crt", "path": "ca.crt"}]);
        volumes.push(json!({"name": "registry-creds", "secret": {"secretName": secret, "optional": true, "items": items}}));
        mounts.push(
            json!({"name": "registry-creds", "mountPath": "/var/run/opensandbox/registry", "readOnly": true}),
        );
        env.push(variable("SNAPSHOT_REGISTRY_AUTH", "required"));
    }
    json!({
        "metadata": {
            "labels": {POD_LABEL: "true", "sidecar.istio.io/inject": "false"},
            "annotations": {
                SNAPSHOT_ANNOTATION: inputs.snapshot,
                "sidecar.istio.io/inject": "false",
                "linkerd.io/inject": "disabled",
            },
        },
        "spec": {
            "nodeName": inputs.node,
            "restartPolicy": "Never",
            "tolerations": [{"operator": "Exists"}],
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "volumes": volumes,
            "containers": [{
                "name": CONTAINER,
                "image": inputs.image,
                "imagePullPolicy": "IfNotPresent",
                "command": [COMMAND],
                "args": inputs.args,
                "env": env,
                "volumeMounts": mounts,
                // A quota wants requests to be stated. Any above 0 would not fit a node that pools have filled.
                "resources": {"requests": {"cpu": "0", "memory": "0"}, "limits": {"cpu": "500m", "memory": "128Mi"}},
                "securityContext": {"runAsUser": 0, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
        },
    })
}
