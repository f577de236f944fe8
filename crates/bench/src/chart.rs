//! Renders the chart that compares Drover with its peers, which are other controllers of the same API.

use crate::{
    Contender, Workload,
    results::Series,
    table::{MEASURES, Measure, TIME, groups, median},
};

/// Returns Drover's median divided by the best peer's median.
fn ratio_to_best_peer(group: &[&Series], measure: Measure) -> Option<f64> {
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
pub(crate) fn render(results: &[Series]) -> String {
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
        let known = Workload::named(&group[0].workload).map_or("", |it| it.name);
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
    use crate::results::tests::series;

    #[test]
    fn the_chart_compares_with_the_better_peer_and_not_with_the_floor() {
        let times = [
            ("drover", 2.0),
            ("floor", 1.0),
            ("built-in", 1.0),
            ("slow", 40.0),
            ("fast", 8.0),
        ];
        let mut results = Vec::from(times.map(|(name, seconds)| series(name, 5, &[seconds])));
        results.push(series("drover", 50, &[1.0]));
        let chart = super::render(&results);
        assert!(
            chart.contains(">25%<") && !chart.contains(", 50<"),
            "{chart}"
        );
    }
}
