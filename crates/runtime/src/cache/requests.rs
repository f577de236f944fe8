//! Sends requests for single objects, and puts the replies into the cache without waiting for the watch.

use drover_core::{
    meta::MetaExt,
    status::{self, StatusWriter, is_object_missing},
};
use futures::{FutureExt, future::BoxFuture};
use kube::{
    Resource, ResourceExt,
    api::{DeleteParams, GetParams, Patch, PatchParams, PostParams},
    core::{Request, SelectorExt, object::HasStatus, request::Error},
    runtime::wait::await_condition,
};
use serde::Serialize;
use serde_json::json;

use super::{Cache, Decoded, Key, Scope, View};
use crate::{
    FieldValidation, Write, json,
    write::{FIELD_MANAGER, Method},
};

/// An object as the API server has it now.
pub(crate) struct LiveObject {
    pub(crate) uid: String,
    pub(crate) is_terminating: bool,
    pub(crate) json: String,
}

/// A [`Cache`] of any kind.
pub(crate) trait AnyCache: Send + Sync {
    fn contains(&self, key: &Key) -> bool;

    /// Sends `write` to the object at `key`, and returns the JSON of the reply.
    fn send<'a>(&'a self, key: &'a Key, write: &'a Write) -> BoxFuture<'a, kube::Result<String>>;

    /// Reads the object at `key` from the API server into the cache.
    fn refresh<'a>(&'a self, key: &'a Key) -> BoxFuture<'a, kube::Result<Option<LiveObject>>>;

    /// Waits until the object at `key` is gone, whether the cache selects it or not. Returns `false` if
    /// the object cannot be watched.
    fn until_gone<'a>(&'a self, key: &'a Key) -> BoxFuture<'a, bool>;
}

impl<V: View> AnyCache for Cache<V> {
    fn contains(&self, key: &Key) -> bool {
        self.decoded(key).is_some()
    }

    fn send<'a>(&'a self, key: &'a Key, write: &'a Write) -> BoxFuture<'a, kube::Result<String>> {
        async move {
            let request = http_request(Self::collection(key), key, write)
                .map_err(kube::Error::BuildRequest)?;
            let json = self.0.client.request_text(request).await?;
            if write.is_dry_run {
                return Ok(json);
            }
            let reply = Decoded::<V>::from_json(&json).map_err(kube::Error::SerdeError);
            match (write.method, reply) {
                (Method::Delete, Ok(object)) if object.is_terminating() => self.store_reply(object),
                // The reply to a delete that is complete can be the object or a `Status`.
                (Method::Delete, _) => self.mark_gone(
                    key,
                    write.body["preconditions"]["uid"]
                        .as_str()
                        .unwrap_or_default(),
                ),
                (_, reply) => self.store_reply(reply?),
            }
            Ok(json)
        }
        .boxed()
    }

    fn refresh<'a>(&'a self, key: &'a Key) -> BoxFuture<'a, kube::Result<Option<LiveObject>>> {
        async move {
            let request = Self::collection(key).get(&key.name, &GetParams::default());
            let request = request.map_err(kube::Error::BuildRequest)?;
            let cached = self.decoded(key);
            let live = match self.0.client.request_text(request).await {
                Ok(json) => Some((
                    Decoded::<V>::from_json(&json).map_err(kube::Error::SerdeError)?,
                    json,
                )),
                Err(error) if is_object_missing(&error) => None,
                Err(error) => return Err(error),
            };
            if let Some(cached) = cached
                && live
                    .as_ref()
                    .is_none_or(|(live, _)| live.uid_str() != cached.uid_str())
            {
                self.mark_gone(key, cached.uid_str());
            }
            let Some((object, json)) = live else {
                return Ok(None);
            };
            let (uid, is_terminating) = (object.uid_str().to_owned(), object.is_terminating());
            self.store_reply(object);
            Ok(Some(LiveObject {
                uid,
                is_terminating,
                json,
            }))
        }
        .boxed()
    }

    fn until_gone<'a>(&'a self, key: &'a Key) -> BoxFuture<'a, bool> {
        let is_cached = self.contains(key);
        async move {
            if !is_cached {
                let is_gone = |object: Option<&Decoded<V>>| object.is_none();
                return await_condition(self.api(Some(&key.namespace)), &key.name, is_gone)
                    .await
                    .is_ok();
            }
            loop {
                let removed = self.0.removed.notified();
                if !self.contains(key) {
                    return true;
                }
                removed.await;
            }
        }
        .boxed()
    }
}

impl<V: View> Cache<V> {
    /// Stores `status`, which was derived from `object`. A newer spec does not stop the write,
    /// because a status names the generation that it describes. A newer stored status does stop the
    /// write, and leads to another reconcile.
    pub(crate) async fn store_status(
        &self,
        writer: &StatusWriter,
        object: &V,
        status: &V::Status,
    ) -> Result<(), status::Error>
    where
        V: HasStatus<Status: Clone + PartialEq + Serialize>,
    {
        let key = Key::of(object);
        let api = self.api::<V>(Some(&key.namespace));
        let update = writer.update(&api, object, |fresh| {
            (fresh.status() == object.status()).then(|| status.clone())
        });
        match update.await {
            Ok(stored) => self.store_reply(Decoded::new(stored.object.into_owned())),
            Err(status::Error::Gone) => self.mark_gone(&key, object.uid_str()),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn collection(key: &Key) -> Request {
        let namespace = if V::Scope::IS_NAMESPACED {
            Some(&*key.namespace)
        } else {
            None
        };
        Request::new(V::url_path(&(), namespace))
    }

    fn mark_gone(&self, key: &Key, uid: &str) {
        self.change(|store| store.replied_gone(&key.in_scope_of::<V>(), uid));
    }

    fn store_reply(&self, object: Decoded<V>) {
        // The write that removes the last finalizer is answered with the object that it has deleted.
        let is_finalized = object.is_terminating()
            && object.finalizers().is_empty()
            && object.meta().deletion_grace_period_seconds.unwrap_or(0) == 0;
        if is_finalized {
            self.mark_gone(&Key::of(&object), object.uid_str());
        } else if self.0.watch.selector.matches(object.labels()) {
            self.change(|store| store.replied(object));
        } else {
            // The watch would never report the deletion of an object that it does not select.
            self.change(|store| store.replied_unselected(&object));
        }
    }
}

fn http_request(
    collection: Request,
    key: &Key,
    write: &Write,
) -> Result<http::Request<Vec<u8>>, Error> {
    let dry_run = write.is_dry_run;
    let patch = |params, patch| {
        let params = PatchParams { dry_run, ..params };
        match write.subresource {
            Some(name) => collection.patch_subresource(name, &key.name, &params, &patch),
            None => collection.patch(&key.name, &params, &patch),
        }
    };
    match write.method {
        Method::Create => {
            let body = json::as_go_prints(&write.body).into_bytes();
            let mut request = collection.create(
                &PostParams {
                    dry_run,
                    field_manager: None,
                },
                body,
            )?;
            // `PostParams` cannot set `fieldValidation`. kube always puts a `?` after the path, so
            // the parameter can be appended with `&`.
            if write.field_validation != FieldValidation::Ignore {
                let uri = format!("{}&fieldValidation=Strict", request.uri());
                *request.uri_mut() = uri
                    .try_into()
                    .map_err(|error| Error::BuildRequest(http::Error::from(error)))?;
            }
            Ok(request)
        }
        Method::MergePatch => patch(PatchParams::default(), Patch::Merge(&write.body)),
        Method::StrategicPatch => patch(PatchParams::default(), Patch::Strategic(&write.body)),
        Method::Apply(_) => patch(
            PatchParams::apply(FIELD_MANAGER).force(),
            Patch::Apply(&write.body),
        ),
        // The options of a delete are its body.
        Method::Delete => {
            let mut options = write.body.clone();
            if dry_run {
                options["dryRun"] = json!(["All"]);
            }
            let request = collection.delete(&key.name, &DeleteParams::default())?;
            Ok(request.map(|_| options.to_string().into_bytes()))
        }
    }
}
