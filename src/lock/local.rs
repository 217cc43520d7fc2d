//! One client's callers for one name, and what they are told as it learns about the lock.
//! There is no I/O here.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::oneshot;

use super::pace::Forecast;
use super::queue::{LOOK_BACK, Queue};
use super::record::{Entry, Holder, Mode, Place, Room, Terms};
use super::status::{Fence, Status};
use crate::host::{Chore, Moment, Uid};
use crate::lease::{Lease, less_drift};
use crate::outage::Outage;
use crate::store::{Cell, Key, Link, later, since};
use crate::{Error, LossReason, Result, telemetry};

/// A grant that arrives with less than half of its lease is made again, up to this often.
const MAX_STALE_GRANTS: u32 = 3;
/// The longest that a hold counts as brief. It bounds how long after a force-release an heir can start.
const MAX_BRIEF: Duration = Duration::from_millis(250);
/// A client that takes a name again and again leaves rivals no time to mark the record. From this
/// grant on it looks for their tickets: often if it leaves no gaps, in which they could get in.
const STREAK: u32 = 4;
const LOOK_WITHOUT_GAPS: Duration = Duration::from_millis(250);
const LOOK_WITH_GAPS: Duration = Duration::from_secs(1);

/// This many holders that tidy at once are few enough to race each other.
const CROWD: usize = 32;

pub(super) type Reply<T> = oneshot::Sender<Result<T>>;

/// When a request was sent. Events are numbered, as a clock can give two of them one time.
#[derive(Clone, Copy, Default)]
pub(super) struct Asked {
    pub(super) event: u64,
    pub(super) at: Moment,
}

/// The request that brought some knowledge, and when it was answered.
#[derive(Clone, Copy, Default)]
pub(super) struct Learnt {
    pub(super) asked: Asked,
    pub(super) at: Moment,
}

pub(super) struct Local {
    pub(super) link: Arc<Link>,
    pub(super) id: Uid,
    /// Numbers events and requests.
    counter: u64,
    /// The first seat that no commit has asked for.
    pub(super) next_seat: u64,

    /// In order of number. Those below `judged` have found the lock busy.
    pub(super) requests: VecDeque<Request>,
    pub(super) judged: u64,
    /// Since when the first request has waited, on the store's clock.
    since: Option<Timestamp>,
    pub(super) holds: Vec<Hold>,

    pub(super) queue: Queue,
    pub(super) read: Learnt,
    pub(super) listed: Learnt,
    /// Requests from before these events no longer tell enough of the record, or of the tickets.
    pub(super) read_from: u64,
    pub(super) list_from: u64,
    /// The record's highest version, and the event at which it was last seen to change.
    newest: (u64, u64),
    /// Whether the last listing was made long before the client's turn, so that another will follow.
    pub(super) listed_early: bool,
    /// Since this event the record may need cleaning up after this client.
    pub(super) tidy_from: Option<u64>,

    pub(super) is_writing: bool,
    pub(super) is_about_to_write: bool,
    /// The task is gone.
    pub(super) is_closed: bool,
    /// Races for the record that were lost in a row, and when to enter the next.
    pub(super) races_lost: u32,
    pub(super) race_at: Moment,
    pub(super) outage: Outage,
    /// Reads can be answered while commits are not.
    pub(super) commits: Outage,
    /// A caller has come since the last failure, so the next try need not wait.
    pub(super) is_urged: bool,
    /// After an outage this long, all that the client left behind has expired.
    pub(super) longest_lease: Duration,
    pub(super) habit: Habit,
    /// Present while something that a caller walked away from is still stored.
    pub(super) chore: Option<Chore>,
}

/// How the lock has been used of late. It affects only speed and order.
#[derive(Default)]
pub(super) struct Habit {
    grants: u32,
    stale_grants: u32,
    /// How long the last hold lasted, and whether it ended in a commit of data.
    pub(super) last_hold: Option<(Duration, bool)>,
    /// When another client was last known to wait, or to be waited for.
    pub(super) rival_at: Option<Moment>,
    /// When a caller last came or went.
    pub(super) used_at: Moment,
}

pub(super) struct Request {
    pub(super) number: u64,
    pub(super) terms: Arc<Terms>,
    pub(super) waits: bool,
    pub(super) deadline: Option<Moment>,
    /// Names its share if it is granted before the store has told the time.
    came: Timestamp,
    /// The event at which the record was first read for it.
    pub(super) seen: Option<u64>,
    pub(super) bid: Option<Bid>,
    reply: Reply<(Fence, Arc<Lease>)>,
}

/// The seat that a write has asked for on a request's behalf.
#[derive(Clone, Copy)]
pub(super) struct Bid {
    pub(super) seat: u64,
    /// The grant cannot have landed before this.
    not_before: Moment,
    pub(super) way: Way,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Way {
    #[default]
    Claim,
    Ticket,
    /// It starts when the present hold ends, unless that is later than `until`.
    Heir {
        until: Moment,
    },
}

pub(super) struct Hold {
    /// Of the request that it was granted to.
    pub(super) number: u64,
    pub(super) seat: u64,
    pub(super) terms: Arc<Terms>,
    pub(super) lease: Arc<Lease>,
    pub(super) granted: Moment,
    pub(super) phase: Phase,
    is_committing: bool,
    /// When `extend` was called, until a renewal that was sent since then has landed.
    pub(super) extended: Option<Moment>,
    /// Callers that wait for that renewal, or for the release.
    pub(super) replies: Vec<Reply<()>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Held,
    /// If it is `maybe_gone`, an unanswered release may be why the record no longer has it.
    Leaving {
        maybe_gone: bool,
    },
    /// A handle has it now. The client neither renews nor removes it.
    Detached,
}

/// What a commit means for the callers, if it lands.
#[derive(Default)]
pub(super) struct Effects {
    /// Requests, with their seats.
    pub(super) bids: Vec<(u64, u64)>,
    pub(super) way: Way,
    /// How many seats it uses up, whether or not it lands.
    pub(super) seats: u64,
    /// Seats, with the lengths of their leases.
    pub(super) renewed: Vec<(u64, Duration)>,
    pub(super) released: Vec<u64>,
    /// The owners whose expired leases the grants replace.
    pub(super) taken_from: Vec<Arc<str>>,
}

impl Effects {
    pub(super) fn grants(&self, request: u64) -> bool {
        self.way == Way::Claim && self.bids.iter().any(|(number, _)| *number == request)
    }
}

impl Hold {
    pub(super) fn is_valid(&self) -> bool {
        self.phase == Phase::Held && self.lease.deadline().is_ok()
    }

    fn answer(&mut self, result: &Result<()>) {
        self.replies.drain(..).for_each(|reply| drop(reply.send(result.clone())));
    }
}

impl Local {
    pub(super) fn new(link: Arc<Link>, key: Key) -> Self {
        Self {
            id: link.host.uid(),
            link,
            counter: 0,
            next_seat: 1,
            requests: VecDeque::new(),
            judged: 0,
            since: None,
            holds: Vec::new(),
            queue: Queue::new(Cell::new(key)),
            read: Learnt::default(),
            listed: Learnt::default(),
            read_from: 0,
            list_from: 0,
            newest: (0, 0),
            listed_early: false,
            tidy_from: None,
            is_writing: false,
            is_about_to_write: false,
            is_closed: false,
            races_lost: 0,
            race_at: Moment::ZERO,
            outage: Outage::default(),
            commits: Outage::default(),
            is_urged: false,
            longest_lease: Duration::ZERO,
            habit: Habit::default(),
            chore: None,
        }
    }

    pub(super) fn name(&self) -> &str {
        self.queue.record.key().name().unwrap_or_default()
    }

    pub(super) fn event(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    pub(super) fn ask(&mut self) -> Asked {
        let at = self.link.host.now();
        self.outage.asked(at);
        Asked { event: self.event(), at }
    }

    /// The store's time when the record was seen.
    pub(super) fn seen_at(&self) -> Timestamp {
        self.queue.record.seen_at()
    }

    /// A time that the store has reached. Before its first answer, one that only labels.
    pub(super) fn clock(&self) -> Timestamp {
        self.link.store_time().unwrap_or_else(|| self.link.host.wall()).max(self.seen_at())
    }

    /// The first request's place in the queue.
    pub(super) fn place(&self) -> Option<Place> {
        let first = self.requests.front()?;
        Some(Place { since: self.since.unwrap_or(first.came), session: self.id, mode: first.terms.mode })
    }

    pub(super) fn ahead(&self) -> Vec<Place> {
        self.place().map_or_else(Vec::new, |place| self.queue.ahead(place, self.seen_at()))
    }

    pub(super) fn forecast(&self, place: Place) -> Forecast {
        Forecast::new(&self.queue, place, self.link.round_trip())
    }

    pub(super) fn until_near(&self) -> Option<Duration> {
        let place = self.place().filter(|_| self.has_ticket())?;
        Some(self.forecast(place).until_near(self.clock(), self.link.read_time()))
    }

    pub(super) fn has_ticket(&self) -> bool {
        self.place().is_some_and(|place| self.queue.tickets.contains_key(&place))
    }

    pub(super) fn hold(&mut self, number: u64) -> Option<&mut Hold> {
        self.holds.iter_mut().find(|hold| hold.number == number)
    }

    pub(super) fn holder(&self, seat: u64) -> Option<&Holder> {
        self.queue.record.lock().holder(self.id, seat)
    }

    /// Whether the first request has to wait for this client's own guards, whatever the store says.
    pub(super) fn is_blocked_locally(&self) -> bool {
        let room =
            Room::holding(self.holds.iter().filter(|hold| hold.is_valid()).map(|hold| hold.terms.mode));
        self.requests.front().is_some_and(|first| !room.has_space(first.terms.mode))
    }

    /// A hold that is over within this time is not worth a ticket for the client's next caller.
    pub(super) fn brief(&self) -> Duration {
        (self.link.round_trip() * 4).min(MAX_BRIEF)
    }

    fn index_of(&self, number: u64) -> Option<usize> {
        self.requests.binary_search_by_key(&number, |request| request.number).ok()
    }

    pub(super) fn enqueue(
        &mut self,
        terms: Arc<Terms>,
        waits: bool,
        deadline: Option<Moment>,
        reply: Reply<(Fence, Arc<Lease>)>,
    ) -> u64 {
        let (number, came) = (self.event(), self.clock());
        if self.is_closed {
            return number;
        }
        self.longest_lease = self.longest_lease.max(terms.lease);
        self.requests.push_back(Request {
            number,
            terms,
            waits,
            deadline,
            came,
            seen: None,
            bid: None,
            reply,
        });
        self.touch();
        self.judge(false);
        number
    }

    /// Undoes a request that its caller no longer wants, whether or not it was granted.
    pub(super) fn withdraw(&mut self, number: u64) {
        for hold in self.holds.extract_if(.., |hold| hold.number == number) {
            hold.lease.end(LossReason::Released);
        }
        self.drop_request(number);
        self.owe_cleanup();
    }

    pub(super) fn drop_request(&mut self, number: u64) -> Option<Request> {
        let request = self.requests.remove(self.index_of(number)?);
        self.since = self.since.filter(|_| !self.requests.is_empty());
        request
    }

    /// A request's time is up. If the lock is not known to be busy, it becomes a single try.
    pub(super) fn stop_waiting(&mut self, number: u64) {
        match self.index_of(number) {
            Some(index) if number < self.judged => self.refuse(index),
            Some(index) => self.requests[index].waits = false,
            None => {}
        }
    }

    /// Starts to release a hold. The reply comes once the store agrees.
    pub(super) fn leave(&mut self, number: u64, reply: Option<Reply<()>>) {
        let now = self.link.host.now();
        let Some(hold) = self.hold(number).filter(|hold| hold.phase != Phase::Detached) else { return };
        let held_for = (hold.phase == Phase::Held).then(|| now.saturating_sub(hold.granted));
        if held_for.is_some() {
            hold.lease.end(LossReason::Released);
            hold.answer(&hold.lease.check());
            hold.phase = Phase::Leaving { maybe_gone: false };
        }
        hold.replies.extend(reply);
        self.habit.last_hold = held_for.map(|span| (span, false)).or(self.habit.last_hold);
        self.owe_cleanup();
    }

    pub(super) fn extend(&mut self, number: u64, length: Duration, reply: Reply<()>) {
        let now = self.link.host.now();
        if let Some(hold) = self.hold(number).filter(|hold| hold.phase == Phase::Held) {
            hold.lease.set_length(length);
            hold.extended = Some(now);
            hold.replies.push(reply);
            self.longest_lease = self.longest_lease.max(length);
            self.touch();
        }
    }

    pub(super) fn detach(&mut self, number: u64) {
        if let Some(hold) = self.hold(number) {
            hold.phase = Phase::Detached;
            hold.lease.end(LossReason::Released);
        }
    }

    /// Has the record read again, and cleared of holders and marks that nobody needs.
    pub(super) fn tidy(&mut self) {
        self.read_from = self.event();
        self.tidy_from = Some(self.read_from);
        self.owe_cleanup();
    }

    fn touch(&mut self) {
        (self.is_urged, self.habit.used_at) = (true, self.link.host.now());
    }

    fn owe_cleanup(&mut self) {
        self.touch();
        if !self.is_closed {
            self.chore.get_or_insert_with(|| self.link.host.chore());
        }
    }

    /// Lets everyone know that nothing more will happen here.
    pub(super) fn close(&mut self) {
        (self.is_closed, self.chore) = (true, None);
        self.requests.clear();
        self.holds.clear();
    }

    /// A commit of the caller's data begins. If it `releases` the hold, the guard is over now, but
    /// no heir starts before the data has landed.
    pub(super) fn begin_commit(&mut self, number: u64, releases: bool) {
        if releases {
            self.leave(number, None);
            self.habit.last_hold = self.habit.last_hold.map(|(span, _)| (span, true));
        }
        self.hold(number).into_iter().for_each(|hold| hold.is_committing = true);
    }

    pub(super) fn end_commit(&mut self, number: u64) {
        self.hold(number).into_iter().for_each(|hold| hold.is_committing = false);
    }

    pub(super) fn is_in_use(&self) -> bool {
        !self.requests.is_empty() || self.holds.iter().any(Hold::is_valid)
    }

    /// What a request is waiting behind, once that is known.
    pub(super) fn status_for(&self, number: u64) -> Option<Status> {
        (number < self.judged && self.index_of(number).is_some()).then(|| Status::of(&self.queue))
    }

    /// The error for a caller whose time is up, if the store is not answering.
    pub(super) fn outage_error(&self) -> Option<Error> {
        let doubt = format!("the lock {:?} is free", self.name());
        let error = |outage: &Outage| outage.error(self.link.host.now(), self.link.round_trip(), &doubt);
        let has_room = self.place().is_some_and(|place| self.queue.has_room_for(place, self.seen_at()));
        error(&self.outage).or_else(|| error(&self.commits).filter(|_| has_room))
    }

    fn clash(&self, mode: Mode) -> Option<Error> {
        let used = self.queue.clash(Place { mode, ..self.place()? }, self.seen_at())?;
        Some(mismatch(self.name(), used, mode))
    }

    /// Tells a request why it does not get the lock. An outage is not "busy".
    fn refuse(&mut self, index: usize) {
        let error = (self.clash(self.requests[index].terms.mode))
            .or_else(|| self.outage_error().filter(|_| !self.is_blocked_locally()))
            .unwrap_or_else(|| Error::Busy(Box::new(Status::of(&self.queue))));
        self.drop_request(self.requests[index].number).map(|request| request.reply.send(Err(error)));
        self.owe_cleanup();
    }

    /// Answers the requests that find the lock busy and cannot wait for it: the first if the store
    /// has `shown` that, and any that is behind a waiting one or one of the client's own guards.
    pub(super) fn judge(&mut self, mut shown: bool) {
        while shown && self.requests.front().is_some_and(|first| self.clash(first.terms.mode).is_some()) {
            self.refuse(0);
            shown = false;
        }
        let mut next = self.requests.partition_point(|request| request.number < self.judged);
        while let Some(request) = self.requests.get(next) {
            let is_behind = next > 0 && (!request.waits || !self.outage.has_begun());
            if !(is_behind || (next == 0 && std::mem::take(&mut shown)) || self.is_blocked_locally()) {
                break;
            }
            self.judged = request.number + 1;
            if request.waits && self.clash(request.terms.mode).is_none() {
                tracing::debug!(name = self.name(), behind = next, "waiting");
                next += 1;
            } else {
                self.refuse(next);
            }
        }
    }

    /// Takes in an entity as the answer to `asked` showed it.
    pub(super) fn learn(&mut self, cell: Cell<Entry>, asked: Asked) {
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
        let has_new_holder = self.queue.forget_served(before.lock(), self.id);
        self.newest = (highest.max(version.unwrap_or_default()), self.event());

        // Count again if the queue has not moved as the listing said it would.
        if self.has_ticket() && self.listed.asked.event > self.list_from {
            let is_stuck = !self.ahead().is_empty()
                && (served_until.is_none() || self.queue.offered_since(self.seen_at()).is_some());
            if (was_first && has_new_holder) || served_until > self.since || is_stuck {
                self.list_from = self.event();
            }
        }
    }

    /// Takes in the `names` of the record's children. If it is cut short, it says nothing of later ones.
    pub(super) fn learn_names(&mut self, names: Vec<String>, is_whole: bool, asked: Asked) {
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
    pub(super) fn begin_write(&mut self, seats: u64, heir: Option<u64>) {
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
    pub(super) fn landed(&mut self, effects: Effects, sent: Moment) {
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
    pub(super) fn follow_write(&mut self, wrote_record: bool, joined: bool, swept: bool, left: bool) {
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
    pub(super) fn doubt<'a>(&mut self, keys: impl Iterator<Item = &'a Key>) {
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

    /// Tells the callers what has become of their holds and bids. No commit may be under way.
    pub(super) fn settle(&mut self) {
        let lapsed = self.holds.iter().filter(|hold| hold.phase == Phase::Held && !hold.is_valid());
        lapsed
            .map(|hold| hold.number)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|number| self.leave(number, None));
        // Guards that the store has lost must know it before anyone is granted in their stead.
        let stored: BTreeSet<u64> = self.queue.seats_of(self.id).collect();
        let gone: Vec<_> = self.holds.extract_if(.., |hold| !stored.contains(&hold.seat)).collect();
        // A share whose delete got no answer is still in the record.
        if gone.iter().any(|hold| self.holder(hold.seat).is_some_and(|holder| !holder.released)) {
            self.tidy();
        }
        for mut hold in gone {
            hold.lease.end(LossReason::Revoked);
            hold.answer(&match hold.phase {
                Phase::Leaving { maybe_gone: true } => Ok(()),
                Phase::Leaving { .. } => Err(hold.lease.error(LossReason::Revoked)),
                _ => hold.lease.check(),
            });
        }
        while self
            .requests
            .front()
            .and_then(|first| first.bid)
            .is_some_and(|bid| stored.contains(&bid.seat) && self.start(bid))
        {}

        let others = self.queue.holders(self.seen_at()).filter(|holder| holder.session != self.id);
        let room = Room::holding(others.map(|holder| holder.terms.mode));
        let is_kept_out =
            self.requests.front().is_some_and(|first| first.waits && !room.has_space(first.terms.mode));
        if is_kept_out || self.queue.tickets.keys().any(|place| place.session != self.id) {
            self.habit.rival_at = Some(self.link.host.now());
        }
        if self.requests.is_empty() || self.queue.record.time().is_none() {
            return;
        }
        let (event, clock) = (self.event(), self.clock());
        let unseen = self.requests.iter_mut().take(1).filter(|first| first.number < self.read.asked.event);
        unseen.for_each(|first| first.seen = first.seen.or(Some(event)));
        // Nobody's query reaches back further. Without a mark, that matters only if marking fails.
        let served_until = self.queue.record.lock().mark().map(|mark| mark.since.or(clock));
        let horizon = served_until.or((self.races_lost > 1).then_some(clock)).unwrap_or(Timestamp::MIN);
        let place = self.since.get_or_insert_with(|| Place::after(clock));
        if later(*place, LOOK_BACK) < horizon {
            *place = Place::after(horizon - LOOK_BACK / 2);
        }
        // Near the front, count once more, and see who is behind.
        if self.listed_early && self.until_near().is_none_or(|time| time.is_zero()) {
            (self.list_from, self.listed_early) = (event, false);
        }
    }

    /// Starts the first request, whose `bid` is a holder. If it does not, the next write removes that.
    fn start(&mut self, bid: Bid) -> bool {
        let (now, Some(holder)) = (self.link.host.now(), self.holder(bid.seat)) else { return false };
        let (length, fence) = (holder.terms.lease, Fence(holder.fence.unwrap_or_default()));
        let mut began = bid.not_before;
        if bid.way == Way::Ticket {
            // Either bound would do if the store's times are exact, and one of them holds if not.
            let age = since(holder.renewed.or(self.seen_at()), self.seen_at());
            began = began.min(self.read.asked.at.saturating_sub(age));
        }
        let age = now.saturating_sub(began);
        let is_stale = age > length / 2 && self.habit.stale_grants < MAX_STALE_GRANTS;
        if is_stale || matches!(bid.way, Way::Heir { until } if until <= now) {
            self.habit.stale_grants += u32::from(is_stale);
            self.requests[0].bid = None;
            return false;
        } else if self.is_blocked_locally() || self.is_behind_own_holder() {
            return false;
        }
        let Some(Request { number, terms, reply, .. }) = self.requests.pop_front() else { return false };
        (self.since, self.races_lost, self.habit.stale_grants) = (None, 0, 0);
        if std::mem::take(&mut self.listed_early) {
            self.list_from = self.event();
        }
        if age >= less_drift(length) {
            let name = self.name();
            let _ = reply.send(Err(Error::Unavailable(format!(
                "the store took {age:.1?} to grant {name:?}, longer than its lease of {length:?}; use a longer lease"
            ))));
            return true;
        }
        let lease = Lease::new(self.link.host.clone(), self.name().to_owned(), began, length);
        let _ = reply.send(Ok((fence, lease.clone())));
        self.look_for_successors();
        // Most sessions have one hold and no queue, and a client may have a great many.
        self.holds.reserve_exact(usize::from(self.holds.is_empty()));
        if self.requests.is_empty() {
            self.requests.shrink_to_fit();
        }
        let (seat, phase, replies) = (bid.seat, Phase::Held, Vec::new());
        self.holds.push(Hold {
            number,
            seat,
            terms,
            lease,
            granted: now,
            phase,
            is_committing: false,
            extended: None,
            replies,
        });
        true
    }

    /// Whether an heir's predecessor goes on without a valid guard.
    fn is_behind_own_holder(&self) -> bool {
        let goes_on = |hold: &Hold| hold.phase == Phase::Detached || hold.is_committing;
        self.holds.iter().any(|hold| hold.terms.mode == Mode::Exclusive && goes_on(hold))
    }

    /// A new holder lists the tickets if it has reason to expect some, so that it can hand over.
    fn look_for_successors(&mut self) {
        self.habit.grants += 1;
        let has_gaps = self.holds.is_empty() && self.requests.is_empty();
        let interval = if has_gaps { LOOK_WITH_GAPS } else { LOOK_WITHOUT_GAPS };
        let is_due = self.listed.asked.event == 0 || self.listed.asked.at + interval <= self.link.host.now();
        let is_expected = self.queue.record.lock().mark().is_some() && self.queue.tickets.is_empty();
        if (is_expected || (self.habit.grants >= STREAK && is_due))
            && self.listed.asked.event >= self.list_from
        {
            self.list_from = self.event();
        }
    }

    /// Another writer got to the record first.
    pub(super) fn lost_race(&mut self) {
        let most = self.link.round_trip() * ((1 << self.races_lost.min(5)) - 1);
        self.races_lost += 1;
        self.race_at = self.link.host.after(self.link.host.jitter(most));
    }

    /// One request failed; its operation goes on.
    pub(super) fn troubled(&mut self, cause: &str) {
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
    pub(super) fn failed(&mut self, error: &Error) {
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

pub(super) fn mismatch(name: &str, used: Mode, wanted: Mode) -> Error {
    let describe = |mode| match mode {
        Mode::Permit(permits) => format!("a semaphore of size {permits}"),
        _ => "a mutex or read-write lock".to_owned(),
    };
    let (used, wanted) = (describe(used), describe(wanted));
    Error::Invalid(format!(
        "{name:?} is in use as {used}, and was asked for as {wanted}; all clients must agree"
    ))
}
