//! Validates a CollaSet's spec. An invalid field stops only the work that depends on it.

use std::collections::{BTreeMap, HashSet};

use drover_core::{conditions::Cause, names::is_dns_subdomain};
use drover_runtime::spec::{self, invalid};
use kube::core::Selector;
use serde_json::Value;

use super::update_spec::UpdateSpec;
use crate::{
    Options,
    api::{CollaSet, NamingPolicy, UpgradePolicy, keys},
    model::{
        pod_template::is_managed_label,
        revision::{RevisionContent, set_fields},
    },
};

/// This limit bounds the work of a reconcile. The ResourceContext, which stores the state of each
/// replica, has a size limit of its own.
const MAX_REPLICAS: usize = 10_000;

pub(super) struct ValidatedSpec {
    pub(super) replicas: usize,
    pub(super) selector: Selector,
    /// The template's labels that the selector refers to. PVCs get them, so that a later set with
    /// the same selector finds the PVCs.
    pub(super) selected_labels: BTreeMap<String, String>,
    /// `None` if the templates are invalid.
    pub(super) templates: Option<ValidatedTemplates>,
    pub(super) policy: UpgradePolicy,
    pub(super) update: UpdateSpec,
    /// The errors in the spec. The set is `Stalled`, and does the work that is still possible.
    pub(super) errors: Vec<Cause>,
    pub(super) may_update: bool,
    pub(super) may_scale_in: bool,
    /// Whether `podToDelete`, `podToExclude` and `podToInclude` can be followed.
    pub(super) has_valid_pod_lists: bool,
}

pub(super) struct ValidatedTemplates {
    /// The fields that a revision stores.
    pub(super) fields: Value,
    pub(super) content: RevisionContent,
}

impl ValidatedSpec {
    /// `size` is the number of replicas that the set has, which it keeps if `spec.replicas` is
    /// invalid. The validation fails only if no pod can be created at all.
    pub(super) fn of(set: &CollaSet, options: &Options, size: usize) -> Result<Self, Cause> {
        let (update, scale) = (&set.spec.update_strategy, &set.spec.scale_strategy);
        let selector = selector(set)?;
        if !scale.context.is_empty() && !is_dns_subdomain(&scale.context) {
            let field = "spec.scaleStrategy.context";
            return Err(invalid(field, "must be an object's name"));
        }
        if set.spec.naming_strategy.pod_naming_suffix_policy == NamingPolicy::Unknown {
            let field = "spec.namingStrategy.podNamingSuffixPolicy";
            return Err(invalid(field, "must be Random or PersistentSequence"));
        }

        let mut errors = Errors::default();
        let replicas = match spec::count("spec.replicas", set.replicas(), MAX_REPLICAS) {
            Err(error) if size == 0 => return Err(error),
            replicas => errors.check(replicas),
        };
        let templates = errors.check(templates(set, &selector));
        let update_spec = errors.check(UpdateSpec::of(set, options, replicas.unwrap_or(size)));
        let scale_delay = errors.check(check_delay("scaleStrategy", scale.operation_delay_seconds));
        let has_valid_pod_lists = errors.check(check_pod_lists(set)).is_some();
        // An invalid PVC policy is treated as the policy that keeps the data, so this error stops
        // no work.
        errors.check(check_pvc_policies(set));

        Ok(Self {
            replicas: replicas.unwrap_or(size),
            selected_labels: selected_labels(templates.as_ref(), set, &selector),
            templates,
            selector,
            policy: update.pod_upgrade_policy,
            errors: errors.0,
            may_update: update_spec.is_some(),
            update: update_spec.unwrap_or(UpdateSpec::INVALID),
            // Invalid pod lists stop a scale-in, which could delete a pod in `podToExclude`.
            may_scale_in: replicas.and(scale_delay).is_some() && has_valid_pod_lists,
            has_valid_pod_lists,
        })
    }

    /// Keeps the set at `size` replicas, and reports `why` it cannot have `spec.replicas`.
    pub(super) fn keep_size(&mut self, set: &CollaSet, options: &Options, size: usize, why: Cause) {
        self.replicas = size;
        self.update = UpdateSpec::of(set, options, size).unwrap_or(UpdateSpec::INVALID);
        self.errors.push(why);
    }
}

#[derive(Default)]
struct Errors(Vec<Cause>);

impl Errors {
    /// Returns the valid value, or else keeps the error.
    fn check<T>(&mut self, checked: Result<T, Cause>) -> Option<T> {
        checked.map_err(|error| self.0.push(error)).ok()
    }
}

fn selector(set: &CollaSet) -> Result<Selector, Cause> {
    const FIELD: &str = "spec.selector";
    let selector = spec::selector(FIELD, &set.spec.selector.clone().unwrap_or_default())?;
    if selector.selects_all() {
        return Err(invalid(FIELD, "is required"));
    }
    // The selector must not use a label that the controller changes, or pods would stop matching
    // and leave the set. `kusionstack.io/control` is allowed, because its value is always `true`.
    let is_managed = |key: &String| key != keys::CONTROL_LABEL && is_managed_label(key);
    if let Some(key) = label_keys(&selector).find(is_managed) {
        let error = format!("must not use the label {key}, because the controller changes it");
        return Err(invalid(FIELD, &error));
    }
    Ok(selector)
}

fn label_keys(selector: &Selector) -> impl Iterator<Item = String> {
    let expressions = selector.clone().into_iter();
    expressions.map(|expression| spec::key_of(&expression).to_owned())
}

fn selected_labels(
    templates: Option<&ValidatedTemplates>,
    set: &CollaSet,
    selector: &Selector,
) -> BTreeMap<String, String> {
    let parsed = templates.and_then(|templates| templates.content.templates());
    let mut labels =
        parsed.map_or_else(|| set.template_labels(), |parsed| parsed.pod.labels.clone());
    let keys: HashSet<_> = label_keys(selector).collect();
    labels.retain(|key, _| keys.contains(key));
    labels
}

fn templates(set: &CollaSet, selector: &Selector) -> Result<ValidatedTemplates, Cause> {
    let fields = set_fields(&set.spec);
    let content = RevisionContent::parse_set(&fields)?;
    let parsed = content.templates();
    if !parsed.is_some_and(|templates| templates.is_selected_by(selector)) {
        let error = "does not match spec.template.metadata.labels";
        return Err(invalid("spec.selector", error));
    }
    Ok(ValidatedTemplates { fields, content })
}

pub(super) fn check_delay(strategy: &str, seconds: Option<i32>) -> Result<(), Cause> {
    let field = format!("spec.{strategy}.operationDelaySeconds");
    spec::count(&field, seconds.unwrap_or(0), usize::MAX).map(drop)
}

fn check_pvc_policies(set: &CollaSet) -> Result<(), Cause> {
    let scale = &set.spec.scale_strategy;
    let retention = &scale.persistent_volume_claim_retention_policy;
    for (field, policy) in [
        ("whenDeleted", &retention.when_deleted),
        ("whenScaled", &retention.when_scaled),
    ] {
        if !["", "Retain", "Delete"].contains(&&**policy) {
            let field = format!("spec.scaleStrategy.persistentVolumeClaimRetentionPolicy.{field}");
            return Err(invalid(&field, "must be Retain or Delete"));
        }
    }
    if !["", "Patch", "Recreate"].contains(&&*set.spec.claim_update_policy) {
        let field = "spec.claimUpdatePolicy";
        return Err(invalid(field, "must be Patch or Recreate"));
    }
    Ok(())
}

/// A pod may be in only one of `podToDelete`, `podToExclude` and `podToInclude`.
fn check_pod_lists(set: &CollaSet) -> Result<(), Cause> {
    let scale = &set.spec.scale_strategy;
    let mut listed: HashSet<_> = scale.pod_to_delete.iter().collect();
    for (field, names) in [
        ("spec.scaleStrategy.podToExclude", &scale.pod_to_exclude),
        ("spec.scaleStrategy.podToInclude", &scale.pod_to_include),
    ] {
        if set.has_sequence_names() && !names.is_empty() {
            return Err(invalid(field, "cannot be used with PersistentSequence"));
        }
        if let Some(name) = names.iter().find(|name| listed.contains(name)) {
            return Err(invalid(field, &format!("{name:?} is also in another list")));
        }
        listed.extend(names);
    }
    Ok(())
}
