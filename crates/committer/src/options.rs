//! The committer's options, parsed from the arguments and the environment.
//!
//! The committer saves a pod's containers as images, which is called a commit. It freezes the
//! containers (suspends their processes) while it reads their files, and thaws them afterwards.

use std::{
    collections::HashMap,
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
};

use crate::{
    Error,
    error::{Cause, ContainerContext},
    registry::{self, Reference},
};

/// The usage message.
pub const USAGE: &str = "usage: image-committer <pod> <namespace> <container>:<image>... \
    or image-committer unpause <pod> <namespace> <container>... or image-committer restore <volume> \
    or image-committer delete <image>...";

/// The options for one run of the committer: the action, the pod, and the settings for containerd
/// and the registry.
#[derive(Debug)]
pub struct Options {
    pub(crate) pod: Pod,
    pub(crate) action: Action,
    /// The expected ID of each container, by name. If the map is empty, any running instance is
    /// saved.
    pub(crate) container_ids: HashMap<String, String>,
    /// For each container with a liveness probe, by name: the number of seconds for which it can be
    /// frozen before the kubelet may kill it.
    pub(crate) liveness_seconds: HashMap<String, u32>,
    /// Whether this run is part of pausing a sandbox, which saves its pod and then deletes it. If
    /// so, a commit freezes all of the pod's containers and leaves them frozen if it succeeds, and
    /// `unpause` thaws them all.
    pub(crate) is_for_pause: bool,
    /// Whether the images may be pushed to a repository from which anyone can pull.
    pub(crate) allows_public_repository: bool,
    /// The `emptyDir` volumes to save.
    pub(crate) volumes: Vec<Target>,
    /// The UID of the pod that the committer runs in.
    pub(crate) own_pod_uid: Option<String>,
    pub(crate) socket: String,
    pub(crate) containerd_namespace: String,
    pub(crate) registry: registry::Settings,
}

/// The pod whose containers are saved or thawed.
#[derive(Debug)]
pub(crate) struct Pod {
    pub(crate) name: String,
    pub(crate) namespace: String,
    pub(crate) uid: Option<String>,
}

#[derive(Debug)]
pub(crate) enum Action {
    /// Save these containers as images.
    Commit(Vec<Target>),
    /// Thaw the containers with these names, which an earlier commit left frozen.
    Unpause(Vec<String>),
}

/// A container or a volume to save, and the image to push it to.
#[derive(Debug)]
pub(crate) struct Target {
    pub(crate) name: String,
    /// The image reference, exactly as it was given.
    pub(crate) image: String,
    pub(crate) reference: Reference,
}

impl Options {
    /// Parses the arguments after the program's name. `variable` looks up an environment variable.
    pub fn parse(
        args: &[String],
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, Error> {
        let (name, namespace, action) = match args {
            // A pod may be called "unpause". In that case, the third argument is
            // `<container>:<image>`.
            [verb, name, namespace, containers @ ..]
                if verb == "unpause" && !namespace.contains(':') =>
            {
                (name, namespace, Action::Unpause(containers.to_vec()))
            }
            [name, namespace, targets @ ..] => {
                let targets = targets.iter().map(|target| Target::parse(target));
                (
                    name,
                    namespace,
                    Action::Commit(targets.collect::<Result<_, _>>()?),
                )
            }
            _ => return Err(Cause::Usage(USAGE).into()),
        };
        let is_complete = match &action {
            Action::Commit(targets) => !targets.is_empty(),
            Action::Unpause(names) => {
                !names.is_empty() && !names.iter().any(|name| name.contains(':'))
            }
        };
        if !is_complete {
            return Err(Cause::Usage(USAGE).into());
        }

        let variable = |name| variable(name).filter(|value| !value.is_empty());
        let variable_or =
            |name, default: &str| variable(name).unwrap_or_else(|| default.to_owned());
        let container_ids = parse_by_container(&variable_or("SOURCE_CONTAINER_IDS", ""));
        let liveness_seconds = parse_by_container(&variable_or("SOURCE_LIVENESS_SECONDS", ""));
        let volumes = variable_or("SNAPSHOT_VOLUMES", "");
        let is_for_pause = variable_or("SNAPSHOT_FOR_PAUSE", "") == "true";
        Ok(Self {
            container_ids: container_ids.ok_or(Cause::Usage(
                "SOURCE_CONTAINER_IDS must list <container>:<id>",
            ))?,
            liveness_seconds: liveness_seconds.ok_or(Cause::Usage(
                "SOURCE_LIVENESS_SECONDS must list <container>:<seconds>",
            ))?,
            is_for_pause,
            allows_public_repository: variable_or("SNAPSHOT_REGISTRY_ALLOW_PUBLIC", "") == "true",
            volumes: volumes
                .split_whitespace()
                .map(Target::parse)
                .collect::<Result<_, _>>()?,
            own_pod_uid: variable("COMMITTER_POD_UID"),
            pod: Pod {
                name: name.clone(),
                namespace: namespace.clone(),
                uid: variable("SOURCE_POD_UID"),
            },
            action,
            socket: variable_or("CONTAINERD_SOCKET", "/run/containerd/containerd.sock"),
            containerd_namespace: variable_or("CONTAINERD_NAMESPACE", "k8s.io"),
            registry: registry_settings(variable),
        })
    }

    /// Whether a successful commit leaves the pod frozen.
    pub fn leaves_frozen(&self) -> bool {
        self.is_for_pause
    }

    /// Whether the containers that are not saved are frozen too. A volume is safe to read only while every container
    /// that can write to it is frozen.
    pub(crate) fn freezes_all(&self) -> bool {
        self.is_for_pause || !self.volumes.is_empty()
    }

    /// Whether processes get SIGSTOP before the freeze, and SIGCONT after the thaw.
    ///
    /// Under cgroup v1, a frozen process cannot be killed, so runc thaws a frozen pod in order to
    /// delete it. Without SIGSTOP, the pod's processes would run until the kernel had killed them
    /// all.
    pub(crate) fn needs_sigstop(&self) -> bool {
        self.is_for_pause && !Path::new("/sys/fs/cgroup/cgroup.controllers").exists()
    }
}

/// Reads the settings for the registry. `variable` looks up an environment variable.
pub(crate) fn registry_settings(
    variable: impl Fn(&'static str) -> Option<String>,
) -> registry::Settings {
    let directory = variable("SNAPSHOT_REGISTRY_CONFIG_DIR").filter(|it| !it.is_empty());
    registry::Settings {
        directory: PathBuf::from(
            directory
                .as_deref()
                .unwrap_or("/var/run/opensandbox/registry"),
        ),
        insecure: variable("SNAPSHOT_REGISTRY_INSECURE")
            .is_some_and(|it| it.eq_ignore_ascii_case("true")),
        needs_credentials: variable("SNAPSHOT_REGISTRY_AUTH").is_some_and(|it| it == "required"),
    }
}

/// Parses a list of `<container>:<value>` pairs that are separated by spaces.
fn parse_by_container<T: FromStr>(list: &str) -> Option<HashMap<String, T>> {
    let parse_pair = |pair: &str| {
        let (container, value) = pair.split_once(':')?;
        Some((container.to_owned(), value.parse().ok()?))
    };
    list.split_whitespace().map(parse_pair).collect()
}

impl Target {
    fn parse(argument: &str) -> Result<Self, Error> {
        let split = argument
            .split_once(':')
            .filter(|(container, _)| !container.is_empty());
        let (container, image) = split.ok_or(Cause::Usage(USAGE))?;
        // The error does not quote the image, because a user may have put a password in it by
        // mistake.
        let invalid = Cause::Usage("its image is not of the form host[:port]/repository[:tag]");
        let reference = Reference::parse(image)
            .ok_or(invalid)
            .in_container(container)?;
        Ok(Self {
            name: container.to_owned(),
            image: image.to_owned(),
            reference,
        })
    }

    /// Returns the image reference without its tag.
    pub(crate) fn repository(&self) -> &str {
        self.image
            .rsplit_once(':')
            .filter(|(_, tag)| !tag.contains('/'))
            .map_or(&self.image, |(name, _)| name)
    }
}

impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)?;
        if let Some(uid) = &self.uid {
            write!(f, " with UID {uid}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str, variables: &[(&str, &str)]) -> Result<Options, Error> {
        let args: Vec<_> = line.split_whitespace().map(String::from).collect();
        Options::parse(&args, |name| {
            variables
                .iter()
                .find(|(key, _)| *key == name)
                .map(|(_, value)| (*value).into())
        })
    }

    #[test]
    fn distinguishes_the_unpause_action_from_a_pod_called_unpause() {
        let options = parse("unpause ns a:r.example:5000/a:t b:r.example/b", &[]).unwrap();
        let Action::Commit(targets) = &options.action else {
            panic!("{options:?}")
        };
        assert_eq!(options.pod.to_string(), "ns/unpause");
        assert_eq!(
            (&*targets[0].name, &*targets[0].image),
            ("a", "r.example:5000/a:t")
        );

        let options = parse("unpause unpause ns a", &[]).unwrap();
        assert!(matches!(&options.action, Action::Unpause(names) if names == &["a"]));
        assert_eq!(options.pod.to_string(), "ns/unpause");
    }

    #[test]
    fn refuses_an_incomplete_command_line() {
        for line in [
            "",
            "p",
            "p ns",
            "p ns a",
            "p ns :r.example/a",
            "unpause p ns",
            "unpause p ns a:b",
        ] {
            assert_eq!(parse(line, &[]).unwrap_err().to_string(), USAGE, "{line}");
        }
    }

    #[test]
    fn does_not_repeat_a_password_in_an_image() {
        let message = parse("p ns a:me:hunter2@r.example/a", &[])
            .unwrap_err()
            .to_string();
        assert!(
            message.starts_with("container \"a\": its image") && !message.contains("hunter2"),
            "{message}"
        );
    }

    #[test]
    fn is_insecure_only_on_request() {
        let insecure = |value| {
            let options = parse(
                "p ns a:localhost/a",
                &[("SNAPSHOT_REGISTRY_INSECURE", value)],
            );
            options.unwrap().registry.insecure
        };
        assert_eq!(
            ["", "false", "0", "true"].map(insecure),
            [false, false, false, true]
        );
    }
}
