//! Shell completion, both as a script for `kubectl-drover` and through kubectl's protocol for
//! completing the arguments of a plugin.

use std::time::Duration;

use clap::{Arg, CommandFactory, FromArgMatches};
use clap_complete::Shell;

use crate::{
    cli::Cli,
    cluster::{Cluster, with_timeout},
    connection::Connection,
    edit::Verb,
    error::Error,
    kind::Kind,
    terminal,
};

const PROGRAM: &str = "kubectl-drover";
/// The timeout for listing names is short, because the user is waiting at a prompt.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);

/// The code that tells the shell how to treat the candidates. The values are those of
/// `ShellCompDirective` in Cobra, kubectl's command-line library.
#[derive(Clone, Copy)]
enum Directive {
    Files = 0,
    NoFiles = 4,
    NoFilesNoSpace = 6,
}

/// Prints a script that completes `kubectl-drover`.
pub(super) fn script(shell: Shell) -> Result<(), Error> {
    // Generate into a buffer, because the generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), PROGRAM, &mut script);
    // For bash, the generator encodes the hyphen in the program's name in two different ways, which
    // breaks completion after a subcommand.
    terminal::print(
        &String::from_utf8_lossy(&script).replace("kubectl__subcmd__drover", "kubectl__drover"),
    )
}

/// Prints completions for kubectl, which passes the words after `kubectl drover`. The last word is
/// the one being typed.
pub(crate) async fn for_kubectl(words: &[String]) -> Result<(), Error> {
    let (typed, before) = words
        .split_last()
        .map_or(("", words), |(last, before)| (last, before));
    let (candidates, directive) = candidates(before, typed).await;
    let lines: String = candidates
        .iter()
        .filter(|word| word.starts_with(typed))
        .map(|word| terminal::sanitize(word) + "\n")
        .collect();
    terminal::print(&format!("{lines}:{}\n", directive as u8))
}

/// Returns the possible values of the word that is being `typed`, given the words `before` it.
async fn candidates(before: &[String], typed: &str) -> (Vec<String>, Directive) {
    let mut root = Cli::command().ignore_errors(true);
    root.build();
    let line = [PROGRAM]
        .into_iter()
        .chain(before.iter().map(String::as_str));
    let Ok(matches) = root.clone().try_get_matches_from(line) else {
        return (Vec::new(), Directive::NoFiles);
    };
    let (mut command, mut arguments) = (&root, &matches);
    while let Some((name, of_subcommand)) = arguments.subcommand()
        && let Some(subcommand) = command.find_subcommand(name)
    {
        (command, arguments) = (subcommand, of_subcommand);
    }

    let expects_value = |flag: &&Arg| {
        flag.get_action().takes_values()
            && !flag.is_require_equals_set()
            && before
                .last()
                .is_some_and(|last| flag_names(flag).contains(last))
    };
    let flag_without_value = command.get_arguments().find(expects_value);
    let shell_argument = command
        .get_positionals()
        .find(|arg| arg.get_id() == "shell");
    let words = match flag_without_value.or(shell_argument) {
        Some(flag)
            if flag
                .get_value_names()
                .is_some_and(|names| names == ["FILE"]) =>
        {
            return (Vec::new(), Directive::Files);
        }
        Some(flag) => flag
            .get_possible_values()
            .iter()
            .map(|value| value.get_name().to_owned())
            .collect(),
        None if typed.starts_with('-') => command.get_arguments().flat_map(flag_names).collect(),
        None if command.has_subcommands() => command
            .get_subcommands()
            .map(|command| command.get_name().to_owned())
            .collect(),
        // The word is an object, as `KIND/NAME` or `KIND NAME`.
        None => match (
            arguments.try_get_one::<String>("kind"),
            typed.split_once('/'),
        ) {
            (Ok(None), None) => {
                let kinds = supported_kinds(command.get_name())
                    .iter()
                    .map(|kind| format!("{kind}/"));
                return (kinds.collect(), Directive::NoFilesNoSpace);
            }
            (Ok(None), Some((kind, _))) => object_names(arguments, kind)
                .await
                .iter()
                .map(|name| format!("{kind}/{name}"))
                .collect(),
            (Ok(Some(kind)), None) => object_names(arguments, kind).await,
            _ => Vec::new(),
        },
    };
    (words, Directive::NoFiles)
}

fn flag_names(flag: &Arg) -> Vec<String> {
    flag.get_long()
        .map(|long| format!("--{long}"))
        .into_iter()
        .chain(flag.get_short().map(|short| format!("-{short}")))
        .collect()
}

fn supported_kinds(command: &str) -> &'static [Kind] {
    match command {
        "pause" | "resume" => Verb::Pause.kinds(),
        "stop" => Verb::Stop { jobs: Vec::new() }.kinds(),
        "restart" | "logs" => Kind::WORKLOADS,
        "results" => Kind::RUNNERS,
        "abort" | "history" | "image" | "promote" | "retry" | "undo" => &[Kind::CollaSet],
        "convert" => super::convert::KINDS,
        "exec" | "port-forward" | "fork" => &[Kind::BatchSandbox],
        _ => &Kind::CUSTOM,
    }
}

/// Lists the names of the objects of a kind. Any error gives an empty list, because errors must not
/// appear at a prompt.
async fn object_names(arguments: &clap::ArgMatches, kind: &str) -> Vec<String> {
    let lookup = async {
        let kind = Kind::among(super::convert::KINDS, kind).or_else(|| kind.parse().ok())?;
        let connection = Connection::from_arg_matches(arguments).ok()?;
        let cluster = Cluster::connect(&connection).ok()?;
        cluster.list(kind, Some(&cluster.namespace)).await.ok()
    };
    with_timeout(LOOKUP_TIMEOUT, lookup)
        .await
        .flatten()
        .iter()
        .flatten()
        .map(|object| object.name().to_owned())
        .collect()
}
