//! The `plan` command, which shows what applying a manifest would do to the pods and PVCs of its CollaSets.
//!
//! kubectl applies each set in a dry run, so the prediction is for the object that `kubectl apply` would store.

use std::cell::Cell;

use drover_api::collaset::{CollaSet, keys::CONTROL_LABEL};
use drover_collaset_controller::preview::{self, Change, Objects};
use drover_core::text::error_chain;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use crate::{
    cli::{Format, PlanArgs},
    cluster::Cluster,
    error::Error,
    kind::Kind,
    kubectl::Kubectl,
    manifests,
    object::Object,
    render::Table,
    revisions, terminal,
};

/// The prediction for one set. Its serialized form is the output of `-o json`.
#[derive(Serialize)]
struct SetPlan {
    namespace: String,
    name: String,
    changes: Vec<Change>,
}

pub(super) async fn run(
    cluster: &Cluster,
    kubectl: &Kubectl,
    args: &PlanArgs,
    output: Option<Format>,
) -> Result<(), Error> {
    let mut manifests = Vec::new();
    for file in &args.filename {
        manifests.extend(manifests::read(file)?);
    }
    if manifests.iter().any(|it| it["kind"] == "PodDecoration") {
        terminal::warn(
            "the PodDecorations in the input are ignored; the plan uses those in the cluster",
        );
    }
    let mut plans = Vec::new();
    for manifest in manifests.iter().filter(|it| it["kind"] == "CollaSet") {
        let set = apply_in_dry_run(kubectl, manifest, args.server_side).await?;
        let mut cluster = cluster.clone();
        set.namespace().clone_into(&mut cluster.namespace);
        let changes = predict(&cluster, &set, &args.default_claim_update_policy).await?;
        plans.push(SetPlan {
            namespace: cluster.namespace,
            name: set.name().to_owned(),
            changes,
        });
    }
    match output {
        _ if plans.is_empty() => Err(Error::NoCollaSet),
        Some(format) => terminal::print_as(format, &plans),
        None => terminal::print(&table(&plans)?),
    }
}

async fn apply_in_dry_run(
    kubectl: &Kubectl,
    manifest: &Value,
    is_server_side: bool,
) -> Result<Object, Error> {
    let server_side = format!("--server-side={is_server_side}");
    let arguments = [
        "--dry-run=server",
        "--output=json",
        "--filename=-",
        &server_side,
    ]
    .map(String::from);
    let output = kubectl
        .output("apply", &arguments, &manifest.to_string())
        .await?;
    Ok(Object::new(
        Kind::CollaSet,
        serde_json::from_slice(&output).map_err(Error::KubectlOutput)?,
    ))
}

async fn predict(
    cluster: &Cluster,
    set: &Object,
    claim_update_policy: &str,
) -> Result<Vec<Change>, Error> {
    let json = |objects: Vec<Object>| Vec::from_iter(objects.into_iter().map(|it| it.json));
    let namespace = Some(&*cluster.namespace);
    let context_name =
        Some(set.spec::<CollaSet>().scale_strategy.context).filter(|name| !name.is_empty());
    let mut contexts = cluster.list(Kind::ResourceContext, namespace).await?;
    contexts.retain(|context| context.name() == context_name.as_deref().unwrap_or(set.name()));
    let sets = cluster.list(Kind::CollaSet, namespace).await?;
    let objects = Objects {
        set: set.json.clone(),
        set_uids: sets.iter().map(|set| set.uid().to_owned()).collect(),
        context: json(contexts).pop(),
        pods: json(cluster.list_labelled(Kind::Pod, CONTROL_LABEL).await?),
        pvcs: json(
            cluster
                .list_labelled(Kind::PersistentVolumeClaim, CONTROL_LABEL)
                .await?,
        ),
        revisions: json(revisions::list_all(cluster).await?),
        decorations: json(cluster.list(Kind::PodDecoration, namespace).await?),
    };
    let has_warned = Cell::new(false);
    let dry_run = async |pod: &Value| {
        let mut pod = pod.clone();
        // Naming the set as an owner can need a permission that the user lacks.
        pod["metadata"]["ownerReferences"] = Value::Null;
        match cluster.dry_run_create(Kind::Pod, &pod).await {
            Ok(created) => Ok(created.json),
            Err(error) if matches!(error.code(), Some(400 | 422)) => Err(error_chain(&error)),
            Err(error) => {
                if !has_warned.replace(true) {
                    terminal::warn(&format!(
                        "the plan goes by the templates alone: {}",
                        error_chain(&error)
                    ));
                }
                Ok(Value::Null)
            }
        }
    };
    let changes = preview::predict(objects, claim_update_policy, Timestamp::now(), dry_run).await;
    changes.map_err(|source| Error::Plan {
        target: set.target(),
        source,
    })
}

fn table(plans: &[SetPlan]) -> Result<String, Error> {
    let mut table = Table::default();
    table.row(["COLLASET", "ID", "OBJECT", "EFFECT", "CAUSE"].map(Into::into));
    for plan in plans {
        for Change {
            kind,
            name,
            id,
            effect,
            cause,
        } in &plan.changes
        {
            let kind = if *kind == "Pod" { "pod" } else { "pvc" };
            let object = if name.is_empty() {
                format!("a new {kind}")
            } else {
                format!("{kind}/{name}")
            };
            table.row(
                [
                    &plan.name,
                    &id.to_string(),
                    &object,
                    &format!("{effect:?}"),
                    cause,
                ]
                .map(Into::into),
            );
        }
    }
    table.finish()
}
