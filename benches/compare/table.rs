//! Results, as lines of Markdown tables.

use std::fmt::Display;

use crate::job::Usage;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Table {
    /// Rows with a Must or an Aim, and those that compare locks.
    Targets,
    Features,
}

impl Table {
    pub fn name(self) -> &'static str {
        match self {
            Self::Targets => "targets",
            Self::Features => "features",
        }
    }

    pub fn head(self) -> String {
        let common = ["Result", "Requests", "Reads / writes / deletes", "USD a million"];
        let columns = match self {
            Self::Targets => [&["Work", "Lock"][..], &common, &["Must", "Aim"]].concat(),
            Self::Features => [&["Work", "Through"][..], &common].concat(),
        };
        format!("| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()))
    }

    pub fn render(self, line: &Line) -> String {
        let mut cells = vec![line.work.clone(), line.by.clone(), line.result.clone()];
        // Without a single operation there is nothing to divide by.
        let usage = line.usage.filter(|usage| usage.requests.is_finite());
        cells.extend(usage.map_or_else(<[String; 3]>::default, |usage| {
            let billed = [usage.reads, usage.writes, usage.deletes].map(number).join(" / ");
            [number(usage.requests), billed, number(usage.dollars_a_million())]
        }));
        if self == Self::Targets {
            cells.extend([verdict(&line.musts), verdict(&line.aims)]);
        }
        format!("| {} |", cells.join(" | "))
    }
}

#[derive(Default)]
pub struct Line {
    pub work: String,
    pub by: String,
    pub result: String,
    /// For one operation of the kind that `work` names.
    pub usage: Option<Usage>,
    /// Against Google's lock, for the chart.
    pub speedup: Option<f64>,
    pub musts: Vec<Check>,
    pub aims: Vec<Check>,
}

impl Line {
    pub fn new(work: impl Display, by: impl Display, result: impl Display, usage: Option<Usage>) -> Self {
        Self {
            work: work.to_string(),
            by: by.to_string(),
            result: result.to_string(),
            usage,
            ..Self::default()
        }
    }
}

/// A figure against its target.
pub struct Check {
    pub met: bool,
    pub text: String,
}

impl Check {
    /// `unit` follows the figure directly, so it starts with a space if it needs one.
    pub fn at_least(figure: f64, unit: &str, floor: f64) -> Self {
        Self { met: figure >= floor, text: format!("{}{unit} (≥ {})", number(figure), number(floor)) }
    }

    pub fn at_most(figure: f64, unit: &str, ceiling: f64) -> Self {
        Self { met: figure <= ceiling, text: format!("{}{unit} (≤ {})", number(figure), number(ceiling)) }
    }

    pub fn none(count: usize, what: &str) -> Self {
        Self { met: count == 0, text: format!("{count} {what}") }
    }
}

fn verdict(checks: &[Check]) -> String {
    let group = |label: &str, met: bool| {
        let texts: Vec<_> =
            checks.iter().filter(|check| check.met == met).map(|check| &*check.text).collect();
        (!texts.is_empty()).then(|| format!("{label}: {}", texts.join(", ")))
    };
    [group("**missed**", false), group("met", true)].into_iter().flatten().collect::<Vec<_>>().join("; ")
}

/// Three significant digits, or the whole number with its thousands marked.
pub fn number(value: f64) -> String {
    if value.abs() >= 1000.0 && value.is_finite() {
        let whole = value.round() as i64;
        return format!("{},{:03}", number((whole / 1000) as f64), (whole % 1000).abs());
    }
    let decimals = (2.0 - value.abs().log10().floor()).clamp(1.0, 6.0) as usize;
    let text = if value.abs() >= 100.0 { format!("{value:.0}.") } else { format!("{value:.decimals$}") };
    text.trim_end_matches('0').trim_end_matches('.').to_owned()
}

pub fn time(seconds: f64) -> String {
    match seconds {
        1.0.. => format!("{} s", number(seconds)),
        0.001.. => format!("{} ms", number(seconds * 1e3)),
        _ => format!("{} µs", number(seconds * 1e6)),
    }
}
