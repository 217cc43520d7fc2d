//! Tells a dslock which locks and keys the `dslock run`s and `dslock once`s around it hold, so that it can
//! re-enter a lock, or refuse a wait that would never end.
//!
//! They pass that down in an environment variable. A variable can outlive its run or be copied elsewhere,
//! so it only says where to look.

use datastore_lock::{Client, Fence, Mode};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::exit::Failure;
use crate::job::tree;
use crate::{describe, output};

const VARIABLE: &str = "DSLOCK_HELD";

/// One enclosing `run` or `once`.
#[derive(Serialize, Deserialize)]
struct Held {
    target: String,
    name: String,
    /// `None` for the key of a `once`.
    fence: Option<u64>,
    /// Whether it asked for the shared lock, which it can have borrowed from an exclusive holder.
    #[serde(default)]
    shared: bool,
    watchdog: i32,
}

impl Held {
    fn watchdog(&self) -> Pid {
        Pid::from_raw(self.watchdog)
    }

    fn is_around_us(&self) -> bool {
        tree::is_ancestor(self.watchdog())
    }
}

/// The nearest run around this process that holds a given lock, or has re-entered it.
pub struct OuterRun {
    pub watchdog: Pid,
    pub fence: Fence,
    /// How the store has the lock.
    pub stored_mode: Mode,
    /// What this run can lend: a reader inside a writer is only a reader.
    pub mode: Mode,
}

/// Outermost first.
#[derive(Default, Serialize, Deserialize)]
pub struct Enclosing(Vec<Held>);

impl Enclosing {
    pub fn from_env() -> Self {
        std::env::var(VARIABLE).ok().and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default()
    }

    /// The variable for a command that runs under one more lock, or without a `fence` under one more key.
    pub fn variable_with(
        mut self,
        client: &Client,
        name: &str,
        fence: Option<Fence>,
        shared: bool,
        watchdog: Pid,
    ) -> (&'static str, String) {
        self.0.push(Held {
            target: client.address().to_owned(),
            name: name.to_owned(),
            fence: fence.map(Fence::get),
            shared,
            watchdog: watchdog.as_raw(),
        });
        (VARIABLE, output::json(&self))
    }

    /// The watchdogs of the runs of `name` around this process, in any target.
    pub fn runs_named(&self, name: &str) -> Vec<Pid> {
        let runs = self.0.iter().filter(|held| held.name == name && held.fence.is_some());
        runs.filter(|held| held.is_around_us()).map(Held::watchdog).collect()
    }

    pub fn mentions(&self, client: &Client, name: &str) -> bool {
        self.named(client, name).any(|held| held.fence.is_some())
    }

    fn named<'a>(&'a self, client: &Client, name: &str) -> impl DoubleEndedIterator<Item = &'a Held> {
        self.0.iter().filter(move |held| held.name == name && held.target == client.address())
    }

    /// Whether this process is part of the command that `once` is running for `key`.
    pub fn is_running(&self, client: &Client, key: &str) -> bool {
        self.named(client, key).any(|held| held.fence.is_none() && held.is_around_us())
    }

    /// `None` unless a run holds `name` whose watchdog would end this process with its lease.
    pub async fn outer_run(&self, client: &Client, name: &str) -> Result<Option<OuterRun>, Failure> {
        if !self.mentions(client, name) {
            return Ok(None);
        }
        let holders = client.status(name).await?.holders;
        // A daemon can have outlived the innermost ones.
        let nearest = self.named(client, name).rfind(|held| held.fence.is_some() && held.is_around_us());
        Ok(nearest.and_then(|held| {
            let holder = holders.iter().find(|it| Some(it.fence.get()) == held.fence && !it.released)?;
            Some(OuterRun {
                watchdog: held.watchdog(),
                fence: holder.fence,
                stored_mode: holder.mode,
                mode: if held.shared { Mode::Shared } else { holder.mode },
            })
        }))
    }

    /// A handle cannot re-enter, since it would outlive the run, and waiting for the run is a deadlock.
    pub async fn refuse_endless_wait(
        &self,
        client: &Client,
        name: &str,
        wanted: Mode,
    ) -> Result<(), Failure> {
        match self.outer_run(client, name).await?.map(|outer| outer.stored_mode) {
            Some(held) if held != wanted || matches!(wanted, Mode::Exclusive | Mode::Permit(1)) => {
                Err(deadlock(name, held, wanted))
            }
            _ => Ok(()),
        }
    }
}

pub fn deadlock(name: &str, held: Mode, wanted: Mode) -> Failure {
    Failure::usage(format!(
        "an enclosing dslock run holds {name:?} ({}), so waiting for it here ({}) would never end",
        describe::mode(held),
        describe::mode(wanted)
    ))
}
