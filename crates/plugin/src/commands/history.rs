//! The `history` and `undo` commands, which list a CollaSet's revisions and go back to one.

use drover_collaset_controller::preview;
use serde::Serialize;

use super::change;
use crate::{
    cli::Format,
    cluster::Cluster,
    connection::Connection,
    edit::{EditError, Verb},
    error::Error,
    object::{Fields, Object},
    render::{Cell, Table},
    revisions,
    target::Target,
    terminal,
};

/// One revision. Its serialized form is the output of `-o json`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row<'a> {
    revision: u64,
    name: &'a str,
    /// `current`, `updating`, `failed`, or empty.
    state: &'static str,
    creation_timestamp: &'a str,
    images: Vec<&'a str>,
}

impl<'a> Row<'a> {
    fn of(set: &Object, revision: &'a Object) -> Self {
        let is = |field: &str| set.at("/status").text(field) == revision.name();
        let containers = revision.list("/data/spec/template/spec/containers");
        Self {
            revision: revisions::number(revision),
            name: revision.name(),
            state: match (is("/currentRevision"), is("/updatedRevision")) {
                (true, _) => "current",
                (_, true) if set.at("/status/rollout/failure").is_object() => "failed",
                (_, true) => "updating",
                _ => "",
            },
            creation_timestamp: revision.text("/metadata/creationTimestamp"),
            images: containers
                .iter()
                .map(|container| container.text("/image"))
                .collect(),
        }
    }
}

pub(super) async fn show(
    cluster: &Cluster,
    target: &Target,
    number: Option<u64>,
    output: Option<Format>,
) -> Result<(), Error> {
    let set = cluster.get(target).await?;
    let all = revisions::list(cluster, &set).await?;
    if let Some(number) = number {
        let template = revisions::template(&set, revisions::find(&set, &all, number)?);
        return terminal::print_as(output.unwrap_or(Format::Yaml), &template);
    }
    let rows = Vec::from_iter(all.iter().map(|revision| Row::of(&set, revision)));
    if let Some(format) = output {
        return terminal::print_as(format, &rows);
    }
    let mut table = Table::default();
    table.row(["REVISION", "NAME", "STATE", "CREATED", "IMAGES"].map(Cell::from));
    for row in rows {
        let (number, images) = (row.revision.to_string(), row.images.join(","));
        table.row(
            [
                &*number,
                row.name,
                row.state,
                row.creation_timestamp,
                &images,
            ]
            .map(Cell::from),
        );
    }
    terminal::print(&table.finish()?)
}

pub(super) async fn undo(
    connection: &Connection,
    target: &Target,
    number: Option<u64>,
    output: Option<Format>,
) -> Result<(), Error> {
    let cluster = Cluster::connect(connection)?;
    let set = cluster.get(target).await?;
    let all = revisions::list(&cluster, &set).await?;
    let refuse = |source| Error::Edit {
        verb: "undo",
        target: target.clone(),
        source,
    };
    // A template that is invalid has no revision, so `updatedRevision` is then the one before it.
    let updated = all
        .iter()
        .find(|it| it.name() == set.text("/status/updatedRevision"));
    let is_in_spec = updated.is_some_and(|it| preview::has_template_of(&set.json, &it.json));
    let revision = match number {
        Some(number) => revisions::find(&set, &all, number)?,
        None if set.has_stale_status() => return Err(refuse(EditError::NotObserved)),
        None => {
            let previous = if is_in_spec {
                revisions::previous(&set, &all)
            } else {
                updated
            };
            previous.ok_or_else(|| refuse(EditError::NoEarlierRevision))?
        }
    };
    let claims = |revision: &Object| revision.list("/data/spec/volumeClaimTemplates").to_vec();
    if updated.is_some_and(|updated| claims(updated) != claims(revision)) {
        terminal::warn(
            "that revision has other volumeClaimTemplates; undo leaves them, so that no PVC changes",
        );
    }
    let verb = Verb::Undo {
        template: revisions::template(&set, revision),
        number: revisions::number(revision),
    };
    change::run(connection, &verb, target, output).await
}
