//! Renders the results as a Markdown table and as a chart.
//!
//! A contender is what runs a workload: Drover, a peer (another controller of the same API), or the
//! floor (a client that sends only the minimum writes).

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
};

use crate::{Contender, Sample, WORKLOADS, results::Series};

pub(crate) type Measure = fn(&Sample) -> Option<f64>;

pub(crate) const TIME: Measure = |sample| Some(sample.seconds);
pub(crate) const CPU: Measure = |sample| sample.cpu_seconds;
pub(crate) const MEMORY: Measure = |sample| sample.peak_mib;
pub(crate) const REQUESTS: Measure =
    |sample| (!sample.requests.is_empty()).then(|| sample.request_count().into());
pub(crate) const LATENCY: Measure = |sample| sample.latency_ms;

const MEASURES: [(&str, Measure); 5] = [
    ("Time, s", TIME),
    ("CPU, s", CPU),
    ("Peak memory, MiB", MEMORY),
    ("Requests", REQUESTS),
    ("Latency, ms", LATENCY),
];

/// Groups the series by workload and size, in the order of the workloads.
pub(crate) fn groups(results: &[Series]) -> Vec<Vec<&Series>> {
    let mut sorted: Vec<_> = results.iter().collect();
    sorted.sort_by_key(|series| {
        (
            WORKLOADS.iter().position(|it| it.name == series.workload),
            series.size,
        )
    });
    sorted
        .chunk_by(|a, b| (&a.workload, a.size) == (&b.workload, b.size))
        .map(<[_]>::to_vec)
        .collect()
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

pub(crate) fn table(results: &[Series]) -> String {
    let titles = MEASURES.map(|(title, _)| title).join(" | ");
    let mut table = format!(
        "| Workload | Size | Contender | Runs | {titles} |\n|---|--:|---|{}\n",
        "--:|".repeat(6)
    );
    for group in groups(results) {
        for (position, series) in group.iter().enumerate() {
            let mut cells = MEASURES.map(|(_, measure)| match series.spread(measure) {
                Some(spread) if format_value(spread.min) == format_value(spread.max) => {
                    format_value(spread.median)
                }
                Some(spread) => {
                    format!(
                        "{} ({}–{})",
                        format_value(spread.median),
                        format_value(spread.min),
                        format_value(spread.max)
                    )
                }
                None => String::new(),
            });
            if let Some(limit) = series.gave_up_after {
                cells[0] = format!("no end in {limit}");
            }
            let head = if position == 0 {
                format!("{} | {}", series.workload, series.size)
            } else {
                " | ".into()
            };
            let _ = writeln!(
                table,
                "| {head} | {} | {} | {} |",
                series.contender,
                series.samples.len(),
                cells.join(" | ")
            );
        }
    }
    table + &machines(results)
}

/// Lists the runs of each machine, because only figures from the same machine are comparable.
fn machines(results: &[Series]) -> String {
    let mut machines = BTreeMap::<&str, BTreeSet<String>>::new();
    for series in results {
        machines
            .entry(&series.machine)
            .or_default()
            .insert(format!("{} at {}", series.workload, series.size));
    }
    let is_one = machines.len() == 1;
    let line = |(machine, runs): (&str, BTreeSet<String>)| {
        let runs = if is_one {
            "all".into()
        } else {
            Vec::from_iter(runs).join(", ")
        };
        format!("\nMeasured on {machine}: {runs}.\n")
    };
    machines.into_iter().map(line).collect()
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

/// Returns Drover's median divided by the best peer's median.
pub(crate) fn ratio_to_best_peer(group: &[&Series], measure: Measure) -> Option<f64> {
    let peers = group
        .iter()
        .map(|series| &*series.contender)
        .filter(|name| Contender::is_peer(name));
    let best = peers
        .filter_map(|peer| median(group, peer, measure))
        .min_by(f64::total_cmp)?;
    Some(median(group, Contender::DROVER, measure)? / best)
}

/// Renders an SVG chart with a bar for each [`ratio_to_best_peer`].
pub(crate) fn chart(results: &[Series]) -> String {
    const LEFT: usize = 220;
    const COLUMN: usize = 165;
    const ROW: usize = 22;
    /// The length of a peer's bar.
    const PEER: f64 = 100.0;
    let measures = &MEASURES[..4];
    let mut groups = groups(results);
    groups.retain(|group| ratio_to_best_peer(group, TIME).is_some());
    let (width, height) = (LEFT + measures.len() * COLUMN, (groups.len() + 3) * ROW);
    let text = |x: usize, row: usize, words: &str| {
        format!(r#"<text x="{x}" y="{}">{words}</text>"#, row * ROW + 15)
    };
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="12">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        text(
            8,
            0,
            "Drover as a share of the better peer, whose bar is grey. Shorter is better.",
        ),
    ];
    for (column, (title, _)) in measures.iter().enumerate() {
        parts.push(text(
            LEFT + column * COLUMN,
            1,
            title.split(',').next().unwrap_or(title),
        ));
    }
    for (row, group) in (2..).zip(&groups) {
        let known = WORKLOADS
            .iter()
            .find(|it| it.name == group[0].workload)
            .map_or("", |it| it.name);
        parts.push(text(8, row, &format!("{known}, {}", group[0].size)));
        for (column, (_, measure)) in measures.iter().enumerate() {
            let Some(ratio) = ratio_to_best_peer(group, *measure) else {
                continue;
            };
            let x = LEFT + column * COLUMN;
            let bar = |length: f64, colour: &str| {
                format!(
                    r#"<rect x="{x}" y="{}" width="{length:.1}" height="14" fill="{colour}"/>"#,
                    row * ROW + 4
                )
            };
            parts.push(bar(PEER, "#ddd"));
            parts.push(bar(
                PEER * ratio.min(1.1),
                if ratio < 1.0 { "#2a6fb0" } else { "#c0392b" },
            ));
            parts.push(text(x + 114, row, &format!("{:.0}%", ratio * 100.0)));
        }
    }
    parts.join("\n") + "\n</svg>\n"
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::tests::series;

    fn results() -> Vec<Series> {
        vec![
            Series {
                gave_up_after: Some(600),
                ..series("stuck", 50, &[])
            },
            series("drover", 5, &[0.12345, 2.0, 1234.5]),
            series("floor", 5, &[1.0]),
            series("shipped", 5, &[40.0]),
            series("lifted", 5, &[8.0]),
        ]
    }

    #[test]
    fn the_table_shows_medians_ranges_and_timeouts() {
        let table = table(&results());
        let rows: Vec<_> = table.lines().collect();
        assert_eq!(
            rows[2],
            "| batch/complete | 5 | drover | 3 | 2 (0.123–1234) |  |  |  |  |"
        );
        assert_eq!(
            rows[6],
            "| batch/complete | 50 | stuck | 0 | no end in 600 |  |  |  |  |"
        );
    }

    #[test]
    fn the_table_says_what_ran_on_which_machine() {
        let mut results = results();
        assert!(table(&results).ends_with("|\n\nMeasured on Z80, 1 core: all.\n"));
        results[0].machine = "6502".into();
        assert!(table(&results).contains("\nMeasured on 6502: batch/complete at 50.\n"));
    }

    #[test]
    fn the_chart_compares_with_the_better_peer_and_not_with_the_floor() {
        let chart = chart(&results());
        assert!(
            chart.contains(">25%<") && !chart.contains(", 50<"),
            "{chart}"
        );
    }
}
