//! A line on the terminal that shows what dslock is busy with.

use std::fmt::Display;
use std::io;
use std::sync::OnceLock;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use nix::unistd::{getpgrp, tcgetpgrp};

use crate::messages;
use crate::output::escaped;

const TICK: Duration = Duration::from_millis(100);

/// Appears with its first message, and only while [someone watches](is_watched).
pub struct Progress {
    /// The last is for a finished line, which is never shown.
    frames: &'static [&'static str],
    line: OnceLock<ProgressBar>,
}

impl Progress {
    pub fn spinner() -> Self {
        Self { frames: &["|", "/", "-", "\\", ""], line: OnceLock::new() }
    }

    /// It sweeps instead of filling, because Datastore bills for counting a kind.
    pub fn bar() -> Self {
        let frames =
            &["[==>     ]", "[ ==>    ]", "[  ==>   ]", "[   ==>  ]", "[    ==> ]", "[     ==>]", ""];
        Self { frames, line: OnceLock::new() }
    }

    pub fn show(&self, message: impl Display) {
        if messages::is_quiet() || !is_watched() {
            return self.clear();
        }
        self.line.get_or_init(|| self.start()).set_message(escaped(message));
    }

    /// For good: later messages are not shown.
    pub fn clear(&self) {
        if let Some(line) = self.line.get().filter(|line| !line.is_finished()) {
            line.finish_and_clear();
        }
    }

    fn start(&self) -> ProgressBar {
        let style = ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}").expect("a valid template");
        let line = ProgressBar::new_spinner().with_style(style.tick_strings(self.frames));
        line.enable_steady_tick(TICK);
        line.with_finish(ProgressFinish::AndClear)
    }
}

/// Whether stderr is a terminal with dslock in the foreground.
fn is_watched() -> bool {
    tcgetpgrp(io::stderr()) == Ok(getpgrp())
}
