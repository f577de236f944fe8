//! The command line.
//!
//! A contender is what runs a workload: Drover, a peer (another controller of the same API), or the
//! floor (a client that sends only the minimum writes).

use std::{fs, num::NonZeroUsize, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Parser, Subcommand};
use drover_e2e::{
    Binary,
    binaries::{self, Profile},
    root,
};

use crate::{
    Contender, WORKLOADS, Workload, chart,
    results::{self, Origin},
    schedule::{self, Schedule},
    steady, table,
};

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

/// The results do not record the floor's concurrency, so all saved results must have this one.
const FLOOR_CONCURRENCY: usize = 16;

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
    /// Generate the table and the chart of docs/performance.md from docs/performance.jsonl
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
    /// For tuning: run only Drover, once, from a build that links fast
    #[arg(long, conflicts_with_all = ["peer", "save", "repeats", "floor"])]
    quick: bool,
    /// The number of pods or objects: `usual` for the workload's default, `ten` for ten times that,
    /// or a number [default: usual,ten; with --quick or --peer, usual]
    #[arg(long, value_delimiter = ',', value_parser = parse_size)]
    size: Vec<Size>,
    /// The number of runs of Drover and of the floor at the usual size [default: 3]
    #[arg(long)]
    repeats: Option<NonZeroUsize>,
    /// The concurrency of the floor, a client that sends only the minimum writes; 0 skips the floor
    #[arg(long, value_name = "N", default_value_t = FLOOR_CONCURRENCY)]
    floor: usize,
    /// Give up on a contender whose run, including its preparation, takes longer than this
    #[arg(long, value_name = "SECONDS", default_value = "900")]
    limit: u64,
    /// Save the results in this file after each run, in place of earlier results of the same contender
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Skip the runs that the --save file already has for this commit and this processor
    #[arg(long, requires = "save")]
    resume: bool,
}

#[derive(Clone, Copy)]
enum Size {
    TimesUsual(usize),
    Exactly(usize),
}

fn parse_size(text: &str) -> Result<Size> {
    Ok(match text {
        "usual" => Size::TimesUsual(1),
        "ten" => Size::TimesUsual(10),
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
        let profile = if self.run.quick {
            Profile::Bench
        } else {
            Profile::Release
        };
        let build = || binaries::build_only(profile, &Binary::ALL.map(Binary::name));
        let binaries = || self.binaries.clone().map_or_else(build, Ok);
        match self.command {
            Some(Command::Idle) => steady::idle(&binaries()?).await,
            Some(Command::Churn { minutes }) => {
                steady::churn(&binaries()?, minutes * Duration::from_secs(60)).await
            }
            Some(Command::Report) => generate_report(),
            None => {
                let (workloads, peers) = self.run.choose()?;
                let is_release = !self.run.quick && self.binaries.is_none();
                let origin = Origin {
                    machine: schedule::machine()?,
                    commit: schedule::commit()
                        .filter(|_| is_release)
                        .unwrap_or_default(),
                };
                ensure!(
                    !self.run.resume || !origin.commit.is_empty(),
                    "--resume needs a release build of committed code, or it could mix builds"
                );
                self.run
                    .measure(&workloads, &peers, binaries()?, origin)
                    .await
            }
        }
    }
}

impl Run {
    /// Returns the workloads and the peers that the arguments select.
    fn choose(&self) -> Result<(Vec<&'static Workload>, Vec<Contender>)> {
        ensure!(
            self.save.is_none() || [0, FLOOR_CONCURRENCY].contains(&self.floor),
            "--save needs --floor {FLOOR_CONCURRENCY} or 0, so that saved results can be compared"
        );
        let mut workloads: Vec<&Workload> = WORKLOADS.iter().collect();
        if let Some(unknown) = self
            .workloads
            .iter()
            .find(|it| workloads.iter().all(|w| !w.name.starts_with(*it)))
        {
            bail!(
                "no workload starts with {unknown:?}; there are {}",
                WORKLOADS.each_ref().map(|it| it.name).join(", ")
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
        origin: Origin,
    ) -> Result<()> {
        // Saving no results reveals an unwritable file now, instead of after the first run.
        self.save
            .iter()
            .try_for_each(|file| results::save(file, &[]))?;
        let earlier = self.save.as_deref().map(results::load).transpose()?;
        let schedule = Schedule {
            binaries: &binaries,
            origin,
            repeats: if self.quick {
                1
            } else {
                self.repeats.map_or(schedule::REPEATS, usize::from)
            },
            limit: Duration::from_secs(self.limit),
            file: self.save.as_deref(),
            earlier: earlier.unwrap_or_default(),
            resume: self.resume,
        };
        let mut all = Vec::new();
        for workload in workloads {
            let mut contenders = vec![Contender::Drover];
            if !self.quick {
                contenders.extend(peers.iter().cloned().chain(workload.built_in()));
                contenders.extend((self.floor > 0).then_some(Contender::Floor(self.floor)));
            }
            for size in self.sizes() {
                let size = match *size {
                    Size::TimesUsual(factor) => factor * workload.size,
                    Size::Exactly(size) => size,
                };
                all.extend(schedule.run(workload, size, &contenders).await?);
            }
        }
        print!("{}", table::render(&all));
        Ok(())
    }

    fn sizes(&self) -> &[Size] {
        match &*self.size {
            [] if self.quick || !self.peer.is_empty() => &[Size::TimesUsual(1)],
            [] => &[Size::TimesUsual(1), Size::TimesUsual(10)],
            chosen => chosen,
        }
    }
}

fn generate_report() -> Result<()> {
    const START: &str = "<!-- table -->\n";
    const END: &str = "<!-- end -->";
    let [data, page, chart] =
        ["jsonl", "md", "svg"].map(|it| root().join("docs/performance").with_extension(it));
    let results = results::load(&data)?;
    let Origin { machine, commit } = results::common_origin(&results)?;
    schedule::ensure_complete(&results)?;
    let text =
        fs::read_to_string(&page).with_context(|| format!("cannot read {}", page.display()))?;
    let parts = text
        .split_once(START)
        .and_then(|(head, rest)| Some((head, rest.split_once(END)?.1)));
    let (head, tail) =
        parts.with_context(|| format!("{} lacks {START:?} or {END:?}", page.display()))?;
    let table = table::render(&results);
    fs::write(
        &page,
        format!(
            "{head}{START}{table}\nAll figures are of commit `{commit}`, on {machine}.\n{END}{tail}"
        ),
    )?;
    Ok(fs::write(chart, chart::render(&results))?)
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
            3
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
            (&["--resume"], "--save"),
            (&["--save=a", "--floor=1"], "needs --floor 16"),
        ] {
            assert!(
                choose(args).unwrap_err().to_string().contains(cause),
                "{args:?}"
            );
        }
    }
}
