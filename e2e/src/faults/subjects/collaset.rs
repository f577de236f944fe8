use std::{collections::HashSet, time::Duration};

use drover_cluster::images::{NEW, NEW_ALIAS, OLD};
use serde_json::{Value, json};

use super::{all_pods, figures, harm_pod, sorted, verdicts};
use crate::{
    Binary, Json,
    faults::{Edit, Invariant, MAIN, Scenario, Step, Subject, World},
    fixtures::{self, IDLE},
    kinds::{COLLASET, POD, REVISION},
};

const IMAGE: &str = "/spec/containers/0/image";
/// A field that only a new pod can take.
const DIRECTORY: &str = "/spec/containers/0/workingDir";

pub(super) const SUBJECT: Subject = Subject {
    name: "collaset",
    binary: Binary::CollaSet,
    flags: &[],
    watched: &[COLLASET, POD, REVISION],
    recorded: &[],
    lull: Duration::from_millis(400),
    invariants: &[
        Invariant {
            name: "an in-place update never deletes a pod",
            holds: |moment| {
                let pod = moment.deleted(POD).filter(|pod| pod.text("/status/phase") != "Failed")?;
                let must_be_recreated =
                    moment.specs().any(|spec| spec["template"].at(DIRECTORY) != pod.at(DIRECTORY));
                Some(must_be_recreated || counted(moment.world).len() >= moment.replicas().min()?)
            },
        },
        Invariant {
            name: "never more pods than replicas",
            holds: |moment| {
                moment.created(POD).and(Some(counted(moment.world).len() <= moment.replicas().max()?))
            },
        },
        Invariant {
            name: "an instance id never has two pods",
            holds: |moment| {
                let mut ids = HashSet::new();
                Some(
                    counted(moment.world)
                        .iter()
                        .all(|pod| ids.insert(pod.label("collaset.kusionstack.io/instance-id"))),
                )
            },
        },
        Invariant {
            name: "an update is not declared over before the new image runs",
            holds: |moment| {
                let (old, new) = moment.updated(POD)?;
                (is_updating(old) && !is_updating(new)).then(|| runs_its_image(new))
            },
        },
    ],
    is_settled,
    state,
    traces: |world| {
        let restarts = sorted(
            world.all(POD).iter().map(|pod| pod.at("/status/containerStatuses/0/restartCount").clone()),
        );
        json!([
            restarts,
            sorted(world.all(REVISION).iter().map(|revision| json!([revision.name(), revision["revision"]])))
        ])
    },
    scenarios: || {
        let steps = vec![
            Step::create(COLLASET, fixtures::collaset(2, json!([fixtures::container("c", NEW, IDLE)]))),
            set_container("image", NEW_ALIAS),
            scale(1),
            set_container("image", NEW),
            harm_pod(true, 0, all_pods),
            set_label(1),
            set_container("workingDir", "/tmp"),
        ];
        vec![Scenario { name: "collaset/rollouts".into(), steps }]
    },
    random_step: |rng| match rng.u8(..6) {
        0 | 1 => set_container("image", [OLD, NEW, NEW_ALIAS][rng.usize(..3)]),
        2 => set_container("workingDir", ["/tmp", "/etc"][rng.usize(..2)]),
        3 => set_label(rng.u8(..3)),
        4 => scale(rng.usize(..4)),
        _ => harm_pod(rng.bool(), rng.usize(..9), all_pods),
    },
};

fn scale(replicas: usize) -> Step {
    Step::patch(COLLASET, json!({"replicas": replicas}))
}

fn set_label(value: u8) -> Step {
    Step::patch(COLLASET, json!({"template": {"metadata": {"labels": {"tier": value.to_string()}}}}))
}

fn set_container(field: &'static str, value: &'static str) -> Step {
    let edited = move |set: &Value| {
        let mut template = set.at("/spec/template").clone();
        template["spec"]["containers"][0][field] = json!(value);
        Edit::spec(COLLASET, json!({"template": template}))
    };
    Step::new(format!("set {field} to {value}"), move |world| {
        world.get(COLLASET, MAIN).map(edited).into_iter().collect()
    })
    .of_spec_only()
}

fn counted(world: &World) -> Vec<&Value> {
    world.live(POD).into_iter().filter(|pod| pod.text("/status/phase") != "Failed").collect()
}

fn is_updating(pod: &Value) -> bool {
    !pod.annotation("collaset.kusionstack.io/last-pod-status").is_empty()
}

/// The simulated node reports the tag that a container was started from; a real one need not.
fn runs_its_image(pod: &Value) -> bool {
    pod.at("/status/containerStatuses/0/image") == pod.at(IMAGE)
}

fn is_settled(world: &World) -> bool {
    let (Some(set), pods) = (world.get(COLLASET, MAIN), world.all(POD)) else { return false };
    let is_current = |pod: &&Value| {
        [IMAGE, DIRECTORY, "/metadata/labels/tier"]
            .iter()
            .all(|field| pod.at(field) == set["spec"]["template"].at(field))
            && pod.label("controller-revision-hash") == set.text("/status/updatedRevision")
            && pod.is("Ready")
            && runs_its_image(pod)
            && !is_updating(pod)
            && !pod.is_terminating()
    };
    set.is("Ready") && set.at("/spec/replicas") == pods.len() && pods.iter().all(is_current)
}

fn state(world: &World) -> Value {
    let set = world.get(COLLASET, MAIN).unwrap_or(&Value::Null);
    let counts = ["replicas", "updatedAvailableReplicas", "terminatingReplicas", "operatingReplicas"];
    json!([
        figures(set, &counts),
        figures(set, &["currentRevision", "updatedRevision", "collisionCount"]),
        verdicts(set)
    ])
}
