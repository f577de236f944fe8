//! Tests of a task's arguments and environment, and of how the executor handles signals and child
//! processes.

use std::{fs, net::TcpStream, os::unix::fs::symlink, thread, time::Duration};

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

#[test]
fn arguments_are_not_interpreted_by_the_shell() {
    const TEXT: &str = "'\"; touch spliced; $(touch spliced) `touch spliced` $HOME * \\\n";
    let scratch = Scratch::new();
    let executor = scratch.start();
    fs::create_dir(scratch.path(TEXT)).unwrap();
    symlink("/bin/sh", scratch.path(TEXT).join("my $sh")).unwrap();
    let script = r#"printf '%s|' "$0" "$1" "$VALUE" "$go" "${PWD##*/}" "$SCRATCH"; cat"#;
    let env = json!([{"name": "VALUE", "value": TEXT}, {"name": "go", "value": "mine"}]);
    let process = json!({"command": ["./my $sh", "-c"], "args": [script, TEXT, ""], "env": env, "workingDir": TEXT});
    executor.run(&json!({"name": TEXT, "process": process}));
    let output = format!("data/{TEXT}/stdout.log");
    until("the exit code", || {
        (scratch.read(&format!("data/{TEXT}/exit")) == "0\n").then_some(())
    });
    let root = scratch.path("x").parent().unwrap().display().to_string();
    assert_eq!(
        scratch.read(&output),
        format!("{TEXT}||{TEXT}|mine|{TEXT}|{root}|")
    );
    assert!(!scratch.path("spliced").exists() && !scratch.path(TEXT).join("spliced").exists());
}

#[test]
fn variables_that_a_shell_would_drop_reach_the_task() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    let env =
        ["log.level", "-dashed", "OPTIND", "IFS"].map(|name| json!({"name": name, "value": "a b"}));
    let process =
        json!({"command": ["printenv", "--", "log.level", "-dashed", "OPTIND", "IFS"], "env": env});
    executor.run(&json!({"name": "a", "process": process}));
    executor.assert_ends("a", 0, "Succeeded");
    assert_eq!(scratch.read("data/a/stdout.log"), "a b\n".repeat(4));
}

#[test]
fn signals_and_lost_files_still_give_an_outcome() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    for (name, script, code, reason) in [
        ("killed", "kill -KILL $$", 137, "Failed"),
        (
            "signals-its-group",
            "trap '' TERM; kill 0; exit 4",
            4,
            "Failed",
        ),
        ("kills-its-group", "kill -KILL 0", 137, "ProcessCrashed"),
        (
            "loses-its-files",
            "rm -r data/loses-its-files",
            0,
            "Succeeded",
        ),
    ] {
        executor.run(&shell(name, script));
        executor.assert_ends(name, code, reason);
    }
}

#[test]
fn an_exit_is_recorded_without_a_request_and_the_executor_then_idles() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    executor.run(&shell("a", &format!("sleep 600 & {AWAIT_GO}")));
    scratch.go();
    until("the outcome", || {
        scratch
            .read("data/a/task.json")
            .contains("Succeeded")
            .then_some(())
    });
    let activity = || {
        let status = fs::read_to_string(format!("/proc/{}/status", executor.pid())).unwrap();
        (
            status
                .split_once("voluntary_ctxt_switches")
                .unwrap()
                .1
                .to_owned(),
            stat(executor.pid(), 14),
        )
    };
    until("a second without a wake-up", || {
        let before = activity();
        thread::sleep(Duration::from_secs(1));
        (activity() == before).then_some(())
    });
}

#[test]
fn as_pid_1_it_reaps_orphans_and_obeys_signals() {
    if !can_unshare() {
        return;
    }
    let scratch = Scratch::new();
    for signal in [Signal::TERM, Signal::INT] {
        let mut executor = scratch.start_with(
            scratch
                .command("unshare", &["-pf", "--mount-proc", EXECUTOR])
                .args(FLAGS),
        );
        // The second iteration simulates a restarted container, which must run the task again.
        assert!(executor.names().is_empty());
        let script = "sh -c 'sleep 600 & echo $! >orphan'; read pid <orphan; kill $pid; \
                      while [ -e /proc/$pid ]; do sleep 0.02; done; echo reaped; sleep 600";
        executor.run(&shell("a", script));
        until("the orphan to be reaped", || {
            (scratch.read("data/a/stdout.log") == "reaped\n").then_some(())
        });

        let _idle_client = TcpStream::connect(executor.address).unwrap();
        let parent = Some(executor.pid().to_string());
        kill(
            scratch
                .processes()
                .into_iter()
                .find(|pid| stat(*pid, 4) == parent)
                .unwrap(),
            signal,
        );
        assert!(executor.exit().success());
    }
}

#[test]
fn a_task_whose_wrapper_dies_is_stopped_before_another_starts() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    let script = format!("sleep 600 & trap 'echo $! >asked' TERM; echo $$ >task; {AWAIT_GO}");
    executor.run(&shell("a", &script));
    let task = scratch.pid("task");
    kill(scratch.read("data/a/pid").parse().unwrap(), Signal::KILL);
    until_ended(scratch.pid("asked"));
    assert_error(
        executor.post("/tasks", &shell("b", "true")),
        500,
        "still running",
    );
    drop(executor);

    let executor = scratch.start();
    scratch.go();
    executor.assert_ends("a", 137, "ProcessCrashed");
    assert!(!runs(task));
}

#[test]
fn the_wrapper_survives_signals_to_the_group() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    for signal in [
        "ALRM", "PIPE", "ABRT", "SEGV", "XCPU", "VTALRM", "IO", "SYS", "TSTP", "35", "64",
    ] {
        executor.run(&shell(
            signal,
            &format!("trap '' {signal}; kill -{signal} 0"),
        ));
        executor.assert_ends(signal, 0, "Succeeded");
    }
}

#[test]
fn a_task_cannot_write_its_own_outcome() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    executor.run(&shell("a", "echo 0 >data/a/exit; kill -9 $PPID; exit 1"));
    executor.assert_ends("a", 137, "ProcessCrashed");
    executor.run(&shell("steps", ": >data/steps/steps; exit 3"));
    executor.assert_ends("steps", 3, "Failed");

    executor.run(&shell(
        "b",
        &format!("mkfifo data/b/steps; echo 0 >data/b/exit; echo $$ >task; {AWAIT_GO}; exit 1"),
    ));
    scratch.pid("task");
    assert!(executor.status("b")["running"].is_object());
    // A restarted executor has only the `exit` file, and does not read it while the wrapper runs.
    drop(executor);
    let executor = scratch.start();
    assert!(executor.status("b")["running"].is_object());
    scratch.go();
    executor.assert_ends("b", 1, "Failed");
}
