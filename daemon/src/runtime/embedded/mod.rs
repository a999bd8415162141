//! The embedded runtime: the agent builds its own container from namespaces. It needs no engine and no root.

mod root;

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result};
use async_trait::async_trait;
use emberd_proto::api::Failure;
use emberd_proto::link::{Mount, RootEntry, RootFs, Setup, paths};
use emberd_proto::units::Size;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};
use tokio::sync::Mutex;

use self::root::Interpreter;
use super::cgroup::{self, Cgroup, Controllers};
use super::daemon_dir::DaemonDir;
use super::{
    Address, CgroupLimits, ContainerHandle, ContainerSpec, Launched, Lifeline, Location, Runtime,
    WITHOUT_CPU_CONTROLLER, apparmor, sandbox_cgroups, scratch_folders, system,
};
use crate::config::{self, CgroupChoice, Reuse, Settings};
use crate::platform::syscalls;

pub(super) struct Embedded {
    dir: Arc<DaemonDir>,
    interpreter: Interpreter,
    cgroup: Option<Cgroup>,
    /// Those of `cgroup`.
    controllers: Option<Controllers>,
    launched: AtomicU64,
}

struct Namespaces {
    launcher: Launcher,
    lifeline: Lifeline,
    cgroup: Option<Cgroup>,
}

/// The agent's parent, which stays outside. It exits once the container is empty.
enum Launcher {
    Own(Box<Mutex<Child>>),
    TakenOver(Pid),
}

/// A container that an earlier daemon started.
pub(super) fn find(
    launcher: u32,
    lifeline: Lifeline,
    cgroup: Option<Cgroup>,
) -> Box<dyn ContainerHandle> {
    let launcher = Launcher::TakenOver(Pid::from_raw(launcher.cast_signed()));
    Box::new(Namespaces { launcher, lifeline, cgroup })
}

fn warn_of_no_hard_limit(why: &anyhow::Error) {
    let at_stake = match config::cgroup_memory_limit("/".as_ref()) {
        Some(limit) => {
            format!("all {} that the daemon and its sandboxes have together", Size(limit))
        }
        None => "all of the host's, since the daemon has no limit either".into(),
    };
    tracing::warn!(
        why = format!("{why:#}"),
        "without cgroups, A SANDBOX'S MEMORY HAS NO HARD LIMIT. A watchdog stops programs that \
         misbehave, but a hostile one can use up {at_stake}. `cgroups = \"required\"` refuses to start so"
    );
}

impl Embedded {
    pub(super) async fn open(settings: &Settings, dir: Arc<DaemonDir>) -> Result<Self, Failure> {
        let interpreter = Interpreter::find(&settings.python).await.map_err(|error| {
            Failure::unavailable(error).with_hint("set EMBERD_PYTHON to Python 3.8 or later")
        })?;
        let is_strict =
            settings.cgroups != CgroupChoice::Auto || settings.reuse == Some(Reuse::Share);
        let needed = if is_strict { Controllers::All } else { Controllers::WithoutCpu };
        let cgroup = match settings.cgroups {
            CgroupChoice::Off => None,
            choice => match cgroup::claim(&dir, needed).await {
                Ok(cgroup) => Some(cgroup),
                Err(why) if settings.reuse == Some(Reuse::Share) => {
                    return Err(sandbox_cgroups::refusal(why));
                }
                Err(why) if choice == CgroupChoice::Auto => {
                    warn_of_no_hard_limit(&why);
                    None
                }
                Err(why) => {
                    let failure = Failure::unavailable(why.context("cgroups are required"));
                    return Err(failure.with_hint("run emberd in a systemd unit with Delegate=yes"));
                }
            },
        };
        let controllers = cgroup.as_ref().map(Cgroup::controllers);
        if controllers == Some(Controllers::WithoutCpu) {
            tracing::warn!("the cpu controller is not delegated, so a watchdog enforces `cpus`");
        }
        Ok(Self { dir, interpreter, cgroup, controllers, launched: 0.into() })
    }

    fn setup(
        &self,
        spec: &ContainerSpec,
        mut mounts: Vec<Mount>,
        cgroup: Option<&Cgroup>,
    ) -> Setup {
        let python = &self.interpreter;
        mounts.extend(self.dir.mounts());
        mounts.extend(cgroup.map(|own| own.mounts(paths::CGROUP)).unwrap_or_default());
        mounts.extend(spec.mounts.iter().cloned());
        let mut entries = python.root(&self.dir.empty_folder());
        entries.extend(mounts.into_iter().map(RootEntry::Mount));
        root::link_aliases(&mut entries);
        let scratch = scratch_folders(entries.iter().filter_map(|entry| match entry {
            RootEntry::Mount(mount) => Some(mount),
            _ => None,
        }));
        Setup {
            scratch,
            rootfs: Some(RootFs { entries, syscall_filter: syscalls::container_filter() }),
            // This runtime always has namespaces, so even a container that is used once nests its sandbox.
            nested: true,
            ..spec.setup(&self.dir, &python.executable, &python.path(), self.controllers)
        }
    }

    async fn spawn(&self, spec: &ContainerSpec, memory_bytes: u64) -> Result<Launched> {
        let name = format!("{}-{}", self.dir.run_id, self.launched.fetch_add(1, Relaxed));
        let system = system::mounts(
            &self.dir,
            spec,
            (&self.interpreter.executable, &system::Processors::of_this_host()),
            true,
        )?;
        let ((link, their_link), (lifeline, their_lifeline)) =
            (UnixStream::pair()?, UnixStream::pair()?);
        link.set_nonblocking(true)?;
        let (link, lifeline) = (tokio::net::UnixStream::from_std(link)?, Lifeline::from(lifeline));
        // The agent does nothing until it has its setup, and exits if it gets none.
        let launcher = Command::new(self.dir.agent())
            .env_clear()
            .current_dir("/")
            .stdin(OwnedFd::from(their_link))
            .stdout(OwnedFd::from(their_lifeline))
            .stderr(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot execute {}", self.dir.agent().display()))?;
        let pid = launcher.id().context("the agent died")?;
        let cgroup = self.cgroup.as_ref().map(|parent| parent.create_child(&name)).transpose()?;
        let setup = self.setup(spec, system, cgroup.as_ref());
        let launcher = Launcher::Own(Box::new(launcher.into()));
        let handle = Namespaces { launcher, lifeline: lifeline.clone(), cgroup: cgroup.clone() };
        let location = Location {
            address: Address::Embedded { cgroup: cgroup.clone() },
            member: pid,
            sandbox_cgroups: None,
            run_id: self.dir.run_id.clone(),
        };
        if let Some(cgroup) = cgroup {
            let millicpus = spec.container_millicpus();
            let processes = spec.container_processes(true);
            let limits_cpu = self.controllers == Some(Controllers::All);
            let limit = move || {
                if limits_cpu {
                    cgroup.set_cpu(millicpus)?;
                }
                cgroup.set_limits(with_launcher(CgroupLimits { memory_bytes, processes }))?;
                cgroup.admit(pid)
            };
            if let Err(error) = tokio::task::spawn_blocking(limit).await? {
                drop(link);
                handle.destroy().await?;
                return Err(error);
            }
        }
        Ok(Launched { handle: Box::new(handle), link, lifeline: Some(lifeline), setup, location })
    }
}

fn with_launcher(limits: CgroupLimits) -> CgroupLimits {
    CgroupLimits { processes: limits.processes + 1, ..limits }
}

#[async_trait]
impl Runtime for Embedded {
    fn name(&self) -> &'static str {
        "embedded"
    }

    fn limiter(&self) -> &'static str {
        if self.controllers == Some(Controllers::WithoutCpu) {
            return WITHOUT_CPU_CONTROLLER;
        }
        self.cgroup.as_ref().map_or("watchdog", Cgroup::version)
    }

    fn cgroup(&self) -> Option<&Cgroup> {
        self.cgroup.as_ref()
    }

    fn nesting_hint(&self) -> String {
        apparmor::namespace_hint()
    }

    fn disks_folder(&self) -> PathBuf {
        self.dir.disks()
    }

    async fn launch(&self, spec: &ContainerSpec, memory_bytes: u64) -> Result<Launched, Failure> {
        self.spawn(spec, memory_bytes).await.map_err(Failure::unavailable)
    }

    async fn sweep(&self, kept: &[Location]) -> Result<()> {
        cgroup::sweep(&self.dir, &Location::cgroups(kept)).await?;
        Ok(self.dir.sweep_earlier_runs(kept)?)
    }
}

#[async_trait]
impl ContainerHandle for Namespaces {
    /// Without a cgroup there is no freezer, and no need of one: a spare only waits.
    async fn set_paused(&self, paused: bool) -> Result<()> {
        self.cgroup.as_ref().map_or(Ok(()), |cgroup| cgroup.set_frozen(paused))
    }

    async fn set_limits(&self, limits: CgroupLimits) -> Result<()> {
        self.cgroup.as_ref().map_or(Ok(()), |cgroup| cgroup.set_limits(with_launcher(limits)))
    }

    async fn ran_out_of_memory(&self) -> bool {
        self.cgroup.as_ref().is_some_and(Cgroup::ran_out_of_memory)
    }

    async fn stderr(&self) -> String {
        let mut words = Vec::new();
        if let Launcher::Own(launcher) = &self.launcher
            && let Some(stderr) = launcher.lock().await.stderr.take()
        {
            self.lifeline.cut();
            let _ = stderr.take(4096).read_to_end(&mut words).await;
        }
        String::from_utf8_lossy(&words).trim().to_owned()
    }

    async fn destroy(&self) -> Result<()> {
        // The launcher then kills the container.
        self.lifeline.cut();
        // This kills each process itself, so it works even where the agent cannot die.
        if let Some(cgroup) = &self.cgroup {
            cgroup.remove().await?;
        }
        match &self.launcher {
            Launcher::Own(launcher) => Ok(launcher.lock().await.wait().await.map(drop)?),
            Launcher::TakenOver(launcher) => {
                // It is still our child where the daemon has restarted in place.
                let is_reaped =
                    || waitpid(*launcher, Some(WaitPidFlag::WNOHANG)) != Ok(WaitStatus::StillAlive);
                let has_gone = cgroup::eventually(|| self.lifeline.has_hung_up() && is_reaped());
                has_gone.await.then_some(()).context("its launcher does not exit")
            }
        }
    }
}
