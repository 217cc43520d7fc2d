//! TLS in an application that builds rustls with both `ring` and `aws-lc-rs`, as these tests do.
#![cfg(target_os = "linux")] // Other systems take no roots from SSL_CERT_FILE.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs};

use datastore_lock::{Client, Redis};
use tokio_rustls::rustls::crypto::{CryptoProvider, GetRandomFailed, SecureRandom, aws_lc_rs};

use crate::in_own_process;
use crate::mock::{Mock, datastore, lock_and_release};
use crate::support::RedisServer;

/// Counts the draws of the application's provider, which shows that a handshake used it.
#[derive(Debug)]
struct Draws(AtomicUsize);

static DRAWS: Draws = Draws(AtomicUsize::new(0));

impl SecureRandom for Draws {
    fn fill(&self, bytes: &mut [u8]) -> Result<(), GetRandomFailed> {
        self.0.fetch_add(1, Ordering::Relaxed);
        getrandom::fill(bytes).map_err(|_| GetRandomFailed)
    }
}

fn install_provider() {
    CryptoProvider { secure_random: &DRAWS, ..aws_lc_rs::default_provider() }.install_default().unwrap();
}

fn application(test: &str) -> Option<PathBuf> {
    let variables = [("SSL_CERT_FILE", "{}/roots.pem"), ("PATH", &*env::var("PATH").unwrap())];
    in_own_process(&format!("crypto_providers::{test}"), &variables)
}

/// Uses Datastore and Redis over TLS, and says of each whether it used the application's provider.
async fn connect(folder: &Path) -> [bool; 2] {
    let (mock, mock_certificate) = Mock::with_tls(datastore()).await;
    let server = RedisServer::start();
    let (url, redis_certificate) = server.serve_tls();
    fs::write(folder.join("roots.pem"), mock_certificate + &redis_certificate).unwrap();
    let has_drawn = || DRAWS.0.swap(0, Ordering::Relaxed) > 0;

    lock_and_release(&mock.builder().build().await.unwrap()).await;
    let by_datastore = has_drawn();
    let cache = Client::in_memory().cache("c").on_redis(&Redis::new(&url).unwrap());
    cache.put("key", &1, None).await.unwrap();
    [by_datastore, has_drawn()]
}

#[tokio::test]
#[ignore = "needs Redis: make emulator-test"]
async fn tls_needs_no_provider_and_one_can_be_installed_later() {
    let Some(folder) = application("tls_needs_no_provider_and_one_can_be_installed_later") else { return };
    assert_eq!(connect(&folder).await, [false; 2]);
    install_provider();
    assert_eq!(connect(&folder).await, [true; 2]);
}

#[tokio::test]
#[ignore = "needs Redis: make emulator-test"]
async fn a_provider_that_was_installed_first_is_used() {
    let Some(folder) = application("a_provider_that_was_installed_first_is_used") else { return };
    install_provider();
    assert_eq!(connect(&folder).await, [true; 2]);
}
