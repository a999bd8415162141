//! The standard streams, without threads or buffers.
//!
//! They are shared with other processes, so their blocking mode is neither changed nor relied on.

use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, Interest, ReadBuf};

/// Writes a command's data to stdout.
pub(super) fn print(text: impl AsRef<[u8]>) -> io::Result<()> {
    write_all(io::stdout().as_fd(), text.as_ref())
}

pub(super) fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    let mut json = serde_json::to_vec(value)?;
    json.push(b'\n');
    print(json)
}

pub(super) fn write_all(stream: BorrowedFd<'_>, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match unistd::write(stream, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::EAGAIN | Errno::EINTR) => {
                is_ready(stream, PollFlags::POLLOUT, PollTimeout::NONE)?;
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

fn is_ready(stream: BorrowedFd<'_>, event: PollFlags, wait: PollTimeout) -> io::Result<bool> {
    match poll(&mut [PollFd::new(stream, event)], wait) {
        Err(Errno::EINTR) => Ok(false),
        ready => Ok(ready? > 0),
    }
}

/// Reads stdin only when that will not block, so nothing ever waits for it to end.
#[derive(Debug, Default)]
pub(super) struct Stdin {
    /// Made on the first wait. Files never need one, and epoll would refuse them.
    watcher: Option<AsyncFd<io::Stdin>>,
}

impl AsyncRead for Stdin {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let stdin = io::stdin();
        loop {
            if is_ready(stdin.as_fd(), PollFlags::POLLIN, PollTimeout::ZERO)? {
                if is_anothers_terminal(&stdin) {
                    return Poll::Ready(Ok(()));
                }
                match unistd::read(&stdin, buffer.initialize_unfilled()) {
                    Ok(count) => buffer.advance(count),
                    // `nohup` leaves a stdin that cannot be read.
                    Err(Errno::EBADF) => {}
                    Err(Errno::EAGAIN | Errno::EINTR) => continue,
                    Err(error) => return Poll::Ready(Err(error.into())),
                }
                return Poll::Ready(Ok(()));
            }
            let watcher = match &mut self.watcher {
                Some(watcher) => watcher,
                none => none.insert(watch_stdin()?),
            };
            ready!(watcher.poll_read_ready(context))?.clear_ready();
        }
    }
}

#[expect(unsafe_code, reason = "tokio's safe constructor is deprecated")]
fn watch_stdin() -> io::Result<AsyncFd<io::Stdin>> {
    // SAFETY: a client never closes or replaces its stdin.
    Ok(unsafe { AsyncFd::register_with_interest(io::stdin(), Interest::READABLE) }?)
}

/// A background job that reads its terminal is stopped, though the script may want no input.
fn is_anothers_terminal(stdin: &io::Stdin) -> bool {
    stdin.is_terminal() && unistd::tcgetpgrp(stdin).is_ok_and(|group| group != unistd::getpgrp())
}
