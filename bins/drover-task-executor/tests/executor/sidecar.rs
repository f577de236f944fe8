//! Tests of sidecar mode, in which the executor runs its commands, called tasks, in another
//! container of its pod. That main container is simulated with `unshare`. The executor finds the
//! container by looking for a process with the environment variable `SANDBOX_MAIN_CONTAINER`.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

/// The script of the main container. The files in `inside` are visible only in that container. The
/// container's PID 1 never reaps children, so orphans stay zombies. `LD_EXAMPLE` stands for the
/// dynamic linker's variables, which the executor passes on separately.
const MAIN_SCRIPT: &str = r#"set -e
mount -t tmpfs none inside
mkdir inside/bin inside/work
printf '#!/bin/sh\nprintf "%%s|" "$1" "${PWD##*/}" "$FROM" "$OWN" "$LD_EXAMPLE"; echo; for l in $LINKS; do readlink $l; done' >inside/bin/tool
chmod +x inside/bin/tool
: >inside/bin/plain
exec env "SANDBOX_MAIN_CONTAINER=$SCRATCH" "PATH=$SCRATCH/inside/bin:$PATH" FROM=main LD_EXAMPLE=ld sleep 600"#;

const NAMESPACES: [&str; 5] = ["mnt", "uts", "ipc", "net", "pid"];

/// Returns a command that runs `args`. If `busybox` is given, the command sees it as /bin/sh.
fn command(scratch: &Scratch, busybox: Option<&PathBuf>, args: &[&str]) -> Command {
    let Some(busybox) = busybox else {
        return scratch.command(args[0], &args[1..]);
    };
    let script = r#"mount --bind "$0" /bin/sh && PATH=$SCRATCH/tools:$PATH exec "$@""#;
    let mut command = scratch.command(
        "unshare",
        &["-m", "sh", "-c", script, busybox.to_str().unwrap()],
    );
    command.args(args);
    command
}

fn start_main(scratch: &Scratch, busybox: Option<&PathBuf>) -> (Child, i32) {
    fs::create_dir(scratch.path("inside")).unwrap();
    let mut unshare = command(
        scratch,
        busybox,
        &["unshare", "-muinpf", "/bin/sh", "-c", MAIN_SCRIPT],
    );
    // `unshare` prints an error when its child is killed.
    let unshare = unshare.stderr(Stdio::null()).spawn().unwrap();
    let is_main = |pid: &i32| {
        fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line == b"sleep\x00600\0")
    };
    (
        unshare,
        wait_for("the main container", || {
            scratch.processes().into_iter().find(is_main)
        }),
    )
}

/// Starts an executor in sidecar mode. The executor and its parent shell have
/// `SANDBOX_MAIN_CONTAINER` too, and must not be mistaken for the main container.
fn start_sidecar(scratch: &Scratch, busybox: Option<&PathBuf>) -> Executor {
    let script = r#"export SANDBOX_MAIN_CONTAINER=$SCRATCH
                    exec sh -c '"$@" -enable-sidecar-mode -main-container-name "$SCRATCH"; :' sh "$@""#;
    let mut command = command(scratch, busybox, &["sh", "-c", script, "sh", EXECUTOR]);
    scratch.start_with(command.args(FLAGS).env("OWN", "sidecar"))
}

fn assert_tasks_run_in_the_main_container(busybox: Option<&PathBuf>) {
    let scratch = Scratch::new();
    if let Some(busybox) = busybox {
        fs::create_dir(scratch.path("tools")).unwrap();
        symlink(busybox, scratch.path("tools/nsenter")).unwrap();
    }
    let executor = start_sidecar(&scratch, busybox);
    assert_error(
        executor.post("/tasks", &shell_task("early", "true")),
        500,
        "no process has SANDBOX_MAIN_CONTAINER",
    );
    let (mut unshare, main) = start_main(&scratch, busybox);

    let links = NAMESPACES
        .map(|kind| format!("/proc/self/ns/{kind}"))
        .join(" ");
    let env = json!([{"name": "LINKS", "value": links}]);
    let process = json!({"command": ["tool", "'$(a) b"], "workingDir": scratch.path("inside/work"), "env": env});
    executor.create(&json!({"name": "a", "process": process}));
    executor.assert_ends("a", 0, "Succeeded");
    let main_namespaces = NAMESPACES.map(|kind| {
        fs::read_link(format!("/proc/{main}/ns/{kind}"))
            .unwrap()
            .display()
            .to_string()
    });
    assert_eq!(
        scratch.read("data/a/stdout.log"),
        format!("'$(a) b|work|main||ld|\n{}\n", main_namespaces.join("\n"))
    );

    for (name, process, code, reason, message) in [
        (
            "b",
            json!({"command": ["true"], "workingDir": "-gone"}),
            126,
            "StartError",
            "workingDir \"-gone\"",
        ),
        (
            "c",
            json!({"command": ["no-such-program"]}),
            127,
            "StartError",
            "not found",
        ),
        (
            "d",
            json!({"command": ["inside/bin/plain"]}),
            126,
            "StartError",
            "not executable",
        ),
        (
            "e",
            json!({"command": ["sh", "-c", "exit 127"]}),
            127,
            "Failed",
            "exited with code 127",
        ),
    ] {
        executor.create(&json!({"name": name, "process": process}));
        let ended = executor.assert_ends(name, code, reason);
        assert!(
            ended["message"].as_str().unwrap().contains(message),
            "{ended}"
        );
    }

    // The main container still has the machine's /proc, so `/proc/self/stat` gives the child its
    // PID as this test sees it.
    executor.create(&shell_task(
        "f",
        "sh -c 'read pid rest </proc/self/stat; echo $pid >child; exec sleep 601' &",
    ));
    executor.assert_ends("f", 0, "Succeeded");
    let child = scratch.wait_for_pid("child");
    assert!(is_running(child));
    assert_eq!(executor.post("/setTasks", &json!([])).0, 200);
    executor.wait_until_empty();
    assert_eq!(stat(child, 3).as_deref(), Some("Z"));
    assert!(is_running(main));
    kill(main, Signal::KILL);
    unshare.wait().unwrap();
}

#[test]
fn tasks_run_in_the_main_container_with_the_machines_sh_and_nsenter() {
    if can_unshare() {
        assert_tasks_run_in_the_main_container(None);
    }
}

#[test]
fn tasks_run_in_the_main_container_with_busybox() {
    // The cluster tests unpack a busybox into Drover's cache directory.
    let cache = env::var_os("DROVER_HOME")
        .map(PathBuf::from)
        .or(env::home_dir().map(|home| home.join(".cache/drover")));
    let path = env::var_os("PATH").unwrap_or_default();
    let directories = cache
        .map(|cache| cache.join("tools/node/bin"))
        .into_iter()
        .chain(env::split_paths(&path));
    match directories
        .map(|directory| directory.join("busybox"))
        .find(|file| file.exists())
    {
        Some(busybox) => {
            if can_unshare() {
                assert_tasks_run_in_the_main_container(Some(&busybox));
            }
        }
        None => {
            assert!(env::var_os("CI").is_none(), "CI must have busybox");
            eprintln!("skipped: busybox is not installed");
        }
    }
}

#[test]
fn a_task_is_not_mistaken_for_the_main_process() {
    if !can_unshare() {
        return;
    }
    let scratch = Scratch::new();
    // The main process is in the machine's PID namespace, as with `shareProcessNamespace`, so tasks
    // outlive it.
    let script = "SANDBOX_MAIN_CONTAINER=$SCRATCH exec sh -c 'echo $$ >main; read line'";
    let mut main = scratch.command("unshare", &["-m", "sh", "-c", script]);
    let mut main = main.stdin(Stdio::piped()).spawn().unwrap();
    scratch.wait_for_pid("main");
    let executor = start_sidecar(&scratch, None);
    let in_background = |file| format!("sh -c 'echo $$ >{file}; sleep 600' &");
    executor.create(&shell_task(
        "a",
        &format!(
            "setsid {} env -u DROVER_TASK {}",
            in_background("new-session"),
            in_background("without-variable")
        ),
    ));
    executor.assert_ends("a", 0, "Succeeded");
    assert!(
        is_running(scratch.wait_for_pid("new-session"))
            && is_running(scratch.wait_for_pid("without-variable"))
    );
    main.wait().unwrap();
    assert_error(
        executor.post("/tasks", &shell_task("b", "true")),
        500,
        "no process has",
    );
}

#[test]
fn a_failure_of_nsenter_is_a_start_error() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("tools")).unwrap();
    let mut main = scratch.command("sh", &["-c", "echo $$ >main; read line"]);
    main.env("SANDBOX_MAIN_CONTAINER", scratch.path(""))
        .stdin(Stdio::piped());
    let mut main = main.spawn().unwrap();
    scratch.wait_for_pid("main");
    let mut sidecar = scratch.command(EXECUTOR, &FLAGS);
    sidecar
        .arg("-enable-sidecar-mode")
        .env("MAIN_CONTAINER_NAME", scratch.path(""))
        .env("PATH", "tools");
    let executor = scratch.start_with(&mut sidecar);
    assert_error(
        executor.post("/tasks", &shell_task("a", "true")),
        500,
        "\"nsenter\" was not found",
    );

    symlink("/bin/false", scratch.path("tools/nsenter")).unwrap();
    executor.create(&shell_task("a", "true"));
    assert!(
        executor.assert_ends("a", 126, "StartError")["message"]
            .as_str()
            .unwrap()
            .contains("nsenter")
    );
    main.wait().unwrap();
}

#[test]
fn a_task_that_comes_before_the_main_process_can_be_sent_again() {
    let scratch = Scratch::new();
    let executor = start_sidecar(&scratch, None);
    let tasks = json!([shell_task("a", "true")]);
    assert_error(executor.post("/setTasks", &tasks), 500, "no process has");
    assert!(executor.task_names().is_empty() && !scratch.path("data/a").exists());
    if can_unshare() {
        let (mut unshare, main) = start_main(&scratch, None);
        assert_eq!(executor.post("/setTasks", &tasks).0, 200);
        executor.assert_ends("a", 0, "Succeeded");
        kill(main, Signal::KILL);
        unshare.wait().unwrap();
    }
}

#[test]
fn a_signal_to_the_group_does_not_end_nsenter() {
    if !can_unshare() {
        return;
    }
    let scratch = Scratch::new();
    // The main process is in the machine's PID namespace, as with `shareProcessNamespace`.
    let script = "SANDBOX_MAIN_CONTAINER=$SCRATCH exec sh -c 'echo $$ >main; read line'";
    let mut main = scratch.command("unshare", &["-m", "sh", "-c", script]);
    let mut main = main.stdin(Stdio::piped()).spawn().unwrap();
    scratch.wait_for_pid("main");
    let executor = start_sidecar(&scratch, None);
    for signal in ["TERM", "ALRM"] {
        executor.create(&shell_task(
            signal,
            &format!("trap '' {signal}; kill -{signal} 0"),
        ));
        executor.assert_ends(signal, 0, "Succeeded");
    }
    main.wait().unwrap();
}
