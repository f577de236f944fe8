//! The references of the programs' flags and of the plugin's commands, from their clap definitions.

use clap::{Arg, Args, Command, CommandFactory};
use drover_e2e::{Binary, binaries::EXECUTOR};

use super::table;

pub(super) fn flags() -> String {
    fn of<A: Args>() -> Command {
        A::augment_args(Command::new(""))
    }
    let own = Binary::ALL.map(|binary| {
        let command = match binary {
            Binary::Sandbox => of::<drover_sandbox_controller::Options>(),
            Binary::Batch => of::<drover_batch_controller::Options>(),
            Binary::CollaSet => of::<drover_collaset_controller::Options>(),
            Binary::ClaimSet => of::<drover_claimset_controller::Options>(),
        };
        (binary.name(), command)
    });
    let shared = ("All controllers", of::<drover_runtime::Flags>());
    let executor = (EXECUTOR, drover_executor::Flags::command());
    let mut page = "# Flags\n\nA chart sets the common flags from [its values](chart-values.md), and passes on any others in `extraArgs`.\n\
                    Durations are written as in Go, such as `1m30s`. If a flag is given twice, the last value counts.\n".to_owned();
    for (title, command) in [shared].into_iter().chain(own).chain([executor]) {
        page += &format!("\n## {title}\n{}", arguments(&command));
    }
    page
}

pub(super) fn plugin() -> String {
    let plugin = drover_plugin::command();
    let mut page = "# Plugin commands\n\n[kubectl drover](../kubectl-drover.md) explains how to use these commands.\n".to_owned();
    add_commands(&mut page, &plugin, "");
    page + "\n## Flags of all commands\n" + &arguments(&plugin)
}

fn add_commands(page: &mut String, parent: &Command, prefix: &str) {
    for command in parent.get_subcommands() {
        let name = format!("{prefix}{}", command.get_name());
        if command.has_subcommands() {
            add_commands(page, command, &format!("{name} "));
            continue;
        }
        let about = command
            .get_about()
            .map(ToString::to_string)
            .unwrap_or_default();
        let usage = command
            .clone()
            .bin_name(format!("kubectl drover {name}"))
            .render_usage()
            .to_string();
        let usage = usage.trim_start_matches("Usage: ");
        *page += &format!(
            "\n## {name}\n\n{about}.\n\n```text\n{usage}\n```\n{}",
            arguments(command)
        );
    }
}

fn arguments(command: &Command) -> String {
    let shown = command.get_arguments().filter(|it| !it.is_hide_set());
    table(
        ["Argument", "Meaning"],
        shown.map(|it| [syntax(it), meaning(it)]),
    )
}

fn syntax(argument: &Arg) -> String {
    let value = match argument.get_value_names() {
        Some([name, ..]) => name.to_string(),
        _ => argument.get_id().as_str().to_uppercase(),
    };
    let Some(long) = argument.get_long() else {
        return format!("`{value}`");
    };
    let short = argument
        .get_short()
        .map(|it| format!("`-{it}`, "))
        .unwrap_or_default();
    let value = if argument.get_action().takes_values() {
        format!("={value}")
    } else {
        String::new()
    };
    let aliases = argument.get_visible_aliases().unwrap_or_default();
    let aliases = String::from_iter(aliases.iter().map(|it| format!(", `--{it}`")));
    format!("{short}`--{long}{value}`{aliases}")
}

fn meaning(argument: &Arg) -> String {
    let help = argument.get_long_help().or(argument.get_help());
    let help = help
        .map(ToString::to_string)
        .or(argument.get_help_heading().map(str::to_owned))
        .unwrap_or_default();
    let mut sentences = vec![
        help.trim_end_matches('.')
            .replace(" [default: ", ". Default: ")
            .trim_end_matches(']')
            .to_owned(),
    ];
    let values = argument
        .get_possible_values()
        .into_iter()
        .filter(|it| !it.is_hide_set());
    let values = Vec::from_iter(values.map(|it| format!("`{}`", it.get_name())));
    if !values.is_empty() && values[0] != "`true`" {
        sentences.push(format!("Values: {}", values.join(", ")));
    }
    let defaults = argument
        .get_default_values()
        .iter()
        .filter(|it| !it.is_empty());
    sentences.extend(defaults.map(|it| format!("Default: `{}`", it.display())));
    sentences.extend(
        argument
            .get_env()
            .map(|it| format!("Variable: `{}`", it.display())),
    );
    sentences.join(". ") + "."
}
