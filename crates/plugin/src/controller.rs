//! Drover's four controllers, and what their Leases say about whether they are running. This module
//! does no I/O.

use std::fmt;

use clap::ValueEnum;
use drover_runtime::leader_info::{self, CONTROLLER_LABEL, LEADER_ANNOTATION, LeaderInfo};
use jiff::Timestamp;
use kube::core::SelectorExt;

use crate::{
    kind::Kind,
    object::{Fields, Object},
    render::age,
    report,
};

/// By how many seconds this machine's clock may be ahead of the cluster's.
const CLOCK_SKEW: i64 = 30;

#[derive(Clone, Copy, Debug, Eq, PartialEq, ValueEnum)]
pub(crate) enum Controller {
    #[value(name = "drover-sandbox")]
    Sandbox,
    #[value(name = "drover-batch")]
    Batch,
    #[value(name = "drover-collaset-updater")]
    CollaSet,
    #[value(name = "drover-claimset")]
    ClaimSet,
}

impl Controller {
    /// Returns the controller that serves one of [`Kind::CUSTOM`].
    pub(crate) fn of(kind: Kind) -> Self {
        match kind {
            Kind::BatchSandbox | Kind::Pool | Kind::SandboxSnapshot => Self::Sandbox,
            Kind::RadixBatch => Self::Batch,
            Kind::CNPool | Kind::CNClaimSet | Kind::CNClaim => Self::ClaimSet,
            _ => Self::CollaSet,
        }
    }
}

impl fmt::Display for Controller {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = self.to_possible_value().ok_or(fmt::Error)?;
        formatter.write_str(value.get_name())
    }
}

/// A Lease on which a controller has elected its leader.
pub(crate) struct Election {
    /// The Lease's namespace and name.
    pub(crate) lease: String,
    pub(crate) controller: String,
    pub(crate) holder: String,
    pub(crate) info: LeaderInfo,
    pub(crate) is_held_by_drover: bool,
    pub(crate) renewed: Timestamp,
    /// Why no controller holds the Lease, if none does.
    pub(crate) vacancy: Option<String>,
}

impl Election {
    pub(crate) fn of(lease: &Object, now: Timestamp) -> Self {
        let name = format!("{}/{}", lease.namespace(), lease.name());
        let holder = lease.text("/spec/holderIdentity");
        let host = leader_info::host_of(holder);
        let renewed = lease.time("/spec/renewTime").unwrap_or_default();
        let unrenewed = now.as_second() - renewed.as_second();
        let duration = i64::try_from(lease.count("/spec/leaseDurationSeconds")).unwrap_or(0);
        let vacancy = if holder.is_empty() {
            Some(format!("no replica holds the Lease {name}"))
        } else if unrenewed - CLOCK_SKEW > duration {
            Some(format!(
                "the Lease {name} was last renewed {} ago",
                age(unrenewed)
            ))
        } else {
            None
        };
        Self {
            lease: name,
            controller: lease.label(CONTROLLER_LABEL).to_owned(),
            holder: host.unwrap_or(holder).to_owned(),
            info: serde_json::from_value(lease.json_annotation(LEADER_ANNOTATION))
                .unwrap_or_default(),
            is_held_by_drover: host.is_some(),
            renewed,
            vacancy,
        }
    }

    fn is_responsible_for(&self, object: &Object) -> bool {
        let LeaderInfo {
            namespace,
            selector,
            ..
        } = &self.info;
        self.controller == Controller::of(object.kind).to_string()
            && (namespace.is_empty() || namespace == object.namespace())
            && drover_runtime::parse_selector(selector).is_ok_and(|it| it.matches(&object.labels()))
    }
}

/// Says why no controller seems to serve `object`. Returns `None` if one is running, or if nothing shows
/// that none is. A controller need not use a Lease, and a user may not be allowed to read it.
pub(crate) fn absence(object: &Object, elections: &[Election], now: Timestamp) -> Option<String> {
    let unanswered = object.edited.filter(|edited| {
        (object.is_unobserved() || object.has_stale_status()) && Some(*edited) > object.reported
    });
    let waited = unanswered.map(|edited| now.as_second() - edited.as_second());
    let waited = waited.filter(|seconds| *seconds > CLOCK_SKEW && report::is_served(object));
    let mut evidence = waited.map(|it| {
        format!(
            "none has reported on this object since it was changed {} ago",
            age(it)
        )
    });
    for election in elections.iter().filter(|it| it.is_responsible_for(object)) {
        let vacancy = election.vacancy.as_ref()?;
        // A later status shows that a controller without this Lease has taken over.
        if object
            .reported
            .is_none_or(|it| it.as_second() <= election.renewed.as_second() + CLOCK_SKEW)
        {
            evidence = Some(vacancy.clone());
        }
    }
    let controller = Controller::of(object.kind);
    Some(format!(
        "no controller seems to be running: {}; run kubectl drover check {controller}",
        evidence?
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const NOW: &str = "2030-01-01T00:10:00Z";
    const LEADER: &str = "pod-1_00ab00ab00ab00ab";

    fn election(holder: &str, renewed: &str, info: Value) -> Election {
        let metadata = json!({
            "namespace": "system",
            "labels": {CONTROLLER_LABEL: "drover-batch"},
            "annotations": {LEADER_ANNOTATION: info.to_string()},
        });
        let spec =
            json!({"holderIdentity": holder, "renewTime": renewed, "leaseDurationSeconds": 15});
        let lease = Object::fake(
            Kind::Lease,
            "l",
            json!({"metadata": metadata, "spec": spec}),
        );
        Election::of(&lease, NOW.parse().unwrap())
    }

    /// Returns a batch that was changed and reported on at these minutes. Its status is stale.
    fn batch(edited: u8, reported: u8) -> Object {
        let time = |minute| format!("2030-01-01T00:{minute:02}:00Z");
        let writes =
            json!([{"time": time(edited)}, {"time": time(reported), "subresource": "status"}]);
        let metadata =
            json!({"namespace": "team", "labels": {"shard": "a"}, "managedFields": writes});
        Object::fake(
            Kind::RadixBatch,
            "b",
            json!({"metadata": metadata, "status": {"observedGeneration": 1}}),
        )
    }

    fn absence_of(object: &Object, elections: &[Election]) -> String {
        absence(object, elections, NOW.parse().unwrap()).unwrap_or_default()
    }

    #[test]
    fn a_released_or_an_expired_lease_shows_that_no_controller_runs_until_one_reports() {
        for (holder, evidence) in [
            ("", "no replica holds the Lease system/l"),
            (LEADER, "last renewed 9m ago"),
        ] {
            let elections = [election(holder, "2030-01-01T00:01:00Z", json!({}))];
            assert!(absence_of(&batch(0, 1), &elections).contains(evidence));
            assert_eq!(absence_of(&batch(0, 5), &elections), "");
        }
    }

    #[test]
    fn only_a_leader_of_the_objects_shard_counts() {
        for (info, is_responsible) in [
            (json!({}), true),
            (json!({"namespace": "team", "selector": "shard=a"}), true),
            (json!({"namespace": "other"}), false),
            (json!({"selector": "shard=b"}), false),
        ] {
            // The leader's clock is 40 s behind.
            let leader = election(LEADER, "2030-01-01T00:09:20Z", info);
            let elections = [leader, election("", NOW, json!({}))];
            assert_eq!(
                absence_of(&batch(5, 1), &elections).is_empty(),
                is_responsible
            );
        }
    }

    #[test]
    fn without_a_lease_only_an_old_change_without_a_status_is_evidence() {
        assert_eq!(absence_of(&batch(10, 1), &[]), "");
        assert!(
            absence_of(&batch(5, 1), &[])
                .ends_with("changed 5m ago; run kubectl drover check drover-batch")
        );
    }
}
