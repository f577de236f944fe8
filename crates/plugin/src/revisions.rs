//! The revisions of a CollaSet, which are ControllerRevisions that each hold one of its templates.

use serde_json::Value;

use crate::{
    cluster::Cluster,
    error::Error,
    kind::Kind,
    object::{Fields, Object},
};

/// Lists the ControllerRevisions of the namespace's workloads.
pub(crate) async fn list_all(cluster: &Cluster) -> Result<Vec<Object>, Error> {
    cluster
        .list_labelled(Kind::ControllerRevision, "controller.kubernetes.io/hash")
        .await
}

/// Lists the revisions that `owner` controls, oldest first.
pub(crate) async fn list(cluster: &Cluster, owner: &Object) -> Result<Vec<Object>, Error> {
    let mut revisions = list_all(cluster).await?;
    revisions.retain(|revision| revision.is_controlled_by(owner));
    revisions.sort_by_key(number);
    Ok(revisions)
}

pub(crate) fn number(revision: &Object) -> u64 {
    revision.count("/revision")
}

pub(crate) fn find<'a>(
    set: &Object,
    revisions: &'a [Object],
    wanted: u64,
) -> Result<&'a Object, Error> {
    let found = revisions.iter().find(|revision| number(revision) == wanted);
    found.ok_or_else(|| Error::NoRevision {
        target: set.target(),
        number: wanted,
    })
}

/// The revision that `undo` goes to by default: the current one during a rollout, and else the one before it.
pub(crate) fn previous<'a>(set: &Object, revisions: &'a [Object]) -> Option<&'a Object> {
    let mut others = revisions
        .iter()
        .rev()
        .filter(|it| it.name() != set.text("/status/updatedRevision"));
    let current = others
        .clone()
        .find(|it| it.name() == set.text("/status/currentRevision"));
    current.or_else(|| others.next())
}

/// The pod template of `revision`, as it would stand in the spec of `set`.
pub(crate) fn template(set: &Object, revision: &Object) -> Value {
    let mut template = revision.at("/data/spec/template").clone();
    let mut unwanted = serde_json::json!({"$patch": null, "metadata": {"creationTimestamp": null}});
    // A revision stores `spec.serviceName` in its template.
    if !set.text("/spec/serviceName").is_empty() {
        unwanted["spec"]["subdomain"] = Value::Null;
    }
    json_patch::merge(&mut template, &unwanted);
    template
}
