//! Tells a signal sent to dslock from one sent to its whole process group.
//!
//! The command shares that group, so it has already received Ctrl-C or `kill %1`, and passing those
//! on would deliver them twice. Nothing in a signal says how it was addressed. So an idle process
//! stays in the group with every signal blocked: what is pending there went to the group.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;

use super::{process, system};
use crate::sys;

/// The means to ask the process, which exits when this is dropped.
pub struct Witness {
    socket: UnixStream,
}

impl Witness {
    /// The caller has one thread, and has to reap the process.
    pub fn start() -> io::Result<(Pid, Self)> {
        let (socket, mut theirs) = UnixStream::pair()?;
        sys::fork(Self { socket }, move || {
            let _ = SigSet::all().thread_block();
            system::rename(process::WITNESS_NAME);
            let mut number = [0];
            while theirs.read_exact(&mut number).is_ok() {
                let seen = Signal::try_from(i32::from(number[0])).is_ok_and(sys::take_pending);
                let _ = theirs.write_all(&[seen.into()]);
            }
        })
    }

    /// Whether the group got `signal`. After an error the witness is of no more use.
    pub fn group_got(&mut self, signal: Signal, timeout: Duration) -> io::Result<bool> {
        let mut seen = [0];
        self.socket.set_read_timeout(Some(timeout))?;
        self.socket.write_all(&[signal as u8])?;
        self.socket.read_exact(&mut seen)?;
        // The watchdog is outside the group. If it got the signal too, the sender chose processes
        // by their command line, which the command does not share.
        let chosen_by_name = sys::take_pending(signal);
        Ok(seen == [1] && !chosen_by_name)
    }
}
