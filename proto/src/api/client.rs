//! A client for the frame protocol. It speaks version 1 to a daemon that has no other.

use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::{fmt, io};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;

use super::{
    ClientFrame, Event, Failure, Frame, INPUT_WINDOW, Operation, Outcome, Output, Restart, Script,
    ServerFrame, Stop, StopWhen,
};
use crate::codec::{CHUNK, FrameError, FrameReader};
use crate::handshake::{self, HandshakeError};

/// Why a call got no reply. After anything but [`ClientError::Failed`], connect again.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("cannot connect to {}", path.display())]
    Connect { path: PathBuf, source: io::Error },
    #[error(transparent)]
    Handshake(#[from] HandshakeError),
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error("the daemon closed the connection before it answered")]
    Closed,
    #[error("the daemon sent a frame that does not answer the request")]
    Unexpected,
    #[error("cannot read the input")]
    Input(#[source] io::Error),
    #[error("cannot deliver the output")]
    Output(#[source] io::Error),
    #[error(transparent)]
    Failed(#[from] Failure),
}

/// One connection, which carries one request at a time. Dropping it cancels that request.
pub struct Client {
    version: u16,
    reader: FrameReader<Box<dyn AsyncRead + Send + Unpin>>,
    writer: Box<dyn AsyncWrite + Send + Unpin>,
    /// Whole frames not yet written. Reading goes on meanwhile, so neither side blocks the other.
    unsent: Vec<u8>,
    is_flushed: bool,
}

/// A request in progress. One that is dropped before its end leaves the client unusable.
pub struct Call<'a, Reply, Input> {
    client: &'a mut Client,
    /// `None` once it has ended.
    input: Option<Input>,
    credit: usize,
    reply: PhantomData<fn() -> Reply>,
}

/// What a request has next.
#[derive(Debug)]
pub enum Step<Reply> {
    Event(Event),
    Done(Reply),
}

impl fmt::Debug for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Client").field("version", &self.version).finish_non_exhaustive()
    }
}

impl Client {
    pub async fn connect(path: impl AsRef<Path>) -> Result<Self, ClientError> {
        let path = path.as_ref();
        let stream = UnixStream::connect(path)
            .await
            .map_err(|source| ClientError::Connect { path: path.to_owned(), source })?;
        let (reader, writer) = stream.into_split();
        Self::over(reader, writer).await
    }

    /// Greets a daemon on the two halves of any connection to it.
    pub async fn over(
        mut reader: impl AsyncRead + Send + Unpin + 'static,
        mut writer: impl AsyncWrite + Send + Unpin + 'static,
    ) -> Result<Self, ClientError> {
        let mut stream = tokio::io::join(&mut reader, &mut writer);
        let version = handshake::negotiate(&mut stream, handshake::ALL).await?;
        let (reader, writer) = (FrameReader::new(Box::new(reader) as _), Box::new(writer));
        Ok(Self { version, reader, writer, unsent: Vec::new(), is_flushed: true })
    }

    /// The version of the protocol that it has agreed with the daemon.
    pub fn version(&self) -> u16 {
        self.version
    }

    /// Runs a script in a fresh sandbox and collects its output.
    pub async fn run(&mut self, script: Script) -> Result<(Outcome, Output), ClientError> {
        let (mut request, input) = script.into_parts();
        // Version 1 has only pipes.
        request.stdin_bytes.take_if(|_| self.version == 1);
        self.collect(request, &input.concat()[..]).await
    }

    /// Makes a request that has no input, and drops its events.
    pub async fn ask<O: Operation>(&mut self, request: O) -> Result<O::Reply, ClientError> {
        self.call(request, tokio::io::empty(), |_| Ok(()), std::future::pending()).await
    }

    /// Makes a request, and collects its events.
    pub async fn collect<O: Operation>(
        &mut self,
        request: O,
        input: impl AsyncRead + Unpin,
    ) -> Result<(O::Reply, Output), ClientError> {
        let mut output = Output::default();
        let keep = |event| {
            output.push(event);
            Ok(())
        };
        Ok((self.call(request, input, keep, std::future::pending()).await?, output))
    }

    /// Makes a request, and passes on each event as it comes. If `cancel` completes first, code
    /// that is running ends as `cancelled`.
    pub async fn call<O: Operation>(
        &mut self,
        request: O,
        input: impl AsyncRead + Unpin,
        mut on_event: impl FnMut(Event) -> io::Result<()>,
        cancel: impl Future<Output = ()>,
    ) -> Result<O::Reply, ClientError> {
        let (mut call, mut cancel) = (self.start(request, input)?, pin!(cancel));
        let mut is_cancelled = false;
        loop {
            tokio::select! {
                biased;
                () = &mut cancel, if !is_cancelled => {
                    is_cancelled = true;
                    call.cancel()?;
                }
                step = call.next() => match step? {
                    Step::Event(event) => on_event(event).map_err(ClientError::Output)?,
                    Step::Done(reply) => return Ok(reply),
                },
            }
        }
    }

    /// Begins a request. `input` is read only as fast as the sandbox takes it.
    pub fn start<O: Operation, Input: AsyncRead + Unpin>(
        &mut self,
        request: O,
        input: Input,
    ) -> Result<Call<'_, O::Reply, Input>, ClientError> {
        self.queue(ClientFrame::Request(request.into()))?;
        let credit = INPUT_WINDOW as usize;
        Ok(Call { client: self, input: Some(input), credit, reply: PhantomData })
    }

    /// Stops the daemon, and waits until it has cleaned up.
    pub async fn stop(mut self, when: StopWhen) -> Result<(), ClientError> {
        self.ask(Stop { when }).await?;
        while let Ok(Some(_)) = self.reader.next_body().await {}
        Ok(())
    }

    /// Has the daemon leave its sessions to the next, and waits until it has.
    pub async fn restart(&mut self, when: StopWhen) -> Result<(), ClientError> {
        self.ask(Restart { when }).await?;
        while let Ok(Some(_)) = self.reader.next_body().await {}
        Ok(())
    }

    /// Whether the daemon has closed a connection on which nothing is asked, or said that it will.
    pub async fn is_closed(&mut self) -> bool {
        tokio::select! {
            biased;
            _ = self.reader.has_bytes() => true,
            () = std::future::ready(()) => false,
        }
    }

    fn queue(&mut self, frame: ClientFrame) -> Result<(), ClientError> {
        let too_old = || {
            Failure::invalid("the daemon is of an earlier release, which cannot do this")
                .with_hint("upgrade the daemon, and restart it")
        };
        self.unsent.extend(frame.encode_as(self.version)?.ok_or_else(too_old)?);
        Ok(())
    }
}

impl<Reply: TryFrom<super::Reply>, Input: AsyncRead + Unpin> Call<'_, Reply, Input> {
    /// Asks the daemon to end the request. Its reply still has to be awaited.
    pub fn cancel(&mut self) -> Result<(), ClientError> {
        self.client.queue(ClientFrame::Cancel)
    }

    /// Sends input until the daemon has something to say. Safe to cancel.
    pub async fn next(&mut self) -> Result<Step<Reply>, ClientError> {
        loop {
            let Client { version, reader, writer, unsent, is_flushed } = &mut *self.client;
            // Input that is at hand goes first, so that a short request takes one write.
            tokio::select! {
                biased;
                Some(chunk) = read(self.input.as_mut(), self.credit) => self.send_input(chunk)?,
                written = write(writer, unsent), if !(unsent.is_empty() && *is_flushed) => {
                    *is_flushed = unsent.is_empty();
                    // A daemon that has stopped reading may still have said why.
                    unsent.drain(..written.unwrap_or(unsent.len()));
                }
                body = reader.next_body() => {
                    match ServerFrame::decode_as(body?.ok_or(ClientError::Closed)?, *version)? {
                        ServerFrame::Event(Event::Unknown) | ServerFrame::Unknown => {}
                        ServerFrame::Event(event) => return Ok(Step::Event(event)),
                        ServerFrame::Credit(bytes) => self.credit += bytes as usize,
                        ServerFrame::Failed(failure) => return Err(failure.into()),
                        ServerFrame::Reply(reply) => {
                            return reply.try_into().map(Step::Done).or(Err(ClientError::Unexpected));
                        }
                    }
                }
            }
        }
    }

    fn send_input(&mut self, chunk: io::Result<Vec<u8>>) -> Result<(), ClientError> {
        let chunk = chunk.map_err(ClientError::Input)?;
        if chunk.is_empty() {
            self.input = None;
            return self.client.queue(ClientFrame::InputEnd);
        }
        self.credit -= chunk.len();
        self.client.queue(ClientFrame::Input(chunk))
    }
}

/// The next bytes of `input`, if it is open and there is credit for some.
async fn read(
    input: Option<&mut (impl AsyncRead + Unpin)>,
    credit: usize,
) -> Option<io::Result<Vec<u8>>> {
    let input = input.filter(|_| credit > 0)?;
    let mut chunk = Vec::with_capacity(CHUNK);
    Some(input.take(credit.min(CHUNK) as u64).read_buf(&mut chunk).await.map(|_| chunk))
}

/// Writes some of `bytes`. Where there are none, flushes: TLS may hold back what it has taken.
async fn write(writer: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<usize> {
    if bytes.is_empty() { writer.flush().await.map(|()| 0) } else { writer.write(bytes).await }
}
