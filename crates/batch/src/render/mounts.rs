//! A component's volumes. Radix provisions what is behind them; a job waits until all of that is there.

use drover_core::names::LABEL_LIMIT;
use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::names;
use serde_json::{Value, json};

use super::component::{Variable, reference};
use crate::{
    deployment::{Component, KeyVault, RadixDeployment, VolumeMount},
    inputs::{Found, Hold, Inputs, Kind, Query},
};

#[derive(Default)]
pub(super) struct Mounts {
    pub(super) volumes: Vec<Value>,
    pub(super) mounts: Vec<Value>,
    /// Those that come from key vaults.
    pub(super) variables: Vec<Variable>,
}

fn wait(reason: &str, message: String) -> Hold {
    Hold::Waiting(Cause::new(reason, message))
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
        inputs: &Inputs,
    ) -> Result<Self, Hold> {
        let mut all = Self::default();
        for mount in &component.volume_mounts {
            let (name, mut volume) = volume(component, mount, inputs)?;
            volume["name"] = json!(volume_name(&name));
            all.mounts
                .push(json!({"name": volume["name"], "mountPath": mount.path}));
            all.volumes.push(volume);
        }
        for vault in &component.secret_refs.azure_key_vaults {
            let is_its = |class: &&Found| {
                class.label("radix-deployment") == Some(deployment.name())
                    && class
                        .label("radix-secret-ref-name")
                        .is_some_and(|name| name.eq_ignore_ascii_case(&vault.name))
                    && class.spec["provider"] == "azure"
            };
            let class = inputs
                .get(Query::OfComponent(
                    Kind::SecretProviderClass,
                    component.name.clone(),
                ))?
                .iter()
                .find(is_its);
            let missing = || {
                format!(
                    "no SecretProviderClass of this deployment and component is labelled for the key vault {:?}",
                    vault.name
                )
            };
            all.add_vault(
                component,
                vault,
                class.ok_or_else(|| wait("SecretProviderClassNotFound", missing()))?,
            )?;
        }
        Ok(all)
    }

    fn add_vault(
        &mut self,
        component: &Component,
        vault: &KeyVault,
        class: &Found,
    ) -> Result<(), Hold> {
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
                secret.ok_or_else(|| wait("SecretNotFound", missing()))?,
            ));
        }
        Ok(())
    }
}

/// The volume's name, and its source.
fn volume(
    component: &Component,
    mount: &VolumeMount,
    inputs: &Inputs,
) -> Result<(String, Value), Hold> {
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
            return Err(wait(
                "UnknownVolumeMount",
                format!(
                    "the component's volume mount {:?} is of no known kind",
                    mount.name
                ),
            ));
        }
    };
    let name = format!("{driver}-{}-{}-{storage}", component.name, mount.name);
    Ok((
        name,
        json!({"persistentVolumeClaim": {"claimName": claim(component, mount, inputs)?}}),
    ))
}

/// Radix replaces a claim when its settings change, and its auxiliary Deployment mounts the present one.
fn claim<'a>(
    component: &Component,
    mount: &VolumeMount,
    inputs: &'a Inputs,
) -> Result<&'a str, Hold> {
    let is_its = |claim: &&Found| {
        claim.label("radix-volume-mount-name") == Some(&mount.name)
            && claim.metadata.deletion_timestamp.is_none()
    };
    let claims: Vec<_> = inputs
        .get(Query::OfComponent(
            Kind::PersistentVolumeClaim,
            component.name.clone(),
        ))?
        .iter()
        .filter(is_its)
        .collect();
    let auxiliary = if claims.len() > 1 {
        inputs.get(Query::Named(
            Kind::Deployment,
            format!("{}-aux", component.name),
        ))?
    } else {
        &[]
    };
    let volumes = auxiliary
        .first()
        .and_then(|deployment| deployment.spec["template"]["spec"]["volumes"].as_array());
    let is_in_use = |claim: &Found| {
        volumes
            .into_iter()
            .flatten()
            .any(|volume| volume["persistentVolumeClaim"]["claimName"] == claim.name())
    };
    let best = claims
        .into_iter()
        .max_by_key(|claim| (is_in_use(claim), &claim.metadata.creation_timestamp));
    let missing = || {
        format!(
            "no PersistentVolumeClaim has the labels radix-component={} and radix-volume-mount-name={}",
            component.name, mount.name
        )
    };
    best.map(Found::name)
        .ok_or_else(|| wait("ClaimNotFound", missing()))
}
