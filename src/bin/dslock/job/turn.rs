//! Makes the `dslock run`s that re-enter one outer run's lock take turns.
//!
//! Every run has a file, on which those nested directly in it take an advisory lock: shared for a
//! reader, and otherwise exclusive. So runs side by side exclude each other, and a chain of nested runs
//! locks another file at each level.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::io;
use std::time::Duration;

use nix::unistd::Pid;

use super::{system, tree};

/// A blocking call could not be cancelled.
const POLL: Duration = Duration::from_millis(10);

/// The files of the outer runs, each of which is known by its watchdog process.
///
/// Nothing unlocks them. A turn ends when the last process that shares the open file has closed it.
pub struct Turns(HashMap<Pid, io::Result<File>>);

impl Turns {
    /// A file that cannot be opened is an error only once a turn on it is needed.
    pub fn open(outer_runs: &[Pid]) -> Self {
        Self(outer_runs.iter().map(|&watchdog| (watchdog, system::open_lock_file(watchdog))).collect())
    }

    /// Waits for a turn in `outer_run`. Dropping the future takes none.
    pub async fn take(&self, outer_run: Pid, shared: bool) -> io::Result<()> {
        let failed = |error: &io::Error| io::Error::other(format!("cannot re-enter the lock: {error}"));
        let ended = || failed(&io::Error::other("the enclosing dslock run has ended"));
        let file = self.0.get(&outer_run).ok_or_else(ended)?.as_ref().map_err(failed)?;
        loop {
            match if shared { file.try_lock_shared() } else { file.try_lock() } {
                // If that run was killed during the wait, it has no turn left to lend.
                Ok(()) => return if tree::is_ancestor(outer_run) { Ok(()) } else { Err(ended()) },
                Err(TryLockError::WouldBlock) => tokio::time::sleep(POLL).await,
                Err(TryLockError::Error(error)) => return Err(failed(&error)),
            }
        }
    }
}
