//! The kinds that the plugin reads, and their API resources.

use std::{fmt, str::FromStr};

use drover_api::{
    batch::RadixBatch,
    claimset::{CNClaim, CNClaimSet, CNPool},
    collaset::{CollaSet, OperationJob, PodDecoration, PodTransitionRule, ResourceContext},
    sandbox::{BatchSandbox, Pool, SandboxSnapshot},
};
use k8s_openapi::api::{
    admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
    apps::v1::{ControllerRevision, Deployment, StatefulSet},
    authorization::v1::{LocalSubjectAccessReview, SubjectAccessReview},
    batch::v1::Job,
    coordination::v1::Lease,
    core::v1::{ConfigMap, Event, PersistentVolumeClaim, Pod, ResourceQuota},
};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{CustomResourceExt, Resource, api::ApiResource};
use serde::Serialize;

use crate::error::Error;

/// A kind that the plugin can read. Those up to `CNClaim` are Drover's custom resources with a status.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
pub(crate) enum Kind {
    /// One or more isolated pods, created from a template or taken from a Pool.
    BatchSandbox,
    /// Pods that are started in advance, so that a BatchSandbox gets one without waiting.
    Pool,
    /// The files of a BatchSandbox's pod, saved as container images.
    SandboxSnapshot,
    /// A list of jobs, each of which runs as a Job.
    RadixBatch,
    /// A set of pods that can be updated in place.
    CollaSet,
    /// A request to replace or restart some pods of CollaSets once.
    OperationJob,
    /// Additions, such as sidecars, to the pods of CollaSets.
    PodDecoration,
    /// Rules that a pod must pass before it is taken out of service or put back.
    PodTransitionRule,
    /// Pods that are started in advance, so that a CNClaim gets one without waiting.
    CNPool,
    /// A number of identical CNClaims.
    CNClaimSet,
    /// A request for the exclusive use of one pod that is already running.
    CNClaim,
    Job,
    Pod,
    ConfigMap,
    ControllerRevision,
    CustomResourceDefinition,
    Deployment,
    Event,
    Lease,
    LocalSubjectAccessReview,
    MutatingWebhookConfiguration,
    PersistentVolumeClaim,
    ResourceContext,
    ResourceQuota,
    StatefulSet,
    SubjectAccessReview,
    ValidatingWebhookConfiguration,
}

impl Kind {
    /// Drover's kinds that have a status.
    pub(crate) const CUSTOM: [Self; 11] = [
        Self::BatchSandbox,
        Self::Pool,
        Self::SandboxSnapshot,
        Self::RadixBatch,
        Self::CollaSet,
        Self::OperationJob,
        Self::PodDecoration,
        Self::PodTransitionRule,
        Self::CNPool,
        Self::CNClaimSet,
        Self::CNClaim,
    ];

    /// The kinds that run jobs or tasks.
    pub(crate) const RUNNERS: &[Self] = &[Self::BatchSandbox, Self::RadixBatch];

    /// The kinds that can be paused or restarted, and that have logs.
    pub(crate) const WORKLOADS: &[Self] = &[Self::BatchSandbox, Self::CollaSet, Self::RadixBatch];

    /// Joins the names of `kinds` for a message.
    pub(crate) fn any_of(kinds: &[Self]) -> String {
        Vec::from_iter(kinds.iter().map(|kind| format!("a {kind}"))).join(" or ")
    }

    /// Finds one of `kinds` by the same names as kubectl: the singular, plural or short name in any case,
    /// with or without the group.
    pub(crate) fn among(kinds: &[Self], text: &str) -> Option<Self> {
        let lower = text.to_lowercase();
        let (name, suffix) = lower.split_once('.').unwrap_or((&lower, ""));
        kinds.iter().copied().find(|kind| {
            let ApiResource {
                group,
                version,
                plural,
                ..
            } = kind.resource();
            (name == kind.singular() || name == plural || kind.short_names().contains(&name))
                && ["", &group, &format!("{version}.{group}")].contains(&suffix)
        })
    }

    /// Returns the kind's API resource and its short names.
    fn discovery(self) -> (ApiResource, &'static [&'static str]) {
        fn custom<K: CustomResourceExt>() -> (ApiResource, &'static [&'static str]) {
            (K::api_resource(), K::shortnames())
        }
        fn built_in<K: Resource<DynamicType = ()>>() -> (ApiResource, &'static [&'static str]) {
            (ApiResource::erase::<K>(&()), &[])
        }
        match self {
            Self::BatchSandbox => custom::<BatchSandbox>(),
            Self::Pool => custom::<Pool>(),
            Self::SandboxSnapshot => custom::<SandboxSnapshot>(),
            Self::RadixBatch => custom::<RadixBatch>(),
            Self::CollaSet => custom::<CollaSet>(),
            Self::PodDecoration => custom::<PodDecoration>(),
            Self::PodTransitionRule => custom::<PodTransitionRule>(),
            Self::CNPool => custom::<CNPool>(),
            Self::CNClaimSet => custom::<CNClaimSet>(),
            Self::CNClaim => custom::<CNClaim>(),
            Self::OperationJob => custom::<OperationJob>(),
            Self::ResourceContext => custom::<ResourceContext>(),
            Self::ControllerRevision => built_in::<ControllerRevision>(),
            Self::Deployment => (ApiResource::erase::<Deployment>(&()), &["deploy"]),
            Self::StatefulSet => (ApiResource::erase::<StatefulSet>(&()), &["sts"]),
            Self::PersistentVolumeClaim => built_in::<PersistentVolumeClaim>(),
            Self::Job => built_in::<Job>(),
            Self::ConfigMap => built_in::<ConfigMap>(),
            Self::Pod => built_in::<Pod>(),
            Self::CustomResourceDefinition => built_in::<CustomResourceDefinition>(),
            Self::Event => built_in::<Event>(),
            Self::Lease => built_in::<Lease>(),
            Self::LocalSubjectAccessReview => built_in::<LocalSubjectAccessReview>(),
            Self::MutatingWebhookConfiguration => built_in::<MutatingWebhookConfiguration>(),
            Self::ResourceQuota => built_in::<ResourceQuota>(),
            Self::SubjectAccessReview => built_in::<SubjectAccessReview>(),
            Self::ValidatingWebhookConfiguration => built_in::<ValidatingWebhookConfiguration>(),
        }
    }

    pub(crate) fn resource(self) -> ApiResource {
        self.discovery().0
    }

    fn short_names(self) -> &'static [&'static str] {
        self.discovery().1
    }

    pub(crate) fn singular(self) -> String {
        self.resource().kind.to_lowercase()
    }

    pub(crate) fn plural(self) -> String {
        self.resource().plural
    }

    /// Returns the name of the kind's CRD.
    pub(crate) fn crd(self) -> String {
        format!("{}.{}", self.plural(), self.resource().group)
    }

    /// Returns the kinds that the descendants of an object of this kind can have.
    pub(crate) fn descendant_kinds(self) -> &'static [Self] {
        match self {
            Self::BatchSandbox => &[Self::Pool, Self::SandboxSnapshot, Self::Job, Self::Pod],
            Self::SandboxSnapshot | Self::RadixBatch => &[Self::Job, Self::Pod],
            Self::CNClaimSet => &[Self::CNClaim, Self::CNPool, Self::Pod],
            Self::CNClaim => &[Self::CNPool, Self::Pod],
            Self::Pool | Self::CNPool | Self::CollaSet | Self::PodDecoration | Self::Job => {
                &[Self::Pod]
            }
            _ => &[],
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

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::among(&Self::CUSTOM, text).ok_or_else(|| Error::UnknownKind(text.to_owned()))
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
            .flat_map(|directory| fs::read_dir(directory.unwrap().path()).unwrap())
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
            assert_eq!(
                names["shortNames"][0].as_str(),
                kind.short_names().first().copied()
            );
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
        assert_eq!(found, Kind::CUSTOM);
    }

    #[test]
    fn a_kind_with_the_same_name_in_another_group_is_unknown() {
        assert!(
            "pools.v1alpha1.sandbox.opensandbox.io"
                .parse::<Kind>()
                .is_ok()
        );
        assert!("pools.example.com".parse::<Kind>().is_err());
    }
}
