//! The `check` command, which examines the installations of the controllers. [`crate::check`] has the checks.

mod examiner;

use clap::ValueEnum;
use serde::Serialize;
use serde_json::json;

use self::examiner::Examiner;
use crate::{
    check::{Check, Finding, Verdict},
    cli::Format,
    cluster::Cluster,
    controller::Controller,
    error::Error,
    object::Fields,
    render::{Cell, Table},
    terminal,
};

/// The installations to examine.
pub(super) struct Scope {
    /// If this is empty, it stands for the controllers that are installed.
    pub(super) controllers: Vec<Controller>,
    /// The namespace of the controllers' Deployments.
    pub(super) namespace: Option<String>,
    pub(super) release: Option<String>,
}

#[derive(Serialize)]
struct Row {
    controller: String,
    #[serde(flatten)]
    finding: Finding,
}

pub(super) async fn run(
    cluster: &Cluster,
    scope: &Scope,
    output: Option<Format>,
) -> Result<(), Error> {
    let controllers = match &*scope.controllers {
        [] => Controller::value_variants(),
        named => named,
    };
    let mut rows = Vec::new();
    for &controller in controllers {
        let examiner = Examiner {
            cluster,
            scope,
            controller,
        };
        let findings = examiner.findings().await?;
        rows.extend(findings.into_iter().map(|finding| Row {
            controller: controller.to_string(),
            finding,
        }));
    }
    let has_controller = rows
        .iter()
        .any(|row| matches!(row.finding.check, Check::Leader));
    if scope.controllers.is_empty() && !has_controller {
        return Err(Error::NoController);
    }
    match output {
        Some(format) => terminal::print_as(format, &rows)?,
        None => terminal::print(&table(&rows)?)?,
    }
    match rows
        .iter()
        .filter(|row| row.finding.result == Verdict::Failed)
        .count()
    {
        0 => Ok(()),
        failed => Err(Error::ChecksFailed(failed)),
    }
}

fn table(rows: &[Row]) -> Result<String, Error> {
    let mut table = Table::default();
    table.row(["CONTROLLER", "CHECK", "RESULT", "MESSAGE"].map(Cell::from));
    for Row {
        controller,
        finding,
    } in rows
    {
        let (check, result) = (json!(finding.check), json!(finding.result));
        table.row(
            [
                controller,
                check.text(""),
                result.text(""),
                &finding.message,
            ]
            .map(Cell::from),
        );
    }
    table.finish()
}
