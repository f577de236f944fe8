//! Writes the results of the [simulation] to `docs/pool-sizing.md`, as a table and a chart.

mod simulation;

use std::{fmt::Write, fs};

use anyhow::{Context, Result};
use drover_e2e::root;
use simulation::{Comparison, DAYS, PATTERNS};

use crate::generated::Generated;

const TABLE_START: &str = "<!-- simulation -->\n";
const TABLE_END: &str = "<!-- end -->";
const PLOT_WIDTH: usize = 720;
const PLOT_HEIGHT: usize = 90;
const PANEL_HEIGHT: usize = 130;

pub(crate) fn run(check: bool) -> Result<()> {
    let results = PATTERNS.map(|pattern| (pattern.name, simulation::compare(&pattern, 1)));
    let page = root().join("docs/pool-sizing.md");
    let text = fs::read_to_string(&page)?;
    let (before, rest) = text
        .split_once(TABLE_START)
        .context("the page has no table")?;
    let (_, after) = rest.split_once(TABLE_END).context("the table has no end")?;
    let mut files = Generated::default();
    files.add(page.with_extension("svg"), chart(&results)?);
    files.add(
        page,
        format!(
            "{before}{TABLE_START}{}{TABLE_END}{after}",
            table(&results)?
        ),
    );
    files.write(check, "demand")
}

fn table(results: &[(&str, Comparison)]) -> Result<String> {
    let mut table = "| Demand | Best fixed number | Its claims in time | Its idle pod-hours | With a target: claims in time | Idle pod-hours | Difference |\n\
        |---|--:|--:|--:|--:|--:|--:|\n".to_owned();
    for (
        name,
        Comparison {
            estimator,
            fixed_spares,
            fixed,
        },
    ) in results
    {
        let difference = 100.0 * (estimator.idle_pod_hours / fixed.idle_pod_hours - 1.0);
        let [fixed, estimator] =
            [fixed, estimator].map(|it| format!("{:.1}% | {:.0}", it.in_time, it.idle_pod_hours));
        writeln!(
            table,
            "| {name} | {fixed_spares} | {fixed} | {estimator} | {difference:+.0}% |"
        )?;
    }
    Ok(table)
}

/// One panel for each pattern, with the spare pods of the last day.
fn chart(results: &[(&str, Comparison)]) -> Result<String> {
    let (width, height) = (PLOT_WIDTH + 60, results.len() * PANEL_HEIGHT + 50);
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="40" y="20">Spare pods over one day: <tspan fill="#1565c0">with a target</tspan>, and <tspan fill="#c62828">the best fixed number</tspan></text>
"##
    );
    for (position, (name, result)) in results.iter().enumerate() {
        let spares = &result.estimator.spares;
        let day = &spares[spares.len() - spares.len() / DAYS as usize..];
        let top = day.iter().fold(result.fixed_spares, |top, it| top.max(*it));
        let y = |pods: usize| PLOT_HEIGHT - pods * PLOT_HEIGHT / top.max(1);
        let mut points = Vec::new();
        for (minute, pair) in day.windows(2).enumerate() {
            if minute == 0 || pair[0] != pair[1] {
                points.push(format!(
                    "H{}V{}",
                    minute * PLOT_WIDTH / day.len(),
                    y(pair[1])
                ));
            }
        }
        let (offset, fixed, first) = (
            position * PANEL_HEIGHT + 55,
            y(result.fixed_spares),
            y(day[0]),
        );
        writeln!(
            svg,
            r##"<g transform="translate(40 {offset})" fill="none">
<g fill="black"><text y="-8">{name}</text><text x="-6" y="5" text-anchor="end">{top}</text><text x="-6" y="{PLOT_HEIGHT}" text-anchor="end">0</text></g>
<path d="M0 0V{PLOT_HEIGHT}H{PLOT_WIDTH}" stroke="gray"/>
<path d="M0 {first}{}H{PLOT_WIDTH}" stroke="#1565c0"/>
<path d="M0 {fixed}H{PLOT_WIDTH}" stroke="#c62828" stroke-dasharray="6 4"/>
</g>"##,
            points.concat()
        )?;
    }
    for hour in [0, 6, 12, 18, 24] {
        let (x, y) = (40 + hour * PLOT_WIDTH / 24, height - 18);
        writeln!(
            svg,
            r#"<text x="{x}" y="{y}" text-anchor="middle">{hour}:00</text>"#
        )?;
    }
    Ok(svg + "</svg>\n")
}
