//! Carries a sandbox's stdout and stderr to the daemon.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use anyhow::Result;
use emberd_proto::api::Event;
use emberd_proto::codec::CHUNK;
use emberd_proto::link::FromAgent;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio::time::timeout;

use super::outbox::Outbox;

/// A read with this many lines shows a program that prints faster than they can be sent singly.
const MANY_LINES: usize = 4;
/// How long such a program's lines are left to collect in the pipe.
const BATCH_TIME: Duration = Duration::from_millis(1);

/// The agent's end of stdout or stderr. It is `None` only during [`Self::wait_for_batch`].
pub(crate) struct OutputPipe(Option<pipe::Receiver>);

impl OutputPipe {
    pub(crate) fn new(pipe: OwnedFd) -> io::Result<Self> {
        Ok(Self(Some(pipe::Receiver::from_owned_fd(pipe)?)))
    }

    /// Sends what comes out until `ended` is set, and then what is already in the pipe. A child
    /// that keeps it open does not hold up the answer.
    pub(crate) async fn forward(
        &mut self,
        event: fn(Vec<u8>) -> Event,
        outbox: Outbox,
        mut ended: watch::Receiver<bool>,
    ) -> Result<()> {
        let mut is_open = true;
        let mut chunk = Vec::with_capacity(CHUNK);
        while let Some(pipe) = &mut self.0 {
            tokio::select! {
                biased;
                () = until_set(&mut ended) => break,
                read = pipe.read_buf(&mut chunk), if is_open => is_open = matches!(read, Ok(1..)),
            }
            if !chunk.is_empty() {
                outbox.send(FromAgent::Event(event(chunk.clone()))).await?;
            }
            if chunk.len() < CHUNK / 4 && chunk.split(|&it| it == b'\n').nth(MANY_LINES).is_some() {
                self.wait_for_batch(&mut ended).await?;
            }
            chunk.clear();
        }
        // The user can enlarge a pipe, but only up to a megabyte or so.
        let waiting = rustix::io::ioctl_fionread(&*self).unwrap_or(0);
        let mut rest = vec![0; usize::try_from(waiting).unwrap_or(0)];
        if !rest.is_empty() {
            let count = rustix::io::read(&*self, &mut rest[..]).unwrap_or(0);
            for chunk in rest[..count].chunks(CHUNK) {
                outbox.send(FromAgent::Event(event(chunk.to_vec()))).await?;
            }
        }
        Ok(())
    }

    /// Waits with the pipe taken out of epoll, where each write would pay for waking the agent.
    async fn wait_for_batch(&mut self, ended: &mut watch::Receiver<bool>) -> io::Result<()> {
        let Some(pipe) = self.0.take() else { return Ok(()) };
        let unwatched = pipe.into_nonblocking_fd()?;
        let _ = timeout(BATCH_TIME, until_set(ended)).await;
        self.0 = Some(pipe::Receiver::from_owned_fd_unchecked(unwatched)?);
        Ok(())
    }
}

impl AsFd for OutputPipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("a failure to watch it again has ended the sandbox").as_fd()
    }
}

/// The kernel gives each user 64 MiB of pipes, and only tiny ones after that. So the pipes that
/// nobody is using are kept small. One that holds output, or cannot grow, stays as it is.
pub(crate) fn resize_pipe(pipe: impl AsFd, is_idle: bool) {
    let _ = rustix::pipe::fcntl_setpipe_size(pipe, if is_idle { 4 << 10 } else { 64 << 10 });
}

async fn until_set(flag: &mut watch::Receiver<bool>) {
    drop(flag.wait_for(|&is_set| is_set).await);
}
