//! A loopback HTTP/1.1 proxy in front of an emulator, which counts, delays and breaks requests.
//!
//! The benchmarks include this file alone, so it uses nothing else of the test support.

use std::{
    future::pending,
    mem,
    net::SocketAddr,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use http_body_util::{BodyExt, Full};
use hyper::{
    Response, StatusCode,
    body::{Bytes, Incoming},
    header::{CONTENT_LENGTH, CONTENT_TYPE, HOST, TRANSFER_ENCODING},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo},
};
use parking_lot::Mutex;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpSocket},
    sync::{oneshot, watch},
};

/// A method of Datastore's API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Lookup,
    Commit,
    RunQuery,
    Other,
}

impl Method {
    fn of(path: &str) -> Self {
        match path.rsplit(':').next() {
            Some("lookup") => Self::Lookup,
            Some("commit") => Self::Commit,
            Some("runQuery") => Self::RunQuery,
            _ => Self::Other,
        }
    }
}

/// What a rule sees of a request.
#[derive(Clone, Debug)]
pub struct Request {
    pub method: Method,
    /// `Null` if the body is not JSON.
    pub body: Value,
}

impl Request {
    pub fn is_lookup(&self) -> bool {
        self.method == Method::Lookup
    }

    pub fn is_commit(&self) -> bool {
        self.method == Method::Commit
    }

    /// Whether this commits an `operation`: `insert`, `update`, `upsert` or `delete`.
    pub fn commits(&self, operation: &str) -> bool {
        let mut mutations = self.body["mutations"].as_array().into_iter().flatten();
        mutations.any(|mutation| mutation.get(operation).is_some())
    }
}

type Rewrite = Arc<dyn Fn(&[u8]) -> Vec<u8> + Send + Sync>;

/// What the proxy does with a request.
#[derive(Clone)]
pub enum Action {
    Pass,
    /// Cut the connection. The emulator never sees the request.
    DropRequest,
    /// Forward the request, then cut the connection instead of replying.
    LoseReply,
    /// Neither forward nor reply, and keep the connection open.
    Hang,
    /// Forward the request, never reply, and keep the connection open.
    HangReply,
    /// Forward the request after this time. The client gets the reply if it still waits.
    Delay(Duration),
    /// Forward the request on the signal. The client gets the reply if it still waits.
    HoldUntil(Signal),
    /// Cut the connection now, and forward the request after this time.
    DeliverAfter(Duration),
    /// Cut the connection now, and forward the request on the signal.
    DeliverOn(Signal),
    /// Reply with this status and body. The emulator never sees the request.
    Answer(u16, String),
    RewriteRequest(Rewrite),
    RewriteReply(Rewrite),
}

impl Action {
    /// Answers with an error in Google's format, such as `error(503, "UNAVAILABLE")`.
    pub fn error(code: u16, status: &str) -> Self {
        let error = json!({"code": code, "status": status, "message": "injected by the proxy"});
        Self::Answer(code, json!({"error": error}).to_string())
    }

    /// Edits the request's JSON.
    pub fn rewrite_request(edit: impl Fn(&mut Value) + Send + Sync + 'static) -> Self {
        Self::RewriteRequest(json_rewrite(edit))
    }

    /// Edits the reply's JSON.
    pub fn rewrite_reply(edit: impl Fn(&mut Value) + Send + Sync + 'static) -> Self {
        Self::RewriteReply(json_rewrite(edit))
    }

    /// Replaces the reply's bytes, for example by their first half.
    pub fn rewrite_reply_bytes(edit: impl Fn(&[u8]) -> Vec<u8> + Send + Sync + 'static) -> Self {
        Self::RewriteReply(Arc::new(edit))
    }
}

fn json_rewrite(edit: impl Fn(&mut Value) + Send + Sync + 'static) -> Rewrite {
    Arc::new(move |bytes| {
        let mut body = serde_json::from_slice(bytes).expect("the body to rewrite should be JSON");
        edit(&mut body);
        body.to_string().into_bytes()
    })
}

/// Happens once, and can be awaited from any runtime.
#[derive(Clone, Default)]
struct Event(watch::Sender<bool>);

impl Event {
    fn set(&self) {
        self.0.send_replace(true);
    }

    async fn wait(&self) {
        let _ = self.0.subscribe().wait_for(|&set| set).await;
    }

    async fn expect(&self, what: &str) {
        let waited = tokio::time::timeout(Duration::from_secs(60), self.wait()).await;
        assert!(waited.is_ok(), "waited a minute in vain for {what}");
    }
}

/// Lets a request go that the proxy holds back.
#[derive(Clone, Default)]
pub struct Signal {
    sent: Event,
    delivered: Event,
}

impl Signal {
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets the held requests go, and all later ones.
    pub fn send(&self) {
        self.sent.set();
    }

    /// Sends the signal, and waits until the emulator has answered a held request.
    pub async fn deliver(&self) {
        self.send();
        self.delivered.expect("a held request to be delivered").await;
    }
}

/// Tells whether an action given to [`Proxy::once`] has met its request.
pub struct Fault(Event);

impl Fault {
    pub fn has_fired(&self) -> bool {
        *self.0.0.borrow()
    }

    /// Waits until the request has reached the proxy. The emulator may not have seen it yet.
    pub async fn fired(&self) {
        self.0.expect("a request that matches the fault").await;
    }
}

/// Requests that reached the proxy, and the operations billed for those that succeeded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub lookups: usize,
    pub commits: usize,
    pub queries: usize,
    pub others: usize,
    /// Keys looked up, found or not, and query results; a query costs at least one.
    pub reads: usize,
    pub writes: usize,
    pub deletes: usize,
}

impl Counts {
    pub fn requests(&self) -> usize {
        self.lookups + self.commits + self.queries + self.others
    }

    fn receive(&mut self, method: Method) {
        *match method {
            Method::Lookup => &mut self.lookups,
            Method::Commit => &mut self.commits,
            Method::RunQuery => &mut self.queries,
            Method::Other => &mut self.others,
        } += 1;
    }

    fn bill(&mut self, method: Method, request: &[u8], reply: &[u8]) {
        let outline = |body| serde_json::from_slice::<Outline>(body).unwrap_or_default();
        match method {
            Method::Lookup => self.reads += outline(request).keys.len(),
            // A keys-only query is billed as one read.
            Method::RunQuery if !outline(request).query.projection.is_empty() => self.reads += 1,
            Method::RunQuery => self.reads += outline(reply).batch.entity_results.len().max(1),
            Method::Commit => {
                for mutation in outline(request).mutations {
                    match mutation.delete {
                        Some(_) => self.deletes += 1,
                        None => self.writes += 1,
                    }
                }
            }
            Method::Other => {}
        }
    }
}

/// The parts of a body that are billed. Skipping the rest keeps the relay cheap.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Outline {
    keys: Vec<IgnoredAny>,
    mutations: Vec<Mutation>,
    query: Query,
    batch: Batch,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Query {
    projection: Vec<IgnoredAny>,
}

#[derive(Deserialize)]
struct Mutation {
    delete: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Batch {
    entity_results: Vec<IgnoredAny>,
}

type OfRequest<T> = Box<dyn Fn(&Request) -> T + Send + Sync>;

#[derive(Default)]
struct Faults {
    cut: bool,
    once: Vec<(OfRequest<bool>, Action, Event)>,
    rule: Option<OfRequest<Action>>,
}

impl Faults {
    fn choose(&mut self, method: Method, body: &[u8]) -> Action {
        if self.cut {
            return Action::DropRequest;
        }
        if self.once.is_empty() && self.rule.is_none() {
            return Action::Pass;
        }
        let request = Request { method, body: serde_json::from_slice(body).unwrap_or_default() };
        if let Some(index) = self.once.iter().position(|(matches, ..)| matches(&request)) {
            let (_, action, fired) = self.once.remove(index);
            fired.set();
            return action;
        }
        self.rule.as_ref().map_or(Action::Pass, |rule| rule(&request))
    }
}

/// The proxy. It has its own thread, so a test that blocks does not stall it, and stops when dropped.
pub struct Proxy {
    address: SocketAddr,
    relay: Arc<Relay>,
    stop: Event,
    thread: Option<thread::JoinHandle<()>>,
}

impl Proxy {
    /// Starts a proxy on a free loopback port, in front of the emulator at `host:port`.
    pub fn start(upstream: &str) -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = socket.local_addr().unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let listener = {
            let _context = runtime.enter();
            // The usual backlog of 128 would cost a burst of connections a second's retry.
            socket.listen(4096).unwrap()
        };
        let (relay, stop) = (Arc::new(Relay::new(upstream)), Event::default());
        runtime.spawn(relay.clone().serve(listener));
        let stopped = stop.clone();
        let thread = Some(thread::spawn(move || runtime.block_on(stopped.wait())));
        Self { address, relay, stop, thread }
    }

    /// The proxy's own `host:port`.
    pub fn host(&self) -> String {
        self.address.to_string()
    }

    pub fn counts(&self) -> Counts {
        *self.relay.counts.lock()
    }

    /// Returns the counts and starts them again from zero.
    pub fn take_counts(&self) -> Counts {
        mem::take(&mut self.relay.counts.lock())
    }

    /// Delays each request and each reply by this time, so a round trip by twice as much.
    pub fn set_delay(&self, one_way: Duration) {
        *self.relay.delay.lock() = one_way;
    }

    /// Replaces the rule that chooses the action for each request.
    pub fn set_rule(&self, rule: impl Fn(&Request) -> Action + Send + Sync + 'static) {
        self.relay.faults.lock().rule = Some(Box::new(rule));
    }

    /// Applies `action` to the next request that matches, ahead of the rule. Several can be queued.
    pub fn once(&self, matches: impl Fn(&Request) -> bool + Send + Sync + 'static, action: Action) -> Fault {
        let fired = Event::default();
        self.relay.faults.lock().once.push((Box::new(matches), action, fired.clone()));
        Fault(fired)
    }

    /// Drops every request, and the replies still on their way, until [`heal`](Self::heal).
    pub fn cut(&self) {
        self.relay.faults.lock().cut = true;
    }

    /// Waits until one more request has reached the proxy, even if it is then dropped.
    pub async fn next_request(&self) {
        let before = self.counts().requests();
        super::eventually("another request", async || self.counts().requests() > before).await;
    }

    /// Ends a cut and forgets the rule and all `once` actions. The delay stays, and what hangs goes on hanging.
    pub fn heal(&self) {
        *self.relay.faults.lock() = Faults::default();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.stop.set();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// The reply, or `None` to cut the connection.
type Outcome = Option<Response<Bytes>>;

struct Relay {
    upstream: String,
    http: Client<HttpConnector, Full<Bytes>>,
    /// Beyond these, requests are dropped. A frozen emulator would otherwise collect a connection
    /// for each retry, and on a busy machine never work them off.
    unanswered: tokio::sync::Semaphore,
    counts: Mutex<Counts>,
    faults: Mutex<Faults>,
    delay: Mutex<Duration>,
    in_transit: mpsc::Sender<(Instant, oneshot::Sender<()>)>,
}

impl Relay {
    fn new(upstream: &str) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        // Tokio's timer rounds up to milliseconds, a tenth of the benchmark's delay, so a thread
        // keeps this time. One delay for all means that arrivals are due in the order of the queue.
        let (in_transit, arrivals) = mpsc::channel::<(Instant, oneshot::Sender<()>)>();
        thread::spawn(move || {
            for (due, arrived) in arrivals {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                let _ = arrived.send(());
            }
        });
        Self {
            upstream: upstream.to_owned(),
            http: Client::builder(TokioExecutor::new()).build(connector),
            unanswered: tokio::sync::Semaphore::new(200),
            counts: Mutex::default(),
            faults: Mutex::default(),
            delay: Mutex::default(),
            in_transit,
        }
    }

    async fn serve(self: Arc<Self>, listener: TcpListener) {
        loop {
            let (stream, _) = listener.accept().await.expect("the proxy should accept a connection");
            let _ = stream.set_nodelay(true);
            let relay = self.clone();
            let service = service_fn(move |request| {
                let outcome = relay.clone().receive(request);
                // On an error hyper closes the connection without a reply.
                async { outcome.await.map(|reply| reply.map(Full::new)).ok_or("cut") }
            });
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        }
    }

    async fn receive(self: Arc<Self>, request: hyper::Request<Incoming>) -> Outcome {
        let (head, body) = request.into_parts();
        let request = hyper::Request::from_parts(head, body.collect().await.ok()?.to_bytes());
        let method = Method::of(request.uri().path());
        self.counts.lock().receive(method);
        let action = self.faults.lock().choose(method, request.body());

        // A task of its own, because a request on the wire lands even if its sender has gone.
        let delivery = tokio::spawn(self.clone().deliver(request, action.clone()));
        let reply = match action {
            Action::DropRequest | Action::DeliverAfter(_) | Action::DeliverOn(_) => None,
            Action::Hang | Action::HangReply => pending().await,
            Action::LoseReply => delivery.await.ok().and(None),
            _ => delivery.await.ok()?,
        };
        reply.filter(|_| !self.faults.lock().cut)
    }

    async fn deliver(self: Arc<Self>, request: hyper::Request<Bytes>, action: Action) -> Outcome {
        self.travel().await;
        let reply = match action {
            Action::DropRequest | Action::Hang => None,
            Action::Pass | Action::LoseReply | Action::HangReply => self.forward(request).await,
            Action::Delay(time) | Action::DeliverAfter(time) => {
                tokio::time::sleep(time).await;
                self.forward(request).await
            }
            Action::HoldUntil(signal) | Action::DeliverOn(signal) => {
                signal.sent.wait().await;
                self.forward(request).await.inspect(|_| signal.delivered.set())
            }
            Action::Answer(status, body) => {
                let content_type = if body.starts_with('{') { "application/json" } else { "text/html" };
                let head = Response::builder().status(status).header(CONTENT_TYPE, content_type);
                Some(head.body(body.into()).expect("the status to answer with should be valid"))
            }
            Action::RewriteRequest(edit) => self.forward(request.map(|body| edit(&body).into())).await,
            Action::RewriteReply(edit) => Some(self.forward(request).await?.map(|body| edit(&body).into())),
        };
        self.travel().await;
        reply
    }

    async fn forward(&self, mut request: hyper::Request<Bytes>) -> Outcome {
        let _slot = self.unanswered.try_acquire().ok()?;
        let (method, sent) = (Method::of(request.uri().path()), request.body().clone());
        *request.uri_mut() = format!("http://{}{}", self.upstream, request.uri()).parse().ok()?;
        forget_framing(request.headers_mut());
        let (mut head, body) = self.http.request(request.map(Full::new)).await.ok()?.into_parts();
        let body = body.collect().await.ok()?.to_bytes();
        forget_framing(&mut head.headers);
        if head.status == StatusCode::OK {
            self.counts.lock().bill(method, &sent, &body);
        }
        Some(Response::from_parts(head, body))
    }

    async fn travel(&self) {
        let delay = *self.delay.lock();
        if !delay.is_zero() {
            let (arrived, arrival) = oneshot::channel();
            let _ = self.in_transit.send((Instant::now() + delay, arrived));
            let _ = arrival.await;
        }
    }
}

/// Hyper sets these again, to suit the next hop and a body that may have been rewritten.
fn forget_framing(headers: &mut hyper::HeaderMap) {
    for name in [HOST, CONTENT_LENGTH, TRANSFER_ENCODING] {
        headers.remove(name);
    }
}
