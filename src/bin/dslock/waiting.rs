//! Tells what a wait is for: on a terminal's progress line, or else in a log, once and then rarely.

use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::sleep;

use crate::duration;
use crate::messages::routine;
use crate::progress::Progress;

/// A shorter wait is not worth a line, nor a mail from cron.
const FIRST_LINE_AFTER: Duration = Duration::from_secs(1);
const MIN_GAP: Duration = Duration::from_mins(1);
const MAX_GAP: Duration = Duration::from_hours(1);
const POLL: Duration = Duration::from_millis(250);

/// Clones share one display.
#[derive(Clone)]
pub struct Waiting {
    progress: Arc<Progress>,
    reason: Arc<Mutex<Option<String>>>,
}

impl Waiting {
    pub fn new() -> Self {
        Self { progress: Arc::new(Progress::spinner()), reason: Arc::default() }
    }

    pub fn set_reason(&self, reason: impl Display) {
        self.progress.show(format_args!("waiting: {reason}"));
        *self.reason.lock() = Some(reason.to_string());
    }

    pub fn reason(&self) -> Option<String> {
        self.reason.lock().clone()
    }

    /// The result of `wait`, during which the reasons are shown.
    pub async fn during<T>(&self, wait: impl Future<Output = T>) -> T {
        let output = tokio::select! {
            biased;
            output = wait => output,
            never = self.log(), if !io::stderr().is_terminal() => never,
        };
        self.progress.clear();
        output
    }

    async fn log<T>(&self) -> T {
        let started = Instant::now();
        sleep(FIRST_LINE_AFTER).await;
        loop {
            let Some(reason) = self.reason() else {
                sleep(POLL).await;
                continue;
            };
            let waited = Duration::from_secs(started.elapsed().as_secs());
            routine(format_args!("waiting ({} so far): {reason}", duration::show(waited)));
            sleep(waited.clamp(MIN_GAP, MAX_GAP)).await;
        }
    }
}
