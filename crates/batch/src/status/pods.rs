//! A job's attempts. What was recorded of a pod outlives it.

use drover_core::{
    job::JobView,
    meta::MetaExt,
    pod::{Failure, Phase, PodView},
};

use crate::{
    api::{JobPhase, JobStatus, PodPhase, PodStatus},
    item::{Item, predates_radixs_job},
};

fn is_open(pod: &PodStatus) -> bool {
    matches!(pod.phase, PodPhase::Pending | PodPhase::Running)
}

pub(super) fn update<'a>(entry: &mut JobStatus, item: &Item<'a>, job: &'a JobView) {
    let recorded = &mut entry.pod_statuses;
    recorded.sort_by(|a, b| (&a.creation_time, &a.name).cmp(&(&b.creation_time, &b.name)));
    let is_gone = |known: &PodStatus| item.pods_of(job).all(|pod| pod.name() != known.name);
    // After a restart, Radix's operator also lists the pods of the run before, for as long as they exist.
    let listed = recorded.len();
    recorded.retain(|known| !(predates_radixs_job(known.creation_time.as_ref(), job) && is_gone(known)));
    if recorded.len() < listed {
        recorded.iter_mut().zip(0..).for_each(|(known, index)| known.pod_index = index);
    }
    for pod in item.pods_of(job) {
        // One that is older than the last and not recorded was dropped to save room.
        let is_new = recorded.last().is_none_or(|last| {
            (&last.creation_time, &*last.name) < (&pod.metadata.creation_timestamp, pod.name())
        });
        let next_index = recorded.iter().map(|known| known.pod_index.saturating_add(1)).max().unwrap_or(0);
        match recorded.iter_mut().find(|known| known.name == pod.name()) {
            Some(known) if known.phase == PodPhase::Stopped => {}
            Some(known) => *known = describe(pod, job, known.pod_index, known.phase),
            None if is_new => recorded.push(describe(pod, job, next_index, PodPhase::Pending)),
            None => {}
        }
    }

    let last = recorded.len().saturating_sub(1);
    for (position, known) in
        recorded.iter_mut().enumerate().filter(|(_, known)| is_open(known) && is_gone(known))
    {
        (known.phase, known.reason, known.message) = match entry.phase == JobPhase::Succeeded
            && position == last
        {
            true => (PodPhase::Succeeded, String::new(), String::new()),
            false => {
                (PodPhase::Failed, "PodDeleted".into(), "the pod was deleted before its end was seen".into())
            }
        };
    }
}

/// For a job that was ended from outside.
pub(super) fn stop_if_done(entry: &mut JobStatus) {
    let is_done = entry.phase.is_done();
    entry
        .pod_statuses
        .iter_mut()
        .filter(|pod| is_done && is_open(pod))
        .for_each(|pod| pod.phase = PodPhase::Stopped);
}

/// `before` is the phase to keep while the pod's is unknown.
fn describe(pod: &PodView, job: &JobView, pod_index: i32, before: PodPhase) -> PodStatus {
    let name = &job.spec.first_container;
    let mut status = PodStatus {
        name: pod.name().to_owned(),
        phase: match pod.status.phase {
            Phase::Pending => PodPhase::Pending,
            Phase::Running => PodPhase::Running,
            Phase::Succeeded => PodPhase::Succeeded,
            Phase::Failed => PodPhase::Failed,
            Phase::Unknown => before,
        },
        pod_index,
        exit_code: 0,
        restart_count: 0,
        image: pod
            .spec
            .containers
            .iter()
            .find(|container| container.name == *name)
            .map(|container| container.image.clone())
            .unwrap_or_default(),
        image_id: String::new(),
        reason: String::new(),
        message: String::new(),
        creation_time: pod.metadata.creation_timestamp.clone(),
        start_time: None,
        end_time: None,
    };
    let mut has_own_exit = false;
    if let Some(container) = pod.container_status(name) {
        (status.restart_count, status.image_id) = (container.restart_count, container.image_id.clone());
        status.start_time = container.state.started_at().cloned();
        if let Some(exit) = &container.state.terminated {
            has_own_exit = exit.exit_code != 0 || !exit.reason.eq_ignore_ascii_case("Completed");
            status.phase = if has_own_exit { PodPhase::Failed } else { PodPhase::Succeeded };
            let preface = (exit.reason == "OOMKilled").then_some("Out of memory.");
            let lines: Vec<_> =
                preface.into_iter().chain([&*exit.message]).filter(|it| !it.is_empty()).collect();
            (status.reason, status.message) = (exit.reason.clone(), lines.join("\n"));
            (status.exit_code, status.end_time) = (exit.exit_code, exit.finished_at.clone());
        } else if let Some(wait) = &container.state.waiting {
            (status.phase, status.reason, status.message) =
                (PodPhase::Pending, wait.reason.clone(), wait.message.clone());
        } else if container.state.is_running() {
            status.phase = PodPhase::Running;
        }
    } else if let Some(latest) =
        pod.status.conditions.iter().max_by_key(|condition| &condition.last_transition_time)
    {
        (status.reason, status.message) = (latest.reason.clone(), latest.message.clone());
    }

    // The cause may lie outside the container: a time limit, an eviction, or another container.
    let has_failed = pod.status.phase == Phase::Failed;
    let is_outside = if has_failed {
        !(has_own_exit && pod.status.reason.is_empty())
    } else {
        status.reason == "PodInitializing"
    };
    if let Some(failure) = Failure::of(pod).filter(|_| is_outside) {
        (status.reason, status.message) = (failure.reason, failure.message);
    }
    // A container's state may lag behind the end of its pod, or never be reported.
    match pod.status.phase {
        Phase::Failed => status.phase = PodPhase::Failed,
        Phase::Succeeded => status.phase = PodPhase::Succeeded,
        _ => {}
    }
    status
}
