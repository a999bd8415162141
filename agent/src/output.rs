//! Carries a sandbox's stdout and stderr to the daemon.
//!
//! The runner writes each line as it is printed, so that a watcher sees it at once and a kill loses
//! nothing. That would make a flood of prints slow, so during one the agent has the runner buffer,
//! and has it flush as soon as the flood ebbs. `stdio.py` is the other half.

use std::time::Duration;

use emberd_proto::Event;
use emberd_proto::codec::CHUNK;
use emberd_proto::link::{FromAgent, LinkError};
use rustix::process::Signal;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::sandbox::Sandbox;
use crate::server::Replies;

/// Both are ignored by default, so they do no harm to a program that the runner has become.
const BUFFER: Signal = Signal::URG;
pub(crate) const FLUSH: Signal = Signal::WINCH;

/// A flood is this many lines, without a pause as long as `EBB`, within `FLOOD_WINDOW`.
const FLOOD_LINES: usize = 1000;
const FLOOD_WINDOW: Duration = Duration::from_millis(50);
const EBB: Duration = Duration::from_millis(20);

/// Tells a flood of lines from ordinary output.
struct FloodGauge<'a> {
    sandbox: &'a Sandbox,
    since: Instant,
    lines: usize,
    /// Set during a flood.
    ebbs_at: Option<Instant>,
}

impl<'a> FloodGauge<'a> {
    fn new(sandbox: &'a Sandbox) -> Self {
        Self { sandbox, since: Instant::now(), lines: 0, ebbs_at: None }
    }

    fn observe(&mut self, bytes: &[u8]) {
        let now = Instant::now();
        if self.ebbs_at.is_none() {
            if now - self.since > FLOOD_WINDOW {
                (self.since, self.lines) = (now, 0);
            }
            self.lines += bytes.split(|&byte| byte == b'\n').count() - 1;
            if self.lines < FLOOD_LINES {
                return;
            }
            self.sandbox.signal_runner(BUFFER);
        }
        self.ebbs_at = Some(now + EBB);
    }

    async fn ebb(&mut self) {
        let Some(at) = self.ebbs_at else { return std::future::pending().await };
        sleep_until(at).await;
        (self.ebbs_at, self.lines) = (None, 0);
        self.sandbox.signal_runner(FLUSH);
    }
}

/// Sends what comes out of `pipe` until `ended` is set, and then what is already in it. A child that
/// keeps the pipe open does not hold up the answer.
pub(crate) async fn forward(
    pipe: &mut pipe::Receiver,
    event: fn(Vec<u8>) -> Event,
    sandbox: &Sandbox,
    replies: &Replies,
    mut ended: watch::Receiver<bool>,
) -> Result<(), LinkError> {
    let is_stdout = matches!(event(Vec::new()), Event::Stdout(_));
    let mut gauge = FloodGauge::new(sandbox);
    let mut is_open = true;
    let mut chunk = Vec::with_capacity(CHUNK);
    loop {
        tokio::select! {
            biased;
            () = async { drop(ended.wait_for(|&ended| ended).await) } => break,
            read = pipe.read_buf(&mut chunk), if is_open => is_open = matches!(read, Ok(1..)),
            () = gauge.ebb() => {}
        }
        if !chunk.is_empty() {
            if is_stdout {
                gauge.observe(&chunk);
            }
            replies.send(FromAgent::Event(event(chunk.clone()))).await?;
            chunk.clear();
        }
    }
    // The user can enlarge a pipe, but only up to a megabyte or so.
    let waiting = rustix::io::ioctl_fionread(&*pipe).unwrap_or(0);
    let mut rest = vec![0; usize::try_from(waiting).unwrap_or(0)];
    if !rest.is_empty() {
        let count = rustix::io::read(&*pipe, &mut rest[..]).unwrap_or(0);
        for chunk in rest[..count].chunks(CHUNK) {
            replies.send(FromAgent::Event(event(chunk.to_vec()))).await?;
        }
    }
    Ok(())
}
