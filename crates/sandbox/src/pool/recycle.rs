//! Decides what happens to a pod that its holder no longer uses.

use std::time::Duration;

use drover_api::sandbox::{EVICT_LABEL, Pool, Recycle};
use drover_core::{conditions::stored_time, meta::MetaExt, pod::Phase};
use drover_runtime::parse_duration;
use jiff::Timestamp;
use serde_json::Value;

use super::{
    holders::{HeldPod, HeldState},
    observe::Observed,
    restarter::RestartAttempt,
};
use crate::model::pool_pod::{PoolPod, RestartRecord};

const CONFIG_ANNOTATION: &str = "sandbox.opensandbox.io/restart-config";

struct RestartConfig {
    blacklist: Vec<String>,
    interval: Duration,
    attempts: u32,
    command: Vec<String>,
}

impl RestartConfig {
    /// Each setting that is missing or invalid has its default.
    fn of(pool: &Pool) -> Self {
        let given: Value = pool.json_annotation(CONFIG_ANNOTATION).unwrap_or_default();
        let words = |key: &str| {
            serde_json::from_value::<Vec<String>>(given[key].clone())
                .ok()
                .filter(|words| !words.is_empty())
        };
        let interval = given["retryInterval"]
            .as_str()
            .and_then(|text| parse_duration(text).ok());
        let attempts = given["maxRetries"]
            .as_u64()
            .and_then(|attempts| attempts.try_into().ok());
        Self {
            blacklist: words("blacklist").unwrap_or_default(),
            interval: interval
                .filter(|interval| !interval.is_zero())
                .unwrap_or(Duration::from_secs(30)),
            attempts: attempts.filter(|attempts| *attempts > 0).unwrap_or(3),
            command: words("restartCommand").unwrap_or_else(|| vec!["kill".into(), "1".into()]),
        }
    }
}

fn strategy(observed: &Observed) -> Recycle {
    observed
        .pool
        .spec
        .recycle_strategy
        .as_ref()
        .map(|strategy| strategy.type_)
        .unwrap_or_default()
}

/// Whether the pod must be deleted now.
pub(super) fn must_delete(observed: &Observed, held: &HeldPod) -> bool {
    let cannot_be_reused = || {
        held.pod.view.status.phase != Phase::Running
            || held.pod.view.is_permanently_down()
            || held.pod.label(EVICT_LABEL).is_some()
            || held.pod.is_snapshotted()
    };
    match held.state {
        HeldState::Orphaned | HeldState::Unusable => true,
        HeldState::Released => strategy(observed) == Recycle::Delete || cannot_be_reused(),
        HeldState::Granted | HeldState::InUse | HeldState::Stopping => false,
    }
}

/// The released pods that can be reused. A pod that the ledger still mentions must wait, because
/// without its holder annotation it would count as granted again.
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
    /// Store an attempt to restart the pod. The restarter runs an attempt only once it is stored.
    RecordRestart(RestartRecord),
    /// Make the pod idle again.
    Free,
}

/// The next step for each pod whose holder is done with it, and the time at which a further step is
/// due.
pub(super) fn steps(
    observed: &Observed,
    now: Timestamp,
) -> (Vec<(&HeldPod, RecycleStep)>, Option<Timestamp>) {
    let deletions = observed
        .held
        .iter()
        .filter(|held| must_delete(observed, held))
        .map(|held| {
            let is_orphan = held.state == HeldState::Orphaned && !held.holder.name.is_empty();
            (
                held,
                if is_orphan {
                    RecycleStep::DeleteOrphan
                } else {
                    RecycleStep::Delete
                },
            )
        });
    let (mut steps, mut deadlines) = (Vec::from_iter(deletions), Vec::new());
    let config = RestartConfig::of(&observed.pool);
    // If a pod were freed while its restart command runs, the command could hit the next sandbox.
    for held in reusable(observed)
        .filter(|held| !observed.running_restarts.contains_key(held.pod.uid_str()))
    {
        // A restart that has begun is completed, even if the strategy has changed since.
        match held.pod.restart_record(&held.holder.uid) {
            Some(record) => match continue_restart(&held.pod, record, &config, now) {
                Ok(step) => steps.push((held, step)),
                Err(deadline) => deadlines.push(deadline),
            },
            None if strategy(observed) == Recycle::Noop => steps.push((held, RecycleStep::Free)),
            None => steps.push((
                held,
                RecycleStep::RecordRestart(first_record(held, &config, now)),
            )),
        }
    }
    (steps, deadlines.into_iter().min())
}

fn first_record(held: &HeldPod, config: &RestartConfig, now: Timestamp) -> RestartRecord {
    let statuses = held.pod.view.status.container_statuses.iter();
    let restarted = statuses.filter(|status| !config.blacklist.contains(&status.name));
    RestartRecord {
        id: held.holder.name.clone(),
        uid: held.holder.uid.clone(),
        start_time: stored_time(now),
        containers: restarted
            .map(|status| (status.name.clone(), status.container_id.clone()))
            .collect(),
        last_retry_time: stored_time(now),
        retry_count: 1,
    }
}

/// The next step of a restart, or the time at which that step is due.
fn continue_restart(
    pod: &PoolPod,
    record: RestartRecord,
    config: &RestartConfig,
    now: Timestamp,
) -> Result<RecycleStep, Timestamp> {
    let has_restarted = |(name, old_id): (&String, &String)| {
        pod.view
            .container_status(name)
            .is_some_and(|status| status.state.is_running() && status.container_id != *old_id)
    };
    let due = record
        .last_retry_time
        .0
        .checked_add(config.interval)
        .unwrap_or(Timestamp::MAX);
    if record.containers.iter().all(has_restarted) {
        Ok(RecycleStep::Free)
    } else if now < due {
        Err(due)
    } else if record.retry_count >= config.attempts {
        Ok(RecycleStep::DeleteUnrestarted(record.retry_count))
    } else {
        Ok(RecycleStep::RecordRestart(RestartRecord {
            last_retry_time: stored_time(now),
            retry_count: record.retry_count + 1,
            ..record
        }))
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

fn still_running(pod: &PoolPod, record: &RestartRecord) -> Vec<String> {
    let statuses = pod
        .view
        .status
        .container_statuses
        .iter()
        .filter(|status| status.state.is_running());
    statuses
        .filter(|status| record.containers.get(&status.name) == Some(&status.container_id))
        .map(|status| status.name.clone())
        .collect()
}
