//! Leader election: a mutex whose holder publishes a value.

use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use serde::{Deserialize, Serialize};

use super::pace::SLOWEST;
use super::{Guard, Lock};
use crate::{Client, Fence, Result};

impl Client {
    /// An election among all who campaign under `name`.
    pub fn election(&self, name: impl AsRef<str>) -> Election {
        Election { client: self.clone(), lock: self.mutex(&name), name: name.as_ref().to_owned() }
    }
}

/// An election. The leader is whoever holds the [`Guard`]; candidates succeed it in order.
#[derive(Clone, Debug)]
pub struct Election {
    client: Client,
    name: String,
    lock: Lock,
}

/// The leader of an election.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Leader {
    /// What it campaigned with, such as its address.
    pub value: String,
    /// Who it is.
    pub owner: String,
    /// Rises with each term.
    pub fence: Fence,
}

impl Election {
    /// The leader's lease, and so how long a crashed leader is missed. See [`Lock::ttl`].
    #[must_use]
    pub fn ttl(self, lease: Duration) -> Self {
        Self { lock: self.lock.ttl(lease), ..self }
    }

    /// Waits to become the leader, with a `value` of up to 1,024 bytes for observers.
    pub async fn campaign(&self, value: impl AsRef<str>) -> Result<Guard> {
        self.candidate(value).lock().await
    }

    /// A candidacy as a [`Lock`], for its other options and ways to wait.
    pub fn candidate(&self, value: impl AsRef<str>) -> Lock {
        self.lock.clone().description(value)
    }

    /// Gives up leadership. Dropping the guard does the same in the background.
    pub async fn resign(&self, leadership: Guard) -> Result<()> {
        leadership.release().await
    }

    /// The present leader, if there is one.
    pub async fn leader(&self) -> Result<Option<Leader>> {
        let holder =
            self.client.status(&self.name).await?.holders.into_iter().find(|holder| !holder.released);
        Ok(holder.map(|holder| Leader {
            value: holder.description,
            owner: holder.owner,
            fence: holder.fence,
        }))
    }

    /// The present leader, and then each change. It reads every 700 ms, so a shorter term can pass
    /// unseen. A store failure is an item, and the stream goes on after it.
    pub fn observe(&self) -> impl Stream<Item = Result<Option<Leader>>> + Send + Unpin + use<> {
        let next = |(election, last, mut pause): (Self, Option<Option<Leader>>, Duration)| async move {
            loop {
                election.client.link.host.sleep(pause).await;
                pause = SLOWEST;
                let leader = election.leader().await;
                let seen = leader.as_ref().ok().cloned();
                if seen.is_none() || seen != last {
                    return Some((leader, (election, seen, pause)));
                }
            }
        };
        stream::unfold((self.clone(), None, Duration::ZERO), next).boxed()
    }
}
