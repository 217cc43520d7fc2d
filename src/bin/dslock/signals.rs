//! Signals sent to dslock, as a stream. No handler is installed: they are blocked and waited for.

use std::{io, thread};

use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, kill, raise};
use nix::unistd::Pid;
use tokio::sync::mpsc;

use crate::exit::Failure;
use crate::sys;

/// Signals with which people and supervisors ask a program to stop.
pub const STOP: [Signal; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];
/// Sent to ourselves to mark the end of those that are pending, which all have lower numbers.
const END_MARKER: Signal = SIGVTALRM;
/// Caught so that a job's command can be given them.
const FORWARDED: [Signal; 6] = [SIGUSR1, SIGUSR2, SIGALRM, SIGTSTP, SIGCONT, SIGWINCH];

pub struct Signals(mpsc::UnboundedReceiver<Signal>);

impl Signals {
    /// Call it before any other thread starts, so that they all inherit the mask.
    pub fn catch() -> io::Result<Self> {
        let ignored = sys::inherited().ignored;
        let caught: SigSet = STOP.into_iter().chain(FORWARDED).filter(|&it| !ignored.contains(it)).collect();
        let caught = caught | END_MARKER;
        caught.thread_block()?;
        let (sender, receiver) = mpsc::unbounded_channel();
        thread::Builder::new()
            .spawn(move || while caught.wait().is_ok_and(|it| sender.send(it).is_ok()) {})?;
        Ok(Self(receiver))
    }

    pub async fn next(&mut self) -> Signal {
        match self.0.recv().await {
            Some(signal) => signal,
            None => std::future::pending().await,
        }
    }

    /// The signals that have arrived, also those that the waiting thread has yet to hand over.
    pub async fn drain(&mut self) -> SigSet {
        let mut arrived = SigSet::empty();
        let _ = kill(Pid::this(), END_MARKER);
        while let Some(signal) = self.0.recv().await.filter(|&signal| signal != END_MARKER) {
            arrived.add(signal);
        }
        arrived
    }

    /// The next signal that would have ended the process. The others have their usual effect.
    pub async fn fatal(&mut self) -> Signal {
        loop {
            match self.next().await {
                signal if is_fatal(signal) => return signal,
                SIGTSTP => take_default_action(SIGTSTP),
                _ => {}
            }
        }
    }

    /// The result of `work`, which is dropped if a fatal signal comes first.
    pub async fn unless_fatal<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Failure> {
        tokio::select! {
            biased;
            signal = self.fatal() => Err(Failure::Signal(signal)),
            output = work => Ok(output),
        }
    }
}

/// Whether the default action of this caught signal ends a process.
pub fn is_fatal(signal: Signal) -> bool {
    !matches!(signal, SIGTSTP | SIGCONT | SIGWINCH)
}

/// Lets a caught signal take its default action on this process.
pub fn take_default_action(signal: Signal) {
    let only = SigSet::from(signal);
    // These fail only for a signal that does not exist.
    let _ = only.thread_unblock().and_then(|()| raise(signal)).and_then(|()| only.thread_block());
}
