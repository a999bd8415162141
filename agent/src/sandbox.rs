//! A sandbox, as the agent holds it: its processes, files and streams.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{self, Arc, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use emberd_proto::link::ContainerLimits;
use emberd_proto::{Exit, Failure, FailureKind, Limit, LimitHit};
use rustix::fs::{Dir, Mode, OFlags, openat};
use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, Notify, watch};

use crate::files::{Snapshot, Workdir};
use crate::init::{self, Init};
use crate::message::{self, Message, MessageReader};
use crate::meter::Meter;
use crate::proxy::Relay;
use crate::template::Template;

pub(crate) struct Sandbox {
    /// Absent where the container is the sandbox.
    pub(crate) init: Option<Init>,
    runner: sync::Mutex<Runner>,
    _relay: Option<Relay>,
    proc: OwnedFd,
    pub(crate) limits: ContainerLimits,
    pub(crate) workdir: Workdir,
    /// A session's files as they were last reported.
    known_files: sync::Mutex<Snapshot>,
    pub(crate) cancel: Notify,
    is_stopped: AtomicBool,
    is_paused: AtomicBool,
    is_watched: AtomicBool,
    /// Held by whatever is running.
    pub(crate) attendant: Mutex<Attendant>,
}

/// The process that runs the user's code.
#[derive(Clone)]
pub(crate) struct Runner {
    pid: Pid,
    exit: watch::Receiver<Option<Exit>>,
}

/// What it takes to attend to a runner.
pub(crate) struct Attendant {
    pub(crate) stdin: Option<pipe::Sender>,
    pub(crate) stdout: pipe::Receiver,
    pub(crate) stderr: pipe::Receiver,
    pub(crate) control: Control,
    pub(crate) meter: Meter,
    /// Whether the user has been told that this runner is dead.
    pub(crate) is_lost: bool,
}

/// The agent's end of a runner's control socket.
pub(crate) struct Control {
    socket: UnixStream,
    reader: MessageReader,
}

pub(crate) fn lock<T>(mutex: &sync::Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Runner {
    pub(crate) fn watch(template: Arc<Template>, pid: Pid) -> Self {
        let (publish, exit) = watch::channel(None);
        tokio::spawn(async move { publish.send(template.wait(pid).await.ok()) });
        Self { pid, exit }
    }

    /// Its id, for as long as that cannot have passed to another process.
    fn live_pid(&self) -> Option<Pid> {
        self.exit.borrow().is_none().then_some(self.pid)
    }
}

impl Sandbox {
    pub(crate) fn new(
        init: Option<Init>,
        root: BorrowedFd,
        runner: Runner,
        attendant: Attendant,
        relay: Option<Relay>,
        limits: ContainerLimits,
    ) -> Result<Self> {
        Ok(Self {
            init,
            runner: runner.into(),
            _relay: relay,
            proc: openat(root, "proc", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?,
            limits,
            workdir: Workdir::open(root)?,
            known_files: sync::Mutex::default(),
            cancel: Notify::new(),
            is_stopped: false.into(),
            is_paused: false.into(),
            is_watched: false.into(),
            attendant: attendant.into(),
        })
    }

    pub(crate) fn replace_runner(&self, runner: Runner) {
        *lock(&self.runner) = runner;
    }

    pub(crate) fn known_files(&self) -> MutexGuard<'_, Snapshot> {
        lock(&self.known_files)
    }

    /// Drops a cancel that came too late for the code it was meant for.
    pub(crate) fn forget_cancel(&self) {
        pin!(self.cancel.notified()).enable();
    }

    /// Notes that a watchdog has this sandbox between cells, and returns whether one already had.
    pub(crate) fn mark_watched(&self) -> bool {
        self.is_watched.swap(true, Relaxed)
    }

    pub(crate) fn has_exited(&self) -> bool {
        lock(&self.runner).live_pid().is_none()
    }

    /// Waits for the runner to end.
    pub(crate) async fn exited(&self) -> Result<Exit> {
        let mut exit = lock(&self.runner).exit.clone();
        match exit.wait_for(Option::is_some).await.as_deref() {
            Ok(&Some(exit)) => Ok(exit),
            _ => bail!("the template has died"),
        }
    }

    pub(crate) fn signal_runner(&self, signal: Signal) {
        let _ = lock(&self.runner).live_pid().map(|pid| process::kill_process(pid, signal));
    }

    /// Does what Ctrl-C does in a terminal: the runner's subprocesses get the signal too.
    pub(crate) fn interrupt(&self) {
        let leader = lock(&self.runner).live_pid();
        let _ = leader.map(|group| process::kill_process_group(group, Signal::INT));
    }

    fn signal_everyone(&self, signal: Signal) {
        match &self.init {
            Some(init) => init.signal_everyone(signal),
            None => init::signal_everyone(signal),
        }
    }

    /// Stops or continues every process, unless the sandbox is paused. Stopping is repeated, since
    /// a timer can continue a process.
    pub(crate) fn set_stopped(&self, stopped: bool) {
        let stopped = stopped || self.is_paused();
        if self.is_stopped.swap(stopped, Relaxed) || stopped {
            self.signal_everyone(if stopped { Signal::STOP } else { Signal::CONT });
        }
    }

    /// Stands in for the freezer, where there is no cgroup.
    pub(crate) fn set_paused(&self, paused: bool) {
        self.is_paused.store(paused, Relaxed);
        self.set_stopped(paused);
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.is_paused.load(Relaxed)
    }

    /// Kills the user's processes, and keeps the namespaces and files.
    pub(crate) fn kill_processes(&self) {
        self.signal_everyone(Signal::KILL);
    }

    /// Waits until none of the user's processes is left, after [`Self::kill_processes`].
    pub(crate) async fn await_empty(&self) -> Result<()> {
        self.exited().await?;
        for _ in 0..1000 {
            while self.init.is_none() && matches!(process::wait(WaitOptions::NOHANG), Ok(Some(_))) {
            }
            let entries = Dir::read_from(&self.proc)?.map_while(Result::ok);
            if entries.filter(|entry| entry.file_name().to_bytes()[0].is_ascii_digit()).count() == 1
            {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        bail!("a killed process does not end")
    }

    /// Kills every process, for good.
    pub(crate) fn kill(&self) {
        self.init.as_ref().map_or_else(|| self.kill_processes(), Init::kill);
    }

    /// Kills every process, and waits until the kernel has ended the namespaces' last one.
    pub(crate) async fn destroy(&self) -> Result<()> {
        let init = self.init.as_ref().context("a container that was a sandbox cannot be reused")?;
        init.kill();
        self.exited().await?;
        init.gone().await
    }

    /// Why the agent cannot `verb` the file at `path`.
    pub(crate) fn refusal(&self, verb: &str, path: &str, error: &io::Error) -> Failure {
        let disk = LimitHit { limit: Limit::Disk, value: self.limits.disk_bytes };
        let (kind, why) = match error.raw_os_error() {
            Some(libc::ENOSPC) => (FailureKind::TooLarge, disk.to_string()),
            Some(libc::ENOENT) => (FailureKind::NotFound, "there is no such file or folder".into()),
            Some(libc::ELOOP) => {
                (FailureKind::Invalid, "it is a link, which is not followed".into())
            }
            _ => (FailureKind::Invalid, error.to_string()),
        };
        Failure::new(kind, format!("cannot {verb} {path:?}: {why}"))
    }
}

impl Control {
    pub(crate) fn new(socket: std::os::unix::net::UnixStream) -> Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { socket: UnixStream::from_std(socket)?, reader: MessageReader::default() })
    }

    pub(crate) async fn send(&mut self, fields: &[&[u8]]) -> std::io::Result<()> {
        self.socket.write_all(&message::encode(fields)).await
    }

    /// The next message, or `None` once the runner has closed its end. Safe to cancel.
    pub(crate) async fn next(&mut self) -> std::io::Result<Option<Message>> {
        self.reader.next(&mut self.socket).await
    }
}
