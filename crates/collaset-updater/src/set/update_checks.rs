//! The API server's answers about a set's updates: how admission changes the new pod, and whether
//! the last step of an update was refused.
//!
//! Both are stored in an annotation of the updated revision, once for each pair of old and new
//! variants.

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
        revision::{Revision, UPDATE_CHECKS, Variant},
    },
    reasons,
};

/// A retry takes a pod out of service again, so each waits four times as long as the one before.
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

/// The API server has refused the patch or the deletion of a drained pod.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Refusal {
    message: String,
    /// How many times in a row the update was refused.
    count: u32,
    /// The time of the next attempt, in Unix seconds.
    retry_at: i64,
}

type Checks = BTreeMap<String, Check>;

pub(super) struct UpdateChecks {
    revision: Arc<Revision>,
    /// The set has just rolled back to this revision. The annotation is from an earlier rollout,
    /// and is about to be removed.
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

fn patch_of(checks: &Checks) -> Value {
    json!({UPDATE_CHECKS: json!(checks).to_string()})
}

impl UpdateChecks {
    pub(super) fn of(revision: Arc<Revision>, is_outdated: bool) -> Self {
        let stored = if is_outdated {
            None
        } else {
            revision.json_annotation(UPDATE_CHECKS)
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
        let Some(check) = self
            .stored
            .get(&key)
            .filter(|check| check.admission.is_some())
        else {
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
        let check = self.stored.get(&key)?;
        let refusal = self
            .needed
            .entry(key)
            .or_insert_with(|| check.clone())
            .refusal
            .as_ref()?;
        let retry = Timestamp::from_second(refusal.retry_at)
            .ok()
            .filter(|retry| *retry > now)?;
        Some(Cause::new(
            reasons::UPDATE_REFUSED,
            format!("{}; the next attempt is at {retry}", refusal.message),
        ))
    }

    pub(super) fn next_retry(&self, now: Timestamp) -> Option<Timestamp> {
        let refusals = self
            .needed
            .values()
            .filter_map(|check| check.refusal.as_ref());
        refusals
            .filter_map(|refusal| Timestamp::from_second(refusal.retry_at).ok())
            .filter(|at| *at > now)
            .min()
    }

    /// Makes the next missing check, by dry runs of an old pod and of two new ones, and stores it.
    pub(super) fn next_write(&self, set: &CollaSet) -> Option<Write> {
        if self.is_outdated {
            return None;
        }
        let (key, change, [old, new]) = self.missing.clone()?;
        let checks = self.needed.clone();
        let with = move |admission: Admission| {
            let mut checks = checks.clone();
            checks.insert(
                key.clone(),
                Check {
                    admission: Some(admission),
                    refusal: None,
                },
            );
            patch_of(&checks)
        };
        let write = Write::patch(
            &*self.revision,
            json!({"metadata": {"annotations": with(Admission::default())}}),
        );
        Some(write.filled_from_dry_runs(
            &[&old, &new, &new].map(|pod| pod.dry_run(set)),
            move |patch, pods| {
                patch["metadata"]["annotations"] =
                    with(Admission::of(&change, &pods[0], &pods[1], &pods[2]));
            },
        ))
    }

    /// Records that the API server has refused the patch or the deletion of a drained pod. Once
    /// that is stored, the pod goes back into service until the retry is due.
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
        let wait = FIRST_RETRY
            .saturating_mul(4_i32.saturating_pow(earlier))
            .min(LONGEST_RETRY);
        *refusal = Some(Refusal {
            message: shorten(answer, 800),
            count: earlier.saturating_add(1),
            retry_at: now.as_second() + wait.as_secs(),
        });
        Write::patch(
            &*self.revision,
            json!({"metadata": {"annotations": patch_of(&checks)}}),
        )
        .tagged("refusal")
    }
}
