//! Kubernetes events, sent in the background so that none delays or fails a pass.
//!
//! kube's `Recorder` is not used: it merges events of one reason and keeps the first message, which
//! would show a user the fault that they have just corrected instead of the present one.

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
use tracing::debug;

use crate::{names, process::client::in_time};

/// Beyond this many unsent events, new ones are dropped.
const BACKLOG: usize = 1024;
/// The API server's limit.
const NOTE_LIMIT: usize = 1024;
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Severity {
    Normal,
    Warning,
}

#[derive(Clone)]
pub(crate) struct Events {
    sender: mpsc::Sender<Box<Event>>,
    instance: String,
    pending: IntGauge,
}

impl Events {
    /// The handle, and the task that sends. The task ends when every handle is gone and all is sent.
    pub(crate) fn new(
        client: Client,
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
                let api = Api::<Event>::namespaced(
                    client.clone(),
                    event.metadata.namespace.as_deref().unwrap_or_default(),
                );
                if let Err(error) =
                    in_time(TIMEOUT, api.create(&PostParams::default(), &event)).await
                {
                    debug!(error = error_chain(&error), "an event was not published");
                }
                pending.dec();
            }
        };
        (events, send)
    }

    pub(super) fn publish(
        &self,
        controller: &str,
        object: &ObjectReference,
        severity: Severity,
        cause: Cause,
    ) {
        let Ok(slot) = self.sender.try_reserve() else {
            return debug!("too many events; one was dropped");
        };
        let name = names::join(
            object.name.as_deref().unwrap_or_default(),
            &format!("{:016x}", fastrand::u64(..)),
        );
        self.pending.inc();
        slot.send(Box::new(Event {
            metadata: ObjectMeta {
                name: Some(name),
                namespace: object.namespace.clone(),
                ..ObjectMeta::default()
            },
            regarding: Some(object.clone()),
            type_: Some(format!("{severity:?}")),
            action: Some("Reconcile".into()),
            reason: Some(cause.reason),
            note: Some(shorten(&cause.message, NOTE_LIMIT)),
            event_time: Some(MicroTime(Timestamp::now())),
            reporting_controller: Some(format!("drover.dev/{controller}")),
            reporting_instance: Some(self.instance.clone()),
            ..Event::default()
        }));
    }
}
