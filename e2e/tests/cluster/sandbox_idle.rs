//! Tests of a sandbox's `idlePolicy`, and of its address.

use std::{fs, process::Stdio};

use anyhow::{Context, Result};
use drover_e2e::{
    Binary::Sandbox, Json, TIMEOUT, TestEnv, cases, fixtures::*, kinds::*, manifests, poll, root,
    sandboxes::*,
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    time::timeout,
};

use crate::{
    collaset_volumes::{Expansion, create_storage_class},
    plugin::{assert_contains, output, plugin, run_failing, run_ok},
};

cases! {
    LocalKubelet: [
        a_client_keeps_one_address_across_a_shrink_a_pause_and_a_resume,
        a_sandbox_is_idle_only_while_its_probe_says_so,
    ],
}

const CPU_REQUEST: &str = "/status/containerStatuses/0/resources/requests/cpu";

async fn set_idle_policy(env: &TestEnv, policy: Value) -> Result<Value> {
    env.api(SANDBOX)
        .patch("agent", spec(json!({"idlePolicy": policy})))
        .await
}

async fn a_client_keeps_one_address_across_a_shrink_a_pause_and_a_resume(
    env: TestEnv,
) -> Result<()> {
    env.skip_before(33, "a resize in place").await?;
    let _controller = env.start(Sandbox).await?;
    let mut example = manifests::read(&root().join("examples/sandbox-agent.yaml"))?;
    let class = create_storage_class(&env, "a", Expansion::Forbidden).await?;
    example[0]["spec"]["volumeClaimTemplates"][0]["spec"]["storageClassName"] = json!(class);
    env.apply(example).await?;
    env.api(POD).create("client", idle_pod()).await?;

    let directory = tempfile::tempdir()?;
    fs::write(directory.path().join("notes"), "remember\n")?;
    output(
        plugin(&env, "cp notes agent:/workspace/notes -c sandbox").current_dir(&directory),
        0,
    )
    .await?;
    let address = env
        .api(SANDBOX)
        .until_is("agent", "AllReady")
        .await?
        .text("/status/address")
        .to_owned();
    assert_eq!(address, format!("agent.{}.svc", env.namespace));
    // The cluster has no DNS server, so the client uses the IP that the name stands for.
    let ip = env
        .api(SERVICE)
        .get("agent")
        .await?
        .text("/spec/clusterIP")
        .to_owned();
    env.api(POD).until_is("client", "Ready").await?;
    let until_served = || {
        poll("the file to be served", || async {
            let answer = env
                .exec(
                    "client",
                    "c",
                    &format!("timeout 2 wget -qO- http://{ip}/notes"),
                )
                .await?;
            Ok((answer == "remember").then_some(()))
        })
    };
    until_served().await?;

    let first = env.api(POD).get("agent-0").await?;
    set_idle_policy(&env, json!({"shrink": {"afterSeconds": 1}})).await?;
    let shrunk = env
        .api(POD)
        .until("agent-0", "is shrunk", |pod| pod.at(CPU_REQUEST) == "5m")
        .await?;
    let container = "/status/containerStatuses/0/containerID";
    assert_eq!(shrunk.at(container), first.at(container));
    until_served().await?;

    let generation = set_idle_policy(&env, json!({"pauseAfterSeconds": 1}))
        .await?
        .at("/metadata/generation")
        .clone();
    let paused = env.api(SANDBOX).until_is("agent", "Paused").await?;
    assert_eq!(paused.condition("Paused")["reason"], "Idle");
    env.api(POD).until_gone("agent-0").await?;
    run_ok(&env, "wait bsbx/agent").await?;

    // The command wakes the sandbox, and keeps it awake for longer than the policy would.
    let mut forward = plugin(&env, "port-forward agent :8080")
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let mut lines = BufReader::new(forward.stdout.take().context("no stdout")?).lines();
    assert_contains(
        &timeout(TIMEOUT, lines.next_line())
            .await??
            .unwrap_or_default(),
        "-> 8080",
    );
    let resumed = env.api(POD).get("agent-0").await?;
    assert!(
        resumed.uid() != first.uid() && resumed.at(CPU_REQUEST) == "100m",
        "{resumed}"
    );
    until_served().await?;
    assert_eq!(
        run_ok(&env, "exec agent -c sandbox -- cat /workspace/notes").await?,
        "remember\n"
    );
    output(&mut plugin(&env, "exec agent -c sandbox -- sleep 4"), 0).await?;
    output(
        plugin(&env, "exec agent -c sandbox -- sh -c").arg("exit 42"),
        42,
    )
    .await?;
    let awake = env.api(SANDBOX).get("agent").await?;
    assert_eq!(
        (
            awake.text("/status/address"),
            awake.at("/metadata/generation")
        ),
        (&*address, &generation)
    );
    assert_eq!(env.api(POD).get("agent-0").await?.uid(), resumed.uid());

    // kubectl ends with the plugin, and its output is then closed.
    let mut terminate = tokio::process::Command::new("kill");
    terminate.arg(forward.id().context("the plugin has ended")?.to_string());
    drover_e2e::output_of(terminate).await?;
    while timeout(TIMEOUT, lines.next_line()).await??.is_some() {}

    // A pause that the user has asked for is not undone by activity.
    run_ok(&env, "pause bsbx/agent").await?;
    env.api(SANDBOX).until_is("agent", "Paused").await?;
    assert_contains(
        &run_failing(&env, "exec agent -- true").await?,
        "kubectl drover resume",
    );
    env.api(SANDBOX)
        .patch(
            "agent",
            spec(json!({"service": {"ports": [{"port": 81}]}, "network": {"egress": "None"}})),
        )
        .await?;
    env.api(SERVICE)
        .until("agent", "has the new port", |it| {
            *it.at("/spec/ports/0/port") == 81
        })
        .await?;
    env.api(SANDBOX)
        .patch("agent", spec(json!({"service": null})))
        .await?;
    env.api(SERVICE).until_gone("agent").await?;

    set_idle_policy(&env, json!({"deleteAfterSeconds": 1})).await?;
    for kind in [SANDBOX, PVC, NETWORK_POLICY] {
        env.api(kind)
            .until_all("there are none", <[_]>::is_empty)
            .await?;
    }
    Ok(())
}

async fn a_sandbox_is_idle_only_while_its_probe_says_so(env: TestEnv) -> Result<()> {
    env.skip_before(33, "a resize in place").await?;
    let _controller = env.start_in_cluster_network(Sandbox, &[]).await?;
    let mut template = pod_running("trap exit TERM; httpd -f -p 8080 -h /tmp & wait");
    template["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": "50m"}});
    env.api(POOL)
        .create(
            POOL_NAME,
            with_spec(pool(0, 1, "Noop"), json!({"template": template})),
        )
        .await?;
    let policy = json!({
        "shrink": {"afterSeconds": 1, "requests": {"cpu": "5m", "memory": 1}},
        "probe": {"port": 8080, "path": "/idle", "periodSeconds": 1},
    });
    let pods = crate::pool::create_ready_sandbox(
        &env,
        "s",
        with_spec(pooled_sandbox(1), json!({"idlePolicy": policy})),
    )
    .await?;
    let until_request = async |cpu: &str| {
        env.api(POD)
            .until(&pods[0], cpu, |pod| pod.at(CPU_REQUEST) == cpu)
            .await
    };
    for _ in 0..2 {
        until_request("50m").await?;
        env.api(SANDBOX)
            .until("s", "is active", |it| {
                it.at("/status/idle/since").is_null() && !it.is("Shrunk")
            })
            .await?;
        env.exec(&pods[0], "c", "touch /tmp/idle").await?;
        until_request("5m").await?;
        env.api(SANDBOX).until_is("s", "Shrunk").await?;
        env.exec(&pods[0], "c", "rm /tmp/idle").await?;
    }

    // The pool reuses its pods, but the next sandbox must not get one that is shrunk.
    env.exec(&pods[0], "c", "touch /tmp/idle").await?;
    env.api(SANDBOX)
        .until("s", "stays shrunk", |it| it.is("Shrunk"))
        .await?;
    until_request("5m").await?;
    env.api(SANDBOX).delete("s").await?;
    let next = crate::pool::create_ready_sandbox(&env, "next", pooled_sandbox(1)).await?;
    assert_eq!(
        env.api(POD)
            .get(&next[0])
            .await?
            .at("/spec/containers/0/resources/requests/cpu"),
        "50m"
    );
    Ok(())
}
