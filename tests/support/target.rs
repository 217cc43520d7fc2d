//! The store that one test runs on.

use std::{env, ffi::OsStr, process::Command};

use datastore_lock::{Client, ClientBuilder, testing::MemoryStore};

use super::{NO_METADATA_SERVER, Proxy, server_variable};

/// A kind of store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Memory,
    /// The Datastore emulator.
    Legacy,
    /// The Firestore emulator in Datastore mode, or the real project that `DSLOCK_TEST_PROJECT` names.
    Firestore,
}

#[derive(Clone)]
enum Place {
    Memory(MemoryStore),
    Emulator(String),
    RealProject,
}

/// A store, with a namespace, and on an emulator a project, that no other test uses.
#[derive(Clone)]
pub struct Target {
    pub backend: Backend,
    pub project: String,
    pub namespace: String,
    place: Place,
}

impl Target {
    /// Panics if the backend's server is not configured.
    pub fn new(backend: Backend) -> Self {
        let real_project = env::var("DSLOCK_TEST_PROJECT")
            .ok()
            .filter(|project| backend == Backend::Firestore && !project.is_empty());
        let place = match backend {
            Backend::Memory => Place::Memory(MemoryStore::new()),
            Backend::Legacy => Place::Emulator(server_variable("DSLOCK_TEST_LEGACY")),
            Backend::Firestore if real_project.is_some() => Place::RealProject,
            Backend::Firestore => Place::Emulator(server_variable("DSLOCK_TEST_FIRESTORE")),
        };
        // The legacy emulator aborts concurrent commits to one key path even across namespaces.
        let namespace = format!("dslock-test-{:016x}", getrandom::u64().unwrap());
        Self { backend, project: real_project.unwrap_or_else(|| namespace.clone()), namespace, place }
    }

    /// A new client on this store that shares nothing with other clients, as another process's would.
    pub async fn client(&self) -> Client {
        match &self.place {
            Place::Memory(store) => store.client(),
            _ => self.builder().build().await.unwrap(),
        }
    }

    /// A builder that is pointed at this target. Panics for memory.
    pub fn builder(&self) -> ClientBuilder {
        let builder = Client::builder().project(&self.project).namespace(&self.namespace);
        match self.emulator() {
            Some(host) => builder.emulator(host),
            None => builder,
        }
    }

    /// The emulator's `host:port`. Panics for memory and for a real project.
    pub fn host(&self) -> &str {
        self.emulator().expect("this test needs an emulator, but DSLOCK_TEST_PROJECT names a real project")
    }

    /// The emulator's `host:port`, or `None` for a real project.
    pub(super) fn emulator(&self) -> Option<&str> {
        match &self.place {
            Place::Memory(_) => {
                panic!("the memory store has no server: use on_emulators! for this test")
            }
            Place::Emulator(host) => Some(host),
            Place::RealProject => None,
        }
    }

    /// A new proxy in front of this target's emulator.
    pub fn proxy(&self) -> Proxy {
        Proxy::start(self.host())
    }

    /// The same store and namespace, reached through `proxy`.
    pub fn through(&self, proxy: &Proxy) -> Self {
        Self { place: Place::Emulator(proxy.host()), ..self.clone() }
    }

    /// A command whose environment names this target, and nothing of the developer's own set-up.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        const CLEARED: [&str; 6] = ["DATASTORE_", "FIRESTORE_", "GOOGLE_", "GCLOUD_", "GCP_", "CLOUDSDK_"];
        const CREDENTIALS: [&str; 2] = ["GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG"];

        let mut command = Command::new(program);
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            let needed = self.emulator().is_none() && CREDENTIALS.contains(&&*text);
            if !needed && CLEARED.iter().any(|prefix| text.starts_with(prefix)) {
                command.env_remove(&name);
            }
        }
        command
            .envs(self.emulator().map(|host| ("DATASTORE_EMULATOR_HOST", host)))
            .envs(self.emulator().map(|_| NO_METADATA_SERVER))
            .env("DATASTORE_PROJECT_ID", &self.project)
            .env("DATASTORE_NAMESPACE", &self.namespace);
        command
    }
}
