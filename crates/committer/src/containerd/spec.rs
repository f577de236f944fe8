//! The parts of a container's OCI runtime specification that are needed to save it as an image.

use serde::{Deserialize, de::IgnoredAny};

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct OciSpec {
    process: Process,
    mounts: Vec<Mount>,
    linux: Linux,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Process {
    user: User,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub(crate) struct User {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Mount {
    destination: String,
    source: String,
    options: Vec<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Linux {
    uid_mappings: Vec<IgnoredAny>,
}

impl OciSpec {
    pub(crate) fn user(&self) -> User {
        self.process.user
    }

    pub(crate) fn has_user_namespace(&self) -> bool {
        !self.linux.uid_mappings.is_empty()
    }

    /// Returns the path of an image `VOLUME` at which the pod mounts nothing. containerd
    /// bind-mounts a directory there that is deleted with the container.
    pub(crate) fn image_volume(&self, container_id: &str) -> Option<&str> {
        let directory = format!("/containers/{container_id}/volumes/");
        self.mounts
            .iter()
            .find(|mount| mount.source.contains(&directory))
            .map(|mount| &*mount.destination)
    }

    /// Returns the node's directory for the `emptyDir` called `volume`, if the container mounts it
    /// writable.
    ///
    /// The path consists of the kubelet's directory, the pod's UID and the volume's name. A
    /// `hostPath` cannot imitate it, because a pod's volumes are fixed before its UID is known.
    pub(crate) fn writable_empty_dir(&self, pod_uid: &str, volume: &str) -> Option<String> {
        let is_name = |name: &str| {
            !name.is_empty() && name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-')
        };
        if !is_name(pod_uid) || !is_name(volume) {
            return None;
        }
        let pod = format!("/pods/{pod_uid}/");
        let volume_path = format!("volumes/kubernetes.io~empty-dir/{volume}");
        // For a `subPath`, the source is a separate bind mount that the kubelet creates.
        let sub_path_prefix = format!("volume-subpaths/{volume}/");
        let mut writable = self.mounts.iter().filter(|mount| {
            !mount
                .options
                .iter()
                .any(|option| option == "ro" || option == "rro")
        });
        writable.find_map(|mount| {
            let (kubelet_root, rest) = mount.source.split_once(&pod)?;
            (rest == volume_path || rest.starts_with(&sub_path_prefix))
                .then(|| format!("{kubelet_root}{pod}{volume_path}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn finds_only_the_pods_own_writable_empty_dirs() {
        let mount = |source: &str, mode| json!({"source": source, "options": ["rbind", mode]});
        let mounts = [
            mount("/k/pods/u/volumes/kubernetes.io~empty-dir/whole", "rw"),
            mount("/k/pods/u/volume-subpaths/part/c/0", "rw"),
            mount("/k/pods/u/volumes/kubernetes.io~empty-dir/read", "ro"),
            mount("/k/pods/u/volumes/kubernetes.io~secret/secret", "rw"),
            mount("/k/pods/other/volumes/kubernetes.io~empty-dir/theirs", "rw"),
        ];
        let spec: OciSpec = serde_json::from_value(json!({"mounts": mounts})).unwrap();
        for name in ["whole", "part"] {
            let directory = format!("/k/pods/u/volumes/kubernetes.io~empty-dir/{name}");
            assert_eq!(spec.writable_empty_dir("u", name), Some(directory));
        }
        for name in [
            "read", "secret", "theirs", "absent", "", "part/c", "../whole",
        ] {
            assert_eq!(spec.writable_empty_dir("u", name), None, "{name}");
        }
    }
}
