//! Builds the volumes of a component's pods.
//!
//! A *component* is a job definition in a RadixDeployment of the Radix application platform. Radix creates the
//! PVCs and SecretProviderClasses behind the volumes, and a job waits until they all exist.

use drover_core::{meta::MetaExt, names::LABEL_LIMIT};
use drover_runtime::{json::items, names};
use serde_json::{Value, json};

use super::{
    deployment::{Component, KeyVault, KeyVaultItem, RadixDeployment, VolumeMount},
    resources::{DEPLOYMENT, PVC, SECRET_PROVIDER_CLASS, of_component},
};
use crate::{
    inputs::{Blocked, InputObject, Inputs, Query},
    reasons::{
        PVC_NOT_FOUND, SECRET_NOT_FOUND, SECRET_PROVIDER_CLASS_NOT_FOUND, UNKNOWN_VOLUME_MOUNT,
    },
};

/// The name of an environment variable, and its item in `env`.
pub(super) type Variable = (String, Value);

/// A variable that comes from the key `name` of `object`. `kind` is `secretKeyRef` or `configMapKeyRef`.
pub(super) fn variable_from(name: &str, kind: &str, object: &str) -> Variable {
    let source = json!({kind: {"name": object, "key": name}});
    (name.into(), json!({"name": name, "valueFrom": source}))
}

/// The `volumes` of a pod, and the `volumeMounts` of its container.
#[derive(Default)]
pub(super) struct Mounts {
    pub(super) volumes: Vec<Value>,
    pub(super) mounts: Vec<Value>,
    /// The environment variables that come from Azure key vaults.
    pub(super) variables: Vec<Variable>,
}

/// Shortens `name` with a hash if it is too long for a volume.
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
            let mount = json!({"name": volume["name"], "mountPath": mount.path});
            all.mounts.push(mount);
            all.volumes.push(volume);
        }
        for vault in &component.secret_refs.azure_key_vaults {
            let is_match = |class: &&InputObject| {
                let vault_name = class.label("radix-secret-ref-name");
                class.label("radix-deployment") == Some(deployment.name())
                    && vault_name.is_some_and(|name| name.eq_ignore_ascii_case(&vault.name))
                    && class.spec["provider"] == "azure"
            };
            let classes = inputs.get(of_component(SECRET_PROVIDER_CLASS, component))?;
            let Some(class) = classes.iter().find(is_match) else {
                let message = format!(
                    "no SecretProviderClass of this deployment and component is labelled for the key vault {:?}",
                    vault.name
                );
                return Err(Blocked::waiting(SECRET_PROVIDER_CLASS_NOT_FOUND, message));
            };
            all.mount_vault(component, vault, class);
            for item in vault.items.iter().filter(|item| !item.env_var.is_empty()) {
                all.variables.push(vault_variable(item, class)?);
            }
        }
        Ok(all)
    }

    /// Mounts `vault` through the Secrets Store CSI driver. `class` is its SecretProviderClass.
    fn mount_vault(&mut self, component: &Component, vault: &KeyVault, class: &InputObject) {
        let mut source = json!({"driver": "secrets-store.csi.k8s.io", "readOnly": true});
        source["volumeAttributes"] = json!({"secretProviderClass": class.name()});
        if !vault.use_azure_identity {
            let credentials = format!("{}-{}-csiazkvcreds", component.name, vault.name);
            source["nodePublishSecretRef"] = json!({"name": credentials.to_lowercase()});
        }
        let secrets =
            items(&class.spec["secretObjects"]).filter_map(|secret| secret["secretName"].as_str());
        let mut names: Vec<_> = secrets.map(volume_name).collect();
        if names.is_empty() {
            names.push(volume_name(class.name()));
        }
        let path = match &*vault.path {
            "" => &format!("/mnt/azure-key-vault/{}", vault.name),
            path => path,
        };
        // Each volume holds all of the class's files, and a path can be mounted only once.
        let mount = json!({"name": names[0], "mountPath": path, "readOnly": true});
        self.mounts.push(mount);
        for name in names {
            self.volumes.push(json!({"name": name, "csi": source}));
        }
    }
}

/// The variable for `item`, from the Secret into which the CSI driver copies the items of `class`.
fn vault_variable(item: &KeyVaultItem, class: &InputObject) -> Result<Variable, Blocked> {
    let type_ = match &*item.k8s_secret_type {
        "tls" => "kubernetes.io/tls",
        _ => "Opaque",
    };
    let secret = items(&class.spec["secretObjects"]).find(|secret| secret["type"] == type_);
    let Some(secret) = secret.and_then(|secret| secret["secretName"].as_str()) else {
        let (class, name) = (class.name(), &item.env_var);
        let message = format!(
            "SecretProviderClass {class} has no Secret of type {type_} for the variable {name:?}"
        );
        return Err(Blocked::waiting(SECRET_NOT_FOUND, message));
    };
    Ok(variable_from(&item.env_var, "secretKeyRef", secret))
}

/// The name and the source of the volume for `mount`.
fn volume(
    component: &Component,
    mount: &VolumeMount,
    inputs: &Inputs<'_>,
) -> Result<(String, Value), Blocked> {
    let name = &mount.name;
    let (driver, storage) = match (&*mount.type_, &mount.blob_fuse2, &mount.empty_dir) {
        ("azure-blob", ..) => ("csi-az-blob", &mount.storage),
        (_, Some(blob), _) => ("csi-blobfuse2-fuse2", &blob.container),
        (_, _, Some(empty_dir)) => {
            let source = json!({"emptyDir": {"sizeLimit": empty_dir["sizeLimit"]}});
            return Ok((format!("radix-vm-{name}"), source));
        }
        _ => {
            let message = format!("the component's volume mount {name:?} is of an unknown kind");
            return Err(Blocked::waiting(UNKNOWN_VOLUME_MOUNT, message));
        }
    };
    let pvc = pvc_name(component, name, inputs)?;
    let volume_name = format!("{driver}-{}-{name}-{storage}", component.name);
    Ok((
        volume_name,
        json!({"persistentVolumeClaim": {"claimName": pvc}}),
    ))
}

/// The name of the PVC for the volume mount called `mount`. Radix replaces a PVC when its settings change, so
/// there may be several. Radix's Deployment `<component>-aux` mounts the current one.
fn pvc_name(component: &Component, mount: &str, inputs: &Inputs<'_>) -> Result<String, Blocked> {
    let is_match = |pvc: &&InputObject| {
        pvc.label("radix-volume-mount-name") == Some(mount)
            && pvc.metadata.deletion_timestamp.is_none()
    };
    let pvcs = inputs.get(of_component(PVC, component))?;
    let pvcs: Vec<_> = pvcs.iter().filter(is_match).collect();
    let name = &component.name;
    let mut volumes = &Value::Null;
    if pvcs.len() > 1
        && let [deployment] = inputs.get(Query::Get(DEPLOYMENT, format!("{name}-aux")))?
    {
        volumes = &deployment.spec["template"]["spec"]["volumes"];
    }
    let is_in_use = |pvc: &InputObject| {
        items(volumes).any(|volume| volume["persistentVolumeClaim"]["claimName"] == pvc.name())
    };
    let best = pvcs
        .into_iter()
        .max_by_key(|pvc| (is_in_use(pvc), &pvc.metadata.creation_timestamp));
    best.map(|pvc| pvc.name().to_owned()).ok_or_else(|| {
        let labels = format!("radix-component={name} and radix-volume-mount-name={mount}");
        let message = format!("no PersistentVolumeClaim has the labels {labels}");
        Blocked::waiting(PVC_NOT_FOUND, message)
    })
}
