//! Decides which [workspaces](crate::model::workspace) a sandbox creates, takes over and deletes.
//!
//! A label gives each of the sandbox's workspaces the index of its pod. Any later pod of that index mounts it.

use std::collections::BTreeMap;

use drover_api::sandbox::{INDEX_LABEL, NAME_LABEL};
use drover_core::{conditions::Cause, meta::MetaExt, names::is_label_value};
use drover_runtime::{Write, names};
use kube::Resource;
use serde_json::json;

use super::{assessment::Assessment, observe::Observed, pods::SandboxPod, spec::ParsedSandbox};
use crate::model::workspace::{self, ClaimTemplate, Workspace};

/// The sandbox's UID keeps the name apart from the workspaces of an earlier sandbox of the same name.
fn new_name(sandbox: &ParsedSandbox, volume: &str, index: usize) -> String {
    format!(
        "{}-{volume}-{index}-{}",
        sandbox.name(),
        names::suffix([sandbox.uid_str()])
    )
}

/// The name of the PVC for each volume of the pod at `index`, whether or not that PVC exists yet.
pub(super) fn claims_at(
    sandbox: &ParsedSandbox,
    index: usize,
) -> Result<BTreeMap<String, String>, Cause> {
    let templates = ClaimTemplate::parse_all(&sandbox.claim_templates)?.into_iter();
    let new = templates.map(|it| (it.volume.clone(), new_name(sandbox, &it.volume, index)));
    let existing = sandbox
        .workspaces_at(index)
        .iter()
        .map(|it| (it.volume().to_owned(), it.name().to_owned()));
    Ok(new.chain(existing).collect())
}

/// Whether the task or a client has released the pod at `index` for good.
fn is_released(observed: &Observed, index: usize) -> bool {
    let outcome = observed.stored_state.outcomes.get(&index);
    index < observed.sandbox.replicas()
        && (outcome.is_some_and(|it| it.is_pod_released())
            || observed.allocated.is_released_at(index))
}

fn mounts(pod: &SandboxPod, workspace: &Workspace) -> bool {
    pod.spec
        .claims
        .iter()
        .any(|it| it.claim_name == workspace.name())
}

/// Whether the only pod of a pooled sandbox is gone, and has left a workspace. The sandbox must then create the
/// next pod itself. With several pods it stays in its Pool, because leaving would cost it the other pods.
pub(super) fn has_outlived_pool_pod(observed: &Observed) -> bool {
    let sandbox = &observed.sandbox;
    let is_unmounted = |workspace: &Workspace| {
        !workspace.is_terminating() && !observed.active_pods().any(|pod| mounts(pod, workspace))
    };
    sandbox.workspaces_at(0).iter().any(|it| is_unmounted(it))
        && (sandbox.is_pooled() && sandbox.replicas() == 1 && sandbox.wants_pods())
        && (!observed.allocated.awaits_adoption && observed.allocated.error.is_none())
        && !is_released(observed, 0)
}

/// The write that makes the sandbox the only owner of `workspace`, for the pod at `index`.
pub(super) fn adopt(sandbox: &ParsedSandbox, workspace: &Workspace, index: Option<usize>) -> Write {
    let name = Some(sandbox.name()).filter(|name| is_label_value(name));
    let labels = json!({NAME_LABEL: name, INDEX_LABEL: index.map(|it| it.to_string())});
    let owners = [sandbox.controller_owner_ref(&())];
    Write::patch(
        workspace,
        json!({"metadata": {"labels": labels, "ownerReferences": owners}}),
    )
}

#[derive(Default)]
pub(super) struct WorkspaceChanges {
    pub(super) creates: Vec<Write>,
    pub(super) others: Vec<Write>,
    /// Whether a new pool pod has a workspace that would still be deleted with it.
    pub(super) delays_publishing: bool,
    templates: Vec<ClaimTemplate>,
}

impl WorkspaceChanges {
    pub(super) fn of(assessed: &Assessment<'_>) -> Self {
        let sandbox = &assessed.sandbox;
        let mut changes = Self {
            templates: ClaimTemplate::parse_all(&sandbox.claim_templates).unwrap_or_default(),
            ..Self::default()
        };
        for pod in assessed
            .live_pods()
            .filter(|pod| pod.index < sandbox.replicas())
        {
            changes.take_over(assessed, pod);
        }
        for (_, workspaces) in sandbox
            .workspaces
            .iter()
            .filter(|(index, _)| is_released(assessed, **index))
        {
            let live = workspaces.iter().filter(|it| !it.is_terminating());
            changes.others.extend(live.map(|it| Write::delete(&**it)));
        }
        if !changes.templates.is_empty() {
            let creates = assessed
                .missing_indexes()
                .flat_map(|index| changes.create_missing(sandbox, index));
            changes.creates = creates.take(drover_runtime::WRITES_PER_RECONCILE).collect();
        }
        changes
    }

    /// Whether the pod at `index` would find all its workspaces, and no pool pod can still write to them.
    pub(super) fn are_ready(&self, observed: &Observed, index: usize) -> bool {
        let existing = observed.sandbox.workspaces_at(index);
        self.missing(&observed.sandbox, index).next().is_none()
            && existing
                .iter()
                .all(|it| !it.is_terminating() && !observed.may_have_running_pool_pod)
    }

    fn missing(
        &self,
        sandbox: &ParsedSandbox,
        index: usize,
    ) -> impl Iterator<Item = &ClaimTemplate> {
        let existing = sandbox.workspaces_at(index);
        self.templates
            .iter()
            .filter(move |template| existing.iter().all(|it| it.volume() != template.volume))
    }

    fn create_missing(&self, sandbox: &ParsedSandbox, index: usize) -> Vec<Write> {
        let index_text = index.to_string();
        let labels = [(NAME_LABEL, sandbox.name()), (INDEX_LABEL, &index_text)];
        let create = |template: &ClaimTemplate| {
            template.create(
                &new_name(sandbox, &template.volume, index),
                &**sandbox,
                labels,
            )
        };
        self.missing(sandbox, index).map(create).collect()
    }

    /// Takes over the workspaces of a pool pod. Those of an earlier pod at its index lose the index, and stay until
    /// the sandbox is deleted.
    fn take_over(&mut self, observed: &Observed, pod: &SandboxPod) {
        let (sandbox, Some(pool_pod)) = (&observed.sandbox, pod.pool_pod.as_deref()) else {
            return;
        };
        for name in workspace::names_of_pool_pod(pool_pod) {
            let workspace = observed.inputs.related.pool_workspaces.get(&name);
            let is_own = workspace.is_some_and(|it| it.is_controlled_by(&**sandbox));
            self.delays_publishing |= !is_own && !pod.is_published;
            if let Some(workspace) = workspace
                && (workspace.is_controlled_by(pool_pod)
                    || (is_own && workspace.index() != Some(pod.index)))
            {
                self.others.push(adopt(sandbox, workspace, Some(pod.index)));
            }
        }
        let is_unmounted =
            |workspace: &Workspace| !observed.active_pods().any(|pod| mounts(pod, workspace));
        let earlier = sandbox
            .workspaces_at(pod.index)
            .iter()
            .map(|it| &**it)
            .filter(|it| !mounts(pod, it));
        self.others.extend(
            earlier
                .filter(|it| is_unmounted(it))
                .map(|it| adopt(sandbox, it, None)),
        );
    }
}
