//! The test support itself: other tests prove nothing unless its faults really happen.

mod support;

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use support::{
    Action, Counts, RedisServer, Request, Signal, Target, eventually, on_all_stores, on_emulators, redis_url,
};
use tokio::time::timeout;

const KIND: &str = "notes";
const MOMENT: Duration = Duration::from_millis(200);

fn note(text: &str) -> Value {
    json!({"text": {"stringValue": text}})
}

async fn exists(target: &Target, name: &str) -> bool {
    target.read(KIND, name).await.is_some()
}

async fn try_write(target: &Target, name: &str) -> reqwest::Result<(u16, Value)> {
    let entity = json!({"key": target.key(KIND, name), "properties": note("sent")});
    let commit = json!({"mode": "NON_TRANSACTIONAL", "mutations": [{"upsert": entity}]});
    target.try_call("commit", &commit).await
}

async fn each_target_has_entities_of_its_own(target: Target) {
    assert!(target.insert(KIND, "a", note("first")).await);
    assert!(!target.insert(KIND, "a", note("second")).await);
    assert_eq!(target.read(KIND, "a").await, Some(note("first")));
    assert!(!exists(&Target::new(target.backend), "a").await);

    target.overwrite(KIND, "a", note("third")).await;
    assert_eq!(target.read(KIND, "a").await, Some(note("third")));
    target.delete(KIND, "a").await;
    assert!(!exists(&target, "a").await);
}

async fn the_proxy_counts_requests_and_billed_operations(target: Target) {
    let proxy = target.proxy();
    let proxied = target.through(&proxy);
    for name in ["a", "b", "c", "a"] {
        proxied.insert(KIND, name, note("text")).await;
    }
    proxied.delete(KIND, "c").await;
    proxied.call("lookup", &json!({"keys": [target.key(KIND, "a"), target.key(KIND, "c")]})).await;
    let query =
        json!({"partitionId": {"namespaceId": target.namespace}, "query": {"kind": [{"name": KIND}]}});
    proxied.call("runQuery", &query).await;
    proxied.call("allocateIds", &json!({})).await;

    let expected = Counts { lookups: 1, commits: 5, queries: 1, others: 1, reads: 4, writes: 3, deletes: 1 };
    assert_eq!(proxy.take_counts(), expected);
    assert_eq!(proxy.counts().requests(), 0);
}

async fn a_dropped_request_does_not_land_but_one_with_a_lost_reply_does(target: Target) {
    let proxy = target.proxy();
    let proxied = target.through(&proxy);
    let first = proxy.once(Request::is_commit, Action::DropRequest);
    proxy.once(|request| request.commits("upsert"), Action::LoseReply);
    assert!(!exists(&proxied, "dropped").await && !first.has_fired());

    assert!(try_write(&proxied, "dropped").await.is_err() && first.has_fired());
    assert!(try_write(&proxied, "unanswered").await.is_err());
    assert!(!exists(&proxied, "dropped").await);
    assert!(exists(&proxied, "unanswered").await);
}

async fn nothing_passes_between_cut_and_heal(target: Target) {
    let proxy = target.proxy();
    let proxied = target.through(&proxy);
    proxy.cut();
    assert!(try_write(&proxied, "a").await.is_err());
    proxy.heal();
    assert!(proxied.insert(KIND, "a", note("text")).await);
}

async fn a_hanging_request_gets_no_reply(target: Target) {
    let proxy = target.proxy();
    let proxied = target.through(&proxy);
    for (name, action) in [("kept", Action::Hang), ("forwarded", Action::HangReply)] {
        let fault = proxy.once(Request::is_commit, action);
        tokio::select! {
            reply = try_write(&proxied, name) => panic!("{name} ended with {reply:?}"),
            () = async { fault.fired().await; tokio::time::sleep(MOMENT).await } => {}
        }
    }
    eventually("the forwarded write", async || exists(&target, "forwarded").await).await;
    assert!(!exists(&target, "kept").await);
}

async fn a_late_request_lands_after_its_client_was_cut_off(target: Target) {
    let proxy = target.proxy();
    let proxied = target.through(&proxy);
    let signal = Signal::new();
    proxy.once(Request::is_commit, Action::DeliverOn(signal.clone()));
    proxy.once(Request::is_commit, Action::DeliverAfter(MOMENT));
    assert!(try_write(&proxied, "signalled").await.is_err());
    assert!(try_write(&proxied, "timed").await.is_err());

    eventually("the timed write", async || exists(&target, "timed").await).await;
    assert!(!exists(&target, "signalled").await);
    signal.deliver().await;
    assert!(exists(&target, "signalled").await);
}

async fn a_held_request_is_answered_after_the_signal(target: Target) {
    let proxy = target.proxy();
    let proxied = target.through(&proxy);
    let signal = Signal::new();
    proxy.once(Request::is_commit, Action::HoldUntil(signal.clone()));
    let mut write = Box::pin(try_write(&proxied, "a"));
    assert!(timeout(MOMENT, &mut write).await.is_err());
    signal.send();
    assert_eq!(write.await.unwrap().0, 200);
}

async fn the_proxy_answers_and_rewrites_as_told(target: Target) {
    let proxy = target.proxy();
    let proxied = target.through(&proxy);
    proxy.set_rule(|_| Action::error(503, "UNAVAILABLE"));
    let (status, reply) = try_write(&proxied, "a").await.unwrap();
    assert_eq!((status, &reply["error"]["status"]), (503, &json!("UNAVAILABLE")));
    assert!(!exists(&target, "a").await);

    proxy.set_rule(|_| {
        Action::rewrite_request(|body| body["mutations"][0]["upsert"]["properties"] = note("rewritten"))
    });
    try_write(&proxied, "a").await.unwrap();
    assert_eq!(target.read(KIND, "a").await, Some(note("rewritten")));

    proxy.set_rule(|_| Action::rewrite_reply(|body| body["found"] = json!([])));
    assert!(!exists(&proxied, "a").await);
    proxy.set_rule(|_| Action::rewrite_reply_bytes(|body| body[..1].to_vec()));
    assert_eq!(try_write(&proxied, "a").await.unwrap(), (200, json!("{")));
}

async fn the_delay_applies_in_both_directions(target: Target) {
    let proxy = target.proxy();
    proxy.set_delay(MOMENT);
    let start = Instant::now();
    assert!(!exists(&target.through(&proxy), "a").await);
    assert!(start.elapsed() >= 2 * MOMENT);
}

async fn a_command_is_pointed_at_the_target(target: Target) {
    let script = "echo $DATASTORE_EMULATOR_HOST $DATASTORE_PROJECT_ID $DATASTORE_NAMESPACE";
    let output = target.command("sh").args(["-c", script]).output().unwrap();
    let expected = format!("{} {} {}\n", target.host(), target.project, target.namespace);
    assert_eq!(String::from_utf8(output.stdout).unwrap(), expected);
}

on_emulators!(
    each_target_has_entities_of_its_own,
    the_proxy_counts_requests_and_billed_operations,
    a_dropped_request_does_not_land_but_one_with_a_lost_reply_does,
    nothing_passes_between_cut_and_heal,
    a_hanging_request_gets_no_reply,
    a_late_request_lands_after_its_client_was_cut_off,
    a_held_request_is_answered_after_the_signal,
    the_proxy_answers_and_rewrites_as_told,
    the_delay_applies_in_both_directions,
    a_command_is_pointed_at_the_target,
);

async fn the_clients_of_a_target_share_a_store_that_other_targets_do_not_see(target: Target) {
    let (first, second) = (target.client().await, target.client().await);
    let stranger = Target::new(target.backend).client().await;
    let _guard = first.mutex("name").lock().await.unwrap();
    assert!(second.mutex("name").try_lock().await.unwrap().is_none());
    assert!(stranger.mutex("name").try_lock().await.unwrap().is_some());
}

on_all_stores!(the_clients_of_a_target_share_a_store_that_other_targets_do_not_see);

fn connect(url: &str) -> TcpStream {
    TcpStream::connect(url.trim_start_matches("redis://")).unwrap()
}

fn answers_ping(mut redis: &TcpStream) -> bool {
    let mut reply = [0; 7];
    redis.write_all(b"PING\r\n").is_ok() && redis.read_exact(&mut reply).is_ok() && &reply == b"+PONG\r\n"
}

#[test]
#[ignore = "needs Redis: make emulator-test"]
fn a_private_redis_restarts_on_its_port_and_leaves_the_shared_one_alone() {
    let mut server = RedisServer::start();
    let url = server.url();
    let connection = connect(&url);
    assert!(answers_ping(&connection));

    server.kill();
    assert!(!answers_ping(&connection));
    assert!(answers_ping(&connect(&redis_url())));
    server.restart();
    assert!(answers_ping(&connect(&url)));
}
