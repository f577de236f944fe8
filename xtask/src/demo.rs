//! Shows each controller doing its job. Every figure that it prints is read from the cluster.

use std::{path::PathBuf, sync::Arc, time::Instant};

use anyhow::{Result, ensure};
use drover_cluster::{Cluster, Nodes, images};
use drover_e2e::{
    Binary, Json, Lab, Process, binaries,
    kinds::{CLAIM, DEPLOYMENT, POD},
    manifests, root,
};
use serde_json::{Value, json};

use crate::Local;

pub(crate) async fn run(local: Local) -> Result<()> {
    let lab = start_cluster(local, binaries::build(false)?).await?;
    show(&lab).await?;
    println!("\nRemoving the cluster. `cargo xtask demo --keep` leaves it running.");
    Ok(())
}

pub(crate) async fn start_cluster(local: Local, binaries: PathBuf) -> Result<Lab> {
    println!("Starting a local cluster");
    let began = Instant::now();
    let cluster = Cluster::start(&local.provider()).await?;
    manifests::install_crds(&cluster.client(), &root().join("crds")).await?;
    println!(
        "  up in {:.0?}, with {} and the CRDs",
        began.elapsed(),
        cluster.nodes()
    );
    Ok(Lab {
        cluster: Arc::new(cluster),
        namespace: "default".into(),
        binaries,
        uses_charts: false,
    })
}

/// Returns the controllers, which run until they are dropped.
pub(crate) async fn show(lab: &Lab) -> Result<Vec<Process>> {
    let mut controllers = Vec::new();
    for binary in Binary::ALL {
        println!(
            "\n{}: applying examples/{}.yaml",
            binary.name(),
            binary.topic()
        );
        controllers.push(lab.spawn(binary, &[])?.ready().await?);
        lab.apply(manifests::example(binary)?).await?;
        let example = Example { lab, binary };
        let settled = example.settle().await?;
        match binary {
            Binary::Sandbox => example.sandbox().await?,
            Binary::Batch => example.batch(&settled).await?,
            Binary::CollaSet => example.collaset(&settled).await?,
            Binary::ClaimSet => example.claimset().await?,
        }
    }
    Ok(controllers)
}

struct Example<'a> {
    lab: &'a Lab,
    binary: Binary,
}

impl Example<'_> {
    /// Prints the object's health each time that it changes, until the object is done.
    async fn settle(&self) -> Result<Value> {
        let (kind, name, done) = self.binary.example();
        let said = std::cell::RefCell::new(String::new());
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
            if let Some(line) = line.filter(|line| said.replace(line.clone()) != *line) {
                println!("  {line}");
            }
            object.is(done)
        };
        self.lab.of(kind).until(name, done, report).await
    }

    async fn change(&self, what: &str, spec: Value) -> Result<Value> {
        println!("  > {what}");
        let (kind, name, _) = self.binary.example();
        self.lab.of(kind).patch(name, json!({"spec": spec})).await?;
        self.settle().await
    }

    async fn pods(&self, label: &str, value: &str) -> Result<Vec<Value>> {
        Ok(self
            .lab
            .of(POD)
            .all()
            .await?
            .into_iter()
            .filter(|pod| pod.label(label) == value)
            .collect())
    }

    async fn print_output(&self, pods: Vec<Value>) -> Result<()> {
        for pod in pods
            .iter()
            .filter(|_| self.lab.cluster.nodes() == Nodes::Real)
        {
            println!(
                "  pod {} printed: {}",
                pod.name(),
                self.lab.first_line(pod.name()).await?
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
            let new = self.lab.of(POD).get(old.name()).await?;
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
        let claims = self.lab.of(CLAIM);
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
        let pool = self.lab.of(DEPLOYMENT);
        let mut template = pool.get("warm").await?.at("/spec/template").clone();
        template["spec"]["containers"][0]["image"] = images::NEW.into();
        pool.patch("warm", json!({"spec": {"template": template}}))
            .await?;

        let is_new = |claim: &Value| before.iter().all(|old| old.uid() != claim.uid());
        let states = history
            .until("all claims are replaced", |all| all.iter().all(is_new))
            .await?;
        let holding = |all: &Vec<Value>| {
            all.iter()
                .filter(|claim| {
                    claim.condition("Ready")["status"] == "True" && !claim.is_terminating()
                })
                .count()
        };
        let fewest = states.iter().map(holding).min().unwrap_or_default();
        print(&history.latest());
        println!("  the fewest claims that held a pod at any moment: {fewest}");
        Ok(())
    }
}
