//! Tests of OpenSandbox's published server on top of the sandbox controller.
//!
//! OpenSandbox is the project whose API the controller serves. Its server turns HTTP requests into
//! sandboxes (BatchSandboxes), Pools and snapshots.

use anyhow::Result;
use drover_cluster::images::{MISSING, NEW};
use drover_e2e::{
    Binary::Sandbox, Json, TestEnv, cases, fixtures::IDLE_SCRIPT, kinds::*, opensandbox::Server,
    poll, sandboxes::*,
};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::pause::SnapshotRegistry;

cases! {
    LocalKubelet: [
        the_server_manages_pools_and_sandboxes,
        the_server_pauses_resumes_and_takes_a_snapshot,
        the_sdk_creates_pauses_resumes_and_kills_a_sandbox,
        the_server_shows_a_clean_exit_as_terminated,
        the_server_keeps_waiting_during_an_image_pull_error,
        a_recreated_pod_has_the_name_prefix_and_labels_from_the_server,
    ],
}

const NO_BODY: Value = Value::Null;

/// Returns a request for a sandbox that writes its id into `/id`.
fn sandbox_request(pool: Option<&str>) -> Value {
    let entrypoint = json!([
        "sh",
        "-c",
        format!("echo $OPENSANDBOX_ID >/id; {IDLE_SCRIPT}")
    ]);
    match pool {
        Some(pool) => {
            json!({"entrypoint": entrypoint, "timeout": 600, "extensions": {"poolRef": pool}})
        }
        None => {
            json!({"entrypoint": entrypoint, "timeout": 600, "image": {"uri": NEW}, "resourceLimits": {"memory": "64Mi"}})
        }
    }
}

async fn the_server_manages_pools_and_sandboxes(env: TestEnv) -> Result<()> {
    let (server, _controller) = tokio::try_join!(
        Server::start(&env),
        env.start_in_cluster_network(Sandbox, &[])
    )?;
    let mut template = executor_template();
    let serve = "mkdir -p /opt/opensandbox; cp /bootstrap.sh /opt/opensandbox; exec /workspace/server -listen-addr=0.0.0.0:5758";
    template["spec"]["containers"][0]["command"] = json!(["sh", "-c", serve]);
    let capacity =
        |buffer| json!({"bufferMin": buffer, "bufferMax": buffer, "poolMin": 0, "poolMax": 3});
    let until_pool = async |counts: [i32; 3]| {
        let has_counts = |pool: &Value| {
            ["total", "allocated", "available"].map(|count| &pool["status"][count]) == counts
        };
        poll(&format!("{counts:?} pods"), || async {
            Ok(Some(server.call("GET /v1/pools/warm", NO_BODY).await?).filter(has_counts))
        })
        .await
    };
    server
        .call(
            "POST /v1/pools",
            json!({"name": "warm", "template": template, "capacitySpec": capacity(1)}),
        )
        .await?;
    assert_eq!(
        until_pool([1, 0, 1]).await?.text("/status/revision").len(),
        16
    );

    let mut ids = Vec::new();
    for pool in [Some("warm"), None] {
        let id = server
            .call("POST /v1/sandboxes", sandbox_request(pool))
            .await?
            .text("/id")
            .to_owned();
        server.until_state(&id, "Running").await?;
        let stored = env.api(SANDBOX).until_is(&id, "AllReady").await?;
        let (pod, container) = allocated_pods(&stored)
            .pop()
            .map_or((format!("{id}-0"), "sandbox"), |pod| (pod, "c"));
        assert_eq!(
            env.exec(
                &pod,
                container,
                "until [ -s /id ]; do usleep 50000; done; cat /id"
            )
            .await?,
            id
        );
        let endpoint = server
            .call(&format!("GET /v1/sandboxes/{id}/endpoints/8080"), NO_BODY)
            .await?;
        assert_eq!(
            endpoint["endpoint"],
            format!(
                "{}:8080",
                env.api(POD).get(&pod).await?.text("/status/podIP")
            )
        );
        ids.push((id, pod));
    }
    let shown = server.call("GET /v1/sandboxes", NO_BODY).await?;
    let pools = ids.iter().map(|(id, _)| {
        shown
            .list("/items")
            .iter()
            .find(|item| item["id"] == **id)
            .unwrap()
            .text("/allocation/poolRef")
    });
    assert_eq!(pools.collect::<Vec<_>>(), ["warm", ""], "{shown}");
    server
        .call("PUT /v1/pools/warm", json!({"capacitySpec": capacity(2)}))
        .await?;
    until_pool([3, 1, 2]).await?;

    for (id, pod) in &ids {
        renew_and_delete(&env, &server, id, pod).await?;
    }
    assert_eq!(
        server
            .call("GET /v1/pools", NO_BODY)
            .await?
            .text("/items/0/name"),
        "warm"
    );
    server.call("DELETE /v1/pools/warm", NO_BODY).await?;
    env.api(POD)
        .until_all("all are gone", <[Value]>::is_empty)
        .await
        .map(drop)
}

async fn the_server_pauses_resumes_and_takes_a_snapshot(env: TestEnv) -> Result<()> {
    let (server, snapshots) = tokio::try_join!(Server::start(&env), SnapshotRegistry::new(&env))?;
    let _controller = snapshots.start_controller(&env, &[]).await?;
    let id = server
        .call("POST /v1/sandboxes", sandbox_request(None))
        .await?
        .text("/id")
        .to_owned();
    let (pod, post) = (format!("{id}-0"), |action: &str| {
        format!("POST /v1/sandboxes/{id}/{action}")
    });
    server.until_state(&id, "Running").await?;
    env.exec(&pod, "sandbox", "echo kept >/file").await?;

    server.call(&post("pause"), NO_BODY).await?;
    server.until_state(&id, "Paused").await?;
    env.api(POD).until_gone(&pod).await?;
    let later = Timestamp::now() + SignedDuration::from_hours(1);
    server
        .call(
            &post("renew-expiration"),
            json!({"expiresAt": later.to_string()}),
        )
        .await?;
    server.call(&post("resume"), NO_BODY).await?;
    server.until_state(&id, "Running").await?;
    assert_eq!(env.exec(&pod, "sandbox", "cat /file").await?, "kept");

    let snapshot = server.call(&post("snapshots"), json!({})).await?;
    let get_snapshot = format!("GET /v1/snapshots/{}", snapshot.text("/id"));
    let is_ready = || async {
        Ok((server
            .call(&get_snapshot, NO_BODY)
            .await?
            .text("/status/state")
            == "Ready")
            .then_some(()))
    };
    poll("the server to show the snapshot as ready", is_ready).await?;
    let restore =
        json!({"snapshotId": snapshot["id"], "timeout": 600, "resourceLimits": {"memory": "64Mi"}});
    let restored = server
        .call("POST /v1/sandboxes", restore)
        .await?
        .text("/id")
        .to_owned();
    server.until_state(&restored, "Running").await?;
    assert_eq!(
        env.exec(&format!("{restored}-0"), "sandbox", "cat /file")
            .await?,
        "kept"
    );
    Ok(())
}

/// The SDK's health check is skipped, because it calls OpenSandbox's agent in the pod, which the
/// test images lack.
async fn the_sdk_creates_pauses_resumes_and_kills_a_sandbox(env: TestEnv) -> Result<()> {
    const OPTIONS: &str = "connection_config=config, skip_health_check=True";
    let (server, snapshots) = tokio::try_join!(Server::start(&env), SnapshotRegistry::new(&env))?;
    let _controller = snapshots.start_controller(&env, &[]).await?;
    let create = format!(
        "print(SandboxSync.create(args[0], entrypoint=['sh', '-c', args[1]], resource={{'memory': '64Mi'}}, {OPTIONS}).id)"
    );
    let id = server.run_sdk(&create, &[NEW, IDLE_SCRIPT]).await?;
    let call = async |code: &str| server.run_sdk(code, &[&id]).await;
    let sandbox = format!("SandboxSync.connect(args[0], {OPTIONS})");
    let pod = format!("{id}-0");
    server.until_state(&id, "Running").await?;
    env.exec(&pod, "sandbox", "echo kept >/file").await?;

    call(&format!("{sandbox}.pause()")).await?;
    server.until_state(&id, "Paused").await?;
    let resume =
        format!("print(SandboxSync.resume(args[0], {OPTIONS}).get_endpoint(8080).endpoint)");
    let endpoint = call(&resume).await?;
    let resumed = env.api(POD).get(&pod).await?;
    assert_eq!(endpoint, format!("{}:8080", resumed.text("/status/podIP")));
    server.until_state(&id, "Running").await?;
    assert_eq!(env.exec(&pod, "sandbox", "cat /file").await?, "kept");

    // The server takes the time of the last change of state from the conditions.
    let stored = env.api(SANDBOX).until_is(&id, "AllReady").await?;
    let conditions = stored.list("/status/conditions");
    let ready = conditions.iter().find(|it| it["type"] == "Ready").unwrap();
    let changed = call(&format!(
        "print({sandbox}.get_info().status.last_transition_at)"
    ))
    .await?;
    assert_eq!(
        changed.parse::<Timestamp>()?,
        ready.text("/lastTransitionTime").parse()?
    );

    call(&format!("{sandbox}.kill()")).await?;
    env.api(POD).until_gone(&pod).await.map(drop)
}

async fn the_server_shows_a_clean_exit_as_terminated(env: TestEnv) -> Result<()> {
    let (server, _controller) = tokio::try_join!(
        Server::start(&env),
        env.start_in_cluster_network(Sandbox, &[])
    )?;
    let mut ending = sandbox_request(None);
    ending["entrypoint"] = json!([
        "sh",
        "-c",
        "until [ -e /end ]; do usleep 50000; done; sleep 1"
    ]);
    let id = server
        .call("POST /v1/sandboxes", ending)
        .await?
        .text("/id")
        .to_owned();
    env.exec(&format!("{id}-0"), "sandbox", "touch /end")
        .await?;
    let ended = server.until_state(&id, "Terminated").await?;
    assert_eq!(ended.text("/status/reason"), "SANDBOX_COMPLETED");
    assert!(
        ended.text("/status/message").contains("exited with code 0"),
        "{ended}"
    );

    // A sandbox without a task is deleted in the foreground.
    server
        .call(&format!("DELETE /v1/sandboxes/{id}"), NO_BODY)
        .await?;
    env.api(SANDBOX).until_gone(&id).await
}

async fn the_server_keeps_waiting_during_an_image_pull_error(env: TestEnv) -> Result<()> {
    let (server, _controller) = tokio::try_join!(
        Server::start(&env),
        env.start_in_cluster_network(Sandbox, &[])
    )?;
    let mut unpullable = sandbox_request(None);
    unpullable["image"]["uri"] = json!(MISSING);
    let correct_the_image = async {
        let id = env
            .api(SANDBOX)
            .until_any("the sandbox exists", |_| true)
            .await?
            .name()
            .to_owned();
        let reports_pull_error = || async {
            let shown = server
                .call(&format!("GET /v1/sandboxes/{id}"), NO_BODY)
                .await?;
            Ok(Some(shown).filter(|shown| shown.text("/status/reason") == "IMAGE_PULL_FAILING"))
        };
        let shown = poll(
            "the server to report the image pull error",
            reports_pull_error,
        )
        .await?;
        assert!(
            shown.text("/status/state") == "Pending"
                && shown.text("/status/message").contains(MISSING),
            "{shown}"
        );
        let mut containers =
            env.api(POD).get(&format!("{id}-0")).await?["spec"]["containers"].take();
        containers[0]["image"] = json!(NEW);
        env.api(POD)
            .patch(
                &format!("{id}-0"),
                json!({"spec": {"containers": containers}}),
            )
            .await
    };
    let (created, _) = tokio::try_join!(
        server.call("POST /v1/sandboxes", unpullable),
        correct_the_image
    )?;
    server
        .until_state(created.text("/id"), "Running")
        .await
        .map(drop)
}

async fn a_recreated_pod_has_the_name_prefix_and_labels_from_the_server(
    env: TestEnv,
) -> Result<()> {
    let (server, _controller) = tokio::try_join!(
        Server::start(&env),
        env.start_in_cluster_network(Sandbox, &[])
    )?;
    let mut labelled = sandbox_request(None);
    labelled["extensions"] = json!({"kubernetes.podNamePrefix": "team"});
    labelled["metadata"] = json!({"changed": "1", "removed": "1"});
    let id = server
        .call("POST /v1/sandboxes", labelled)
        .await?
        .text("/id")
        .to_owned();
    let old = env.api(POD).get(&format!("team-{id}-0")).await?;
    assert_eq!(old.label("removed"), "1");

    server
        .call(
            &format!("PATCH /v1/sandboxes/{id}/metadata"),
            json!({"changed": "2", "removed": null}),
        )
        .await?;
    env.api(POD).delete(old.name()).await?;
    let new = env
        .api(POD)
        .until(old.name(), "is recreated", |pod| pod.uid() != old.uid())
        .await?;
    assert_eq!([new.label("changed"), new.label("removed")], ["2", ""]);
    Ok(())
}

async fn renew_and_delete(env: &TestEnv, server: &Server, id: &str, pod: &str) -> Result<()> {
    let later =
        Timestamp::from_second(Timestamp::now().as_second())? + SignedDuration::from_hours(1);
    server
        .call(
            &format!("POST /v1/sandboxes/{id}/renew-expiration"),
            json!({"expiresAt": later.to_string()}),
        )
        .await?;
    let renewed = env.api(SANDBOX).until_is(id, "AllReady").await?;
    assert_eq!(
        renewed.text("/spec/expireTime").parse::<Timestamp>()?,
        later
    );
    server
        .call(&format!("DELETE /v1/sandboxes/{id}"), NO_BODY)
        .await?;
    env.api(SANDBOX).until_gone(id).await?;
    env.api(POD).until_gone(pod).await?;
    Ok(())
}
