//! The writes that a sandbox needs.

use std::collections::HashSet;

use drover_core::{meta::MetaExt, pod::PodView};
use drover_runtime::{Plan, Write};
use jiff::Timestamp;
use serde_json::json;

use crate::{
    api::{ENDPOINTS_ANNOTATION, INDEX_LABEL, NAME_LABEL, SandboxPhase},
    observe::Observed,
};

pub(crate) fn plan(observed: &Observed, now: Timestamp) -> Plan {
    let sandbox = &*observed.sandbox;
    if sandbox.is_terminating() {
        return Plan::default();
    }
    let expiry = sandbox.spec.expire_time.as_ref().map(|time| time.0);
    if expiry.is_some_and(|expiry| expiry <= now) {
        return Plan::default().write([Write::delete(sandbox)]);
    }
    Plan::default()
        .wake_at(expiry)
        .warn(observed.template.as_ref().err().cloned())
        .write(endpoints(observed))
        .write(surplus_pods(observed))
        .write_alike(missing_pods(observed))
}

fn endpoints(observed: &Observed) -> Option<Write> {
    let patch =
        json!({"metadata": {"annotations": {ENDPOINTS_ANNOTATION: observed.unpublished_endpoints()?}}});
    Some(Write::patch(&*observed.sandbox, patch))
}

fn surplus_pods(observed: &Observed) -> impl Iterator<Item = Write> {
    let surplus = observed.pods.iter().rev().take_while(|member| member.index >= observed.replicas());
    surplus
        .map(|member| &*member.pod)
        .filter(|pod| !pod.is_terminating())
        .map(|pod| Write::delete(pod).announce("SuccessfulDelete", format!("Deleted pod {}", pod.name())))
}

/// A pod that is finished or being deleted still has its name, and so holds its index.
fn missing_pods(observed: &Observed) -> impl Iterator<Item = Write> {
    let sandbox = &*observed.sandbox;
    let taken: HashSet<_> = observed.pods.iter().map(|member| member.index).collect();
    let template =
        observed.template.as_ref().ok().filter(|_| observed.stored_phase() != Some(SandboxPhase::Paused));
    (0..observed.replicas()).filter(move |index| !taken.contains(index)).map_while(move |index| {
        let name = format!("{}-{index}", sandbox.name());
        let labelled =
            template?.clone().with_labels([(NAME_LABEL, sandbox.name()), (INDEX_LABEL, &index.to_string())]);
        let create = Write::create::<PodView>(&name, labelled.into_pod(sandbox));
        Some(create.announce("SuccessfulCreate", format!("Created pod {name}")))
    })
}
