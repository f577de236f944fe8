//! Tests of a CollaSet with no optional field set, and with ordinary mistakes.

use anyhow::Result;
use drover_cluster::images::{MISSING, NEW, OLD};
use drover_e2e::{Binary::CollaSet, Json, Lab, cases, collasets::*, fixtures::*, kinds::*};
use serde_json::{Value, json};

cases! {
    Namespace: [
        a_misspelt_field_is_named_and_nothing_runs_from_it,
        what_can_never_work_is_refused_at_apply,
        reverting_the_template_reverts_the_canary,
        an_invalid_decoration_says_so_and_stops_no_scaling,
        flags_bring_back_the_update_of_all_pods_at_once,
    ],
    Kubelet: [a_pod_is_restarted_for_what_its_processes_read_at_their_start],
    LocalKubelet: [no_update_fails_a_request_and_a_bad_tag_leaves_three_quarters_serving],
}

const UID: &str = "/metadata/uid";
const IMAGE: &str = "/spec/containers/0/image";

async fn no_update_fails_a_request_and_a_bad_tag_leaves_three_quarters_serving(
    lab: Lab,
) -> Result<()> {
    let server = |image: &str, env: Value| {
        let script =
            "trap exit TERM; sleep 1; hostname >/tmp/index.html; httpd -f -p 8080 -h /tmp & wait";
        let mut server = container("c", image, script);
        server["readinessProbe"] = json!({"httpGet": {"port": 8080}, "periodSeconds": 1});
        server["env"] = env;
        json!([server])
    };
    lab.of(SERVICE)
        .create(
            "s",
            spec(json!({"selector": {"app": "s"}, "ports": [{"port": 8080}]})),
        )
        .await?;
    let (_controller, pods) = settled(&lab, collaset(4, server(OLD, Value::Null))).await?;
    let env = json!([{"name": "MODE", "value": "new"}]);
    let updates = async {
        set_containers(&lab, server(NEW, Value::Null)).await?;
        assert_eq!(each(&rolled_out(&lab).await?, IMAGE), [NEW; 4]);

        set_containers(&lab, server(NEW, env.clone())).await?;
        assert_eq!(
            each(&rolled_out(&lab).await?, "/spec/containers/0/env"),
            [&env; 4]
        );

        let template = json!({"containers": [container("side", OLD, IDLE)]});
        let decoration = json!({"selector": {"matchLabels": {"app": "s"}}, "template": template});
        lab.of(DECORATION).create("d", spec(decoration)).await?;
        assert_eq!(
            lab.of(DECORATION)
                .until_is("d", "Ready")
                .await?
                .at("/status/updatedAvailablePods"),
            4
        );

        let mut history = lab.of(POD).history().await?;
        set_containers(&lab, server(MISSING, env.clone())).await?;
        until_ready_message(&lab, "ImagePull").await?;
        set_containers(&lab, server(NEW, env.clone())).await?;
        let after = rolled_out(&lab).await?;
        let is_last = |all: &[Value]| {
            after
                .iter()
                .all(|end| all.iter().any(|pod| pod["metadata"] == end["metadata"]))
        };
        let serving = |all: &Vec<Value>| {
            all.iter()
                .filter(|pod| pod.condition("Ready")["status"] == "True")
                .count()
        };
        assert_eq!(
            history
                .until("the end", is_last)
                .await?
                .iter()
                .map(serving)
                .min(),
            Some(3)
        );
        Ok(())
    };
    without_a_failed_request(&lab, "s", &pods, updates).await
}

async fn flags_bring_back_the_update_of_all_pods_at_once(lab: Lab) -> Result<()> {
    let flags = [
        "--default-max-unavailable=100%",
        "--default-operation-delay=10m",
    ];
    let _controller = lab.start_with(CollaSet, &flags).await?;
    lab.of(SERVICE)
        .create(
            "s",
            spec(json!({"selector": {"app": "s"}, "ports": [{"port": 80}]})),
        )
        .await?;
    lab.of(COLLASET).create("s", collaset(2, on(OLD))).await?;
    rolled_out(&lab).await?;
    set_containers(&lab, on(NEW)).await?;
    let is_draining = |pod: &Value| !pod.label(&step("operate", "collaset")).is_empty();
    let draining = lab
        .of(POD)
        .until_all("both drain", |all| all.iter().all(is_draining))
        .await?;
    assert_eq!(each(&draining, IMAGE), [OLD; 2]);
    edit(
        &lab,
        json!({"updateStrategy": {"operationDelaySeconds": 0}}),
    )
    .await?;
    assert_eq!(each(&rolled_out(&lab).await?, IMAGE), [NEW; 2]);
    Ok(())
}

async fn a_pod_is_restarted_for_what_its_processes_read_at_their_start(lab: Lab) -> Result<()> {
    lab.of(CONFIG_MAP)
        .create("config", json!({"data": {"v": "one"}}))
        .await?;
    let mut containers = json!([container(
        "c",
        NEW,
        &format!("echo $V $TIER >/tmp/read; {IDLE}")
    )]);
    containers[0]["env"] = json!([
        {"name": "V", "valueFrom": {"configMapKeyRef": {"name": "config", "key": "v"}}},
        {"name": "TIER", "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['tier']"}}},
    ]);
    containers[0]["readinessProbe"] =
        json!({"exec": {"command": ["cat", "/tmp/read"]}, "periodSeconds": 1});
    let (_controller, _) = settled(&lab, collaset(1, containers)).await?;
    for (value, metadata, read) in [
        (
            "two",
            json!({"annotations": {"checksum/config": "2"}}),
            "two",
        ),
        (
            "three",
            json!({"annotations": {"kubectl.kubernetes.io/restartedAt": "now"}}),
            "three",
        ),
        ("three", json!({"labels": {"tier": "gold"}}), "three gold"),
    ] {
        lab.of(CONFIG_MAP)
            .patch("config", json!({"data": {"v": value}}))
            .await?;
        edit(&lab, json!({"template": {"metadata": metadata}})).await?;
        assert_eq!(
            lab.exec(rolled_out(&lab).await?[0].name(), "c", "cat /tmp/read")
                .await?,
            read
        );
    }
    Ok(())
}

async fn reverting_the_template_reverts_the_canary(lab: Lab) -> Result<()> {
    let mut set = collaset(3, on(OLD));
    set["spec"]["updateStrategy"] = json!({"rollingUpdate": {"byPartition": {"partition": 2}}});
    let (_controller, before) = settled(&lab, set).await?;
    set_containers(&lab, on(MISSING)).await?;
    until_ready_message(&lab, "ImagePull").await?;
    set_containers(&lab, on(OLD)).await?;
    let after = rolled_out(&lab).await?;
    assert_eq!(
        (each(&after, UID), each(&after, IMAGE)),
        (each(&before, UID), vec![&json!(OLD); 3])
    );
    Ok(())
}

async fn a_misspelt_field_is_named_and_nothing_runs_from_it(lab: Lab) -> Result<()> {
    let _controller = lab.start(CollaSet).await?;
    let mut set = collaset(1, on(NEW));
    set["spec"]["volumeClaimTemplates"] = pvc_templates("1Gi");
    for (name, parent, field) in [
        ("probe", "/template/spec/containers/0", "readynessProbe"),
        ("labels", "/template/metadata", "lables"),
        ("indented", "/template", "volumes"),
        ("class", "/volumeClaimTemplates/0/spec", "storageClass"),
        ("claim-labels", "/volumeClaimTemplates/0/metadata", "lables"),
    ] {
        let mut set = set.clone();
        set["spec"].pointer_mut(parent).unwrap()[field] = json!({"a": "b"});
        lab.of(COLLASET).create(name, set).await?;
        let stalled = lab.of(COLLASET).until_is(name, "Stalled").await?;
        let message = stalled.condition("Stalled").text("/message");
        assert!(
            message.contains("unknown field") && message.contains(field),
            "{message}"
        );
    }
    assert_eq!(
        (
            lab.of(POD).all().await?.len(),
            lab.of(PVC).all().await?.len()
        ),
        (0, 0)
    );
    Ok(())
}

async fn what_can_never_work_is_refused_at_apply(lab: Lab) -> Result<()> {
    lab.of(COLLASET).create("s", collaset(0, on(NEW))).await?;
    let limit =
        |limit: Value| json!({"updateStrategy": {"rollingUpdate": {"maxUnavailable": limit}}});
    let retention =
        |policy: Value| json!({"scaleStrategy": {"persistentVolumeClaimRetentionPolicy": policy}});
    for (change, said) in [
        (
            json!({"selector": {"matchLabels": {"tier": "1"}}}),
            "selector cannot be changed",
        ),
        (json!({"selector": null}), "selector cannot be changed"),
        (limit(json!(0)), "above 0"),
        (limit(json!("0%")), "above 0"),
        (limit(json!("1")), "above 0"),
        (
            retention(json!({"whenScaled": "retain"})),
            "must be Retain or Delete",
        ),
        (
            retention(json!({"whenDeleted": "keep"})),
            "must be Retain or Delete",
        ),
        (
            json!({"claimUpdatePolicy": "recreate"}),
            "must be Patch or Recreate",
        ),
    ] {
        let answer = edit(&lab, change.clone())
            .await
            .err()
            .map(|error| error.to_string());
        assert!(
            answer.as_ref().is_some_and(|answer| answer.contains(said)),
            "{change}: {answer:?}"
        );
    }
    edit(&lab, limit(json!("100%"))).await?;

    let template = |template: Value| spec(json!({"template": template}));
    for (kind, name, object, said) in [
        (
            COLLASET,
            "t",
            spec(json!({"scaleStrategy": {"context": "Not a name"}})),
            "must be an object's name",
        ),
        (
            DECORATION,
            &"d".repeat(61),
            json!({}),
            "at most 60 characters",
        ),
        (
            DECORATION,
            "d",
            template(json!({"metadata": [{"patchPolicy": "retain"}]})),
            "must be Retain",
        ),
        (
            DECORATION,
            "d",
            template(json!({"primaryContainers": [{"targetPolicy": "all"}]})),
            "must be All",
        ),
        (
            DECORATION,
            "d",
            template(json!({"containers": [{"injectPolicy": "After"}]})),
            "must be Before",
        ),
        (
            DECORATION,
            "d",
            spec(json!({"updateStrategy": {"rollingUpdate": {"partition": -1}}})),
            "negative",
        ),
        (
            RULE,
            "r",
            spec(json!({"rules": [{"stage": "precheck"}]})),
            "must be PreCheck",
        ),
    ] {
        let answer = lab
            .of(kind)
            .try_create(name, object)
            .await
            .err()
            .map(|error| error.to_string());
        assert!(
            answer.as_ref().is_some_and(|answer| answer.contains(said)),
            "{said}: {answer:?}"
        );
    }
    Ok(())
}

async fn an_invalid_decoration_says_so_and_stops_no_scaling(lab: Lab) -> Result<()> {
    let (_controller, before) = settled(&lab, collaset(1, on(NEW))).await?;
    let template = json!({"containers": [container("Logger_X", NEW, IDLE)]});
    let decoration = json!({"selector": {"matchLabels": {"app": "s"}}, "template": template});
    lab.of(DECORATION).create("d", spec(decoration)).await?;
    let stalled = lab.of(DECORATION).until_is("d", "Stalled").await?;
    assert!(
        stalled
            .condition("Stalled")
            .text("/message")
            .contains("Logger_X"),
        "{stalled}"
    );
    edit(&lab, json!({"replicas": 2})).await?;
    let after = rolled_out(&lab).await?;
    assert_eq!((after.len(), after[0].uid()), (2, before[0].uid()));
    Ok(())
}
