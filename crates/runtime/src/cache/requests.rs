//! Requests whose replies go into the cache.

use std::time::Duration;

use drover_core::{
    meta::MetaExt,
    status::{self, StatusWriter, is_object_missing},
};
use futures::{FutureExt, future::BoxFuture};
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, GetParams, Patch, PatchParams, PostParams},
    core::{Request, SelectorExt, object::HasStatus, request::Error},
};
use serde::Serialize;
use serde_json::json;

use super::{Cache, Decoded, Key, View};
use crate::{FieldValidation, Write, json, process::client::in_time, write::Method};

/// Longer than an admission webhook may take, and short enough to free a worker from a dead link.
const TIMEOUT: Duration = Duration::from_secs(35);

/// An object as the API server has it now.
pub(crate) struct Live {
    pub(crate) uid: String,
    pub(crate) is_terminating: bool,
    pub(crate) json: String,
}

/// A [`Cache`] of any kind.
pub(crate) trait Writable: Send + Sync {
    /// Sends `write` to the object at `key`, and returns the JSON of the reply.
    fn send<'a>(&'a self, key: &'a Key, write: &'a Write) -> BoxFuture<'a, kube::Result<String>>;

    /// Reads the object at `key` from the API server into the cache, and returns its UID and its JSON.
    fn refresh<'a>(&'a self, key: &'a Key) -> BoxFuture<'a, kube::Result<Option<Live>>>;
}

impl<V: View> Writable for Cache<V> {
    fn send<'a>(&'a self, key: &'a Key, write: &'a Write) -> BoxFuture<'a, kube::Result<String>> {
        async move {
            let request = http_request(Self::collection(key), key, write)
                .map_err(kube::Error::BuildRequest)?;
            let _no_relist = self.0.relist.read().await;
            let json = in_time(TIMEOUT, self.0.client.request_text(request)).await?;
            if write.is_dry_run {
                return Ok(json);
            }
            let reply = Decoded::<V>::from_json(&json).map_err(kube::Error::SerdeError);
            match write.method {
                // The reply is the object if it lingers, and else the object or a mere `Status`.
                Method::Delete => match reply {
                    Ok(lingering) if lingering.is_terminating() => self.take_in(lingering),
                    _ => {
                        let uid = write.body["preconditions"]["uid"]
                            .as_str()
                            .unwrap_or_default();
                        self.change(|store| store.replied_gone(key, uid));
                    }
                },
                _ => self.take_in(reply?),
            }
            Ok(json)
        }
        .boxed()
    }

    fn refresh<'a>(&'a self, key: &'a Key) -> BoxFuture<'a, kube::Result<Option<Live>>> {
        async move {
            let request = Self::collection(key).get(&key.name, &GetParams::default());
            let _no_relist = self.0.relist.read().await;
            let known = self.decoded(key);
            let live = match in_time(
                TIMEOUT,
                self.0
                    .client
                    .request_text(request.map_err(kube::Error::BuildRequest)?),
            )
            .await
            {
                Ok(json) => Some((
                    Decoded::<V>::from_json(&json).map_err(kube::Error::SerdeError)?,
                    json,
                )),
                Err(error) if is_object_missing(&error) => None,
                Err(error) => return Err(error),
            };
            if let Some(known) = known.filter(|known| {
                live.as_ref()
                    .is_none_or(|(live, _)| live.uid_str() != known.uid_str())
            }) {
                self.change(|store| store.replied_gone(key, known.uid_str()));
            }
            Ok(live.map(|(object, json)| {
                let (uid, is_terminating) = (object.uid_str().to_owned(), object.is_terminating());
                self.take_in(object);
                Live {
                    uid,
                    is_terminating,
                    json,
                }
            }))
        }
        .boxed()
    }
}

impl<V: View> Cache<V> {
    /// Stores `status`, which was derived from `object`. A newer spec does not stop it, since it
    /// names the generation that it speaks of; a newer status does, and leads to another pass.
    /// Returns the version that differs from `object` by this write alone, if there is one.
    pub(crate) async fn store_status(
        &self,
        writer: &StatusWriter,
        object: &V,
        status: &V::Status,
    ) -> Result<Option<String>, status::Error>
    where
        V: HasStatus<Status: Clone + PartialEq + Serialize>,
    {
        let key = Key::of(object);
        let api = Api::<V>::namespaced(self.0.client.clone(), &key.namespace);
        let _no_relist = self.0.relist.read().await;
        let mut versions_seen = 0;
        let update = writer.update(&api, object, |fresh| {
            versions_seen += 1;
            (fresh.status() == object.status()).then(|| status.clone())
        });
        match in_time(TIMEOUT, update.map(Ok))
            .await
            .map_err(status::Error::Write)?
        {
            Ok(stored) => {
                let version = stored
                    .object
                    .resource_version()
                    .filter(|_| versions_seen == 1);
                self.take_in(Decoded::new(stored.object.into_owned()));
                Ok(version)
            }
            Err(status::Error::Gone) => {
                self.change(|store| store.replied_gone(&key, object.uid_str()));
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn collection(key: &Key) -> Request {
        Request::new(V::url_path(&(), Some(&key.namespace)))
    }

    fn take_in(&self, object: Decoded<V>) {
        // The write that removes the last finalizer is answered with the object that it has deleted.
        let finalized = object.is_terminating()
            && object.finalizers().is_empty()
            && object.meta().deletion_grace_period_seconds.unwrap_or(0) == 0;
        self.change(|store| {
            if finalized {
                store.replied_gone(&Key::of(&object), object.uid_str())
            } else if self.0.watch.selector.matches(object.labels()) {
                store.replied(object)
            } else {
                // The watch would never report its deletion.
                store.replied_outside(&object)
            }
        });
    }
}

fn http_request(
    collection: Request,
    key: &Key,
    write: &Write,
) -> Result<http::Request<Vec<u8>>, Error> {
    let body = || json::as_go_prints(&write.body).into_bytes();
    let dry_run = write.is_dry_run;
    let params = PatchParams {
        dry_run,
        ..PatchParams::default()
    };
    let patch = |patch| match write.subresource {
        Some(name) => collection.patch_subresource(name, &key.name, &params, &patch),
        None => collection.patch(&key.name, &params, &patch),
    };
    match write.method {
        Method::Create => {
            let mut request = collection.create(
                &PostParams {
                    dry_run,
                    field_manager: None,
                },
                body(),
            )?;
            // `PostParams` has no field for this. kube always ends the path with a `?`.
            if write.field_validation != FieldValidation::Ignore {
                let uri = format!("{}&fieldValidation=Strict", request.uri());
                *request.uri_mut() = uri
                    .try_into()
                    .map_err(|error| Error::BuildRequest(http::Error::from(error)))?;
            }
            Ok(request)
        }
        Method::MergePatch => patch(Patch::Merge(&write.body)),
        Method::StrategicPatch => patch(Patch::Strategic(&write.body)),
        // The options of a delete are its body.
        Method::Delete => {
            let mut options = write.body.clone();
            if dry_run {
                options["dryRun"] = json!(["All"]);
            }
            Ok(collection
                .delete(&key.name, &DeleteParams::default())?
                .map(|_| options.to_string().into_bytes()))
        }
    }
}
