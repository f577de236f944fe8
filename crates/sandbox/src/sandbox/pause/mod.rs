//! Pauses and resumes a sandbox. A pause saves the pod's files as images with a SandboxSnapshot, and
//! deletes the pod. A resume creates a new pod from those images. The phases are these, where
//! `Succeed` means that the sandbox is running:
//!
//! ```text
//! Succeed ─▶ Pausing ─▶ Paused ─▶ Resuming ─▶ Succeed
//!              ╰─▶ Succeed, PauseFailed   ╰─▶ Failed, ResumeFailed ─▶ Succeed once the pod starts
//! ```
//!
//! A phase is stored before anything is done for it. The pod is deleted only once its snapshot has
//! succeeded and the API server has accepted a dry run of the next pod. The snapshot is deleted
//! only once the sandbox runs again.
//!
//! With [`pauseMode: Volumes`](volumes) the phases are the same, and there is no snapshot.

pub(super) mod automatic;
pub(super) mod edits;
pub(super) mod pool_template;
pub(super) mod request;
pub(super) mod step;
mod volumes;
