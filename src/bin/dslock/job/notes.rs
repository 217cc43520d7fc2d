//! Messages on stderr from a thread that must not block. A full pipe or a paused terminal would hold up a
//! deadline, so each message is written by a thread of its own.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use crate::messages::note;

const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Notes {
    /// Each unfinished thread has a clone.
    writing: Sender<()>,
    written: Receiver<()>,
}

impl Notes {
    pub fn new() -> Self {
        let (writing, written) = mpsc::channel();
        Self { writing, written }
    }

    pub fn add(&self, text: String) {
        let writing = self.writing.clone();
        let _ = thread::Builder::new().spawn(move || {
            note(text);
            drop(writing);
        });
    }

    pub fn flush(self) {
        drop(self.writing);
        let _ = self.written.recv_timeout(FLUSH_TIMEOUT);
    }
}
