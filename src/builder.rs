//! Configuring a client.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{env, future};

use crate::client::Settings;
use crate::host::BootClock;
use crate::limits::{MAX_OWNER_BYTES, check_name, check_namespace, check_size, excerpt};
use crate::store::Timeouts;
pub use crate::store::datastore::AccessToken;
use crate::store::datastore::{
    Credentials, DEFAULT_DATABASE, Datastore, Endpoint, GOOGLE, Partition, TokenSource,
};
use crate::thread::{Thread, aside};
use crate::{Client, Error, Result};

const MAX_ID_BYTES: usize = 100;

impl Client {
    /// A client for the database that the environment names. It never falls back to memory.
    ///
    /// See [`ClientBuilder`] for the variables.
    pub async fn from_env() -> Result<Self> {
        ClientBuilder::from_env().build().await
    }

    /// A builder that starts from nothing. [`ClientBuilder::from_env`] starts from the environment.
    pub fn builder() -> ClientBuilder {
        ClientBuilder::default()
    }
}
const MAX_REQUEST_TIMEOUT: Duration = Duration::from_hours(1);

/// Configures a [`Client`]. Nothing is checked before [`build`](Self::build).
///
/// ```no_run
/// # async fn example() -> datastore_lock::Result<()> {
/// let client = datastore_lock::ClientBuilder::from_env().namespace("billing").build().await?;
/// # Ok(())
/// # }
/// ```
///
/// Unless it is given credentials or an emulator, a client uses the first of these that is there:
/// the file that `GOOGLE_APPLICATION_CREDENTIALS` names, the file that
/// `gcloud auth application-default login` saves, and the metadata server of Cloud Run, GKE or GCE,
/// which `GCE_METADATA_HOST` can move.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ClientBuilder {
    project: Option<String>,
    database: Option<String>,
    namespace: Option<String>,
    kind: Option<String>,
    owner: Option<String>,
    server: Option<Result<Endpoint>>,
    credentials: Credentials,
    timeouts: Timeouts,
}

impl ClientBuilder {
    /// Starts from these variables. An empty one counts as unset.
    ///
    /// | Variable | Sets |
    /// |---|---|
    /// | `DATASTORE_PROJECT_ID`, or else `DATASTORE_DATASET`, or else `GOOGLE_CLOUD_PROJECT` | [`project`](Self::project) |
    /// | `DATASTORE_DATABASE_ID` | [`database`](Self::database) |
    /// | `DATASTORE_NAMESPACE` | [`namespace`](Self::namespace) |
    /// | `DSLOCK_KIND` | [`kind`](Self::kind) |
    /// | `DATASTORE_EMULATOR_HOST` | [`emulator`](Self::emulator) |
    /// | `DATASTORE_ENDPOINT`, if no emulator is named | [`endpoint`](Self::endpoint) |
    /// | `GOOGLE_CLOUD_QUOTA_PROJECT` | [`quota_project`](Self::quota_project) |
    pub fn from_env() -> Self {
        Self::from_variables(|name| env::var_os(name).map(|value| value.to_string_lossy().into_owned()))
    }

    fn from_variables(variables: impl Fn(&str) -> Option<String>) -> Self {
        let get =
            |name| variables(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let emulator = get("DATASTORE_EMULATOR_HOST").map(|host| Endpoint::emulator(&host));
        Self {
            project: ["DATASTORE_PROJECT_ID", "DATASTORE_DATASET", "GOOGLE_CLOUD_PROJECT"]
                .into_iter()
                .find_map(get),
            database: get("DATASTORE_DATABASE_ID"),
            namespace: get("DATASTORE_NAMESPACE"),
            kind: get("DSLOCK_KIND"),
            server: emulator.or_else(|| get("DATASTORE_ENDPOINT").map(|url| Endpoint::service(&url))),
            credentials: Credentials {
                quota_project: get("GOOGLE_CLOUD_QUOTA_PROJECT"),
                ..Credentials::default()
            },
            ..Self::default()
        }
    }

    /// The Google Cloud project's id. It is required, also with an emulator.
    pub fn project(self, project: impl Into<String>) -> Self {
        Self { project: Some(project.into()), ..self }
    }

    /// A named database. `""` and `"(default)"` both mean the default one.
    pub fn database(self, database: impl Into<String>) -> Self {
        Self { database: Some(database.into()), ..self }
    }

    /// The namespace of the crate's records, and of every [`Key`](crate::Key) that names no other.
    pub fn namespace(self, namespace: impl Into<String>) -> Self {
        Self { namespace: Some(namespace.into()), ..self }
    }

    /// The kind of lock records; `locks` by default.
    pub fn kind(self, kind: impl Into<String>) -> Self {
        Self { kind: Some(kind.into()), ..self }
    }

    /// How this client is shown to others, in 1 to 256 bytes; `hostname:pid` by default.
    /// It is only a label: two clients with one owner still exclude each other.
    pub fn owner(self, owner: impl Into<String>) -> Self {
        Self { owner: Some(owner.into()), ..self }
    }

    /// Uses the emulator at `host:port`, in place of any endpoint. No credentials are looked for or sent.
    pub fn emulator(self, host: impl Into<String>) -> Self {
        Self { server: Some(Endpoint::emulator(&host.into())), ..self }
    }

    /// Uses another of Datastore's hosts, such as `datastore.europe-west1.rep.googleapis.com`, in place
    /// of any emulator. It receives access tokens, so plain HTTP is refused except on loopback.
    pub fn endpoint(self, url: impl Into<String>) -> Self {
        Self { server: Some(Endpoint::service(&url.into())), ..self }
    }

    /// Takes credentials from this file: a service account's key, a user's saved login or, with
    /// feature `federation`, a configuration of workload identity federation or impersonation.
    pub fn credentials_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.credentials.source = None;
        self.credentials.file = Some(path.into());
        self
    }

    /// Sends this access token. It is never renewed, so it suits programs that end before it does.
    pub fn access_token(mut self, token: impl Into<String>) -> Self {
        let token = AccessToken::new(token);
        self.credentials.source =
            Some(TokenSource::custom(move || future::ready(Ok::<_, Infallible>(token.clone()))));
        self
    }

    /// Takes access tokens from `provider`. It is called once by [`build`](Self::build), then in the
    /// background before a token expires, and when Datastore turns one down; never twice at once.
    /// It runs in the client's own tokio runtime, on a thread where it may block.
    ///
    /// ```no_run
    /// use datastore_lock::{AccessToken, ClientBuilder};
    ///
    /// let builder = ClientBuilder::from_env()
    ///     .token_provider(|| async { std::fs::read_to_string("/run/secrets/token").map(AccessToken::new) });
    /// ```
    pub fn token_provider<F, E>(mut self, provider: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<AccessToken, E>> + Send + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        let provider = Arc::new(provider);
        self.credentials.source = Some(TokenSource::custom(move || {
            let provider = provider.clone();
            let token = aside(move || {
                let token = provider();
                async { token.await.map_err(Into::into) }
            });
            async { token.await.unwrap_or_else(|| Err("the client has shut down".into())) }
        }));
        self
    }

    /// The project that is charged for API quota, in place of the one in the credentials file.
    pub fn quota_project(mut self, project: impl Into<String>) -> Self {
        self.credentials.quota_project = Some(project.into());
        self
    }

    /// How long one request may take, up to an hour; 5 seconds by default.
    pub fn request_timeout(mut self, timeout: Duration) -> Self {
        self.timeouts.request = timeout;
        self
    }

    /// How long an operation tries again while its requests fail; 5 seconds by default.
    /// A store that has answered nothing for this long counts as down, and new calls then fail quickly.
    pub fn retry_for(mut self, time: Duration) -> Self {
        self.timeouts.retrying = time;
        self
    }

    /// Checks the settings and gets the first access token. It sends nothing to Datastore.
    ///
    /// # Errors
    ///
    /// [`Error::Config`] for a missing project or a bad project, database or host, [`Error::Invalid`] for
    /// a bad namespace, kind, owner or timeout, and [`Error::Credentials`] if no token is to be had.
    pub async fn build(self) -> Result<Client> {
        if self.project.as_deref().is_none_or(|project| project.trim().is_empty()) {
            return Err(self.no_project().await);
        }
        let home = self.partition()?;
        let settings = self.settings(&home)?;
        let endpoint = self.server.unwrap_or_else(|| Endpoint::service(GOOGLE))?;
        if let Some(project) = &self.credentials.quota_project {
            check_id("quota project", project, PROJECT_PUNCTUATION)?;
        }
        let thread = Thread::start()?;
        let connect = Datastore::connect(endpoint, home, self.credentials, self.timeouts.request);
        // Polled here, so that it does not wait for the new thread to get a core.
        let store = thread.drive(Box::pin(connect)).await?;
        let settings = Settings { thread: Some(thread), ..settings };
        Ok(Client::assemble(Arc::new(store), Arc::new(BootClock::new()), settings))
    }

    fn partition(&self) -> Result<Partition> {
        let [project, database, namespace] = [&self.project, &self.database, &self.namespace]
            .map(|text| text.as_deref().unwrap_or_default().trim());
        check_id("project", project, PROJECT_PUNCTUATION)?;
        let database = if database == DEFAULT_DATABASE { "" } else { database };
        if !database.is_empty() {
            check_id("database", database, "-_.")?;
        }
        check_namespace(namespace)?;
        Ok(Partition::new(project, database, namespace))
    }

    async fn no_project(self) -> Error {
        let suggested = match self.server.unwrap_or_else(|| Endpoint::service(GOOGLE)) {
            Ok(endpoint) => self.credentials.suggested_project(&endpoint).await,
            Err(_) => None,
        };
        let hint = match suggested.filter(|id| check_id("project", id, PROJECT_PUNCTUATION).is_ok()) {
            Some(project) => format!("the credentials suggest {project:?}"),
            None => "with an emulator, any id will do".to_owned(),
        };
        Error::Config(
            format!(
                "no project is set; set GOOGLE_CLOUD_PROJECT or DATASTORE_PROJECT_ID to the Google Cloud \
             project's id ({hint})"
            )
            .into(),
        )
    }

    fn settings(&self, home: &Partition) -> Result<Settings> {
        let defaults = Settings::default();
        let kind = self.kind.clone().unwrap_or(defaults.kind);
        check_name("kind", &kind)?;
        if let Some(owner) = &self.owner {
            if owner.is_empty() {
                return Err(Error::Invalid(format!(
                    "the owner is empty; it must be 1 to {MAX_OWNER_BYTES} bytes"
                )));
            }
            check_size("owner", owner, MAX_OWNER_BYTES)?;
        }
        let timeout = self.timeouts.request;
        if timeout.is_zero() || timeout > MAX_REQUEST_TIMEOUT {
            return Err(Error::Invalid(format!(
                "a request timeout of {timeout:?} is out of range; it must be above zero and at most an hour"
            )));
        }
        Ok(Settings {
            database: format!("{}/{}", home.project, home.database_label()),
            namespace: home.namespace.clone(),
            kind,
            owner: self.owner.clone().unwrap_or(defaults.owner),
            timeouts: self.timeouts,
            ..defaults
        })
    }
}

/// The colon is for domain-scoped projects, such as `example.com:billing`.
const PROJECT_PUNCTUATION: &str = "-_.:";

/// These ids go into URLs and headers as they are.
fn check_id(what: &str, id: &str, punctuation: &str) -> Result<()> {
    let allowed = |character: char| character.is_ascii_alphanumeric() || punctuation.contains(character);
    if (1..=MAX_ID_BYTES).contains(&id.len()) && id.chars().all(allowed) {
        return Ok(());
    }
    Err(Error::Config(format!(
        "the {what} {} is not an id: it must be 1 to {MAX_ID_BYTES} letters, digits or any of {punctuation:?}",
        excerpt(id)
    ).into()))
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    fn from(variables: &[(&str, &str)]) -> ClientBuilder {
        ClientBuilder::from_variables(|name| {
            variables.iter().find(|(set, _)| *set == name).map(|(_, value)| (*value).to_owned())
        })
    }

    fn address(builder: &ClientBuilder) -> String {
        let Settings { database, namespace, kind, .. } =
            builder.settings(&builder.partition().unwrap()).unwrap();
        format!("{database}/{namespace}/{kind}")
    }

    #[test]
    fn the_most_specific_variable_that_is_not_empty_names_the_project() {
        let mut variables =
            [("DATASTORE_PROJECT_ID", "a"), ("DATASTORE_DATASET", "b\r\n"), ("GOOGLE_CLOUD_PROJECT", "c")];
        for (place, project) in ["a", "b", "c"].into_iter().enumerate() {
            assert_eq!(address(&from(&variables)), format!("{project}/(default)//locks"));
            variables[place].1 = " ";
        }
        assert_matches!(from(&variables).partition(), Err(Error::Config(_)));
    }

    #[test]
    fn methods_override_the_environment() {
        let builder = from(&[
            ("GOOGLE_CLOUD_PROJECT", "p"),
            ("DATASTORE_DATABASE_ID", "d"),
            ("DATASTORE_NAMESPACE", "n"),
            ("DSLOCK_KIND", "k"),
            ("DATASTORE_EMULATOR_HOST", "not a host"),
        ]);
        assert_eq!(address(&builder), "p/d/n/k");
        let builder =
            builder.project("q").database("(default)").namespace("").kind("l").emulator("localhost:1");
        assert_eq!(address(&builder), "q/(default)//l");
        assert_eq!(builder.partition().unwrap().database, "");
        assert!(builder.server.unwrap().is_ok());
    }

    #[test]
    fn an_emulator_comes_before_an_endpoint() {
        let server = |emulator| {
            let variables = [("DATASTORE_EMULATOR_HOST", emulator), ("DATASTORE_ENDPOINT", "localhost:2")];
            from(&variables).server.unwrap().unwrap().to_string()
        };
        assert_eq!(server("localhost:1"), "the Datastore emulator at http://localhost:1");
        assert_eq!(server(""), "Datastore at https://localhost:2");
    }
}
