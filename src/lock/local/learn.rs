//! Taking in the store's answers, and its failures to answer.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Asked, Bid, Effects, Learnt, Local, Phase, Way};
use crate::host::Moment;
use crate::lock::record::{Entry, Mode, Place};
use crate::outage::Outage;
use crate::store::{Cell, Key};
use crate::{Error, LossReason, telemetry};

/// This many holders that tidy at once are few enough to race each other.
const CROWD: usize = 32;

impl Local {
    /// Takes in an entity as the answer to `asked` showed it.
    pub(in crate::lock) fn learn(&mut self, cell: Cell<Entry>, asked: Asked) {
        self.outage.answered();
        let Some(name) = cell.key().name().filter(|_| cell.key().path.len() > 1) else {
            return self.learn_record(cell, asked);
        };
        match name.parse() {
            Ok(place) if cell.version().is_none() => drop(self.queue.tickets.remove(&place)),
            // A late answer must not bring back another's ticket that has been served since.
            Ok(place) if place.session != self.id && !self.queue.tickets.contains_key(&place) => {}
            Ok(place) => drop(self.queue.tickets.insert(place, cell)),
            Err(()) => {
                self.queue.unlisted.remove(name);
                let is_gone = |known: &Cell<Entry>| known.version().is_none();
                let is_outdated = |known: &Cell<Entry>| {
                    is_gone(known) || (!is_gone(&cell) && known.version() > cell.version())
                };
                if !self.queue.shares.get(name).is_some_and(is_outdated) {
                    self.queue.shares.insert(name.to_owned(), cell);
                }
            }
        }
    }

    fn learn_record(&mut self, cell: Cell<Entry>, asked: Asked) {
        // Requests overlap, so one that was sent before the last change was known may be from before it.
        let (version, (highest, changed_at)) = (cell.version(), self.newest);
        let is_same = version == self.queue.record.version();
        if is_same && asked.event < self.read.asked.event
            || !is_same && asked.event < changed_at && version.is_none_or(|version| version <= highest)
        {
            return;
        }
        let was_first = self.read.asked.event > self.listed.asked.event && self.ahead().is_empty();
        let before = std::mem::replace(&mut self.queue.record, cell);
        self.read = Learnt { asked, at: self.link.host.now() };
        let record = self.queue.record.lock();
        for bid in self.requests.iter_mut().map_while(|request| request.bid.as_mut()) {
            if record.holder(self.id, bid.seat).is_none() {
                bid.not_before = bid.not_before.max(asked.at);
            }
        }
        if is_same {
            return;
        }
        let served_until = record.mark().map(|mark| mark.since.or(self.seen_at()));
        let moves = self.queue.forget_served(before.lock(), self.id);
        self.newest = (highest.max(version.unwrap_or_default()), self.event());

        // Count again if the queue has not moved as the listing said it would.
        if self.has_ticket() && self.listed.asked.event > self.list_from {
            let is_stuck = !self.ahead().is_empty()
                && (served_until.is_none() || self.queue.offered_since(self.seen_at()).is_some());
            let is_doubtful =
                (was_first && moves.has_new_holder) || (moves.has_unseen_grant && self.ahead().is_empty());
            if is_doubtful || served_until > self.since || is_stuck {
                self.list_from = self.event();
            }
        }
    }

    /// Takes in the `names` of the record's children. If it is cut short, it says nothing of later ones.
    pub(in crate::lock) fn learn_names(&mut self, names: Vec<String>, is_whole: bool, asked: Asked) {
        self.outage.answered();
        let covers = |name: &String| is_whole || Some(name) <= names.last();
        let shares = self.queue.record.lock().holders.iter().filter_map(|holder| holder.share.as_ref());
        let is_gone =
            |name: &&String| self.queue.shares.get(*name).is_some_and(|cell| cell.version().is_none());
        let missing =
            shares.filter(|name| covers(name) && names.binary_search(name).is_err() && !is_gone(name));
        self.queue.unlisted = missing.cloned().collect();

        let places: BTreeSet<Place> = names.iter().filter_map(|name| name.parse().ok()).collect();
        let was_behind = self.has_ticket() && !self.ahead().is_empty();
        self.queue.tickets.retain(|place, _| place.session == self.id || places.contains(place));
        // A listing from before the client's last write can be wrong about its own ticket.
        let is_current = asked.event > self.list_from && !self.is_writing;
        let is_missing = |place: &Place| is_current && !places.contains(place) && covers(&place.to_string());
        let unread = self.queue.tickets.keys().copied().filter(is_missing).collect::<Vec<_>>().into_iter();
        let is_new = |place: &&Place| {
            !self.queue.tickets.contains_key(place)
                && ((is_current && asked.event > self.newest.1) || place.session != self.id)
        };
        for place in unread.chain(places.iter().filter(is_new).copied()).collect::<Vec<_>>() {
            self.queue.tickets.insert(place, Cell::new(self.queue.child(place)));
        }
        // Those that were ahead have more likely been granted than given up.
        if was_behind && self.ahead().is_empty() && self.read.asked.event < asked.event {
            self.read_from = self.read_from.max(asked.event);
        }
        self.listed = Learnt { asked, at: self.link.host.now() };
        self.listed_early = self.until_near().is_some_and(|time| !time.is_zero());
    }

    /// A commit that uses up `seats` is about to be sent.
    pub(in crate::lock) fn begin_write(&mut self, seats: u64, heir: Option<u64>) {
        (self.is_writing, self.next_seat) = (true, self.next_seat + seats);
        let asked = self.ask();
        self.commits.asked(asked.at);
        // It removes the grants that have not started, and may do so long after it was given up.
        let removed: BTreeSet<_> = self.queue.seats_of(self.id).filter(|seat| Some(*seat) != heir).collect();
        for request in self.requests.iter_mut().filter(|_| !removed.is_empty()) {
            request.bid.take_if(|bid| removed.contains(&bid.seat));
        }
    }

    /// Takes in a commit that was sent at `sent`, once its entities have been [learnt](Self::learn).
    pub(in crate::lock) fn landed(&mut self, effects: Effects, sent: Moment) {
        self.commits.answered();
        for (seat, length) in effects.renewed {
            let Some(hold) = self.holds.iter_mut().find(|hold| hold.seat == seat) else { continue };
            hold.lease.renewed(sent, length);
            tracing::trace!(name = hold.lease.name(), "renewed");
            // An extension that was asked for meanwhile needs a write of its own.
            if hold.phase == Phase::Held
                && length == hold.lease.length()
                && hold.extended.take_if(|at| *at <= sent).is_some()
            {
                hold.answer(&hold.lease.check());
            }
        }
        for mut hold in self.holds.extract_if(.., |hold| effects.released.contains(&hold.seat)) {
            hold.lease.end(LossReason::Released);
            hold.answer(&Ok(()));
            self.habit.used_at = self.link.host.now();
        }
        let way = match effects.way {
            Way::Heir { .. } => Way::Heir { until: self.link.host.after(self.brief()) },
            other => other,
        };
        for (number, seat) in effects.bids {
            if let Some(index) = self.index_of(number) {
                self.requests[index].bid = Some(Bid { seat, not_before: sent, way });
            }
        }
        for owner in effects.taken_from {
            tracing::info!(name = self.name(), from = &*owner, "took over an expired lock");
            telemetry::takeover();
        }
    }

    /// Notes what has to be read after a commit, and whether the record needs tidying.
    pub(in crate::lock) fn follow_write(
        &mut self,
        wrote_record: bool,
        joined: bool,
        swept: bool,
        left: bool,
    ) {
        let event = self.event();
        let is_vacant = self.queue.record.version().is_some() && self.queue.record.lock().holders.is_empty();
        if wrote_record {
            (self.races_lost, self.tidy_from) = (0, None);
        }
        if left || (wrote_record && is_vacant) {
            self.tidy_from = Some(event);
            // When many leave at once, the first to tidy does it for all.
            let crowd = self.queue.record.lock().holders.len() / CROWD;
            // A caller that comes straight back makes it needless.
            let pause =
                self.link.host.jitter(self.link.round_trip() * crowd as u32) + Duration::from_millis(1);
            self.race_at = self.link.host.after(pause);
        }
        if joined || swept {
            self.list_from = event;
        }
        // A reader of the record is the only one to learn that the record itself has gone.
        let has_shares = self.holds.iter().any(|hold| hold.is_valid() && hold.terms.mode != Mode::Exclusive);
        if joined || (has_shares && !wrote_record) {
            self.read_from = event;
        }
    }

    /// A commit of these entities got no answer.
    pub(in crate::lock) fn doubt<'a>(&mut self, keys: impl Iterator<Item = &'a Key>) {
        for key in keys.filter(|key| key.path.len() > 1) {
            match key.name().unwrap_or_default().parse::<Place>() {
                Ok(place) => drop(self.queue.tickets.insert(place, Cell::new(key.clone()))),
                Err(()) => drop(self.queue.shares.remove(key.name().unwrap_or_default())),
            }
        }
        for hold in self.holds.iter_mut().filter(|hold| matches!(hold.phase, Phase::Leaving { .. })) {
            hold.phase = Phase::Leaving { maybe_gone: true };
        }
        self.read_from = self.event();
        self.tidy_from = Some(self.read_from);
    }

    /// Another writer got to the record first.
    pub(in crate::lock) fn lost_race(&mut self) {
        let most = self.link.round_trip() * ((1 << self.races_lost.min(5)) - 1);
        self.races_lost += 1;
        self.race_at = self.link.host.after(self.link.host.jitter(most));
    }

    /// One request failed; its operation goes on.
    pub(in crate::lock) fn troubled(&mut self, cause: &str) {
        self.outage.troubled(cause);
        if self.is_writing {
            self.commits.troubled(cause);
        }
        let renewing = self.holds.iter().filter(|hold| hold.phase == Phase::Held && hold.terms.renews);
        renewing
            .filter(|hold| hold.lease.due_at() <= self.link.host.now())
            .for_each(|hold| hold.lease.renewal_failed(&cause));
    }

    /// An operation gave up. Holders keep trying, and so do waiters if the store may come back.
    pub(in crate::lock) fn failed(&mut self, error: &Error) {
        self.troubled(&error.to_string());
        self.outage.failed(&self.link.host, error);
        let staying =
            self.requests.partition_point(|request| Outage::explains(error) && request.number < self.judged);
        self.requests
            .drain(staying..)
            .for_each(|request| drop(request.reply.send(Err(error.clone().into_failure()))));
        self.holds.iter_mut().for_each(|hold| hold.answer(&Err(error.clone())));
        self.since = self.since.filter(|_| !self.requests.is_empty());
        if self.has_ticket() {
            self.list_from = self.event();
        }
        (self.is_urged, self.chore) = (false, None);
    }
}
