//! Taking a lock as the command-line options say, for `acquire` and `run`.

use datastore_lock::{Client, Fence, Guard, Lock, Mode, Result, Status};

use crate::args::{Hold, Wait};
use crate::describe;
use crate::exit::Failure;
use crate::signals::Signals;
use crate::waiting::Waiting;

impl Hold {
    pub(super) fn mode(&self) -> Mode {
        match self.permits {
            Some(permits) => Mode::Permit(permits),
            None if self.shared => Mode::Shared,
            None => Mode::Exclusive,
        }
    }

    pub(super) fn lock(&self, client: &Client, name: &str) -> Lock {
        let mut lock = match self.permits {
            Some(permits) => client.semaphore(name, permits),
            None if self.shared => client.rw_lock(name).read(),
            None => client.mutex(name),
        };
        if let Some(time) = self.hold_at_least {
            lock = lock.hold_at_least(time);
        }
        if let Some(owner) = &self.owner {
            lock = lock.owner(owner);
        }
        if let Some(description) = &self.description {
            lock = lock.description(description);
        }
        lock
    }

    /// Ends the minimum hold of a released grant that was never used, so that another host can do the work.
    pub(super) async fn lift_minimum(&self, client: &Client, name: &str, fence: Fence) -> Result<()> {
        if self.hold_at_least.is_none() {
            return Ok(());
        }
        let mut holders = client.status(name).await?.holders;
        holders.retain(|holder| holder.fence == fence);
        // Permits that were granted together have one fence, and the others' holds must stay.
        match &holders[..] {
            [ours] if ours.released => client.force_release_holder(name, ours).await.map(drop),
            _ => Ok(()),
        }
    }
}

/// Waits for `lock` and says so, unless a signal ends the wait.
pub async fn acquire(lock: Lock, wait: &Wait, signals: &mut Signals) -> Result<Guard, Failure> {
    let waiting = Waiting::new();
    Ok(waiting.during(signals.unless_fatal(request(lock, wait, &waiting))).await??)
}

/// Waits for `lock`, and tells `waiting` who has it.
pub async fn request(lock: Lock, wait: &Wait, waiting: &Waiting) -> Result<Guard> {
    let waiting = waiting.clone();
    let lock = lock.on_wait(move |status: &Status| waiting.set_reason(describe::lock(status)));
    lock.lock_timeout(wait.limit()).await
}
