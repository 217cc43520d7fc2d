//! Redis servers that restart, refuse and fill up.

use std::assert_matches;
use std::net::TcpListener;
use std::sync::atomic::{AtomicU64, Ordering};

use datastore_lock::rate_limit::{Quota, RateLimiter};
use datastore_lock::{Client, Error, Redis};
use futures_util::future::join_all;

use crate::support::{Backend, RedisServer, Target, redis_url};
use crate::{DAY, SECOND, admitted};

fn limiter(client: &Client, url: &str) -> RateLimiter {
    client.rate_limiter("api", Quota::fixed_window(5, DAY)).on_redis(&Redis::new(url).unwrap())
}

async fn impatient_client() -> Client {
    Target::new(Backend::Legacy).builder().retry_for(SECOND / 5).build().await.unwrap()
}

#[test]
fn no_message_shows_a_password() {
    let redis = Redis::new(" redis://user:hunter2@127.0.0.1:1/3\n").unwrap();
    assert_eq!(format!("{redis:?}"), r#"Redis("127.0.0.1:1/3")"#);
    let bad = [
        "",
        ":hunter2@127.0.0.1:1",
        "http://:hunter2@127.0.0.1:1",
        "redis://:hunter2@127.0.0.1:port",
        "redis://:hunter2@127.0.0.1:1/three",
        "redis://:hunter2#x@127.0.0.1:1",
        "redis://hunter2:12/34@127.0.0.1:1",
    ];
    for url in bad {
        let error = Redis::new(url).unwrap_err();
        assert_matches!(&error, Error::Config(text) if text.contains("redis://") && !text.contains("hunter2"));
    }
}

#[test]
fn tls_settings_that_cannot_work_or_would_check_nothing_are_refused() {
    let pem = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap().cert.pem();
    for (url, pem, cause) in [
        ("redis://127.0.0.1:1", &*pem, "rediss://"),
        ("rediss://127.0.0.1:1/#insecure", &pem, "#insecure"),
        ("rediss://127.0.0.1:1", "/etc/redis/ca.pem", "no certificate"),
    ] {
        let error = Redis::with_certificate_authority(url, pem.as_bytes()).unwrap_err();
        assert_matches!(&error, Error::Config(text) if text.contains(cause));
    }
}

#[tokio::test]
#[ignore = "needs Redis: make emulator-test"]
async fn a_wrong_or_missing_password_is_a_credentials_error_and_the_right_one_works() {
    let (server, client) = (RedisServer::start(), impatient_client().await);
    server.command("CONFIG SET requirepass p@ss/word");
    for password in ["", ":hunter2@"] {
        let url = server.url().replace("//", &format!("//{password}"));
        let error = limiter(&client, &url).check("k").await.unwrap_err();
        assert_matches!(&error, Error::Credentials(text) if !text.contains("hunter2"));
    }
    assert_eq!(
        admitted(&limiter(&client, &server.url().replace("//", "//:p%40ss%2Fword@")), "k", 9).await,
        5
    );
}

#[tokio::test]
#[ignore = "needs Redis: make emulator-test"]
async fn tls_trusts_the_given_authority_and_no_other() {
    let (server, client) = (RedisServer::start(), impatient_client().await);
    let (url, ours) = server.serve_tls();
    let other = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let trusting = |pem: String| {
        let redis = Redis::with_certificate_authority(&url, pem.as_bytes());
        client.rate_limiter("api", Quota::fixed_window(5, DAY)).on_redis(&redis.unwrap())
    };
    let error = trusting(other.cert.pem()).check("k").await.unwrap_err();
    assert!(error.to_string().contains("certificate"), "{error}");
    assert_eq!(admitted(&trusting(ours), "k", 9).await, 5);
}

#[tokio::test]
#[ignore = "needs Redis: make emulator-test"]
async fn namespaces_and_projects_are_kept_apart_and_lock_kinds_are_not() {
    let target = Target::new(Backend::Legacy);
    let builders = [
        (target.builder(), 5),
        (target.builder().project("another"), 5),
        (Target::new(Backend::Legacy).builder(), 5),
        (target.builder().kind("other_locks"), 0),
    ];
    for (builder, expected) in builders {
        assert_eq!(admitted(&limiter(&builder.build().await.unwrap(), &redis_url()), "k", 9).await, expected);
    }
}

#[tokio::test]
#[ignore = "needs Redis: make emulator-test"]
async fn a_server_that_is_down_is_an_error_until_it_is_back() {
    let mut server = RedisServer::start();
    server.kill();
    let limiter = limiter(&impatient_client().await, &server.url());
    let error = limiter.check("k").await.unwrap_err();
    assert_matches!(&error, Error::Unavailable(text) if text.contains("cannot connect to Redis"));
    server.restart();
    assert_eq!(admitted(&limiter, "k", 2).await, 2);
    server.restart();
    assert_eq!(admitted(&limiter, "k", 9).await, 5);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Redis: make emulator-test"]
async fn a_restart_in_mid_run_fails_no_call_and_leaves_the_quota_exact_from_then_on() {
    let (mut server, target) = (RedisServer::start(), Target::new(Backend::Legacy));
    let (url, admissions) = (server.url(), AtomicU64::new(0));
    let process = async |_| {
        let client = target.builder().retry_for(SECOND * 60).build().await.unwrap();
        let limiter =
            client.rate_limiter("api", Quota::sliding_window(1000, DAY)).on_redis(&Redis::new(&url).unwrap());
        let mut remainders = Vec::new();
        loop {
            let decision = limiter.check("k").await.unwrap();
            if !decision.is_admitted() {
                return remainders;
            }
            admissions.fetch_add(1, Ordering::Relaxed);
            remainders.push(decision.remaining());
        }
    };
    let restart = async {
        while admissions.load(Ordering::Relaxed) < 100 {
            tokio::task::yield_now().await;
        }
        server.restart();
    };
    let (remainders, ()) = tokio::join!(join_all((0..4).map(process)), restart);
    let mut times_seen = [0; 1000];
    remainders.into_iter().flatten().for_each(|remaining| times_seen[remaining as usize] += 1);
    assert_eq!(times_seen[..800], [1; 800]);
    assert!(times_seen.iter().all(|times| (1..=2).contains(times)) && times_seen[999] == 2);
}

#[tokio::test]
#[ignore = "needs Redis: make emulator-test"]
async fn a_full_or_read_only_server_is_an_error_and_not_a_verdict() {
    let server = RedisServer::start();
    let limiter = limiter(&impatient_client().await, &server.url());
    let nobody = TcpListener::bind("127.0.0.1:0").unwrap();
    let replica = format!("REPLICAOF 127.0.0.1 {}", nobody.local_addr().unwrap().port());
    let troubles = [
        ("CONFIG SET maxmemory 1", "OOM", "CONFIG SET maxmemory 0"),
        (&replica, "read only", "REPLICAOF NO ONE"),
    ];
    assert_eq!(admitted(&limiter, "k", 1).await, 1);
    for (start, cause, end) in troubles {
        server.command(start);
        let error = limiter.check("k").await.unwrap_err();
        assert_matches!(&error, Error::Unavailable(text) if text.contains(cause));
        assert_eq!(limiter.cost(0).check("k").await.unwrap().remaining(), 4);
        server.command(end);
    }
    assert_eq!(admitted(&limiter, "k", 9).await, 4);
}

#[tokio::test]
#[ignore = "needs Redis: make emulator-test"]
async fn an_addition_sent_to_a_stalled_server_counts_once() {
    let server = RedisServer::start();
    let builder = Target::new(Backend::Legacy).builder().request_timeout(SECOND / 5).retry_for(SECOND * 60);
    let counter =
        builder.build().await.unwrap().counter("views", DAY).on_redis(&Redis::new(&server.url()).unwrap());
    counter.add("k", 1).await.unwrap();
    server.command("CLIENT PAUSE 700");
    assert_eq!(counter.add("k", 1).await.unwrap().value, 2);
    server.command("CLIENT KILL TYPE normal");
    assert_eq!(counter.get("k").await.unwrap().value, 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Redis: make emulator-test"]
async fn busy_clients_share_a_key_evenly_without_a_mutex() {
    let target = Target::new(Backend::Legacy);
    let clients = join_all((0..4).map(|_| target.client())).await;
    let shares = join_all(clients.iter().map(async |client| {
        let limiter = client.rate_limiter("api", Quota::fixed_window(1000, DAY));
        admitted(&limiter.on_redis(&Redis::new(&redis_url()).unwrap()), "k", 1000).await
    }));
    let shares = shares.await;
    assert!(shares.iter().sum::<usize>() == 1000 && shares.iter().all(|share| *share >= 100), "{shares:?}");
}
