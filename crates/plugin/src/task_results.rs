//! Joins a sandbox's tasks with their stored results, and renders them. This module does no I/O.

use std::{collections::HashMap, iter};

use drover_core::text::shorten;
use serde::{Deserialize, Serialize};

use crate::{
    object::Object,
    sandbox::{self, Task},
};

/// The most bytes of a task's output in one cell of the table.
const CELL_BYTES: usize = 80;

/// One task. Its serialized form is the output of `-o json`.
#[derive(Serialize)]
pub(crate) struct Row {
    #[serde(flatten)]
    pub(crate) task: Task,
    #[serde(flatten)]
    pub(crate) output: Option<TaskOutput>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct TaskOutput {
    milliseconds: u64,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
    result: Option<String>,
}

/// Returns a row for each task. `stored` has the results by the indexes of their tasks.
pub(crate) fn rows(sandbox: &Object, pods: &[&Object], stored: &HashMap<&str, &str>) -> Vec<Row> {
    let row = |task: Task| Row {
        output: stored
            .get(&*task.index.to_string())
            .filter(|_| task.has_ended())
            .and_then(|text| serde_json::from_str(text).ok()),
        task,
    };
    sandbox::tasks(sandbox, pods).into_iter().map(row).collect()
}

/// The header, and then the cells of each row. `cell` turns a text that the task has written into a cell.
pub(crate) fn cells(rows: &[Row], cell: fn(&str) -> String) -> impl Iterator<Item = Vec<String>> {
    let header = [
        "TASK", "PHASE", "EXIT", "SECONDS", "RESULT", "STDOUT", "STDERR",
    ];
    let of_row = move |Row { task, output }: &Row| {
        let exit_code = task.exit_code.map(|it| it.to_string()).unwrap_or_default();
        let mut cells = vec![
            task.index.to_string(),
            format!("{:?}", task.phase),
            exit_code,
        ];
        if let Some(output) = output {
            cells.push(format!("{:.1}", output.milliseconds as f64 / 1000.0));
            let texts = [
                output.result.as_deref().unwrap_or_default(),
                &output.stdout,
                &output.stderr,
            ];
            cells.extend(texts.map(|text| cell(text.trim_end_matches(['\r', '\n']))));
        }
        cells.resize(header.len(), String::new());
        cells
    };
    iter::once(header.map(String::from).into()).chain(rows.iter().map(of_row))
}

/// The last line of `text`, with a mark if there are others.
pub(crate) fn last_line(text: &str) -> String {
    match text.rsplit_once('\n') {
        Some((_, line)) => format!("… {}", shorten(line, CELL_BYTES)),
        None => shorten(text, CELL_BYTES),
    }
}
