//! What is stored for an idempotent operation, and what that means to a caller. Nothing here does I/O.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Entity;
use crate::claim::{Claim, ClaimWrites, Claimable, Interest, Retention, linger_after};
use crate::host::Uid;
use crate::store::{Cell, EXPIRE_AT, Key, Reading, Record, Stamp, Written, decode_state, encode_state};

pub(crate) const KIND: &str = "dslock_idempotency";
const RESULT: &str = "result";

/// What to do when an earlier attempt stopped half-way, and may or may not have had its effects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfInterrupted {
    /// Run again. Pass [`downstream_key`](super::Attempt::downstream_key) to the outside system, so
    /// that it can tell.
    RunAgain,
    /// Fail with [`Error::Interrupted`](crate::Error::Interrupted) until someone [resolves](super::Idempotency::resolve) it.
    Refuse,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "status", rename_all = "snake_case")]
pub(super) enum OperationRecord {
    /// As good as no record, but a late claim cannot land on it.
    Free,
    Running(AttemptRecord),
    /// Its holder said that it stopped half-way. One that died is still `Running`, past its lease.
    Interrupted(AttemptRecord),
    Completed(Completion),
}

/// What is stored of the latest attempt.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct AttemptRecord {
    pub(super) attempt: u32,
    pub(super) fingerprint: Option<String>,
    /// Its only effects are in the commit that completes it.
    pub(super) transactional: bool,
    pub(super) claim: Claim,
    /// Its writer does not know the store's time yet. Never set in a record that was read.
    #[serde(skip)]
    pub(super) undated: bool,
}

/// The attempt that completed the operation, and its result.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Completion {
    #[serde(flatten)]
    pub(super) run: AttemptRecord,
    pub(super) completed: Stamp,
    #[serde(rename = "retention_ms")]
    pub(super) retention: Retention,
    /// Why there is no result.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) not_stored: Option<String>,
    /// Has a property of its own. Empty where it is `not_stored`.
    #[serde(skip)]
    pub(super) result: Arc<[u8]>,
}

impl Completion {
    pub(super) fn new(run: AttemptRecord, retention: Retention, result: Result<Arc<[u8]>, String>) -> Self {
        let not_stored = result.as_ref().err().cloned();
        Self { run, completed: Stamp::THIS_WRITE, retention, not_stored, result: result.unwrap_or_default() }
    }

    pub(super) fn expires_at(&self, now: Timestamp) -> Option<Timestamp> {
        self.retention.end(self.completed.or(now))
    }

    pub(super) fn is_retained(&self, now: Timestamp) -> bool {
        self.expires_at(now).is_none_or(|end| now < end)
    }

    pub(super) fn encode_result(&self, entity: &mut Entity) {
        if self.not_stored.is_none() {
            entity.set_unindexed(RESULT, crate::Value::Blob(self.result.to_vec()));
        }
    }

    pub(super) fn decode_result(&mut self, entity: &Entity) -> Result<(), String> {
        if self.not_stored.is_none() {
            let bytes: Option<Vec<u8>> = entity.get(RESULT).ok().flatten();
            self.result = bytes.ok_or("its `result` is missing or not a blob")?.into();
        }
        Ok(())
    }
}

/// How far an operation has got at one time, once leases and retention are taken into account.
pub(super) enum Stage<'a> {
    Free,
    Running(&'a AttemptRecord),
    Interrupted(&'a AttemptRecord),
    Completed(&'a Completion),
}

impl OperationRecord {
    pub(super) fn stage(&self, now: Timestamp) -> Stage<'_> {
        match self {
            Self::Running(run) if run.claim.is_live(now) => Stage::Running(run),
            Self::Completed(completion) if completion.is_retained(now) => Stage::Completed(completion),
            _ => self.unfinished().map_or(Stage::Free, Stage::Interrupted),
        }
    }

    /// The attempt that may have had effects without completing.
    fn unfinished(&self) -> Option<&AttemptRecord> {
        match self {
            Self::Running(run) | Self::Interrupted(run) => Some(run).filter(|run| !run.transactional),
            Self::Free | Self::Completed(_) => None,
        }
    }
}

/// Whether this is a sound record of an operation that is no longer retained, or of a transaction
/// that died.
pub(crate) fn is_garbage(key: Key, reading: &Reading) -> bool {
    if reading.stored.as_ref().is_some_and(|stored| stored.entity.properties.contains_key(EXPIRE_AT)) {
        return Cell::<OperationRecord>::expired(key, reading).is_some();
    }
    // An undated claim has no `expire_at`, and nor has one that an earlier release wrote.
    let cell = Cell::<OperationRecord>::from_reading(key, reading).ok();
    let running =
        cell.as_ref().and_then(Cell::record).filter(|record| matches!(record, OperationRecord::Running(_)));
    running.and_then(|record| record.discard_at(reading.time)).is_some_and(|time| time < reading.time)
}

impl Record for OperationRecord {
    fn encode(&self, entity: &mut Entity) {
        encode_state(entity, self);
        if let Self::Completed(completion) = self {
            completion.encode_result(entity);
        }
    }

    fn decode(entity: &Entity, written: Written) -> Result<Self, String> {
        let mut record = decode_state(entity)?;
        match &mut record {
            Self::Free => {}
            Self::Running(run) | Self::Interrupted(run) => run.claim.settle(written),
            Self::Completed(completion) => {
                completion.run.claim.settle(written);
                completion.completed.settle(written);
                completion.decode_result(entity)?;
            }
        }
        Ok(record)
    }

    fn discard_at(&self, now: Timestamp) -> Option<Timestamp> {
        match self {
            Self::Free => linger_after(now),
            // Past its lease it is as good as free. Dating a new client's claim would cost a read.
            Self::Running(run) if run.transactional && !run.undated => {
                linger_after(run.claim.expires_at(now))
            }
            Self::Running(_) | Self::Interrupted(_) => None,
            // The write lands after `now`, and its retention counts from then.
            Self::Completed(completion) => completion.expires_at(now).and_then(linger_after),
        }
    }
}

impl Claimable for OperationRecord {
    fn claim(&self) -> Option<&Claim> {
        match self {
            Self::Running(run) => Some(&run.claim),
            _ => None,
        }
    }

    fn claim_mut(&mut self) -> Option<&mut Claim> {
        match self {
            Self::Running(run) => Some(&mut run.claim),
            _ => None,
        }
    }

    fn leave_undated(&mut self) {
        if let Self::Running(run) = self {
            run.undated = true;
        }
    }

    fn was_completed_by(&self, id: Uid) -> bool {
        matches!(self, Self::Completed(completion) if completion.run.claim.id == id)
    }
}

/// What a call asks for: its payload, its kind of work, and what to do after an interruption.
#[derive(Clone)]
pub(super) struct Intent {
    pub(super) fingerprint: Option<String>,
    pub(super) transactional: bool,
    pub(super) if_interrupted: IfInterrupted,
}

impl Intent {
    pub(super) fn matches(&self, run: &AttemptRecord) -> bool {
        run.fingerprint == self.fingerprint
    }

    pub(super) fn attempt(&self, attempt: u32, claim: Claim) -> AttemptRecord {
        let (fingerprint, transactional) = (self.fingerprint.clone(), self.transactional);
        AttemptRecord { attempt, fingerprint, transactional, claim, undated: false }
    }
}

impl Interest for Intent {
    type Record = OperationRecord;

    fn is_answered_by(&self, record: &OperationRecord, now: Timestamp) -> bool {
        match record.stage(now) {
            Stage::Free => false,
            Stage::Running(run) => !self.matches(run),
            Stage::Interrupted(run) => !self.matches(run) || self.if_interrupted == IfInterrupted::Refuse,
            Stage::Completed(_) => true,
        }
    }

    fn claim_on(&self, record: Option<&OperationRecord>, claim: Claim) -> ClaimWrites<OperationRecord> {
        let earlier = record.and_then(OperationRecord::unfinished);
        let run = self.attempt(earlier.map_or(1, |run| run.attempt.saturating_add(1)), claim);
        // A later attempt's failure says nothing of what an interrupted one did.
        let undone = record.filter(|_| earlier.is_some()).cloned().unwrap_or(OperationRecord::Free);
        ClaimWrites { claimed: OperationRecord::Running(run), undone }
    }
}

#[cfg(test)]
mod tests;
