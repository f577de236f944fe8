//! Renders the tables and trees of the text output. Text that comes from objects is sanitized here,
//! so that it cannot send control sequences to the terminal.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use anstyle::{AnsiColor, Style};
use drover_core::{health::Code, text::shorten};
use jiff::Timestamp;
use tabwriter::TabWriter;

use crate::{
    error::Error,
    report::{FailedItems, TreeNode},
    sandbox::{Task, TaskPhase},
    terminal::{escape, sanitize},
};

/// Messages are truncated, because a container runtime's error can fill a screen. Only the first
/// line of a tree shows a cause in full.
const MESSAGE_LIMIT: usize = 160;

/// An object with more children or tasks than this is summarised.
const MOST_ROWS: usize = 20;
const ROWS_OF_A_SUMMARY: usize = 10;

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

/// How many rows a tree has.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum Detail {
    /// Of many children or tasks, only the worst have a row, and the others are counted.
    Summary,
    Full,
}

impl Detail {
    /// Returns the items that get a row, in their order, and a count of the others by `state`. `rank` sorts the worst
    /// item first.
    fn select<T, R: Ord>(
        self,
        items: &[T],
        rank: impl Fn(&T) -> R,
        state: impl Fn(&T) -> String,
    ) -> (Vec<&T>, Option<String>) {
        if self == Self::Full || items.len() <= MOST_ROWS {
            return (items.iter().collect(), None);
        }
        let mut shown = Vec::from_iter(items.iter().enumerate());
        shown.sort_by_key(|(_, item)| rank(item));
        let others = shown.split_off(ROWS_OF_A_SUMMARY);
        shown.sort_by_key(|(position, _)| *position);
        let mut counts = BTreeMap::new();
        for (_, item) in &others {
            *counts.entry(state(item)).or_insert(0) += 1;
        }
        let counts = Vec::from_iter(
            counts
                .iter()
                .map(|(state, count)| format!("{count} {state}")),
        );
        let summary = format!("{}; --full shows all", counts.join(", "));
        (
            shown.into_iter().map(|(_, item)| item).collect(),
            Some(summary),
        )
    }
}

/// Renders the root cause, followed by the tree of the object and its descendants.
pub(crate) fn tree(root: &TreeNode, detail: Detail) -> Result<String, Error> {
    let mut table = Table::default();
    table.row(["NAME", "HEALTH", "MESSAGE"].map(Cell::from));
    add_tree_rows(&mut table, root, "", "", detail);
    let bold = Style::new().bold();
    let headlines = root
        .no_controller
        .iter()
        .chain(root.cause.as_ref().map(|cause| &cause.message));
    let mut text =
        String::from_iter(headlines.map(|line| format!("{bold}{}{bold:#}\n\n", sanitize(line))));
    if !root.log.is_empty() {
        let lines = root.log.iter().map(|line| format!("  {}\n", escape(line)));
        text += &format!(
            "The container's log ends with:\n{}\n",
            String::from_iter(lines)
        );
    }
    text.extend(root.failed.as_ref().map(failed_items));
    Ok(text + &table.finish()? + &tasks(&root.tasks, detail)?)
}

fn add_tree_rows(table: &mut Table, node: &TreeNode, prefix: &str, indent: &str, detail: Detail) {
    table.row([
        Cell(format!("{prefix}{}/{}", node.kind, sanitize(&node.name))),
        Cell::health(Some(node.status)),
        shorten(&node.message, MESSAGE_LIMIT).into(),
    ]);
    let (children, others) = detail.select(&node.children, TreeNode::rank, |it| {
        format!("{:?}", it.status)
    });
    for (index, child) in children.iter().enumerate() {
        let (connector, child_indent) = if index + 1 == node.children.len() {
            ("└─ ", "   ")
        } else {
            ("├─ ", "│  ")
        };
        let (prefix, indent) = (
            format!("{indent}{connector}"),
            format!("{indent}{child_indent}"),
        );
        add_tree_rows(table, child, &prefix, &indent, detail);
    }
    if let Some(others) = others {
        let count = node.children.len() - children.len();
        table.row([
            Cell(format!("{indent}└─ {count} more")),
            "".into(),
            others.into(),
        ]);
    }
}

fn tasks(tasks: &[Task], detail: Detail) -> Result<String, Error> {
    if tasks.is_empty() {
        return Ok(String::new());
    }
    let mut table = Table::default();
    table.row(["TASK", "PHASE", "EXIT", "POD", "MESSAGE"].map(Cell::from));
    let rank = |task: &Task| {
        [TaskPhase::Failed, TaskPhase::Running, TaskPhase::Waiting].map(|it| task.phase != it)
    };
    let (shown, others) = detail.select(tasks, rank, |task| format!("{:?}", task.phase));
    let others = others.map(|it| format!("{} more: {it}\n", tasks.len() - shown.len()));
    for task in shown {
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
    Ok(format!(
        "\n{}{}",
        table.finish()?,
        others.unwrap_or_default()
    ))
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
