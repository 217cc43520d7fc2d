//! Runs a *job*, which is a command and everything that it starts, so that nothing of it outlives a lease.
//!
//! ```text
//! dslock              renews the lease, and reports deadlines and signals
//! ├─ ds-witness       shows which signals went to the whole process group
//! └─ ds-watchdog      in its own session; adopts orphans, passes signals on and enforces the deadlines
//!    └─ COMMAND       in dslock's process group, so the shell and the terminal treat it as their own
//! ```

mod deadlines;
mod launch;
mod lease;
mod notes;
pub mod process;
mod protocol;
mod relay;
mod stop;
mod supervisor;
pub mod system;
pub mod terminal;
pub mod tree;
mod turn;
mod watchdog;
mod witness;

use std::ffi::OsString;
use std::io::{self, BufReader};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use boot_time::Instant;
use datastore_lock::LossReason;
use futures_util::FutureExt;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

pub use self::lease::Lease;
use self::process::{Identity, Process};
pub use self::protocol::{Ending, Report};
use self::protocol::{Start, Update};
use self::stop::StopRequests;
use self::turn::Turns;
use self::witness::Witness;
use crate::args::TimeLimits;
use crate::exit::{self, Failure, Outcome};
use crate::messages::note;
use crate::signals::{self, Signals};
use crate::sys;

const MIN_TICK: Duration = Duration::from_millis(5);
const MAX_TICK: Duration = Duration::from_mins(1);

/// A command that is ready to start. Dropping it kills whatever still runs, and waits for that.
pub struct Job {
    watchdog: Pid,
    witness: Pid,
    socket: UnixStream,
    turns: Turns,
    origin: Instant,
    /// The signals that dslock got while the command ran.
    received: SigSet,
    /// Why the lease was over when the job was. The watchdog acts before that, so there may be no reason.
    loss: Option<LossReason>,
}

impl Job {
    /// Forks the helpers, so call it before any thread starts. `outer_runs` are the watchdogs of the runs
    /// whose lock the job may re-enter.
    pub fn prepare(command: &[OsString], limits: TimeLimits, outer_runs: &[Pid]) -> io::Result<Self> {
        system::check_visible()?;
        sys::keep_child_statuses()?;
        // For the case that the watchdog is the one to be killed.
        system::adopt_orphans()?;
        let (dslock, origin) = (Pid::this(), Instant::now());
        let (witness_pid, witness) = Witness::start()?;
        // Shared with the watchdog alone: whichever of us is killed, the other keeps the turn until the job is over.
        let turns = Turns::open(outer_runs);
        let (socket, theirs) = UnixStream::pair()?;
        let (watchdog, socket) = sys::fork(socket, move || {
            if let Err(error) = watchdog::serve(theirs, witness, dslock, command, limits, origin) {
                note(format_args!("cannot supervise the command: {error}"));
            }
            // dslock does so too, but may be the one that was killed.
            system::remove_lock_file(Pid::this());
        })?;
        Ok(Self {
            watchdog,
            witness: witness_pid,
            socket,
            turns,
            origin,
            received: SigSet::empty(),
            loss: None,
        })
    }

    /// The ancestor of everything that the command starts.
    pub fn watchdog(&self) -> Pid {
        self.watchdog
    }

    /// Waits until the other jobs that re-enter `outer_run`'s lock leave room. The turn lasts as long as this job.
    pub async fn take_turn(&self, outer_run: Pid, shared: bool) -> io::Result<()> {
        self.turns.take(outer_run, shared).await
    }

    /// Runs the command under `lease` until it and what it started are over.
    pub async fn run(
        &mut self,
        variables: Vec<(&str, String)>,
        lease: &Lease,
        signals: &mut Signals,
    ) -> io::Result<Report> {
        self.received = signals.drain().await;
        if let Some(signal) = self.received.iter().find(|&signal| signals::is_fatal(signal)) {
            return Ok(Report::never_started(Ending::Killed(signal as i32)));
        }
        let terminal = terminal::Saved::now();
        let mut reports = BufReader::new(self.socket.try_clone()?);
        let mut deadlines = lease.deadlines(self.origin);
        let variables = variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        let was_told = self.tell(&Start { variables, deadlines });
        for signal in &self.received {
            self.tell(&Update::Signal(signal as i32));
        }
        let mut report = tokio::task::spawn_blocking(move || {
            (protocol::receive::<Identity>(&mut reports), protocol::receive::<Report>(&mut reports))
        });

        let (mut lost, mut requests) = (false, StopRequests::default());
        let (command, report) = loop {
            // Renewals are not announced, so look more often as the time runs out.
            let tick = (deadlines.term.saturating_sub(self.origin.elapsed()) / 8).clamp(MIN_TICK, MAX_TICK);
            tokio::select! {
                biased;
                report = &mut report => break report?,
                signal = signals.next() => {
                    self.received.add(signal);
                    requests.add(signal, self.origin.elapsed());
                    self.tell(&Update::Signal(signal as i32));
                }
                _ = lease.lost(), if !lost => {
                    lost = true;
                    self.tell(&Update::LeaseLost);
                }
                () = tokio::time::sleep(tick), if !lost => {
                    let latest = lease.deadlines(self.origin);
                    if latest.term > deadlines.term {
                        deadlines = latest;
                        self.tell(&Update::Renewed(deadlines));
                    }
                }
            }
        };
        // Ctrl-C may have ended the command before we, or the watchdog, heard of it.
        for signal in &signals.drain().await {
            self.received.add(signal);
            requests.add(signal, self.origin.elapsed());
        }
        self.loss = lease.lost().now_or_never();
        let mut report = match (report, command) {
            (Some(report), _) => report,
            (None, Some(command)) if was_told => self.kill_orphans(command).await,
            (None, _) => {
                note("the watchdog process died, so the command was not started");
                Report::never_started(Ending::Killed(Signal::SIGKILL as i32))
            }
        };
        report.stopped |= requests.explain_end_at(self.origin.elapsed());
        if let Some(terminal) = terminal.filter(|_| !matches!(report.ending, Ending::Exited(_))) {
            terminal.restore();
        }
        Ok(report)
    }

    /// A signal that can mean "stop", if the command got one.
    pub fn stop_signal(&self) -> Option<Signal> {
        signals::STOP.into_iter().find(|&signal| self.received.contains(signal))
    }

    /// What dslock exits with after `report`. `held` names what the job ran under.
    pub fn outcome(&self, report: Report, held: &str) -> Outcome {
        match report.ending {
            Ending::Exited(code) => Ok(code),
            Ending::Killed(number)
                if number == Signal::SIGINT as i32 && self.received.contains(Signal::SIGINT) =>
            {
                Err(Failure::Signal(Signal::SIGINT))
            }
            Ending::Killed(number) => Ok(exit::after_signal(number)),
            Ending::TimedOut => Ok(exit::TIMED_OUT),
            Ending::LeaseLost => {
                let reason = self.loss.as_ref().map(ToString::to_string);
                let reason = reason.as_deref().unwrap_or("its lease was not renewed in time");
                let fate = if report.started { "was stopped" } else { "was not started" };
                Err(Failure::Error(exit::LOST, format!("lost {held}: {reason}; the command {fate}")))
            }
        }
    }

    /// Whether the watchdog can have got `message`. If it is gone, its missing report says so too.
    fn tell(&self, message: &impl serde::Serialize) -> bool {
        // In case someone has stopped it.
        let _ = kill(self.watchdog, Signal::SIGCONT);
        protocol::send(&self.socket, message).is_ok()
    }

    /// Ends a job whose watchdog has died. Where nothing adopts orphans, only `command` leads to them.
    async fn kill_orphans(&self, command: Identity) -> Report {
        let mut stopped = Vec::new();
        loop {
            let known = |it: &Process| it.identity() == command || stopped.contains(&it.identity());
            match tree::orphans(self.watchdog, known) {
                Some(orphans) if orphans.iter().all(|it| it.is_zombie) => break,
                Some(orphans) => {
                    // STOP comes a listing earlier, or a child forked just ahead of the KILL could be lost.
                    for it in &orphans {
                        let is_stopped = stopped.contains(&it.identity());
                        let _ = kill(it.pid, if is_stopped { Signal::SIGKILL } else { Signal::SIGSTOP });
                    }
                    stopped = orphans.iter().map(Process::identity).collect();
                }
                None => {}
            }
            tokio::time::sleep(MIN_TICK).await;
        }
        note("the watchdog process died, so the command was killed if it still ran");
        Report { ending: Ending::Killed(Signal::SIGKILL as i32), started: true, stopped: true }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        let _ = kill(self.watchdog, Signal::SIGCONT);
        sys::kill_child(self.witness);
        let _ = waitpid(self.watchdog, None);
        system::remove_lock_file(self.watchdog);
    }
}
