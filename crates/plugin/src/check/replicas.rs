//! Checks that a controller's pods are ready, that one of them leads, and that its version is the plugin's.

use super::{Check, Finding, Verdict};
use crate::{
    controller::Election,
    object::{Fields, Object},
    report::{ChildIndex, TreeNode},
};

/// Returns the value of a flag of the controller. Of two values the last wins.
pub(crate) fn flag<'a>(deployment: &'a Object, name: &str) -> Option<&'a str> {
    let arguments = Vec::from_iter(
        deployment
            .list("/spec/template/spec/containers/0/args")
            .iter()
            .map(|it| it.text("")),
    );
    let position = arguments
        .iter()
        .rposition(|it| it.split('=').next() == Some(name))?;
    let next = arguments
        .get(position + 1)
        .copied()
        .filter(|it| !it.starts_with("--"));
    let value = arguments
        .get(position)?
        .split_once('=')
        .map(|(_, value)| value);
    value.or(next).or(Some("true"))
}

/// `pods` are the Deployment's, and `index` has the events of its namespace.
pub(crate) fn check(deployment: &Object, pods: &[Object], index: &ChildIndex<'_>) -> Finding {
    let (ready, desired) = (
        deployment.count("/status/readyReplicas"),
        deployment.count("/spec/replicas"),
    );
    let name = format!("{}/{}", deployment.namespace(), deployment.name());
    let live_pods = pods.iter().filter(|pod| !pod.is_terminating());
    let worst = live_pods
        .map(|pod| TreeNode::of_pod(pod, index))
        .min_by_key(TreeNode::rank);
    let refusal = deployment
        .true_condition("ReplicaFailure")
        .map(|it| it.message);
    let problem = refusal.or(worst.and_then(|pod| pod.cause).map(|cause| cause.message));
    let result = match ready {
        0 => Verdict::Failed,
        _ if ready < desired || problem.is_some() => Verdict::Warning,
        _ => Verdict::Passed,
    };
    let problem = problem.map(|it| format!("; {it}")).unwrap_or_default();
    Check::Replicas.finds(
        result,
        format!("{ready} of {desired} pods of the Deployment {name} are ready{problem}"),
    )
}

/// Describes the leader of an election, and compares its version with the plugin's.
pub(crate) fn leader(election: &Election) -> [Finding; 2] {
    let (version, own) = (&election.info.version, env!("CARGO_PKG_VERSION"));
    let version = if version == own {
        Check::Version.finds(Verdict::Passed, format!("{version}, as the plugin's"))
    } else {
        Check::Version.finds(
            Verdict::Warning,
            format!("{version}, but the plugin's is {own}"),
        )
    };
    let message = format!("{} holds the Lease {}", election.holder, election.lease);
    [Check::Leader.finds(Verdict::Passed, message), version]
}
