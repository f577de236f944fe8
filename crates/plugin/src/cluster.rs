//! The plugin's client for the API server.

use std::{fmt::Display, time::Duration};

use futures::{AsyncReadExt, Stream, TryStreamExt};
use http::{Request, header::CONTENT_TYPE};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client,
    api::{DeleteParams, DynamicObject, ListParams, LogParams, Patch, PatchParams, Preconditions},
    core::Status,
    runtime::{WatchStreamExt, watcher},
};
use serde_json::{Value, json};

use crate::{
    connection::{Connection, if_set},
    error::Error,
    kind::Kind,
    object::{Fields, Object},
    target::{self, Target},
};

const PAGE_SIZE: u32 = 500;
const FIELD_MANAGER: &str = "kubectl-drover";

#[derive(Clone)]
pub(crate) struct Cluster {
    client: Client,
    url: String,
    request_timeout: Duration,
    /// The namespace from `--namespace`, or else from the kubeconfig.
    pub(crate) namespace: String,
}

impl Cluster {
    pub(crate) fn connect(connection: &Connection) -> Result<Self, Error> {
        let mut config = connection.config().map_err(Error::Kubeconfig)?;
        let namespace = if_set(&connection.namespace).unwrap_or(config.default_namespace.clone());
        let namespace = target::validate_name("namespace", &namespace)?;
        // kube would retry a rejected request for minutes, and hide the server's response during
        // that time.
        config.default_retry = false;
        let url = config.cluster_url.to_string();
        let client = Client::try_from(config).map_err(|error| Error::Kubeconfig(error.into()))?;
        Ok(Self {
            client,
            url,
            request_timeout: connection.request_timeout,
            namespace,
        })
    }

    fn api(&self, kind: Kind, namespace: Option<&str>) -> Api<DynamicObject> {
        match namespace {
            Some(namespace) => {
                Api::namespaced_with(self.client.clone(), namespace, &kind.resource())
            }
            None => Api::all_with(self.client.clone(), &kind.resource()),
        }
    }

    /// Awaits `request` with the request timeout. `action` completes the error message "cannot
    /// ...".
    async fn send<T>(
        &self,
        action: String,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, Error> {
        let timed_out = || {
            Err(kube::Error::Service(
                format!("no answer in {:?}", self.request_timeout).into(),
            ))
        };
        with_timeout(self.request_timeout, request)
            .await
            .unwrap_or_else(timed_out)
            .map_err(|error| {
                let action = match error {
                    kube::Error::Service(_) | kube::Error::HyperError(_) => {
                        format!("reach {}", self.url)
                    }
                    _ => action,
                };
                Error::Request {
                    action,
                    source: error.into(),
                }
            })
    }

    pub(crate) async fn get(&self, target: &Target) -> Result<Object, Error> {
        let api = self.api(target.kind, Some(&self.namespace));
        let get = async {
            match api.get(&target.name).await {
                Err(kube::Error::Api(status)) if status.code == 404 => {
                    Ok(Err(self.not_found(target, &status)))
                }
                response => response.map(|stored| Ok(Object::new(target.kind, stored))),
            }
        };
        self.send(format!("read {target}"), get).await?
    }

    /// Returns the error for a 404. A 404 that does not name the object means that the CRD is
    /// missing.
    fn not_found(&self, target: &Target, status: &Status) -> Error {
        if let Some(details) = &status.details
            && details.name == target.name
        {
            Error::NotFound {
                target: target.clone(),
                namespace: self.namespace.clone(),
            }
        } else {
            Error::NotInstalled(target.kind)
        }
    }

    /// Lists the objects of a kind in one namespace, or in all namespaces.
    pub(crate) async fn list(
        &self,
        kind: Kind,
        namespace: Option<&str>,
    ) -> Result<Vec<Object>, Error> {
        self.list_with(kind, namespace, ListParams::default()).await
    }

    /// Lists the objects of a kind that match a label selector, in the current namespace.
    pub(crate) async fn list_labelled(
        &self,
        kind: Kind,
        selector: &str,
    ) -> Result<Vec<Object>, Error> {
        self.list_with(
            kind,
            Some(&self.namespace),
            ListParams::default().labels(selector),
        )
        .await
    }

    pub(crate) async fn list_with(
        &self,
        kind: Kind,
        namespace: Option<&str>,
        params: ListParams,
    ) -> Result<Vec<Object>, Error> {
        let api = self.api(kind, namespace);
        let mut params = params.limit(PAGE_SIZE);
        let mut objects = Vec::new();
        loop {
            let page = match self
                .send(format!("list {}", kind.plural()), api.list(&params))
                .await
            {
                Err(error) if error.code() == Some(404) => return Err(Error::NotInstalled(kind)),
                page => page?,
            };
            objects.extend(
                page.items
                    .into_iter()
                    .map(|stored| Object::new(kind, stored)),
            );
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(objects);
            }
        }
    }

    pub(crate) async fn create(&self, kind: Kind, object: &Value) -> Result<Object, Error> {
        self.post(kind, Some(&self.namespace), object, "").await
    }

    /// Returns the object that a create would store. An unknown field is an error.
    pub(crate) async fn dry_run_create(&self, kind: Kind, object: &Value) -> Result<Object, Error> {
        self.post(
            kind,
            Some(&self.namespace),
            object,
            "&dryRun=All&fieldValidation=Strict",
        )
        .await
    }

    /// kube's `PostParams` lack `fieldValidation`, so `options` are part of the query.
    pub(crate) async fn post(
        &self,
        kind: Kind,
        namespace: Option<&str>,
        object: &Value,
        options: &str,
    ) -> Result<Object, Error> {
        let api = self.api(kind, namespace);
        let url = format!(
            "{}?fieldManager={FIELD_MANAGER}{options}",
            api.resource_url()
        );
        let create = async {
            let request = Request::post(url).header(CONTENT_TYPE, "application/json");
            let request = request.body(object.to_string().into_bytes());
            self.client
                .request(request.map_err(kube::Error::HttpError)?)
                .await
        };
        let action = match object.text("/metadata/name") {
            "" => format!("create a {kind}"),
            name => format!("create {kind}/{name}"),
        };
        Ok(Object::new(kind, self.send(action, create).await?))
    }

    pub(crate) async fn delete(&self, object: &Object) -> Result<(), Error> {
        let uid = Preconditions {
            uid: Some(object.uid().to_owned()),
            resource_version: None,
        };
        let params = DeleteParams::background().preconditions(uid);
        let api = self.api(object.kind, Some(&self.namespace));
        self.send(
            format!("delete {}", object.target()),
            api.delete(object.name(), &params),
        )
        .await
        .map(drop)
    }

    pub(crate) async fn log(&self, pod: &str, params: &LogParams) -> Result<String, Error> {
        let read = async {
            let stream = Api::<Pod>::namespaced(self.client.clone(), &self.namespace)
                .log_stream(pod, params)
                .await?;
            let mut bytes = Vec::new();
            std::pin::pin!(stream)
                .read_to_end(&mut bytes)
                .await
                .map_err(kube::Error::ReadEvents)?;
            Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        self.send(format!("read the log of pod/{pod}"), read).await
    }

    // kube's `runtime` feature enables its support for JSON patches.
    pub(crate) async fn patch(
        &self,
        target: &Target,
        patch: json_patch::Patch,
    ) -> Result<Object, Error> {
        self.send_patch(target, Patch::Json(patch)).await
    }

    /// Sets an annotation, unless the object has been replaced by another of its name.
    pub(crate) async fn annotate(
        &self,
        object: &Object,
        key: &str,
        value: &str,
    ) -> Result<Object, Error> {
        self.merge_annotations(object, json!({key: value})).await
    }

    /// Like [`annotate`](Self::annotate), for several annotations. Null removes one.
    pub(crate) async fn merge_annotations(
        &self,
        object: &Object,
        annotations: Value,
    ) -> Result<Object, Error> {
        let patch = json!({"metadata": {"uid": object.uid(), "annotations": annotations}});
        self.send_patch(&object.target(), Patch::Merge(patch)).await
    }

    async fn send_patch(&self, target: &Target, patch: Patch<Value>) -> Result<Object, Error> {
        let params = PatchParams {
            field_manager: Some(FIELD_MANAGER.into()),
            ..PatchParams::default()
        };
        let api = self.api(target.kind, Some(&self.namespace));
        let stored = self
            .send(
                format!("change {target}"),
                api.patch(&target.name, &params, &patch),
            )
            .await?;
        Ok(Object::new(target.kind, stored))
    }

    /// Streams each version of an object, and `None` when the object does not exist. The stream
    /// continues after an error.
    pub(crate) fn watch(
        &self,
        target: &Target,
    ) -> impl Stream<Item = Result<Option<Object>, Error>> {
        let versions =
            watcher::watch_object(self.api(target.kind, Some(&self.namespace)), &target.name);
        versions
            .backoff(watcher::DefaultBackoff::default())
            .map_ok(|stored| stored.map(|stored| Object::new(target.kind, stored)))
            .map_err(move |error| watch_error(target, error))
    }

    /// Streams the changes of the objects that match the field selector `fields`, in the current namespace.
    /// The stream continues after an error.
    pub(crate) fn watch_all(
        &self,
        kind: Kind,
        fields: &str,
    ) -> impl Stream<Item = Result<watcher::Event<DynamicObject>, Error>> + use<> {
        let api = self.api(kind, Some(&self.namespace));
        watcher(api, watcher::Config::default().fields(fields))
            .default_backoff()
            .map_err(move |error| watch_error(kind.plural(), error))
    }
}

fn watch_error(what: impl Display, error: watcher::Error) -> Error {
    Error::Request {
        action: format!("watch {what}"),
        source: drover_runtime::from_watcher(error).into(),
    }
}

/// Returns the result of `work`, or `None` if it takes longer than `limit`. A zero limit means no
/// timeout.
pub(crate) async fn with_timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    if limit.is_zero() {
        Some(work.await)
    } else {
        tokio::time::timeout(limit, work).await.ok()
    }
}
