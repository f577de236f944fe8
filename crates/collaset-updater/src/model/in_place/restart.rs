//! Restarts containers in place, by giving each another reference to the image that it runs.
//!
//! The kubelet restarts a container whose `image` changes. Both `NAME:TAG@DIGEST` and `NAME@DIGEST` mean the image
//! with that digest, so switching between them never starts another image, even if the tag has moved.

use drover_core::pod::PodView;
use drover_runtime::template::{PodTemplate, text};

use super::{change::InPlaceChange, resize::all_containers};
use crate::model::{restart::Restart, revision::normalize::pull_policy};

/// The tag that is added to a reference if neither the pod nor its template has one.
const PLACEHOLDER_TAG: &str = "restarted";

impl InPlaceChange {
    /// The change that restarts containers of `pod`, which was made from `template`. The error says why the pod
    /// has to be recreated instead.
    pub(crate) fn restart(
        pod: &PodView,
        template: &PodTemplate,
        restart: &Restart,
    ) -> Result<Self, String> {
        let mut change = Self {
            annotations: restart.records.clone(),
            ..Self::default()
        };
        for container in all_containers(pod).filter(|it| restart.containers.contains(&it.name)) {
            let name = &container.name;
            let written = template
                .all_containers()
                .find(|it| text(it, "name") == name);
            let original =
                Reference::parse(written.map_or(&container.image, |it| text(it, "image")));
            // Users restart such a container to get the tag's latest image.
            if written.is_some_and(|it| pull_policy(it) == "Always") && original.digest.is_none() {
                return Err(format!(
                    "container {name:?} is to be restarted, and pulls its image at each start"
                ));
            }
            let running = pod
                .container_status(name)
                .map_or("", |status| &status.image_id);
            let image =
                other_reference(&container.image, original.tag, running).ok_or_else(|| {
                    format!(
                        "container {name:?} is to be restarted, and its image has no known digest"
                    )
                })?;
            change.images.insert(name.clone(), image);
        }
        Ok(change)
    }
}

struct Reference<'a> {
    name: &'a str,
    tag: Option<&'a str>,
    digest: Option<&'a str>,
}

impl<'a> Reference<'a> {
    fn parse(image: &'a str) -> Self {
        let (rest, digest) = image.split_once('@').unzip();
        let rest = rest.unwrap_or(image);
        // A colon before the last slash is that of a registry's port.
        let (name, tag) = rest
            .rsplit_once(':')
            .filter(|(_, tag)| !tag.contains('/'))
            .unzip();
        Self {
            name: name.unwrap_or(rest),
            tag,
            digest,
        }
    }

    /// The name without the registry and the namespace that a runtime adds by default.
    fn short_name(&self) -> &str {
        let name = self.name.strip_prefix("docker.io/").unwrap_or(self.name);
        name.strip_prefix("library/").unwrap_or(name)
    }
}

/// A reference that differs from `image`, and means the image whose ID is `running`. Returns `None` if the ID has
/// no digest in the repository of `image`, as for an image that was loaded onto the node from a file.
fn other_reference(image: &str, original_tag: Option<&str>, running: &str) -> Option<String> {
    let (current, running) = (Reference::parse(image), Reference::parse(running));
    let (name, tag) = (
        current.name,
        current.tag.or(original_tag).unwrap_or(PLACEHOLDER_TAG),
    );
    Some(match current.digest {
        Some(digest) if current.tag.is_some() => format!("{name}@{digest}"),
        Some(digest) => format!("{name}:{tag}@{digest}"),
        None if running.short_name() == current.short_name() => {
            format!("{name}:{tag}@{}", running.digest?)
        }
        None => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::other_reference;

    #[test]
    fn each_reference_differs_from_the_last_and_names_the_running_digest() {
        for (image, tag, running, expected) in [
            (
                "app:1",
                Some("1"),
                "docker.io/library/app@d",
                Some("app:1@d"),
            ),
            (
                "app:1@d",
                Some("1"),
                "docker.io/library/app@d",
                Some("app@d"),
            ),
            (
                "app@d",
                Some("1"),
                "docker.io/library/app@d",
                Some("app:1@d"),
            ),
            (
                "host:5000/app@d",
                None,
                "",
                Some("host:5000/app:restarted@d"),
            ),
            (
                "host:5000/app:1",
                Some("1"),
                "host:5000/app@d",
                Some("host:5000/app:1@d"),
            ),
            ("app:1", Some("1"), "mirror/other@d", None),
            ("app:1", Some("1"), "sha256:config", None),
            ("app:1", Some("1"), "", None),
        ] {
            assert_eq!(
                other_reference(image, tag, running).as_deref(),
                expected,
                "{image}"
            );
        }
    }
}
