//! Validates the spec of a PodDecoration, and parses its update strategy.

use std::collections::BTreeSet;

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{spec, template::text};
use kube::core::{Selector, SelectorExt};
use serde_json::Value;

use crate::{
    api::{DecorationTemplate, LONGEST_DECORATION_NAME, PodDecoration},
    compat::decorations::{INJECT_AFTER, INJECT_BEFORE, INJECT_POLICY},
};

/// Which of the matching pods get the updated revision.
pub(crate) enum Strategy {
    All,
    Selected(Selector),
    /// This many pods, across all CollaSets, keep their old revisions.
    Partition(usize),
}

/// Returns `None` if the decoration has no selector, and so matches no pod.
pub(crate) fn selector(decoration: &PodDecoration) -> Result<Option<Selector>, Cause> {
    let parse = |selector| spec::selector("spec.selector", selector);
    decoration.spec.selector.as_ref().map(parse).transpose()
}

/// Checks the whole spec.
pub(crate) fn validate(decoration: &PodDecoration) -> Result<Strategy, Cause> {
    let (length, template) = (decoration.name().len(), &decoration.spec.template);
    spec::within(
        "the length of metadata.name",
        length,
        LONGEST_DECORATION_NAME,
    )?;
    check_template(template)?;
    // If a decoration added a label that its own selector rejects, pods would gain and lose the
    // decoration in an endless loop.
    for expression in selector(decoration)?.into_iter().flatten() {
        let key = spec::key_of(&expression);
        let mut added = template.metadata.iter().map(|patch| &patch.labels);
        if added.any(|labels| labels.contains_key(key) && !expression.matches(labels)) {
            let fault = format!("the label {key:?} contradicts spec.selector");
            return Err(spec::invalid("spec.template.metadata", &fault));
        }
    }
    let field = |name| format!("spec.updateStrategy.rollingUpdate.{name}");
    let rolling = decoration.spec.update_strategy.rolling_update.clone();
    let rolling = rolling.unwrap_or_default();
    match (rolling.selector, rolling.partition) {
        (Some(selector), _) => {
            spec::selector(&field("selector"), &selector).map(Strategy::Selected)
        }
        (None, None | Some(0)) => Ok(Strategy::All),
        (None, Some(count)) => {
            spec::count(&field("partition"), count, usize::MAX).map(Strategy::Partition)
        }
    }
}

/// Checks the fields that a pod does not have. The API server validates the rest, in a dry run of each
/// decorated pod.
fn check_template(template: &DecorationTemplate) -> Result<(), Cause> {
    let is_json = |text: &String| serde_json::from_str::<Value>(text).is_ok();
    check_each("metadata", &template.metadata, |patch| {
        match &*patch.patch_policy {
            "" | "Retain" | "Overwrite" => None,
            "MergePatchJson" if !patch.labels.is_empty() => {
                Some(("labels", "cannot be merged as JSON"))
            }
            "MergePatchJson" if patch.annotations.values().all(is_json) => None,
            "MergePatchJson" => Some(("annotations", "must be JSON")),
            _ => Some(("patchPolicy", "must be Retain, Overwrite or MergePatchJson")),
        }
    })?;
    check_each(
        "primaryContainers",
        &template.primary_containers,
        |patch| match (&*patch.target_policy, &patch.name) {
            ("" | "All" | "First" | "Last", _) | ("ByName", Some(_)) => None,
            ("ByName", None) => Some(("name", "is required for ByName")),
            _ => Some(("targetPolicy", "must be All, First, Last or ByName")),
        },
    )?;
    let unknown_policy = format!("must be {INJECT_BEFORE} or {INJECT_AFTER}");
    check_each("containers", &template.containers, |container| {
        let is_known =
            ["", INJECT_BEFORE, INJECT_AFTER].contains(&text(&container.to_map(), INJECT_POLICY));
        (!is_known).then_some((INJECT_POLICY, &*unknown_policy))
    })?;
    for (list, items) in [
        ("containers", &template.containers),
        ("initContainers", &template.init_containers),
        ("volumes", &template.volumes),
    ] {
        let mut names = BTreeSet::from([String::new()]);
        check_each(list, items, |item| {
            let is_new = names.insert(text(&item.to_map(), "name").to_owned());
            (!is_new).then_some(("name", "is required, and must differ from the others"))
        })?;
    }
    Ok(())
}

/// Checks the `items` of `spec.template.<list>`. `check` returns an invalid field of an item, and what is
/// wrong with it.
fn check_each<'a, T>(
    list: &str,
    items: &[T],
    mut check: impl FnMut(&T) -> Option<(&'a str, &'a str)>,
) -> Result<(), Cause> {
    for (position, item) in items.iter().enumerate() {
        if let Some((field, fault)) = check(item) {
            let field = format!("spec.template.{list}[{position}].{field}");
            return Err(spec::invalid(&field, fault));
        }
    }
    Ok(())
}
