//! The runtime's loop, with a controller that misbehaves on request.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use clap::Parser;
use drover_api::sandbox::{BatchSandbox, BatchSandboxStatus};
use drover_core::meta::MetaExt;
use drover_e2e::{Json, Lab, cases, fixtures::sandbox, kinds::SANDBOX};
use drover_runtime::{Controller, Failure, Flags, Manager, Plan, Program, Watch, Write};
use jiff::Timestamp;
use serde_json::json;

cases! {
    Namespace: [a_panic_harms_only_its_object_and_only_until_it_is_cured, a_write_without_effect_does_not_spin],
}

const PROGRAM: Program = Program {
    name: "drover-test",
    lease: "drover-test",
    crds: "crds/sandbox/",
};

struct Unruly;

impl Controller for Unruly {
    type Object = BatchSandbox;
    type Observed = Arc<BatchSandbox>;
    const NAME: &'static str = "unruly";

    fn observe(&self, sandbox: Arc<BatchSandbox>) -> Self::Observed {
        sandbox
    }

    fn decide(sandbox: &Self::Observed, now: Timestamp) -> Plan {
        match sandbox.label("misbehave") {
            // Unlike `panic!`, this prints nothing among the test results.
            Some("panic") => std::panic::resume_unwind(Box::new("on request")),
            Some(_) => Plan::default().write([Write::patch(
                &**sandbox,
                json!({"spec": {"pruned": now.to_string()}}),
            )]),
            None => Plan::default(),
        }
    }

    fn status(_: &Self::Observed, _: &[Failure], _now: Timestamp) -> Option<BatchSandboxStatus> {
        Some(BatchSandboxStatus {
            ready: 1,
            ..Default::default()
        })
    }
}

#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    flags: Flags,
}

/// Runs `test` beside the controller, which has an object `bad` that asks for `misbehaviour`.
async fn with_unruly(
    lab: &Lab,
    misbehaviour: &str,
    test: impl Future<Output = Result<()>>,
) -> Result<()> {
    let mut bad = sandbox(0);
    bad["metadata"] = json!({"labels": {"misbehave": misbehaviour}});
    lab.of(SANDBOX).create("bad", bad).await?;
    let kubeconfig = lab.cluster.kubeconfig().to_str().unwrap();
    let ports = ["--metrics-bind-address=0", "--health-probe-bind-address=0"];
    let args = [
        "unruly",
        "--kubeconfig",
        kubeconfig,
        "--namespace",
        &lab.namespace,
        "--max-concurrent-reconciles=1",
    ];
    let mut manager =
        Manager::connect(PROGRAM, Cli::parse_from(args.iter().chain(&ports)).flags).await?;
    let sandboxes = manager.watch(Watch::all());
    manager.control(&sandboxes, Unruly);
    tokio::select! {
        result = test => result,
        ended = manager.run(std::future::pending()) => Err(anyhow!("the controller ended: {ended:?}")),
    }
}

async fn until_served(lab: &Lab, name: &str) -> Result<()> {
    lab.of(SANDBOX)
        .until(name, "is served", |sandbox| {
            sandbox.at("/status/ready") == 1
        })
        .await
        .map(drop)
}

async fn a_panic_harms_only_its_object_and_only_until_it_is_cured(lab: Lab) -> Result<()> {
    with_unruly(&lab, "panic", async {
        assert!(
            lab.until_event("bad", "ReconcilePanicked")
                .await?
                .ends_with("on request")
        );
        lab.of(SANDBOX).create("good", sandbox(0)).await?;
        until_served(&lab, "good").await?;
        lab.of(SANDBOX)
            .patch("bad", json!({"metadata": {"labels": null}}))
            .await?;
        until_served(&lab, "bad").await
    })
    .await
}

async fn a_write_without_effect_does_not_spin(lab: Lab) -> Result<()> {
    with_unruly(&lab, "repeat", async {
        assert!(
            lab.until_event("bad", "FailedUpdate")
                .await?
                .ends_with("no lasting effect")
        );
        until_served(&lab, "bad").await
    })
    .await
}
