use drover_core::pod::PodView;
use drover_runtime::{
    strategic::{self, Schema},
    template::PodTemplate,
};
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use super::{ANNOTATIONS, Admission, InPlaceChange, Progress};

const LAST_STATUS_ANNOTATION: &str = ANNOTATIONS[0];
const RECORD_ANNOTATION: &str = ANNOTATIONS[1];

fn diff(old: Value, new: Value) -> Result<InPlaceChange, String> {
    InPlaceChange::between(
        &PodTemplate::parse(&old).unwrap(),
        &PodTemplate::parse(&new).unwrap(),
    )
}

fn template(container: Value) -> Value {
    json!({"spec": {"containers": [container, {"name": "side", "image": "s"}]}})
}

fn on(image: &str) -> Value {
    template(json!({"name": "c", "image": image}))
}

/// A pod and its kubelet.
struct Pod(Value);

impl Pod {
    fn running_a() -> Self {
        let status = |name| json!({"name": name, "containerID": "1", "imageID": "digest", "state": {"running": {}}});
        let mut pod = on("a");
        pod["metadata"] = json!({"generation": 1, "annotations": {}});
        pod["status"] =
            json!({"observedGeneration": 1, "containerStatuses": [status("c"), status("side")]});
        Self(pod)
    }

    fn view(&self) -> PodView {
        serde_json::from_value(self.0.clone()).unwrap()
    }

    fn update(mut self, old: &str, new: &str) -> Self {
        let patch = diff(on(old), on(new)).unwrap().patch(&self.view());
        self.0["metadata"]["annotations"] = patch["metadata"]["annotations"].clone();
        self.0["metadata"]["generation"] =
            json!(self.0["metadata"]["generation"].as_i64().unwrap() + 1);
        self.0["spec"]["containers"][0]["image"] = json!(new);
        self
    }

    fn seen(mut self) -> Self {
        self.0["status"]["observedGeneration"] = self.0["metadata"]["generation"].clone();
        self
    }

    fn container(mut self, id: &str, state: &str) -> Self {
        self.0["status"]["containerStatuses"][0]["containerID"] = json!(id);
        self.0["status"]["containerStatuses"][0]["state"] = json!({state: {}});
        self
    }

    #[track_caller]
    fn is(self, finished: bool) -> Self {
        assert_eq!(Progress::of(&self.view()).unwrap().is_complete(), finished);
        self
    }
}

#[test]
fn what_only_a_new_pod_can_take_is_named_by_its_field() {
    let mut with_init = on("a");
    with_init["spec"]["initContainers"] = json!([{"name": "i", "image": "a"}]);
    let cases = [
        (
            template(json!({"name": "c", "image": "b", "env": [{"name": "X"}]})),
            "spec.containers[0].env",
        ),
        (
            template(json!({"name": "renamed", "image": "a"})),
            "spec.containers[0].name",
        ),
        (
            json!({"spec": {"containers": [{"name": "c", "image": "a"}]}}),
            "spec.containers",
        ),
        (with_init, "spec.initContainers"),
        (
            template(
                json!({"name": "c", "image": "a", "resources": {"limits": {"example.com/gpu": 1}}}),
            ),
            "spec.containers[0].resources.limits.example.com/gpu",
        ),
    ];
    for (new, field) in cases {
        assert_eq!(diff(on("a"), new), Err(field.into()));
    }
}

#[test]
fn another_spelling_is_no_change_but_an_empty_volume_source_is_one() {
    let old = template(
        json!({"name": "c", "env": [], "resources": {"limits": {"cpu": 1}, "requests": {}}}),
    );
    let new =
        template(json!({"name": "c", "args": null, "resources": {"limits": {"cpu": "1000m"}}}));
    assert_eq!(diff(old, new), Ok(InPlaceChange::default()));
    let volume =
        |volume: Value| json!({"spec": {"containers": [{"name": "c"}], "volumes": [volume]}});
    assert!(
        diff(
            volume(json!({"emptyDir": {}})),
            volume(json!({"downwardAPI": {}}))
        )
        .is_err()
    );
}

#[test]
fn a_metadata_patch_holds_only_what_the_template_changed() {
    let with = |metadata: Value| json!({"metadata": metadata, "spec": on("a")["spec"]});
    let old = with(
        json!({"labels": {"same": "1", "changed": "1", "dropped": "1"}, "finalizers": ["x/old"]}),
    );
    let new = with(json!({"labels": {"same": "1", "changed": "2"}, "finalizers": ["x/new"]}));
    assert_eq!(
        diff(old, new).unwrap().patch(&Pod::running_a().view()),
        json!({"spec": {}, "metadata": {
            "labels": {"changed": "2", "dropped": null},
            "finalizers": ["x/new"],
            "$deleteFromPrimitiveList/finalizers": ["x/old"],
        }})
    );
}

#[test]
fn the_last_status_lists_every_container_and_the_image_id_of_changed_ones() {
    let pod = Pod::running_a().update("a", "b");
    assert_eq!(
        serde_json::from_str::<Value>(
            pod.0["metadata"]["annotations"][LAST_STATUS_ANNOTATION]
                .as_str()
                .unwrap()
        )
        .unwrap(),
        json!({"containerStates": {"c": {"latestImage": "b", "lastImageID": "digest"}, "side": {"latestImage": "s"}}})
    );
}

#[test]
fn a_new_running_container_finishes_an_update_though_the_digest_is_the_same() {
    assert_eq!(Progress::of(&Pod::running_a().view()), None);
    let pod = Pod::running_a()
        .update("a", "a2")
        .is(false)
        .seen()
        .is(false);
    pod.container("2", "waiting")
        .is(false)
        .container("2", "running")
        .is(true);
}

#[test]
fn a_restart_from_before_the_kubelet_saw_the_write_does_not_count() {
    Pod::running_a()
        .update("a", "b")
        .container("2", "running")
        .is(false);
}

#[test]
fn a_second_update_is_judged_on_its_own() {
    let first_done = Pod::running_a()
        .update("a", "b")
        .seen()
        .container("2", "running");
    first_done
        .update("b", "c")
        .seen()
        .is(false)
        .container("3", "running")
        .is(true);
}

#[test]
fn a_rollback_that_restarts_nothing_finishes() {
    Pod::running_a()
        .update("a", "b")
        .update("b", "a")
        .is(false)
        .seen()
        .is(true);
}

#[test]
fn without_our_record_the_image_id_decides_and_a_corrupt_one_does_not_block() {
    let mut pod = Pod::running_a().update("a", "b").seen();
    pod.0["metadata"]["annotations"][RECORD_ANNOTATION] = json!("{");
    let mut pod = pod.is(false);
    pod.0["status"]["containerStatuses"][0]["imageID"] = json!("other");
    let mut pod = pod.is(true);
    pod.0["metadata"]["annotations"][LAST_STATUS_ANNOTATION] = json!("{");
    pod.is(true);
}

#[test]
fn spelling_out_a_default_is_no_change() {
    let mut spelled = template(json!({
        "name": "c", "image": "a:1", "imagePullPolicy": "IfNotPresent", "terminationMessagePolicy": "File",
        "ports": [{"containerPort": 80, "protocol": "TCP"}],
    }));
    spelled["spec"]["restartPolicy"] = json!("Always");
    let plain = template(json!({"name": "c", "image": "a:1", "ports": [{"containerPort": 80}]}));
    assert_eq!(diff(plain, spelled), Ok(InPlaceChange::default()));
}

#[test]
fn the_image_of_a_native_sidecar_goes_in_place_and_that_of_an_init_container_does_not() {
    let with = |image: &str, policy: Option<&str>| json!({"spec": {"containers": [{"name": "c"}], "initContainers": [{"name": "i", "image": image, "restartPolicy": policy}]}});
    assert_eq!(
        diff(with("a", None), with("b", None)),
        Err("spec.initContainers[0].image".into())
    );
    let mut pod = with("a", Some("Always"));
    let change = diff(pod.clone(), with("b", Some("Always"))).unwrap();
    pod["metadata"] = json!({});
    let patch = change.patch(&serde_json::from_value(pod).unwrap());
    assert!(change.restarts());
    assert_eq!(
        patch["spec"]["initContainers"],
        json!([{"name": "i", "image": "b"}])
    );
}

#[test]
fn a_native_sidecar_goes_in_place_only_under_a_kubelet_that_restarts_it() {
    let with = |app: &str, sidecar: &str| {
        let sidecar = json!({"name": "i", "image": sidecar, "restartPolicy": "Always"});
        json!({"spec": {"containers": [{"name": "c", "image": app}], "initContainers": [sidecar]}})
    };
    let is_in_place = |new: Value, status: Value| {
        let pod = json!({"metadata": {}, "spec": with("a", "a")["spec"], "status": status});
        let change = diff(with("a", "a"), new).unwrap();
        change
            .obstacle_in(&serde_json::from_value(pod).unwrap())
            .is_none()
    };
    let resized = json!({"name": "c", "resources": {"requests": {"cpu": "1"}}});
    assert!(!is_in_place(with("a", "b"), json!({})));
    assert!(is_in_place(with("b", "a"), json!({})));
    assert!(is_in_place(
        with("a", "b"),
        json!({"observedGeneration": 1})
    ));
    assert!(is_in_place(
        with("a", "b"),
        json!({"containerStatuses": [resized]})
    ));
}

#[test]
fn a_resize_needs_a_drain_only_if_its_policy_restarts() {
    let with = |memory: &str, policy: &str| {
        let policy = json!([{"resourceName": "memory", "restartPolicy": policy}]);
        template(
            json!({"name": "c", "resources": {"limits": {"memory": memory}}, "resizePolicy": policy}),
        )
    };
    let restarts = |policy| {
        diff(with("1Gi", policy), with("2Gi", policy))
            .unwrap()
            .restarts()
    };
    assert_eq!(
        ["NotRequired", "RestartContainer"].map(restarts),
        [false, true]
    );
    let unlimited = template(json!({"name": "c"}));
    let removed_amount = diff(with("1Gi", "NotRequired"), unlimited)
        .unwrap()
        .removed_amount();
    assert_eq!(
        removed_amount.unwrap(),
        r#"spec.containers["c"].resources.limits.memory"#
    );
}

#[test]
fn a_metadata_change_keeps_the_record_of_an_unfinished_update() {
    let pod = Pod::running_a().update("a", "b").seen();
    let mut labelled = on("b");
    labelled["metadata"] = json!({"labels": {"new": "1"}});
    assert_eq!(
        diff(on("b"), labelled).unwrap().patch(&pod.view())["metadata"],
        json!({"labels": {"new": "1"}})
    );
}

#[test]
fn an_image_that_admission_rewrote_is_still_waited_for() {
    let mut pod = Pod::running_a().update("a", "b").seen();
    pod.0["spec"]["containers"][0]["image"] = json!("mirror/b");
    pod.is(false).container("2", "running").is(true);
}

#[test]
fn what_a_process_reads_only_at_its_start_needs_a_new_pod_unless_that_container_restarts() {
    let tier = json!({"fieldRef": {"fieldPath": "metadata.labels['tier']"}});
    let memory = json!({"resourceFieldRef": {"resource": "limits.memory"}});
    let mount =
        |sub_path: Option<&str>| json!({"volumeMounts": [{"name": "v", "subPath": sub_path}]});
    let restarts = json!([{"resourceName": "memory", "restartPolicy": "RestartContainer"}]);
    let (label, other_label) = (
        json!({"labels": {"tier": "1"}}),
        json!({"labels": {"other": "1"}}),
    );
    let (same, new_image) = (json!({}), json!({"image": "b"}));
    let resized = json!({"resources": {"limits": {"memory": "2Gi"}}});
    let annotation = |key: &str| json!({"annotations": {key: "1"}});
    let cases = [
        (&same, annotation("checksum/config"), &new_image, false),
        (
            &same,
            annotation("kubectl.kubernetes.io/restartedAt"),
            &same,
            false,
        ),
        (
            &same,
            annotation("k8s.v1.cni.cncf.io/networks"),
            &same,
            false,
        ),
        (&same, annotation("prometheus.io/scrape"), &same, true),
        (
            &json!({"env": [{"valueFrom": tier}]}),
            label.clone(),
            &same,
            false,
        ),
        (
            &json!({"env": [{"valueFrom": tier}]}),
            label.clone(),
            &new_image,
            true,
        ),
        (
            &json!({"env": [{"valueFrom": tier}]}),
            other_label,
            &same,
            true,
        ),
        (&mount(Some("tier")), label.clone(), &same, false),
        (&mount(None), label, &same, true),
        (
            &json!({"env": [{"valueFrom": memory}]}),
            json!({}),
            &resized,
            false,
        ),
        (
            &json!({"env": [{"valueFrom": memory}], "resizePolicy": restarts}),
            json!({}),
            &resized,
            true,
        ),
        (
            &json!({"image": "a:1"}),
            json!({}),
            &json!({"image": "a:latest"}),
            false,
        ),
    ];
    for (fields, metadata, change, is_in_place) in cases {
        let mut container =
            json!({"name": "c", "image": "a", "resources": {"limits": {"memory": "1Gi"}}});
        json_patch::merge(&mut container, fields);
        let mut old = template(container);
        old["spec"]["volumes"] =
            json!([{"name": "v", "projected": {"sources": [{"downwardAPI": {"items": [tier]}}]}}]);
        let mut new = old.clone();
        new["metadata"] = metadata;
        json_patch::merge(&mut new["spec"]["containers"][0], change);
        assert_eq!(diff(old, new.clone()).is_ok(), is_in_place, "{new}");
    }
}

#[test]
fn admission_decides_the_image_and_the_containers_even_if_it_refuses_the_old_pod() {
    let change = diff(on("a"), on("b")).unwrap();
    let mut new = on("mirror/b");
    let admitted = |new: &Value| {
        Admission::of(&change, &Value::Null, new, new)
            .apply(change.clone())
            .unwrap()
    };
    let pod = Pod::running_a().view();
    assert_eq!(
        admitted(&new).patch(&pod)["spec"]["containers"],
        json!([{"name": "c", "image": "mirror/b"}])
    );
    assert!(admitted(&new).matches_containers_of(&pod));
    new["spec"]["initContainers"] = json!([{"name": "injected"}]);
    assert!(!admitted(&new).matches_containers_of(&pod));
    assert_eq!(admitted(&Value::Null), change);
}

/// Three containers, and up to three each of labels, annotations and finalizers.
fn any_template() -> impl Strategy<Value = Value> {
    let map = || prop::collection::btree_map("[x-z]", "[12]", 0..=3);
    (map(), map(), prop::collection::btree_set("f/[x-z]", 0..=3), ["[ab]", "[ab]", "[ab]"]).prop_map(
        |(labels, annotations, finalizers, images)| {
            let containers: Vec<_> = ["c", "b", "a"].iter().zip(images).map(|(name, image)| json!({"name": name, "image": image})).collect();
            json!({"metadata": {"labels": labels, "annotations": annotations, "finalizers": finalizers}, "spec": {"containers": containers}})
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_patch_changes_only_what_the_template_changed(old in any_template(), new in any_template(), mut live in any_template()) {
        live["spec"]["nodeName"] = json!("n");
        live["spec"]["containers"].as_array_mut().unwrap().push(json!({"name": "injected", "image": "i"}));
        let patch = diff(old.clone(), new.clone()).unwrap().patch(&serde_json::from_value(live.clone()).unwrap());
        let patched = strategic::apply(&live, &patch, Schema::POD).unwrap();

        let keys = ["x", "y", "z"];
        let fields = ["labels", "annotations"].iter().flat_map(|map| keys.map(|key| format!("/metadata/{map}/{key}")));
        let containers = (0..4).flat_map(|position| ["name", "image"].map(|key| format!("/spec/containers/{position}/{key}")));
        for field in fields.chain(containers).chain(["/spec/nodeName".into()]) {
            let [old, new, live, patched] = [&old, &new, &live, &patched].map(|pod| pod.pointer(&field));
            prop_assert_eq!(patched, if old == new { live } else { new }, "{}", field);
        }
        for finalizer in keys.map(|key| json!(format!("f/{key}"))) {
            let holds = |pod: &Value| pod["metadata"]["finalizers"].as_array().is_some_and(|all| all.contains(&finalizer));
            prop_assert_eq!(holds(&patched), holds(if holds(&old) == holds(&new) { &live } else { &new }));
        }
    }
}
