use std::collections::{BTreeMap, BTreeSet};

use drover_runtime::template::{Object, PodTemplate, text};

/// The difference between two templates, where a running pod can take it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct InPlace {
    /// The new image of each container whose image changed.
    pub(super) images: BTreeMap<String, String>,
    /// `None` for a key that was dropped.
    pub(super) labels: BTreeMap<String, Option<String>>,
    pub(super) annotations: BTreeMap<String, Option<String>>,
    pub(super) added_finalizers: Vec<String>,
    pub(super) dropped_finalizers: Vec<String>,
}

impl InPlace {
    /// Compares two templates; the live pod plays no part. The error is the first field that only a
    /// new pod can take: any but the metadata and the images of regular containers.
    pub(crate) fn between(old: &PodTemplate, new: &PodTemplate) -> Result<Self, String> {
        if old.containers.len() != new.containers.len() {
            return Err("spec.containers".into());
        }
        if let Some(field) = differing(&old.spec, &new.spec).next() {
            return Err(format!("spec.{field}"));
        }
        let mut images = BTreeMap::new();
        for (position, (old, new)) in old.containers.iter().zip(&new.containers).enumerate() {
            for field in differing(old, new) {
                if field != "image" {
                    return Err(format!("spec.containers[{position}].{field}"));
                }
                images.insert(text(new, "name").to_owned(), text(new, "image").to_owned());
            }
        }
        let only_in = |these: &[String], those: &[String]| {
            these.iter().filter(|f| !those.contains(f)).cloned().collect()
        };
        Ok(Self {
            images,
            labels: changes(&old.labels, &new.labels),
            annotations: changes(&old.annotations, &new.annotations),
            added_finalizers: only_in(&new.finalizers, &old.finalizers),
            dropped_finalizers: only_in(&old.finalizers, &new.finalizers),
        })
    }
}

fn differing<'a>(old: &'a Object, new: &'a Object) -> impl Iterator<Item = &'a String> {
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    keys.into_iter().filter(|key| old.get(*key) != new.get(*key))
}

fn changes(
    old: &BTreeMap<String, String>,
    new: &BTreeMap<String, String>,
) -> BTreeMap<String, Option<String>> {
    let changed = old.keys().chain(new.keys()).filter(|key| old.get(*key) != new.get(*key));
    changed.map(|key| (key.clone(), new.get(key).cloned())).collect()
}
