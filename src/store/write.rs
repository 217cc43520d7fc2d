//! Commits the client's `put`, `save` and `delete` at most once.
//!
//! A plain upsert cannot be retried: the first try could land late, over a later write. Under a lock, the
//! lock's record prevents that. Without one, each try also writes a small receipt entity, and all tries
//! expect the same version of it. At most one can land, and reading the receipt shows whether one has.

use std::sync::Arc;

use super::Link;
use crate::host::Moment;
use crate::store::batch::Route;
use crate::store::pending::may_have_landed;
use crate::store::receipt::{self, Receipt};
use crate::store::retry::Retry;
use crate::store::{Cell, Expect, Failure, StoreError, Write};
use crate::{Error, Result};

/// What a read shows of a commit that failed.
enum Evidence {
    /// It left the receipt at this version.
    Landed(u64),
    /// The receipt has expired, so no try that expected it can land.
    ReceiptGone,
    DataChanged,
    Nothing,
}

impl Link {
    /// Commits what `prepare` gives, once. If an entity that it read has changed, it is asked again.
    ///
    /// After any error but [`Error::OutcomeUnknown`], nothing has landed or ever will.
    pub(crate) async fn write<F>(&self, prepare: impl Fn() -> F) -> Result<()>
    where
        F: Future<Output = Result<Vec<Write>>>,
    {
        let mut unanswered = None;
        self.write_until_done(prepare, &mut unanswered).await.map_err(|cause| match unanswered {
            Some(_) => may_have_landed(&cause),
            None => cause,
        })
    }

    /// As [`write`](Self::write), through a `commit` that itself lands at most once, as a lock's does.
    pub(crate) async fn write_with<F, G>(
        &self,
        prepare: impl Fn() -> F,
        commit: impl Fn(Vec<Write>) -> G,
    ) -> Result<()>
    where
        F: Future<Output = Result<Vec<Write>>>,
        G: Future<Output = Result<()>>,
    {
        let _counted = Arc::downgrade(&self.locked_writes);
        let mut budget = self.timeouts.persisting();
        let mut retry = Retry::new(&self.host, budget);
        loop {
            let began = self.host.now();
            match commit(prepare().await?).await {
                Err(Error::Conflict(key)) => {
                    // Such commits queue, and go stale meanwhile. The longer that took, the further they spread out.
                    // Time beyond what the queue explains was a stall, or the caller did not poll.
                    let took = self.host.now().saturating_sub(began);
                    let queued =
                        took.min(self.round_trip() * 3 * Arc::weak_count(&self.locked_writes) as u32);
                    let pause = self.host.jitter(queued * 6);
                    budget = budget.saturating_add(pause + (took - queued));
                    retry.allow(budget);
                    self.host.sleep(pause).await;
                    retry
                        .after(StoreError::new(Failure::Conflict, format!("{key} has changed")), began)
                        .await?
                }
                result => return result,
            }
        }
    }

    /// Keeps in `unanswered` when the first try was sent that may have landed, or may still.
    async fn write_until_done<F>(
        &self,
        prepare: impl Fn() -> F,
        unanswered: &mut Option<Moment>,
    ) -> Result<()>
    where
        F: Future<Output = Result<Vec<Write>>>,
    {
        let mut data = prepare().await?;
        if data.is_empty() {
            return Ok(());
        }
        let mut receipt = self.write_of(self.receipts.take_known(&self.host)).await?;
        let mut retry = Retry::new(&self.host, self.timeouts.retrying);
        let version = loop {
            unanswered.map_or(Ok(()), |sent| receipt::trust_absence(&self.host, sent))?;
            let (sent, writes) = (self.host.now(), [&receipt].into_iter().chain(&data).cloned().collect());
            let mut error = match self.commit_once(writes, Route::Data).await {
                Ok(committed) => break committed.results[0].0,
                Err(error) => error,
            };
            match error.kind {
                Failure::Unanswered | Failure::Internal => _ = unanswered.get_or_insert(sent),
                Failure::Conflict | Failure::Refused => {}
                _ => {
                    retry.after(error, sent).await?;
                    continue;
                }
            }
            retry.allow(self.timeouts.persisting());
            let evidence = match self.inspect(&receipt, &data).await {
                Ok(evidence) => evidence,
                Err(cause) if unanswered.is_none() => return Err(cause),
                Err(cause) => {
                    retry.after(StoreError::new(Failure::Unanswered, cause.cause()), sent).await?;
                    continue;
                }
            };
            match evidence {
                Evidence::Landed(version) => break version,
                Evidence::ReceiptGone => {
                    unanswered.map_or(Ok(()), |sent| receipt::trust_absence(&self.host, sent))?;
                    *unanswered = None;
                    receipt = self.write_of(Cell::new(receipt::new_key(&self.host))).await?;
                    error.kind = Failure::Conflict;
                }
                Evidence::DataChanged => error.kind = Failure::Conflict,
                Evidence::Nothing if error.kind == Failure::Refused => {
                    return Err(Error::Invalid(error.to_string()));
                }
                Evidence::Nothing => {}
            }
            retry.after(error, sent).await?;
            data = prepare().await?;
        };
        // An unanswered try that inserts the receipt fails only while the receipt exists. Reuse ends in a
        // delete, so such a receipt is left to expire instead.
        if unanswered.is_none() || receipt.expect != Expect::Absent {
            self.receipts.give_back((receipt.key, Some(version)));
        }
        Ok(())
    }

    /// The write that changes or creates the receipt in `cell`.
    async fn write_of(&self, cell: Cell<Receipt>) -> Result<Write> {
        // A TTL policy deletes at the time that it is given, so read first to learn the store's time.
        if !self.knows_store_time() {
            self.lookup(std::slice::from_ref(cell.key())).await?;
        }
        Ok(self.write_over(&cell, &Receipt))
    }

    async fn inspect(&self, receipt: &Write, data: &[Write]) -> Result<Evidence> {
        let checked = || data.iter().filter(|write| write.expect != Expect::Any);
        let keys: Vec<_> = [receipt].into_iter().chain(checked()).map(|write| write.key.clone()).collect();
        let mut readings = self.lookup(&keys).await?;
        let own = readings.remove(0).stored;
        Ok(if let Some(own) = own.as_ref().filter(|own| Some(&own.entity) == receipt.entity.as_ref()) {
            Evidence::Landed(own.version)
        } else if !receipt.expect.is_met_by(own.as_ref()) {
            Evidence::ReceiptGone
        } else if checked().zip(readings).any(|(write, now)| write.is_stale(&now)) {
            Evidence::DataChanged
        } else {
            Evidence::Nothing
        })
    }
}
