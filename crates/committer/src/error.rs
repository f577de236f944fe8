//! The errors of saving a pod's containers as images.
//!
//! The messages reach the status of the pod's sandbox, so they are worded for its user. A container
//! is frozen (its processes are suspended) while it is saved, and thawed afterwards. A pause saves
//! a pod in order to delete it and recreate it later.

use std::fmt;

use crate::{containerd, registry};

/// The maximum length of an error. It fits in a termination message, and in the condition that
/// quotes it.
const MAX_ERROR_LENGTH: usize = 1000;

/// The error with which the committer fails. It is displayed as one line that contains no secrets.
#[derive(Debug, thiserror::Error)]
pub struct Error {
    container: Option<String>,
    cause: Cause,
}

/// The cause of an [`Error`]. In a message, "it" is the container or the volume whose name comes
/// before the message.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error("{0}")]
    Usage(&'static str),
    #[error(transparent)]
    Credentials(#[from] registry::CredentialsError),
    #[error("cannot push to {host}: {cause}")]
    Registry {
        host: String,
        cause: registry::Error,
    },
    #[error("cannot delete an image from {host}: {cause}")]
    Deletion {
        host: String,
        cause: registry::Error,
    },
    #[error(
        "the registry has no repository {0}, and does not create one at a push; create it and try again"
    )]
    NoRepository(String),
    #[error(transparent)]
    Containerd(#[from] containerd::Error),
    #[error("it is not running in pod {0} on this node")]
    NotRunning(String),
    #[error(
        "it has ended or been replaced since the snapshot was requested, so its files are gone"
    )]
    Replaced,
    #[error(
        "the containerd at this socket has no container of pod {0}; if the node runs another containerd, set \
         --containerd-socket-path (snapshots.containerdSocket in the chart)"
    )]
    UnknownPod(String),
    #[error(
        "it runs under gVisor, which keeps a container's files where containerd cannot read them"
    )]
    Gvisor,
    #[error(
        "it runs in a user namespace (hostUsers: false), so its files would be saved with wrong owners"
    )]
    UserNamespace,
    #[error(
        "its image declares {0} as a VOLUME, whose files a pause cannot save; mount an emptyDir at {0}"
    )]
    ImageVolume(String),
    #[error("it cannot be frozen: {0}")]
    CannotFreeze(containerd::Error),
    #[error(
        "saving it takes too long for its liveness probe, which could have the kubelet kill it after {0} s of a \
         freeze; raise the livenessProbe's failureThreshold or periodSeconds"
    )]
    LivenessProbe(u32),
    #[error(
        "an earlier attempt left it frozen, and its liveness probe may allow no more time; try again"
    )]
    AlreadyFrozen,
    #[error("it has ended, or was thawed by another program, while it was frozen")]
    NoLongerFrozen,
    #[error(
        "it can write to volume {0:?}, and has started, ended or been thawed during the pause; try again"
    )]
    WriterNotFrozen(String),
    #[error("volume {0:?}: {1}")]
    Volume(String, Box<Cause>),
    #[error("no saved container mounts it as a writable emptyDir")]
    NotMounted,
    #[error("Kata Containers keeps an emptyDir in the guest, where containerd cannot read it")]
    VolumeInGuest,
    #[error("the committer cannot find its own container, whose image restores the volume")]
    NoOwnContainer,
    #[error("cannot make its layer: {0}")]
    VolumeLayer(std::io::Error),
    #[error("it runs in several pods called {0}; set SOURCE_POD_UID to choose one")]
    AmbiguousPod(String),
    #[error("the node no longer has the image {0} that its filesystem was made from")]
    NoBaseImage(String),
    // The sandbox controller looks for the words "still frozen" in the next three errors.
    #[error("it is still frozen: {0}")]
    StillFrozen(containerd::Error),
    #[error("the pod may be still frozen, since its thaw did not end: {0}")]
    ThawIncomplete(Box<Error>),
    #[error("{thaw}; the commit had failed too: {commit}")]
    CommitAndThaw {
        thaw: Box<Error>,
        commit: Box<Error>,
    },
    #[error("stopped by a signal")]
    Cancelled,
    #[error("internal error: {0}")]
    Panic(String),
}

impl Error {
    /// Whether the committer failed because it was cancelled by a signal.
    pub fn is_cancelled(&self) -> bool {
        match &self.cause {
            Cause::ThawIncomplete(error) | Cause::CommitAndThaw { commit: error, .. } => {
                error.is_cancelled()
            }
            cause => matches!(cause, Cause::Cancelled),
        }
    }

    /// Wraps the error of a thaw, if needed, so that its message contains "still frozen".
    pub(crate) fn in_thaw(self) -> Self {
        match self.cause {
            Cause::StillFrozen(_) => self,
            _ => Cause::ThawIncomplete(Box::new(self)).into(),
        }
    }
}

impl<C: Into<Cause>> From<C> for Error {
    fn from(cause: C) -> Self {
        Self {
            container: None,
            cause: cause.into(),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match &self.container {
            Some(name) => format!("container {name:?}: {}", self.cause),
            None => self.cause.to_string(),
        };
        // Control characters are removed because parts of the text come from containerd or the
        // registry.
        let words = text
            .split(|c: char| c.is_whitespace() || c.is_control())
            .filter(|word| !word.is_empty());
        let line = words.collect::<Vec<_>>().join(" ");
        f.write_str(&line[..line.floor_char_boundary(MAX_ERROR_LENGTH)])
    }
}

/// Adds a container's name to an error.
pub(crate) trait ContainerContext<T> {
    fn in_container(self, container: &str) -> Result<T, Error>;
}

impl<T, C: Into<Cause>> ContainerContext<T> for Result<T, C> {
    fn in_container(self, container: &str) -> Result<T, Error> {
        self.map_err(|cause| Error {
            container: Some(container.to_owned()),
            cause: cause.into(),
        })
    }
}

impl Cause {
    /// Adds a volume's name to the error.
    pub(crate) fn in_volume(self, name: &str) -> Self {
        Self::Volume(name.to_owned(), Box::new(self))
    }
}

/// Returns the message of the innermost source. The outer errors only name a library's layers, and
/// URLs that may contain signatures.
pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let root = std::iter::successors(Some(error), |error| error.source())
        .last()
        .unwrap_or(error);
    let text = root.to_string();
    match text.split_once(" (os error") {
        Some((plain, _)) => plain.to_lowercase(),
        None => text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_is_one_short_line_whatever_it_quotes() {
        let cause = Cause::Panic(format!("a\r\n\tb\x1b{}", "é".repeat(4000)));
        let line = Err::<(), _>(cause)
            .in_container("egress")
            .unwrap_err()
            .to_string();
        assert!(
            line.starts_with("container \"egress\": internal error: a b é"),
            "{line}"
        );
        assert!(line.len() <= MAX_ERROR_LENGTH);
    }
}
