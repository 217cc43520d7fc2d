//! Running a command so that nothing of it outlives a lease.
//!
//! ```text
//! dslock              renews the lease, and reports deadlines and signals
//! └─ ds-watchdog      in its own session; adopts orphans and enforces the deadline
//!    ├─ ds-witness    shows which signals went to the whole process group
//!    └─ COMMAND       in dslock's process group, so the shell and the terminal treat it as their own
//! ```

mod launch;
mod protocol;
mod relay;
pub mod terminal;
pub mod tree;
mod watchdog;
mod witness;

use std::ffi::{CStr, OsString};
use std::io::{self, BufReader};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use boot_time::Instant;
use datastore_lock::LossReason;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

pub use self::protocol::Ending;
use self::protocol::{Deadlines, Order, Start};
use crate::exit::{self, Failure, Outcome};
use crate::output::note;
use crate::signals::{ENDING, Signals};
use crate::sys;

/// The process name of a dslock that relies on an outer one's lock. The outer one waits for it.
pub const NESTED_NAME: &CStr = c"dslock-nested";
const MIN_TICK: Duration = Duration::from_millis(5);
const MAX_TICK: Duration = Duration::from_secs(60);

/// What a job runs under.
pub trait Lease {
    /// The time that is safe from now. Renewals increase it.
    fn valid_for(&self) -> Duration;

    async fn lost(&self);
}

/// A command that is ready to start. Dropping it kills whatever still runs, and waits for that.
pub struct Job {
    watchdog: Pid,
    socket: UnixStream,
    origin: Instant,
    /// The signals that dslock got while the command ran.
    received: SigSet,
}

impl Job {
    /// Forks the watchdog, so call it before any thread starts.
    pub fn prepare(command: &[OsString]) -> io::Result<Self> {
        tree::check_visible()?;
        sys::keep_child_statuses()?;
        // For the case that the watchdog is the one to be killed.
        tree::adopt_orphans()?;
        let (dslock, origin) = (Pid::this(), Instant::now());
        let (socket, theirs) = UnixStream::pair()?;
        let (watchdog, socket) = sys::fork(socket, move || {
            if let Err(error) = watchdog::serve(theirs, dslock, command, origin) {
                note(format_args!("cannot supervise the command: {error}"));
            }
        })?;
        Ok(Self { watchdog, socket, origin, received: SigSet::empty() })
    }

    /// The ancestor of everything that the command starts.
    pub fn watchdog(&self) -> Pid {
        self.watchdog
    }

    /// Runs the command under `lease`, of length `ttl`, until it and what it started are over.
    pub async fn run(
        &mut self,
        variables: Vec<(&str, String)>,
        lease: &impl Lease,
        ttl: Duration,
        signals: &mut Signals,
    ) -> io::Result<Ending> {
        let terminal = terminal::Saved::now();
        let mut reports = BufReader::new(self.socket.try_clone()?);
        let mut report = tokio::task::spawn_blocking(move || protocol::receive(&mut reports));
        let mut deadlines = self.deadlines(lease, ttl);
        let variables = variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        self.tell(&Start { variables, deadlines });

        let mut lost = false;
        let ending = loop {
            // Renewals are not announced, so look more often as the time runs out.
            let tick = (deadlines.term.saturating_sub(self.origin.elapsed()) / 8).clamp(MIN_TICK, MAX_TICK);
            tokio::select! {
                biased;
                ending = &mut report => break ending?,
                signal = signals.next() => {
                    self.received.add(signal);
                    self.tell(&Order::Signal(signal as i32));
                }
                () = lease.lost(), if !lost => {
                    lost = true;
                    self.tell(&Order::End);
                }
                () = tokio::time::sleep(tick), if !lost => {
                    let latest = self.deadlines(lease, ttl);
                    if latest.term > deadlines.term {
                        deadlines = latest;
                        self.tell(&Order::Extend(deadlines));
                    }
                }
            }
        };
        // Ctrl-C may have ended the command before we heard of it.
        self.received.extend(&signals.drain().await);
        if ending.is_none() {
            self.kill_orphans().await;
            note("the watchdog process died, so the command was killed");
        }
        if let Some(terminal) = terminal.filter(|_| !matches!(ending, Some(Ending::Exited(_)))) {
            terminal.restore();
        }
        Ok(ending.unwrap_or(Ending::Killed(Signal::SIGKILL as i32)))
    }

    pub fn was_asked_to_end(&self) -> bool {
        ENDING.into_iter().any(|signal| self.received.contains(signal))
    }

    /// What dslock exits with after `ending`, or `None` if the job was cut.
    pub fn outcome(&self, ending: Ending) -> Option<Outcome> {
        match ending {
            Ending::Exited(code) => Some(Ok(code)),
            Ending::Killed(number)
                if number == Signal::SIGINT as i32 && self.received.contains(Signal::SIGINT) =>
            {
                Some(Err(Failure::Signal(Signal::SIGINT)))
            }
            Ending::Killed(number) => Some(Ok(exit::after_signal(number))),
            Ending::Cut => None,
        }
    }

    fn deadlines(&self, lease: &impl Lease, ttl: Duration) -> Deadlines {
        // The clock is read first, so that a pause between the two readings errs on the safe side.
        let now = self.origin.elapsed();
        now.checked_add(lease.valid_for()).map_or(Deadlines::NEVER, |expiry| Deadlines::before(expiry, ttl))
    }

    /// If the watchdog is gone, its missing report says so.
    fn tell(&self, message: &impl serde::Serialize) {
        // In case someone has stopped it.
        let _ = kill(self.watchdog, Signal::SIGCONT);
        let _ = protocol::send(&self.socket, message);
    }

    async fn kill_orphans(&self) {
        loop {
            let orphans = tree::descendants_since(self.watchdog);
            if orphans.iter().all(|it| it.is_zombie) {
                return;
            }
            tree::signal_all(&orphans, Signal::SIGKILL);
            tokio::time::sleep(MIN_TICK).await;
        }
    }
}

/// The failure of a job that was ended for the loss of `what`. The watchdog acts before the lease
/// is over, so there may be no reason yet.
pub fn cut(what: &str, reason: Option<LossReason>) -> Failure {
    let reason = reason.map_or("its lease was not renewed in time".to_owned(), |it| it.to_string());
    Failure::Said(exit::LOST, format!("lost {what}: {reason}; the command was stopped"))
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        let _ = kill(self.watchdog, Signal::SIGCONT);
        let _ = waitpid(self.watchdog, None);
    }
}
