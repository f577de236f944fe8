//! Tests of a CollaSet's rollouts as a user drives them with the plugin, while a client calls its Service.

use anyhow::Result;
use drover_cluster::images::{MISSING, NEW, OLD};
use drover_e2e::{
    Binary::CollaSet, Json, TestEnv, cases, collasets::*, fixtures::*, kinds::*, manifests, root,
};
use serde_json::{Value, json};

use crate::plugin::{assert_contains, run_failing, run_json, run_ok};

cases! {
    LocalKubelet: [
        a_wrong_tag_on_a_set_of_one_fails_no_request_and_a_surge_pod_covers_its_update,
        a_crashing_version_is_rolled_back_and_a_good_one_passes_its_steps,
        a_restart_keeps_the_pod_and_its_image_although_the_tag_has_moved,
    ],
    Local: [
        an_operation_job_replaces_a_pod_of_a_set_that_has_a_budget_for_drains,
        a_rollout_waits_for_a_disruption_budget,
    ],
}

const UID: &str = "/metadata/uid";
const IMAGE: &str = "/spec/containers/0/image";

async fn a_wrong_tag_on_a_set_of_one_fails_no_request_and_a_surge_pod_covers_its_update(
    env: TestEnv,
) -> Result<()> {
    create_service(&env).await?;
    let (_controller, pods) = start_with_set(&env, collaset(1, server_containers(OLD))).await?;
    let updates = async {
        run_ok(&env, &format!("set image collaset/s c={MISSING}")).await?;
        until_ready_message(&env, &format!("cannot pull {MISSING}")).await?;
        assert_contains(&run_ok(&env, "status collaset/s").await?, "cannot pull");
        run_ok(&env, "undo collaset/s").await?;
        let after = until_rolled_out(&env).await?;
        assert_eq!(after[0]["status"], pods[0]["status"]);

        patch_spec(
            &env,
            json!({"updateStrategy": {"rollingUpdate": {"maxSurge": 1}}}),
        )
        .await?;
        run_ok(&env, &format!("set image collaset/s *={NEW}")).await?;
        let after = until_rolled_out(&env).await?;
        assert_eq!(
            (values_at(&after, UID), images_at(&after, IMAGE)),
            (values_at(&pods, UID), vec![NEW])
        );
        Ok(())
    };
    without_a_failed_request(&env, "s", &pods, updates).await
}

async fn a_crashing_version_is_rolled_back_and_a_good_one_passes_its_steps(
    env: TestEnv,
) -> Result<()> {
    const CRASHING: &str = "crashing:1";
    env.cluster
        .push_image(CRASHING, &["sh"], &vec![("/crash".into(), Vec::new())])
        .await?;
    create_service(&env).await?;
    let mut set = collaset(4, server_containers(OLD));
    let example = manifests::read(&root().join("examples/collaset-canary.yaml"))?.remove(0);
    set["spec"]["updateStrategy"] = example["spec"]["updateStrategy"].clone();
    set["spec"]["updateStrategy"]["rollingUpdate"]["steps"][0]["holdSeconds"] = json!(2);
    let (_controller, pods) = start_with_set(&env, set).await?;
    let count = async |image| {
        anyhow::Ok(
            images_at(&live_pods(&env).await?, IMAGE)
                .into_iter()
                .filter(|it| *it == image)
                .count(),
        )
    };
    let updates = async {
        run_ok(&env, &format!("set image collaset/s c={CRASHING}")).await?;
        assert_contains(
            &run_failing(&env, "wait collaset/s").await?,
            "more often than maxRestarts (1) allows",
        );
        let is_back = |set: &Value| set.at("/status/availableReplicas") == 4 && set.is("Stalled");
        let set = env
            .api(COLLASET)
            .until("s", "is rolled back", is_back)
            .await?;
        assert_eq!(
            (set["spec"]["template"].text(IMAGE), count(OLD).await?),
            (CRASHING, 4)
        );
        assert_eq!(
            values_at(&live_pods(&env).await?, UID),
            values_at(&pods, UID)
        );
        let history = run_json(&env, "history collaset/s").await?;
        assert_eq!(values_at(history.list(""), "/state"), ["failed", "current"]);
        assert_contains(
            &run_failing(&env, "promote collaset/s").await?,
            "kubectl drover retry",
        );

        run_ok(&env, &format!("set image collaset/s c={NEW}")).await?;
        until_ready_message(&env, "step 1 of 2 holds until").await?;
        until_ready_message(&env, "step 2 of 2 waits for approval").await?;
        assert_eq!(count(NEW).await?, 2);
        run_ok(&env, "promote collaset/s").await?;
        let after = until_rolled_out(&env).await?;
        assert_eq!(
            (values_at(&after, UID), images_at(&after, IMAGE)),
            (values_at(&pods, UID), vec![NEW; 4])
        );
        Ok(())
    };
    without_a_failed_request(&env, "s", &pods, updates).await
}

async fn a_restart_keeps_the_pod_and_its_image_although_the_tag_has_moved(
    env: TestEnv,
) -> Result<()> {
    let image = format!("{}:1", env.namespace);
    let push = async |version: &str| {
        env.cluster
            .push_image(&image, &["sh"], &vec![("/version".into(), version.into())])
            .await
    };
    push("first").await?;
    let script = format!("echo $(cat /version) $SETTING; {IDLE_SCRIPT}");
    let mut containers = json!([container("c", &image, &script)]);
    containers[0]["envFrom"] = json!([{"configMapRef": {"name": "settings"}}]);
    env.api(CONFIG_MAP)
        .create("settings", json!({"data": {"SETTING": "old"}}))
        .await?;
    let (_controller, before) = start_with_set(&env, collaset(1, containers)).await?;
    // Another pod makes the node take the tag for the second image.
    push("second").await?;
    let mut other = spec(json!({"containers": [container("c", &image, &script)]}));
    other["spec"]["containers"][0]["imagePullPolicy"] = json!("Always");
    env.api(POD).create("other", other).await?;
    env.api(POD).until_is("other", "Ready").await?;
    assert_eq!(env.first_line("other").await?.trim(), "second");
    env.api(CONFIG_MAP)
        .patch("settings", json!({"data": {"SETTING": "new"}}))
        .await?;

    assert_contains(
        &run_failing(&env, "restart collaset/s --failed").await?,
        "all pods of a set are restarted",
    );
    run_ok(&env, "restart collaset/s").await?;
    until_rolled_out(&env).await?;
    let mut job = manifests::read(&root().join("examples/collaset-restart.yaml"))?.remove(0);
    job["spec"]["targets"] = json!([{"name": before[0].name(), "containers": ["c"]}]);
    env.api(OPERATION_JOB).create("j", job).await?;
    run_ok(&env, "wait operationjob/j").await?;

    let after = until_rolled_out(&env).await?;
    for field in [UID, "/status/podIP"] {
        assert_eq!(after[0].at(field), before[0].at(field));
    }
    assert_eq!(container_status(&after[0], "c")["restartCount"], 2);
    assert_eq!(
        run_ok(&env, "logs collaset/s --index 0").await?,
        "first new\n"
    );
    assert_contains(
        &run_ok(&env, "logs collaset/s --previous").await?,
        &format!("{}/c] first new", before[0].name()),
    );
    Ok(())
}

async fn an_operation_job_replaces_a_pod_of_a_set_that_has_a_budget_for_drains(
    env: TestEnv,
) -> Result<()> {
    let _controller = env.start_with(CollaSet, &["--watch-nodes=true"]).await?;
    let mut set = collaset(1, idle_containers(NEW));
    set["spec"]["onNodeDrain"] = json!("Replace");
    env.api(COLLASET).create("s", set).await?;
    let before = until_rolled_out(&env).await?;
    let job = json!({"action": "Replace", "targets": [{"name": before[0].name()}], "TTLSecondsAfterFinished": 3600});
    env.api(OPERATION_JOB).create("j", spec(job)).await?;
    let job = env.api(OPERATION_JOB).until_is("j", "Ready").await?;
    assert_eq!(
        job.text("/status/targetDetails/0/extraInfo/NewPod"),
        until_rolled_out(&env).await?[0].name()
    );
    env.api(OPERATION_JOB)
        .patch("j", spec(json!({"TTLSecondsAfterFinished": 0})))
        .await?;
    env.api(OPERATION_JOB).until_gone("j").await?;

    let budgets = env.api(DISRUPTION_BUDGET);
    let protects_one = |all: &[Value]| {
        values_at(all, "/status/currentHealthy") == [1] && all[0].at("/spec/minAvailable") == 1
    };
    budgets
        .until_all("the new pod is protected", protects_one)
        .await?;
    patch_spec(&env, json!({"onNodeDrain": "Evict"})).await?;
    budgets
        .until_all("there is none", <[_]>::is_empty)
        .await
        .map(drop)
}

async fn a_rollout_waits_for_a_disruption_budget(env: TestEnv) -> Result<()> {
    let budget = json!({"selector": {"matchLabels": {"app": "s"}}, "minAvailable": 2});
    env.api(DISRUPTION_BUDGET)
        .create("both", spec(budget))
        .await?;
    let (_controller, _) = start_with_set(&env, collaset(2, idle_containers(OLD))).await?;
    let mut history = env.api(POD).history().await?;
    set_containers(&env, idle_containers(NEW)).await?;
    until_ready_message(&env, "the PodDisruptionBudget both").await?;
    let rolling_update = json!({"maxSurge": 1, "maxUnavailable": "100%"});
    patch_spec(
        &env,
        json!({"updateStrategy": {"rollingUpdate": rolling_update}}),
    )
    .await?;
    until_rolled_out(&env).await?;
    let is_over =
        |all: &[Value]| images_at(all, IMAGE) == [NEW; 2] && all.iter().all(is_fully_in_service);
    let ready = |all: &Vec<Value>| {
        all.iter()
            .filter(|pod| pod.condition("Ready")["status"] == "True")
            .count()
    };
    assert_eq!(
        history
            .until("the rollout is over", is_over)
            .await?
            .iter()
            .map(ready)
            .min(),
        Some(2)
    );
    Ok(())
}
