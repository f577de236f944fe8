use std::sync::Arc;

use drover_core::conditions;
use drover_runtime::{Failure, Refusal, Verb, Write};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    api::{CollaSetStatus, INSTANCE_ID_LABEL, REVISION_LABEL},
    decide,
    observe::Observed,
    status,
};

/// A set `s`, with the pods and revisions that its own plans have created.
struct World {
    set: Value,
    pods: Vec<Value>,
    revisions: Vec<Value>,
}

impl World {
    fn settled(replicas: i32) -> Self {
        let labels = json!({"app": "s"});
        let template =
            json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "c", "image": "a"}]}});
        let spec = json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": template});
        let set = json!({"metadata": {"name": "s", "uid": "u"}, "spec": spec});
        let mut world = Self { set, pods: Vec::new(), revisions: Vec::new() }.created().created();
        world.set["status"] = json!(world.status());
        world
    }

    fn edit(mut self, pointer: &str, value: Value) -> Self {
        *pointer.split('.').fold(&mut self.set["spec"], |json, key| &mut json[key]) = value;
        self
    }

    fn container(self, container: Value) -> Self {
        self.edit("template.spec.containers", json!([container])).created()
    }

    /// Carries out the planned creates; pods come up ready.
    fn created(mut self) -> Self {
        for write in self.writes().iter().filter(|write| write.verb() == Verb::Create) {
            let mut object = write.body().clone();
            object["status"] =
                json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
            if object["kind"] == "Pod" { &mut self.pods } else { &mut self.revisions }.push(object);
        }
        self
    }

    /// Carries out a planned change of the salt.
    fn salted(mut self) -> Self {
        for write in self.writes().iter().filter(|write| write.to_string() == "update CollaSet s") {
            self.set["metadata"]["annotations"] = write.body()["metadata"]["annotations"].clone();
        }
        self
    }

    fn observe(&self) -> Observed {
        fn decode<T: serde::de::DeserializeOwned>(json: &Value) -> Arc<T> {
            Arc::new(serde_json::from_value(json.clone()).unwrap())
        }
        let is_taken =
            |name: &str| self.revisions.iter().any(|revision| revision["metadata"]["name"] == name);
        Observed::new(
            decode(&self.set),
            self.pods.iter().map(decode).collect(),
            self.revisions.iter().map(decode).collect(),
            is_taken,
        )
    }

    fn writes(&self) -> Vec<Write> {
        decide::plan(&self.observe(), Timestamp::UNIX_EPOCH).writes().cloned().collect()
    }

    /// The planned writes without their objects' names.
    fn actions(&self) -> Vec<String> {
        self.writes().iter().map(|write| write.to_string().rsplit_once(' ').unwrap().0.to_owned()).collect()
    }

    fn status(&self) -> CollaSetStatus {
        status::status(&self.observe(), &[], Timestamp::UNIX_EPOCH).unwrap()
    }

    fn stalled(&self) -> String {
        conditions::find(&self.status().conditions, "Stalled").unwrap().message.clone()
    }

    fn terminate(mut self, index: usize) -> Self {
        self.pods[index]["metadata"]["deletionTimestamp"] = json!("1970-01-01T00:00:00Z");
        self
    }
}

fn label<'a>(pod: &'a Value, key: &str) -> &'a str {
    pod["metadata"]["labels"][key].as_str().unwrap()
}

#[test]
fn a_settled_set_plans_nothing_and_is_ready() {
    let world = World::settled(3);
    assert_eq!(
        world.pods.iter().map(|pod| label(pod, INSTANCE_ID_LABEL)).collect::<Vec<_>>(),
        ["0", "1", "2"]
    );
    assert_eq!(world.writes(), []);
    let status = world.status();
    assert_eq!((status.updated_available_replicas, &status.current_revision), (3, &status.updated_revision));
    assert!(conditions::is_true(&status.conditions, "Ready"));
}

#[test]
fn the_policy_and_the_change_decide_how_a_pod_is_updated() {
    let (image, command) =
        (json!({"name": "c", "image": "b"}), json!({"name": "c", "image": "a", "command": ["x"]}));
    let updating = |policy: &str, container: &Value| {
        World::settled(1).edit("updateStrategy.podUpgradePolicy", json!(policy)).container(container.clone())
    };
    assert_eq!(updating("", &image).actions(), ["update Pod"]);
    assert_eq!(updating("", &command).actions(), ["delete Pod"]);
    assert_eq!(updating("Recreate", &image).actions(), ["delete Pod"]);
    assert_eq!(updating("InPlaceOnly", &image).actions(), ["update Pod"]);
    assert_eq!(updating("InPlaceOnly", &command).writes(), []);
    assert!(
        updating("InPlaceOnly", &command).stalled().starts_with("spec.template.spec.containers[0].command")
    );
}

#[test]
fn a_successor_has_one_name_whether_or_not_its_predecessor_has_gone() {
    let world = World::settled(2).terminate(1);
    assert_eq!(world.actions(), ["update CollaSet"]);
    let mut world = world.salted();
    let successor = world.writes();
    assert_eq!(label(successor[0].body(), INSTANCE_ID_LABEL), "1");
    assert_ne!(successor[0].body()["metadata"]["name"], world.pods.remove(1)["metadata"]["name"]);
    assert_eq!(world.writes(), successor);
}

#[test]
fn a_partition_holds_pods_back_also_when_they_are_lost() {
    let world = World::settled(3).edit("updateStrategy.rollingUpdate.byPartition.partition", json!(2));
    let world = world.container(json!({"name": "c", "image": "b"}));
    assert_eq!(world.actions(), ["update Pod"]);
    let world = world.terminate(0).terminate(1).salted().created();
    let images: Vec<_> = world.pods[3..].iter().map(|pod| &pod["spec"]["containers"][0]["image"]).collect();
    assert_eq!(images, ["b", "a"]);
    assert_eq!(world.writes(), []);
    assert!(conditions::is_true(&world.status().conditions, "Ready"));
    assert_ne!(world.status().current_revision, world.status().updated_revision);
}

#[test]
fn an_unready_pod_is_scaled_in_first_and_a_finished_one_is_replaced() {
    let mut world = World::settled(3).edit("replicas", json!(2));
    world.pods[1]["status"]["conditions"] = json!([]);
    let victim = format!("delete Pod {}", world.pods[1]["metadata"]["name"].as_str().unwrap());
    assert_eq!(world.writes().iter().map(ToString::to_string).collect::<Vec<_>>(), [victim]);

    let mut world = World::settled(1);
    world.pods[0]["status"]["phase"] = json!("Failed");
    assert_eq!(world.salted().actions(), ["delete Pod", "create Pod"]);
}

#[test]
fn a_pod_that_ends_young_is_reported_and_replaced_only_after_a_while() {
    let mut world = World::settled(1);
    world.pods[0]["metadata"]["creationTimestamp"] = json!("1970-01-01T00:00:00Z");
    world.pods[0]["status"] = json!({"phase": "Failed", "message": "no room"});
    assert_eq!(world.writes(), []);
    assert!(
        conditions::find(&world.status().conditions, "Reconciling").unwrap().message.ends_with("no room")
    );
    let later = decide::plan(&world.observe(), Timestamp::UNIX_EPOCH).deadline().unwrap();
    assert_eq!(decide::plan(&world.observe(), later).writes().count(), 2);
}

#[test]
fn a_name_that_a_stranger_holds_is_given_up() {
    let mut world = World::settled(1);
    world.pods.clear();
    let first = world.writes().remove(0);
    let taken = Failure::new(&first, "exists", Refusal::NameTaken);
    world.set["status"] = json!(status::status(&world.observe(), &[taken], Timestamp::UNIX_EPOCH));
    assert_ne!(world.writes()[0].to_string(), first.to_string());
}

#[test]
fn a_pod_that_stops_matching_is_let_go_and_replaced() {
    let mut world = World::settled(1);
    world.pods[0]["metadata"]["labels"]["app"] = json!("debug");
    let world = world.salted();
    assert_eq!(world.actions(), ["update Pod", "create Pod"]);
    assert_eq!(world.writes()[0].body()["metadata"]["ownerReferences"], json!([]));
}

#[test]
fn a_relabelled_pod_is_not_updated_and_ready_until_the_kubelet_is_done() {
    let mut world = World::settled(1).container(json!({"name": "c", "image": "b"}));
    let patch = world.writes()[0].body()["metadata"].clone();
    world.pods[0]["metadata"]["labels"][REVISION_LABEL] = patch["labels"][REVISION_LABEL].clone();
    world.pods[0]["metadata"]["annotations"] = patch["annotations"].clone();
    let status = world.status();
    assert_eq!(
        (status.updated_replicas, status.updated_ready_replicas, status.operating_replicas),
        (1, 0, 1)
    );
    assert_ne!(status.current_revision, status.updated_revision);
    assert!(conditions::find(&status.conditions, "Reconciling").unwrap().message.contains("container \"c\""));
}

#[test]
fn an_old_template_reuses_its_revision_and_history_is_bounded() {
    let on = |image: &str| json!({"name": "c", "image": image});
    let world = World::settled(0).container(on("b")).container(on("c")).container(on("d")).container(on("b"));
    assert_eq!((world.revisions.len(), world.actions()), (4, vec!["update ControllerRevision".to_owned()]));
    assert_eq!(world.writes()[0].body()["revision"], 5);
    let world = world.edit("historyLimit", json!(1));
    let oldest_unused = world.revisions[2]["metadata"]["name"].as_str().unwrap();
    assert_eq!(
        world.writes()[1..].iter().map(ToString::to_string).collect::<Vec<_>>(),
        [format!("delete ControllerRevision {oldest_unused}")]
    );
}

#[test]
fn a_taken_revision_name_raises_the_collision_count() {
    let mut world = World::settled(0);
    world.revisions[0]["data"] = json!({});
    let world = world.created();
    assert_ne!(world.revisions[1]["metadata"]["name"], world.revisions[0]["metadata"]["name"]);
    assert_eq!(world.status().collision_count, 1);
}

#[test]
fn a_paused_set_neither_scales_nor_updates() {
    let world = World::settled(1).edit("paused", json!(true)).edit("replicas", json!(2));
    let world = world.container(json!({"name": "c", "image": "b"}));
    assert_eq!(world.writes(), []);
    assert!(conditions::is_true(&world.status().conditions, "Paused"));
}

#[test]
fn a_spec_that_cannot_work_touches_no_pod_and_names_its_field() {
    let cases = [
        ("selector", Value::Null, "spec.selector: is required"),
        ("selector.matchLabels.app", json!("other"), "spec.selector: does not match"),
        ("selector.matchExpressions", json!([{"key": "a", "operator": "Near"}]), "spec.selector: "),
        (
            "selector.matchExpressions",
            json!([{"key": REVISION_LABEL, "operator": "DoesNotExist"}]),
            "spec.selector: does not match",
        ),
        ("replicas", json!(20_001), "spec.replicas is 20001"),
        ("replicas", json!(-1), "spec.replicas: "),
        ("template.spec", json!([]), "spec.template.spec: "),
        ("volumeClaimTemplates", json!([{}]), "spec.volumeClaimTemplates is not supported"),
    ];
    for (field, value, start) in cases {
        let world = World::settled(1).edit("replicas", json!(0)).edit(field, value);
        assert_eq!(world.writes(), []);
        assert!(world.stalled().starts_with(start), "{}", world.stalled());
    }
}
