//! The tower layer that runs a request once for each `Idempotency-Key`, and replays its response.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::OriginalUri;
use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Request, Response, StatusCode};
use http_body::Body;
use sha2::{Digest, Sha256};
use tower::Service;

use super::ResponseBody;
use super::layer::{Extractor, service_items, service_of, take_ready};
use super::problem::{problem, problem_for};
use super::replay::{MAX_STORED_BODY, StoredResponse};
use crate::Error;
use crate::idempotency::{Attempt, Begun, Idempotency, IfInterrupted, Running};

const MAX_KEY_BYTES: usize = 255;
/// As axum's own default.
const DEFAULT_MAX_REQUEST_BYTES: usize = 2 << 20;
/// As long as Cloud Run lets any request take.
const DEFAULT_MAX_RUN_TIME: Duration = Duration::from_hours(1);

/// Runs a request once for each `Idempotency-Key`, and replays its status, headers and body.
///
/// | Request | Response |
/// |---|---|
/// | `GET`, `HEAD`, `OPTIONS`, `TRACE` | The service's, every time |
/// | First with its key | The service's |
/// | A repeat | The stored one, with `Idempotent-Replayed: true` |
/// | No key, or one above 255 bytes | 400 |
/// | No identity | 401 |
/// | A duplicate is in progress | 409 |
/// | A repeat whose response had more than 950,000 bytes | 410 |
/// | A body above [`max_request_bytes`](Self::max_request_bytes) | 413 |
/// | Same key, other method, URL or [body](Self::fingerprint) | 422 |
/// | Interrupted earlier, under [`IfInterrupted::Refuse`] | 500 |
/// | The store cannot be reached, or [`max_run_time`](Self::max_run_time) has passed | 503 |
///
/// The service finds its [`Attempt`] among the request's extensions. It runs to its end even if the
/// client disconnects, and [`Client::shutdown`](crate::Client::shutdown) waits for that. It is
/// stopped only if its lease is lost or its time is up. Those, a panic, a service's `Err`, a 408 and any
/// 5xx count as interruptions, as they may have come after the effect. A service that knows better
/// calls [`Attempt::nothing_happened`] before it answers with an error, which frees the key.
///
/// Cookies and headers marked as sensitive are never stored.
#[derive(Clone)]
pub struct IdempotencyLayer {
    operations: Idempotency,
    if_interrupted: IfInterrupted,
    identity: Extractor,
    max_request_bytes: usize,
    max_run_time: Duration,
    keep: Arc<dyn Fn(StatusCode) -> bool + Send + Sync>,
    fingerprint: Option<Arc<Fingerprint>>,
}

type Fingerprint = dyn Fn(&Parts, &[u8]) -> Vec<u8> + Send + Sync;

impl IdempotencyLayer {
    /// `identity` says who is calling, and must come from authentication: whoever has an identity
    /// can replay its responses. Only its hash is stored.
    pub fn new(
        operations: Idempotency,
        if_interrupted: IfInterrupted,
        identity: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self {
            operations,
            if_interrupted,
            identity: Extractor::new(identity),
            max_request_bytes: DEFAULT_MAX_REQUEST_BYTES,
            max_run_time: DEFAULT_MAX_RUN_TIME,
            keep: Arc::new(is_final),
            fingerprint: None,
        }
    }

    /// The largest request body, which is held in memory to be compared. 2 MiB by default.
    #[must_use]
    pub fn max_request_bytes(mut self, bytes: usize) -> Self {
        self.max_request_bytes = bytes;
        self
    }

    /// How long the service may take to give a response and the part of its body that is held back.
    /// After that it is dropped, and the request counts as interrupted. One hour by default.
    #[must_use]
    pub fn max_run_time(mut self, time: Duration) -> Self {
        self.max_run_time = time;
        self
    }

    /// Which responses are stored. Of the others, a 408 or a 5xx is an interruption, and the rest
    /// free the key, so they must mean that a retry is safe.
    ///
    /// By default all are, but those that invite a retry: 5xx, 401, 403, 408, 409, 423, 425 and 429.
    #[must_use]
    pub fn keep_if(mut self, keep: impl Fn(StatusCode) -> bool + Send + Sync + 'static) -> Self {
        self.keep = Arc::new(keep);
        self
    }

    /// Compares what `fingerprint` makes of a request and its body, such as
    /// [`json_fingerprint`](super::json_fingerprint), in place of the body's bytes. The method and
    /// the URL always count. Only a hash is stored.
    ///
    /// After a change of function, a retry of an earlier request can get 422. It never runs again.
    #[must_use]
    pub fn fingerprint(
        mut self,
        fingerprint: impl Fn(&Parts, &[u8]) -> Vec<u8> + Send + Sync + 'static,
    ) -> Self {
        self.fingerprint = Some(Arc::new(fingerprint));
        self
    }

    /// Neither a method nor a URL can hold a space, so the parts cannot run into each other.
    fn digest(&self, head: &Parts, body: &[u8]) -> impl AsRef<[u8]> + use<> {
        // A nested router strips its prefix from the request's own URL.
        let uri = head.extensions.get::<OriginalUri>().map_or(&head.uri, |original| &original.0);
        let target = uri.path_and_query().map_or("", |target| target.as_str());
        let chosen = self.fingerprint.as_ref().map(|fingerprint| fingerprint(head, body));
        Sha256::new()
            .chain_update(format!("{} {target} ", head.method))
            .chain_update(chosen.as_deref().unwrap_or(body))
            .finalize()
    }

    /// The operation's key and the request's body, or why the request cannot be served.
    async fn admit<In>(&self, head: &Parts, body: In) -> Result<(String, Bytes), (StatusCode, String)>
    where
        In: Body<Data = Bytes> + Unpin,
    {
        let anonymous = || (StatusCode::UNAUTHORIZED, "The request does not say who is calling.".to_owned());
        let identity = self.identity.find(head).ok_or_else(anonymous)?;
        let key = idempotency_key(&head.headers).map_err(|detail| (StatusCode::BAD_REQUEST, detail))?;
        let limit = self.max_request_bytes;
        let too_large = || (StatusCode::PAYLOAD_TOO_LARGE, format!("The body is larger than {limit} bytes."));
        if body.size_hint().lower() > limit as u64 {
            return Err(too_large());
        }
        let body = ResponseBody::read(body, limit).await;
        let caller = base16ct::lower::encode_string(&Sha256::digest(identity)[..16]);
        match body.whole() {
            Some(bytes) => Ok((format!("{caller}:{key}"), bytes.clone())),
            None if body.is_over_limit() => Err(too_large()),
            None => Err((StatusCode::BAD_REQUEST, "The body broke off.".to_owned())),
        }
    }

    async fn serve<S, In, Out>(
        self,
        mut inner: S,
        key: String,
        head: Parts,
        body: Bytes,
    ) -> Result<Response<ResponseBody<Out>>, S::Error>
    where
        S: Service<Request<In>, Response = Response<Out>>,
        In: From<Bytes>,
        Out: Body<Data = Bytes> + Unpin,
    {
        let operation = self.operations.key::<StoredResponse>(&key).payload_bytes(self.digest(&head, &body));
        let running = match operation.no_wait().begin(self.if_interrupted).await {
            Ok(Begun::Run(running)) => *running,
            Ok(Begun::Replay(outcome)) => return Ok(outcome.into_value().replay()),
            Err(error) => return Ok(problem_for(error)),
        };
        let mut request = Request::from_parts(head, In::from(body));
        request.extensions_mut().insert(Attempt::clone(&running));
        let (keep, attempt) = (self.keep, Attempt::clone(&running));
        let work = async move {
            let (head, body) = inner.call(request).await?.into_parts();
            let failed = head.status.is_client_error() || head.status.is_server_error();
            if !keep(head.status) || (failed && !attempt.may_have_had_effect()) {
                return Ok((Response::from_parts(head, ResponseBody::unread(body)), None));
            }
            let body = ResponseBody::read(body, MAX_STORED_BODY).await;
            let stored = StoredResponse::new(&head, body.whole().cloned());
            Ok((Response::from_parts(head, body), Some(stored)))
        };
        let worked = match running.supervise(self.max_run_time, work).await {
            Ok(worked) => worked,
            Err(lost) => return Ok(problem_for(lost)),
        };
        let Some(worked) = worked else {
            tracing::error!(key, limit = ?self.max_run_time, "an idempotent request ran out of time");
            log_if_unrecorded(running.interrupt().await);
            return Ok(problem(
                StatusCode::SERVICE_UNAVAILABLE,
                "The request took too long, and was stopped.",
            ));
        };
        conclude(running, worked).await
    }
}

/// Records how the attempt ended. The service has answered, and its caller needs that answer even
/// if it cannot be recorded.
async fn conclude<B, E>(
    running: Running<StoredResponse>,
    worked: Result<(Response<B>, Option<StoredResponse>), E>,
) -> Result<Response<B>, E> {
    let (answer, stored) = match worked {
        Ok((response, stored)) => (Ok(response), stored),
        Err(error) => (Err(error), None),
    };
    let was_declined = answer.as_ref().is_ok_and(|response| !may_follow_effect(response.status()));
    let recorded = match stored {
        Some(stored) => running.complete(stored).await.map(drop),
        None if was_declined || !running.may_have_had_effect() => running.fail().await,
        None => running.interrupt().await,
    };
    log_if_unrecorded(recorded);
    answer
}

fn log_if_unrecorded(recorded: Result<(), Error>) {
    if let Err(error) = recorded {
        tracing::error!(%error, "the end of an idempotent request is not recorded");
    }
}

/// A timeout or a server's error says nothing of how far the work had got.
fn may_follow_effect(status: StatusCode) -> bool {
    status == StatusCode::REQUEST_TIMEOUT || status.is_server_error()
}

fn is_final(status: StatusCode) -> bool {
    !matches!(status.as_u16(), 401 | 403 | 408 | 409 | 423 | 425 | 429 | 500..=599)
}

/// The IETF's draft quotes the key and most clients do not, so both mean the same.
fn idempotency_key(headers: &HeaderMap) -> Result<&str, String> {
    let mut values = headers.get_all("idempotency-key").iter();
    let value = values.next().ok_or("The Idempotency-Key header is missing.")?;
    if values.any(|other| other != value) {
        return Err("There are several Idempotency-Key headers.".to_owned());
    }
    let text = str::from_utf8(value.as_bytes()).map_err(|_| "The Idempotency-Key is not UTF-8.")?.trim();
    let key = text.strip_circumfix('"', '"').unwrap_or(text).trim();
    match key.len() {
        1..=MAX_KEY_BYTES => Ok(key),
        length => {
            Err(format!("The Idempotency-Key is {length} bytes long; it must be 1 to {MAX_KEY_BYTES}."))
        }
    }
}

service_of!(IdempotencyLayer, operations, IdempotencyService);

impl<S, In, Out> Service<Request<In>> for IdempotencyService<S>
where
    S: Service<Request<In>, Response = Response<Out>, Error: Send, Future: Send> + Clone + Send + 'static,
    In: Body<Data = Bytes, Error: Send> + From<Bytes> + Unpin + Send + 'static,
    Out: Body<Data = Bytes, Error: Send> + Unpin + Send + 'static,
{
    service_items!(S, Out);

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (mut inner, layer) = (take_ready(&mut self.inner), self.layer.clone());
        Box::pin(async move {
            if request.method().is_safe() {
                return Ok(inner.call(request).await?.map(ResponseBody::unread));
            }
            let (head, body) = request.into_parts();
            let (key, body) = match layer.admit(&head, body).await {
                Ok(admitted) => admitted,
                Err((status, detail)) => return Ok(problem(status, &detail)),
            };
            let operations = layer.operations.clone();
            let served = operations.run_to_end(layer.serve(inner, key, head, body)).await;
            served.unwrap_or_else(|error| Ok(problem_for(error)))
        })
    }
}
