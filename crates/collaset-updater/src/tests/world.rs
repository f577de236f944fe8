//! A namespace with a set `s`. Writes are carried out one at a time, each decided afresh, as if the
//! controller had crashed after the one before.

use std::{collections::BTreeMap, sync::Arc};

use clap::{Args, Command, FromArgMatches};
use drover_core::{conditions::stored_time, meta::MetaExt};
use drover_runtime::{
    Plan, Verb, View, Write,
    strategic::{self, Schema},
};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{keys, kubelet};
use crate::{
    Options,
    api::{CollaSet, PodDecoration, PodTransitionRule},
    caches::Namespace,
    claim::Claim,
    context::Context,
    decoration, loose,
    pod::Pod,
    revision::Revision,
    rules, set,
    traffic::{self, Service},
};

pub(super) trait Object {
    fn at(&self, pointer: &str) -> &Value;

    fn text(&self, pointer: &str) -> &str {
        self.at(pointer).as_str().unwrap_or_default()
    }

    fn list(&self, pointer: &str) -> &[Value] {
        self.at(pointer).as_array().map_or(&[], Vec::as_slice)
    }

    fn named(&self) -> &str {
        self.text("/metadata/name")
    }

    fn tag(&self, key: &str) -> &str {
        self.at("/metadata/labels")[key]
            .as_str()
            .unwrap_or_default()
    }

    fn image(&self) -> &str {
        self.list("/spec/containers")
            .iter()
            .find(|container| container["name"] == "c")
            .unwrap()
            .text("/image")
    }

    fn condition(&self, type_: &str) -> &Value {
        self.list("/status/conditions")
            .iter()
            .find(|condition| condition["type"] == type_)
            .unwrap_or(&Value::Null)
    }

    fn is(&self, type_: &str) -> bool {
        self.condition(type_)["status"] == "True"
    }

    /// The names of a pod's lifecycle labels, such as `operate`.
    fn steps(&self) -> Vec<&str> {
        let labels = self
            .at("/metadata/labels")
            .as_object()
            .unwrap()
            .keys()
            .filter(|key| key.contains("podopslifecycle"));
        labels
            .map(|key| {
                key.strip_prefix("podopslifecycle.kusionstack.io/")
                    .unwrap_or(key.split('.').next().unwrap())
            })
            .collect()
    }

    /// In service, with no trace of an operation.
    fn is_clean(&self) -> bool {
        let annotations = self.at("/metadata/annotations");
        self.steps() == ["service-available"]
            && crate::updater::ANNOTATIONS
                .iter()
                .all(|key| annotations[key].is_null())
    }
}

impl Object for Value {
    fn at(&self, pointer: &str) -> &Value {
        self.pointer(pointer).unwrap_or(&Value::Null)
    }
}

pub(super) fn options(flags: &[&str]) -> Options {
    let command = Options::augment_args(Command::new("test").no_binary_name(true));
    Options::from_arg_matches(&command.get_matches_from(flags)).unwrap()
}

pub(super) struct World {
    objects: BTreeMap<(String, String), Value>,
    pub(super) now: Timestamp,
    /// The controllers' writes since the last edit of the set, such as `delete Pod s-0`.
    pub(super) writes: Vec<String>,
    /// The pods after each of those.
    pub(super) moments: Vec<Vec<Value>>,
    pub(super) has_node: bool,
    pub(super) options: Options,
    serial: u64,
}

impl World {
    /// Nothing has happened yet.
    pub(super) fn new(replicas: usize) -> Self {
        let now = Timestamp::from_second(1_000_000).unwrap();
        let mut world = Self {
            objects: BTreeMap::new(),
            now,
            writes: Vec::new(),
            moments: Vec::new(),
            has_node: true,
            options: options(&[]),
            serial: 0,
        };
        world.add_set("s", replicas);
        world
    }

    pub(super) fn settled(replicas: usize) -> Self {
        let mut world = Self::new(replicas);
        world.settle();
        world
    }

    pub(super) fn add_set(&mut self, name: &str, replicas: usize) -> &mut Self {
        let labels = json!({"app": name});
        let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "c", "image": "a"}]}});
        self.create("CollaSet", name, json!({"spec": {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}}))
    }

    pub(super) fn create(&mut self, kind: &str, name: &str, mut object: Value) -> &mut Self {
        self.serial += 1;
        let born = stored_time(self.now);
        let metadata = json!({"name": name, "namespace": "n", "uid": format!("u{}", self.serial), "generation": 1, "creationTimestamp": born});
        json_patch::merge(&mut object, &json!({"metadata": metadata}));
        assert!(self.find(kind, name).is_none(), "{kind} {name} exists");
        self.store(kind, object)
    }

    pub(super) fn patch(&mut self, kind: &str, name: &str, patch: Value) -> &mut Self {
        let mut object = self.get(kind, name).clone();
        json_patch::merge(&mut object, &patch);
        self.store(kind, object)
    }

    pub(super) fn delete(&mut self, kind: &str, name: &str) -> &mut Self {
        self.patch(
            kind,
            name,
            json!({"metadata": {"deletionTimestamp": stored_time(self.now)}}),
        )
    }

    fn store(&mut self, kind: &str, mut object: Value) -> &mut Self {
        self.serial += 1;
        object["metadata"]["resourceVersion"] = self.serial.to_string().into();
        let key = (kind.to_owned(), object.named().to_owned());
        if self
            .objects
            .get(&key)
            .is_some_and(|old| old["spec"] != object["spec"])
        {
            object["metadata"]["generation"] =
                json!(object["metadata"]["generation"].as_i64().unwrap() + 1);
        }
        let is_gone = !object.at("/metadata/deletionTimestamp").is_null()
            && object.list("/metadata/finalizers").is_empty();
        if is_gone {
            self.objects.remove(&key)
        } else {
            self.objects.insert(key, object)
        };
        self
    }

    /// Merges `value` into the field of the set's spec at a dotted `path`.
    pub(super) fn edit(&mut self, path: &str, value: Value) -> &mut Self {
        (self.writes, self.moments) = (Vec::new(), Vec::new());
        self.patch(
            "CollaSet",
            "s",
            path.rsplit('.')
                .chain(["spec"])
                .fold(value, |value, key| json!({key: value})),
        )
    }

    pub(super) fn container(&mut self, mut container: Value) -> &mut Self {
        container["name"] = json!("c");
        self.edit("template.spec.containers", json!([container]))
    }

    pub(super) fn image(&mut self, image: &str) -> &mut Self {
        self.container(json!({"image": image}))
    }

    pub(super) fn patch_pod(&mut self, id: usize, patch: Value) -> &mut Self {
        let name = self.pod(id).named().to_owned();
        self.patch("Pod", &name, patch)
    }

    pub(super) fn label(&mut self, id: usize, key: &str, value: Option<&str>) -> &mut Self {
        self.patch_pod(id, json!({"metadata": {"labels": {key: value}}}))
    }

    pub(super) fn finalizers(&mut self, id: usize, finalizers: &[&str]) -> &mut Self {
        self.patch_pod(id, json!({"metadata": {"finalizers": finalizers}}))
    }

    pub(super) fn lose_pod(&mut self, id: usize) -> &mut Self {
        let name = self.pod(id).named().to_owned();
        self.delete("Pod", &name)
    }

    pub(super) fn wait(&mut self, seconds: i64) -> &mut Self {
        self.now += SignedDuration::from_secs(seconds);
        self
    }

    pub(super) fn find(&self, kind: &str, name: &str) -> Option<&Value> {
        self.objects.get(&(kind.to_owned(), name.to_owned()))
    }

    pub(super) fn get(&self, kind: &str, name: &str) -> &Value {
        self.find(kind, name).unwrap()
    }

    pub(super) fn all(&self, kind: &str) -> Vec<&Value> {
        self.objects
            .iter()
            .filter(|(key, _)| key.0 == kind)
            .map(|(_, object)| object)
            .collect()
    }

    pub(super) fn set(&self) -> &Value {
        self.get("CollaSet", "s")
    }

    /// Those of `s` that are not being deleted, in order of id.
    pub(super) fn members(&self) -> Vec<&Value> {
        let mut pods = self.all("Pod");
        pods.retain(|pod| {
            pod.text("/metadata/ownerReferences/0/name") == "s"
                && pod.at("/metadata/deletionTimestamp").is_null()
        });
        pods.sort_by_key(|pod| pod.tag(keys::INSTANCE_ID).parse::<i64>().ok());
        pods
    }

    pub(super) fn pod(&self, id: usize) -> &Value {
        self.members()
            .into_iter()
            .find(|pod| pod.tag(keys::INSTANCE_ID) == id.to_string())
            .unwrap()
    }

    pub(super) fn ids(&self) -> Vec<&str> {
        self.members()
            .into_iter()
            .map(|pod| pod.tag(keys::INSTANCE_ID))
            .collect()
    }

    pub(super) fn images(&self) -> Vec<&str> {
        self.members().into_iter().map(Object::image).collect()
    }

    pub(super) fn count(&self, image: &str) -> usize {
        self.images()
            .into_iter()
            .filter(|other| *other == image)
            .count()
    }

    pub(super) fn uids(&self) -> Vec<String> {
        self.members()
            .into_iter()
            .map(|pod| pod.text("/metadata/uid").to_owned())
            .collect()
    }

    pub(super) fn entries(&self) -> &[Value] {
        self.find("ResourceContext", "s")
            .map_or(&[], |context| context.list("/spec/contexts"))
    }

    pub(super) fn writes_like(&self, start: &str) -> usize {
        self.writes
            .iter()
            .filter(|write| write.starts_with(start))
            .count()
    }

    pub(super) fn fewest_ready(&self) -> usize {
        self.moments
            .iter()
            .map(|pods| {
                pods.iter()
                    .filter(|pod| pod.is("Ready") && pod.is(traffic::GATE))
                    .count()
            })
            .min()
            .unwrap()
    }

    /// The reason and message of the set's `Ready`.
    pub(super) fn says(&self) -> String {
        format!(
            "{}: {}",
            self.set().condition("Ready").text("/reason"),
            self.set().condition("Ready").text("/message")
        )
    }

    #[track_caller]
    pub(super) fn assert_says(&self, part: &str) {
        assert!(self.says().contains(part), "{}", self.says());
    }

    #[track_caller]
    pub(super) fn assert_clean(&self) {
        assert!(self.set().is("Ready"), "{}", self.says());
        assert_eq!(self.set()["spec"]["replicas"], self.members().len());
        for pod in self.members() {
            assert!(pod.is_clean(), "{pod:#}");
        }
    }

    pub(super) fn plan(&self) -> Plan {
        set::plan(&set::observe(
            self.decoded("CollaSet", "s").unwrap(),
            self,
            &self.options,
            self.now,
        ))
    }

    pub(super) fn warnings(&self) -> String {
        self.plan()
            .warnings()
            .iter()
            .map(|cause| format!("{}: {}\n", cause.reason, cause.message))
            .collect()
    }

    pub(super) fn settle(&mut self) -> &mut Self {
        self.run_until(|_| false)
    }

    /// Or until nothing happens any more.
    pub(super) fn run_until(&mut self, test: impl Fn(&Self) -> bool) -> &mut Self {
        for _ in 0..1000 {
            if test(self) || !self.step() {
                return self;
            }
        }
        panic!(
            "it does not fall quiet: {:?}",
            &self.writes[self.writes.len().saturating_sub(10)..]
        );
    }

    /// One write by a controller, or else one by the node.
    pub(super) fn step(&mut self) -> bool {
        self.now += SignedDuration::from_millis(1);
        let (now, mut turns) = (self.now, Vec::new());
        for object in self.decorations() {
            let observed = decoration::observe(object.clone(), self);
            turns.push((
                "PodDecoration",
                object.name().to_owned(),
                decoration::plan(&observed),
                json!(decoration::status(&observed, &[], now)),
            ));
        }
        for object in self.rules() {
            let observed = rules::observe(object.clone(), self);
            turns.push((
                "PodTransitionRule",
                object.name().to_owned(),
                rules::plan(&observed),
                json!(rules::status(&observed, now)),
            ));
        }
        for object in self.sets() {
            let observed = set::observe(object.clone(), self, &self.options, now);
            turns.push((
                "CollaSet",
                object.name().to_owned(),
                set::plan(&observed),
                json!(set::status(&observed, &[])),
            ));
        }
        let loose = self
            .pods()
            .into_iter()
            .filter_map(|pod| loose::observe(pod, self));
        turns.extend(loose.map(|observed| {
            (
                "Pod",
                String::new(),
                loose::plan(&observed, now),
                Value::Null,
            )
        }));

        for (kind, name, plan, status) in turns {
            if let Some(write) = plan.writes().next() {
                self.carry_out(write);
                return true;
            }
            if let Some(mut object) = self
                .find(kind, &name)
                .filter(|object| object["status"] != status)
                .cloned()
            {
                object["status"] = status;
                self.store(kind, object);
                return true;
            }
        }
        let running = self
            .all("Pod")
            .into_iter()
            .filter(|pod| self.has_node && pod["status"]["phase"] != "Failed");
        let mut reports = running.map(|pod| (pod, kubelet::status(pod, &json!(stored_time(now)))));
        let Some((mut pod, status)) = reports
            .find(|(pod, status)| pod["status"] != *status)
            .map(|(pod, status)| (pod.clone(), status))
        else {
            return false;
        };
        pod["status"] = status;
        self.store("Pod", pod);
        true
    }

    fn carry_out(&mut self, write: &Write) {
        let (said, body) = (write.to_string(), write.body());
        let [_, kind, path] = said.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{said}")
        };
        let (name, subresource) = path.split_once('/').unwrap_or((path, ""));
        let sets_owners = body
            .at("/metadata/ownerReferences")
            .as_array()
            .is_some_and(|owners| owners.iter().all(|owner| owner["$patch"].is_null()));
        match write.verb() {
            // Every claim gets a volume at once, unless its storage class is mistyped.
            Verb::Create if kind == super::CLAIM && body["spec"]["storageClassName"] != "typo" => {
                self.create(kind, name, body.clone()).patch(
                    kind,
                    name,
                    json!({"spec": {"volumeName": name}}),
                )
            }
            Verb::Create => self.create(kind, name, body.clone()),
            Verb::Delete => self.delete(kind, name),
            Verb::Update if subresource == "status" => {
                let mut conditions = self.get(kind, name).list("/status/conditions").to_vec();
                conditions.retain(|condition| condition["type"] != traffic::GATE);
                conditions.push(body.at("/status/conditions/0").clone());
                self.patch(
                    kind,
                    name,
                    json!({"metadata": body["metadata"], "status": {"conditions": conditions}}),
                )
            }
            Verb::Update if kind == "Pod" && !sets_owners => self.store(
                kind,
                strategic::apply(self.get(kind, name), body, Schema::POD).unwrap(),
            ),
            Verb::Update => self.patch(kind, name, body.clone()),
        };
        self.moments
            .push(self.all("Pod").into_iter().cloned().collect());
        self.writes.push(said);
    }

    fn decoded<V: View>(&self, kind: &str, name: &str) -> Option<Arc<V>> {
        self.find(kind, name)
            .map(|object| Arc::new(V::deserialize(object).unwrap()))
    }

    fn each<V: View>(&self) -> Vec<Arc<V>> {
        self.all(&V::kind(&()))
            .into_iter()
            .map(|object| Arc::new(V::deserialize(object).unwrap()))
            .collect()
    }

    fn controlled_by<V: View>(&self, uid: &str) -> Vec<Arc<V>> {
        self.each::<V>()
            .into_iter()
            .filter(|object| object.controller().map_or("", |owner| &owner.uid) == uid)
            .collect()
    }
}

impl Namespace for World {
    fn sets(&self) -> Vec<Arc<CollaSet>> {
        self.each()
    }

    fn decorations(&self) -> Vec<Arc<PodDecoration>> {
        self.each()
    }

    fn rules(&self) -> Vec<Arc<PodTransitionRule>> {
        self.each()
    }

    fn services(&self) -> Vec<Arc<Service>> {
        self.each()
    }

    fn context(&self, name: &str) -> Option<Arc<Context>> {
        self.decoded("ResourceContext", name)
    }

    fn pods(&self) -> Vec<Arc<Pod>> {
        self.each()
    }

    fn pod(&self, name: &str) -> Option<Arc<Pod>> {
        self.decoded("Pod", name)
    }

    fn pods_of(&self, owner: &str) -> Vec<Arc<Pod>> {
        self.controlled_by(owner)
    }

    fn claim(&self, name: &str) -> Option<Arc<Claim>> {
        self.decoded("PersistentVolumeClaim", name)
    }

    fn claims_of(&self, owner: &str) -> Vec<Arc<Claim>> {
        self.controlled_by(owner)
    }

    fn has_revision(&self, name: &str) -> bool {
        self.find("ControllerRevision", name).is_some()
    }

    fn revision(&self, name: &str) -> Option<Arc<Revision>> {
        self.decoded("ControllerRevision", name)
    }

    fn revisions_of(&self, owner: &str) -> Vec<Arc<Revision>> {
        self.controlled_by(owner)
    }
}
