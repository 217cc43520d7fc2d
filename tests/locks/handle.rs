//! Guards that were detached.

use std::assert_matches;

use datastore_lock::{Client, Error, Handle, LossReason};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tokio::time::sleep;

use crate::support::{Action, Request, Target, on_all_stores, on_emulators};
use crate::{LONG, secs, until_free, until_waiting, wait_for};

async fn detached(client: &Client, name: &str) -> Handle {
    let handle = client.mutex(name).fixed_lease(LONG).lock().await.unwrap().detach().await.unwrap();
    handle.to_string().parse().unwrap()
}

on_all_stores!(another_client_renews_and_releases, an_expired_handle_is_lost_even_if_nobody_took_over);

async fn another_client_renews_and_releases(target: Target) {
    let (client, other) = (target.client().await, target.client().await);
    let handle = detached(&client, "x").await;
    let waiter = wait_for(client.mutex("x"));
    until_waiting(&other, "x", 1).await;

    let renewed = other.renew(&handle, Some(LONG * 2)).await.unwrap();
    assert!(renewed.expires_at() >= handle.expires_at() + LONG && renewed.fence() == handle.fence());
    assert_eq!(other.status("x").await.unwrap().holders[0].expires_at, Some(renewed.expires_at()));
    other.release(&handle).await.unwrap();
    let successor = waiter.await.unwrap();
    assert_matches!(other.release(&renewed).await, Err(Error::Lost { reason: LossReason::Revoked, .. }));
    successor.release().await.unwrap();
}

async fn an_expired_handle_is_lost_even_if_nobody_took_over(target: Target) {
    let client = target.client().await;
    let handle = client.renew(&detached(&client, "x").await, Some(secs(2.0))).await.unwrap();
    until_free(&client, "x").await;
    assert_matches!(client.renew(&handle, None).await, Err(Error::Lost { reason: LossReason::Expired, .. }));
    assert_matches!(client.release(&handle).await, Err(Error::Lost { reason: LossReason::Expired, .. }));
}

#[tokio::test(start_paused = true)]
async fn a_renewal_keeps_a_handle_held_until_it_is_dropped_and_releases_nothing() {
    let client = Client::in_memory();
    for lock in [client.mutex("a"), client.semaphore("b", 2), client.lock_all(["c", "d"])] {
        let handle = lock.fixed_lease(secs(30.0)).lock().await.unwrap().detach().await.unwrap();
        let renewal = client.keep_renewed(&handle, None).await.unwrap();
        let signal = renewal.loss_signal();
        sleep(LONG).await;
        assert!(signal.valid_for() > secs(15.0) && renewal.lease() == secs(30.0));
        drop(renewal);
        sleep(secs(15.0)).await;
        assert!(client.status(handle.name()).await.unwrap().is_held() && !signal.is_held());
        sleep(secs(15.0)).await;
        assert_matches!(client.keep_renewed(&handle, None).await, Err(Error::Lost { .. }));
    }
}

#[tokio::test(start_paused = true)]
async fn a_renewal_reports_a_force_release() {
    let client = Client::in_memory();
    let renewal = client.keep_renewed(&detached(&client, "x").await, Some(secs(30.0))).await.unwrap();
    client.force_release("x").await.unwrap();
    assert_eq!(renewal.loss_signal().lost().await, LossReason::Revoked);
}

on_emulators!(a_renewal_that_is_cut_off_ends_before_the_takeover);
async fn a_renewal_that_is_cut_off_ends_before_the_takeover(target: Target) {
    let (client, proxy) = (target.client().await, target.proxy());
    let (handle, other) = (detached(&client, "x").await, target.through(&proxy).client().await);
    let renewal = other.keep_renewed(&handle, Some(secs(4.0))).await.unwrap();
    proxy.cut();
    let _successor = client.mutex("x").lock().await.unwrap();
    assert!(!renewal.loss_signal().is_held());
}

on_emulators!(a_release_is_one_request_and_survives_a_lost_reply, a_handle_works_only_where_it_was_made);

async fn a_release_is_one_request_and_survives_a_lost_reply(target: Target) {
    let (client, proxy) = (target.client().await, target.proxy());
    let other = target.through(&proxy).client().await;
    other.release(&detached(&client, "x").await).await.unwrap();
    assert_eq!(proxy.counts().requests(), 1);
    for fault in [Action::LoseReply, Action::DropRequest] {
        proxy.once(Request::is_commit, fault);
        other.release(&detached(&client, "x").await).await.unwrap();
        assert_eq!(target.read("locks", "x").await, None);
    }
}

async fn a_handle_works_only_where_it_was_made(target: Target) {
    let handle = detached(&target.client().await, "x").await;
    let elsewhere = target.builder().kind("other_locks").build().await.unwrap();
    assert_matches!(elsewhere.release(&handle).await, Err(Error::Invalid(_)));
}

fn handle_for(name: &str) -> Handle {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async { Client::in_memory().mutex(name).lock().await?.detach().await }).unwrap()
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_handle_is_one_word_and_reads_back_from_a_file(name in "[^_]\\PC{0,40}") {
        let handle = handle_for(&name);
        prop_assert!(handle.to_string().bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte)));
        prop_assert_eq!(format!("\u{feff} {handle}\r\n").parse::<Handle>().unwrap(), handle);
    }

    #[test]
    fn a_cut_or_mistyped_handle_is_refused(at in any::<prop::sample::Index>(), typo in "[A-Za-z0-9]", noise in "\\PC*") {
        let text = handle_for("x").to_string();
        let at = at.index(text.len());
        let mistyped = format!("{}{typo}{}", &text[..at], &text[at + 1..]);
        for bad in [&text[..at], &mistyped, &noise, &format!("dsl1.{noise}")] {
            prop_assert!(bad == text || matches!(bad.parse::<Handle>(), Err(Error::Invalid(_))));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn handles_fences_and_statuses_are_serde_types() {
    let client = datastore_lock::Client::in_memory();
    let handle = client.semaphore("x", 2).lock().await.unwrap().detach().await.unwrap();
    let original = (handle.clone(), handle.fence(), client.status("x").await.unwrap());
    let json = serde_json::to_value(&original).unwrap();
    assert_eq!((&json[0], &json[1]), (&handle.to_string().into(), &handle.fence().get().into()));
    assert_eq!(original, serde_json::from_value(json).unwrap());
    let error = serde_json::from_str::<datastore_lock::Handle>("\"dsl1.cut\"").unwrap_err();
    assert!(error.to_string().contains("not a lock handle"), "{error}");
}
