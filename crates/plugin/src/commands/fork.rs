//! The `fork` command, which takes a snapshot of a sandbox, and creates a sandbox whose pods start from it.

use std::time::Duration;

use drover_core::text::error_chain;
use jiff::Timestamp;
use serde_json::json;

use super::wait::{self, Until};
use crate::{
    cli::{ForkArgs, Format},
    cluster::Cluster,
    error::Error,
    kind::Kind,
    object::{Fields, Object},
    target::{self, Target},
    terminal,
};

pub(super) async fn run(
    cluster: &Cluster,
    source: &Target,
    args: &ForkArgs,
    output: Option<Format>,
) -> Result<(), Error> {
    let name = target::validate_name("name", &args.name)?;
    let source = cluster.get(source).await?;
    // The time keeps the name apart from the snapshot of an earlier fork of this name, which may not be gone yet.
    let snapshot_name = format!("{name}-{:x}", Timestamp::now().as_millisecond());
    let manifest = json!({
        "apiVersion": source.at("/apiVersion"),
        "kind": source.at("/kind"),
        "metadata": {"name": name},
        "spec": {"replicas": args.replicas, "snapshotRef": {"name": snapshot_name}},
    });
    // The fork is created first, so that it owns the snapshot from the start.
    let fork = cluster.create(Kind::BatchSandbox, &manifest).await?;
    if let Err(error) = take_snapshot(cluster, &source, &fork, &snapshot_name).await {
        if let Err(error) = cluster.delete(&fork).await {
            terminal::warn(&error_chain(&error));
        }
        return Err(error);
    }
    match output {
        Some(_) if args.wait => {}
        Some(format) => terminal::print_as(format, &fork.json)?,
        None => terminal::print(&format!(
            "{} created from sandboxsnapshot/{snapshot_name}\n",
            fork.target()
        ))?,
    }
    if args.wait {
        wait::run(cluster, &fork.target(), Until::Done, Duration::ZERO, output).await?;
    }
    Ok(())
}

/// Creates the snapshot and waits for it, so that the source can be changed or deleted once the command has ended.
async fn take_snapshot(
    cluster: &Cluster,
    source: &Object,
    fork: &Object,
    name: &str,
) -> Result<(), Error> {
    if fork.at("/spec/snapshotRef").is_null() {
        return Err(Error::Edit {
            verb: "fork",
            target: source.target(),
            source: crate::edit::EditError::FieldPruned,
        });
    }
    let manifest = json!({
        "apiVersion": source.at("/apiVersion"),
        "kind": Kind::SandboxSnapshot.resource().kind,
        "metadata": {"name": name, "ownerReferences": [fork.owner_reference()]},
        "spec": {"sandboxName": source.name(), "saveVolumes": true},
    });
    let snapshot = cluster
        .create(Kind::SandboxSnapshot, &manifest)
        .await?
        .target();
    wait::until_done(cluster, &snapshot, Duration::ZERO).await?;
    if !cluster
        .get(&snapshot)
        .await?
        .list("/status/sourceSpec/volumeClaimTemplates")
        .is_empty()
    {
        terminal::warn("a snapshot does not copy persistent volumes, so each fork gets new ones");
    }
    Ok(())
}
