//! Tests of how a restarted executor adopts the tasks of the previous one. The executor is the HTTP
//! server that runs commands, called tasks, in a sandbox's pod. It stores a record of each task in
//! `task.json`, and runs the task under a wrapper, a shell that writes the exit code to the file
//! `exit`.

use std::{
    fs,
    os::unix::process::CommandExt,
    time::{Duration, UNIX_EPOCH},
};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};

use crate::{harness::*, stopping::with_timeout};

fn edit_record(scratch: &Scratch, name: &str, edit: impl FnOnce(&mut Value)) {
    let file = format!("data/{name}/task.json");
    let mut record = serde_json::from_str(&scratch.read(&file)).unwrap();
    edit(&mut record);
    fs::write(scratch.path(&file), record.to_string()).unwrap();
}

fn wrapper_pid(scratch: &Scratch, name: &str) -> i32 {
    scratch.read(&format!("data/{name}/pid")).parse().unwrap()
}

#[test]
fn a_running_task_is_adopted() {
    let scratch = Scratch::new();
    let mut executor = scratch.start();
    assert_eq!(
        executor
            .post("/setTasks", &json!([{"name": "unstarted"}]))
            .0,
        500
    );
    executor.create(&shell_task(
        "a",
        &format!("echo ran; sleep 600 & echo $! >child; {WAIT_UNTIL_UNBLOCKED}; exit 3"),
    ));
    let before = executor.get("/getTasks");
    kill(executor.pid(), Signal::TERM);
    assert!(executor.wait_for_exit().success());

    let executor = scratch.start();
    assert_eq!(executor.get("/getTasks"), before);
    scratch.unblock();
    let ended = executor.assert_ends("a", 3, "Failed");
    drop(executor);

    let executor = scratch.start();
    assert_eq!(executor.wait_for_outcome("a"), ended);
    assert_eq!(scratch.read("data/a/stdout.log"), "ran\n");
    assert!(is_running(scratch.wait_for_pid("child")));
    executor.delete("a");
    wait_for_exit(scratch.wait_for_pid("child"));
}

#[test]
fn an_outcome_reached_with_no_executor_is_reported() {
    let scratch = Scratch::new();
    scratch
        .start()
        .create(&shell_task("a", &format!("{WAIT_UNTIL_UNBLOCKED}; exit 3")));
    scratch.unblock();
    wait_for_exit(wrapper_pid(&scratch, "a"));
    scratch.start().assert_ends("a", 3, "Failed");
}

#[test]
fn a_task_that_vanished_with_the_executor_is_forgotten() {
    let scratch = Scratch::new();
    scratch
        .start()
        .create(&shell_task("a", "echo $$ >task; exec sleep 600"));
    let (wrapper, task) = (wrapper_pid(&scratch, "a"), scratch.wait_for_pid("task"));
    kill_process_group(Pid::from_raw(wrapper).unwrap(), Signal::KILL).unwrap();
    [wrapper, task].into_iter().for_each(wait_for_exit);
    assert!(scratch.start().task_names().is_empty());
    assert!(!scratch.path("data/a").exists());
}

#[test]
fn a_timeout_counts_from_the_stored_start() {
    let scratch = Scratch::new();
    scratch.start().create(&with_timeout(
        shell_task("a", "echo $$ >task; exec sleep 600"),
        3600,
    ));
    let task = scratch.wait_for_pid("task");
    edit_record(&scratch, "a", |record| {
        let seconds = &mut record["started"]["secs_since_epoch"];
        *seconds = json!(seconds.as_u64().unwrap() - 3599);
    });
    let executor = scratch.start();
    wait_for_exit(task);
    executor.assert_ends("a", 137, "TaskTimeout");
    drop(executor);
    scratch.start().assert_ends("a", 137, "TaskTimeout");
}

#[test]
fn a_corrupt_record_affects_only_its_task() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    for name in ["bad", "good"] {
        executor.create(&shell_task(name, "exit 3"));
        executor.wait_for_outcome(name);
    }
    drop(executor);
    fs::write(scratch.path("data/bad/task.json"), "{\"proc").unwrap();
    let executor = scratch.start();
    assert_eq!(executor.task_names(), ["good"]);
    executor.create(&shell_task("bad", WAIT_UNTIL_UNBLOCKED));
    assert!(
        executor.status("bad")["running"].is_object(),
        "the new task must not get the old task's exit code"
    );
}

#[test]
fn an_unrelated_process_with_the_stored_pid_is_never_signalled() {
    // The first case is the control: it shows that a process that matches the record is signalled.
    for (differing, leaderless) in [
        (None, false),
        (Some("leaderStarted"), false),
        (Some("pidSpace"), false),
        (Some("session"), true),
    ] {
        let scratch = Scratch::new();
        let script = format!("sleep 600 & echo $! >unrelated; {WAIT_UNTIL_UNBLOCKED}");
        let mut leader = scratch
            .command("sh", &["-c", &script])
            .process_group(0)
            .spawn()
            .unwrap();
        let (id, unrelated) = (
            i32::try_from(leader.id()).unwrap(),
            scratch.wait_for_pid("unrelated"),
        );
        let started: u64 = stat(id, 22).unwrap().parse().unwrap();
        if leaderless {
            scratch.unblock();
            leader.wait().unwrap();
        }
        scratch.start().create(&shell_task("a", "sleep 600"));
        edit_record(&scratch, "a", |record| {
            let group = &mut record["group"];
            (group["id"], group["leaderStarted"]) = (json!(id), json!(started));
            if let Some(field) = differing {
                group[field] = group[field]
                    .as_u64()
                    .map_or(json!("another boot"), |number| json!(number + 1));
            }
        });

        let executor = scratch.start();
        let adopted = !executor.task_names().is_empty();
        executor.delete("a");
        executor.wait_until_empty();
        assert_eq!(
            (adopted, is_running(unrelated)),
            (differing.is_none(), differing.is_some()),
            "{differing:?}"
        );
        let _ = leader.kill();
        leader.wait().unwrap();
    }
}

#[test]
fn an_exit_with_no_executor_is_a_timeout_only_after_the_deadline() {
    for (took, code, reason) in [(3500, 0, "Succeeded"), (3700, 137, "TaskTimeout")] {
        let scratch = Scratch::new();
        scratch.start().create(&with_timeout(
            shell_task(
                "a",
                &format!("sleep 600 & echo $! >child; {WAIT_UNTIL_UNBLOCKED}"),
            ),
            3600,
        ));
        scratch.unblock();
        wait_for_exit(wrapper_pid(&scratch, "a"));
        // In both cases, the deadline has passed when the next executor starts.
        let started = UNIX_EPOCH + Duration::from_secs(1_000_000_000);
        edit_record(&scratch, "a", |record| record["started"] = json!(started));
        let exit = fs::File::open(scratch.path("data/a/exit")).unwrap();
        exit.set_modified(started + Duration::from_secs(took))
            .unwrap();

        let ended = scratch.start().assert_ends("a", code, reason);
        assert!(
            ended["finishedAt"].as_str().unwrap().starts_with("2001-"),
            "{ended}"
        );
        assert_eq!(is_running(scratch.wait_for_pid("child")), code == 0);
    }
}
