//! The watchdog: a child process of dslock that starts the command, and ends it and all that it started
//! whatever becomes of dslock.
//!
//! It lives in a session of its own, so that what stops or kills the command's process group misses it.

use std::ffi::OsString;
use std::io::{self, BufReader};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use boot_time::Instant;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, getsid, setsid};

use super::launch::Launcher;
use super::protocol::{self, Ending, Report, Start};
use super::relay::Relay;
use super::supervisor::{Event, Supervisor};
use super::witness::Witness;
use super::{process, system};
use crate::args::TimeLimits;
use crate::sys;

/// The whole life of the watchdog process.
pub fn serve(
    socket: UnixStream,
    witness: Witness,
    dslock: Pid,
    command: &[OsString],
    limits: TimeLimits,
    origin: Instant,
) -> io::Result<()> {
    SigSet::all().thread_block()?;
    system::rename(process::WATCHDOG_NAME);
    system::adopt_orphans()?;
    let (launcher, (witness, socket)) = Launcher::fork(command, (witness, socket))?;
    let relay = Relay::new(dslock, witness);
    let session = getsid(None)?;
    setsid()?;
    // Before the command can start, so that dslock can end it if this process is killed.
    let child = system::process(launcher.pid).ok_or_else(|| io::Error::other("its process is not listed"))?;
    let is_known = protocol::send(&socket, &child.identity()).is_ok();

    // The threads start while dslock is still asking for the lock.
    let events = listen(BufReader::new(socket.try_clone()?))?;
    let start = events.iter().find(|event| !matches!(event, Event::ChildChanged));
    let report = match start {
        Some(Event::Start(Start { variables, deadlines }))
            if is_known && origin.elapsed() < deadlines.term =>
        {
            launcher.launch(&variables);
            let supervisor = Supervisor::new(launcher.pid, session, relay, origin, deadlines, limits);
            let (ending, stopped) = supervisor.until_over(&events);
            Report { ending, stopped, started: launcher.has_started() }
        }
        _ => {
            sys::kill_child(launcher.pid);
            Report::never_started(Ending::LeaseLost)
        }
    };
    // If dslock is gone, there is nobody to tell.
    let _ = protocol::send(&socket, &report);
    Ok(())
}

fn listen(mut dslock: BufReader<UnixStream>) -> io::Result<Receiver<Event>> {
    let (sender, events) = mpsc::channel();
    let children = sender.clone();
    thread::Builder::new().spawn(move || {
        while SigSet::from(Signal::SIGCHLD).wait().is_ok() && children.send(Event::ChildChanged).is_ok() {}
    })?;
    thread::Builder::new().spawn(move || {
        let mut event = protocol::receive(&mut dslock).map(Event::Start);
        while event.is_some_and(|event| sender.send(event).is_ok()) {
            event = protocol::receive(&mut dslock).map(Event::Update);
        }
        let _ = sender.send(Event::DslockDied);
    })?;
    Ok(events)
}
