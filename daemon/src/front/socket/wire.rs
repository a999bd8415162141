//! The two directions of a connection, each with its deadline.

use std::fmt;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use emberd_proto::codec::{self, CHUNK, FrameError, FrameReader};
use emberd_proto::handshake::{self, HandshakeError};
use emberd_proto::socket::{ClientFrame, ServerFrame};
use emberd_proto::{Failure, FailureKind};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Sleep, sleep, timeout};

pub(super) const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// How long a client may leave a frame half sent, or go without reading.
const STALL_TIME: Duration = Duration::from_mins(1);

/// Why the daemon ends a connection.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Hangup {
    /// The client has left, or no longer reads.
    Gone,
    /// The client is told this first.
    Refused(Failure),
}

impl Hangup {
    pub(super) fn protocol(why: impl fmt::Display) -> Self {
        Self::Refused(Failure::new(FailureKind::Protocol, why))
    }

    pub(super) fn overlapping_request() -> Self {
        Self::protocol("a request came before the last one was answered")
    }
}

/// A client's connection, as frames.
pub(super) struct Wire {
    pub(super) inbound: Inbound,
    pub(super) outbound: Outbound,
}

impl Wire {
    /// Exchanges greetings. A client that fails to is told why.
    pub(super) async fn open(
        reader: impl AsyncRead + Send + Unpin + 'static,
        writer: impl AsyncWrite + Send + Unpin + 'static,
    ) -> Result<Self, Failure> {
        let mut stream = tokio::io::join(reader, writer);
        let greeted = timeout(HANDSHAKE_TIME, handshake::exchange(&mut stream)).await;
        let (reader, writer) = stream.into_inner();
        let (reader, writer) = (Box::new(reader) as _, Box::new(writer) as _);
        let wire = Self {
            inbound: Inbound { frames: FrameReader::new(reader), stall: Stall::default() },
            outbound: Outbound { writer, unsent: Vec::new(), sent: 0, stall: Stall::default() },
        };
        let why = match greeted {
            Ok(Ok(_version)) => return Ok(wire),
            Ok(Err(HandshakeError::Io(_))) => "the greeting was cut short".to_owned(),
            Ok(Err(HandshakeError::NotEmberd)) => "the greeting is not emberd's".to_owned(),
            Ok(Err(HandshakeError::NoCommonVersion(theirs))) => {
                format!("the daemon speaks protocol {}, not {theirs}", handshake::SUPPORTED)
            }
            Err(_) => format!("no greeting came within {HANDSHAKE_TIME:?}"),
        };
        let failure = Failure::new(FailureKind::Protocol, why);
        wire.close(Hangup::Refused(failure.clone())).await;
        Err(failure)
    }

    /// Sends what is queued, and the frame that ends a request.
    pub(super) async fn finish(&mut self, last: &ServerFrame) -> Result<(), Hangup> {
        self.outbound.push(last)?;
        while !self.outbound.is_empty() {
            tokio::select! {
                biased;
                written = self.outbound.write() => written?,
                // The client may be blocked on sending input, and not reading until that is done.
                request = self.inbound.next_request() => {
                    request?;
                    return Err(Hangup::overlapping_request());
                }
            }
        }
        Ok(())
    }

    pub(super) async fn close(mut self, hangup: Hangup) {
        let Hangup::Refused(failure) = hangup else { return };
        tracing::debug!(reason = ?failure.message, "closing a connection");
        if self.outbound.push(&ServerFrame::Failed(failure)).is_ok() {
            while !self.outbound.is_empty() && self.outbound.write().await.is_ok() {}
        }
    }
}

/// Frames from the client. Its methods are safe to cancel.
pub(super) struct Inbound {
    frames: FrameReader<Box<dyn AsyncRead + Send + Unpin>>,
    stall: Stall,
}

impl Inbound {
    pub(super) async fn next(&mut self) -> Result<ClientFrame, Hangup> {
        poll_fn(|context| self.poll_next(context)).await
    }

    /// The next frame that starts a request, past what is left over from the last one.
    pub(super) async fn next_request(&mut self) -> Result<ClientFrame, Hangup> {
        loop {
            match self.next().await? {
                ClientFrame::Input(_) | ClientFrame::InputEnd | ClientFrame::Cancel => {}
                request => return Ok(request),
            }
        }
    }

    /// Whether more than the last frame came in the same read.
    pub(super) fn has_more(&self) -> bool {
        self.frames.is_mid_frame()
    }

    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Result<ClientFrame, Hangup>> {
        let Poll::Ready(read) = pin!(self.frames.next()).poll(context) else {
            if !self.frames.is_mid_frame() {
                return Poll::Pending;
            }
            let why = || format!("a frame was left unfinished for {STALL_TIME:?}");
            return self.stall.poll_expired(context).map(|()| Err(Hangup::protocol(why())));
        };
        self.stall.clear();
        Poll::Ready(match read {
            Ok(Some(frame)) => Ok(frame),
            Ok(None) | Err(FrameError::Io(_)) => Err(Hangup::Gone),
            Err(error) => Err(Hangup::protocol(error)),
        })
    }
}

/// Frames for the client. Those queued together leave in one write.
pub(super) struct Outbound {
    writer: Box<dyn AsyncWrite + Send + Unpin>,
    unsent: Vec<u8>,
    sent: usize,
    stall: Stall,
}

impl Outbound {
    pub(super) fn push(&mut self, frame: &ServerFrame) -> Result<(), Hangup> {
        let bytes =
            codec::encode(frame).map_err(|error| Hangup::Refused(Failure::internal(error)))?;
        if self.is_empty() {
            self.unsent = bytes;
        } else {
            self.unsent.extend(bytes);
        }
        Ok(())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.unsent.is_empty()
    }

    pub(super) fn has_room(&self) -> bool {
        self.unsent.len() < CHUNK
    }

    /// Writes as much as the socket takes. Safe to cancel.
    pub(super) async fn write(&mut self) -> Result<(), Hangup> {
        let written = poll_fn(|context| {
            match Pin::new(&mut self.writer).poll_write(context, &self.unsent[self.sent..]) {
                Poll::Ready(written) => Poll::Ready(written.ok()),
                Poll::Pending => self.stall.poll_expired(context).map(|()| None),
            }
        });
        let written = written.await.ok_or(Hangup::Gone)?;
        self.stall.clear();
        self.sent += written;
        if self.sent == self.unsent.len() {
            (self.unsent, self.sent) = (Vec::new(), 0);
        }
        Ok(())
    }
}

/// A deadline that starts when it is first polled, so that a prompt client costs no timer.
#[derive(Debug, Default)]
struct Stall(Option<Pin<Box<Sleep>>>);

impl Stall {
    fn poll_expired(&mut self, context: &mut Context<'_>) -> Poll<()> {
        self.0.get_or_insert_with(|| Box::pin(sleep(STALL_TIME))).as_mut().poll(context)
    }

    fn clear(&mut self) {
        self.0 = None;
    }
}

#[cfg(test)]
mod tests {
    use emberd_proto::Event;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::UnixStream;
    use tokio::time::{Instant, pause};

    use super::*;

    async fn open(stream: UnixStream) -> Option<Wire> {
        let (reader, writer) = stream.into_split();
        Wire::open(reader, writer).await.ok()
    }

    /// A wire and its client, with the clock stopped once they have met.
    async fn connected() -> (Wire, UnixStream) {
        let (ours, mut client) = UnixStream::pair().unwrap();
        client.write_all(&handshake::SUPPORTED.greeting()).await.unwrap();
        let wire = open(ours).await.unwrap();
        pause();
        (wire, client)
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_never_greets_is_told_so() {
        let (ours, mut client) = UnixStream::pair().unwrap();
        assert!(open(ours).await.is_none());
        client.read_exact(&mut [0; 8]).await.unwrap();
        let told = FrameReader::new(client).next().await.unwrap();
        let failure = Failure::new(FailureKind::Protocol, "no greeting came within 10s");
        assert_eq!(told, Some(ServerFrame::Failed(failure)));
    }

    #[tokio::test]
    async fn silence_is_allowed_between_frames_but_not_inside_one() {
        let (mut wire, mut client) = connected().await;
        assert!(timeout(10 * STALL_TIME, wire.inbound.next()).await.is_err());
        client.write_all(&[9, 0, 0, 0, 1]).await.unwrap();
        let expected = Hangup::protocol("a frame was left unfinished for 60s");
        assert_eq!(wire.inbound.next().await, Err(expected));
    }

    #[tokio::test]
    async fn a_client_that_stops_reading_is_dropped() {
        let (mut wire, _client) = connected().await;
        let began = Instant::now();
        let flood = ServerFrame::Event(Event::Stdout(vec![0; 8 << 20]));
        assert_eq!(wire.finish(&flood).await, Err(Hangup::Gone));
        assert!(began.elapsed() >= STALL_TIME);
    }
}
