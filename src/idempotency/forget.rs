//! Removes a completed operation's result and its copies, so that its key runs again.

use super::Idempotency;
#[cfg(feature = "redis")]
use super::fast::{FastLevel, Storage};
use super::record::{OperationRecord, Stage};
#[cfg(feature = "redis")]
use super::redis_copy;
use crate::error::runtime_gone;
use crate::host::Uid;
use crate::store::{Cell, Decision, Update, View};
use crate::{Error, Key, Result};

impl Idempotency {
    /// Forgets a completed operation, so that the next call runs it afresh, with any payload.
    /// Returns whether there was one. Its effects are not undone.
    ///
    /// It also drops this client's copy in memory, and the copy in Redis if this handle has that
    /// level. Other clients replay the copies in their memory until those expire.
    ///
    /// # Errors
    ///
    /// [`Error::InProgress`] if it is running, and [`Error::Interrupted`] if it has to be
    /// [resolved](Self::resolve) instead. After [`Error::OutcomeUnknown`] it may still be replayed.
    pub async fn forget(&self, key: &str) -> Result<bool> {
        let forget = self.clone().forget_everywhere(self.record_key(key)?, key.to_owned());
        self.client.link.host.finish(forget).await.unwrap_or_else(|| Err(runtime_gone()))
    }

    /// The original goes first, or a replay could copy it again. Copies go even if there is no
    /// original, so that a second call finishes what a first one began.
    async fn forget_everywhere(self, key: Key, name: String) -> Result<bool> {
        let (link, mut cells, mut subject) = (&self.client.link, vec![Cell::new(key.clone())], None);
        let freed =
            link.update(&mut cells, Update::default(), |view| decide(view, &name, &mut subject)).await;
        if let Some(copies) = self.shared.copies.lock().get(&self.scope) {
            copies.forget(&link.host, &key);
        }
        let was_completed = freed?.value;
        #[cfg(feature = "redis")]
        if let (Some(FastLevel { storage: Storage::Redis(redis), .. }), Some(now)) =
            (&self.fast, cells[0].time())
        {
            redis_copy::forget(redis, key, now).await?;
        }
        Ok(was_completed)
    }
}

/// `subject` is the completion that the first look found. A retry must not forget a later one.
fn decide(
    view: &View<'_, OperationRecord>,
    name: &str,
    subject: &mut Option<Uid>,
) -> Result<Decision<OperationRecord, bool>> {
    let cell = &view.cells[0];
    let Some(now) = cell.time() else { return Ok(Decision::Read) };
    match cell.record().map_or(Stage::Free, |record| record.stage(now)) {
        // Not a delete, after which a late claim could land.
        Stage::Completed(done) if *subject.get_or_insert(done.run.claim.id) == done.run.claim.id => {
            Ok(Decision::Put(OperationRecord::Free, true))
        }
        _ if subject.is_some() => Ok(Decision::Keep(true)),
        Stage::Running(_) => Err(Error::InProgress { key: name.to_owned() }),
        Stage::Interrupted(run) => Err(Error::Interrupted { key: name.to_owned(), attempt: run.attempt }),
        Stage::Free | Stage::Completed(_) => Ok(Decision::Keep(false)),
    }
}
