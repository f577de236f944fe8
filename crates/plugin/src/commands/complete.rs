//! Shell completion.

use std::time::Duration;

use clap::{Arg, CommandFactory, FromArgMatches};
use clap_complete::Shell;

use crate::{
    cli::{Cli, Connection},
    cluster::{Cluster, within},
    edit::Verb,
    error::Error,
    kind::Kind,
    terminal,
};

const PROGRAM: &str = "kubectl-drover";
/// Someone is waiting at a prompt.
const LOOKUP_LIMIT: Duration = Duration::from_secs(3);

/// What the shell is to do besides, as Cobra numbers it.
#[derive(Clone, Copy)]
enum Directive {
    Files = 0,
    NoFiles = 4,
    NoFilesNoSpace = 6,
}

/// Prints a script that completes `kubectl-drover`.
pub(super) fn script(shell: Shell) -> Result<(), Error> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), PROGRAM, &mut script);
    // For bash it spells a program's hyphen in two ways, and then completes nothing after a command.
    terminal::print(
        &String::from_utf8_lossy(&script).replace("kubectl__subcmd__drover", "kubectl__drover"),
    )
}

/// Answers kubectl, which passes the words after `kubectl drover`. The last is being typed.
pub(crate) async fn for_kubectl(words: &[String]) -> Result<(), Error> {
    let (typed, before) = words
        .split_last()
        .map_or(("", words), |(last, before)| (last, before));
    let (candidates, directive) = candidates(before, typed).await;
    let lines: String = candidates
        .iter()
        .filter(|word| word.starts_with(typed))
        .map(|word| terminal::inert(word) + "\n")
        .collect();
    terminal::print(&format!("{lines}:{}\n", directive as u8))
}

async fn candidates(before: &[String], typed: &str) -> (Vec<String>, Directive) {
    let mut root = Cli::command().ignore_errors(true);
    root.build();
    let line = [PROGRAM]
        .into_iter()
        .chain(before.iter().map(String::as_str));
    let Ok(matches) = root.clone().try_get_matches_from(line) else {
        return (Vec::new(), Directive::NoFiles);
    };
    let chosen = matches
        .subcommand()
        .and_then(|(name, given)| Some((root.find_subcommand(name)?, given)));
    let (command, given) = chosen.unwrap_or((&root, &matches));

    let is_open = |flag: &&Arg| {
        flag.get_action().takes_values()
            && before
                .last()
                .is_some_and(|last| spellings(flag).contains(last))
    };
    let words = match command.get_arguments().find(is_open).or(command
        .get_positionals()
        .find(|arg| arg.get_id() == "shell"))
    {
        Some(flag) if ["filename", "kubeconfig"].contains(&flag.get_id().as_str()) => {
            return (Vec::new(), Directive::Files);
        }
        Some(flag) => flag
            .get_possible_values()
            .iter()
            .map(|value| value.get_name().to_owned())
            .collect(),
        None if typed.starts_with('-') => command.get_arguments().flat_map(spellings).collect(),
        None if command.has_subcommands() => command
            .get_subcommands()
            .map(|command| command.get_name().to_owned())
            .collect(),
        None => match (given.try_get_one::<String>("kind"), typed.split_once('/')) {
            (Ok(None), None) => {
                let kinds = kinds(command.get_name())
                    .iter()
                    .map(|kind| format!("{kind}/"));
                return (kinds.collect(), Directive::NoFilesNoSpace);
            }
            (Ok(None), Some((kind, _))) => names(given, kind)
                .await
                .iter()
                .map(|name| format!("{kind}/{name}"))
                .collect(),
            (Ok(Some(kind)), None) => names(given, kind).await,
            _ => Vec::new(),
        },
    };
    (words, Directive::NoFiles)
}

fn spellings(flag: &Arg) -> Vec<String> {
    flag.get_long()
        .map(|long| format!("--{long}"))
        .into_iter()
        .chain(flag.get_short().map(|short| format!("-{short}")))
        .collect()
}

fn kinds(command: &str) -> &'static [Kind] {
    match command {
        "pause" | "resume" => Verb::Pause.kinds(),
        "stop" | "restart" => Verb::Stop { jobs: Vec::new() }.kinds(),
        _ => &Kind::OURS,
    }
}

/// The objects of a kind. A prompt is no place for errors, so there are none if the cluster does not say.
async fn names(given: &clap::ArgMatches, kind: &str) -> Vec<String> {
    let lookup = async {
        let (kind, connection) = (
            kind.parse().ok()?,
            Connection::from_arg_matches(given).ok()?,
        );
        let cluster = Cluster::connect(&connection).await.ok()?;
        cluster.list(kind, Some(&cluster.namespace)).await.ok()
    };
    within(LOOKUP_LIMIT, lookup)
        .await
        .flatten()
        .iter()
        .flatten()
        .map(|object| object.name().to_owned())
        .collect()
}
