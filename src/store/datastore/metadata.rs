//! The metadata server of Cloud Run, GKE and GCE. gcp_auth's client for it has a fixed host, and gives
//! up sooner than a new GKE pod's server starts.

use std::time::Duration;
use std::{env, fs};

use futures_util::stream::{FuturesUnordered, StreamExt};
use reqwest::{StatusCode, Url};
use tokio::time::{sleep, timeout};

use super::endpoint::{client_for, parse};
use super::printable::causes;
use super::tokens::BoxError;
use crate::Result;

const HOST_VARIABLE: &str = "GCE_METADATA_HOST";
const DEFAULT_HOST: &str = "metadata.google.internal";
/// Cloud Run's services, jobs and worker pools, and App Engine, each set one of these.
const PLATFORM_VARIABLES: [&str; 4] = ["K_SERVICE", "CLOUD_RUN_JOB", "CLOUD_RUN_WORKER_POOL", "GAE_SERVICE"];
/// Starts with "Google" on Compute Engine, and so on GKE.
const PRODUCT_NAME_FILE: &str = "/sys/class/dmi/id/product_name";

const PATIENCE_IF_EXPECTED: Duration = Duration::from_secs(15);
/// Most likely there is no server, and someone is waiting to be told that credentials are missing.
const PATIENCE_OTHERWISE: Duration = Duration::from_secs(3);
/// The project only improves an error message.
const PATIENCE_FOR_PROJECT: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);
/// A request that is silent for this long is joined by another. It stays open, as it may only be slow.
const HEDGE_AFTER: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(super) struct MetadataServer {
    url: Url,
    /// Whether the environment shows, without any request, that there is one.
    is_expected: bool,
}

enum RequestError {
    Transient(String),
    Permanent(String),
}

impl MetadataServer {
    pub(super) fn from_env() -> Result<Self> {
        let product = fs::read_to_string(PRODUCT_NAME_FILE).unwrap_or_default();
        Self::locate(|name| env::var_os(name).map(|value| value.to_string_lossy().into_owned()), &product)
    }

    fn locate(variables: impl Fn(&str) -> Option<String>, product: &str) -> Result<Self> {
        let get = |name| variables(name).filter(|value| !value.trim().is_empty());
        let host = get(HOST_VARIABLE);
        Ok(Self {
            url: parse(HOST_VARIABLE, host.as_deref().unwrap_or(DEFAULT_HOST), "http")?,
            is_expected: host.is_some()
                || product.starts_with("Google")
                || PLATFORM_VARIABLES.into_iter().any(|name| get(name).is_some()),
        })
    }

    pub(super) fn address(&self) -> &str {
        self.url.authority()
    }

    /// How long [`grant`](Self::grant) goes on asking.
    pub(super) fn patience(&self) -> Duration {
        if self.is_expected { PATIENCE_IF_EXPECTED } else { PATIENCE_OTHERWISE }
    }

    /// An access token of the machine's service account, as JSON.
    pub(super) async fn grant(&self) -> Result<String, BoxError> {
        self.get("instance/service-accounts/default/token", self.patience()).await
    }

    pub(super) async fn project(&self) -> Option<String> {
        if !self.is_expected {
            return None;
        }
        self.get("project/project-id", PATIENCE_FOR_PROJECT).await.ok()
    }

    async fn get(&self, path: &str, patience: Duration) -> Result<String, BoxError> {
        let url = self.url.join(&format!("/computeMetadata/v1/{path}"))?;
        // A proxy would see the token, or answer with its own machine's.
        let http = client_for(&url).no_proxy().build()?;
        let mut last_failure = "no answer".to_owned();
        let asking = async {
            let mut requests = FuturesUnordered::new();
            loop {
                requests.push(ask(&http, &url));
                match timeout(HEDGE_AFTER, requests.select_next_some()).await {
                    Ok(Ok(body)) => return Ok(body),
                    Ok(Err(RequestError::Permanent(cause))) => return Err(cause),
                    Ok(Err(RequestError::Transient(cause))) => {
                        tracing::debug!(cause, "the metadata server is not ready; trying again");
                        last_failure = cause;
                        sleep(PAUSE_AFTER_FAILURE).await;
                    }
                    Err(_silent) => {}
                }
            }
        };
        let answer = timeout(patience, asking).await;
        Ok(answer.unwrap_or_else(|_| Err(format!("tried for {patience:?}: {last_failure}")))?)
    }
}

async fn ask(http: &reqwest::Client, url: &Url) -> Result<String, RequestError> {
    let broken = |error: reqwest::Error| RequestError::Transient(causes(&error.without_url()));
    let reply = http.get(url.clone()).header("metadata-flavor", "Google").send().await.map_err(broken)?;
    let code = reply.status();
    let body = reply.text().await.map_err(broken)?;
    if code == StatusCode::OK {
        return Ok(body);
    }
    let cause = format!("HTTP {code}: {body}");
    let may_pass = code.is_server_error() || matches!(code.as_u16(), 408 | 429);
    Err(if may_pass { RequestError::Transient(cause) } else { RequestError::Permanent(cause) })
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use tokio::time::Instant;

    use super::*;

    /// This sends nothing.
    #[test]
    fn a_server_is_expected_only_where_the_environment_shows_one() {
        for (variable, value, product, address, is_expected) in [
            (HOST_VARIABLE, " ", "ThinkPad\n", DEFAULT_HOST, false),
            (HOST_VARIABLE, "", "Google Compute Engine\n", DEFAULT_HOST, true),
            (HOST_VARIABLE, "127.0.0.1:988", "", "127.0.0.1:988", true),
            ("K_SERVICE", "shop", "", DEFAULT_HOST, true),
        ] {
            let variables = |name: &str| (name == variable).then(|| value.to_owned());
            let server = MetadataServer::locate(variables, product).unwrap();
            assert_eq!((server.address(), server.is_expected), (address, is_expected));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn off_google_cloud_a_token_is_given_up_soon_and_no_project_is_asked_for() {
        let silent = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", silent.local_addr().unwrap()).parse().unwrap();
        let (server, began) = (MetadataServer { url, is_expected: false }, Instant::now());
        assert_eq!((server.project().await, began.elapsed()), (None, Duration::ZERO));
        assert_eq!(server.grant().await.unwrap_err().to_string(), "tried for 3s: no answer");
        assert!(began.elapsed() < Duration::from_secs(4));
    }
}
