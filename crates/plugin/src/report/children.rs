//! Finds the children of an object: the objects that it controls or uses.
//!
//! Most children have a controller owner reference to their parent, but three kinds use pods that
//! they do not control. A BatchSandbox can be granted pods by a Pool, a CNClaim binds an existing
//! pod, and a PodDecoration adds to other owners' pods. [`Kind`] describes each kind.

use std::{cell::RefCell, cmp::Reverse, collections::HashMap};

use drover_api::{
    claimset::{
        CNClaim, CNClaimSpec,
        keys::{CLAIMED_BY_LABEL, PHASE_LABEL, POOL_NAME_LABEL},
    },
    collaset::{PodDecoration, keys::PRE_PULL_LABEL},
    sandbox::{ALLOC_RELEASE_ANNOTATION, ALLOC_STATUS_ANNOTATION},
};
use drover_core::conditions::{READY, RECONCILING};
use kube::core::{Selector, SelectorExt};

use super::TreeNode;
use crate::{
    kind::Kind,
    object::{Fields, Object},
    sandbox::holder_uid,
};

/// An index of the objects of one namespace.
#[derive(Default)]
pub(crate) struct ChildIndex<'a> {
    by_name: HashMap<(Kind, &'a str), &'a Object>,
    /// The objects by the UID of their controller, and pool pods also by the UID of their holder.
    by_parent: HashMap<String, Vec<&'a Object>>,
    /// The events by the UID of their object, with the latest first.
    events: HashMap<&'a str, Vec<&'a Object>>,
    /// The pods that are meant for claims, and are not ready.
    unready_idle_pods: Vec<&'a Object>,
    /// The tree nodes of the pools for which objects wait, by UID. Thousands can wait for one pool.
    pub(super) pools: RefCell<HashMap<String, TreeNode>>,
}

impl<'a> ChildIndex<'a> {
    pub(crate) fn new(objects: &'a [Object]) -> Self {
        let mut index = Self::default();
        for object in objects {
            if object.kind == Kind::Event {
                let events = index.events.entry(object.text("/involvedObject/uid"));
                events.or_default().push(object);
                continue;
            }
            if object.label(PHASE_LABEL) == "Idle" && !object.is_condition_true(READY) {
                index.unready_idle_pods.push(object);
            }
            index.by_name.insert((object.kind, object.name()), object);
            let controller = object
                .list("/metadata/ownerReferences")
                .iter()
                .find(|owner| owner["controller"] == true);
            for parent in controller
                .map(|owner| owner.text("/uid").to_owned())
                .into_iter()
                .chain(holder_uid(object))
            {
                index.by_parent.entry(parent).or_default().push(object);
            }
        }
        for events in index.events.values_mut() {
            events.sort_by_cached_key(|event| Reverse(event.last_seen()));
        }
        index
    }

    /// Returns the events about `object`, with the latest first.
    pub(super) fn events(&self, object: &Object) -> impl Iterator<Item = &'a Object> + use<'a, '_> {
        self.events.get(object.uid()).into_iter().flatten().copied()
    }

    pub(super) fn children(&self, parent: &Object) -> Vec<&'a Object> {
        let mut children = self
            .by_parent
            .get(parent.uid())
            .cloned()
            .unwrap_or_default();
        match parent.kind {
            Kind::BatchSandbox => {
                // The Pool marks a pod only some time after the grant, so the pods that the sandbox
                // has published count too.
                let published = parent.json_annotation(ALLOC_STATUS_ANNOTATION);
                let released = parent.json_annotation(ALLOC_RELEASE_ANNOTATION);
                let unreleased = published
                    .list("/pods")
                    .iter()
                    .filter(|name| !released.list("/pods").contains(name))
                    .filter_map(|name| name.as_str());
                children.extend(
                    self.pods(unreleased)
                        .filter(|pod| holder_uid(pod).is_none()),
                );
                // The Pool is shown only while the sandbox waits for a grant, because the Pool may
                // then be the root cause.
                let needs_pool = parent.is_condition_true("PoolAllocationPending")
                    || parent
                        .condition(RECONCILING)
                        .is_some_and(|condition| condition.reason == "WaitingForPool");
                if needs_pool && let Some(spec) = parent.sandbox_spec() {
                    children.extend(self.get(Kind::Pool, &spec.pool_ref));
                }
            }
            // A CNClaimSet controls the pods of its claims, but those pods are shown under the
            // claims.
            Kind::CNClaimSet => children.retain(|child| child.kind != Kind::Pod),
            Kind::CNClaim
                if matches!(parent.text("/status/phase"), "" | "Pending")
                    && parent.text("/spec/podName").is_empty() =>
            {
                children.extend(self.pool_of(&parent.spec::<CNClaim>()));
            }
            Kind::CNClaim => {
                let spec = parent.spec::<CNClaim>();
                // A claim holds both of its pods until its migration ends.
                let source = spec.source_pod.map(|source| source.pod_name);
                let named = [&spec.pod_name].into_iter().chain(&source);
                children.extend(
                    self.pods(named)
                        .filter(|pod| pod.label(CLAIMED_BY_LABEL) == parent.name()),
                );
            }
            // The set's own message reports a failed pull. A pull pod that has done its job looks failed.
            Kind::CollaSet => children.retain(|pod| pod.label(PRE_PULL_LABEL).is_empty()),
            Kind::PodDecoration => {
                let details = parent.status::<PodDecoration>().details;
                let pods = details.iter().flat_map(|set| &set.pods);
                children.extend(self.pods(pods.map(|pod| &pod.name)));
            }
            _ => {}
        }
        // No kind can be its own descendant, so a cycle of owner references cannot cause endless
        // recursion.
        children.retain(|child| parent.kind.descendant_kinds().contains(&child.kind));
        // Sort by length first, so that `web-9` comes before `web-10`.
        children.sort_by_key(|child| (child.kind, child.name().len(), child.name()));
        children.dedup_by_key(|child| child.uid());
        children
    }

    /// Returns the CNPool for which a claim waits. Of any other pool it returns a pod that is not ready.
    fn pool_of(&self, claim: &CNClaimSpec) -> Option<&'a Object> {
        let selector = Selector::try_from(claim.selector.clone().unwrap_or_default()).ok()?;
        let is_match = |pod: &&Object| {
            (claim.pool_name.is_empty() || pod.label(POOL_NAME_LABEL) == claim.pool_name)
                && selector.matches(&pod.labels())
        };
        self.get(Kind::CNPool, &claim.pool_name)
            .or_else(|| self.unready_idle_pods.iter().copied().find(is_match))
    }

    /// Whether a Pool has granted `pod` to a sandbox.
    pub(super) fn is_granted(&self, pod: &Object) -> bool {
        holder_uid(pod).is_some()
    }

    pub(super) fn get(&self, kind: Kind, name: &str) -> Option<&'a Object> {
        self.by_name.get(&(kind, name)).copied()
    }

    fn pods(&self, names: impl IntoIterator<Item: AsRef<str>>) -> impl Iterator<Item = &'a Object> {
        names
            .into_iter()
            .filter_map(|name| self.get(Kind::Pod, name.as_ref()))
    }
}
