//! Requests counted, lost and delayed by a proxy in front of the emulators.

use std::assert_matches;
use std::time::Duration;

use datastore_lock::Error;
use datastore_lock::rate_limit::Quota;
use futures_util::future::join_all;

use crate::support::{Action, Backend, Request, Signal, Target, on_emulators};
use crate::{DAY, SECOND, admitted};

on_emulators!(
    a_lone_warm_caller_costs_one_request_and_an_exhausted_key_none,
    a_flood_on_a_blocked_key_costs_no_request,
    limiters_made_anew_by_concurrent_callers_share_writes,
    a_client_that_never_stops_writing_does_not_starve_another,
    a_lost_reply_neither_adds_nor_wastes_a_permit,
    a_write_that_lands_after_its_retry_counts_nothing,
    a_write_that_outlives_its_caller_is_finished,
    a_store_failure_is_an_error_and_not_a_verdict,
    an_addition_whose_reply_is_lost_counts_once,
    an_addition_that_cannot_be_traced_is_not_repeated,
);

const TEN_A_DAY: Quota = Quota::sliding_window(10, DAY);

async fn a_lone_warm_caller_costs_one_request_and_an_exhausted_key_none(target: Target) {
    let proxy = target.proxy();
    let limiter = target.through(&proxy).client().await.rate_limiter("api", TEN_A_DAY);
    assert_eq!(admitted(&limiter, "k", 1).await, 1);
    assert_eq!(proxy.take_counts().requests(), 2);
    assert_eq!(admitted(&limiter, "k", 9).await + admitted(&limiter, "new", 1).await, 10);
    assert_eq!(proxy.take_counts().requests(), 10);
    assert_eq!(admitted(&limiter, "k", 10_000).await, 0);
    assert_eq!(proxy.take_counts().requests(), 0);
}

async fn a_flood_on_a_blocked_key_costs_no_request(target: Target) {
    let proxy = target.proxy();
    let limiter = target.through(&proxy).client().await.rate_limiter("login", TEN_A_DAY.block_for(DAY));
    assert_eq!(admitted(&limiter, "k", 11).await, 10);
    proxy.take_counts();
    assert_eq!(admitted(&limiter, "k", 10_000).await, 0);
    assert_eq!(proxy.take_counts().requests(), 0);
}

async fn limiters_made_anew_by_concurrent_callers_share_writes(target: Target) {
    let proxy = target.proxy();
    let client = target.through(&proxy).client().await;
    let signal = Signal::new();
    let held = proxy.once(Request::is_commit, Action::HoldUntil(signal.clone()));
    let call = async || client.rate_limiter("api", Quota::fixed_window(1000, DAY)).check("k").await.unwrap();
    let crowd = async {
        held.fired().await;
        let mut calls: Vec<_> = (0..500).map(|_| Box::pin(tokio::task::unconstrained(call()))).collect();
        for call in &mut calls {
            assert!(futures_util::FutureExt::now_or_never(call).is_none());
        }
        signal.send();
        join_all(calls).await
    };
    let (first, crowd) = tokio::join!(call(), crowd);
    assert!(first.is_admitted() && crowd.iter().all(|decision| decision.is_admitted()));
    assert_eq!(proxy.counts().commits, 2);
}

async fn a_client_that_never_stops_writing_does_not_starve_another(target: Target) {
    let proxy = target.proxy();
    proxy.set_delay(Duration::from_millis(10));
    let (target, quota) = (target.through(&proxy), Quota::fixed_window(1 << 40, DAY));
    let busy = target.client().await.rate_limiter("api", quota);
    let other = target.client().await.rate_limiter("api", quota);
    assert_eq!(admitted(&busy, "k", 1).await, 1);
    tokio::select! {
        biased;
        _ = join_all((0..8).map(|_| admitted(&busy, "k", usize::MAX))) => unreachable!(),
        served = admitted(&other, "k", 5) => assert_eq!(served, 5),
    }
}

async fn a_lost_reply_neither_adds_nor_wastes_a_permit(target: Target) {
    let proxy = target.proxy();
    let limiter = target.through(&proxy).client().await.rate_limiter("api", TEN_A_DAY);
    for (action, remaining) in
        [Action::LoseReply, Action::LoseReply, Action::DropRequest].into_iter().zip([9, 8, 7])
    {
        let fault = proxy.once(Request::is_commit, action);
        assert_eq!(limiter.check("k").await.unwrap().remaining(), remaining);
        assert!(fault.has_fired());
    }
    assert_eq!(admitted(&target.client().await.rate_limiter("api", TEN_A_DAY), "k", 10).await, 7);
}

async fn a_write_that_lands_after_its_retry_counts_nothing(target: Target) {
    let proxy = target.proxy();
    let client = target.through(&proxy).client().await;
    for done in 1..=2 {
        let signals = [Signal::new(), Signal::new()];
        proxy.once(Request::is_commit, Action::DeliverOn(signals[0].clone()));
        assert_eq!(admitted(&client.rate_limiter("api", TEN_A_DAY), "k", 1).await, 1);
        proxy.once(Request::is_commit, Action::DeliverOn(signals[1].clone()));
        assert_eq!(client.counter("views", DAY).add("k", 1).await.unwrap().value, done);
        join_all(signals.iter().map(Signal::deliver)).await;
    }
    let other = target.client().await;
    assert_eq!(admitted(&other.rate_limiter("api", TEN_A_DAY), "k", 10).await, 8);
    assert_eq!(other.counter("views", DAY).get("k").await.unwrap().value, 2);
}

/// The legacy emulator sends no times, so only the other can tell when a write landed.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs an emulator: make emulator-test"]
async fn a_write_that_lands_in_the_next_window_counts_there() {
    let target = Target::new(Backend::Firestore);
    let proxy = target.proxy();
    let limiter = target.through(&proxy).client().await.rate_limiter("api", Quota::fixed_window(5, SECOND));
    assert_eq!(admitted(&limiter, "k", 1).await, 1);
    proxy.once(Request::is_commit, Action::Delay(SECOND));
    let late = limiter.cost(2).check("k").await.unwrap();
    assert_eq!((late.is_admitted(), late.remaining(), late.reset()), (true, 3, SECOND));
}

async fn a_write_that_outlives_its_caller_is_finished(target: Target) {
    let proxy = target.proxy();
    let client = target.through(&proxy).client().await;
    let (counter, signal) = (client.counter("views", DAY), Signal::new());
    let held = proxy.once(Request::is_commit, Action::HoldUntil(signal.clone()));
    tokio::select! {
        biased;
        _ = counter.add("k", 1) => unreachable!(),
        () = held.fired() => signal.send(),
    }
    client.shutdown().await;
    assert_eq!(target.client().await.counter("views", DAY).get("k").await.unwrap().value, 1);
    assert_eq!(counter.add("k", 1).await.unwrap().value, 2);
}

async fn a_store_failure_is_an_error_and_not_a_verdict(target: Target) {
    let proxy = target.proxy();
    let client = target.through(&proxy).builder().retry_for(SECOND / 10).build().await.unwrap();
    let (limiter, counter) = (client.rate_limiter("api", TEN_A_DAY), client.counter("views", DAY));
    assert_eq!((admitted(&limiter, "k", 1).await, counter.add("k", 1).await.unwrap().value), (1, 1));
    proxy.cut();
    let (checked, added) = tokio::join!(limiter.check("k"), counter.add("k", 1));
    assert_matches!(checked, Err(Error::Unavailable(_)));
    assert_matches!(added, Err(Error::OutcomeUnknown(_)));
    assert_matches!(limiter.wait("k").await, Err(Error::Unavailable(_)));
    assert_matches!(counter.get("k").await, Err(Error::Unavailable(_)));
    proxy.heal();
    assert_eq!(admitted(&limiter, "k", 20).await, 9);
}

async fn an_addition_whose_reply_is_lost_counts_once(target: Target) {
    let (added, total) = lose_a_reply_behind(target, 3).await;
    assert_eq!((added.unwrap(), total), (101, 104));
}

async fn an_addition_that_cannot_be_traced_is_not_repeated(target: Target) {
    let (added, total) = lose_a_reply_behind(target, 20).await;
    assert_matches!(added, Err(Error::OutcomeUnknown(_)));
    assert_eq!(total, 121);
}

/// Adds 100 to a count of 1 and loses the reply. Another client adds 1, `writes` times, before the
/// first can look. Returns what the first was told, and the total.
async fn lose_a_reply_behind(target: Target, writes: u64) -> (Result<u64, Error>, u64) {
    let proxy = target.proxy();
    let patient = target.through(&proxy).builder().request_timeout(SECOND * 120).build().await.unwrap();
    let (counter, other) = (patient.counter("views", DAY), target.client().await.counter("views", DAY));
    counter.add("k", 1).await.unwrap();
    let signal = Signal::new();
    proxy.once(Request::is_commit, Action::LoseReply);
    let looking = proxy.once(Request::is_lookup, Action::HoldUntil(signal.clone()));
    let (added, ()) = tokio::join!(counter.add("k", 100), async {
        looking.fired().await;
        for _ in 0..writes {
            other.add("k", 1).await.unwrap();
        }
        signal.send();
    });
    (added.map(|count| count.value), other.get("k").await.unwrap().value)
}
