//! A set, its pods and its revisions, read once for a decision.

use std::sync::Arc;

use drover_core::{conditions::Cause, meta::MetaExt, pod::PodView};
use drover_runtime::spec;
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

use crate::{
    api::{
        CONTROL_LABEL, CollaSet, CollaSetSpec, INSTANCE_ID_LABEL, NamingPolicy, REVISION_LABEL, UpgradePolicy,
    },
    revision::{Draft, Revision, Template},
    updater::{InPlace, Progress},
};

const MAX_REPLICAS: usize = 20_000;

pub(crate) struct Observed {
    pub(crate) set: Arc<CollaSet>,
    /// Every pod that the set controls.
    pub(crate) pods: Vec<Member>,
    /// Oldest first.
    pub(crate) revisions: Vec<Arc<Revision>>,
    /// What the spec asks for, or why no pod may be touched.
    pub(crate) goal: Result<Goal, Cause>,
}

pub(crate) struct Member {
    pub(crate) pod: Arc<PodView>,
    pub(crate) progress: Progress,
}

/// A valid spec.
pub(crate) struct Goal {
    pub(crate) replicas: usize,
    /// How many of them are to be on the updated revision.
    pub(crate) updated_replicas: usize,
    pub(crate) selector: Selector,
    pub(crate) template: Template,
    pub(crate) revision: Updated,
}

/// The revision of the present template.
pub(crate) enum Updated {
    Stored(Arc<Revision>),
    Missing(Draft),
}

/// How a pod of some revision gets to the updated one.
pub(crate) enum Route {
    InPlace(InPlace),
    Recreate,
    /// It needs a new pod, which the policy forbids.
    Blocked(Cause),
}

impl Observed {
    pub(crate) fn new(
        set: Arc<CollaSet>,
        pods: Vec<Arc<PodView>>,
        mut revisions: Vec<Arc<Revision>>,
        is_revision_name_taken: impl Fn(&str) -> bool,
    ) -> Self {
        revisions.sort_by_key(|revision| revision.number);
        let goal = goal(&set, &revisions, is_revision_name_taken);
        let pods = pods.into_iter().map(|pod| Member { progress: Progress::of(&pod), pod }).collect();
        Self { set, pods, revisions, goal }
    }

    /// The pods that count as replicas. The successor of any other may start at once.
    pub(crate) fn live(&self) -> impl Iterator<Item = &Member> {
        self.pods.iter().filter(|member| !member.pod.is_terminating() && !member.pod.is_finished())
    }

    pub(crate) fn revision(&self, name: &str) -> Option<&Revision> {
        self.revisions.iter().map(|revision| &**revision).find(|revision| revision.name() == name)
    }

    pub(crate) fn current_revision_name(&self) -> &str {
        self.set.status.as_ref().map_or("", |status| &status.current_revision)
    }

    pub(crate) fn route(&self, goal: &Goal, from_revision: &str) -> Route {
        let old = self.revision(from_revision).and_then(|revision| revision.template.as_ref());
        let change = old.map(|old| InPlace::between(&old.meaning, &goal.template.meaning));
        let blocked = |why: String| {
            Route::Blocked(Cause::new("NotInPlace", format!("{why}, and the policy is InPlaceOnly")))
        };
        match (self.set.spec.update_strategy.pod_upgrade_policy, change) {
            (UpgradePolicy::InPlaceIfPossible | UpgradePolicy::InPlaceOnly, Some(Ok(change))) => {
                Route::InPlace(change)
            }
            (UpgradePolicy::InPlaceOnly, Some(Err(field))) => {
                blocked(format!("spec.template.{field} cannot change in place"))
            }
            (UpgradePolicy::InPlaceOnly, None) => {
                blocked(format!("a pod's revision {from_revision:?} is unknown"))
            }
            _ => Route::Recreate,
        }
    }
}

impl Member {
    pub(crate) fn revision_name(&self) -> &str {
        self.pod.label(REVISION_LABEL).unwrap_or_default()
    }
}

impl Goal {
    pub(crate) fn selects(&self, pod: &PodView) -> bool {
        self.selector.matches(pod.labels())
    }
}

fn goal(
    set: &CollaSet,
    revisions: &[Arc<Revision>],
    is_name_taken: impl Fn(&str) -> bool,
) -> Result<Goal, Cause> {
    refuse_unsupported(&set.spec)?;
    let replicas = spec::count("spec.replicas", set.spec.replicas.unwrap_or(0), MAX_REPLICAS)?;
    let partition = set.spec.update_strategy.rolling_update.by_partition.partition;
    let partition =
        spec::count("spec.updateStrategy.rollingUpdate.byPartition.partition", partition, usize::MAX)?;
    let template = Template::parse(
        set.spec.template.as_ref().ok_or_else(|| spec::invalid("spec.template", "is required"))?,
    )?;
    let selector = spec::selector("spec.selector", &set.spec.selector.clone().unwrap_or_default())?;
    if selector.selects_all() {
        return Err(spec::invalid("spec.selector", "is required"));
    }
    // With the labels that we add, too, or each new pod would be let go at once.
    let as_created = template.written.clone().with_labels([
        (CONTROL_LABEL, "true"),
        (REVISION_LABEL, "-"),
        (INSTANCE_ID_LABEL, "-"),
    ]);
    if !selector.matches(&template.written.labels) || !selector.matches(&as_created.labels) {
        return Err(spec::invalid("spec.selector", "does not match spec.template.metadata.labels"));
    }

    // By meaning, never by recomputing a name, which another controller may have hashed differently.
    let in_status = set.status.as_ref().map(|status| &*status.updated_revision);
    let stored = (revisions.iter())
        .filter(|revision| {
            revision.template.as_ref().is_some_and(|stored| stored.meaning == template.meaning)
        })
        .max_by_key(|revision| Some(revision.name()) == in_status);
    let revision = match stored {
        Some(stored) => Updated::Stored(stored.clone()),
        None => Updated::Missing(Draft::new(set, &template.written, is_name_taken)),
    };
    Ok(Goal { replicas, updated_replicas: replicas.saturating_sub(partition), selector, template, revision })
}

fn refuse_unsupported(set: &CollaSetSpec) -> Result<(), Cause> {
    let (update, scale) = (&set.update_strategy, &set.scale_strategy);
    spec::refuse_unsupported([
        ("spec.volumeClaimTemplates", !set.volume_claim_templates.is_empty()),
        (
            "the naming policy PersistentSequence",
            set.naming_strategy.pod_naming_suffix_policy != NamingPolicy::Random,
        ),
        ("the upgrade policy Replace", update.pod_upgrade_policy == UpgradePolicy::Replace),
        ("spec.updateStrategy.rollingUpdate.byLabel", update.rolling_update.by_label.is_some()),
        ("spec.updateStrategy.operationDelaySeconds", update.operation_delay_seconds != 0),
        ("spec.scaleStrategy.operationDelaySeconds", scale.operation_delay_seconds != 0),
        ("spec.scaleStrategy.context", !scale.context.is_empty()),
        ("spec.scaleStrategy.podToDelete", !scale.pod_to_delete.is_empty()),
        ("spec.scaleStrategy.podToExclude", !scale.pod_to_exclude.is_empty()),
        ("spec.scaleStrategy.podToInclude", !scale.pod_to_include.is_empty()),
    ])
}
