//! Tests that run the binary without a cluster.
#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod arguments;
mod health;
mod proxy;
mod scripted;

use std::{
    io::Write,
    process::{Command, Stdio},
};

const PROGRAM: &str = env!("CARGO_BIN_EXE_kubectl-drover");

#[derive(Debug)]
struct Run {
    code: Option<i32>,
    out: String,
    err: String,
}

/// Returns a command whose environment points at no cluster.
fn command(program: &str, args: &[&str]) -> Command {
    let mut command = Command::new(program);
    command
        .args(args)
        .env_clear()
        .env("KUBECONFIG", "/nonexistent");
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

fn finish(command: &mut Command, input: &[u8]) -> Run {
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Run {
        code: output.status.code(),
        out: text(output.stdout),
        err: text(output.stderr),
    }
}

fn drover(args: &[&str], input: impl AsRef<[u8]>) -> Run {
    finish(&mut command(PROGRAM, args), input.as_ref())
}
