//! Looking at locks, and breaking them.

use futures_util::{Stream, StreamExt, TryStreamExt, stream};

use super::Status;
use super::state::State;
use crate::limits::{MAX_NAME_BYTES, check_name, check_size};
use crate::store::{Cell, Decision, Key, Reading, View, is_newer_format};
use crate::{Client, Error, Result};

impl Client {
    /// Who holds the lock `name`, and who waits for it.
    pub async fn status(&self, name: &str) -> Result<Status> {
        check_name("lock name", name)?;
        Ok(Status::of(&self.link.read(self.locks.key(name)).await?))
    }

    /// The locks that are held or waited for and whose names start with `prefix`, in order of name.
    /// They are read a page at a time, so the stream is not a snapshot.
    pub fn list(&self, prefix: &str) -> impl Stream<Item = Result<Status>> + Send + Unpin + use<> {
        if let Err(error) = check_size("prefix", prefix, MAX_NAME_BYTES) {
            return stream::iter([Err(error)]).boxed();
        }
        let all = self.link.scan(&self.locks.kind, prefix).map_ok(|(key, reading)| describe(key, &reading));
        all.try_filter(|status| std::future::ready(status.is_held() || !status.waiters.is_empty())).boxed()
    }

    /// Removes the present holders of `name`, and returns the lock as it was, or `None` if nobody
    /// held it. Foreign and damaged records are removed too; waiters keep their places.
    ///
    /// A holder finds out at its next renewal, and until then believes that it holds the lock.
    /// Its `transact` writes nothing, and its fence is lower than its successor's.
    pub async fn force_release(&self, name: &str) -> Result<Option<Status>> {
        check_name("lock name", name)?;
        let key = self.locks.key(name);
        let reading = self.link.lookup(std::slice::from_ref(&key)).await?.remove(0);
        let Some(stored) = &reading.stored else { return Ok(None) };
        match Cell::<State>::from_reading(key.clone(), &reading) {
            Err(error) if is_newer_format(&stored.entity) => return Err(error),
            Ok(cell) if !cell.state().foreign => self.evict(cell).await?,
            _ if self.link.remove([(key.clone(), stored.version)].into()).await?.is_empty() => {
                return Err(Error::Busy(Box::new(self.status(name).await?)));
            }
            _ => {}
        }
        self.locks.refresh(name);
        Ok(Some(describe(key, &reading)).filter(Status::is_held))
    }

    /// Only the holders that were seen are removed, so a retry never hits their successor.
    async fn evict(&self, seen: Cell<State>) -> Result<()> {
        let victims = seen.state().holders.clone();
        let decide = |view: &View<'_, State>| {
            let cell = &view.cells[0];
            Ok(match cell.state().evicting(&victims, cell.now()) {
                Some(next) => Decision::Write(vec![next.into_change()], ()),
                None => Decision::Keep(()),
            })
        };
        self.locks.amend(&mut [seen], decide).await
    }
}

/// One unreadable record must not hide the rest of a listing.
fn describe(key: Key, reading: &Reading) -> Status {
    match Cell::from_reading(key.clone(), reading) {
        Ok(cell) => Status::of(&cell),
        Err(error) => {
            let problem = match error {
                Error::BadRecord { problem, .. } => problem,
                other => other.to_string(),
            };
            Status { problem: Some(problem), as_of: reading.time, ..Status::of(&Cell::new(key)) }
        }
    }
}
