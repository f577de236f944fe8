//! Reads, writes and waits for the objects of one kind, as plain JSON.
//!
//! Each wait takes a description of the state that it waits for, which the error of a timeout
//! quotes.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, anyhow};
use futures::{StreamExt, stream::BoxStream};
use kube::{
    Api, Client,
    api::{DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams},
    runtime::watcher::{self, Event},
};
use serde_json::{Value, json};

use crate::{TIMEOUT, kinds::Kind};

/// Shorthands for reading an object. A missing field reads as null or empty.
pub trait Json {
    /// The value at a JSON pointer such as `/status/phase`.
    fn at(&self, pointer: &str) -> &Value;

    /// The string at a JSON pointer.
    fn text(&self, pointer: &str) -> &str {
        self.at(pointer).as_str().unwrap_or_default()
    }

    /// The image at a JSON pointer, without the registry that the [strict profile](crate::strict) adds.
    fn image(&self, pointer: &str) -> &str {
        self.text(pointer)
            .trim_start_matches(crate::strict::REGISTRY)
    }

    /// The list at a JSON pointer.
    fn list(&self, pointer: &str) -> &[Value] {
        self.at(pointer).as_array().map_or(&[], Vec::as_slice)
    }

    /// `metadata.name`.
    fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    /// `metadata.uid`.
    fn uid(&self) -> &str {
        self.text("/metadata/uid")
    }

    /// The value of a label.
    fn label(&self, key: &str) -> &str {
        self.at("/metadata/labels")[key]
            .as_str()
            .unwrap_or_default()
    }

    /// The value of an annotation.
    fn annotation(&self, key: &str) -> &str {
        self.at("/metadata/annotations")[key]
            .as_str()
            .unwrap_or_default()
    }

    /// Whether deletion has been requested.
    fn is_terminating(&self) -> bool {
        !self.at("/metadata/deletionTimestamp").is_null()
    }

    /// The condition of this type.
    fn condition(&self, type_: &str) -> &Value {
        self.list("/status/conditions")
            .iter()
            .find(|condition| condition["type"] == type_)
            .unwrap_or(&Value::Null)
    }

    /// Whether a condition is true and the status has observed the current generation, as `kubectl
    /// wait` requires.
    fn is(&self, type_: &str) -> bool {
        let observed = self.at("/status/observedGeneration");
        self.condition(type_)["status"] == "True"
            && (observed.is_null() || observed == self.at("/metadata/generation"))
    }
}

impl Json for Value {
    fn at(&self, pointer: &str) -> &Value {
        // `Value::pointer` allocates for each step, which slows down the many checks of a fault
        // sweep.
        pointer
            .split('/')
            .skip(1)
            .fold(self, |value, step| match value {
                Value::Array(items) => step
                    .parse()
                    .ok()
                    .and_then(|index: usize| items.get(index))
                    .unwrap_or(&Value::Null),
                _ => &value[step],
            })
    }
}

/// A client for the objects of one kind in one namespace.
#[derive(Clone)]
pub struct Objects {
    api: Api<DynamicObject>,
    kind: Kind,
}

impl Objects {
    /// Returns a client for the objects of `kind` in `namespace`.
    pub fn new(client: Client, namespace: &str, kind: Kind) -> Self {
        Self {
            api: Api::namespaced_with(client, namespace, &kind.resource()),
            kind,
        }
    }

    /// Returns a client for the objects of a cluster-scoped `kind`.
    pub fn cluster_wide(client: Client, kind: Kind) -> Self {
        Self {
            api: Api::all_with(client, &kind.resource()),
            kind,
        }
    }

    /// Creates `object` under `name`.
    pub async fn create(&self, name: &str, object: Value) -> Result<Value> {
        self.post(name, object, &PostParams::default()).await
    }

    /// Sends a create of `object` as a dry run.
    pub async fn dry_run_create(&self, name: &str, object: Value) -> Result<Value> {
        let params = PostParams {
            dry_run: true,
            field_manager: None,
        };
        self.post(name, object, &params).await
    }

    async fn post(&self, name: &str, mut object: Value, params: &PostParams) -> Result<Value> {
        object["apiVersion"] = self.kind.api_version.into();
        object["kind"] = self.kind.name.into();
        object["metadata"]["name"] = name.into();

        Ok(json!(
            self.api
                .create(params, &serde_json::from_value(object)?)
                .await?
        ))
    }

    /// Reads an object.
    pub async fn get(&self, name: &str) -> Result<Value> {
        Ok(json!(self.api.get(name).await?))
    }

    /// Reads all objects, in order of name.
    pub async fn all(&self) -> Result<Vec<Value>> {
        Ok(self
            .api
            .list(&ListParams::default())
            .await?
            .items
            .iter()
            .map(|object| json!(object))
            .collect())
    }

    /// Applies a merge patch.
    pub async fn patch(&self, name: &str, patch: Value) -> Result<Value> {
        Ok(json!(
            self.api
                .patch(name, &PatchParams::default(), &Patch::Merge(patch))
                .await?
        ))
    }

    /// Applies a merge patch to a subresource, such as `status` or `scale`.
    pub async fn patch_subresource(
        &self,
        name: &str,
        subresource: &str,
        patch: Value,
    ) -> Result<Value> {
        Ok(json!(
            self.api
                .patch_subresource(
                    subresource,
                    name,
                    &PatchParams::default(),
                    &Patch::Merge(patch)
                )
                .await?
        ))
    }

    /// Deletes an object as kubectl does.
    pub async fn delete(&self, name: &str) -> Result<()> {
        self.delete_with(name, &DeleteParams::background()).await
    }

    /// Deletes an object with these options.
    pub async fn delete_with(&self, name: &str, options: &DeleteParams) -> Result<()> {
        self.api.delete(name, options).await?;
        Ok(())
    }

    /// Removes an object's finalizers and deletes it. The object's controller must not be running,
    /// or it restores the finalizers.
    pub async fn force_delete(&self, name: &str) -> Result<()> {
        self.patch(name, json!({"metadata": {"finalizers": null}}))
            .await?;
        self.delete(name).await
    }

    /// Waits until the object called `name` passes `test`, and returns that version of it.
    pub async fn until(
        &self,
        name: &str,
        description: &str,
        test: impl Fn(&Value) -> bool,
    ) -> Result<Value> {
        let passes = |object: &Value| object.name() == name && test(object);
        self.until_any(&format!("{name} {description}"), passes)
            .await
    }

    /// Waits until a condition of the object called `name` is true for its current generation.
    pub async fn until_is(&self, name: &str, condition: &str) -> Result<Value> {
        self.until(name, &format!("is {condition}"), |object| {
            object.is(condition)
        })
        .await
    }

    /// Waits until some object passes `test`, and returns it.
    pub async fn until_any(
        &self,
        description: &str,
        test: impl Fn(&Value) -> bool,
    ) -> Result<Value> {
        let all = self
            .until_all(description, |all| all.iter().any(&test))
            .await?;
        all.into_iter()
            .find(test)
            .context("the predicate gave two results for one object")
    }

    /// Waits until there is no object called `name`.
    pub async fn until_gone(&self, name: &str) -> Result<()> {
        self.until_all(&format!("{name} is gone"), |all| {
            all.iter().all(|object| object.name() != name)
        })
        .await
        .map(drop)
    }

    /// Waits until the objects, in order of name, pass `test`, and returns them.
    pub async fn until_all(
        &self,
        description: &str,
        test: impl Fn(&[Value]) -> bool,
    ) -> Result<Vec<Value>> {
        let mut history = self.history().await?;
        history.until(description, test).await?;
        Ok(history.latest())
    }

    /// Starts to record every stored version from now on.
    pub async fn history(&self) -> Result<History> {
        self.history_of("").await
    }

    /// Like [`history`](Self::history), for the objects that match a label selector.
    pub async fn history_of(&self, selector: &str) -> Result<History> {
        let events = watcher::watcher(
            self.api.clone(),
            watcher::Config::default().labels(selector),
        )
        .boxed();
        let mut history = History {
            kind: self.kind,
            events,
            listed: Vec::new(),
            objects: BTreeMap::new(),
            states: Vec::new(),
        };
        history.until("listed", |_| true).await?;
        Ok(history)
    }
}

/// A watch that remembers the list of all objects after each event, so that a test can assert on
/// intermediate states.
pub struct History {
    kind: Kind,
    events: BoxStream<'static, watcher::Result<Event<DynamicObject>>>,
    /// The objects received so far from a list that is still in progress.
    listed: Vec<Value>,
    objects: BTreeMap<String, Value>,
    states: Vec<Vec<Value>>,
}

impl History {
    /// Reads watch events until the objects pass `test`, and returns all states up to that one.
    pub async fn until(
        &mut self,
        description: &str,
        test: impl Fn(&[Value]) -> bool,
    ) -> Result<&[Vec<Value>]> {
        let read = async {
            while !self.states.last().is_some_and(|state| test(state)) {
                self.advance().await;
            }
        };
        if tokio::time::timeout(TIMEOUT, read).await.is_err() {
            let summarize = |object: &Value| {
                format!(
                    "\n  {}: {}",
                    object.name(),
                    object.get("status").unwrap_or(object.at("/message"))
                )
            };
            let last: String = self.latest().iter().map(summarize).collect();
            return Err(anyhow!(
                "gave up waiting for {}: {description}. They are:{last}",
                self.kind.plural
            ));
        }
        Ok(&self.states)
    }

    /// The last state that was read.
    pub fn latest(&self) -> Vec<Value> {
        self.states.last().cloned().unwrap_or_default()
    }

    async fn advance(&mut self) {
        self.next_changes().await;
        self.states.push(self.objects.values().cloned().collect());
    }

    /// Reads one event, or one list, and returns the objects that changed and whether each was
    /// removed.
    pub async fn next_changes(&mut self) -> Vec<(Value, bool)> {
        let changes = loop {
            match self.events.next().await {
                Some(Ok(Event::Init)) => self.listed.clear(),
                Some(Ok(Event::InitApply(object))) => self.listed.push(json!(object)),
                Some(Ok(Event::InitDone)) => {
                    let listed = std::mem::take(&mut self.listed);
                    let vanished = self
                        .objects
                        .values()
                        .filter(|old| listed.iter().all(|new| new.uid() != old.uid()));
                    let changed = listed
                        .iter()
                        .filter(|new| self.objects.get(new.name()) != Some(new));
                    break vanished
                        .map(|old| (old.clone(), true))
                        .chain(changed.map(|new| (new.clone(), false)))
                        .collect();
                }
                Some(Ok(Event::Apply(object))) => break vec![(json!(object), false)],
                Some(Ok(Event::Delete(object))) => break vec![(json!(object), true)],
                Some(Err(_)) | None => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        };
        for (object, removed) in &changes {
            if *removed {
                self.objects.remove(object.name());
            } else {
                self.objects
                    .insert(object.name().to_owned(), object.clone());
            }
        }
        changes
    }
}
