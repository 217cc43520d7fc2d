//! What the builder takes, and what it refuses before any request.

use std::assert_matches;
use std::time::Duration;

use datastore_lock::{Client, ClientBuilder, Entity, Error, Key, Timestamp, Transaction, Value};

use crate::mock::{Mock, datastore, lock_and_release};
use crate::support::{Target, on_emulators};
use crate::{fails, in_own_process};

/// Settings are checked first, so no token is ever asked for.
fn builder() -> ClientBuilder {
    let no_token = || async { Err("a token was asked for") };
    Client::builder().project("shop").endpoint("http://127.0.0.1:1").token_provider(no_token)
}

#[tokio::test]
async fn a_bad_project_database_or_host_is_a_configuration_error() {
    for (builder, words) in [
        (builder().project(" "), ["no project", "GOOGLE_CLOUD_PROJECT"]),
        (builder().project("My Project"), ["\"My Project\"", "not an id"]),
        (builder().project("a/../b"), ["a/../b", "not an id"]),
        (builder().database("x&project_id=y"), ["database", "not an id"]),
        (builder().quota_project("a\r\nb"), ["quota project", "not an id"]),
        (builder().emulator("localhost:port"), ["localhost:port", "host:port"]),
        (builder().endpoint("http://datastore.invalid"), ["plain HTTP", "DATASTORE_EMULATOR_HOST"]),
    ] {
        assert_matches!(fails(builder.build().await, &words), Error::Config(_), "{words:?}");
    }
}

#[tokio::test]
async fn bad_input_is_refused_with_its_limit() {
    for (builder, words) in [
        (builder().owner(""), ["owner", "1 to 256"]),
        (builder().owner("é".repeat(129)), ["258 bytes", "256"]),
        (builder().kind(""), ["kind", "empty"]),
        (builder().kind("__kind__"), ["kind", "reserved"]),
        (builder().namespace("a b"), ["namespace", "A-Z"]),
        (builder().request_timeout(Duration::ZERO), ["timeout", "above zero"]),
        (builder().request_timeout(Duration::MAX), ["timeout", "an hour"]),
    ] {
        assert_matches!(fails(builder.build().await, &words), Error::Invalid(_), "{words:?}");
    }
}

#[tokio::test]
async fn a_time_or_place_that_datastore_cannot_hold_is_invalid() {
    let place = |latitude, longitude| Value::GeoPoint { latitude, longitude };
    for (value, limit) in
        [(Timestamp::MIN.into(), "year 1"), (place(91.0, 0.0), "±90"), (place(0.0, f64::NAN), "±180")]
    {
        let mut entity = Entity::new(Key::new("Event", 1));
        entity.set("at", value);
        let put = async |tx: &Transaction| {
            tx.put(entity);
            Ok(())
        };
        let error = fails(Client::in_memory().mutex("job").transact(put).await, &["\"at\"", limit]);
        assert_matches!(error, Error::Invalid(_));
    }
}

#[tokio::test]
async fn an_emulator_gets_no_credentials_and_none_are_fetched() {
    let mock = Mock::start(datastore()).await;
    let builder = builder().emulator(&mock.url).quota_project("payer").retry_for(Duration::MAX);
    lock_and_release(&builder.build().await.unwrap()).await;
    let seen = mock.take_seen();
    assert_eq!(seen.len(), 2);
    assert!(
        seen.iter().all(|seen| seen.header("authorization").or(seen.header("x-goog-user-project")).is_none())
    );
}

#[tokio::test]
async fn loopback_and_emulators_bypass_the_system_proxy() {
    let proxies = [("HTTP_PROXY", "http://127.0.0.1:1"), ("ALL_PROXY", "http://127.0.0.1:1")];
    let Some(_) = in_own_process("settings::loopback_and_emulators_bypass_the_system_proxy", &proxies) else {
        return;
    };
    let mock = Mock::start(datastore()).await;
    for builder in [mock.builder(), mock.builder().emulator(&mock.url)] {
        lock_and_release(&builder.build().await.unwrap()).await;
    }
    assert_eq!(mock.take_seen().len(), 4);
}

#[tokio::test]
async fn an_emulator_needs_no_root_certificates() {
    let none = [("SSL_CERT_FILE", "{}/none.pem"), ("SSL_CERT_DIR", "{}")];
    let Some(_) = in_own_process("settings::an_emulator_needs_no_root_certificates", &none) else { return };
    let mock = Mock::start(datastore()).await;
    lock_and_release(&builder().emulator(&mock.url).build().await.unwrap()).await;
    assert_eq!(mock.take_seen().len(), 2);
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "other systems take no roots from SSL_CERT_FILE")]
async fn production_without_root_certificates_fails_at_start_up() {
    let none = [("SSL_CERT_FILE", "{}/none.pem"), ("SSL_CERT_DIR", "{}")];
    let name = "settings::production_without_root_certificates_fails_at_start_up";
    let Some(_) = in_own_process(name, &none) else { return };
    let built = builder().endpoint("https://127.0.0.1:1").build().await;
    assert_matches!(fails(built, &["No CA certificates were loaded from the system"]), Error::Config(_));
}

async fn databases_namespaces_and_kinds_have_separate_locks(target: Target) {
    let builder = || target.builder().emulator(target.host());
    let _held = builder().build().await.unwrap().mutex("job").lock().await.unwrap();
    let other_namespace = format!("{}-2", target.namespace);
    for (builder, is_free) in [
        (builder().database("(default)"), false),
        (builder().database("second"), true),
        (builder().namespace(other_namespace), true),
        (builder().kind("other_locks"), true),
    ] {
        let client = builder.build().await.unwrap();
        assert_eq!(client.mutex("job").try_lock().await.unwrap().is_some(), is_free, "{client:?}");
    }
}
on_emulators!(databases_namespaces_and_kinds_have_separate_locks);
