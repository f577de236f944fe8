//! Validates the process of a task, and builds the command line and the environment for its
//! [wrapper](crate::wrapper). A task is a command that the executor runs, and the wrapper is the
//! shell that starts the task and waits for it.

use std::{
    collections::BTreeMap,
    env,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

use rustix::fs::{Access, access};

use crate::{
    api::Process,
    error::{StartError, excerpt},
};

/// The directories that shells search when `PATH` is unset.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub(crate) type Environment = BTreeMap<OsString, OsString>;

/// The command that a wrapper runs.
pub(crate) struct Launch {
    pub(crate) argv: Vec<OsString>,
    pub(crate) env: Environment,
    pub(crate) working_dir: PathBuf,
    /// Redirections for the wrapper's script. The shell interprets them, so they must never contain
    /// user input.
    pub(crate) redirections: &'static str,
}

/// Rejects a process that could not start in any container, and returns its program.
pub(crate) fn validate(process: &Process) -> Result<&str, StartError> {
    if command_line(process).any(|word| word.contains('\0')) {
        return Err(StartError::Nul("the command"));
    }
    if process.working_dir.contains('\0') {
        return Err(StartError::Nul("workingDir"));
    }
    for variable in &process.env {
        if variable.name.is_empty() || variable.name.contains(['=', '\0']) {
            // Do not quote the text after an equals sign, which was probably meant as the value.
            let name = variable
                .name
                .split_inclusive('=')
                .next()
                .unwrap_or_default();
            return Err(StartError::VariableName(excerpt(name)));
        }
        if variable.value_from.is_some() {
            return Err(StartError::ValueFrom(excerpt(&variable.name)));
        }
        if variable.value.contains('\0') {
            return Err(StartError::Nul("the value of an environment variable"));
        }
    }
    command_line(process)
        .next()
        .filter(|program| !program.is_empty())
        .map(String::as_str)
        .ok_or(StartError::NoCommand)
}

/// Prepares a launch in the executor's own container.
pub(crate) fn in_own_container(process: &Process, program: &str) -> Result<Launch, StartError> {
    // The trailing dot makes the check fail for a file that is not a directory.
    let working_dir = Path::new(&process.working_dir).join(".");
    access(&working_dir, Access::EXEC_OK)
        .map_err(|error| StartError::WorkingDir(excerpt(&process.working_dir), error.into()))?;
    let mut env = env::vars_os().collect();
    let argv = build_command(process, &mut env, Environment::new(), Path::new("/"));
    find_program(
        program,
        env.get(OsStr::new("PATH")).map(OsString::as_os_str),
        &working_dir,
    )?;
    Ok(Launch {
        argv,
        env,
        working_dir,
        redirections: "",
    })
}

/// Adds the task's variables to `env`, and returns the task's command. A shell would drop or
/// interpret some variables, so those are added to `deferred` instead. The returned command sets
/// the deferred variables with the `env` program, which runs after the last shell. `root` is the
/// root directory of the container in which the task will run.
pub(crate) fn build_command(
    process: &Process,
    env: &mut Environment,
    mut deferred: Environment,
    root: &Path,
) -> Vec<OsString> {
    for variable in &process.env {
        let destination = if is_safe_in_shell(&variable.name) {
            &mut *env
        } else {
            &mut deferred
        };
        destination.insert(variable.name.clone().into(), variable.value.clone().into());
    }
    let mut argv = Vec::new();
    if !deferred.is_empty() {
        let env_program = ["usr/bin/env", "bin/env"]
            .into_iter()
            .find(|file| root.join(file).symlink_metadata().is_ok());
        // `env` would parse a program name that contains `=` as a variable.
        let can_use_env = command_line(process)
            .next()
            .is_some_and(|program| !program.contains('='));
        match env_program {
            Some(env_program) if can_use_env => {
                argv.extend([format!("/{env_program}").into(), "--".into()]);
                argv.extend(
                    deferred
                        .into_iter()
                        .map(|(name, value)| [name, value].join(OsStr::new("="))),
                );
            }
            _ => env.append(&mut deferred),
        }
    }
    argv.extend(command_line(process).map(OsString::from));
    argv
}

/// Searches for a program in the same way as `exec`.
pub(crate) fn find_program(
    program: &str,
    path: Option<&OsStr>,
    working_dir: &Path,
) -> Result<PathBuf, StartError> {
    let path = if program.contains('/') {
        OsStr::new("")
    } else {
        path.unwrap_or(OsStr::new(DEFAULT_PATH))
    };
    let mut failure = StartError::NotFound(program_name(program));
    for file in env::split_paths(path).map(|directory| working_dir.join(directory).join(program)) {
        if file.is_file() && access(&file, Access::EXEC_OK).is_ok() {
            return Ok(file);
        }
        if file.exists() {
            failure = StartError::NotExecutable(program_name(program));
        }
    }
    Err(failure)
}

/// Returns the fields of a process that may be stored: enough to enforce its timeout and to explain
/// a failed start. The environment and the arguments may contain secrets, and the data directory
/// may be saved in an image of the container.
pub(crate) fn without_secrets(process: &Process) -> Process {
    Process {
        command: command_line(process)
            .take(1)
            .map(|program| program_name(program))
            .collect(),
        working_dir: excerpt(&process.working_dir),
        timeout_seconds: process.timeout_seconds,
        output_bytes: process.output_bytes,
        ..Process::default()
    }
}

/// Returns the program's name for use in errors. The name is cut at a space or an equals sign,
/// because the user may have put a whole command line or a variable there by mistake.
fn program_name(program: &str) -> String {
    match program.split_once(|c: char| c.is_whitespace() || c == '=') {
        Some((start, _)) => excerpt(&format!("{start}...")),
        None => excerpt(program),
    }
}

pub(crate) fn command_line(process: &Process) -> impl Iterator<Item = &String> {
    process.command.iter().chain(&process.args)
}

/// Whether a variable of this name passes through a shell unchanged, and without affecting the
/// shell.
fn is_safe_in_shell(name: &str) -> bool {
    let identifier = !name.starts_with(|c: char| c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    identifier
        && !name.starts_with("LD_")
        && !matches!(name, "BASH_ENV" | "IFS" | "OPTIND" | "PPID" | "SHELLOPTS")
}
