//! A connection between two replicas, once their [`handshake`] is over.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use emberd_proto::api::{Frame, FromPeer, ToPeer};
use emberd_proto::codec::{FrameError, FrameReader};
use futures_util::FutureExt;
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::net::TcpStream;
use tokio::task::unconstrained;
use tokio_util::either::Either;

use super::handshake::{self, Stream};
use crate::config::Secret;

pub(super) struct Link {
    pub(super) reader: Reader,
    pub(super) writer: Writer,
    pub(super) own_address: IpAddr,
    pub(super) is_encrypted: bool,
}

pub(super) struct Reader {
    frames: FrameReader<ReadHalf<Stream>>,
    version: u16,
}

pub(super) struct Writer {
    /// It must be flushed.
    pub(super) stream: WriteHalf<Stream>,
    pub(super) version: u16,
}

impl Link {
    pub(super) async fn dial(address: SocketAddr, secret: &Secret) -> Result<Self> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let own = stream.local_addr()?;
        Ok(Self::new(own, Box::pin(handshake::as_dialler(stream, address, secret)).await?))
    }

    pub(super) async fn accept(stream: TcpStream, secret: &Secret) -> Result<Self> {
        stream.set_nodelay(true)?;
        let own = stream.local_addr()?;
        Ok(Self::new(own, Box::pin(handshake::as_listener(stream, secret)).await?))
    }

    /// Sends a request that one frame answers.
    pub(super) async fn ask(&mut self, question: &ToPeer) -> Result<FromPeer> {
        self.writer.send(question.clone()).await?;
        self.reader.next().await?.context("it closed the connection")
    }

    /// Whether the other side has closed a link on which nothing is asked.
    pub(super) fn is_closed(&mut self) -> bool {
        unconstrained(self.reader.frames.next_body()).now_or_never().is_some()
    }

    fn new(own: SocketAddr, (stream, version): (Stream, u16)) -> Self {
        let is_encrypted = matches!(stream, Either::Left(_));
        let (reader, stream) = tokio::io::split(stream);
        Self {
            reader: Reader { frames: FrameReader::new(reader), version },
            writer: Writer { stream, version },
            own_address: own.ip().to_canonical(),
            is_encrypted,
        }
    }
}

impl Reader {
    pub(super) async fn next<T: Frame>(&mut self) -> Result<Option<T>, FrameError> {
        self.frames.next_body().await?.map(|body| T::decode_as(body, self.version)).transpose()
    }
}

impl Writer {
    pub(super) async fn send(&mut self, frame: impl Frame) -> Result<()> {
        let bytes = frame.encode_as(self.version)?.context("its release is too old")?;
        self.stream.write_all(&bytes).await?;
        Ok(self.stream.flush().await?)
    }
}
