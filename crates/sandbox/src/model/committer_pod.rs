//! The pod template of a snapshot's Jobs. They run the committer, a program that saves the files of
//! a pod's containers as images.

use serde_json::{Value, json};

pub(crate) const POD_LABEL: &str = "drover.dev/image-committer";
/// The annotation with the snapshot's namespace and name.
pub(crate) const SNAPSHOT_ANNOTATION: &str = "drover.dev/snapshot";
pub(crate) const CONTAINER: &str = "commit";
/// The committer's path in its image.
pub(crate) const COMMAND: &str = "/usr/local/bin/image-committer";
pub(crate) const SOCKET_VOLUME: &str = "containerd-sock";
const SOCKET: &str = "/var/run/containerd/containerd.sock";

/// What differs between the pods of these Jobs.
#[derive(Default)]
pub(crate) struct CommitterInputs<'a> {
    pub(crate) snapshot: String,
    pub(crate) node: &'a str,
    pub(crate) image: &'a str,
    pub(crate) socket: &'a str,
    pub(crate) push_secret: Option<&'a str>,
    pub(crate) args: Vec<String>,
    pub(crate) env: Vec<(&'a str, String)>,
}

/// A template with every part that a Job's template may have, on which a patch can be tried.
pub(crate) fn sample_template() -> Value {
    let names = [
        "SOURCE_POD_UID",
        "SOURCE_CONTAINER_IDS",
        "SNAPSHOT_FOR_PAUSE",
        "SNAPSHOT_VOLUMES",
    ];
    let env = names.map(|name| (name, "sample".to_owned())).into();
    template(&CommitterInputs {
        push_secret: Some("sample"),
        args: vec!["sample".into()],
        env,
        ..CommitterInputs::default()
    })
}

pub(crate) fn template(inputs: &CommitterInputs<'_>) -> Value {
    let variable = |name: &str, value: &str| json!({"name": name, "value": value});
    let mut env = vec![variable("CONTAINERD_SOCKET", SOCKET)];
    env.extend(inputs.env.iter().map(|(name, value)| variable(name, value)));
    env.push(json!({"name": "COMMITTER_POD_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}));
    let mut volumes =
        vec![json!({"name": SOCKET_VOLUME, "hostPath": {"path": inputs.socket, "type": "Socket"}})];
    let mut mounts = vec![json!({"name": SOCKET_VOLUME, "mountPath": SOCKET})];
    if let Some(secret) = inputs.push_secret {
        // The Secret is optional, so that the committer can report it as missing. The kubelet would
        // only wait.
        let items = json!([{"key": ".dockerconfigjson", "path": "config.json"}, {"key": "ca.crt", "path": "ca.crt"}]);
        volumes.push(json!({"name": "registry-creds", "secret": {"secretName": secret, "optional": true, "items": items}}));
        let path = "/var/run/opensandbox/registry";
        mounts.push(json!({"name": "registry-creds", "mountPath": path, "readOnly": true}));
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
                // A quota requires requests to be set. A request above 0 would not fit a node that
                // pools have filled.
                "resources": {"requests": {"cpu": "0", "memory": "0"}, "limits": {"cpu": "500m", "memory": "128Mi"}},
                "securityContext": {"runAsUser": 0, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
        },
    })
}

/// `template` without its node and that node's socket, for a Job that only calls the registry.
pub(crate) fn without_node(mut template: Value) -> Value {
    for list in ["/spec/volumes", "/spec/containers/0/volumeMounts"] {
        if let Some(Value::Array(items)) = template.pointer_mut(list) {
            items.retain(|item| item["name"] != SOCKET_VOLUME);
        }
    }
    if let Some(Value::Object(spec)) = template.get_mut("spec") {
        spec.remove("nodeName");
        // The pod would also be scheduled onto a node that is cordoned or not ready.
        if let Some(Value::Array(tolerations)) = spec.get_mut("tolerations") {
            tolerations.retain(|it| *it != json!({"operator": "Exists"}));
        }
    }
    template
}
