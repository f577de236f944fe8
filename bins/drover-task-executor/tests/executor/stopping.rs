//! Tests that deletion and timeouts end a task's process group and the groups of its descendants.
//! The executor is the HTTP server that runs commands, called tasks, in a sandbox's pod.

use std::{
    os::unix::process::CommandExt,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::harness::*;

pub fn with_timeout(mut task: Value, seconds: i64) -> Value {
    task["process"]["timeoutSeconds"] = json!(seconds);
    task
}

#[test]
fn deletion_sends_sigterm_to_the_whole_group() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    let script = "sh -c 'echo $$ >child; kill -STOP $$' & trap 'echo bye >said; exit' TERM; echo $$ >task; wait";
    executor.create(&shell_task("a", script));
    let (task, child) = (scratch.wait_for_pid("task"), scratch.wait_for_pid("child"));
    wait_for("the child to stop", || {
        (stat(child, 3)? == "T").then_some(())
    });
    executor.delete("a");
    executor.wait_until_empty();
    assert!(!is_running(task) && !is_running(child));
    assert_eq!(scratch.read("said"), "bye\n");
}

#[test]
fn background_children_outlive_a_task_until_it_is_deleted() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    executor.create(&with_timeout(
        shell_task("a", "sh -c 'echo $$ >child; exec sleep 600' &"),
        2,
    ));
    executor.assert_ends("a", 0, "Succeeded");
    let child = scratch.wait_for_pid("child");
    // Once this task has timed out, the first task's deadline has passed as well.
    executor.create(&with_timeout(shell_task("clock", "sleep 600"), 2));
    executor.assert_ends("clock", 137, "TaskTimeout");
    executor.assert_ends("a", 0, "Succeeded");
    assert!(is_running(child));

    assert_eq!(executor.post("/setTasks", &json!([])).0, 200);
    executor.wait_until_empty();
    assert!(!is_running(child));
}

#[test]
fn a_timeout_ends_the_group_even_if_no_client_polls() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    let began = Instant::now();
    executor.create(&with_timeout(
        shell_task("a", "sleep 600 & echo $! >child; trap 'exit 0' TERM; wait"),
        2,
    ));
    wait_for_exit(scratch.wait_for_pid("child"));
    assert!(began.elapsed() >= Duration::from_secs(2));
    assert_eq!(
        executor.assert_ends("a", 137, "TaskTimeout")["message"],
        "timed out after 2 s"
    );

    for never in [0, -1, i64::MIN, i64::MAX, i64::MAX / 2] {
        executor.create(&with_timeout(
            shell_task(&never.to_string(), "sleep 0.1"),
            never,
        ));
        executor.assert_ends(&never.to_string(), 0, "Succeeded");
    }
}

#[test]
fn a_process_that_ignores_sigterm_is_killed_after_the_grace_period_even_across_a_restart() {
    let ignores_sigterm =
        |file| format!("sh -c 'trap \"\" TERM; echo $$ >{file}; exec sleep 600' &");
    let scratch = Scratch::new();
    let executor = scratch.start();
    executor.create(&shell_task("finished", &ignores_sigterm("first")));
    executor.assert_ends("finished", 0, "Succeeded");
    executor.create(&shell_task(
        "running",
        &(ignores_sigterm("second") + " wait"),
    ));
    let deleted = [
        scratch.wait_for_pid("first"),
        scratch.wait_for_pid("second"),
    ];
    let began = Instant::now();
    assert_eq!(
        executor
            .post(
                "/setTasks",
                &json!([with_timeout(
                    shell_task("late", &(ignores_sigterm("third") + " wait")),
                    2
                )])
            )
            .0,
        200
    );
    let late = scratch.wait_for_pid("third");
    drop(executor);

    let executor = scratch.start();
    assert_eq!(executor.task_names(), ["late", "finished", "running"]);
    wait_with_timeout(20, "the deleted tasks to go", || {
        (executor.task_names() == ["late"]).then_some(())
    });
    assert!(began.elapsed() >= Duration::from_secs(10));
    assert!(!deleted.into_iter().any(is_running) && !scratch.path("data/running").exists());
    executor.assert_ends("late", 137, "TaskTimeout");
    assert!(!is_running(late));
}

#[test]
fn a_stop_ends_the_groups_of_descendants() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    let script = "setsid sh -c 'echo $$ >$0; exec sleep 600' $0.session & echo $$ >$0; wait";
    let task = |name| json!({"name": name, "process": {"command": ["timeout", "600", "sh", "-c", script, name]}});

    executor.create(&task("deleted"));
    let pids = [
        scratch.wait_for_pid("deleted"),
        scratch.wait_for_pid("deleted.session"),
    ];
    executor.delete("deleted");
    executor.wait_until_empty();
    assert!(!pids.into_iter().any(is_running));

    executor.create(&with_timeout(task("late"), 2));
    let pids = [
        scratch.wait_for_pid("late"),
        scratch.wait_for_pid("late.session"),
    ];
    executor.assert_ends("late", 137, "TaskTimeout");
    assert!(!pids.into_iter().any(is_running));
}

#[test]
fn a_group_made_during_a_stop_is_ended_too() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    let script =
        "trap 'timeout 600 sleep 600; exit' TERM; echo $$ >task; while :; do sleep 0.02; done";
    executor.create(&shell_task("a", script));
    scratch.wait_for_pid("task");
    executor.delete("a");
    executor.wait_until_empty();
    assert_eq!(scratch.processes(), [executor.pid()]);
}

#[test]
fn a_descendants_group_is_awaited_across_a_restart() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    executor.create(&shell_task(
        "a",
        &format!("setsid sh -c 'trap \"\" TERM; echo $$ >child; {WAIT_UNTIL_UNBLOCKED}' & wait"),
    ));
    let (child, wrapper) = (
        scratch.wait_for_pid("child"),
        scratch.read("data/a/pid").parse().unwrap(),
    );
    executor.delete("a");
    // From here on, only the task's state on disk links the child to the task.
    wait_for_exit(wrapper);
    assert_eq!(executor.task_names(), ["a"]);
    drop(executor);

    let executor = scratch.start();
    assert_eq!(executor.task_names(), ["a"]);
    scratch.unblock();
    executor.wait_until_empty();
    assert!(!is_running(child));
}

#[test]
fn a_group_that_a_descendant_only_joined_is_not_signalled() {
    let scratch = Scratch::new();
    let mut unrelated = scratch
        .command("sleep", &["600"])
        .process_group(0)
        .spawn()
        .unwrap();
    let executor = scratch.start_with(scratch.command(EXECUTOR, &FLAGS).process_group(0));
    for group in [unrelated.id().try_into().unwrap(), executor.pid()] {
        let join = format!("setpgrp(0, {group}) or die; system qq(echo $$ >{group}); sleep 600");
        executor.create(&shell_task("a", &format!("perl -e '{join}' & wait")));
        scratch.wait_for_pid(&group.to_string());
        executor.delete("a");
        executor.wait_until_empty();
        assert!(is_running(group));
    }
    unrelated.kill().unwrap();
    unrelated.wait().unwrap();
}
