use drover_core::pod::PodView;
use serde_json::{Value, json};

use super::{InPlace, Progress};
use crate::{api::LAST_STATUS_ANNOTATION, revision::Template};

fn diff(old: Value, new: Value) -> Result<InPlace, String> {
    InPlace::between(&Template::parse(&old).unwrap().meaning, &Template::parse(&new).unwrap().meaning)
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
        let status =
            |name| json!({"name": name, "containerID": "1", "imageID": "digest", "state": {"running": {}}});
        let mut pod = on("a");
        pod["metadata"] = json!({"generation": 1, "annotations": {}});
        pod["status"] = json!({"observedGeneration": 1, "containerStatuses": [status("c"), status("side")]});
        Self(pod)
    }

    fn view(&self) -> PodView {
        serde_json::from_value(self.0.clone()).unwrap()
    }

    fn update(mut self, old: &str, new: &str) -> Self {
        let patch = diff(on(old), on(new)).unwrap().patch(&self.view(), "r");
        self.0["metadata"]["annotations"] = patch["metadata"]["annotations"].clone();
        self.0["metadata"]["generation"] = json!(self.0["metadata"]["generation"].as_i64().unwrap() + 1);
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
        assert_eq!(
            Progress::of(&self.view()),
            if finished { Progress::Finished } else { Progress::Awaiting("c".into()) }
        );
        self
    }
}

#[test]
fn anything_but_metadata_and_images_names_its_field() {
    let mut with_init = on("a");
    with_init["spec"]["initContainers"] = json!([{"name": "i", "image": "a"}]);
    let cases = [
        (template(json!({"name": "c", "image": "b", "env": [{"name": "X"}]})), "spec.containers[0].env"),
        (template(json!({"name": "renamed", "image": "a"})), "spec.containers[0].name"),
        (json!({"spec": {"containers": [{"name": "c", "image": "a"}]}}), "spec.containers"),
        (with_init, "spec.initContainers"),
    ];
    for (new, field) in cases {
        assert_eq!(diff(on("a"), new), Err(field.into()));
    }
}

#[test]
fn another_spelling_is_no_change_but_an_empty_volume_source_is_one() {
    let old = template(json!({"name": "c", "env": [], "resources": {"limits": {"cpu": 1}, "requests": {}}}));
    let new = template(json!({"name": "c", "args": null, "resources": {"limits": {"cpu": "1000m"}}}));
    assert_eq!(diff(old, new), Ok(InPlace::default()));
    let volume = |volume: Value| json!({"spec": {"containers": [{"name": "c"}], "volumes": [volume]}});
    assert!(diff(volume(json!({"emptyDir": {}})), volume(json!({"downwardAPI": {}}))).is_err());
}

#[test]
fn a_metadata_patch_holds_only_what_the_template_changed() {
    let with = |metadata: Value| json!({"metadata": metadata, "spec": on("a")["spec"]});
    let old = with(json!({"labels": {"same": "1", "changed": "1", "dropped": "1"}, "finalizers": ["x/old"]}));
    let new = with(
        json!({"labels": {"same": "1", "changed": "2", "kusionstack.io/control": "no"}, "finalizers": ["x/new"]}),
    );
    assert_eq!(
        diff(old, new).unwrap().patch(&Pod::running_a().view(), "r"),
        json!({"spec": {}, "metadata": {
            "labels": {"changed": "2", "dropped": null, "controller-revision-hash": "r"},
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
            pod.0["metadata"]["annotations"][LAST_STATUS_ANNOTATION].as_str().unwrap()
        )
        .unwrap(),
        json!({"containerStates": {"c": {"latestImage": "b", "lastImageID": "digest"}, "side": {"latestImage": "s"}}})
    );
}

#[test]
fn a_new_running_container_finishes_an_update_though_the_digest_is_the_same() {
    assert_eq!(Progress::of(&Pod::running_a().view()), Progress::Idle);
    let pod = Pod::running_a().update("a", "a2").is(false).seen().is(false);
    pod.container("2", "waiting").is(false).container("2", "running").is(true);
}

#[test]
fn a_restart_from_before_the_kubelet_saw_the_write_does_not_count() {
    Pod::running_a().update("a", "b").container("2", "running").is(false);
}

#[test]
fn a_second_update_is_judged_on_its_own() {
    let first_done = Pod::running_a().update("a", "b").seen().container("2", "running");
    first_done.update("b", "c").seen().is(false).container("3", "running").is(true);
}

#[test]
fn a_rollback_that_restarts_nothing_finishes() {
    Pod::running_a().update("a", "b").update("b", "a").is(false).seen().is(true);
}

#[test]
fn without_our_record_the_image_id_decides_and_a_corrupt_one_does_not_block() {
    let mut pod = Pod::running_a().update("a", "b").seen();
    pod.0["metadata"]["annotations"]["drover.dev/in-place-update"] = json!("{");
    let mut pod = pod.is(false);
    pod.0["status"]["containerStatuses"][0]["imageID"] = json!("other");
    let mut pod = pod.is(true);
    pod.0["metadata"]["annotations"][LAST_STATUS_ANNOTATION] = json!("{");
    pod.is(true);
}
