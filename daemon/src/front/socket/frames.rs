//! The two directions of a connection, each with its deadline.

use std::fmt;
use std::pin::Pin;
use std::time::Duration;

use bytes::Bytes;
use emberd_proto::api::{ClientFrame, Failure, FailureKind, Frame, Request, ServerFrame};
use emberd_proto::codec::{CHUNK, FrameError, FrameReader, HEADER};
use emberd_proto::handshake::{self, HandshakeError};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::{Sleep, sleep, timeout};

use crate::fair_semaphore::FairPermit;
use crate::front::request_memory;
use crate::spool::{self, Slice, Spool};
use crate::types::Owner;

/// A larger frame waits in a spool until it is whole. Input that is within its credit is never so large.
const SMALL_FRAME: usize = 5 * CHUNK;
pub(in crate::front) const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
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

impl From<FrameError> for Hangup {
    fn from(error: FrameError) -> Self {
        if matches!(error, FrameError::Io(_)) { Self::Gone } else { Self::protocol(error) }
    }
}

/// A client's connection, as frames.
pub(in crate::front) struct Frames {
    pub(super) inbound: Inbound,
    pub(super) outbound: Outbound,
}

impl Frames {
    /// Exchanges greetings. A client that fails to is told why.
    pub(in crate::front) async fn open(
        reader: impl AsyncRead + Send + Unpin + 'static,
        writer: impl AsyncWrite + Send + Unpin + 'static,
        owner: &Owner,
    ) -> Result<Self, Failure> {
        let mut stream = tokio::io::join(reader, writer);
        let greeted =
            timeout(HANDSHAKE_TIME, handshake::negotiate(&mut stream, handshake::ALL)).await;
        let (reader, writer) = stream.into_inner();
        let (reader, writer) = (Box::new(reader) as _, Box::new(writer) as _);
        let version = if let Ok(Ok(version)) = greeted { version } else { 1 };
        let (stall, partial, memory) = Default::default();
        let frames = FrameReader::new(reader);
        let inbound = Inbound { frames, version, owner: owner.clone(), stall, partial, memory };
        let (queue, writing) = (spool::Queue::new(owner), Bytes::new());
        let outbound =
            Outbound { writer, version, queue, writing, is_flushed: true, stall: Stall::default() };
        let frames = Self { inbound, outbound };
        let why = match greeted {
            Ok(Ok(_version)) => return Ok(frames),
            Ok(Err(HandshakeError::Io(_))) => "the greeting was cut short".to_owned(),
            Ok(Err(HandshakeError::NotEmberd)) => "the greeting is not emberd's".to_owned(),
            Ok(Err(HandshakeError::NoCommonVersion(theirs))) => {
                format!("the daemon speaks protocol {}, not {theirs}", handshake::ALL)
            }
            Err(_) => format!("no greeting came within {HANDSHAKE_TIME:?}"),
        };
        let failure = Failure::new(FailureKind::Protocol, why);
        frames.close(Hangup::Refused(failure.clone())).await;
        Err(failure)
    }

    /// Sends what is queued, and the frame that ends a request.
    pub(super) async fn finish(&mut self, last: ServerFrame) -> Result<(), Hangup> {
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
        if self.outbound.push(ServerFrame::Failed(failure)).is_ok() {
            while !self.outbound.is_empty() && self.outbound.write().await.is_ok() {}
        }
    }
}

/// Frames from the client. Its methods are safe to cancel.
pub(super) struct Inbound {
    frames: FrameReader<Box<dyn AsyncRead + Send + Unpin>>,
    version: u16,
    owner: Owner,
    stall: Stall,
    /// A large frame that is on its way in, and its whole size.
    partial: Option<(Spool, u64)>,
    /// Held from a large request's arrival until its answer.
    memory: Vec<FairPermit>,
}

impl Inbound {
    pub(super) async fn next(&mut self) -> Result<ClientFrame, Hangup> {
        if self.partial.is_none() && !self.frames.is_mid_frame() {
            // Silence between frames has no deadline.
            self.frames.has_bytes().await?;
        }
        let Self { frames, partial, stall, version, owner, memory } = self;
        let unfinished =
            || Hangup::protocol(format!("a frame was left unfinished for {STALL_TIME:?}"));
        let small =
            stall.limit(read(frames, partial, owner, *version)).await.ok_or_else(unfinished)?;
        if let Some(frame) = small? {
            return Ok(frame);
        }
        let size = partial.as_ref().map_or(0, |(_, size)| *size);
        // Decoded, a list of short strings takes about three times its size on the wire.
        let permit = request_memory::reserve(owner, 3 * size).await.map_err(Hangup::Refused)?;
        let whole = Slice::from(partial.take().unwrap_or_default().0).to_vec();
        let whole = whole.map_err(|error| Hangup::Refused(Failure::internal(error)))?;
        let frame = ClientFrame::decode_as(&whole[HEADER..], *version)?;
        // A later frame must not free the permit of a request that is still being served.
        if matches!(frame, ClientFrame::Request(_)) {
            memory.extend(permit);
        }
        Ok(frame)
    }

    /// The next request, past what is left over from the last one.
    pub(super) async fn next_request(&mut self) -> Result<Request, Hangup> {
        loop {
            self.memory.clear();
            if let ClientFrame::Request(request) = self.next().await? {
                return Ok(request);
            }
        }
    }

    /// Whether more than the last frame came in the same read.
    pub(super) fn has_more(&self) -> bool {
        self.frames.is_mid_frame()
    }
}

/// The next frame if it is small. Otherwise `None`, once all of it is in `partial`.
async fn read(
    frames: &mut FrameReader<impl AsyncRead + Unpin>,
    partial: &mut Option<(Spool, u64)>,
    owner: &Owner,
    version: u16,
) -> Result<Option<ClientFrame>, Hangup> {
    let (spool, size) = if let Some(partial) = partial {
        partial
    } else {
        let length = frames.peek_length().await?.ok_or(Hangup::Gone)?;
        if length <= SMALL_FRAME {
            let body = frames.next_body().await?.ok_or(Hangup::Gone)?;
            return Ok(Some(ClientFrame::decode_as(body, version)?));
        }
        partial.insert((Spool::new(owner), (HEADER + length) as u64))
    };
    while let missing @ 1.. = *size - spool.size() {
        let bytes = frames.next_bytes(missing.try_into().unwrap_or(usize::MAX)).await?;
        spool.append(bytes).map_err(Hangup::Refused)?;
    }
    Ok(None)
}

/// Frames for the client. Those queued together leave in one write.
pub(super) struct Outbound {
    writer: Box<dyn AsyncWrite + Send + Unpin>,
    version: u16,
    queue: spool::Queue,
    /// What has been taken from the queue, and is still to be written.
    writing: Bytes,
    /// TLS may hold back what it has taken.
    is_flushed: bool,
    stall: Stall,
}

impl Outbound {
    /// Drops an event that the client's version does not have.
    pub(super) fn push(&mut self, frame: ServerFrame) -> Result<(), Hangup> {
        let bytes = frame.encode_as(self.version).map_err(Failure::internal);
        bytes.and_then(|it| self.queue.push(&it.unwrap_or_default())).map_err(Hangup::Refused)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.writing.is_empty() && self.queue.size() == 0 && self.is_flushed
    }

    pub(super) fn has_room(&self) -> bool {
        self.queue.size() < CHUNK as u64 / 2
    }

    /// Writes as much as the socket takes. Safe to cancel.
    pub(super) async fn write(&mut self) -> Result<(), Hangup> {
        if self.writing.is_empty() {
            self.writing = self.queue.pop().transpose().or(Err(Hangup::Gone))?.unwrap_or_default();
        }
        let write = async {
            self.is_flushed = false;
            self.writer.write_buf(&mut self.writing).await?;
            self.writer.flush().await.map(|()| self.is_flushed = true)
        };
        self.stall.limit(write).await.and_then(Result::ok).ok_or(Hangup::Gone)
    }
}

/// A deadline that starts when it is first polled, so that a prompt client costs no timer.
#[derive(Debug, Default)]
struct Stall(Option<Pin<Box<Sleep>>>);

impl Stall {
    /// `None` if `work` takes too long. The time goes on where a cancelled call left it.
    async fn limit<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let expired = async { self.0.get_or_insert_with(|| Box::pin(sleep(STALL_TIME))).await };
        let done = tokio::select! {
            biased;
            done = work => done,
            () = expired => return None,
        };
        self.0 = None;
        Some(done)
    }
}

#[cfg(test)]
mod tests {
    use emberd_proto::api::{Event, RunRequest};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::UnixStream;
    use tokio::time::{Instant, pause};

    use super::*;

    async fn open(stream: UnixStream) -> Option<Frames> {
        let (reader, writer) = stream.into_split();
        Frames::open(reader, writer, &Owner::default()).await.ok()
    }

    /// A connection and its client, with the clock stopped once they have met.
    async fn connected() -> (Frames, UnixStream) {
        let (ours, mut client) = UnixStream::pair().unwrap();
        client.write_all(&handshake::SUPPORTED.greeting()).await.unwrap();
        let frames = open(ours).await.unwrap();
        pause();
        (frames, client)
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_never_greets_is_told_so() {
        let (ours, mut client) = UnixStream::pair().unwrap();
        assert!(open(ours).await.is_none());
        client.read_exact(&mut [0; 8]).await.unwrap();
        let mut reader = FrameReader::new(client);
        let told = ServerFrame::decode_as(reader.next_body().await.unwrap().unwrap(), 1).ok();
        let failure = Failure::new(FailureKind::Protocol, "no greeting came within 10s");
        assert_eq!(told, Some(ServerFrame::Failed(failure)));
    }

    #[tokio::test]
    async fn silence_is_allowed_between_frames_but_not_inside_one() {
        let (mut frames, mut client) = connected().await;
        assert!(timeout(10 * STALL_TIME, frames.inbound.next()).await.is_err());
        client.write_all(&[9, 0, 0, 0, 1]).await.unwrap();
        let expected = Hangup::protocol("a frame was left unfinished for 60s");
        assert_eq!(frames.inbound.next().await, Err(expected));
    }

    #[tokio::test]
    async fn a_large_request_stays_counted_whatever_frames_follow_it() {
        let request = RunRequest { code: vec![0; 8 << 20], ..RunRequest::default() };
        let sent = [ClientFrame::Request(request.into()), ClientFrame::Input(vec![0; SMALL_FRAME])];
        let sent = sent.map(|frame| frame.encode_as(2).unwrap().unwrap()).concat();
        let reader = std::io::Cursor::new([&handshake::ALL.greeting()[..], &sent].concat());
        let owner = Owner("counted".into());
        let mut frames = Frames::open(reader, tokio::io::sink(), &owner).await.unwrap();
        frames.inbound.next_request().await.unwrap();
        frames.inbound.next().await.unwrap();
        let all_but_a_little = u64::from(request_memory::MAX_BYTES) - (8 << 20);
        assert!(request_memory::try_reserve(&owner, all_but_a_little).is_none());
    }

    #[tokio::test]
    async fn a_client_that_stops_reading_is_dropped() {
        let (mut frames, _client) = connected().await;
        let began = Instant::now();
        let flood = ServerFrame::Event(Event::Stdout(vec![0; 8 << 20]));
        assert_eq!(frames.finish(flood).await, Err(Hangup::Gone));
        assert!(began.elapsed() >= STALL_TIME);
    }
}
