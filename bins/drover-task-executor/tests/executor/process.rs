//! Tests of a task's arguments and environment, and of how the executor handles signals and child
//! processes. The executor is the HTTP server that runs commands, called tasks, in a sandbox's pod.
//! Each task runs under a wrapper, a shell that writes its exit code to the file `exit`.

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
    executor.create(&json!({"name": TEXT, "process": process}));
    let output = format!("data/{TEXT}/stdout.log");
    wait_for("the exit code", || {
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
    executor.create(&json!({"name": "a", "process": process}));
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
        executor.create(&shell_task(name, script));
        executor.assert_ends(name, code, reason);
    }
}

#[test]
fn an_exit_is_recorded_without_a_request_and_the_executor_then_idles() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    executor.create(&shell_task(
        "a",
        &format!("sleep 600 & echo $! >child; {WAIT_UNTIL_UNBLOCKED}"),
    ));
    scratch.unblock();
    wait_for("the outcome", || {
        scratch
            .read("data/a/task.json")
            .contains("Succeeded")
            .then_some(())
    });
    // The sizes of the logs are checked for as long as a process can write to them.
    kill(scratch.wait_for_pid("child"), Signal::KILL);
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
    wait_for("a second without a wake-up", || {
        let before = activity();
        thread::sleep(Duration::from_secs(1));
        (activity() == before).then_some(())
    });
}

#[test]
fn as_pid_1_the_executor_reaps_orphans_and_obeys_signals() {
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
        assert!(executor.task_names().is_empty());
        let script = "sh -c 'sleep 600 & echo $! >orphan'; read pid <orphan; kill $pid; \
                      while [ -e /proc/$pid ]; do sleep 0.02; done; echo reaped; sleep 600";
        executor.create(&shell_task("a", script));
        wait_for("the orphan to be reaped", || {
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
        assert!(executor.wait_for_exit().success());
    }
}

#[test]
fn a_task_whose_wrapper_dies_is_stopped_before_another_starts() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    let script =
        format!("sleep 600 & trap 'echo $! >asked' TERM; echo $$ >task; {WAIT_UNTIL_UNBLOCKED}");
    executor.create(&shell_task("a", &script));
    let task = scratch.wait_for_pid("task");
    kill(scratch.read("data/a/pid").parse().unwrap(), Signal::KILL);
    wait_for_exit(scratch.wait_for_pid("asked"));
    assert_error(
        executor.post("/tasks", &shell_task("b", "true")),
        500,
        "still running",
    );
    drop(executor);

    let executor = scratch.start();
    scratch.unblock();
    executor.assert_ends("a", 137, "ProcessCrashed");
    assert!(!is_running(task));
}

#[test]
fn the_wrapper_survives_signals_to_the_group() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    for signal in [
        "ALRM", "PIPE", "ABRT", "SEGV", "XCPU", "VTALRM", "IO", "SYS", "TSTP", "35", "64",
    ] {
        executor.create(&shell_task(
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
    executor.create(&shell_task(
        "a",
        "echo 0 >data/a/exit; kill -9 $PPID; exit 1",
    ));
    executor.assert_ends("a", 137, "ProcessCrashed");
    executor.create(&shell_task("steps", ": >data/steps/steps; exit 3"));
    executor.assert_ends("steps", 3, "Failed");

    executor.create(&shell_task(
        "b",
        &format!("mkfifo data/b/steps; echo 0 >data/b/exit; echo $$ >task; {WAIT_UNTIL_UNBLOCKED}; exit 1"),
    ));
    scratch.wait_for_pid("task");
    assert!(executor.status("b")["running"].is_object());
    // A restarted executor can get the exit code only from the `exit` file, and does not read that
    // file while the wrapper runs.
    drop(executor);
    let executor = scratch.start();
    assert!(executor.status("b")["running"].is_object());
    scratch.unblock();
    executor.assert_ends("b", 1, "Failed");
}
