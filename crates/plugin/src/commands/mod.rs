//! The subcommands, which make the API requests and print the output.

mod change;
pub(crate) mod complete;
mod health;
mod logs;
mod results;
mod run;
mod status;
mod wait;

use drover_api::batch::FinalPhase;
use jiff::Timestamp;

use crate::{
    cli::{Cli, Command, ObjectArgs},
    cluster::Cluster,
    edit::Verb,
    error::Error,
    kind::Kind,
    target::{self, Target},
};

pub(crate) async fn run(
    Cli {
        command,
        output,
        all_namespaces,
        connection,
    }: Cli,
) -> Result<(), Error> {
    // As in kubectl, a single object cannot be looked up across namespaces.
    let reject_all_namespaces = |target: Target| {
        if all_namespaces {
            Err(Error::NameInAllNamespaces)
        } else {
            Ok(target)
        }
    };
    let batch = |what, object: &ObjectArgs| match reject_all_namespaces(Target::try_from(object)?)?
    {
        target if target.kind == Kind::RadixBatch => Ok(target),
        _ => Err(Error::NotABatch(what)),
    };
    let any_output = output;
    let output = match output
        .map(|output| output.format().ok_or(Error::CsvOutput))
        .transpose()
    {
        Err(_) if matches!(command, Command::Results { .. }) => None,
        output => output?,
    };
    let (verb, object) = match command {
        Command::Run(_) if all_namespaces => return Err(Error::NameInAllNamespaces),
        Command::Run(args) => return run::run(&connection, &args, output).await,
        Command::Results {
            batch: object,
            failed,
        } => {
            let target = batch("results", &object)?;
            return results::run(&Cluster::connect(&connection)?, &target, failed, any_output)
                .await;
        }
        Command::Logs(_) if output.is_some() => return Err(Error::LogsOutput),
        Command::Logs(args) => {
            let target = batch("logs", &args.batch)?;
            return logs::run(&Cluster::connect(&connection)?, &target, &args).await;
        }
        Command::Status {
            kind,
            name,
            failed: true,
        } => {
            let target = batch(
                "--failed",
                &ObjectArgs {
                    kind: kind.ok_or(Error::NoName(Kind::RadixBatch))?,
                    name,
                },
            )?;
            return status::show_failed(&Cluster::connect(&connection)?, &target, output).await;
        }
        Command::Health { filename } => return health::run(&filename, output),
        Command::Completion { shell } => return complete::script(shell),
        Command::Status { kind, name, .. } => {
            return match kind
                .map(|kind| target::parse(&kind, name.as_deref()))
                .transpose()?
            {
                Some((kind, Some(name))) => {
                    let target = reject_all_namespaces(Target { kind, name })?;
                    status::show(&Cluster::connect(&connection)?, &target, output).await
                }
                without_name => {
                    let kind = without_name.map(|(kind, _)| kind);
                    status::list(
                        &Cluster::connect(&connection)?,
                        kind,
                        all_namespaces,
                        output,
                    )
                    .await
                }
            };
        }
        Command::Wait {
            object,
            timeout,
            allow_failures,
        } => {
            let (target, until) = if allow_failures {
                (batch("--allow-failures", &object)?, wait::Until::Finished)
            } else {
                (
                    reject_all_namespaces(Target::try_from(&object)?)?,
                    wait::Until::Done,
                )
            };
            return wait::run(
                &Cluster::connect(&connection)?,
                &target,
                until,
                timeout,
                output,
            )
            .await;
        }
        Command::Pause(object) => (Verb::Pause, object),
        Command::Resume(object) => (Verb::Resume, object),
        Command::Stop(jobs) => (Verb::Stop { jobs: jobs.names }, jobs.batch),
        Command::Restart {
            jobs,
            failed,
            stopped,
        } => {
            let phases = [
                failed.then_some(FinalPhase::Failed),
                stopped.then_some(FinalPhase::Stopped),
            ];
            let run_id = Timestamp::now().to_string();
            (
                Verb::Restart {
                    jobs: jobs.names,
                    phases: phases.into_iter().flatten().collect(),
                    run_id,
                },
                jobs.batch,
            )
        }
    };
    change::run(
        &connection,
        &verb,
        &reject_all_namespaces(Target::try_from(&object)?)?,
        output,
    )
    .await
}
