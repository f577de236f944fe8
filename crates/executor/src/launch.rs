//! Checks a task's process, and works out the command and the environment for its wrapper.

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

/// What shells search when there is no PATH.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub(crate) type Environment = BTreeMap<OsString, OsString>;

/// What a wrapper runs.
pub(crate) struct Launch {
    pub(crate) argv: Vec<OsString>,
    pub(crate) env: Environment,
    pub(crate) working_dir: PathBuf,
    /// Shell text, and so never a user's.
    pub(crate) redirections: &'static str,
}

/// Refuses what could start nowhere, and returns the program.
pub(crate) fn check(process: &Process) -> Result<&str, StartError> {
    if words(process).any(|word| word.contains('\0')) {
        return Err(StartError::Nul("the command"));
    }
    if process.working_dir.contains('\0') {
        return Err(StartError::Nul("workingDir"));
    }
    for variable in &process.env {
        if variable.name.is_empty() || variable.name.contains(['=', '\0']) {
            // What follows an equals sign was probably meant as the value.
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
    words(process)
        .next()
        .filter(|program| !program.is_empty())
        .map(String::as_str)
        .ok_or(StartError::NoCommand)
}

/// A launch in the executor's own container.
pub(crate) fn here(process: &Process, program: &str) -> Result<Launch, StartError> {
    // The final dot makes a file that is no directory fail.
    let working_dir = Path::new(&process.working_dir).join(".");
    access(&working_dir, Access::EXEC_OK)
        .map_err(|error| StartError::WorkingDir(excerpt(&process.working_dir), error.into()))?;
    let mut env = env::vars_os().collect();
    let argv = command(process, &mut env, Environment::new(), Path::new("/"));
    find(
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

/// Adds the task's variables to `env`, and returns its command. Variables that a shell would drop or
/// obey join `late`, which the `env` program under `root` sets after the last shell.
pub(crate) fn command(
    process: &Process,
    env: &mut Environment,
    mut late: Environment,
    root: &Path,
) -> Vec<OsString> {
    for variable in &process.env {
        let set = if passes_a_shell(&variable.name) {
            &mut *env
        } else {
            &mut late
        };
        set.insert(variable.name.clone().into(), variable.value.clone().into());
    }
    let mut argv = Vec::new();
    if !late.is_empty() {
        let helper = ["usr/bin/env", "bin/env"]
            .into_iter()
            .find(|file| root.join(file).symlink_metadata().is_ok());
        // `env` would take such a program for a variable.
        match helper.filter(|_| {
            words(process)
                .next()
                .is_some_and(|program| !program.contains('='))
        }) {
            Some(helper) => {
                argv.extend([format!("/{helper}").into(), "--".into()]);
                argv.extend(
                    late.into_iter()
                        .map(|(name, value)| [name, value].join(OsStr::new("="))),
                );
            }
            None => env.append(&mut late),
        }
    }
    argv.extend(words(process).map(OsString::from));
    argv
}

/// Looks for a program as `exec` will.
pub(crate) fn find(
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

/// The part of a process that may be stored: enough to time it out, and to say why it did not start.
/// The environment and the arguments may hold secrets, and the data directory may be saved in a snapshot.
pub(crate) fn without_secrets(process: &Process) -> Process {
    Process {
        command: words(process)
            .take(1)
            .map(|program| program_name(program))
            .collect(),
        working_dir: excerpt(&process.working_dir),
        timeout_seconds: process.timeout_seconds,
        ..Process::default()
    }
}

/// The program as errors name it. It ends at a space or an equals sign, since a whole command line or a
/// variable may have been put in its place by mistake.
fn program_name(program: &str) -> String {
    match program.split_once(|c: char| c.is_whitespace() || c == '=') {
        Some((start, _)) => excerpt(&format!("{start}...")),
        None => excerpt(program),
    }
}

pub(crate) fn words(process: &Process) -> impl Iterator<Item = &String> {
    process.command.iter().chain(&process.args)
}

fn passes_a_shell(name: &str) -> bool {
    let identifier = !name.starts_with(|c: char| c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    identifier
        && !name.starts_with("LD_")
        && !matches!(name, "BASH_ENV" | "IFS" | "OPTIND" | "PPID" | "SHELLOPTS")
}
