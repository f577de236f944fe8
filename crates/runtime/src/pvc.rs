//! PersistentVolumeClaims (PVCs) that are made from an object's `volumeClaimTemplates`.

use serde_json::{Value, json};

use crate::template::{PodTemplate, without_ignored_fields};

/// The PVC of `template`, without a name or an owner. `labels` override those of the template. Unknown fields are
/// kept, so that the API server reports them.
pub fn from_template<'a>(
    template: Value,
    labels: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> Value {
    let mut pvc = without_ignored_fields(template);
    let mut all = pvc["metadata"]["labels"]
        .as_object()
        .cloned()
        .unwrap_or_default();
    all.extend(
        labels
            .into_iter()
            .map(|(key, value)| (key.to_owned(), json!(value))),
    );
    pvc["metadata"]["labels"] = all.into();
    pvc
}

/// Gives the pod the PVC `claim` as its volume called `volume`, in place of any volume of that name.
pub fn mount(pod: &mut PodTemplate, volume: &str, claim: &str) {
    let new = json!({"name": volume, "persistentVolumeClaim": {"claimName": claim}});
    let mut volumes = match pod.spec.remove("volumes") {
        Some(Value::Array(volumes)) => volumes,
        _ => Vec::new(),
    };
    match volumes
        .iter_mut()
        .find(|existing| existing["name"] == volume)
    {
        Some(existing) => *existing = new,
        None => volumes.push(new),
    }
    pod.spec.insert("volumes".into(), volumes.into());
}
