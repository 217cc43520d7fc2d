//! Work that fails may have had its effect.

use std::assert_matches;
use std::time::Duration;

use datastore_lock::idempotency::{Attempt, IfInterrupted, State};
use datastore_lock::testing::{self, Clock, MemoryStore};
use datastore_lock::{Client, Error, Result};
use futures_util::future::BoxFuture;
use tokio::sync::{oneshot, watch};

use crate::support::{Target, on_all_stores};
use crate::{HOUR, begin, give, scope, state};

on_all_stores!(
    an_error_is_an_interruption,
    the_attempt_after_an_error_is_told,
    an_error_after_nothing_happened_frees_the_key
);

async fn charge_and_time_out(_: &Attempt) -> Result<u32> {
    Err(Error::Unavailable("the card network timed out".into()))
}

async fn an_error_is_an_interruption(target: Target) {
    let pay = scope(&target).await;
    let first = pay.key("a").run(IfInterrupted::Refuse, charge_and_time_out).await;
    assert_matches!(first, Err(Error::Unavailable(_)));
    assert_eq!(state(&pay, "a").await, Some(State::Interrupted));
    assert_matches!(give(pay.key("a"), 1).await, Err(Error::Interrupted { attempt: 1, .. }));
}

async fn the_attempt_after_an_error_is_told(target: Target) {
    let pay = scope(&target).await;
    pay.key("a").run(IfInterrupted::RunAgain, charge_and_time_out).await.unwrap_err();
    let again = pay.key("a").run(IfInterrupted::RunAgain, async |attempt| Ok::<_, Error>(attempt.number()));
    assert_eq!(again.await.unwrap().into_value(), 2);
}

async fn an_error_after_nothing_happened_frees_the_key(target: Target) {
    let pay = scope(&target).await;
    let declined = async |attempt: &Attempt| {
        attempt.nothing_happened();
        Err(Error::Invalid("declined".to_owned()))
    };
    pay.key::<u32>("a").run(IfInterrupted::Refuse, declined).await.unwrap_err();
    assert_eq!(state(&pay, "a").await, None);

    // It says nothing of an earlier attempt.
    pay.key("b").run(IfInterrupted::RunAgain, charge_and_time_out).await.unwrap_err();
    pay.key::<u32>("b").run(IfInterrupted::RunAgain, declined).await.unwrap_err();
    assert_eq!(state(&pay, "b").await, Some(State::Interrupted));
}

#[tokio::test(start_paused = true)]
async fn an_attempt_may_have_had_an_effect_until_any_clone_says_that_nothing_happened() {
    let pay = Client::in_memory().idempotency("pay");
    let (running, other) = (begin(pay.key("a")).await, begin(pay.key("b")).await);
    assert!(running.may_have_had_effect());
    Attempt::clone(&running).nothing_happened();
    assert!(!running.may_have_had_effect() && other.may_have_had_effect());
}

/// A machine's clock that counts a suspend, and whose timers have not noticed it yet.
#[derive(Clone, Default)]
struct Suspendable(watch::Sender<Duration>);

impl Clock for Suspendable {
    fn now(&self) -> Duration {
        *self.0.borrow()
    }

    fn sleep_until(&self, _: Duration) -> BoxFuture<'static, ()> {
        Box::pin(std::future::pending())
    }
}

#[tokio::test]
async fn work_that_wakes_from_a_suspend_past_its_lease_does_not_go_on() {
    let (clock, (resume, resumed)) = (Suspendable::default(), oneshot::channel());
    let pay = testing::client(MemoryStore::new(), clock.clone(), 1).idempotency("pay");
    let work = async |_: &Attempt| -> Result<u32> {
        tokio::spawn(async move {
            clock.0.send_replace(HOUR);
            resume.send(())
        });
        resumed.await.unwrap();
        panic!("it went on");
    };
    assert_matches!(pay.key("a").run(IfInterrupted::Refuse, work).await, Err(Error::Lost { .. }));
}
