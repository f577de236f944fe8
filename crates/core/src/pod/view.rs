//! [`PodView`], a pod with only the fields that controllers read, which keeps a cache small.

use k8s_openapi::{
    api::core::v1::{PersistentVolumeClaimVolumeSource, Pod},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
};
use kube::Resource;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::{
    conditions::{self, Condition},
    meta::MetaExt,
    quantity,
};

/// The fields of a pod that controllers read, at a fraction of a [`Pod`]'s size. It deserializes
/// from a pod's JSON, and converts from a `Pod` with `try_from`.
#[derive(Clone, Debug, Default, Deserialize, Resource)]
#[resource(inherit = Pod)]
#[serde(default)]
#[non_exhaustive]
pub struct PodView {
    /// The metadata, without the large parts that [`crate::meta::slim`] drops.
    #[serde(deserialize_with = "crate::meta::slim")]
    pub metadata: ObjectMeta,
    /// Part of the spec.
    pub spec: PodSpec,
    /// Part of the status.
    pub status: PodStatus,
}

/// The fields of a pod's spec that [`PodView`] keeps.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are Kubernetes' own")]
pub struct PodSpec {
    pub node_name: String,
    pub restart_policy: RestartPolicy,
    pub runtime_class_name: Option<Box<str>>,
    pub host_users: Option<bool>,
    pub containers: Box<[Container]>,
    pub init_containers: Box<[Container]>,
    pub readiness_gates: Box<[ReadinessGate]>,
    /// The entries of `volumes` that refer to a PersistentVolumeClaim (PVC).
    #[serde(rename = "volumes", deserialize_with = "pvc_volumes")]
    pub claims: Box<[PvcVolume]>,
}

/// A condition that must be true for a pod to be ready.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct ReadinessGate {
    /// The condition's type.
    pub condition_type: String,
}

/// A volume that refers to a PVC.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PvcVolume {
    /// The volume's name.
    pub name: String,
    /// The PVC's name.
    pub claim_name: String,
}

fn pvc_volumes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Box<[PvcVolume]>, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Volume {
        name: String,
        persistent_volume_claim: Option<PersistentVolumeClaimVolumeSource>,
    }
    let pvc = |volume: Volume| {
        Some(PvcVolume {
            claim_name: volume.persistent_volume_claim?.claim_name,
            name: volume.name,
        })
    };
    Ok(Vec::deserialize(deserializer)?
        .into_iter()
        .filter_map(pvc)
        .collect())
}

/// The fields of a container that [`PodView`] keeps.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are Kubernetes' own")]
pub struct Container {
    pub name: String,
    pub image: String,
    pub restart_policy: Option<RestartPolicy>,
    pub(super) restart_policy_rules: Option<serde::de::IgnoredAny>,
    #[serde(deserialize_with = "resources")]
    pub resources: Option<Box<Resources>>,
}

/// The resources of a container that can be resized in place.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq)]
#[serde(default)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are Kubernetes' own")]
pub struct Resources {
    pub requests: Compute,
    pub limits: Compute,
}

/// Amounts of CPU and memory, in billionths of a unit, as [`quantity::nanos`] returns them. An
/// unset amount is 0.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq)]
#[serde(default)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are Kubernetes' own")]
pub struct Compute {
    #[serde(deserialize_with = "amount")]
    pub cpu: i128,
    #[serde(deserialize_with = "amount")]
    pub memory: i128,
}

/// Deserializes resources to `None` if no amount is set, which saves an allocation.
fn resources<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Box<Resources>>, D::Error> {
    Ok(Option::deserialize(deserializer)?
        .filter(|resources| *resources != Resources::default())
        .map(Box::new))
}

/// Deserializes a quantity to billionths of a unit. An invalid quantity becomes 0.
fn amount<'de, D: Deserializer<'de>>(deserializer: D) -> Result<i128, D::Error> {
    Ok(quantity::of_json(&Value::deserialize(deserializer)?).unwrap_or(0))
}

/// The restart policy of a pod or a container.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq)]
pub enum RestartPolicy {
    /// The container is never restarted.
    Never,
    /// The container is restarted after a non-zero exit.
    OnFailure,
    /// The container is restarted after any exit. An unset or unrecognised policy is read as
    /// `Always`.
    #[default]
    #[serde(other)]
    Always,
}

/// A pod's phase.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq)]
#[expect(missing_docs, reason = "the phases are Kubernetes' own")]
pub enum Phase {
    /// A pod that has no status yet is also `Pending`.
    #[default]
    #[serde(alias = "")]
    Pending,
    Running,
    Succeeded,
    Failed,
    #[serde(other)]
    Unknown,
}

/// The fields of a pod's status that [`PodView`] keeps.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are Kubernetes' own")]
pub struct PodStatus {
    pub phase: Phase,
    pub reason: String,
    pub message: String,
    #[serde(rename = "podIP")]
    pub pod_ip: String,
    pub observed_generation: Option<i64>,
    /// The conditions, without the true ones that every normal start sets, such as `PodScheduled`.
    #[serde(deserialize_with = "informative_conditions")]
    pub conditions: Box<[Condition]>,
    pub container_statuses: Box<[ContainerStatus]>,
    pub init_container_statuses: Box<[ContainerStatus]>,
}

/// Deserializes conditions without those that are true on every pod that has started.
fn informative_conditions<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Box<[Condition]>, D::Error> {
    const STARTUP_CONDITIONS: [&str; 4] = [
        "PodScheduled",
        "PodReadyToStartContainers",
        "Initialized",
        "ContainersReady",
    ];
    let mut conditions = Vec::<Condition>::deserialize(deserializer)?;
    conditions.retain(|condition| {
        !(condition.is_true() && STARTUP_CONDITIONS.contains(&condition.type_.as_str()))
    });
    Ok(conditions.into())
}

/// The fields of a container's status that [`PodView`] keeps.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are Kubernetes' own")]
pub struct ContainerStatus {
    pub name: String,
    pub ready: bool,
    pub restart_count: i32,
    #[serde(rename = "containerID")]
    pub container_id: String,
    #[serde(rename = "imageID")]
    pub image_id: String,
    pub state: ContainerState,
    pub last_state: ContainerState,
    #[serde(deserialize_with = "resources")]
    pub resources: Option<Box<Resources>>,
}

/// The state of a container. At most one of its fields is set.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ContainerState {
    /// Set if the container is waiting to start.
    pub waiting: Option<Box<Waiting>>,
    /// Set if the container has terminated.
    pub terminated: Option<Box<Terminated>>,
    running: Option<Running>,
}

impl ContainerState {
    /// Whether the container is running.
    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    /// Returns the start time of a running or terminated container.
    pub fn started_at(&self) -> Option<&Time> {
        match &self.running {
            Some(running) => running.started_at.as_ref(),
            None => self.terminated.as_ref()?.started_at.as_ref(),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Running {
    started_at: Option<Time>,
}

/// The state of a container that is waiting to start.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are Kubernetes' own")]
pub struct Waiting {
    pub reason: String,
    pub message: String,
}

/// The state of a container that has terminated.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are Kubernetes' own")]
pub struct Terminated {
    pub exit_code: i32,
    pub reason: String,
    pub message: String,
    pub started_at: Option<Time>,
    pub finished_at: Option<Time>,
}

impl ContainerStatus {
    /// Returns how the container's current run has ended, or else its previous run.
    pub fn last_exit(&self) -> Option<&Terminated> {
        (self.state.terminated.as_deref()).or(self.last_state.terminated.as_deref())
    }
}

impl PodView {
    /// Returns the statuses of the init containers, and then those of the app containers.
    pub fn all_container_statuses(&self) -> impl Iterator<Item = &ContainerStatus> {
        (self.status.init_container_statuses.iter()).chain(&self.status.container_statuses)
    }

    /// Whether the condition `Ready` is true.
    pub fn is_ready(&self) -> bool {
        conditions::is_true(&self.status.conditions, conditions::READY)
    }

    /// Whether the pod can be given work: running, ready and not being deleted.
    pub fn is_serving(&self) -> bool {
        self.status.phase == Phase::Running && self.is_ready() && !self.is_terminating()
    }

    /// Whether the pod is assigned to a node.
    pub fn is_scheduled(&self) -> bool {
        !self.spec.node_name.is_empty()
    }

    /// Whether the pod's phase is `Succeeded` or `Failed`.
    pub fn is_finished(&self) -> bool {
        matches!(self.status.phase, Phase::Succeeded | Phase::Failed)
    }

    /// Returns the time at which the pod became ready, if it is ready.
    pub fn ready_since(&self) -> Option<&Time> {
        conditions::find_true(&self.status.conditions, conditions::READY)?
            .last_transition_time
            .as_ref()
    }

    /// Returns the total restart count of the app containers.
    pub fn restarts(&self) -> i32 {
        self.status
            .container_statuses
            .iter()
            .map(|status| status.restart_count)
            .fold(0, i32::saturating_add)
    }

    /// Returns the status of the app or init container with this name.
    pub fn container_status(&self, name: &str) -> Option<&ContainerStatus> {
        let mut all = self
            .status
            .container_statuses
            .iter()
            .chain(&self.status.init_container_statuses);
        all.find(|status| status.name == name)
    }
}

impl TryFrom<&Pod> for PodView {
    type Error = serde_json::Error;

    fn try_from(pod: &Pod) -> Result<Self, Self::Error> {
        serde_json::from_value(serde_json::to_value(pod)?)
    }
}
