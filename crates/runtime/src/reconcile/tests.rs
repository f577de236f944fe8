//! The order of passes, with one worker and a stand-in for the API server.

use std::{
    any::TypeId,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use drover_core::meta::MetaExt;
use futures::{FutureExt, StreamExt, channel::mpsc};
use http::{Method, Request, Response};
use kube::{Client, CustomResource, client::Body};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::{events::Events, *};
use crate::{Cache, Watch, Write, cache::Writable, process::metrics::Metrics};

#[derive(Clone, CustomResource, Debug, Deserialize, schemars::JsonSchema, Serialize)]
#[kube(
    group = "example.com",
    version = "v1",
    kind = "Chore",
    status = "Value",
    namespaced
)]
struct ChoreSpec {
    /// The writes that it still needs.
    left: u32,
}

/// Tells the UID of each object whose pass ends.
struct Chores(mpsc::UnboundedSender<String>);

impl Controller for Chores {
    type Object = Chore;
    type Observed = (Arc<Chore>, mpsc::UnboundedSender<String>);
    const NAME: &'static str = "chore";

    fn observe(&self, chore: Arc<Chore>) -> Self::Observed {
        (chore, self.0.clone())
    }

    fn decide((chore, _): &Self::Observed, _: Timestamp) -> Plan {
        let step = |left| Write::patch(&**chore, json!({"spec": {"left": left}}));
        let is_parent = chore.name() == "parent" && chore.spec.left > 0;
        let child =
            is_parent.then(|| Write::create::<Chore>("offspring", json!({"spec": {"left": 0}})));
        Plan::default()
            .write(child)
            .write(chore.spec.left.checked_sub(1).map(step))
    }

    fn status((chore, passes): &Self::Observed, _: &[Failure], _: Timestamp) -> Option<Value> {
        passes.unbounded_send(chore.uid_str().to_owned()).unwrap();
        None
    }
}

/// A chore is born with as many writes to do as its name says. `replaced` is another object after its first.
/// `child-of-X` is controlled by `X`. `parent` also creates a chore.
async fn serve(request: Request<Body>) -> Result<Response<Body>, kube::Error> {
    static VERSION: AtomicU64 = AtomicU64::new(1);
    tokio::task::yield_now().await;
    let name = match *request.method() {
        Method::POST => "offspring".to_owned(),
        _ => request.uri().path().rsplit('/').next().unwrap().to_owned(),
    };
    let (uid, left) = if request.method() == Method::GET {
        (&*name, json!(name.parse().unwrap_or(1)))
    } else {
        let mut patch: Value =
            serde_json::from_slice(&request.into_body().collect_bytes().await?).unwrap();
        (
            if name == "replaced" {
                "successor"
            } else {
                &name
            },
            patch["spec"]["left"].take(),
        )
    };
    let version = VERSION.fetch_add(1, Ordering::Relaxed).to_string();
    let mut metadata =
        json!({"namespace": "ns", "name": name, "uid": uid, "resourceVersion": version});
    if let Some(owner) = name.strip_prefix("child-of-") {
        metadata["ownerReferences"] = json!([
            {"apiVersion": "example.com/v1", "kind": "Chore", "name": owner, "uid": owner, "controller": true}
        ]);
    }
    Ok(Response::new(
        json!({"metadata": metadata, "spec": {"left": left}})
            .to_string()
            .into_bytes()
            .into(),
    ))
}

struct Scene {
    chores: Cache<Chore>,
    passes: mpsc::UnboundedReceiver<String>,
    running: JoinSet<()>,
}

impl Scene {
    fn new() -> Self {
        let (mut scene, _, run) = Self::before_its_start();
        scene.running.spawn(run);
        scene
    }

    fn before_its_start() -> (Self, Queue<Chore>, impl Future<Output = ()>) {
        let (client, metrics) = (
            Client::new(tower::service_fn(serve), "ns"),
            Metrics::new().unwrap(),
        );
        let (chores, caches) = (Cache::new(client.clone(), Watch::all()), Caches::default());
        caches
            .write()
            .insert(TypeId::of::<Chore>(), Arc::new(chores.clone()));
        let (sender, passes) = mpsc::unbounded();
        let reconciler = Reconciler {
            controller: Chores(sender),
            workers: 1,
            objects: chores.clone(),
            caches,
            shard: Default::default(),
            writer: Default::default(),
            windows: Default::default(),
            events: Events::new(client, "", metrics.pending_events.clone()).0,
            metrics: metrics.controller(Chores::NAME),
        };
        let (queue, run) = reconciler.into_loop(Default::default());
        (
            Self {
                chores,
                passes,
                running: JoinSet::new(),
            },
            queue,
            run,
        )
    }

    async fn add(&self, name: &str) {
        self.chores.refresh(&Key::new("ns", name)).await.unwrap();
    }

    async fn next_pass(&mut self) -> String {
        tokio::time::timeout(Duration::from_secs(30), self.passes.next())
            .await
            .unwrap()
            .unwrap()
    }
}

#[tokio::test]
async fn the_echo_of_a_write_starts_no_pass() {
    let mut scene = Scene::new();
    scene.add("3").await;
    assert_eq!(scene.next_pass().await, "3");
    scene.add("0").await;
    assert_eq!(scene.next_pass().await, "0");
}

#[tokio::test]
async fn an_object_that_replaces_another_during_its_pass_gets_its_own() {
    let mut scene = Scene::new();
    scene.add("replaced").await;
    assert_eq!(scene.next_pass().await, "successor");
}

#[tokio::test]
async fn a_newcomer_waits_for_one_turn_of_an_object_that_has_had_many() {
    let mut scene = Scene::new();
    scene.add("100000").await;
    for _ in 0..10 {
        scene.next_pass().await;
    }
    scene.add("0").await;
    let mut turns = 0;
    while scene.next_pass().await != "0" {
        turns += 1;
    }
    assert!(turns <= 2, "{turns}");
}

/// The order of turns if `a` to `h` wait, and then the children of `hurried` change in `state`.
async fn turns_after_changes(hurried: &str, state: fn(&Chore) -> Option<String>) -> String {
    let client = Client::new(tower::service_fn(serve), "ns");
    let [chores, children] = [(); 2].map(|()| Cache::<Chore>::new(client.clone(), Watch::all()));
    let (queue, mut turns) = Queue::new(&chores, Metrics::new().unwrap().controller(Chores::NAME));
    queue.hurry_controller_of(&children, state);
    ('a'..='h').for_each(|name| queue.wake(Key::new("ns", &name.to_string())));
    for owner in hurried.chars() {
        children
            .refresh(&Key::new("ns", &format!("child-of-{owner}")))
            .await
            .unwrap();
    }
    let mut order = String::new();
    while let Some(turn) = turns.next().now_or_never().flatten() {
        if queue.leave_line(&turn) {
            queue.take(&turn.1);
            order.extend(turn.1.to_string().pop());
        }
    }
    order
}

#[tokio::test]
async fn only_a_change_of_a_known_childs_state_hurries_its_controller() {
    let version = |chore: &Chore| chore.metadata.resource_version.clone();
    assert_eq!(turns_after_changes("fgg", version).await, "gabcdefh");
    assert_eq!(turns_after_changes("fgg", |_| None).await, "abcdefgh");
}

#[tokio::test]
async fn hurried_objects_leave_every_fourth_turn_to_the_others() {
    let version = |chore: &Chore| chore.metadata.resource_version.clone();
    assert_eq!(
        turns_after_changes("hhhggffeedd", version).await,
        "hgfaedbc"
    );
}

#[tokio::test]
async fn in_a_burst_only_a_hurried_object_has_its_status_in_the_turn_in_which_it_creates() {
    for (changes_of_child, first_status) in [(0, "a"), (1, "parent")] {
        let (mut scene, queue, run) = Scene::before_its_start();
        let children =
            Cache::<Chore>::new(Client::new(tower::service_fn(serve), "ns"), Watch::all());
        queue.hurry_controller_of(&children, |child| child.metadata.resource_version.clone());
        for name in ["parent", "a", "b"] {
            scene.add(name).await;
        }
        for _ in 0..=changes_of_child {
            children
                .refresh(&Key::new("ns", "child-of-parent"))
                .await
                .unwrap();
        }
        scene.running.spawn(run);
        assert_eq!(scene.next_pass().await, first_status);
    }
}
