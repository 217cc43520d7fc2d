//! A payment provider's webhook that credits each payment exactly once, however often it is
//! delivered and whichever instance dies.
//!
//! ```text
//! PAYMENTS_TOKEN=secret emulator/run cargo run --example payments --features redis,tower
//!
//! curl -i 127.0.0.1:8080/payments -H 'Authorization: Bearer secret' \
//!     -H 'Idempotency-Key: payment-1' --json '{"account": "ann", "cents": 500}'
//! ```
//!
//! `PAYMENTS_ADDRESS` changes where it listens. With `REDIS_URL`, Redis holds the rate limit and
//! copies of the responses.

use std::env;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::post;
use axum::{Extension, Json, Router};
use datastore_lock::idempotency::{Attempt, IfInterrupted};
use datastore_lock::middleware::{IdempotencyLayer, RateLimitLayer};
use datastore_lock::rate_limit::Quota;
use datastore_lock::{Client, Entity, Error, Key, Redis};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

const DAY: Duration = Duration::from_hours(24);
/// How long a dead instance holds up the payments that it was working on.
const LEASE: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
struct Payment {
    account: String,
    cents: u32,
}

#[derive(Serialize)]
struct Receipt {
    balance: i64,
}

/// Who has authenticated.
#[derive(Clone)]
struct Provider(String);

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let token =
        env::var("PAYMENTS_TOKEN").map_err(|_| "set PAYMENTS_TOKEN to the provider's bearer token")?;
    let client = Client::from_env().await?;

    let mut limiter = client.rate_limiter("webhook", Quota::token_bucket(200, Duration::from_secs(1)));
    let mut deliveries = client.idempotency("payments").lease(LEASE).retention(30 * DAY);
    if let Ok(url) = env::var("REDIS_URL") {
        let redis = Redis::new(&url)?;
        limiter = limiter.on_redis(&redis);
        deliveries = deliveries.fast_level_in_redis(&redis, 7 * DAY);
    }

    // A request meets the last layer first.
    let app = Router::new()
        .route("/payments", post(credit))
        .route_layer(IdempotencyLayer::new(deliveries, IfInterrupted::RunAgain, provider))
        .route_layer(RateLimitLayer::new(limiter, provider))
        .route_layer(from_fn_with_state(token, authenticate))
        .with_state(client.clone());

    let address = env::var("PAYMENTS_ADDRESS").unwrap_or_else(|_| "127.0.0.1:8080".to_owned());
    let listener = tokio::net::TcpListener::bind(address).await?;
    println!("listening on {}", listener.local_addr()?);
    axum::serve(listener, app).with_graceful_shutdown(async { drop(tokio::signal::ctrl_c().await) }).await?;
    client.shutdown().await;
    Ok(())
}

async fn authenticate(
    State(token): State<String>,
    mut request: Request,
    next: Next,
) -> Result<Response, StatusCode> {
    // Comparing hashes keeps the time it takes from revealing the token.
    let offered = request.headers().get(header::AUTHORIZATION).map(Sha256::digest);
    if offered != Some(Sha256::digest(format!("Bearer {token}"))) {
        return Err(StatusCode::UNAUTHORIZED);
    }
    request.extensions_mut().insert(Provider("provider".to_owned()));
    Ok(next.run(request).await)
}

fn provider(request: &Parts) -> Option<String> {
    request.extensions.get::<Provider>().map(|provider| provider.0.clone())
}

/// The lock keeps two payments to one account apart. An instance can still die between this commit
/// and the layer's record of it, and then the payment runs again. So the commit also holds a ledger
/// entry under the attempt's stable key, by which the next attempt knows that it is done.
async fn credit(
    State(client): State<Client>,
    Extension(attempt): Extension<Attempt>,
    Json(payment): Json<Payment>,
) -> Result<Json<Receipt>, StatusCode> {
    let account_key = Key::new("Account", &payment.account);
    let entry_key = account_key.child("Credit", attempt.downstream_key());
    let lock = client.mutex(format!("account/{}", payment.account)).ttl(LEASE);
    let credited = lock.transact(async |tx| {
        if let Some(entry) = tx.get(&entry_key).await? {
            return Ok(entry.get("balance")?.unwrap_or(0));
        }
        let mut account = tx.get(&account_key).await?.unwrap_or_else(|| Entity::new(account_key.clone()));
        let balance = account.get("balance")?.unwrap_or(0) + i64::from(payment.cents);
        account.set("balance", balance);
        let mut entry = Entity::new(entry_key.clone());
        entry.set("cents", i64::from(payment.cents)).set("balance", balance);
        tx.put(account);
        tx.insert(entry);
        Ok(balance)
    });
    match credited.await {
        Ok(balance) => Ok(Json(Receipt { balance })),
        Err(Error::Invalid(_)) => Err(StatusCode::BAD_REQUEST),
        Err(error) => {
            tracing::error!(%error, "the provider will have to deliver this payment again");
            Err(StatusCode::SERVICE_UNAVAILABLE)
        }
    }
}
