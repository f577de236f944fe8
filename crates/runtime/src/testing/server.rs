//! An in-memory API server.
//!
//! It has resource versions, preconditions, finalizers, the status subresource, dry runs, selectors
//! and watches. It has no schemas, defaults, grace periods or garbage collector. It records the
//! field manager of a server-side apply, but does not track the ownership of single fields.

use std::{collections::BTreeMap, convert::Infallible, fmt, sync::Arc};

use bytes::Bytes;
use futures::{StreamExt, channel::mpsc};
use http::{Method, Response, StatusCode, request::Parts};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Frame;
use kube::{
    Client,
    client::Body,
    core::{Selector, SelectorExt, Status},
};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    Verb,
    clock::Clock,
    emulation::{self, RequestTarget},
    process::selector,
};

/// A write, as an [admission hook](super::Cluster::admit) sees it.
#[derive(Clone, Debug)]
pub struct Admission {
    /// What the write does.
    pub verb: Verb,
    /// The kind of the object.
    pub kind: String,
    /// The name of the object.
    pub name: String,
    /// The subresource, such as `status`.
    pub subresource: Option<String>,
    /// Whether the write stores nothing.
    pub is_dry_run: bool,
    /// The object before the write. It is null for a create.
    pub old: Value,
    /// The object after the write. A hook may change it.
    pub object: Value,
}

/// Such as `create Pod web-0` or `update Pod web-0/status`.
impl fmt::Display for Admission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.verb, self.kind, self.name)?;
        self.subresource
            .as_ref()
            .map_or(Ok(()), |name| write!(f, "/{name}"))
    }
}

pub(super) type Hook = Box<dyn FnMut(&mut Admission) -> Result<(), Box<Status>> + Send>;
type Answer = Result<Value, Box<Status>>;

/// A resource, a namespace and a name.
pub(super) type Path = (String, String, String);

struct Change {
    resource: String,
    old: Option<Value>,
    new: Option<Value>,
    /// The last state of the object, with the version of this change.
    object: Value,
}

/// The objects that a list or a watch asks for.
struct Filter {
    resource: String,
    namespace: String,
    labels: Selector,
    /// A JSON pointer, and the value that it must have.
    field: Option<(String, String)>,
}

impl Filter {
    fn selects(&self, object: &Value) -> bool {
        let labels =
            serde_json::from_value(object["metadata"]["labels"].clone()).unwrap_or_default();
        (self.namespace.is_empty() || object["metadata"]["namespace"] == *self.namespace)
            && self.labels.matches(&labels)
            && self
                .field
                .iter()
                .all(|(pointer, value)| object.pointer(pointer).is_some_and(|it| it == value))
    }

    fn event(&self, change: &Change) -> Option<Bytes> {
        if change.resource != self.resource {
            return None;
        }
        let [was_selected, is_selected] = [&change.old, &change.new]
            .map(|object| object.as_ref().is_some_and(|it| self.selects(it)));
        let type_ = match (was_selected, is_selected) {
            (false, false) => return None,
            (false, true) => "ADDED",
            (true, true) => "MODIFIED",
            (true, false) => "DELETED",
        };
        // kube needs the type before the object.
        Some(format!("{{\"type\": \"{type_}\", \"object\": {}}}\n", change.object).into())
    }
}

struct Watch {
    filter: Filter,
    /// How many changes the watch has been offered.
    delivered: usize,
    sender: mpsc::UnboundedSender<Bytes>,
}

pub(super) struct Server {
    pub(super) objects: BTreeMap<Path, Value>,
    pub(super) hooks: Vec<Hook>,
    /// The writes that were stored, and every request for a single object.
    pub(super) writes: Vec<Admission>,
    pub(super) requests: Vec<String>,
    /// A counter of the requests and the delivered watch events.
    pub(super) activity: u64,
    /// The `resourceVersion` of a change is its position here, counted from 2.
    changes: Vec<Change>,
    watches: Vec<Watch>,
    /// The position of the first change that is withheld from the watches.
    held_from: Option<usize>,
    clock: Clock,
}

impl Server {
    pub(super) fn start(clock: Clock) -> (Arc<Mutex<Self>>, impl FnOnce() -> Client) {
        let server = Arc::new(Mutex::new(Self {
            objects: BTreeMap::new(),
            hooks: Vec::new(),
            writes: Vec::new(),
            requests: Vec::new(),
            activity: 0,
            changes: Vec::new(),
            watches: Vec::new(),
            held_from: None,
            clock,
        }));
        let shared = server.clone();
        let serve = move |request| serve(shared.clone(), request);
        (server, || {
            Client::new(tower::service_fn(serve), super::NAMESPACE)
        })
    }

    fn version(&self) -> usize {
        self.changes.len() + 1
    }

    /// `object` with the metadata of a new object.
    pub(super) fn created(&self, object: Value, namespace: &str) -> Value {
        emulation::created(
            object,
            namespace,
            &format!("uid-{}", self.version() + 1),
            self.clock.now(),
        )
    }

    /// Stores `object` unless that changes nothing, tells the watches, and returns the stored object.
    pub(super) fn store(&mut self, path: Path, mut object: Value) -> Value {
        if self.objects.get(&path) == Some(&object) {
            return object;
        }
        object["metadata"]["resourceVersion"] = (self.version() + 1).to_string().into();
        let (resource, old) = (path.0.clone(), self.objects.remove(&path));
        if !emulation::is_finalized(&object) {
            self.objects.insert(path.clone(), object.clone());
        }
        let change = Change {
            resource,
            old,
            new: self.objects.get(&path).cloned(),
            object: object.clone(),
        };
        self.changes.push(change);
        self.deliver();
        object
    }

    fn list(&self, filter: &Filter) -> Value {
        let objects = self
            .objects
            .iter()
            .filter(|(path, object)| path.0 == filter.resource && filter.selects(object));
        let items: Vec<_> = objects.map(|(_, object)| object).collect();
        json!({"metadata": {"resourceVersion": self.version().to_string()}, "items": items})
    }

    fn watch(&mut self, filter: Filter, after_version: usize) -> mpsc::UnboundedReceiver<Bytes> {
        let (sender, receiver) = mpsc::unbounded();
        self.watches.push(Watch {
            filter,
            delivered: after_version.saturating_sub(1),
            sender,
        });
        self.deliver();
        receiver
    }

    pub(super) fn hold_watches(&mut self, is_held: bool) {
        self.held_from = is_held.then_some(self.changes.len());
        self.deliver();
    }

    fn deliver(&mut self) {
        let changes = &self.changes[..self.held_from.unwrap_or(self.changes.len())];
        self.watches.retain_mut(|watch| {
            let new = changes.get(watch.delivered..).unwrap_or_default();
            watch.delivered += new.len();
            let mut events = new.iter().filter_map(|change| watch.filter.event(change));
            events.all(|event| watch.sender.unbounded_send(event).is_ok())
        });
    }

    fn answer(&mut self, request: &Parts, target: &RequestTarget<'_>, body: &Value) -> Answer {
        let path = (
            target.resource.to_owned(),
            target.namespace.to_owned(),
            target.name.to_owned(),
        );
        let is_dry_run = emulation::is_server_side_dry_run(request, body);
        let subresource = target
            .subresource
            .map(|name| format!("/{name}"))
            .unwrap_or_default();
        let suffix = if is_dry_run { " (dry run)" } else { "" };
        if target.resource != "events" {
            self.requests.push(format!(
                "{} {} {}{subresource}{suffix}",
                request.method, path.0, path.2
            ));
        }
        let old = self.objects.get(&path).cloned();
        if request.method == Method::GET {
            return old.ok_or_else(|| target.failure(StatusCode::NOT_FOUND, "NotFound").boxed());
        }
        let (verb, object) = self.result_of(request, target, body, old.as_ref())?;
        let mut admission = Admission {
            verb,
            kind: object["kind"].as_str().unwrap_or_default().to_owned(),
            name: path.2.clone(),
            subresource: target.subresource.map(str::to_owned),
            is_dry_run,
            old: old.clone().unwrap_or_default(),
            object,
        };
        if target.resource == "events" {
            return Ok(self.store(path, admission.object));
        }
        self.hooks
            .iter_mut()
            .try_for_each(|hook| hook(&mut admission))?;
        if let Some(old) = &old {
            if verb == Verb::Create {
                return Err(target
                    .failure(StatusCode::CONFLICT, "AlreadyExists")
                    .boxed());
            }
            admission.object = emulation::updated(old, admission.object);
        }
        if is_dry_run {
            return Ok(admission.object);
        }
        admission.object = self.store(path, admission.object);
        self.writes.push(admission.clone());
        Ok(admission.object)
    }

    /// What a write would store, before admission.
    fn result_of(
        &self,
        request: &Parts,
        target: &RequestTarget<'_>,
        body: &Value,
        old: Option<&Value>,
    ) -> Result<(Verb, Value), Box<Status>> {
        let body = &emulation::with_field_owner(request, body);
        if request.method == Method::POST || (old.is_none() && emulation::is_apply(request)) {
            return Ok((Verb::Create, self.created(body.clone(), target.namespace)));
        }
        let old = old.ok_or_else(|| target.failure(StatusCode::NOT_FOUND, "NotFound"))?;
        let preconditions = &body[if request.method == Method::DELETE {
            "preconditions"
        } else {
            "metadata"
        }];
        let fails = |field| {
            !preconditions[field].is_null() && preconditions[field] != old["metadata"][field]
        };
        if fails("uid") || fails("resourceVersion") {
            return Err(target.failure(StatusCode::CONFLICT, "Conflict").boxed());
        }
        let mut new = match request.method {
            Method::DELETE => {
                return Ok((Verb::Delete, emulation::terminating(old, self.clock.now())));
            }
            Method::PUT => body.clone(),
            _ => emulation::patched(old, body, request)
                .map_err(|error| super::refusal(422, &error.to_string()))?,
        };
        let ignored = if target.subresource == Some("status") {
            "spec"
        } else {
            "status"
        };
        let fields = new.as_object_mut().expect("a patched object is an object");
        match old.get(ignored) {
            Some(kept) => fields.insert(ignored.to_owned(), kept.clone()),
            None => fields.remove(ignored),
        };
        Ok((Verb::Update, new))
    }
}

async fn serve(
    server: Arc<Mutex<Server>>,
    request: http::Request<Body>,
) -> Result<Response<UnsyncBoxBody<Bytes, Infallible>>, kube::Error> {
    let (request, body) = request.into_parts();
    let body: Value = serde_json::from_slice(&body.collect_bytes().await?).unwrap_or_default();
    let target = RequestTarget::of(&request, &body).expect("the request is for a resource");
    let respond = |answer: Answer| {
        Ok(
            emulation::response::<Full<Bytes>>(answer.map_err(|status| *status))
                .map(BodyExt::boxed_unsync),
        )
    };
    server.lock().activity += 1;
    if !target.name.is_empty() {
        return respond(server.lock().answer(&request, &target, &body));
    }
    let query: BTreeMap<_, _> =
        form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes()).collect();
    let labels = query.get("labelSelector").filter(|text| !text.is_empty());
    let field = query
        .get("fieldSelector")
        .and_then(|text| text.split_once('='));
    let filter = Filter {
        resource: target.resource.to_owned(),
        namespace: target.namespace.to_owned(),
        labels: labels
            .map(|text| selector::parse(text).expect("the selector is valid"))
            .unwrap_or_default(),
        field: field
            .map(|(path, value)| (format!("/{}", path.replace('.', "/")), value.to_owned())),
    };
    if !query.contains_key("watch") {
        return respond(Ok(server.lock().list(&filter)));
    }
    let after_version = query
        .get("resourceVersion")
        .and_then(|text| text.parse().ok());
    let events = server
        .lock()
        .watch(filter, after_version.unwrap_or_default());
    let frames = events.map(move |event| {
        server.lock().activity += 1;
        Ok(Frame::data(event))
    });
    Ok(Response::new(StreamBody::new(frames).boxed_unsync()))
}
