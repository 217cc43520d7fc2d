//! Taking in the store's answers, and its failures to answer.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::callers::{PendingGrant, Phase};
use super::plan::Effects;
use super::queue::{Action, WINDOW};
use super::record::{Entry, LockRecord, Place, child_name};
use super::state::{Asked, SessionState};
use crate::host::Moment;
use crate::outage::Outage;
use crate::store::{Cell, Updated};
use crate::{Cause, Error, Result, telemetry};

impl SessionState {
    /// A request is about to be sent.
    pub(super) fn begin_request(&mut self) -> Asked {
        self.outage.asked(self.now());
        Asked { event: self.event(), at: self.now() }
    }

    /// Takes in entities as the answer to `asked` showed them, but for those that the client has written since.
    pub(super) fn learn<'a>(&mut self, cells: impl Iterator<Item = &'a Cell<Entry>> + Clone, asked: Asked) {
        self.outage.answered();
        let (before, record) =
            (self.queue.record.clone(), cells.clone().find(|cell| child_name(cell.key()).is_none()));
        // A missing share counts as gone only if the record lists it, and was not read later, as a deferred key is.
        // Otherwise it may not have been created yet.
        let listed: BTreeSet<_> =
            record.iter().flat_map(|record| record.lock().shares()).map(String::as_str).collect();
        let is_early = |name, share: &Cell<Entry>| {
            record.is_some_and(|record| !listed.contains(name) || share.seen_at() < record.seen_at())
        };
        let granted: BTreeMap<_, _> =
            before.lock().holders.iter().map(|holder| (holder.share.as_deref(), holder.session)).collect();
        for cell in cells {
            match (child_name(cell.key()), Place::of(cell.key())) {
                (None, _) => {}
                (_, Some(place)) if cell.version().is_none() => drop(self.queue.tickets.remove(&place)),
                // A late answer must not bring back another's ticket that has been served since.
                (_, Some(place)) if place.session != self.id && !self.queue.tickets.contains_key(&place) => {}
                (_, Some(place)) => drop(self.queue.tickets.insert(place, cell.clone())),
                // That a share is absent says nothing until a record has shown it to be granted.
                (name, None) if cell.version().is_none() && !granted.contains_key(&name) => {}
                (Some(name), None) if cell.version().is_none() && is_early(name, cell) => {}
                (Some(name), None) => {
                    self.freshness.unlisted.remove(name);
                    if asked.event > self.freshness.wrote || granted.get(&Some(name)) != Some(&self.id) {
                        self.queue.note_share(name, cell);
                    }
                }
            }
        }
        if let Some(record) = record.filter(|_| asked.event > self.freshness.wrote_record) {
            self.learn_record(record.clone(), asked);
        }
    }

    /// Saves a new session the refused insert with which it would find `record`.
    pub(super) fn suppose(&mut self, record: &Cell<Entry>) {
        if self.queue.record.time().is_none() && self.freshness.wrote == 0 {
            self.queue.record = record.clone();
        }
    }

    fn learn_record(&mut self, cell: Cell<Entry>, asked: Asked) {
        // Reads overlap, so one that was sent before the last change was known may be from before it.
        let (version, known) = (cell.version(), self.queue.record.version());
        let newer_than =
            if version == known { self.freshness.record.asked.event } else { self.freshness.changed };
        if asked.event < newer_than && (known.is_none() || version <= known) {
            return;
        }
        let was_first =
            self.freshness.record.asked.event > self.freshness.tickets.asked.event && self.is_first();
        let before = std::mem::replace(&mut self.queue.record, cell);
        (self.freshness.record.asked, self.freshness.record.answered) = (asked, self.now());
        let is_granted =
            |serial| self.queue.record.lock().held_by(self.id).any(|holder| holder.serial == serial);
        if let Some(pending) =
            self.callers.pending.as_mut().filter(|pending| !is_granted(pending.serials.start))
        {
            pending.not_before = pending.not_before.max(asked.at);
        }
        if version == known {
            return;
        }
        (self.freshness.changed, self.race.lost_to_a_child) = (self.event(), false);
        let (has_new_holder, has_passed_ticket) = self.forget_served(before.lock());

        // The lock must not be handed on past a ticket that the mark has merely skipped.
        if has_passed_ticket && self.ticket().is_none() {
            self.queue.tickets.retain(|place, _| place.session == self.id);
            self.freshness.tickets.outdated = self.freshness.changed;
        }
        // Count again if the queue has not moved as the listing said it would.
        let Some(place) = self.ticket().filter(|_| !self.freshness.tickets.is_outdated()) else { return };
        let mark = self.queue.record.lock().mark();
        let is_doubtful = match self.is_first() {
            true => has_passed_ticket,
            // It is about to let others in.
            false if has_passed_ticket && (self.race.must_tidy || self.has_room()) => true,
            false => mark.is_none() || self.queue.room_since().is_some(),
        };
        if is_doubtful || (was_first && has_new_holder) || mark.is_some_and(|mark| mark.since > place.since) {
            self.freshness.tickets.outdated = self.freshness.changed;
        }
    }

    /// Drops the tickets and shares that have gone since the record was `before`. Tells whether there
    /// is a new holder, and whether the mark has passed a ticket whose grant was not seen. That one
    /// was served in between, unless the mark's writer had missed it.
    fn forget_served(&mut self, before: &LockRecord) -> (bool, bool) {
        let (record, now) = (self.queue.record.lock(), self.queue.now());
        let passed = before.mark().map(|mark| mark.since)..record.mark().map(|mark| mark.since);
        let known: BTreeSet<_> = before.holders.iter().map(|holder| holder.id()).collect();
        let new = record.holders.iter().filter(|holder| !known.contains(&holder.id()));
        let (new, mut has_passed): (BTreeMap<_, _>, _) = (new.map(|new| (new.session, new)).collect(), false);
        self.queue.tickets.retain(|place, cell| match (new.get(&place.session), cell.ticket()) {
            (Some(holder), Some(ticket)) if ticket.serials.contains(&holder.serial) => false,
            _ if place.session == self.id => true,
            (Some(holder), _) if place.since <= holder.acquired.or(now) => false,
            _ => {
                has_passed |= passed.contains(&Some(place.since));
                !passed.contains(&Some(place.since))
            }
        });
        let shares: BTreeSet<_> = record.shares().collect();
        self.queue.shares.retain(|name, _| shares.contains(name));
        self.freshness.unlisted.retain(|name| shares.contains(name));
        (new.values().any(|holder| !holder.released), has_passed)
    }

    /// Takes in the `names` of the record's children. If it is cut short, it says nothing of later ones.
    pub(super) fn learn_names(&mut self, names: &[String], is_whole: bool, asked: Asked) {
        self.outage.answered();
        let lacks =
            |name: &String| names.binary_search(name).is_err() && (is_whole || Some(name) <= names.last());
        let holders = self.queue.record.lock().holders.iter().filter(|holder| !self.queue.is_gone(holder));
        self.freshness.unlisted = holders.filter_map(|holder| holder.share.clone().filter(lacks)).collect();

        let was_behind = self.ticket().is_some() && !self.is_first();
        let mut known = std::mem::take(&mut self.queue.tickets);
        let unread = |place| (place, Cell::new(self.queue.child(place)));
        // A listing from before the client's last write or grant can be wrong about its own ticket.
        let is_current = asked.event > self.freshness.wrote.max(self.freshness.changed);
        let own = known.extract_if(.., |place, _| place.session == self.id);
        let own: Vec<_> = own
            .map(|own| if is_current && lacks(&own.0.to_string()) { unread(own.0) } else { own })
            .collect();
        let listed = names
            .iter()
            .filter_map(|name| Place::parse(name))
            .filter(|place| is_current || place.session != self.id);
        let listed = listed.map(|place| known.remove_entry(&place).unwrap_or_else(|| unread(place)));
        self.queue.tickets = listed.chain(own).collect();

        // Those that were ahead have more likely been granted than given up.
        if was_behind && self.is_first() {
            self.freshness.record.outdated = self.freshness.record.outdated.max(asked.event);
        }
        (self.freshness.tickets.asked, self.freshness.tickets.answered) = (asked, self.now());
        self.freshness.listed_early = self.until_near().is_some();
    }

    /// The commit that has these `effects` is about to be sent.
    pub(super) fn begin_write(&mut self, effects: &Effects) {
        (self.freshness.is_writing, self.freshness.wrote) = (true, self.event());
        self.freshness.wrote_record =
            if effects.writes_record { self.freshness.wrote } else { self.freshness.wrote_record };
        self.commits.asked(self.now());
        self.callers.last_serial =
            effects.pending.as_ref().map_or(self.callers.last_serial, |pending| pending.serials.end - 1);
        // It removes a grant that has not started, and may do so long after it was given up.
        if self.granted().is_some_and(|(_, holder)| !effects.actions.contains_key(&holder.serial)) {
            self.callers.pending = None;
        }
    }

    /// Takes in the commit that was sent at `sent`, once its entities have been [learnt](Self::learn).
    pub(super) fn landed(&mut self, effects: Effects, sent: Moment) {
        for hold in &mut self.callers.holds {
            hold.done(effects.actions.get(&hold.serial).copied().unwrap_or(Action::Keep), sent);
            // A share can have been shortened beside this commit, after it was planned.
            hold.is_shortened = hold.is_shortened
                && (!effects.writes_record
                    || hold.extended.is_some()
                    || self.queue.overstates((self.id, hold.serial)));
        }
        if effects.actions.values().any(|action| *action == Action::Release) {
            self.activity.used_at = self.now();
        }
        if let Some(pending) = effects.pending {
            let heir_until = pending.heir_until.map(|_| self.link.host.after(self.brief()));
            self.callers.pending = Some(PendingGrant { not_before: sent, heir_until, ..pending });
        }
        for owner in
            effects.expired.into_iter().filter(|_| telemetry::reports(self.queue.record.key().kind()))
        {
            tracing::info!(name = self.queue.name(), from = &*owner, "took over an expired lock");
            telemetry::takeover();
        }
        if effects.writes_record {
            (self.race.lost, self.race.must_tidy) = (0, false);
        }
        if (effects.deletes && !effects.writes_record) || (effects.writes_record && self.queue.is_vacant()) {
            self.tidy();
            // A caller that comes straight back makes it needless.
            self.race.at = self.link.host.after(Duration::from_millis(1));
        }
        if effects.joins {
            self.outdate();
        }
    }

    /// Takes in a write beside a commit of data, and the `share` as it left that.
    pub(super) fn end_share_write(
        &mut self,
        number: u64,
        share: &Cell<Entry>,
        ended: Result<Updated<Action>>,
    ) {
        let Some(hold) = self.callers.hold(number) else { return };
        hold.is_writing_share = false;
        match ended {
            Ok(Updated { value, sent, .. }) => hold.done(value, sent.unwrap_or_default()),
            Err(error) => {
                self.note_pending_releases();
                return self.failed(&error);
            }
        }
        // A commit of its own may be what has deleted the share, and only that can tell.
        if !hold.can_write_share() {
            return;
        } else if share.version().is_none() {
            hold.end();
        }
        let asked = self.begin_request();
        self.learn([share].into_iter(), asked);
    }

    /// A commit may have landed unseen, so it may be why a hold that was being released is gone.
    pub(super) fn note_pending_releases(&mut self) {
        let leaving = self.callers.holds.iter_mut().filter(|hold| hold.phase == Phase::Releasing);
        leaving.for_each(|hold| hold.phase = Phase::MaybeReleased);
    }

    /// A commit of `cells` got no answer, and can still land. Returns where it may leave a ticket.
    pub(super) fn note_pending_commit<'a>(
        &mut self,
        cells: impl Iterator<Item = &'a Cell<Entry>>,
    ) -> &[Place] {
        let (_, mut places) = self.race.late_inserts.take().unwrap_or_default();
        for place in cells.filter_map(|cell| Place::of(cell.key())) {
            places.extend((place.session == self.id && !places.contains(&place)).then_some(place));
        }
        &self.race.late_inserts.insert((self.link.host.after(WINDOW), places)).1
    }

    /// Has the client's own entities read again, and the tickets that it may have at `places`.
    pub(super) fn reread(&mut self, places: &[Place]) {
        self.queue.shares.clear();
        for &place in places {
            self.queue.tickets.insert(place, Cell::new(self.queue.child(place)));
        }
        self.tidy();
    }

    /// A commit was refused, perhaps because another writer got to the record first.
    pub(super) fn refused(&mut self, lost_race: bool) {
        self.commits.answered();
        if lost_race {
            self.race.lost_to_a_child = true;
            let pause = self.link.host.jitter(self.link.round_trip() * ((1 << self.race.lost.min(5)) - 1));
            (self.race.lost, self.race.at) = (self.race.lost + 1, self.link.host.after(pause));
        }
    }

    /// An update of `cells` gave up.
    pub(super) fn write_failed<'a>(&mut self, error: &Error, cells: impl Iterator<Item = &'a Cell<Entry>>) {
        if self.freshness.is_writing && Outage::explains(error) {
            self.commits.troubled(&error.cause());
        }
        if matches!(error, Error::OutcomeUnknown(_)) {
            // Its predecessor's data can still land.
            self.callers.pending.take_if(|pending| pending.heir_until.is_some());
            self.note_pending_releases();
            let places = self.note_pending_commit(cells).to_vec();
            self.reread(&places);
        }
    }

    /// One request failed; its operation goes on.
    pub(super) fn troubled(&mut self, cause: &Cause) {
        self.outage.troubled(cause);
        let lasted = self.outage.lasted(self.now()).max(self.commits.lasted(self.now()));
        if let Some(now) = self.link.store_time() {
            self.queue.note_outage(now, lasted);
        }
        if self.freshness.is_writing {
            self.commits.troubled(cause);
        }
        let renewing =
            self.callers.holds.iter().filter(|hold| hold.phase == Phase::Held && hold.terms.renews);
        renewing
            .filter(|hold| hold.lease.due_at() <= self.now())
            .for_each(|hold| hold.lease.renewal_failed(&cause));
    }

    /// An operation gave up. Holders keep trying, and so do waiters if the store may come back.
    pub(super) fn failed(&mut self, error: &Error) {
        self.troubled(&error.cause());
        self.outage.failed(&self.link.host, error);
        let waiting = if Outage::explains(error) { self.callers.told_busy_below } else { 0 };
        let staying = self.callers.requests.partition_point(|request| request.number < waiting);
        while staying < self.callers.requests.len() {
            self.dequeue(staying).map(|request| request.reply.send(Err(error.clone().into_failure())));
        }
        self.callers.holds.iter_mut().for_each(|hold| hold.answer(&Err(error.clone())));
        if self.ticket().is_some() {
            self.freshness.tickets.outdated = self.event();
        }
        (self.activity.is_urged, self.callers.shutdown_guard) = (false, None);
    }
}
