//! The Lease of a CNClaim with `spec.leaseDurationSeconds`, and the timer that finds out when it has expired.
//!
//! Any change of the Lease is a renewal. The timer measures from when this process saw the change, so neither the
//! client's clock nor an outage of the controller matters. In the second half of the duration the timer reads the
//! Lease several times. If a read fails, the client may have been unable to renew, and the timer starts again.

use std::time::Duration;

use drover_api::claimset::{CNClaim, keys};
use drover_core::meta::MetaExt;
use drover_runtime::{Task, TaskContext, Write, template::controlled_by};
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::model::{LeaseView, claim::has_ended};

/// The number of reads in the second half of the duration.
const READS: u32 = 5;
const READ_TIMEOUT: Duration = Duration::from_secs(2);
/// If the claim has not ended this long after its Lease expired, writes are probably failing, and with them the
/// client's renewals. The timer then starts again.
const REPORT_DURATION: Duration = Duration::from_secs(3);

/// Creates the claim's Lease. Returns `None` if the claim needs none.
pub(super) fn create(claim: &CNClaim) -> Option<Write> {
    let lease = json!({
        "metadata": {"labels": {keys::LEASE_LABEL: claim.uid_str()}, "ownerReferences": [controlled_by(claim)]},
        "spec": {"leaseDurationSeconds": claim.spec.lease_duration_seconds?},
    });
    // The prefix keeps a claim from taking the name that a program uses for its leader election.
    let name = format!("cnclaim-{}", claim.name());
    Some(Write::create::<LeaseView>(&name, lease))
}

/// The latest renewal of a Lease.
#[derive(Clone, PartialEq)]
pub(super) struct Renewal {
    lease: String,
    resource_version: Option<String>,
    pub(super) duration: Duration,
}

impl Renewal {
    /// Returns `None` unless the claim holds a pod and needs renewals.
    pub(super) fn of(claim: &CNClaim, lease: &LeaseView) -> Option<Self> {
        let seconds = claim.spec.lease_duration_seconds?.try_into().ok()?;
        (claim.is_ready() && !has_ended(claim)).then(|| Self {
            lease: lease.name().to_owned(),
            resource_version: lease.resource_version(),
            duration: Duration::from_secs(seconds),
        })
    }
}

/// Reports whether its input has expired.
pub(super) struct LeaseTimer(pub(super) Client);

impl Task for LeaseTimer {
    type Id = ();
    type Input = Renewal;
    type Output = bool;

    async fn run(&self, context: &TaskContext<Self>) {
        let leases = Api::<LeaseView>::namespaced(self.0.clone(), context.object().namespace());
        loop {
            let renewal = context.input();
            let read = || async {
                let lease = timeout(READ_TIMEOUT, leases.get(&renewal.lease)).await;
                lease.ok()?.ok()?.resource_version()
            };
            let report_expiry = async {
                until_expired(&renewal, read).await;
                context.report(true);
                sleep(REPORT_DURATION).await;
                context.report(false);
            };
            tokio::select! {
                () = context.input_changed() => {}
                () = report_expiry => {}
            }
        }
    }
}

/// `read` returns the Lease's present `resourceVersion`, or `None` if the API server does not answer.
async fn until_expired<F: Future<Output = Option<String>>>(
    renewal: &Renewal,
    read: impl Fn() -> F,
) {
    let (half, mut known) = (renewal.duration / 2, renewal.resource_version.clone());
    'duration: loop {
        if known.is_some() {
            sleep(half).await;
        }
        for _ in 0..READS {
            sleep(half / READS).await;
            let version = read().await;
            if version.is_none() || version != known {
                known = version;
                continue 'duration;
            }
        }
        return;
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    /// When a Lease of 100 s expires, given its version at each second.
    async fn expiry(version_at: impl Fn(u64) -> Option<&'static str>) -> u64 {
        let renewal = Renewal {
            lease: String::new(),
            resource_version: Some("1".into()),
            duration: Duration::from_secs(100),
        };
        let start = Instant::now();
        let read = || async { version_at(start.elapsed().as_secs()).map(str::to_owned) };
        until_expired(&renewal, read).await;
        start.elapsed().as_secs()
    }

    #[tokio::test(start_paused = true)]
    async fn a_lease_expires_a_whole_duration_after_a_renewal_or_an_outage() {
        assert_eq!(expiry(|_| Some("1")).await, 100);
        let missed_by_the_watch = |second| Some(if second < 95 { "1" } else { "2" });
        assert_eq!(expiry(missed_by_the_watch).await, 200);
        let outage = |second| (!(20..500).contains(&second)).then_some("1");
        assert_eq!(expiry(outage).await, 600);
    }
}
