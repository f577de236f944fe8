//! Sends requests for single objects, and puts the replies into the cache without waiting for the watch.

use drover_core::{
    meta::MetaExt,
    status::{self, StatusWriter, is_object_missing},
};
use futures::{FutureExt, future::BoxFuture};
use kube::{
    Resource, ResourceExt,
    api::GetParams,
    core::{Request, SelectorExt, object::HasStatus},
    runtime::wait::await_condition,
};
use serde::Serialize;

use super::{Cache, Decoded, Key, Scope, View};

/// What a request does to its object, if it succeeds.
pub(crate) enum Effect<'a> {
    /// The request is a dry run.
    None,
    /// The object is created or updated.
    Store,
    /// The object with this UID is deleted, or begins to terminate.
    Delete { uid: &'a str },
}

/// An object as the API server has it now.
pub(crate) struct LiveObject {
    pub(crate) uid: String,
    pub(crate) is_terminating: bool,
    pub(crate) json: String,
}

/// A [`Cache`] of any kind.
pub(crate) trait AnyCache: Send + Sync {
    fn contains(&self, key: &Key) -> bool;

    /// A builder of requests for this kind, in the namespace of `key`.
    fn collection(&self, key: &Key) -> Request;

    /// Sends `request` for the object at `key`, and returns the JSON of the reply.
    fn send<'a>(
        &'a self,
        key: &'a Key,
        request: http::Request<Vec<u8>>,
        effect: Effect<'a>,
    ) -> BoxFuture<'a, kube::Result<String>>;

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

    fn collection(&self, key: &Key) -> Request {
        let namespace = if V::Scope::IS_NAMESPACED {
            Some(&*key.namespace)
        } else {
            None
        };
        Request::new(V::url_path(&(), namespace))
    }

    fn send<'a>(
        &'a self,
        key: &'a Key,
        request: http::Request<Vec<u8>>,
        effect: Effect<'a>,
    ) -> BoxFuture<'a, kube::Result<String>> {
        async move {
            let json = self.0.client.request_text(request).await?;
            let reply = || Decoded::<V>::from_json(&json).map_err(kube::Error::SerdeError);
            match effect {
                Effect::None => {}
                Effect::Store => self.store_reply(reply()?),
                Effect::Delete { uid } => match reply() {
                    Ok(object) if object.is_terminating() => self.store_reply(object),
                    // The reply to a delete that is complete can be the object or a `Status`.
                    _ => self.mark_gone(key, uid),
                },
            }
            Ok(json)
        }
        .boxed()
    }

    fn refresh<'a>(&'a self, key: &'a Key) -> BoxFuture<'a, kube::Result<Option<LiveObject>>> {
        async move {
            let request = self.collection(key).get(&key.name, &GetParams::default());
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
