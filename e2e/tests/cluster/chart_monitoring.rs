//! Tests of the charts' alerts and dashboards against a real Prometheus.

use std::fs;

use anyhow::{Result, ensure};
use drover_e2e::{Binary, Json, Lab, Objects, charts::NAMESPACE, kinds::*, poll, sandboxes};
use serde_json::{Value, json};

use crate::charts::render;

/// Checks a cluster in which all four charts are installed under their own names and have
/// reconciled their examples.
pub async fn check(lab: &Lab) -> Result<()> {
    // A pool's series appear with its first allocation.
    lab.of(POOL)
        .create(sandboxes::POOL_NAME, sandboxes::pool(0, 1, "Delete"))
        .await?;
    lab.of(SANDBOX)
        .create("pooled", sandboxes::pooled(1))
        .await?;
    lab.of(SANDBOX).until_is("pooled", "AllReady").await?;

    let directory = lab.cluster.directory().join("prometheus");
    fs::create_dir(&directory)?;
    let pods = Objects::new(lab.cluster.client(), NAMESPACE, POD)
        .all()
        .await?;
    let (mut jobs, mut queries) = (Vec::new(), Vec::new());
    for binary in Binary::ALL {
        let on = json!({"enabled": true});
        let objects = render(
            lab,
            binary,
            &json!({"serviceMonitor": on, "alerts": on, "dashboard": on}),
        )
        .await?;
        let of = |kind: &str| {
            objects
                .iter()
                .find(|object| object["kind"] == kind)
                .unwrap()
        };
        jobs.push(job(of("ServiceMonitor"), of("Service"), &pods));

        let rules = directory.join(format!("{}.rules", binary.name()));
        fs::write(&rules, of("PrometheusRule")["spec"].to_string())?;
        let mut promtool =
            tokio::process::Command::new(drover_cluster::program("promtool", "prometheus").await?);
        let output = promtool
            .args(["check", "rules"])
            .arg(&rules)
            .output()
            .await?;
        ensure!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );

        let dashboard: Value = serde_json::from_str(
            of("ConfigMap")["data"]
                .as_object()
                .unwrap()
                .values()
                .next()
                .unwrap()
                .text(""),
        )?;
        let panels = dashboard
            .list("/panels")
            .iter()
            .map(|panel| panel.text("/targets/0/expr"));
        let alerts = of("PrometheusRule")
            .list("/spec/groups/0/rules")
            .iter()
            .map(|rule| rule.text("/expr"));
        queries.extend(panels.chain(alerts).map(str::to_owned));
    }
    let config = json!({"global": {"scrape_interval": "1s"}, "scrape_configs": jobs});
    fs::write(directory.join("prometheus.yml"), config.to_string())?;
    let mut prometheus = lab
        .cluster
        .inside(&drover_cluster::program("prometheus", "prometheus").await?)?;
    prometheus.arg("--web.listen-address=127.0.0.1:9090");
    prometheus.arg(format!(
        "--config.file={}/prometheus.yml",
        directory.display()
    ));
    prometheus.arg(format!("--storage.tsdb.path={}/data", directory.display()));
    let _prometheus = lab.cluster.spawn(prometheus, &lab.new_log("prometheus"))?;

    let are_all_up = || async {
        Ok(ask(lab, "up == 1")
            .await
            .ok()
            .filter(|series| series.len() == Binary::ALL.len()))
    };
    poll("Prometheus to scrape all four", are_all_up).await?;
    assert_queries_have_series(lab, queries).await
}

async fn assert_queries_have_series(lab: &Lab, queries: Vec<String>) -> Result<()> {
    assert!(queries.len() > 40);
    for query in queries {
        let (answer, open) = (ask(lab, &query).await?, query.find('{').unwrap());
        let start = query[..open].rfind('(').map_or(0, |position| position + 1);
        let series = &query[start..=query.find('}').unwrap()];
        assert!(
            !ask(lab, series).await?.is_empty(),
            "there is no series {series}"
        );
        assert!(
            !query.starts_with("absent") || answer.is_empty(),
            "{query} fires"
        );
    }
    Ok(())
}

/// Returns the scrape configuration that the Prometheus operator generates from a ServiceMonitor.
fn job(monitor: &Value, service: &Value, pods: &[Value]) -> Value {
    let selects = |selector: &Value, object: &Value| {
        selector
            .as_object()
            .unwrap()
            .iter()
            .all(|(key, value)| value == object.label(key))
    };
    assert!(selects(monitor.at("/spec/selector/matchLabels"), service));
    let port = service
        .list("/spec/ports")
        .iter()
        .find(|port| port["name"] == *monitor.at("/spec/endpoints/0/port"))
        .unwrap();
    let target = |pod: &Value| {
        let port = pod
            .list("/spec/containers/0/ports")
            .iter()
            .find(|own| own["name"] == port["targetPort"])
            .unwrap();
        let address = format!("{}:{}", pod.text("/status/podIP"), port["containerPort"]);
        json!({"targets": [address], "labels": {"namespace": NAMESPACE, "pod": pod.name()}})
    };
    let targets: Vec<_> = pods
        .iter()
        .filter(|pod| selects(service.at("/spec/selector"), pod))
        .map(target)
        .collect();
    json!({"job_name": service.name(), "static_configs": targets})
}

async fn ask(lab: &Lab, query: &str) -> Result<Vec<Value>> {
    let mut promtool = tokio::process::Command::from(
        lab.cluster
            .inside(&drover_cluster::program("promtool", "prometheus").await?)?,
    );
    let output = promtool
        .args([
            "query",
            "--format=json",
            "instant",
            "http://127.0.0.1:9090",
            query,
        ])
        .output()
        .await?;
    ensure!(
        output.status.success(),
        "{query}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(serde_json::from_slice(&output.stdout)?)
}
