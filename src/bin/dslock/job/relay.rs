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

/// The latest signal that dslock reported, if that went to the group, and when the witness showed it.
#[derive(Default)]
struct LatestToGroup(Option<(Signal, Instant)>);

impl LatestToGroup {
    /// Whether the next report, of `signal`, counts as one to the group.
    fn covers(&mut self, signal: Signal, is_witnessed: bool, now: Instant) -> bool {
        if is_witnessed {
            self.0 = Some((signal, now));
        }
        self.0.take_if(|(latest, shown)| *latest != signal || now - *shown >= MERGING);
        self.0.is_some()
    }
}

pub struct Relay {
    dslock: Pid,
    pub group: Pid,
    has_terminal: bool,
    witness: Option<Witness>,
    latest: LatestToGroup,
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
            latest: LatestToGroup::default(),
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
        let is_witnessed = self.group_got(signal, timeout);
        self.latest.covers(signal, is_witnessed, Instant::now())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_witnessed_signal_stands_only_for_its_prompt_and_direct_repeats() {
        let (mut latest, start) = (LatestToGroup::default(), Instant::now());
        for (signal, is_witnessed, millis, to_group) in [
            (SIGINT, false, 0, false),
            (SIGINT, true, 0, true),
            (SIGINT, false, 249, true),
            (SIGINT, false, 250, false),
            (SIGINT, true, 300, true),
            (SIGUSR1, false, 300, false),
            (SIGINT, false, 300, false),
        ] {
            let now = start + Duration::from_millis(millis);
            assert_eq!(latest.covers(signal, is_witnessed, now), to_group, "{signal} at {millis}");
        }
    }
}
