//! The writes that a set needs.

use std::collections::{HashMap, HashSet};

use drover_core::{
    meta::MetaExt,
    pod::{self, Criterion, PodView},
};
use drover_runtime::{Plan, WRITES_PER_PASS, Write, names, template::PodTemplate};
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::{
    api::{CONTROL_LABEL, CollaSet, INSTANCE_ID_LABEL, REVISION_LABEL},
    observe::{Goal, Member, Observed, Route, Updated},
    revision::{Draft, Revision},
    updater::{Progress, finishing_patch},
};

/// Which pod is scaled in, and which is updated, first.
const ORDER: &[Criterion] = &[Criterion::NotReady, Criterion::RecentlyReady, Criterion::Newer];
const DEFAULT_HISTORY_LIMIT: usize = 20;
/// A pod that ends younger than this keeps its place until then, since its successor may end too.
const SHORTEST_LIFE: SignedDuration = SignedDuration::from_secs(10);

pub(crate) fn plan(observed: &Observed, now: Timestamp) -> Plan {
    if observed.set.is_terminating() {
        return Plan::default();
    }
    let finish_updates = || Plan::default().write(observed.live().filter_map(finish_update));
    let goal = match &observed.goal {
        Ok(goal) => goal,
        Err(cause) => return finish_updates().warn([cause.clone()]),
    };
    match &goal.revision {
        Updated::Missing(draft) => finish_updates().write([store_revision(observed, goal, draft)]),
        Updated::Stored(_) if observed.set.spec.paused => finish_updates(),
        Updated::Stored(updated) => Rollout { observed, goal, updated }.plan(now),
    }
}

/// Only a template that the API server accepts becomes a revision, so no pod is ever deleted for a
/// successor that cannot exist.
fn store_revision(observed: &Observed, goal: &Goal, draft: &Draft) -> Write {
    let set = &*observed.set;
    let trial = pod_json(set, &goal.template.written, &draft.name, 0);
    Write::create::<Revision>(&draft.name, draft.to_json(set, next_number(observed)))
        .if_valid::<PodView>(&names::join(set.name(), "trial"), trial)
}

fn next_number(observed: &Observed) -> i64 {
    observed.revisions.last().map_or(1, |latest| latest.number.saturating_add(1))
}

fn finish_update(member: &Member) -> Option<Write> {
    (member.progress == Progress::Finished).then(|| Write::patch(&*member.pod, finishing_patch()))
}

fn pod_json(set: &CollaSet, template: &PodTemplate, revision: &str, id: usize) -> Value {
    let labels = [(CONTROL_LABEL, "true"), (REVISION_LABEL, revision), (INSTANCE_ID_LABEL, &id.to_string())];
    let mut pod = template.clone().with_labels(labels).into_pod(set);
    pod["metadata"]["generateName"] = json!(format!("{}-", set.name()));
    pod
}

fn replaceable_at(member: &Member) -> Option<Timestamp> {
    member.pod.metadata.creation_timestamp.as_ref()?.0.checked_add(SHORTEST_LIFE).ok()
}

fn instance_id(member: &Member) -> Option<usize> {
    member.pod.label(INSTANCE_ID_LABEL)?.parse().ok()
}

/// Scales and updates a set whose updated revision is stored.
struct Rollout<'a> {
    observed: &'a Observed,
    goal: &'a Goal,
    updated: &'a Revision,
}

impl Rollout<'_> {
    fn plan(&self, now: Timestamp) -> Plan {
        let (mut live, strays): (Vec<_>, Vec<_>) =
            self.observed.live().partition(|member| self.goal.selects(&member.pod));
        live.sort_by(|a, b| pod::compare(ORDER, &a.pod, &b.pod));
        let (surplus, kept) = live.split_at(live.len().saturating_sub(self.goal.replicas));
        let finished = self
            .observed
            .pods
            .iter()
            .filter(|member| member.pod.is_finished() && !member.pod.is_terminating());
        let (too_young, replaceable): (Vec<_>, Vec<_>) =
            finished.partition(|member| replaceable_at(member) > Some(now));

        // New pods are the cheapest way to reach the number that is to be updated.
        let updated = kept.iter().filter(|member| self.is_updated(member)).count();
        let to_update = self.goal.updated_replicas.saturating_sub(updated);
        let missing = self.goal.replicas - kept.len();
        Plan::default()
            .wake_at(too_young.iter().filter_map(|member| replaceable_at(member)).min())
            .write(strays.iter().map(|member| self.release(&member.pod)))
            .write(surplus.iter().chain(&replaceable).map(|member| Write::delete(&*member.pod)))
            .write_alike(self.creations(
                &[kept, &too_young].concat(),
                missing.saturating_sub(too_young.len()),
                to_update,
            ))
            .write(self.updates(kept, to_update.saturating_sub(missing)))
            .write(self.tend_history())
    }

    fn is_updated(&self, member: &Member) -> bool {
        member.revision_name() == self.updated.name()
    }

    fn release(&self, pod: &PodView) -> Write {
        let others: Vec<_> =
            pod.owner_references().iter().filter(|owner| owner.uid != self.observed.set.id()).collect();
        Write::patch(pod, json!({"metadata": {"ownerReferences": others}}))
    }

    /// `count` pods, the first `updated` of them on the updated revision and the rest on the current.
    fn creations(&self, staying: &[&Member], count: usize, updated: usize) -> Vec<Write> {
        let Self { observed, goal, .. } = *self;
        let set = &*observed.set;
        let newest = (self.updated.name(), &goal.template.written);
        let current = observed.revision(observed.current_revision_name());
        let current =
            current.and_then(|revision| Some((revision.name(), &revision.template.as_ref()?.written)));
        // It rises when a pod that is not ours, such as one that was let go, has a name that we chose.
        let collisions = set.status.as_ref().map_or(0, |status| status.collision_count);

        let used: HashSet<_> = staying.iter().filter_map(|member| instance_id(member)).collect();
        let mut taken: HashSet<_> =
            observed.pods.iter().filter(|_| count > 0).map(|member| member.pod.name().to_owned()).collect();
        let ids = (0..).filter(|id| !used.contains(id)).take(count.min(WRITES_PER_PASS));
        let creations = ids.enumerate().map(|(position, id)| {
            let (revision, template) = current.filter(|_| position >= updated).unwrap_or(newest);
            let suffix = names::suffix([set.id(), names::salt(set), revision, &format!("{id}/{collisions}")]);
            let name = names::join(set.name(), &suffix);
            taken.insert(name.clone()).then(|| {
                Write::create::<PodView>(&name, pod_json(set, template, revision, id))
                    .if_name_taken(names::renew_salt(set))
            })
        });
        creations.collect::<Option<_>>().unwrap_or_else(|| vec![names::renew_salt(set)])
    }

    /// Starts up to `allowance` updates, and ends those that are over.
    fn updates(&self, kept: &[&Member], mut allowance: usize) -> impl Iterator<Item = Write> {
        let mut routes = HashMap::new();
        kept.iter().filter_map(move |member| {
            if self.is_updated(member) || allowance == 0 {
                return finish_update(member);
            }
            allowance -= 1;
            let (pod, from, to) = (&*member.pod, member.revision_name(), self.updated.name());
            let (write, how) = match routes
                .entry(from)
                .or_insert_with(|| self.observed.route(self.goal, from))
            {
                Route::InPlace(change) => (Write::strategic_patch(pod, change.patch(pod, to)), "in place"),
                Route::Recreate => (Write::delete(pod), "by recreating it"),
                Route::Blocked(_) => return finish_update(member),
            };
            Some(
                write.announce(
                    "UpdateTarget",
                    format!("Updating pod {} from {from} to {to} {how}", pod.name()),
                ),
            )
        })
    }

    /// Makes the updated revision the newest, and deletes the oldest of those that nothing uses.
    fn tend_history(&self) -> impl Iterator<Item = Write> {
        let observed = self.observed;
        let overtaken = observed.revisions.last().is_some_and(|latest| latest.number > self.updated.number);
        let renumber =
            overtaken.then(|| Write::patch(self.updated, json!({"revision": next_number(observed)})));

        let limit = usize::try_from(observed.set.spec.history_limit).ok().filter(|limit| *limit > 0);
        let pods = observed.pods.iter().map(Member::revision_name);
        let in_use: HashSet<_> =
            pods.chain([self.updated.name(), observed.current_revision_name()]).collect();
        let unused =
            observed.revisions.iter().rev().filter(move |revision| !in_use.contains(revision.name()));
        let expired =
            unused.skip(limit.unwrap_or(DEFAULT_HISTORY_LIMIT)).filter(|revision| !revision.is_terminating());
        renumber.into_iter().chain(expired.map(|revision| Write::delete(&**revision)))
    }
}
