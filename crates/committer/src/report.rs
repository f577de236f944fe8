//! The result of saving a pod's containers and volumes as images. The sandbox controller reads it
//! from the termination message of this program's container.

use serde::Serialize;
use serde_json::json;

/// The kubelet truncates a longer termination message, and truncated JSON cannot be parsed.
const MAX_TERMINATION_MESSAGE: usize = 4096;

/// The images that were pushed.
#[derive(Debug)]
pub struct Report {
    pub(crate) containers: Vec<PushedContainer>,
    pub(crate) volumes: Vec<PushedVolume>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct PushedVolume {
    pub(crate) name: String,
    /// The container whose UID and GID are used to restore the volume.
    pub(crate) container: String,
    pub(crate) digest: String,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct PushedContainer {
    pub(crate) name: String,
    pub(crate) image: String,
    /// The digest of the manifest.
    pub(crate) digest: String,
}

impl Report {
    /// Returns the JSON for the termination log. If it is too long, the image references are
    /// emptied first, because the controller chose them and knows them. Then the last containers
    /// are dropped, and then the last volumes.
    pub fn termination_message(&self) -> String {
        let render = |containers: &[PushedContainer], volumes: &[PushedVolume]| {
            // `pullable` tells the controller that the digests are those of manifests, and not
            // local image IDs.
            let mut message = json!({"containers": containers, "pullable": true});
            if !self.volumes.is_empty() {
                message["volumes"] = json!(volumes);
            }
            message.to_string()
        };
        let (mut containers, mut volumes) = (self.containers.clone(), self.volumes.clone());
        if render(&containers, &volumes).len() > MAX_TERMINATION_MESSAGE {
            containers
                .iter_mut()
                .for_each(|container| container.image.clear());
        }
        while render(&containers, &volumes).len() > MAX_TERMINATION_MESSAGE {
            if containers.pop().is_none() {
                volumes.pop();
            }
        }
        render(&containers, &volumes)
    }

    /// Returns the lines for standard output: `SNAPSHOT_DIGEST_<NAME>=` for each container, and
    /// `SNAPSHOT_DIGEST=` for the first.
    pub fn digest_lines(&self) -> String {
        let mut lines = String::new();
        for PushedContainer { name, digest, .. } in &self.containers {
            let name = name.to_uppercase().replace('-', "_");
            lines += &format!("SNAPSHOT_DIGEST_{name}={digest}\n");
        }
        if let Some(first) = self.containers.first() {
            lines += &format!("SNAPSHOT_DIGEST={}\n", first.digest);
        }
        lines
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn report(count: usize) -> Report {
        let pushed = |index| PushedContainer {
            name: format!("side-car{index}"),
            image: "i".repeat(300),
            digest: format!("sha256:{index:064}"),
        };
        Report {
            containers: (0..count).map(pushed).collect(),
            volumes: Vec::new(),
        }
    }

    #[test]
    fn drops_image_references_before_digests_to_fit() {
        for (count, kept, image) in [(2, 2, 300), (20, 20, 0), (100, 35, 0)] {
            let message = report(count).termination_message();
            assert!(message.len() <= MAX_TERMINATION_MESSAGE);
            let message: Value = serde_json::from_str(&message).unwrap();
            let containers = message["containers"].as_array().unwrap();
            assert_eq!(
                (
                    containers.len(),
                    containers[0]["image"].as_str().unwrap().len()
                ),
                (kept, image)
            );
        }
    }

    #[test]
    fn prints_each_digest_and_the_first_again() {
        let [a, b] = [0, 1].map(|index| format!("sha256:{index:064}"));
        assert_eq!(
            report(2).digest_lines(),
            format!(
                "SNAPSHOT_DIGEST_SIDE_CAR0={a}\nSNAPSHOT_DIGEST_SIDE_CAR1={b}\nSNAPSHOT_DIGEST={a}\n"
            )
        );
    }
}
