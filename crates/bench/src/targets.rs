//! Compares Drover's medians with its targets, in Markdown tables that mark each miss.
//!
//! A peer is another controller of the same API. The floor is a client that sends only the minimum
//! writes, in place of a controller.

use crate::{
    Contender, WORKLOADS,
    report::{CPU, LATENCY, MEMORY, Measure, REQUESTS, TIME, groups, median, ratio_to_best_peer},
    results::Series,
    workloads::MANY_PODS,
};

const MAX_TIME_RATIO_TO_FLOOR: f64 = 1.25;
const MAX_CPU_RATIO_TO_PEER: f64 = 0.25;
const MAX_MEMORY_RATIO_TO_PEER: f64 = 0.2;
const MAX_GROWTH_AT_TEN_TIMES: f64 = 11.0;
/// The floor's latency is the round trip of one write.
const MAX_LATENCY_RATIO_TO_FLOOR: f64 = 3.0;
const MAX_LATENCY_RATIO_TO_EMPTY_CLUSTER: f64 = 1.1;

pub(crate) fn table(results: &[Series]) -> String {
    let mut rows = vec![
        "| Workload | Size | Time ÷ peer's | Time ÷ floor | CPU ÷ peer's | Memory ÷ peer's | Requests ÷ peer's \
         | Time, CPU, memory ÷ those at a tenth |"
            .to_owned(),
        format!("|---|{}", "--:|".repeat(7)),
    ];
    for group in &groups(results) {
        let (name, size) = (&*group[0].workload, group[0].size);
        let Some(workload) = WORKLOADS
            .iter()
            .find(|it| it.name == name && it.sizes.contains(&size))
        else {
            continue;
        };
        let growth = [TIME, CPU, MEMORY]
            .into_iter()
            .filter_map(|it| ratio(it, group, &Contender::drover_at(size / 10)));
        let cells = [
            cell(ratio_to_best_peer(group, TIME), 1.0_f64.next_down()),
            cell(
                ratio(TIME, group, Contender::FLOOR),
                MAX_TIME_RATIO_TO_FLOOR,
            ),
            cell(ratio_to_best_peer(group, CPU), MAX_CPU_RATIO_TO_PEER),
            cell(
                ratio_to_best_peer(group, MEMORY),
                if size < MANY_PODS {
                    f64::INFINITY
                } else {
                    MAX_MEMORY_RATIO_TO_PEER
                },
            ),
            cell(
                ratio_to_best_peer(group, REQUESTS),
                workload.max_requests_to_peer,
            ),
            growth
                .map(|it| cell(Some(it), MAX_GROWTH_AT_TEN_TIMES))
                .collect::<Vec<_>>()
                .join(", "),
        ];
        rows.push(format!("| {name} | {size} | {} |", cells.join(" | ")));
    }
    rows.join("\n") + "\n"
}

pub(crate) fn latency_table(results: &[Series]) -> String {
    let mut rows = vec![
        "| Workload | Size | Latency ÷ peer's | Latency ÷ floor's | Latency ÷ that at size 0 |"
            .to_owned(),
        format!("|---|{}", "--:|".repeat(4)),
    ];
    for group in groups(results)
        .iter()
        .filter(|group| median(group, Contender::DROVER, LATENCY).is_some())
    {
        let cells = [
            cell(ratio_to_best_peer(group, LATENCY), f64::INFINITY),
            cell(
                ratio(LATENCY, group, Contender::FLOOR),
                MAX_LATENCY_RATIO_TO_FLOOR,
            ),
            cell(
                ratio(LATENCY, group, &Contender::drover_at(0)),
                MAX_LATENCY_RATIO_TO_EMPTY_CLUSTER,
            ),
        ];
        rows.push(format!(
            "| {} | {} | {} |",
            group[0].workload,
            group[0].size,
            cells.join(" | ")
        ));
    }
    rows.join("\n") + "\n"
}

/// Returns Drover's median divided by the median of `contender`.
fn ratio(measure: Measure, group: &[&Series], contender: &str) -> Option<f64> {
    Some(median(group, Contender::DROVER, measure)? / median(group, contender, measure)?)
}

fn cell(ratio: Option<f64>, max: f64) -> String {
    match ratio {
        Some(ratio) if ratio <= max => format!("{ratio:.2}"),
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
        series.samples[0]
            .requests
            .insert("create jobs".into(), requests);
        (series.samples[0].cpu_seconds, series.samples[0].peak_mib) =
            (Some(seconds / 10.0), Some(20.0));
        series
    }

    #[test]
    fn a_missed_target_is_marked_and_growth_compares_results_of_the_same_benchmark() {
        let results = [
            run("drover", 500, 5.0, 6),
            run("go", 500, 20.0, 10),
            run("floor", 500, 2.0, 1),
            run("drover", 5000, 60.0, 1),
            run("drover at 500", 5000, 4.0, 1),
        ];
        assert_eq!(
            table(&results).lines().skip(2).collect::<Vec<_>>(),
            [
                "| batch/complete | 500 | 0.25 | **2.50 missed** | 0.25 | 1.00 | **0.60 missed** |  |",
                "| batch/complete | 5000 |  |  |  |  |  | **15.00 missed**, **15.00 missed**, 1.00 |"
            ]
        );
    }

    #[test]
    fn latency_is_compared_with_the_floor_and_for_many_pods_with_an_empty_cluster() {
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
            run("drover at 0", 10_000, Some(5.0)),
            run("go", 10_000, Some(6.0)),
            run("floor", 10_000, Some(4.0)),
        ];
        assert_eq!(
            latency_table(&results).lines().skip(2).collect::<Vec<_>>(),
            [
                "| batch/complete | 0 |  | **4.00 missed** |  |",
                "| batch/complete | 10000 | 2.00 | 3.00 | **2.40 missed** |"
            ]
        );
    }
}
