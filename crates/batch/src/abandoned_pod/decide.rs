//! Decides whether a pod is abandoned: its batch is gone or is being deleted, so its finalizer must be removed.

use drover_api::batch::{BATCH_LABEL, BATCH_UID_ANNOTATION};
use drover_core::meta::MetaExt;

use super::observe::Observed;

pub(super) enum Decision<'a> {
    /// The batch exists, so the controller that serves it removes the finalizer. That controller may belong
    /// to another installation of Drover.
    KeepFinalizer,
    RemoveFinalizer,
    /// The batch is not in the cache. It may be a new batch that only another replica watches, so a read
    /// from the API server must confirm that it is gone.
    RemoveFinalizerIfGone {
        name: &'a str,
        uid: &'a str,
    },
}

pub(super) fn decide(Observed { pod, batch }: &Observed) -> Decision<'_> {
    let uid = pod.annotation(BATCH_UID_ANNOTATION);
    match (batch, pod.label(BATCH_LABEL).zip(uid)) {
        // The batch exists, but cannot be decoded.
        (Some(Err(_)), _) => Decision::KeepFinalizer,
        (Some(Ok(batch)), _) if uid.is_none_or(|uid| uid == batch.uid_str()) => {
            if batch.is_terminating() {
                Decision::RemoveFinalizer
            } else {
                Decision::KeepFinalizer
            }
        }
        (_, Some((name, uid))) if !name.is_empty() => Decision::RemoveFinalizerIfGone { name, uid },
        _ => Decision::RemoveFinalizer,
    }
}
