use std::sync::Arc;

use drover_core::{meta::MetaExt, pod::PodView};
use drover_runtime::Write;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{decide, observe::Observed, pool_pod, status};
use crate::api::{CNClaim, ClaimPhase, keys};

/// A claim `a` and some pods.
struct World {
    claim: Value,
    pods: Vec<Value>,
    second: i64,
}

fn pod(name: &str, age: u8, labels: Value) -> Value {
    let mut pod = json!({
        "metadata": {
            "name": name,
            "creationTimestamp": format!("1970-01-01T00:{:02}:00Z", 59 - age),
            "labels": {"pool": "a", keys::PHASE: "Idle", keys::POOL_NAME: "warm"},
        },
        "spec": {"nodeName": "n"},
        "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
    });
    merge(&mut pod["metadata"]["labels"], &labels);
    pod
}

fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(fields) = patch else { return target.clone_from(patch) };
    for (key, value) in fields {
        merge(&mut target[key], value);
        target.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    }
}

impl World {
    fn new(spec: Value, pods: Vec<Value>) -> Self {
        let metadata = json!({"name": "a", "uid": "u", "creationTimestamp": "1970-01-01T00:00:00Z"});
        let mut claim = json!({"metadata": metadata, "spec": {"selector": {"matchLabels": {"pool": "a"}}}});
        merge(&mut claim["spec"], &spec);
        Self { claim, pods, second: 0 }
    }

    fn observe(&self) -> Observed {
        let claim: CNClaim = serde_json::from_value(self.claim.clone()).unwrap();
        let pods = |test: &dyn Fn(&PodView) -> bool| -> Vec<Arc<PodView>> {
            self.pods
                .iter()
                .map(|pod| serde_json::from_value(pod.clone()).unwrap())
                .filter(test)
                .map(Arc::new)
                .collect()
        };
        let named = pods(&|pod| pod.name() == claim.spec.pod_name).pop();
        Observed::new(Arc::new(claim), pods(&|pod| pod.label(keys::CLAIMED_BY) == Some("a")), named, || {
            pods(&pool_pod::is_bindable)
        })
    }

    /// Applies the plans until none is left, stores the status, and returns what was written to.
    fn pass(&mut self) -> Vec<String> {
        let now = Timestamp::from_second(self.second).unwrap();
        let mut written = Vec::new();
        loop {
            let writes: Vec<Write> = decide::plan(&self.observe(), now).writes().cloned().collect();
            if writes.is_empty() {
                break;
            }
            for write in writes {
                let name = write.to_string().rsplit(' ').next().unwrap().to_owned();
                let pod = self.pods.iter_mut().find(|pod| pod["metadata"]["name"] == name);
                merge(pod.unwrap_or(&mut self.claim), write.body());
                written.push(name);
            }
            assert!(written.len() < 9, "{written:?}");
        }
        if let Some(status) = status::status(&self.observe(), &[], now) {
            self.claim["status"] = json!(status);
        }
        written
    }

    fn bound(spec: Value, labels: Value) -> Self {
        let mut world = Self::new(spec, vec![pod("p", 0, labels)]);
        assert_eq!(world.pass(), ["a", "p", "a"]);
        world
    }

    fn phase(&self) -> ClaimPhase {
        self.observe().claim.phase()
    }
}

#[test]
fn a_binding_labels_the_pod_before_it_names_it_and_then_rests() {
    let mut world =
        World::bound(json!({"ownerName": "me", "cnLabels": [{"key": "z"}, {"key": "y"}]}), json!({}));
    let labels = &world.pods[0]["metadata"]["labels"];
    assert_eq!([&labels[keys::PHASE], &labels[keys::CLAIMED_BY], &labels[keys::OWNER]], ["Bound", "a", "me"]);
    let spec = &world.claim["spec"];
    assert_eq!([&spec["podName"], &spec["nodeName"], &spec["poolName"]], ["p", "n", "warm"]);
    let status = world.claim["status"].clone();
    assert_eq!(
        [&status["phase"], &status["store"]["string"], &status["store"]["labels"][0]["key"]],
        ["Bound", "p", "y"]
    );
    world.second = 99;
    assert_eq!((world.pass(), &world.claim["status"]), (vec![], &status));
}

#[test]
fn only_a_ready_current_matching_pod_is_taken() {
    let mut unready = pod("unready", 0, json!({}));
    unready["status"]["conditions"] = json!([]);
    let unfit = vec![
        unready,
        pod("outdated", 0, json!({keys::OUTDATED: "y"})),
        pod("other-selector", 0, json!({"pool": "b"})),
        pod("other-pool", 0, json!({keys::POOL_NAME: "cold"})),
        pod("draining", 0, json!({keys::PHASE: "Draining"})),
        pod("matrixone", 0, json!({"matrixorigin.io/component": "CNSet"})),
    ];
    let mut world = World::new(json!({"poolName": "warm"}), unfit);
    assert_eq!((world.pass(), world.phase()), (vec!["a".to_owned()], ClaimPhase::Pending));
    assert_eq!(world.claim["status"]["conditions"][0]["reason"], "NoIdlePod");
}

#[test]
fn the_last_owners_pod_is_preferred_and_then_the_oldest() {
    let pods = vec![
        pod("new", 1, json!({})),
        pod("old", 2, json!({})),
        pod("mine", 0, json!({keys::LAST_OWNER: "me"})),
    ];
    assert_eq!(World::new(json!({"ownerName": "me"}), pods.clone()).pass()[1], "mine");
    assert_eq!(World::new(json!({}), pods).pass()[1], "old");
}

#[test]
fn an_interrupted_binding_is_resumed_and_a_second_pod_released() {
    let held = json!({keys::PHASE: "Bound", keys::CLAIMED_BY: "a"});
    let mut world = World::new(
        json!({}),
        vec![pod("p1", 0, held.clone()), pod("p2", 0, held), pod("idle", 9, json!({}))],
    );
    world.pass();
    let phases: Vec<_> = world.pods.iter().map(|pod| &pod["metadata"]["labels"][keys::PHASE]).collect();
    assert_eq!(phases, ["Bound", "Draining", "Idle"]);
    assert_eq!(world.claim["spec"]["podName"], "p1");
}

#[test]
fn naming_anothers_pod_does_not_take_it_nor_does_sharing_its_holders_name() {
    let mut world = World::new(
        json!({"podName": "p"}),
        vec![pod("p", 0, json!({keys::PHASE: "Bound", keys::CLAIMED_BY: "b"}))],
    );
    assert_eq!((world.pass(), world.phase()), (vec!["a".to_owned()], ClaimPhase::Pending));

    let mut namesake = World::new(json!({}), World::bound(json!({}), json!({})).pods);
    namesake.claim["metadata"]["uid"] = json!("later");
    assert_eq!((namesake.pass(), namesake.phase()), (vec!["a".to_owned()], ClaimPhase::Pending));
}

#[test]
fn the_phase_follows_the_pod_and_lost_is_final() {
    let mut world = World::bound(json!({}), json!({}));
    for (patch, phase) in [
        (json!({"metadata": {"labels": {keys::OUTDATED: "y"}}}), ClaimPhase::Outdated),
        (json!({"metadata": {"labels": {keys::OUTDATED: null}}}), ClaimPhase::Bound),
        (json!({"status": {"phase": "Failed"}}), ClaimPhase::Lost),
        (json!({"status": {"phase": "Running"}}), ClaimPhase::Lost),
    ] {
        merge(&mut world.pods[0], &patch);
        world.pass();
        assert_eq!(world.phase(), phase);
    }
}

#[test]
fn a_vanished_or_replaced_pod_is_lost_at_once_and_one_never_seen_after_a_grace() {
    for pods in [vec![], vec![pod("p", 0, json!({}))], vec![pod("p", 0, json!({keys::PHASE: "Draining"}))]] {
        let mut world = World { pods, ..World::bound(json!({}), json!({})) };
        assert_eq!((world.pass(), world.phase()), (vec![], ClaimPhase::Lost));
    }
    let mut world = World::new(json!({"podName": "p"}), vec![]);
    world.pass();
    assert_eq!(world.phase(), ClaimPhase::Pending);
    world.second = decide::plan(&world.observe(), Timestamp::UNIX_EPOCH).deadline().unwrap().as_second();
    world.pass();
    assert_eq!((world.second, world.phase()), (10, ClaimPhase::Lost));
}

#[test]
fn a_claim_that_is_refused_still_notices_the_loss_of_its_pod() {
    let mut world = World::bound(json!({}), json!({}));
    world.claim["spec"]["sourcePod"] = json!({"podName": "other"});
    assert_eq!((world.pass(), world.phase()), (vec![], ClaimPhase::Bound));
    world.pods.clear();
    assert_eq!((world.pass(), world.phase()), (vec![], ClaimPhase::Lost));
}

#[test]
fn a_claim_that_only_names_a_pod_of_matrixone_can_be_deleted() {
    let mut world = World::bound(json!({}), json!({}));
    world.pods = vec![pod("p", 0, json!({"matrixorigin.io/component": "CNSet"}))];
    world.claim["metadata"]["deletionTimestamp"] = json!("1970-01-01T00:00:00Z");
    assert_eq!(world.pass(), ["a"]);
}

#[test]
fn a_release_undoes_exactly_what_the_binding_did_before_the_finalizer_goes() {
    let additional = json!({"tier": "gold", "extra": "1", "dropped": "1", keys::CLAIMED_BY: "forged"});
    let mut world =
        World::bound(json!({"ownerName": "me", "additionalPodLabels": additional}), json!({"tier": "plain"}));
    assert_eq!(world.pods[0]["metadata"]["labels"]["tier"], "gold");
    merge(&mut world.claim, &json!({"spec": {"additionalPodLabels": {"dropped": null}}}));
    assert_eq!(
        (world.pass(), &world.pods[0]["metadata"]["labels"]["dropped"]),
        (vec!["p".to_owned()], &Value::Null)
    );

    world.claim["metadata"]["deletionTimestamp"] = json!("1970-01-01T00:00:00Z");
    assert_eq!(world.pass(), ["p", "a"]);
    let released = pod("p", 0, json!({"tier": "plain", keys::PHASE: "Draining", keys::LAST_OWNER: "me"}));
    assert_eq!(world.pods[0]["metadata"]["labels"], released["metadata"]["labels"]);
    assert_eq!(world.pods[0]["metadata"]["annotations"], json!({keys::RECLAIMED_AT: "1970-01-01T00:00:00Z"}));
}
