//! What the `run`s and `once`s around this process hold, which they pass down in the environment.
//!
//! A variable can outlive its run or be copied elsewhere, so it only says where to look.

use datastore_lock::{Client, Holder, Mode};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::describe;
use crate::exit::Failure;
use crate::job::tree;

const VARIABLE: &str = "DSLOCK_HELD";

#[derive(Serialize, Deserialize)]
struct Held {
    target: String,
    name: String,
    /// `None` for the key of a `once`.
    fence: Option<u64>,
    watchdog: i32,
}

impl Held {
    fn is_around_us(&self) -> bool {
        tree::is_ancestor(Pid::from_raw(self.watchdog))
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Enclosing(Vec<Held>);

impl Enclosing {
    pub fn from_env() -> Self {
        std::env::var(VARIABLE).ok().and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default()
    }

    /// The variable for a command that runs under one more lock or key.
    pub fn and(
        mut self,
        client: &Client,
        name: &str,
        fence: Option<u64>,
        watchdog: Pid,
    ) -> (&'static str, String) {
        self.0.push(Held {
            target: client.address().to_owned(),
            name: name.to_owned(),
            fence,
            watchdog: watchdog.as_raw(),
        });
        (VARIABLE, crate::output::json(&self))
    }

    pub fn mentions(&self, client: &Client, name: &str) -> bool {
        self.innermost(client, name).is_some()
    }

    fn innermost(&self, client: &Client, name: &str) -> Option<&Held> {
        self.named(client, name).rfind(|held| held.fence.is_some())
    }

    fn named<'a>(&'a self, client: &Client, name: &str) -> impl DoubleEndedIterator<Item = &'a Held> {
        self.0.iter().filter(move |held| held.name == name && held.target == client.address())
    }

    /// Whether this process is part of the command that `once` is running for `key`.
    pub fn is_running(&self, client: &Client, key: &str) -> bool {
        self.named(client, key).any(|held| held.fence.is_none() && held.is_around_us())
    }

    /// The holder of `name`, if that is a run whose watchdog would end this process with its lease.
    pub async fn holder(&self, client: &Client, name: &str) -> Result<Option<Holder>, Failure> {
        let Some(held) = self.innermost(client, name) else { return Ok(None) };
        let is_ours = |holder: &Holder| Some(holder.fence.get()) == held.fence && !holder.released;
        let holder = client.status(name).await?.holders.into_iter().find(is_ours);
        Ok(holder.filter(|_| held.is_around_us()))
    }

    /// A handle cannot re-enter, since it would outlive the run, and waiting for the run is a deadlock.
    pub async fn refuse_endless_wait(
        &self,
        client: &Client,
        name: &str,
        wanted: Mode,
    ) -> Result<(), Failure> {
        match self.holder(client, name).await? {
            Some(outer) if outer.mode != wanted || matches!(wanted, Mode::Exclusive | Mode::Permit(1)) => {
                Err(deadlock(name, outer.mode, wanted))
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
