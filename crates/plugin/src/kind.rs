//! The kinds, and where the API serves them.

use std::{fmt, str::FromStr};

use kube::api::{ApiResource, GroupVersionKind};
use serde::Serialize;

use crate::error::Error;

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
pub(crate) enum Kind {
    BatchSandbox,
    Pool,
    SandboxSnapshot,
    RadixBatch,
    CollaSet,
    PodDecoration,
    PodTransitionRule,
    CNClaimSet,
    CNClaim,
    Job,
    Pod,
}

impl Kind {
    /// Drover's kinds that have a status.
    pub(crate) const OURS: [Self; 9] = [
        Self::BatchSandbox,
        Self::Pool,
        Self::SandboxSnapshot,
        Self::RadixBatch,
        Self::CollaSet,
        Self::PodDecoration,
        Self::PodTransitionRule,
        Self::CNClaimSet,
        Self::CNClaim,
    ];

    pub(crate) fn singular(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub(crate) fn plural(self) -> String {
        self.singular()
            + if matches!(self, Self::BatchSandbox | Self::RadixBatch) {
                "es"
            } else {
                "s"
            }
    }

    fn short_name(self) -> Option<&'static str> {
        match self {
            Self::BatchSandbox => Some("bsbx"),
            Self::SandboxSnapshot => Some("sbxsnap"),
            Self::RadixBatch => Some("rb"),
            Self::CollaSet => Some("cls"),
            Self::PodDecoration => Some("pd"),
            Self::PodTransitionRule => Some("ptr"),
            _ => None,
        }
    }

    pub(crate) fn resource(self) -> ApiResource {
        let (group, version) = match self {
            Self::BatchSandbox | Self::Pool | Self::SandboxSnapshot => {
                ("sandbox.opensandbox.io", "v1alpha1")
            }
            Self::RadixBatch => ("radix.equinor.com", "v1"),
            Self::CollaSet | Self::PodDecoration | Self::PodTransitionRule => {
                ("apps.kusionstack.io", "v1alpha1")
            }
            Self::CNClaimSet | Self::CNClaim => ("core.matrixorigin.io", "v1alpha1"),
            Self::Job => ("batch", "v1"),
            Self::Pod => ("", "v1"),
        };
        let kind = GroupVersionKind::gvk(group, version, &format!("{self:?}"));
        ApiResource::from_gvk_with_plural(&kind, &self.plural())
    }

    pub(crate) fn crd(self) -> String {
        format!("{}.{}", self.plural(), self.resource().group)
    }

    /// The kinds that can be below it in a tree.
    pub(crate) fn parts(self) -> &'static [Self] {
        match self {
            Self::BatchSandbox => &[Self::Pool, Self::SandboxSnapshot, Self::Job, Self::Pod],
            Self::SandboxSnapshot | Self::RadixBatch => &[Self::Job, Self::Pod],
            Self::CNClaimSet => &[Self::CNClaim, Self::Pod],
            Self::Pool | Self::CollaSet | Self::PodDecoration | Self::CNClaim | Self::Job => {
                &[Self::Pod]
            }
            Self::PodTransitionRule | Self::Pod => &[],
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.singular())
    }
}

impl FromStr for Kind {
    type Err = Error;

    /// Takes what kubectl takes: the singular, plural or short name in any case, with or without its group.
    fn from_str(text: &str) -> Result<Self, Error> {
        let lower = text.to_lowercase();
        let (name, suffix) = lower.split_once('.').unwrap_or((&lower, ""));
        let is_meant = |kind: &Self| {
            let ApiResource {
                group,
                version,
                plural,
                ..
            } = kind.resource();
            (name == kind.singular() || name == plural || Some(name) == kind.short_name())
                && ["", &group, &format!("{version}.{group}")].contains(&suffix)
        };
        Self::OURS
            .into_iter()
            .find(is_meant)
            .ok_or_else(|| Error::UnknownKind(text.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    use serde_json::Value;

    use super::*;

    #[test]
    fn every_crd_with_a_status_is_known_by_all_of_its_names() {
        let crds = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../crds");
        let mut found = Vec::new();
        for file in fs::read_dir(crds)
            .unwrap()
            .flat_map(|topic| fs::read_dir(topic.unwrap().path()).unwrap())
        {
            let crd: Value =
                serde_saphyr::from_slice(&fs::read(file.unwrap().path()).unwrap()).unwrap();
            let (names, version) = (&crd["spec"]["names"], &crd["spec"]["versions"][0]);
            if version
                .pointer("/schema/openAPIV3Schema/properties/status")
                .is_none()
            {
                continue;
            }
            let kind: Kind = names["kind"].as_str().unwrap().parse().unwrap();
            assert_eq!(version["name"], kind.resource().version);
            assert_eq!(names["shortNames"][0].as_str(), kind.short_name());
            for name in [
                &names["singular"],
                &names["plural"],
                &crd["metadata"]["name"],
            ] {
                assert_eq!(name.as_str().unwrap().parse::<Kind>().unwrap(), kind);
            }
            found.push(kind);
        }
        found.sort();
        assert_eq!(found, Kind::OURS);
    }

    #[test]
    fn a_like_named_kind_of_another_group_is_not_ours() {
        assert!(
            "pools.v1alpha1.sandbox.opensandbox.io"
                .parse::<Kind>()
                .is_ok()
        );
        assert!("pools.example.com".parse::<Kind>().is_err());
    }
}
