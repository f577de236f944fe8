//! Drover's medians beside its targets, as Markdown tables in which each miss is marked.

use crate::{
    Contender, WORKLOADS,
    report::{CPU, LATENCY, MEMORY, Measure, REQUESTS, TIME, groups, median, share},
    results::Series,
};

const OF_THE_FLOOR: f64 = 1.25;
const OF_THE_PEERS_CPU: f64 = 0.25;
const OF_THE_PEERS_MEMORY: f64 = 0.2;
/// The targets for memory, and for latency beside resting pods, hold from this size on.
const MANY_PODS: usize = 10_000;
const AT_TEN_TIMES: f64 = 11.0;
/// The floor's latency is one write's round trip.
const OF_THE_FLOORS_LATENCY: f64 = 3.0;
const OF_THE_QUIET_LATENCY: f64 = 1.1;

pub(crate) fn table(results: &[Series]) -> String {
    let mut rows = vec![
        "| Workload | Size | Time ÷ peer's | Time ÷ floor | CPU ÷ peer's | Memory ÷ peer's | Requests ÷ peer's \
         | Time, CPU, memory ÷ those at a tenth |"
            .to_owned(),
        format!("|---|{}", "--:|".repeat(7)),
    ];
    let groups = groups(results);
    for group in &groups {
        let (name, size) = (&*group[0].workload, group[0].size);
        let Some(workload) = WORKLOADS.iter().find(|it| it.name == name && it.sizes.contains(&size)) else {
            continue;
        };
        let growth = at_size(&groups, group, size / 10).map(|tenth| {
            [TIME, CPU, MEMORY].map(|it| cell(ratio(it, group, tenth, Contender::DROVER), AT_TEN_TIMES))
        });
        let cells = [
            cell(share(group, TIME), 1.0_f64.next_down()),
            cell(ratio(TIME, group, group, Contender::FLOOR), OF_THE_FLOOR),
            cell(share(group, CPU), OF_THE_PEERS_CPU),
            cell(share(group, MEMORY), if size < MANY_PODS { f64::INFINITY } else { OF_THE_PEERS_MEMORY }),
            cell(share(group, REQUESTS), workload.of_the_peers_requests),
            growth.map(|cells| cells.join(", ")).unwrap_or_default(),
        ];
        rows.push(format!("| {name} | {size} | {} |", cells.join(" | ")));
    }
    rows.join("\n") + "\n"
}

pub(crate) fn latency_table(results: &[Series]) -> String {
    let mut rows = vec![
        "| Workload | Size | Latency ÷ peer's | Latency ÷ floor's | Latency ÷ that at size 0 |".to_owned(),
        format!("|---|{}", "--:|".repeat(4)),
    ];
    let groups = groups(results);
    for group in groups.iter().filter(|group| median(group, Contender::DROVER, LATENCY).is_some()) {
        let quiet = at_size(&groups, group, 0).filter(|_| group[0].size >= MANY_PODS);
        let cells = [
            cell(share(group, LATENCY), f64::INFINITY),
            cell(ratio(LATENCY, group, group, Contender::FLOOR), OF_THE_FLOORS_LATENCY),
            cell(
                quiet.and_then(|quiet| ratio(LATENCY, group, quiet, Contender::DROVER)),
                OF_THE_QUIET_LATENCY,
            ),
        ];
        rows.push(format!("| {} | {} | {} |", group[0].workload, group[0].size, cells.join(" | ")));
    }
    rows.join("\n") + "\n"
}

/// The workload of `group` at another size, if it was measured on the same machine.
fn at_size<'a>(groups: &'a [Vec<&Series>], group: &[&Series], size: usize) -> Option<&'a [&'a Series]> {
    let wanted = (&group[0].workload, size, &group[0].machine);
    groups.iter().map(Vec::as_slice).find(|it| (&it[0].workload, it[0].size, &it[0].machine) == wanted)
}

/// Drover's median in `group`, divided by that of `contender` in `other`.
fn ratio(measure: Measure, group: &[&Series], other: &[&Series], contender: &str) -> Option<f64> {
    Some(median(group, Contender::DROVER, measure)? / median(other, contender, measure)?)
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

    #[test]
    fn latency_is_judged_by_the_floor_and_beside_many_pods_by_that_of_a_quiet_cluster() {
        let run = |contender, size, latency| {
            let mut series = series(contender, size, &[1.0]);
            series.samples[0].latency_ms = latency;
            series
        };
        let results = [
            run("drover", 0, Some(10.0)),
            run("floor", 0, Some(2.5)),
            run("drover", 500, None),
            run("drover", 10_000, Some(12.0)),
            run("go", 10_000, Some(6.0)),
            run("floor", 10_000, Some(4.0)),
        ];
        assert_eq!(
            latency_table(&results).lines().skip(2).collect::<Vec<_>>(),
            [
                "| batch/complete | 0 |  | **4.00 missed** |  |",
                "| batch/complete | 10000 | 2.00 | 3.00 | **1.20 missed** |"
            ]
        );
    }
}
