//! The socket's file: made with the right mode, and removed at the end.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::stat::{Mode, fchmod};
use tokio::net::{UnixListener, UnixSocket};

use super::{SocketLock, access};
use crate::config::Settings;

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: u32 = 4096;

/// A socket that has its name and mode, and refuses connections until it is served.
#[derive(Debug)]
pub struct BoundSocket {
    socket: UnixSocket,
    file: SocketFile,
}

/// Our socket's entry in its folder, which is removed on drop.
#[derive(Debug)]
pub(super) struct SocketFile {
    path: PathBuf,
    inode: u64,
    pub(super) group: Option<u32>,
    _lock: SocketLock,
}

impl BoundSocket {
    /// Binds the socket, in the place of one that a dead daemon left.
    pub fn bind(settings: &Settings, lock: SocketLock) -> Result<Self> {
        let path = settings.socket.clone();
        let group = settings.socket_group.as_deref().map(access::group_id).transpose()?;
        let socket = remove_stale(&path)
            .and_then(|()| bind(&path, group))
            .with_context(|| format!("cannot listen on {}", path.display()))?;
        let inode = fs::symlink_metadata(&path)?.ino();
        Ok(Self { socket, file: SocketFile { path, inode, group, _lock: lock } })
    }

    pub(super) fn listen(self) -> io::Result<(UnixListener, SocketFile)> {
        Ok((self.socket.listen(BACKLOG)?, self.file))
    }
}

fn remove_stale(path: &Path) -> Result<()> {
    let Ok(metadata) = fs::symlink_metadata(path) else { return Ok(()) };
    ensure!(metadata.file_type().is_socket(), "it exists, and is not a socket");
    let answers = std::os::unix::net::UnixStream::connect(path).is_ok();
    ensure!(!answers, "another program is listening there");
    Ok(fs::remove_file(path)?)
}

fn bind(path: &Path, group: Option<u32>) -> Result<UnixSocket> {
    let socket = UnixSocket::new_stream()?;
    // Linux gives the file the mode of the unbound socket, so it is never wider open than this.
    fchmod(&socket, Mode::S_IRUSR | Mode::S_IWUSR)?;
    socket.bind(path)?;
    if group.is_some() {
        lchown(path, None, group).context("cannot give it to `socket_group`")?;
        fs::set_permissions(path, Permissions::from_mode(0o660))?;
    }
    Ok(socket)
}

impl SocketFile {
    /// Whether clients can still find the socket: runtime folders are emptied at logout.
    pub(super) fn exists(&self) -> bool {
        fs::symlink_metadata(&self.path).is_ok_and(|metadata| metadata.ino() == self.inode)
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.exists() {
            let _ = fs::remove_file(&self.path);
        }
    }
}
