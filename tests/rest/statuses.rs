//! Each way in which a server can say no gets its own error, with the remedy, and none looks like "busy".

use std::assert_matches;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use datastore_lock::idempotency::IfInterrupted;
use datastore_lock::{Client, Error, Query};
use futures_util::TryStreamExt;
use serde_json::json;

use crate::fails;
use crate::mock::{Mock, Reply, Seen, TOKEN, datastore, error, lock_and_release, reply};
use crate::support::NATIVE_EMULATOR_MESSAGE;

async fn try_lock(
    handler: impl Fn(&Seen) -> Reply + Send + Sync + 'static,
    words: &[&str],
) -> (Error, Vec<Seen>) {
    let mock = Mock::start(handler).await;
    let client = mock.builder().retry_for(Duration::from_millis(50)).build().await.unwrap();
    (fails(client.mutex("job").try_lock().await, words), mock.take_seen())
}

fn denied(reason: &'static str) -> impl Fn(&Seen) -> Reply {
    let details = json!([{"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": reason}]);
    move |_| {
        reply(403, json!({"error": {"status": "PERMISSION_DENIED", "message": "No.", "details": details}}))
    }
}

#[tokio::test]
async fn an_unreachable_store_is_named_with_its_remedy() {
    // Bound, so that nobody else gets the port, but not listening.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let host = socket.local_addr().unwrap().to_string();
    let client =
        Client::builder().project("shop").emulator(&host).retry_for(Duration::ZERO).build().await.unwrap();
    let error =
        fails(client.mutex("job").try_lock().await, &["cannot reach", &host, "DATASTORE_EMULATOR_HOST"]);
    assert_matches!(error, Error::Unavailable(_));
}

#[tokio::test]
async fn a_missing_permission_names_the_role_and_is_not_retried() {
    for (reason, remedy) in [
        ("IAM_PERMISSION_DENIED", "roles/datastore.user on the project \"shop\""),
        ("USER_PROJECT_DENIED", "serviceUsageConsumer"),
        ("ACCESS_TOKEN_SCOPE_INSUFFICIENT", "scope"),
    ] {
        let (error, seen) = try_lock(denied(reason), &[remedy]).await;
        assert!(matches!(error, Error::Credentials(_)) && seen.len() == 1, "{error:?} after {seen:?}");
    }
}

#[tokio::test]
async fn a_missing_index_comes_with_the_whole_of_googles_suggestion() {
    let columns: String = (0..30).map(|column| format!("\n  - name: property_{column}")).collect();
    let suggestion = format!("recommended index is:\n- kind: Order\n  properties:{columns}");
    let message = format!("no matching index found.\u{1b} {suggestion}\n");
    let mock = Mock::start(move |_: &Seen| error(400, "FAILED_PRECONDITION", &message)).await;
    let result = mock.builder().build().await.unwrap().query(&Query::new("Order")).fetch_all().await;
    let Err(Error::Config(text)) = result else { panic!("{result:?}") };
    assert!(text.ends_with(&suggestion) && text.contains("index.yaml") && !text.contains('\u{1b}'), "{text}");
    assert_eq!(mock.take_seen().len(), 1);
}

#[tokio::test]
async fn an_emulator_that_requires_indexes_is_understood_too() {
    // How the Datastore emulator's message begins under `--require_indexes`.
    const MESSAGE: &str = "This query requires a composite index that is not defined.";
    let mock = Mock::start(|_: &Seen| error(400, "FAILED_PRECONDITION", MESSAGE)).await;
    let result = mock.builder().build().await.unwrap().query(&Query::new("Order")).fetch_all().await;
    let Err(Error::Config(text)) = result else { panic!("{result:?}") };
    assert!(text.starts_with("the query needs an index") && text.ends_with(MESSAGE), "{text}");
}

#[tokio::test]
async fn a_missing_project_api_or_database_is_a_configuration_error() {
    let no_database =
        |_: &Seen| error(404, "NOT_FOUND", "The database (default) does not exist for project shop");
    for (error, _) in [
        try_lock(denied("CONSUMER_INVALID"), &["project \"shop\" exists"]).await,
        try_lock(denied("SERVICE_DISABLED"), &["enable the API"]).await,
        try_lock(no_database, &["does not exist", "--type=datastore-mode", "DATASTORE_DATABASE_ID"]).await,
        try_lock(|_| reply(404, "<h1>Not Found</h1>"), &["HTTP 404", "REST API"]).await,
    ] {
        assert_matches!(error, Error::Config(_));
    }
}

/// Operations that begin with a commit, a shared commit, a lookup and a query, and then the doctor.
async fn all_blame_the_database(client: Client, words: &[&str]) {
    let (mutex, other, minute) = (client.mutex("a"), client.mutex("b"), Duration::from_secs(60));
    let together = tokio::join!(mutex.lock(), other.lock());
    let operation = client.idempotency("scope").key("key");
    let report = client.doctor().await;
    let [check] = &report.checks[..] else { panic!("{report:#?}") };
    assert_eq!(check.name, "database");
    for result in [
        together.0.map(drop),
        together.1.map(drop),
        mutex.try_lock().await.map(drop),
        client.status("a").await.map(drop),
        client.list("").try_next().await.map(drop),
        operation.run(IfInterrupted::Refuse, async |_: &_| Ok::<_, Error>(())).await.map(drop),
        client.counter("counter", minute).add("key", 1).await.map(drop),
        client.cache("cache").put("key", &1, minute).await,
        client.gc().run(|_| {}).await.map(drop),
        Err(check.error.clone().unwrap()),
    ] {
        let error = fails(result, words);
        assert_matches!(error, Error::Config(_));
    }
}

#[tokio::test]
async fn a_database_in_native_mode_is_a_configuration_error_however_it_is_worded() {
    let usual = "The Cloud Datastore API is not available for Firestore in Native mode database \
                 projects/shop/databases/(default).";
    for message in [usual, "Access to this database is disabled."] {
        let mock = Mock::start(move |_| error(400, "FAILED_PRECONDITION", message)).await;
        let words =
            ["Native mode", "gcloud firestore databases create --project=shop", "--type=datastore-mode"];
        all_blame_the_database(mock.builder().build().await.unwrap(), &words).await;
    }
}

#[tokio::test]
async fn an_emulator_in_native_mode_is_a_configuration_error_that_names_the_flag() {
    let mock = Mock::start(|_| error(400, "INVALID_ARGUMENT", NATIVE_EMULATOR_MESSAGE)).await;
    let client = mock.builder().emulator(&mock.url).build().await.unwrap();
    all_blame_the_database(client, &["Native mode", "--database-mode=datastore-mode"]).await;
}

#[tokio::test]
async fn a_refusal_that_quotes_a_key_is_not_taken_for_native_mode() {
    let store = datastore();
    let quoting = move |seen: &Seen| match seen.path.ends_with(":commit") {
        true => error(400, "INVALID_ARGUMENT", &format!("bad key {NATIVE_EMULATOR_MESSAGE:?}")),
        false => store(seen),
    };
    assert_matches!(try_lock(quoting, &["bad key"]).await.0, Error::Unavailable(_));
}

#[tokio::test]
async fn exhaustion_is_retried_whatever_its_text() {
    for message in
        ["Quota exceeded.", "Resource has been exhausted (e.g. check quota).", "exceeds maximum size"]
    {
        let (store, calls) = (datastore(), AtomicUsize::new(0));
        let mock = Mock::start(move |request| match calls.fetch_add(1, Ordering::Relaxed) {
            // The first lookup, and the first commit.
            0 | 2 => error(429, "RESOURCE_EXHAUSTED", message),
            _ => store(request),
        })
        .await;
        let client = mock.builder().build().await.unwrap();
        client.status("job").await.unwrap();
        lock_and_release(&client).await;
    }
}

#[tokio::test]
async fn lasting_exhaustion_names_the_quota() {
    let exhausted = |_: &Seen| error(429, "RESOURCE_EXHAUSTED", "Quota exceeded.");
    let (error, _) = try_lock(exhausted, &["raise the quota", "tried"]).await;
    assert_matches!(error, Error::Unavailable(_));
}

#[tokio::test]
async fn an_emulator_that_cannot_send_a_large_reply_is_asked_for_less() {
    let store = datastore();
    let mock = Mock::start(move |seen| match seen.json()["keys"].as_array().unwrap().len() {
        1 => store(seen),
        _ => error(429, "RESOURCE_EXHAUSTED", "gRPC message exceeds maximum size 4194304"),
    })
    .await;
    let client = mock.builder().emulator(&mock.url).build().await.unwrap();
    assert_eq!(client.cache::<u32>("c").get_many(&["a", "b"]).await.unwrap(), [None, None]);
}

#[tokio::test]
async fn passing_troubles_are_retried() {
    for (code, status) in [
        (409, "ABORTED"),
        (429, "RESOURCE_EXHAUSTED"),
        (499, "CANCELLED"),
        (500, "INTERNAL"),
        (500, "UNKNOWN"),
        (503, "UNAVAILABLE"),
        (504, "DEADLINE_EXCEEDED"),
    ] {
        let (store, calls) = (datastore(), AtomicUsize::new(0));
        let mock = Mock::start(move |request| match calls.fetch_add(1, Ordering::Relaxed) {
            0 => error(code, status, "try again"),
            _ => store(request),
        })
        .await;
        lock_and_release(&mock.builder().build().await.unwrap()).await;
        assert_eq!(
            mock.take_seen().iter().filter(|seen| seen.body.contains("\"insert\"")).count(),
            2,
            "{status}"
        );
    }
}

#[tokio::test]
async fn too_many_entity_groups_is_the_callers_to_mend() {
    // As the legacy emulator words it in entity-group mode.
    let message = "operating on too many entity groups in a single transaction.";
    let (error, _) = try_lock(move |_| error(400, "INVALID_ARGUMENT", message), &["25 entity groups"]).await;
    assert_matches!(error, Error::Invalid(_));
}

#[tokio::test]
async fn a_redirect_is_not_followed() {
    let elsewhere = Mock::start(datastore()).await;
    let url = elsewhere.url.clone();
    let redirect =
        move |_: &Seen| http::Response::builder().status(307).header("location", &url).body(String::new());
    let (error, _) = try_lock(move |seen| redirect(seen).unwrap(), &["307", "redirects"]).await;
    assert_matches!(error, Error::Config(_));
    assert!(elsewhere.take_seen().is_empty());
}

#[tokio::test]
async fn a_servers_text_is_escaped_cut_short_and_cleared_of_the_token() {
    let page =
        |seen: &Seen| format!("\x1b[2J\u{202e}{}\r\n{}", seen.token(), "<p>Bad gateway</p>\n".repeat(9999));
    let words = ["\\u{1b}[2J\\u{202e}[token] <p>Bad gateway</p> <p>", "..."];
    for (error, _) in [
        try_lock(move |seen| reply(502, page(seen)), &words).await,
        try_lock(move |seen| error(503, "UNAVAILABLE", &page(seen)), &words).await,
    ] {
        assert_matches!(&error, Error::Unavailable(message) if !message.contains(TOKEN));
    }
}
