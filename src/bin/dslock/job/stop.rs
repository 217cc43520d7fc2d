//! What HUP, INT, QUIT and TERM mean for a running command, and which of its processes still need to be
//! sent one. All of it is pure.

use std::time::Duration;

use nix::sys::signal::Signal::{self, *};
use nix::unistd::Pid;

use super::process::Process;

/// A command that lives for this long after HUP or QUIT took it for something else, such as a
/// request to reload or to dump its threads.
const SURVIVAL: Duration = Duration::from_secs(1);

/// The signals that a job has had, as far as they ask it to stop.
#[derive(Default)]
pub struct StopRequests {
    is_certain: bool,
    latest: Option<Duration>,
}

impl StopRequests {
    pub fn add(&mut self, signal: Signal, now: Duration) {
        match signal {
            SIGINT | SIGTERM => self.is_certain = true,
            SIGHUP | SIGQUIT => self.latest = Some(now),
            _ => {}
        }
    }

    /// Whether the job is to stop, however long it takes over that.
    pub fn are_certain(&self) -> bool {
        self.is_certain
    }

    /// Whether a command that ends at `now` may have done so because it was asked to.
    pub fn explain_end_at(&self, now: Duration) -> bool {
        self.is_certain || self.latest.is_some_and(|asked| now < asked + SURVIVAL)
    }
}

/// How a stop signal reaches one process.
#[derive(Debug, PartialEq, Eq)]
pub enum Delivery {
    /// It has had the signal, as a member of the group that it was sent to.
    Done,
    Now,
    /// It gets this signal if the command turns out to stop.
    AfterCommand(Signal),
}

/// `signalled_group` is the process group that `signal` went to, unless it went to dslock alone.
pub fn delivery(signal: Signal, process: &Process, command: Pid, signalled_group: Option<Pid>) -> Delivery {
    // A script's `&` makes a process ignore both, so nothing else would tell it that the job is over.
    let is_background = process.ignores(SIGINT) && process.ignores(SIGQUIT);
    match signal {
        SIGINT | SIGQUIT if is_background => Delivery::AfterCommand(SIGTERM),
        _ if signalled_group == Some(process.group) => Delivery::Done,
        // A thread dump must not cost the command its subprocesses.
        SIGQUIT if process.pid != command && !process.handles(SIGQUIT) => Delivery::AfterCommand(SIGQUIT),
        _ => Delivery::Now,
    }
}

#[cfg(test)]
mod tests {
    use super::super::process::bit;
    use super::*;

    #[test]
    fn only_hup_and_quit_can_be_survived() {
        for (signal, at_once, later) in
            [(SIGTERM, true, true), (SIGINT, true, true), (SIGHUP, true, false), (SIGUSR1, false, false)]
        {
            let mut requests = StopRequests::default();
            requests.add(signal, SURVIVAL);
            let explained = [SURVIVAL, 2 * SURVIVAL].map(|end| requests.explain_end_at(end));
            assert_eq!(explained, [at_once, later], "{signal}");
        }
    }

    #[test]
    fn each_process_gets_one_signal_that_it_can_hear() {
        let [command, pid, group, other] = [1, 2, 3, 4].map(Pid::from_raw);
        let (name, started, is_zombie) = (String::new(), 0, false);
        let plain = Process { pid, parent: command, group, name, started, is_zombie, ignored: 0, handled: 0 };
        let java = Process { handled: bit(SIGQUIT), ..plain.clone() };
        let background = Process { ignored: bit(SIGINT) | bit(SIGQUIT), ..plain.clone() };
        for (signal, process, signalled_group, expected) in [
            (SIGTERM, &plain, None, Delivery::Now),
            (SIGTERM, &plain, Some(group), Delivery::Done),
            (SIGTERM, &plain, Some(other), Delivery::Now),
            (SIGTERM, &background, Some(group), Delivery::Done),
            (SIGINT, &background, Some(group), Delivery::AfterCommand(SIGTERM)),
            (SIGQUIT, &java, None, Delivery::Now),
            (SIGQUIT, &plain, None, Delivery::AfterCommand(SIGQUIT)),
            (SIGQUIT, &plain, Some(group), Delivery::Done),
        ] {
            assert_eq!(delivery(signal, process, command, signalled_group), expected, "{signal} {process:?}");
        }
        assert_eq!(delivery(SIGQUIT, &plain, pid, None), Delivery::Now);
    }
}
