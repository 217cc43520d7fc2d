//! Picks the store for an example. A real service uses `Client::from_env` alone.

use datastore_lock::{Client, Result};

const VARIABLES: [&str; 4] =
    ["DATASTORE_EMULATOR_HOST", "DATASTORE_PROJECT_ID", "DATASTORE_DATASET", "GOOGLE_CLOUD_PROJECT"];

/// Datastore if the environment names one, otherwise memory. Says which.
pub async fn connect() -> Result<Client> {
    match VARIABLES.iter().find(|name| std::env::var_os(name).is_some_and(|value| !value.is_empty())) {
        Some(name) => {
            println!("Running on Datastore, because {name} is set.");
            Client::from_env().await
        }
        None => {
            println!("Running in memory, because the environment names no Datastore.");
            Ok(Client::in_memory())
        }
    }
}
