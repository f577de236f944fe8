//! Reads and applies YAML manifests.

use std::{fs, path::Path, pin::pin};

use anyhow::{Context, Result};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    Api, Client,
    api::{DynamicObject, GroupVersionKind, Patch, PatchParams, TypeMeta},
    discovery::{ApiCapabilities, ApiResource, Scope},
    runtime::wait::{await_condition, conditions::is_crd_established},
};
use serde_json::Value;

use crate::{Binary, Json, Objects, TIMEOUT, kinds::RADIX_DEPLOYMENT, root};

const MANAGER: &str = "drover-e2e";

/// Returns the documents of a YAML file, or of all files in a directory.
pub fn read(path: &Path) -> Result<Vec<Value>> {
    if !path.is_dir() {
        let text =
            fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        return parse(&text).with_context(|| format!("cannot parse {}", path.display()));
    }
    let mut files = fs::read_dir(path)?
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<_>>>()?;
    files.sort();
    Ok(files
        .iter()
        .map(|file| read(file))
        .collect::<Result<Vec<_>>>()?
        .concat())
}

/// Returns the documents of a YAML text.
pub fn parse(text: &str) -> Result<Vec<Value>> {
    // As in kubectl, the last of two equal keys wins.
    let options =
        serde_saphyr::options! { duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins };
    Ok(serde_saphyr::from_multiple_with_options(text, options)?)
}

/// Returns the objects of a controller's example.
pub fn example(binary: Binary) -> Result<Vec<Value>> {
    read(&root().join(format!("examples/{}.yaml", binary.short_name())))
}

/// Installs the CRDs under `path`, and waits until they are served. A field that another field
/// manager has set differently is a conflict, so CRDs that a user has installed are never
/// overwritten.
pub async fn install_crds(client: &Client, path: &Path) -> Result<()> {
    let api = Api::<CustomResourceDefinition>::all(client.clone());
    let crds = read(path)?;
    for crd in &crds {
        let applied = api
            .patch(crd.name(), &PatchParams::apply(MANAGER), &Patch::Apply(crd))
            .await;
        applied.with_context(|| format!("cannot install the CRD {}", crd.name()))?;
    }
    for crd in &crds {
        let established = pin!(await_condition(
            api.clone(),
            crd.name(),
            is_crd_established()
        ));
        tokio::time::timeout(TIMEOUT, established)
            .await
            .with_context(|| format!("{} is not served", crd.name()))??;
    }
    Ok(())
}

/// Takes all CEL rules out of a CRD, so that a test can store what the rules would refuse.
pub fn remove_cel_rules(schema: &mut Value) {
    match schema {
        Value::Object(fields) => {
            fields.remove("x-kubernetes-validations");
            fields.values_mut().for_each(remove_cel_rules);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_cel_rules),
        _ => {}
    }
}

/// Installs Drover's CRDs. If the cluster lacks the kind RadixDeployment, which Radix's operator
/// would install, also installs a schemaless CRD for that kind.
pub async fn install_all_crds(client: &Client) -> Result<()> {
    install_crds(client, &root().join("crds")).await?;
    if Objects::new(client.clone(), "default", RADIX_DEPLOYMENT)
        .all()
        .await
        .is_err()
    {
        install_crds(client, &root().join("e2e/fixtures/radixdeployments.yaml")).await?;
    }
    Ok(())
}

/// Applies an object of any namespaced kind in `namespace`. An unknown field is an error.
pub async fn apply(client: &Client, namespace: &str, mut object: Value) -> Result<Value> {
    let (resource, _) = discover(client, &object).await?;
    object["metadata"]["namespace"] = namespace.into();
    let api = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource);
    let applied = api
        .patch(
            object.name(),
            &PatchParams::apply(MANAGER).validation_strict(),
            &Patch::Apply(&object),
        )
        .await;
    Ok(serde_json::to_value(applied?)?)
}

/// Checks that the API server would accept `object`, in `namespace` if its kind has one.
pub async fn dry_run(client: &Client, namespace: &str, object: &Value) -> Result<()> {
    let (resource, capabilities) = discover(client, object).await?;
    let api: Api<DynamicObject> = match capabilities.scope {
        Scope::Cluster => Api::all_with(client.clone(), &resource),
        Scope::Namespaced => Api::namespaced_with(client.clone(), namespace, &resource),
    };
    let params = PatchParams::apply(MANAGER)
        .validation_strict()
        .force()
        .dry_run();
    api.patch(object.name(), &params, &Patch::Apply(object))
        .await?;
    Ok(())
}

async fn discover(client: &Client, object: &Value) -> Result<(ApiResource, ApiCapabilities)> {
    let kind = GroupVersionKind::try_from(serde_json::from_value::<TypeMeta>(object.clone())?)?;
    // Discovery lags behind a new CRD.
    let discover = || async { Ok(kube::discovery::pinned_kind(client, &kind).await.ok()) };
    crate::poll(&format!("the API to list {}", kind.kind), discover).await
}
