//! The `promote`, `abort` and `retry` commands. Each puts a request for a CollaSet's rollout into an annotation,
//! which names the revision, and leaves the spec alone.

use drover_api::collaset::{CollaSet, keys};
use serde_json::{Value, json};

use super::change;
use crate::{
    cli::Format,
    cluster::Cluster,
    edit::EditError,
    error::Error,
    object::{Fields, Object},
    target::Target,
};

#[derive(Clone, Copy)]
pub(super) enum Request {
    Promote,
    Abort,
    Retry,
}

impl Request {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Promote => "promote",
            Self::Abort => "abort",
            Self::Retry => "retry",
        }
    }

    pub(super) async fn send(
        self,
        cluster: &Cluster,
        target: &Target,
        output: Option<Format>,
    ) -> Result<(), Error> {
        let set = cluster.get(target).await?;
        let refused = |source| Error::Edit {
            verb: self.name(),
            target: target.clone(),
            source,
        };
        let (annotations, message) = self.annotations(&set).map_err(refused)?;
        change::report(
            &cluster.merge_annotations(&set, annotations).await?,
            &message,
            output,
        )
    }

    /// The annotations that make the request, and the message for the user.
    fn annotations(self, set: &Object) -> Result<(Value, String), EditError> {
        let status = set.status::<CollaSet>();
        let (revision, steps) = (
            &status.updated_revision,
            set.list("/spec/updateStrategy/rollingUpdate/steps").len(),
        );
        let is_aborted = set.at("/metadata/annotations")[keys::ABORT_ANNOTATION] == *revision;
        let has_failed = is_aborted
            || status
                .rollout
                .as_ref()
                .is_some_and(|it| it.failure.is_some());
        let is_waiting = status
            .rollout
            .as_ref()
            .is_some_and(|it| it.hold_start_time.is_some());
        let step = status
            .rollout
            .map(|it| it.step)
            .filter(|it| usize::try_from(*it).is_ok_and(|it| it <= steps));
        let wrong_state = |why| Err(EditError::WrongState(why));
        match (self, step) {
            _ if set.has_stale_status() => Err(EditError::NotObserved),
            _ if *revision == status.current_revision => wrong_state("no rollout is in progress"),
            (Self::Retry, _) if has_failed => {
                let annotations =
                    json!({keys::RETRY_ANNOTATION: revision, keys::ABORT_ANNOTATION: null});
                Ok((
                    annotations,
                    format!("retry of revision {revision} requested"),
                ))
            }
            (Self::Retry, _) => wrong_state("its rollout has not failed"),
            _ if has_failed => {
                wrong_state("its rollout has failed; kubectl drover retry starts it again")
            }
            (Self::Abort, _) => Ok((
                json!({keys::ABORT_ANNOTATION: revision}),
                format!("abort of revision {revision} requested"),
            )),
            (Self::Promote, Some(_)) if !is_waiting => {
                wrong_state("the pods of its current step are not all updated and available yet")
            }
            (Self::Promote, Some(step)) => {
                let annotations = json!({keys::APPROVE_ANNOTATION: keys::approval(revision, step)});
                Ok((
                    annotations,
                    format!("step {step} of {steps} approved for revision {revision}"),
                ))
            }
            (Self::Promote, None) => wrong_state("its rollout has no step left"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Request::*, *};
    use crate::kind::Kind;

    #[test]
    fn a_request_names_its_revision_or_says_why_it_does_not_apply() {
        let outcome = |request: Request, patch: Value| {
            let mut set = json!({
                "spec": {"updateStrategy": {"rollingUpdate": {"steps": [{"update": 1}]}}},
                "status": {"currentRevision": "a", "updatedRevision": "b", "rollout": {"revision": "b", "step": 1, "holdStartTime": "2030-01-01T00:00:00Z"}},
            });
            json_patch::merge(&mut set["status"], &patch);
            let set = Object::fake(Kind::CollaSet, "s", set);
            request
                .annotations(&set)
                .map_or_else(|error| error.to_string(), |(it, _)| it.to_string())
        };
        let failed = json!({"rollout": {"failure": {"reason": "Aborted", "message": ""}}});
        for (request, status, expected) in [
            (Promote, json!({}), r#"{"drover.dev/approve":"b/1"}"#),
            (Promote, json!({"rollout": {"step": 2}}), "no step left"),
            (Promote, json!({"observedGeneration": 1}), "yet to see"),
            (
                Promote,
                json!({"rollout": {"holdStartTime": null}}),
                "not all updated",
            ),
            (Promote, failed.clone(), "has failed"),
            (
                Abort,
                json!({"rollout": null}),
                r#"{"drover.dev/abort":"b"}"#,
            ),
            (Abort, json!({"currentRevision": "b"}), "no rollout"),
            (Retry, json!({}), "has not failed"),
            (Retry, failed, r#""drover.dev/retry":"b""#),
        ] {
            let outcome = outcome(request, status);
            assert!(outcome.contains(expected), "{outcome}");
        }
    }
}
