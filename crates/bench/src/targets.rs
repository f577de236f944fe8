//! Drover's medians beside its targets, as a Markdown table in which each miss is marked.

use crate::{
    Contender, WORKLOADS,
    report::{CPU, MEMORY, Measure, REQUESTS, TIME, groups, median, share},
    results::Series,
};

const OF_THE_FLOOR: f64 = 1.25;
const OF_THE_PEERS_CPU: f64 = 0.25;
const OF_THE_PEERS_MEMORY: f64 = 0.2;
/// The target for memory holds from this size on.
const MANY_PODS: usize = 10_000;
/// Their target is half the peer's requests, and the others' is no more than the peer's.
const THRIFTY: [&str; 3] = ["batch/complete", "collaset/rollout", "claimset/bind-and-roll"];
const AT_TEN_TIMES: f64 = 11.0;

pub(crate) fn table(results: &[Series]) -> String {
    let mut rows = vec![
        "| Workload | Size | Time ÷ peer's | Time ÷ floor | CPU ÷ peer's | Memory ÷ peer's | Requests ÷ peer's \
         | Time, CPU, memory ÷ those at a tenth |"
            .to_owned(),
        format!("|---|{}", "--:|".repeat(7)),
    ];
    let groups = groups(results);
    for group in &groups {
        let (workload, size) = (&*group[0].workload, group[0].size);
        if !WORKLOADS.iter().any(|it| it.name == workload && it.sizes.contains(&size)) {
            continue;
        }
        let ours = |measure| median(group, Contender::DROVER, measure);
        let ratio = |measure: Measure, other: &[&Series], contender: &str| {
            Some(ours(measure)? / median(other, contender, measure)?)
        };
        let tenth = groups.iter().find(|other| {
            (&*other[0].workload, other[0].size * 10, &other[0].machine)
                == (workload, size, &group[0].machine)
        });
        let growth = tenth.map(|tenth| {
            [TIME, CPU, MEMORY].map(|measure| cell(ratio(measure, tenth, Contender::DROVER), AT_TEN_TIMES))
        });
        let cells = [
            cell(share(group, TIME), 1.0_f64.next_down()),
            cell(ratio(TIME, group, Contender::FLOOR), OF_THE_FLOOR),
            cell(share(group, CPU), OF_THE_PEERS_CPU),
            cell(share(group, MEMORY), if size < MANY_PODS { f64::INFINITY } else { OF_THE_PEERS_MEMORY }),
            cell(share(group, REQUESTS), if THRIFTY.contains(&workload) { 0.5 } else { 1.0 }),
            growth.map(|cells| cells.join(", ")).unwrap_or_default(),
        ];
        rows.push(format!("| {workload} | {size} | {} |", cells.join(" | ")));
    }
    rows.join("\n") + "\n"
}

fn cell(ratio: Option<f64>, most: f64) -> String {
    match ratio {
        Some(ratio) if ratio <= most => format!("{ratio:.2}"),
        Some(ratio) => format!("**{ratio:.2} missed**"),
        None => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::tests::series;

    fn run(contender: &str, size: usize, seconds: f64, requests: u32) -> Series {
        let mut series = series(contender, size, &[seconds]);
        series.samples[0].requests.insert("create jobs".into(), requests);
        (series.samples[0].cpu_seconds, series.samples[0].peak_mib) = (Some(seconds / 10.0), Some(20.0));
        series
    }

    #[test]
    fn a_miss_is_marked_and_growth_is_judged_on_one_machine_only() {
        let mut results = [
            run("drover", 500, 5.0, 6),
            run("go", 500, 20.0, 10),
            run("floor", 500, 2.0, 1),
            run("drover", 5000, 60.0, 1),
        ];
        let rows = |results: &[Series]| table(results).lines().skip(2).map(str::to_owned).collect::<Vec<_>>();
        assert_eq!(
            rows(&results),
            [
                "| batch/complete | 500 | 0.25 | **2.50 missed** | 0.25 | 1.00 | **0.60 missed** |  |",
                "| batch/complete | 5000 |  |  |  |  |  | **12.00 missed**, **12.00 missed**, 1.00 |"
            ]
        );
        results[3].machine = "6502".into();
        assert_eq!(rows(&results)[1], "| batch/complete | 5000 |  |  |  |  |  |  |");
    }
}
