//! Confinement: everything that keeps a user's code inside its sandbox, and all of the agent's
//! `unsafe` ([`sys`]). It imports nothing from the rest of the agent.
//!
//! ```text
//! daemon ══ link ══ agent                    no capabilities; moves bytes and enforces limits
//!                   ├─ builder               CAP_SYS_ADMIN, _NET_ADMIN, _SYS_CHROOT; reads no user's bytes
//!                   │   └─ init              ┐ PID 1 of a sandbox; builds it, then drops everything
//!                   │       └─ executor      │ forked on first use; forks commands and file operations
//!                   └─ template (Python)     │ CAP_SYS_ADMIN and CAP_SYS_CHROOT; reads no user's bytes
//!                       └─ runner            ┘ joins the init's namespaces and runs the user's code
//! ```
//!
//! The capabilities count only in a user namespace that the agent makes inside the container. The
//! agent holds the runner's stdin, stdout and stderr pipes and one control socket, and trusts nothing
//! that comes from them. Where namespaces cannot be nested there is no builder and no init: the
//! container is the sandbox, the agent does the init's work, and the template becomes the runner.
//!
//! Once for each container ([`enter_container`], [`Confiner::start`]):
//!
//! 1. No-new-privileges.
//! 2. [`rootfs`]: namespaces, a read-only root and the container's seccomp filter, unless an engine
//!    has made them.
//! 3. [`user_namespace`]: the nested user namespace, a short `/dev`, and read-only mounts.
//! 4. The [`builder`] is forked, and hides the [`store`] of environments.
//! 5. The [`template`] starts, and the agent drops every capability.
//!
//! Once for each sandbox ([`Confiner::new_sandbox`]):
//!
//! 6. [`init`]: new PID, mount, network, IPC and UTS namespaces, scratch folders and a masked
//!    `/proc`. The init then drops every capability, and only obeys [`init_commands`].
//!
//! Once for each process that is to run a user's code ([`Confiner::start_runner`],
//! [`Confiner::start_executor`]):
//!
//! 7. It joins the namespaces, drops its capabilities, and applies the [`landlock`] rules and then the
//!    seccomp filter. `agent/python/emberd_sandbox/confine.py` has these four calls for a runner,
//!    and [`executor`] the last two for an executor, which inherits the others. `syscalls.toml`,
//!    beside this file, is the filter's policy.
//! 8. It is moved to the sandbox's cgroup, and gives the agent its [`seccomp`] listener.
//! 9. The agent sets its [`rlimits`].
//! 10. [`verify`]: the agent reads the result from `/proc`. Only then does the process get any code.

mod builder;
pub(crate) mod executor;
mod home;
pub(crate) mod init;
pub(crate) mod init_commands;
mod landlock;
mod mounts;
mod privileges;
pub(crate) mod process_tree;
pub(crate) mod procfs;
pub(crate) mod python_messages;
pub(crate) mod rlimits;
mod rootfs;
pub(crate) mod seccomp;
pub(crate) mod socket;
mod store;
pub(crate) mod sys;
pub(crate) mod template;
mod user_namespace;
pub(crate) mod verify;

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use emberd_proto::link::Setup;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, RawPid, getpid};
use rustix::thread::{CapabilitySet, set_no_new_privs};
use tokio::time::timeout;

use self::builder::Builder;
use self::init::Init;
use self::python_messages::Control;
use self::seccomp::ForbiddenCalls;
use self::socket::{Answer, AsyncSocket};
use self::template::Template;

/// How long a new process has to answer, where the user's processes could have stopped it.
pub(crate) const START_TIME: Duration = Duration::from_secs(5);

/// Steps 1 and 2. Returns in PID 1 of the container.
pub(crate) fn enter_container(setup: &Setup, lifeline: BorrowedFd) -> Result<()> {
    set_no_new_privs(true).context("cannot set no-new-privileges")?;
    rlimits::raise_own_open_files()?;
    if let Some(root) = &setup.rootfs {
        rootfs::enter(root, setup, lifeline)?;
    }
    ensure!(getpid().is_init(), "the agent is not PID 1 of its container");
    Ok(())
}

/// The end of step 5, once the template has inherited what it needs.
pub(crate) fn drop_capabilities() -> Result<()> {
    privileges::keep_only(CapabilitySet::empty())
}

/// Makes sandboxes, and the confined processes in them.
pub(crate) struct Confiner {
    setup: Setup,
    /// Absent where the container is the sandbox.
    builder: Option<Builder>,
    /// How many seccomp filters the container itself has, where the kernel says.
    container_filters: Option<u64>,
}

/// A runner that has passed every check, and the agent's ends of its streams.
pub(crate) struct ConfinedRunner {
    pub(crate) pid: Pid,
    /// Its `/proc` status, as it was checked.
    pub(crate) status: String,
    pub(crate) stdio: [OwnedFd; 3],
    pub(crate) control: Control,
    pub(crate) forbidden_calls: ForbiddenCalls,
}

/// An executor that has passed every check.
pub(crate) struct ConfinedExecutor {
    pub(crate) pid_in_sandbox: RawPid,
    pub(crate) socket: AsyncSocket,
    pub(crate) forbidden_calls: ForbiddenCalls,
    /// Whether Landlock keeps it and its descendants from reaching into any other process.
    pub(crate) has_landlock: bool,
}

impl Confiner {
    /// Steps 3 and 4.
    pub(crate) fn start(setup: &Setup) -> Result<Self> {
        let mut builder = None;
        if setup.nested {
            user_namespace::enter(setup)?;
            builder = Some(Builder::start(setup)?);
        }
        Ok(Self { setup: setup.clone(), builder, container_filters: verify::own_filter_count()? })
    }

    /// Step 6. There is no init where the container is the sandbox.
    pub(crate) async fn new_sandbox(&self) -> Result<Option<Init>> {
        let Some(builder) = &self.builder else { return Ok(None) };
        builder.build().await.map(Some)
    }

    /// Mounts the store's environment `name` in the sandbox of `init`, read-only.
    pub(crate) async fn mount_environment(&self, init: Option<&Init>, name: &str) -> Result<()> {
        let nested = self.builder.as_ref().zip(init);
        let (builder, init) = nested.context("a container that is the sandbox cannot mount")?;
        builder.mount_environment(init, name).await
    }

    /// See [`home`]. A container that is the sandbox cannot mount, and keeps the link.
    pub(crate) async fn mount_home(&self, init: Option<&Init>) -> Result<()> {
        let Some((builder, init)) = self.builder.as_ref().zip(init) else { return Ok(()) };
        builder.mount_home(init).await
    }

    /// Steps 7 to 10. `join_cgroup` gets the runner's id, and returns once it has been moved.
    pub(crate) async fn start_runner<Joined: Future<Output = Result<()>>>(
        &self,
        template: &Template,
        init: Option<&Init>,
        is_warm: bool,
        join_cgroup: impl FnOnce(Pid) -> Joined,
    ) -> Result<ConfinedRunner> {
        let namespaces = init.map_or(&[][..], |init| &init.namespaces);
        let ruleset = landlock::ruleset(root_of(init)?.as_fd(), &self.setup)?;
        let (their_stdin, stdin) = pipe_with(PipeFlags::CLOEXEC)?;
        let (stdout, their_stdout) = pipe_with(PipeFlags::CLOEXEC)?;
        let (stderr, their_stderr) = pipe_with(PipeFlags::CLOEXEC)?;
        let (control, their_control) = UnixStream::pair()?;

        let theirs = [their_stdin, their_stdout, their_stderr, their_control.into()];
        let streams = theirs.each_ref().map(AsFd::as_fd);
        let rules = ruleset.as_ref().map(AsFd::as_fd);
        let pid = template.start_runner(streams, rules, namespaces, is_warm).await?;
        drop(theirs);
        join_cgroup(pid).await?;

        let mut control = Control::new(control)?;
        let (first, listener) = control.first().await.context("a runner died as it started")?;
        first.expect(if listener.is_some() { b"listener" } else { b"ready" })?;
        // Not sooner: the kernel counts every sandbox's descriptors in flight against the sender's
        // limit on open files, so under the lower limit a neighbour could block the listener.
        rlimits::apply(pid, &self.setup)?;
        if listener.is_some() {
            control.next().await?.context("a runner died as it started")?.expect(b"ready")?;
        }
        rlimits::prefer_for_oom_kill(pid)?;
        let status = verify::confinement(pid, self.container_filters, namespaces)?;

        let forbidden_calls = ForbiddenCalls::new(listener)?;
        Ok(ConfinedRunner { pid, status, stdio: [stdin, stdout, stderr], control, forbidden_calls })
    }

    /// Steps 7 to 10 for an executor. One that fails a check exits when its socket closes.
    pub(crate) async fn start_executor<Joined: Future<Output = Result<()>>>(
        &self,
        init: Option<&Init>,
        join_cgroup: impl FnOnce(Pid) -> Joined,
    ) -> Result<ConfinedExecutor> {
        let ruleset = landlock::ruleset(root_of(init)?.as_fd(), &self.setup)?;
        let (ours, theirs) = socket::pair()?;
        socket::send(&ours, &init.is_some(), ruleset.as_ref().map(AsFd::as_fd).as_slice())?;
        match init {
            Some(init) => init.fork_executor(theirs.as_fd())?,
            None => executor::spawn(theirs.as_fd(), &self.setup.syscall_filter)?,
        }
        drop(theirs);

        let socket = AsyncSocket::new(ours)?;
        let (answer, handles): (Answer<RawPid>, _) =
            timeout(START_TIME, socket.receive()).await??;
        let (pid_in_sandbox, mut handles) =
            (answer.map_err(anyhow::Error::msg)?, handles.into_iter());
        let pid = match init {
            Some(_) => init::pid_of(&handles.next().context("it sent no pidfd")?)?,
            None => Pid::from_raw(pid_in_sandbox).context("it sent no id")?,
        };
        let forbidden_calls = ForbiddenCalls::new(handles.next())?;
        join_cgroup(pid).await?;
        rlimits::apply(pid, &self.setup)?;
        verify::confinement(pid, self.container_filters, &[])?;

        socket::send(&socket, &(), &[])?;
        timeout(START_TIME, socket.receive::<Answer<()>>())
            .await??
            .0
            .map_err(anyhow::Error::msg)?;
        // These two need a process that is dumpable, which it is now that it has executed a program.
        rlimits::prefer_for_oom_kill(pid)?;
        verify::confinement(pid, self.container_filters, init.map_or(&[], |it| &it.namespaces))?;
        Ok(ConfinedExecutor {
            pid_in_sandbox,
            socket,
            forbidden_calls,
            has_landlock: ruleset.is_some(),
        })
    }
}

/// The root folder of the sandbox of `init`, or of the container where that is the sandbox.
pub(crate) fn root_of(init: Option<&Init>) -> std::io::Result<OwnedFd> {
    init.map_or_else(|| File::open("/").map(Into::into), |init| init.root.try_clone())
}
