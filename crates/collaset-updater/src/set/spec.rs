//! Validates a set's spec. An invalid field stops only the work that depends on it.

use std::collections::{BTreeMap, HashSet};

use drover_core::conditions::Cause;
use drover_core::names::is_dns_subdomain;
use drover_runtime::spec::{self, IntOrPercent};
use kube::core::Selector;
use serde_json::Value;

use crate::{
    Options,
    api::{CollaSet, NamingPolicy, ScaleStrategy, UpgradePolicy, keys},
    model::{
        pod_template::is_managed_label,
        revision::{Content, set_fields},
    },
};

/// This limit bounds the work of a reconcile. The ResourceContext has a size limit of its own.
const MAX_REPLICAS: usize = 10_000;

pub(super) struct ValidatedSpec {
    pub(super) replicas: usize,
    pub(super) selector: Selector,
    /// The template's labels that the selector refers to. PVCs get them, so that a later set with
    /// the same selector finds the PVCs.
    pub(super) selected_labels: BTreeMap<String, String>,
    /// `None` if the templates are invalid.
    pub(super) templates: Option<ValidatedTemplates>,
    pub(super) partition: usize,
    pub(super) max_unavailable: usize,
    /// The errors in the spec. The set is `Stalled`, and does the work that is still possible.
    pub(super) errors: Vec<Cause>,
    pub(super) may_update: bool,
    pub(super) may_scale_in: bool,
    /// Whether `podToDelete`, `podToExclude` and `podToInclude` can be followed.
    pub(super) has_valid_lists: bool,
}

pub(super) struct ValidatedTemplates {
    /// The fields that a revision stores.
    pub(super) fields: Value,
    pub(super) content: Content,
}

impl ValidatedSpec {
    /// Keeps the set at its `present` size, because `error` rules out `spec.replicas`.
    pub(super) fn limit_replicas(
        &mut self,
        set: &CollaSet,
        options: &Options,
        present: usize,
        error: Cause,
    ) {
        self.replicas = present;
        self.max_unavailable = max_unavailable(set, options, present).unwrap_or(1);
        self.errors.push(error);
    }

    /// `present` is the number of instances that the set has, which replaces an invalid `replicas`.
    /// Fails only if no pod can be created at all.
    pub(super) fn of(set: &CollaSet, options: &Options, present: usize) -> Result<Self, Cause> {
        let (update, scale) = (&set.spec.update_strategy, &set.spec.scale_strategy);
        let selector = selector(set)?;
        if !scale.context.is_empty() && !is_dns_subdomain(&scale.context) {
            return Err(spec::invalid(
                "spec.scaleStrategy.context",
                "must be an object's name",
            ));
        }
        if set.spec.naming_strategy.pod_naming_suffix_policy == NamingPolicy::Unknown {
            let field = "spec.namingStrategy.podNamingSuffixPolicy";
            return Err(spec::invalid(field, "must be Random or PersistentSequence"));
        }

        let mut errors = Errors::default();
        let replicas = match spec::count("spec.replicas", set.replicas(), MAX_REPLICAS) {
            Err(error) if present == 0 => return Err(error),
            replicas => errors.collect(replicas),
        };
        let templates = errors.collect(templates(set, &selector));
        let partition = errors.collect(spec::count(
            "spec.updateStrategy.rollingUpdate.byPartition.partition",
            update.rolling_update.by_partition.partition,
            usize::MAX,
        ));
        let max_unavailable =
            errors.collect(max_unavailable(set, options, replicas.unwrap_or(present)));
        let update_strategy = errors.collect(check_update_strategy(set));
        let scale_delay = errors.collect(check_delay(
            "spec.scaleStrategy",
            scale.operation_delay_seconds,
        ));
        let has_valid_lists = errors
            .collect(check_lists(scale, set.has_sequence_names()))
            .is_some();
        // An invalid policy counts as the one that keeps the data, so nothing has to stop.
        errors.collect(check_pvc_policies(set));

        let spec = Self {
            replicas: replicas.unwrap_or(present),
            selected_labels: selected_labels(templates.as_ref(), set, &selector),
            templates,
            selector,
            partition: partition.unwrap_or(MAX_REPLICAS),
            max_unavailable: max_unavailable.unwrap_or(1),
            errors: errors.0,
            may_update: partition
                .and(max_unavailable)
                .and(update_strategy)
                .is_some(),
            // A pod that was meant to be excluded must not be deleted instead.
            may_scale_in: replicas.and(scale_delay).is_some() && has_valid_lists,
            has_valid_lists,
        };
        Ok(spec)
    }
}

#[derive(Default)]
struct Errors(Vec<Cause>);

impl Errors {
    fn collect<T>(&mut self, checked: Result<T, Cause>) -> Option<T> {
        checked.map_err(|error| self.0.push(error)).ok()
    }
}

fn selector(set: &CollaSet) -> Result<Selector, Cause> {
    let selector = spec::selector(
        "spec.selector",
        &set.spec.selector.clone().unwrap_or_default(),
    )?;
    if selector.selects_all() {
        return Err(spec::invalid("spec.selector", "is required"));
    }
    // The set would release a pod as soon as the controller changed such a label.
    let mut keys = selector
        .clone()
        .into_iter()
        .map(|expression| spec::key_of(&expression).to_owned());
    if let Some(key) = keys.find(|key| key != keys::CONTROL && is_managed_label(key)) {
        return Err(spec::invalid(
            "spec.selector",
            &format!("cannot go by {key}, which the controller writes"),
        ));
    }
    Ok(selector)
}

fn selected_labels(
    templates: Option<&ValidatedTemplates>,
    set: &CollaSet,
    selector: &Selector,
) -> BTreeMap<String, String> {
    let parsed = templates.and_then(|templates| templates.content.templates());
    let mut labels =
        parsed.map_or_else(|| set.template_labels(), |parsed| parsed.pod.labels.clone());
    let keys: HashSet<_> = selector
        .clone()
        .into_iter()
        .map(|expression| spec::key_of(&expression).to_owned())
        .collect();
    labels.retain(|key, _| keys.contains(key));
    labels
}

fn templates(set: &CollaSet, selector: &Selector) -> Result<ValidatedTemplates, Cause> {
    let fields = set_fields(&set.spec);
    let content = Content::parse_set(&fields)?;
    if !content
        .templates()
        .is_some_and(|templates| templates.is_selected_by(selector))
    {
        return Err(spec::invalid(
            "spec.selector",
            "does not match spec.template.metadata.labels",
        ));
    }
    Ok(ValidatedTemplates { fields, content })
}

fn max_unavailable(set: &CollaSet, options: &Options, replicas: usize) -> Result<usize, Cause> {
    const FIELD: &str = "spec.updateStrategy.rollingUpdate.maxUnavailable";
    let Some(limit) = &set.spec.update_strategy.rolling_update.max_unavailable else {
        return Ok(match options.max_unavailable {
            IntOrPercent::Number(number) => number,
            IntOrPercent::Percent(percent) => (replicas.saturating_mul(percent) / 100).max(1),
        });
    };
    match IntOrPercent::parse(FIELD, limit)? {
        IntOrPercent::Number(0) | IntOrPercent::Percent(0) => Err(spec::invalid(
            FIELD,
            "must not be 0, or no pod could be updated",
        )),
        limit => Ok(limit.of(replicas)),
    }
}

fn check_update_strategy(set: &CollaSet) -> Result<(), Cause> {
    let update = &set.spec.update_strategy;
    if update.pod_upgrade_policy == UpgradePolicy::Unknown {
        let error = "must be InPlaceIfPossible, InPlaceOnly, Recreate or Replace";
        return Err(spec::invalid("spec.updateStrategy.podUpgradePolicy", error));
    }
    check_delay("spec.updateStrategy", update.operation_delay_seconds)
}

fn check_delay(strategy: &str, seconds: Option<i32>) -> Result<(), Cause> {
    spec::count(
        &format!("{strategy}.operationDelaySeconds"),
        seconds.unwrap_or(0),
        usize::MAX,
    )
    .map(drop)
}

fn check_pvc_policies(set: &CollaSet) -> Result<(), Cause> {
    let retention = &set
        .spec
        .scale_strategy
        .persistent_volume_claim_retention_policy;
    for (field, policy) in [
        ("whenDeleted", &retention.when_deleted),
        ("whenScaled", &retention.when_scaled),
    ] {
        if !["", "Retain", "Delete"].contains(&&**policy) {
            let field = format!("spec.scaleStrategy.persistentVolumeClaimRetentionPolicy.{field}");
            return Err(spec::invalid(&field, "must be Retain or Delete"));
        }
    }
    if !["", "Patch", "Recreate"].contains(&&*set.spec.claim_update_policy) {
        return Err(spec::invalid(
            "spec.claimUpdatePolicy",
            "must be Patch or Recreate",
        ));
    }
    Ok(())
}

fn check_lists(scale: &ScaleStrategy, has_sequence_names: bool) -> Result<(), Cause> {
    let invalid = |field: &str, error: &str| {
        Err(spec::invalid(&format!("spec.scaleStrategy.{field}"), error))
    };
    let mut listed: HashSet<_> = scale.pod_to_delete.iter().collect();
    for (field, names) in [
        ("podToExclude", &scale.pod_to_exclude),
        ("podToInclude", &scale.pod_to_include),
    ] {
        if has_sequence_names && !names.is_empty() {
            return invalid(field, "cannot be used with PersistentSequence");
        }
        if let Some(name) = names.iter().find(|name| listed.contains(name)) {
            return invalid(field, &format!("{name:?} is also in another list"));
        }
        listed.extend(names);
    }
    Ok(())
}
