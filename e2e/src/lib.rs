//! The harness that runs Drover's binaries against a cluster, for the tests, the benchmark and the
//! demo. A test starts from a [`TestEnv`].
//!
//! Objects are plain JSON here, so that a test checks the wire format and not Drover's own types.

pub mod admission;
pub mod audit;
pub mod binaries;
pub mod charts;
pub mod collasets;
pub mod faults;
pub mod fixtures;
pub mod images;
pub mod kinds;
pub mod manifests;
mod objects;
pub mod opensandbox;
pub mod pages;
mod process;
pub mod registry;
pub mod sandboxes;
pub mod strict;
pub mod suite;
mod test_env;
pub mod upgrade;

use std::{path::Path, process::Stdio, time::Duration};

use anyhow::{Context, Result, bail, ensure};
pub use binaries::Binary;
pub use objects::{History, Json, Objects};
pub use process::{Process, Reconciles, memory_mib};
pub use test_env::TestEnv;

/// The timeout of every wait. Only a failing test gets near it.
pub const TIMEOUT: Duration = Duration::from_secs(120);

/// The repository's root.
pub fn root() -> &'static Path {
    let e2e = Path::new(env!("CARGO_MANIFEST_DIR"));
    e2e.parent().unwrap_or(e2e)
}

/// Runs `command`, and returns its standard output. If it fails, the error has its standard error.
pub async fn output_of(mut command: tokio::process::Command) -> Result<String> {
    let program = command.as_std().get_program().display().to_string();
    let args: Vec<_> = command
        .as_std()
        .get_args()
        .map(|arg| arg.to_string_lossy())
        .collect();
    let line = format!("{program} {}", args.join(" "));
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let output = output
        .await
        .with_context(|| format!("cannot run {program}"))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{line}` failed: {stderr}");
    Ok(String::from_utf8(output.stdout)?)
}

/// Calls `check` until it returns a value. This is for state that cannot be watched, such as a log
/// or a metric. The error of a timeout quotes `description`.
pub async fn poll<T, F: Future<Output = Result<Option<T>>>>(
    description: &str,
    mut check: impl FnMut() -> F,
) -> Result<T> {
    let deadline = tokio::time::Instant::now() + TIMEOUT;
    while tokio::time::Instant::now() < deadline {
        if let Some(value) = check().await? {
            return Ok(value);
        }
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
    bail!("gave up waiting for {description}")
}
