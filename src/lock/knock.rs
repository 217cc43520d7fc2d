//! Getting a write in while the lock changes hands without a break.
//!
//! A conditional write needs one round trip in which nobody else writes. A busy client never
//! leaves one, so a rival could lose every race. It then *knocks*: it writes a small entity beside
//! the record, where there is no such race. Busy clients look for that, and hold their grants back
//! for a moment. Knocks affect only who gets to write, never what a write may do.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::engine::Registry;
use super::state::State;
use crate::Result;
use crate::host::{Moment, Uid};
use crate::store::{
    Cell, Change, Decision, Entity, Key, Link, RECEIPT_KIND, Receipt, Record, Stamp, Update, View, Written,
    decode_state, encode_state, later, millis, since,
};

/// How often a busy client looks.
const LISTEN_EVERY: Duration = Duration::from_millis(250);
/// A lock is busy if it changes hands this often, with less than `PATIENCE` between changes.
const BUSY_CHANGES: u32 = 2;
/// With the record and the writer's own note, this stays inside entity-group mode's 25 keys.
const NOTES_AT_ONCE: usize = 23;
/// A writer knocks after losing for this long, and at least `LOSSES` times.
pub(super) const PATIENCE: Duration = Duration::from_millis(500);
const LOSSES: u32 = 3;
/// Well inside the offer window, so that a client that gives way keeps its turn.
const MAX_QUIET: Duration = Duration::from_millis(1400);

#[derive(Clone, Serialize, Deserialize)]
struct Knock {
    at: Stamp,
    #[serde(rename = "quiet_ms", with = "millis")]
    quiet: Duration,
}

impl Record for Knock {
    fn encode(&self, entity: &mut Entity) {
        encode_state(entity, self);
    }

    fn decode(entity: &Entity, written: Written) -> Result<Self, String> {
        let mut knock: Self = decode_state(entity)?;
        knock.at.settle(written);
        Ok(knock)
    }

    fn discard_at(&self, now: Timestamp) -> Option<Timestamp> {
        Receipt.discard_at(now)
    }
}

/// A writer's run of lost races.
#[derive(Default)]
pub(super) struct Losses {
    count: u32,
    knock_from: Option<Moment>,
    knocked: bool,
}

impl Losses {
    /// Whoever has knocked and still not got in does not give way to others.
    pub(super) fn has_knocked(&self) -> bool {
        self.knocked
    }

    /// Counts one more, and knocks if it is time to. Returns from when the record should be quiet.
    pub(super) fn count(&mut self, registry: &Registry, name: &str, patience: Duration) -> Option<Moment> {
        let (link, key) = (registry.link.clone(), Key::new(RECEIPT_KIND, registry.knock_name(name)));
        self.count += 1;
        if *self.knock_from.get_or_insert(link.host.after(patience)) > link.host.now() || self.count < LOSSES
        {
            return None;
        }
        let quiet = (LISTEN_EVERY * 3 / 2 + link.round_trip() * 5).min(MAX_QUIET);
        (self.knock_from, self.knocked) = (Some(link.host.after(quiet * 2)), true);
        let quiet_from = link.host.after(LISTEN_EVERY + link.round_trip());
        tracing::debug!(name, losses = self.count, "asking busy clients to give way");
        drop(registry.link.host.finish(knock(link, key, quiet)));
        Some(quiet_from)
    }
}

/// Leaves a knock, unless one about as long is there, and takes it away afterwards.
/// If a write fails, there will be another knock, or this one expires.
async fn knock(link: Arc<Link>, key: Key, quiet: Duration) {
    let decide = |view: &View<'_, Knock>| {
        let cell = &view.cells[0];
        let covered =
            cell.record().is_some_and(|other| other.quiet >= quiet * 4 / 5) && !quiet_left(cell).is_zero();
        let change = Change::Put(Knock { at: Stamp::THIS_WRITE, quiet });
        Ok(if covered { Decision::Keep(false) } else { Decision::Write(vec![change], true) })
    };
    let mut cells = [Cell::new(key.clone())];
    let how = Update { urgent: true, contended: true, ..Update::default() };
    let written = link.update(&mut cells, how, decide).await.is_ok_and(|outcome| outcome.value);
    if let Some(version) = cells[0].version().filter(|_| written) {
        link.host.sleep(quiet).await;
        let _ = link.remove([(key, version)].into()).await;
    }
}

fn quiet_left(cell: &Cell<Knock>) -> Duration {
    let left = |(knock, now): (&Knock, _)| since(now, later(knock.at.or(now), knock.quiet));
    cell.record().zip(cell.time()).map_or(Duration::ZERO, left).min(MAX_QUIET)
}

/// Decides when a line looks for knocks.
#[derive(Default)]
pub(super) struct Ear {
    changes: u32,
    changed: Moment,
    listen_from: Moment,
}

impl Ear {
    pub(super) fn record_changed(&mut self, now: Moment) {
        if now.saturating_sub(std::mem::replace(&mut self.changed, now)) > PATIENCE {
            self.changes = 0;
        }
        self.changes += 1;
    }

    pub(super) fn is_due(&mut self, now: Moment) -> bool {
        let due = self.changes >= BUSY_CHANGES && now >= self.listen_from;
        if due {
            (self.changes, self.listen_from) = (1, now + LISTEN_EVERY);
        }
        due
    }
}

impl Registry {
    /// The names of a lock's notes start with that of its knock, which therefore sorts first.
    fn knock_name(&self, name: &str) -> String {
        format!("door-{:x}", Sha256::digest(format!("{}/{name}", self.kind)))
    }

    pub(super) fn note_key(&self, name: &str, line: Uid) -> Key {
        Key::new(RECEIPT_KIND, format!("{}-{line}", self.knock_name(name)))
    }

    /// For how much longer someone has asked for quiet on `name`, and some of its notes.
    pub(super) async fn listen(&self, name: &str) -> (Duration, Vec<Cell<State>>) {
        let (knock, mut quiet, mut notes) = (self.knock_name(name), Duration::ZERO, Vec::new());
        for (key, reading) in
            self.link.first_page(RECEIPT_KIND, &knock, NOTES_AT_ONCE).await.unwrap_or_default()
        {
            if key.name() == Some(&knock) {
                quiet = Cell::from_reading(key, &reading).map_or(quiet, |cell| quiet_left(&cell));
            } else {
                notes.extend(
                    Cell::<State>::from_reading(key, &reading).ok().filter(|note| !note.state().foreign),
                );
            }
        }
        (quiet, notes)
    }

    /// Updates lock records from outside any line, and knocks if it has to.
    pub(super) async fn amend<T>(
        &self,
        cells: &mut [Cell<State>],
        decide: impl Fn(&View<'_, State>) -> Result<Decision<State, T>>,
    ) -> Result<T> {
        let mut losses: Vec<_> = cells.iter().map(|_| Losses::default()).collect();
        let decide = |view: &View<'_, State>| {
            for (losses, cell) in
                losses.iter_mut().zip(view.cells).filter(|(losses, _)| losses.count < view.conflicts)
            {
                losses.count(self, cell.key().name().unwrap_or_default(), PATIENCE);
            }
            decide(view)
        };
        Ok(self.link.update(cells, Update { urgent: true, ..Update::default() }, decide).await?.value)
    }
}
