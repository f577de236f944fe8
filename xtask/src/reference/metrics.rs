//! The reference of the metrics, from the registries of controllers that are started in memory.

use std::collections::BTreeSet;

use drover_e2e::Binary;
use drover_runtime::{
    Manager, MetricDescription, Registry,
    testing::{Cluster, parse_args},
};

use super::table;

pub(super) fn page() -> String {
    let shared = registry(|_| {}).descriptions();
    let mut page = format!(
        "# Metrics\n\nEach controller serves these metrics at `/metrics` on port 8080, beside Prometheus' standard `process_*` metrics.\n\
         The shared metrics have controller-runtime's names, so its dashboards work. [Production](../production.md#monitoring)\n\
         shows how to collect them.\n\n## All controllers\n{}",
        metrics(shared.iter())
    );
    for binary in Binary::ALL {
        let registry = registry(|manager| register(binary, manager));
        let descriptions = registry.descriptions();
        let own = descriptions.iter().filter(|it| !shared.contains(it));
        page += &format!(
            "\n## {}\n\nThe label `controller` has the values {}.\n{}",
            binary.name(),
            Vec::from_iter(reconcilers(&registry)).join(", "),
            metrics(own)
        );
    }
    page
}

fn registry(register: impl FnOnce(&mut Manager)) -> Registry {
    // The in-memory cluster has an async runtime of its own.
    tokio::task::block_in_place(|| Cluster::new(register).registry().clone())
}

fn register(binary: Binary, manager: &mut Manager) {
    match binary {
        Binary::Sandbox => {
            let options = parse_args(&["--snapshot-registry=registry.example.com"]);
            drover_sandbox_controller::register(manager, &options);
        }
        Binary::Batch => drover_batch_controller::register(manager, parse_args(&[])),
        Binary::CollaSet => drover_collaset_controller::register(manager, &parse_args(&[])),
        Binary::ClaimSet => drover_claimset_controller::register(manager, &parse_args(&[])),
    }
}

fn reconcilers(registry: &Registry) -> BTreeSet<String> {
    let families = registry.gather();
    let series = families.iter().flat_map(|family| family.get_metric());
    let labels = series
        .flat_map(|it| it.get_label())
        .filter(|it| it.name() == "controller");
    labels.map(|it| format!("`{}`", it.value())).collect()
}

fn metrics<'a>(descriptions: impl Iterator<Item = &'a MetricDescription>) -> String {
    let row = |it: &MetricDescription| {
        let labels = Vec::from_iter(it.labels.iter().map(|label| format!("`{label}`")));
        let type_ = format!("{:?}", it.type_).to_lowercase();
        [
            format!("`{}`", it.name),
            type_,
            labels.join(", "),
            it.help.clone(),
        ]
    };
    table(
        ["Metric", "Type", "Labels", "Meaning"],
        descriptions.map(row),
    )
}
