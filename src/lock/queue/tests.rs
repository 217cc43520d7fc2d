use super::*;
use crate::store::fixtures::{at, ms};
use crate::store::{Entity, Reading, Record, Stored};

const LEASE: u64 = 10_000;
const SEMAPHORE: Mode = Mode::Permit(2);

/// A lock's entities, to which steps are committed. Times are in milliseconds, and also are versions.
#[derive(Default)]
struct Database(BTreeMap<Key, Stored>);

fn key() -> Key {
    Key::new("locks", "x")
}

fn terms(mode: Mode) -> Terms {
    Terms { mode, ..Terms::fixed(ms(LEASE)) }
}

fn place(session: u64, since: u64, mode: Mode) -> Place {
    Place { since: at(since), session: Uid(session), mode }
}

/// A client's intent, but for what it wants of its holders.
fn intent(session: u64, now: u64) -> Intent<'static> {
    Intent {
        session: Uid(session),
        hands_over: true,
        keeps_mark: false,
        ..Intent::amending(&|_| Action::Keep, at(now))
    }
}

fn only(session: u64, action: Action) -> impl Fn(&Holder) -> Action {
    move |holder| if holder.session == Uid(session) { action } else { Action::Keep }
}

impl Database {
    fn cell(&self, key: Key, now: u64) -> Cell<Entry> {
        let reading = Reading { stored: self.0.get(&key).cloned(), time: at(now) };
        Cell::from_reading(key, &reading).unwrap()
    }

    /// What a client knows that has read everything at `now`.
    fn read(&self, now: u64) -> Queue {
        let mut queue = Queue::new(self.cell(key(), now));
        let places = self.0.keys().filter_map(Place::of);
        queue.tickets = places.map(|place| (place, self.cell(queue.child(place), now))).collect();
        let shares = queue.record.lock().holders.iter().filter_map(|holder| holder.share.clone());
        queue.shares = shares.map(|name| (name.clone(), self.cell(queue.child(name), now))).collect();
        queue
    }

    /// Returns whether the commit's conditions were met.
    fn commit(&mut self, edits: Vec<Edit>, now: u64) -> bool {
        let is_current =
            |(cell, _): &Edit| self.0.get(cell.key()).map(|stored| stored.version) == cell.version();
        if !edits.iter().all(is_current) {
            return false;
        }
        for (cell, change) in edits {
            self.0.remove(cell.key());
            if let Change::Put(entry) = change {
                let mut entity = Entity::new(cell.key().clone());
                entry.encode(entity.set("dslock_format", entry.format()));
                self.0.insert(
                    cell.key().clone(),
                    Stored { entity: entity.into(), version: now, updated: at(now) },
                );
            }
        }
        true
    }

    fn step(&mut self, intent: &Intent<'_>, now: u64) -> Range<u64> {
        let Step { edits, granted, .. } = self.read(now).step(intent);
        assert!(self.commit(edits, now));
        granted
    }

    fn applicant(&mut self, place: Place, serials: Range<u64>, now: u64) -> Range<u64> {
        let applicant =
            Applicant { place, terms: &terms(place.mode), serials, has_ticket: false, as_heir: false };
        self.step(&Intent { applicant: Some(applicant), ..intent(place.session.0, now) }, now)
    }

    fn release(&mut self, session: u64, now: u64) {
        self.step(&Intent { action: &only(session, Action::Release), ..intent(session, now) }, now);
    }

    fn write_ticket(&mut self, place: Place, now: u64) {
        let ticket =
            Ticket { serials: 0..1, round_trip: ms(0), renewed: Stamp::THIS_WRITE, terms: terms(place.mode) };
        let cell = self.cell(key().child(TICKET_KIND, place.to_string()), now);
        assert!(self.commit(vec![(cell, Change::Put(Entry::Ticket(ticket.into())))], now));
    }

    fn holders(&self) -> Vec<u64> {
        self.read(0).record.lock().holders.iter().map(|holder| holder.session.0).collect()
    }

    fn waiters(&self) -> Vec<u64> {
        self.read(0).tickets.keys().map(|place| place.session.0).collect()
    }
}

/// Session 1 holds from the time 1, and the others have waited since their own numbers.
fn held(mode: Mode, waiters: &[(u64, Mode)]) -> Database {
    let mut database = Database::default();
    assert_eq!(database.applicant(place(1, 0, mode), 0..1, 1), 0..1);
    waiters.iter().for_each(|&(session, mode)| database.write_ticket(place(session, session, mode), session));
    database
}

#[test]
fn a_lock_that_nobody_wants_leaves_nothing() {
    for mode in [Mode::Exclusive, Mode::Shared, SEMAPHORE] {
        let mut database = held(mode, &[]);
        database.release(1, 5);
        assert!(database.0.is_empty());
    }
}

#[test]
fn only_a_record_whose_leases_are_elsewhere_is_of_format_2() {
    let format = |mode| held(mode, &[]).read(1).record.record().unwrap().format();
    assert_eq!([Mode::Exclusive, Mode::Shared, SEMAPHORE].map(format), [1, 2, 2]);
}

#[test]
fn a_release_hands_over_to_the_first_ticket_with_a_whole_lease() {
    let mut database = held(Mode::Exclusive, &[(2, Mode::Exclusive), (3, Mode::Exclusive)]);
    database.release(1, 100);
    assert_eq!((database.holders(), database.waiters()), (vec![2], vec![3]));
    let queue = database.read(100);
    let (holder, mark) = (&queue.record.lock().holders[0], queue.record.lock().mark().unwrap());
    assert_eq!((holder.fence, holder.expires(at(0)), mark.since), (Some(100), at(100 + LEASE), at(3)));
}

#[test]
fn a_hand_over_fails_if_its_ticket_has_been_withdrawn() {
    let mut database = held(Mode::Exclusive, &[(2, Mode::Exclusive)]);
    let queue = database.read(50);
    assert!(database.commit(queue.tickets.values().map(delete).collect(), 60));
    assert!(
        !database
            .commit(queue.step(&Intent { action: &only(1, Action::Release), ..intent(1, 70) }).edits, 70)
    );
}

#[test]
fn an_old_ticket_is_neither_handed_the_lock_nor_passed() {
    let mut database = held(Mode::Exclusive, &[(2, Mode::Exclusive)]);
    database.write_ticket(place(3, 3, Mode::Exclusive), 2900);
    database.release(1, 3000);
    assert_eq!(database.applicant(place(3, 3, Mode::Exclusive), 0..1, 3100), 0..0);
    assert_eq!(database.read(3200).room_since(), Some(at(3000)), "the window goes on");
    assert_eq!(database.applicant(place(2, 2, Mode::Exclusive), 7..8, 3300), 7..8);
    assert_eq!((database.holders(), database.waiters()), (vec![2], vec![3]));
}

#[test]
fn the_mark_passes_no_ticket_that_its_writer_may_not_have_seen() {
    let mark_after_hand_over = |keeps_mark| {
        let mut database = held(Mode::Exclusive, &[(2, Mode::Exclusive), (50, Mode::Exclusive)]);
        database.step(&Intent { keeps_mark, action: &only(1, Action::Release), ..intent(1, 100) }, 100);
        database.read(100).record.lock().mark().unwrap().since
    };
    assert_eq!([false, true].map(mark_after_hand_over), [at(50), Place::after(at(2))]);
}

#[test]
fn silent_tickets_go_together_after_the_window() {
    let mut database = held(Mode::Exclusive, &[2, 3, 4, 5, 6].map(|session| (session, Mode::Exclusive)));
    assert!(database.read(9000).sweep(MARK_SESSION).is_empty(), "nobody has had a turn");
    database.release(1, 5000);
    database.write_ticket(place(4, 4, Mode::Exclusive), 6000);
    assert!(database.read(6999).sweep(MARK_SESSION).is_empty());
    let sweep = database.read(7000).sweep(MARK_SESSION);
    assert!(database.commit(sweep, 7000));
    assert_eq!(database.waiters(), [4]);
}

#[test]
fn one_write_admits_the_readers_at_the_front_and_none_behind_a_writer() {
    let waiters = [(2, Mode::Shared), (3, Mode::Shared), (4, Mode::Exclusive), (5, Mode::Shared)];
    let mut database = held(Mode::Exclusive, &waiters);
    database.release(1, 100);
    assert_eq!((database.holders(), database.waiters()), (vec![2, 3], vec![4, 5]));
    assert!(!database.read(100).fits(place(9, 200, Mode::Shared), database.read(100).room()));
}

#[test]
fn a_semaphore_grants_as_many_permits_as_it_has_room_for() {
    let mut database = held(SEMAPHORE, &[]);
    assert_eq!(database.applicant(place(2, 2, SEMAPHORE), 0..5, 10), 0..1);
    assert_eq!(database.read(10).clash(place(3, 3, Mode::Permit(3))), Some(SEMAPHORE));
}

#[test]
fn a_share_holds_until_it_is_seen_to_end_and_goes_with_its_holder() {
    let (mut database, writer) = (held(Mode::Shared, &[]), place(2, 2, Mode::Exclusive));
    let unread = Queue::new(database.cell(key(), 99_000));
    assert!(!unread.fits(writer, unread.room()));

    // The reader renews between the writer's read and its commit.
    let queue = database.read(20_000);
    let applicant = Applicant {
        place: writer,
        terms: &terms(writer.mode),
        serials: 0..1,
        has_ticket: false,
        as_heir: false,
    };
    let step = queue.step(&Intent { applicant: Some(applicant), ..intent(2, 20_000) });
    assert!(database.commit(queue.shares.values().map(|share| renew(share, ms(LEASE))).collect(), 20_001));
    assert!(!step.granted.is_empty() && !database.commit(step.edits, 20_002));

    assert_eq!(database.applicant(writer, 0..1, 30_000), 0..0);
    assert_eq!(database.applicant(writer, 0..1, 30_001), 0..1);
    assert_eq!(database.0.len(), 1);
}

#[test]
fn a_holder_that_its_client_no_longer_wants_is_removed() {
    let mut database = held(SEMAPHORE, &[]);
    database.applicant(place(2, 2, SEMAPHORE), 0..1, 10);
    database.step(&Intent { action: &only(1, Action::Remove), ..intent(1, 20) }, 20);
    assert_eq!((database.holders(), database.0.len()), (vec![2], 2));
}

#[test]
fn an_heir_has_a_serial_and_a_higher_fence_of_its_own() {
    let (mut database, terms) = (held(Mode::Exclusive, &[]), terms(Mode::Exclusive));
    let heir = Applicant {
        place: place(1, 5, terms.mode),
        terms: &terms,
        serials: 1..2,
        has_ticket: false,
        as_heir: true,
    };
    database.step(&Intent { applicant: Some(heir), ..intent(1, 5) }, 5);
    let serials: Vec<_> =
        database.read(5).record.lock().holders.iter().map(|holder| (holder.serial, holder.fence)).collect();
    assert_eq!(serials, [(0, Some(1)), (1, Some(5))]);
}

#[test]
fn a_waiter_of_version_0_1_keeps_its_turn_for_one_window() {
    let mut database = held(Mode::Exclusive, &[(3, Mode::Exclusive)]);
    let record = database.cell(key(), 2);
    let waiters = vec![Waiter { session: Uid(2), ..Waiter::mark(place(0, 2, Mode::Exclusive)) }];
    let joined = LockRecord { waiters, ..record.lock().clone() }.into_change(Stamp::THIS_WRITE);
    assert!(database.commit(vec![(record, joined)], 4));
    database.release(1, 100);
    assert_eq!(database.read(100).record.lock().offer.as_ref().map(|offer| offer.to), Some(Uid(2)));
    assert_eq!(database.applicant(place(3, 3, Mode::Exclusive), 0..1, 2099), 0..0);
    assert_eq!(database.applicant(place(3, 3, Mode::Exclusive), 0..1, 2100), 0..1);
    assert_eq!(database.read(2100).record.lock().waiters, []);
}

#[test]
fn names_sort_as_places_do_and_read_back() {
    let places = [place(9, 1, Mode::Shared), place(1, 20, SEMAPHORE), place(2, 20, Mode::Exclusive)];
    assert!(places.is_sorted() && places.map(|place| place.to_string()).is_sorted());
    assert!(
        places.iter().all(|place| Place::parse(&place.to_string()) == Some(*place)
            && Place::parse(&place.share(1)).is_none())
    );
}

#[test]
fn a_mark_with_no_ticket_behind_it_does_not_stand_before_a_waiter_of_version_0_1() {
    let mut database = held(Mode::Exclusive, &[]);
    let record = database.read(2000).record;
    let stored = Waiter { session: Uid(7), ..Waiter::mark(place(7, 1500, Mode::Exclusive)) };
    let waiters = vec![Waiter::mark(place(2, 1000, Mode::Exclusive)), stored];
    let change = LockRecord { waiters, ..record.lock().clone() }.into_change(Stamp::THIS_WRITE);
    assert!(database.commit(vec![(record, change)], 2000));

    let release = Intent { keeps_mark: true, action: &only(1, Action::Release), ..intent(1, 3000) };
    let step = database.read(3000).step(&release);
    assert!(database.commit(step.edits, 3000));
    let record = database.read(3000).record;
    let sessions: Vec<_> = record.lock().waiters.iter().map(|waiter| waiter.session).collect();
    assert_eq!(sessions, [Uid(7), MARK_SESSION]);
}

#[test]
fn a_late_reply_does_not_bring_back_an_earlier_state_of_a_share() {
    let mut database = held(SEMAPHORE, &[(2, SEMAPHORE)]);
    let mut queue = database.read(1);
    let (name, granted) =
        queue.shares.first_key_value().map(|(name, cell)| (name.clone(), cell.clone())).unwrap();
    assert!(database.commit(vec![renew(&granted, ms(500))], 5));
    let renewed = database.cell(queue.child(&name), 5);
    assert!(database.commit(vec![delete(&renewed)], 6));
    let gone = database.cell(queue.child(&name), 6);
    for (cell, known) in [(&renewed, Some(5)), (&granted, Some(5)), (&gone, None), (&renewed, None)] {
        queue.note_share(&name, cell);
        assert_eq!(queue.shares[&name].version(), known);
    }
}

#[test]
fn only_an_outage_that_reaches_into_a_waiters_window_excuses_it() {
    let database = held(Mode::Shared, &[(2, Mode::Exclusive)]);
    // Each outage is the time of its last failure, and its length. The writer's renewal is due at 5,002.
    let window_end = |outages: &[(u64, u64)]| {
        let mut queue = database.read(2);
        outages.iter().for_each(|&(now, lasted)| queue.note_outage(at(now), ms(lasted)));
        queue.tickets.values().find_map(Cell::ticket).and_then(queue.window_ends())
    };
    assert_eq!(window_end(&[]), Some(at(7002)));
    assert_eq!(window_end(&[(7000, 900)]), Some(at(7002)));
    assert_eq!(window_end(&[(9100, 2000)]), Some(at(13_100)));
    assert_eq!(window_end(&[(9100, 2000), (37_100, 30_000)]), Some(at(48_100)));
    assert_eq!(window_end(&[(9100, 2000), (12_000, 1000)]), Some(at(13_100)));
    assert_eq!(window_end(&[(20_000, 5000)]), Some(at(7002)));
}
