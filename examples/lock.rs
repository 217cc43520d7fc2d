//! Takes a named lock on the Datastore that the environment names, and releases it.

#[tokio::main]
async fn main() -> datastore_lock::Result<()> {
    let client = datastore_lock::Client::from_env().await?;
    let guard = client.mutex("reports/daily").lock().await?;
    println!("holding the lock, with fence {}", guard.fence());
    guard.release().await
}
