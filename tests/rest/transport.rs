//! The path to production: TLS, HTTP/2, headers and tokens.

use std::assert_matches;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use datastore_lock::{AccessToken, ClientBuilder, Error};
use futures_util::TryStreamExt;
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde_json::json;

use crate::mock::{Mock, Seen, TOKEN, datastore, error, lock_and_release};
use crate::support::eventually;
use crate::{fails, in_own_process};

const TRUST: [(&str, &str); 1] = [("SSL_CERT_FILE", "{}/roots.pem")];

/// Gives `token-1`, `token-2` and so on, and counts them.
fn numbered_tokens(builder: ClientBuilder) -> (ClientBuilder, Arc<AtomicUsize>) {
    let count = Arc::new(AtomicUsize::new(0));
    let counter = count.clone();
    let provider = move || {
        let number = counter.fetch_add(1, Ordering::Relaxed) + 1;
        async move { io::Result::Ok(AccessToken::new(format!("token-{number}"))) }
    };
    (builder.token_provider(provider), count)
}

fn tokens_seen(mock: &Mock) -> Vec<String> {
    mock.take_seen().iter().map(|seen| seen.token().to_owned()).collect()
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "other systems take no roots from SSL_CERT_FILE")]
async fn production_gets_http2_over_tls_with_its_headers() {
    let Some(folder) = in_own_process("transport::production_gets_http2_over_tls_with_its_headers", &TRUST)
    else {
        return;
    };
    let (mock, certificate) = Mock::with_tls(datastore()).await;
    std::fs::write(folder.join("roots.pem"), certificate).unwrap();
    let builder =
        mock.builder().project("example.com:shop").database("orders").namespace("eu").quota_project("payer");
    let client = builder.build().await.unwrap();
    lock_and_release(&client).await;

    let seen = mock.take_seen();
    assert_eq!(seen.len(), 2);
    for request in &seen {
        assert_eq!(request.version, http::Version::HTTP_2);
        assert_eq!(request.path, "/v1/projects/example.com:shop:commit");
        assert_eq!(request.token(), TOKEN);
        assert_eq!(
            request.header("x-goog-request-params"),
            Some("project_id=example.com%3Ashop&database_id=orders")
        );
        assert_eq!(request.header("x-goog-user-project"), Some("payer"));
    }
    let release = seen[1].json();
    let partition = json!({"projectId": "example.com:shop", "databaseId": "orders", "namespaceId": "eu"});
    let mutation = json!({
        "delete": {"partitionId": partition, "path": [{"kind": "locks", "name": "job"}]},
        "baseVersion": release["mutations"][0]["baseVersion"].as_str().unwrap(),
        "conflictResolutionStrategy": "FAIL",
    });
    assert_eq!(
        release,
        json!({
            "databaseId": "orders",
            "mode": "TRANSACTIONAL",
            "singleUseTransaction": {"readWrite": {}},
            "mutations": [mutation],
        })
    );

    let guard = client.mutex("job").lock().await.unwrap();
    assert_eq!(mock.reset_connections().await, 1, "all requests share one connection");
    guard.extend(Duration::from_secs(60)).await.unwrap();
    guard.release().await.unwrap();
    assert_eq!(mock.reset_connections().await, 1);
}

#[tokio::test]
async fn a_server_with_an_untrusted_certificate_gets_no_token() {
    let (mock, _) = Mock::with_tls(datastore()).await;
    let client = mock.builder().retry_for(Duration::ZERO).build().await.unwrap();
    fails(client.mutex("job").try_lock().await, &["cannot reach", "certificate"]);
    assert!(mock.take_seen().is_empty());
}

#[tokio::test]
async fn a_reset_idle_connection_costs_no_lock() {
    let mock = Mock::start(datastore()).await;
    let client = mock.builder().build().await.unwrap();
    let guard = client.mutex("job").lock().await.unwrap();
    for _ in 0..5 {
        assert!(mock.reset_connections().await > 0);
        guard.extend(Duration::from_secs(60)).await.unwrap();
    }
    guard.release().await.unwrap();
    assert!(!client.status("job").await.unwrap().is_held());
}

#[tokio::test]
async fn the_default_database_is_never_named_on_the_wire() {
    let mock = Mock::start(datastore()).await;
    lock_and_release(&mock.builder().database("(default)").build().await.unwrap()).await;
    let request = &mock.take_seen()[0];
    assert_eq!(request.header("x-goog-request-params"), Some("project_id=shop"));
    assert!(!request.body.contains("databaseId"), "{}", request.body);
}

async fn rejecting(token: &'static str) -> Mock {
    let store = datastore();
    Mock::start(move |seen: &Seen| match seen.token().starts_with(token) {
        true => error(401, "UNAUTHENTICATED", &format!("{} has expired", seen.token())),
        false => store(seen),
    })
    .await
}

#[tokio::test]
async fn a_401_gets_a_fresh_token() {
    let mock = rejecting("token-1").await;
    lock_and_release(&numbered_tokens(mock.builder()).0.build().await.unwrap()).await;
    assert_eq!(tokens_seen(&mock), ["token-1", "token-2", "token-2"]);
}

#[tokio::test]
async fn a_second_401_is_final() {
    let mock = rejecting("token").await;
    let client = numbered_tokens(mock.builder()).0.build().await.unwrap();
    let error = fails(client.status("job").await, &["UNAUTHENTICATED", "renew them"]);
    assert_matches!(error, Error::Credentials(_));
    assert_eq!(tokens_seen(&mock), ["token-1", "token-2"]);
}

#[tokio::test]
async fn many_401s_share_one_fresh_token() {
    let mock = rejecting("token-1").await;
    let (builder, fetches) = numbered_tokens(mock.builder());
    let client = builder.build().await.unwrap();
    // Unlike lookups, scans do not share requests.
    let listings = (0..8).map(async |_| client.list("").try_next().await);
    assert!(join_all(listings).await.iter().all(Result::is_ok));
    assert_eq!(fetches.load(Ordering::Relaxed), 2);
}

#[tokio::test]
async fn a_ready_token_is_taken_as_people_paste_it() {
    let mock = Mock::start(datastore()).await;
    for pasted in [format!("{TOKEN}\n"), format!(" Bearer {TOKEN}")] {
        mock.builder().access_token(pasted).build().await.unwrap().status("job").await.unwrap();
        assert_eq!(tokens_seen(&mock), [TOKEN]);
    }
    for pasted in [" ", "secret\r\nx-evil: 1"] {
        let error = fails(mock.builder().access_token(pasted).build().await, &["access token"]);
        assert_matches!(&error, Error::Credentials(message) if !message.contains("secret"));
    }
}

#[tokio::test]
async fn a_hanging_or_failing_refresh_costs_no_lock() {
    let hold = async |hangs: bool| {
        let mock = Mock::start(datastore()).await;
        let fetches = Arc::new(AtomicUsize::new(0));
        let counter = fetches.clone();
        let provider = move || {
            let is_first = counter.fetch_add(1, Ordering::Relaxed) == 0;
            async move {
                match (is_first, hangs) {
                    (true, _) => Ok(AccessToken::new(TOKEN).expires_in(Duration::from_secs(20))),
                    (false, true) => std::future::pending().await,
                    (false, false) => Err("the token server is down"),
                }
            }
        };
        let client = mock.builder().token_provider(provider).build().await.unwrap();
        let guard = client.mutex("job").lock().await.unwrap();
        let refreshing = async || {
            guard.extend(Duration::from_secs(30)).await.unwrap();
            fetches.load(Ordering::Relaxed) > 1
        };
        eventually("a refresh", refreshing).await;
        guard.extend(Duration::from_secs(30)).await.unwrap();
        assert!(guard.is_held());
        guard.release().await.unwrap();
    };
    tokio::join!(hold(true), hold(false));
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn a_token_shows_in_no_debug_output_log_or_error() {
    let Some(_) = in_own_process("transport::a_token_shows_in_no_debug_output_log_or_error", &[]) else {
        return;
    };
    let log = Log::default();
    let writer = log.clone();
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::TRACE)
        .with_writer(move || writer.clone())
        .init();

    let mock = rejecting(TOKEN).await;
    let client = mock.builder().build().await.unwrap();
    let error = fails(client.mutex("job").lock().await, &["[token] has expired"]);
    assert_eq!(tokens_seen(&mock), [TOKEN], "a token that cannot change is not sent twice");

    let log = String::from_utf8(log.0.lock().clone()).unwrap();
    assert!(log.contains("acquire"), "{log}");
    let all = format!("{log} {error:?} {client:?} {:?} {:?}", mock.builder(), AccessToken::new(TOKEN));
    assert!(!all.contains(TOKEN), "{all}");
}
