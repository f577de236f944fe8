//! Tests that no file, response or log line of the executor contains a task's environment or
//! arguments. The executor is the HTTP server that runs commands, called tasks, in a sandbox's pod.

use std::fs;

use serde_json::{Value, json};

use crate::harness::*;

const SECRET: &str = "fake-api-key";

/// Lists the files that contain the secret, among the data directory and the log.
fn files_with_the_secret(scratch: &Scratch) -> String {
    let output = scratch
        .command("grep", &["-rlF", SECRET, "data", "log"])
        .output()
        .unwrap();
    assert!(output.stderr.is_empty());
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn secrets_are_not_stored_echoed_or_logged() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    let env = json!([{"name": "API_KEY", "value": SECRET}, {"name": "api.key", "value": SECRET}]);
    let script = format!(r#"[ "$API_KEY" = "$0" ] && {WAIT_UNTIL_UNBLOCKED}"#);
    let mut tasks = Vec::new();
    for (name, process) in [
        (
            "missing",
            json!({"command": ["no-such-program", SECRET], "env": env}),
        ),
        (
            "whole-line",
            json!({"command": [format!("curl --user {SECRET}")]}),
        ),
        (
            "variable-first",
            json!({"command": [format!("API_KEY={SECRET}"), "true"]}),
        ),
        (
            "runs",
            json!({"command": ["sh", "-c", script], "args": [SECRET], "env": env}),
        ),
    ] {
        tasks.push(json!({"name": name, "process": process}));
    }
    let mistyped = json!({"name": "a", "process": {"env": [format!("API_KEY={SECRET}")]}});
    let replies = [
        executor.post("/setTasks", &json!(tasks)),
        executor.post("/tasks", &mistyped),
        executor.get("/getTasks"),
    ];
    assert_eq!(executor.task_names().len(), 4);
    assert_eq!(files_with_the_secret(&scratch), "");
    assert!(!format!("{replies:?}").contains(SECRET), "{replies:?}");
    scratch.unblock();
    executor.assert_ends("runs", 0, "Succeeded");
    assert_eq!(files_with_the_secret(&scratch), "");
}

#[test]
fn secrets_are_removed_from_the_records_of_an_earlier_executor() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    executor.create(&shell_task("a", "exit 3"));
    executor.wait_for_outcome("a");
    drop(executor);
    let mut record: Value = serde_json::from_str(&scratch.read("data/a/task.json")).unwrap();
    record["process"] =
        json!({"command": ["sh", SECRET], "env": [{"name": "API_KEY", "value": SECRET}]});
    let record = record.to_string();
    fs::create_dir(scratch.path("data/damaged")).unwrap();
    fs::write(scratch.path("data/a/task.json"), &record).unwrap();
    for file in ["data/a/task.json.tmp", "data/damaged/task.json"] {
        fs::write(scratch.path(file), &record[..record.len() - 1]).unwrap();
    }

    scratch.start().assert_ends("a", 3, "Failed");
    assert_eq!(files_with_the_secret(&scratch), "");
}
