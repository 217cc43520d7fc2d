//! Two processes of `examples/payments.rs`, one of them killed in mid-run.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};

use datastore_lock::Key;
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use crate::SECOND;
use crate::support::{Action, Request, Target, eventually, example_path, on_emulators, redis_url};

on_emulators!(each_payment_is_credited_once, each_payment_is_credited_once_with_redis);

const PAYMENTS: usize = 200;
const DELIVERIES: usize = 5;
const ACCOUNTS: usize = 10;

async fn each_payment_is_credited_once(target: Target) {
    deliver_all(target, None).await;
}

async fn each_payment_is_credited_once_with_redis(target: Target) {
    deliver_all(target, Some(redis_url())).await;
}

/// Starts an instance, and returns it with its URL.
async fn start(target: &Target, redis: &Option<String>) -> (Child, String) {
    let mut command = Command::from(target.command(example_path("payments")));
    command.env_remove("REDIS_URL").envs(redis.iter().map(|url| ("REDIS_URL", url)));
    command.env("PAYMENTS_TOKEN", "token").env("PAYMENTS_ADDRESS", "127.0.0.1:0");
    let mut child = command.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let line = BufReader::new(child.stdout.take().unwrap()).lines().next_line().await.unwrap().unwrap();
    (child, format!("http://{}/payments", line.strip_prefix("listening on ").unwrap()))
}

fn account(payment: usize) -> String {
    format!("account-{}", payment % ACCOUNTS)
}

fn cents(payment: usize) -> i64 {
    1000 + payment as i64
}

/// Delivers a payment as a provider would, until an instance takes it. Returns the balance on the
/// receipt, and whether that was a replay.
async fn deliver(
    http: &reqwest::Client,
    urls: &[String; 2],
    payment: usize,
    first_url: usize,
) -> (i64, bool) {
    for url in urls.iter().cycle().skip(first_url) {
        let request = (http.post(url).bearer_auth("token"))
            .header("idempotency-key", format!("payment-{payment}"))
            .header("content-type", "application/json")
            .body(json!({"account": account(payment), "cents": cents(payment)}).to_string());
        let Ok(response) = request.send().await else { continue };
        let (status, replayed) =
            (response.status().as_u16(), response.headers().contains_key("idempotent-replayed"));
        let Ok(body) = response.text().await else { continue };
        match status {
            200 => {
                return (
                    serde_json::from_str::<Value>(&body).unwrap()["balance"].as_i64().unwrap(),
                    replayed,
                );
            }
            409 | 429 | 503 => sleep(SECOND / 5).await,
            _ => panic!("payment {payment}: {status} {body}"),
        }
    }
    unreachable!("the cycle has no end")
}

fn credits(request: &Request) -> bool {
    request.is_commit() && request.body.to_string().contains("\"Credit\"")
}

async fn deliver_all(target: Target, redis: Option<String>) {
    let proxy = target.proxy();
    let (mut victim, victim_url) = start(&target.through(&proxy), &redis).await;
    let (_survivor, survivor_url) = start(&target, &redis).await;
    let (urls, http) = ([victim_url, survivor_url], reqwest::Client::builder().no_proxy().build().unwrap());
    assert_eq!(http.post(&urls[1]).bearer_auth("wrong").send().await.unwrap().status(), 401);

    let done = AtomicUsize::new(0);
    let mut order: Vec<_> = (0..PAYMENTS * DELIVERIES).collect();
    // Most of a payment's deliveries are under way together, and the rest come later.
    order.chunks_mut(100).for_each(|part| fastrand::Rng::with_seed(4).shuffle(part));
    let deliveries = stream::iter(order).map(async |number| {
        let receipt = deliver(&http, &urls, number / DELIVERIES, number % 2).await;
        done.fetch_add(1, Ordering::SeqCst);
        (number / DELIVERIES, receipt)
    });
    // The worst moment: the credit lands, and the instance dies before it can record that.
    let kill = async {
        eventually("a part of the deliveries", async || done.load(Ordering::SeqCst) >= 100).await;
        proxy.once(credits, Action::HangReply).fired().await;
        victim.kill().await.unwrap();
        assert!(done.load(Ordering::SeqCst) < PAYMENTS * DELIVERIES);
    };
    let run = async { tokio::join!(deliveries.buffer_unordered(40).collect::<Vec<_>>(), kill).0 };
    let receipts = timeout(SECOND * 600, run).await.expect("all deliveries end");

    let mut balances = BTreeMap::new();
    let mut first_runs = BTreeSet::new();
    for (payment, (balance, replayed)) in receipts {
        assert_eq!(
            *balances.entry(payment).or_insert(balance),
            balance,
            "payment {payment} has two receipts"
        );
        assert!(replayed || first_runs.insert(payment), "payment {payment} was answered afresh twice");
    }
    // In order of balance, an account's receipts must add up payment by payment to what is stored.
    let client = target.client().await;
    for number in 0..ACCOUNTS {
        let mut ledger: Vec<_> = (number..PAYMENTS)
            .step_by(ACCOUNTS)
            .map(|payment| (balances[&payment], cents(payment)))
            .collect();
        ledger.sort_unstable();
        let total = ledger.into_iter().fold(0, |before, (balance, cents)| {
            assert_eq!(balance, before + cents);
            balance
        });
        let stored = client.get(&Key::new("Account", account(number))).await.unwrap().unwrap();
        assert_eq!(stored.get::<i64>("balance").unwrap(), Some(total));
    }
}
