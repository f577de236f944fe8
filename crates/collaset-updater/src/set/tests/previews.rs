//! The prediction for `kubectl drover plan`, compared with what the controller then does.

use drover_runtime::testing::START;
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::preview::{self, Change, Effect, Objects};

fn predict(world: &World) -> Vec<Change> {
    let all = |kind| Vec::from_iter(world.all(kind).into_iter().cloned());
    let objects = Objects {
        set: world.set().clone(),
        set_uids: Vec::new(),
        context: all("ResourceContext").pop(),
        pods: all("Pod"),
        pvcs: all(PVC),
        revisions: all("ControllerRevision"),
        decorations: all("PodDecoration"),
    };
    let prediction = preview::predict(objects, "Patch", world.cluster.now(), async |pod| {
        Ok(pod.clone())
    });
    tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap()
        .block_on(prediction)
        .unwrap()
}

/// The effects that would explain how the pod `old` has ended up.
fn effects_on_pod(old: &Value, world: &World) -> &'static [Effect] {
    let same = |field: &str| {
        let pod = world
            .members()
            .into_iter()
            .find(|pod| pod.at(field) == old.at(field));
        pod.cloned()
    };
    let Some(new) = same("/metadata/uid") else {
        let id = old.label_value(keys::INSTANCE_ID_LABEL);
        let event = |start: &str| {
            world
                .cluster
                .events()
                .iter()
                .any(|it| it.contains(&format!("{start} {}", old.object_name())))
        };
        return match world.ids().contains(&id) && event("UpdateTarget: Deleted pod") {
            true => &[Effect::Recreate],
            false if event("ScaleIn: Deleted pod") => &[Effect::Delete],
            false => &[Effect::Replace],
        };
    };
    let differs = |field| old.at(field) != new.at(field);
    if differs("/status/containerStatuses/0/restartCount") {
        &[Effect::Restart]
    } else if differs("/spec") {
        &[Effect::Resize]
    } else if old.label_value(keys::REVISION_LABEL) != new.label_value(keys::REVISION_LABEL) {
        &[Effect::Patch]
    } else {
        &[Effect::Keep, Effect::Blocked]
    }
}

fn effect_on_pvc(old: &Value, world: &World) -> Effect {
    let is_mounted = |pod: &Value| {
        pod.text("/spec/volumes/0/persistentVolumeClaim/claimName") == old.object_name()
    };
    match world.find(PVC, old.object_name()) {
        None => Effect::Delete,
        Some(_) if !world.members().into_iter().any(is_mounted) => Effect::Retain,
        Some(new) if new["spec"] != old["spec"] => Effect::Patch,
        Some(_) => Effect::Keep,
    }
}

fn any_edit() -> impl Strategy<Value = (&'static str, Value)> {
    let container = |fields: Value| {
        let mut container =
            json!({"name": "c", "image": "app:1", "resources": {"limits": {"memory": "1Gi"}}});
        json_patch::merge(&mut container, &fields);
        ("template.spec.containers", json!([container]))
    };
    prop::sample::select(vec![
        container(json!({"image": "app:2"})),
        container(json!({"resources": {"limits": {"memory": "2Gi"}}})),
        container(json!({"image": "app:2", "command": ["x"]})),
        container(json!({"resources": null})),
        ("template.metadata.labels.tier", json!("1")),
        ("template.metadata.annotations.checksum", json!("1")),
        ("replicas", json!(1)),
        ("replicas", json!(4)),
        ("serviceName", json!("peers")),
        ("volumeClaimTemplates", pvc_template("2Gi")),
        ("volumeClaimTemplates", of_class("fast")),
        (PVC_POLICY, json!("Recreate")),
        (RETENTION, json!({"whenScaled": "Delete"})),
        (POLICY, json!("InPlaceOnly")),
        (POLICY, json!("Recreate")),
        (POLICY, json!("Replace")),
        (PARTITION, json!(1)),
        ("paused", json!(true)),
        ("restartAt", json!(START.to_string())),
    ])
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 96, ..ProptestConfig::default() })]

    #[test]
    fn the_prediction_is_what_the_controller_then_does(has_pvcs: bool, edits in prop::collection::vec(any_edit(), 1..5)) {
        let mut world = if has_pvcs { with_pvcs(3) } else { World::new(3) };
        world.is_stepwise = false;
        world.container(json!({"image": "app:1", "resources": {"limits": {"memory": "1Gi"}}})).settle();
        let [pods, pvcs] = ["Pod", PVC].map(|kind| Vec::from_iter(world.all(kind).into_iter().cloned()));
        for (path, value) in edits {
            world.edit(path, value);
        }
        let changes = predict(&world);
        world.settle();

        let predicted = |old: &Value| changes.iter().find(|it| it.name == old.object_name()).unwrap().effect;
        for pod in &pods {
            let effects = effects_on_pod(pod, &world);
            prop_assert!(effects.contains(&predicted(pod)), "{}: {effects:?} {changes:#?} {:#?}", pod.object_name(), world.cluster.events());
        }
        for pvc in &pvcs {
            prop_assert_eq!(predicted(pvc), effect_on_pvc(pvc, &world), "{:#?}", changes);
        }
        let new_pvcs = world.all(PVC).into_iter().filter(|new| pvcs.iter().all(|old| old.object_name() != new.object_name()));
        let created = changes.iter().filter(|it| it.kind == PVC && it.effect == Effect::Create);
        prop_assert_eq!(created.count(), new_pvcs.count(), "{:#?}", changes);
        prop_assert_eq!(changes.iter().any(|it| it.effect == Effect::Blocked), world.set().is("Stalled"));
    }
}

#[test]
fn the_prediction_names_the_fields() {
    let mut world = with_pvcs(1);
    world
        .settle()
        .edit("volumeClaimTemplates", pvc_template("2Gi"))
        .edit("template.metadata.labels.tier", json!("1"));
    let causes = |world: &World| Vec::from_iter(predict(world).into_iter().map(|it| it.cause));
    let expected = [
        r#"spec.containers["c"].image, metadata.labels["tier"]"#,
        "spec.resources.requests.storage",
    ];
    assert_eq!(causes(world.image("b")), expected);
    world.container(json!({"image": "b", "command": ["x"]}));
    assert_eq!(
        causes(&world)[0],
        "the pod's spec.containers[0].command cannot change in place"
    );
}
