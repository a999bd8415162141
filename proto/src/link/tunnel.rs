//! A byte stream on a channel: one connection between a sandbox and the daemon's proxy.
//!
//! An empty message ends one direction. The channel closes only when the whole connection is over.

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::{FromAgent, Receiver, Sender, ToAgent};
use crate::codec::{CHUNK, Decode, Encode};

/// A kind of message that can hold part of a stream.
pub trait Carrier: Encode + Decode<()> {
    fn wrap(bytes: Vec<u8>) -> Self;
    fn bytes(&self) -> Option<&[u8]>;
}

impl Carrier for ToAgent {
    fn wrap(bytes: Vec<u8>) -> Self {
        Self::Input(bytes)
    }

    fn bytes(&self) -> Option<&[u8]> {
        if let Self::Input(bytes) = self { Some(bytes) } else { None }
    }
}

impl Carrier for FromAgent {
    fn wrap(bytes: Vec<u8>) -> Self {
        Self::Outbound(bytes)
    }

    fn bytes(&self) -> Option<&[u8]> {
        if let Self::Outbound(bytes) = self { Some(bytes) } else { None }
    }
}

/// Sends what `stream` yields, and then its end.
pub async fn send<T: Carrier>(mut stream: impl AsyncRead + Unpin, sender: &Sender<T>) {
    loop {
        let mut bytes = Vec::with_capacity(CHUNK);
        let count = stream.read_buf(&mut bytes).await.unwrap_or(0);
        if sender.send(T::wrap(bytes)).await.is_err() || count == 0 {
            return;
        }
    }
}

/// Writes what arrives to `stream`, until the channel closes or the stream fails. The receiver
/// stays the caller's, since dropping it tells the peer that the connection is over.
pub async fn receive<T: Carrier>(receiver: &mut Receiver<T>, mut stream: impl AsyncWrite + Unpin) {
    while let Ok(message) = receiver.recv().await {
        let written = match message.bytes() {
            Some([]) => stream.shutdown().await,
            Some(bytes) => stream.write_all(bytes).await,
            None => return,
        };
        if written.is_err() {
            return;
        }
    }
}
