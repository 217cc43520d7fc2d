//! Collects the lines of a feature.

use std::fmt::Display;

use crate::{
    Fallible,
    stage::Stage,
    table::{Line, time},
};

/// Redis is on loopback with no relay, and its requests are not counted.
pub const REDIS: &str = "library, local Redis";
const BATCHES: usize = 5;

pub struct Sheet<'a> {
    stage: &'a Stage,
    /// For the lines that follow.
    pub through: &'static str,
    pub repeats: usize,
    pub lines: Vec<Line>,
}

impl<'a> Sheet<'a> {
    pub fn new(stage: &'a Stage, through: &'static str) -> Self {
        Self { stage, through, repeats: stage.repeats(1.0), lines: Vec::new() }
    }

    /// Adds the median time of `operation`, which gets each number below `repeats`.
    pub async fn time(
        &mut self,
        work: impl Display,
        operation: impl AsyncFnMut(usize) -> Fallible<()>,
    ) -> Fallible<()> {
        self.add(work, self.repeats, operation).await
    }

    /// A few sets of `count` new keys. One batch alone can take three times as long as the next.
    pub fn batches(&self, count: usize) -> Vec<Vec<String>> {
        (0..BATCHES).map(|_| self.stage.names(count)).collect()
    }

    /// Adds the median time of `operation` on each of `batches`.
    pub async fn time_batches<T>(
        &mut self,
        work: impl Display,
        batches: &[Vec<T>],
        operation: impl AsyncFn(&[T]) -> Fallible<()>,
    ) -> Fallible<()> {
        self.add(work, batches.len(), async |index| operation(&batches[index]).await).await
    }

    /// For work that is large, or cannot be repeated.
    pub async fn time_once(
        &mut self,
        work: impl Display,
        operation: impl AsyncFn() -> Fallible<()>,
    ) -> Fallible<()> {
        self.add(work, 1, async |_| operation().await).await
    }

    async fn add(
        &mut self,
        work: impl Display,
        repeats: usize,
        operation: impl AsyncFnMut(usize) -> Fallible<()>,
    ) -> Fallible<()> {
        let (times, usage) =
            self.stage.time(repeats, operation).await.map_err(|error| format!("{work}: {error}"))?;
        self.lines.push(Line::new(work, self.through, time(times.median()), Some(usage)));
        Ok(())
    }
}

/// Random letters and digits, one byte each.
pub fn text(bytes: usize) -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(bytes).collect()
}

pub fn size(bytes: usize) -> String {
    if bytes < 1000 { format!("{bytes} B") } else { format!("{} KB", bytes / 1000) }
}
