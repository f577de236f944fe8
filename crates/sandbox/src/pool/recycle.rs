//! What becomes of a pod that its holder has done with.

use std::time::Duration;

use drover_core::{conditions::stored_time, meta::MetaExt, pod::Phase};
use drover_runtime::{Plan, Write, parse_duration};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    observe::{Held, Observed, Standing},
    restarter::Attempt,
};
use crate::{
    api::{BatchSandbox, EVICT_LABEL, Pool, Recycle},
    grant::{PoolPod, RESTART_RECORD, RestartRecord},
};

const CONFIG_ANNOTATION: &str = "sandbox.opensandbox.io/restart-config";

struct Config {
    blacklist: Vec<String>,
    interval: Duration,
    attempts: u32,
    command: Vec<String>,
}

impl Config {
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

/// Whether the pod is to be deleted now.
pub(super) fn is_doomed(observed: &Observed, held: &Held) -> bool {
    let is_unfit = || {
        held.pod.view.status.phase != Phase::Running
            || held.pod.view.is_permanently_down()
            || held.pod.label(EVICT_LABEL).is_some()
            || held.pod.is_snapshotted()
    };
    match held.standing {
        Standing::Orphaned | Standing::Spent => true,
        Standing::Returned => strategy(observed) == Recycle::Delete || is_unfit(),
        Standing::Granted | Standing::InUse | Standing::Stopping => false,
    }
}

/// The pods that are to serve again. One that the ledger mentions would be granted anew by losing its mark.
fn reusable(observed: &Observed) -> impl Iterator<Item = &Held> {
    observed.held.iter().filter(|held| {
        held.standing == Standing::Returned
            && !is_doomed(observed, held)
            && held.pod.mark.is_some()
            && !observed.ledger.mentions(&held.pod)
    })
}

pub(super) fn plan(plan: Plan, observed: &Observed, now: Timestamp) -> Plan {
    let delete = |Held {
                      pod,
                      holder,
                      standing,
                  }: &Held| match standing {
        Standing::Orphaned if !holder.name.is_empty() => {
            Write::delete(&**pod).if_gone::<BatchSandbox>(&holder.name, &holder.uid)
        }
        _ => Write::delete(&**pod),
    };
    let mut plan = plan.write(
        observed
            .held
            .iter()
            .filter(|held| is_doomed(observed, held))
            .map(delete),
    );
    let config = Config::of(&observed.pool);
    let mut writes = Vec::new();
    for held in reusable(observed).filter(|held| !observed.restarting.contains(held.pod.uid_str()))
    {
        // A restart that has begun is seen through, even if the strategy has changed since.
        let record = held.pod.restart_record(&held.holder.uid);
        if record.is_none() && strategy(observed) == Recycle::Noop {
            writes.push(held.pod.free(&held.holder));
            continue;
        }
        match restart(held, record, &config, now) {
            Ok(write) => writes.push(write),
            Err(deadline) => plan = plan.requeue_at(Some(deadline)),
        }
    }
    plan.write(writes)
}

/// The next step of a restart, or when it is due. An attempt is recorded here, and made by the restarter.
fn restart(
    held: &Held,
    record: Option<RestartRecord>,
    config: &Config,
    now: Timestamp,
) -> Result<Write, Timestamp> {
    let Held { pod, holder, .. } = held;
    let store =
        |record: RestartRecord| pod.annotate(json!({RESTART_RECORD: json!(record).to_string()}));
    let Some(record) = record else {
        let containers = pod
            .view
            .status
            .container_statuses
            .iter()
            .filter(|status| !config.blacklist.contains(&status.name));
        return Ok(store(RestartRecord {
            id: holder.name.clone(),
            uid: holder.uid.clone(),
            start_time: stored_time(now),
            containers: containers
                .map(|status| (status.name.clone(), status.container_id.clone()))
                .collect(),
            last_retry_time: stored_time(now),
            retry_count: 1,
        }));
    };
    let is_new = |(name, old): (&String, &String)| {
        pod.view
            .container_status(name)
            .is_some_and(|status| status.state.is_running() && status.container_id != *old)
    };
    let due = record
        .last_retry_time
        .0
        .checked_add(config.interval)
        .unwrap_or(Timestamp::MAX);
    if record.containers.iter().all(is_new) {
        Ok(pod.free(holder))
    } else if now < due {
        Err(due)
    } else if record.retry_count >= config.attempts {
        let message = format!(
            "Deleted pod {}: it did not restart in {} attempts. The restart command needs the permission \
            pods/exec, which the chart's value allowExec gives",
            pod.name(),
            record.retry_count
        );
        Ok(Write::delete(&**pod).with_warning("SuccessfulDelete", message))
    } else {
        Ok(store(RestartRecord {
            last_retry_time: stored_time(now),
            retry_count: record.retry_count + 1,
            ..record
        }))
    }
}

/// The recorded attempts that have containers left to restart.
pub(super) fn attempts(observed: &Observed) -> Vec<Attempt> {
    let attempt = |Held { pod, holder, .. }: &Held| {
        let record = pod.restart_record(&holder.uid)?;
        let containers = still_running(pod, &record);
        (!containers.is_empty()).then(|| Attempt {
            pod: pod.name().to_owned(),
            uid: pod.uid_str().to_owned(),
            id: (record.uid, record.retry_count),
            containers,
            command: Config::of(&observed.pool).command,
        })
    };
    reusable(observed).filter_map(attempt).collect()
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
