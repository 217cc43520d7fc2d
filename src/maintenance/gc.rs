//! Removes the records that nobody will need again.

use std::collections::BTreeMap;
use std::mem;
use std::pin::pin;

use futures_util::TryStreamExt;
use serde::Serialize;

use crate::store::{Cell, RECEIPT_KIND, Range, Reading, Receipt, Scope};
use crate::telemetry::TURN_KIND;
use crate::{Client, Key, Result, cache, idempotency, lock, rate_limit};

/// How to tell that a kind's record can go.
#[derive(Clone, Copy)]
enum Garbage {
    /// The record says it all.
    If(fn(Key, &Reading) -> bool),
    /// It is a lock, whose holders may keep their leases in child entities that have to be read too.
    Lock,
}

/// The most records scanned between two rounds of deletes, and those between two reports of progress.
const STRIDE: u64 = 500;
/// A round of deletes starts early once its records are this large. Datastore counts deleted entities
/// towards a transaction's 10 MiB, and the commit also carries the last record and other callers' writes.
const ROUND_BYTES: usize = 3 << 20;

impl Client {
    /// Prepares a removal of the expired locks, tickets, idempotency records, limiter states, cache entries
    /// and commit receipts in this client's namespace. A schedule's own record never expires, so it stays.
    pub fn gc(&self) -> Gc {
        Gc { client: self.clone(), dry_run: false }
    }
}

/// A removal of expired records. It is safe while other clients work: each delete is conditional on the
/// version that was judged, and a live, interrupted, foreign, damaged or newer record is never removed.
#[derive(Clone, Debug)]
#[must_use = "nothing is removed before `run`"]
pub struct Gc {
    client: Client,
    dry_run: bool,
}

/// The counts for one kind.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Tally {
    /// The Datastore kind.
    pub kind: String,
    /// Records looked at.
    pub scanned: u64,
    /// Those that had expired.
    pub expired: u64,
    /// Those of the expired that are gone. The others came back into use meanwhile, or this is a dry run.
    pub removed: u64,
}

impl Gc {
    /// Only counts, and removes nothing.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    /// Goes through each kind, in memory that does not grow with their size, and returns the counts.
    /// `progress` sees the counts of the current kind after every 500 records, and at its end.
    ///
    /// After an error, or if the future is dropped, what was removed stays removed; run it again for the rest.
    pub async fn run(self, mut progress: impl FnMut(&Tally)) -> Result<Vec<Tally>> {
        // Tickets come first, because a lock stays for as long as it has a shared lease among them.
        let kinds = [
            (lock::TICKET_KIND, Garbage::If(lock::is_garbage_child)),
            (&self.client.locks.kind, Garbage::Lock),
            (idempotency::KIND, Garbage::If(idempotency::is_garbage)),
            (rate_limit::KIND, Garbage::If(rate_limit::is_garbage)),
            (cache::KIND, Garbage::If(cache::is_garbage)),
            (RECEIPT_KIND, Garbage::If(|key, reading| Cell::<Receipt>::expired(key, reading).is_some())),
            (TURN_KIND, Garbage::Lock),
        ];
        let mut tallies = Vec::new();
        for (kind, rule) in kinds {
            tallies.push(self.sweep(kind, rule, &mut progress).await?);
        }
        // The report starts with the locks.
        tallies.rotate_left(1);
        Ok(tallies)
    }

    async fn sweep(&self, kind: &str, rule: Garbage, progress: &mut impl FnMut(&Tally)) -> Result<Tally> {
        let link = &self.client.link;
        let mut tally = Tally { kind: kind.to_owned(), scanned: 0, expired: 0, removed: 0 };
        let (mut garbage, mut bytes) = (BTreeMap::new(), 0);
        let scope = if kind == lock::TICKET_KIND { Scope::Children } else { Scope::Roots };
        let mut records = pin!(link.scan_range(Range { kind: kind.to_owned(), scope, ..Range::default() }));
        loop {
            let record = records.try_next().await?;
            if let Some((key, reading @ Reading { stored: Some(stored), .. })) = &record {
                tally.scanned += 1;
                let is_garbage = match rule {
                    Garbage::If(is_garbage) => is_garbage(key.clone(), reading),
                    Garbage::Lock => lock::is_garbage(link, key.clone(), reading).await?,
                };
                if is_garbage {
                    tally.expired += 1;
                    if !self.dry_run {
                        garbage.insert(key.clone(), stored.version);
                        bytes += stored.entity.size();
                    }
                }
            }
            let ends_stride = record.is_none() || tally.scanned.is_multiple_of(STRIDE);
            if ends_stride || bytes >= ROUND_BYTES {
                tally.removed += link.remove(mem::take(&mut garbage)).await?.len() as u64;
                bytes = 0;
            }
            if ends_stride {
                progress(&tally);
            }
            if record.is_none() {
                return Ok(tally);
            }
        }
    }
}
