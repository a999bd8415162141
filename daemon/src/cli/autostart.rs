//! How a client starts a daemon, from both sides.
//!
//! The client takes the socket's lock and hands it over as the daemon's stdin, so of many clients
//! only one starts anything. The daemon answers with one frame on stdout: ready, or why not.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use emberd_proto::api::Failure;
use emberd_proto::codec::{self, FrameReader};
use emberd_proto::units::MIB;
use nix::unistd;
use tokio::process::Command;

use super::stdio;
use crate::config::{Settings, Sources};
use crate::front::socket::SocketLock;

/// A log that has grown past this is begun again.
const MAX_LOG_BYTES: u64 = 8 * MIB;

pub(super) fn log_path(settings: &Settings) -> PathBuf {
    settings.state_dir.join("daemon.log")
}

/// Starts a daemon, and waits until it listens.
pub(super) async fn launch(lock: SocketLock, sources: &Sources, settings: &Settings) -> Result<()> {
    let path = log_path(settings);
    let log = open_log(settings).with_context(|| format!("cannot open {}", path.display()))?;
    let mut command = Command::new(own_program());
    command.args(["serve", "--auto-started"]);
    for (flag, file) in [("--config", &sources.config_file), ("--env-file", &sources.env_file)] {
        if let Some(file) = file {
            command.arg(flag).arg(file);
        }
    }
    for (key, value) in
        sources.flags.iter().filter(|(key, _)| super::folders::DAEMON_FLAGS.contains(key))
    {
        command.env(format!("EMBERD_{}", key.replace('.', "_").to_uppercase()), value);
    }
    command.stdin(OwnedFd::from(lock)).stdout(Stdio::piped()).stderr(log);
    let mut daemon = command.spawn().context("cannot start a daemon")?;
    // It holds our copy of the lock.
    drop(command);

    let mut answer = FrameReader::new(daemon.stdout.take().expect("stdout is a pipe"));
    match answer.next::<Result<(), Failure>>().await {
        Ok(Some(started)) => started.context("cannot start a daemon"),
        _ => bail!(
            "the daemon ended as it started ({}); see {}",
            daemon.wait().await?,
            path.display()
        ),
    }
}

/// This program, even if the environment that held it has since been removed or upgraded.
fn own_program() -> PathBuf {
    let path = std::env::current_exe().ok().filter(|path| path.exists());
    path.unwrap_or_else(|| "/proc/self/exe".into())
}

fn open_log(settings: &Settings) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(&settings.state_dir)?;
    let log = File::options().create(true).append(true).mode(0o600).open(log_path(settings))?;
    if log.metadata()?.len() > MAX_LOG_BYTES {
        log.set_len(0)?;
    }
    Ok(log)
}

/// The client that started this daemon, and waits to hear how that went.
#[derive(Debug)]
pub(super) struct Starter(OwnedFd);

impl Starter {
    /// Cuts this process loose from the client's terminal and descriptors, and returns the lock's.
    /// Must come before anything here opens a file or starts a thread.
    pub(super) fn detach() -> Result<(Self, OwnedFd)> {
        unistd::setsid().context("cannot start a session")?;
        close_inherited()?;
        let lock = io::stdin().as_fd().try_clone_to_owned()?;
        let answer = io::stdout().as_fd().try_clone_to_owned()?;
        let null = File::options().read(true).write(true).open("/dev/null")?;
        unistd::dup2_stdin(&null)?;
        unistd::dup2_stdout(&null)?;
        Ok((Self(answer), lock))
    }

    /// A client that has stopped waiting is no reason to stop.
    pub(super) fn tell(self, started: &Result<(), Failure>) {
        if let Ok(frame) = codec::encode(started) {
            let _ = stdio::write_all(self.0.as_fd(), &frame);
        }
    }
}

/// Whoever waits for the end of a pipe that the client had would otherwise wait for the daemon.
fn close_inherited() -> io::Result<()> {
    let names =
        fs::read_dir(crate::platform::OWN_DESCRIPTORS)?.flatten().map(|entry| entry.file_name());
    let open: Vec<RawFd> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|&descriptor| descriptor > libc::STDERR_FILENO) {
        // One of them was the listing's own, and is closed already.
        let _ = unistd::close(descriptor);
    }
    Ok(())
}
