//! TLS, through rustls: whom emberd trusts, and the certificate that it shows.

mod certificate;
mod trust;

use std::path::Path;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, ensure};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ConfigBuilder, ServerConfig, WantsVerifier};

pub use self::certificate::CertificateFiles;
pub use self::trust::{Trust, hint_for};

/// The first byte that a TLS client sends.
pub const HANDSHAKE: u8 = 0x16;
/// The only protocol that emberd offers by ALPN.
pub const HTTP_1: &[u8] = b"http/1.1";

pub fn provider() -> Arc<CryptoProvider> {
    #[expect(
        deprecated,
        reason = "it lacks post-quantum key exchange, but aws-lc is slow to build"
    )]
    static RING: LazyLock<Arc<CryptoProvider>> =
        LazyLock::new(|| rustls::crypto::ring::default_provider().into());
    RING.clone()
}

pub fn client() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    let builder = ClientConfig::builder_with_provider(provider());
    builder.with_safe_default_protocol_versions().expect("ring has them")
}

pub fn server() -> ConfigBuilder<ServerConfig, WantsVerifier> {
    let builder = ServerConfig::builder_with_provider(provider());
    builder.with_safe_default_protocol_versions().expect("ring has them")
}

/// The certificates in a PEM file, of which there is at least one.
pub fn read_certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read(file)?).collect();
    let found = found.with_context(|| format!("{} is damaged", file.display()))?;
    ensure!(!found.is_empty(), "{} holds no certificate in PEM", file.display());
    Ok(found)
}

pub fn read_key(file: &Path) -> Result<PrivateKeyDer<'static>> {
    // The parser's error may quote the file.
    let key = PrivateKeyDer::from_pem_slice(&read(file)?).ok();
    key.with_context(|| format!("{} holds no unencrypted private key in PEM", file.display()))
}

fn read(file: &Path) -> Result<Vec<u8>> {
    let bytes = std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned().into())
}
