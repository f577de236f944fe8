//! Finds out whom a pod's executor serves, with one unsigned call for each start of a container.

use std::{
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio::task::JoinSet;

use super::client::Client;

/// An executor may start some time after its container. The waits double, and add up to 205 s.
const FIRST_WAIT: Duration = Duration::from_millis(100);
const RETRIES: u32 = 11;

/// Whom an executor serves.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::sandbox) enum Access {
    Anyone,
    /// Those who have the private key for this public one.
    SignedWith(String),
    /// No executor has answered, and it is asked no more.
    NoAnswer,
}

/// A pod to check.
#[derive(Debug, PartialEq)]
pub(in crate::sandbox) struct Target {
    /// The pod's UID.
    pub(super) pod: String,
    pub(super) address: SocketAddr,
    /// Of all its containers. A restarted one may run another executor.
    pub(super) restarts: i32,
}

/// It ends when it is dropped.
pub(super) struct AccessCheck {
    target: Target,
    /// Whether the executor had answered a call about a task when this check began.
    was_heard: bool,
    result: Arc<OnceLock<Access>>,
    _calls: JoinSet<()>,
}

impl AccessCheck {
    pub(super) fn start(
        client: Client,
        target: Target,
        was_heard: bool,
        wake: impl Fn() + Send + 'static,
    ) -> Self {
        let result = Arc::new(OnceLock::new());
        let (address, slot) = (target.address, result.clone());
        let calls = async move {
            let mut access = client.access(address).await;
            for retry in 0..RETRIES {
                if access.is_none() {
                    tokio::time::sleep(FIRST_WAIT * (1 << retry)).await;
                    access = client.access(address).await;
                }
            }
            slot.get_or_init(|| access.unwrap_or(Access::NoAnswer));
            wake();
        };
        Self {
            target,
            was_heard,
            result,
            _calls: JoinSet::from_iter([calls]),
        }
    }

    pub(super) fn result(&self) -> Option<&Access> {
        self.result.get()
    }

    /// Whether it still stands for `target`. An executor that has come up late is asked again at once.
    pub(super) fn holds_for(&self, target: &Target, is_heard: bool) -> bool {
        let has_answer = self
            .result()
            .is_some_and(|access| *access != Access::NoAnswer);
        self.target == *target && (has_answer || self.was_heard || !is_heard)
    }
}
