//! Tests of `drover-runtime`, the library under all of Drover's controllers, against a real API
//! server.
//!
//! The controller here exists only for these tests. It reconciles BatchSandboxes (sandboxes) merely
//! because their CRD is installed.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use drover_api::sandbox::{BatchSandbox, BatchSandboxStatus};
use drover_core::meta::MetaExt;
use drover_e2e::{
    Json, TestEnv, cases,
    fixtures::sandbox,
    kinds::{SANDBOX, SERVICE},
};
use drover_runtime::{
    AppliedView, Cache, Controller, Failure, Index, Key, Manager, Plan, Program, StatusUpdate,
    Watch, Write, template::controlled_by, testing::parse_args,
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Namespace, Service};
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};

cases! {
    Namespace: [
        a_panic_affects_only_its_object_and_only_until_the_object_is_fixed,
        a_write_without_effect_is_reported,
        an_applied_child_follows_the_spec_and_its_drift_is_corrected,
        an_apply_does_not_overwrite_a_foreign_object,
        a_change_of_a_cluster_scoped_object_triggers_a_reconcile,
    ],
}

const PROGRAM: Program = Program {
    name: "drover-test",
    lease: "drover-test",
    crds: "crds/sandbox/",
};
/// The label of a sandbox that says what the controller is to do with it.
const ACTION_LABEL: &str = "action";
/// The label of a Namespace whose value becomes the `allocated` count of its sandboxes.
const COUNT_LABEL: &str = "count";

struct TestController {
    services: Index<AppliedView<Service>>,
    namespaces: Cache<Namespace>,
}

struct Observed {
    sandbox: Arc<BatchSandbox>,
    service: Option<Arc<AppliedView<Service>>>,
    namespace: Option<Arc<Namespace>>,
}

impl Controller for TestController {
    type Object = BatchSandbox;
    type Observed = Observed;
    type Decision<'a> = Option<Write>;

    fn observe(&self, sandbox: Arc<BatchSandbox>) -> Observed {
        Observed {
            service: self.services.get(&*sandbox, sandbox.uid_str()).pop(),
            namespace: self
                .namespaces
                .get(&Key::new("", Key::of(&*sandbox).namespace())),
            sandbox,
        }
    }

    fn decide(observed: &Observed, _: &[Failure], now: Timestamp) -> Option<Write> {
        let sandbox = &*observed.sandbox;
        match sandbox.label(ACTION_LABEL)? {
            // Unlike `panic!`, `resume_unwind` prints nothing among the test results.
            "panic" => std::panic::resume_unwind(Box::new("on request")),
            "repeat" => Some(Write::patch(
                sandbox,
                json!({"spec": {"pruned": now.to_string()}}),
            )),
            _ => {
                let ports = (1..=sandbox.spec.replicas)
                    .map(|n| json!({"name": format!("p{n}"), "port": n, "targetPort": 80}));
                let service = json!({
                    "metadata": {"labels": {ACTION_LABEL: "apply"}, "ownerReferences": [controlled_by(sandbox)]},
                    "spec": {"selector": {"app": "a"}, "ports": Vec::from_iter(ports)},
                });
                Write::apply(sandbox.name(), service, observed.service.as_deref())
            }
        }
    }

    fn plan(_: &Observed, write: &Option<Write>) -> Plan {
        Plan::default().write(write.clone())
    }

    fn status(observed: &Observed, write: &Option<Write>) -> StatusUpdate<BatchSandbox> {
        let count = observed
            .namespace
            .as_ref()
            .and_then(|it| it.label(COUNT_LABEL)?.parse().ok());
        StatusUpdate::immediate(BatchSandboxStatus {
            ready: 1,
            replicas: write.is_none().into(),
            allocated: count.unwrap_or_default(),
            ..Default::default()
        })
    }
}

/// Runs `test` concurrently with the controller, which has one worker and a sandbox `s` that asks
/// for `action`.
async fn with_controller(
    env: &TestEnv,
    action: &str,
    test: impl Future<Output = Result<()>>,
) -> Result<()> {
    let mut object = sandbox(2);
    object["metadata"] = json!({"labels": {ACTION_LABEL: action}});
    env.api(SANDBOX).create("s", object).await?;
    let flags = parse_args(&[
        "--kubeconfig",
        env.cluster.kubeconfig().to_str().unwrap(),
        "--namespace",
        &env.namespace,
        "--max-concurrent-reconciles=1",
        "--metrics-bind-address=0",
        "--health-probe-bind-address=0",
    ]);
    let mut manager = Manager::connect(PROGRAM, flags).await?;
    let sandboxes = manager.watch(Watch::all());
    let services = manager.watch::<AppliedView<Service>>(Watch::labelled(ACTION_LABEL));
    let namespaces = manager.watch::<Namespace>(Watch::all());
    let controller = TestController {
        services: services.index_by_controller(),
        namespaces: namespaces.clone(),
    };
    manager
        .controller("test", &sandboxes)
        .owns(&services)
        .watches(&namespaces, |namespace| [Key::new(namespace.name(), "s")])
        .build(&mut manager, controller);
    tokio::select! {
        result = test => result,
        ended = manager.run(std::future::pending()) => Err(anyhow!("the controller ended: {ended:?}")),
    }
}

async fn until_status(env: &TestEnv, name: &str, field: &str, value: i64) -> Result<()> {
    let has_value = |sandbox: &Value| sandbox["status"][field] == value;
    env.api(SANDBOX)
        .until(name, &format!("has {field} {value}"), has_value)
        .await
        .map(drop)
}

async fn a_panic_affects_only_its_object_and_only_until_the_object_is_fixed(
    env: TestEnv,
) -> Result<()> {
    with_controller(&env, "panic", async {
        assert!(
            env.until_event("s", "ReconcilePanicked")
                .await?
                .ends_with("on request")
        );
        env.api(SANDBOX).create("good", sandbox(0)).await?;
        until_status(&env, "good", "ready", 1).await?;
        env.api(SANDBOX)
            .patch("s", json!({"metadata": {"labels": null}}))
            .await?;
        until_status(&env, "s", "ready", 1).await
    })
    .await
}

async fn a_write_without_effect_is_reported(env: TestEnv) -> Result<()> {
    with_controller(&env, "repeat", async {
        assert!(
            env.until_event("s", "FailedUpdate")
                .await?
                .ends_with("no lasting effect")
        );
        until_status(&env, "s", "ready", 1).await
    })
    .await
}

async fn an_applied_child_follows_the_spec_and_its_drift_is_corrected(env: TestEnv) -> Result<()> {
    with_controller(&env, "apply", async {
        // The status has one replica only while the controller plans no write.
        until_status(&env, "s", "replicas", 1).await?;
        let services = env.api(SERVICE);
        let applied = services
            .patch("s", json!({"metadata": {"labels": {"theirs": "kept"}}}))
            .await?;
        let mut other_port = applied["spec"]["ports"].clone();
        other_port[1]["targetPort"] = json!(81);
        let one_port = json!([applied["spec"]["ports"][0]]);
        for drift in [
            json!({"selector": {"extra": "key"}}),
            json!({"ports": other_port}),
            json!({"ports": one_port}),
        ] {
            let drifted = services.patch("s", json!({"spec": drift})).await?;
            assert_ne!(drifted["spec"], applied["spec"]);
            services
                .until("s", "is restored", |service| {
                    service["spec"] == applied["spec"]
                })
                .await?;
        }

        env.api(SANDBOX)
            .patch("s", json!({"spec": {"replicas": 1}}))
            .await?;
        let shrunk = services
            .until("s", "has one port", |service| {
                service["spec"]["ports"] == one_port
            })
            .await?;
        assert_eq!(shrunk.label("theirs"), "kept");
        assert_eq!(env.api(SANDBOX).get("s").await?["status"]["replicas"], 1);
        Ok(())
    })
    .await
}

async fn an_apply_does_not_overwrite_a_foreign_object(env: TestEnv) -> Result<()> {
    let foreign = env
        .api(SERVICE)
        .create("s", json!({"spec": {"ports": [{"port": 99}]}}))
        .await?;
    with_controller(&env, "apply", async {
        assert!(
            env.until_event("s", "FailedCreate")
                .await?
                .ends_with("already exists")
        );
        assert_eq!(env.api(SERVICE).get("s").await?, foreign);
        env.api(SERVICE).delete("s").await?;
        env.api(SERVICE)
            .until("s", "is created by the controller", |service| {
                service.label(ACTION_LABEL) == "apply"
            })
            .await
            .map(drop)
    })
    .await
}

async fn a_change_of_a_cluster_scoped_object_triggers_a_reconcile(env: TestEnv) -> Result<()> {
    with_controller(&env, "apply", async {
        until_status(&env, "s", "replicas", 1).await?;
        let patch = Patch::Merge(json!({"metadata": {"labels": {COUNT_LABEL: "7"}}}));
        Api::<Namespace>::all(env.cluster.client())
            .patch(&env.namespace, &PatchParams::default(), &patch)
            .await?;
        until_status(&env, "s", "allocated", 7).await
    })
    .await
}
