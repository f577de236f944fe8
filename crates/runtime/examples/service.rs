//! A whole controller: it gives each BatchSandbox a headless Service, and keeps that Service in sync.

use std::{process::ExitCode, sync::Arc};

use clap::Parser;
use drover_api::sandbox::{BatchSandbox, NAME_LABEL};
use drover_core::meta::MetaExt;
use drover_runtime::{
    AppliedView, Controller, Failure, Flags, Index, Manager, Plan, Program, Watch, Write,
    template::controlled_by,
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Service;
use serde_json::json;

struct Services {
    by_owner: Index<AppliedView<Service>>,
}

struct Observed {
    sandbox: Arc<BatchSandbox>,
    service: Option<Arc<AppliedView<Service>>>,
}

enum Decision {
    Apply,
    /// The garbage collector deletes the Service of a deleted sandbox.
    LeaveAlone,
}

impl Controller for Services {
    type Object = BatchSandbox;
    type Observed = Observed;
    type Decision<'a> = Decision;

    fn observe(&self, sandbox: Arc<BatchSandbox>) -> Observed {
        let service = self.by_owner.get(&*sandbox, sandbox.uid_str()).pop();
        Observed { sandbox, service }
    }

    fn decide(observed: &Observed, _failures: &[Failure], _now: Timestamp) -> Decision {
        if observed.sandbox.is_terminating() {
            Decision::LeaveAlone
        } else {
            Decision::Apply
        }
    }

    fn plan(Observed { sandbox, service }: &Observed, decision: &Decision) -> Plan {
        let Decision::Apply = decision else {
            return Plan::default();
        };
        let labels = json!({NAME_LABEL: sandbox.name()});
        let desired = json!({
            "metadata": {"labels": labels, "ownerReferences": [controlled_by(&**sandbox)]},
            "spec": {"clusterIP": "None", "selector": labels},
        });
        Plan::default().write(Write::apply(sandbox.name(), desired, service.as_deref()))
    }
}

fn register(manager: &mut Manager) {
    let sandboxes = manager.watch::<BatchSandbox>(Watch::all());
    let services = manager.watch::<AppliedView<Service>>(Watch::labelled(NAME_LABEL));
    let controller = Services {
        by_owner: services.index_by_controller(),
    };
    manager
        .controller("service", &sandboxes)
        .owns(&services)
        .build(manager, controller);
}

#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    flags: Flags,
}

fn main() -> ExitCode {
    let program = Program {
        name: "sandbox-services",
        lease: "sandbox-services",
        crds: "crds/sandbox/",
    };
    drover_runtime::main(program, Cli::parse().flags, register)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use drover_runtime::{Verb, testing::Cluster};

    use super::*;

    #[test]
    fn a_refused_service_is_reported_and_retried() {
        let mut cluster = Cluster::new(register);
        cluster.refuse(Verb::Create, "Service", 403, "exceeded quota");
        cluster
            .create("BatchSandbox", "s", json!({"spec": {}}))
            .settle();
        assert!(cluster.events()[0].starts_with("Warning FailedCreate"));

        cluster.admit_all().advance(Duration::from_secs(1)).settle();
        assert_eq!(
            cluster.get("Service", "s")["spec"]["selector"][NAME_LABEL],
            "s"
        );
        assert_eq!(
            (cluster.take_writes().len(), cluster.events().len()),
            (1, 1)
        );
    }
}
