//! Parses and validates a sandbox's spec.
//!
//! A shard patch is an entry of `spec.shardPatches` or `spec.shardTaskPatches`. Entry `i` is a
//! strategic merge patch for the pod or the task of index `i`.

use std::{
    collections::BTreeMap,
    ops::Deref,
    sync::{Arc, LazyLock},
};

use drover_api::{
    sandbox::{BatchSandbox, BatchSandboxStatus, LABEL_OVERRIDES_ANNOTATION, Network, SourceSpec},
    schema::RawObject,
};
use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{
    json::items,
    spec::{count, invalid},
    strategic::{self, Schema},
    template::PodTemplate,
};
use serde_json::Value;

use super::pool_spec;
use crate::model::{
    allocation::MAX_POOLED,
    fork::{self, ResolvedFork},
    pause_state::stored_condition,
    workspace::{ClaimTemplate, Workspace},
};

/// The endpoints of this many pods fit the API server's 256 KiB for annotations, even as IPv6
/// addresses.
pub(super) const MAX_REPLICAS: usize = 5000;

/// A sandbox with its templates parsed. The cache keeps the templates as text, so they are parsed
/// again for each decision.
#[derive(Clone, Debug)]
pub(super) struct ParsedSandbox {
    pub(super) object: Arc<BatchSandbox>,
    /// The current templates. An [edit](super::pause::edits) changes only these, and leaves the
    /// template text in `object` out of date.
    pub(super) templates: Templates,
    pub(super) fork: ResolvedFork,
    /// The claim templates of the spec, or else those of the snapshot or of the Pool that the sandbox has left.
    pub(super) claim_templates: Vec<RawObject>,
    /// The network, from the same places.
    pub(super) network: Option<Network>,
    /// The workspaces that the sandbox controls, by the index of their pod.
    pub(super) workspaces: BTreeMap<usize, Vec<Arc<Workspace>>>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Templates {
    /// `spec.template`.
    pub(super) pod: Option<Value>,
    /// The template of the snapshot's source, which applies if the spec has none.
    pub(super) of_snapshot: Option<Value>,
    /// The template of the Pool that the sandbox has left without an edit of its spec. It overrides the spec.
    pub(super) of_pool: Option<Value>,
    /// `spec.shardPatches`.
    pub(super) pod_patches: Option<Value>,
    /// `spec.taskTemplate`.
    pub(super) task: Option<Value>,
    /// `spec.shardTaskPatches`.
    pub(super) task_patches: Option<Value>,
}

impl Deref for ParsedSandbox {
    type Target = BatchSandbox;

    fn deref(&self) -> &BatchSandbox {
        &self.object
    }
}

impl ParsedSandbox {
    pub(super) fn new(object: Arc<BatchSandbox>) -> Self {
        let parse = |raw: &Option<RawObject>| raw.as_ref().map(RawObject::to_value);
        let templates = Templates {
            pod: parse(&object.spec.template),
            of_snapshot: None,
            of_pool: None,
            pod_patches: parse(&object.spec.shard_patches),
            task: parse(&object.spec.task_template),
            task_patches: parse(&object.spec.shard_task_patches),
        };
        let mut sandbox = Self {
            templates,
            fork: Ok(None),
            claim_templates: object.spec.volume_claim_templates.clone(),
            network: object.spec.network.clone(),
            workspaces: BTreeMap::new(),
            object,
        };
        sandbox.inherit_from_pool();
        sandbox
    }

    /// Takes over what an annotation has stored of the Pool, if the sandbox has left that Pool.
    pub(super) fn inherit_from_pool(&mut self) {
        if self.has_left_pool()
            && let Some(spec) = pool_spec::stored(self)
        {
            self.templates.of_pool = self.inherit(&spec);
        }
    }

    pub(super) fn with_fork(mut self, fork: ResolvedFork) -> Self {
        if let Ok(Some(fork)) = &fork {
            self.templates.of_snapshot = self.inherit(&fork.source);
        }
        Self { fork, ..self }
    }

    /// Takes the fields that the sandbox lacks from `source`, and returns its template.
    fn inherit(&mut self, source: &SourceSpec) -> Option<Value> {
        if self.claim_templates.is_empty() {
            self.claim_templates
                .clone_from(&source.volume_claim_templates);
        }
        self.network = self.network.take().or_else(|| source.network.clone());
        source.template.as_ref().map(RawObject::to_value)
    }

    pub(super) fn with_workspaces(mut self, workspaces: &[Arc<Workspace>]) -> Self {
        for workspace in workspaces {
            if let Some(index) = workspace.index() {
                self.workspaces
                    .entry(index)
                    .or_default()
                    .push(workspace.clone());
            }
        }
        self
    }

    pub(super) fn workspaces_at(&self, index: usize) -> &[Arc<Workspace>] {
        self.workspaces.get(&index).map_or(&[], Vec::as_slice)
    }

    /// The stored status, or an empty status if there is none.
    pub(super) fn stored_status(&self) -> &BatchSandboxStatus {
        static EMPTY: LazyLock<BatchSandboxStatus> = LazyLock::new(BatchSandboxStatus::default);
        self.status.as_ref().unwrap_or(&EMPTY)
    }

    /// The reason and message of the stored condition of this type, if that condition is true.
    pub(super) fn condition(&self, type_: &str) -> Option<Cause> {
        stored_condition(self, type_)
    }

    /// Checks whether the sandbox can get any pod. An invalid shard patch affects only its own pod.
    pub(super) fn validate(&self) -> Result<(), Cause> {
        // The annotations store more for each pod if the sandbox is pooled or has tasks.
        let limit = if self.is_pooled() || self.spec.task_template.is_some() {
            MAX_POOLED
        } else {
            MAX_REPLICAS
        };
        count("spec.replicas", self.spec.replicas, limit)?;
        if self.spec.max_parallel.is_some() && self.spec.task_template.is_none() {
            return Err(invalid("spec.maxParallel", "needs spec.taskTemplate"));
        }
        // Until its snapshot is ready, a fork may have no template.
        if self.is_pooled() || self.fork.is_err() {
            return Ok(());
        }
        ClaimTemplate::parse_all(&self.claim_templates)?;
        if self.spec.snapshot_ref.is_some() && self.templates.required_pod().is_err() {
            return Err(fork::missing_template());
        }
        patch_list("spec.shardPatches", &self.templates.pod_patches)?;
        self.label_overrides()?;
        let mut template = PodTemplate::parse(self.templates.required_pod()?)?;
        match &self.fork {
            Ok(Some(fork)) if self.templates.pod_patches.is_none() => {
                fork.restore_into(&mut template)
            }
            _ => Ok(()),
        }
    }

    /// The labels to set on new pods, or to remove if the value is `None`. The server of
    /// OpenSandbox, the project that defines this API, changes the labels of running pods itself,
    /// and records those changes in an annotation.
    pub(super) fn label_overrides(&self) -> Result<BTreeMap<String, Option<String>>, Cause> {
        let text = self.annotation(LABEL_OVERRIDES_ANNOTATION);
        let text = text.filter(|text| !text.is_empty()).unwrap_or("{}");
        serde_json::from_str(text).map_err(|error| {
            let field = format!("the annotation {LABEL_OVERRIDES_ANNOTATION}");
            let fault = format!("must be a JSON object of strings and nulls: {error}");
            invalid(&field, &fault)
        })
    }
}

impl Templates {
    pub(super) fn required_pod(&self) -> Result<&Value, Cause> {
        let missing = || invalid("spec", "either template or poolRef is required");
        let template = self.of_pool.as_ref().or(self.pod.as_ref());
        template.or(self.of_snapshot.as_ref()).ok_or_else(missing)
    }

    pub(super) fn pod_patch_count(&self) -> usize {
        self.pod_patches.iter().flat_map(items).count()
    }

    /// The pod template with the shard patch of `index`.
    pub(super) fn pod_at(&self, index: usize) -> Result<PodTemplate, Cause> {
        let patches = patch_list("spec.shardPatches", &self.pod_patches)?;
        // The patches had no effect on a Pool's pods, and have none on their successors.
        let Some(patch) = patch_at(patches, index).filter(|_| self.of_pool.is_none()) else {
            return PodTemplate::parse(self.required_pod()?);
        };
        let field = format!("spec.shardPatches[{index}]");
        let patched = strategic::apply(self.required_pod()?, patch, Schema::POD)
            .map_err(|error| invalid(&field, &error.to_string()))?;
        PodTemplate::parse(patched)
            .map_err(|cause| invalid(&field, &format!("with it, {}", cause.message)))
    }
}

/// The shard patches in `field`, which must be a list if it is set.
pub(super) fn patch_list<'a>(field: &str, list: &'a Option<Value>) -> Result<&'a [Value], Cause> {
    match list {
        None => Ok(&[]),
        Some(Value::Array(patches)) => Ok(patches),
        Some(_) => Err(invalid(field, "must be a list")),
    }
}

/// The patch for `index`, or `None` if that patch is missing or null.
pub(super) fn patch_at(patches: &[Value], index: usize) -> Option<&Value> {
    patches.get(index).filter(|patch| !patch.is_null())
}
