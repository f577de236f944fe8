//! The JSON types of the HTTP API through which a controller runs a task (a command) in a pod.
//!
//! The API is the same as that of the executor of OpenSandbox, a Go project, so the types accept
//! what Go's JSON encoder produces.

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{DeserializeOwned, Error},
};

/// The port on which a controller calls the executor of a pod.
pub const PORT: u16 = 5758;

/// The maximum number of JSON values in a body. A parsed value takes far more memory than its JSON,
/// which can be as short as `{}`.
const MAX_VALUES: usize = 16_384;

/// Parses the body of a request or a response in a bounded amount of memory.
pub fn parse<T: DeserializeOwned>(body: &[u8]) -> serde_json::Result<T> {
    // The commas outside of strings approximate the number of values.
    let (mut commas, mut is_in_string, mut is_escaped) = (0, false, false);
    for byte in body {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => is_in_string = !is_in_string,
            b',' if !is_in_string => commas += 1,
            _ => {}
        }
    }
    if commas >= MAX_VALUES {
        return Err(Error::custom(format!(
            "it has more than {MAX_VALUES} values"
        )));
    }
    serde_json::from_slice(body)
}

/// A process to run, and its status.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Task {
    /// The name, which is unique within one executor.
    #[serde(deserialize_with = "null_as_empty")]
    pub name: String,
    /// The process to run. A task without one cannot start. Drover's executor omits it from
    /// responses.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process: Option<Process>,
    /// The status, which is set only in responses.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process_status: Option<ProcessStatus>,
}

/// The process that a task runs.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Process {
    /// The program and its first arguments.
    #[serde(deserialize_with = "list")]
    pub command: Vec<String>,
    /// Further arguments.
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<String>,
    /// Variables to add to the environment.
    #[serde(deserialize_with = "variables", skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<Variable>,
    /// The working directory.
    #[serde(
        deserialize_with = "null_as_empty",
        skip_serializing_if = "String::is_empty"
    )]
    pub working_dir: String,
    /// The maximum running time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_seconds: Option<i64>,
    /// Asks for the task's [`Output`], with at most this many bytes in each text. OpenSandbox's executor
    /// ignores it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_bytes: Option<u16>,
}

/// Deserializes null as the type's zero value, as Go does.
fn null_as_empty<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    value: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(value)?.unwrap_or_default())
}

/// Applies [`null_as_empty`] to a list and to each of its items.
fn list<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    list: D,
) -> Result<Vec<T>, D::Error> {
    let items: Vec<Option<T>> = null_as_empty(list)?;
    Ok(items.into_iter().map(Option::unwrap_or_default).collect())
}

/// Deserializes `env` with a fixed error message. serde's own error would quote the invalid value,
/// which may be a secret.
fn variables<'de, D: Deserializer<'de>>(variables: D) -> Result<Vec<Variable>, D::Error> {
    list(variables).map_err(|_| {
        Error::custom("env must be a list of objects whose name and value are strings")
    })
}

/// An environment variable.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Variable {
    /// The variable's name.
    #[serde(deserialize_with = "null_as_empty")]
    pub name: String,
    /// The variable's value.
    #[serde(deserialize_with = "null_as_empty")]
    pub value: String,
    /// Only a kubelet can resolve `valueFrom`, so a task that sets it is rejected.
    #[serde(skip_serializing)]
    pub value_from: Option<serde::de::IgnoredAny>,
}

/// The state of a task. Exactly one of its fields is set.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct ProcessStatus {
    /// Set if the task has not started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting: Option<Waiting>,
    /// Set if the task is running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub running: Option<Running>,
    /// Set if the task has ended or could not start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub terminated: Option<Terminated>,
}

/// The state of a task that has not started.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Waiting {
    /// A machine-readable reason.
    #[serde(deserialize_with = "null_as_empty")]
    pub reason: String,
    /// A human-readable message.
    #[serde(
        deserialize_with = "null_as_empty",
        skip_serializing_if = "String::is_empty"
    )]
    pub message: String,
}

/// The state of a running task.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Running {
    /// The start time in RFC 3339, in whole seconds.
    pub started_at: Option<String>,
}

/// The state of a task that has ended.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Terminated {
    /// The exit code, which is 0 for success.
    #[serde(deserialize_with = "null_as_empty")]
    pub exit_code: i32,
    /// One of `Succeeded`, `Failed`, `TaskTimeout`, `ProcessCrashed` and [`START_ERROR`].
    #[serde(deserialize_with = "null_as_empty")]
    pub reason: String,
    /// A human-readable message.
    #[serde(
        deserialize_with = "null_as_empty",
        skip_serializing_if = "String::is_empty"
    )]
    pub message: String,
    /// The start time in RFC 3339, in whole seconds.
    pub started_at: Option<String>,
    /// The end time in RFC 3339, in whole seconds.
    pub finished_at: Option<String>,
    /// Set if the process has asked for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<Box<Output>>,
}

/// What a task has left, as it was when the task ended.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Output {
    /// How long the task ran.
    pub milliseconds: u64,
    /// The end of the standard output.
    pub stdout: String,
    /// The end of the standard error.
    pub stderr: String,
    /// The file that [`RESULT_FILE_VARIABLE`] names, if the task has written it and it is within the limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result: Option<String>,
    /// Whether that file is over the limit.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub result_too_large: bool,
}

/// The variable with the path of the file in which a task can leave a result.
pub const RESULT_FILE_VARIABLE: &str = "DROVER_RESULT_FILE";

/// The reason of a task that could not start.
pub const START_ERROR: &str = "StartError";

/// The body of a response with a status code of 400 or more.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct ErrorReply {
    /// The text of the HTTP status, such as `Not Found`.
    pub code: String,
    /// A human-readable message.
    pub message: String,
}
