//! Tests of the executor's HTTP routes and their errors. The executor is the HTTP server that runs
//! commands, called tasks, in a sandbox's pod.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn a_task_is_created_read_and_deleted() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    assert_eq!(executor.get("/health"), (200, json!({"status": "healthy"})));
    assert_eq!(executor.get("/getTasks"), (200, json!([])));

    let task = shell_task(
        "a",
        &format!("echo out; echo err >&2; {WAIT_UNTIL_UNBLOCKED}; exit 3"),
    );
    let (status, created) = executor.post("/tasks", &task);
    assert_eq!((status, &created["name"]), (201, &task["name"]));
    let started = created["processStatus"]["running"]["startedAt"]
        .as_str()
        .unwrap();
    assert_eq!(
        started.replace(|c: char| c.is_ascii_digit(), "0"),
        "0000-00-00T00:00:00Z"
    );
    assert_eq!(executor.get("/tasks/a"), (200, created.clone()));
    assert_eq!(executor.get("/getTasks"), (200, json!([created])));
    assert_error(executor.post("/tasks", &task), 500, "already exists");
    assert_error(
        executor.post("/tasks", &shell_task("b", "true")),
        500,
        "\"a\" is still running",
    );

    scratch.unblock();
    let ended = executor.assert_ends("a", 3, "Failed");
    assert_eq!(
        (&ended["message"], &ended["startedAt"]),
        (&json!("exited with code 3"), &json!(started))
    );
    assert!(ended["finishedAt"].as_str().unwrap() >= started);
    let files =
        ["stdout.log", "stderr.log", "exit"].map(|file| scratch.read(&format!("data/a/{file}")));
    assert_eq!(files, ["out\n", "err\n", "3\n"]);
    assert_eq!(
        fs::metadata(scratch.path("data/a/task.json"))
            .unwrap()
            .permissions()
            .mode()
            & 0o077,
        0
    );

    executor.delete("a");
    executor.wait_until_empty();
    assert!(!scratch.path("data/a").exists());
    assert_error(executor.get("/tasks/a"), 404, "no task");
    executor.delete("a");
}

#[test]
fn set_tasks_starts_new_tasks_keeps_listed_ones_and_deletes_the_rest() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    let slow = shell_task(
        "a",
        &format!("trap '' TERM; echo $$ >a; {WAIT_UNTIL_UNBLOCKED}"),
    );
    let (status, first) = executor.post(
        "/setTasks",
        &json!([{"process": {"command": ["true"]}}, null, slow]),
    );
    assert_eq!((status, first.as_array().unwrap().len()), (200, 1));
    scratch.wait_for_pid("a");
    assert_eq!(
        executor.post("/setTasks", &json!([shell_task("a", "edited")])),
        (200, first)
    );

    // A busy executor is a transient error, so the rejected task is not stored as failed.
    assert_error(
        executor.post("/setTasks", &json!([slow, shell_task("b", "true")])),
        500,
        "still running",
    );
    assert_eq!(executor.task_names(), ["a"]);

    let (status, listed) = executor.post("/setTasks", &json!([shell_task("b", "true")]));
    assert_eq!(
        (status, &listed[0]["name"], &listed[1]["name"]),
        (200, &json!("b"), &json!("a"))
    );
    executor.assert_ends("b", 0, "Succeeded");
    scratch.unblock();
    assert_eq!(executor.post("/setTasks", &Value::Null).0, 200);
    executor.wait_until_empty();
}

#[test]
fn bad_requests_get_json_errors() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    executor.create(&shell_task("a", "true"));
    for route in ["/tasks", "/setTasks"] {
        for body in ["", "{", "7", r#"{"name": 1}"#] {
            assert_error(executor.request("POST", route, body), 400, "invalid JSON");
        }
        assert_error(
            executor.request("POST", route, &" ".repeat(1 << 20)),
            400,
            "invalid JSON",
        );
        assert_error(
            executor.request("POST", route, &" ".repeat((1 << 20) + 1)),
            413,
            "1048576",
        );
        assert_error(executor.get(route), 405, "method");
    }
    assert_error(
        executor.post("/tasks", &shell_task("", "true")),
        400,
        "no name",
    );
    assert_error(executor.get("/tasks/%ff"), 400, "UTF-8");
    assert_error(executor.get("/nothing"), 404, "route");
    assert_eq!(executor.task_names(), ["a"]);
}

#[test]
fn names_cannot_leave_the_data_directory() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    fs::create_dir(scratch.path("outside")).unwrap();
    fs::write(scratch.path("outside/file"), "kept").unwrap();
    let absolute = scratch.path("outside").display().to_string();
    for name in [
        "..",
        ".",
        "../outside",
        "a/b",
        &absolute,
        "a\0",
        &"a".repeat(256),
    ] {
        assert_error(
            executor.post("/tasks", &shell_task(name, "true")),
            500,
            "one directory",
        );
        assert_error(
            executor.post("/setTasks", &json!([shell_task(name, "true")])),
            500,
            "one directory",
        );
    }
    executor.delete("..%2Foutside");
    assert!(executor.task_names().is_empty());

    std::os::unix::fs::symlink("../outside", scratch.path("data/link")).unwrap();
    executor.create(&shell_task("link", "true"));
    executor.assert_ends("link", 0, "Succeeded");
    assert_eq!(fs::read_dir(scratch.path("outside")).unwrap().count(), 1);
    assert_eq!(scratch.read("outside/file"), "kept");
}

#[test]
fn the_number_of_tasks_is_bounded() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    let tasks: Vec<_> = (0..120)
        .map(|number| json!({"name": number.to_string()}))
        .collect();
    assert_error(executor.post("/setTasks", &json!(tasks)), 500, "no process");
    assert_eq!(executor.task_names().len(), 100);
    assert_eq!(fs::read_dir(scratch.path("data")).unwrap().count(), 100);
    assert_error(
        executor.post("/tasks", &shell_task("more", "true")),
        500,
        "limit",
    );
    assert_eq!(
        executor
            .post("/setTasks", &json!([shell_task("more", "true")]))
            .0,
        200
    );
}

#[test]
fn a_task_that_cannot_start_says_why() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    fs::write(scratch.path("plain"), "true").unwrap();
    let with = |variable: Value| json!({"command": ["true"], "env": [variable]});
    let cases = [
        (Value::Null, 126, "no process"),
        (json!({"command": null}), 126, "command is empty"),
        (json!({"command": [""]}), 126, "command is empty"),
        (
            json!({"command": ["no-such-program"]}),
            127,
            "\"no-such-program\" was not found",
        ),
        (json!({"command": ["exit"]}), 127, "not found"),
        (json!({"command": ["./plain"]}), 126, "not executable"),
        (json!({"command": ["./data"]}), 126, "not executable"),
        (
            json!({"command": ["true"], "workingDir": "missing"}),
            126,
            "workingDir \"missing\"",
        ),
        (
            json!({"command": ["true"], "workingDir": "/bin/sh"}),
            126,
            "workingDir \"/bin/sh\"",
        ),
        (
            json!({"command": ["true"], "workingDir": "a\0"}),
            126,
            "NUL",
        ),
        (json!({"command": ["true"], "args": ["a\0"]}), 126, "NUL"),
        (
            json!({"command": ["true"], "args": ["a".repeat(200_000)]}),
            126,
            "too long",
        ),
        (
            with(json!({"name": "PATH", "value": "/missing"})),
            127,
            "not found",
        ),
        (
            with(json!({"name": "A", "valueFrom": {"fieldRef": {}}})),
            126,
            "\"A\" uses valueFrom",
        ),
        (with(json!({"name": "A=secret"})), 126, "\"A=\" cannot be"),
        (with(json!({"name": "A\0"})), 126, "cannot be"),
        (with(json!({"name": ""})), 126, "cannot be"),
        (with(json!({"name": "A", "value": "\0"})), 126, "NUL"),
    ];
    for (process, code, cause) in cases {
        let task = json!({"name": "a", "process": process});
        assert_error(executor.post("/tasks", &task), 500, cause);
        assert!(executor.task_names().is_empty() && !scratch.path("data/a").exists());

        assert_error(executor.post("/setTasks", &json!([task])), 500, cause);
        let ended = executor.assert_ends("a", code, "StartError");
        assert!(
            ended["message"].as_str().unwrap().contains(cause),
            "{ended}"
        );
        assert_eq!(executor.post("/setTasks", &json!([task])).0, 200);
        assert_eq!(executor.post("/setTasks", &json!([])), (200, json!([])));
    }
}

#[test]
fn null_reads_as_an_empty_string() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    assert_error(
        executor.post("/tasks", &json!({"name": null})),
        400,
        "no name",
    );
    assert_eq!(
        executor.post("/setTasks", &json!([{"name": null}])),
        (200, json!([]))
    );
    for variable in [json!({"name": null}), Value::Null] {
        let task = json!({"name": "a", "process": {"command": ["true"], "env": [variable]}});
        assert_error(executor.post("/tasks", &task), 500, "cannot be the name");
    }
    let process = json!({"command": ["sh", "-c", r#"echo "[${A-unset}][${1-unset}]""#, null], "args": [null],
                         "workingDir": null, "env": [{"name": "A", "value": null}]});
    let status = json!({"waiting": {"reason": null, "message": null}});
    executor.create(&json!({"name": "a", "process": process, "processStatus": status}));
    executor.assert_ends("a", 0, "Succeeded");
    assert_eq!(scratch.read("data/a/stdout.log"), "[][]\n");
}
