//! A plain kube-rs controller that uses `drover-core` for its status. Its custom resource, a
//! Monitor, names a Deployment. The Monitor is `Ready` if the Deployment is healthy, `Stalled` if
//! it is degraded, and `Reconciling` otherwise.
//!
//! ```sh
//! cargo run --example monitor -- crd | kubectl apply -f -
//! cargo run --example monitor
//! ```

use std::{sync::Arc, time::Duration};

use drover_core::{
    conditions::{Cause, Condition, Editor, Readiness},
    health::{self, Code},
    status::StatusWriter,
};
use futures::StreamExt;
use k8s_openapi::api::apps::v1::Deployment;
use kube::{
    Api, Client, CustomResource, CustomResourceExt, ResourceExt,
    runtime::{Controller, controller::Action, reflector::ObjectRef, watcher},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, Serialize)]
#[kube(
    group = "example.com",
    version = "v1",
    kind = "Monitor",
    namespaced,
    status = "MonitorStatus"
)]
struct MonitorSpec {
    deployment: String,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct MonitorStatus {
    observed_generation: Option<i64>,
    conditions: Vec<Condition>,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Read(#[from] kube::Error),
    #[error(transparent)]
    Write(#[from] drover_core::status::Error),
}

async fn reconcile(
    monitor: Arc<Monitor>,
    context: Arc<(Client, StatusWriter)>,
) -> Result<Action, Error> {
    let (client, writer) = &*context;
    let namespace = monitor.namespace().unwrap_or_default();
    let deployment = Api::<Deployment>::namespaced(client.clone(), &namespace)
        .get_opt(&monitor.spec.deployment)
        .await?;
    let readiness = match deployment.and_then(|deployment| health::assess(&json!(deployment))) {
        None => Readiness::working("NotFound", "there is no such Deployment"),
        Some(health) => {
            let cause = Cause::new(format!("{:?}", health.status), health.message);
            match health.status {
                Code::Healthy => Readiness::Done(cause),
                Code::Degraded => Readiness::Stalled(cause),
                _ => Readiness::Working(cause),
            }
        }
    };

    // After a conflict, the writer calls `edit` again with the fresh object. An unchanged status is
    // not written.
    let generation = monitor.metadata.generation;
    let edit = |fresh: &Monitor| {
        let mut status = MonitorStatus {
            observed_generation: generation,
            ..fresh.status.clone().unwrap_or_default()
        };
        Editor::standard(&mut status.conditions, generation, jiff::Timestamp::now())
            .readiness(&readiness);
        // The status would be wrong for a newer spec, which gets a reconcile of its own.
        (fresh.metadata.generation == generation).then_some(status)
    };
    writer
        .update(
            &Api::namespaced(client.clone(), &namespace),
            &*monitor,
            edit,
        )
        .await?;
    Ok(Action::await_change())
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    if std::env::args().nth(1).as_deref() == Some("crd") {
        println!("{}", json!(Monitor::crd()));
        return Ok(());
    }
    let client = Client::try_default().await?;
    let controller = Controller::new(
        Api::<Monitor>::all(client.clone()),
        watcher::Config::default(),
    );
    let monitors = controller.store();
    let monitors_of_deployment = move |deployment: Deployment| {
        let refers_to_deployment = move |monitor: &Arc<Monitor>| {
            monitor.namespace() == deployment.namespace()
                && monitor.spec.deployment == deployment.name_any()
        };
        monitors
            .state()
            .into_iter()
            .filter(refers_to_deployment)
            .map(|monitor| ObjectRef::from_obj(&*monitor))
    };
    controller
        .watches(
            Api::<Deployment>::all(client.clone()),
            watcher::Config::default(),
            monitors_of_deployment,
        )
        .run(
            reconcile,
            |_, _, _| Action::requeue(Duration::from_secs(5)),
            Arc::new((client, StatusWriter::default())),
        )
        .for_each(async |result| {
            if let Err(error) = result {
                eprintln!("{error:?}");
            }
        })
        .await;
    Ok(())
}
