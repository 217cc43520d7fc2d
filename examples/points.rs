//! Payment callbacks add points to one user. Releasing the lock before the write has committed
//! loses updates; `transact` cannot, because the write and the release are one commit.

mod common;

use std::time::Duration;

use datastore_lock::{Client, Entity, Error, Key, Result};
use futures_util::future::try_join_all;

const CALLBACKS: i64 = 20;
const POINTS: i64 = 10;
const LOCK: &str = "examples/user:points:42";

#[tokio::main]
async fn main() -> Result<()> {
    let client = common::connect().await?;
    let user = Key::new("ExampleUser", 42);
    let expected = CALLBACKS * POINTS;
    println!("{CALLBACKS} callbacks add {POINTS} points each, so the total must be {expected}.");

    save(&client, Entity::new(user.clone())).await?;
    try_join_all((0..CALLBACKS).map(|_| release_then_commit(&client, &user))).await?;
    println!("  release, then commit: {}", points(client.get(&user).await?.as_ref())?);

    save(&client, Entity::new(user.clone())).await?;
    try_join_all((0..CALLBACKS).map(|_| commit_with_release(&client, &user))).await?;
    let total = points(client.get(&user).await?.as_ref())?;
    println!("  transact:             {total}");
    assert_eq!(total, expected);

    client
        .mutex(LOCK)
        .transact(async |tx| {
            tx.delete(&user);
            Ok::<_, Error>(())
        })
        .await?;
    client.shutdown().await;
    Ok(())
}

/// The incident: the next callback gets the lock while this one's write is still on its way.
async fn release_then_commit(client: &Client, key: &Key) -> Result<()> {
    let guard = client.mutex(LOCK).lock().await?;
    let user = credited(client.get(key).await?, key)?;
    guard.release().await?;
    tokio::time::sleep(Duration::from_millis(20)).await;
    save(client, user).await
}

async fn commit_with_release(client: &Client, key: &Key) -> Result<()> {
    client
        .mutex(LOCK)
        .transact(async |tx| {
            tx.put(credited(tx.get(key).await?, key)?);
            Ok(())
        })
        .await
}

fn points(user: Option<&Entity>) -> Result<i64> {
    Ok(user.map_or(Ok(None), |user| user.get("points"))?.unwrap_or(0))
}

fn credited(user: Option<Entity>, key: &Key) -> Result<Entity> {
    let total = points(user.as_ref())? + POINTS;
    let mut user = user.unwrap_or_else(|| Entity::new(key.clone()));
    user.set("points", total);
    Ok(user)
}

/// Stands in for the service's own database client, which knows nothing of the user's lock.
async fn save(client: &Client, user: Entity) -> Result<()> {
    client
        .mutex("examples/plain-write")
        .transact(async |tx| {
            tx.put(user);
            Ok(())
        })
        .await
}
