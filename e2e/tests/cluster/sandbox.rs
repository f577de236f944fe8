//! Tests of sandboxes that create their own pods from a template.
//!
//! A sandbox is a BatchSandbox, OpenSandbox's resource for a group of isolated pods. Its
//! `shardPatches` change the template for the pod with the same index.

use anyhow::Result;
use drover_cluster::images;
use drover_e2e::{
    Binary::Sandbox, Json, TestEnv, cases, fixtures::*, kinds::*, sandboxes::ENDPOINTS_ANNOTATION,
};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

cases! {
    Namespace: [
        a_sandbox_creates_its_pods_and_scales_in_and_out,
        a_deleted_pod_is_recreated,
        a_sandbox_is_deleted_at_its_updated_expiry_time,
        a_sandbox_becomes_ready_once_its_pods_image_is_corrected,
        the_status_names_the_container_that_failed,
        invalid_objects_are_reported_and_do_not_affect_valid_ones,
        a_full_quota_is_reported_and_the_create_is_retried,
        shard_patches_apply_even_if_the_sandbox_has_an_owner,
        a_sandbox_with_the_name_of_a_deleted_one_gets_its_own_pod,
        the_controller_accepts_the_flags_of_opensandboxs_controller,
    ],
    Kubelet: [a_container_restart_is_reported_as_a_loss_of_files],
}

fn condition_types(sandbox: &Value) -> Vec<&str> {
    let mut types: Vec<_> = sandbox
        .list("/status/conditions")
        .iter()
        .map(|c| c.text("/type"))
        .collect();
    types.sort();
    types
}

async fn a_sandbox_creates_its_pods_and_scales_in_and_out(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    let (sandboxes, pods) = (env.api(SANDBOX), env.api(POD));
    let created = sandboxes.create("s", sandbox(2)).await?;
    assert_eq!(created.at("/status/observedGeneration"), -1);

    for replicas in [2, 3, 1, 0] {
        sandboxes
            .patch("s", spec(json!({"replicas": replicas})))
            .await?;
        let settled = sandboxes.until_is("s", "AllReady").await?;
        let pods = pods.all().await?;
        assert_eq!(names(&pods), ["s-0", "s-1", "s-2"][..replicas]);
        let addresses: Value = pods.iter().map(|pod| pod.text("/status/podIP")).collect();
        assert_eq!(
            settled.annotation(ENDPOINTS_ANNOTATION),
            addresses.to_string()
        );
        assert_eq!(
            ["replicas", "allocated", "ready"].map(|count| &settled["status"][count]),
            [replicas; 3]
        );
        if replicas > 0 {
            assert_eq!(
                (settled.text("/status/phase"), condition_types(&settled)),
                ("Succeed", vec!["AllReady", "Ready"])
            );
        }
    }
    Ok(())
}

async fn a_deleted_pod_is_recreated(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    env.api(SANDBOX).create("s", sandbox(1)).await?;
    env.api(SANDBOX).until_is("s", "Ready").await?;
    let old = env.api(POD).get("s-0").await?;
    let mut history = env.api(SANDBOX).history().await?;
    env.api(POD).delete("s-0").await?;

    let new = env
        .api(POD)
        .until("s-0", "is new and ready", |pod| {
            pod.uid() != old.uid() && pod.condition("Ready")["status"] == "True"
        })
        .await?;
    let published = |all: &[Value]| {
        all[0].is("Ready")
            && all[0].annotation(ENDPOINTS_ANNOTATION) == format!("[{}]", new.at("/status/podIP"))
    };
    let states = history
        .until("the sandbox has the new address", published)
        .await?;
    assert!(
        states
            .iter()
            .all(|all| all[0].text("/status/phase") != "Failed"),
        "a deletion must not count as a failure"
    );
    Ok(())
}

async fn a_sandbox_is_deleted_at_its_updated_expiry_time(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    let sandboxes = env.api(SANDBOX);
    let mut distant = sandbox(1);
    distant["spec"]["expireTime"] = json!("2999-01-01T00:00:00.123456+00:00");
    sandboxes.create("s", distant).await?;
    sandboxes.until_is("s", "AllReady").await?;

    let expiry = Timestamp::now() + SignedDuration::from_secs(2);
    sandboxes
        .patch("s", spec(json!({"expireTime": expiry.to_string()})))
        .await?;
    sandboxes.until_gone("s").await?;
    assert!(Timestamp::now() >= expiry);
    env.api(POD).until_gone("s-0").await
}

async fn a_sandbox_becomes_ready_once_its_pods_image_is_corrected(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    let mut unpullable = sandbox(1);
    unpullable["spec"]["template"]["spec"]["containers"][0]["image"] = json!(images::MISSING);
    env.api(SANDBOX).create("s", unpullable).await?;
    let reports_pull_error =
        |s: &Value| s.condition("Progressing").text("/reason").contains("Image");
    let waiting = env
        .api(SANDBOX)
        .until("s", "reports the image pull error", reports_pull_error)
        .await?;
    assert_eq!(
        (waiting.text("/status/phase"), condition_types(&waiting)),
        ("Pending", vec!["Progressing", "Reconciling"])
    );

    let mut containers = env.api(POD).get("s-0").await?["spec"]["containers"].take();
    containers[0]["image"] = json!(images::NEW);
    env.api(POD)
        .patch("s-0", spec(json!({"containers": containers})))
        .await?;
    let recovered = env.api(SANDBOX).until_is("s", "AllReady").await?;
    assert_eq!(
        (recovered.text("/status/phase"), condition_types(&recovered)),
        ("Succeed", vec!["AllReady", "Ready"])
    );
    Ok(())
}

async fn the_status_names_the_container_that_failed(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    let mut init_fails = idle_pod();
    init_fails["spec"]["initContainers"] = json!([container("setup", images::NEW, "exit 3")]);
    for (name, mut template, expected_message) in [
        ("init", init_fails, "container \"setup\" exited with code 3"),
        (
            "main",
            pod_running("exit 2"),
            "container \"c\" exited with code 2",
        ),
    ] {
        template["spec"]["restartPolicy"] = json!("Never");
        env.api(SANDBOX)
            .create(name, spec(json!({"template": template})))
            .await?;
        let dead = env.api(SANDBOX).until_is(name, "Stalled").await?;
        assert_eq!(dead.text("/status/phase"), "Failed");
        assert!(
            dead.condition("PodFailed")
                .text("/message")
                .contains(expected_message),
            "{dead}"
        );
    }
    Ok(())
}

async fn invalid_objects_are_reported_and_do_not_affect_valid_ones(env: TestEnv) -> Result<()> {
    let sandboxes = env.api(SANDBOX);
    // The object is created before the controller starts, so that the initial list includes it.
    sandboxes.create("undecodable", json!({})).await?;
    let _controller = env.start(Sandbox).await?;
    let mut refused = idle_pod();
    refused["spec"]["containers"][0]["ports"] = json!([{"containerPort": 70000}]);
    let invalid = [
        (
            "shards",
            json!({"template": idle_pod(), "shardPatches": "oops"}),
            "spec.shardPatches: must be a list",
        ),
        ("empty", json!({}), "either template or poolRef"),
        (
            "mistyped",
            json!({"template": {"spec": {"containers": "c"}}}),
            "spec.template.spec.containers",
        ),
        (
            "refused",
            json!({"template": refused, "replicas": 50}),
            "spec.containers[0].ports[0].containerPort",
        ),
    ];
    for (name, bad, expected_part) in invalid {
        sandboxes.create(name, spec(bad)).await?;
        let stalled = sandboxes.until_is(name, "Stalled").await?;
        assert!(
            stalled
                .condition("Stalled")
                .text("/message")
                .contains(expected_part),
            "{stalled}"
        );
    }
    assert!(
        env.until_event("undecodable", "InvalidObject")
            .await?
            .contains("missing field `spec`")
    );
    sandboxes.create("good", sandbox(1)).await?;
    sandboxes.until_is("good", "AllReady").await?;
    assert_eq!(names(&env.api(POD).all().await?), ["good-0"]);

    sandboxes.patch("undecodable", sandbox(1)).await?;
    sandboxes
        .until_is("undecodable", "AllReady")
        .await
        .map(drop)
}

async fn a_full_quota_is_reported_and_the_create_is_retried(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    env.api(QUOTA)
        .create("q", spec(json!({"hard": {"pods": "1"}})))
        .await?;
    env.api(QUOTA)
        .until("q", "is enforced", |quota| {
            quota.at("/status/used/pods") == "0"
        })
        .await?;
    env.api(SANDBOX).create("s", sandbox(2)).await?;
    let reports_quota = |sandbox: &Value| {
        sandbox.is("Ready")
            && sandbox
                .condition("Reconciling")
                .text("/message")
                .contains("exceeded quota")
    };
    env.api(SANDBOX)
        .until("s", "reports the quota", reports_quota)
        .await?;
    env.until_event("s", "FailedCreate").await?;
    // No watched object changes, so only a retry can find that the quota is gone.
    env.api(QUOTA).delete("q").await?;
    env.api(SANDBOX).until_is("s", "AllReady").await.map(drop)
}

async fn shard_patches_apply_even_if_the_sandbox_has_an_owner(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    let owner = env.api(CONFIG_MAP).create("owner", json!({})).await?;
    let mut template = idle_pod();
    template["metadata"] = json!({"labels": {"kept": "1", "dropped": "1"}});
    template["spec"]["containers"][0]["env"] =
        json!([{"name": "A", "value": "a"}, {"name": "B", "value": "b"}]);
    let patches = json!([
        {"metadata": {"name": "other", "labels": {"dropped": null}}, "spec": {"containers": [{"name": "c", "env": [{"name": "B", "value": "0"}]}]}},
        {"spec": {"containers": [{"image": "nameless"}]}},
    ]);
    let mut owned = spec(json!({"replicas": 3, "template": template, "shardPatches": patches}));
    owned["metadata"]["ownerReferences"] = json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": owner.uid(), "controller": true}]);
    env.api(SANDBOX).create("s", owned).await?;

    let two = env
        .api(SANDBOX)
        .until("s", "has its two valid pods", |s| {
            s.at("/status/ready") == 2
        })
        .await?;
    assert!(
        two.condition("Stalled")
            .text("/message")
            .starts_with("spec.shardPatches[1]: spec.containers[0]"),
        "{two}"
    );
    let pods = env.api(POD).all().await?;
    assert_eq!(names(&pods), ["s-0", "s-2"]);
    let seen = |pod: &Value| {
        json!([
            pod.label("kept"),
            pod.label("dropped"),
            pod.at("/spec/containers/0/env/0/value"),
            pod.at("/spec/containers/0/env/1/value")
        ])
    };
    assert_eq!(
        [seen(&pods[0]), seen(&pods[1])],
        [json!(["1", "", "a", "0"]), json!(["1", "1", "a", "b"])]
    );
    Ok(())
}

async fn a_sandbox_with_the_name_of_a_deleted_one_gets_its_own_pod(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    env.api(SANDBOX).create("s", sandbox(1)).await?;
    env.api(SANDBOX).until_is("s", "Ready").await?;
    env.api(SANDBOX).delete("s").await?;
    let new = env.api(SANDBOX).create("s", sandbox(1)).await?;
    env.api(SANDBOX).until_is("s", "AllReady").await?;
    assert_eq!(
        env.api(POD)
            .get("s-0")
            .await?
            .text("/metadata/ownerReferences/0/uid"),
        new.uid()
    );
    Ok(())
}

async fn the_controller_accepts_the_flags_of_opensandboxs_controller(env: TestEnv) -> Result<()> {
    let flags = [
        "--concurrency=batchsandbox=3;pool=2",
        "--kube-client-qps",
        "50",
        "--metrics-secure=false",
        "--enable-file-log",
        "--zap-time-encoding=iso8601",
    ];
    let controller = env.start_with(Sandbox, &flags).await?;
    for (kind, workers) in [("batchsandbox", 3.0), ("pool", 2.0)] {
        assert_eq!(
            controller
                .metric(&format!(
                    r#"max_concurrent_reconciles{{controller="{kind}"}}"#
                ))
                .await?,
            workers
        );
    }
    let warning = controller
        .until_logged("a warning", |line| line["level"] == "WARN")
        .await?;
    assert_eq!(
        warning["flags"],
        "enable-file-log kube-client-qps zap-time-encoding"
    );
    Ok(())
}

async fn a_container_restart_is_reported_as_a_loss_of_files(env: TestEnv) -> Result<()> {
    let mut controller = env.start(Sandbox).await?;
    env.api(SANDBOX).create("s", sandbox(1)).await?;
    env.api(SANDBOX).until_is("s", "AllReady").await?;
    env.exec("s-0", "c", "kill 1").await?;
    env.api(POD)
        .until("s-0", "runs again", |pod| {
            pod.at("/status/containerStatuses/0/restartCount") == 1
                && pod.condition("Ready")["status"] == "True"
        })
        .await?;
    env.api(SANDBOX).until_is("s", "Stalled").await?;

    controller.stop().await?;
    let _controller = env.start(Sandbox).await?;
    env.api(SANDBOX)
        .patch("s", spec(json!({"expireTime": "2999-01-01T00:00:00Z"})))
        .await?;
    let restarted_sandbox = env
        .api(SANDBOX)
        .until("s", "has a ready pod", |s| {
            s.is("Stalled") && s.at("/status/ready") == 1
        })
        .await?;
    assert_eq!(
        (
            restarted_sandbox.text("/status/phase"),
            restarted_sandbox.condition("PodFailed").text("/reason")
        ),
        ("Failed", "ContainerRestarted")
    );
    env.api(POD).delete("s-0").await?;
    env.api(SANDBOX).until_is("s", "AllReady").await.map(drop)
}
