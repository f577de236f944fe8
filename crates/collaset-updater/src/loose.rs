//! The lifecycle of pods that have the control label but no set: other operators', and those let go.

use std::sync::Arc;

use drover_core::meta::MetaExt;
use drover_runtime::{Controller, Failure, Manager, Plan, Write};
use jiff::Timestamp;

use crate::{
    api::keys,
    caches::{Caches, Namespace, keys_of},
    drain_delay::DrainDelays,
    operation::{Intent, LabelChanges, Surroundings},
    pod::Pod,
};

pub(crate) fn register(manager: &mut Manager, caches: &Caches) {
    let queue = manager.control(&caches.pods, LoosePods(caches.clone()));
    // Only a pod that is in an operation or out of service waits for anything but itself.
    let waiting = caches.pods.index(|pod| {
        let waits = !pod.is_available() || pod.lifecycle.all_running().next().is_some();
        (waits && pod.set_name().is_none()).then_some("")
    });
    let for_services = waiting.clone();
    queue
        .wake_on(&caches.rules, move |rule| {
            keys_of(waiting.all(rule), |_| true)
        })
        .wake_on(&caches.services, move |service| {
            keys_of(for_services.all(service), |_| true)
        });
}

struct LoosePods(Caches);

pub(crate) struct Observed {
    pod: Arc<Pod>,
    surroundings: Surroundings,
}

pub(crate) fn observe(pod: Arc<Pod>, namespace: &impl Namespace) -> Option<Observed> {
    pod.set_name().is_none().then(|| Observed {
        surroundings: Surroundings::of(namespace, DrainDelays::default()),
        pod,
    })
}

pub(crate) fn plan(Observed { pod, surroundings }: &Observed, now: Timestamp) -> Plan {
    if pod.view.is_finished() && pod.has(keys::TO_DELETE) && !pod.is_terminating() {
        return Plan::default().write([Write::delete(&**pod)]);
    }
    // Nobody is left to carry on what a set had begun.
    let next = surroundings.next(pod, Intent::Rest, LabelChanges::new(), now);
    Plan::default().write(next.write).requeue_at(next.wake_at)
}

impl Controller for LoosePods {
    type Object = Pod;
    type Observed = Option<Observed>;
    const NAME: &'static str = "podopslifecycle";

    fn observe(&self, pod: Arc<Pod>) -> Option<Observed> {
        observe(pod.clone(), &self.0.beside(&*pod))
    }

    fn decide(observed: &Option<Observed>, now: Timestamp) -> Plan {
        observed
            .as_ref()
            .map(|observed| plan(observed, now))
            .unwrap_or_default()
    }

    fn status(_: &Option<Observed>, _: &[Failure], _: Timestamp) -> Option<()> {
        None
    }
}
