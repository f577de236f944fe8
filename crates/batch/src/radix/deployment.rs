//! The fields of a RadixDeployment from which jobs are made.
//!
//! A RadixDeployment describes one version of an application on the Radix platform. Radix owns the kind, and
//! Drover only reads it.

use std::{borrow::Cow, collections::BTreeMap};

use drover_api::batch::{FailurePolicy, Node, Resources, Runtime};
use k8s_openapi::{NamespaceResourceScope, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct RadixDeployment {
    #[serde(deserialize_with = "drover_core::meta::slim")]
    pub(crate) metadata: ObjectMeta,
    pub(crate) spec: Spec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Spec {
    pub(crate) appname: String,
    pub(crate) environment: String,
    pub(crate) image_pull_secrets: Vec<Value>,
    pub(crate) jobs: Vec<Component>,
}

/// A job definition, which Radix calls a job component. It supplies the pod and the defaults of a batch's jobs.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Component {
    pub(crate) name: String,
    pub(crate) image: String,
    pub(crate) command: Vec<String>,
    pub(crate) args: Vec<String>,
    pub(crate) environment_variables: BTreeMap<String, String>,
    pub(crate) ports: Vec<Port>,
    pub(crate) resources: Resources,
    pub(crate) time_limit_seconds: Option<i64>,
    pub(crate) backoff_limit: Option<i32>,
    pub(crate) failure_policy: Option<FailurePolicy>,
    pub(crate) run_as_user: Option<i64>,
    pub(crate) read_only_file_system: Option<bool>,
    pub(crate) safe_to_restart: Option<bool>,
    pub(crate) runtime: Runtime,
    pub(crate) node: Node,
    pub(crate) identity: Identity,
    /// Where a job's input file is mounted.
    pub(crate) payload: Option<Payload>,
    pub(crate) secrets: Vec<String>,
    pub(crate) secret_refs: SecretRefs,
    pub(crate) volume_mounts: Vec<VolumeMount>,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Port {
    pub(crate) name: String,
    pub(crate) port: i32,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub(crate) struct Identity {
    pub(crate) azure: Option<IgnoredAny>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct SecretRefs {
    pub(crate) azure_key_vaults: Vec<KeyVault>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct KeyVault {
    pub(crate) name: String,
    pub(crate) path: String,
    pub(crate) use_azure_identity: bool,
    pub(crate) items: Vec<KeyVaultItem>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct KeyVaultItem {
    pub(crate) env_var: String,
    pub(crate) k8s_secret_type: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Payload {
    pub(crate) path: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct VolumeMount {
    pub(crate) name: String,
    pub(crate) path: String,
    pub(crate) empty_dir: Option<Value>,
    pub(crate) blob_fuse2: Option<BlobFuse2>,
    /// The name of the Azure blob container, if the mount uses the deprecated `type: azure-blob`.
    pub(crate) storage: String,
    #[serde(rename = "type")]
    pub(crate) type_: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct BlobFuse2 {
    pub(crate) container: String,
}

impl kube::Resource for RadixDeployment {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "RadixDeployment".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        "radix.equinor.com".into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "radixdeployments".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
