use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

/// A pod's labels, and a node and a traffic controller that follow them at once.
#[derive(Clone, Debug)]
struct Pod {
    lifecycle: Lifecycle,
    is_routed: bool,
    held_at: Option<Stage>,
    clock: u32,
}

impl Pod {
    fn in_service() -> Self {
        Self {
            lifecycle: Lifecycle::default(),
            is_routed: true,
            held_at: None,
            clock: 0,
        }
        .advanced()
    }

    fn advanced(mut self) -> Self {
        self.clock += 1;
        let passes = |request: RuleRequest<'_>| Some(request.stage) != self.held_at;
        let state = PodState {
            is_drained: !self.is_routed,
            is_in_service: self.is_routed,
            is_ready: self.is_routed,
            passes: &passes,
        };
        self.lifecycle.advance(&state, &self.clock.to_string());
        self
    }

    fn gate_followed(mut self) -> Self {
        self.is_routed = self.lifecycle.gate().unwrap_or(self.is_routed);
        self
    }

    fn settled(self) -> Self {
        self.advanced().gate_followed().advanced()
    }

    fn with(mut self, change: impl FnOnce(&mut Lifecycle)) -> Self {
        change(&mut self.lifecycle);
        self
    }

    fn begun(self, id: &str) -> Self {
        self.with(|lifecycle| lifecycle.begin(id, "update", "0"))
    }

    fn finished(self, id: &str) -> Self {
        self.with(|lifecycle| lifecycle.finish(id))
    }

    /// As `<step>/<id>`.
    fn labels(&self) -> Vec<String> {
        let keys = self
            .lifecycle
            .changes_from(&Lifecycle::default())
            .into_keys();
        keys.map(|key| {
            key.replace(".podopslifecycle.kusionstack.io", "")
                .replace("podopslifecycle.kusionstack.io/", "")
        })
        .collect()
    }
}

#[test]
fn an_operation_takes_the_documented_steps() {
    let pod = Pod::in_service().begun("a").advanced();
    let passed = [
        "operating/a",
        "operation-permission/update",
        "operation-type/a",
        "pre-checked/a",
    ];
    assert_eq!(pod.labels(), [&passed[..], &["preparing/a"]].concat());
    let pod = pod.gate_followed().advanced();
    assert_eq!(pod.labels(), [&["operate/a"], &passed[..]].concat());
    let pod = pod.finished("a").advanced();
    assert_eq!(
        pod.labels(),
        [
            "completing/a",
            "done-operation-type/a",
            "operated/a",
            "post-checked/a"
        ]
    );
    assert_eq!(pod.gate_followed().advanced().labels(), [AVAILABLE]);
}

#[test]
fn a_rule_keeps_the_pod_in_service_before_the_work_and_out_of_it_after() {
    let pod = Pod {
        held_at: Some(Stage::PreCheck),
        ..Pod::in_service()
    }
    .begun("a")
    .settled();
    assert!(pod.is_routed && pod.lifecycle.is_available());
    let pod = Pod {
        held_at: Some(Stage::PostCheck),
        ..pod
    }
    .settled()
    .finished("a")
    .settled();
    assert!(!pod.is_routed);
    assert_eq!(
        Pod {
            held_at: None,
            ..pod
        }
        .settled()
        .labels(),
        [AVAILABLE]
    );
}

#[test]
fn the_gate_stays_closed_while_any_operation_works() {
    let completing = Pod::in_service()
        .begun("a")
        .settled()
        .finished("a")
        .advanced();
    let pod = completing.begun("b").advanced();
    assert!(pod.lifecycle.allowed_since("b").is_some());
    assert_eq!(pod.lifecycle.gate(), Some(false));
    assert_eq!(pod.finished("b").settled().labels(), [AVAILABLE]);
}

#[test]
fn beginning_again_clears_what_the_last_operation_left() {
    let pod = Pod::in_service()
        .begun("a")
        .settled()
        .finished("a")
        .advanced()
        .begun("a")
        .advanced();
    assert_eq!(
        pod.labels(),
        Pod::in_service().begun("a").settled().labels()
    );
}

#[test]
fn an_undo_leaves_nothing() {
    let pod = Pod::in_service()
        .begun("a")
        .with(|lifecycle| lifecycle.set_preparing_to_delete(Some("0")))
        .settled();
    assert_eq!(
        pod.with(|lifecycle| lifecycle.0.add(Undo, "a", "update"))
            .settled()
            .labels(),
        [AVAILABLE]
    );
}

#[test]
fn a_labels_timestamp_is_never_rewritten() {
    let pod = Pod::in_service().begun("a").settled();
    assert_eq!(
        pod.clone()
            .begun("a")
            .settled()
            .lifecycle
            .changes_from(&pod.lifecycle),
        BTreeMap::new()
    );
}

#[test]
fn a_pod_that_stays_offline_ends_its_operations_out_of_service() {
    let pod = Pod::in_service()
        .with(|lifecycle| lifecycle.0.add(PodLevel, STAY_OFFLINE, ""))
        .settled();
    assert!(pod.is_routed && pod.lifecycle.is_available());
    let pod = pod.begun("a").settled().finished("a").settled();
    assert_eq!(
        (pod.is_routed, pod.labels()),
        (false, vec![STAY_OFFLINE.to_owned()])
    );
}

#[derive(Clone, Debug)]
enum Event {
    Begin(&'static str, &'static str),
    Finish(&'static str),
    Undo(&'static str),
    Advance,
    FollowGate,
    Hold(Option<Stage>),
}

fn any_event() -> impl Strategy<Value = Event> {
    let id = || prop::sample::select(&["a", "b", "c"]);
    prop_oneof![
        2 => (id(), prop::sample::select(&["update", "delete"])).prop_map(|(id, type_)| Event::Begin(id, type_)),
        2 => id().prop_map(Event::Finish),
        1 => id().prop_map(Event::Undo),
        4 => Just(Event::Advance),
        2 => Just(Event::FollowGate),
        1 => prop::option::of(prop::sample::select(&Stage::ALL)).prop_map(Event::Hold),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

    #[test]
    fn any_interleaving_of_operations_and_undos_ends(events in prop::collection::vec(any_event(), 0..40)) {
        let mut pod = Pod::in_service();
        for event in events {
            pod = match event {
                Event::Begin(id, type_) => pod.with(|lifecycle| lifecycle.begin(id, type_, "0")),
                Event::Finish(id) => pod.finished(id),
                Event::Undo(id) => pod.with(|lifecycle| lifecycle.0.add(Undo, id, "update")),
                Event::Advance => pod.advanced(),
                Event::FollowGate => pod.gate_followed(),
                Event::Hold(held_at) => Pod { held_at, ..pod },
            };
            let may_work = pod.lifecycle.all_running().any(|id| pod.lifecycle.allowed_since(id).is_some());
            prop_assert!(!(may_work && (pod.is_routed || pod.lifecycle.is_available())), "{:?}", pod.labels());
        }
        let mut pod = Pod { held_at: None, ..pod }.settled();
        for id in pod.lifecycle.all_running().map(str::to_owned).collect::<Vec<_>>() {
            prop_assert!(pod.lifecycle.allowed_since(&id).is_some());
            pod = pod.finished(&id).settled();
        }
        prop_assert_eq!(pod.settled().labels(), [AVAILABLE]);
    }
}
