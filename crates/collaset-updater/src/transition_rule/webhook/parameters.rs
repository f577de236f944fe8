//! The values that a rule sends to its web service for one pod.

use serde_json::Value;

use crate::api::WebhookParameter;

/// Whether any of `parameters` is taken from the pod.
pub(super) fn need_pod(parameters: &[WebhookParameter]) -> bool {
    parameters
        .iter()
        .any(|parameter| field_path(parameter).is_some())
}

/// The object with the value of each of `parameters` for `pod`.
pub(super) fn of(parameters: &[WebhookParameter], pod: &Value) -> Value {
    let value =
        |it: &WebhookParameter| field_path(it).map_or(it.value.clone(), |path| field(pod, path));
    parameters.iter().map(|it| (&*it.key, value(it))).collect()
}

fn field_path(parameter: &WebhookParameter) -> Option<&str> {
    Some(
        &parameter
            .value_from
            .as_ref()?
            .field_ref
            .as_ref()?
            .field_path,
    )
}

/// `path` is a path of the downward API, or any dotted path into the pod.
fn field(pod: &Value, path: &str) -> String {
    let (dotted, key) = path
        .strip_suffix("']")
        .and_then(|it| it.split_once("['"))
        .unzip();
    let keys = dotted.unwrap_or(path).split('.').chain(key);
    match keys.fold(pod, |value, key| &value[key]) {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Object(map) if ["metadata.labels", "metadata.annotations"].contains(&path) => {
            Vec::from_iter(map.iter().map(|(key, value)| format!("{key}={value}"))).join("\n")
        }
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::field;

    #[test]
    fn each_kind_of_path_gives_text() {
        let pod =
            json!({"metadata": {"labels": {"a.b/c": "1", "d": "2"}}, "spec": {"priority": 3}});
        let paths = [
            "metadata.labels['a.b/c']",
            "metadata.labels",
            "spec",
            "spec.priority",
            "status.podIP",
        ];
        let expected = ["1", "a.b/c=\"1\"\nd=\"2\"", r#"{"priority":3}"#, "3", ""];
        assert_eq!(paths.map(|path| field(&pod, path)), expected);
    }
}
