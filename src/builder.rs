//! Configuring a client.

use crate::{Client, Result};

/// Configures a [`Client`].
#[derive(Debug, Default)]
pub struct ClientBuilder {}

impl ClientBuilder {
    /// Starts from the environment.
    pub fn from_env() -> Self {
        Self {}
    }
    /// The project.
    pub fn project(self, _: impl Into<String>) -> Self {
        self
    }
    /// The database.
    pub fn database(self, _: impl Into<String>) -> Self {
        self
    }
    /// The namespace.
    pub fn namespace(self, _: impl Into<String>) -> Self {
        self
    }
    /// The kind.
    pub fn kind(self, _: impl Into<String>) -> Self {
        self
    }
    /// The owner.
    pub fn owner(self, _: impl Into<String>) -> Self {
        self
    }
    /// The emulator.
    pub fn emulator(self, _: impl Into<String>) -> Self {
        self
    }
    /// One request's timeout.
    pub fn request_timeout(self, _: std::time::Duration) -> Self {
        self
    }
    /// How long to retry.
    pub fn retry_for(self, _: std::time::Duration) -> Self {
        self
    }
    /// Makes the client.
    pub async fn build(self) -> Result<Client> {
        Err(crate::Error::Config("this build has no Datastore store".to_owned()))
    }
}
