//! Leaving the terminal usable after a command that was killed.
//!
//! A shell does this when its own child dies of a signal, but its child is dslock, which exits.

use std::fs::File;
use std::io::{self, IsTerminal};

use nix::sys::signal::{SigSet, Signal, killpg};
use nix::sys::termios::{SetArg, Termios, tcgetattr, tcsetattr};
use nix::unistd::{getpgrp, tcgetpgrp, tcsetpgrp};

/// The controlling terminal, if there is one.
pub fn controlling() -> Option<File> {
    File::open("/dev/tty").ok()
}

pub struct Saved {
    terminal: File,
    modes: Termios,
}

impl Saved {
    /// `None` in the background or ahead of a pager, where the modes are another program's.
    pub fn now() -> Option<Self> {
        let terminal = io::stdout().is_terminal().then(controlling)??;
        let modes = tcgetattr(&terminal).ok()?;
        (tcgetpgrp(&terminal) == Ok(getpgrp())).then_some(Self { terminal, modes })
    }

    pub fn restore(self) {
        let Ok(foreground) = tcgetpgrp(&self.terminal) else { return };
        // A command with job control of its own may have died with the terminal in its hands.
        let abandoned = killpg(foreground, None) == Err(nix::Error::ESRCH);
        if foreground == getpgrp() || abandoned {
            let _ = SigSet::from(Signal::SIGTTOU).thread_block();
            let _ = tcsetpgrp(&self.terminal, getpgrp());
            let _ = tcsetattr(&self.terminal, SetArg::TCSANOW, &self.modes);
        }
    }
}
