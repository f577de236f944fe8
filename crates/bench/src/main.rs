//! The benchmark is a program separate from xtask, so that its clients and the simulated node are
//! built with optimizations, like the controllers.

use clap::Parser;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    drover_cluster::clean_up_on_signal()?;
    drover_bench::cli::Cli::parse().run().await
}
