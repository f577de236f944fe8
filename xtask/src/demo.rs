//! Shows each controller doing its job. Every figure that it prints is read from the cluster.
//!
//! The four controllers serve BatchSandboxes (sandboxes), RadixBatches (batches), CollaSets and
//! CNClaimSets (claim sets).

use std::{path::PathBuf, sync::Arc, time::Instant};

use anyhow::{Result, ensure};
use drover_cluster::{Nodes, images};
use drover_e2e::{
    Binary, Json, Process, TestEnv, binaries,
    kinds::{CLAIM, DEPLOYMENT, POD},
    manifests, root,
};
use serde_json::{Value, json};

use crate::Local;

pub(crate) async fn run(local: Local) -> Result<()> {
    let env = start_cluster(local, binaries::build(binaries::Profile::Debug)?).await?;
    run_examples(&env).await?;
    println!("\nRemoving the cluster. `cargo xtask demo --keep` leaves it running.");
    Ok(())
}

pub(crate) async fn start_cluster(local: Local, binaries: PathBuf) -> Result<TestEnv> {
    println!("Starting a local cluster");
    let began = Instant::now();
    let cluster = local.start().await?;
    manifests::install_crds(&cluster.client(), &root().join("crds")).await?;
    println!(
        "  up in {:.0?}, with {} and the CRDs",
        began.elapsed(),
        cluster.nodes()
    );
    Ok(TestEnv {
        cluster: Arc::new(cluster),
        namespace: "default".into(),
        binaries,
        uses_charts: false,
    })
}

/// Starts each controller and runs its example. Returns the controllers, which run until they are
/// dropped.
pub(crate) async fn run_examples(env: &TestEnv) -> Result<Vec<Process>> {
    let mut controllers = Vec::new();
    for binary in Binary::ALL {
        println!(
            "\n{}: applying examples/{}.yaml",
            binary.name(),
            binary.short_name()
        );
        controllers.push(env.spawn(binary, &[])?.ready().await?);
        env.apply(manifests::example(binary)?).await?;
        let example = Example { env, binary };
        let settled = example.until_done().await?;
        match binary {
            Binary::Sandbox => example.sandbox().await?,
            Binary::Batch => example.batch(&settled).await?,
            Binary::CollaSet => example.collaset(&settled).await?,
            Binary::ClaimSet => example.claimset().await?,
        }
    }
    Ok(controllers)
}

/// The example of one controller, from the directory `examples`.
struct Example<'a> {
    env: &'a TestEnv,
    binary: Binary,
}

impl Example<'_> {
    /// Prints the object's health each time that it changes, until the object is done.
    async fn until_done(&self) -> Result<Value> {
        let (kind, name, done) = self.binary.example();
        let last_line = std::cell::RefCell::new(String::new());
        let report = |object: &Value| {
            let condition = ["Stalled", "Reconciling", done]
                .into_iter()
                .find(|condition| object.is(condition));
            let line = condition.map(|condition| {
                format!(
                    "{condition}: {}",
                    object.condition(condition).text("/message")
                )
            });
            if let Some(line) = line.filter(|line| last_line.replace(line.clone()) != *line) {
                println!("  {line}");
            }
            object.is(done)
        };
        self.env.api(kind).until(name, done, report).await
    }

    /// Prints `what`, merges `spec` into the example's spec, and waits until the object is done.
    async fn change(&self, what: &str, spec: Value) -> Result<Value> {
        println!("  > {what}");
        let (kind, name, _) = self.binary.example();
        self.env
            .api(kind)
            .patch(name, json!({"spec": spec}))
            .await?;
        self.until_done().await
    }

    async fn pods(&self, label: &str, value: &str) -> Result<Vec<Value>> {
        Ok(self
            .env
            .api(POD)
            .all()
            .await?
            .into_iter()
            .filter(|pod| pod.label(label) == value)
            .collect())
    }

    async fn print_output(&self, pods: Vec<Value>) -> Result<()> {
        // A simulated node runs no containers, so its pods have no logs.
        if self.env.cluster.nodes() != Nodes::Real {
            return Ok(());
        }
        for pod in pods {
            println!(
                "  pod {} printed: {}",
                pod.name(),
                self.env.first_line(pod.name()).await?
            );
        }
        Ok(())
    }

    async fn sandbox(&self) -> Result<()> {
        let sandbox = self.change("scale to 3", json!({"replicas": 3})).await?;
        println!(
            "  endpoints: {}",
            sandbox.annotation("sandbox.opensandbox.io/endpoints")
        );
        self.print_output(
            self.pods("batch-sandbox.sandbox.opensandbox.io/name", sandbox.name())
                .await?,
        )
        .await
    }

    async fn batch(&self, batch: &Value) -> Result<()> {
        self.print_output(self.pods("radix-batch-name", batch.name()).await?)
            .await
    }

    async fn collaset(&self, set: &Value) -> Result<()> {
        let before = self.pods("app", set.name()).await?;
        let mut template = set.at("/spec/template").clone();
        template["spec"]["containers"][0]["image"] = images::NEW.into();
        self.change(
            &format!("set the image to {}", images::NEW),
            json!({"template": template}),
        )
        .await?;
        let (ip, image) = ("/status/podIP", "/spec/containers/0/image");
        for old in before {
            let new = self.env.api(POD).get(old.name()).await?;
            ensure!(
                new.uid() == old.uid() && new.at(ip) == old.at(ip),
                "pod {} was not updated in place",
                old.name()
            );
            println!(
                "  pod {}: {} -> {}, same UID, same IP {}",
                new.name(),
                old.text(image),
                new.text(image),
                new.text(ip)
            );
        }
        Ok(())
    }

    async fn claimset(&self) -> Result<()> {
        let claims = self.env.api(CLAIM);
        let print = |claims: &[Value]| {
            claims.iter().for_each(|claim| {
                println!(
                    "  claim {} holds pod {}",
                    claim.name(),
                    claim.text("/spec/podName")
                )
            });
        };
        let mut history = claims.history().await?;
        let before = history.latest();
        print(&before);
        println!("  > set the pool's image to {}", images::NEW);
        let pool = self.env.api(DEPLOYMENT);
        let mut template = pool.get("warm").await?.at("/spec/template").clone();
        template["spec"]["containers"][0]["image"] = images::NEW.into();
        pool.patch("warm", json!({"spec": {"template": template}}))
            .await?;

        let is_new = |claim: &Value| before.iter().all(|old| old.uid() != claim.uid());
        let states = history
            .until("all claims are replaced", |all| all.iter().all(is_new))
            .await?;
        let count_ready = |all: &Vec<Value>| {
            all.iter()
                .filter(|claim| {
                    claim.condition("Ready")["status"] == "True" && !claim.is_terminating()
                })
                .count()
        };
        let fewest = states.iter().map(count_ready).min().unwrap_or_default();
        print(&history.latest());
        println!("  the fewest claims that held a pod at any moment: {fewest}");
        Ok(())
    }
}
