//! The subcommands, which make the API requests and print the output.

mod change;
mod check;
mod claim;
pub(crate) mod complete;
mod convert;
mod fork;
mod health;
mod history;
mod logs;
mod plan;
mod results;
mod rollout;
mod run;
mod sandbox_logs;
mod sandbox_pod;
mod set_logs;
mod status;
mod status_watch;
mod wait;

use drover_api::batch::FinalPhase;
use jiff::Timestamp;

use self::{check::Scope, rollout::Request, sandbox_pod::PodCommand};
use crate::{
    cli::{Cli, Command, LogsArgs, ObjectArgs, SetCommand, StatusArgs},
    cluster::Cluster,
    connection::if_set,
    edit::Verb,
    error::Error,
    kind::Kind,
    kubectl::Kubectl,
    target::{self, Target},
};

pub(crate) async fn run(cli: Cli, kubectl: &Kubectl) -> Result<(), Error> {
    let Cli {
        command,
        output,
        all_namespaces,
        connection,
    } = cli;
    // As in kubectl, a single object cannot be looked up across namespaces.
    let is_list = match &command {
        Command::Status(StatusArgs { kind, name, .. }) => {
            name.is_none() && kind.as_ref().is_none_or(|it| !it.contains('/'))
        }
        Command::Check { .. } | Command::Health { .. } | Command::Completion { .. } => true,
        _ => false,
    };
    if all_namespaces && !is_list {
        return Err(Error::NameInAllNamespaces);
    }
    let format = || {
        output
            .map(|it| it.format().ok_or(Error::CsvOutput))
            .transpose()
    };
    let text_only = |command| output.map_or(Ok(()), |_| Err(Error::TextOutput(command)));
    let connect = || Cluster::connect(&connection);
    let runner = |what, object: &ObjectArgs| Target::try_from(object)?.of_kind(what, Kind::RUNNERS);
    let change = async |verb: Verb, object: &ObjectArgs| {
        change::run(&connection, &verb, &Target::try_from(object)?, format()?).await
    };
    let in_pod = async |command: PodCommand<'_>| {
        text_only(command.name)?;
        command.run(&connect()?, kubectl).await
    };
    let set =
        |what, object: &ObjectArgs| Target::try_from(object)?.of_kind(what, &[Kind::CollaSet]);
    let request = async |request: Request, object: &ObjectArgs| {
        let (target, format) = (set(request.name(), object)?, format()?);
        request.send(&connect()?, &target, format).await
    };
    match command {
        Command::History { object, revision } => {
            let (target, format) = (set("history", &object)?, format()?);
            history::show(&connect()?, &target, revision, format).await
        }
        Command::Undo {
            object,
            to_revision,
        } => history::undo(&connection, &set("undo", &object)?, to_revision, format()?).await,
        Command::Set(SetCommand::Image { object, images }) => {
            change(
                Verb::SetImages(images),
                &ObjectArgs {
                    kind: object,
                    name: None,
                },
            )
            .await
        }
        Command::Promote(object) => request(Request::Promote, &object).await,
        Command::Abort(object) => request(Request::Abort, &object).await,
        Command::Retry(object) => request(Request::Retry, &object).await,
        Command::Plan(args) => {
            let format = format()?;
            plan::run(&connect()?, kubectl, &args, format).await
        }
        Command::Convert { object, script } => {
            let (target, format) = (convert::source(&object)?, format()?);
            if script {
                text_only("convert --script")?;
            }
            convert::run(&connect()?, kubectl, &target, script, format).await
        }
        Command::Run(args) => run::run(&connection, &args, format()?).await,
        Command::Results { object, failed } => {
            let target = runner("results", &object)?;
            results::run(&connect()?, &target, failed, output).await
        }
        Command::Logs(args) => {
            text_only("logs")?;
            match logs_target(&args)? {
                target if target.kind == Kind::RadixBatch => {
                    logs::run(&connect()?, &target, &args).await
                }
                target if target.kind == Kind::CollaSet => {
                    set_logs::run(&connect()?, kubectl, &target, &args).await
                }
                target => sandbox_logs::run(&connect()?, kubectl, &target, &args).await,
            }
        }
        Command::Status(args) => status::run(&connection, args, all_namespaces, format()?).await,
        Command::Check {
            controllers,
            release,
        } => {
            let (format, namespace) = (format()?, if_set(&connection.namespace));
            let scope = Scope {
                controllers,
                namespace,
                release,
            };
            check::run(&connect()?, &scope, format).await
        }
        Command::Health { filename } => health::run(&filename, format()?),
        Command::Completion { shell } => complete::script(shell),
        Command::Wait {
            object,
            timeout,
            allow_failures,
        } => {
            let (target, until) = if allow_failures {
                (runner("--allow-failures", &object)?, wait::Until::Finished)
            } else {
                (Target::try_from(&object)?, wait::Until::Done)
            };
            let format = format()?;
            wait::run(&connect()?, &target, until, timeout, format).await
        }
        Command::Exec(args) => in_pod(PodCommand::exec(&args)?).await,
        Command::Cp(args) => in_pod(PodCommand::cp(&args)?).await,
        Command::PortForward(args) => in_pod(PodCommand::port_forward(&args)?).await,
        Command::Fork(args) => {
            let (source, format) = (target::sandbox("fork", &args.sandbox)?, format()?);
            fork::run(&connect()?, &source, &args, format).await
        }
        Command::Claim(args) => {
            let format = format()?;
            claim::run(&connect()?, &args, format).await
        }
        Command::Pause(object) => change(Verb::Pause, &object).await,
        Command::Resume(object) => change(Verb::Resume, &object).await,
        Command::Stop(jobs) => change(Verb::Stop { jobs: jobs.names }, &jobs.batch).await,
        Command::Restart {
            jobs,
            failed,
            stopped,
        } => {
            let phases = [
                failed.then_some(FinalPhase::Failed),
                stopped.then_some(FinalPhase::Stopped),
            ];
            let (phases, run_id) = (
                phases.into_iter().flatten().collect(),
                Timestamp::now().to_string(),
            );
            change(
                Verb::Restart {
                    jobs: jobs.names,
                    phases,
                    run_id,
                },
                &jobs.batch,
            )
            .await
        }
    }
}

/// The object of the `logs` command, which must suit the flags.
fn logs_target(args: &LogsArgs) -> Result<Target, Error> {
    let mut target = match &args.object {
        // A sandbox can be named without its kind, as for `exec`.
        ObjectArgs { kind, name: None } if !kind.contains('/') && kind.parse::<Kind>().is_err() => {
            target::sandbox("logs", kind)?
        }
        object => Target::try_from(object)?.of_kind("logs", Kind::WORKLOADS)?,
    };
    const WITH_PODS: &[Kind] = &[Kind::BatchSandbox, Kind::CollaSet];
    let flags: [(_, _, &[Kind]); 6] = [
        ("--job", args.job.is_some(), &[Kind::RadixBatch]),
        ("--failed", args.failed, Kind::RUNNERS),
        ("--index", args.index.is_some(), WITH_PODS),
        ("--container", args.container.is_some(), WITH_PODS),
        ("--follow", args.follow, WITH_PODS),
        ("--previous", args.previous, &[Kind::CollaSet]),
    ];
    for (flag, _, kinds) in flags.into_iter().filter(|(_, is_given, _)| *is_given) {
        target = target.of_kind(flag, kinds)?;
    }
    if target.kind == Kind::RadixBatch && args.job.is_none() && !args.failed {
        return Err(Error::NoJob);
    }
    Ok(target)
}
