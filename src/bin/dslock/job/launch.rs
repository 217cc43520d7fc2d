//! The process that becomes the command.
//!
//! It is forked ahead of time, so that the watchdog has left its process group before the command
//! begins, and so that only an `exec` stands between the grant and the work.

use std::ffi::OsString;
use std::io::{self, BufReader};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{self, Command};

use nix::unistd::Pid;

use super::protocol;
use crate::output::note;
use crate::{exit, sys};

pub struct Launcher {
    pub pid: Pid,
    socket: UnixStream,
}

impl Launcher {
    /// The caller has one thread. `private` is closed in the new process.
    pub fn fork<T>(words: &[OsString], private: T) -> io::Result<(Self, T)> {
        let (socket, theirs) = UnixStream::pair()?;
        let (pid, (socket, private)) = sys::fork((socket, private), move || {
            if let Some(variables) = protocol::receive(&mut BufReader::new(theirs)) {
                exec(words, variables);
            }
        })?;
        Ok((Self { pid, socket }, private))
    }

    pub fn launch(self, variables: &[(String, String)]) -> Pid {
        // If the process has been killed, its status says so.
        let _ = protocol::send(&self.socket, &variables);
        self.pid
    }
}

fn exec(words: &[OsString], variables: Vec<(String, String)>) -> ! {
    let mut command = Command::new(&words[0]);
    sys::prepare_child(command.args(&words[1..]).envs(variables));
    let error = command.exec();
    note(format_args!("cannot run {:?}: {error}", words[0]));
    let code = if error.kind() == io::ErrorKind::NotFound { exit::NOT_FOUND } else { exit::CANNOT_RUN };
    process::exit(code.into())
}
