//! Where requests go, and the HTTP client that takes them there.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use reqwest::{Url, redirect};

use super::printable::causes;
use crate::limits::excerpt;
use crate::{Error, Result};

pub(crate) const GOOGLE: &str = "datastore.googleapis.com";

/// A connection that stays silent under an open request is pinged, and given up if that goes
/// unanswered too. Otherwise every retry would follow the first into a dead HTTP/2 connection.
const PING_AFTER: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(3);

/// The methods of the REST API that the crate calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    Lookup,
    Query,
    Commit,
    AllocateIds,
}

/// A server's scheme, host and port.
#[derive(Clone, Debug)]
pub(crate) struct Endpoint {
    pub(super) url: Url,
    /// An emulator gets no credentials, and need not send times.
    pub(super) is_emulator: bool,
}

impl Endpoint {
    pub(crate) fn emulator(host: &str) -> Result<Self> {
        Ok(Self { url: parse("emulator host", host, "http")?, is_emulator: true })
    }

    pub(crate) fn service(address: &str) -> Result<Self> {
        let url = parse("endpoint", address, "https")?;
        if !keeps_secrets(&url) {
            return Err(Error::Config(
                format!(
                    "the endpoint {url} would receive access tokens over plain HTTP; use https, or \
                 DATASTORE_EMULATOR_HOST if it is an emulator"
                )
                .into(),
            ));
        }
        Ok(Self { url, is_emulator: false })
    }

    /// A client that gives up connecting before `timeout`, so that such a request is known to be unsent.
    pub(super) fn http_client(&self, timeout: Duration) -> Result<reqwest::Client> {
        let mut builder = client_for(&self.url)
            .connect_timeout(timeout.mul_f64(0.6))
            .http2_keep_alive_interval(PING_AFTER)
            .http2_keep_alive_timeout(PING_TIMEOUT);
        if self.is_emulator {
            builder = builder.no_proxy();
        }
        builder
            .build()
            .map_err(|error| Error::Config(format!("cannot connect to {self}: {}", causes(&error)).into()))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = if self.is_emulator { "the Datastore emulator" } else { "Datastore" };
        write!(f, "{what} at {}", self.url.origin().ascii_serialization())
    }
}

/// A client that talks to the host of `url` and to no other.
pub(super) fn client_for(url: &Url) -> reqwest::ClientBuilder {
    let mut builder = reqwest::Client::builder()
        .user_agent(concat!("datastore-lock/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none());
    if is_loopback(url) {
        builder = builder.no_proxy();
    }
    if url.scheme() == "http" {
        // Loading the system's roots takes longer than all the rest of a short command.
        builder = builder.tls_certs_only([]);
    }
    builder
}

/// Whether what is sent to `url` stays out of sight of the network.
pub(super) fn keeps_secrets(url: &Url) -> bool {
    url.scheme() == "https" || is_loopback(url)
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

pub(super) fn parse(what: &str, typed: &str, default_scheme: &str) -> Result<Url> {
    let typed = typed.trim();
    if typed.contains('@') {
        // Not quoted: it may hold a password.
        return Err(Error::Config(format!("the {what} has a user name in it; give only host:port").into()));
    }
    let invalid = |problem: &dyn fmt::Display| {
        Error::Config(
            format!("the {what} {} is not usable ({problem}); give host:port", excerpt(typed)).into(),
        )
    };
    let (scheme, rest) = typed.split_once("://").unwrap_or((default_scheme, typed));
    let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
    let url = Url::parse(&format!("{scheme}://{}", bracketed(authority))).map_err(|error| invalid(&error))?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err(invalid(&"the scheme must be http or https"));
    }
    let bare = url.path() == "/" && url.query().is_none() && url.fragment().is_none();
    if !bare || !matches!(path.trim_end_matches('/'), "" | "v1") {
        return Err(invalid(&"it has a path or a query"));
    }
    Ok(url)
}

/// gcloud prints an IPv6 address and its port without brackets: `::1:8432`.
fn bracketed(authority: &str) -> String {
    let is_ipv6 = |text: &str| text.parse::<Ipv6Addr>().is_ok();
    match authority.rsplit_once(':') {
        Some((address, port)) if is_ipv6(address) => format!("[{address}]:{port}"),
        _ if is_ipv6(authority) => format!("[{authority}]"),
        _ => authority.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_emulator_host_is_read_as_people_type_it() {
        for (typed, url) in [
            ("localhost:8081", "http://localhost:8081/"),
            (" HTTP://LocalHost:8081/ \r\n", "http://localhost:8081/"),
            ("127.0.0.1:8081/v1/", "http://127.0.0.1:8081/"),
            ("::1:8432", "http://[::1]:8432/"),
            ("http://::1:18432/", "http://[::1]:18432/"),
            ("0:0:0:0:0:0:0:1:8432", "http://[::1]:8432/"),
            ("[::1]:8432", "http://[::1]:8432/"),
            ("::1", "http://[::1]/"),
            ("datastore_emulator:8081", "http://datastore_emulator:8081/"),
        ] {
            assert_eq!(Endpoint::emulator(typed).unwrap().url.as_str(), url, "{typed:?}");
        }
    }

    #[test]
    fn an_unusable_host_is_refused_without_showing_a_password() {
        for typed in ["", ":8081", "host:99999", "ftp://host", "host/x", "host?x", "a b", "me:hunter2@host"] {
            let Err(Error::Config(message)) = Endpoint::emulator(typed) else { panic!("took {typed:?}") };
            assert!(message.contains("host:port") && !message.contains("hunter2"), "{message}");
        }
    }

    #[test]
    fn an_endpoint_is_https_unless_it_is_on_loopback() {
        let regional = Endpoint::service("datastore.europe-west1.rep.googleapis.com").unwrap();
        assert_eq!(regional.url.as_str(), "https://datastore.europe-west1.rep.googleapis.com/");
        for typed in ["http://localhost:1", "http://127.0.0.2:1", "http://[::1]:1"] {
            assert!(Endpoint::service(typed).is_ok(), "{typed}");
        }
        for typed in ["http://example.com", "http://localhost.example.com", "http://127.0.0.1.example.com"] {
            assert!(Endpoint::service(typed).unwrap_err().to_string().contains("plain HTTP"), "{typed}");
        }
    }
}
