//! The writes that a pool needs.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
};

use drover_core::{
    meta::MetaExt,
    pod::{self, Criterion},
};
use drover_runtime::{
    Plan, WRITES_PER_RECONCILE, Write, names, spec::json_size, template::PodTemplate,
};
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::{
    observe::{Held, Observed, Standing},
    recycle,
    size::Census,
    update::{self, REPLACES_ANNOTATION, Update},
};
use crate::{
    api::{POOL_LABEL, REVISION_LABEL},
    containers,
    grant::{Entries, PoolPod, TEMPLATE_ANNOTATIONS},
    pod_defaults,
    template_record::TemplateRecord,
};

/// How long the marks of a grant wait for its own delivery and for others, which they would slow down.
const DELIVERY: SignedDuration = SignedDuration::from_secs(10);
/// Half of what the API server allows for annotations. Further grants wait for marks to make room.
const LEDGER_LIMIT: usize = 128 * 1024;
/// How many pods in a row have ended before this one was made to replace them.
const FAILURES_ANNOTATION: &str = "drover.dev/failed-predecessors";
const LONGEST_BACKOFF: SignedDuration = SignedDuration::from_mins(5);
/// How long after its grace period a terminating pod keeps its place. On a lost node it would stay for ever.
const TERMINATION_PATIENCE: SignedDuration = SignedDuration::from_secs(30);

pub(super) const LEAST_USEFUL: &[Criterion] = &[
    Criterion::Unscheduled,
    Criterion::NotRunning,
    Criterion::NotReady,
    Criterion::Cheaper,
    Criterion::MoreRestarts,
    Criterion::Newer,
];

pub(super) fn plan(observed: &Observed, now: Timestamp) -> Plan {
    if observed.pool.is_terminating() {
        return before_deletion(observed, now);
    }
    let plan = Plan::default().warn(observed.recipe.fault().cloned());
    if let Some(record) = observed.missing_template_record() {
        return plan.write([record.store(&*observed.pool)]);
    }
    // All else depends on who has which pod.
    let entries = ledger(observed, now);
    if entries != observed.ledger.entries || entries.can_remove_finalizer(&observed.pool) {
        return plan.write([entries.store(&observed.pool)]);
    }

    let patience_end = |held: &Held| {
        let grant = entries.grants.get(&held.holder.uid)?;
        Timestamp::from_second(grant.at)
            .ok()?
            .checked_add(DELIVERY)
            .ok()
            .filter(|end| *end > now)
    };
    let in_delivery = observed
        .held
        .iter()
        .filter(|held| held.standing == Standing::Granted)
        .filter_map(patience_end)
        .count();
    let makes_way = in_delivery > 0 && json_size(&entries) < LEDGER_LIMIT / 2;
    let mark_waits = |held: &Held| match held.standing {
        Standing::Granted => patience_end(held),
        Standing::InUse if makes_way => patience_end(held),
        _ => None,
    };
    let marks = unmarked(observed)
        .filter(|held| mark_waits(held).is_none())
        .map(|held| held.pod.mark(&held.holder));
    let evictions = observed.evicted.iter().map(|pod| {
        Write::delete(&**pod).with_event("PodEvicted", format!("Evicted pod {}", pod.name()))
    });

    let plan = recycle::plan(plan, observed, now)
        .write(evictions)
        .requeue_at(observed.held.iter().filter_map(mark_waits).min());
    scale(plan, observed, in_delivery, now).write(marks)
}

/// The held pods that lack the mark, or the owner reference that belongs to it.
fn unmarked(observed: &Observed) -> impl Iterator<Item = &Held> {
    let lacks_owner =
        |held: &Held| held.standing == Standing::InUse && !held.pod.is_owned_by(&held.holder);
    let unmarked = observed
        .held
        .iter()
        .filter(move |held| held.pod.mark.is_none() || lacks_owner(held));
    unmarked.filter(|held| !recycle::is_doomed(observed, held))
}

/// A Pool that is being deleted stays until its pods in use are marked. The garbage collector then deletes the rest.
fn before_deletion(observed: &Observed, now: Timestamp) -> Plan {
    let marks: Vec<_> = unmarked(observed)
        .map(|held| held.pod.mark(&held.holder))
        .collect();
    let entries = Entries {
        grants: Default::default(),
        ..ledger(observed, now)
    };
    if marks.is_empty() && entries.can_remove_finalizer(&observed.pool) {
        return Plan::default().write([entries.store(&observed.pool)]);
    }
    Plan::default().write(marks)
}

/// The ledger without what is settled, and with the grants that can be made now.
fn ledger(observed: &Observed, now: Timestamp) -> Entries {
    let mut entries = Entries {
        alias: observed.alias.clone(),
        ..observed.ledger.entries.clone()
    };
    entries.failures = failures_to_pass_on(observed, now);
    let unmarked: HashSet<_> = observed
        .held
        .iter()
        .filter(|held| held.pod.mark.is_none())
        .map(|held| held.pod.name())
        .collect();
    entries.grants.retain(|_, grant| {
        grant.pods.retain(|pod, _| unmarked.contains(&**pod));
        !grant.pods.is_empty()
    });
    if observed.waiters.is_empty() {
        return entries;
    }

    let mut free: VecDeque<_> = observed.available().collect();
    free.make_contiguous()
        .sort_by_key(|pod| (observed.is_outdated(pod), created(pod)));
    let mut size = json_size(&entries);
    for waiter in observed
        .waiters
        .iter()
        .filter(|waiter| !waiter.sandbox.has_expired(now))
    {
        let (sandbox, lists) = (&*waiter.sandbox, &waiter.allocation);
        // A pod that the sandbox still lists as given back would be recycled at once.
        let is_new = |pod: &&Arc<PoolPod>| !lists.gives_back(pod.name());
        for _ in 0..waiter.short {
            let next = free.iter().position(is_new).filter(|_| size < LEDGER_LIMIT);
            let Some(pod) = next.and_then(|position| free.remove(position)) else {
                break;
            };
            let grant = entries
                .grants
                .entry(sandbox.uid_str().to_owned())
                .or_default();
            size += pod.name().len()
                + 8
                + if grant.pods.is_empty() {
                    sandbox.name().len() + 80
                } else {
                    0
                };
            (grant.name, grant.at) = (sandbox.name().to_owned(), now.as_second());
            grant
                .pods
                .insert(pod.name().to_owned(), containers::exits(&pod.view));
            entries.epoch = observed.ledger.entries.epoch.wrapping_add(1);
        }
    }
    entries
}

/// A pod that has ended but still runs may have to be gone before there is room for its replacement. The
/// ledger keeps its count of failures from before its deletion until the pool has all its pods again.
fn failures_to_pass_on(observed: &Observed, now: Timestamp) -> u32 {
    let is_due = |pod: &&Arc<PoolPod>| {
        let is_replaced_later =
            !pod.view.is_finished() || pod.annotation(REPLACES_ANNOTATION).is_some();
        is_replaced_later && !observed.is_outdated(pod) && replacement_time(pod) <= now
    };
    let due = observed
        .finished
        .iter()
        .filter(is_due)
        .map(|pod| failures(pod, now) + 1)
        .max();
    let lacks_pods = || {
        let census = census(observed, now);
        census.size() < census.target(&observed.pool.spec.capacity_spec)
            || observed.idle.iter().all(|pod| observed.is_outdated(pod))
                && !observed.idle.is_empty()
    };
    let stored = Some(observed.ledger.entries.failures).filter(|count| *count > 0 && lacks_pods());
    due.max(stored).unwrap_or(0)
}

/// The terminating pods that still count against the pool's limits, each with the time until which it does.
fn terminating(
    observed: &Observed,
    now: Timestamp,
) -> impl Iterator<Item = (&Arc<PoolPod>, Timestamp)> {
    observed.terminating.iter().filter_map(move |pod| {
        let end = pod
            .view
            .metadata
            .deletion_timestamp
            .as_ref()?
            .0
            .checked_add(TERMINATION_PATIENCE)
            .ok()?;
        (end > now).then_some((pod, end))
    })
}

pub(super) fn census(observed: &Observed, now: Timestamp) -> Census {
    // A pod that has ended holds its place until it is replaced, which is what backs off.
    let replacements = update::replacements(observed);
    let idle = observed.idle.len() + observed.finished.len() - replacements.len();
    let ready = observed.available().count()
        - replacements
            .iter()
            .filter(|pod| observed.is_available(pod))
            .count();
    Census {
        held: observed.held.len(),
        idle,
        unready: idle - ready,
        leaving: terminating(observed, now).count() + observed.evicted.len() + replacements.len(),
        shortfall: observed.shortfall(),
    }
}

fn scale(plan: Plan, observed: &Observed, in_delivery: usize, now: Timestamp) -> Plan {
    let (capacity, recipe) = (&observed.pool.spec.capacity_spec, &observed.recipe);
    let plan = plan.requeue_at(terminating(observed, now).map(|(_, end)| end).min());
    let mut census = census(observed, now);
    let retiring = terminating(observed, now)
        .filter(|(pod, _)| pod.mark.is_none())
        .count();
    let surplus = census.surplus(capacity);
    if surplus > 0 {
        let allowed = recipe
            .scale_pace()
            .of(census.size())
            .max(1)
            .saturating_sub(retiring);
        let mut idle: Vec<_> = observed.idle.iter().chain(&observed.finished).collect();
        idle.sort_by(|a, b| {
            let worth = |pod| (observed.is_available(pod), !observed.is_outdated(pod));
            worth(a)
                .cmp(&worth(b))
                .then_with(|| pod::compare(LEAST_USEFUL, &a.view, &b.view))
        });
        return plan.write(
            idle.into_iter()
                .take(surplus.min(allowed))
                .map(|pod| delete(pod, "the pool has too many")),
        );
    }
    let Ok(template) = &recipe.template else {
        return plan;
    };

    // A sandbox never gets back a pod that it lists as given back, so such a pod would only seem to be on its way.
    let is_of_no_use = |pod: &&Arc<PoolPod>| {
        observed
            .waiters
            .iter()
            .all(|waiter| waiter.allocation.gives_back(pod.name()))
    };
    let lacking = census.shortfall.saturating_sub(census.unready);
    let of_no_use: Vec<_> = observed
        .available()
        .filter(is_of_no_use)
        .take(lacking)
        .collect();
    if !of_no_use.is_empty() {
        return plan.write(
            of_no_use
                .into_iter()
                .map(|pod| delete(pod, "all who wait have had it")),
        );
    }

    let target = census.target(capacity);
    let (ended, waiting): (Vec<_>, Vec<_>) = observed
        .finished
        .iter()
        .partition(|pod| observed.is_outdated(pod) || replacement_time(pod) <= now);
    let plan = plan.requeue_at(waiting.into_iter().map(|pod| replacement_time(pod)).min());
    let Update {
        replaced,
        to_delete: outdated,
        to_replace,
        ..
    } = update::next_step(observed, &census, retiring);
    // A replacement that has ended was not counted, and is made again once it is gone.
    let replacements = update::replacements(observed);
    let counted = ended
        .iter()
        .filter(|pod| {
            replacements
                .iter()
                .all(|other| other.uid_str() != pod.uid_str())
        })
        .count();
    census.idle -= counted + outdated.len();
    census.unready -= counted
        + outdated
            .iter()
            .filter(|pod| !observed.is_available(pod))
            .count();
    census.leaving += outdated.len() + ended.iter().filter(|pod| !pod.view.is_finished()).count();
    // A refill that only the grants in delivery call for can wait for them, too.
    let is_urgent = in_delivery == 0
        || census.shortfall > 0
        || !(ended.is_empty() && outdated.is_empty())
        || census.idle + in_delivery < capacity.buffer_min.try_into().unwrap_or(0);
    let growth = if is_urgent {
        census
            .growth(target, capacity, recipe.scale_pace())
            .min(WRITES_PER_RECONCILE)
    } else {
        0
    };
    let plan = plan.write(
        replaced
            .iter()
            .map(|pod| delete(pod, "its replacement is ready")),
    );
    let to_replace = if growth == 0 && ended.is_empty() {
        to_replace
    } else {
        Vec::new()
    };
    if growth == 0 && ended.is_empty() && outdated.is_empty() && to_replace.is_empty() {
        return plan.write(dry_run(observed, template));
    }

    let deleted = ended.iter().chain(&outdated).chain(&replaced).copied();
    let leaving = observed
        .terminating
        .iter()
        .chain(&observed.evicted)
        .chain(deleted);
    let entries = &observed.ledger.entries;
    let renaming = Entries {
        epoch: entries.epoch.wrapping_add(1),
        ..entries.clone()
    }
    .store(&observed.pool);
    let Some(names) = free_names(observed, leaving, (growth + to_replace.len()).max(1)) else {
        return plan.write([renaming]);
    };
    // It may be as large as the ledger, so only the first create carries it. Each is the first in its turn.
    let mut renaming = Some(renaming);
    let failures = ended
        .iter()
        .filter(|pod| !observed.is_outdated(pod))
        .map(|pod| failures(pod, now) + 1)
        .max();
    let failures = failures.max(Some(entries.failures).filter(|count| *count > 0));
    let (pod, validation) = (
        new_pod(observed, template, failures),
        observed.field_validation(),
    );
    // A template that the API server refuses must not cost the pool the pods that it has.
    let trial = Write::create::<PoolPod>(&names[0], pod.clone()).with_field_validation(validation);
    let replace = |old: &&Arc<PoolPod>| {
        let is_for_key = observed.has_present_template(old);
        let why = if is_for_key {
            "it lacks the current executor key"
        } else {
            "its template has changed"
        };
        delete(old, why).if_accepted(trial.clone())
    };
    let create = |(name, old): (&String, Option<&Arc<PoolPod>>)| {
        let mut pod = pod.clone();
        if let Some(old) = old {
            pod["metadata"]["annotations"][REPLACES_ANNOTATION] = old.name().into();
        }
        let create = Write::create::<PoolPod>(name, pod)
            .with_field_validation(validation)
            .with_event("SuccessfulCreate", format!("Created pod {name}"));
        renaming
            .take()
            .into_iter()
            .fold(create, Write::if_name_taken)
    };
    let replaces = std::iter::repeat_n(None, growth).chain(to_replace.into_iter().map(Some));
    plan.write(ended.iter().map(|pod| delete(pod, "it has ended")))
        .slow_start(outdated.iter().map(replace))
        .slow_start(names.iter().zip(replaces).map(create))
}

/// Dry-runs a template from which no pod is made for now, so that a fault shows before a sandbox waits for it.
fn dry_run(observed: &Observed, template: &PodTemplate) -> Option<Write> {
    if observed
        .present()
        .any(|pod| observed.has_present_template(pod))
    {
        return None;
    }
    let (pool, checked) = (&*observed.pool, observed.template_hash());
    let record = TemplateRecord::stored(pool)
        .filter(|it| it.checked != checked && it.exempt_pod_template_hash != checked)?;
    let pod = new_pod(observed, template, None);
    Some(
        TemplateRecord { checked, ..record }
            .store(pool)
            .if_valid::<PoolPod>(&names::join(pool.name(), "trial"), pod),
    )
}

fn delete(pod: &PoolPod, why: &str) -> Write {
    Write::delete(pod).with_event(
        "SuccessfulDelete",
        format!("Deleted pod {}: {why}", pod.name()),
    )
}

fn created(pod: &PoolPod) -> Timestamp {
    pod.view
        .metadata
        .creation_timestamp
        .as_ref()
        .map_or(Timestamp::UNIX_EPOCH, |time| time.0)
}

fn predecessors(pod: &PoolPod) -> u32 {
    pod.json_annotation::<u32>(FAILURES_ANNOTATION)
        .unwrap_or(0)
        .min(16)
}

/// A pod that lasted ends the run of failures before it.
fn failures(pod: &PoolPod, now: Timestamp) -> u32 {
    if now.duration_since(created(pod)) > LONGEST_BACKOFF * 2 {
        0
    } else {
        predecessors(pod)
    }
}

fn replacement_time(ended: &PoolPod) -> Timestamp {
    let delay = SignedDuration::from_secs(2 << predecessors(ended)).min(LONGEST_BACKOFF);
    created(ended).checked_add(delay).unwrap_or(Timestamp::MAX)
}

/// The first `count` unused names of this epoch; `None` if a leaving pod has one before them. To pass
/// over that would not do: it is soon free again, and the retry of a create would choose differently.
fn free_names<'a>(
    observed: &'a Observed,
    leaving: impl Iterator<Item = &'a Arc<PoolPod>>,
    count: usize,
) -> Option<Vec<String>> {
    let stays: HashMap<_, _> = observed
        .present()
        .map(|pod| (pod.name(), true))
        .chain(leaving.map(|pod| (pod.name(), false)))
        .collect();
    let (pool, epoch) = (&*observed.pool, observed.ledger.entries.epoch.to_string());
    let mut seen = HashSet::new();
    (0_u64..)
        .map(|serial| {
            names::join(
                pool.name(),
                &names::suffix([pool.uid_str(), &epoch, &serial.to_string()]),
            )
        })
        .filter(|name| stays.get(&**name) != Some(&true) && seen.insert(name.clone()))
        .take(count)
        .map(|name| (!stays.contains_key(&*name)).then_some(name))
        .collect()
}

fn new_pod(observed: &Observed, template: &PodTemplate, failures: Option<u32>) -> Value {
    let own_annotations: Vec<_> = template.annotations.keys().map(String::as_str).collect();
    let mut template = pod_defaults::apply(template.clone(), &observed.keys).with_labels([
        (POOL_LABEL, observed.pool.name()),
        (REVISION_LABEL, &observed.revision),
    ]);
    if !own_annotations.is_empty() {
        template
            .annotations
            .insert(TEMPLATE_ANNOTATIONS.into(), own_annotations.join(","));
    }
    containers::record(&mut template);
    template
        .annotations
        .extend(failures.map(|failures| (FAILURES_ANNOTATION.into(), failures.to_string())));
    template.into_pod(&*observed.pool)
}
