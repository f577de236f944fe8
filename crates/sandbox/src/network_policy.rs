//! Deletes the [NetworkPolicy](crate::model::network) of a deleted sandbox or Pool, once none of its pods is left.

use std::sync::Arc;

use drover_api::sandbox::{NAME_LABEL, POOL_LABEL};
use drover_core::meta::MetaExt;
use drover_runtime::{Controller, Failure, Manager, Plan, View, Write};
use jiff::Timestamp;

use crate::{
    caches::Caches,
    model::network::{OwnPolicy, Subject},
};

pub(crate) fn register(manager: &mut Manager, caches: &Caches) {
    let builder = manager
        .controller("networkpolicy", &caches.policies.own)
        .unsharded()
        .watches_changes(
            &caches.sandboxes,
            when_gone(caches, Subject::Sandbox, |it| Some(MetaExt::name(it))),
        )
        .watches_changes(
            &caches.own_pods,
            when_gone(caches, Subject::Sandbox, |it| {
                MetaExt::label(it, NAME_LABEL)
            }),
        )
        .watches_changes(
            &caches.pools,
            when_gone(caches, Subject::Pool, |it| Some(MetaExt::name(it))),
        )
        .watches_changes(
            &caches.pool_pods,
            when_gone(caches, Subject::Pool, |it| MetaExt::label(it, POOL_LABEL)),
        );
    builder.build(manager, UnusedPolicies(caches.clone()));
}

/// Maps an object that has left its cache to the policy for `owner_name`, if there is such a policy.
fn when_gone<V: View>(
    caches: &Caches,
    subject: Subject,
    owner_name: fn(&V) -> Option<&str>,
) -> impl Fn(Option<&Arc<V>>, Option<&Arc<V>>) -> Option<drover_runtime::Key> + use<V> {
    let policies = caches.policies.own.clone();
    move |old, new| {
        let gone = &**old.filter(|_| new.is_none())?;
        Some(subject.policy_key(gone, owner_name(gone)?)).filter(|key| policies.get(key).is_some())
    }
}

struct UnusedPolicies(Caches);

struct Observed {
    policy: Arc<OwnPolicy>,
    is_unused: bool,
}

impl Controller for UnusedPolicies {
    type Object = OwnPolicy;
    type Observed = Observed;
    type Decision<'a> = bool;

    fn observe(&self, policy: Arc<OwnPolicy>) -> Observed {
        let caches = &self.0;
        let is_of_gone_sandbox = Subject::Sandbox.key_of(&policy).is_some_and(|key| {
            caches.sandboxes.lookup(&key).is_none()
                && caches
                    .pods_by_sandbox_name
                    .get(&*policy, key.name())
                    .is_empty()
        });
        let is_of_gone_pool = Subject::Pool.key_of(&policy).is_some_and(|key| {
            caches.pools.lookup(&key).is_none()
                && caches
                    .pods_by_pool_name
                    .get(&*policy, key.name())
                    .is_empty()
        });
        Observed {
            policy,
            is_unused: is_of_gone_sandbox || is_of_gone_pool,
        }
    }

    fn decide(observed: &Observed, _: &[Failure], _: Timestamp) -> bool {
        observed.is_unused && !observed.policy.is_terminating()
    }

    fn plan(observed: &Observed, should_delete: &bool) -> Plan {
        Plan::default().write(should_delete.then(|| Write::delete(&*observed.policy)))
    }
}
