//! Tests that an executor with a public key serves only requests that were signed for it. The
//! executor is the HTTP server that runs commands, called tasks, in a sandbox's pod.

use std::process::Command;

use drover_executor::signature::{
    Call, Challenge, POD_UID_VARIABLE, PUBLIC_KEY_VARIABLE, SigningKey,
};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::harness::*;

const POD: &str = "this-pod";
pub const GET_TASKS: Call<'_> = Call {
    pod: POD,
    method: "GET",
    path: "/getTasks",
    body: b"",
};

fn key() -> SigningKey {
    SigningKey::new(&[1; 32]).unwrap()
}

pub fn with_key(mut command: Command) -> Command {
    command
        .env(PUBLIC_KEY_VARIABLE, key().public_key())
        .env(POD_UID_VARIABLE, POD);
    command
}

fn start(scratch: &Scratch) -> Executor {
    scratch.start_with(&mut with_key(scratch.command(EXECUTOR, &FLAGS)))
}

/// Gets the executor's challenge, and returns an `Authorization` header line for `call`.
fn sign_at(executor: &Executor, key: &SigningKey, call: Call<'_>, now: Timestamp) -> String {
    let (head, _) = executor.request_with("GET", "/getTasks", "", "");
    let challenge = head
        .lines()
        .find_map(|line| Challenge::parse(line.strip_prefix("www-authenticate: ")?));
    format!(
        "Authorization: {}\r\n",
        key.sign(call, &challenge.unwrap(), now).unwrap()
    )
}

pub fn sign(executor: &Executor, call: Call<'_>) -> String {
    sign_at(executor, &key(), call, Timestamp::now())
}

pub fn send(executor: &Executor, call: Call<'_>, header: &str) -> (u16, Value) {
    executor
        .request_with(
            call.method,
            call.path,
            header,
            str::from_utf8(call.body).unwrap(),
        )
        .1
}

#[test]
fn only_health_is_served_without_a_signature() {
    let scratch = Scratch::new();
    let executor = start(&scratch);
    assert_eq!(executor.get("/health").0, 200);
    let task = shell_task("a", "true");
    for (method, path, body) in [
        ("GET", "/getTasks", String::new()),
        ("GET", "/tasks/a", String::new()),
        ("GET", "/health/../getTasks", String::new()),
        ("DELETE", "/tasks/a", String::new()),
        ("POST", "/tasks", task.to_string()),
        ("POST", "/setTasks", json!([task]).to_string()),
        ("POST", "/setTasks", " ".repeat(1 << 20)),
    ] {
        assert_error(executor.request(method, path, &body), 401, "not signed");
    }
    assert_eq!(
        send(&executor, GET_TASKS, &sign(&executor, GET_TASKS)),
        (200, json!([]))
    );
}

#[test]
fn a_signature_is_valid_for_one_request_to_one_pod() {
    let scratch = Scratch::new();
    let executor = start(&scratch);
    let body = json!([shell_task("a", "true")]).to_string();
    let call = Call {
        method: "POST",
        path: "/setTasks",
        body: body.as_bytes(),
        ..GET_TASKS
    };
    for (signed, cause) in [
        (
            Call {
                pod: "other-pod",
                ..call
            },
            "another pod",
        ),
        (
            Call {
                method: "PUT",
                ..call
            },
            "not valid",
        ),
        (
            Call {
                path: "/tasks",
                ..call
            },
            "not valid",
        ),
        (
            Call {
                body: b"[]",
                ..call
            },
            "not the one that was signed",
        ),
    ] {
        assert_error(send(&executor, call, &sign(&executor, signed)), 401, cause);
    }
    let readdressed = sign(
        &executor,
        Call {
            pod: "other-pod",
            ..call
        },
    )
    .replace("other-pod", POD);
    let by_another_key = sign_at(
        &executor,
        &SigningKey::new(&[2; 32]).unwrap(),
        call,
        Timestamp::now(),
    );
    for header in [
        &*readdressed,
        &by_another_key,
        "Authorization: Drover-Ed25519 ,signature=\r\n",
    ] {
        assert_error(send(&executor, call, header), 401, "not valid");
    }
    assert!(!scratch.path("data/a").exists());

    let header = sign(&executor, call);
    assert_eq!(send(&executor, call, &header).0, 200);
    assert_error(send(&executor, call, &header), 401, "served before");
    drop(executor);
    assert_error(
        send(&start(&scratch), call, &header),
        401,
        "before this executor started",
    );
}

#[test]
fn clocks_may_differ_by_five_minutes() {
    let scratch = Scratch::new();
    let executor = start(&scratch);
    let signed_in = |minutes| {
        let time = Timestamp::now() + SignedDuration::from_mins(minutes);
        send(
            &executor,
            GET_TASKS,
            &sign_at(&executor, &key(), GET_TASKS, time),
        )
    };
    assert_eq!([signed_in(-4).0, signed_in(4).0], [200, 200]);
    assert_error(signed_in(-6), 401, "s ago by this node's clock");
    assert_error(signed_in(6), 401, "s in the future by this node's clock");
}

#[test]
fn the_executor_does_not_start_with_a_malformed_key_or_without_a_pod_uid() {
    let scratch = Scratch::new();
    let too_short = &key().public_key()[..40];
    for (variable, value) in [
        (PUBLIC_KEY_VARIABLE, ""),
        (PUBLIC_KEY_VARIABLE, "not a key"),
        (PUBLIC_KEY_VARIABLE, too_short),
        (POD_UID_VARIABLE, ""),
    ] {
        let mut command = with_key(scratch.command("timeout", &["8", EXECUTOR]));
        let output = command.args(FLAGS).env(variable, value).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(1) && message.contains(variable),
            "{value:?}: {message}"
        );
    }
}
