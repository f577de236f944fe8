use super::*;

fn workload(kind: Kind, patch: Value) -> Object {
    let labels = json!({"app": "db"});
    let variable = json!({"name": "N", "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['apps.kubernetes.io/pod-index']"}}});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "c", "image": "a", "env": [variable]}]}});
    let mut object = json!({
        "spec": {"replicas": 3, "selector": {"matchLabels": labels}, "template": template},
        "status": {"updateRevision": "db-1"},
    });
    json_patch::merge(&mut object, &patch);
    Object::fake(kind, "db", object)
}

fn pod(name: &str, revision: &str) -> Object {
    Object::fake(
        Kind::Pod,
        name,
        json!({"metadata": {"labels": {"controller-revision-hash": revision}}}),
    )
}

#[test]
fn a_deployments_limits_keep_their_meaning() {
    for (surge, unavailable, expected) in [
        (json!("25%"), json!("25%"), json!({"maxSurge": "25%"})),
        (
            json!(1),
            json!("50%"),
            json!({"maxSurge": 1, "maxUnavailable": 1}),
        ),
        (
            json!(1),
            json!(0),
            json!({"maxSurge": 1, "maxUnavailable": 0}),
        ),
        (
            json!(0),
            json!("10%"),
            json!({"maxSurge": 0, "maxUnavailable": 1}),
        ),
    ] {
        let strategy = json!({"rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}});
        let conversion = from_deployment(&workload(
            Kind::Deployment,
            json!({"spec": {"strategy": strategy}}),
        ))
        .unwrap();
        assert_eq!(
            *conversion.set.at("/spec/updateStrategy/rollingUpdate"),
            expected
        );
        let script = conversion.script("").join("\n");
        assert!(
            script.find("kubectl wait") < script.find("kubectl delete"),
            "{script}"
        );
    }
}

#[test]
fn only_the_stateful_sets_own_pvcs_are_labelled_and_those_of_absent_pods_too() {
    let source = workload(
        Kind::StatefulSet,
        json!({"spec": {"volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": {"volumeMode": "Filesystem"}}]}}),
    );
    let pvcs = [
        "data-db-0",
        "data-db-7",
        "data-db-2-0",
        "data-db-01",
        "data-other-0",
    ];
    let pvcs = pvcs.map(|name| {
        Object::fake(
            Kind::PersistentVolumeClaim,
            name,
            json!({"spec": {"volumeMode": "Filesystem"}}),
        )
    });
    let conversion = from_stateful_set(&source, &[pod("db-0", "db-1")], &pvcs, &[]).unwrap();
    let labelled = conversion.steps[1]
        .commands
        .iter()
        .map(|it| it.split(' ').nth(4).unwrap());
    assert_eq!(Vec::from_iter(labelled), ["data-db-0", "data-db-7"]);
    let moved = Object::fake(
        Kind::PersistentVolumeClaim,
        "data-db-0",
        json!({"spec": {"volumeMode": "Block"}}),
    );
    let error = from_stateful_set(&source, &[], &[moved], &[])
        .err()
        .unwrap();
    assert!(
        error.to_string().contains("another spec.volumeMode"),
        "{error}"
    );
    let path = conversion
        .set
        .text("/spec/template/spec/containers/0/env/0/valueFrom/fieldRef/fieldPath");
    assert_eq!(
        path,
        "metadata.labels['collaset.kusionstack.io/instance-id']"
    );
}

#[test]
fn a_stateful_set_that_cannot_be_moved_safely_is_refused() {
    let owner = json!({"apiVersion": "v1", "kind": "Database", "name": "main", "uid": "1"});
    for (patch, revision, cause) in [
        (json!({}), "db-0", "finish its rollout"),
        (
            json!({"spec": {"ordinals": {"start": 1}}}),
            "db-1",
            "ordinals",
        ),
        (
            json!({"metadata": {"ownerReferences": [owner]}}),
            "db-1",
            "belongs to Database main",
        ),
    ] {
        let error = from_stateful_set(
            &workload(Kind::StatefulSet, patch),
            &[pod("db-0", revision)],
            &[],
            &[],
        )
        .err()
        .unwrap();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
