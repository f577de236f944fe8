//! Runs the fault sweep, which injects each fault at each write of a controller, and then the runs
//! with random faults. Prints a table with a row for each scenario.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Result, ensure};
use clap::Args;
use drover_cluster::{Cluster, Provider};
use drover_e2e::{
    TestEnv, binaries,
    faults::{self, Fault, Summary, subjects},
    manifests,
};

#[derive(Args)]
pub(crate) struct Faults {
    /// Only the scenarios whose name contains this, such as batch or batch/random
    #[arg(
        long,
        value_name = "NAME",
        default_value = "",
        hide_default_value = true
    )]
    only: String,
    /// Only the faults whose name contains one of these, such as KillAfter or Hold,Cut
    #[arg(
        long,
        value_name = "NAME",
        default_value = "",
        hide_default_value = true
    )]
    fault: String,
    /// Only at this write, counted from 0
    #[arg(long, value_name = "N")]
    write: Option<usize>,
    /// The first seed of the random runs
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u32,
    /// How many random runs for each controller
    #[arg(long, value_name = "N", default_value_t = 16)]
    seeds: u32,
    /// The directory with Drover's binaries [default: they are built]
    #[arg(long, value_name = "DIRECTORY")]
    binaries: Option<PathBuf>,
}

impl Faults {
    pub(crate) async fn run(self) -> Result<()> {
        let build = || binaries::build(binaries::Profile::Debug);
        let binaries = self.binaries.clone().map_or_else(build, Ok)?;
        // Each row of the table gets a new cluster, because deleting a namespace for each run would
        // cost more than the run.
        let new_env = async || {
            let cluster = Cluster::start(&Provider::Simulated).await?;
            manifests::install_all_crds(&cluster.client()).await?;
            anyhow::Ok(TestEnv {
                uses_charts: false,
                cluster: Arc::new(cluster),
                namespace: "default".into(),
                binaries: binaries.clone(),
            })
        };
        let is_chosen = |(write, fault): &(usize, Fault)| {
            self.write.is_none_or(|only| only == *write)
                && self
                    .fault
                    .split(',')
                    .any(|part| fault.to_string().contains(part))
        };

        println!(
            "{:<20} {:>7} {:>6} {:>16} {:>11}",
            "Scenario", "Writes", "Runs", "Faults injected", "Violations"
        );
        let mut total = Summary::default();
        let mut report = |name: &str, summary: Summary| {
            print_row(name, &summary);
            summary
                .violations
                .iter()
                .take(3)
                .for_each(|violation| eprintln!("  {violation}"));
            total += summary;
        };
        for subject in subjects::ALL {
            for scenario in (subject.scenarios)()
                .iter()
                .filter(|scenario| scenario.name.contains(&self.only))
            {
                report(
                    &scenario.name,
                    faults::sweep(&new_env().await?, &subject, scenario, |points| {
                        points.retain(is_chosen)
                    })
                    .await,
                );
            }
            let name = format!("{}/random", subject.name);
            if name.contains(&self.only)
                && self.seeds > 0
                && self.write.is_none()
                && self.fault.is_empty()
            {
                let first = u64::from(self.seed);
                report(
                    &name,
                    faults::random(
                        &new_env().await?,
                        &subject,
                        first..first + u64::from(self.seeds),
                    )
                    .await,
                );
            }
        }
        print_row("Total", &total);
        for violation in &total.violations {
            println!(
                "{}",
                violation
                    .lines()
                    .take(2)
                    .map(str::trim)
                    .collect::<Vec<_>>()
                    .join("  # ")
            );
        }
        ensure!(
            total.violations.is_empty(),
            "{} runs failed; each line above repeats one",
            total.violations.len()
        );
        ensure!(total.runs > 0, "the flags match no run");
        Ok(())
    }
}

fn print_row(
    name: &str,
    Summary {
        writes,
        runs,
        injected,
        violations,
    }: &Summary,
) {
    println!(
        "{name:<20} {writes:>7} {runs:>6} {injected:>16} {:>11}",
        violations.len()
    );
}
