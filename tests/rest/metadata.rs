//! The metadata server, and the project that credentials suggest.
//!
//! Each test has a process of its own, in which `GCE_METADATA_HOST` always names a loopback port.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{assert_matches, env, fs};

use datastore_lock::{Client, ClientBuilder, Error};
use serde_json::json;
use tokio::net::{TcpListener, TcpSocket};

use crate::mock::{Mock, Reply, Seen, TOKEN, datastore, lock_and_release, reply};
use crate::{fails, in_own_process};

fn metadata(seen: &Seen) -> Reply {
    match (seen.header("metadata-flavor"), seen.path.strip_prefix("/computeMetadata/v1/")) {
        (Some("Google"), Some("instance/service-accounts/default/token")) => {
            reply(200, json!({"access_token": TOKEN, "expires_in": 3599, "token_type": "Bearer"}))
        }
        (Some("Google"), Some("project/project-id")) => reply(200, "from-metadata"),
        _ => reply(403, "Missing Metadata-Flavor header"),
    }
}

/// The port that `GCE_METADATA_HOST` names from now on. It refuses connections until it is listened on.
fn metadata_port() -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    // SAFETY: the process runs one test, on one thread.
    unsafe { env::set_var("GCE_METADATA_HOST", socket.local_addr().unwrap().to_string()) };
    socket
}

fn silent_server() -> TcpListener {
    metadata_port().listen(64).unwrap()
}

/// `build` sends nothing to this endpoint. The wait for a metadata server is not bound by the timeout.
fn without_project() -> ClientBuilder {
    Client::builder().endpoint("https://127.0.0.1:1").request_timeout(Duration::from_millis(200))
}

async fn start() -> Result<Client, Error> {
    without_project().project("shop").build().await
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "other systems take no roots from SSL_CERT_FILE")]
async fn a_token_comes_from_the_named_host() {
    let variables = [("SSL_CERT_FILE", "{}/roots.pem")];
    let name = "metadata::a_token_comes_from_the_named_host";
    let Some(folder) = in_own_process(name, &variables) else { return };
    let _server = Mock::on(silent_server(), metadata);
    let (store, certificate) = Mock::with_tls(datastore()).await;
    fs::write(folder.join("roots.pem"), certificate).unwrap();
    lock_and_release(&Client::builder().project("shop").endpoint(&store.url).build().await.unwrap()).await;
    assert_eq!(store.take_seen()[0].token(), TOKEN);
}

#[tokio::test]
async fn start_up_waits_for_a_server_that_refuses_at_first() {
    let name = "metadata::start_up_waits_for_a_server_that_refuses_at_first";
    let Some(_) = in_own_process(name, &[]) else { return };
    let port = metadata_port();
    let late = async {
        tokio::time::sleep(Duration::from_secs(4)).await;
        Mock::on(port.listen(64).unwrap(), metadata)
    };
    tokio::join!(start(), late).0.unwrap();
}

#[tokio::test]
async fn start_up_waits_for_a_server_that_hangs_or_fails_at_first() {
    let name = "metadata::start_up_waits_for_a_server_that_hangs_or_fails_at_first";
    let Some(_) = in_own_process(name, &[]) else { return };
    let (listener, calls) = (silent_server(), AtomicUsize::new(0));
    let waking = move |seen: &Seen| match [500, 503, 429].get(calls.fetch_add(1, Ordering::Relaxed)) {
        Some(code) => reply(*code, "starting"),
        None => metadata(seen),
    };
    let late = async {
        let unanswered = listener.accept().await.unwrap();
        (unanswered, Mock::on(listener, waking))
    };
    tokio::join!(start(), late).0.unwrap();
}

#[tokio::test]
async fn a_final_answer_is_not_asked_for_again() {
    let Some(_) = in_own_process("metadata::a_final_answer_is_not_asked_for_again", &[]) else { return };
    for (code, body, cause) in
        [(404, "no service account", "no service account"), (200, r#"{"access_token": ["hush"]}"#, "line 1")]
    {
        let server = Mock::on(silent_server(), move |_| reply(code, body));
        let error = fails(start().await, &[cause, "GOOGLE_APPLICATION_CREDENTIALS"]);
        assert_matches!(&error, Error::Credentials(message) if !message.contains("hush"));
        assert_eq!(server.take_seen().len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_never_comes_is_an_error_within_seconds() {
    let name = "metadata::a_server_that_never_comes_is_an_error_within_seconds";
    let Some(_) = in_own_process(name, &[]) else { return };
    let (port, began) = (metadata_port(), tokio::time::Instant::now());
    let error = fails(start().await, &[&port.local_addr().unwrap().to_string(), "application-default login"]);
    assert!(matches!(error, Error::Credentials(_)) && began.elapsed() < Duration::from_secs(16));
}

#[tokio::test]
async fn a_bad_host_is_a_configuration_error() {
    let variable = [("GCE_METADATA_HOST", "127.0.0.1:port")];
    let Some(_) = in_own_process("metadata::a_bad_host_is_a_configuration_error", &variable) else { return };
    assert_matches!(fails(start().await, &["GCE_METADATA_HOST", "host:port"]), Error::Config(_));
}

async fn no_project(builder: ClientBuilder) -> String {
    match fails(builder.build().await, &["no project is set", "GOOGLE_CLOUD_PROJECT"]) {
        Error::Config(message) => message.to_string(),
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn a_missing_project_names_the_one_that_the_credentials_suggest() {
    let name = "metadata::a_missing_project_names_the_one_that_the_credentials_suggest";
    let Some(folder) = in_own_process(name, &[]) else { return };
    let server = Mock::on(silent_server(), metadata);
    let with_file = |name: &str, content: serde_json::Value| {
        fs::write(folder.join(name), content.to_string()).unwrap();
        without_project().credentials_file(folder.join(name))
    };
    let key = json!({"type": "service_account", "project_id": "from-key", "quota_project_id": "payer"});
    for (builder, project) in [
        (with_file("key", key), "from-key"),
        (with_file("login", json!({"type": "authorized_user", "quota_project_id": "payer"})), "payer"),
        (without_project().access_token(TOKEN).quota_project("named"), "named"),
        (without_project(), "from-metadata"),
    ] {
        let message = no_project(builder).await;
        assert!(message.contains(&format!("{project:?}")), "{message}");
    }
    assert_eq!(server.take_seen().len(), 1);
}

#[tokio::test]
async fn a_missing_project_is_asked_only_of_a_server_that_would_give_the_tokens() {
    let name = "metadata::a_missing_project_is_asked_only_of_a_server_that_would_give_the_tokens";
    let Some(folder) = in_own_process(name, &[]) else { return };
    let server = Mock::on(silent_server(), metadata);
    for builder in [
        without_project().emulator("127.0.0.1:1").quota_project("payer"),
        without_project().endpoint("http://127.0.0.1:1"),
        without_project().endpoint("not a host"),
        without_project().access_token(TOKEN),
        without_project().credentials_file(folder.join("absent")),
    ] {
        assert!(!no_project(builder).await.contains("suggest"));
    }
    assert!(server.take_seen().is_empty());
}

#[tokio::test]
async fn a_missing_project_does_not_wait_for_a_silent_server_or_repeat_nonsense() {
    let name = "metadata::a_missing_project_does_not_wait_for_a_silent_server_or_repeat_nonsense";
    let Some(_) = in_own_process(name, &[]) else { return };
    let (_silent, began) = (silent_server(), Instant::now());
    assert!(!no_project(without_project()).await.contains("suggest"));
    assert!(began.elapsed() < Duration::from_secs(5));
    let _portal = Mock::on(silent_server(), |_| reply(200, "<h1>Sign in</h1>"));
    assert!(!no_project(without_project()).await.contains("suggest"));
}
