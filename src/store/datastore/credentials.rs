//! Finds the client's credentials: the caller's own tokens, a file, or the metadata server, in that
//! order.
//!
//! The first place that has credentials decides. If they do not work, that is an error, and never a
//! reason to act as someone else.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use gcp_auth::TokenProvider;
use reqwest::Url;
use serde::Deserialize;

use super::Endpoint;
use super::endpoint::{client_for, keeps_secrets};
use super::metadata::MetadataServer;
use super::printable::causes;
use super::tokens::{AccessToken, BoxError, SCOPE, TokenSource};
use crate::{Error, Result};

const GOOGLE_TOKEN_URL: &str = "https://oauth2.googleapis.com/token";
/// Longer than any path in use, and shorter than a key in base64.
const MAX_PATH_BYTES: usize = 1024;
const HOW_TO_GET_CREDENTIALS: &str = "run `gcloud auth application-default login`, set \
    GOOGLE_APPLICATION_CREDENTIALS to a credentials file, or set DATASTORE_EMULATOR_HOST to use an emulator";

/// What the caller has said about credentials.
#[derive(Clone, Debug, Default)]
pub(crate) struct Credentials {
    /// The caller's own tokens, which come before any file.
    pub(crate) source: Option<TokenSource>,
    pub(crate) file: Option<PathBuf>,
    pub(crate) quota_project: Option<String>,
}

pub(super) struct Identity {
    pub(super) source: TokenSource,
    pub(super) quota_project: Option<String>,
}

impl Credentials {
    pub(super) fn identity(self, endpoint: &Endpoint) -> Result<Identity> {
        let Self { source, file, quota_project } = self;
        if let Some(source) = source {
            return Ok(Identity { source, quota_project });
        }
        if let Some(path) = file.or_else(default_file) {
            // CI set-ups often put the key itself where its path belongs.
            if path.to_string_lossy().contains("\"type\"") || path.as_os_str().len() > MAX_PATH_BYTES {
                return Err(Error::Credentials(
                    "GOOGLE_APPLICATION_CREDENTIALS or `credentials_file` seems to hold the credentials \
                     themselves; save them in a file, and give its path"
                        .into(),
                ));
            }
            let identity = from_file(&path).map_err(|problem| {
                let cause = causes(&*problem);
                let message =
                    format!("cannot use the credentials file {path:?}: {cause}; {HOW_TO_GET_CREDENTIALS}");
                Error::Credentials(crate::Cause::new(message, problem))
            })?;
            return Ok(Identity { quota_project: quota_project.or(identity.quota_project), ..identity });
        }
        if !may_use_metadata(endpoint) {
            return Err(Error::Credentials(
                format!("found no credentials for {endpoint}; {HOW_TO_GET_CREDENTIALS}").into(),
            ));
        }
        let server = MetadataServer::from_env()?;
        let (address, patience) = (server.address(), server.patience());
        let failure =
            format!("found no credentials file, and got no token from a metadata server at {address}");
        let source = TokenSource::new(failure, HOW_TO_GET_CREDENTIALS, move || machine_token(server.clone()));
        Ok(Identity { source: source.retrying_for(patience), quota_project })
    }

    /// The project that these credentials belong to or bill. It is only ever a hint: clients that each
    /// took their own would not exclude each other.
    pub(crate) async fn suggested_project(&self, endpoint: &Endpoint) -> Option<String> {
        if endpoint.is_emulator {
            return None;
        }
        let quota_project = self.quota_project.clone();
        if self.source.is_some() {
            return quota_project;
        }
        if let Some(path) = self.file.clone().or_else(default_file) {
            let Ok((_, file)) = read(&path) else { return quota_project };
            let projects = [file.project_id, quota_project, file.quota_project_id];
            return projects.into_iter().flatten().find(|project| !project.is_empty());
        }
        if quota_project.is_some() || !may_use_metadata(endpoint) {
            return quota_project;
        }
        Some(MetadataServer::from_env().ok()?.project().await?.trim().to_owned())
    }
}

/// A local port without TLS is most likely an emulator, which must not get the machine's identity.
fn may_use_metadata(endpoint: &Endpoint) -> bool {
    endpoint.url.scheme() == "https"
}

async fn machine_token(server: MetadataServer) -> Result<AccessToken, BoxError> {
    let reply: TokenReply = parse(&server.grant().await?)?;
    Ok(reply.token().ok_or("its answer has no token")?)
}

/// Where Google's own clients look, in their order.
fn default_file() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable("GOOGLE_APPLICATION_CREDENTIALS").or_else(|| {
        let settings = if cfg!(windows) {
            variable("APPDATA")
        } else {
            env::home_dir().map(|home| home.join(".config"))
        };
        let folder = variable("CLOUDSDK_CONFIG").or(settings.map(|folder| folder.join("gcloud")))?;
        Some(folder.join("application_default_credentials.json")).filter(|file| file.exists())
    })
}

#[derive(Deserialize)]
struct CredentialsFile {
    r#type: String,
    project_id: Option<String>,
    quota_project_id: Option<String>,
    token_uri: Option<String>,
    token_url: Option<String>,
    service_account_impersonation_url: Option<String>,
    source_credentials: Option<Box<CredentialsFile>>,
}

impl CredentialsFile {
    /// The libraries would send secrets to these addresses, and take tokens from them, over plain HTTP.
    fn check_urls(&self) -> Result<(), BoxError> {
        for url in
            [&self.token_uri, &self.token_url, &self.service_account_impersonation_url].into_iter().flatten()
        {
            let url = Url::parse(url).map_err(|error| format!("a token server's URL is wrong: {error}"))?;
            if !keeps_secrets(&url) {
                let server = url.origin().ascii_serialization();
                return Err(format!("it would send secrets to {server} over plain HTTP").into());
            }
        }
        self.source_credentials.as_deref().map_or(Ok(()), Self::check_urls)
    }
}

fn read(path: &Path) -> Result<(String, CredentialsFile), BoxError> {
    let json = fs::read_to_string(path)?.trim_start_matches('\u{feff}').to_owned();
    let file = parse(&json)?;
    Ok((json, file))
}

fn from_file(path: &Path) -> Result<Identity, BoxError> {
    let (json, file) = read(path)?;
    file.check_urls()?;
    let failure = format!("got no access token with the credentials file {path:?}");
    let source = match file.r#type.as_str() {
        "service_account" => TokenSource::new(
            failure,
            "check the network, and that the key has not been disabled",
            move || {
                let account = gcp_auth::CustomServiceAccount::from_json(&json);
                async move { fresh_token(account?).await }
            },
        ),
        "authorized_user" => {
            let user: User = parse(&json)?;
            let remedy = "check the network, or run `gcloud auth application-default login` again";
            TokenSource::new(failure, remedy, move || user.clone().token())
        }
        #[cfg(feature = "federation")]
        "external_account" | "external_account_authorized_user" | "impersonated_service_account" => {
            let file: serde_json::Value = parse(&json)?;
            let remedy =
                "check the network, the identity provider, and the right to act as the service account";
            TokenSource::new(failure, remedy, move || super::federation::token(file.clone()))
        }
        #[cfg(not(feature = "federation"))]
        "external_account" | "external_account_authorized_user" | "impersonated_service_account" => {
            return Err("federation and impersonation need datastore-lock's feature `federation`".into());
        }
        other => return Err(format!("its type {other:?} is not supported").into()),
    };
    Ok(Identity { source, quota_project: file.quota_project_id.filter(|project| !project.is_empty()) })
}

/// The parser's own message can quote a secret.
fn parse<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T, BoxError> {
    serde_json::from_str(json).map_err(|error| match error.to_string() {
        text if text.starts_with("missing field") => text.into(),
        _ => format!("unexpected content at line {}, column {}", error.line(), error.column()).into(),
    })
}

/// gcp_auth's providers keep serving a token until its last 20 seconds, even after a 401. So each
/// provider is used for one token only.
async fn fresh_token(provider: impl TokenProvider) -> Result<AccessToken, BoxError> {
    let token = provider.token(&[SCOPE]).await?;
    let seconds = token.expires_at().as_second() - jiff::Timestamp::now().as_second();
    let life = Duration::from_secs(seconds.try_into().unwrap_or_default());
    Ok(AccessToken::new(token.as_str()).expires_in(life))
}

/// What `gcloud auth application-default login` saves. gcp_auth reads this only at one fixed path.
#[derive(Clone, Deserialize)]
struct User {
    client_id: String,
    client_secret: String,
    refresh_token: String,
    token_uri: Option<String>,
}

#[derive(Default, Deserialize)]
struct TokenReply {
    access_token: Option<String>,
    expires_in: Option<u64>,
    error: Option<String>,
    error_description: Option<String>,
}

impl TokenReply {
    fn token(&self) -> Option<AccessToken> {
        Some(AccessToken::new(self.access_token.as_ref()?).expires_in(Duration::from_secs(self.expires_in?)))
    }
}

impl User {
    async fn token(self) -> Result<AccessToken, BoxError> {
        let url = Url::parse(self.token_uri.as_deref().unwrap_or(GOOGLE_TOKEN_URL))?;

        let request = serde_json::json!({
            "grant_type": "refresh_token",
            "client_id": self.client_id,
            "client_secret": self.client_secret,
            "refresh_token": self.refresh_token,
        });
        let post = client_for(&url).build()?.post(url).header("content-type", "application/json");
        let reply = post.body(request.to_string()).send().await?;
        let code = reply.status();
        let answer = parse::<TokenReply>(&reply.text().await?).unwrap_or_default();
        answer.token().ok_or_else(|| match answer.error {
            Some(error) => format!("{error}: {}", answer.error_description.unwrap_or_default()).into(),
            None => format!("the token server answered HTTP {code}, without a token").into(),
        })
    }
}
