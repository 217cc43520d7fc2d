//! One entry of the system's process table, and the names by which dslock's own processes know each other.

use std::ffi::CStr;

use nix::sys::signal::Signal;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

pub const PLAIN_NAME: &CStr = c"dslock";
pub const WATCHDOG_NAME: &CStr = c"ds-watchdog";
pub const WITNESS_NAME: &CStr = c"ds-witness";
/// The name of a dslock that relies on an outer one's lock. The outer one waits for it.
pub const NESTED_NAME: &CStr = c"dslock-nested";

/// A process id alone can be reused, so this adds the time of the start.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity(i32, u64);

#[derive(Clone, Debug)]
pub struct Process {
    pub pid: Pid,
    pub parent: Pid,
    pub group: Pid,
    pub name: String,
    /// In the system's own unit, and zero where it is not known.
    pub started: u64,
    pub is_zombie: bool,
    /// The signals that it ignores, with signal 1 as the lowest bit. Zero where that is not known.
    pub ignored: u64,
    /// Likewise, those that it catches or waits for.
    pub handled: u64,
}

impl Process {
    pub fn ignores(&self, signal: Signal) -> bool {
        self.ignored & bit(signal) != 0
    }

    pub fn handles(&self, signal: Signal) -> bool {
        self.handled & bit(signal) != 0
    }

    pub fn is_named(&self, name: &CStr) -> bool {
        self.name.as_bytes() == name.to_bytes()
    }

    pub fn identity(&self) -> Identity {
        Identity(self.pid.as_raw(), self.started)
    }
}

pub fn bit(signal: Signal) -> u64 {
    1 << (signal as i32 - 1)
}
