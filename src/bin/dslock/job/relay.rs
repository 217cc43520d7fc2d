//! Makes dslock and the command look like one process to whoever signals, suspends or resumes it: a signal
//! to dslock reaches the command once, and dslock is suspended while the command is.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::kill;
use nix::unistd::{Pid, getpgid, getpgrp};

use super::terminal;
use super::witness::Witness;

/// Equal signals that are pending in the witness merge into one, though dslock may report each. So for
/// this long, one that the witness has shown also stands for its direct repeats.
const MERGING: Duration = Duration::from_millis(250);

pub struct Relay {
    dslock: Pid,
    pub group: Pid,
    has_terminal: bool,
    witness: Option<Witness>,
    /// The latest report that went to the group, and when the witness showed it.
    witnessed: Option<(Signal, Instant)>,
    /// The number of the signal that the command is stopped by.
    stopped_by: Option<i32>,
    /// We stopped dslock, and it has not yet reported that it continued.
    suspended: bool,
}

impl Relay {
    /// Call it while still in dslock's process group.
    pub fn new(dslock: Pid, witness: Witness) -> Self {
        let has_terminal = terminal::controlling().is_some();
        Self {
            dslock,
            group: getpgrp(),
            has_terminal,
            witness: Some(witness),
            witnessed: None,
            stopped_by: None,
            suspended: false,
        }
    }

    /// Gives `command` a signal that dslock received, unless it has had it too.
    pub fn pass_on(&mut self, signal: Signal, command: Pid, timeout: Duration) {
        let in_group = getpgid(Some(command)) == Ok(self.group);
        let is_due = match signal {
            SIGCONT => {
                self.suspended = false;
                // One that wants the terminal would only stop again.
                let wants_terminal = |by| by == SIGTTIN as i32 || by == SIGTTOU as i32;
                self.stopped_by.is_some_and(|by| !in_group || !wants_terminal(by))
            }
            // The report of the Ctrl-Z that suspended the job, held up until it was resumed.
            SIGTSTP if self.suspended => false,
            _ => !(self.went_to_group(signal, timeout) && in_group),
        };
        if is_due {
            let _ = kill(command, signal);
        }
    }

    /// Whether a `signal` that dslock has reported went to its whole process group.
    pub fn went_to_group(&mut self, signal: Signal, timeout: Duration) -> bool {
        if self.group_got(signal, timeout) {
            self.witnessed = Some((signal, Instant::now()));
        }
        self.witnessed.take_if(|(latest, shown)| *latest != signal || shown.elapsed() >= MERGING);
        self.witnessed.is_some()
    }

    /// Whether `signal` went to the whole process group since this was last asked.
    pub fn group_got(&mut self, signal: Signal, timeout: Duration) -> bool {
        let Some(witness) = &mut self.witness else { return false };
        witness.group_got(signal, timeout).unwrap_or_else(|_| {
            self.witness = None;
            false
        })
    }

    pub fn has_witness(&self) -> bool {
        self.witness.is_some()
    }

    /// The shell watches dslock, so dslock stops and continues when the command does.
    pub fn command_paused_or_resumed(&mut self, status: ExitStatus) {
        self.stopped_by = status.stopped_signal();
        if self.stopped_by.is_some() { self.suspend_dslock() } else { self.resume_dslock() }
    }

    pub fn suspend_dslock(&mut self) {
        if self.has_terminal {
            self.suspended = true;
            self.signal_dslock(SIGSTOP);
        }
    }

    pub fn resume_dslock(&self) {
        if self.suspended {
            self.signal_dslock(SIGCONT);
        }
    }

    fn signal_dslock(&self, signal: Signal) {
        // Once it has died, its id may be another process's.
        if Pid::parent() == self.dslock {
            let _ = kill(self.dslock, signal);
        }
    }
}
