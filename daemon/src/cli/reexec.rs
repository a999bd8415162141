//! How `emberd serve` restarts in place. It keeps its process id, so that whatever supervises it
//! notices nothing, and the socket's lock, so that no client starts a daemon in between.

use std::convert::Infallible;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::{env, io};

use anyhow::{Context, Result};
use rustix::io::{FdFlags, fcntl_setfd};

use crate::config::Secret;
use crate::front::socket::SocketLock;

const FLAG: &str = "--restarted";
/// Not `EMBERD_API_KEY`, which no later settings could withdraw.
const GENERATED_KEY: &str = "_EMBERD_GENERATED_KEY";

/// What the next daemon gets from this one.
pub(super) struct Successor {
    /// Found at the start, since an upgrade unlinks the file that is running.
    program: PathBuf,
    /// Those from systemd, under the numbers that they came with.
    sockets: Vec<OwnedFd>,
    /// Clients have the one that `--generate-key` made.
    generated_key: Option<Secret>,
}

impl Successor {
    pub(super) fn new(sockets: Vec<OwnedFd>, generated_key: Option<Secret>) -> Self {
        let running = env::current_exe().unwrap_or_default();
        // An upgrade may point the link that was named at another file.
        let named = env::args_os().next().and_then(|name| which::which(name).ok());
        let named = named.filter(|path| path.canonicalize().is_ok_and(|real| real == running));
        Self { program: named.unwrap_or(running), sockets, generated_key }
    }

    pub(super) fn exec(self, lock: SocketLock) -> Result<Infallible> {
        self.sockets.iter().try_for_each(|socket| fcntl_setfd(socket, FdFlags::empty()))?;
        let mut command = Command::new(&self.program);
        command.args(env::args_os().skip(1).filter(|argument| argument != FLAG)).arg(FLAG);
        command.envs(self.generated_key.iter().map(|key| (GENERATED_KEY, key.expose())));
        let error = command.stdin(OwnedFd::from(lock)).exec();
        Err(error).with_context(|| format!("cannot restart as {}", self.program.display()))
    }
}

/// The key that [`Successor::exec`] has passed.
pub(super) fn generated_key() -> Option<Secret> {
    Secret::from_variable(GENERATED_KEY)
}

/// The lock that [`Successor::exec`] has passed.
pub(super) fn take_lock() -> io::Result<OwnedFd> {
    let lock = io::stdin().as_fd().try_clone_to_owned()?;
    nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
    Ok(lock)
}
