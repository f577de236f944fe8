//! The writes that a sandbox needs.

use drover_core::{meta::MetaExt, pod::PodView};
use drover_runtime::{FieldValidation, Plan, Verb, Write};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::{
    blueprint,
    executors::protection,
    field_checks, losses, metadata,
    observe::{Member, Observed},
    pause, restarts, status,
    tasks::{self, Stop},
    waiting,
};

pub(super) fn plan(observed: &Observed, now: Timestamp) -> Plan {
    let sandbox = &*observed.sandbox;
    let mut plan = Plan::default();
    if !sandbox.is_terminating() {
        if sandbox.has_expired(now) {
            let message = "Deleted the sandbox with its files: spec.expireTime has passed";
            return plan.write([Write::delete(sandbox).with_event("Expired", message)]);
        }
        if !observed.ownership.is_empty() {
            return plan.write(observed.ownership.iter().cloned());
        }
        if let Some(Ok(pool)) = &observed.assignment {
            return plan.write([Write::patch(sandbox, json!({"spec": {"poolRef": pool}}))]);
        }
        plan = plan
            .requeue_at(sandbox.spec.expire_time.as_ref().map(|time| time.0))
            .requeue_at(waiting::becomes_real(observed, now))
            .warn(
                observed
                    .fault
                    .iter()
                    .chain(&observed.bad_shard)
                    .chain(observed.tasks.first_failure())
                    .cloned(),
            )
            .warn(field_checks::ignored_task_field(sandbox))
            .warn(blueprint::ignored_task_patches(sandbox))
            .warn(restarts::first(observed))
            .warn(losses::first_ended(observed))
            .warn(observed.unsaved_volumes.clone())
            .warn(protection::warnings(observed))
            .requeue_at(status::next_check(observed, now))
            .warn(
                waiting::cause(observed, now)
                    .filter(|wait| wait.needs_a_person)
                    .map(|wait| wait.cause),
            );
    }
    // Nothing links the sandbox to a pod that the pool deletes or gives to another, so no change wakes it.
    if observed.is_undecided() {
        return plan.requeue_at(now.checked_add(SignedDuration::from_secs(1)).ok());
    }
    let pausing = if sandbox.is_terminating() {
        Vec::new()
    } else {
        pause::writes(observed)
    };
    if pausing.iter().any(|write| write.verb() == Verb::Update) {
        return plan.write(pausing);
    }
    let plan = plan
        .write(pausing)
        .write(metadata::update(observed).or_else(|| field_checks::dry_run(observed)))
        .write(
            observed
                .pods
                .iter()
                .rev()
                .filter_map(|member| deletion(observed, member)),
        );
    if observed.vacancies().next().is_none() {
        return plan;
    }
    let validation =
        field_checks::record(sandbox).validation(&field_checks::pod_hash(&sandbox.spec));
    let create = |index| creation(observed, index, validation);
    // The refusal of a patched pod does not speak for the others.
    plan.write(observed.patched_vacancies().filter_map(create))
        .slow_start(
            observed
                .vacancies()
                .skip(observed.patched_vacancies().count())
                .filter_map(create),
        )
}

fn deletion(observed: &Observed, member: &Member) -> Option<Write> {
    if losses::is_evicted(observed, member) {
        let message = format!("Deleted pod {}: its node has stopped it", member.pod.name());
        return Some(Write::delete(&*member.pod).with_event("SuccessfulDelete", message));
    }
    if member.pod.is_terminating() || !tasks::is_leaving(observed, member) {
        return None;
    }
    let (name, stop) = (member.pod.name(), tasks::stop(observed, member));
    // A pod that is deleted while its record is stored would count as lost if `replicas` were raised again.
    let is_recorded = observed.notes.pod_record(member.index).is_some();
    let (write, why) = match (&member.grant, stop) {
        (_, Stop::Awaited) => return None,
        (Some(pod), Stop::GivenUp) => (
            Write::delete(&**pod),
            ": its task could not be seen to stop",
        ),
        (Some(pod), Stop::Confirmed) if member.pool.is_none() => {
            (Write::delete(&**pod), ": it has no pool to go back to")
        }
        (None, _) if !observed.sandbox.is_terminating() && !is_recorded => {
            (Write::delete(&*member.pod), "")
        }
        _ => return None,
    };
    Some(write.with_event("SuccessfulDelete", format!("Deleted pod {name}{why}")))
}

fn creation(observed: &Observed, index: usize, validation: FieldValidation) -> Option<Write> {
    let (name, pod) = blueprint::pod_object(&observed.sandbox, index, &observed.keys)?;
    let create = Write::create::<PodView>(&name, pod).with_field_validation(validation);
    Some(create.with_event("SuccessfulCreate", format!("Created pod {name}")))
}
