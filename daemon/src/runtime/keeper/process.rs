//! The keeper itself.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::Result;
use futures_util::StreamExt;
use futures_util::stream;
use tokio::net::UnixListener;
use tokio::time::{Instant, timeout};

use super::NAME;
use super::messages::{self, Answer, Request};
use crate::runtime::{Lifeline, Location};

/// Freezing is repeated at growing intervals, since an engine may yet carry out a dead daemon's last
/// request to thaw.
const FIRST_INTERVAL: Duration = Duration::from_millis(250);
const FREEZE_TIME: Duration = Duration::from_secs(30);
const PARALLEL_CALLS: usize = 16;

#[derive(Default)]
struct Holdings {
    by_key: HashMap<String, Held>,
    /// How long a daemon may be absent, where the last one has said so.
    timeout: Option<Duration>,
}

struct Held {
    location: Location,
    lifeline: Lifeline,
    _files: Vec<OwnedFd>,
}

/// Serves one daemon after another on the listener that is its stdin, until it holds nothing or no
/// daemon comes.
pub async fn run() -> Result<()> {
    nix::unistd::setsid()?;
    // Only for `ps`.
    let _ = std::fs::write("/proc/self/comm", NAME);
    let listener =
        std::os::unix::net::UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;

    let (mut holdings, mut deadline) = (Holdings::default(), Instant::now());
    let mut next = Some(accept(&listener).await);
    while let Some(daemon) = next.take() {
        if holdings.serve(&daemon).is_ok() {
            // Its sender takes the close to mean that all is gone.
            holdings.destroy().await;
            return Ok(());
        }
        // A daemon that fails before it has taken anything over does not put the end off.
        deadline = holdings.timeout.take().map_or(deadline, |timeout| Instant::now() + timeout);
        let mut interval = FIRST_INTERVAL;
        while next.is_none() && !holdings.by_key.is_empty() && Instant::now() < deadline {
            holdings.freeze().await;
            let wait = interval.min(deadline.saturating_duration_since(Instant::now()));
            next = timeout(wait, accept(&listener)).await.ok();
            interval *= 2;
        }
    }
    holdings.destroy().await;
    Ok(())
}

/// The next connection of our own user's, which blocks.
async fn accept(listener: &UnixListener) -> UnixStream {
    let user = nix::unistd::geteuid().as_raw();
    loop {
        if let Ok((stream, _)) = listener.accept().await
            && stream.peer_cred().is_ok_and(|peer| peer.uid() == user)
            && let Ok(stream) = stream.into_std()
            && stream.set_nonblocking(false).is_ok()
        {
            return stream;
        }
        tokio::time::sleep(FIRST_INTERVAL).await;
    }
}

impl Holdings {
    /// Succeeds where the daemon says to end, and fails where it has gone.
    fn serve(&mut self, daemon: &UnixStream) -> io::Result<()> {
        loop {
            match messages::receive(daemon)? {
                (Request::Hold { key, location, timeout }, mut files) => {
                    // Descriptors past this process's limit do not arrive.
                    if !files.is_empty() {
                        let lifeline = UnixStream::from(files.remove(0)).into();
                        self.by_key
                            .insert(key, Held { location: *location, lifeline, _files: files });
                    }
                    self.timeout = Some(timeout);
                }
                (Request::Release { key }, _) => drop(self.by_key.remove(&key)),
                (Request::List, _) => {
                    for (key, held) in &self.by_key {
                        let answer = Answer::Held { key: key.clone() };
                        messages::send(daemon, &answer, &[held.lifeline.as_fd()])?;
                    }
                    let pid = std::process::id().cast_signed();
                    messages::send(daemon, &Answer::Done { pid }, &[])?;
                }
                (Request::End, _) => return Ok(()),
            }
        }
    }

    /// One for each container.
    fn containers(&self) -> Vec<&Held> {
        let mut containers: Vec<&Held> = Vec::new();
        for held in self.by_key.values() {
            if containers.iter().all(|other| other.location != held.location) {
                containers.push(held);
            }
        }
        containers
    }

    /// Ends each container that cannot be frozen.
    async fn freeze(&self) {
        let freeze = async |held: &Held| {
            if !matches!(timeout(FREEZE_TIME, held.location.freeze()).await, Ok(Ok(()))) {
                held.lifeline.cut();
            }
        };
        stream::iter(self.containers()).for_each_concurrent(PARALLEL_CALLS, freeze).await;
    }

    async fn destroy(&self) {
        let containers = stream::iter(self.containers());
        containers
            .for_each_concurrent(PARALLEL_CALLS, |it| it.location.destroy(&it.lifeline))
            .await;
    }
}
