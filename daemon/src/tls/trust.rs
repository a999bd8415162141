//! The roots by which emberd checks the servers that it connects to.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use pem::{EncodeConfig, LineEnding, Pem};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use tokio_rustls::TlsConnector;
use ureq::tls::{Certificate, TlsConfig};

/// The system's roots, and those in `ca_file`. Each use reads them anew.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Trust {
    pub ca_file: Option<PathBuf>,
}

impl Trust {
    pub fn connector(&self) -> Result<TlsConnector> {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(self.roots()?);
        let mut config = super::client().with_root_certificates(store).with_no_client_auth();
        config.alpn_protocols = vec![super::HTTP_1.into()];
        Ok(Arc::new(config).into())
    }

    pub fn for_ureq(&self) -> Result<TlsConfig> {
        let roots = self.roots()?;
        let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned());
        let config = TlsConfig::builder().root_certs(roots.into());
        Ok(config.unversioned_rustls_crypto_provider(super::provider()).build())
    }

    /// As a PEM file, for other programs.
    pub fn bundle(&self) -> Result<String> {
        let roots: Vec<_> =
            self.roots()?.iter().map(|root| Pem::new("CERTIFICATE", root.to_vec())).collect();
        Ok(pem::encode_many_config(&roots, EncodeConfig::new().set_line_ending(LineEnding::LF)))
    }

    fn roots(&self) -> Result<Vec<CertificateDer<'static>>> {
        let mut roots = rustls_native_certs::load_native_certs().certs;
        if let Some(file) = &self.ca_file {
            roots.extend(super::read_certificates(file).context("cannot use `ca_file`")?);
        }
        Ok(roots)
    }
}

/// What mends a failed handshake, where rustls's words do not make that plain.
pub fn hint_for(error: &str) -> Option<&'static str> {
    let hints = [
        ("UnknownIssuer", "set EMBERD_CA_FILE to the certificate of whoever signed the server's"),
        (
            "CaUsedAsEndEntity",
            "the server shows an authority's certificate as its own; make a self-signed one with \
             `-addext basicConstraints=critical,CA:FALSE`",
        ),
        ("InvalidContentType", "the server does not speak TLS on that port"),
    ];
    hints.into_iter().find_map(|(words, hint)| error.contains(words).then_some(hint))
}
