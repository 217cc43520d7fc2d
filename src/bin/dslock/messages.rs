//! What dslock says on stderr, and how `-q` and `-v` change that.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::args::Output;
use crate::output::escaped;

static QUIET: AtomicBool = AtomicBool::new(false);

pub fn configure(&Output { quiet, verbose, .. }: &Output) {
    QUIET.store(quiet && !verbose, Ordering::Relaxed);
    if verbose {
        // Only our own: the HTTP client's events are noise, and those of others could show credentials.
        let ours = Targets::new().with_target("datastore_lock", Level::DEBUG);
        let events = tracing_subscriber::fmt::layer().with_target(false).with_writer(|| EventWriter);
        tracing_subscriber::registry().with(events).with(ours).init();
    }
}

pub fn is_quiet() -> bool {
    QUIET.load(Ordering::Relaxed)
}

/// One line, in one write so that processes do not mix theirs. A failure has nowhere to go.
pub fn note(text: impl Display) {
    let _ = io::stderr().write_all(format!("dslock: {}\n", escaped(text)).as_bytes());
}

/// A note about something that needs nobody's attention.
pub fn routine(text: impl Display) {
    if !is_quiet() {
        note(text);
    }
}

/// Gets each event in one piece.
struct EventWriter;

impl Write for EventWriter {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        note(String::from_utf8_lossy(event).trim_end());
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
