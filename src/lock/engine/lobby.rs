//! Joining the queue without writing the record. There is no I/O here.
//!
//! While a lock changes hands quickly, a join either loses its race or makes a claim or a release
//! lose one. So a newcomer leaves a *note* beside the record, and whoever is about to write anyway
//! enrols it. That commit also deletes the note, so each note is enrolled once at most. A note
//! that nobody picks up costs only time: its line then joins by itself.

use super::local::Local;
use crate::Error;
use crate::host::Moment;
use crate::lock::knock::PATIENCE;
use crate::lock::pace::{SLOW, turn_age};
use crate::lock::state::{Mode, State, Waiter};
use crate::store::{Cell, Change, Stamp};

/// In round trips: a lock with a queue is hot for this long after it has changed hands.
const HOT: u32 = 3;
/// In round trips: how long a note is likely to lie.
const PICK_UP: u32 = 5;

/// Places in the queue from which a line's next write is close.
const NEAR: usize = 2;
const NEAR_IF_SHARING: usize = 8;

#[derive(Default)]
pub(super) struct Lobby {
    /// This line's note, and since when it has been there.
    own: Option<(Box<Cell<State>>, Moment)>,
    /// Others' notes, for the next write.
    found: Vec<Cell<State>>,
    /// An update has had them. Ones that arrive during an update are kept for the next.
    used: bool,
    /// The line has won a race to join. Those who lost it have left notes, which are worth a write.
    sweeping: bool,
    look_now: bool,
    /// A scan is under way.
    looking: bool,
}

impl Lobby {
    pub(super) fn scanned(&mut self, notes: Vec<Cell<State>>) {
        (self.found, self.used, self.looking) = (notes, false, false);
    }

    fn forget_used(&mut self) {
        if self.used {
            self.found.clear();
        }
    }
}

impl Local {
    fn is_hot(&self, cell: &Cell<State>) -> bool {
        cell.state().waiters.len() > 1 && turn_age(cell.state(), cell.now()) < self.link.round_trip() * HOT
    }

    /// Whether the line waits outside a record that others are racing to write.
    pub(super) fn is_jostled(&self, cell: &Cell<State>) -> bool {
        let state = cell.state();
        let outside = self.seats.is_empty() && !state.is_empty() && state.lines().all(|line| line != self.id);
        let waits = self.requests.front().is_some_and(|request| request.waits);
        outside && waits && (self.contact.queue_losses > 1 || self.lobby.own.is_some() || self.is_hot(cell))
    }

    pub(super) fn wants_note(&self, cell: &Cell<State>) -> bool {
        self.lobby.own.is_none() && self.is_jostled(cell)
    }

    /// Whether to leave the joining to a note.
    pub(super) fn relies_on_note(&self, cell: &Cell<State>) -> bool {
        let hopeful =
            |(_, since): &(_, Moment)| self.is_hot(cell) && self.link.host.now() < *since + PATIENCE;
        self.is_jostled(cell) && self.lobby.own.as_ref().is_none_or(hopeful)
    }

    /// Whether to scan now. Only a line that is about to write can enrol others, or give way to them.
    pub(super) fn should_listen(&mut self) -> bool {
        if self.lobby.looking {
            return false;
        }
        let lingering = self.rhythm.lingering.as_ref().map(|(terms, _)| terms);
        let next = self.requests.front().map(|first| &first.terms).or(lingering);
        let ahead = self.cell.state().position(self.id, self.ticket, self.cell.now());
        let is_near = next.is_some_and(|terms| match terms.mode {
            _ if !self.seats.is_empty() => true,
            Mode::Exclusive => ahead < NEAR && self.cell.state().waiter(self.id).is_some(),
            _ => ahead < NEAR_IF_SHARING,
        });
        let is_due = is_near && self.contact.ear.is_due(self.link.host.now());
        self.lobby.looking = std::mem::take(&mut self.lobby.look_now) || is_due;
        self.lobby.looking
    }

    pub(super) fn has_needless_note(&self) -> bool {
        self.lobby.own.is_some() && self.requests.is_empty()
    }

    pub(super) fn wants_sweep(&self, cell: &Cell<State>) -> bool {
        self.lobby.sweeping && self.new_notes().next().is_some() && !self.is_hot(cell)
    }

    /// A line with a note may be far back without knowing it, so it does not poll as the first would.
    pub(super) fn least_poll_interval(&self) -> Moment {
        let least = |(_, since): &(_, Moment)| {
            (self.link.round_trip() * PICK_UP).max(self.link.host.now().saturating_sub(*since) / 2)
        };
        self.lobby.own.as_ref().map_or(Moment::ZERO, least).min(SLOW)
    }

    /// The notes that take part in an update: the line's own first, if it has or wants one, and whether it does.
    pub(super) fn notes(
        &mut self,
        own_if_wanted: Option<Cell<State>>,
        others_too: bool,
    ) -> (bool, Vec<Cell<State>>) {
        self.lobby.used |= others_too;
        let own = self.lobby.own.as_ref().map(|(cell, _)| Cell::clone(cell)).or(own_if_wanted);
        let found = self.new_notes().filter(|_| others_too).cloned();
        (own.is_some(), own.into_iter().chain(found).collect())
    }

    /// The note of a line that is in the record is probably gone, and would get the commit refused.
    fn new_notes(&self) -> impl Iterator<Item = &Cell<State>> {
        let is_known = |line| line == self.id || self.cell.state().lines().any(|known| known == line);
        self.lobby.found.iter().filter(move |note| !note.state().lines().any(is_known))
    }

    /// What becomes of the line's own note when the record is not written.
    pub(super) fn note_change(&self, cell: &Cell<State>, note: &Cell<State>) -> Change<State> {
        match (note.record(), self.requests.front(), self.ticket) {
            (Some(_), None, _) => Change::Delete,
            (None, Some(first), Some(ticket)) if self.wants_note(cell) => {
                let (mode, owner) = (first.terms.mode, first.terms.owner.clone());
                Change::Put(State::note(Waiter { line: self.id, mode, owner, since: Stamp::at(ticket) }))
            }
            _ => Change::Leave,
        }
    }

    /// Takes in the line's own note as an update left it, if that update had it.
    pub(super) fn noted(&mut self, own: Option<Cell<State>>) {
        self.lobby.forget_used();
        let Some(own) = own else { return };
        let now = self.link.host.now();
        if self.lobby.own.is_none() && own.record().is_some() {
            self.contact.queue_at = now + self.link.round_trip() * PICK_UP;
            self.contact.unanswered_since = None;
        }
        let since = self.lobby.own.take().map_or(now, |(_, since)| since);
        self.lobby.own = own.record().is_some().then(|| (Box::new(own), since));
    }

    /// Takes in the line's own note after an update that failed. One that may have been written is
    /// kept, so that it is read and removed; one that cannot be read is left to expire.
    pub(super) fn noted_after(&mut self, error: &Error, own: Option<Cell<State>>) {
        self.lobby.forget_used();
        match (error, own) {
            (Error::BadRecord { .. }, _) => self.lobby.own = None,
            (Error::OutcomeUnknown(_), Some(own)) => self.lobby.own = Some((Box::new(own), Moment::ZERO)),
            (_, own) => self.noted(own),
        }
    }

    /// After a write that landed, looks for the notes of those who lost to it.
    pub(super) fn sweep_after_write(&mut self) {
        let raced = self.contact.queue_losses > 0 || self.lobby.own.is_some();
        self.lobby.sweeping = raced || (self.lobby.sweeping && self.new_notes().next().is_some());
        self.lobby.look_now = self.lobby.sweeping;
    }

    /// Whoever put the line in the record has deleted its note.
    pub(super) fn notice_enrolment(&mut self, cell: &Cell<State>) {
        if cell.state().waiter(self.id).is_some() && self.lobby.own.take().is_some() {
            (self.contact.queue_losses, self.contact.queue_at, self.contact.losses) = Default::default();
        }
    }
}
