//! Runs the commands of the manual's pages, and holds their output against the pages.

use std::{env, ffi::OsString, fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use crate::{TestEnv, root, suite};

/// Stands for any text in a line of a page's output.
const WILDCARD: char = '…';
/// The script prints this line after each step.
const END_OF_STEP: &str = "--- end of step ---";

/// A `sh` block of a page, and the `text` block that follows it directly.
#[derive(Debug, PartialEq)]
pub struct Step {
    /// The commands.
    pub script: String,
    /// Lines that the commands print, in this order, possibly among others.
    pub output: String,
}

/// Reads the steps of the page at `path`, which is relative to the repository's root.
pub fn steps(path: &str) -> Result<Vec<Step>> {
    Ok(parse(&fs::read_to_string(root().join(path))?))
}

fn parse(page: &str) -> Vec<Step> {
    let step = |rest: &str| {
        let (script, rest) = rest.split_once("```")?;
        let output = rest.trim_start().strip_prefix("```text\n");
        let output = output.and_then(|it| it.split("```").next());
        Some(Step {
            script: script.into(),
            output: output.unwrap_or_default().into(),
        })
    };
    page.split("```sh\n").skip(1).filter_map(step).collect()
}

/// Returns the directories of kubectl, Helm and Drover's programs.
pub async fn tool_directories(env: &TestEnv) -> Result<Vec<PathBuf>> {
    let helm = drover_cluster::helm(suite::helm_version()?).await?;
    let kubectl = env
        .cluster
        .kubectl()
        .context("only a local cluster has kubectl")?;
    let tools = [helm.parent(), kubectl.parent(), Some(&env.binaries)];
    Ok(tools.into_iter().flatten().map(PathBuf::from).collect())
}

/// Returns a shell that runs `script` in the repository's root, as a reader with this cluster would.
pub async fn shell(env: &TestEnv, script: &str) -> Result<Command> {
    let inherited = env::var_os("PATH").unwrap_or_default();
    let directories = tool_directories(env).await?.into_iter();
    let path: OsString = env::join_paths(directories.chain(env::split_paths(&inherited)))?;
    let mut bash = Command::new("bash");
    bash.args(["-euo", "pipefail", "-c", script])
        .current_dir(root())
        .env("KUBECONFIG", env.cluster.kubeconfig())
        .envs(["HOME", "TMPDIR"].map(|name| (name, env.cluster.directory())))
        .env("PATH", path)
        .kill_on_drop(true);
    Ok(bash)
}

/// Runs `steps` in one shell, and checks the output of each.
pub async fn run(env: &TestEnv, steps: &[Step]) -> Result<()> {
    ensure!(
        steps.iter().any(|step| !step.output.is_empty()),
        "the page shows no output"
    );
    let scripts = steps
        .iter()
        .map(|step| format!("{}echo '{END_OF_STEP}'\n", step.script));
    let mut shell = shell(
        env,
        &format!("exec 2>&1 </dev/null\n{}", String::from_iter(scripts)),
    )
    .await?;
    let finished = shell.env("REGISTRY", crate::images::REGISTRY).output();
    let finished = tokio::time::timeout(5 * crate::TIMEOUT, finished).await??;
    let printed = String::from_utf8_lossy(&finished.stdout);
    let mut problems = Vec::new();
    for (step, output) in steps.iter().zip(printed.split(END_OF_STEP)) {
        if let Some(line) = first_missing_line(&step.output, output) {
            problems.push(format!(
                "the line {line:?} is not in the output of\n{}{output}",
                step.script
            ));
        }
    }
    ensure!(
        finished.status.success(),
        "a command has failed:\n{printed}"
    );
    ensure!(problems.is_empty(), "{}", problems.join("\n"));
    Ok(())
}

fn first_missing_line<'a>(expected: &'a str, printed: &str) -> Option<&'a str> {
    let words = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
    let mut printed = printed.lines().map(words);
    let mut expected = expected.lines().filter(|line| !line.trim().is_empty());
    expected.find(|line| !printed.any(|it| matches(&words(line), &it)))
}

fn matches(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once(WILDCARD) else {
        return pattern == text;
    };
    text.strip_prefix(start).is_some_and(|text| {
        (0..=text.len()).any(|skipped| text.get(skipped..).is_some_and(|text| matches(rest, text)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_text_block_that_follows_directly_is_output() {
        let page = "```sh\na\n```\n\n```text\n1\n```\n```sh\nb\n```\nA diagram:\n```text\n2\n```\n";
        let step = |script: &str, output: &str| Step {
            script: script.into(),
            output: output.into(),
        };
        assert_eq!(parse(page), [step("a\n", "1\n"), step("b\n", "")]);
    }

    #[test]
    fn each_expected_line_must_be_printed_whole_and_in_order() {
        let printed = "NAME   AGE\nweb-x1  5s\nweb-x2  6s\ndone";
        assert_eq!(
            first_missing_line("NAME AGE\nweb-… …s\ndone", printed),
            None
        );
        assert_eq!(
            first_missing_line("done\nNAME AGE", printed),
            Some("NAME AGE")
        );
        assert_eq!(first_missing_line("web-x1", printed), Some("web-x1"));
        assert_eq!(
            first_missing_line("web-…\nweb-…\nweb-…", printed),
            Some("web-…")
        );
    }
}
