use k8s_openapi::api::core::v1::Node;

use super::*;
use crate::{Cache, ControllerBuilder, Key};

/// Starts a controller that copies the message of a pod's status to the widget's status.
fn start(
    configure: fn(ControllerBuilder<Widget>, &Cache<PodView>) -> ControllerBuilder<Widget>,
) -> Cluster {
    let status = |observed: &Observed, _: &[Failure], _| {
        StatusUpdate::immediate(json!({"count": observed.pods[0].status.message}))
    };
    let mut cluster = Cluster::new(|manager| {
        let (widgets, pods) = (manager.watch(Watch::all()), manager.watch(Watch::all()));
        let controller = Widgets {
            pods: pods.index_by_controller(),
            script: Script { status, ..SCALE },
        };
        configure(manager.controller("widget", &widgets), &pods).build(manager, controller);
    });
    cluster
        .create("Widget", "w", json!({"spec": {"replicas": 1}}))
        .settle();
    cluster
}

#[test]
fn a_predicate_on_children_ignores_updates_but_not_deletions() {
    let mut cluster =
        start(|builder, pods| builder.owns_if(pods, |_, new| new.status.message == "2"));
    let counts = [1, 2, 3].map(|count| {
        touch(&mut cluster, "p0", count);
        cluster.settle().get("Widget", "w")["status"]["count"].take()
    });
    assert_eq!(counts, ["", "2", "2"]);
    assert_eq!(cluster.delete("Pod", "p0").settle().all("Pod").len(), 1);
}

#[test]
fn only_objects_that_pass_the_predicate_are_reconciled() {
    let mut cluster =
        start(|builder, _| builder.with_predicate(|widget| widget.label("on").is_some()));
    assert_eq!(cluster.all("Pod").len(), 0);
    cluster
        .patch("Widget", "w", json!({"metadata": {"labels": {"on": ""}}}))
        .settle();
    assert_eq!(cluster.all("Pod").len(), 1);
}

#[test]
fn indexes_have_many_values_and_can_span_namespaces() {
    let mut caches = None;
    let mut cluster = Cluster::new(|manager| {
        let (pods, nodes) = (
            manager.watch::<PodView>(Watch::all()),
            manager.watch::<Node>(Watch::all()),
        );
        let by_finalizer = pods.index_many(|pod| {
            pod.metadata
                .finalizers
                .iter()
                .flatten()
                .map(Into::into)
                .collect()
        });
        let by_node = pods.index_cluster_wide(|pod| vec![(&pod.spec.node_name).into()]);
        caches = Some((pods, nodes, by_finalizer, by_node));
    });
    let (pods, nodes, by_finalizer, by_node) = caches.unwrap();
    let pod = |finalizers: [&str; 2]| json!({"metadata": {"finalizers": finalizers}, "spec": {"nodeName": "n"}});
    cluster
        .create("Node", "/n", json!({}))
        .create("Pod", "other/p", pod(["x", "z"]));
    cluster
        .create("Pod", "p", pod(["x", "y"]))
        .patch("Pod", "p", pod(["y", "z"]))
        .settle();

    let pod = pods.get(&Key::new("ns", "p")).unwrap();
    assert_eq!(
        ["x", "y", "z"].map(|value| by_finalizer.get(&*pod, value).len()),
        [0, 1, 1]
    );
    let node = nodes.get(&Key::in_namespace_of(&*pod, "n")).unwrap();
    assert_eq!(by_node.get(&*node, node.name()).len(), 2);
}
