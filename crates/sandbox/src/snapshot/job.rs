//! The Jobs that run the committer, and the names of what they make.

use drover_core::{meta::MetaExt, pod::PodStatus};
use drover_runtime::{Key, Write, names, template::controlled_by};
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::Resource;
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{
    api::{BatchSandbox, SandboxSnapshot},
    options::SnapshotOptions,
};

pub(super) const SNAPSHOT_LABEL: &str = "sandbox.opensandbox.io/sandbox-snapshot-name";
const PRIVILEGE_LABEL: &str = "sandbox.opensandbox.io/privileged-node-access";
pub(super) const POD_LABEL: &str = "drover.dev/image-committer";
/// The snapshot's namespace and name.
pub(super) const SNAPSHOT_ANNOTATION: &str = "drover.dev/snapshot";
/// Admission may add others, whose ends say nothing.
pub(super) const CONTAINER: &str = "commit";
const SOCKET: &str = "/var/run/containerd/containerd.sock";
const UNPAUSE_SECONDS: u64 = 60;

/// A pod of one of these Jobs.
#[derive(Clone, Debug, Default, Deserialize, Resource)]
#[resource(inherit = Pod)]
#[serde(default)]
pub(super) struct CommitPod {
    #[serde(deserialize_with = "drover_core::meta::slim")]
    metadata: ObjectMeta,
    pub(super) status: PodStatus,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Role {
    Commit,
    /// Thaws the containers, in case the committer was killed before it could.
    Unpause,
}

fn hash(text: &str, digits: usize) -> String {
    Sha256::digest(text).iter().take(digits / 2).map(|byte| format!("{byte:02x}")).collect()
}

/// OpenSandbox's name where that is unique: in the snapshot's own namespace, and if it need not be cut.
pub(super) fn name(snapshot: &SandboxSnapshot, role: Role, options: &SnapshotOptions) -> String {
    let role = if role == Role::Commit { "commit" } else { "unpause" };
    let plain = format!("{}-{role}", snapshot.name());
    if options.job_namespace.is_none() && plain.len() <= names::LABEL_LIMIT {
        return plain;
    }
    names::join(snapshot.name(), &format!("{}-{role}", hash(snapshot.id(), 12)))
}

/// OpenSandbox's name and a hash of the snapshot's UID, so that no two snapshots share an image.
pub(super) fn image(
    snapshot: &SandboxSnapshot,
    sandbox: &BatchSandbox,
    container: &str,
    options: &SnapshotOptions,
) -> String {
    let is_id =
        |id: &&str| id.len() == 32 && id.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
    let tag = match snapshot.name().strip_prefix("osb-snap-").filter(is_id) {
        _ if snapshot.controller().is_some_and(|owner| owner.uid == sandbox.id()) => {
            format!("gen{}", sandbox.metadata.generation.unwrap_or(0))
        }
        Some(id) => id.to_owned(),
        None => hash(snapshot.name(), 32),
    };
    format!("{}/{}-{container}:snap-{tag}-{}", options.registry, sandbox.name(), hash(snapshot.id(), 12))
}

/// Creates the Job for the pod with this UID, which the snapshot's status names.
pub(super) fn create(
    snapshot: &SandboxSnapshot,
    role: Role,
    pod_uid: &str,
    options: &SnapshotOptions,
) -> Write {
    let (name, template) = (name(snapshot, role, options), template(snapshot, role, pod_uid, options));
    let label =
        snapshot.name().get(..names::LABEL_LIMIT).unwrap_or(snapshot.name()).trim_end_matches(['-', '.']);
    let owners = options.job_namespace.is_none().then(|| [controlled_by(snapshot)]);
    let mut job = json!({
        "metadata": {
            "labels": {SNAPSHOT_LABEL: label, PRIVILEGE_LABEL: "true"},
            "annotations": template["metadata"]["annotations"],
            "ownerReferences": owners,
        },
        "spec": {"backoffLimit": 0, "ttlSecondsAfterFinished": 300, "activeDeadlineSeconds": UNPAUSE_SECONDS, "template": template},
    });
    if role == Role::Commit {
        job["spec"]["backoffLimit"] = json!(3);
        job["spec"]["activeDeadlineSeconds"] = json!(options.timeout.as_secs().max(1));
        // The committer has retried what may pass, and each new attempt would freeze the sandbox again.
        job["spec"]["podFailurePolicy"] =
            json!({"rules": [{"action": "FailJob", "onExitCodes": {"operator": "In", "values": [1]}}]});
    }
    // A Job whose pod admission refuses is accepted, and then idles until its deadline.
    Write::create::<drover_core::job::JobView>(&name, job)
        .if_valid::<CommitPod>(&name, template)
        .in_namespace(options.job_namespace.as_deref())
        .announce("CreatedJob", format!("Created Job {name}"))
}

fn template(snapshot: &SandboxSnapshot, role: Role, pod_uid: &str, options: &SnapshotOptions) -> Value {
    let (key, status) = (Key::of(snapshot), snapshot.status.clone().unwrap_or_default());
    let mut args = vec![status.source_pod_name, key.namespace().to_owned()];
    let mut env = vec![("CONTAINERD_SOCKET", SOCKET), ("SOURCE_POD_UID", pod_uid)];
    let mut volumes =
        vec![json!({"name": "containerd-sock", "hostPath": {"path": options.socket, "type": "Socket"}})];
    let mut mounts = vec![json!({"name": "containerd-sock", "mountPath": SOCKET})];
    if role == Role::Unpause {
        args.insert(0, "unpause".into());
        args.extend(status.containers.into_iter().map(|container| container.container_name));
    } else {
        args.extend(
            status
                .containers
                .iter()
                .map(|container| format!("{}:{}", container.container_name, container.image_uri)),
        );
        env.extend(options.is_insecure.then_some(("SNAPSHOT_REGISTRY_INSECURE", "true")));
    }
    if role == Role::Commit && !options.push_secret.is_empty() {
        // Optional, so that the committer can say that it is missing. The kubelet would only wait.
        let items =
            json!([{"key": ".dockerconfigjson", "path": "config.json"}, {"key": "ca.crt", "path": "ca.crt"}]);
        volumes.push(json!({"name": "registry-creds", "secret": {"secretName": options.push_secret, "optional": true, "items": items}}));
        mounts.push(
            json!({"name": "registry-creds", "mountPath": "/var/run/opensandbox/registry", "readOnly": true}),
        );
        env.push(("SNAPSHOT_REGISTRY_AUTH", "required"));
    }
    json!({
        "metadata": {"labels": {POD_LABEL: "true"}, "annotations": {SNAPSHOT_ANNOTATION: key.to_string()}},
        "spec": {
            "nodeName": status.source_node_name,
            "restartPolicy": "Never",
            "tolerations": [{"operator": "Exists"}],
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "volumes": volumes,
            "containers": [{
                "name": CONTAINER,
                "image": options.committer_image,
                "imagePullPolicy": "IfNotPresent",
                "command": ["/usr/local/bin/image-committer"],
                "args": args,
                "env": env.iter().map(|(name, value)| json!({"name": name, "value": value})).collect::<Value>(),
                "volumeMounts": mounts,
                "securityContext": {"runAsUser": 0, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
        },
    })
}
