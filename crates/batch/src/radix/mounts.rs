//! A component's volumes. Radix provisions the objects behind them, and a job waits until they all exist.

use drover_core::{meta::MetaExt, names::LABEL_LIMIT};
use drover_runtime::names;
use serde_json::{Value, json};

use super::{
    deployment::{Component, KeyVault, RadixDeployment, VolumeMount},
    resources::{DEPLOYMENT, PVC, SECRET_PROVIDER_CLASS, of_component},
};
use crate::{
    inputs::{Blocked, InputObject, Inputs, Query},
    reasons,
};

/// The name of an environment variable, and its item in `env`.
pub(super) type Variable = (String, Value);

/// A variable that comes from the key `name` of `object`. `kind` is `secretKeyRef` or `configMapKeyRef`.
pub(super) fn reference(name: &str, kind: &str, object: &str) -> Variable {
    (
        name.into(),
        json!({"name": name, "valueFrom": {kind: {"name": object, "key": name}}}),
    )
}

#[derive(Default)]
pub(super) struct Mounts {
    pub(super) volumes: Vec<Value>,
    pub(super) mounts: Vec<Value>,
    /// The environment variables that come from key vaults.
    pub(super) variables: Vec<Variable>,
}

fn volume_name(name: &str) -> String {
    if name.len() <= LABEL_LIMIT {
        name.to_owned()
    } else {
        names::join(name, &names::suffix([name]))
    }
}

impl Mounts {
    pub(super) fn of(
        deployment: &RadixDeployment,
        component: &Component,
        inputs: &Inputs<'_>,
    ) -> Result<Self, Blocked> {
        let mut all = Self::default();
        for mount in &component.volume_mounts {
            let (name, mut volume) = volume(component, mount, inputs)?;
            volume["name"] = json!(volume_name(&name));
            all.mounts
                .push(json!({"name": volume["name"], "mountPath": mount.path}));
            all.volumes.push(volume);
        }
        for vault in &component.secret_refs.azure_key_vaults {
            let is_match = |class: &&InputObject| {
                class.label("radix-deployment") == Some(deployment.name())
                    && class
                        .label("radix-secret-ref-name")
                        .is_some_and(|name| name.eq_ignore_ascii_case(&vault.name))
                    && class.spec["provider"] == "azure"
            };
            let class = inputs
                .get(of_component(SECRET_PROVIDER_CLASS, component))?
                .iter()
                .find(is_match);
            let missing = || {
                format!(
                    "no SecretProviderClass of this deployment and component is labelled for the key vault {:?}",
                    vault.name
                )
            };
            all.add_vault(
                component,
                vault,
                class.ok_or_else(|| {
                    Blocked::waiting(reasons::SECRET_PROVIDER_CLASS_NOT_FOUND, missing())
                })?,
            )?;
        }
        Ok(all)
    }

    fn add_vault(
        &mut self,
        component: &Component,
        vault: &KeyVault,
        class: &InputObject,
    ) -> Result<(), Blocked> {
        let objects = class.spec["secretObjects"]
            .as_array()
            .map_or(&[][..], Vec::as_slice);
        let mut source = json!({"driver": "secrets-store.csi.k8s.io", "readOnly": true, "volumeAttributes": {"secretProviderClass": class.name()}});
        if !vault.use_azure_identity {
            source["nodePublishSecretRef"] = json!({"name": format!("{}-{}-csiazkvcreds", component.name, vault.name).to_lowercase()});
        }
        let mut names: Vec<_> = objects
            .iter()
            .filter_map(|object| object["secretName"].as_str())
            .map(volume_name)
            .collect();
        names.extend(names.is_empty().then(|| volume_name(class.name())));
        // Each volume holds all of the class's files, and a path can be mounted only once.
        let path = if vault.path.is_empty() {
            format!("/mnt/azure-key-vault/{}", vault.name)
        } else {
            vault.path.clone()
        };
        self.mounts
            .push(json!({"name": names[0], "mountPath": path, "readOnly": true}));
        self.volumes.extend(
            names
                .iter()
                .map(|name| json!({"name": name, "csi": source})),
        );

        for item in vault.items.iter().filter(|item| !item.env_var.is_empty()) {
            let type_ = if item.k8s_secret_type == "tls" {
                "kubernetes.io/tls"
            } else {
                "Opaque"
            };
            let secret = objects
                .iter()
                .find(|object| object["type"] == type_)
                .and_then(|object| object["secretName"].as_str());
            let missing = || {
                format!(
                    "SecretProviderClass {} has no Secret of type {type_} for the variable {:?}",
                    class.name(),
                    item.env_var
                )
            };
            self.variables.push(reference(
                &item.env_var,
                "secretKeyRef",
                secret.ok_or_else(|| Blocked::waiting(reasons::SECRET_NOT_FOUND, missing()))?,
            ));
        }
        Ok(())
    }
}

/// The name and the source of the volume for `mount`.
fn volume(
    component: &Component,
    mount: &VolumeMount,
    inputs: &Inputs<'_>,
) -> Result<(String, Value), Blocked> {
    let (driver, storage) = match (&*mount.type_, &mount.blob_fuse2, &mount.empty_dir) {
        ("azure-blob", ..) => ("csi-az-blob", &mount.storage),
        (_, Some(blob), _) => ("csi-blobfuse2-fuse2", &blob.container),
        (_, _, Some(empty)) => {
            return Ok((
                format!("radix-vm-{}", mount.name),
                json!({"emptyDir": {"sizeLimit": empty["sizeLimit"]}}),
            ));
        }
        _ => {
            return Err(Blocked::waiting(
                reasons::UNKNOWN_VOLUME_MOUNT,
                format!(
                    "the component's volume mount {:?} is of an unknown kind",
                    mount.name
                ),
            ));
        }
    };
    let name = format!("{driver}-{}-{}-{storage}", component.name, mount.name);
    Ok((
        name,
        json!({"persistentVolumeClaim": {"claimName": pvc_name(component, mount, inputs)?}}),
    ))
}

/// The name of the PVC for `mount`. Radix replaces a PVC when its settings change, so there may be several.
/// The component's auxiliary Deployment mounts the current one.
fn pvc_name<'a>(
    component: &Component,
    mount: &VolumeMount,
    inputs: &Inputs<'a>,
) -> Result<&'a str, Blocked> {
    let is_match = |pvc: &&InputObject| {
        pvc.label("radix-volume-mount-name") == Some(&mount.name)
            && pvc.metadata.deletion_timestamp.is_none()
    };
    let pvcs: Vec<_> = inputs
        .get(of_component(PVC, component))?
        .iter()
        .filter(is_match)
        .collect();
    let auxiliary = if pvcs.len() > 1 {
        inputs.get(Query::Get(DEPLOYMENT, format!("{}-aux", component.name)))?
    } else {
        &[]
    };
    let volumes = auxiliary
        .first()
        .and_then(|deployment| deployment.spec["template"]["spec"]["volumes"].as_array());
    let is_in_use = |pvc: &InputObject| {
        volumes
            .into_iter()
            .flatten()
            .any(|volume| volume["persistentVolumeClaim"]["claimName"] == pvc.name())
    };
    let best = pvcs
        .into_iter()
        .max_by_key(|pvc| (is_in_use(pvc), &pvc.metadata.creation_timestamp));
    let missing = || {
        format!(
            "no PersistentVolumeClaim has the labels radix-component={} and radix-volume-mount-name={}",
            component.name, mount.name
        )
    };
    best.map(InputObject::name)
        .ok_or_else(|| Blocked::waiting(reasons::CLAIM_NOT_FOUND, missing()))
}
