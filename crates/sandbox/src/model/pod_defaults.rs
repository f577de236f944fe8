//! What the controller adds to every pod that it creates for a sandbox or a pool.
//!
//! A task executor is a program in the pod that runs commands for the controller. It gets a public
//! key, with which it checks that a call comes from the controller.

use drover_executor::{
    api::PORT,
    signature::{POD_UID_VARIABLE, PUBLIC_KEY_VARIABLE},
};
use drover_runtime::{
    drain,
    json::items,
    service,
    template::{Object, PodTemplate, text},
};
use serde_json::{Value, json};

use super::original_requests;
use crate::signing_keys::keyring::{KEY_ANNOTATION, Keyring};

/// The annotation of a pod whose spec [names a task executor](names_executor). The pod cache holds
/// too little of the spec to tell.
pub(crate) const RUNS_EXECUTOR_ANNOTATION: &str = "drover.dev/runs-executor";

const MOUNT_TOKEN: &str = "automountServiceAccountToken";
/// The names of Drover's executor and of its image contain this text. So do those of OpenSandbox,
/// the project that defines this API.
pub(crate) const EXECUTOR_NAME: &str = "task-executor";

/// Gives the pod the current public key, and no service account token unless the template asks for
/// one. A template can be a copy of a pod, so earlier additions are replaced.
pub(crate) fn apply(mut template: PodTemplate, keys: &Keyring) -> PodTemplate {
    let spec = &mut template.spec;
    let names_account =
        !text(spec, "serviceAccountName").is_empty() || !text(spec, "serviceAccount").is_empty();
    if !names_account && spec.get(MOUNT_TOKEN).is_none_or(Value::is_null) {
        spec.insert(MOUNT_TOKEN.into(), false.into());
    }

    // With these, a pod could get the traffic of another sandbox, or be resized to any size.
    template
        .labels
        .retain(|key, _| key != service::LABEL && key != drain::LABEL);
    template.annotations.remove(original_requests::ANNOTATION);

    let runs_executor = names_executor(&template);
    let annotations = &mut template.annotations;
    if runs_executor {
        annotations.insert(RUNS_EXECUTOR_ANNOTATION.into(), "true".into());
    }
    annotations.insert(KEY_ANNOTATION.into(), keys.current.clone());
    let init_containers = template.spec.get_mut("initContainers");
    let sidecars = init_containers
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
        .filter_map(Value::as_object_mut)
        .filter(|container| text(container, "restartPolicy") == "Always");
    for container in template.containers.iter_mut().chain(sidecars) {
        set_key(container, &keys.current);
    }
    template
}

fn set_key(container: &mut Object, public_key: &str) {
    let env = container.entry("env").or_insert(Value::Null);
    if env.is_null() {
        *env = json!([]);
    }
    // The API server refuses anything but a list, and names the field.
    let Some(env) = env.as_array_mut() else {
        return;
    };
    env.retain(|it| it["name"] != PUBLIC_KEY_VARIABLE && it["name"] != POD_UID_VARIABLE);
    env.extend([
        json!({"name": PUBLIC_KEY_VARIABLE, "value": public_key}),
        json!({"name": POD_UID_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}),
    ]);
}

/// Whether a container has the executor's name in its image or command, or its port in its ports,
/// probes, command or environment.
pub(crate) fn names_executor(template: &PodTemplate) -> bool {
    let address_end = format!(":{PORT}");
    template.all_containers().any(|container| {
        let list = |field: &str| items(container.get(field));
        let probed_ports = ["startupProbe", "readinessProbe", "livenessProbe"]
            .into_iter()
            .filter_map(|probe| container.get(probe))
            .flat_map(|probe| [&probe["httpGet"]["port"], &probe["tcpSocket"]["port"]]);
        let ports = list("ports").map(|port| &port["containerPort"]);
        let address = list("env").filter(|variable| variable["name"] == "LISTEN_ADDR");
        let mut words = list("command")
            .chain(list("args"))
            .chain(address.map(|variable| &variable["value"]))
            .filter_map(Value::as_str);
        text(container, "image").contains(EXECUTOR_NAME)
            || ports.chain(probed_ports).any(|port| *port == PORT)
            || words.any(|word| word.contains(EXECUTOR_NAME) || word.contains(&address_end))
    })
}

#[cfg(test)]
mod tests {
    use drover_executor::signature::SigningKey;

    use super::*;
    use crate::testing::merged;

    fn keys(byte: u8) -> Keyring {
        Keyring::new(String::new(), SigningKey::new(&[byte; 32]))
    }

    fn template(spec: Value) -> PodTemplate {
        PodTemplate::parse(json!({"spec": merged(json!({"containers": [{"name": "c"}]}), spec)}))
            .unwrap()
    }

    #[test]
    fn the_token_is_turned_off_unless_the_template_names_an_account_or_decides() {
        for (spec, expected) in [
            (json!({}), json!(false)),
            (json!({"serviceAccountName": ""}), json!(false)),
            (json!({"serviceAccountName": "agent"}), Value::Null),
            (json!({"serviceAccount": "agent"}), Value::Null),
            (json!({MOUNT_TOKEN: true}), json!(true)),
        ] {
            assert_eq!(
                apply(template(spec.clone()), &keys(1)).into_json()["spec"][MOUNT_TOKEN],
                expected,
                "{spec}"
            );
        }
    }

    #[test]
    fn containers_and_sidecars_get_the_key_once_also_in_a_copy_of_a_pod() {
        let own = json!({"name": "OWN", "value": "kept"});
        let original = template(json!({
            "containers": [{"name": "c", "env": [own]}],
            "initContainers": [{"name": "init"}, {"name": "sidecar", "restartPolicy": "Always"}],
        }));
        let pod = apply(original.clone(), &keys(2));
        assert_eq!(apply(apply(original, &keys(1)), &keys(2)), pod);
        let spec = &pod.into_json()["spec"];
        let key = json!({"name": PUBLIC_KEY_VARIABLE, "value": keys(2).current});
        assert_eq!(
            spec["containers"][0]["env"].as_array().unwrap()[..2],
            [own, key.clone()]
        );
        assert_eq!(
            [0, 1].map(|index| &spec["initContainers"][index]["env"][0]),
            [&Value::Null, &key]
        );
    }

    #[test]
    fn an_executor_is_known_by_its_name_or_its_port() {
        for (mut container, expected) in [
            (
                json!({"image": "python", "command": ["/workspace/server"], "ports": [{"containerPort": 80}]}),
                false,
            ),
            (
                json!({"ports": "malformed", "readinessProbe": 7, "env": [3]}),
                false,
            ),
            (json!({"image": "opensandbox/task-executor:v1"}), true),
            (
                json!({"command": ["sh", "-c", "exec /opt/task-executor"]}),
                true,
            ),
            (json!({"args": ["-listen-addr=0.0.0.0:5758"]}), true),
            (
                json!({"env": [{"name": "LISTEN_ADDR", "value": ":5758"}]}),
                true,
            ),
            (json!({"ports": [{"containerPort": 5758}]}), true),
            (
                json!({"livenessProbe": {"tcpSocket": {"port": 5758}}}),
                true,
            ),
        ] {
            container["name"] = json!("c");
            for field in ["containers", "initContainers"] {
                assert_eq!(
                    names_executor(&template(json!({field: [container]}))),
                    expected,
                    "{container}"
                );
            }
        }
    }
}
