//! Makes sandboxes, and starts their runners.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Result, ensure};
use emberd_proto::api::{Failure, FailureKind};
use emberd_proto::link::{Setup, Spare};
use emberd_proto::units::MIB;
use tokio::net::unix::pipe;

use super::channel::DaemonLink;
use super::container::Container;
use super::meter::{AgentMemory, Meter};
use super::output::OutputPipe;
use super::placement::CgroupPlacement;
use super::proxy::{ProxyLink, Relay};
use super::runner::{Runner, RunnerProcess};
use super::sandbox::Sandbox;
use super::worker::{self, Worker};
use crate::confine::init::{Init, listen_for_proxy};
use crate::confine::init_commands::Kill;
use crate::confine::template::{LoadedTemplate, Template};
use crate::confine::{ConfinedRunner, Confiner, root_of};

/// A spare that seems to use this much more than the template has inherited an earlier one's memory.
const LARGEST_SPARE: u64 = 48 * MIB;

pub(crate) struct Factory {
    pub(crate) setup: Setup,
    pub(crate) template: Arc<Template>,
    pub(crate) agent_memory: Arc<AgentMemory>,
    pub(crate) confiner: Confiner,
    pub(crate) placement: CgroupPlacement,
    baseline_bytes: u64,
    proxy: ProxyLink,
}

impl Factory {
    pub(crate) fn new(container: Container, link: DaemonLink) -> Result<Self> {
        let placement = match container.cgroup {
            None => CgroupPlacement::None,
            Some(parent) if container.setup.is_shared => CgroupPlacement::Sandbox {
                parent,
                link: link.clone(),
                channel: std::sync::Mutex::default(),
            },
            Some(own) => CgroupPlacement::Container(own.of_container()?.into()),
        };
        Ok(Self {
            // A later search could find a program that the user has installed or written.
            setup: Setup { python: container.template.python.clone(), ..container.setup },
            agent_memory: AgentMemory::open()?.into(),
            template: Arc::new(Template::new(container.template)?),
            confiner: container.confiner,
            placement,
            baseline_bytes: container.greeting.baseline_bytes,
            proxy: ProxyLink::new(link),
        })
    }

    /// A spare: a sandbox that is confined, checked, and waiting for code.
    pub(crate) async fn make(&self, spare: Spare) -> Result<Sandbox> {
        let init = self.confiner.new_sandbox().await?;
        let root = root_of(init.as_ref())?;
        let (process, runner) =
            self.start_runner(spare, &self.template, init.as_ref(), &root).await?;
        let is_clean = runner.meter.spare_bytes < LARGEST_SPARE + self.baseline_bytes;
        ensure!(is_clean, "an earlier sandbox left memory behind");
        let relay = self.relay(init.as_ref())?;
        Sandbox::new(spare.id, init, root.as_fd(), process, runner, relay, self.setup.limits)
    }

    /// Gives a session whose interpreter has died a new one, beside the same files.
    pub(crate) async fn restart_runner(&self, sandbox: &Sandbox) -> Result<Runner> {
        // No process of the user's may reach into the new runner before it is confined. Landlock
        // keeps commands from that, so only without it do they have to go too.
        sandbox.kill_commands_without_landlock().await;
        sandbox.wait_until_only(0).await?;
        let template = if sandbox.init.is_some() {
            self.template.clone()
        } else {
            // Preloads and packages are left out: they would load the user's files before
            // confinement.
            let mut setup = Setup { preload: Vec::new(), ..self.setup.clone() };
            setup.env.push(("PYTHONUSERBASE".into(), "/dev/null".into()));
            Arc::new(Template::new(LoadedTemplate::start(&setup, None)?)?)
        };
        let init = sandbox.init.as_ref();
        let (spare, root) = (Spare { id: sandbox.id, is_warm: false }, root_of(init)?);
        let (process, runner) = self.start_runner(spare, &template, init, &root).await?;
        sandbox.replace_process(process);
        Ok(runner)
    }

    /// Has the sandbox's executor fork a worker, and first starts an executor if none is alive.
    pub(crate) async fn fork_worker(
        &self,
        sandbox: &Sandbox,
        streams: &[BorrowedFd<'_>],
    ) -> Result<Worker> {
        if let Some(executor) = sandbox.commands.executor() {
            // A command may have stopped it.
            sandbox.send_signals(Kill::Process {
                pid: executor.pid_in_sandbox,
                signal: libc::SIGCONT,
            });
            if let Some(worker) =
                Worker::fork(executor.socket.as_fd(), streams, &sandbox.limits).await?
            {
                return Ok(worker);
            }
        }
        let join_cgroup = |pid| self.placement.join(sandbox.id, pid);
        let started = self.confiner.start_executor(sandbox.init.as_ref(), join_cgroup).await;
        let executor = Arc::new(started.map_err(|error| match error.to_string() {
            why if why.starts_with("cannot fork") => worker::no_process(&sandbox.limits),
            _ => Failure::new(
                FailureKind::Conflict,
                error.context("cannot start a process in the session"),
            ),
        })?);
        sandbox.commands.set_executor(&executor);
        let worker = Worker::fork(executor.socket.as_fd(), streams, &sandbox.limits).await?;
        worker.ok_or_else(|| worker::interfered_with().into())
    }

    async fn start_runner(
        &self,
        Spare { id, is_warm }: Spare,
        template: &Arc<Template>,
        init: Option<&Init>,
        root: &OwnedFd,
    ) -> Result<(RunnerProcess, Runner)> {
        let mut process = None;
        let join_cgroup = |pid| {
            // Watched from here on, so that it is reaped even if it fails a check.
            process = Some(RunnerProcess::watch(pid, template.clone().wait(pid)));
            self.placement.join(id, pid)
        };
        let ConfinedRunner {
            pid,
            status,
            stdio: [stdin, stdout, stderr],
            control,
            forbidden_calls,
        } = self.confiner.start_runner(template, init, is_warm, join_cgroup).await?;
        let cgroup = self.placement.cgroup(id)?;
        let runner = Runner {
            stdin: Some(pipe::Sender::from_owned_fd(stdin)?),
            stdout: OutputPipe::new(stdout)?,
            stderr: OutputPipe::new(stderr)?,
            control,
            forbidden_calls,
            meter: Meter::new(root.as_fd(), pid, &status, cgroup, &self.agent_memory, &self.setup)?,
            is_lost: false,
            owes_answer: false,
            last_changes: Vec::new(),
        };
        Ok((process.expect("a runner that has started was watched"), runner))
    }

    fn relay(&self, init: Option<&Init>) -> Result<Option<Relay>> {
        let listener = match init {
            Some(init) => init.proxy_listener.as_ref().map(OwnedFd::try_clone).transpose()?,
            None => self.setup.has_proxy.then(listen_for_proxy).transpose()?,
        };
        listener.map(|listener| Relay::start(listener, self.proxy.clone())).transpose()
    }
}
