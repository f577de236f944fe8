//! The invariants and scenarios of forks, and of the deletion of a snapshot's images.
//!
//! A fork is a sandbox or a pool whose pods start from a snapshot. The sandbox `source` is what the snapshot saves.

use serde_json::{Value, json};

use super::{is_observed, pause, status_fields};
use crate::{
    Json,
    faults::{Edit, Invariant, NamespaceState, PARENT, Scenario, Step, Subject, Transition},
    fixtures::{self, spec},
    kinds::{CONFIG_MAP, JOB, Kind, POD, POOL, SANDBOX, SNAPSHOT},
    sandboxes::*,
};

const SOURCE: &str = "source";
const SNAPSHOT_NAME: &str = "n";
const SAVED: &str = "saved.test/";

pub(super) const SUBJECT: Subject = Subject {
    name: "fork",
    watched: &[SANDBOX, SNAPSHOT, JOB, POD, POOL, CONFIG_MAP],
    recorded: &[],
    invariants: &[
        Invariant {
            name: "an image in use is never deleted",
            holds: deletes_only_unused_images,
        },
        Invariant {
            name: "a snapshot never reaches another tenant",
            holds: |transition| {
                let pod = transition
                    .created(POD)
                    .filter(|pod| pod.text("/metadata/ownerReferences/0/kind") != "Job")?;
                let is_fork = |it: &Value| {
                    it.uid() == pod.text("/metadata/ownerReferences/0/uid")
                        && it.at("/spec/snapshotRef").is_object()
                };
                let is_of_fork = transition
                    .earlier(SANDBOX)
                    .chain(transition.earlier(POOL))
                    .any(is_fork);
                Some(image(pod).starts_with(SAVED) == is_of_fork)
            },
        },
    ],
    is_settled,
    state: |namespace| {
        let sandboxes = namespace
            .live(SANDBOX)
            .into_iter()
            .map(|it| status_fields(it, &["phase", "ready"]));
        json!([
            Value::from_iter(sandboxes),
            namespace.all(SNAPSHOT).len(),
            records(namespace).len()
        ])
    },
    side_effects: |_| Value::Null,
    scenarios: || {
        let reference = json!({"snapshotRef": {"name": SNAPSHOT_NAME}});
        let own = vec![create(SANDBOX, PARENT, spec(reference.clone()))];
        let mut pool = with_spec(pool(0, 1, "Delete"), reference);
        pool["spec"]["template"] = Value::Null;
        let pooled = vec![
            create(POOL, POOL_NAME, pool),
            create(SANDBOX, PARENT, pooled_sandbox(1)),
        ];
        [("own", own), ("pooled", pooled)].map(scenario).into()
    },
    random_step: |rng| match rng.u8(..3) {
        0 => toggle(
            SNAPSHOT,
            SNAPSHOT_NAME,
            spec(json!({"sandboxName": SOURCE})),
        ),
        1 => toggle(SANDBOX, "plain", fixtures::sandbox(1)),
        _ => toggle(
            SANDBOX,
            PARENT,
            spec(json!({"snapshotRef": {"name": SNAPSHOT_NAME}})),
        ),
    },
    ..pause::SUBJECT
};

fn create(kind: Kind, name: &str, object: Value) -> Edit {
    Edit::Create(kind, name.into(), object)
}

/// Creates the object, or deletes it if it exists.
fn toggle(kind: Kind, name: &'static str, object: Value) -> Step {
    Step::new(
        format!("create or delete {name}"),
        move |namespace| match namespace.get(kind, name) {
            Some(existing) if existing.is_terminating() => Vec::new(),
            Some(_) => vec![Edit::Delete(kind, name.into())],
            None => vec![create(kind, name, object.clone())],
        },
    )
}

fn scenario((name, mut forks): (&str, Vec<Edit>)) -> Scenario {
    forks.push(create(
        SNAPSHOT,
        SNAPSHOT_NAME,
        spec(json!({"sandboxName": SOURCE})),
    ));
    let delete_all = |kinds: &'static [Kind]| {
        move |namespace: &NamespaceState| {
            let of_kind = |kind: &_| {
                namespace
                    .live(*kind)
                    .into_iter()
                    .map(|it| Edit::Delete(*kind, it.name().into()))
                    .collect::<Vec<_>>()
            };
            kinds.iter().flat_map(of_kind).collect()
        }
    };
    let steps = vec![
        Step::new("create the source", |_| {
            vec![create(SANDBOX, SOURCE, fixtures::sandbox(1))]
        })
        .without_faults(),
        Step::new("create a fork and its snapshot", move |_| forks.clone()),
        Step::new("delete the snapshot", delete_all(&[SNAPSHOT])),
        Step::new(
            "delete the source and the fork",
            delete_all(&[SANDBOX, POOL]),
        )
        .deleting_parent(),
    ];
    Scenario {
        name: format!("fork/{name}"),
        steps,
    }
}

fn image(pod: &Value) -> &str {
    pod.text("/spec/containers/0/image")
}

fn records(namespace: &NamespaceState) -> Vec<&Value> {
    Vec::from_iter(
        namespace
            .all(CONFIG_MAP)
            .into_iter()
            .filter(|it| it.name().starts_with("snapshot-images-")),
    )
}

/// From the moment that a Job is created to delete an image, no pod and no snapshot has that image.
fn deletes_only_unused_images(transition: &Transition<'_>) -> Option<bool> {
    let deleted = transition
        .earlier(JOB)
        .chain(transition.created(JOB))
        .map(|job| job.list("/spec/template/spec/containers/0/args"));
    let deleted = Vec::from_iter(
        deleted
            .filter_map(|args| args.strip_prefix(&[json!("delete")]))
            .flatten(),
    );
    let is_deleted = |image: &str| deleted.iter().any(|it| image.starts_with(it.text("")));
    let namespace = transition.namespace;
    let of_snapshots = namespace
        .live(SNAPSHOT)
        .into_iter()
        .map(|it| it.text("/status/containers/0/imageUri"));
    (!deleted.is_empty()).then(|| {
        !namespace
            .all(POD)
            .into_iter()
            .map(image)
            .chain(of_snapshots)
            .any(is_deleted)
    })
}

fn is_settled(namespace: &NamespaceState) -> bool {
    let snapshot = namespace.get(SNAPSHOT, SNAPSHOT_NAME);
    let has_files = snapshot.is_some_and(|it| it.text("/status/phase") == "Succeed");
    let sandboxes = namespace.all(SANDBOX);
    let runs = |sandbox: &&Value| sandbox.name() != PARENT || has_files;
    let is_served = |sandbox: &&Value| {
        let has_restarted = sandbox.condition("PodFailed")["reason"] == "ContainerRestarted";
        is_observed(sandbox)
            && !sandbox.is_terminating()
            && (has_restarted || sandbox.is("AllReady") == runs(sandbox))
    };
    let pods = pause::sandbox_pods(namespace);
    let has_holder = |pod: &&Value| {
        !pod.name().starts_with("p-") || !pod.annotation(HOLDER_ANNOTATION).is_empty()
    };
    let is_used = namespace.get(SANDBOX, PARENT).is_some() && has_files;
    sandboxes.iter().all(is_served)
        && pods.len() == sandboxes.iter().copied().filter(runs).count()
        && pods
            .iter()
            .all(|pod| !pod.is_terminating() && has_holder(pod))
        && snapshot.is_none_or(|it| {
            (has_files || it.text("/status/phase") == "Failed") && (is_used || !it.is_terminating())
        })
        && records(namespace).is_empty()
        && namespace.all(JOB).iter().all(|job| {
            snapshot.is_some()
                && !job.name().ends_with("-delete")
                && (job.is("Complete") || job.is("Failed"))
        })
}
