//! A pod's containers and their tasks.

use serde_json::Value;
use tonic::Code;

use super::{Containerd, Error, Method, unless, wire};
use crate::job::Pod;

const LIST: Method = Method("/containerd.services.containers.v1.Containers/List", "list containers");
const GET_TASK: Method = Method("/containerd.services.tasks.v1.Tasks/Get", "tell a container's state");
const PAUSE: Method = Method("/containerd.services.tasks.v1.Tasks/Pause", "pause it");
const RESUME: Method = Method("/containerd.services.tasks.v1.Tasks/Resume", "resume it");

/// One instance of one of a pod's containers.
#[derive(Clone)]
pub(crate) struct Container {
    id: String,
    /// Its name in the pod.
    pub(crate) name: String,
    /// A name that its image had when it was created.
    pub(crate) image: String,
    /// The digest of that image's config.
    pub(crate) image_id: Option<String>,
    pub(crate) snapshotter: String,
    pub(super) snapshot_key: String,
}

impl Containerd {
    /// Those that run or are paused. A restart leaves an exited instance with the same labels.
    pub(crate) async fn live_containers(&self, pod: &Pod) -> Result<Vec<Container>, Error> {
        let labels =
            [("name", Some(&pod.name)), ("namespace", Some(&pod.namespace)), ("uid", pod.uid.as_ref())];
        let terms: Vec<_> = labels
            .into_iter()
            .filter_map(|(key, value)| Some(format!("labels.\"io.kubernetes.pod.{key}\"=={:?}", value?)))
            .collect();
        let listed: wire::ListContainersResponse =
            self.call(LIST, wire::ListRequest { filters: vec![terms.join(",")] }).await?;
        let mut live = Vec::new();
        for container in listed.containers.into_iter().filter_map(Container::from_wire) {
            if matches!(self.status(&container).await?, Some(wire::RUNNING | wire::PAUSED | wire::PAUSING)) {
                live.push(container);
            }
        }
        Ok(live)
    }

    pub(crate) async fn is_paused(&self, container: &Container) -> Result<bool, Error> {
        Ok(matches!(self.status(container).await?, Some(wire::PAUSED | wire::PAUSING)))
    }

    pub(crate) async fn pause(&self, container: &Container) -> Result<(), Error> {
        self.call(PAUSE, container.id()).await
    }

    pub(crate) async fn resume(&self, container: &Container) -> Result<(), Error> {
        self.call(RESUME, container.id()).await
    }

    async fn status(&self, container: &Container) -> Result<Option<i32>, Error> {
        let task: Option<wire::GetTaskResponse> =
            unless(Code::NotFound, self.call(GET_TASK, container.id()).await)?;
        Ok(task.and_then(|task| task.process).map(|process| process.status))
    }
}

impl Container {
    /// Nothing for the pod's own sandbox, which has no name.
    fn from_wire(mut container: wire::Container) -> Option<Self> {
        let metadata = container.extensions.get("io.cri-containerd.container.metadata");
        let metadata = metadata.and_then(|any| serde_json::from_slice::<Value>(&any.value).ok());
        Some(Self {
            name: container.labels.remove("io.kubernetes.container.name")?,
            id: container.id,
            image: container.image,
            image_id: metadata.unwrap_or_default()["Metadata"]["ImageRef"].as_str().map(str::to_owned),
            snapshotter: container.snapshotter,
            snapshot_key: container.snapshot_key,
        })
    }

    fn id(&self) -> wire::Id {
        wire::Id { id: self.id.clone() }
    }
}
