//! The patches of a CollaSet's spec for `restart`, `undo` and `set image`.

use drover_core::conditions::stored_time;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Edit, EditError, add, with_preconditions};
use crate::object::{Fields, Object};

pub(super) fn restart(set: &Object, now: Timestamp) -> Edit {
    let time = json!(stored_time(now));
    if *set.at("/spec/restartAt") == time {
        return Edit::Unchanged("a restart was requested within this second");
    }
    let patch = with_preconditions(set, [add(["spec", "restartAt"], time)]);
    Edit::Request(patch, "restart requested".into())
}

pub(super) fn undo(set: &Object, template: &Value, number: u64) -> Edit {
    if set.at("/spec/template") == template {
        return Edit::Unchanged("it has that template already");
    }
    let patch = with_preconditions(set, [add(["spec", "template"], template.clone())]);
    Edit::Request(patch, format!("rolled back to revision {number}"))
}

pub(super) fn set_images(set: &Object, images: &[(String, String)]) -> Result<Edit, EditError> {
    let mut containers = Vec::new();
    for list in ["containers", "initContainers"] {
        let items = set.list(&format!("/spec/template/spec/{list}")).iter();
        containers.extend(
            items
                .enumerate()
                .map(|(position, container)| (list, position, container)),
        );
    }
    let is_named = |container: &Value, name: &str| name == "*" || container["name"] == name;
    let is_unknown = |name: &&String| !containers.iter().any(|(.., it)| is_named(it, name));
    if let Some(name) = images.iter().map(|(name, _)| name).find(is_unknown) {
        return Err(EditError::NoSuchContainer(name.clone()));
    }
    let changes = Vec::from_iter(containers.iter().filter_map(|(list, position, container)| {
        let (_, image) = images.iter().rfind(|(name, _)| is_named(container, name))?;
        let path = [
            "spec",
            "template",
            "spec",
            list,
            &position.to_string(),
            "image",
        ];
        (container["image"] != *image).then(|| add(path, image.clone()))
    }));
    Ok(if changes.is_empty() {
        Edit::Unchanged("it has those images already")
    } else {
        Edit::Request(with_preconditions(set, changes), "image updated".into())
    })
}
