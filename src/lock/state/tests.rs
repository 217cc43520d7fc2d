use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::lock::pace::{Outlook, poll_interval};
use crate::store::fixtures::{at, ms};
use crate::store::{Entity, Record, Written};

const LEASE: u64 = 30_000;
const TWO: Mode = Mode::Permit(2);

fn terms(mode: Mode) -> Terms {
    Terms {
        mode,
        owner: "owner".into(),
        description: "".into(),
        lease: ms(LEASE),
        renews: true,
        min_hold: Duration::ZERO,
    }
}

fn stance<'a>(line: u64, seats: &[(u64, Action)], wanted: &'a [Terms]) -> Stance<'a> {
    let claims = (100..).zip(wanted).map(|(seat, terms)| Claim { seat, terms, waits: true }).collect();
    Stance {
        line: Uid(line),
        seats: seats.to_vec(),
        claims,
        ticket: None,
        standing: None,
        gives_way: false,
        enrols: Vec::new(),
    }
}

impl State {
    /// What a reader finds after this was written at `millis`, which is also its version.
    fn stored(&self, millis: u64) -> Self {
        let mut entity = Entity::embedded();
        self.encode(&mut entity);
        Self::decode(&entity, Written { version: millis, time: at(millis) }).unwrap()
    }

    fn write(&self, millis: u64, stance: &Stance<'_>) -> Self {
        self.step(stance, at(millis)).next.stored(millis)
    }

    fn ask(&self, millis: u64, line: u64, mode: Mode) -> Self {
        self.write(millis, &stance(line, &[], &[terms(mode)]))
    }

    fn release(&self, millis: u64, line: u64) -> Self {
        self.write(millis, &stance(line, &[(100, Action::Release)], &[]))
    }

    /// The lines that hold, and those that wait.
    fn who(&self) -> (Vec<u64>, Vec<u64>) {
        (
            self.holders.iter().map(|holder| holder.line.0).collect(),
            self.waiters.iter().map(|waiter| waiter.line.0).collect(),
        )
    }
}

/// Line `n` asks for the `n`th mode at `n` ms.
fn asked(modes: &[Mode]) -> State {
    (1..).zip(modes).fold(State::default(), |state, (line, mode)| state.ask(line, line, *mode))
}

#[test]
fn each_mode_admits_its_share_and_nobody_passes_a_waiter() {
    use Mode::{Exclusive as W, Shared as R};
    assert_eq!(asked(&[W, W, R]).who(), (vec![1], vec![2, 3]));
    assert_eq!(asked(&[R, R, W, R]).who(), (vec![1, 2], vec![3, 4]));
    assert_eq!(asked(&[TWO, TWO, TWO]).who(), (vec![1, 2], vec![3]));
    assert_eq!(asked(&[TWO, Mode::Permit(3), W, R]).who(), (vec![1], vec![]));
    assert_eq!(asked(&[W, TWO]).clash(TWO), Some(W));

    // A free permit is kept for the first waiter; a second one can go to the next.
    let one_free = asked(&[TWO; 4]).release(10, 1);
    assert_eq!(one_free.ask(11, 4, TWO).who(), (vec![2], vec![3, 4]));
    assert_eq!(one_free.release(11, 2).ask(12, 4, TWO).who(), (vec![4], vec![3]));
}

#[test]
fn readers_stop_at_the_cap() {
    let step = State::default().step(&stance(1, &[], &vec![terms(Mode::Shared); MAX_HOLDERS + 1]), at(0));
    assert_eq!((step.granted, step.next.waiters.len()), (MAX_HOLDERS, 1));
}

#[test]
fn a_lines_readers_share_a_turn_and_its_other_callers_go_to_the_back() {
    let readers = asked(&[Mode::Exclusive, Mode::Shared, Mode::Exclusive]).release(10, 1);
    assert_eq!(
        readers.write(11, &stance(2, &[], &vec![terms(Mode::Shared); 2])).who(),
        (vec![2, 2], vec![3])
    );
    let permits = asked(&[TWO; 4]).release(10, 1).release(11, 2);
    let next = permits.write(12, &stance(3, &[], &vec![terms(TWO); 2]));
    assert_eq!((next.who(), next.waiters[1].since), ((vec![3], vec![4, 3]), Stamp::at(at(12))));
}

#[test]
fn a_lease_ends_exactly_on_time_and_only_its_holder_moves_it() {
    let state = asked(&[Mode::Exclusive]).ask(20_000, 2, Mode::Exclusive);
    assert_eq!(state.ask(LEASE, 2, Mode::Exclusive).who(), (vec![1], vec![2]));
    let taken = state.ask(LEASE + 1, 2, Mode::Exclusive);
    assert_eq!((taken.who(), taken.holders[0].fence), ((vec![2], vec![]), Some(LEASE + 1)));

    let renew = |line, seat, fence| stance(line, &[(seat, Action::Renew { lease: ms(5000), fence })], &[]);
    let renewed = state.write(LEASE, &renew(1, 100, 1));
    let Holder { fence, acquired, .. } = renewed.holders[0];
    assert_eq!(
        (renewed.holders[0].expires(at(0)), fence, acquired),
        (at(LEASE + 5000), Some(1), Stamp::at(at(1)))
    );
    let Holder { fence, acquired, .. } = state.write(LEASE, &renew(1, 100, 7)).holders[0];
    assert_eq!((fence, acquired), (Some(7), Stamp::at(at(LEASE))));
    assert_eq!(state.write(LEASE, &renew(3, 100, 1)).holders, state.holders);
    assert_eq!(state.write(LEASE + 1, &renew(1, 100, 1)).holders, []);
}

#[test]
fn a_line_removes_its_own_unwanted_seats_and_no_others() {
    let state = asked(&[Mode::Shared, Mode::Shared]);
    let step = state.step(&stance(1, &[(7, Action::Keep)], &[]), at(5));
    assert_eq!((step.next.who(), step.need), ((vec![2], vec![]), Need::Seats));
    assert_eq!(state.step(&stance(1, &[(100, Action::Keep)], &[]), at(5)).need, Need::Nothing);
    assert_eq!(state.after(Uid(1), 7, Action::Release, at(5)), state);
    assert!(state.after(Uid(1), 100, Action::Release, at(5)).release(6, 2).is_empty());
    assert!(!state.is_empty() && !asked(&[Mode::Exclusive; 2]).release(5, 1).is_empty());
}

#[test]
fn a_holder_is_found_by_line_and_seat_and_every_line_is_listed() {
    let state = asked(&[Mode::Shared, Mode::Shared, Mode::Exclusive]);
    assert_eq!(state.holder(Uid(2), 100), Some(&state.holders[1]));
    assert_eq!([state.holder(Uid(2), 101), state.holder(Uid(3), 100)], [None, None]);
    assert_eq!(state.lines().collect::<Vec<_>>(), [1, 2, 3].map(Uid));
}

#[test]
fn the_expiry_of_another_lines_seat_is_no_reason_to_write() {
    let step = asked(&[Mode::Shared; 2]).step(&stance(2, &[(100, Action::Keep)], &[]), at(LEASE + 1));
    assert_eq!((step.next.who(), step.need), ((vec![2], vec![]), Need::Nothing));
}

#[test]
fn a_minimum_hold_survives_release_and_crash_but_is_not_the_lease() {
    let hold = |minimum| {
        State::default()
            .write(0, &stance(1, &[], &[Terms { min_hold: ms(minimum), ..terms(Mode::Exclusive) }]))
    };
    let resting = hold(5000).release(10, 1);
    assert!(resting.holder(Uid(1), 100).is_none());
    assert_eq!(resting.step(&stance(1, &[], &[]), at(20)).next, resting);
    assert!(!resting.at(at(4999)).is_empty() && resting.at(at(5000)).is_empty());
    assert!(hold(5000).release(5000, 1).is_empty());
    assert!(!hold(LEASE * 2).at(at(LEASE * 2 - 1)).is_empty());
}

#[test]
fn silent_waiters_lapse_together_and_those_who_answer_keep_their_order() {
    let offered = asked(&[Mode::Exclusive; 6]).release(1000, 1);
    let need = |state: &State, millis, line| {
        state.step(&stance(line, &[], &[terms(Mode::Exclusive)]), at(millis)).need
    };
    assert_eq!([1699, 1700].map(|millis| need(&offered, millis, 4)), [Need::Nothing, Need::Queue]);

    let called = [(1200, 7), (1700, 6), (1800, 4)]
        .iter()
        .fold(offered, |state, (millis, line)| state.ask(*millis, *line, Mode::Exclusive));
    assert_eq!(need(&called, 1900, 4), Need::Nothing);
    assert_eq!(called.at(at(2999)).waiters.len(), 6);
    assert_eq!(called.at(at(3000)).who().1, [4, 6, 7]);
    assert_eq!(called.at(at(4999)).who().1, [4, 6, 7]);
    assert!(called.at(at(5000)).is_empty());
    assert_eq!(called.write(2000, &stance(6, &[], &[])).offer.unwrap().present, [Uid(7), Uid(4)]);
}

#[test]
fn an_expiry_makes_an_offer_without_any_write() {
    let state = asked(&[Mode::Exclusive; 2]);
    assert_eq!(state.at(at(LEASE + 2000)).who(), (vec![], vec![2]));
    assert!(state.at(at(LEASE + 2001)).is_empty());
}

#[test]
fn an_offer_is_never_older_than_the_write_that_allowed_it() {
    let readers = asked(&[Mode::Shared, Mode::Shared, Mode::Exclusive]);
    let renewal = Action::Renew { lease: ms(LEASE), fence: 1 };
    let renewed = readers.write(20_000, &stance(1, &[(100, renewal)], &[]));
    // Decided on the time of that renewal, and landing long after the other reader has expired.
    let released = renewed.step(&stance(1, &[(100, Action::Release)], &[]), at(20_000)).next.stored(40_000);
    assert_eq!(released.at(at(41_999)).who(), (vec![], vec![3]));
    assert_eq!(renewed.stored(40_000).offer, None);
}

#[test]
fn an_offer_that_follows_a_lapse_is_no_older_than_the_expiry_that_it_waited_for() {
    use Mode::{Exclusive as W, Shared as R};
    let offered = asked(&[W, R, R, W]).release(10, 1).ask(11, 2, R);
    let answered = offered.ask(1000, 4, W);
    assert_eq!(answered.at(at(LEASE + 11 + 1999)).who(), (vec![], vec![4]));
}

#[test]
fn a_ticket_restores_a_place_even_in_a_full_queue() {
    let (full, wanted) = (asked(&[Mode::Exclusive; MAX_WAITERS + 1]), [terms(Mode::Exclusive)]);
    assert_eq!(full.step(&stance(999, &[], &wanted), at(500)).need, Need::Nothing);
    let (_, waiters) = full.write(500, &Stance { ticket: Some(at(3)), ..stance(999, &[], &wanted) }).who();
    assert_eq!((&waiters[..4], waiters.len()), (&[2, 3, 999, 4][..], MAX_WAITERS));
}

#[test]
fn others_are_enrolled_once_and_by_their_own_time_even_ahead_of_the_writer() {
    let note =
        |line, mode, millis| Waiter { line: Uid(line), mode, owner: "".into(), since: Stamp::at(at(millis)) };
    let notes =
        [note(7, Mode::Exclusive, 1), note(8, Mode::Shared, 5), note(3, Mode::Exclusive, 0), note(9, TWO, 0)];
    let (offered, wanted) = (asked(&[Mode::Exclusive; 3]).release(10, 1), [terms(Mode::Exclusive)]);
    let next = offered.write(11, &Stance { enrols: notes.iter().collect(), ..stance(2, &[], &wanted) });
    assert_eq!((next.who(), next.offer.unwrap().to), ((vec![], vec![7, 2, 3, 8]), Uid(7)));
}

#[test]
fn a_standing_place_is_kept_only_behind_others_and_a_try_takes_none() {
    let wanted = terms(Mode::Exclusive);
    let leave = Stance { standing: Some(&wanted), ..stance(1, &[(100, Action::Release)], &[]) };
    assert!(asked(&[Mode::Exclusive]).write(9, &leave).is_empty());
    assert_eq!(asked(&[Mode::Exclusive; 2]).write(9, &leave).who(), (vec![], vec![2, 1]));
    let try_once =
        Stance { claims: vec![Claim { seat: 1, terms: &wanted, waits: false }], ..stance(2, &[], &[]) };
    assert_eq!(asked(&[Mode::Exclusive]).step(&try_once, at(9)).need, Need::Nothing);
}

#[test]
fn giving_way_holds_back_only_claims_that_can_wait() {
    let wanted = [terms(Mode::Exclusive)];
    let mut yielding = Stance { gives_way: true, ..stance(1, &[], &wanted) };
    assert_eq!(State::default().write(0, &yielding).who(), (vec![], vec![1]));
    yielding.claims[0].waits = false;
    assert_eq!(State::default().write(0, &yielding).who(), (vec![1], vec![]));
}

#[test]
fn waiters_are_quiet_for_a_while_when_a_renewal_is_late() {
    let quiet = |lease, renews, times: [u64; 4]| {
        let state = State::default()
            .write(0, &stance(1, &[], &[Terms { lease: ms(lease), renews, ..terms(Mode::Exclusive) }]));
        times.map(|millis| state.wants_quiet(at(millis)))
    };
    assert_eq!(quiet(LEASE, true, [14_999, 15_000, 16_999, 17_000]), [false, true, true, false]);
    assert_eq!(quiet(4000, true, [1999, 2000, 2999, 3000]), [false, true, true, false]);
    assert_eq!(quiet(4000, false, [1999, 2000, 2999, 3000]), [false; 4]);
}

#[test]
fn eviction_removes_only_those_who_were_seen() {
    let (seen, later) = (asked(&[Mode::Shared]), asked(&[Mode::Shared, Mode::Shared, Mode::Exclusive]));
    let evicted = later.evicting(&seen.holders, at(9)).unwrap();
    assert_eq!(evicted.who(), (vec![2], vec![3]));
    assert_eq!(evicted.evicting(&seen.holders, at(9)), None);
}

#[test]
fn polling_is_quick_at_the_head_and_wakes_for_each_deadline() {
    let poll = |state: &State, millis, ahead, moving| {
        poll_interval(state, at(millis), Outlook { ahead, round_trip: ms(20), moving }).as_millis()
    };
    let held = asked(&[Mode::Exclusive; 2]);
    assert_eq!(
        [
            poll(&held, 2, 0, true),
            poll(&held, 101, 0, true),
            poll(&held, 101, 0, false),
            poll(&held, 101, 3, true)
        ],
        [5, 25, 100, 105]
    );
    assert_eq!(
        [poll(&held, 9000, 7, true), poll(&held, 9000, 8, true), poll(&held, LEASE - 9, 0, true)],
        [700, 1000, 10]
    );
    assert_eq!(poll(&asked(&[TWO; 3]), 2, 6, true), 80);
    let offered = held.release(1000, 1);
    assert_eq!(
        [poll(&offered, 1600, 50, true), poll(&offered, 1700, 50, true), poll(&offered, 2900, 50, true)],
        [100, 1000, 100]
    );
}

fn any_terms() -> impl Strategy<Value = Terms> {
    let mode = prop_oneof![Just(Mode::Exclusive), Just(Mode::Shared), Just(TWO)];
    (mode, ".{0,20}", ".{0,20}", 100..5000u64, any::<bool>(), 0..500u64).prop_map(
        |(mode, owner, description, lease, renews, hold)| Terms {
            mode,
            owner: owner.into(),
            description: description.into(),
            lease: ms(lease),
            renews,
            min_hold: ms(hold),
        },
    )
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_history_keeps_the_invariants_and_reads_back_as_written(
        steps in prop::collection::vec((0..900u64, 0..5u64, any::<bool>(), prop::collection::vec(any_terms(), 0..3)), 1..30),
    ) {
        let (mut state, mut now) = (State::default(), 0);
        for (delay, line, keeps, wanted) in steps {
            now += delay;
            let action = if keeps { Action::Keep } else { Action::Release };
            let seats: Vec<_> = state.seats(Uid(line)).map(|holder| (holder.seat, action)).collect();
            state = state.write(now, &stance(line, &seats, &wanted));

            let first = state.holders.first().map(|holder| holder.terms.mode);
            prop_assert!(state.holders.iter().enumerate().skip(1).all(|(count, holder)| holder.terms.mode.fits_beside(first, count)));
            prop_assert!(state.waiters.is_sorted_by_key(|waiter| waiter.since.or(at(now))));
            // Writing it again later moves no time, and so changes nothing that a reader sees.
            prop_assert_eq!(state.stored(now + 1).at(at(now + 1)), state.at(at(now + 1)));
            prop_assert_eq!(&state.stored(now), &state);
            prop_assert_eq!(&state.at(at(now)), &state);
        }
    }
}
