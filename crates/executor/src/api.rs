//! The JSON of the executor's HTTP API, which is OpenSandbox's.

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{DeserializeOwned, Error},
};

/// The port on which a controller calls the executor of a pod.
pub const PORT: u16 = 5758;

/// A value takes far more memory than its JSON, which can be as short as `{}`.
const MAX_VALUES: usize = 16_384;

/// Reads the body of a request or a reply, in a bounded amount of memory.
pub fn parse<T: DeserializeOwned>(body: &[u8]) -> serde_json::Result<T> {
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

/// A process to run, and what has come of it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Task {
    /// Tells it from the executor's other tasks.
    #[serde(deserialize_with = "null_as_empty")]
    pub name: String,
    /// What to run. A task without one cannot start. Drover's executor leaves it out of its replies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process: Option<Process>,
    /// Set in replies only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process_status: Option<ProcessStatus>,
}

/// What a task runs.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Process {
    /// The program and its first arguments.
    #[serde(deserialize_with = "list")]
    pub command: Vec<String>,
    /// Further arguments.
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<String>,
    /// Additions to the environment.
    #[serde(deserialize_with = "variables", skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<Variable>,
    /// The directory to start in.
    #[serde(
        deserialize_with = "null_as_empty",
        skip_serializing_if = "String::is_empty"
    )]
    pub working_dir: String,
    /// How long it may run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_seconds: Option<i64>,
}

/// Go reads null as the type's zero value.
fn null_as_empty<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    value: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(value)?.unwrap_or_default())
}

/// [`null_as_empty`] for a list and for each of its items.
fn list<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    list: D,
) -> Result<Vec<T>, D::Error> {
    let items: Vec<Option<T>> = null_as_empty(list)?;
    Ok(items.into_iter().map(Option::unwrap_or_default).collect())
}

/// serde's own error would quote the value at fault, which may be a secret.
fn variables<'de, D: Deserializer<'de>>(variables: D) -> Result<Vec<Variable>, D::Error> {
    list(variables).map_err(|_| {
        Error::custom("env must be a list of objects whose name and value are strings")
    })
}

/// An environment variable.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Variable {
    /// Its name.
    #[serde(deserialize_with = "null_as_empty")]
    pub name: String,
    /// Its value.
    #[serde(deserialize_with = "null_as_empty")]
    pub value: String,
    /// Only a kubelet can resolve this, so a task that has it is refused.
    #[serde(skip_serializing)]
    pub value_from: Option<serde::de::IgnoredAny>,
}

/// The state of a task. One of its parts is set.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct ProcessStatus {
    /// It has not started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting: Option<Waiting>,
    /// It runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub running: Option<Running>,
    /// It has ended, or could not start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub terminated: Option<Terminated>,
}

/// Why a task has not started.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Waiting {
    /// For programs.
    #[serde(deserialize_with = "null_as_empty")]
    pub reason: String,
    /// For people.
    #[serde(
        deserialize_with = "null_as_empty",
        skip_serializing_if = "String::is_empty"
    )]
    pub message: String,
}

/// A task that runs.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Running {
    /// In RFC 3339, in whole seconds.
    pub started_at: Option<String>,
}

/// How a task ended.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Terminated {
    /// 0 for success.
    #[serde(deserialize_with = "null_as_empty")]
    pub exit_code: i32,
    /// `Succeeded`, `Failed`, `TaskTimeout`, `ProcessCrashed` or [`START_ERROR`].
    #[serde(deserialize_with = "null_as_empty")]
    pub reason: String,
    /// For people.
    #[serde(
        deserialize_with = "null_as_empty",
        skip_serializing_if = "String::is_empty"
    )]
    pub message: String,
    /// In RFC 3339, in whole seconds.
    pub started_at: Option<String>,
    /// In RFC 3339, in whole seconds.
    pub finished_at: Option<String>,
}

/// The reason of a task that could not start.
pub const START_ERROR: &str = "StartError";

/// The body of a reply with a status of 400 or more.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct ErrorReply {
    /// The text of the HTTP status, such as `Not Found`.
    pub code: String,
    /// The cause.
    pub message: String,
}
