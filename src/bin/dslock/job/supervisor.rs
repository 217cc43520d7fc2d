//! The loop that watches a running command and all that it starts, until they have ended. It reaps them,
//! passes signals on, and sends TERM and KILL when the lease or `--max-time` runs out.
//!
//! It runs in the watchdog, a child process of dslock that is the command's parent.

use std::mem;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use boot_time::Instant;
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, kill};
use nix::unistd::{Pid, getsid};

use super::deadlines::Deadlines;
use super::notes::Notes;
use super::process::{self, Process};
use super::protocol::{Ending, Start, Update};
use super::relay::Relay;
use super::stop::{self, Delivery, StopRequests};
use super::tree;
use crate::args::TimeLimits;
use crate::{duration, exit, messages, signals, sys};

/// Timers stand still while the machine is suspended; short sleeps notice that soon after.
const MAX_SLEEP: Duration = Duration::from_millis(250);
/// Nothing announces that a process has detached, or has forked just ahead of its KILL.
const RESCAN: Duration = Duration::from_millis(20);
const MENTION_LEFTOVERS_AFTER: Duration = Duration::from_secs(1);
const WITNESS_TIMEOUT: Duration = Duration::from_secs(1);

pub enum Event {
    Start(Start),
    Update(Update),
    DslockDied,
    ChildChanged,
}

pub struct Supervisor {
    command: Pid,
    /// dslock's session. A process that has left it is a daemon.
    session: Pid,
    relay: Relay,
    notes: Notes,
    /// All times count from this.
    origin: Instant,
    deadlines: Deadlines,
    limits: TimeLimits,
    /// How the command ended, once it has.
    status: Option<Ending>,
    /// Why the watchdog ended the job, which then counts instead.
    cause: Option<Ending>,
    requests: StopRequests,
    /// From then on daemons count as part of the job.
    is_stopping: bool,
    has_had_term: bool,
    /// Stop signals that the witness showed before dslock reported them.
    seen_early: SigSet,
    /// What to send once the command has stopped.
    deferred: Vec<(Process, Signal)>,
    time_limit_at: Option<Duration>,
    kill_at: Option<Duration>,
    /// The reason for KILL, until it has been given.
    kill_reason: Option<String>,
    mention_leftovers_at: Option<Duration>,
}

impl Supervisor {
    /// For a `command` that starts now.
    pub fn new(
        command: Pid,
        session: Pid,
        relay: Relay,
        origin: Instant,
        deadlines: Deadlines,
        limits: TimeLimits,
    ) -> Self {
        Self {
            command,
            session,
            relay,
            notes: Notes::new(),
            origin,
            deadlines,
            limits,
            status: None,
            cause: None,
            requests: StopRequests::default(),
            is_stopping: false,
            has_had_term: false,
            seen_early: SigSet::empty(),
            deferred: Vec::new(),
            time_limit_at: limits.max_time.map(|limit| origin.elapsed() + limit),
            kill_at: None,
            kill_reason: None,
            mention_leftovers_at: None,
        }
    }

    /// Returns how the job ended, and whether it had been told to stop.
    pub fn until_over(mut self, events: &Receiver<Event>) -> (Ending, bool) {
        let mut event = None;
        let status = loop {
            // Children come first: what to do with a signal depends on the command's state.
            let has_children = self.reap();
            match event {
                Some(Event::Update(Update::Renewed(deadlines))) => self.deadlines = deadlines,
                _ if !has_children => {}
                Some(Event::Update(Update::Signal(number))) => self.signalled(number),
                Some(Event::Update(Update::LeaseLost)) => self.lose_lease("the lease is lost"),
                Some(Event::DslockDied) => {
                    (self.cause, self.is_stopping) = (Some(Ending::LeaseLost), true);
                    self.kill_by(self.now(), "dslock has died, so nothing renews the lease".to_owned());
                }
                Some(Event::Start(_) | Event::ChildChanged) | None => {}
            }
            if let Some(status) = self.status.filter(|_| !has_children || !self.has_leftovers()) {
                break status;
            }
            event = events.recv_timeout(self.enforce_deadlines()).ok();
        };
        // After the machine was suspended, the job may have ended past its lease.
        let overran = (self.now() >= self.deadlines.kill).then_some(Ending::LeaseLost);
        self.relay.resume_dslock();
        self.notes.flush();
        (overran.or(self.cause).unwrap_or(status), self.is_stopping)
    }

    fn now(&self) -> Duration {
        self.origin.elapsed()
    }

    /// Does what is due, and returns how long nothing else will be.
    fn enforce_deadlines(&mut self) -> Duration {
        let now = self.now();
        if now >= self.deadlines.term {
            self.lose_lease("the lease was not renewed in time");
        }
        if self.time_limit_at.take_if(|at| now >= *at).is_some() {
            self.time_out();
        }
        if let Some(kill_at) = self.kill_at.filter(|at| now >= *at) {
            self.kill_all();
            return (now - kill_at).clamp(RESCAN, MAX_SLEEP);
        }
        let rescan = self.mention_leftovers_at.map(|_| now + RESCAN);
        let due = [Some(self.deadlines.term), self.time_limit_at, self.kill_at, rescan];
        due.into_iter().flatten().filter(|at| *at > now).map(|at| at - now).fold(MAX_SLEEP, Duration::min)
    }

    /// Collects children's news, and returns whether any child is left.
    fn reap(&mut self) -> bool {
        let (mut status, mut any_ended, mut any_killed) = (None, false, false);
        let has_children = loop {
            match sys::changed_child() {
                Ok(Some((pid, change))) => {
                    any_ended |= ending_of(change).is_some();
                    any_killed |= change.signal() == Some(SIGKILL as i32);
                    if pid == self.command && self.status.or(status).is_none() {
                        status = ending_of(change);
                        if status.is_none() {
                            self.relay.command_paused_or_resumed(change);
                        }
                    }
                }
                Ok(None) => break true,
                Err(_) => break false,
            }
        };
        if any_ended && (self.status.is_some() || status.is_some() && has_children) {
            self.look_for_group_signals();
            // KILL went to the group, so dslock's death is about to show, and the daemons go with it.
            self.is_stopping |= any_killed && !self.relay.has_witness();
        }
        if status.is_some() {
            self.status = status;
            self.mention_leftovers_at = Some(self.now() + MENTION_LEFTOVERS_AFTER);
            self.relay.resume_dslock();
            if self.requests.explain_end_at(self.now()) {
                self.begin_stopping();
            }
        }
        has_children
    }

    /// A signal to the group can end a process before dslock has reported it.
    fn look_for_group_signals(&mut self) {
        for signal in signals::STOP {
            if !sys::inherited().ignored.contains(signal)
                && self.relay.group_got(signal, self.witness_timeout())
            {
                self.seen_early.add(signal);
                self.stop(signal, Some(self.relay.group));
            }
        }
    }

    /// Whether the command, which has ended, left anything that is to be waited for.
    fn has_leftovers(&mut self) -> bool {
        let descendants = tree::descendants();
        // One that has just gone counts too, since it may have forked after the listing.
        let is_work = |it: &&Process| {
            self.is_stopping
                || getsid(Some(it.pid)).ok().is_none_or(|session| session == self.session)
                || it.is_named(process::NESTED_NAME)
        };
        let is_reapable = |it: &Process| it.is_zombie && it.parent == Pid::this();
        let Some(Process { name, pid, .. }) =
            descendants.iter().filter(is_work).find(|it| !it.is_zombie || is_reapable(it))
        else {
            return self.is_stopping;
        };
        let now = self.now();
        if self.mention_leftovers_at.take_if(|at| now >= *at).is_some() && !messages::is_quiet() {
            self.notes.add(if self.is_stopping {
                format!("waiting for {name:?} (pid {pid}) to stop")
            } else {
                format!(
                    "the command has exited; waiting for {name:?} (pid {pid}), which it left in the \
                     background. To leave a daemon running, start it with setsid"
                )
            });
        }
        true
    }

    /// How long the witness may take over an answer.
    fn witness_timeout(&self) -> Duration {
        let next = self.kill_at.unwrap_or(Duration::MAX).min(self.deadlines.term);
        next.saturating_sub(self.now()).min(WITNESS_TIMEOUT)
    }

    fn signalled(&mut self, number: i32) {
        let Ok(signal) = Signal::try_from(number) else { return };
        if self.cause == Some(Ending::LeaseLost) {
            // The job has had TERM, and KILL is on its way.
        } else if self.seen_early.contains(signal) {
            self.seen_early.remove(signal);
        } else if signals::STOP.contains(&signal) {
            let group_got = self.relay.went_to_group(signal, self.witness_timeout());
            self.stop(signal, group_got.then_some(self.relay.group));
        } else if self.status.is_none() {
            self.relay.pass_on(signal, self.command, self.witness_timeout());
        } else if signal == SIGTSTP {
            self.relay.suspend_dslock();
        }
    }

    /// Gives `signal` to each process that has not had it as a member of `signalled_group`.
    fn stop(&mut self, signal: Signal, signalled_group: Option<Pid>) {
        self.deferred.clear();
        // Parents come first, so that no shell goes on to its next command.
        for process in tree::own_descendants() {
            match stop::delivery(signal, &process, self.command, signalled_group) {
                Delivery::Done => {}
                Delivery::Now => drop(kill(process.pid, signal)),
                Delivery::AfterCommand(signal) => self.deferred.push((process, signal)),
            }
        }
        self.has_had_term |= signal == SIGTERM;
        self.requests.add(signal, self.now());
        self.overrule_success(signal);
        if self.requests.are_certain() || self.status.is_some() {
            self.begin_stopping();
        }
    }

    /// What the command left is being cut short, so its success no longer describes the job.
    fn overrule_success(&mut self, signal: Signal) {
        if self.status == Some(Ending::Exited(exit::OK)) && (!self.is_stopping || signal == SIGKILL) {
            self.status = Some(Ending::Killed(signal as i32));
        }
    }

    fn begin_stopping(&mut self) {
        self.is_stopping = true;
        if let Some(grace) = self.limits.kill_after {
            let reason = format!("the job has not stopped within --kill-after {}", duration::show(grace));
            self.kill_by(self.now() + grace, reason);
        }
        if self.status.is_none() || self.deferred.is_empty() {
            return;
        }
        let alive = tree::own_descendants();
        for (process, signal) in mem::take(&mut self.deferred) {
            if alive.iter().any(|it| it.identity() == process.identity() && !it.is_zombie) {
                let _ = kill(process.pid, signal);
                if signal == SIGTERM {
                    let Process { name, pid, .. } = process;
                    self.notes.add(format!("sent TERM to {name:?} (pid {pid}), which ignores INT and QUIT"));
                }
            }
        }
    }

    fn time_out(&mut self) {
        let limit = duration::show(self.limits.max_time.unwrap_or_default());
        // A second TERM would abort a clean-up.
        if !self.has_had_term {
            self.cause = Some(Ending::TimedOut);
            self.terminate(&format!("the job has reached --max-time {limit}"));
            self.begin_stopping();
        }
    }

    fn lose_lease(&mut self, reason: &str) {
        if self.cause.replace(Ending::LeaseLost) == Some(Ending::LeaseLost) {
            return;
        }
        let kill_at = self.deadlines.kill_after_term_at(self.now());
        self.is_stopping = true;
        self.kill_by(kill_at, reason.to_owned());
        if self.now() < kill_at {
            self.terminate(reason);
        }
    }

    fn terminate(&mut self, reason: &str) {
        self.has_had_term = true;
        self.deferred.clear();
        tree::signal_all(&tree::own_descendants(), SIGTERM);
        // A suspended process could not act on it.
        tree::signal_all(&tree::descendants(), SIGCONT);
        self.notes.add(format!("{reason}; sent TERM to the job"));
    }

    fn kill_by(&mut self, moment: Duration, reason: String) {
        if self.kill_at.is_none_or(|earlier| moment < earlier) {
            (self.kill_at, self.kill_reason) = (Some(moment), Some(reason));
        }
    }

    fn kill_all(&mut self) {
        let everything = tree::descendants();
        tree::signal_all(&everything, SIGKILL);
        if everything.iter().any(|it| !it.is_zombie)
            && let Some(reason) = self.kill_reason.take()
        {
            self.overrule_success(SIGKILL);
            self.notes.add(format!("{reason}; sent KILL to the job"));
        }
    }
}

/// `None` if the process has only stopped or continued.
fn ending_of(status: ExitStatus) -> Option<Ending> {
    status.code().map(|code| Ending::Exited(code as u8)).or(status.signal().map(Ending::Killed))
}
