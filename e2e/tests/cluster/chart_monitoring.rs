//! Tests of the charts' alerts and dashboards against a real Prometheus.

use std::fs;

use anyhow::{Result, ensure};
use drover_e2e::{Binary, Json, Objects, TestEnv, charts::NAMESPACE, kinds::*, poll, sandboxes};
use serde_json::{Value, json};

use crate::charts::{of_kind, render};

/// Checks a cluster in which all four charts are installed under their own names and have
/// reconciled their examples.
pub async fn check(env: &TestEnv) -> Result<()> {
    // The metrics of a sandbox Pool appear only once the Pool has allocated a pod.
    env.api(POOL)
        .create(sandboxes::POOL_NAME, sandboxes::pool(0, 1, "Delete"))
        .await?;
    env.api(SANDBOX)
        .create("pooled", sandboxes::pooled_sandbox(1))
        .await?;
    env.api(SANDBOX).until_is("pooled", "AllReady").await?;

    let directory = env.cluster.directory().join("prometheus");
    fs::create_dir(&directory)?;
    let pods = Objects::new(env.cluster.client(), NAMESPACE, POD)
        .all()
        .await?;
    let (mut jobs, mut queries) = (Vec::new(), Vec::new());
    for binary in Binary::ALL {
        let enabled = json!({"enabled": true});
        let objects = render(
            env,
            binary,
            &json!({"serviceMonitor": enabled, "alerts": enabled, "dashboard": enabled}),
        )
        .await?;
        let find_kind = |kind| of_kind(&objects, kind);
        let job = scrape_config(find_kind("ServiceMonitor"), find_kind("Service"), &pods);
        let with_pod_monitor = render(env, binary, &json!({"podMonitor": enabled})).await?;
        let monitor = of_kind(&with_pod_monitor, "PodMonitor");
        assert_eq!(scrape_config_of_pod_monitor(monitor, &pods), job);
        jobs.push(job);

        let rules = directory.join(format!("{}.rules", binary.name()));
        fs::write(&rules, find_kind("PrometheusRule")["spec"].to_string())?;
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
            find_kind("ConfigMap")["data"]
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
        let rules = find_kind("PrometheusRule").list("/spec/groups/0/rules");
        rules.iter().try_for_each(assert_links_to_its_section)?;
        let alerts = rules.iter().map(|rule| rule.text("/expr"));
        queries.extend(panels.chain(alerts).map(str::to_owned));
    }
    let config = json!({"global": {"scrape_interval": "1s"}, "scrape_configs": jobs});
    fs::write(directory.join("prometheus.yml"), config.to_string())?;
    let mut prometheus = env
        .cluster
        .command_inside(&drover_cluster::program("prometheus", "prometheus").await?)?;
    prometheus.arg("--web.listen-address=127.0.0.1:9090");
    prometheus.arg(format!(
        "--config.file={}/prometheus.yml",
        directory.display()
    ));
    prometheus.arg(format!("--storage.tsdb.path={}/data", directory.display()));
    let _prometheus = env.cluster.spawn(prometheus, &env.new_log("prometheus"))?;

    let are_all_up = || async {
        Ok(query_prometheus(env, "up == 1")
            .await
            .ok()
            .filter(|series| series.len() == pods.len()))
    };
    poll("Prometheus to scrape every pod", are_all_up).await?;
    assert_queries_have_series(env, queries).await
}

async fn assert_queries_have_series(env: &TestEnv, queries: Vec<String>) -> Result<()> {
    assert!(queries.len() > 40);
    for query in queries {
        let (answer, open) = (
            query_prometheus(env, &query).await?,
            query.find('{').unwrap(),
        );
        let start = query[..open].rfind('(').map_or(0, |position| position + 1);
        let series = &query[start..=query.find('}').unwrap()];
        assert!(
            !query_prometheus(env, series).await?.is_empty(),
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
fn scrape_config(monitor: &Value, service: &Value, pods: &[Value]) -> Value {
    assert!(selects(monitor.at("/spec/selector/matchLabels"), service));
    let mut ports = service.list("/spec/ports").iter();
    let port = ports.find(|port| port["name"] == *monitor.at("/spec/endpoints/0/port"));
    let targets = targets(
        pods,
        service.at("/spec/selector"),
        &port.unwrap()["targetPort"],
    );
    json!({"job_name": service.name(), "static_configs": targets})
}

fn scrape_config_of_pod_monitor(monitor: &Value, pods: &[Value]) -> Value {
    let endpoint = monitor.at("/spec/podMetricsEndpoints/0");
    assert_eq!(endpoint.text("/relabelings/0/targetLabel"), "job");
    let targets = targets(
        pods,
        monitor.at("/spec/selector/matchLabels"),
        &endpoint["port"],
    );
    json!({"job_name": endpoint.at("/relabelings/0/replacement"), "static_configs": targets})
}

fn targets(pods: &[Value], selector: &Value, port_name: &Value) -> Vec<Value> {
    let target = |pod: &Value| {
        let mut ports = pod.list("/spec/containers/0/ports").iter();
        let port = ports.find(|port| port["name"] == *port_name).unwrap();
        let address = format!("{}:{}", pod.text("/status/podIP"), port["containerPort"]);
        json!({"targets": [address], "labels": {"namespace": NAMESPACE, "pod": pod.name()}})
    };
    pods.iter()
        .filter(|pod| selects(selector, pod))
        .map(target)
        .collect()
}

fn selects(selector: &Value, object: &Value) -> bool {
    let mut labels = selector.as_object().unwrap().iter();
    labels.all(|(key, value)| value == object.label(key))
}

async fn query_prometheus(env: &TestEnv, query: &str) -> Result<Vec<Value>> {
    let mut promtool = tokio::process::Command::from(
        env.cluster
            .command_inside(&drover_cluster::program("promtool", "prometheus").await?)?,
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

fn assert_links_to_its_section(rule: &Value) -> Result<()> {
    let (page, anchor) = rule
        .text("/annotations/runbook_url")
        .split_once('#')
        .unwrap();
    let page = fs::read_to_string(drover_e2e::root().join(page))?;
    assert!(
        page.to_lowercase().contains(&format!("\n### {anchor}\n")),
        "{anchor}"
    );
    Ok(())
}
