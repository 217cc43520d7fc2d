//! Receipts: small entities that are written with callers' data, so that a read can tell whether a commit
//! without an answer has landed.

use std::collections::VecDeque;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::{Cell, Entity, Key, Record, Written, later};
use crate::host::{Host, Moment};
use crate::{Error, Result};

/// The kind of the entities that prove a commit of callers' data.
pub(crate) const RECEIPT_KIND: &str = "dslock_receipts";
const RECEIPT_LIFE: Duration = Duration::from_hours(24);
/// After this long a missing receipt proves nothing, as it may have been cleaned up.
const RECEIPT_TRUSTED: Duration = Duration::from_hours(12);

/// Written along with callers' data. A commit that releases a lock deletes the lock's record, but so does
/// a forced release, so a missing record does not show that the commit landed. The receipt does. It needs
/// no content beyond the write id that every record has.
#[derive(Clone)]
pub(crate) struct Receipt;

impl Record for Receipt {
    fn encode(&self, _: &mut Entity) {}

    fn decode(_: &Entity, _: Written) -> Result<Self, String> {
        Ok(Self)
    }

    fn discard_at(&self, now: Timestamp) -> Option<Timestamp> {
        Some(later(now, RECEIPT_LIFE))
    }
}

/// A receipt's key, and its version if this client knows that it exists at one.
pub(super) type ReceiptAt = (Key, Option<u64>);

/// The receipts that this client is not using just now, with those of unknown version in front. They are
/// written over again and again, so a client stores only as many as it has had commits under way at once.
#[derive(Default)]
pub(super) struct Receipts(Mutex<VecDeque<ReceiptAt>>);

impl Receipts {
    /// A receipt to write over whatever it holds.
    pub(super) fn take_any(&self, host: &Host) -> ReceiptAt {
        self.0.lock().pop_front().unwrap_or_else(|| (new_key(host), None))
    }

    /// A receipt that a commit can be conditional on: one at a known version, or one that never existed.
    pub(super) fn take_known(&self, host: &Host) -> Cell<Receipt> {
        match self.0.lock().pop_back_if(|(_, version)| version.is_some()) {
            Some((key, Some(version))) => Cell::supposing(key, Receipt, version),
            _ => Cell::new(new_key(host)),
        }
    }

    pub(super) fn take_all(&self) -> impl Iterator<Item = Key> + use<> {
        std::mem::take(&mut *self.0.lock()).into_iter().map(|(key, _)| key)
    }

    /// Returns a receipt for reuse. No commit that writes it may still be pending.
    pub(super) fn give_back(&self, receipt: ReceiptAt) {
        let idle = &mut *self.0.lock();
        if receipt.1.is_some() { idle.push_back(receipt) } else { idle.push_front(receipt) }
    }
}

pub(super) fn new_key(host: &Host) -> Key {
    Key::new(RECEIPT_KIND, host.uid().to_string())
}

/// Fails if a missing receipt no longer shows that the commit which was `sent` then has missed.
pub(super) fn trust_absence(host: &Host, sent: Moment) -> Result<()> {
    match host.now().saturating_sub(sent) < RECEIPT_TRUSTED {
        true => Ok(()),
        false => Err(Error::Unavailable("its receipt may have expired".into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::fixtures::at;

    #[test]
    fn a_receipt_is_trusted_for_hours_and_outlives_that_trust() {
        assert!(RECEIPT_TRUSTED > Duration::from_secs(2 * 3600));
        assert!(Receipt.discard_at(at(5)) > Some(later(at(5), RECEIPT_TRUSTED)));
    }
}
