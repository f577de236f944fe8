//! The subcommands, which make the API requests and print the output.

mod change;
pub(crate) mod complete;
mod health;
mod status;
mod wait;

use jiff::Timestamp;

use crate::{
    cli::{Cli, Command},
    cluster::Cluster,
    edit::Verb,
    error::Error,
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
    let (verb, object) = match command {
        Command::Health { filename } => return health::run(&filename, output),
        Command::Completion { shell } => return complete::script(shell),
        Command::Status { kind, name } => {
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
        Command::Wait { object, timeout } => {
            let target = reject_all_namespaces(Target::try_from(&object)?)?;
            return wait::run(&Cluster::connect(&connection)?, &target, timeout, output).await;
        }
        Command::Pause(object) => (Verb::Pause, object),
        Command::Resume(object) => (Verb::Resume, object),
        Command::Stop(jobs) => (Verb::Stop { jobs: jobs.names }, jobs.batch),
        Command::Restart { jobs, failed } => {
            let run_id = Timestamp::now().to_string();
            (
                Verb::Restart {
                    jobs: jobs.names,
                    only_failed: failed,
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
