//! Sidecar mode, in which the executor has a container of its own and runs each task (a command) in
//! the pod's main container.
//!
//! The task's [wrapper](crate::wrapper), the shell that waits for it, stays in the executor's
//! container and enters the main container with nsenter.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs, iter,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use crate::{
    api::Process,
    error::StartError,
    launch::{self, Environment, Launch},
    procfs,
    store::TaskDirectory,
};

/// The environment variable by which the main container's process is found. The pod's spec sets it.
const MAIN_VARIABLE: &str = "SANDBOX_MAIN_CONTAINER";
/// Tasks inherit [`MAIN_VARIABLE`], so this variable distinguishes them from the main process, even
/// after they have left their process group.
const TASK_VARIABLE: &str = "DROVER_TASK";

/// The script that runs in the main container. Its arguments are the working directory, the program
/// and then the command. It writes the name of each completed step to descriptor 3, which
/// [`start_failure`] reads.
const ENTER_SCRIPT: &str = r#"echo entered >&3
cd "$1" || exit 126
echo directory >&3
case $2 in
*/*) [ -e "$2" ] || exit 127; [ -f "$2" ] && [ -x "$2" ] || exit 126 ;;
*) command -v -- "$2" >/dev/null || exit 127 ;;
esac
echo program >&3
shift 2
exec "$@" 3>&-"#;

/// Prepares a launch in the container called `container`. `groups` are the process groups of the
/// executor's tasks.
pub(crate) fn launch(
    task_name: &str,
    process: &Process,
    program: &str,
    container: &str,
    groups: &[i32],
) -> Result<Launch, StartError> {
    let nsenter = launch::find_program("nsenter", env::var_os("PATH").as_deref(), Path::new("."))?;
    let (pid, env) = main_process(container, groups)
        .ok_or_else(|| StartError::NoMainProcess(format!("{MAIN_VARIABLE}={container}")))?;
    // The main container's `LD_*` variables must not apply to this container's sh and nsenter.
    let (deferred, mut env): (Environment, Environment) = env
        .into_iter()
        .partition(|(name, _)| name.as_bytes().starts_with(b"LD_"));
    let command = launch::build_command(
        process,
        &mut env,
        deferred,
        Path::new(&format!("/proc/{pid}/root")),
    );
    env.insert(TASK_VARIABLE.into(), task_name.into());

    let mut argv = vec![nsenter.into_os_string()];
    // busybox's nsenter may support only short options.
    let target = pid.to_string();
    argv.extend(["-t", &target, "-m", "-u", "-i", "-n", "-p", "-r", "-w"].map(OsString::from));
    // `-F` keeps nsenter from forking, which it needs to do only to enter another PID namespace.
    // After a fork, a signal to the task's group would kill the waiting nsenter.
    let pid_namespace = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
    if pid_namespace(&target).is_some_and(|theirs| Some(theirs) == pid_namespace("self")) {
        argv.push("-F".into());
    }
    argv.extend(["--", "/bin/sh", "-c", ENTER_SCRIPT, "drover-task"].map(OsString::from));
    // With the prefix `./`, `cd` does not parse the path as an option and does not search CDPATH.
    argv.extend([
        Path::new(".").join(&process.working_dir).into(),
        program.into(),
    ]);
    argv.extend(command);
    Ok(Launch {
        argv,
        env,
        working_dir: PathBuf::from("."),
        redirections: r#"3>"$1/steps""#,
    })
}

/// Returns an exit code and a message if the task, which exited with `code`, failed before it
/// executed its program.
pub(crate) fn start_failure(
    directory: &TaskDirectory,
    process: &Process,
    code: i32,
) -> Option<(i32, String)> {
    let (steps, _) = directory.read_untrusted("steps")?;
    let program = launch::command_line(process).next()?.clone();
    // As in a shell, 126 means that a command cannot be executed, and 127 that it was not found.
    let (code, cause) = match (steps.lines().last(), code) {
        (None, 1..) => (
            126,
            "nsenter could not run /bin/sh (see stderr.log)".to_owned(),
        ),
        (Some("entered"), 126) => (
            126,
            format!("cannot enter workingDir {:?}", process.working_dir),
        ),
        (Some("directory"), 126) => (126, StartError::NotExecutable(program).to_string()),
        (Some("directory"), 127) => (127, StartError::NotFound(program).to_string()),
        _ => return None,
    };
    Some((code, format!("in the main container: {cause}")))
}

/// Finds the oldest process whose [`MAIN_VARIABLE`] variable is `container`. This is normally the
/// main container's first process.
fn main_process(container: &str, groups: &[i32]) -> Option<(i32, Environment)> {
    // Skip the executor and any shell that started it, because they may have the variable too.
    let executor = procfs::current_process();
    let ancestors: Vec<_> = iter::successors(executor, |child| procfs::stat(child.parent))
        .map(|process| process.pid)
        .collect();
    let mount_namespace = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/mnt")).ok();
    procfs::processes()
        .filter(|process| !ancestors.contains(&process.pid) && !groups.contains(&process.group))
        .filter_map(|process| Some((process, environment(process.pid)?)))
        .filter(|(_, env)| {
            env.get(OsStr::new(MAIN_VARIABLE))
                .is_some_and(|value| value == container)
        })
        .filter(|(_, env)| !env.contains_key(OsStr::new(TASK_VARIABLE)))
        // Prefer a process outside the executor's own container.
        .min_by_key(|(process, _)| {
            (
                mount_namespace(&process.pid.to_string()) == mount_namespace("self"),
                process.started,
                process.pid,
            )
        })
        .map(|(process, env)| (process.pid, env))
}

fn environment(pid: i32) -> Option<Environment> {
    let block = fs::read(format!("/proc/{pid}/environ")).ok()?;
    let variables = block.split(|byte| *byte == 0).filter_map(|entry| {
        let mut parts = entry
            .splitn(2, |byte| *byte == b'=')
            .map(|part| OsStr::from_bytes(part).to_owned());
        parts.next().zip(parts.next())
    });
    Some(variables.collect())
}
