//! The connection to a Redis server, and what its failures mean.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, ConnectionAddr, ErrorKind, FromRedisValue, IntoConnectionInfo, Pipeline,
    RedisError, RedisResult,
};
use sha2::{Digest, Sha256};
use tokio::task::JoinSet;

use super::tls::Tls;
use crate::store::{Failure, StoreError};
use crate::{Cause, Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const URL_FORM: &str = "write redis://[[user]:password@]host[:port][/database], or rediss:// for TLS, \
    and percent-encode any / ? # in the password";

/// A connection that is open, or on its way.
type Connection = Shared<BoxFuture<'static, Result<Open, StoreError>>>;

#[derive(Clone)]
struct Open {
    connection: MultiplexedConnection,
    /// Drives a TLS connection, and stops when dropped: by itself it would wait on a silent server for ever.
    _driver: Arc<JoinSet<()>>,
}

impl Open {
    async fn new(client: &redis::Client, tls: Option<&Tls>) -> RedisResult<Self> {
        let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let mut driver = JoinSet::new();
        let connection = match tls {
            None => client.get_multiplexed_async_connection_with_config(&config).await?,
            Some(tls) => {
                let (settings, stream) =
                    (client.get_connection_info().redis_settings(), tls.connect().await?);
                let (connection, work) =
                    MultiplexedConnection::new_with_config(settings, stream, config).await?;
                driver.spawn(work);
                connection
            }
        };
        Ok(Self { connection, _driver: Arc::new(driver) })
    }
}

/// It keeps its own connection: the `redis` crate's manager holds on to one that has gone silent,
/// or whose server has become a replica.
pub(crate) struct Server {
    /// Host, port and database number. Safe to print.
    pub(crate) address: String,
    pub(crate) identity: [u8; 32],
    client: redis::Client,
    tls: Option<Tls>,
    connection: Mutex<Option<Arc<Connection>>>,
}

impl Server {
    pub(crate) fn new(url: &str, authority: Option<&[u8]>) -> Result<Self> {
        let url = url.trim();
        // No message quotes the URL, because it may hold a password.
        let invalid = |problem: &str| {
            Error::Config(format!("the Redis URL is not valid ({problem}); {URL_FORM}").into())
        };
        let (_, rest) = url.split_once("://").ok_or_else(|| invalid("it has no scheme"))?;
        if rest.split_once(['/', '?', '#']).is_some_and(|(host, path)| !host.is_empty() && path.contains('@'))
        {
            return Err(invalid("part of its password would be taken for the host"));
        }
        let info = url.into_connection_info().map_err(|error| invalid(&error.to_string()))?;
        let info = info.set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let address = format!("{}/{}", info.addr(), info.redis_settings().db());
        let unusable =
            |problem: String| Error::Config(format!("cannot use Redis at {address}: {problem}").into());
        let tls = match info.addr() {
            ConnectionAddr::TcpTls { insecure: true, .. } => {
                return Err(unusable("#insecure is not supported; name the certificate's authority".into()));
            }
            ConnectionAddr::TcpTls { host, port, .. } => {
                Some(Tls::new(host, *port, authority).map_err(unusable)?)
            }
            _ if authority.is_some() => {
                return Err(unusable("a certificate authority needs rediss://".into()));
            }
            _ => None,
        };
        Ok(Self {
            client: redis::Client::open(info).map_err(|error| unusable(error.to_string()))?,
            tls,
            identity: Sha256::new()
                .chain_update(url)
                .chain_update(authority.unwrap_or_default())
                .finalize()
                .into(),
            address,
            connection: Mutex::new(None),
        })
    }

    /// Sends `commands` once.
    pub(super) async fn ask<T: FromRedisValue>(&self, commands: &Pipeline) -> Result<T, StoreError> {
        let connection = self.connection.lock().get_or_insert_with(|| Arc::new(self.connect())).clone();
        let opened = Connection::clone(&connection).await;
        let mut guard = DiscardOnFailure { server: self, connection, succeeded: false };
        let reply = commands.query_async(&mut opened?.connection).await.map_err(|error| self.explain(error));
        guard.succeeded = !reply.as_ref().is_err_and(|error| error.kind != Failure::Refused);
        reply
    }

    /// Connects on a task of its own, so that callers with little patience get a connection in the end.
    fn connect(&self) -> Connection {
        let (client, tls) = (self.client.clone(), self.tls.clone());
        let task = tokio::spawn(async move {
            let opened = tokio::time::timeout(CONNECT_TIMEOUT, Open::new(&client, tls.as_ref())).await;
            opened.map_err(io::Error::from)?
        });
        let address = self.address.clone();
        let password = self.client.get_connection_info().redis_settings().password().map(str::to_owned);
        let connection = async move {
            let connected = task.await;
            // Only the network's errors are sure not to quote the password.
            let source = connected
                .as_ref()
                .ok()
                .and_then(|ended| ended.as_ref().err().filter(|error| error.is_io_error()).cloned());
            let (kind, mut cause) = match connected {
                Ok(Ok(connection)) => return Ok(connection),
                Ok(Err(error)) => match failure(&error) {
                    Failure::Unanswered => (Failure::Unsent, error.to_string()),
                    Failure::Refused => (Failure::Config, error.to_string()),
                    kind => (kind, error.to_string()),
                },
                Err(stopped) => (Failure::Unsent, stopped.to_string()),
            };
            // A server repeats the arguments of a command that it does not know.
            if let Some(password) = password.filter(|password| !password.is_empty()) {
                cause = cause.replace(&password, "***");
            }
            let message = format!("cannot connect to Redis at {address}: {}", printable(&cause));
            Err(StoreError::new(
                kind,
                source.map_or_else(|| message.as_str().into(), |source| Cause::new(&message, source)),
            ))
        };
        connection.boxed().shared()
    }

    fn explain(&self, error: RedisError) -> StoreError {
        let first = error.clone().into_server_errors().and_then(|errors| Some(errors.first()?.1.clone()));
        let error = first.map_or(error, RedisError::from);
        let message = format!("Redis at {}: {}", self.address, printable(&error.to_string()));
        StoreError::new(failure(&error), Cause::new(message, error))
    }
}

fn failure(error: &RedisError) -> Failure {
    match (error.kind(), error.code()) {
        (ErrorKind::AuthenticationFailed, _) | (_, Some("NOAUTH" | "WRONGPASS" | "NOPERM")) => {
            Failure::Credentials
        }
        (ErrorKind::InvalidClientConfig, _) | (_, Some("MOVED" | "ASK" | "CROSSSLOT" | "CLUSTERDOWN")) => {
            Failure::Config
        }
        (_, Some("LOADING" | "BUSY" | "READONLY" | "MASTERDOWN" | "NOREPLICAS" | "TRYAGAIN")) => {
            Failure::Transient
        }
        (_, Some(_)) => Failure::Refused,
        (_, None) => Failure::Unanswered,
    }
}

fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Gives up a connection whose request failed or was abandoned. Requests under way keep it open.
struct DiscardOnFailure<'a> {
    server: &'a Server,
    connection: Arc<Connection>,
    succeeded: bool,
}

impl Drop for DiscardOnFailure<'_> {
    fn drop(&mut self) {
        if !self.succeeded {
            self.server.connection.lock().take_if(|current| Arc::ptr_eq(current, &self.connection));
        }
    }
}
