//! How two replicas prove that they hold the secret, and then encrypt their connection.
//!
//! ```text
//! dialler  → MAGIC, its nonce
//! listener → its nonce
//! dialler  → HMAC(secret, "dialler", both nonces, the listener's address)
//! listener → HMAC(secret, "listener", both nonces, the listener's address)
//! both     ↔ TLS 1.3, each signing with the key HMAC(secret, "tls", both nonces, the listener's address)
//! ```
//!
//! The nonces stop a replay, and the roles a reflection. The address stops whoever inherits a dead
//! replica's address from relaying the handshake to a live one. The key is this connection's alone,
//! so nobody can join it to another.
//!
//! A nonce is a UUID, and also says what its sender speaks, where the HMAC keeps that from being changed
//! on the way. One of UUID version 8 has the newest version of the frames in its first byte; any other
//! means version 1. [`SPEAKS_TLS`] follows. With a release that lacks it, the last step is left out.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use emberd_proto::handshake;
use hmac::{Hmac, KeyInit, Mac};
use rcgen::{CertificateParams, KeyPair};
use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use sha2::Sha256;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use tokio_util::either::Either;
use uuid::Uuid;

use crate::config::Secret;
use crate::tls;

/// The last byte is the version of this handshake.
const MAGIC: [u8; 8] = *b"EMBRPEE\x01";
const SPEAKS_TLS: &[u8] = b"TLS13";
/// The name in the certificate that both ends show.
const NAME: &str = "replica";
/// What makes a PKCS #8 document of the 32 bytes of an Ed25519 key (RFC 8410).
const ED25519_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

type Nonce = [u8; 16];

pub(super) type Stream = Either<Box<TlsStream<TcpStream>>, TcpStream>;

/// The other side is there, but is not one of ours.
#[derive(Debug, thiserror::Error)]
#[error("the handshake failed: `replicas.secret` differs, or the address is translated on the way")]
pub(super) struct WrongSecret;

/// What both ends know once the nonces have crossed.
struct Transcript<'a> {
    secret: &'a Secret,
    /// The dialler's, then the listener's.
    nonces: [Nonce; 2],
    listener: SocketAddr,
}

/// Also returns the version of the frames.
pub(super) async fn as_dialler(
    mut stream: TcpStream,
    listener: SocketAddr,
    secret: &Secret,
) -> Result<(Stream, u16)> {
    let ours = nonce();
    stream.write_all(&[&MAGIC[..], &ours].concat()).await?;
    let transcript = Transcript { secret, nonces: [ours, read(&mut stream).await?], listener };
    stream.write_all(&transcript.mac("dialler").finalize().into_bytes()).await?;
    transcript
        .mac("listener")
        .verify_slice(&read::<32>(&mut stream).await?)
        .or(Err(WrongSecret))?;
    if !transcript.has_tls() {
        return Ok((Either::Right(stream), transcript.version()));
    }
    let (roots, certificate, key) = transcript.credentials()?;
    let config = tls::client()
        .with_root_certificates(roots)
        .with_client_auth_cert(vec![certificate], key)?;
    let stream = TlsConnector::from(Arc::new(config)).connect(NAME.try_into()?, stream).await?;
    Ok((Either::Left(Box::new(stream.into())), transcript.version()))
}

pub(super) async fn as_listener(mut stream: TcpStream, secret: &Secret) -> Result<(Stream, u16)> {
    ensure!(read(&mut stream).await? == MAGIC, "it does not greet as a replica does");
    let nonces = [read(&mut stream).await?, nonce()];
    stream.write_all(&nonces[1]).await?;
    let transcript = Transcript { secret, nonces, listener: stream.local_addr()? };
    if transcript.mac("dialler").verify_slice(&read::<32>(&mut stream).await?).is_err() {
        // So that the dialler can tell a refusal from a replica that has just died.
        stream.write_all(&[0; 32]).await?;
        return Err(WrongSecret.into());
    }
    stream.write_all(&transcript.mac("listener").finalize().into_bytes()).await?;
    if !transcript.has_tls() {
        return Ok((Either::Right(stream), transcript.version()));
    }
    let (roots, certificate, key) = transcript.credentials()?;
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), tls::provider());
    let mut config = tls::server()
        .with_client_cert_verifier(verifier.build()?)
        .with_single_cert(vec![certificate], key)?;
    config.send_tls13_tickets = 0;
    let stream = TlsAcceptor::from(Arc::new(config)).accept(stream).await?;
    Ok((Either::Left(Box::new(stream.into())), transcript.version()))
}

impl Transcript<'_> {
    fn mac(&self, purpose: &str) -> Hmac<Sha256> {
        let mac =
            Hmac::new_from_slice(self.secret.expose().as_bytes()).expect("any length is a key");
        let (address, port) = (self.listener.ip().to_canonical(), self.listener.port());
        mac.chain_update(self.nonces.as_flattened())
            .chain_update(format!("{purpose} {address} {port}"))
    }

    fn version(&self) -> u16 {
        let [one, other] =
            self.nonces.map(|nonce| match Uuid::from_bytes(nonce).get_version_num() {
                8 => nonce[0].into(),
                _ => 1,
            });
        u16::min(one, other)
    }

    fn has_tls(&self) -> bool {
        self.nonces.iter().all(|nonce| nonce[1..].starts_with(SPEAKS_TLS))
    }

    /// A self-signed certificate, which is also the only root, and its key.
    fn credentials(
        &self,
    ) -> Result<(RootCertStore, CertificateDer<'static>, PrivateKeyDer<'static>)> {
        let key = [ED25519_PREFIX, &self.mac("tls").finalize().into_bytes()].concat();
        let signed =
            CertificateParams::new([NAME.into()])?.self_signed(&KeyPair::try_from(&*key)?)?;
        let mut roots = RootCertStore::empty();
        roots.add(signed.der().clone())?;
        Ok((roots, signed.into(), PrivateKeyDer::Pkcs8(key.into())))
    }
}

fn nonce() -> Nonce {
    let mut bytes = Uuid::new_v4().into_bytes();
    bytes[0] = handshake::ALL.newest.try_into().unwrap_or(u8::MAX);
    bytes[1..=SPEAKS_TLS.len()].copy_from_slice(SPEAKS_TLS);
    uuid::Builder::from_custom_bytes(bytes).into_uuid().into_bytes()
}

async fn read<const N: usize>(stream: &mut TcpStream) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).await.context("the handshake was cut short")?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn whoever_takes_a_connection_over_after_the_proofs_is_refused() {
        let (secret, port) = (Secret::random(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let listener = port.local_addr().unwrap();
        for is_honest in [true, false] {
            let dial = async {
                let (mut stream, ours) = (TcpStream::connect(listener).await?, nonce());
                stream.write_all(&[&MAGIC[..], &ours].concat()).await?;
                let nonces = [ours, read(&mut stream).await?];
                let transcript = Transcript { secret: &secret, nonces, listener };
                stream.write_all(&transcript.mac("dialler").finalize().into_bytes()).await?;
                read::<32>(&mut stream).await?;
                let (roots, ..) = transcript.credentials()?;
                // The key of another connection between true replicas.
                let nonces = if is_honest { nonces } else { [ours, nonce()] };
                let (_, certificate, key) = Transcript { nonces, ..transcript }.credentials()?;
                let config = tls::client().with_root_certificates(roots);
                let config = Arc::new(config.with_client_auth_cert(vec![certificate], key)?);
                anyhow::Ok(TlsConnector::from(config).connect(NAME.try_into()?, stream).await?)
            };
            let accept = async { as_listener(port.accept().await?.0, &secret).await };
            let (_dialled, accepted) = tokio::join!(dial, accept);
            assert_eq!(matches!(accepted, Ok((Either::Left(_), _))), is_honest);
            assert_eq!(accepted.is_ok(), is_honest);
        }
    }
}
