//! Kubernetes events. They are sent in the background, so that none delays or fails a reconcile.
//!
//! kube's `Recorder` is not used, because it merges the events of one reason and keeps the first message.
//! Users would then see the fault that they have just corrected, and not the present one.

use std::time::Duration;

use drover_core::{
    conditions::Cause,
    text::{error_chain, shorten},
};
use jiff::Timestamp;
use k8s_openapi::{
    api::{core::v1::ObjectReference, events::v1::Event},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
};
use kube::{Api, Client, api::PostParams};
use prometheus::IntGauge;
use tokio::sync::mpsc;
use tracing::{debug, warn};

use super::Reconciler;
use crate::{
    Controller,
    clock::Clock,
    error::retry_after,
    names,
    rate_limit::{Rate, TokenBucket},
    write::EventType,
};

/// When this many events are unsent, new ones are dropped.
const BACKLOG: usize = 1024;
/// The API server's limit on the length of a message.
const NOTE_LIMIT: usize = 1024;

/// Each object has this budget for its Normal events, and another for its Warnings. The burst is client-go's.
const EVENT_RATE: Rate = Rate {
    burst: 25,
    interval: Duration::from_secs(10),
};

/// The state of one object's events, which is kept between reconciles.
#[derive(Default, PartialEq)]
pub(super) struct EventState {
    /// The budget of each [`EventType`].
    budgets: [TokenBucket; 2],
    /// The warnings that have been published and still hold.
    warned: Vec<Cause>,
}

impl<C: Controller> Reconciler<C> {
    /// Publishes an event. Returns `false` if the object's budget is spent, or the backlog is full.
    pub(super) fn publish(
        &self,
        object: &ObjectReference,
        state: &mut EventState,
        type_: EventType,
        cause: &Cause,
    ) -> bool {
        state.budgets[type_ as usize].take(EVENT_RATE, self.env.clock.instant())
            && self.env.events.send(self.config.name, object, type_, cause)
    }

    /// Publishes and logs a Warning. Returns `false` if the object's budget is spent, or the backlog is full.
    pub(super) fn publish_warning(
        &self,
        object: &ObjectReference,
        state: &mut EventState,
        cause: &Cause,
    ) -> bool {
        let is_published = self.publish(object, state, EventType::Warning, cause);
        if is_published {
            warn!(
                reason = cause.reason,
                detail = cause.message,
                "the object has a problem"
            );
        }
        is_published
    }

    /// Takes all warnings that hold now, and publishes those that did not hold in the last reconcile.
    pub(super) fn warn(
        &self,
        object: &ObjectReference,
        state: &mut EventState,
        mut warnings: Vec<Cause>,
    ) {
        warnings.retain(|cause| {
            state.warned.contains(cause) || self.publish_warning(object, state, cause)
        });
        state.warned = warnings;
    }
}

/// A handle to the task that sends the events of a process.
#[derive(Clone)]
pub(crate) struct Events {
    sender: mpsc::Sender<Box<Event>>,
    instance: String,
    pending: IntGauge,
}

impl Events {
    /// Returns the handle and the task. The task ends when every handle is gone and every event is sent.
    pub(crate) fn new(
        client: Client,
        clock: Clock,
        instance: &str,
        pending: IntGauge,
    ) -> (Self, impl Future<Output = ()> + use<>) {
        let (sender, mut receiver) = mpsc::channel::<Box<Event>>(BACKLOG);
        let events = Self {
            sender,
            instance: shorten(instance, 128),
            pending: pending.clone(),
        };
        let send = async move {
            while let Some(event) = receiver.recv().await {
                let namespace = event.metadata.namespace.as_deref().unwrap_or_default();
                let api = Api::<Event>::namespaced(client.clone(), namespace);
                if let Err(error) = api.create(&PostParams::default(), &event).await {
                    debug!(error = error_chain(&error), "an event was not published");
                    clock.sleep(retry_after(&error).unwrap_or_default()).await;
                }
                pending.dec();
            }
        };
        (events, send)
    }

    fn send(
        &self,
        controller: &str,
        object: &ObjectReference,
        type_: EventType,
        cause: &Cause,
    ) -> bool {
        let Ok(permit) = self.sender.try_reserve() else {
            debug!("too many events; one was dropped");
            return false;
        };
        let name = names::join(
            object.name.as_deref().unwrap_or_default(),
            &format!("{:016x}", fastrand::u64(..)),
        );
        // The API server keeps the events of cluster-scoped objects in the default namespace.
        let namespace = object.namespace.as_deref().unwrap_or("default");
        self.pending.inc();
        permit.send(Box::new(Event {
            metadata: ObjectMeta {
                name: Some(name),
                namespace: Some(namespace.into()),
                ..ObjectMeta::default()
            },
            regarding: Some(object.clone()),
            type_: Some(format!("{type_:?}")),
            action: Some("Reconcile".into()),
            reason: Some(cause.reason.clone()),
            note: Some(shorten(&cause.message, NOTE_LIMIT)),
            event_time: Some(MicroTime(Timestamp::now())),
            reporting_controller: Some(format!("drover.dev/{controller}")),
            reporting_instance: Some(self.instance.clone()),
            ..Event::default()
        }));
        true
    }
}
