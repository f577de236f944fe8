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
};

/// By how many seconds this machine's clock may be ahead of a leader's.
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
    /// Why none of Drover's replicas leads, if none does.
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
        } else if host.is_none() {
            Some(format!(
                "another controller, {holder}, holds the Lease {name}"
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
pub(crate) fn absence(
    object: &Object,
    elections: &[Election],
    is_status_overdue: bool,
) -> Option<String> {
    let mut evidence = is_status_overdue.then_some("the object's status is out of date");
    for election in elections.iter().filter(|it| it.is_responsible_for(object)) {
        evidence = Some(election.vacancy.as_deref()?);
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

    fn absence_of(kind: Kind, elections: &[Election], is_overdue: bool) -> String {
        let metadata = json!({"namespace": "team", "labels": {"shard": "a"}});
        let object = Object::fake(kind, "b", json!({"metadata": metadata}));
        absence(&object, elections, is_overdue).unwrap_or_default()
    }

    #[test]
    fn a_released_an_expired_or_a_foreign_lease_shows_that_no_controller_runs() {
        for (holder, renewed, evidence) in [
            ("", NOW, "no replica holds the Lease system/l"),
            (LEADER, "2030-01-01T00:00:00Z", "last renewed 10m ago"),
            (
                "go_6f1c2f0e-5a7b-4c1d-9e3f-0a1b2c3d4e5f",
                NOW,
                "another controller, go_6f1c",
            ),
        ] {
            let elections = [election(holder, renewed, json!({}))];
            assert!(absence_of(Kind::RadixBatch, &elections, false).contains(evidence));
            assert_eq!(absence_of(Kind::CollaSet, &elections, false), "");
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
                absence_of(Kind::RadixBatch, &elections, true).is_empty(),
                is_responsible
            );
        }
    }

    #[test]
    fn without_a_lease_only_an_overdue_status_is_evidence() {
        assert_eq!(absence_of(Kind::Pool, &[], false), "");
        assert!(absence_of(Kind::Pool, &[], true).ends_with("check drover-sandbox"));
    }
}
