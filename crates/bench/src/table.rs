//! Renders the results as a Markdown table, in which each missed target is marked.
//!
//! A contender is what runs a workload: Drover, a peer (another controller of the same API), or the
//! floor (a client that sends only the minimum writes).

use crate::{Contender, Sample, WORKLOADS, Workload, results::Series};

/// The target for Drover's time divided by the floor's, in the workloads that have one.
const MAX_TIME_TO_FLOOR: f64 = 1.4;
const TIMED_WORKLOADS: [&str; 2] = ["collaset/rollout", "claimset/bind-and-roll"];
/// The target for the CPU at ten times the usual size, divided by that at the usual size.
const MAX_CPU_GROWTH: f64 = 11.0;
/// The targets of single rows: the workload, the size, the measure, its limit and its unit.
const ROW_TARGETS: [(&str, usize, Measure, f64, &str); 2] = [
    ("sandbox/one-pooled", 100, REQUESTS, 8.0, "requests"),
    ("collaset/start-up", 50_000, MEMORY, 256.0, "MiB"),
];

pub(crate) type Measure = fn(&Sample) -> Option<f64>;

pub(crate) const TIME: Measure = |sample| Some(sample.seconds);
const CPU: Measure = |sample| sample.cpu_seconds;
const MEMORY: Measure = |sample| sample.peak_mib;
const REQUESTS: Measure =
    |sample| (!sample.requests.is_empty()).then(|| sample.request_count().into());

pub(crate) const MEASURES: [(&str, Measure); 5] = [
    ("Time, s", TIME),
    ("CPU, s", CPU),
    ("Peak memory, MiB", MEMORY),
    ("Requests", REQUESTS),
    ("Latency, ms", |sample| sample.latency_ms),
];

/// Groups the series by workload and size, in the order of the workloads. Drover is the first of each group.
pub(crate) fn groups(results: &[Series]) -> Vec<Vec<&Series>> {
    let mut sorted: Vec<_> = results.iter().collect();
    sorted.sort_by_key(|series| {
        let position = WORKLOADS.iter().position(|it| it.name == series.workload);
        (
            position,
            series.size,
            series.contender != Contender::DROVER,
            &series.contender,
        )
    });
    sorted
        .chunk_by(|a, b| (&a.workload, a.size) == (&b.workload, b.size))
        .map(<[_]>::to_vec)
        .collect()
}

pub(crate) fn median(group: &[&Series], contender: &str, measure: Measure) -> Option<f64> {
    Some(
        group
            .iter()
            .find(|series| series.contender == contender)?
            .spread(measure)?
            .median,
    )
}

pub(crate) fn render(results: &[Series]) -> String {
    let titles = MEASURES.map(|(title, _)| title).join(" | ");
    let mut table = format!(
        "| Workload | Size | Contender | {titles} | Notes |\n|---|--:|---|{}---|\n",
        "--:|".repeat(MEASURES.len())
    );
    let groups = groups(results);
    for group in &groups {
        for (position, series) in group.iter().enumerate() {
            let cells = MEASURES
                .map(|(_, measure)| cell(series, measure))
                .join(" | ");
            let head = match position {
                0 => format!("{} | {}", series.workload, series.size),
                _ => " | ".into(),
            };
            table += &format!(
                "| {head} | {} | {cells} | {} |\n",
                series.contender,
                notes(series, group, &groups).join("; ")
            );
        }
    }
    table
}

/// Returns the median, and the range if the runs differ.
fn cell(series: &Series, measure: Measure) -> String {
    let Some(spread) = series.spread(measure) else {
        return String::new();
    };
    match [spread.median, spread.min, spread.max].map(format_value) {
        [median, min, max] if min == max => median,
        [median, min, max] => format!("{median} ({min}–{max})"),
    }
}

fn notes(series: &Series, group: &[&Series], groups: &[Vec<&Series>]) -> Vec<String> {
    let mut notes = Vec::from_iter(
        series
            .gave_up_after
            .map(|limit| format!("did not end in {limit} s")),
    );
    let failures = series.failures.len();
    notes.extend((failures > 0).then(|| format!("**failed runs: {failures}**")));
    let calls = series
        .samples
        .iter()
        .filter_map(|it| it.failed_and_sent_calls);
    let calls = Vec::from_iter(calls.map(|[failed, sent]| format!("{failed} of {sent}")));
    notes.extend((!calls.is_empty()).then(|| format!("failed calls: {}", calls.join(", "))));
    let median_latency = series.spread(|sample| sample.median_latency_ms);
    notes.extend(median_latency.map(|it| format!("median latency {} ms", format_value(it.median))));
    if series.contender != Contender::DROVER {
        return notes;
    }
    let ratio = |measure, other: &[&Series], contender| {
        Some(series.spread(measure)?.median / median(other, contender, measure)?)
    };
    let limit = if TIMED_WORKLOADS.contains(&&*series.workload) {
        MAX_TIME_TO_FLOOR
    } else {
        f64::INFINITY
    };
    notes.extend(
        ratio(TIME, group, Contender::FLOOR).map(|it| against(it, limit, "the floor's time")),
    );
    let usual = Workload::named(&series.workload)
        .map(|it| it.size)
        .filter(|usual| usual * 10 == series.size);
    let smaller = groups
        .iter()
        .find(|it| it[0].workload == series.workload && Some(it[0].size) == usual);
    let growth = smaller.and_then(|smaller| ratio(CPU, smaller, Contender::DROVER));
    let usual_cpu = format!("the CPU at size {}", series.size / 10);
    notes.extend(growth.map(|it| against(it, MAX_CPU_GROWTH, &usual_cpu)));
    for (workload, size, measure, limit, unit) in ROW_TARGETS {
        if (workload, size) == (&series.workload, series.size)
            && series.spread(measure).is_some_and(|it| it.median > limit)
        {
            notes.push(format!("**missed: more than {limit} {unit}**"));
        }
    }
    notes
}

fn against(ratio: f64, limit: f64, what: &str) -> String {
    let text = format!("{} × {what}", format_value(ratio));
    if ratio > limit {
        format!("**missed: {text}**")
    } else {
        text
    }
}

/// Formats a value with three significant digits, or with all digits before the decimal point if
/// there are more.
fn format_value(value: f64) -> String {
    let decimals = if value.fract() == 0.0 {
        0.0
    } else {
        (2.0 - value.log10().floor()).clamp(0.0, 3.0)
    };
    format!("{value:.*}", decimals as usize)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::tests::series;

    #[test]
    fn the_table_shows_medians_ranges_and_timeouts() {
        let stuck = Series {
            gave_up_after: Some(600),
            ..series("stuck", 50, &[])
        };
        let table = render(&[
            stuck,
            series("floor", 5, &[1.0]),
            series("drover", 5, &[0.12345, 2.0, 1234.5]),
        ]);
        assert_eq!(
            Vec::from_iter(table.lines().skip(2)),
            [
                "| batch/complete | 5 | drover | 2 (0.123–1234) |  |  |  |  | 2 × the floor's time |",
                "|  |  | floor | 1 |  |  |  |  |  |",
                "| batch/complete | 50 | stuck |  |  |  |  |  | did not end in 600 s |",
            ]
        );
    }

    #[test]
    fn growth_beyond_the_target_is_marked() {
        let table = |cpu_at_ten_times| {
            render(&[(500, 1.0), (5000, cpu_at_ten_times)].map(|(size, cpu)| {
                let mut series = series("drover", size, &[1.0]);
                series.samples[0].cpu_seconds = Some(cpu);
                series
            }))
        };
        assert!(table(11.0).contains("| 11 × the CPU at size 500 |"));
        assert!(table(12.0).contains("| **missed: 12 × the CPU at size 500** |"));
    }

    #[test]
    fn a_missed_limit_and_a_failed_run_are_marked() {
        let table = |peak_mib, failures| {
            let mut series = Series {
                workload: "collaset/start-up".into(),
                failures: vec![String::new(); failures],
                ..series("drover", 50_000, &[1.0])
            };
            series.samples[0].peak_mib = Some(peak_mib);
            render(&[series])
        };
        assert!(!table(256.0, 0).contains("**"));
        assert!(table(257.0, 0).contains("| **missed: more than 256 MiB** |"));
        assert!(table(256.0, 2).contains("| **failed runs: 2** |"));
    }
}
