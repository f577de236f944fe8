//! Tests that run the `kubectl-drover` binary without a cluster.
#![allow(
    clippy::unwrap_used,
    reason = "a panic in a helper function fails its test"
)]

mod arguments;
mod connection;
mod health;
mod mock_api_server;

use std::{
    io::Write,
    process::{Command, Stdio},
};

const PROGRAM: &str = env!("CARGO_BIN_EXE_kubectl-drover");

#[derive(Debug)]
struct Output {
    code: Option<i32>,
    stdout: String,
    stderr: String,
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

fn run_with_input(command: &mut Command, input: &[u8]) -> Output {
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Output {
        code: output.status.code(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

/// Runs the plugin with these arguments and this standard input.
fn drover(args: &[&str], input: impl AsRef<[u8]>) -> Output {
    run_with_input(&mut command(PROGRAM, args), input.as_ref())
}
