//! Tests that only the controller can call a pod's task executor, and that a sandbox reports an
//! unprotected executor.
//!
//! A sandbox is a BatchSandbox, OpenSandbox's resource for a group of isolated pods. A task is a
//! command that a sandbox runs in each of its pods, through a server in the pod that is called the
//! executor. The controller signs each call with a key from a Secret, and each pod has the public
//! key. An executor that accepts unsigned calls is unprotected.

use std::fs;

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use drover_e2e::{
    Binary::Sandbox, Json, Process, TestEnv, audit, cases, fixtures::*, images, kinds::*, poll,
    sandboxes::*,
};
use drover_executor::signature::{
    Call, Challenge, POD_UID_VARIABLE, PUBLIC_KEY_VARIABLE, SigningKey,
};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::pool::create_ready_sandbox;

cases! {
    Namespace: [
        pods_get_no_service_account_token_unless_their_template_asks,
        controllers_that_start_together_share_one_key_and_keep_it,
        a_dry_run_stores_and_logs_no_key,
    ],
    Local: [
        a_controller_without_its_keys_does_not_start,
        an_idle_pod_without_a_key_is_not_granted_and_is_replaced,
    ],
    LocalKubelet: [
        calls_from_another_pod_are_refused_while_the_task_runs,
        a_rotation_replaces_idle_pods_and_a_removed_key_is_reported,
        an_executor_that_accepts_unsigned_calls_is_reported,
        only_a_pod_that_declares_the_executor_port_is_probed_and_only_once,
        no_file_or_log_holds_a_tasks_environment,
        a_copy_of_the_executor_runs_as_any_user_on_a_read_only_filesystem,
    ],
}

const KEY_SECRET: &str = "drover-executor-keys";
const UNPROTECTED: &str = "ExecutorUnprotected";
const KEY_MISSING: &str = "ExecutorKeyMissing";
const WAIT_FOR_GO_FILE: &str = "echo run >>/runs; until [ -e /go ]; do sleep 0.1; done";

/// Returns the flag that gives the test keys of its own.
fn own_keys_flag(env: &TestEnv) -> String {
    format!("--executor-key-namespace={}", env.namespace)
}

/// Starts a controller that can reach the pods.
async fn start(env: &TestEnv) -> Result<Process> {
    images::push_executor(env).await?;
    env.start_in_cluster_network(Sandbox, &[&own_keys_flag(env)])
        .await
}

async fn stored_key(env: &TestEnv, entry: &str) -> Result<SigningKey> {
    let secret = env.api(SECRET).get(KEY_SECRET).await?;
    SigningKey::new(&BASE64.decode(secret["data"][entry].text(""))?).context("the entry is no key")
}

fn public_key(pod: &Value) -> &str {
    let mut variables = pod.list("/spec/containers/0/env").iter();
    variables
        .find(|variable| variable["name"] == PUBLIC_KEY_VARIABLE)
        .map_or("", |it| it.text("/value"))
}

fn with_task(template: Value, task: Value) -> Value {
    spec(json!({"replicas": 1, "template": template, "taskTemplate": task}))
}

async fn until_tasks(env: &TestEnv, name: &str, counts: TaskCounts) -> Result<Value> {
    env.api(SANDBOX)
        .until(name, &format!("has {counts:?}"), |it| {
            task_counts(it) == counts
        })
        .await
}

/// Sends a request from the pod `from` to the executor of `to`, and returns the whole reply.
async fn send(
    env: &TestEnv,
    from: &str,
    to: &Value,
    call: Call<'_>,
    headers: &str,
) -> Result<String> {
    let (Call { method, path, .. }, body) = (call, str::from_utf8(call.body)?);
    let request = format!(
        "{method} {path} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let send_and_save_reply = format!(
        "echo {} | base64 -d; cat >/tmp/reply",
        BASE64.encode(request)
    );
    let address = to.text("/status/podIP");
    env.exec(
        from,
        "c",
        &format!(
            "rm -f /tmp/reply; nc {address} 5758 -e sh -c '{send_and_save_reply}'; cat /tmp/reply"
        ),
    )
    .await
}

async fn calls_from_another_pod_are_refused_while_the_task_runs(env: TestEnv) -> Result<()> {
    let mut controller = start(&env).await?;
    let other = TestEnv::create(env.cluster.clone(), env.binaries.clone()).await?;
    other.api(POD).create("neighbour", idle_pod()).await?;
    env.api(POOL)
        .create(
            POOL_NAME,
            with_spec(
                pool(0, 1, "Delete"),
                json!({"template": executor_template()}),
            ),
        )
        .await?;
    env.api(SANDBOX)
        .create(
            "own",
            with_task(executor_template(), task(WAIT_FOR_GO_FILE)),
        )
        .await?;
    env.api(SANDBOX)
        .create(
            "pooled",
            with_spec(
                pooled_sandbox(1),
                json!({"taskTemplate": task(WAIT_FOR_GO_FILE)}),
            ),
        )
        .await?;
    until_tasks(&env, "own", ONE_RUNNING).await?;
    until_tasks(&env, "pooled", ONE_RUNNING).await?;
    other.api(POD).until_is("neighbour", "Ready").await?;

    let pods = env.api(POD).all().await?;
    assert_only_signed_calls_are_served(&env, &other, &pods).await?;
    other.remove().await?;

    // The next process signs with the same key.
    controller.stop().await?;
    let _controller = start(&env).await?;
    for pod in &pods {
        assert_eq!(
            env.exec(
                pod.name(),
                "c",
                "touch /go; cat /runs; ls /visited 2>/dev/null"
            )
            .await?,
            "run"
        );
    }
    for name in ["own", "pooled"] {
        let done = until_tasks(&env, name, ONE_SUCCEEDED).await?;
        assert!(
            done.is("AllReady") && done.condition(UNPROTECTED).is_null(),
            "{done}"
        );
    }
    Ok(())
}

/// Runs the key rotation command from docs/task-executor.md, and returns the key that it adds.
async fn rotate_as_documented(env: &TestEnv) -> Result<SigningKey> {
    let page = fs::read_to_string(drover_e2e::root().join("docs/task-executor.md"))?;
    let mut blocks = page
        .split("```sh")
        .filter_map(|block| block.split("```").next());
    let command = blocks
        .find(|block| block.contains("/dev/urandom"))
        .context("the page has no such command")?;
    let kubectl = env
        .cluster
        .kubectl()
        .context("no kubectl")?
        .display()
        .to_string();
    let command = command
        .replace("drover-system", &env.namespace)
        .replace("kubectl", &kubectl);
    let mut shell = tokio::process::Command::new("sh");
    shell
        .args(["-c", &command])
        .env("KUBECONFIG", env.cluster.kubeconfig())
        .env("HOME", env.cluster.directory());
    let output = shell.output().await?;
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let secret = env.api(SECRET).get(KEY_SECRET).await?;
    let mut entries = secret["data"]
        .as_object()
        .into_iter()
        .flat_map(|data| data.keys());
    stored_key(
        env,
        entries
            .find(|entry| *entry != "key-1")
            .context("no key was added")?,
    )
    .await
}

async fn a_rotation_replaces_idle_pods_and_a_removed_key_is_reported(env: TestEnv) -> Result<()> {
    let _controller = start(&env).await?;
    env.api(POOL)
        .create(
            POOL_NAME,
            with_spec(
                pool(1, 4, "Delete"),
                json!({"template": executor_template()}),
            ),
        )
        .await?;
    let sandbox_with_task = with_spec(
        pooled_sandbox(1),
        json!({"taskTemplate": task(WAIT_FOR_GO_FILE)}),
    );
    let in_use = [
        create_ready_sandbox(&env, "a", sandbox_with_task.clone())
            .await?
            .remove(0),
        create_ready_sandbox(&env, "b", sandbox_with_task)
            .await?
            .remove(0),
    ];
    env.api(POOL)
        .until(POOL_NAME, "has an idle pod", |pool| {
            pool.at("/status/available") == 1
        })
        .await?;

    let first = env.api(SECRET).get(KEY_SECRET).await?["data"].take();
    let new = rotate_as_documented(&env).await?.public_key();
    let is_rotated = |all: &[Value]| {
        all.len() == 3
            && all
                .iter()
                .all(|pod| (public_key(pod) == new) != in_use.iter().any(|it| it == pod.name()))
    };
    env.api(POD)
        .until_all("only the idle pod has the new key", is_rotated)
        .await?;
    env.exec(&in_use[0], "c", "touch /go").await?;
    until_tasks(&env, "a", ONE_SUCCEEDED).await?;
    env.api(SANDBOX)
        .create(
            "c",
            with_spec(pooled_sandbox(1), json!({"taskTemplate": task("true")})),
        )
        .await?;
    until_tasks(&env, "c", ONE_SUCCEEDED).await?;

    env.api(SECRET)
        .patch(KEY_SECRET, json!({"data": {"key-1": null}}))
        .await?;
    let secret = format!("not in the Secret {}/{KEY_SECRET}", env.namespace);
    assert!(env.until_event("b", KEY_MISSING).await?.contains(&secret));
    let without_key = until_tasks(&env, "b", ONE_UNKNOWN).await?;
    assert!(
        without_key.is(KEY_MISSING)
            && without_key
                .condition("Reconciling")
                .text("/message")
                .contains(&secret)
    );

    env.exec(&in_use[1], "c", "touch /go").await?;
    env.api(SECRET)
        .patch(KEY_SECRET, json!({"data": first}))
        .await?;
    assert!(!until_tasks(&env, "b", ONE_SUCCEEDED).await?.is(KEY_MISSING));
    assert_eq!(env.exec(&in_use[1], "c", "cat /runs").await?, "run");
    Ok(())
}

async fn an_executor_that_accepts_unsigned_calls_is_reported(env: TestEnv) -> Result<()> {
    let mut controller = start(&env).await?;
    // The executor behaves like one that does not support keys.
    let mut unprotected = executor_template();
    unprotected["spec"]["containers"][0]["command"] =
        json!(["env", "-u", PUBLIC_KEY_VARIABLE, "/workspace/server"]);
    env.api(POOL)
        .create(
            POOL_NAME,
            with_spec(pool(0, 1, "Delete"), json!({"template": unprotected})),
        )
        .await?;
    let sandboxes = [
        (
            "running",
            with_task(unprotected.clone(), task(WAIT_FOR_GO_FILE)),
            ONE_RUNNING,
        ),
        (
            "finished",
            with_task(unprotected, task("true")),
            ONE_SUCCEEDED,
        ),
        ("taskless", pooled_sandbox(1), NO_TASKS),
    ];
    for (name, sandbox, _) in &sandboxes {
        env.api(SANDBOX).create(name, sandbox.clone()).await?;
    }
    for (name, _, counts) in sandboxes {
        let is_reported =
            |it: &Value| it.is(UNPROTECTED) && it.is("AllReady") && task_counts(it) == counts;
        env.api(SANDBOX)
            .until(name, "is ready and unprotected", is_reported)
            .await?;
        assert!(
            env.until_event(name, UNPROTECTED)
                .await?
                .contains("accepts unsigned calls")
        );
    }
    controller.until_idle_after_reconciles(1.0).await?;
    controller.stop().await?;

    let before = env.api(SANDBOX).all().await?;
    start(&env).await?.until_idle_after_reconciles(7.0).await?;
    assert_eq!(env.api(SANDBOX).all().await?, before);

    // A new controller finds the unprotected executor by itself, as it must after an upgrade.
    env.api(SANDBOX)
        .patch_subresource("finished", "status", json!({"status": {"conditions": []}}))
        .await?;
    let _controller = start(&env).await?;
    env.api(SANDBOX).until_is("finished", UNPROTECTED).await?;

    env.api(SANDBOX)
        .patch("running", spec(json!({"template": executor_template()})))
        .await?;
    env.api(POD).delete("running-0").await?;
    env.api(SANDBOX)
        .until("running", "is protected", |it| {
            it.condition(UNPROTECTED).is_null()
        })
        .await
        .map(drop)
}

async fn only_a_pod_that_declares_the_executor_port_is_probed_and_only_once(
    env: TestEnv,
) -> Result<()> {
    let controller = start(&env).await?;
    // A stub of the executor answers every caller with an empty list of tasks, and logs each call.
    // The script computes the port, so that the pod's spec does not contain the port's number.
    let mut unnamed = pod_running(
        "mkdir -p /www; echo [] >/www/getTasks; httpd -f -vv -p $((5700 + 58)) -h /www 2>/calls & \
         trap exit TERM; wait",
    );
    env.api(SANDBOX)
        .create("unnamed", spec(json!({"replicas": 1, "template": unnamed})))
        .await?;
    env.api(SANDBOX).until_is("unnamed", "AllReady").await?;
    unnamed["spec"]["containers"][0]["ports"] = json!([{"containerPort": 5758}]);
    env.api(SANDBOX)
        .create("named", spec(json!({"replicas": 1, "template": unnamed})))
        .await?;
    env.api(SANDBOX).until_is("named", UNPROTECTED).await?;

    for name in ["unnamed", "named", "unnamed", "named"] {
        // Without these annotations the pod looks like one from an earlier controller, and only its
        // template shows whether it has an executor.
        let removed_annotations =
            json!({"drover.dev/executor-key": null, "drover.dev/runs-executor": null});
        env.api(POD)
            .patch(
                &format!("{name}-0"),
                json!({"metadata": {"annotations": removed_annotations}}),
            )
            .await?;
        let reconciles = controller.reconciles().await?.all;
        env.api(SANDBOX)
            .patch(
                name,
                json!({"metadata": {"annotations": {"touched": reconciles.to_string()}}}),
            )
            .await?;
        controller
            .until_idle_after_reconciles(reconciles + 1.0)
            .await?;
    }
    for (pod, calls) in [("unnamed-0", "0"), ("named-0", "1")] {
        assert_eq!(
            env.exec(pod, "c", "grep -c url: /calls").await?,
            calls,
            "{pod}"
        );
    }
    assert!(env.api(SANDBOX).get("named").await?.is(UNPROTECTED));
    Ok(())
}

async fn no_file_or_log_holds_a_tasks_environment(env: TestEnv) -> Result<()> {
    const VALUE: &str = "fake-api-key";
    let controller = start(&env).await?;
    let mut task = task(r#"echo "${#API_KEY} ${#0}""#);
    task["spec"]["process"]["args"] = json!([VALUE]);
    task["spec"]["process"]["env"] = json!([{"name": "API_KEY", "value": VALUE}]);
    env.api(SANDBOX)
        .create("s", with_task(executor_template(), task.clone()))
        .await?;
    task["spec"]["process"]["env"] = json!([format!("API_KEY={VALUE}")]);
    env.api(SANDBOX)
        .create("mistyped", with_task(executor_template(), task))
        .await?;
    until_tasks(&env, "s", ONE_SUCCEEDED).await?;
    env.until_event("mistyped", "InvalidTask").await?;

    let files = env
        .exec("s-0", "c", "find /var/lib/sandbox -type f -exec cat {} +")
        .await?;
    assert!(
        files.contains("12 12") && files.contains("Succeeded") && !files.contains(VALUE),
        "{files}"
    );
    let pods = kube::Api::<k8s_openapi::api::core::v1::Pod>::namespaced(
        env.cluster.client(),
        &env.namespace,
    );
    let logs = pods.logs("s-0", &Default::default()).await? + &json!(controller.log()?).to_string();
    assert!(logs.contains("ended") && !logs.contains(VALUE), "{logs}");
    Ok(())
}

async fn a_copy_of_the_executor_runs_as_any_user_on_a_read_only_filesystem(
    env: TestEnv,
) -> Result<()> {
    let _controller = start(&env).await?;
    let mounts = json!([{"name": "executor", "mountPath": "/opt/drover"}]);
    let copy = ["cp", "/workspace/server", "/opt/drover/executor"];
    let mut template = pod_running("exec /opt/drover/executor");
    template["spec"]["securityContext"] = json!({"runAsUser": 1_000_650_000});
    template["spec"]["volumes"] = json!([{"name": "executor", "emptyDir": {}}]);
    template["spec"]["initContainers"] = json!([{"name": "copy", "image": images::EXECUTOR, "command": copy, "volumeMounts": mounts}]);
    template["spec"]["containers"][0]["volumeMounts"] = mounts;
    template["spec"]["containers"][0]["securityContext"] = json!({"readOnlyRootFilesystem": true});
    env.api(SANDBOX)
        .create("s", with_task(template, task("id -u")))
        .await?;
    let has_ended = |it: &Value| it.is("PodFailed") || task_counts(it) == ONE_SUCCEEDED;
    assert!(
        !env.api(SANDBOX)
            .until("s", "has ended", has_ended)
            .await?
            .is("PodFailed")
    );
    assert_eq!(
        env.exec("s-0", "c", "cat /dev/shm/drover-tasks-*/s-0/stdout.log")
            .await?,
        "1000650000"
    );
    Ok(())
}

async fn pods_get_no_service_account_token_unless_their_template_asks(env: TestEnv) -> Result<()> {
    let _controller = env.start(Sandbox).await?;
    env.api(SERVICE_ACCOUNT).create("agent", json!({})).await?;
    env.api(POOL)
        .create(POOL_NAME, pool(1, 1, "Delete"))
        .await?;
    for (name, fields) in [
        ("plain", json!({})),
        ("with-account", json!({"serviceAccountName": "agent"})),
        ("with-token", json!({"automountServiceAccountToken": true})),
    ] {
        env.api(SANDBOX)
            .create(
                name,
                with_spec(
                    sandbox(1),
                    json!({"template": with_spec(idle_pod(), fields)}),
                ),
            )
            .await?;
    }
    for pod in env
        .api(POD)
        .until_all("there are four", |all| all.len() == 4)
        .await?
    {
        let has_token = pod
            .at("/spec/volumes")
            .to_string()
            .contains("serviceAccountToken");
        assert_eq!(has_token, pod.name().starts_with("with-"), "{pod}");
    }
    Ok(())
}

async fn controllers_that_start_together_share_one_key_and_keep_it(env: TestEnv) -> Result<()> {
    let shards = ["a", "b", "c"];
    let start = async |shard| {
        let selector = format!("--watch-label-selector=shard={shard}");
        env.spawn(
            Sandbox,
            &[
                "--namespace",
                &env.namespace,
                &selector,
                &own_keys_flag(&env),
            ],
        )?
        .ready()
        .await
    };
    let _controllers = futures::future::try_join_all(shards.map(&start)).await?;
    let create = async |name, shard| {
        let labelled =
            json!({"metadata": {"labels": {"shard": shard}}, "spec": sandbox(1)["spec"]});
        env.api(SANDBOX).create(name, labelled).await?;
        env.api(POD)
            .until(&format!("{name}-0"), "exists", |_| true)
            .await
    };
    let key = stored_key(&env, "key-1").await?.public_key();
    let _later = start("d").await?;
    for shard in shards.into_iter().chain(["d"]) {
        let pod = create(shard, shard).await?;
        assert!(
            public_key(&pod) == key && pod.to_string().contains(POD_UID_VARIABLE),
            "{pod}"
        );
    }

    // The controller recreates a deleted Secret with the key that the pods in use have.
    env.api(SECRET).delete(KEY_SECRET).await?;
    let again = poll("the Secret to be recreated", || async {
        Ok(stored_key(&env, "key-1").await.ok())
    })
    .await?;
    assert_eq!(again.public_key(), key);
    Ok(())
}

async fn a_dry_run_stores_and_logs_no_key(env: TestEnv) -> Result<()> {
    let flags = [
        "--namespace",
        &env.namespace,
        "--dry-run",
        &own_keys_flag(&env),
    ];
    let controller = env.spawn(Sandbox, &flags)?.ready().await?;
    let line = controller
        .until_logged("the Secret", |line| line["resource"] == "secrets")
        .await?;
    assert!(
        line["message"] == "would create" && line["body"].is_null(),
        "{line}"
    );
    assert_eq!(env.api(SECRET).all().await?, [Value::Null; 0]);
    Ok(())
}

async fn a_controller_without_its_keys_does_not_start(env: TestEnv) -> Result<()> {
    env.api(SANDBOX).create("s", sandbox(1)).await?;
    let fatal_error = async |flags: &[&str]| {
        let mut controller =
            env.spawn(Sandbox, &[&["--namespace", &env.namespace], flags].concat())?;
        assert_eq!(controller.exit().await?.code(), Some(1));
        anyhow::Ok(
            controller
                .log()?
                .pop()
                .unwrap_or_default()
                .text("/message")
                .to_owned(),
        )
    };

    // This user has every permission that the controller needs, except those for Secrets.
    let (user, group) = (&env.namespace, "rbac.authorization.k8s.io");
    let resources = [
        "pods",
        "batchsandboxes",
        "pools",
        "sandboxsnapshots",
        "configmaps",
        "services",
        "persistentvolumeclaims",
        "networkpolicies",
    ];
    let object = |kind: &str| json!({"apiVersion": format!("{group}/v1"), "kind": kind, "metadata": {"name": "r"}});
    let (mut role, mut binding) = (object("Role"), object("RoleBinding"));
    role["rules"] = json!([{"apiGroups": ["*"], "resources": resources, "verbs": ["*"]}]);
    binding["roleRef"] = json!({"apiGroup": group, "kind": "Role", "name": "r"});
    binding["subjects"] = json!([{"apiGroup": group, "kind": "User", "name": user}]);
    env.apply(vec![role, binding]).await?;
    let mut kubeconfig: Value = serde_json::from_slice(&fs::read(env.cluster.kubeconfig())?)?;
    kubeconfig["users"][0]["user"]["as"] = json!(user);
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, kubeconfig.to_string())?;
    let message = fatal_error(&[&format!("--kubeconfig={}", file.path().display())]).await?;
    assert!(
        message.contains(&format!(
            "cannot list and watch the Secret default/{KEY_SECRET}"
        )),
        "{message}"
    );

    let message = fatal_error(&["--executor-key-namespace=absent"]).await?;
    assert!(
        message.contains(&format!("cannot create the Secret absent/{KEY_SECRET}")),
        "{message}"
    );
    env.api(SECRET)
        .create(KEY_SECRET, json!({"stringData": {"key-1": "too short"}}))
        .await?;
    let message = fatal_error(&[&own_keys_flag(&env)]).await?;
    assert!(
        message.contains("has no key") && !message.contains("too short"),
        "{message}"
    );
    assert_eq!(
        audit::writes(&env.cluster, Sandbox, &env.namespace)?,
        [""; 0]
    );
    Ok(())
}

async fn an_idle_pod_without_a_key_is_not_granted_and_is_replaced(env: TestEnv) -> Result<()> {
    const REVISION: &str = "0123456789abcdef";
    let created = env
        .api(POOL)
        .create(POOL_NAME, pool(1, 1, "Delete"))
        .await?;
    let status = json!({"status": {"observedGeneration": 1, "revision": REVISION}});
    env.api(POOL)
        .patch_subresource(POOL_NAME, "status", status)
        .await?;
    let owner = json!({"apiVersion": POOL.api_version, "kind": "Pool", "name": POOL_NAME, "uid": created.uid(), "controller": true});
    let labels = json!({"sandbox.opensandbox.io/pool-name": POOL_NAME, "sandbox.opensandbox.io/pool-revision": REVISION});
    let mut pod = idle_pod();
    pod["metadata"] = json!({"ownerReferences": [owner], "labels": labels});
    env.api(POD).create("p-old", pod).await?;
    env.api(POD).until_is("p-old", "Ready").await?;
    env.api(SANDBOX).create("s", pooled_sandbox(1)).await?;

    let _controller = env.start(Sandbox).await?;
    let granted = allocated_pods(&env.api(SANDBOX).until_is("s", "AllReady").await?).remove(0);
    assert!(
        granted != "p-old" && !public_key(&env.api(POD).get(&granted).await?).is_empty(),
        "{granted}"
    );
    assert_eq!(
        env.until_event(POOL_NAME, "SuccessfulDelete").await?,
        "Deleted pod p-old: it lacks the current executor key"
    );
    Ok(())
}

/// Calls the executors of both `pods` from the pod `neighbour` in `other`.
async fn assert_only_signed_calls_are_served(
    env: &TestEnv,
    other: &TestEnv,
    pods: &[Value],
) -> Result<()> {
    let set_tasks_body = br#"[{"name": "x", "process": {"command": ["touch", "/visited"]}}]"#;
    for (target, another) in [(&pods[0], &pods[1]), (&pods[1], &pods[0])] {
        let from_neighbour =
            async |call, headers: &str| send(other, "neighbour", target, call, headers).await;
        let read = Call {
            pod: target.uid(),
            method: "GET",
            path: "/getTasks",
            body: b"",
        };
        let write = Call {
            method: "POST",
            path: "/setTasks",
            body: set_tasks_body,
            ..read
        };
        let refusal = from_neighbour(read, "").await?;
        assert!(refusal.contains("401 Unauthorized"), "{refusal}");
        assert!(
            from_neighbour(write, "")
                .await?
                .contains("401 Unauthorized")
        );
        assert!(
            from_neighbour(
                Call {
                    path: "/health",
                    ..read
                },
                ""
            )
            .await?
            .contains("200 OK")
        );

        let key = stored_key(env, "key-1").await?;
        let challenge = refusal
            .lines()
            .find_map(|line| Challenge::parse(line.strip_prefix("www-authenticate: ")?));
        let challenge = challenge.context("the refusal has no challenge")?;
        let sign = |call| {
            format!(
                "Authorization: {}\r\n",
                key.sign(call, &challenge, Timestamp::now()).unwrap()
            )
        };
        let misdirected = from_neighbour(
            write,
            &sign(Call {
                pod: another.uid(),
                ..write
            }),
        )
        .await?;
        assert!(
            misdirected.contains("401") && misdirected.contains("signed for another pod"),
            "{misdirected}"
        );
        let signed = sign(read);
        assert!(
            from_neighbour(read, &signed)
                .await?
                .contains(r#""running""#)
        );
        assert!(
            from_neighbour(read, &signed)
                .await?
                .contains("served before")
        );
    }
    Ok(())
}
