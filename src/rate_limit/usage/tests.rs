use super::*;
use crate::store::fixtures::{at, key, ms, reading, stored};

const FIVE: Quota = Quota::sliding_window(5, Duration::from_secs(1));
const BLOCKING: Quota = FIVE.block_for(Duration::from_secs(10));

fn allocate(
    quota: Quota,
    record: Option<&UsageRecord>,
    millis: u64,
    waiters: &[u64],
    checks: &[u64],
) -> Allocation {
    Balance::new(quota, record, at(millis)).allocate(
        at(millis),
        waiters.iter().copied(),
        checks.iter().copied(),
    )
}

/// The stored record after checks of these costs at these times.
fn after(quota: Quota, checks: &[(u64, u64)]) -> UsageRecord {
    let check = |record: Option<UsageRecord>, (millis, cost): &(u64, u64)| {
        Some(stored(&allocate(quota, record.as_ref(), *millis, &[], &[*cost]).record.unwrap(), *millis))
    };
    checks.iter().fold(None, check).unwrap()
}

fn balance(quota: Quota, checks: &[(u64, u64)]) -> Balance {
    Balance::new(quota, Some(&after(quota, checks)), at(0))
}

#[test]
fn waiters_go_first_and_in_order_and_checks_take_what_still_fits() {
    let allocation = allocate(FIVE, None, 0, &[2, 4, 1], &[4, 2, 1, 1]);
    assert_eq!((allocation.waiters, allocation.checks), (1, vec![None, Some(2), Some(1), None]));
    assert_eq!(allocation.record.unwrap().spent, 5);
}

#[test]
fn a_ruling_that_spends_nothing_and_starts_no_block_writes_nothing() {
    let full = after(FIVE, &[(0, 5)]);
    assert_eq!(allocate(FIVE, Some(&full), 1, &[1], &[1, 0]).record, None);
    assert_eq!(allocate(BLOCKING, Some(&full), 1, &[1], &[]).record, None);
}

#[test]
fn a_breach_blocks_the_checks_behind_it_and_everyone_until_the_block_ends() {
    let breach = allocate(BLOCKING, None, 100, &[], &[3, 3, 1]);
    assert_eq!(breach.checks, [Some(3), None, None]);
    let record = stored(&breach.record.unwrap(), 100);
    let during = allocate(BLOCKING, Some(&record), 10_099, &[1], &[1]);
    assert_eq!((during.waiters, during.checks, during.record), (0, vec![None], None));
    let afterwards = allocate(BLOCKING, Some(&record), 10_100, &[1], &[1]);
    assert_eq!((afterwards.waiters, afterwards.checks), (1, vec![Some(1)]));
}

#[test]
fn a_refusal_needs_no_write_unless_it_starts_a_block() {
    let refuses =
        |balance: &Balance, waits| [1, 2, 3].map(|cost| balance.refuses_without_write(at(1), cost, waits));
    assert_eq!(refuses(&balance(FIVE, &[(0, 3)]), false), [false, false, true]);
    assert_eq!(refuses(&balance(BLOCKING, &[(0, 3)]), true), [false, false, true]);
    assert_eq!(refuses(&balance(BLOCKING, &[(0, 3)]), false), [false; 3]);
    assert_eq!(refuses(&balance(BLOCKING, &[(0, 3), (0, 3)]), false), [true; 3]);
}

#[test]
fn an_answer_says_what_is_left_and_rounds_its_waits_up() {
    let now = later(at(300), Duration::from_micros(900));
    let used = balance(FIVE, &[(0, 1), (100, 1), (200, 2)]);
    let admission = Decision { limit: 5, remaining: 1, reset: ms(900), retry_after: ms(0), blocked: false };
    assert_eq!(used.admission(now), admission);
    for (cost, wait) in [(2, 700), (3, 800), (4, 900)] {
        assert_eq!(used.refusal(now, cost), Decision { retry_after: ms(wait), ..admission });
    }
    let blocked = Decision { limit: 5, remaining: 0, reset: ms(9800), retry_after: ms(9800), blocked: true };
    assert_eq!(balance(BLOCKING, &[(0, 3), (100, 3)]).refusal(now, 1), blocked);
}

#[test]
fn the_aftermath_is_dated_by_the_rulings_own_write_and_not_by_a_later_one() {
    let allocation = allocate(FIVE, None, 100, &[], &[2]);
    let balance_after = |found: UsageRecord| {
        let (balance, time) = allocation.balance_after(FIVE, Some(&found));
        (balance.free(time), time)
    };
    assert_eq!(balance_after(after(FIVE, &[(150, 2)])), (3, at(150)));
    assert_eq!(balance_after(after(FIVE, &[(150, 2), (200, 2)])), (3, at(100)));
}

#[test]
fn a_record_is_garbage_only_well_after_its_usage_and_its_block() {
    for (record, end) in
        [(after(FIVE, &[(100, 3)]), 301_100), (after(BLOCKING, &[(0, 3), (100, 3)]), 310_100)]
    {
        assert_eq!(
            [end, end + 1].map(|millis| is_garbage(key(), &reading(&record, 100, millis))),
            [false, true]
        );
    }
}

#[test]
fn a_standing_weighs_about_what_its_log_takes() {
    let spends: Vec<_> = (0..100).map(|millis| (millis, 1)).collect();
    let weight = balance(Quota::sliding_window(100, ms(1000)), &spends).weight();
    assert!((1600..=3200).contains(&weight), "{weight}");
}
