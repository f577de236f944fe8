//! Validates a pool's spec.

use drover_api::{
    sandbox::{EVICT_LABEL, Network, PoolSpec, UnavailableLimit},
    schema::RawObject,
};
use drover_core::conditions::{Cause, Readiness};
use drover_runtime::{spec::IntOrPercent, template::PodTemplate};
use serde_json::{Value, json};

use crate::model::{
    fork::{self, ResolvedFork},
    hash,
    pool_pod::PoolPod,
    workspace::ClaimTemplate,
};

/// How to create and replace pods. An error in one field stops only what that field governs.
pub(super) struct ValidatedSpec {
    /// What the hashes cover: the template as the user wrote it, with any snapshot and claim templates.
    template_json: Option<Value>,
    pub(super) template: Result<PodTemplate, Cause>,
    pub(super) claim_templates: Vec<ClaimTemplate>,
    pub(super) network: Option<Network>,
    /// Why the snapshot of `snapshotRef` cannot be used. The template has the same error then.
    pub(super) snapshot_problem: Option<Readiness>,
    scale_limit: Result<IntOrPercent, Cause>,
    /// `None` if an update may delete no ready pod before its replacement is ready.
    pub(super) max_unavailable: Result<Option<IntOrPercent>, Cause>,
}

impl ValidatedSpec {
    pub(super) fn new(spec: &PoolSpec, fork: ResolvedFork) -> Self {
        let limit_of = |field, limit: &Option<UnavailableLimit>| {
            let parse = |value| IntOrPercent::parse(field, &value);
            let value = limit.clone().and_then(|limit| limit.max_unavailable);
            value.map(parse).transpose()
        };
        let is_positive = |limit: &IntOrPercent| {
            !matches!(limit, IntOrPercent::Number(0) | IntOrPercent::Percent(0))
        };
        let snapshot_problem = fork.clone().err();
        let fork = fork.unwrap_or_default();
        let source = fork::spec_of_pool(spec, fork.as_deref());
        let claims = &source.volume_claim_templates;
        let mut template_json = source.template.as_ref().map(RawObject::to_value);
        if fork.is_some() || !claims.is_empty() {
            let claims = Vec::from_iter(claims.iter().map(RawObject::to_value));
            template_json = Some(json!([
                template_json,
                claims,
                fork.as_ref().map(|it| &it.snapshot_uid)
            ]));
        }
        let claim_templates = ClaimTemplate::parse_all(claims);
        let template = match (&snapshot_problem, &claim_templates) {
            (Some(problem), _) => Err(problem.cause().clone()),
            (_, Err(cause)) => Err(cause.clone()),
            _ => fork::restored_template(source.template.as_ref(), fork.as_deref()).map(for_pool),
        };
        // The estimate for a target assumes that a pod is started at once for each one that is taken.
        let default_scale_limit = spec.capacity_spec.target.map_or(25, |_| 100);
        Self {
            template,
            template_json,
            claim_templates: claim_templates.unwrap_or_default(),
            network: source.network,
            snapshot_problem,
            scale_limit: limit_of("spec.scaleStrategy.maxUnavailable", &spec.scale_strategy)
                .map(|limit| limit.unwrap_or(IntOrPercent::Percent(default_scale_limit))),
            max_unavailable: limit_of("spec.updateStrategy.maxUnavailable", &spec.update_strategy)
                .map(|limit| limit.filter(is_positive)),
        }
    }

    /// How many pods may be starting or stopping at once. An invalid limit counts as 1, because
    /// lost pods must still be replaced.
    pub(super) fn scale_limit(&self) -> IntOrPercent {
        self.scale_limit.clone().unwrap_or(IntOrPercent::Number(1))
    }

    /// The first error.
    pub(super) fn error(&self) -> Option<&Cause> {
        let limit_error = self.scale_limit.as_ref().err();
        let limit_error = limit_error.or(self.max_unavailable.as_ref().err());
        self.template.as_ref().err().or(limit_error)
    }

    /// The hash that labels the pods of this template, or `None` if the template is invalid.
    pub(super) fn revision(&self) -> Option<String> {
        self.template.as_ref().ok()?;
        let json = self.template_json.as_ref()?.to_string();
        Some(hash::sha256_prefix(&json, 16))
    }

    /// The hash that identifies this template in the pool's
    /// [`TemplateRecord`](crate::model::template_record::TemplateRecord).
    pub(super) fn template_hash(&self) -> String {
        hash::template_hash(self.template_json.as_ref(), None)
    }
}

fn for_pool(mut template: PodTemplate) -> PodTemplate {
    PoolPod::strip_controller_annotations(&mut template);
    // With this label, each pod would be evicted as soon as it is created.
    template.labels.remove(EVICT_LABEL);
    template
}
