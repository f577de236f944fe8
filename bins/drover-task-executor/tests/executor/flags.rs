//! Tests of the executor's static linking, flags and environment variables. The executor is the
//! HTTP server that runs commands, called tasks, in a sandbox's pod.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener},
    os::unix::{fs::PermissionsExt, process::CommandExt},
};

use crate::harness::*;

#[test]
fn the_executor_is_static() {
    const PT_INTERP: usize = 3;
    let elf = fs::read(EXECUTOR).unwrap();
    assert_eq!(
        elf[..6],
        *b"\x7fELF\x02\x01",
        "not a 64-bit little-endian program"
    );
    let number = |at: usize, size| {
        elf[at..][..size]
            .iter()
            .rfold(0, |sum, byte| sum << 8 | usize::from(*byte))
    };
    // These offsets are those of `e_phoff`, `e_phentsize` and `e_phnum` in the ELF header.
    let (table, size, count) = (number(32, 8), number(54, 2), number(56, 2));
    let kinds: Vec<_> = (0..count)
        .map(|header| number(table + header * size, 4))
        .collect();
    assert!(
        !kinds.is_empty() && !kinds.contains(&PT_INTERP),
        "the executor must not need a dynamic loader"
    );
}

#[test]
fn flags_are_parsed_as_in_go_and_override_variables() {
    let scratch = Scratch::new();
    let args = "-listen-addr 127.64.1.2:0 --data-dir first -data-dir -dashed -enable-sidecar-mode=F \
                -cri-socket /none -log-dir=logs --log-max-size 1 -log-max-backups=2 -log-max-age -1";
    let mut command = scratch.command(EXECUTOR, &args.split(' ').collect::<Vec<_>>());
    command.envs([
        ("LISTEN_ADDR", "127.0.0.1:0"),
        ("DATA_DIR", "unused"),
        ("ENABLE_SIDECAR_MODE", "true"),
    ]);
    let executor = scratch.start_with(&mut command);
    assert_eq!(executor.address.ip(), Ipv4Addr::new(127, 64, 1, 2));
    executor.create(&shell_task("a", "true"));
    assert!(scratch.path("-dashed/a/task.json").exists());
    assert!(
        ["first", "unused", "logs"]
            .iter()
            .all(|directory| !scratch.path(directory).exists())
    );
}

#[test]
fn environment_variables_can_replace_flags() {
    let scratch = Scratch::new();
    let start = |sidecar, container| {
        let mut command = scratch.command(EXECUTOR, &[]);
        command.envs([
            ("LISTEN_ADDR", "localhost:0"),
            ("DATA_DIR", "there"),
            ("CRI_SOCKET", "/none"),
        ]);
        scratch.start_with(command.envs([
            ("ENABLE_SIDECAR_MODE", sidecar),
            ("MAIN_CONTAINER_NAME", container),
        ]))
    };
    assert_error(
        start("true", "absent").post("/tasks", &shell_task("a", "true")),
        500,
        "CONTAINER=absent",
    );
    for (name, off) in [("a", ""), ("b", "yes")] {
        let executor = start(off, "absent");
        executor.create(&shell_task(name, "true"));
        executor.assert_ends(name, 0, "Succeeded");
        assert!(scratch.path("there").join(name).exists());
    }
}

#[test]
fn a_wildcard_address_serves_ipv4_and_ipv6() {
    let mut loopbacks = vec![IpAddr::from(Ipv4Addr::LOCALHOST)];
    loopbacks.extend(
        TcpListener::bind("[::1]:0")
            .ok()
            .map(|_| IpAddr::from(Ipv6Addr::LOCALHOST)),
    );
    let scratch = Scratch::new();
    for flag in ["-listen-addr=:0", "--listen-addr=0.0.0.0:0"] {
        let mut executor =
            scratch.start_with(&mut scratch.command(EXECUTOR, &[flag, "-data-dir=data"]));
        for loopback in &loopbacks {
            executor.address.set_ip(*loopback);
            assert_eq!(executor.get("/health").0, 200);
        }
    }
}

#[test]
fn bad_flags_exit_with_a_message() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    let taken = format!("-listen-addr={}", executor.address);
    for (flag, code, message) in [
        ("-help", 0, "with no effect"),
        ("-unknown", 2, "unknown"),
        ("-listen-addr=some-name:1", 2, "expected an IP address"),
        ("-enable-sidecar-mode=maybe", 2, "true or false"),
        ("-data-dir=log/below", 1, "cannot use the data directory"),
        (&taken, 1, "cannot listen on"),
    ] {
        let output = scratch
            .command(EXECUTOR, &FLAGS)
            .arg(flag)
            .output()
            .unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(
            output.status.code() == Some(code) && text.contains(message),
            "{flag}: {text}"
        );
    }
}

#[test]
fn arguments_from_the_first_non_flag_on_are_ignored() {
    for end in ["true", "false", "-", "--", ""] {
        let scratch = Scratch::new();
        let mut command = scratch.command(EXECUTOR, &FLAGS);
        command.args([
            "-main-container-name=absent",
            "-enable-sidecar-mode",
            end,
            "-data-dir=unused",
            "-unknown",
        ]);
        let executor = scratch.start_with(&mut command);
        assert_error(
            executor.post("/tasks", &shell_task("a", "true")),
            500,
            "CONTAINER=absent",
        );
        assert!(!scratch.path("unused").exists());
        let log = scratch.read("log");
        assert!(
            log.lines()
                .any(|line| line.contains("WARN") && line.contains("-data-dir=unused")),
            "{log}"
        );
    }
}

#[test]
fn a_copy_starts_as_any_user_and_finds_its_tasks_again() {
    const USER: u32 = 1_000_650_000;
    if !can_unshare() {
        return;
    }
    let scratch = Scratch::new();
    // Copy with `cp`. If this process wrote the file, another test's fork could inherit the open
    // descriptor, and executing the file would fail with ETXTBSY.
    assert!(
        scratch
            .command("cp", &[EXECUTOR, "copy"])
            .status()
            .unwrap()
            .success()
    );
    fs::set_permissions(scratch.path(""), fs::Permissions::from_mode(0o777)).unwrap();
    let start = || {
        let mut command = scratch.command(scratch.path("copy").to_str().unwrap(), &[]);
        command
            .env("LISTEN_ADDR", "127.0.0.1:0")
            .env("TMPDIR", scratch.path(""));
        scratch.start_with(command.uid(USER).gid(0))
    };
    let executor = start();
    executor.create(&shell_task("a", "id -u"));
    executor.assert_ends("a", 0, "Succeeded");
    assert_eq!(
        scratch.read(&format!("drover-tasks-{USER}/a/stdout.log")),
        format!("{USER}\n")
    );
    drop(executor);
    start().assert_ends("a", 0, "Succeeded");
}
