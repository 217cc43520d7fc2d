//! Keeps an access token at hand, so that requests rarely wait for one.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use reqwest::header::HeaderValue;
use tokio::sync::watch;

use crate::host::{Clock, Moment};
use crate::store::{Failure, StoreError};

/// How soon a token is asked for again, while the last one still works.
const MIN_REFRESH_GAP: Duration = Duration::from_secs(1);
/// How often a token whose life is not known is asked for again.
const UNKNOWN_LIFE_REFRESH: Duration = Duration::from_secs(60);
/// A token is not sent in the last of its life, or it could expire on the way.
const EXPIRY_MARGIN: Duration = Duration::from_secs(10);
/// A fetch outlives the request that began it, so that a slow provider still gets to answer.
const FETCH_TIMEOUT_FACTOR: u32 = 3;

/// An OAuth 2.0 access token with the `datastore` or `cloud-platform` scope. `Debug` does not show it.
#[derive(Clone)]
pub struct AccessToken {
    secret: String,
    life: Option<Duration>,
}

impl AccessToken {
    /// A token whose life is not known. Its provider is asked again every minute, and when
    /// Datastore turns it down.
    pub fn new(secret: impl Into<String>) -> Self {
        Self { secret: secret.into(), life: None }
    }

    /// Says how much longer the token is good for. Its provider is asked again after half of that.
    #[must_use]
    pub fn expires_in(self, life: Duration) -> Self {
        Self { life: Some(life), ..self }
    }

    fn header(&self) -> Result<HeaderValue, String> {
        let secret = self.secret.trim_start();
        let secret = secret.strip_prefix("Bearer ").unwrap_or(secret).trim();
        let mut header = HeaderValue::try_from(format!("Bearer {secret}"))
            .ok()
            .filter(|_| !secret.is_empty() && secret.bytes().all(|byte| byte.is_ascii_graphic()))
            .ok_or("the access token is empty, or has spaces or characters that no token has")?;
        header.set_sensitive(true);
        Ok(header)
    }
}

impl fmt::Debug for AccessToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AccessToken").field("life", &self.life).finish_non_exhaustive()
    }
}

/// Gets a token, never from a cache of its own if it can help it.
#[derive(Clone)]
pub(crate) struct TokenSource {
    /// What a failure is reported as, before its cause.
    failure: String,
    /// What to do about it.
    remedy: &'static str,
    fetch: Arc<dyn Fn() -> BoxFuture<'static, Result<AccessToken, Cause>> + Send + Sync>,
}

pub(super) type Cause = Box<dyn std::error::Error + Send + Sync>;

impl TokenSource {
    pub(super) fn new<F>(
        failure: String,
        remedy: &'static str,
        fetch: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<AccessToken, Cause>> + Send + 'static,
    {
        Self { failure, remedy, fetch: Arc::new(move || Box::pin(fetch())) }
    }

    /// The caller's own.
    pub(crate) fn custom<F, E>(provider: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<AccessToken, E>> + Send + 'static,
        E: Into<Cause>,
    {
        Self::new("no usable access token was supplied".to_owned(), "check where it comes from", move || {
            let token = provider();
            async move { token.await.map_err(Into::into) }
        })
    }

    fn error(&self, kind: Failure, cause: &str) -> StoreError {
        StoreError::new(kind, format!("{} ({cause}); {}", self.failure, self.remedy))
    }

    fn too_slow(&self, kind: Failure, limit: Duration) -> StoreError {
        self.error(kind, &format!("no answer within {limit:.1?}"))
    }
}

impl fmt::Debug for TokenSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TokenSource").finish_non_exhaustive()
    }
}

struct Held {
    bearer: HeaderValue,
    refresh_at: Moment,
    good_until: Moment,
}

type Fetched = Result<HeaderValue, StoreError>;

struct State {
    held: Held,
    /// The latest fetch. It is under way for as long as its sender lives.
    fetch: Option<watch::Receiver<Option<Fetched>>>,
}

/// The current token. Requests renew it in the background from half of its life on, one fetch at a time.
pub(super) struct Tokens {
    fetcher: Arc<Fetcher>,
    state: Arc<Mutex<State>>,
}

struct Fetcher {
    source: TokenSource,
    clock: Arc<dyn Clock>,
    /// The timeout of one request to Datastore.
    timeout: Duration,
}

impl Fetcher {
    async fn fetch(&self, limit: Duration) -> Result<Held, StoreError> {
        let Self { source, clock, .. } = self;
        let failed = |cause: &str| source.error(Failure::Credentials, cause);
        let asked = clock.now();
        let token = tokio::time::timeout(limit, (source.fetch)())
            .await
            .map_err(|_| source.too_slow(Failure::Transient, limit))?
            .map_err(|cause| failed(&super::status::causes(&*cause)))?;
        let refresh = token.life.map_or(UNKNOWN_LIFE_REFRESH, |life| (life / 2).max(MIN_REFRESH_GAP));
        let good = token.life.map_or(Duration::MAX, |life| life - EXPIRY_MARGIN.min(life / 10));
        Ok(Held {
            bearer: token.header().map_err(|problem| failed(&problem))?,
            refresh_at: asked.saturating_add(refresh),
            good_until: asked.saturating_add(good),
        })
    }
}

impl Tokens {
    /// Gets the first token, so that missing credentials show at start-up and not under a lease.
    pub(super) async fn start(
        source: TokenSource,
        clock: Arc<dyn Clock>,
        timeout: Duration,
    ) -> crate::Result<Self> {
        let fetcher = Arc::new(Fetcher { source, clock, timeout });
        let held = fetcher.fetch(timeout).await.map_err(|error| crate::Error::Credentials(error.message))?;
        Ok(Self { fetcher, state: Arc::new(Mutex::new(State { held, fetch: None })) })
    }

    /// The `Authorization` header. It waits only if the last token has run out.
    pub(super) async fn bearer(&self) -> Fetched {
        let fetch = {
            let mut state = self.state.lock();
            let now = self.fetcher.clock.now();
            if now < state.held.good_until {
                if now >= state.held.refresh_at {
                    self.refresh(&mut state);
                }
                return Ok(state.held.bearer.clone());
            }
            self.refresh(&mut state)
        };
        self.outcome(fetch).await
    }

    /// A header to try in place of one that Datastore turned down, if there is another.
    pub(super) async fn replace(&self, rejected: &HeaderValue) -> Result<Option<HeaderValue>, StoreError> {
        let fetch = {
            let mut state = self.state.lock();
            if state.held.bearer != rejected {
                return Ok(Some(state.held.bearer.clone()));
            }
            self.refresh(&mut state)
        };
        Ok(Some(self.outcome(fetch).await?).filter(|fresh| fresh != rejected))
    }

    fn refresh(&self, state: &mut State) -> watch::Receiver<Option<Fetched>> {
        let under_way = |fetch: &&watch::Receiver<Option<Fetched>>| fetch.has_changed().is_ok();
        if let Some(fetch) = state.fetch.as_ref().filter(under_way) {
            return fetch.clone();
        }
        let (done, fetch) = watch::channel(None);
        let (fetcher, shared) = (self.fetcher.clone(), self.state.clone());
        tokio::spawn(async move {
            let fetched = fetcher.fetch(fetcher.timeout.saturating_mul(FETCH_TIMEOUT_FACTOR)).await;
            if let Err(error) = &fetched {
                tracing::warn!(%error, "could not refresh the access token");
            }
            let mut state = shared.lock();
            state.held.refresh_at = fetcher.clock.now().saturating_add(MIN_REFRESH_GAP);
            state.fetch = None;
            done.send_replace(Some(fetched.map(|held| {
                state.held = held;
                state.held.bearer.clone()
            })));
        });
        state.fetch.insert(fetch).clone()
    }

    /// Gives up before the request's own timeout, so that the request is known to be unsent.
    async fn outcome(&self, mut fetch: watch::Receiver<Option<Fetched>>) -> Fetched {
        let (source, limit) = (&self.fetcher.source, self.fetcher.timeout.mul_f64(0.6));
        match tokio::time::timeout(limit, fetch.wait_for(Option::is_some)).await {
            Ok(done) => (done.ok().and_then(|fetched| fetched.clone()))
                .unwrap_or_else(|| Err(source.error(Failure::Transient, "the fetch was cut off"))),
            Err(_) => Err(source.too_slow(Failure::Transient, limit)),
        }
    }
}
