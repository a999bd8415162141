//! The lock file beside the socket. Whoever holds it owns the socket.
//!
//! The kernel releases it however its holder dies. The file is never removed, since two processes
//! could then hold locks on two files of one name.

use std::fs::{File, TryLockError};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::thread;

use anyhow::{Context, Result, ensure};
use tokio::sync::oneshot;

use super::access;
use crate::config::Settings;

/// The sole right to listen on a socket. It can be handed to another process as a descriptor.
#[derive(Debug)]
pub struct SocketLock(File);

impl SocketLock {
    /// Takes the lock, unless someone holds it.
    pub fn try_acquire(settings: &Settings) -> Result<Option<Self>> {
        let file = open(settings)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).context("cannot lock the socket"),
        }
    }

    /// Waits in the kernel's queue for the lock, and so gets it ahead of those who only try.
    pub async fn acquire(settings: &Settings) -> Result<Self> {
        let file = open(settings)?;
        let (sender, locked) = oneshot::channel();
        // Not a blocking task, for which the runtime would wait after the caller has given up.
        thread::spawn(move || sender.send(file.lock().map(|()| Self(file))));
        locked.await?.context("cannot lock the socket")
    }

    /// Adopts a lock that the parent process took.
    pub fn inherit(descriptor: OwnedFd, settings: &Settings) -> Result<Self> {
        let file = File::from(descriptor);
        let (given, expected) = (file.metadata()?, open(settings)?.metadata()?);
        let is_lock_file = (given.dev(), given.ino()) == (expected.dev(), expected.ino());
        ensure!(is_lock_file && file.try_lock().is_ok(), "the socket's lock was not handed over");
        Ok(Self(file))
    }

    /// The lock is held until both are dropped.
    pub fn try_clone(&self) -> std::io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// Whether a daemon owns `socket`, even one that is still starting or already stopping.
    pub fn is_held(socket: &Path) -> bool {
        File::open(socket.with_added_extension("lock"))
            .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }
}

impl From<SocketLock> for OwnedFd {
    fn from(lock: SocketLock) -> Self {
        lock.0.into()
    }
}

fn open(settings: &Settings) -> Result<File> {
    let group = settings.socket_group.as_deref().map(access::group_id).transpose()?;
    access::prepare_folder(&settings.socket, group)?;
    let path = settings.socket.with_added_extension("lock");
    let mut options = File::options();
    options.write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    let file = options.open(&path).with_context(|| format!("cannot open {}", path.display()))?;
    let owner = file.metadata()?.uid();
    ensure!(access::is_trusted(owner), "{} belongs to user {owner}", path.display());
    Ok(file)
}
