//! Making, stopping and destroying a sandbox.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use emberd_proto::Exit;
use emberd_proto::link::{ContainerLimits, Setup};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{self, Pid, Resource, Rlimit, Signal};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, Notify, watch};

use crate::builder::Builder;
use crate::container::Container;
use crate::files::Workdir;
use crate::init::{self, Init};
use crate::message::{self, Message, MessageReader};
use crate::meter::{Cgroup, Meter};
use crate::proxy::{self, DaemonLink, Relay};
use crate::template::Template;
use crate::{landlock, verify};

/// Makes a container's sandboxes.
pub(crate) struct Factory {
    pub(crate) setup: Setup,
    pub(crate) template: Arc<Template>,
    builder: Option<Builder>,
    cgroup: Option<Arc<Cgroup>>,
    baseline_bytes: u64,
    container_filters: Option<u64>,
    link: DaemonLink,
}

/// A confined runner, and everything that the agent holds of it.
pub(crate) struct Sandbox {
    /// Absent where the container is the sandbox.
    init: Option<Init>,
    _relay: Option<Relay>,
    runner: Pid,
    exit: watch::Receiver<Option<Exit>>,
    pub(crate) limits: ContainerLimits,
    pub(crate) workdir: Workdir,
    pub(crate) cancel: Notify,
    /// Held by whatever is running.
    pub(crate) attendant: Mutex<Attendant>,
}

/// What it takes to attend to running code.
pub(crate) struct Attendant {
    pub(crate) stdin: Option<pipe::Sender>,
    pub(crate) stdout: pipe::Receiver,
    pub(crate) stderr: pipe::Receiver,
    pub(crate) control: Control,
    pub(crate) meter: Meter,
}

/// The agent's end of a runner's control socket.
pub(crate) struct Control {
    socket: UnixStream,
    reader: MessageReader,
}

impl Factory {
    pub(crate) fn new(container: Container, link: DaemonLink) -> Result<Self> {
        Ok(Self {
            setup: container.setup,
            template: Arc::new(Template::new(container.template)?),
            builder: container.builder,
            cgroup: container.cgroup.map(Arc::new),
            baseline_bytes: container.greeting.baseline_bytes,
            container_filters: verify::own_filter_count()?,
            link,
        })
    }

    /// A spare: a sandbox that is confined, checked, and waiting for code.
    pub(crate) async fn make(&self) -> Result<Sandbox> {
        let init = match &self.builder {
            Some(builder) => Some(builder.build().await?),
            None => None,
        };
        let (root, namespaces): (OwnedFd, _) = match &init {
            Some(init) => (init.root.try_clone()?, &init.namespaces[..]),
            None => (File::open("/")?.into(), &[][..]),
        };
        let ruleset = landlock::ruleset(root.as_fd(), &self.setup.writable)?;
        let (their_stdin, stdin) = pipe_with(PipeFlags::CLOEXEC)?;
        let (stdout, their_stdout) = pipe_with(PipeFlags::CLOEXEC)?;
        let (stderr, their_stderr) = pipe_with(PipeFlags::CLOEXEC)?;
        let (control, their_control) = std::os::unix::net::UnixStream::pair()?;

        let theirs = [their_stdin, their_stdout, their_stderr, their_control.into()];
        let streams = theirs.each_ref().map(AsFd::as_fd);
        let rules = ruleset.as_ref().map(AsFd::as_fd);
        let runner = self.template.start_runner(streams, rules, namespaces).await?;
        drop(theirs);
        let exit = self.watch(runner);
        self.restrict(runner).context("cannot set a sandbox's resource limits")?;

        let mut control = Control::new(control)?;
        control.next().await?.context("a runner died as it started")?.expect(b"ready")?;
        let status = fs::read_to_string(format!("/proc/{}/status", runner.as_raw_pid()))?;
        verify::confinement(runner, &status, self.container_filters, namespaces)?;

        let cgroup = self.cgroup.clone().map(|cgroup| (cgroup, self.baseline_bytes));
        let attendant = Attendant {
            stdin: Some(pipe::Sender::from_owned_fd(stdin)?),
            stdout: pipe::Receiver::from_owned_fd(stdout)?,
            stderr: pipe::Receiver::from_owned_fd(stderr)?,
            control,
            meter: Meter::new(root.as_fd(), runner, &status, cgroup, &self.setup)?,
        };
        Ok(Sandbox {
            workdir: Workdir::open(root.as_fd())?,
            _relay: self.relay(init.as_ref())?,
            init,
            runner,
            exit,
            limits: self.setup.limits,
            cancel: Notify::new(),
            attendant: attendant.into(),
        })
    }

    fn relay(&self, init: Option<&Init>) -> Result<Option<Relay>> {
        let listener = match init {
            Some(init) => init.proxy_listener.as_ref().map(OwnedFd::try_clone).transpose()?,
            None => self.setup.has_proxy.then(proxy::listen).transpose()?,
        };
        listener.map(|listener| Relay::start(listener, self.link.clone())).transpose()
    }

    fn watch(&self, runner: Pid) -> watch::Receiver<Option<Exit>> {
        let (publish, exit) = watch::channel(None);
        let template = self.template.clone();
        tokio::spawn(async move { publish.send(template.wait(runner).await.ok()) });
        exit
    }

    fn restrict(&self, runner: Pid) -> Result<()> {
        let limit = |resource, soft: u64, hard: u64| {
            let most = process::getrlimit(resource).maximum.unwrap_or(u64::MAX);
            let limit = Rlimit { current: Some(soft.min(most)), maximum: Some(hard.min(most)) };
            process::prlimit(Some(runner), resource, limit)
        };
        // One byte is the value that also keeps a crash from reaching the host's core-dump helper.
        limit(Resource::Core, 1, 1)?;
        limit(Resource::Nofile, 1024, 16384)?;
        limit(Resource::Memlock, 64 << 10, 64 << 10)?;
        limit(Resource::Sigpending, 1024, 1024)?;
        limit(Resource::Nice, 0, 0)?;
        limit(Resource::Rtprio, 0, 0)?;
        if self.cgroup.is_none() && self.setup.nested {
            // The kernel counts these within our own user namespace.
            let processes = self.setup.limits.all_processes(true).into();
            limit(Resource::Nproc, processes, processes)?;
        }
        // When the container runs out of memory, the kernel should pick the user's code.
        Ok(fs::write(format!("/proc/{}/oom_score_adj", runner.as_raw_pid()), "1000")?)
    }
}

impl Sandbox {
    /// Waits for the runner to end.
    pub(crate) async fn exited(&self) -> Result<Exit> {
        match self.exit.clone().wait_for(Option::is_some).await.as_deref() {
            Ok(&Some(exit)) => Ok(exit),
            _ => bail!("the template has died"),
        }
    }

    pub(crate) fn signal_runner(&self, signal: Signal) {
        // Until it is reaped, its id cannot have passed to another process.
        if self.exit.borrow().is_none() {
            let _ = process::kill_process(self.runner, signal);
        }
    }

    /// Stops or continues every process.
    pub(crate) fn set_stopped(&self, stopped: bool) {
        match &self.init {
            Some(init) => init.set_stopped(stopped),
            None => init::signal_everyone(if stopped { Signal::STOP } else { Signal::CONT }),
        }
    }

    /// Kills every process.
    pub(crate) fn kill(&self) {
        match &self.init {
            Some(init) => init.kill(),
            None => init::signal_everyone(Signal::KILL),
        }
    }

    /// Kills every process, and waits until the kernel has ended the namespaces' last one.
    pub(crate) async fn destroy(&self) -> Result<()> {
        let init = self.init.as_ref().context("a container that was a sandbox cannot be reused")?;
        init.kill();
        self.exited().await?;
        init.gone().await
    }
}

impl Control {
    fn new(socket: std::os::unix::net::UnixStream) -> Result<Self> {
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
