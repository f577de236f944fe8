//! Tables and trees. All text from objects is made inert here.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use drover_core::{health::Code, text::shorten};
use jiff::Timestamp;
use tabwriter::TabWriter;

use crate::{error::Error, report::Node, terminal::inert};

/// A runtime's error can fill a screen. Only a tree's first line gives a cause in full.
const MESSAGE_LIMIT: usize = 160;

/// Rows of cells, aligned as kubectl does.
#[derive(Default)]
pub(crate) struct Table(String);

pub(crate) struct Cell(String);

impl<T: AsRef<str>> From<T> for Cell {
    fn from(text: T) -> Self {
        Self(inert(text.as_ref()))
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

/// One row for each object, with its deepest cause.
pub(crate) fn list(nodes: &[Node], with_namespace: bool, now: Timestamp) -> Result<String, Error> {
    let mut table = Table::default();
    let mut row =
        |cells: [Cell; 6]| table.row(cells.into_iter().skip(usize::from(!with_namespace)));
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

/// The deepest cause, and then the object with all that is below it.
pub(crate) fn tree(root: &Node) -> Result<String, Error> {
    fn branch(table: &mut Table, node: &Node, lead: &str, indent: &str) {
        let name = Cell(format!("{lead}{}/{}", node.kind, inert(&node.name)));
        table.row([
            name,
            Cell::health(Some(node.status)),
            shorten(&node.message, MESSAGE_LIMIT).into(),
        ]);
        for (index, child) in node.children.iter().enumerate() {
            let (fork, trunk) = if index + 1 == node.children.len() {
                ("└─ ", "   ")
            } else {
                ("├─ ", "│  ")
            };
            branch(
                table,
                child,
                &format!("{indent}{fork}"),
                &format!("{indent}{trunk}"),
            );
        }
    }
    let mut table = Table::default();
    table.row(["NAME", "HEALTH", "MESSAGE"].map(Cell::from));
    branch(&mut table, root, "", "");
    let bold = Style::new().bold();
    let headline = root
        .cause
        .as_ref()
        .map(|cause| format!("{bold}{}{bold:#}\n\n", inert(&cause.words)));
    Ok(headline.unwrap_or_default() + &table.finish()?)
}

/// In the largest unit of which there are two.
fn age(seconds: i64) -> String {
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
