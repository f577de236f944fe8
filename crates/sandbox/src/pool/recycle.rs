//! Decides what happens to a pool pod that its holder, the sandbox that it was assigned to, no
//! longer uses. As `spec.recycleStrategy` says, the pod is deleted, or becomes idle again, with or
//! without a restart of its containers.

use std::time::Duration;

use drover_api::sandbox::{EVICT_LABEL, Pool, Recycle};
use drover_core::{conditions::stored_time, meta::MetaExt, pod::Phase};
use drover_runtime::parse_duration;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::{
    holders::{HeldPod, HeldState},
    observe::Observed,
    restarter::RestartAttempt,
};
use crate::model::{
    json::positive,
    pool_pod::{PoolPod, RestartRecord},
};

const CONFIG_ANNOTATION: &str = "sandbox.opensandbox.io/restart-config";

/// The settings in [`CONFIG_ANNOTATION`].
struct RestartConfig {
    /// The containers that are not restarted.
    blacklist: Vec<String>,
    interval: Duration,
    attempts: u32,
    command: Vec<String>,
}

impl RestartConfig {
    /// Each setting that is missing or invalid has its default.
    fn of(pool: &Pool) -> Self {
        let given: Value = pool.json_annotation(CONFIG_ANNOTATION).unwrap_or_default();
        let strings = |key| Vec::<String>::deserialize(&given[key]).unwrap_or_default();
        let interval = given["retryInterval"].as_str().map(parse_duration);
        Self {
            blacklist: strings("blacklist"),
            interval: match interval {
                Some(Ok(interval)) if !interval.is_zero() => interval,
                _ => Duration::from_secs(30),
            },
            attempts: positive(&given["maxRetries"]).unwrap_or(3),
            command: match strings("restartCommand") {
                command if command.is_empty() => vec!["kill".into(), "1".into()],
                command => command,
            },
        }
    }
}

fn strategy(observed: &Observed) -> Recycle {
    let strategy = observed.pool.spec.recycle_strategy.as_ref();
    strategy.map(|strategy| strategy.type_).unwrap_or_default()
}

/// Whether the pod must be deleted now.
pub(super) fn must_delete(observed: &Observed, held: &HeldPod) -> bool {
    let cannot_be_reused = || {
        held.pod.view.status.phase != Phase::Running
            || held.pod.view.is_permanently_down()
            || held.pod.label(EVICT_LABEL).is_some()
            || held.pod.is_tied_to_holder()
    };
    match held.state {
        HeldState::Orphaned | HeldState::Unusable => true,
        HeldState::Released => strategy(observed) == Recycle::Delete || cannot_be_reused(),
        HeldState::Granted | HeldState::InUse | HeldState::Stopping => false,
    }
}

/// The released pods that can be reused. A pod must wait while its grant is still in the ledger,
/// because the grant would apply again once the pod is idle.
fn reusable(observed: &Observed) -> impl Iterator<Item = &HeldPod> {
    observed.held.iter().filter(|held| {
        held.state == HeldState::Released
            && !must_delete(observed, held)
            && held.pod.holder.is_some()
            && !observed.ledger.mentions(&held.pod)
    })
}

pub(super) enum RecycleStep {
    Delete,
    /// Delete the pod, if a live read confirms that its holder is gone.
    DeleteOrphan,
    /// Delete the pod, which has not restarted in this many attempts.
    DeleteUnrestarted(u32),
    /// Store an attempt to restart the pod. The command is run only once the attempt is stored.
    RecordRestart(RestartRecord),
    /// Make the pod idle again.
    Free,
    /// Give the restart command until this time to take effect.
    WaitUntil(Timestamp),
}

/// The next step for each pod whose holder is done with it. The deletions come first.
pub(super) fn steps(observed: &Observed, now: Timestamp) -> Vec<(&HeldPod, RecycleStep)> {
    let mut steps = Vec::new();
    for held in &observed.held {
        if held.state == HeldState::Orphaned && !held.holder.name.is_empty() {
            steps.push((held, RecycleStep::DeleteOrphan));
        } else if must_delete(observed, held) {
            steps.push((held, RecycleStep::Delete));
        }
    }
    let config = RestartConfig::of(&observed.pool);
    for held in reusable(observed) {
        let step = match held.pod.restart_record(&held.holder.uid) {
            // If the pod became idle while its command runs, the command could hit the next sandbox.
            _ if observed.running_restarts.contains_key(held.pod.uid_str()) => continue,
            // A restart that has begun is completed, even if the strategy has changed since.
            Some(record) => continue_restart(&held.pod, record, &config, now),
            None if strategy(observed) == Recycle::Noop => RecycleStep::Free,
            None => RecycleStep::RecordRestart(first_record(held, &config, now)),
        };
        steps.push((held, step));
    }
    steps
}

fn first_record(held: &HeldPod, config: &RestartConfig, now: Timestamp) -> RestartRecord {
    let statuses = held.pod.view.status.container_statuses.iter();
    let restarted = statuses.filter(|status| !config.blacklist.contains(&status.name));
    let ids = restarted.map(|status| (status.name.clone(), status.container_id.clone()));
    RestartRecord {
        id: held.holder.name.clone(),
        uid: held.holder.uid.clone(),
        start_time: stored_time(now),
        containers: ids.collect(),
        last_retry_time: stored_time(now),
        retry_count: 1,
    }
}

fn continue_restart(
    pod: &PoolPod,
    mut record: RestartRecord,
    config: &RestartConfig,
    now: Timestamp,
) -> RecycleStep {
    let has_restarted = |(name, old_id): (&String, &String)| {
        let status = pod.view.container_status(name);
        status.is_some_and(|status| status.state.is_running() && status.container_id != *old_id)
    };
    let retry_at = record.last_retry_time.0.checked_add(config.interval);
    let retry_at = retry_at.unwrap_or(Timestamp::MAX);
    if record.containers.iter().all(has_restarted) {
        RecycleStep::Free
    } else if now < retry_at {
        RecycleStep::WaitUntil(retry_at)
    } else if record.retry_count >= config.attempts {
        RecycleStep::DeleteUnrestarted(record.retry_count)
    } else {
        record.last_retry_time = stored_time(now);
        record.retry_count += 1;
        RecycleStep::RecordRestart(record)
    }
}

/// The stored attempts that have containers left to restart, by the UID of the pod.
pub(super) fn restart_attempts(observed: &Observed) -> Vec<(String, RestartAttempt)> {
    let attempt = |HeldPod { pod, holder, .. }: &HeldPod| {
        // No attempt is queued behind a running one, because the running one may yet restart the
        // containers.
        if let Some(running) = observed.running_restarts.get(pod.uid_str()) {
            return Some(running.clone());
        }
        let record = pod.restart_record(&holder.uid)?;
        let containers = still_running(pod, &record);
        (!containers.is_empty()).then(|| RestartAttempt {
            pod_name: pod.name().to_owned(),
            holder_uid: record.uid,
            number: record.retry_count,
            containers,
            command: RestartConfig::of(&observed.pool).command,
        })
    };
    reusable(observed)
        .filter_map(|held| Some((held.pod.uid_str().to_owned(), attempt(held)?)))
        .collect()
}

/// The containers that still run with the ID that they had before the restart.
fn still_running(pod: &PoolPod, record: &RestartRecord) -> Vec<String> {
    let statuses = pod.view.status.container_statuses.iter();
    statuses
        .filter(|status| status.state.is_running())
        .filter(|status| record.containers.get(&status.name) == Some(&status.container_id))
        .map(|status| status.name.clone())
        .collect()
}
