//! A bar chart of speed against Google's lock.

use std::fmt::Write;

use crate::table::{Line, number};

const WIDTH: f64 = 760.0;
const LEFT: f64 = 330.0;
const LONGEST_BAR: f64 = 370.0;
const TOP: f64 = 66.0;
const BAR: f64 = 14.0;
/// In the order of the bars: the name in the table, the name in the legend, and the colour.
const SERIES: [(&str, &str, &str); 3] = [
    ("datastore-lock", "datastore-lock", "#1f6feb"),
    ("bare", "bare insert and delete (unsafe)", "#b6bec8"),
    ("Google", "Google's lock", "#d9822b"),
];

/// The SVG, or `None` if no line has a comparison.
pub fn draw(emulator: &str, lines: &[Line]) -> Option<String> {
    let compared: Vec<_> = lines.iter().filter(|line| line.speedup.is_some_and(f64::is_finite)).collect();
    let scale = LONGEST_BAR / compared.iter().filter_map(|line| line.speedup).reduce(f64::max)?;
    let mut shapes = String::new();
    let title = format!("Speed as a multiple of Google's lock: {emulator}, 20 ms round trip");
    text(&mut shapes, 16.0, 24.0, r#"font-size="15" font-weight="bold""#, &title);
    for ((_, legend, colour), x) in SERIES.into_iter().zip([16.0, 150.0, 390.0]) {
        bar(&mut shapes, x, 37.0, BAR, colour);
        text(&mut shapes, x + 20.0, 48.0, "", legend);
    }

    let mut y = TOP;
    for row in compared.chunk_by(|a, b| a.work == b.work) {
        let middle = y + row.len() as f64 * BAR / 2.0 + 4.0;
        text(&mut shapes, LEFT - 10.0, middle, r#"text-anchor="end""#, &row[0].work);
        for (name, _, colour) in SERIES {
            if let Some(speedup) = row.iter().find(|line| line.by == name).and_then(|line| line.speedup) {
                bar(&mut shapes, LEFT, y, speedup * scale, colour);
                let figure = format!("{}x", number((speedup * 10.0).round() / 10.0));
                text(&mut shapes, LEFT + speedup * scale + 5.0, y + 11.0, r#"font-size="11""#, &figure);
                y += BAR;
            }
        }
        y += 12.0;
    }
    Some(format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" viewBox="0 0 {WIDTH} {y}" font-family="sans-serif" font-size="12" fill="#1f2328">
<title>{title}</title>
<rect width="{WIDTH}" height="{y}" fill="#ffffff"/>
{shapes}</svg>
"##
    ))
}

fn bar(svg: &mut String, x: f64, y: f64, width: f64, colour: &str) {
    let height = BAR - 1.0;
    let _ = writeln!(svg, r#"<rect x="{x}" y="{y}" width="{width:.1}" height="{height}" fill="{colour}"/>"#);
}

fn text(svg: &mut String, x: f64, y: f64, style: &str, words: &str) {
    let _ = writeln!(svg, r#"<text x="{x:.1}" y="{y}" {style}>{words}</text>"#);
}
