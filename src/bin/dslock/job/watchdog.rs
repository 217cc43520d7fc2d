//! The command's parent: it holds the deadline, and ends the job whatever becomes of dslock.
//!
//! It lives in a session of its own, so that what stops or kills the job's process group misses it.

use std::ffi::OsString;
use std::io::{self, BufReader};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use boot_time::Instant;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, getsid, setsid};

use super::launch::Launcher;
use super::protocol::{self, Deadlines, Ending, Order, Start};
use super::relay::Relay;
use super::witness::Witness;
use super::{NESTED_NAME, tree};
use crate::output::note;
use crate::{exit, signals, sys};

/// Timers stand still while the machine is suspended; short naps notice that soon after.
const NAP: Duration = Duration::from_millis(250);
/// Nothing announces that a process has detached, or has forked just ahead of its KILL.
const RESCAN: Duration = Duration::from_millis(20);
const MENTION_LEFTOVERS_AFTER: Duration = Duration::from_secs(1);
const WITNESS_PATIENCE: Duration = Duration::from_secs(1);

/// The whole life of the watchdog process.
pub fn serve(socket: UnixStream, dslock: Pid, command: &[OsString], origin: Instant) -> io::Result<()> {
    SigSet::all().thread_block()?;
    tree::rename(c"ds-watchdog");
    tree::adopt_orphans()?;
    let (witness, socket) = Witness::start(socket)?;
    let (launcher, (witness, socket)) = Launcher::fork(command, (witness, socket))?;
    let mut relay = Relay::new(dslock, witness);
    let session = getsid(None)?;
    setsid()?;

    let mut orders = BufReader::new(socket.try_clone()?);
    let ending = match protocol::receive(&mut orders) {
        Some(Start { variables, deadlines }) if origin.elapsed() < deadlines.term => {
            let events = listen(orders)?;
            let (command, phase) = (launcher.launch(&variables), Phase::Running);
            Watch { origin, deadlines, command, session, relay, phase, ending: None, asked_to_end: false }
                .until_over(&events)
        }
        _ => {
            sys::kill_child(launcher.pid);
            relay.dismiss_witness();
            Ending::Cut
        }
    };
    // If dslock is gone, there is nobody to tell.
    let _ = protocol::send(&socket, &ending);
    Ok(())
}

enum Event {
    Order(Order),
    DslockDied,
    ChildChanged,
}

fn listen(mut orders: BufReader<UnixStream>) -> io::Result<Receiver<Event>> {
    let (sender, events) = mpsc::channel();
    let children = sender.clone();
    thread::Builder::new().spawn(move || {
        while SigSet::from(Signal::SIGCHLD).wait().is_ok() && children.send(Event::ChildChanged).is_ok() {}
    })?;
    thread::Builder::new().spawn(move || {
        while let Some(order) = protocol::receive(&mut orders) {
            let _ = sender.send(Event::Order(order));
        }
        let _ = sender.send(Event::DslockDied);
    })?;
    Ok(events)
}

#[derive(Clone, Copy)]
enum Phase {
    Running,
    /// The command has exited and its background processes have not. They are mentioned once.
    Lingering {
        mention_at: Option<Duration>,
    },
    /// Everything has had TERM.
    Ending {
        kill_at: Duration,
    },
}

struct Watch {
    origin: Instant,
    deadlines: Deadlines,
    command: Pid,
    /// dslock's session. A process that has left it is a daemon.
    session: Pid,
    relay: Relay,
    phase: Phase,
    ending: Option<Ending>,
    asked_to_end: bool,
}

impl Watch {
    fn until_over(mut self, events: &Receiver<Event>) -> Ending {
        let mut event = None;
        loop {
            // Children come first: what to do with a signal depends on the command's state.
            let has_children = self.reap();
            if let Some(ending) = self.ending
                && (!has_children || self.only_daemons_remain())
            {
                self.relay.resume_dslock();
                return ending;
            }
            match event {
                Some(Event::Order(Order::Extend(deadlines))) => self.deadlines = deadlines,
                Some(Event::Order(Order::Signal(number))) => self.signalled(number),
                Some(Event::Order(Order::End)) => self.cut(),
                Some(Event::DslockDied) => {
                    self.phase = Phase::Ending { kill_at: self.origin.elapsed() };
                    self.ending = Some(Ending::Cut);
                }
                Some(Event::ChildChanged) | None => {}
            }
            event = events.recv_timeout(self.enforce_deadlines()).ok();
        }
    }

    /// Does what is due, and returns how long nothing else will be.
    fn enforce_deadlines(&mut self) -> Duration {
        let now = self.origin.elapsed();
        match self.phase {
            Phase::Ending { kill_at } if now >= kill_at => {
                tree::signal_all(&tree::descendants(), Signal::SIGKILL);
                (now - kill_at).clamp(RESCAN, NAP)
            }
            Phase::Ending { kill_at } => (kill_at - now).min(NAP),
            _ if now >= self.deadlines.term => {
                self.cut();
                Duration::ZERO
            }
            Phase::Lingering { mention_at: Some(_) } => (self.deadlines.term - now).min(RESCAN),
            Phase::Lingering { mention_at: None } | Phase::Running => (self.deadlines.term - now).min(NAP),
        }
    }

    /// Collects children's news, and returns whether any child is left.
    fn reap(&mut self) -> bool {
        let mut command_ended = None;
        let has_children = loop {
            match sys::changed_child() {
                Ok(Some((pid, status))) => {
                    let is_command = pid == self.command && matches!(self.phase, Phase::Running);
                    match ending_of(status) {
                        Some(ending) if is_command => {
                            command_ended = Some(ending);
                            self.relay.dismiss_witness();
                        }
                        Some(_) => self.relay.child_ended(pid),
                        None if is_command => self.relay.command_paused_or_resumed(status),
                        None => {}
                    }
                }
                Ok(None) => break true,
                Err(_) => break false,
            }
        };
        if let Some(ending) = command_ended {
            // After the machine was suspended, the command may have ended past its lease.
            self.ending =
                Some(if self.origin.elapsed() < self.deadlines.kill { ending } else { Ending::Cut });
            self.phase =
                Phase::Lingering { mention_at: Some(self.origin.elapsed() + MENTION_LEFTOVERS_AFTER) };
            self.relay.resume_dslock();
            if has_children && (self.asked_to_end || matches!(ending, Ending::Killed(_))) {
                self.terminate();
            }
        }
        has_children
    }

    fn only_daemons_remain(&mut self) -> bool {
        let Phase::Lingering { mention_at } = self.phase else { return false };
        let descendants = tree::descendants();
        // One that has just gone counts too, since it may have forked after the listing.
        let is_work = |it: &&tree::Process| {
            getsid(Some(it.pid)).ok().is_none_or(|session| session == self.session)
                || it.name.as_bytes() == NESTED_NAME.to_bytes()
        };
        let is_reapable = |it: &tree::Process| it.is_zombie && it.parent == Pid::this();
        let Some(leftover) = descendants.iter().filter(is_work).find(|it| !it.is_zombie || is_reapable(it))
        else {
            return true;
        };
        if mention_at.is_some_and(|moment| self.origin.elapsed() >= moment) {
            let message = format!(
                "the command has exited; waiting for {:?} (pid {}), which it left in the background. \
                 To leave a daemon running, start it with setsid",
                leftover.name, leftover.pid
            );
            // A full pipe or a paused terminal must not hold up the deadline.
            let _ = thread::Builder::new().spawn(|| note(message));
            self.phase = Phase::Lingering { mention_at: None };
        }
        false
    }

    fn signalled(&mut self, number: i32) {
        let Ok(signal) = Signal::try_from(number) else { return };
        self.asked_to_end |= signals::ENDING.contains(&signal);
        match self.phase {
            Phase::Running => {
                let spare = self.deadlines.term.saturating_sub(self.origin.elapsed());
                self.relay.pass_on(signal, self.command, spare.min(WITNESS_PATIENCE));
            }
            // The work is cut short, so the command's success no longer describes it.
            Phase::Lingering { .. } if self.asked_to_end => {
                if self.ending == Some(Ending::Exited(exit::OK)) {
                    self.ending = Some(Ending::Killed(number));
                }
                self.terminate();
            }
            Phase::Lingering { .. } if signal == Signal::SIGTSTP => self.relay.suspend_dslock(),
            Phase::Lingering { .. } | Phase::Ending { .. } => {}
        }
    }

    fn cut(&mut self) {
        if !matches!(self.phase, Phase::Ending { .. }) {
            self.ending = Some(Ending::Cut);
            self.terminate();
        }
    }

    fn terminate(&mut self) {
        let now = self.origin.elapsed();
        let kill_at = self.deadlines.kill_after_term_at(now);
        self.phase = Phase::Ending { kill_at };
        self.relay.dismiss_witness();
        if now < kill_at {
            let everything = tree::descendants();
            tree::signal_all(&everything, Signal::SIGTERM);
            // A suspended process could not act on it.
            tree::signal_all(&everything, Signal::SIGCONT);
        }
    }
}

/// `None` if the process has only stopped or continued.
fn ending_of(status: ExitStatus) -> Option<Ending> {
    status.code().map(|code| Ending::Exited(code as u8)).or(status.signal().map(Ending::Killed))
}
