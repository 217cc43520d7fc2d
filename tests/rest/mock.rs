//! A loopback server that stands in for production Datastore and for Google's token servers.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use datastore_lock::{Client, ClientBuilder, Timestamp};
use http::{HeaderMap, Version};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::task::{JoinHandle, JoinSet};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;

pub const TOKEN: &str = "ya29.secret-token";

#[derive(Clone, Debug)]
pub struct Seen {
    pub version: Version,
    pub path: String,
    pub headers: HeaderMap,
    pub body: String,
}

impl Seen {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn token(&self) -> &str {
        self.header("authorization").and_then(|header| header.strip_prefix("Bearer ")).unwrap_or_default()
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

pub type Reply = http::Response<String>;

pub fn reply(code: u16, body: impl ToString) -> Reply {
    http::Response::builder().status(code).body(body.to_string()).unwrap()
}

pub fn error(code: u16, status: &str, message: &str) -> Reply {
    reply(code, json!({"error": {"code": code, "status": status, "message": message}}))
}

/// Keeps what one client writes. It checks no precondition and lists nothing: tests of those use the emulators.
pub fn datastore() -> impl Fn(&Seen) -> Reply + Send + Sync + 'static {
    let entities = Mutex::new(HashMap::<String, Value>::new());
    move |request| {
        let (body, now, mut entities) = (request.json(), Timestamp::now(), entities.lock());
        let version = now.as_microsecond().to_string();
        if let Some(keys) = body["keys"].as_array() {
            let found: Vec<_> = keys.iter().filter_map(|key| entities.get(&key.to_string())).collect();
            let absent = keys.iter().filter(|key| !entities.contains_key(&key.to_string()));
            let missing: Vec<_> = absent.map(|key| json!({"entity": {"key": key}})).collect();
            return reply(200, json!({"found": found, "missing": missing, "readTime": now}));
        }
        if request.path.ends_with(":runQuery") {
            return reply(200, json!({"batch": {"moreResults": "NO_MORE_RESULTS", "readTime": now}}));
        }
        let mut results = Vec::new();
        for mutation in body["mutations"].as_array().unwrap() {
            match ["insert", "update", "upsert"].into_iter().find_map(|name| mutation.get(name)) {
                Some(entity) => entities.insert(
                    entity["key"].to_string(),
                    json!({"entity": entity, "version": version, "updateTime": now}),
                ),
                None => entities.remove(&mutation["delete"].to_string()),
            };
            results.push(json!({"version": version, "updateTime": now}));
        }
        reply(200, json!({"mutationResults": results, "commitTime": now}))
    }
}

struct Shared {
    handler: Box<dyn Fn(&Seen) -> Reply + Send + Sync>,
    seen: Mutex<Vec<Seen>>,
}

pub struct Mock {
    pub url: String,
    shared: Arc<Shared>,
    connections: Arc<Mutex<JoinSet<()>>>,
    listener: JoinHandle<()>,
}

impl Mock {
    pub async fn start(handler: impl Fn(&Seen) -> Reply + Send + Sync + 'static) -> Self {
        Self::on(TcpListener::bind("127.0.0.1:0").await.unwrap(), handler)
    }

    pub fn on(socket: TcpListener, handler: impl Fn(&Seen) -> Reply + Send + Sync + 'static) -> Self {
        Self::listen(socket, None, Box::new(handler))
    }

    /// Serves HTTP/2 and HTTP/1.1 over TLS, with a new key. Also returns its certificate, as PEM.
    pub async fn with_tls(handler: impl Fn(&Seen) -> Reply + Send + Sync + 'static) -> (Self, String) {
        let key = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let mut config = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(
                vec![key.cert.der().clone()],
                key.signing_key.serialize_der().try_into().unwrap(),
            )
            .unwrap();
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        (Self::listen(socket, Some(Arc::new(config).into()), Box::new(handler)), key.cert.pem())
    }

    fn listen(
        socket: TcpListener,
        tls: Option<TlsAcceptor>,
        handler: Box<dyn Fn(&Seen) -> Reply + Send + Sync>,
    ) -> Self {
        let url =
            format!("{}://{}", if tls.is_some() { "https" } else { "http" }, socket.local_addr().unwrap());
        let shared = Arc::new(Shared { handler, seen: Mutex::default() });
        let connections = Arc::new(Mutex::new(JoinSet::new()));
        let (state, open) = (shared.clone(), connections.clone());
        let listener = tokio::spawn(async move {
            loop {
                let (stream, _) = socket.accept().await.unwrap();
                stream.set_zero_linger().unwrap();
                let (tls, state) = (tls.clone(), state.clone());
                open.lock().spawn(async move {
                    let Some(tls) = tls else { return serve(stream, state).await };
                    if let Ok(stream) = tls.accept(stream).await {
                        serve(stream, state).await;
                    }
                });
            }
        });
        Self { url, shared, connections, listener }
    }

    /// The requests since the last call.
    pub fn take_seen(&self) -> Vec<Seen> {
        std::mem::take(&mut self.shared.seen.lock())
    }

    /// Ends each connection with a TCP reset, and returns how many there were.
    pub async fn reset_connections(&self) -> usize {
        let mut connections = std::mem::take(&mut *self.connections.lock());
        let count = connections.len();
        connections.shutdown().await;
        count
    }

    /// A builder that takes this server for production. Its token keeps it from looking for credentials.
    pub fn builder(&self) -> ClientBuilder {
        Client::builder().project("shop").endpoint(&self.url).access_token(TOKEN)
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.listener.abort();
    }
}

async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, shared: Arc<Shared>) {
    let service = hyper::service::service_fn(|request: http::Request<Incoming>| {
        let shared = shared.clone();
        async move {
            let (head, body) = request.into_parts();
            let body = String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
            let seen =
                Seen { version: head.version, path: head.uri.path().to_owned(), headers: head.headers, body };
            shared.seen.lock().push(seen.clone());
            Ok::<_, Infallible>((shared.handler)(&seen))
        }
    });
    let _ = auto::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service).await;
}

pub async fn lock_and_release(client: &Client) {
    client.mutex("job").lock().await.unwrap().release().await.unwrap();
}
