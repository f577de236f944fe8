//! The benchmark is a separate program, so that it and the simulated node are release builds too.

use clap::Parser;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    drover_cluster::clean_up_on_signal()?;
    drover_bench::cli::Cli::parse().run().await
}
