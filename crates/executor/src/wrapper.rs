//! The wrapper: a shell that runs a task (a client's command), waits for it, and writes its exit
//! code to a file. The exit code is therefore kept even if the executor has exited.

use std::{
    io::Write,
    os::unix::process::CommandExt,
    process::{ChildStdin, Command, Stdio},
    time::SystemTime,
};

use rustix::process::Signal;

use crate::{
    error::StartError, group::ProcessGroup, launch::Launch, output::LOGS, store::TaskDirectory,
};

/// Returns the wrapper's script. `$1` is the task's directory, and the other arguments are the
/// command.
///
/// The script needs no other program, and sets no variable, because the task might have a variable
/// of the same name. `exec` keeps the command from resolving to a shell builtin. The trap lets the
/// wrapper survive a signal to the whole group, and the task's subshell does not inherit the trap.
fn script(redirections: &str) -> String {
    // Signals are given by number, because shells name the higher ones differently. The C library
    // reserves 32 and 33.
    let untrapped = [Signal::KILL, Signal::STOP, Signal::CHILD, Signal::CONT].map(Signal::as_raw);
    let signals = (1..=31)
        .chain(34..=64)
        .filter(|signal| !untrapped.contains(signal));
    let signals = signals
        .map(|signal| signal.to_string())
        .collect::<Vec<_>>()
        .join(" ");
    format!(
        r#"(read -r go) || exit
trap : {signals} 2>/dev/null
(shift; exec "$@") </dev/null {redirections}
set -- "$1" "$?"
echo "$2" >"$1/exit"
exit "$2""#
    )
}

/// The pipe to a wrapper's standard input. The wrapper starts the task only after it has read a
/// line. The executor sends that line once it has stored the process group, so that no task runs
/// without a record. If the pipe is dropped or the executor dies, the wrapper exits.
pub(crate) struct StartPipe(Option<ChildStdin>);

impl StartPipe {
    pub(crate) fn start_task(self) {
        if let Some(mut pipe) = self.0 {
            // The write fails only if the wrapper has died, which is detected like any other exit.
            let _ = pipe.write_all(b"\n");
        }
    }
}

/// Starts a wrapper. The caller must reap it along with its other children.
pub(crate) fn spawn(
    launch: Launch,
    directory: &TaskDirectory,
) -> Result<(ProcessGroup, StartPipe), StartError> {
    let mut shell = Command::new("/bin/sh");
    shell
        .arg("-c")
        .arg(script(launch.redirections))
        .arg("drover-task")
        .arg(directory.path());
    shell
        .args(launch.argv)
        .env_clear()
        .envs(launch.env)
        .current_dir(launch.working_dir);
    let [stdout, stderr] = LOGS.map(|name| directory.log(name).map_err(StartError::Files));
    shell.stdout(stdout?).stderr(stderr?);
    let mut child = shell
        .stdin(Stdio::piped())
        .process_group(0)
        .spawn()
        .map_err(StartError::Shell)?;
    let group = ProcessGroup::led_by(child.id())
        .ok_or_else(|| StartError::Shell(std::io::Error::other("it does not show in /proc")))?;
    Ok((group, StartPipe(child.stdin.take())))
}

/// Reads the task's exit code from the `exit` file, and the time at which it was written.
pub(crate) fn read_exit_file(directory: &TaskDirectory) -> Option<(i32, SystemTime)> {
    let (text, written) = directory.read_untrusted("exit")?;
    // A shell has no builtin to rename a file, so the trailing newline shows that the file is
    // complete.
    Some((text.strip_suffix('\n')?.parse().ok()?, written))
}
