//! Starts the command, in a process that is forked before the lock is granted and then waits.
//!
//! So the command stays in dslock's process group although its parent, the watchdog process, has left that,
//! and only an `exec` stands between the grant and the work.

use std::ffi::OsString;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{self, Command};

use nix::unistd::Pid;

use super::protocol;
use crate::messages::note;
use crate::{exit, sys};

/// What the process writes just before its `exec`, and after one that has failed.
const STARTING: &[u8] = b"s";
const FAILED: &[u8] = b"f";

pub struct Launcher {
    pub pid: Pid,
    socket: UnixStream,
}

impl Launcher {
    /// The caller has one thread. `private` is closed in the new process.
    pub fn fork<T>(words: &[OsString], private: T) -> io::Result<(Self, T)> {
        let (socket, theirs) = UnixStream::pair()?;
        let (pid, (socket, private)) = sys::fork((socket, private), move || {
            if let Some(variables) = protocol::receive(&mut BufReader::new(&theirs)) {
                exec(words, variables, &theirs);
            }
        })?;
        Ok((Self { pid, socket }, private))
    }

    pub fn launch(&self, variables: &[(String, String)]) {
        // If the process has been killed, its status says so.
        let _ = protocol::send(&self.socket, &variables);
    }

    /// Whether the process, which has ended, became the command.
    pub fn has_started(mut self) -> bool {
        let mut written = Vec::new();
        let _ = self.socket.read_to_end(&mut written);
        written == STARTING
    }
}

fn exec(words: &[OsString], variables: Vec<(String, String)>, mut watchdog: &UnixStream) -> ! {
    let mut command = Command::new(&words[0]);
    sys::prepare_child(command.args(&words[1..]).envs(variables));
    // A signal that has come already takes effect here, before the command counts as started.
    let error = match sys::inherited().blocked.thread_set_mask() {
        Ok(()) => watchdog.write_all(STARTING).err().unwrap_or_else(|| command.exec()),
        Err(error) => error.into(),
    };
    let _ = watchdog.write_all(FAILED);
    note(format_args!("cannot run {:?}: {error}", words[0]));
    let code = if error.kind() == io::ErrorKind::NotFound { exit::NOT_FOUND } else { exit::CANNOT_RUN };
    process::exit(code.into())
}
