//! Predicts what the controller would do with a CollaSet's pods and PVCs, for `kubectl drover plan`.
//!
//! The prediction runs the controller's own decision, without the limits that only delay an update. It applies
//! the patches that the controller would send to a copy of the objects, and decides again, until nothing is left
//! to patch. So it shows the end of the rollout, after all steps.

mod changes;
mod objects;

use std::collections::HashMap;

pub use changes::{Change, Effect};
use changes::{POD, PVC};
use drover_core::meta::MetaExt;
use drover_runtime::Write;
use jiff::Timestamp;
pub use objects::Objects;
use objects::{decode, merge, observe};
use serde_json::{Value, json};

use super::{
    decide::{plan_instances, trial_template},
    inputs::{Desired, Inputs},
    instances::{Action, Instance},
    observe::Observed,
    rollout::Rollout,
    spec::ValidatedSpec,
};
use crate::{
    api::CollaSet,
    model::{
        in_place,
        pvc::Pvc,
        revision::{History, RevisionContent, Revisions, set_fields},
    },
};

/// Each round stores one revision, one answer of admission or some patches. Few are needed.
const MOST_ROUNDS: usize = 100;

/// Why there is no prediction.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The controller would report this error.
    #[error("{0}")]
    Invalid(String),
    /// An object does not fit its type.
    #[error("an object cannot be read")]
    Unreadable(#[from] serde_json::Error),
}

/// The name that the first revision of `set` gets.
pub fn first_revision_name(set: &Value) -> Result<String, Error> {
    let (set, none) = (decode::<CollaSet>(set)?, Revisions::default());
    let revision = new_revision(&set, &History::of(&set, &none))?;
    Ok(revision["metadata"]["name"]
        .as_str()
        .unwrap_or_default()
        .to_owned())
}

/// Whether `revision`, a ControllerRevision, holds the templates that are in the spec of `set`.
pub fn has_template_of(set: &Value, revision: &Value) -> bool {
    let normalized = |fields: &Value| Some(RevisionContent::parse_set(fields).ok()?.normalized());
    let in_spec = decode::<CollaSet>(set)
        .ok()
        .and_then(|set| normalized(&set_fields(&set.spec)));
    in_spec.is_some() && in_spec == normalized(&revision["data"]["spec"])
}

/// The field in which `pvc` differs from the `desired` spec of its template, if no patch can change that field.
pub fn differing_pvc_field(pvc: &Value, desired: &Value) -> Result<Option<&'static str>, Error> {
    Ok(decode::<Pvc>(pvc)?.differing_field(desired))
}

/// Predicts the changes. `claim_update_policy` is the controller's default for that field.
///
/// `dry_run` creates a pod in a dry run with strict field validation. It returns the pod as admission has changed it,
/// null if there is no verdict on the pod, or the API server's answer if the pod is invalid.
pub async fn predict(
    mut objects: Objects,
    claim_update_policy: &str,
    now: Timestamp,
    dry_run: impl AsyncFn(&Value) -> Result<Value, String>,
) -> Result<Vec<Change>, Error> {
    let mut earlier = HashMap::<_, (Effect, String)>::new();
    for _ in 0..MOST_ROUNDS {
        let observed = observe(&objects, claim_update_policy)?;
        match next_round(&observed, now)? {
            Round::CreateRevision {
                revision,
                trial_pod,
            } => {
                if let Some(pod) = trial_pod {
                    dry_run(&pod).await.map_err(Error::Invalid)?;
                }
                objects.revisions.push(revision);
            }
            Round::PatchRevision(name, patch) => merge(&mut objects.revisions, &name, &patch),
            Round::CheckAdmission(revision, pods, annotations_for) => {
                let mut results = Vec::new();
                for pod in &pods {
                    results.push(dry_run(pod).await.unwrap_or_default());
                }
                let patch = json!({"metadata": {"annotations": annotations_for(&results.into())}});
                merge(&mut objects.revisions, &revision, &patch);
            }
            Round::Patch(patches) => {
                for Patch {
                    kind,
                    name,
                    body,
                    effect,
                } in patches
                {
                    merge(
                        if kind == POD {
                            &mut objects.pods
                        } else {
                            &mut objects.pvcs
                        },
                        &name,
                        &body,
                    );
                    let stored = earlier
                        .entry((kind, name))
                        .or_insert((Effect::Keep, String::new()));
                    *stored = effect.max(stored.clone());
                }
            }
            Round::Done(mut changes) => {
                for change in &mut changes {
                    let patched = earlier.remove(&(change.kind, change.name.clone()));
                    if let Some(stronger) = patched.filter(|(effect, _)| *effect >= change.effect) {
                        (change.effect, change.cause) = stronger;
                    }
                }
                return Ok(changes);
            }
        }
    }
    Err(Error::Invalid(
        "the pods have too many different revisions".into(),
    ))
}

/// What the controller would do next.
enum Round {
    CreateRevision {
        revision: Value,
        trial_pod: Option<Value>,
    },
    PatchRevision(String, Value),
    /// The revision's name, the pods for the dry runs, and the revision's annotations for their results.
    CheckAdmission(String, [Value; 3], Box<dyn Fn(&Value) -> Value>),
    Patch(Vec<Patch>),
    Done(Vec<Change>),
}

/// A merge patch of a pod or a PVC, with its effect and the cause of that.
struct Patch {
    kind: &'static str,
    name: String,
    body: Value,
    effect: (Effect, String),
}

fn next_round(observed: &Observed, now: Timestamp) -> Result<Round, Error> {
    let (inputs, set) = (&Inputs::new(observed, [&[], &[]], now), &*observed.set);
    let mut spec =
        ValidatedSpec::of(set, &observed.options, 0).map_err(|it| Error::Invalid(it.message))?;
    let (Some(templates), None) = (&spec.templates, spec.errors.first()) else {
        return Err(Error::Invalid(
            spec.errors
                .into_iter()
                .take(1)
                .map(|it| it.message)
                .collect(),
        ));
    };
    let Some(updated) = inputs
        .history
        .find(&templates.content, set.updated_revision())
    else {
        let trial = templates
            .content
            .templates()
            .and_then(|it| trial_template(observed, it));
        let trial_pod = trial.map(|trial| trial.dry_run(set).body().clone());
        return Ok(Round::CreateRevision {
            revision: new_revision(set, &inputs.history)?,
            trial_pod,
        });
    };
    (spec.update.max_unavailable, spec.update.max_surge) = (usize::MAX, 0);
    // Only a failure changes where the rollout ends.
    let rollout = Rollout::of(inputs, updated).filter(|rollout| rollout.failure().is_some());
    let desired = Desired::new(inputs, spec, updated, true, rollout.as_ref());
    let renumbering =
        inputs
            .history
            .renumber_and_truncate(desired.updated_revision, i32::MAX, [].into_iter());
    if let Some(write) = renumbering.first() {
        return Ok(Round::PatchRevision(
            write.name().to_owned(),
            write.body().clone(),
        ));
    }
    let instances = plan_instances(&desired);
    if let Some((dry_runs, annotations_for)) = instances.update_checks.next_check(set) {
        let pods = dry_runs.map(|write| write.body().clone());
        return Ok(Round::CheckAdmission(
            desired.updated.to_string(),
            pods,
            Box::new(annotations_for),
        ));
    }
    let patches = Vec::from_iter(instances.iter().flat_map(patches_of));
    Ok(if patches.is_empty() {
        Round::Done(changes::of_all(&instances, &desired))
    } else {
        Round::Patch(patches)
    })
}

fn patches_of(instance: &Instance) -> Vec<Patch> {
    match (&instance.action, instance.active_pod()) {
        (Action::PatchPvcs(patches), _) => {
            let patch = |write: &Write| Patch {
                kind: PVC,
                name: write.name().to_owned(),
                body: write.body().clone(),
                effect: (Effect::Patch, changes::patched_fields(write.body())),
            };
            patches.iter().map(|it| patch(&it.write)).collect()
        }
        // The new labels and annotations decide what follows, and the update counts as finished at once.
        (Action::InPlace(change, _), Some(pod)) => {
            let mut body = json!({"metadata": change.patch(&pod.view)["metadata"]});
            for key in in_place::ANNOTATIONS {
                body["metadata"]["annotations"][key] = Value::Null;
            }
            vec![Patch {
                kind: POD,
                name: pod.name().to_owned(),
                body,
                effect: changes::effect_on_pod(instance),
            }]
        }
        _ => Vec::new(),
    }
}

fn new_revision(set: &CollaSet, history: &History<'_>) -> Result<Value, Error> {
    let fields = set_fields(&set.spec);
    RevisionContent::parse_set(&fields).map_err(|cause| Error::Invalid(cause.message))?;
    let collisions = set
        .status
        .as_ref()
        .map_or(0, |status| status.collision_count);
    Ok(history
        .create(set, set.spec.selector.as_ref(), fields, collisions, &[])
        .body()
        .clone())
}
