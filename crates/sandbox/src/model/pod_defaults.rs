//! What the controller adds to every pod that it creates for a sandbox or a pool.

use drover_executor::{
    api::PORT,
    signature::{POD_UID_VARIABLE, PUBLIC_KEY_VARIABLE},
};
use drover_runtime::template::{Object, PodTemplate, text};
use serde_json::{Value, json};

use crate::signing_keys::keyring::{KEY_ANNOTATION, Keyring};

/// The annotation of a pod whose spec [names a task executor](names_executor). The pod cache holds
/// too little of the spec to tell.
pub(crate) const RUNS_EXECUTOR_ANNOTATION: &str = "drover.dev/runs-executor";

const MOUNT_TOKEN: &str = "automountServiceAccountToken";
/// The names of Drover's executor, of OpenSandbox's, and of their images contain this text.
pub(crate) const EXECUTOR_NAME: &str = "task-executor";

/// Gives the pod the current public key, and no service account token unless the template asks for
/// one. A template can be a copy of a pod, so earlier additions are replaced.
pub(crate) fn apply(mut template: PodTemplate, keys: &Keyring) -> PodTemplate {
    let spec = &mut template.spec;
    let names_account = ["serviceAccountName", "serviceAccount"]
        .iter()
        .any(|field| !text(spec, field).is_empty());
    if !names_account && spec.get(MOUNT_TOKEN).is_none_or(Value::is_null) {
        spec.insert(MOUNT_TOKEN.into(), false.into());
    }

    if names_executor(&template) {
        template
            .annotations
            .insert(RUNS_EXECUTOR_ANNOTATION.into(), "true".into());
    }
    template
        .annotations
        .insert(KEY_ANNOTATION.into(), keys.current.clone());
    let init_containers = template
        .spec
        .get_mut("initContainers")
        .and_then(Value::as_array_mut);
    let init_containers = init_containers
        .into_iter()
        .flatten()
        .filter_map(Value::as_object_mut);
    let sidecars = init_containers.filter(|container| text(container, "restartPolicy") == "Always");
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
    env.retain(|variable| {
        variable["name"] != PUBLIC_KEY_VARIABLE && variable["name"] != POD_UID_VARIABLE
    });
    env.extend([
        json!({"name": PUBLIC_KEY_VARIABLE, "value": public_key}),
        json!({"name": POD_UID_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}),
    ]);
}

/// Whether a container has the executor's name in its image or command, or its port in its ports,
/// probes, command or environment.
pub(crate) fn names_executor(template: &PodTemplate) -> bool {
    fn list<'a>(container: &'a Object, field: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
        container
            .get(field)
            .and_then(Value::as_array)
            .into_iter()
            .flatten()
    }
    let address_end = format!(":{PORT}");
    template.all_containers().any(|container| {
        let probes =
            ["startupProbe", "readinessProbe", "livenessProbe"].map(|probe| container.get(probe));
        let probed = probes
            .into_iter()
            .flatten()
            .flat_map(|it| [&it["httpGet"]["port"], &it["tcpSocket"]["port"]]);
        let mut ports = list(container, "ports")
            .map(|port| &port["containerPort"])
            .chain(probed);
        let address = list(container, "env")
            .filter(|it| it["name"] == "LISTEN_ADDR")
            .map(|it| &it["value"]);
        let mut words = list(container, "command")
            .chain(list(container, "args"))
            .chain(address)
            .filter_map(Value::as_str);
        text(container, "image").contains(EXECUTOR_NAME)
            || ports.any(|port| *port == PORT)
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
