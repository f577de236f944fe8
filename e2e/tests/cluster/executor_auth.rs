//! Tests that only the controller can call a pod's task executor, and that a sandbox reports an
//! unprotected executor.

use std::fs;

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use drover_e2e::{
    Binary::Sandbox, Json, Lab, Process, audit, cases, fixtures::*, images, kinds::*, poll,
    sandboxes::*,
};
use drover_executor::signature::{
    Call, Challenge, POD_UID_VARIABLE, PUBLIC_KEY_VARIABLE, SigningKey,
};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::pool::take;

cases! {
    Namespace: [
        pods_get_no_token_unless_their_template_asks,
        controllers_that_start_together_share_one_key_and_keep_it,
        a_dry_run_stores_and_logs_no_key,
    ],
    Local: [
        a_controller_without_its_keys_does_not_start,
        an_idle_pod_without_a_key_is_not_granted_and_is_replaced,
    ],
    LocalKubelet: [
        a_neighbours_calls_are_refused_while_the_task_runs,
        a_rotation_replaces_idle_pods_and_a_removed_key_is_reported,
        an_executor_that_serves_anyone_is_reported,
        only_a_pod_that_names_an_executor_is_called_and_only_once,
        no_file_or_log_holds_a_tasks_environment,
        a_copy_of_the_executor_runs_as_any_user_on_a_read_only_filesystem,
    ],
}

const KEYS: &str = "drover-executor-keys";
const UNPROTECTED: &str = "ExecutorUnprotected";
const KEY_MISSING: &str = "ExecutorKeyMissing";
const UNTIL_GO: &str = "echo run >>/runs; until [ -e /go ]; do sleep 0.1; done";

/// The flag that gives the lab keys of its own.
fn own_keys(lab: &Lab) -> String {
    format!("--executor-key-namespace={}", lab.namespace)
}

/// Starts a controller that can reach the pods.
async fn start(lab: &Lab) -> Result<Process> {
    images::push_executor(lab).await?;
    lab.start_inside(Sandbox, &[&own_keys(lab)]).await
}

async fn stored_key(lab: &Lab, entry: &str) -> Result<SigningKey> {
    let secret = lab.of(SECRET).get(KEYS).await?;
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

async fn until_tasks(lab: &Lab, name: &str, counts: [i64; 5]) -> Result<Value> {
    lab.of(SANDBOX)
        .until(name, &format!("has {counts:?} tasks"), |it| {
            task_counts(it) == counts
        })
        .await
}

/// Sends a request from the pod `from` to the executor of `to`, and returns the whole reply.
async fn send(lab: &Lab, from: &str, to: &Value, call: Call<'_>, headers: &str) -> Result<String> {
    let (Call { method, path, .. }, body) = (call, str::from_utf8(call.body)?);
    let request = format!(
        "{method} {path} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let converse = format!(
        "echo {} | base64 -d; cat >/tmp/reply",
        BASE64.encode(request)
    );
    let address = to.text("/status/podIP");
    lab.exec(
        from,
        "c",
        &format!("rm -f /tmp/reply; nc {address} 5758 -e sh -c '{converse}'; cat /tmp/reply"),
    )
    .await
}

async fn a_neighbours_calls_are_refused_while_the_task_runs(lab: Lab) -> Result<()> {
    let mut controller = start(&lab).await?;
    let other = Lab::create(lab.cluster.clone(), lab.binaries.clone()).await?;
    other.of(POD).create("neighbour", idle()).await?;
    lab.of(POOL)
        .create(
            POOL_NAME,
            with(pool(0, 1, "Delete"), json!({"template": executor()})),
        )
        .await?;
    lab.of(SANDBOX)
        .create("own", with_task(executor(), task(UNTIL_GO)))
        .await?;
    lab.of(SANDBOX)
        .create(
            "pooled",
            with(pooled(1), json!({"taskTemplate": task(UNTIL_GO)})),
        )
        .await?;
    until_tasks(&lab, "own", [1, 0, 0, 0, 0]).await?;
    until_tasks(&lab, "pooled", [1, 0, 0, 0, 0]).await?;
    other.of(POD).until_is("neighbour", "Ready").await?;

    let pods = lab.of(POD).all().await?;
    assert_only_signed_calls_are_served(&lab, &other, &pods).await?;
    other.remove().await?;

    // The next process signs with the same key.
    controller.stop().await?;
    let _controller = start(&lab).await?;
    for pod in &pods {
        assert_eq!(
            lab.exec(
                pod.name(),
                "c",
                "touch /go; cat /runs; ls /visited 2>/dev/null"
            )
            .await?,
            "run"
        );
    }
    for name in ["own", "pooled"] {
        let done = until_tasks(&lab, name, [0, 1, 0, 0, 0]).await?;
        assert!(
            done.is("AllReady") && done.condition(UNPROTECTED).is_null(),
            "{done}"
        );
    }
    Ok(())
}

/// Runs the manual's command, and returns the key that it adds.
async fn rotate_as_documented(lab: &Lab) -> Result<SigningKey> {
    let page = fs::read_to_string(drover_e2e::root().join("docs/task-executor.md"))?;
    let mut blocks = page
        .split("```sh")
        .filter_map(|block| block.split("```").next());
    let command = blocks
        .find(|block| block.contains("/dev/urandom"))
        .context("the page has no such command")?;
    let kubectl = lab
        .cluster
        .kubectl()
        .context("no kubectl")?
        .display()
        .to_string();
    let command = command
        .replace("drover-system", &lab.namespace)
        .replace("kubectl", &kubectl);
    let mut shell = tokio::process::Command::new("sh");
    shell
        .args(["-c", &command])
        .env("KUBECONFIG", lab.cluster.kubeconfig())
        .env("HOME", lab.cluster.directory());
    let output = shell.output().await?;
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let secret = lab.of(SECRET).get(KEYS).await?;
    let mut entries = secret["data"]
        .as_object()
        .into_iter()
        .flat_map(|data| data.keys());
    stored_key(
        lab,
        entries
            .find(|entry| *entry != "key-1")
            .context("no key was added")?,
    )
    .await
}

async fn a_rotation_replaces_idle_pods_and_a_removed_key_is_reported(lab: Lab) -> Result<()> {
    let _controller = start(&lab).await?;
    lab.of(POOL)
        .create(
            POOL_NAME,
            with(pool(1, 4, "Delete"), json!({"template": executor()})),
        )
        .await?;
    let tasked = with(pooled(1), json!({"taskTemplate": task(UNTIL_GO)}));
    let in_use = [
        take(&lab, "a", tasked.clone()).await?.remove(0),
        take(&lab, "b", tasked).await?.remove(0),
    ];
    lab.of(POOL)
        .until(POOL_NAME, "has an idle pod", |pool| {
            pool.at("/status/available") == 1
        })
        .await?;

    let first = lab.of(SECRET).get(KEYS).await?["data"].take();
    let new = rotate_as_documented(&lab).await?.public_key();
    let is_rotated = |all: &[Value]| {
        all.len() == 3
            && all
                .iter()
                .all(|pod| (public_key(pod) == new) != in_use.iter().any(|it| it == pod.name()))
    };
    lab.of(POD)
        .until_all("only the idle pod has the new key", is_rotated)
        .await?;
    lab.exec(&in_use[0], "c", "touch /go").await?;
    until_tasks(&lab, "a", [0, 1, 0, 0, 0]).await?;
    lab.of(SANDBOX)
        .create("c", with(pooled(1), json!({"taskTemplate": task("true")})))
        .await?;
    until_tasks(&lab, "c", [0, 1, 0, 0, 0]).await?;

    lab.of(SECRET)
        .patch(KEYS, json!({"data": {"key-1": null}}))
        .await?;
    let secret = format!("not in the Secret {}/{KEYS}", lab.namespace);
    assert!(lab.until_event("b", KEY_MISSING).await?.contains(&secret));
    let cut_off = until_tasks(&lab, "b", [0, 0, 0, 0, 1]).await?;
    assert!(
        cut_off.is(KEY_MISSING)
            && cut_off
                .condition("Reconciling")
                .text("/message")
                .contains(&secret)
    );

    lab.exec(&in_use[1], "c", "touch /go").await?;
    lab.of(SECRET).patch(KEYS, json!({"data": first})).await?;
    assert!(
        !until_tasks(&lab, "b", [0, 1, 0, 0, 0])
            .await?
            .is(KEY_MISSING)
    );
    assert_eq!(lab.exec(&in_use[1], "c", "cat /runs").await?, "run");
    Ok(())
}

async fn an_executor_that_serves_anyone_is_reported(lab: Lab) -> Result<()> {
    let mut controller = start(&lab).await?;
    // The executor behaves like one that does not support keys.
    let mut open = executor();
    open["spec"]["containers"][0]["command"] =
        json!(["env", "-u", PUBLIC_KEY_VARIABLE, "/workspace/server"]);
    lab.of(POOL)
        .create(
            POOL_NAME,
            with(pool(0, 1, "Delete"), json!({"template": open})),
        )
        .await?;
    let sandboxes = [
        (
            "running",
            with_task(open.clone(), task(UNTIL_GO)),
            [1, 0, 0, 0, 0],
        ),
        ("finished", with_task(open, task("true")), [0, 1, 0, 0, 0]),
        ("taskless", pooled(1), [0; 5]),
    ];
    for (name, sandbox, _) in &sandboxes {
        lab.of(SANDBOX).create(name, sandbox.clone()).await?;
    }
    for (name, _, counts) in sandboxes {
        let is_reported =
            |it: &Value| it.is(UNPROTECTED) && it.is("AllReady") && task_counts(it) == counts;
        lab.of(SANDBOX)
            .until(name, "is ready and unprotected", is_reported)
            .await?;
        assert!(
            lab.until_event(name, UNPROTECTED)
                .await?
                .contains("accepts unsigned calls")
        );
    }
    controller.until_idle_after_reconciles(1.0).await?;
    controller.stop().await?;

    let before = lab.of(SANDBOX).all().await?;
    start(&lab).await?.until_idle_after_reconciles(7.0).await?;
    assert_eq!(lab.of(SANDBOX).all().await?, before);

    // A new controller finds the unprotected executor by itself, as it must after an upgrade.
    lab.of(SANDBOX)
        .patch_subresource("finished", "status", json!({"status": {"conditions": []}}))
        .await?;
    let _controller = start(&lab).await?;
    lab.of(SANDBOX).until_is("finished", UNPROTECTED).await?;

    lab.of(SANDBOX)
        .patch("running", spec(json!({"template": executor()})))
        .await?;
    lab.of(POD).delete("running-0").await?;
    lab.of(SANDBOX)
        .until("running", "is protected", |it| {
            it.condition(UNPROTECTED).is_null()
        })
        .await
        .map(drop)
}

async fn only_a_pod_that_names_an_executor_is_called_and_only_once(lab: Lab) -> Result<()> {
    let controller = start(&lab).await?;
    // The server lists no task to any caller, and counts the calls. The pod's spec does not mention
    // the port's number.
    let mut unnamed = running(
        "mkdir -p /www; echo [] >/www/getTasks; httpd -f -vv -p $((5700 + 58)) -h /www 2>/calls & \
         trap exit TERM; wait",
    );
    lab.of(SANDBOX)
        .create("unnamed", spec(json!({"replicas": 1, "template": unnamed})))
        .await?;
    lab.of(SANDBOX).until_is("unnamed", "AllReady").await?;
    unnamed["spec"]["containers"][0]["ports"] = json!([{"containerPort": 5758}]);
    lab.of(SANDBOX)
        .create("named", spec(json!({"replicas": 1, "template": unnamed})))
        .await?;
    lab.of(SANDBOX).until_is("named", UNPROTECTED).await?;

    for name in ["unnamed", "named", "unnamed", "named"] {
        // Without these the pod looks like one from an earlier controller, and only its template
        // shows whether it has an executor.
        let unmarked = json!({"drover.dev/executor-key": null, "drover.dev/runs-executor": null});
        lab.of(POD)
            .patch(
                &format!("{name}-0"),
                json!({"metadata": {"annotations": unmarked}}),
            )
            .await?;
        let reconciles = controller.reconciles().await?.all;
        lab.of(SANDBOX)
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
            lab.exec(pod, "c", "grep -c url: /calls").await?,
            calls,
            "{pod}"
        );
    }
    assert!(lab.of(SANDBOX).get("named").await?.is(UNPROTECTED));
    Ok(())
}

async fn no_file_or_log_holds_a_tasks_environment(lab: Lab) -> Result<()> {
    const VALUE: &str = "fake-api-key";
    let controller = start(&lab).await?;
    let mut task = task(r#"echo "${#API_KEY} ${#0}""#);
    task["spec"]["process"]["args"] = json!([VALUE]);
    task["spec"]["process"]["env"] = json!([{"name": "API_KEY", "value": VALUE}]);
    lab.of(SANDBOX)
        .create("s", with_task(executor(), task.clone()))
        .await?;
    task["spec"]["process"]["env"] = json!([format!("API_KEY={VALUE}")]);
    lab.of(SANDBOX)
        .create("mistyped", with_task(executor(), task))
        .await?;
    until_tasks(&lab, "s", [0, 1, 0, 0, 0]).await?;
    lab.until_event("mistyped", "InvalidTask").await?;

    let files = lab
        .exec("s-0", "c", "find /var/lib/sandbox -type f -exec cat {} +")
        .await?;
    assert!(
        files.contains("12 12") && files.contains("Succeeded") && !files.contains(VALUE),
        "{files}"
    );
    let pods = kube::Api::<k8s_openapi::api::core::v1::Pod>::namespaced(
        lab.cluster.client(),
        &lab.namespace,
    );
    let logs = pods.logs("s-0", &Default::default()).await? + &json!(controller.log()?).to_string();
    assert!(logs.contains("ended") && !logs.contains(VALUE), "{logs}");
    Ok(())
}

async fn a_copy_of_the_executor_runs_as_any_user_on_a_read_only_filesystem(lab: Lab) -> Result<()> {
    let _controller = start(&lab).await?;
    let mounts = json!([{"name": "executor", "mountPath": "/opt/drover"}]);
    let copy = ["cp", "/workspace/server", "/opt/drover/executor"];
    let mut template = running("exec /opt/drover/executor");
    template["spec"]["securityContext"] = json!({"runAsUser": 1_000_650_000});
    template["spec"]["volumes"] = json!([{"name": "executor", "emptyDir": {}}]);
    template["spec"]["initContainers"] = json!([{"name": "copy", "image": images::EXECUTOR, "command": copy, "volumeMounts": mounts}]);
    template["spec"]["containers"][0]["volumeMounts"] = mounts;
    template["spec"]["containers"][0]["securityContext"] = json!({"readOnlyRootFilesystem": true});
    lab.of(SANDBOX)
        .create("s", with_task(template, task("id -u")))
        .await?;
    let has_ended = |it: &Value| it.is("PodFailed") || task_counts(it) == [0, 1, 0, 0, 0];
    assert!(
        !lab.of(SANDBOX)
            .until("s", "has ended", has_ended)
            .await?
            .is("PodFailed")
    );
    assert_eq!(
        lab.exec("s-0", "c", "cat /dev/shm/drover-tasks-*/s-0/stdout.log")
            .await?,
        "1000650000"
    );
    Ok(())
}

async fn pods_get_no_token_unless_their_template_asks(lab: Lab) -> Result<()> {
    let _controller = lab.start(Sandbox).await?;
    lab.of(SERVICE_ACCOUNT).create("agent", json!({})).await?;
    lab.of(POOL).create(POOL_NAME, pool(1, 1, "Delete")).await?;
    for (name, fields) in [
        ("plain", json!({})),
        ("with-account", json!({"serviceAccountName": "agent"})),
        ("with-token", json!({"automountServiceAccountToken": true})),
    ] {
        lab.of(SANDBOX)
            .create(
                name,
                with(sandbox(1), json!({"template": with(idle(), fields)})),
            )
            .await?;
    }
    for pod in lab
        .of(POD)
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

async fn controllers_that_start_together_share_one_key_and_keep_it(lab: Lab) -> Result<()> {
    let shards = ["a", "b", "c"];
    let start = async |shard| {
        let selector = format!("--watch-label-selector=shard={shard}");
        lab.spawn(
            Sandbox,
            &["--namespace", &lab.namespace, &selector, &own_keys(&lab)],
        )?
        .ready()
        .await
    };
    let _controllers = futures::future::try_join_all(shards.map(&start)).await?;
    let create = async |name, shard| {
        let labelled =
            json!({"metadata": {"labels": {"shard": shard}}, "spec": sandbox(1)["spec"]});
        lab.of(SANDBOX).create(name, labelled).await?;
        lab.of(POD)
            .until(&format!("{name}-0"), "exists", |_| true)
            .await
    };
    let key = stored_key(&lab, "key-1").await?.public_key();
    let _later = start("d").await?;
    for shard in shards.into_iter().chain(["d"]) {
        let pod = create(shard, shard).await?;
        assert!(
            public_key(&pod) == key && pod.to_string().contains(POD_UID_VARIABLE),
            "{pod}"
        );
    }

    // The controller recreates a deleted Secret with the key that the pods in use have.
    lab.of(SECRET).delete(KEYS).await?;
    let again = poll("the Secret", || async {
        Ok(stored_key(&lab, "key-1").await.ok())
    })
    .await?;
    assert_eq!(again.public_key(), key);
    Ok(())
}

async fn a_dry_run_stores_and_logs_no_key(lab: Lab) -> Result<()> {
    let flags = ["--namespace", &lab.namespace, "--dry-run", &own_keys(&lab)];
    let controller = lab.spawn(Sandbox, &flags)?.ready().await?;
    let line = controller
        .until_logged("the Secret", |line| line["resource"] == "secrets")
        .await?;
    assert!(
        line["message"] == "would create" && line["body"].is_null(),
        "{line}"
    );
    assert_eq!(lab.of(SECRET).all().await?, [Value::Null; 0]);
    Ok(())
}

async fn a_controller_without_its_keys_does_not_start(lab: Lab) -> Result<()> {
    lab.of(SANDBOX).create("s", sandbox(1)).await?;
    let fatal_error = async |flags: &[&str]| {
        let mut controller =
            lab.spawn(Sandbox, &[&["--namespace", &lab.namespace], flags].concat())?;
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
    let (user, group) = (&lab.namespace, "rbac.authorization.k8s.io");
    let resources = ["pods", "batchsandboxes", "pools", "sandboxsnapshots"];
    let object = |kind: &str| json!({"apiVersion": format!("{group}/v1"), "kind": kind, "metadata": {"name": "r"}});
    let (mut role, mut binding) = (object("Role"), object("RoleBinding"));
    role["rules"] = json!([{"apiGroups": ["*"], "resources": resources, "verbs": ["*"]}]);
    binding["roleRef"] = json!({"apiGroup": group, "kind": "Role", "name": "r"});
    binding["subjects"] = json!([{"apiGroup": group, "kind": "User", "name": user}]);
    lab.apply(vec![role, binding]).await?;
    let mut kubeconfig: Value = serde_json::from_slice(&fs::read(lab.cluster.kubeconfig())?)?;
    kubeconfig["users"][0]["user"]["as"] = json!(user);
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, kubeconfig.to_string())?;
    let said = fatal_error(&[&format!("--kubeconfig={}", file.path().display())]).await?;
    assert!(
        said.contains(&format!("cannot list and watch the Secret default/{KEYS}")),
        "{said}"
    );

    let said = fatal_error(&["--executor-key-namespace=absent"]).await?;
    assert!(
        said.contains(&format!("cannot create the Secret absent/{KEYS}")),
        "{said}"
    );
    lab.of(SECRET)
        .create(KEYS, json!({"stringData": {"key-1": "too short"}}))
        .await?;
    let said = fatal_error(&[&own_keys(&lab)]).await?;
    assert!(
        said.contains("has no key") && !said.contains("too short"),
        "{said}"
    );
    assert_eq!(
        audit::writes(&lab.cluster, Sandbox, &lab.namespace)?,
        [""; 0]
    );
    Ok(())
}

async fn an_idle_pod_without_a_key_is_not_granted_and_is_replaced(lab: Lab) -> Result<()> {
    const REVISION: &str = "0123456789abcdef";
    let created = lab.of(POOL).create(POOL_NAME, pool(1, 1, "Delete")).await?;
    let status = json!({"status": {"observedGeneration": 1, "revision": REVISION}});
    lab.of(POOL)
        .patch_subresource(POOL_NAME, "status", status)
        .await?;
    let owner = json!({"apiVersion": POOL.api_version, "kind": "Pool", "name": POOL_NAME, "uid": created.uid(), "controller": true});
    let labels = json!({"sandbox.opensandbox.io/pool-name": POOL_NAME, "sandbox.opensandbox.io/pool-revision": REVISION});
    let mut pod = idle();
    pod["metadata"] = json!({"ownerReferences": [owner], "labels": labels});
    lab.of(POD).create("p-old", pod).await?;
    lab.of(POD).until_is("p-old", "Ready").await?;
    lab.of(SANDBOX).create("s", pooled(1)).await?;

    let _controller = lab.start(Sandbox).await?;
    let granted = allocated_pods(&lab.of(SANDBOX).until_is("s", "AllReady").await?).remove(0);
    assert!(
        granted != "p-old" && !public_key(&lab.of(POD).get(&granted).await?).is_empty(),
        "{granted}"
    );
    assert_eq!(
        lab.until_event(POOL_NAME, "SuccessfulDelete").await?,
        "Deleted pod p-old: it lacks the current executor key"
    );
    Ok(())
}

/// Calls the executors of both `pods` from the pod `neighbour` in `other`.
async fn assert_only_signed_calls_are_served(lab: &Lab, other: &Lab, pods: &[Value]) -> Result<()> {
    let visit = br#"[{"name": "x", "process": {"command": ["touch", "/visited"]}}]"#;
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
            body: visit,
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

        let key = stored_key(lab, "key-1").await?;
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
