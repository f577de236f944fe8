//! The background task that reads an object which a job needs, such as a Secret, from the API server.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use drover_core::{conditions::Cause, text::error_chain};
use drover_runtime::{Manager, Task, TaskContext, with_timeout};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{
    Client,
    api::{GetParams, ListParams},
    core::Request,
};
use serde::{Deserialize, Deserializer, de::IgnoredAny};
use serde_json::Value;
use tokio::sync::Semaphore;

use crate::reasons;

const TIMEOUT: Duration = Duration::from_secs(35);
/// The limit bounds memory, because a payload Secret may be a megabyte.
const CONCURRENT_READS: usize = 8;

/// A kind that the [`Reader`] can read.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct Kind {
    pub(crate) name: &'static str,
    /// The path of the kind's API group and version.
    pub(crate) api: &'static str,
    pub(crate) plural: &'static str,
    pub(crate) is_namespaced: bool,
    /// Whether a list returns whole objects, and not only their metadata.
    pub(crate) lists_specs: bool,
    /// Whether an object that the controller may not read counts as absent.
    pub(crate) is_optional: bool,
    /// The chart value without which the controller may not read the kind.
    pub(crate) chart_value: Option<&'static str>,
}

impl Kind {
    pub(crate) const POD: Self = Self::new("Pod", "api/v1", "pods");
    pub(crate) const SECRET: Self =
        Self::new("Secret", "api/v1", "secrets").granted_by("allowSecrets");

    pub(crate) const fn new(name: &'static str, api: &'static str, plural: &'static str) -> Self {
        Self {
            name,
            api,
            plural,
            is_namespaced: true,
            lists_specs: false,
            is_optional: false,
            chart_value: None,
        }
    }

    pub(crate) const fn granted_by(mut self, chart_value: &'static str) -> Self {
        self.chart_value = Some(chart_value);
        self
    }

    /// A builder of requests for the objects of this kind.
    fn requests(self, namespace: &str) -> Request {
        let Self { api, plural, .. } = self;
        Request::new(if self.is_namespaced {
            format!("/{api}/namespaces/{namespace}/{plural}")
        } else {
            format!("/{api}/{plural}")
        })
    }
}

/// A read in the batch's namespace. Names and label values in it must be
/// [valid](drover_core::names::is_dns_subdomain), because they become part of a URL.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(crate) enum Query {
    /// Gets the object with this name.
    Get(Kind, String),
    /// Lists the objects that match this label selector.
    List(Kind, String),
}

/// The fields that are kept of an object. Of a Secret's data, only the keys are kept.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub(crate) struct InputObject {
    #[serde(deserialize_with = "without_annotations")]
    pub(crate) metadata: ObjectMeta,
    pub(crate) data: BTreeMap<String, IgnoredAny>,
    pub(crate) spec: Value,
}

/// Annotations are dropped because some tools copy a Secret's data into them.
fn without_annotations<'de, D: Deserializer<'de>>(json: D) -> Result<ObjectMeta, D::Error> {
    let mut metadata = drover_core::meta::slim(json)?;
    metadata.annotations = None;
    Ok(metadata)
}

impl InputObject {
    pub(crate) fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub(crate) fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.as_ref()?.get(key).map(String::as_str)
    }
}

/// Identifies one request for a read. A new value makes the [`Reader`] repeat its query.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ReadRequest {
    /// The generation of the batch at the time of the request.
    pub(crate) generation: Option<i64>,
    pub(crate) time: Timestamp,
}

/// The result of a query.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Response {
    /// The list is empty if no object matches, or if the kind is not installed.
    pub(crate) objects: Result<Arc<[InputObject]>, Cause>,
    pub(crate) time: Timestamp,
}

/// Runs one [`Query`], and reports its [`Response`].
pub(crate) struct Reader {
    client: Client,
    clock: Box<dyn Fn() -> Timestamp + Send + Sync>,
    permits: Semaphore,
}

impl Task for Reader {
    type Id = Query;
    type Input = ReadRequest;
    type Output = Response;

    async fn run(&self, context: &TaskContext<Self>) {
        let query = context.id();
        let (Query::Get(kind, _) | Query::List(kind, _)) = query;
        let is_ignored = |code| code == 403 && kind.is_optional;
        let objects = match self.read(context.object().namespace(), query).await {
            Ok(objects) => Ok(objects.into()),
            Err(kube::Error::Api(status)) if status.is_not_found() || is_ignored(status.code) => {
                Ok(Arc::default())
            }
            Err(error) => {
                let action = match query {
                    Query::Get(_, name) => format!("read the {} {name}", kind.name),
                    Query::List(_, labels) => {
                        format!("list the {} with the labels {labels}", kind.plural)
                    }
                };
                let cause = match (&error, kind.chart_value) {
                    (kube::Error::Api(status), Some(value)) if status.code == 403 => {
                        format!(
                            "that is forbidden to the controller; set the chart's value {value} to true"
                        )
                    }
                    _ => error_chain(&error),
                };
                let message = format!("cannot {action}: {cause}");
                Err(Cause::new(reasons::FAILED_READ, message))
            }
        };
        let time = (self.clock)();
        context.report(Response { objects, time });
    }
}

impl Reader {
    pub(crate) fn new(manager: &Manager) -> Self {
        Self {
            client: manager.client(),
            clock: Box::new(manager.clock()),
            permits: Semaphore::new(CONCURRENT_READS),
        }
    }

    async fn read(&self, namespace: &str, query: &Query) -> kube::Result<Vec<InputObject>> {
        #[derive(Deserialize)]
        struct List {
            items: Option<Vec<InputObject>>,
        }
        let _permit = self.permits.acquire().await;
        let request = match query {
            Query::Get(kind, name) => kind.requests(namespace).get(name, &GetParams::default()),
            Query::List(kind, selector) => {
                let parameters = ListParams::default().labels(selector);
                if kind.lists_specs {
                    kind.requests(namespace).list(&parameters)
                } else {
                    kind.requests(namespace).list_metadata(&parameters)
                }
            }
        };
        let request = request.map_err(kube::Error::BuildRequest)?;
        let reply = with_timeout(TIMEOUT, self.client.request_text(request)).await?;
        let objects = match query {
            Query::Get(..) => serde_json::from_str(&reply).map(|object| vec![object]),
            Query::List(..) => {
                serde_json::from_str(&reply).map(|list: List| list.items.unwrap_or_default())
            }
        };
        objects.map_err(kube::Error::SerdeError)
    }
}
