//! The command line.
//!
//! A contender is what runs a workload: Drover, a peer (another controller of the same API), or the
//! floor (a client that sends only the minimum writes).

use std::{fs, num::NonZeroUsize, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Parser, Subcommand};
use drover_e2e::{binaries, root};

use crate::{Contender, WORKLOADS, Workload, report, results, schedule::Schedule, steady, targets};

/// Benchmarks release builds against a real API server, with a simulated node.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench", args_conflicts_with_subcommands = true)]
pub struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    run: Run,
    /// The directory with Drover's binaries [default: they are built]
    #[arg(long, global = true, value_name = "DIRECTORY")]
    binaries: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Measure the memory and requests of idle controllers
    Idle,
    /// Check that memory and metric series stay flat while objects are created and deleted
    Churn {
        /// The duration of the check
        #[arg(long, default_value = "30")]
        minutes: u32,
    },
    /// Generate the tables and the chart of docs/performance.md from docs/performance.jsonl
    Report,
}

#[derive(Args)]
struct Run {
    /// Names of workloads, or prefixes such as `sandbox` [default: all]
    workloads: Vec<String>,
    /// Another controller of the same API. It runs in a shell, with KUBECONFIG set
    #[arg(long, value_name = "NAME=COMMAND", value_parser = parse_name_and_command)]
    peer: Vec<(String, String)>,
    /// A command that prepares each new cluster for the peer NAME. It gets an administrator's
    /// KUBECONFIG, and KUBECTL and BENCH_NAMESPACE
    #[arg(long, value_name = "NAME=COMMAND", value_parser = parse_name_and_command)]
    before: Vec<(String, String)>,
    /// The number of pods or objects: `usual` for the workload's default, `ten` for ten times that,
    /// or a number
    #[arg(long, default_value = "usual,ten", value_delimiter = ',', value_parser = parse_size)]
    size: Vec<Size>,
    /// The number of runs for each contender
    #[arg(long, default_value_t = results::REPEATS)]
    repeats: NonZeroUsize,
    /// The concurrency of the floor, a client that sends only the minimum writes; 0 skips the floor
    /// [default: the best of 4, 16 and 64 at the usual size]
    #[arg(long, value_name = "N")]
    floor: Option<usize>,
    /// Give up on a contender whose run, including its preparation, takes longer than this
    #[arg(long, value_name = "SECONDS", default_value = "900")]
    limit: u64,
    /// Save the results in this file after each round, replacing those for the same workload and
    /// size
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Run only the rounds that the --save file lacks. Pass the same --floor as in the earlier
    /// rounds
    #[arg(long, requires_all = ["save", "floor"])]
    resume: bool,
}

#[derive(Clone, Copy)]
enum Size {
    /// The size at this index of the workload's `sizes`.
    Standard(usize),
    Exactly(usize),
}

fn parse_size(text: &str) -> Result<Size> {
    Ok(match text {
        "usual" => Size::Standard(0),
        "ten" => Size::Standard(1),
        _ => Size::Exactly(text.parse().context("expected usual, ten or a number")?),
    })
}

fn parse_name_and_command(text: &str) -> Result<(String, String)> {
    let (name, command) = text.split_once('=').context("expected NAME=COMMAND")?;
    let is_plain = !name.is_empty()
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    ensure!(
        is_plain,
        "NAME takes letters, digits, dashes, underscores and dots"
    );
    Ok((name.to_owned(), command.to_owned()))
}

impl Cli {
    /// Does what the command line asks.
    pub async fn run(self) -> Result<()> {
        let binaries = || {
            self.binaries
                .clone()
                .map_or_else(|| binaries::build(binaries::Profile::Release), Ok)
        };
        match self.command {
            Some(Command::Idle) => steady::idle(&binaries()?).await,
            Some(Command::Churn { minutes }) => {
                steady::churn(&binaries()?, minutes * Duration::from_secs(60)).await
            }
            Some(Command::Report) => generate_report(),
            None => {
                let (workloads, peers) = self.run.choose()?;
                self.run.measure(&workloads, &peers, binaries()?).await
            }
        }
    }
}

impl Run {
    /// Returns the workloads and the peers that the arguments select.
    fn choose(&self) -> Result<(Vec<&'static Workload>, Vec<Contender>)> {
        let mut workloads: Vec<&Workload> = const { &WORKLOADS }.iter().collect();
        if let Some(unknown) = self
            .workloads
            .iter()
            .find(|it| workloads.iter().all(|w| !w.name.starts_with(*it)))
        {
            bail!(
                "no workload starts with {unknown:?}; there are {}",
                WORKLOADS.map(|it| it.name).join(", ")
            );
        }
        let is_name = |text: &str| WORKLOADS.iter().any(|it| it.name == text);
        let selects = |text: &str, name: &str| {
            if is_name(text) {
                name == text
            } else {
                name.starts_with(text)
            }
        };
        workloads.retain(|it| {
            self.workloads.is_empty() || self.workloads.iter().any(|text| selects(text, it.name))
        });
        let is_one_api = workloads
            .windows(2)
            .all(|pair| pair[0].binary == pair[1].binary);
        ensure!(
            self.peer.is_empty() || is_one_api,
            "a peer serves one API, so name its workloads, such as `sandbox`"
        );

        let mut names = vec![Contender::DROVER, Contender::FLOOR, Contender::BUILT_IN];
        for (name, _) in &self.peer {
            ensure!(!names.contains(&&**name), "the name {name} is taken");
            names.push(name);
        }
        if let Some((name, _)) = self
            .before
            .iter()
            .find(|(name, _)| !names[3..].contains(&&**name))
        {
            bail!("--before names {name}, which is no --peer");
        }
        let peer = |(name, command): &(String, String)| Contender::Peer {
            name: name.clone(),
            command: command.clone(),
            before: self
                .before
                .iter()
                .rfind(|(of, _)| of == name)
                .map(|(_, command)| command.clone()),
        };
        Ok((workloads, self.peer.iter().map(peer).collect()))
    }

    async fn measure(
        &self,
        workloads: &[&Workload],
        peers: &[Contender],
        binaries: PathBuf,
    ) -> Result<()> {
        // Saving no results reveals an unwritable file now, instead of after hours of measuring.
        self.save
            .iter()
            .try_for_each(|file| results::save(file, &[]))?;
        let schedule = Schedule {
            binaries: &binaries,
            repeats: self.repeats.get(),
            limit: Duration::from_secs(self.limit),
            file: self.save.as_deref(),
            resumes: self.resume,
        };
        let mut all = Vec::new();
        for workload in workloads {
            let floor = match self.floor {
                Some(0) => None,
                Some(concurrency) => Some(Contender::Floor(concurrency)),
                None => Some(schedule.best_floor(workload, workload.sizes[0]).await?),
            };
            let contenders: Vec<_> = [Contender::Drover]
                .into_iter()
                .chain(peers.to_vec())
                .chain(workload.built_in())
                .chain(floor)
                .collect();
            for size in &self.size {
                let size = match *size {
                    Size::Standard(position) => workload.sizes[position],
                    Size::Exactly(size) => size,
                };
                all.extend(schedule.run(workload, size, &contenders).await?);
            }
        }
        print!("{}", report::table(&all));
        Ok(())
    }
}

fn generate_report() -> Result<()> {
    let [data, page, chart] =
        ["jsonl", "md", "svg"].map(|it| root().join("docs/performance").with_extension(it));
    let results = results::load(&data)?;
    ensure!(!results.is_empty(), "{} has no results", data.display());
    results::ensure_complete(&results)?;
    let mut text =
        fs::read_to_string(&page).with_context(|| format!("cannot read {}", page.display()))?;
    let tables = [
        ("targets", targets::table(&results)),
        ("latency", targets::latency_table(&results)),
        ("table", report::table(&results)),
    ];
    for (name, table) in tables {
        let (start, end) = (format!("<!-- {name} -->\n"), "<!-- end -->");
        let parts = text
            .split_once(&start)
            .and_then(|(head, rest)| Some((head, rest.split_once(end)?.1)));
        let (head, tail) =
            parts.with_context(|| format!("{} lacks {start:?} or {end:?}", page.display()))?;
        text = [head, &start, &table, end, tail].concat();
    }
    fs::write(&page, text)?;
    Ok(fs::write(chart, report::chart(&results))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(args: &[&str]) -> Result<usize> {
        Ok(Cli::try_parse_from(["bench"].iter().chain(args))?
            .run
            .choose()?
            .0
            .len())
    }

    #[test]
    fn a_whole_name_does_not_choose_the_longer_names_that_start_with_it() {
        assert_eq!(
            ["sandbox/burst", "sandbox/bur"].map(|text| choose(&[text]).unwrap()),
            [1, 2]
        );
    }

    #[test]
    fn invalid_arguments_are_rejected_before_the_run_starts() {
        assert_eq!(
            choose(&["collaset", "--peer=go=a --b=c", "--before=go=d"]).unwrap(),
            2
        );
        for (args, cause) in [
            (
                &["sandbox", "batches"][..],
                "no workload starts with \"batches\"",
            ),
            (&["--peer=go=a"], "one API"),
            (&["batch", "--peer=floor=a"], "is taken"),
            (
                &["batch", "--peer=go=a", "--before=og=b"],
                "og, which is no --peer",
            ),
            (&["batch", "--peer=/bin/go --b=c"], "NAME takes"),
            (&["--save=a", "--resume"], "--floor"),
        ] {
            assert!(
                choose(args).unwrap_err().to_string().contains(cause),
                "{args:?}"
            );
        }
    }
}
