//! The image committer, which the sandbox controller runs in a Job to save a pod's containers as
//! images. The containers are frozen (their processes are suspended) while they are saved. The
//! program can also thaw containers that were left frozen, restore a saved volume, and delete images. The result
//! goes to the termination log.

use std::{
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result};
use drover_committer::{Error, Options, USAGE};
use tokio::signal::unix::{SignalKind, signal};

/// The exit code that a shell reports for SIGTERM.
const SIGTERM_EXIT_CODE: u8 = 143;

fn main() -> ExitCode {
    let args: Vec<_> = env::args_os()
        .skip(1)
        .map(|arg| arg.to_string_lossy().into_owned())
        .collect();
    match args.first().map(String::as_str) {
        Some("-h" | "--help") => println!("{USAGE}"),
        Some("-V" | "--version") => {
            println!("drover-image-committer {}", env!("CARGO_PKG_VERSION"))
        }
        _ => return run_and_report(&args),
    }
    ExitCode::SUCCESS
}

fn run_and_report(args: &[String]) -> ExitCode {
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_ansi(false)
        .with_target(false)
        .init();
    let log =
        env::var_os("TERMINATION_LOG").map_or_else(|| "/dev/termination-log".into(), PathBuf::from);
    let Err(error) = run(args, &log) else {
        return ExitCode::SUCCESS;
    };
    let line = format!("{error:#}");
    // Errors are ignored here, because there is nowhere left to report them.
    let _ = fs::write(&log, &line);
    let _ = writeln!(io::stderr(), "{line}");
    if error.downcast_ref().is_some_and(Error::is_cancelled) {
        SIGTERM_EXIT_CODE.into()
    } else {
        ExitCode::FAILURE
    }
}

fn run(args: &[String], log: &Path) -> Result<()> {
    #[cfg(target_os = "linux")]
    if let [verb, volume] = args
        && verb == "restore"
    {
        return drover_committer::restore(volume)
            .with_context(|| format!("cannot restore volume {volume:?}"));
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let variable = |name: &str| env::var(name).ok();
    // A pod may be called "delete". Its namespace follows then, which has no slash.
    if let [verb, images @ ..] = args
        && verb == "delete"
        && images.first().is_some_and(|image| image.contains('/'))
    {
        let result = runtime.block_on(drover_committer::delete_images(images, variable));
        runtime.shutdown_background();
        return Ok(result?);
    }
    let options = Options::parse(args, variable)?;
    let result = runtime.block_on(async {
        anyhow::Ok(drover_committer::run(&options, termination_signal()?).await?)
    });
    // Dropping the runtime would wait for a DNS lookup that hangs.
    runtime.shutdown_background();
    if let Some(report) = result? {
        // The sandbox controller looks for the words "still frozen" in an error.
        let prefix = if options.leaves_frozen() {
            "the pod is still frozen, and the committer "
        } else {
            ""
        };
        fs::write(log, report.termination_message())
            .with_context(|| format!("{prefix}cannot write {}", log.display()))?;
        io::stdout()
            .write_all(report.digest_lines().as_bytes())
            .with_context(|| format!("{prefix}cannot write to standard output"))?;
    }
    Ok(())
}

fn termination_signal() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate()).context("cannot handle SIGTERM")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("cannot handle SIGINT")?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
