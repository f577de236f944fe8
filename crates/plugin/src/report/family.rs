//! Which objects are below which.

use std::collections::HashMap;

use serde_json::Value;

use crate::{
    kind::Kind,
    object::{Fields, Object},
};

const HOLDER: &str = "drover.dev/holder";
const ALLOCATED: &str = "sandbox.opensandbox.io/alloc-status";
const RELEASED: &str = "sandbox.opensandbox.io/alloc-release";
const CLAIMED_BY: &str = "pool.matrixorigin.io/claimed-by";

/// The objects of one namespace.
#[derive(Default)]
pub(crate) struct Family<'a> {
    by_name: HashMap<(Kind, &'a str), &'a Object>,
    /// By the UID of their controller, and of the sandbox that holds them.
    by_parent: HashMap<String, Vec<&'a Object>>,
}

/// The UID of the sandbox that has a pool's pod.
pub(super) fn holder(pod: &Object) -> Option<String> {
    pod.json_annotation(HOLDER)["uid"]
        .as_str()
        .map(str::to_owned)
}

impl<'a> Family<'a> {
    pub(crate) fn new(objects: &'a [Object]) -> Self {
        let mut family = Self::default();
        for object in objects {
            family.by_name.insert((object.kind, object.name()), object);
            let controller = object
                .list("/metadata/ownerReferences")
                .iter()
                .find(|owner| owner["controller"] == true);
            for parent in controller
                .map(|owner| owner.text("/uid").to_owned())
                .into_iter()
                .chain(holder(object))
            {
                family.by_parent.entry(parent).or_default().push(object);
            }
        }
        family
    }

    pub(super) fn children(&self, parent: &Object) -> Vec<&'a Object> {
        let mut children = self
            .by_parent
            .get(parent.uid())
            .cloned()
            .unwrap_or_default();
        match parent.kind {
            Kind::BatchSandbox => {
                // A pod is marked only a moment after its delivery.
                let (granted, released) = (
                    parent.json_annotation(ALLOCATED),
                    parent.json_annotation(RELEASED),
                );
                let kept = granted
                    .list("/pods")
                    .iter()
                    .filter(|name| !released.list("/pods").contains(name));
                children.extend(self.pods(kept).filter(|pod| holder(pod).is_none()));
                let pool = self
                    .by_name
                    .get(&(Kind::Pool, parent.text("/spec/poolRef")));
                let waits = |busy: &Value| busy["reason"] == "WaitingForPool";
                let needs_pool = parent.holds("PoolAllocationPending")
                    || parent.condition("Reconciling").is_some_and(waits);
                children.extend(pool.filter(|_| needs_pool));
            }
            // It controls its claims' pods, which are shown below those claims.
            Kind::CNClaimSet => children.retain(|child| child.kind != Kind::Pod),
            Kind::CNClaim => {
                let named = [
                    parent.at("/spec/podName"),
                    parent.at("/spec/sourcePod/podName"),
                ];
                children.extend(
                    self.pods(named)
                        .filter(|pod| pod.label(CLAIMED_BY) == parent.name()),
                );
            }
            Kind::PodDecoration => {
                let pods = parent
                    .list("/status/details")
                    .iter()
                    .flat_map(|set| set.list("/pods"));
                children.extend(self.pods(pods.map(|pod| &pod["name"])));
            }
            _ => {}
        }
        // No kind is a part of its own parts, so owner references that form a circle do no harm.
        children.retain(|child| parent.kind.parts().contains(&child.kind));
        // By length first, so that `web-9` comes before `web-10`.
        children.sort_by_key(|child| (child.kind, child.name().len(), child.name()));
        children.dedup_by_key(|child| child.uid());
        children
    }

    fn pods<'b>(
        &self,
        names: impl IntoIterator<Item = &'b Value>,
    ) -> impl Iterator<Item = &'a Object> {
        names
            .into_iter()
            .filter_map(|name| self.by_name.get(&(Kind::Pod, name.as_str()?)).copied())
    }
}
