//! What a lock looks like from outside: its holders, their fences and its waiters. Errors carry these.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// How a lock is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Mode {
    /// Alone: a mutex, the write side of a read-write lock, or leadership.
    Exclusive,
    /// With other readers.
    Shared,
    /// As one permit of a semaphore that has this many.
    Permit(u32),
}

/// A number that rises with each exclusive grant of a name, across releases and takeovers.
///
/// A lease cannot stop a paused process from touching another system. Send the fence along with
/// each write, and have that system refuse one that is lower than the highest it has seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Fence(pub(crate) u64);

impl Fence {
    /// The number. It also fits an `i64`.
    pub fn get(self) -> u64 {
        self.0
    }
}

impl fmt::Display for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A lock at one moment. Its `Display` is one line, with stored text escaped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The lock's name.
    pub name: String,
    /// The holders whose leases have not run out.
    pub holders: Vec<Holder>,
    /// The waiting clients, in order. Each stands for all of its own waiting tasks.
    pub waiters: Vec<Waiter>,
    /// Whether another program wrote the record. Such a lock never expires.
    pub foreign: bool,
    /// In a listing, why the record could not be read. Nobody can take such a lock.
    pub problem: Option<String>,
    /// When this was true, on the store's clock.
    pub as_of: Timestamp,
}

/// One holder of a lock.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Holder {
    /// Who it is; by default the host name and process id.
    pub owner: String,
    /// What it is doing, or a leader's value.
    pub description: String,
    /// How it holds the lock.
    pub mode: Mode,
    /// Its fence.
    pub fence: Fence,
    /// When it was granted. A foreign record may not say.
    pub acquired_at: Option<Timestamp>,
    /// When it ends unless it is renewed. A foreign record never does.
    pub expires_at: Option<Timestamp>,
    /// Whether it has let go, and only its minimum hold remains.
    pub released: bool,
    /// Tells it from the holders that were admitted with it, and so have the same fence.
    pub(crate) grant: String,
}

/// One client that waits for a lock.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Waiter {
    /// Who it is. A status that cost no request of its own, as in an error, may leave this empty.
    pub owner: String,
    /// What it is waiting for.
    pub mode: Mode,
    /// Since when.
    pub since: Timestamp,
}

impl Status {
    /// Whether anyone holds the lock.
    pub fn is_held(&self) -> bool {
        !self.holders.is_empty() || self.problem.is_some()
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the lock {:?} ", self.name)?;
        match (&self.problem, &self.holders[..], self.waiters.first()) {
            (Some(problem), ..) => return write!(f, "cannot be read: {problem}"),
            (_, [], None) => return f.write_str("is free"),
            (_, [], Some(next)) if next.owner.is_empty() => {
                return f.write_str("is being handed to a waiter");
            }
            (_, [], Some(next)) => {
                return write!(f, "is being handed to {:?}, who was waiting for it", next.owner);
            }
            (_, [holder, others @ ..], _) => {
                match self.foreign {
                    true => f.write_str("is held by another program")?,
                    false => write!(f, "is held by {:?}", holder.owner)?,
                }
                if !holder.description.is_empty() {
                    write!(f, " ({:?})", holder.description)?;
                }
                match holder.expires_at {
                    Some(end) => write!(
                        f,
                        " until {end:.0} (in {:.1}s)",
                        end.duration_since(self.as_of).as_secs_f64().max(0.0)
                    )?,
                    None => f.write_str(" and never expires")?,
                }
                if !others.is_empty() {
                    write!(f, " and by {} more", others.len())?;
                }
            }
        }
        match self.waiters.len() {
            0 => Ok(()),
            count => write!(f, ", with {count} waiting"),
        }
    }
}
