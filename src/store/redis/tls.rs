//! TLS to Redis.
//!
//! The `redis` crate's own takes rustls's default provider, and panics if an application has built
//! rustls with two and installed neither. To install one here would fail the application's own install.

use std::io;
use std::sync::Arc;

use futures_util::future::select_ok;
use tokio::net::{TcpStream, lookup_host};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

/// A server, and the authorities that may vouch for it.
#[derive(Clone)]
pub(super) struct Tls {
    name: ServerName<'static>,
    port: u16,
    roots: Arc<RootCertStore>,
}

impl Tls {
    /// Trusts the certificates in the PEM text `authority`, or else the system's.
    pub(super) fn new(host: &str, port: u16, authority: Option<&[u8]>) -> Result<Self, String> {
        let name = ServerName::try_from(host.to_owned()).map_err(|error| error.to_string())?;
        let roots = authority.map_or_else(system_roots, private_roots)?;
        Ok(Self { name, port, roots: Arc::new(roots) })
    }

    pub(super) async fn connect(&self) -> io::Result<TlsStream<TcpStream>> {
        let provider =
            CryptoProvider::get_default().cloned().unwrap_or_else(|| Arc::new(aws_lc_rs::default_provider()));
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_root_certificates(self.roots.clone())
            .with_no_client_auth();
        // All at once, so that an address that drops packets does not use up the timeout.
        let addresses = lookup_host((self.name.to_str().into_owned(), self.port)).await?;
        let attempts: Vec<_> = addresses.map(|address| Box::pin(TcpStream::connect(address))).collect();
        if attempts.is_empty() {
            return Err(io::Error::other("the host has no address"));
        }
        let (socket, _) = select_ok(attempts).await?;
        socket.set_nodelay(true)?;
        TlsConnector::from(Arc::new(config)).connect(self.name.clone(), socket).await
    }
}

fn system_roots() -> Result<RootCertStore, String> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() {
        return Err(
            "the system has no CA certificates; install them, or name a bundle in SSL_CERT_FILE".into()
        );
    }
    Ok(roots)
}

fn private_roots(pem: &[u8]) -> Result<RootCertStore, String> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(pem) {
        let certificate = certificate.map_err(|error| format!("the authority's PEM is damaged: {error}"))?;
        roots
            .add(certificate)
            .map_err(|error| format!("the authority's certificate is unusable: {error}"))?;
    }
    if roots.is_empty() {
        return Err("the authority's PEM holds no certificate".into());
    }
    Ok(roots)
}
