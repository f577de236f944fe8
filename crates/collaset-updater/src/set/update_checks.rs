//! Stores what the API server has answered about a CollaSet's updates: how admission webhooks
//! change the new pod, and whether the patch or the deletion of a pod was refused.
//!
//! The answers are stored in an annotation of the updated ControllerRevision, once for each pair of
//! an old and a new [`Variant`] (a revision of the set, with the revisions of its PodDecorations).

use std::{collections::BTreeMap, sync::Arc};

use drover_core::{conditions::Cause, meta::MetaExt, text::shorten};
use drover_runtime::Write;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    api::CollaSet,
    model::{
        in_place::{Admission, InPlaceChange},
        pod_template::RenderedTemplate,
        revision::{Revision, UPDATE_CHECKS_ANNOTATION, Variant},
    },
    reasons,
};

/// A retry takes a pod out of service again, so each retry waits four times as long as the last.
const FIRST_RETRY: SignedDuration = SignedDuration::from_secs(30);
const LONGEST_RETRY: SignedDuration = SignedDuration::from_hours(1);

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
struct Check {
    #[serde(skip_serializing_if = "Option::is_none")]
    admission: Option<Admission>,
    #[serde(skip_serializing_if = "Option::is_none")]
    refusal: Option<Refusal>,
}

/// The API server has refused the patch or the deletion of a pod that was already out of service.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Refusal {
    message: String,
    /// How many times in a row the update was refused.
    count: u32,
    /// The time of the next attempt, in Unix seconds.
    retry_at: i64,
}

impl Refusal {
    /// The time of the next attempt, if that is still ahead.
    fn retry_after(&self, now: Timestamp) -> Option<Timestamp> {
        let retry = Timestamp::from_second(self.retry_at).ok()?;
        (retry > now).then_some(retry)
    }
}

type Checks = BTreeMap<String, Check>;

pub(super) struct UpdateChecks {
    revision: Arc<Revision>,
    /// Whether the set has just rolled back to this revision. The annotation is then from an
    /// earlier rollout, and is about to be removed.
    is_outdated: bool,
    stored: Checks,
    /// The checks that a pod needs now. Only these are written back.
    needed: Checks,
    /// The first check that a pod needs and that is not stored, with its key.
    missing: Option<(String, InPlaceChange, [Arc<RenderedTemplate>; 2])>,
}

fn key(from: &Variant, to: &Variant) -> String {
    format!("{from} {to}")
}

fn annotations(checks: &Checks) -> Value {
    json!({UPDATE_CHECKS_ANNOTATION: json!(checks).to_string()})
}

impl UpdateChecks {
    pub(super) fn of(revision: Arc<Revision>, is_outdated: bool) -> Self {
        let stored = if is_outdated {
            None
        } else {
            revision.json_annotation(UPDATE_CHECKS_ANNOTATION)
        };
        Self {
            revision,
            is_outdated,
            stored: stored.unwrap_or_default(),
            needed: Checks::new(),
            missing: None,
        }
    }

    /// How admission alters `change`, which leads from the first of `rendered` to the second.
    /// Returns `None` until [`next_write`](Self::next_write) has stored the answer.
    pub(super) fn admission(
        &mut self,
        (from, to): (&Variant, &Variant),
        change: &InPlaceChange,
        rendered: [&Arc<RenderedTemplate>; 2],
    ) -> Option<&Admission> {
        let key = key(from, to);
        let stored = self.stored.get(&key);
        let Some(check) = stored.filter(|check| check.admission.is_some()) else {
            self.missing
                .get_or_insert_with(|| (key, change.clone(), rendered.map(Arc::clone)));
            return None;
        };
        self.needed.insert(key, check.clone());
        check.admission.as_ref()
    }

    /// The refusal of this update, until it is due to be tried again.
    pub(super) fn refusal(
        &mut self,
        from: &Variant,
        to: &Variant,
        now: Timestamp,
    ) -> Option<Cause> {
        let key = key(from, to);
        let stored = self.stored.get(&key)?;
        let check = self.needed.entry(key).or_insert_with(|| stored.clone());
        let refusal = check.refusal.as_ref()?;
        let retry = refusal.retry_after(now)?;
        let message = format!("{}; the next attempt is at {retry}", refusal.message);
        Some(Cause::new(reasons::UPDATE_REFUSED, message))
    }

    pub(super) fn next_retry(&self, now: Timestamp) -> Option<Timestamp> {
        let retry = |check: &Check| check.refusal.as_ref()?.retry_after(now);
        self.needed.values().filter_map(retry).min()
    }

    fn patch(&self, annotations: Value) -> Write {
        let patch = json!({"metadata": {"annotations": annotations}});
        Write::patch(&*self.revision, patch)
    }

    /// Makes the next missing check, and stores it. The check creates one old pod and two new pods
    /// in dry runs. The second new pod shows which values differ for every pod.
    pub(super) fn next_write(&self, set: &CollaSet) -> Option<Write> {
        if self.is_outdated {
            return None;
        }
        let (dry_runs, annotations_for) = self.next_check(set)?;
        let write = self.patch(annotations_for(&Value::Null));
        Some(write.filled_from_dry_runs(&dry_runs, move |patch, pods| {
            patch["metadata"]["annotations"] = annotations_for(&pods);
        }))
    }

    /// The dry runs of the next missing check, and the function that gives the revision's annotations for the
    /// array of their results.
    pub(super) fn next_check(
        &self,
        set: &CollaSet,
    ) -> Option<([Write; 3], impl Fn(&Value) -> Value + use<>)> {
        let (key, change, [old, new]) = self.missing.clone()?;
        let checks = self.needed.clone();
        let annotations_for = move |pods: &Value| {
            let mut checks = checks.clone();
            let admission = Some(Admission::of(&change, &pods[0], &pods[1], &pods[2]));
            checks.insert(
                key.clone(),
                Check {
                    admission,
                    refusal: None,
                },
            );
            annotations(&checks)
        };
        Some((
            [&old, &new, &new].map(|pod| pod.dry_run(set)),
            annotations_for,
        ))
    }

    /// Records that the API server has refused the patch or the deletion of a pod that is out of
    /// service. Once that is stored, the pod goes back into service until the retry is due.
    pub(super) fn record_refusal(
        &self,
        from: &Variant,
        to: &Variant,
        answer: &str,
        now: Timestamp,
    ) -> Write {
        let mut checks = self.needed.clone();
        let refusal = &mut checks.entry(key(from, to)).or_default().refusal;
        let earlier = refusal.as_ref().map_or(0, |refusal| refusal.count);
        let wait = FIRST_RETRY.saturating_mul(4_i32.saturating_pow(earlier));
        *refusal = Some(Refusal {
            message: shorten(answer, 800),
            count: earlier.saturating_add(1),
            retry_at: now.as_second() + wait.min(LONGEST_RETRY).as_secs(),
        });
        self.patch(annotations(&checks)).tagged("refusal")
    }
}
