//! The errors of the commands.

use std::{io, time::Duration};

use drover_api::batch::{MAX_JOB_BYTES, MAX_SOURCES};
use drover_collaset_controller::preview;

use crate::{
    convert::ConvertError, edit::EditError, items::ItemsError, kind::Kind, manifests::ParseError,
    target::Target,
};

/// The source of an error. It is boxed rather than turned into text, so that a `kube::Error` in it
/// can still be recognised.
pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("unknown kind {0:?}; the kinds are {kinds}", kinds = Kind::CUSTOM.map(Kind::singular).join(", "))]
    UnknownKind(String),
    #[error("{name:?} is not a valid {what}: it takes lower-case letters, digits, '-' and '.'")]
    InvalidName { what: &'static str, name: String },
    #[error("a name is needed, as in {0}/NAME")]
    NoName(Kind),
    #[error("--watch needs one object, as KIND/NAME")]
    WatchOfList,
    #[error("expected one object, as KIND/NAME or KIND NAME")]
    TwoNames,
    #[error("--all-namespaces is only for lists; give an object's namespace with --namespace")]
    NameInAllNamespaces,
    #[error("{0} works only on {kinds}", kinds = Kind::any_of(.1))]
    WrongKind(&'static str, &'static [Kind]),
    #[error("the logs of a radixbatch need --job or --failed")]
    NoJob,
    #[error("exactly one of the two paths must be in a sandbox, as in NAME:/path")]
    CopyPaths,
    #[error("-o csv is only for results")]
    CsvOutput,
    #[error("{0} prints only text, and takes no -o")]
    TextOutput(&'static str),

    #[error("cannot load the kubeconfig")]
    Kubeconfig(#[source] BoxError),
    #[error("cannot {action}")]
    Request { action: String, source: BoxError },
    #[error("{target} is not found in namespace {namespace}")]
    NotFound { target: Target, namespace: String },
    #[error("the cluster does not have the CRD {}", .0.crd())]
    NotInstalled(Kind),
    #[error("the cluster has none of Drover's CRDs")]
    NothingInstalled,
    #[error("none of Drover's controllers was found")]
    NoController,

    #[error("cannot {verb} {target}")]
    Edit {
        verb: &'static str,
        target: Target,
        source: EditError,
    },
    #[error("{target} has failed: {cause}")]
    Failed { target: Target, cause: String },
    #[error("{target} is not done after {timeout:?}: {cause}")]
    TimedOut {
        target: Target,
        timeout: Duration,
        cause: String,
    },
    #[error("{0} of the checks failed")]
    ChecksFailed(usize),
    #[error("{0} was deleted")]
    Deleted(Target),
    #[error(
        "{0} keeps no results; a batch with spec.jobs, or a sandbox with tasks, needs spec.results for that"
    )]
    NoResults(Target),
    #[error(
        "{target} lists no job {job:?}; an array lists only its unfinished and its latest failed jobs"
    )]
    NoLogs { target: Target, job: String },

    #[error("{target} has no pod with index {index}: {cause}")]
    NoPod {
        target: Target,
        index: usize,
        cause: String,
    },
    #[error("the pod of {target} is not running after {timeout:?}: {cause}")]
    PodTimedOut {
        target: Target,
        timeout: Duration,
        cause: String,
    },
    #[error("{target} has no revision {number}; kubectl drover history lists them")]
    NoRevision { target: Target, number: u64 },
    #[error("cannot convert {target}")]
    Convert {
        target: Target,
        source: ConvertError,
    },
    #[error("cannot plan {target}")]
    Plan {
        target: Target,
        source: preview::Error,
    },
    #[error("the input has no CollaSet")]
    NoCollaSet,
    #[error("kubectl has printed no object")]
    KubectlOutput(#[source] serde_json::Error),
    #[error("cannot run kubectl")]
    NoKubectl(#[source] io::Error),
    /// kubectl has printed its own message.
    #[error("kubectl has exited with code {0}")]
    KubectlFailed(u8),

    #[error("cannot read {file}")]
    Input { file: String, source: io::Error },
    #[error("{file}")]
    Manifest { file: String, source: ParseError },
    #[error("the name of {0} does not tell its format; give --format csv, jsonl or text")]
    UnknownFormat(String),
    #[error(
        "{0} is not read as CSV, so --delimiter, --header and --columns do not apply; give --format csv if it is"
    )]
    NotCsv(String),
    #[error("{file}")]
    Items { file: String, source: ItemsError },
    #[error(
        "the job that starts at item {0} would get more than {MAX_JOB_BYTES} bytes; lower --items-per-job"
    )]
    JobTooLarge(usize),
    #[error("the items need more than {MAX_SOURCES} ConfigMaps; split the file")]
    ItemsTooLarge,
    #[error("cannot write the output")]
    Output(#[source] io::Error),
    #[error("cannot start")]
    Start(#[source] io::Error),
}

impl Error {
    /// Returns the HTTP status code, if the API server rejected a request.
    pub(crate) fn code(&self) -> Option<u16> {
        match self {
            Self::Request { source, .. }
                if let Some(kube::Error::Api(status)) = source.downcast_ref() =>
            {
                Some(status.code)
            }
            _ => None,
        }
    }
}
