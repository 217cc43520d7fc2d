//! Exit codes, and the failures that lead to them. The codes from 69 up are those of sysexits.h.

use std::io;

use datastore_lock::Error;
use nix::sys::signal::Signal;

use crate::describe;

pub const OK: u8 = 0;
pub const FAILED: u8 = 1;
pub const USAGE: u8 = 2;
pub const UNAVAILABLE: u8 = 69;
pub const INTERRUPTED: u8 = 70;
pub const LOST: u8 = 74;
pub const BUSY: u8 = 75;
pub const DENIED: u8 = 77;
pub const CONFIG: u8 = 78;
/// As `timeout` has it.
pub const TIMED_OUT: u8 = 124;
pub const CANNOT_RUN: u8 = 126;
pub const NOT_FOUND: u8 = 127;

/// An exit code with nothing more to say, or a failure to explain.
pub type Outcome = Result<u8, Failure>;

#[derive(Debug)]
pub enum Failure {
    Error(u8, String),
    /// Apart from the rest, because the user can choose its code, and silence it.
    Busy(String),
    Signal(Signal),
}

impl Failure {
    pub fn usage(message: impl Into<String>) -> Self {
        Self::Error(USAGE, message.into())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Busy(status) => return Self::Busy(describe::lock(&status)),
            Error::RateLimited { .. } | Error::InProgress { .. } => {
                return Self::Busy(error.to_string());
            }
            Error::Invalid(_) | Error::Mismatch { .. } | Error::PayloadMismatch { .. } => USAGE,
            Error::Unavailable(_) | Error::OutcomeUnknown(_) => UNAVAILABLE,
            Error::Interrupted { .. } => INTERRUPTED,
            Error::Lost { .. } => LOST,
            Error::Credentials(_) => DENIED,
            Error::Config(_) | Error::BadRecord { .. } => CONFIG,
            _ => FAILED,
        };
        Self::Error(code, error.to_string())
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::Signal(Signal::SIGPIPE),
            _ => Self::Error(FAILED, error.to_string()),
        }
    }
}

/// What a shell reports for a process that this signal killed.
pub fn after_signal(number: i32) -> u8 {
    128 | number as u8
}
