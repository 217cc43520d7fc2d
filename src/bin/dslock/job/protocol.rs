//! The messages between dslock, which renews the lease, and its watchdog process, which supervises the
//! command. They are lines of JSON on a socket pair.

use std::fmt;
use std::io::{self, BufRead, Write};
use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::deadlines::Deadlines;

/// dslock's first message: run the command.
#[derive(Serialize, Deserialize)]
pub struct Start {
    pub variables: Vec<(String, String)>,
    pub deadlines: Deadlines,
}

/// The later ones.
#[derive(Serialize, Deserialize)]
pub enum Update {
    Renewed(Deadlines),
    /// dslock received the signal of this number.
    Signal(i32),
    LeaseLost,
}

/// The watchdog's last message, sent once the job is over. Its first is the command's `Identity`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Report {
    pub ending: Ending,
    /// Whether the command can have done anything.
    pub started: bool,
    /// Whether the job was told to stop, so that even a success may be only part of the work.
    pub stopped: bool,
}

impl Report {
    pub fn never_started(ending: Ending) -> Self {
        Self { ending, started: false, stopped: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Exited(u8),
    /// By the signal of this number.
    Killed(i32),
    /// It reached `--max-time`.
    TimedOut,
    /// The job was ended, or never begun, because its lease was lost or about to expire.
    LeaseLost,
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(code) => write!(f, "exited with {code}"),
            Self::Killed(number) => write!(f, "was killed by signal {number}"),
            Self::TimedOut => f.write_str("ran out of time"),
            Self::LeaseLost => f.write_str("was stopped"),
        }
    }
}

pub fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    socket.write_all(&line)
}

/// `None` once the other process is gone.
pub fn receive<T: DeserializeOwned>(socket: &mut impl BufRead) -> Option<T> {
    serde_json::from_str(&socket.lines().next()?.ok()?).ok()
}
