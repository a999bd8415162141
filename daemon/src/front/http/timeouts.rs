//! A connection that waits for its client, but not for ever.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

/// How long a client may take over its headers, pause in a body, or go without reading.
pub(super) const STALL_TIME: Duration = Duration::from_mins(1);
/// How long what a client still sends is discarded, once it has been answered.
const LINGER_TIME: Duration = Duration::from_secs(5);

pub(super) struct WithTimeouts<S> {
    stream: S,
    /// Each starts at the first wait, so that a prompt client costs no timer.
    stalled: Option<Pin<Box<Sleep>>>,
    lingering: Option<Pin<Box<Sleep>>>,
}

impl<S: Unpin> WithTimeouts<S> {
    pub(super) fn new(stream: S) -> Self {
        Self { stream, stalled: None, lingering: None }
    }

    fn poll_in_time<T>(
        &mut self,
        context: &mut Context<'_>,
        write: impl FnOnce(Pin<&mut S>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if let written @ Poll::Ready(_) = write(Pin::new(&mut self.stream), context) {
            return written;
        }
        let deadline = self.stalled.get_or_insert_with(|| Box::pin(sleep(STALL_TIME)));
        deadline.as_mut().poll(context).map(|()| Err(io::ErrorKind::TimedOut.into()))
    }

    fn note_progress(&mut self, written: io::Result<usize>) -> io::Result<usize> {
        written.inspect(|_| self.stalled = None)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for WithTimeouts<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for WithTimeouts<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_in_time(context, |stream, context| stream.poll_write(context, bytes))
            .map(|written| self.note_progress(written))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_in_time(context, |stream, context| stream.poll_write_vectored(context, slices))
            .map(|written| self.note_progress(written))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    /// TLS takes a small write at once, and waits here.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_in_time(context, AsyncWrite::poll_flush)
    }

    /// Closing with input unread resets the connection, and a client that sends its whole body
    /// before it reads would never learn why it was refused.
    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.lingering.is_none() {
            ready!(self.poll_in_time(context, AsyncWrite::poll_shutdown))?;
        }
        let Self { stream, lingering, .. } = &mut *self;
        let deadline = lingering.get_or_insert_with(|| Box::pin(sleep(LINGER_TIME)));
        let mut discarded = [0; 16 << 10];
        while deadline.as_mut().poll(context).is_pending() {
            let mut buffer = ReadBuf::new(&mut discarded);
            let read = ready!(Pin::new(&mut *stream).poll_read(context, &mut buffer));
            if read.is_err() || buffer.filled().is_empty() {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncWriteExt, duplex};
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_client_that_neither_reads_nor_leaves_is_given_up() {
        let (ours, _client) = duplex(8);
        let (mut timeouts, began) = (WithTimeouts::new(ours), Instant::now());
        assert_eq!(timeouts.write_all(&[0; 9]).await.unwrap_err().kind(), io::ErrorKind::TimedOut);
        timeouts.shutdown().await.unwrap();
        assert_eq!(began.elapsed(), STALL_TIME + LINGER_TIME);
    }

    #[tokio::test(start_paused = true)]
    async fn so_is_one_behind_a_buffer() {
        let (ours, _client) = duplex(8);
        let mut timeouts = WithTimeouts::new(tokio::io::BufWriter::new(ours));
        timeouts.write_all(&[0; 9]).await.unwrap();
        for waited in [timeouts.flush().await, timeouts.shutdown().await] {
            assert_eq!(waited.unwrap_err().kind(), io::ErrorKind::TimedOut);
        }
    }
}
