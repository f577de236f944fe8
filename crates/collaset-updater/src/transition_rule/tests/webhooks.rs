//! Rules with a webhook, whose calls are mocked. The cluster tests call a real server.

use std::sync::Arc;

use drover_runtime::TaskContext;

use super::*;
use crate::{
    testing::ON_FAILURE,
    transition_rule::webhook::{Answer, Caller, Output},
};

/// A set of two pods, with a webhook that gives every pod the same `answer`.
fn answering(answer: Answer) -> World {
    let mut world = World::with_mocks(2, &["--webhook-hosts=gate"], |manager| {
        manager.mock_task(move |context: Arc<TaskContext<Caller>>| {
            let answers = context
                .input()
                .questions
                .into_iter()
                .map(|it| (it, answer.clone()));
            context.report(Output {
                answers: answers.collect(),
                tasks: Vec::new(),
            });
            async {}
        });
    });
    world
        .settle()
        .edit(ON_FAILURE, json!({"action": "Rollback"}));
    world
}

fn webhook(stage: &str, host: &str) -> Value {
    json!({"stage": stage, "webhook": {"failurePolicy": "Ignore", "clientConfig": {"url": format!("https://{host}/")}}})
}

#[test]
fn a_pod_passes_only_with_an_approval_from_an_allowed_host() {
    for (answer, host, updated, message) in [
        (Answer::Approved, "gate", 2, "2 updated"),
        (Answer::Approved, "other", 0, "may not call other:443"),
        (Answer::Pending("no route".into()), "gate", 0, "no route"),
        (Answer::Refused("not now".into()), "gate", 0, "not now"),
    ] {
        let mut world = answering(answer);
        rule(&mut world, "p", webhook("PreCheck", host))
            .image("b")
            .settle();
        world.assert_ready_condition_contains(message);
        assert_eq!(
            (world.count("b"), world.set().is("Stalled")),
            (updated, false)
        );
    }
}

#[test]
fn only_a_refusal_after_the_update_rolls_it_back() {
    for (answer, updated, failure) in [
        (Answer::Refused("errors".into()), 0, "RuleRefused"),
        (Answer::Pending("down".into()), 1, ""),
    ] {
        let mut world = answering(answer);
        rule(&mut world, "p", webhook("PostCheck", "gate"))
            .image("b")
            .settle();
        assert_eq!(
            (
                world.count("b"),
                world.set().text("/status/rollout/failure/reason")
            ),
            (updated, failure)
        );
    }
}

#[test]
fn a_refused_pod_stays_out_of_service_while_another_rule_holds_its_rollback() {
    let mut world = answering(Answer::Refused("errors".into()));
    rule(&mut world, "p", webhook("PostCheck", "gate")).edit(ON_FAILURE, json!({"action": "Wait"}));
    world.image("b").settle();
    rule(&mut world, "q", approval())
        .edit(ON_FAILURE, json!({"action": "Rollback"}))
        .settle();
    assert_eq!(world.count("b"), 1);
    let serves = |pod: &Value| pod.image() == "b" && pod.is("Ready");
    assert!(!world.members().into_iter().any(serves));
}
