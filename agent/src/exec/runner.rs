//! The process that runs the user's code, as the agent holds it.

use std::os::fd::AsFd;

use anyhow::Result;
use emberd_proto::api::Exit;
use rustix::process::Pid;
use tokio::net::unix::pipe;
use tokio::sync::watch;

use super::files::Listing;
use super::meter::Meter;
use super::output::OutputPipe;
use crate::confine::python_messages::Control;
use crate::confine::seccomp::ForbiddenCalls;

/// A runner's streams and meter. Whatever is running holds them.
pub(crate) struct Runner {
    pub(crate) stdin: Option<pipe::Sender>,
    pub(crate) stdout: OutputPipe,
    pub(crate) stderr: OutputPipe,
    pub(crate) control: Control,
    pub(crate) meter: Meter,
    pub(crate) forbidden_calls: ForbiddenCalls,
    /// Whether the user has been told that this runner is dead.
    pub(crate) is_lost: bool,
    /// Whether it has yet to answer a request between cells. It reads one request at a time.
    pub(crate) owes_answer: bool,
    /// The files that the last cell made or changed.
    pub(crate) last_changes: Listing,
}

impl Runner {
    /// Discards what a dead runner has left, which may be half of a message.
    pub(crate) fn drop_unread(&mut self) {
        self.control.reset();
        for stream in [self.stdout.as_fd(), self.stderr.as_fd(), self.control.as_fd()] {
            let waiting = rustix::io::ioctl_fionread(stream).unwrap_or(0);
            let _ = rustix::io::read(stream, &mut vec![0; waiting.try_into().unwrap_or(0)][..]);
        }
    }
}

/// A runner's id in the container, and how it ended.
pub(crate) struct RunnerProcess {
    pub(crate) pid: Pid,
    pub(crate) exit: watch::Receiver<Option<Exit>>,
}

impl RunnerProcess {
    /// `status` completes with its wait status.
    pub(crate) fn watch(
        pid: Pid,
        status: impl Future<Output = Result<i32>> + Send + 'static,
    ) -> Self {
        let (publish, exit) = watch::channel(None);
        tokio::spawn(async move { publish.send(status.await.ok().map(decode_wait_status)) });
        Self { pid, exit }
    }

    /// Its id, for as long as that cannot have passed to another process.
    pub(crate) fn live_pid(&self) -> Option<Pid> {
        self.exit.borrow().is_none().then_some(self.pid)
    }
}

pub(crate) fn decode_wait_status(status: i32) -> Exit {
    let [low, high, ..] = status.to_le_bytes();
    if libc::WIFEXITED(status) { Exit::Code(high) } else { Exit::Signal(low & 0x7f) }
}
