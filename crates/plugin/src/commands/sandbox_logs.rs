//! The `logs` command for a sandbox. It prints the stored output of a task that has ended, or else a pod's log.

use super::{
    results::{by_key, keeps_results, read_pages},
    sandbox_pod::{check_index, container_flag, find_pod, no_pod},
};
use crate::{
    cli::LogsArgs,
    cluster::Cluster,
    error::Error,
    kubectl::Kubectl,
    report,
    sandbox::{self, TaskPhase},
    target::Target,
    task_results::{self, Row, TaskOutput},
    terminal,
};

pub(super) async fn run(
    cluster: &Cluster,
    kubectl: &Kubectl,
    target: &Target,
    args: &LogsArgs,
) -> Result<(), Error> {
    let (sandbox, index) = (cluster.get(target).await?, args.index.unwrap_or(0));
    let mut rows = Vec::new();
    if keeps_results(&sandbox) && args.container.is_none() {
        rows = task_results::rows(
            &sandbox,
            &[],
            &by_key(&read_pages(cluster, &sandbox).await?),
        );
    } else if args.failed {
        return Err(Error::NoResults(target.clone()));
    }
    if args.failed {
        return print_failed(&rows, args.tail);
    }
    check_index(&sandbox, index)?;
    if let Some(output) = rows.get(index).and_then(|row| row.output.as_ref()) {
        return print(output, args.tail);
    }
    let Some(pod) = find_pod(cluster, &sandbox, index).await? else {
        return Err(no_pod(&sandbox, index, report::health(&sandbox).message));
    };
    if sandbox::has_tasks(&sandbox) {
        terminal::note(
            "This is the container's log. With spec.results, a task's own output is shown once the task has ended.",
        );
    }
    let mut arguments = vec![pod.name().to_owned(), format!("--follow={}", args.follow)];
    arguments.extend(container_flag(&args.container));
    arguments.extend(args.tail.map(|lines| format!("--tail={lines}")));
    kubectl.run("logs", &arguments).await
}

fn print_failed(rows: &[Row], tail: Option<u32>) -> Result<(), Error> {
    let failed = Vec::from_iter(
        rows.iter()
            .filter(|row| row.task.phase == TaskPhase::Failed),
    );
    if failed.is_empty() {
        terminal::note("No task has failed.");
    }
    for Row { task, output } in failed {
        terminal::print(&format!(
            "==> task {}, exit code {} <==\n",
            task.index,
            task.exit_code.unwrap_or_default()
        ))?;
        match output {
            Some(output) => print(output, tail)?,
            None => terminal::print(&(terminal::sanitize(&task.message) + "\n"))?,
        }
    }
    Ok(())
}

/// Prints the last `tail` lines of the standard output, and then those of the standard error.
fn print(output: &TaskOutput, tail: Option<u32>) -> Result<(), Error> {
    for text in [&output.stdout, &output.stderr] {
        let skipped = tail.map_or(0, |tail| text.lines().count().saturating_sub(tail as usize));
        terminal::print_lines(text.lines().skip(skipped))?;
    }
    Ok(())
}
