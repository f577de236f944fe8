//! Renders the tables and trees of the text output. Text that comes from objects is sanitized here,
//! so that it cannot send control sequences to the terminal.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use drover_core::{health::Code, text::shorten};
use jiff::Timestamp;
use tabwriter::TabWriter;

use crate::{
    error::Error,
    report::{FailedItems, TreeNode},
    sandbox::Task,
    terminal::sanitize,
};

/// Messages are truncated, because a container runtime's error can fill a screen. Only the first
/// line of a tree shows a cause in full.
const MESSAGE_LIMIT: usize = 160;

/// A table whose columns are aligned as in kubectl.
#[derive(Default)]
pub(crate) struct Table(String);

/// The text of a table cell, which is safe to print.
pub(crate) struct Cell(String);

impl<T: AsRef<str>> From<T> for Cell {
    fn from(text: T) -> Self {
        Self(sanitize(text.as_ref()))
    }
}

impl Cell {
    pub(crate) fn health(code: Option<Code>) -> Self {
        let Some(code) = code else { return "-".into() };
        let colour = match code {
            Code::Healthy => AnsiColor::Green,
            Code::Suspended | Code::Paused => AnsiColor::Cyan,
            Code::Progressing | Code::Missing => AnsiColor::Yellow,
            Code::Degraded | Code::Unknown => AnsiColor::Red,
        };
        let style = colour.on_default();
        Self(format!("{style}{code:?}{style:#}"))
    }
}

impl Table {
    pub(crate) fn row(&mut self, cells: impl IntoIterator<Item = Cell>) {
        self.0 += &cells
            .into_iter()
            .map(|cell| cell.0)
            .collect::<Vec<_>>()
            .join("\t");
        self.0.push('\n');
    }

    pub(crate) fn finish(self) -> Result<String, Error> {
        let mut aligned = Vec::new();
        let mut align = || -> io::Result<()> {
            let mut writer = TabWriter::new(&mut aligned).padding(3).ansi(true);
            writer.write_all(self.0.as_bytes())?;
            writer.flush()
        };
        align().map_err(Error::Output)?;
        Ok(String::from_utf8_lossy(&aligned)
            .lines()
            .flat_map(|line| [line.trim_end(), "\n"])
            .collect())
    }
}

/// Renders one row for each object, with its root cause.
pub(crate) fn list(
    nodes: &[TreeNode],
    with_namespace: bool,
    now: Timestamp,
) -> Result<String, Error> {
    let mut table = Table::default();
    let first_column = if with_namespace { 0 } else { 1 };
    let mut row = |cells: [Cell; 6]| table.row(cells.into_iter().skip(first_column));
    row(["NAMESPACE", "NAME", "HEALTH", "PROGRESS", "AGE", "MESSAGE"].map(Cell::from));
    for node in nodes {
        row([
            Cell::from(&node.namespace),
            format!("{}/{}", node.kind, node.name).into(),
            Cell::health(Some(node.status)),
            node.progress
                .map_or("-".into(), |progress| progress.to_string())
                .into(),
            node.created
                .map_or("-".into(), |created| {
                    age(now.as_second() - created.as_second())
                })
                .into(),
            shorten(node.explanation(), MESSAGE_LIMIT).into(),
        ]);
    }
    table.finish()
}

/// Renders the root cause, followed by the tree of the object and its descendants.
pub(crate) fn tree(root: &TreeNode) -> Result<String, Error> {
    fn add_rows(table: &mut Table, node: &TreeNode, prefix: &str, indent: &str) {
        let name = Cell(format!("{prefix}{}/{}", node.kind, sanitize(&node.name)));
        table.row([
            name,
            Cell::health(Some(node.status)),
            shorten(&node.message, MESSAGE_LIMIT).into(),
        ]);
        for (index, child) in node.children.iter().enumerate() {
            let (connector, child_indent) = if index + 1 == node.children.len() {
                ("└─ ", "   ")
            } else {
                ("├─ ", "│  ")
            };
            add_rows(
                table,
                child,
                &format!("{indent}{connector}"),
                &format!("{indent}{child_indent}"),
            );
        }
    }
    let mut table = Table::default();
    table.row(["NAME", "HEALTH", "MESSAGE"].map(Cell::from));
    add_rows(&mut table, root, "", "");
    let bold = Style::new().bold();
    let headline = root
        .cause
        .as_ref()
        .map(|cause| format!("{bold}{}{bold:#}\n\n", sanitize(&cause.message)));
    let failed = root.failed.as_ref().map(failed_items).unwrap_or_default();
    Ok(headline.unwrap_or_default() + &failed + &table.finish()? + &tasks(&root.tasks)?)
}

fn tasks(tasks: &[Task]) -> Result<String, Error> {
    if tasks.is_empty() {
        return Ok(String::new());
    }
    let mut table = Table::default();
    table.row(["TASK", "PHASE", "EXIT", "POD", "MESSAGE"].map(Cell::from));
    for task in tasks {
        let message = format!("{}: {}", task.reason, task.message);
        let cells = [
            task.index.to_string(),
            format!("{:?}", task.phase),
            task.exit_code.map_or("-".into(), |code| code.to_string()),
            task.pod.clone().unwrap_or("-".into()),
            shorten(message.trim_matches([':', ' ']), MESSAGE_LIMIT),
        ];
        table.row(cells.map(Cell::from));
    }
    Ok(format!("\n{}", table.finish()?))
}

fn failed_items(failed: &FailedItems) -> String {
    let mut text = format!(
        "Failed items: {}\n",
        shorten(&failed.indexes, MESSAGE_LIMIT)
    );
    for cause in &failed.causes {
        let exit = if cause.exit_code == 0 {
            String::new()
        } else {
            format!(", exit code {}", cause.exit_code)
        };
        text += &format!("  {} with {}{exit}\n", cause.count, sanitize(&cause.reason));
    }
    text + "\n"
}

/// Formats an age in the largest unit that gives a value of at least 2.
pub(crate) fn age(seconds: i64) -> String {
    let unit = [(86_400, 'd'), (3600, 'h'), (60, 'm')]
        .into_iter()
        .find(|(length, _)| seconds >= 2 * length);
    let (length, symbol) = unit.unwrap_or((1, 's'));
    format!("{}{symbol}", seconds.max(0) / length)
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_age_is_short_and_never_negative() {
        assert_eq!(
            [-3, 119, 120, 7200, 200_000].map(super::age),
            ["0s", "119s", "2m", "2h", "2d"]
        );
    }
}
