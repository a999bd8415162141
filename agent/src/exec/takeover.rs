//! Waits for the next daemon, once the link to the last has closed.
//!
//! The wait blocks the agent's one thread on purpose. Its sandboxes are frozen meanwhile, and a task
//! that went on would kill a cell for not answering its interrupt.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use emberd_proto::codec::{self, CHUNK, Encode};
use emberd_proto::link::SandboxId;
use emberd_proto::link::takeover::{Exported, Hello, LINK_VERSION, Order};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::executor::archive;
use super::sandbox::Sandbox;
use crate::confine::init_commands::Kill;
use crate::confine::socket;

/// Where there is no freezer: how often the processes are stopped again, and how much processor time
/// they may take in spite of that before they are killed.
const STOP_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
const MOST_CPU: Duration = Duration::from_secs(1);

pub(crate) type Sandboxes = HashMap<SandboxId, Arc<Sandbox>>;

/// The link to the next daemon, or `None` where the container is to end.
pub(crate) async fn await_daemon(
    lifeline: &UnixStream,
    sandboxes: &Sandboxes,
    has_freezer: bool,
) -> Option<UnixStream> {
    loop {
        if !has_freezer {
            keep_stopped(lifeline, sandboxes);
        }
        let ((), mut descriptors) = socket::receive(lifeline).ok()?;
        let mut link = UnixStream::from(descriptors.pop()?);
        // This daemon may die too.
        if obey(&mut link, sandboxes).await.is_ok() {
            for sandbox in sandboxes.values() {
                sandbox.set_paused(false);
            }
            return Some(link);
        }
    }
}

/// Returns when the lifeline has something to read.
fn keep_stopped(lifeline: &UnixStream, sandboxes: &Sandboxes) {
    let cpu = |sandbox: &Arc<Sandbox>| -> Duration {
        user_processes(sandbox).map(|pid| sandbox.proc.cpu_with_children(pid)).sum()
    };
    let limits: Vec<_> = sandboxes.values().map(|it| (it, cpu(it) + MOST_CPU)).collect();
    loop {
        for &(sandbox, limit) in &limits {
            sandbox.set_paused(true);
            if cpu(sandbox) > limit {
                sandbox.send_signals(Kill::All { signal: libc::SIGKILL });
            }
        }
        if poll(&mut [PollFd::new(lifeline, PollFlags::IN)], Some(&STOP_INTERVAL)) == Ok(1) {
            return;
        }
    }
}

fn user_processes(sandbox: &Sandbox) -> impl Iterator<Item = i32> {
    sandbox.proc.list(".").into_iter().flatten().filter(|&pid| pid != 1).map(u32::cast_signed)
}

/// Greets a daemon, and returns once it has said to resume.
async fn obey(link: &mut UnixStream, sandboxes: &Sandboxes) -> Result<()> {
    let ids = sandboxes.keys().copied().collect();
    send(link, &Hello { link_version: LINK_VERSION, sandboxes: ids })?;
    while let Order::Export(id) = codec::read_blocking(link)? {
        let exported = export(sandboxes.get(&id), link).await;
        send(link, &Exported::End(exported.map_err(|error| format!("{error:#}"))))?;
    }
    Ok(())
}

async fn export(sandbox: Option<&Arc<Sandbox>>, link: &mut UnixStream) -> Result<()> {
    let sandbox = sandbox.context("there is no such sandbox")?;
    // The archive is made by paths, so no process may be left that could swap a folder for a link.
    kill_all(sandbox).await?;
    sandbox.workdir.enter()?;
    allow_reading(Path::new("."));
    let packed = archive::pack(Path::new("."), sandbox.limits.disk_bytes, Frames(link));
    // A working directory would keep the sandbox's files in memory.
    Ok(std::env::set_current_dir("/").and(packed)?)
}

async fn kill_all(sandbox: &Sandbox) -> Result<()> {
    if sandbox.init.is_some() {
        return sandbox.destroy().await;
    }
    for _ in 0..2000 {
        sandbox.kill();
        if !user_processes(sandbox).any(|pid| sandbox.proc.is_alive(pid)) {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    bail!("a killed process does not end")
}

/// One file that its owner may not read would otherwise fail the whole archive.
fn allow_reading(path: &Path) {
    let Ok(found) = path.symlink_metadata() else { return };
    let (mode, needed) = (found.permissions().mode(), if found.is_dir() { 0o500 } else { 0o400 });
    if mode & needed != needed {
        let _ = fs::set_permissions(path, Permissions::from_mode(mode | needed));
    }
    if found.is_dir() {
        let entries = fs::read_dir(path).into_iter().flatten().flatten();
        // Collected first, so that a deep tree does not keep a descriptor open for each level.
        for child in entries.map(|entry| entry.path()).collect::<Vec<_>>() {
            allow_reading(&child);
        }
    }
}

fn send(link: &mut UnixStream, message: &impl Encode) -> io::Result<()> {
    link.write_all(&codec::encode(message).map_err(io::Error::other)?)
}

/// Sends what is written to it as [`Exported::Bytes`].
struct Frames<'a>(&'a mut UnixStream);

impl Write for Frames<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK)];
        send(self.0, &Exported::Bytes(chunk.to_vec())).map(|()| chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
