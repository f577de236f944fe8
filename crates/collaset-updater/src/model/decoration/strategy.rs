//! Validates a decoration's spec, and parses its update strategy.

use std::collections::BTreeSet;

use drover_api::schema::RawObject;
use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{spec, template::text};
use kube::core::{Selector, SelectorExt};
use serde_json::Value;

use crate::api::{DecorationTemplate, LONGEST_DECORATION_NAME, PodDecoration};
use crate::compat::decorations::{AFTER, BEFORE, INJECT_POLICY};

/// Which of the matching pods get the updated revision.
pub(crate) enum Strategy {
    All,
    Selected(Selector),
    Partition(usize),
}

/// Returns `None` if the decoration has no selector, and so matches no pod.
pub(crate) fn selector(decoration: &PodDecoration) -> Result<Option<Selector>, Cause> {
    decoration
        .spec
        .selector
        .as_ref()
        .map(|selector| spec::selector("spec.selector", selector))
        .transpose()
}

/// Checks the whole spec.
pub(crate) fn validate(decoration: &PodDecoration) -> Result<Strategy, Cause> {
    spec::within(
        "the length of metadata.name",
        decoration.name().len(),
        LONGEST_DECORATION_NAME,
    )?;
    check_template(&decoration.spec.template)?;
    // With such a label, pods would gain and lose the decoration in an endless loop.
    for expression in selector(decoration)?.into_iter().flatten() {
        let labels = decoration
            .spec
            .template
            .metadata
            .iter()
            .map(|patch| &patch.labels);
        let key = spec::key_of(&expression);
        if labels
            .filter(|labels| labels.contains_key(key))
            .any(|labels| !expression.matches(labels))
        {
            return Err(spec::invalid(
                "spec.template.metadata",
                &format!("the label {key:?} contradicts spec.selector"),
            ));
        }
    }
    const FIELD: &str = "spec.updateStrategy.rollingUpdate";
    let rolling = decoration
        .spec
        .update_strategy
        .rolling_update
        .clone()
        .unwrap_or_default();
    Ok(match (rolling.selector, rolling.partition) {
        (Some(selector), _) => {
            Strategy::Selected(spec::selector(&format!("{FIELD}.selector"), &selector)?)
        }
        (None, None | Some(0)) => Strategy::All,
        (None, Some(partition)) => Strategy::Partition(spec::count(
            &format!("{FIELD}.partition"),
            partition,
            usize::MAX,
        )?),
    })
}

/// The API server validates the rest, in a dry run of each decorated pod.
fn check_template(template: &DecorationTemplate) -> Result<(), Cause> {
    let fault = |list: &str, position: usize, field: &str, fault: &str| {
        Err(spec::invalid(
            &format!("spec.template.{list}[{position}].{field}"),
            fault,
        ))
    };
    for (position, patch) in template.metadata.iter().enumerate() {
        let is_json = |text: &String| serde_json::from_str::<Value>(text).is_ok();
        match &*patch.patch_policy {
            "" | "Retain" | "Overwrite" => {}
            "MergePatchJson" if !patch.labels.is_empty() => {
                return fault("metadata", position, "labels", "cannot be merged as JSON");
            }
            "MergePatchJson" if patch.annotations.values().all(is_json) => {}
            "MergePatchJson" => return fault("metadata", position, "annotations", "must be JSON"),
            _ => {
                return fault(
                    "metadata",
                    position,
                    "patchPolicy",
                    "must be Retain, Overwrite or MergePatchJson",
                );
            }
        }
    }
    for (position, patch) in template.primary_containers.iter().enumerate() {
        match (&*patch.target_policy, &patch.name) {
            ("" | "All" | "First" | "Last", _) | ("ByName", Some(_)) => {}
            ("ByName", None) => {
                return fault(
                    "primaryContainers",
                    position,
                    "name",
                    "is required for ByName",
                );
            }
            _ => {
                return fault(
                    "primaryContainers",
                    position,
                    "targetPolicy",
                    "must be All, First, Last or ByName",
                );
            }
        }
    }
    let has_unknown_policy = |container: &RawObject| {
        !["", BEFORE, AFTER].contains(&text(&container.to_map(), INJECT_POLICY))
    };
    if let Some(position) = template.containers.iter().position(has_unknown_policy) {
        return fault(
            "containers",
            position,
            INJECT_POLICY,
            &format!("must be {BEFORE} or {AFTER}"),
        );
    }
    let named = [
        ("containers", &template.containers),
        ("initContainers", &template.init_containers),
        ("volumes", &template.volumes),
    ];
    for (list, items) in named {
        let mut names = BTreeSet::from([String::new()]);
        if let Some(position) = items
            .iter()
            .position(|item| !names.insert(text(&item.to_map(), "name").to_owned()))
        {
            return fault(
                list,
                position,
                "name",
                "is required, and must differ from the others",
            );
        }
    }
    Ok(())
}
