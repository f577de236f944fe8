//! Lists, freezes and thaws a pod's containers through containerd.
//!
//! containerd calls the processes of a started container its task, and calls freezing and thawing
//! them "pause" and "resume".

use rustix::process::Signal;
use serde_json::Value;
use tonic::Code;

use super::{Containerd, Error, Method, OciSpec, ignore_code, proto};
use crate::options::Pod;

const LIST: Method = Method(
    "/containerd.services.containers.v1.Containers/List",
    "list containers",
);
const GET_TASK: Method = Method(
    "/containerd.services.tasks.v1.Tasks/Get",
    "tell a container's state",
);
const CRI_STATUS: Method = Method(
    "/runtime.v1.RuntimeService/ContainerStatus",
    "tell whether it has started",
);
const PAUSE: Method = Method("/containerd.services.tasks.v1.Tasks/Pause", "pause it");
const KILL: Method = Method(
    "/containerd.services.tasks.v1.Tasks/Kill",
    "signal its processes",
);
const RESUME: Method = Method("/containerd.services.tasks.v1.Tasks/Resume", "resume it");

/// One instance of a pod's container. Each restart creates a new instance.
#[derive(Clone)]
pub(crate) struct Container {
    pub(crate) id: String,
    /// The container's name in the pod spec.
    pub(crate) name: String,
    /// A name that the container's image had when the container was created.
    pub(crate) image: String,
    /// The digest of the image's config.
    pub(crate) image_id: Option<String>,
    /// The containerd plugin that stores the container's filesystem, such as `overlayfs`.
    pub(crate) snapshotter: String,
    /// The name of the container's writable filesystem in the snapshotter.
    pub(super) snapshot_key: String,
    /// The runtime's name and options as text, which is enough to identify the runtime.
    runtime: String,
    pub(crate) spec: OciSpec,
}

impl Containerd {
    /// Lists all instances of a pod's containers. A restart leaves an exited instance with the same
    /// labels.
    pub(crate) async fn containers(&self, pod: &Pod) -> Result<Vec<Container>, Error> {
        let uid = pod.uid.as_deref().map(|uid| ("pod.uid", uid));
        let labels = [("pod.name", &*pod.name), ("pod.namespace", &pod.namespace)]
            .into_iter()
            .chain(uid);
        self.list_by_labels(&labels.collect::<Vec<_>>()).await
    }

    /// Returns the container called `name` in the pod with this UID. The container must be one that
    /// never restarts.
    pub(crate) async fn container(
        &self,
        pod_uid: &str,
        name: &str,
    ) -> Result<Option<Container>, Error> {
        Ok(self
            .list_by_labels(&[("pod.uid", pod_uid), ("container.name", name)])
            .await?
            .pop())
    }

    async fn list_by_labels(&self, labels: &[(&str, &str)]) -> Result<Vec<Container>, Error> {
        let terms: Vec<_> = labels
            .iter()
            .map(|(key, value)| format!("labels.\"io.kubernetes.{key}\"=={value:?}"))
            .collect();
        let listed: proto::ListContainersResponse = self
            .call(
                LIST,
                proto::ListRequest {
                    filters: vec![terms.join(",")],
                },
            )
            .await?;
        Ok(listed
            .containers
            .into_iter()
            .filter_map(Container::from_proto)
            .collect())
    }

    /// Returns those of `containers` that are running or frozen.
    pub(crate) async fn filter_live(
        &self,
        containers: Vec<Container>,
    ) -> Result<Vec<Container>, Error> {
        let mut live = Vec::new();
        for container in containers {
            if self.is_live(&container).await? {
                live.push(container);
            }
        }
        Ok(live)
    }

    /// Whether the container is running or frozen.
    pub(crate) async fn is_live(&self, container: &Container) -> Result<bool, Error> {
        Ok(matches!(
            self.task_status(container).await?,
            Some(proto::RUNNING | proto::PAUSED | proto::PAUSING)
        ))
    }

    /// Whether the kubelet has created the container but not started it yet. Such a container has
    /// no task, just like one that has exited.
    pub(crate) async fn is_starting(&self, container: &Container) -> Result<bool, Error> {
        let response: Option<proto::CriStatusResponse> = ignore_code(
            Code::NotFound,
            self.call(CRI_STATUS, container.id_request()).await,
        )?;
        Ok(response
            .and_then(|response| response.status)
            .is_some_and(|status| status.state == proto::CRI_CREATED))
    }

    /// Whether the container is completely frozen, so that none of its processes can run.
    pub(crate) async fn is_frozen(&self, container: &Container) -> Result<bool, Error> {
        Ok(self.task_status(container).await? == Some(proto::PAUSED))
    }

    /// Whether the container is frozen or is being frozen.
    pub(crate) async fn is_frozen_or_freezing(&self, container: &Container) -> Result<bool, Error> {
        Ok(matches!(
            self.task_status(container).await?,
            Some(proto::PAUSED | proto::PAUSING)
        ))
    }

    pub(crate) async fn freeze(&self, container: &Container) -> Result<(), Error> {
        self.call(PAUSE, container.id_request()).await
    }

    pub(crate) async fn thaw(&self, container: &Container) -> Result<(), Error> {
        self.call(RESUME, container.id_request()).await
    }

    /// Signals all processes of a container. Do not call this for a frozen container, which runc
    /// would thaw without containerd's knowledge.
    pub(crate) async fn signal_all(
        &self,
        container: &Container,
        signal: Signal,
    ) -> Result<(), Error> {
        let signal = signal.as_raw().unsigned_abs();
        self.call(
            KILL,
            proto::KillRequest {
                id: container.id.clone(),
                signal,
                all: true,
            },
        )
        .await
    }

    async fn task_status(&self, container: &Container) -> Result<Option<i32>, Error> {
        let task: Option<proto::GetTaskResponse> = ignore_code(
            Code::NotFound,
            self.call(GET_TASK, container.id_request()).await,
        )?;
        Ok(task
            .and_then(|task| task.process)
            .map(|process| process.status))
    }
}

impl Container {
    /// Returns `None` for the pod's infrastructure (`pause`) container, which has no container
    /// name.
    fn from_proto(mut container: proto::Container) -> Option<Self> {
        let metadata = container
            .extensions
            .get("io.cri-containerd.container.metadata");
        let metadata = metadata.and_then(|any| serde_json::from_slice::<Value>(&any.value).ok());
        let runtime = container.runtime.unwrap_or_default();
        let options = runtime.options.unwrap_or_default();
        Some(Self {
            runtime: [
                &*runtime.name,
                &options.type_url,
                &String::from_utf8_lossy(&options.value),
            ]
            .join(" "),
            spec: container
                .spec
                .and_then(|any| serde_json::from_slice(&any.value).ok())
                .unwrap_or_default(),
            name: container.labels.remove("io.kubernetes.container.name")?,
            id: container.id,
            image: container.image,
            image_id: metadata.unwrap_or_default()["Metadata"]["ImageRef"]
                .as_str()
                .map(str::to_owned),
            snapshotter: container.snapshotter,
            snapshot_key: container.snapshot_key,
        })
    }

    /// Whether the runtime is gVisor, either through its own shim or as the binary in the options
    /// of runc's shim.
    pub(crate) fn runs_under_gvisor(&self) -> bool {
        self.runtime.contains("runsc") || self.runtime.contains("gvisor")
    }

    pub(crate) fn runs_under_kata(&self) -> bool {
        self.runtime.contains("kata")
    }

    fn id_request(&self) -> proto::Id {
        proto::Id {
            id: self.id.clone(),
        }
    }
}
