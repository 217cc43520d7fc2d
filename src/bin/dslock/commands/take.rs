//! Taking a lock as the options say, for `acquire` and `run`.

use std::sync::Arc;

use datastore_lock::{Client, Guard, Lock, Mode, Status};

use crate::args::{Hold, Wait};
use crate::exit::Failure;
use crate::progress::Progress;
use crate::signals::Signals;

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
}

pub async fn take(lock: Lock, wait: &Wait, signals: &mut Signals) -> Result<Guard, Failure> {
    let spinner = Arc::new(Progress::spinner());
    let shown = spinner.clone();
    let lock = lock.on_wait(move |status: &Status| shown.show(format_args!("waiting: {status}")));
    let taken = signals
        .unless_fatal(async {
            match wait.limit() {
                Some(limit) => lock.lock_timeout(limit).await,
                None => lock.lock().await,
            }
        })
        .await;
    spinner.clear();
    Ok(taken??)
}
