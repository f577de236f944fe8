//! Tests of the output that a task leaves: its result, and the size of its log files.

use std::fs;

use serde_json::{Value, json};

use crate::harness::*;

fn with_output(name: &str, bytes: u16, script: &str) -> Value {
    let mut task = shell_task(name, script);
    task["process"]["outputBytes"] = json!(bytes);
    task
}

#[test]
fn a_task_returns_the_end_of_its_output_and_its_result_only_if_asked() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    let output = |task: Value| {
        executor.create(&task);
        executor.wait_for_outcome(task["name"].as_str().unwrap())["output"].take()
    };
    assert_eq!(output(shell_task("plain", "echo secret")), Value::Null);
    let script = r#"printf 'first é123'; printf '\377' >&2; printf 42 >"$DROVER_RESULT_FILE""#;
    let small = output(with_output("small", 4, script));
    assert_eq!(
        json!([small["stdout"], small["stderr"], small["result"]]),
        json!(["123", "\u{fffd}", "42"])
    );
    let large = output(with_output(
        "large",
        4,
        r#"printf 12345 >"$DROVER_RESULT_FILE""#,
    ));
    assert_eq!(
        json!([large["result"], large["resultTooLarge"]]),
        json!([null, true])
    );
    // The executor reads no other file, and does not wait for a pipe.
    for (name, script) in [("link", "ln -s /etc/passwd"), ("pipe", "mkfifo")] {
        let other = output(with_output(
            name,
            4096,
            &format!(r#"{script} "$DROVER_RESULT_FILE""#),
        ));
        assert!(other.is_object() && other["result"].is_null(), "{other}");
    }
}

#[test]
fn a_log_that_grows_too_large_keeps_only_its_end() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    let script = format!(
        "head -c 20000000 /dev/zero; printf before; touch written; {WAIT_UNTIL_UNBLOCKED}; printf ' after'"
    );
    executor.create(&with_output("t", 12, &script));
    let size = |file| fs::metadata(scratch.path(file)).map_or(0, |it| it.len());
    let is_rotated = || scratch.path("written").exists() && size("data/t/stdout.log") <= 8 << 20;
    wait_for("the log to be rotated", || is_rotated().then_some(()));
    assert!((1..5 << 20).contains(&size("data/t/stdout.log.1")));
    scratch.unblock();
    assert_eq!(
        executor.wait_for_outcome("t")["output"]["stdout"],
        "before after"
    );
}

#[test]
fn a_task_from_the_snapshot_of_another_pod_is_not_adopted() {
    let scratch = Scratch::new();
    let start =
        |uid| scratch.start_with(scratch.command(EXECUTOR, &FLAGS).env("DROVER_POD_UID", uid));
    let source = start("source");
    source.create(&shell_task("t", "exit 3"));
    source.assert_ends("t", 3, "Failed");
    drop(source);
    assert_eq!(start("source").task_names(), ["t"]);

    let fork = start("fork");
    assert_eq!(fork.task_names(), [""; 0]);
    fork.create(&shell_task("t", "exit 0"));
    fork.assert_ends("t", 0, "Succeeded");
}
