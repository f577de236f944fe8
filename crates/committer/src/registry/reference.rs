//! Parses an image reference, such as `registry.example:5000/team/app:v1`.

pub(super) const DOCKER_HUB: &str = "docker.io";

#[derive(Clone, Debug)]
pub(crate) struct Reference {
    /// The registry's host and port, in [canonical](canonical_host) form.
    pub(super) host: String,
    pub(super) repository: String,
    pub(super) tag: String,
}

impl Reference {
    /// Parses a reference in the same way as the kubelet will when it pulls the image.
    pub(crate) fn parse(image: &str) -> Option<Self> {
        let is_host = |first: &str| {
            first == "localhost" || first.contains(['.', ':']) || first != first.to_lowercase()
        };
        let (host, rest) = image
            .split_once('/')
            .filter(|(first, _)| is_host(first))
            .unwrap_or((DOCKER_HUB, image));
        let (repository, tag) = rest.split_once(':').unwrap_or((rest, "latest"));

        let is_alphanumeric_or = |text: &str, punctuation: &str| {
            !text.is_empty()
                && text
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
        };
        let is_component = |component: &str| {
            is_alphanumeric_or(component, "._-")
                && component.starts_with(char::is_alphanumeric)
                && component == component.to_lowercase()
        };
        let is_valid = is_alphanumeric_or(host, ".-:[]")
            && reqwest::Url::parse(&format!("https://{host}")).is_ok()
            && repository.split('/').all(is_component)
            && is_alphanumeric_or(tag, "._-")
            && !tag.starts_with(['.', '-']);
        let host = canonical_host(host);
        let library = if host == DOCKER_HUB && !repository.contains('/') {
            "library/"
        } else {
            ""
        };
        is_valid.then(|| Self {
            host,
            repository: format!("{library}{repository}"),
            tag: tag.to_owned(),
        })
    }

    /// Returns the address of the registry's API.
    pub(super) fn address(&self) -> &str {
        if self.host == DOCKER_HUB {
            "registry-1.docker.io"
        } else {
            &self.host
        }
    }

    /// Returns the host without its port.
    pub(super) fn host_name(&self) -> &str {
        let name = self
            .host
            .rsplit_once(':')
            .filter(|(_, port)| !port.ends_with(']'));
        name.map_or(&*self.host, |(name, _)| name)
            .trim_matches(['[', ']'])
    }
}

/// Lowercases a host, and maps all of Docker Hub's host names to one.
pub(super) fn canonical_host(host: &str) -> String {
    match &*host.to_lowercase() {
        "index.docker.io" | "registry-1.docker.io" | "registry.hub.docker.com" => {
            DOCKER_HUB.to_owned()
        }
        other => other.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_names_as_docker_does() {
        for (image, expected) in [
            (
                "r.example:5000/a/b-c:snap-1",
                "r.example:5000 r.example a/b-c snap-1",
            ),
            ("localhost/a", "localhost localhost a latest"),
            ("[::1]:5000/a:t", "[::1]:5000 ::1 a t"),
            ("[::1]/a:t", "[::1] ::1 a t"),
            ("me/a:t", "registry-1.docker.io docker.io me/a t"),
            (
                "index.docker.io/a:t",
                "registry-1.docker.io docker.io library/a t",
            ),
        ] {
            let name = Reference::parse(image).unwrap();
            assert_eq!(
                [
                    name.address(),
                    name.host_name(),
                    &name.repository,
                    &name.tag
                ]
                .join(" "),
                expected
            );
        }
    }

    #[test]
    fn refuses_what_cannot_be_pushed() {
        for image in [
            "",
            "https://r.example/a",
            "r.example/A",
            "r.example//a",
            "r.example/../a",
            "r.example/a:",
        ] {
            assert!(Reference::parse(image).is_none(), "{image}");
        }
        assert!(Reference::parse("r.example/a@sha256:00").is_none());
        assert!(Reference::parse("r.example:port/a").is_none());
    }
}
