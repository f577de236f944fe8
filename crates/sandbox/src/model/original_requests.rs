//! The requests that a pod's containers had before an idle sandbox lowered them.

use std::collections::BTreeMap;

use drover_runtime::template::{PodTemplate, text};
use serde_json::json;

/// The pod's annotation with [`Requests`] as JSON. It is stored before the pod is resized.
pub(crate) const ANNOTATION: &str = "drover.dev/original-requests";

/// Quantities by the name of the container, and then by the name of the resource.
pub(crate) type Requests = BTreeMap<String, BTreeMap<String, String>>;

/// Gives a template that was copied from a pod the requests that the pod had at first.
pub(crate) fn restore_in(template: &mut PodTemplate) {
    let stored = template.annotations.remove(ANNOTATION).unwrap_or_default();
    let originals: Requests = serde_json::from_str(&stored).unwrap_or_default();
    for container in &mut template.containers {
        let amounts = originals.get(text(container, "name")).into_iter().flatten();
        let requests = container
            .get_mut("resources")
            .and_then(|it| it.get_mut("requests")?.as_object_mut());
        if let Some(requests) = requests {
            requests.extend(amounts.map(|(resource, amount)| (resource.clone(), json!(amount))));
        }
    }
}
