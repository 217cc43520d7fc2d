//! Caches the OAuth access token, and refreshes it in the background so that requests rarely wait for
//! one.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use reqwest::header::HeaderValue;
use tokio::sync::watch;

use super::printable::causes;
use crate::host::{Clock, Moment};
use crate::store::{Failure, StoreError};

/// What a token has to permit.
pub(super) const SCOPE: &str = "https://www.googleapis.com/auth/datastore";
/// How soon a token is asked for again, while the last one still works.
const MIN_REFRESH_GAP: Duration = Duration::from_secs(1);
/// After a failed refresh, the pause grows with the time that is left, up to this.
const MAX_REFRESH_GAP: Duration = Duration::from_secs(30);
/// How often a token whose life is not known is asked for again.
const UNKNOWN_LIFE_REFRESH: Duration = Duration::from_mins(5);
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
    /// A token whose life is not known. Its provider is asked again after five minutes, and when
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
    /// A fetch gets at least this long, whatever the request timeout.
    min_limit: Duration,
    fetch: Arc<dyn Fn() -> BoxFuture<'static, Result<AccessToken, BoxError>> + Send + Sync>,
}

pub(super) type BoxError = Box<dyn std::error::Error + Send + Sync>;

impl TokenSource {
    pub(super) fn new<F>(
        failure: String,
        remedy: &'static str,
        fetch: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<AccessToken, BoxError>> + Send + 'static,
    {
        Self { failure, remedy, min_limit: Duration::ZERO, fetch: Arc::new(move || Box::pin(fetch())) }
    }

    /// For a source that retries for `patience`. It is left to give up by itself, since it knows why.
    pub(super) fn retrying_for(self, patience: Duration) -> Self {
        Self { min_limit: patience + Duration::from_secs(1), ..self }
    }

    /// The caller's own.
    pub(crate) fn custom<F, E>(provider: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<AccessToken, E>> + Send + 'static,
        E: Into<BoxError>,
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

struct CurrentToken {
    bearer: HeaderValue,
    refresh_at: Moment,
    good_until: Moment,
}

type Fetched = Result<HeaderValue, StoreError>;

struct TokenCache {
    current: CurrentToken,
    /// The latest fetch. It is under way for as long as its sender lives.
    fetch: Option<watch::Receiver<Option<Fetched>>>,
}

/// The current token. Requests renew it in the background from half of its life on, one fetch at a time.
pub(super) struct Tokens {
    fetcher: Arc<Fetcher>,
    state: Arc<Mutex<TokenCache>>,
}

struct Fetcher {
    source: TokenSource,
    clock: Arc<dyn Clock>,
    /// The timeout of one request to Datastore.
    timeout: Duration,
}

impl Fetcher {
    async fn fetch(&self, limit: Duration) -> Result<CurrentToken, StoreError> {
        let Self { source, clock, .. } = self;
        let failed = |cause: &str| source.error(Failure::Credentials, cause);
        let (asked, limit) = (clock.now(), limit.max(source.min_limit));
        let token = tokio::time::timeout(limit, (source.fetch)())
            .await
            .map_err(|_| source.too_slow(Failure::Unsent, limit))?
            .map_err(|cause| {
                let message = failed(&causes(&*cause)).to_string();
                StoreError::new(Failure::Credentials, crate::Cause::new(message, cause))
            })?;
        let refresh = token.life.map_or(UNKNOWN_LIFE_REFRESH, |life| (life / 2).max(MIN_REFRESH_GAP));
        let good = token.life.map_or(Duration::MAX, |life| life - EXPIRY_MARGIN.min(life / 10));
        Ok(CurrentToken {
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
        let current =
            fetcher.fetch(timeout).await.map_err(|error| crate::Error::Credentials(error.message))?;
        Ok(Self { fetcher, state: Arc::new(Mutex::new(TokenCache { current, fetch: None })) })
    }

    /// The `Authorization` header. It waits only if the last token has run out.
    pub(super) async fn bearer(&self) -> Fetched {
        let fetch = {
            let mut state = self.state.lock();
            let now = self.fetcher.clock.now();
            if now < state.current.good_until {
                if now >= state.current.refresh_at {
                    self.refresh(&mut state);
                }
                return Ok(state.current.bearer.clone());
            }
            self.refresh(&mut state)
        };
        self.outcome(fetch).await
    }

    /// A header to try in place of one that Datastore turned down, if there is another.
    pub(super) async fn replace(&self, rejected: &HeaderValue) -> Result<Option<HeaderValue>, StoreError> {
        let fetch = {
            let mut state = self.state.lock();
            if state.current.bearer != rejected {
                return Ok(Some(state.current.bearer.clone()));
            }
            self.refresh(&mut state)
        };
        Ok(Some(self.outcome(fetch).await?).filter(|fresh| fresh != rejected))
    }

    fn refresh(&self, state: &mut TokenCache) -> watch::Receiver<Option<Fetched>> {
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
            let now = fetcher.clock.now();
            let gap =
                (state.current.good_until.saturating_sub(now) / 10).clamp(MIN_REFRESH_GAP, MAX_REFRESH_GAP);
            state.current.refresh_at = now.saturating_add(gap);
            state.fetch = None;
            done.send_replace(Some(fetched.map(|current| {
                state.current = current;
                state.current.bearer.clone()
            })));
        });
        state.fetch.insert(fetch).clone()
    }

    /// Gives up before the request's own timeout, so that the request is known to be unsent.
    async fn outcome(&self, mut fetch: watch::Receiver<Option<Fetched>>) -> Fetched {
        let (source, limit) = (&self.fetcher.source, self.fetcher.timeout.mul_f64(0.6));
        match tokio::time::timeout(limit, fetch.wait_for(Option::is_some)).await {
            Ok(done) => (done.ok().and_then(|fetched| fetched.clone()))
                .unwrap_or_else(|| Err(source.error(Failure::Unsent, "the fetch was cut off"))),
            Err(_) => Err(source.too_slow(Failure::Unsent, limit)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use tokio::time::{Instant, sleep};

    use super::*;
    use crate::host::TokioClock;

    const TIMEOUT: Duration = Duration::from_secs(5);
    const MINUTE: Duration = Duration::from_mins(1);

    /// Tokens that last an hour and are numbered from 0. `script` gives each fetch its delay, and
    /// says whether it succeeds.
    async fn start(script: fn(usize) -> (Duration, bool)) -> crate::Result<(Tokens, Arc<AtomicUsize>)> {
        let fetches = Arc::new(AtomicUsize::new(0));
        let counter = fetches.clone();
        let source = TokenSource::custom(move || {
            let number = counter.fetch_add(1, Ordering::Relaxed);
            async move {
                let (delay, succeeds) = script(number);
                sleep(delay).await;
                succeeds.then(|| AccessToken::new(number.to_string()).expires_in(60 * MINUTE)).ok_or("down")
            }
        });
        Ok((Tokens::start(source, Arc::new(TokioClock::new()), TIMEOUT).await?, fetches))
    }

    /// Asks once a second for `span`, and checks that no answer had to wait.
    async fn keep_asking(tokens: &Tokens, span: Duration) -> HeaderValue {
        let end = Instant::now() + span;
        loop {
            let asked = Instant::now();
            let bearer = tokens.bearer().await.unwrap();
            assert_eq!(asked.elapsed(), Duration::ZERO);
            if asked >= end {
                return bearer;
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_refresh_happens_ahead_and_delays_no_request() {
        let (tokens, fetches) =
            start(|number| (TIMEOUT * if number == 0 { 0 } else { 2 }, true)).await.unwrap();
        assert_eq!(keep_asking(&tokens, 29 * MINUTE).await, "Bearer 0");
        assert_eq!(keep_asking(&tokens, 2 * MINUTE).await, "Bearer 1");
        assert_eq!(fetches.load(Ordering::Relaxed), 2);
    }

    #[tokio::test(start_paused = true)]
    async fn failing_refreshes_are_paced_and_leave_the_old_token_in_use() {
        let (tokens, fetches) = start(|number| (Duration::ZERO, number == 0)).await.unwrap();
        assert_eq!(keep_asking(&tokens, 59 * MINUTE).await, "Bearer 0");
        assert!((30..100).contains(&fetches.load(Ordering::Relaxed)), "{fetches:?}");
        sleep(MINUTE).await;
        let error = tokens.bearer().await.unwrap_err();
        assert!(error.kind == Failure::Credentials && error.message.contains("down"), "{error:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_hung_refresh_is_given_up_and_tried_again() {
        let (tokens, _) = start(|number| (MINUTE * if number == 1 { 999 } else { 0 }, true)).await.unwrap();
        assert_eq!(keep_asking(&tokens, 32 * MINUTE).await, "Bearer 2");
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_without_a_token_fails_as_unsent_while_the_fetch_goes_on() {
        let (tokens, _) = start(|number| (TIMEOUT * u32::from(number > 0), true)).await.unwrap();
        sleep(61 * MINUTE).await;
        let asked = Instant::now();
        assert_eq!(tokens.bearer().await.unwrap_err().kind, Failure::Unsent);
        assert!(asked.elapsed() < TIMEOUT);
        assert_eq!(tokens.bearer().await.unwrap(), "Bearer 1");
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_provider_fails_the_start_within_the_timeout() {
        let began = Instant::now();
        let Err(crate::Error::Credentials(message)) = start(|_| (MINUTE, true)).await else {
            panic!("started")
        };
        assert!(message.contains("no answer within 5.0s") && began.elapsed() <= TIMEOUT, "{message}");
    }
}
