//! The eight bytes that each side sends first, to agree on a protocol version.
//!
//! bincode does not describe itself, so nothing else may be read before the versions are known.

use std::{fmt, io};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// How a greeting begins, and no HTTP request does.
pub const MAGIC: [u8; 4] = *b"EMBR";

/// A range of protocol versions, both ends included.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Versions {
    pub oldest: u16,
    pub newest: u16,
}

/// What a program offers that sends the frames of [`socket`](crate::socket) itself.
pub const SUPPORTED: Versions = Versions { oldest: 1, newest: 1 };

/// What the daemon and the clients in this crate offer.
pub const ALL: Versions = Versions { oldest: 1, newest: 2 };

/// Why two sides cannot talk.
#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error("the other side does not speak emberd's protocol")]
    NotEmberd,
    #[error("the other side speaks protocol {0}, and this one {ALL}")]
    NoCommonVersion(Versions),
    #[error("the handshake failed")]
    Io(#[from] io::Error),
}

impl Versions {
    /// The greeting that offers these versions.
    pub fn greeting(self) -> [u8; 8] {
        let mut bytes = [0; 8];
        bytes[..4].copy_from_slice(&MAGIC);
        bytes[4..6].copy_from_slice(&self.oldest.to_le_bytes());
        bytes[6..].copy_from_slice(&self.newest.to_le_bytes());
        bytes
    }
}

impl fmt::Display for Versions {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.oldest == self.newest {
            write!(formatter, "version {}", self.newest)
        } else {
            write!(formatter, "versions {} to {}", self.oldest, self.newest)
        }
    }
}

/// [`negotiate`], offering version 1 alone.
pub async fn exchange(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> Result<u16, HandshakeError> {
    negotiate(stream, SUPPORTED).await
}

/// Greets the other side, and returns the newest version that both speak.
pub async fn negotiate(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ours: Versions,
) -> Result<u16, HandshakeError> {
    // A side that has already hung up may still have said why; if not, the read fails too.
    let _ = stream.write_all(&ours.greeting()).await;
    let _ = stream.flush().await;
    let mut bytes = [0; 8];
    stream.read_exact(&mut bytes).await?;
    if bytes[..4] != MAGIC {
        return Err(HandshakeError::NotEmberd);
    }
    let theirs = Versions {
        oldest: u16::from_le_bytes([bytes[4], bytes[5]]),
        newest: u16::from_le_bytes([bytes[6], bytes[7]]),
    };
    let version = theirs.newest.min(ours.newest);
    if version < theirs.oldest.max(ours.oldest) {
        return Err(HandshakeError::NoCommonVersion(theirs));
    }
    Ok(version)
}
