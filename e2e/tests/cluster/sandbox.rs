use anyhow::Result;
use drover_cluster::images;
use drover_e2e::{Binary::Sandbox, Json, Lab, cases, fixtures::*, kinds::*, sandboxes::ENDPOINTS};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

cases! {
    Namespace: [
        gets_its_pods_and_scales_both_ways,
        recreates_a_deleted_pod,
        expires_at_a_time_that_can_be_moved,
        recovers_with_its_pod,
        names_the_container_that_died,
        reports_bad_objects_and_serves_their_neighbour,
        reports_a_full_quota_and_goes_on_when_it_is_lifted,
        patches_each_shard_even_when_it_has_an_owner,
        takes_over_the_name_of_a_deleted_one,
        starts_with_the_flags_of_the_go_controller,
    ],
    Kubelet: [reports_a_restart_that_wiped_a_container],
}

fn types(sandbox: &Value) -> Vec<&str> {
    let mut types: Vec<_> = sandbox
        .list("/status/conditions")
        .iter()
        .map(|c| c.text("/type"))
        .collect();
    types.sort();
    types
}

async fn gets_its_pods_and_scales_both_ways(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    let (sandboxes, pods) = (lab.of(SANDBOX), lab.of(POD));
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
        assert_eq!(settled.annotation(ENDPOINTS), addresses.to_string());
        assert_eq!(
            ["replicas", "allocated", "ready"].map(|count| &settled["status"][count]),
            [replicas; 3]
        );
        if replicas > 0 {
            assert_eq!(
                (settled.text("/status/phase"), types(&settled)),
                ("Succeed", vec!["AllReady", "Ready"])
            );
        }
    }
    Ok(())
}

async fn recreates_a_deleted_pod(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    lab.of(SANDBOX).create("s", sandbox(1)).await?;
    lab.of(SANDBOX).until_is("s", "Ready").await?;
    let old = lab.of(POD).get("s-0").await?;
    let mut history = lab.of(SANDBOX).history().await?;
    lab.of(POD).delete("s-0").await?;

    let new = lab
        .of(POD)
        .until("s-0", "is new and ready", |pod| {
            pod.uid() != old.uid() && pod.condition("Ready")["status"] == "True"
        })
        .await?;
    let published = |all: &[Value]| {
        all[0].is("Ready")
            && all[0].annotation(ENDPOINTS) == format!("[{}]", new.at("/status/podIP"))
    };
    let states = history.until("the new address", published).await?;
    assert!(
        states
            .iter()
            .all(|all| all[0].text("/status/phase") != "Failed"),
        "a deletion is no failure"
    );
    Ok(())
}

async fn expires_at_a_time_that_can_be_moved(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    let sandboxes = lab.of(SANDBOX);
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
    lab.of(POD).until_gone("s-0").await
}

async fn recovers_with_its_pod(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    let mut unpullable = sandbox(1);
    unpullable["spec"]["template"]["spec"]["containers"][0]["image"] = json!(images::MISSING);
    lab.of(SANDBOX).create("s", unpullable).await?;
    let names_the_pull = |s: &Value| s.condition("Progressing").text("/reason").contains("Image");
    let waiting = lab
        .of(SANDBOX)
        .until("s", "names the pull", names_the_pull)
        .await?;
    assert_eq!(
        (waiting.text("/status/phase"), types(&waiting)),
        ("Pending", vec!["Progressing", "Reconciling"])
    );

    let mut containers = lab.of(POD).get("s-0").await?["spec"]["containers"].take();
    containers[0]["image"] = json!(images::NEW);
    lab.of(POD)
        .patch("s-0", spec(json!({"containers": containers})))
        .await?;
    let recovered = lab.of(SANDBOX).until_is("s", "AllReady").await?;
    assert_eq!(
        (recovered.text("/status/phase"), types(&recovered)),
        ("Succeed", vec!["AllReady", "Ready"])
    );
    Ok(())
}

async fn names_the_container_that_died(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    let mut init_fails = idle();
    init_fails["spec"]["initContainers"] = json!([container("setup", images::NEW, "exit 3")]);
    for (name, mut template, blamed) in [
        ("init", init_fails, "container \"setup\" exited with code 3"),
        (
            "main",
            running("exit 2"),
            "container \"c\" exited with code 2",
        ),
    ] {
        template["spec"]["restartPolicy"] = json!("Never");
        lab.of(SANDBOX)
            .create(name, spec(json!({"template": template})))
            .await?;
        let dead = lab.of(SANDBOX).until_is(name, "Stalled").await?;
        assert_eq!(dead.text("/status/phase"), "Failed");
        assert!(
            dead.condition("PodFailed")
                .text("/message")
                .contains(blamed),
            "{dead}"
        );
    }
    Ok(())
}

async fn reports_bad_objects_and_serves_their_neighbour(lab: Lab) -> Result<()> {
    let sandboxes = lab.of(SANDBOX);
    // The object is created before the controller starts, so that the initial list includes it.
    sandboxes.create("undecodable", json!({})).await?;
    let _controller = lab.start(Sandbox).await?;
    let mut refused = idle();
    refused["spec"]["containers"][0]["ports"] = json!([{"containerPort": 70000}]);
    let invalid = [
        (
            "shards",
            json!({"template": idle(), "shardPatches": "oops"}),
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
    for (name, bad, named) in invalid {
        sandboxes.create(name, spec(bad)).await?;
        let stalled = sandboxes.until_is(name, "Stalled").await?;
        assert!(
            stalled
                .condition("Stalled")
                .text("/message")
                .contains(named),
            "{stalled}"
        );
    }
    assert!(
        lab.until_event("undecodable", "InvalidObject")
            .await?
            .contains("missing field `spec`")
    );
    sandboxes.create("good", sandbox(1)).await?;
    sandboxes.until_is("good", "AllReady").await?;
    assert_eq!(names(&lab.of(POD).all().await?), ["good-0"]);

    sandboxes.patch("undecodable", sandbox(1)).await?;
    sandboxes
        .until_is("undecodable", "AllReady")
        .await
        .map(drop)
}

async fn reports_a_full_quota_and_goes_on_when_it_is_lifted(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    lab.of(QUOTA)
        .create("q", spec(json!({"hard": {"pods": "1"}})))
        .await?;
    lab.of(QUOTA)
        .until("q", "is enforced", |quota| {
            quota.at("/status/used/pods") == "0"
        })
        .await?;
    lab.of(SANDBOX).create("s", sandbox(2)).await?;
    let says_why = |sandbox: &Value| {
        sandbox.is("Ready")
            && sandbox
                .condition("Reconciling")
                .text("/message")
                .contains("exceeded quota")
    };
    lab.of(SANDBOX)
        .until("s", "names the quota", says_why)
        .await?;
    lab.until_event("s", "FailedCreate").await?;
    // No watched object changes, so only a retry can find that the quota is gone.
    lab.of(QUOTA).delete("q").await?;
    lab.of(SANDBOX).until_is("s", "AllReady").await.map(drop)
}

async fn patches_each_shard_even_when_it_has_an_owner(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    let owner = lab.of(CONFIG_MAP).create("owner", json!({})).await?;
    let mut template = idle();
    template["metadata"] = json!({"labels": {"kept": "1", "dropped": "1"}});
    template["spec"]["containers"][0]["env"] =
        json!([{"name": "A", "value": "a"}, {"name": "B", "value": "b"}]);
    let patches = json!([
        {"metadata": {"name": "other", "labels": {"dropped": null}}, "spec": {"containers": [{"name": "c", "env": [{"name": "B", "value": "0"}]}]}},
        {"spec": {"containers": [{"image": "nameless"}]}},
    ]);
    let mut owned = spec(json!({"replicas": 3, "template": template, "shardPatches": patches}));
    owned["metadata"]["ownerReferences"] = json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": owner.uid(), "controller": true}]);
    lab.of(SANDBOX).create("s", owned).await?;

    let two = lab
        .of(SANDBOX)
        .until("s", "has its sound pods", |s| s.at("/status/ready") == 2)
        .await?;
    assert!(
        two.condition("Stalled")
            .text("/message")
            .starts_with("spec.shardPatches[1]: spec.containers[0]"),
        "{two}"
    );
    let pods = lab.of(POD).all().await?;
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

async fn takes_over_the_name_of_a_deleted_one(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    lab.of(SANDBOX).create("s", sandbox(1)).await?;
    lab.of(SANDBOX).until_is("s", "Ready").await?;
    lab.of(SANDBOX).delete("s").await?;
    let new = lab.of(SANDBOX).create("s", sandbox(1)).await?;
    lab.of(SANDBOX).until_is("s", "AllReady").await?;
    assert_eq!(
        lab.of(POD)
            .get("s-0")
            .await?
            .text("/metadata/ownerReferences/0/uid"),
        new.uid()
    );
    Ok(())
}

async fn starts_with_the_flags_of_the_go_controller(lab: Lab) -> Result<()> {
    let flags = [
        "--concurrency=batchsandbox=3;pool=2",
        "--kube-client-qps",
        "50",
        "--metrics-secure=false",
        "--enable-file-log",
        "--zap-time-encoding=iso8601",
    ];
    let controller = lab.start_with(Sandbox, &flags).await?;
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

async fn reports_a_restart_that_wiped_a_container(lab: Lab) -> Result<()> {
    let mut controller = lab.start(Sandbox).await?;
    lab.of(SANDBOX).create("s", sandbox(1)).await?;
    lab.of(SANDBOX).until_is("s", "AllReady").await?;
    lab.exec("s-0", "c", "kill 1").await?;
    lab.of(POD)
        .until("s-0", "runs again", |pod| {
            pod.at("/status/containerStatuses/0/restartCount") == 1
                && pod.condition("Ready")["status"] == "True"
        })
        .await?;
    lab.of(SANDBOX).until_is("s", "Stalled").await?;

    controller.stop().await?;
    let _controller = lab.start(Sandbox).await?;
    lab.of(SANDBOX)
        .patch("s", spec(json!({"expireTime": "2999-01-01T00:00:00Z"})))
        .await?;
    let wiped = lab
        .of(SANDBOX)
        .until("s", "has a ready pod", |s| {
            s.is("Stalled") && s.at("/status/ready") == 1
        })
        .await?;
    assert_eq!(
        (
            wiped.text("/status/phase"),
            wiped.condition("PodFailed").text("/reason")
        ),
        ("Failed", "ContainerRestarted")
    );
    lab.of(POD).delete("s-0").await?;
    lab.of(SANDBOX).until_is("s", "AllReady").await.map(drop)
}
