//! The versions of Kubernetes and Helm that the tests can choose from.

use std::{fmt, str::FromStr};

/// The patch release that stands for each minor version, oldest first. conda-forge has each.
const RELEASES: [&str; 5] = ["1.30.3", "1.31.4", "1.32.3", "1.33.4", "1.34.3"];

/// A release of Kubernetes. The default is the newest that Drover is tested with.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct KubernetesVersion(&'static str);

impl Default for KubernetesVersion {
    fn default() -> Self {
        Self(RELEASES[RELEASES.len() - 1])
    }
}

impl FromStr for KubernetesVersion {
    type Err = String;

    /// Accepts a minor version such as `1.30`, or the release that stands for it.
    fn from_str(text: &str) -> Result<Self, String> {
        let wanted = text.trim_start_matches('v');
        let is_wanted = |release: &&str| {
            *release == wanted || release.rsplit_once('.').unzip().0 == Some(wanted)
        };
        let release = RELEASES.into_iter().find(is_wanted);
        release
            .map(Self)
            .ok_or_else(|| format!("the versions are {}", RELEASES.join(", ")))
    }
}

impl fmt::Display for KubernetesVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

/// A major version of Helm.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum HelmVersion {
    /// Helm 3, which does not wait for custom resources.
    Three,
    /// Helm 4.
    #[default]
    Four,
}

impl FromStr for HelmVersion {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_wanted =
            |version: &Self| text == version.to_string() || text == &version.to_string()[..1];
        let version = [Self::Three, Self::Four].into_iter().find(is_wanted);
        version.ok_or_else(|| "the versions are 3 and 4".into())
    }
}

impl fmt::Display for HelmVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Three => "3.19.0",
            Self::Four => "4.2.0",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_minor_version_stands_for_its_release() {
        for text in ["1.30", "v1.30", "1.30.3"] {
            assert_eq!(text.parse(), Ok(KubernetesVersion("1.30.3")));
        }
        for text in ["1.3", "1.29", "1.30.0", "1", ""] {
            let error = text.parse::<KubernetesVersion>().unwrap_err();
            assert!(error.starts_with("the versions are 1.30.3, "), "{text}");
        }
    }
}
