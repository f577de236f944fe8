//! The reconcile loop and the write executor, against the in-memory API server.

mod failures;
mod noops;
mod statuses;
mod tasks;
mod watches;

use std::{sync::Arc, time::Duration};

use drover_core::{meta::MetaExt, pod::PodView};
use jiff::Timestamp;
use kube::CustomResource;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    Controller, Failure, FailureReason, Index, Manager, Plan, StatusUpdate, Verb, Watch, Write,
    template::controlled_by,
    testing::{Cluster, refusal},
};

const LABEL: &str = "widget";
const MINUTE: Duration = Duration::from_secs(60);

#[derive(Clone, CustomResource, Debug, Deserialize, schemars::JsonSchema, Serialize)]
#[kube(
    group = "example.com",
    version = "v1",
    kind = "Widget",
    status = "Value",
    namespaced
)]
struct WidgetSpec {
    replicas: usize,
}

struct Observed {
    widget: Arc<Widget>,
    pods: Vec<Arc<PodView>>,
    script: Script,
}

/// The part of the controller that differs between tests.
#[derive(Clone, Copy)]
struct Script {
    plan: fn(&Observed, &[Failure]) -> Plan,
    status: fn(&Observed, &[Failure], Timestamp) -> StatusUpdate<Widget>,
}

/// Creates the missing pods, and reports the reasons of the failures.
const SCALE: Script = Script {
    plan: |observed, _| Plan::default().slow_start(observed.creates()),
    status: |_, failures, _| {
        let reasons: Vec<_> = failures
            .iter()
            .map(|failure| format!("{:?}", failure.reason))
            .collect();
        StatusUpdate::debounced(json!({"failures": reasons}))
    },
};

impl Observed {
    fn creates(&self) -> impl Iterator<Item = Write> {
        let names = (0..self.widget.spec.replicas).map(|n| format!("p{n}"));
        names.filter(|name| self.pods.iter().all(|pod| pod.name() != name)).map(|name| {
            let metadata = json!({"labels": {LABEL: ""}, "ownerReferences": [controlled_by(&*self.widget)]});
            Write::create::<PodView>(&name, json!({"metadata": metadata}))
        })
    }

    /// Sets the annotation `key` on the pods that lack it.
    fn annotate_pods(&self, key: &'static str) -> impl Iterator<Item = Write> {
        let pods = self
            .pods
            .iter()
            .filter(move |pod| pod.annotation(key).is_none());
        pods.map(move |pod| Write::annotate(&**pod, key, Some("")))
    }
}

struct Widgets {
    pods: Index<PodView>,
    script: Script,
}

impl Controller for Widgets {
    type Object = Widget;
    type Observed = Observed;
    type Decision<'a> = (&'a [Failure], Timestamp);

    fn observe(&self, widget: Arc<Widget>) -> Observed {
        Observed {
            pods: self.pods.get(&*widget, widget.uid_str()),
            widget,
            script: self.script,
        }
    }

    fn decide<'a>(_: &'a Observed, failures: &'a [Failure], now: Timestamp) -> Self::Decision<'a> {
        (failures, now)
    }

    fn plan(observed: &Observed, (failures, _): &Self::Decision<'_>) -> Plan {
        (observed.script.plan)(observed, failures)
    }

    fn status(observed: &Observed, (failures, now): &Self::Decision<'_>) -> StatusUpdate<Widget> {
        (observed.script.status)(observed, failures, *now)
    }
}

fn register(manager: &mut Manager, script: Script) {
    let (widgets, pods) = (
        manager.watch(Watch::all()),
        manager.watch(Watch::labelled(LABEL)),
    );
    let controller = Widgets {
        pods: pods.index_by_controller(),
        script,
    };
    manager
        .controller("widget", &widgets)
        .owns(&pods)
        .build(manager, controller);
}

/// A cluster with a widget `w` that has not been reconciled yet.
fn cluster(replicas: usize, script: Script) -> Cluster {
    let mut cluster = Cluster::new(|manager| register(manager, script));
    cluster.create("Widget", "w", json!({"spec": {"replicas": replicas}}));
    cluster
}

fn with_plan(plan: fn(&Observed, &[Failure]) -> Plan) -> Script {
    Script { plan, ..SCALE }
}

/// Settles, and returns the requests for pods.
fn pod_requests(cluster: &mut Cluster) -> Vec<String> {
    let requests = cluster.settle().take_requests().into_iter();
    requests
        .filter(|request| request.contains(" pods "))
        .map(|request| request.replace(" pods ", " "))
        .collect()
}

fn reported_failures(cluster: &Cluster) -> Value {
    cluster.get("Widget", "w")["status"]["failures"].take()
}

/// Changes a pod, which enqueues its widget.
fn touch(cluster: &mut Cluster, pod: &str, count: usize) {
    cluster.patch(
        "Pod",
        pod,
        json!({"status": {"message": count.to_string()}}),
    );
}

#[test]
fn a_large_object_does_not_starve_a_small_one() {
    let mut cluster = cluster(300, SCALE);
    cluster
        .create("Widget", "x", json!({"spec": {"replicas": 0}}))
        .settle();
    let writes: Vec<_> = cluster
        .take_writes()
        .iter()
        .map(ToString::to_string)
        .collect();
    assert!(writes[..150].contains(&"update Widget x/status".to_owned()));
    assert_eq!(cluster.all("Pod").len(), 300);
}

#[test]
fn a_deadline_causes_a_reconcile() {
    let mut cluster = cluster(
        0,
        Script {
            plan: |_, _| Plan::default().requeue_at(Some(crate::testing::START + 90 * MINUTE)),
            status: |_, _, now| StatusUpdate::debounced(json!({"at": now.as_second()})),
        },
    );
    cluster.settle().take_writes();
    assert_eq!(cluster.advance(59 * MINUTE).settle().take_writes().len(), 0);
    assert_eq!(cluster.advance(MINUTE).settle().take_writes().len(), 1);
}

#[test]
fn warnings_are_published_once_and_within_a_budget() {
    let mut cluster = cluster(
        1,
        with_plan(|observed, _| {
            let message = observed.pods.first().map(|pod| pod.status.message.clone());
            let warning =
                message.map(|message| drover_core::conditions::Cause::new("Odd", message));
            Plan::default().write(observed.creates()).warn(warning)
        }),
    );
    cluster
        .settle()
        .patch("Widget", "w", json!({"metadata": {"labels": {"a": "b"}}}))
        .settle();
    assert_eq!(cluster.events().len(), 1);
    for count in 0..100 {
        touch(&mut cluster, "p0", count);
        cluster.settle();
    }
    assert_eq!(cluster.events().len(), 25);
}
