//! The socket that the agent in one local container connects to.

use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tokio::net::{UnixListener, UnixStream};

use crate::runtime::Lifeline;

/// Once it is dropped, nothing else in the container can connect.
pub(super) struct AgentSocket {
    pub(super) path: PathBuf,
    listener: UnixListener,
}

impl AgentSocket {
    pub(super) fn open(folder: &Path) -> Result<Self> {
        let name = uuid::Uuid::new_v4().simple().to_string();
        // The real path may be longer than a socket's address can be.
        let opened = File::open(folder)?;
        let listener = UnixListener::bind(format!("/proc/self/fd/{}/{name}", opened.as_raw_fd()))
            .with_context(|| format!("cannot make a socket in {}", folder.display()))?;
        let socket = Self { path: folder.join(name), listener };
        // The agent runs as another user. A parent folder keeps the host's other users out.
        fs::set_permissions(&socket.path, Permissions::from_mode(0o666))?;
        Ok(socket)
    }

    pub(super) async fn accept(&self) -> std::io::Result<(UnixStream, Lifeline)> {
        let link = self.listener.accept().await?.0;
        Ok((link, self.listener.accept().await?.0.into_std()?.into()))
    }
}

impl Drop for AgentSocket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
