//! The kinds that the tests use: Kubernetes' own, and then those of OpenSandbox, Radix, KusionStack
//! and MatrixOne, whose APIs Drover's controllers serve.

#![expect(missing_docs, reason = "each constant is the kind that it names")]

use kube::api::ApiResource;

/// A kind and where the API serves it.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Kind {
    pub api_version: &'static str,
    pub name: &'static str,
    pub plural: &'static str,
}

const fn kind(api_version: &'static str, name: &'static str, plural: &'static str) -> Kind {
    Kind {
        api_version,
        name,
        plural,
    }
}

pub const POD: Kind = kind("v1", "Pod", "pods");
pub const NAMESPACES: Kind = kind("v1", "Namespace", "namespaces");
pub const LIMIT_RANGE: Kind = kind("v1", "LimitRange", "limitranges");
pub const EVENT: Kind = kind("v1", "Event", "events");
pub const CONFIG_MAP: Kind = kind("v1", "ConfigMap", "configmaps");
pub const SECRET: Kind = kind("v1", "Secret", "secrets");
pub const SERVICE: Kind = kind("v1", "Service", "services");
pub const QUOTA: Kind = kind("v1", "ResourceQuota", "resourcequotas");
pub const SERVICE_ACCOUNT: Kind = kind("v1", "ServiceAccount", "serviceaccounts");
pub const JOB: Kind = kind("batch/v1", "Job", "jobs");
pub const REVISION: Kind = kind("apps/v1", "ControllerRevision", "controllerrevisions");
pub const DEPLOYMENT: Kind = kind("apps/v1", "Deployment", "deployments");
pub const REPLICA_SET: Kind = kind("apps/v1", "ReplicaSet", "replicasets");
pub const PVC: Kind = kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims");
pub const PERSISTENT_VOLUME: Kind = kind("v1", "PersistentVolume", "persistentvolumes");
pub const STORAGE_CLASS: Kind = kind("storage.k8s.io/v1", "StorageClass", "storageclasses");
pub const NODE: Kind = kind("v1", "Node", "nodes");
pub const NETWORK_POLICY: Kind = kind("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies");
const ADMISSION: &str = "admissionregistration.k8s.io/v1";
pub const ADMISSION_POLICY: Kind = kind(
    ADMISSION,
    "ValidatingAdmissionPolicy",
    "validatingadmissionpolicies",
);
pub const ADMISSION_POLICY_BINDING: Kind = kind(
    ADMISSION,
    "ValidatingAdmissionPolicyBinding",
    "validatingadmissionpolicybindings",
);
pub const MUTATING_WEBHOOK: Kind = kind(
    ADMISSION,
    "MutatingWebhookConfiguration",
    "mutatingwebhookconfigurations",
);
pub const DISRUPTION_BUDGET: Kind =
    kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets");
const FLOW_CONTROL: &str = "flowcontrol.apiserver.k8s.io/v1";
pub const FLOW_SCHEMA: Kind = kind(FLOW_CONTROL, "FlowSchema", "flowschemas");
pub const PRIORITY_LEVEL: Kind = kind(
    FLOW_CONTROL,
    "PriorityLevelConfiguration",
    "prioritylevelconfigurations",
);
pub const ENDPOINT_SLICE: Kind = kind("discovery.k8s.io/v1", "EndpointSlice", "endpointslices");
pub const LEASE: Kind = kind("coordination.k8s.io/v1", "Lease", "leases");
pub const CRD: Kind = kind(
    "apiextensions.k8s.io/v1",
    "CustomResourceDefinition",
    "customresourcedefinitions",
);
pub const SANDBOX: Kind = kind(
    "sandbox.opensandbox.io/v1alpha1",
    "BatchSandbox",
    "batchsandboxes",
);
pub const POOL: Kind = kind("sandbox.opensandbox.io/v1alpha1", "Pool", "pools");
pub const SNAPSHOT: Kind = kind(
    "sandbox.opensandbox.io/v1alpha1",
    "SandboxSnapshot",
    "sandboxsnapshots",
);
pub const BATCH: Kind = kind("radix.equinor.com/v1", "RadixBatch", "radixbatches");
pub const RADIX_DEPLOYMENT: Kind = kind(
    "radix.equinor.com/v1",
    "RadixDeployment",
    "radixdeployments",
);
pub const COLLASET: Kind = kind("apps.kusionstack.io/v1alpha1", "CollaSet", "collasets");
pub const RESOURCE_CONTEXT: Kind = kind(
    "apps.kusionstack.io/v1alpha1",
    "ResourceContext",
    "resourcecontexts",
);
pub const OPERATION_JOB: Kind = kind(
    "apps.kusionstack.io/v1alpha1",
    "OperationJob",
    "operationjobs",
);
pub const STATEFUL_SET: Kind = kind("apps/v1", "StatefulSet", "statefulsets");
pub const DECORATION: Kind = kind(
    "apps.kusionstack.io/v1alpha1",
    "PodDecoration",
    "poddecorations",
);
pub const TRANSITION_RULE: Kind = kind(
    "apps.kusionstack.io/v1alpha1",
    "PodTransitionRule",
    "podtransitionrules",
);
pub const CLAIM_SET: Kind = kind("core.matrixorigin.io/v1alpha1", "CNClaimSet", "cnclaimsets");
pub const CLAIM_POOL: Kind = kind("core.matrixorigin.io/v1alpha1", "CNPool", "cnpools");
pub const CLAIM: Kind = kind("core.matrixorigin.io/v1alpha1", "CNClaim", "cnclaims");

impl Kind {
    pub fn resource(self) -> ApiResource {
        let (group, version) = self
            .api_version
            .split_once('/')
            .unwrap_or(("", self.api_version));
        ApiResource {
            group: group.into(),
            version: version.into(),
            api_version: self.api_version.into(),
            kind: self.name.into(),
            plural: self.plural.into(),
        }
    }
}
