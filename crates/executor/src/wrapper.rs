//! The shell that waits for a task and writes down its exit code, whether or not the executor lives.

use std::{
    io::Write,
    os::unix::process::CommandExt,
    process::{ChildStdin, Command, Stdio},
    time::SystemTime,
};

use rustix::process::Signal;

use crate::{error::StartError, group::Group, launch::Launch, store::Directory};

/// `$1` is the task's directory and the rest is the command. The script sets no variable, since the
/// task might have one of that name, and needs no other program. `exec` keeps builtins out of it.
/// The trap lets the wrapper outlast a signal to the whole group; the subshell does not inherit it.
fn script(redirections: &str) -> String {
    // Numbers, since shells differ in their names for the later ones. The C library keeps 32 and 33.
    let spared = [Signal::KILL, Signal::STOP, Signal::CHILD, Signal::CONT].map(Signal::as_raw);
    let signals = (1..=31)
        .chain(34..=64)
        .filter(|signal| !spared.contains(signal));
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

/// Holds a wrapper back until its group is on disk, so that no task runs unrecorded. If this is
/// dropped, or the executor dies, the wrapper exits.
pub(crate) struct Gate(Option<ChildStdin>);

impl Gate {
    pub(crate) fn open(self) {
        if let Some(mut pipe) = self.0 {
            // It fails only if the wrapper has died, which is noticed like any other end.
            let _ = pipe.write_all(b"\n");
        }
    }
}

/// The caller reaps the wrapper along with its other children.
pub(crate) fn spawn(launch: Launch, directory: &Directory) -> Result<(Group, Gate), StartError> {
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
    shell.stdout(directory.log("stdout.log").map_err(StartError::Files)?);
    shell.stderr(directory.log("stderr.log").map_err(StartError::Files)?);
    let mut child = shell
        .stdin(Stdio::piped())
        .process_group(0)
        .spawn()
        .map_err(StartError::Shell)?;
    let group = Group::led_by(child.id())
        .ok_or_else(|| StartError::Shell(std::io::Error::other("it does not show in /proc")))?;
    Ok((group, Gate(child.stdin.take())))
}

/// The task's exit code, and when it was written.
pub(crate) fn exit(directory: &Directory) -> Option<(i32, SystemTime)> {
    let (text, written) = directory.read_untrusted("exit")?;
    // A shell cannot rename a file, so the newline is what says that this one is complete.
    Some((text.strip_suffix('\n')?.parse().ok()?, written))
}
