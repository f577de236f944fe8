//! Tests of the content of Jobs.
//!
//! A *component* is a job definition in a RadixDeployment of the Radix application platform.

use super::*;

#[test]
fn a_templates_first_container_takes_the_overrides_and_nothing_else_is_added() {
    let job = World::inline(json!([{
        "name": "x", "imageTagName": "2", "args": [], "variables": {"B": "2", "A": "1"}, "runAsUser": 7,
        "timeLimitSeconds": 9, "resources": {"limits": {"cpu": "1", "memory": ""}},
        "payloadSecretRef": {"name": "s", "key": "k"},
        "failurePolicy": {"rules": [{"action": "Ignore", "onExitCodes": {"operator": "In", "values": [9, 3]}}]},
    }]))
    .create("Secret", "s", json!({"data": {"k": ""}})).settle().job("x");
    let variable = |name, value| json!({"name": name, "value": value});
    assert_eq!(
        job["spec"]["template"]["spec"],
        json!({
            "restartPolicy": "Never",
            "activeDeadlineSeconds": 9,
            "volumes": [{"name": "job-payload", "secret": {"secretName": "s", "items": [{"key": "k", "path": "payload"}]}}],
            "containers": [{
                "name": "c", "image": "app:2", "args": [], "securityContext": {"runAsUser": 7},
                "env": [variable("RADIX_JOB_NAME", "b-x"), variable("A", "1"), variable("B", "2")],
                "resources": {"limits": {"cpu": "1"}, "requests": {}},
                "volumeMounts": [{"name": "job-payload", "mountPath": "/mnt/payload", "readOnly": true}],
            }, {"name": "side"}],
        })
    );
    assert_eq!(
        job["metadata"]["labels"],
        json!({"radix-batch-name": "b", "radix-batch-job-name": "x"})
    );
    assert_eq!(job["spec"]["backoffLimit"], 0);
    assert_eq!(
        job["spec"]["podFailurePolicy"]["rules"][0]["onExitCodes"]["values"],
        json!([3, 9])
    );
}

#[test]
fn a_component_gives_radixs_labels_environment_and_security() {
    let component = json!({
        "name": "compute", "image": "app", "backoffLimit": 2, "timeLimitSeconds": 60,
        "environmentVariables": {"Z": "old", "RADIX_APP": "forged"}, "ports": [{"name": "http", "port": 8080}],
    });
    let job = of_component(&[], component, json!({"variables": {"Z": "new"}}))
        .settle()
        .job("x");
    let pod = &job["spec"]["template"];
    let container = &pod["spec"]["containers"][0];
    let env = container["env"]
        .as_array()
        .unwrap()
        .iter()
        .map(|v| format!("{}={}", v["name"], v["value"]));
    assert_eq!(
        env.collect::<Vec<_>>().join(" ").replace('"', ""),
        "RADIX_APP=app RADIX_COMPONENT=compute RADIX_ENVIRONMENT=dev RADIX_PORTS=(8080) \
         RADIX_PORT_NAMES=(http) Z=new RADIX_JOB_NAME=b-x"
    );
    assert_eq!(pod["metadata"]["labels"]["radix-component"], "Compute");
    assert_eq!(
        pod["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"],
        "false"
    );
    assert_eq!(container["securityContext"]["runAsNonRoot"], true);
    assert_eq!(job["spec"]["backoffLimit"], 2);
}

#[test]
fn the_first_placement_that_matches_applies() {
    let placed = |world: World| {
        let spec = &world.settle().job("x")["spec"]["template"]["spec"];
        let terms = spec.pointer("/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms/0/matchExpressions");
        let rules = terms
            .and_then(Value::as_array)
            .into_iter()
            .flatten()
            .map(|rule| format!("{} {} {}", rule["key"], rule["operator"], rule["values"]));
        format!(
            "{}; {}",
            rules.collect::<Vec<_>>().join(", "),
            spec["tolerations"][0]["key"]
        )
        .replace('"', "")
    };
    let component = json!({"runtime": {"architecture": "arm64"}});
    let job = |job| of_component(&[], component.clone(), job);
    let gpu = |gpu, count| json!({"node": {"gpu": gpu, "gpuCount": count}});
    let in_radix = ["--platform=radix"];
    let cases = [
        (
            job(json!({"runtime": {"nodeType": "big"}, "node": {"gpu": "a"}})),
            "radix-nodetype In [big]; radix-nodetype",
        ),
        (
            job(gpu(" V100,,-P100 ", "2")),
            "radix-node-gpu-count Gt [1], radix-node-gpu In [v100], radix-node-gpu NotIn [p100]; radix-node-gpu-count",
        ),
        (job(gpu("a", "0")), "kubernetes.io/arch In [arm64]; null"),
        (job(json!({"runtime": {}})), "; null"),
        (
            of_component(
                &in_radix,
                component.clone(),
                json!({"runtime": {"nodeType": ""}}),
            ),
            "nodepooltasks Exists [], kubernetes.io/os In [linux], kubernetes.io/arch In [amd64]; nodepooltasks",
        ),
    ];
    for (world, expected) in cases {
        assert_eq!(placed(world), expected);
    }
    let own = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchExpressions": [{"key": "own"}]}]}}});
    let template = |flags| {
        let jobs = json!([{"name": "x", "runtime": {"architecture": "amd64"}}]);
        World::new(flags, inline_spec(jobs)).set("template/spec/affinity", own.clone())
    };
    assert_eq!(
        placed(template(&[])),
        "own null null, kubernetes.io/arch In [amd64]; null"
    );
    let refused = template(&in_radix).settle();
    assert_eq!(
        (refused.writes(), &*refused.status().condition.reason),
        (vec![], "TemplatesNotAllowed")
    );
}

#[test]
fn the_app_id_is_labelled_as_radix_selects_it() {
    for (id, label) in [
        ("01hzx5", json!("01HZX5")),
        ("000000", Value::Null),
        ("", Value::Null),
    ] {
        let job = of_component(&[], json!({}), json!({}))
            .create("RadixRegistration", "/app", json!({"spec": {"appID": id}}))
            .settle()
            .job("x");
        assert_eq!(
            job["spec"]["template"]["metadata"]["labels"]["radix-app-id"], label,
            "{id}"
        );
    }
}

#[test]
fn job_metadata_reaches_the_job_but_not_its_pods_or_its_service() {
    let labels = json!({"queue": "q", "radix-batch-name": "forged", "radix-app": "forged"});
    let annotations = json!({"note": "n", "drover.dev/restart": "forged"});
    let mut spec = inline_spec(json!([{"name": "x"}]));
    spec["jobMetadata"] = json!({"labels": labels, "annotations": annotations});
    spec["template"]["spec"]["containers"][0]["ports"] = json!([{"containerPort": 80}]);
    let world = World::new(&[], spec)
        .settle()
        .remove("Service", "b-x")
        .settle();
    let (job, own) = (
        world.job("x"),
        json!({"radix-batch-name": "b", "radix-batch-job-name": "x"}),
    );
    assert_eq!(
        job["metadata"]["labels"],
        with(own.clone(), "queue", json!("q"))
    );
    assert_eq!(
        job["metadata"]["annotations"],
        json!({"note": "n", "drover.dev/restart": ""})
    );
    assert_eq!(job["spec"]["template"]["metadata"]["labels"], own);
    assert_eq!(world.cluster.get("Service", "b-x")["spec"]["selector"], own);
}

#[test]
fn invalid_job_metadata_stalls_the_batch_until_it_is_corrected() {
    for metadata in [
        json!({"labels": {"team": "a b"}}),
        json!({"annotations": {"a b": ""}}),
        json!({"annotations": {"a": "x".repeat(70_000)}}),
    ] {
        let world = of_component(&[], json!({"image": "app"}), json!({}));
        let world = world
            .patch(
                "RadixBatch",
                "b",
                json!({"spec": {"jobMetadata": metadata}}),
            )
            .settle();
        assert!(
            world.is_stalled()
                && world
                    .status()
                    .condition
                    .message
                    .contains("spec.jobMetadata")
        );
        assert_eq!(
            (world.phases(), world.created_jobs()),
            (vec![JobPhase::Waiting], vec![])
        );
        let world = world
            .patch("RadixBatch", "b", json!({"spec": {"jobMetadata": null}}))
            .settle();
        assert!(!world.is_stalled() && world.job("x").is_object());
    }
}

#[test]
fn a_failure_rule_names_each_container_of_the_template_if_there_is_room() {
    let rule = json!({"action": "FailJob", "onExitCodes": {"operator": "In", "values": [143]}});
    for (count, expected) in [
        (1, vec![json!("c"), json!("side")]),
        (11, vec![Value::Null; 11]),
    ] {
        let jobs = json!([{"name": "x", "failurePolicy": {"rules": vec![&rule; count]}}]);
        let job = World::inline(jobs).settle().job("x");
        let rules = job["spec"]["podFailurePolicy"]["rules"].as_array().unwrap();
        let names = rules
            .iter()
            .map(|rule| rule["onExitCodes"]["containerName"].clone());
        assert_eq!(names.collect::<Vec<_>>(), expected);
    }
}
