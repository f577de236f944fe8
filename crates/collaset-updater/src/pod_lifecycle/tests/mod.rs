//! Tests of pods that belong to no CollaSet.

use serde_json::json;

use crate::{
    api::keys,
    testing::{Object, World},
};

#[test]
fn another_operators_pod_goes_through_the_lifecycle_and_is_deleted_on_request() {
    let mut world = World::new(0);
    let spec = json!({"containers": [{"name": "c", "image": "a"}], "readinessGates": [{"conditionType": crate::model::traffic::READINESS_GATE}]});
    world
        .create(
            "Pod",
            "p",
            json!({"metadata": {"labels": {keys::CONTROL_LABEL: "true"}}, "spec": spec}),
        )
        .settle();
    let operating = "operating.podopslifecycle.kusionstack.io/other";
    let begin = json!({"metadata": {"labels": {operating: "1", "operation-type.podopslifecycle.kusionstack.io/other": "repair"}}});
    let pod = world.patch("Pod", "p", begin).settle().get("Pod", "p");
    assert!(pod.steps().contains(&"operate") && !pod.is("Ready"));
    assert!(
        world
            .patch(
                "Pod",
                "p",
                json!({"metadata": {"labels": {operating: null}}})
            )
            .settle()
            .get("Pod", "p")
            .is_clean()
    );
    assert!(
        world
            .patch(
                "Pod",
                "p",
                json!({"metadata": {"labels": {keys::TO_DELETE_LABEL: ""}}})
            )
            .settle()
            .all("Pod")
            .is_empty()
    );
}

#[test]
fn only_pods_without_a_set_are_reconciled_on_their_own() {
    let reconciles = |world: &World| -> f64 {
        let families = world.cluster.registry().gather();
        let totals = families
            .iter()
            .filter(|family| family.name() == "controller_runtime_reconcile_total")
            .flat_map(|family| family.get_metric());
        totals
            .filter(|total| {
                total
                    .get_label()
                    .iter()
                    .any(|label| label.value() == "podopslifecycle")
            })
            .map(|total| total.get_counter().get_value())
            .sum()
    };
    let mut world = World::settled(1);
    assert_eq!(reconciles(world.image("b").settle()), 0.0);
    assert!(reconciles(world.label(0, keys::TO_EXCLUDE_LABEL, Some("1")).settle()) > 0.0);
}
