//! A duplicate that is already waiting outlasts an outage, to its own deadline.

use std::assert_matches;
use std::time::Duration;

use datastore_lock::idempotency::{Begun, IfInterrupted, Operation};
use datastore_lock::testing::{self, Failure, Fault, FaultyStore, MemoryStore};
use datastore_lock::{Client, Error};
use futures_util::future::join_all;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::faults::impatient;
use crate::support::{Action, Request, Target, on_emulators, with_short_span};
use crate::{HOUR, SHORT_LEASE, begin, scope};

on_emulators!(
    every_kind_of_duplicate_outlasts_a_cut_connection,
    a_wait_that_ends_during_a_cut_reports_the_outage,
    a_claim_whose_reply_was_cut_off_is_not_an_interruption,
);

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug)]
enum Way {
    Run,
    Begin,
    Transact,
    UnderLock,
}

const WAYS: [Way; 4] = [Way::Run, Way::Begin, Way::Transact, Way::UnderLock];

impl Way {
    /// The stored result or, if this call runs, the number of its attempt.
    async fn call(self, client: &Client, operation: Operation<u32>) -> Result<u32, Error> {
        let outcome = match self {
            Self::Run => operation.run(IfInterrupted::Refuse, async |attempt| Ok(attempt.number())).await,
            Self::Begin => match operation.begin(IfInterrupted::RunAgain).await? {
                Begun::Replay(outcome) => Ok(outcome),
                Begun::Run(running) => {
                    let number = running.number();
                    running.complete(number).await
                }
            },
            Self::Transact => operation.transact(async |_| Ok(1)).await,
            Self::UnderLock => operation.transact_under(&client.mutex("alice"), async |_| Ok(1)).await,
        };
        Ok(outcome?.into_value())
    }
}

fn operation(client: &Client) -> Operation<u32> {
    client.idempotency("pay").key("a")
}

/// A client that no fault reaches, and another process with its client.
fn processes() -> (Client, FaultyStore, Client) {
    let store = MemoryStore::new();
    let faulty = FaultyStore::with_seed(store.clone(), 1);
    (store.client(), faulty.clone(), faulty.client())
}

fn fail_all(store: &FaultyStore, fault: Option<Fault>) {
    store.inject_with(move |_| fault);
}

const OUTAGES: [Fault; 3] =
    [Fault::LoseRequest, Fault::Fail(Failure::Unsent), Fault::Fail(Failure::Transient)];

#[tokio::test(start_paused = true)]
async fn a_waiter_outlasts_an_hour_without_the_store() {
    for (way, fault) in WAYS.into_iter().flat_map(|way| OUTAGES.map(|fault| (way, fault))) {
        let (healthy, store, client) = processes();
        let running = begin(operation(&healthy)).await;
        let outage = async {
            sleep(SECOND).await;
            fail_all(&store, Some(fault));
            sleep(HOUR).await;
            running.complete(7).await.unwrap();
            fail_all(&store, None);
            Instant::now()
        };
        let (result, healed) = tokio::join!(way.call(&client, operation(&client)), outage);
        assert_matches!(result, Ok(7), "{way:?}, {fault:?}");
        assert!(healed.elapsed() < 20 * SECOND, "{way:?}, {fault:?}: {:?}", healed.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_ends_in_an_outage_reports_it_at_the_deadline() {
    for (way, fault) in WAYS.into_iter().flat_map(|way| OUTAGES.map(|fault| (way, fault))) {
        for limit in [4 * SECOND, MINUTE] {
            let (healthy, store, client) = processes();
            let (_running, began) = (begin(operation(&healthy)).await, Instant::now());
            let calls = join_all((0..3).map(|_| async {
                (way.call(&client, operation(&client).wait_at_most(limit)).await, began.elapsed())
            }));
            let outage = async {
                sleep(SECOND).await;
                fail_all(&store, Some(fault));
            };
            for (result, took) in tokio::join!(calls, outage).0 {
                assert_matches!(result, Err(Error::Unavailable(_)), "{way:?}, {fault:?}");
                assert_eq!(took.as_secs(), limit.as_secs(), "{way:?}, {fault:?}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_ends_after_an_outage_reports_the_duplicate() {
    for way in WAYS {
        let (healthy, store, client) = processes();
        let _running = begin(operation(&healthy)).await;
        let outage = async {
            sleep(SECOND).await;
            store.cut();
            sleep(MINUTE).await;
            store.heal();
        };
        let (result, ()) =
            tokio::join!(way.call(&client, operation(&client).wait_at_most(2 * MINUTE)), outage);
        assert_matches!(result, Err(Error::InProgress { .. }), "{way:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_first_contact_fails_within_seconds_even_beside_a_waiter() {
    for way in WAYS {
        let (healthy, store, client) = processes();
        let _running = begin(operation(&healthy)).await;
        let newcomers = async {
            sleep(SECOND).await;
            store.cut();
            sleep(MINUTE).await;
            let call = |key| timeout(20 * SECOND, way.call(&client, client.idempotency("pay").key(key)));
            join_all(["a", "b"].map(call)).await
        };
        let results = tokio::select! {
            results = newcomers => results,
            result = way.call(&client, operation(&client)) => panic!("{way:?}: the waiter got {result:?}"),
        };
        assert!(results.iter().all(|result| matches!(result, Ok(Err(Error::Unavailable(_))))), "{results:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_that_no_retry_mends_ends_the_wait() {
    for (way, failure) in
        WAYS.into_iter().flat_map(|way| [(way, Failure::Credentials), (way, Failure::Config)])
    {
        let (healthy, store, client) = processes();
        let _running = begin(operation(&healthy)).await;
        let outage = async {
            sleep(SECOND).await;
            fail_all(&store, Some(Fault::LoseRequest));
            sleep(MINUTE).await;
            fail_all(&store, Some(Fault::Fail(failure)));
        };
        let (result, ()) = tokio::join!(timeout(2 * MINUTE, way.call(&client, operation(&client))), outage);
        assert_matches!(result, Ok(Err(Error::Credentials(_) | Error::Config(_))), "{way:?}");
    }
}

/// Gives the next commit `fault`, and each request after it `outage`.
fn fail_from_next_commit(store: &FaultyStore, fault: Fault, outage: Fault) {
    let mut is_down = false;
    store.inject_with(move |request| match request {
        _ if is_down => Some(outage),
        testing::Request::Commit(_) => {
            is_down = true;
            Some(fault)
        }
        _ => None,
    });
}

#[tokio::test(start_paused = true)]
async fn waiters_never_take_their_own_unanswered_claim_for_an_interrupted_attempt() {
    let claims =
        [Fault::LoseReply, Fault::FailAfterLanding(Failure::Unanswered), Fault::LandLate(8 * SECOND)];
    // From within one update's retries to beyond the ten minutes of a withdrawal in the background.
    let outages = (4..30).map(|seconds| seconds * SECOND).chain([HOUR]);
    for (claim, lasts) in outages.flat_map(|lasts| claims.map(|claim| (claim, lasts))) {
        for (way, outage) in
            [Way::Run, Way::Begin].into_iter().flat_map(|way| OUTAGES.map(|fault| (way, fault)))
        {
            let (healthy, store, client) = processes();
            let running = begin(operation(&healthy)).await;
            let pay = client.idempotency("pay").lease(SHORT_LEASE);
            let calls = join_all((0..3).map(|_| way.call(&client, pay.key("a"))));
            let faults = async {
                sleep(SECOND).await;
                fail_from_next_commit(&store, claim, outage);
                running.fail().await.unwrap();
                sleep(lasts).await;
                fail_all(&store, None);
            };
            let (results, ()) = tokio::join!(calls, faults);
            let all_first = results.iter().all(|result| matches!(result, Ok(1)));
            assert!(all_first, "{way:?}, {claim:?}, {outage:?} for {lasts:?}: {results:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn withdrawing_an_unanswered_claim_keeps_the_interruption_that_was_before_it() {
    let (healthy, store, client) = processes();
    let running = begin(operation(&healthy)).await;
    let faults = async {
        sleep(SECOND).await;
        fail_from_next_commit(&store, Fault::LoseReply, Fault::LoseRequest);
        running.interrupt().await.unwrap();
        sleep(HOUR).await;
        fail_all(&store, None);
    };
    assert_eq!(tokio::join!(Way::Begin.call(&client, operation(&client)), faults).0.unwrap(), 2);
}

#[tokio::test(start_paused = true)]
async fn requests_grow_neither_with_the_waiters_nor_with_the_length_of_an_outage_of_commits() {
    let (healthy, store, client) = processes();
    let running = begin(operation(&healthy)).await;
    let calls = join_all((0..50).map(|_| Way::Run.call(&client, operation(&client))));
    let faults = async {
        sleep(SECOND).await;
        store.inject_with(|request| {
            matches!(request, testing::Request::Commit(_)).then_some(Fault::Fail(Failure::Unanswered))
        });
        running.fail().await.unwrap();
        for minute in 0..15 {
            let before = store.usage().requests;
            sleep(MINUTE).await;
            let sent = store.usage().requests - before;
            assert!(sent < 500, "{sent} requests in minute {minute}");
        }
        fail_all(&store, None);
    };
    assert!(tokio::join!(calls, faults).0.iter().all(|result| matches!(result, Ok(1))));
}

#[tokio::test(start_paused = true)]
async fn one_lost_request_does_not_use_up_a_short_wait() {
    for (way, lost) in WAYS.into_iter().flat_map(|way| (0..4).map(move |lost| (way, lost))) {
        for is_known in [false, true] {
            let (healthy, store, client) = processes();
            let running = begin(operation(&healthy)).await;
            if is_known {
                way.call(&client, operation(&client).no_wait()).await.unwrap_err();
            }
            store.inject_after(lost, Fault::LoseRequest);
            let call = timeout(4 * SECOND, way.call(&client, operation(&client).wait_at_most(3 * SECOND)));
            let work = async {
                sleep(SECOND).await;
                running.complete(7).await.unwrap();
            };
            let (result, ()) = tokio::join!(call, work);
            assert_matches!(result, Ok(Ok(7)), "{way:?}, request {lost}, known {is_known}");
        }
    }
}

/// Loses each read of an operation's record.
fn lose_record_reads(store: &FaultyStore) {
    store.inject_with(|request| match request {
        testing::Request::Lookup(keys) if keys.iter().any(|key| key.kind() == crate::KIND) => {
            Some(Fault::LoseRequest)
        }
        _ => None,
    });
}

#[tokio::test(start_paused = true)]
async fn the_read_after_a_wait_for_the_lock_outlasts_an_outage_to_the_deadline() {
    for (limit, outlasts) in [(Duration::MAX, true), (MINUTE, false)] {
        let (healthy, store, client) = processes();
        let (guard, began) = (healthy.mutex("alice").lock().await.unwrap(), Instant::now());
        let call = async {
            (Way::UnderLock.call(&client, operation(&client).wait_at_most(limit)).await, began.elapsed())
        };
        let faults = async {
            sleep(SECOND).await;
            lose_record_reads(&store);
            guard.release().await.unwrap();
            sleep(2 * SECOND).await;
            fail_all(&store, Some(Fault::LoseRequest));
            sleep(HOUR).await;
            fail_all(&store, None);
        };
        match tokio::join!(call, faults).0 {
            (Ok(1), _) if outlasts => {}
            (Err(Error::Unavailable(_)), took) if took.as_secs() == limit.as_secs() => {}
            other => panic!("{limit:?}: {other:?}"),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_lock_that_ran_out_during_the_read_after_a_wait_is_taken_again() {
    let (healthy, store, client) = processes();
    let guard = healthy.mutex("alice").lock().await.unwrap();
    let lock = client.mutex("alice").ttl(SHORT_LEASE);
    let call = operation(&client).transact_under(&lock, async |_| Ok::<_, Error>(1));
    let faults = async {
        sleep(SECOND).await;
        lose_record_reads(&store);
        guard.release().await.unwrap();
        sleep(SECOND).await;
        fail_all(&store, Some(Fault::LoseRequest));
        sleep(SHORT_LEASE).await;
        fail_all(&store, None);
    };
    assert_eq!(tokio::join!(call, faults).0.unwrap().into_value(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_read_under_a_lock_that_was_free_fails_within_seconds() {
    let (_, store, client) = processes();
    lose_record_reads(&store);
    let result = timeout(20 * SECOND, Way::UnderLock.call(&client, operation(&client))).await;
    assert_matches!(result, Ok(Err(Error::Unavailable(_))));
}

/// Calls in each of `ways`, and starts `then` once all of them have seen the record busy.
async fn wait_in(
    ways: &[Way],
    client: &Client,
    limit: Duration,
    then: impl Future<Output = ()>,
) -> Vec<Result<u32, Error>> {
    let (waiting, mut waiters) = watch::channel(vec![false; ways.len()]);
    let calls = ways.iter().enumerate().map(|(index, way)| {
        let (waiting, pay) = (waiting.clone(), client.idempotency("pay").lease(SHORT_LEASE));
        let report = move |_: &_| waiting.send_modify(|waiting| waiting[index] = true);
        way.call(client, pay.key("a").wait_at_most(limit).on_wait(report))
    });
    let then = async {
        timeout(MINUTE, waiters.wait_for(|waiting| !waiting.contains(&false))).await.unwrap().unwrap();
        then.await;
    };
    tokio::join!(join_all(calls), then).0
}

async fn every_kind_of_duplicate_outlasts_a_cut_connection(target: Target) {
    let (running, (proxy, client)) = (begin(scope(&target).await.key("a")).await, impatient(&target).await);
    let outage = async {
        proxy.cut();
        proxy.next_request().await;
        sleep(3 * SECOND).await;
        running.complete(7).await.unwrap();
        proxy.heal();
    };
    let results = wait_in(&WAYS, &client, Duration::MAX, outage).await;
    assert!(results.iter().all(|result| matches!(result, Ok(7))), "{results:?}");
}

async fn a_wait_that_ends_during_a_cut_reports_the_outage(target: Target) {
    let scenario = async |target: Target, limit| {
        let (_running, (proxy, client)) =
            (begin(scope(&target).await.key("a")).await, impatient(&target).await);
        let (began, mut cut_after) = (Instant::now(), Duration::ZERO);
        let cut = async {
            proxy.cut();
            cut_after = began.elapsed();
        };
        let results = wait_in(&WAYS, &client, limit, cut).await;
        if cut_after > limit / 2 {
            return Err("the cut came too late");
        }
        assert!(results.iter().all(|result| matches!(result, Err(Error::Unavailable(_)))), "{results:?}");
        assert!(began.elapsed() >= limit);
        Ok(())
    };
    with_short_span(target, 6 * SECOND, scenario).await;
}

async fn a_claim_whose_reply_was_cut_off_is_not_an_interruption(target: Target) {
    let (running, (proxy, client)) = (begin(scope(&target).await.key("a")).await, impatient(&target).await);
    let outage = async {
        let claim = proxy.once(Request::is_commit, Action::HangReply);
        running.fail().await.unwrap();
        claim.fired().await;
        proxy.set_rule(|_| Action::DropRequest);
        sleep(3 * SHORT_LEASE).await;
        proxy.heal();
    };
    let results = wait_in(&[Way::Run; 3], &client, Duration::MAX, outage).await;
    assert!(results.iter().all(|result| matches!(result, Ok(1))), "{results:?}");
}
