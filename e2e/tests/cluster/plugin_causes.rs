//! Tests that `kubectl drover status` names the cause of a broken object, on a real node.

use std::cell::RefCell;

use anyhow::{Context, Result};
use drover_cluster::images::NEW;
use drover_e2e::{
    Binary, TestEnv, cases, collasets,
    fixtures::*,
    kinds::*,
    poll,
    sandboxes::{POOL_NAME, pool, pooled_sandbox},
};
use serde_json::{Value, json};

use crate::plugin::run_ok;

cases! {
    LocalKubelet: [
        status_names_the_cause_of_each_broken_set,
        status_names_the_cause_of_each_broken_batch,
        status_follows_pools_quotas_and_volumes_to_the_cause,
    ],
}

/// A broken object, and the phrases that `status` must print above its tree.
pub struct Breakage {
    pub kind: Kind,
    pub name: &'static str,
    pub object: Value,
    pub phrases: &'static [&'static str],
}

/// Creates the objects, and waits until the cause of each has its phrases.
pub async fn until_explained(env: &TestEnv, breakages: Vec<Breakage>) -> Result<()> {
    for it in &breakages {
        env.api(it.kind).create(it.name, it.object.clone()).await?;
    }
    let unexplained = RefCell::new(Vec::from_iter(
        breakages.iter().map(|it| (it, String::new())),
    ));
    let check = || async {
        let mut left = Vec::new();
        for (it, _) in unexplained.take() {
            let output = run_ok(env, &format!("status {}/{}", it.kind.plural, it.name)).await?;
            let cause = output.split("NAME  ").next().unwrap_or_default();
            if !it.phrases.iter().all(|phrase| cause.contains(phrase)) {
                left.push((it, output));
            }
        }
        let is_done = left.is_empty();
        unexplained.replace(left);
        Ok(is_done.then_some(()))
    };
    poll("the causes", check).await.with_context(|| {
        let describe = |(it, output): &(&Breakage, String)| {
            format!("{} lacks {:?}:\n{output}\n", it.name, it.phrases)
        };
        String::from_iter(unexplained.borrow().iter().map(describe))
    })
}

/// Returns an idle pod template, with `of_container` merged into its container and `of_pod` into its spec.
fn template(of_container: Value, of_pod: Value) -> Value {
    let mut template = idle_pod();
    json_patch::merge(&mut template["spec"]["containers"][0], &of_container);
    json_patch::merge(&mut template["spec"], &of_pod);
    template
}

fn with_container(fields: Value) -> Value {
    template(fields, json!({}))
}

fn with_pod(fields: Value) -> Value {
    template(json!({}), fields)
}

fn with_volume(mut volume: Value) -> Value {
    volume["name"] = "v".into();
    let mounts = json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    template(mounts, json!({"volumes": [volume]}))
}

fn running(script: &str) -> Value {
    json!({"command": ["sh", "-c", script]})
}

fn broken_set(name: &'static str, mut template: Value, phrases: &'static [&str]) -> Breakage {
    let labels = json!({"app": name});
    template["metadata"] = json!({"labels": labels});
    let selector = json!({"matchLabels": labels});
    Breakage {
        kind: COLLASET,
        name,
        object: spec(json!({"replicas": 1, "selector": selector, "template": template})),
        phrases,
    }
}

fn broken_batch(name: &'static str, template: Value, phrases: &'static [&str]) -> Breakage {
    Breakage {
        kind: BATCH,
        name,
        object: spec(json!({"template": template, "jobs": [{"name": "a"}]})),
        phrases,
    }
}

impl Breakage {
    fn with(mut self, pointer: &str, fields: Value) -> Self {
        json_patch::merge(self.object.pointer_mut(pointer).unwrap(), &fields);
        self
    }
}

async fn status_names_the_cause_of_each_broken_set(env: TestEnv) -> Result<()> {
    let _controller = env.start(Binary::CollaSet).await?;
    let probe = json!({"httpGet": {"port": 9999}, "periodSeconds": 1, "failureThreshold": 1});
    let from_secret = json!({"secretKeyRef": {"name": "missing", "key": "k"}});
    let mut pvcs = collasets::pvc_templates("1Gi");
    pvcs[0]["spec"]["storageClassName"] = "fsat".into();
    let mounts = json!({"volumeMounts": [{"name": "data", "mountPath": "/d"}]});
    let init = |name, script| with_pod(json!({"initContainers": [container(name, NEW, script)]}));
    let breakages = vec![
        broken_set(
            "crash",
            with_container(running("echo FATAL: DB_URL not set; exit 1")),
            &["exited with code 1", "FATAL: DB_URL not set"],
        ),
        broken_set(
            "readiness",
            with_container(json!({"readinessProbe": probe})),
            &["eadiness probe", ":9999"],
        ),
        broken_set(
            "liveness",
            with_container(json!({"livenessProbe": probe})),
            &["iveness probe", ":9999"],
        ),
        broken_set(
            "config-map",
            with_volume(json!({"configMap": {"name": "missing"}})),
            &[r#"configmap "missing" not found"#],
        ),
        broken_set(
            "secret",
            with_container(json!({"env": [{"name": "A", "valueFrom": from_secret}]})),
            &[r#"secret "missing" not found"#],
        ),
        broken_set(
            "cpu",
            with_container(json!({"resources": {"requests": {"cpu": "6400"}}})),
            &["Insufficient cpu"],
        ),
        broken_set(
            "storage-class",
            with_container(mounts),
            &[r#""fsat" not found"#],
        )
        .with("/spec", json!({"volumeClaimTemplates": pvcs})),
        broken_set(
            "account",
            with_pod(json!({"serviceAccountName": "missing"})),
            &[r#"serviceaccount "missing" not found"#],
        ),
        broken_set(
            "command",
            with_container(json!({"command": ["/nope"]})),
            &["/nope", "no such file"],
        ),
        broken_set("labels", idle_pod(), &["selector"])
            .with("/spec/template/metadata/labels", json!({"app": "other"})),
        broken_set("stuck-init", init("wait-db", IDLE_SCRIPT), &["wait-db"]),
        broken_set(
            "failing-init",
            init("migrate", "exit 7"),
            &["migrate", "exited with code 7"],
        ),
        broken_set(
            "startup",
            with_container(
                json!({"startupProbe": {"exec": {"command": ["cat", "/started"]}, "periodSeconds": 1, "failureThreshold": 600}}),
            ),
            &["tartup probe", "/started"],
        ),
        broken_set(
            "hook",
            with_container(json!({"lifecycle": {"postStart": {"exec": {"command": ["false"]}}}})),
            &["ostStart"],
        ),
        broken_set(
            "root",
            with_container(json!({"securityContext": {"runAsNonRoot": true}})),
            &["runAsNonRoot"],
        ),
    ];
    until_explained(&env, breakages).await
}

async fn status_names_the_cause_of_each_broken_batch(env: TestEnv) -> Result<()> {
    let _controller = env.start(Binary::Batch).await?;
    let mut greedy = running("x=a; while :; do x=$x$x; done");
    greedy["resources"] = json!({"limits": {"memory": "16Mi"}});
    let breakages = vec![
        broken_batch("memory", with_container(greedy), &["ran out of memory"]),
        broken_batch(
            "image",
            with_container(json!({"image": "localhost:5000/busybox:nope"})),
            &["image not found: localhost:5000/busybox:nope"],
        ),
        broken_batch("time-limit", idle_pod(), &["longer than"])
            .with("/spec/jobs/0", json!({"timeLimitSeconds": 4})),
        broken_batch(
            "account",
            with_pod(json!({"serviceAccountName": "missing"})),
            &[r#"serviceaccount "missing" not found"#],
        ),
        broken_batch(
            "restart-policy",
            with_pod(json!({"restartPolicy": "OnFailure"})),
            &["restartPolicy"],
        ),
        broken_batch(
            "host-path",
            with_volume(json!({"hostPath": {"path": "/no/such/directory", "type": "Directory"}})),
            &["/no/such/directory"],
        ),
    ];
    until_explained(&env, breakages).await
}

async fn status_follows_pools_quotas_and_volumes_to_the_cause(env: TestEnv) -> Result<()> {
    let _controllers = [
        env.start(Binary::Sandbox).await?,
        env.start(Binary::Batch).await?,
        env.start(Binary::ClaimSet).await?,
    ];
    // This quota counts only the pods that have a deadline.
    let quota = spec(json!({"hard": {"pods": "0"}, "scopes": ["Terminating"]}));
    env.api(QUOTA).create("short-jobs", quota).await?;
    let is_counted = |quota: &Value| quota["status"]["used"].is_object();
    let quotas = env.api(QUOTA);
    quotas.until("short-jobs", "is counted", is_counted).await?;

    let mut sandbox_pool = pool(1, 1, "Delete");
    sandbox_pool["spec"]["template"] = with_volume(json!({"secret": {"secretName": "tls"}}));
    env.api(POOL).create(POOL_NAME, sandbox_pool).await?;
    let mut gpus = claim_pool(json!({"maxIdle": 1}));
    gpus["spec"]["podTemplate"] = with_pod(json!({"nodeSelector": {"gpu": "yes"}}));
    env.api(CLAIM_POOL).create("gpus", gpus).await?;

    let broken = |kind, name, object, phrases| Breakage {
        kind,
        name,
        object,
        phrases,
    };
    let with_pvc = with_volume(json!({"persistentVolumeClaim": {"claimName": "gone"}}));
    let breakages = vec![
        broken_batch(
            "quota",
            with_pod(json!({"activeDeadlineSeconds": 600})),
            &["exceeded quota: short-jobs"],
        ),
        broken(
            SANDBOX,
            "pvc",
            spec(json!({"template": with_pvc})),
            &[r#""gone" not found"#],
        ),
        broken(
            SANDBOX,
            "pooled",
            pooled_sandbox(1),
            &[r#"secret "tls" not found"#],
        ),
        broken(
            SANDBOX,
            "no-pool",
            spec(json!({"poolRef": "typo"})),
            &[r#"no pool "typo""#],
        ),
        broken(
            CLAIM,
            "session",
            spec(json!({"poolName": "gpus", "selector": {}})),
            &["node affinity/selector"],
        ),
    ];
    until_explained(&env, breakages).await
}
