//! A sandbox, as the agent holds it: its processes, files and streams.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{self, Arc};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use emberd_proto::api::{Exit, Failure, Measurement};
use emberd_proto::link::{ContainerLimits, LastCell, SandboxId, paths};
use rustix::fs::{Mode, OFlags, openat};
use rustix::io::Errno;
use rustix::process::{self, Pid, RawPid, Signal, WaitOptions};
use tokio::sync::{Mutex, Notify};

use super::checkpoint::Checkpoints;
use super::commands::{Commands, Stop};
use super::failure;
use super::files::{KnownFiles, Workdir};
use super::installs::Installs;
use super::meter::{Cgroup, Proc};
use super::output::resize_pipe;
use super::proxy::Relay;
use super::runner::{Runner, RunnerProcess};
use super::sync::lock;
use super::watches::Watches;
use crate::confine::init::Init;
use crate::confine::init_commands::Kill;
use crate::confine::process_tree::{ProcessTree, Selection};
use crate::confine::{rlimits, root_of, template};

/// How many commands in a row are killed singly for the memory limit. Their leftovers could otherwise
/// fork new victims for good, while another process grows.
pub(crate) const MAX_SINGLE_KILLS: u32 = 3;

pub(crate) struct Sandbox {
    pub(crate) id: SandboxId,
    /// Absent where the container is the sandbox.
    pub(crate) init: Option<Init>,
    process: sync::Mutex<RunnerProcess>,
    _relay: Option<Relay>,
    pub(crate) proc: Proc,
    cgroup: Option<Arc<Cgroup>>,
    pub(crate) limits: ContainerLimits,
    pub(crate) workdir: Workdir,
    /// A session's files as they were last reported.
    pub(crate) known_files: Mutex<KnownFiles>,
    pub(crate) checkpoints: Checkpoints,
    pub(crate) commands: Commands,
    pub(crate) watches: Watches,
    pub(crate) cancel: Notify,
    /// What the daemon has added to the running code's time limit.
    pub(crate) extension: sync::Mutex<Duration>,
    pub(crate) installs: Arc<Installs>,
    pub(crate) last_cell: sync::Mutex<Option<LastCell>>,
    /// The runner's end of the socket for tools, until it has been sent with the code.
    pub(crate) tool_socket: sync::Mutex<Option<std::os::fd::OwnedFd>>,
    is_stopped: AtomicBool,
    is_paused: AtomicBool,
    /// Whether it is paused in any way, by signals or by the freezer.
    is_idle: AtomicBool,
    /// The memory limit that a watchdog holds it to between cells, once there is one.
    pub(crate) watched_bytes: sync::OnceLock<u64>,
    pub(crate) wake_watchdog: Arc<Notify>,
    /// Held by whatever is running.
    pub(crate) runner: Mutex<Runner>,
}

impl Sandbox {
    pub(crate) fn new(
        id: SandboxId,
        init: Option<Init>,
        root: BorrowedFd,
        process: RunnerProcess,
        runner: Runner,
        relay: Option<Relay>,
        limits: ContainerLimits,
    ) -> Result<Self> {
        let proc = openat(root, "proc", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self {
            id,
            init,
            process: process.into(),
            _relay: relay,
            checkpoints: Checkpoints::new(proc.try_clone()?),
            proc: Proc(proc),
            cgroup: runner.meter.cgroup(),
            limits,
            workdir: Workdir::open(root, paths::WORKDIR)?,
            known_files: Mutex::default(),
            commands: Commands::default(),
            watches: Watches::default(),
            cancel: Notify::new(),
            wake_watchdog: Arc::default(),
            is_idle: false.into(),
            extension: sync::Mutex::default(),
            installs: Arc::default(),
            last_cell: None.into(),
            tool_socket: None.into(),
            is_stopped: false.into(),
            is_paused: false.into(),
            watched_bytes: sync::OnceLock::new(),
            runner: runner.into(),
        })
    }

    pub(crate) fn replace_process(&self, process: RunnerProcess) {
        *lock(&self.process) = process;
    }

    /// One of the scratch folders.
    pub(crate) fn scratch_folder(&self, folder: &str) -> io::Result<Workdir> {
        Workdir::open(root_of(self.init.as_ref())?.as_fd(), folder)
    }

    /// Lets the runner's stack grow to `bytes`, or to the host's hard limit. Returns which.
    pub(crate) fn raise_stack_limit(&self, bytes: u64) -> Result<u64> {
        rlimits::raise_stack(lock(&self.process).pid, bytes)
    }

    /// Whether it uses over `limit`, where a cgroup can tell.
    pub(crate) fn is_over(&self, limit: u64) -> Result<bool> {
        let Some(cgroup) = &self.cgroup else { return Ok(false) };
        let used = cgroup.memory(self.workdir.used_bytes()?)?;
        Ok(self.checkpoints.discount(used, limit) > limit)
    }

    /// Drops a cancel that came too late for the code it was meant for.
    pub(crate) fn forget_cancel(&self) {
        pin!(self.cancel.notified()).enable();
    }

    pub(crate) fn allow_checkpoint_processes(&self) -> Result<()> {
        rlimits::allow_checkpoints(lock(&self.process).pid, &self.limits)
    }

    pub(crate) fn has_exited(&self) -> bool {
        lock(&self.process).live_pid().is_none()
    }

    /// Waits for the runner to end.
    pub(crate) async fn exited(&self) -> Result<Exit> {
        let mut exit = lock(&self.process).exit.clone();
        match exit.wait_for(Option::is_some).await.as_deref() {
            Ok(&Some(exit)) => Ok(exit),
            _ => bail!("the template has died"),
        }
    }

    /// Does what Ctrl-C does in a terminal: the runner's subprocesses get the signal too.
    pub(crate) fn interrupt(&self) {
        let leader = lock(&self.process).live_pid();
        let _ = leader.map(|group| process::kill_process_group(group, Signal::INT));
    }

    pub(crate) fn send_signals(&self, kill: Kill) {
        match &self.init {
            Some(init) => init.send_signals(kill),
            None => _ = kill.perform(),
        }
    }

    /// Makes `orphan` the runner, and returns its id here.
    pub(crate) async fn adopt(&self, orphan: Pid) -> Result<Pid> {
        let runner = if let Some(init) = &self.init {
            init.watch_orphan(orphan)
                .await
                .map(|(pid, status)| RunnerProcess::watch(pid, status))?
        } else {
            process::test_kill_process(orphan)?;
            RunnerProcess::watch(orphan, template::reap_until(orphan))
        };
        let pid = runner.pid;
        self.replace_process(runner);
        Ok(pid)
    }

    /// Stops or continues every process, unless the sandbox is paused. Stopping is repeated, since
    /// a timer can continue a process.
    pub(crate) fn set_stopped(&self, stopped: bool) {
        let stopped = stopped || self.is_paused();
        if self.is_stopped.swap(stopped, Relaxed) || stopped {
            self.send_signals(Kill::All {
                signal: if stopped { libc::SIGSTOP } else { libc::SIGCONT },
            });
        }
    }

    /// Where there is no cgroup to freeze, signals stop the processes.
    pub(crate) fn set_paused(&self, paused: bool) {
        self.is_idle.store(paused, Relaxed);
        self.wake_watchdog.notify_one();
        if self.cgroup.is_none() {
            self.is_paused.store(paused, Relaxed);
            self.set_stopped(paused);
        }
        if let Ok(runner) = self.runner.try_lock() {
            resize_pipe(&runner.stdout, paused);
            resize_pipe(&runner.stderr, paused);
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.is_idle.load(Relaxed)
    }

    fn is_paused(&self) -> bool {
        self.is_paused.load(Relaxed)
    }

    /// Kills the user's processes but a checkpoint's and the commands', and keeps the namespaces and files.
    pub(crate) fn kill_processes(&self) {
        self.send_signals(self.kill_command());
    }

    fn kill_command(&self) -> Kill {
        if self.commands.executor().is_some() {
            let except = self.checkpoints.copy().map(Pid::as_raw_pid).into_iter().collect();
            return Kill::Selected(Selection {
                within: None,
                except_trees: self.commands.roots(),
                except,
            });
        }
        self.checkpoints
            .copy()
            .map_or(Kill::All { signal: libc::SIGKILL }, |copy| Kill::AllExcept(copy.as_raw_pid()))
    }

    /// Fails where the host forbids the signals of [`Self::kill_processes`], as an engine's stock
    /// AppArmor profile can. Only the container's end stops the user's code there. The kill is
    /// repeated because such a profile lets signal 0 through.
    pub(crate) fn confirm_kill(&self) -> Result<()> {
        if self.init.is_none()
            && let Err(error) = self.kill_command().perform()
            && error != Errno::SRCH
        {
            bail!("the interpreter cannot be killed: {error}; `emberd doctor` names the fix");
        }
        Ok(())
    }

    /// Waits until only `spared` processes are left beside the commands', after [`Self::kill_processes`].
    pub(crate) async fn wait_until_only(&self, spared: usize) -> Result<()> {
        self.exited().await?;
        if let Some(init) = &self.init {
            // A kill that the init has yet to carry out would hit the next runner.
            init.sync().await?;
        }
        for _ in 0..2000 {
            while self.init.is_none() && matches!(process::wait(WaitOptions::NOHANG), Ok(Some(_))) {
            }
            let others = Selection { except_trees: self.commands.roots(), ..Selection::default() };
            if self.proc.list(".")?.len() <= 1 + spared
                || self.commands.executor().is_some() && self.select(&others).len() <= spared
            {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        bail!("a killed process does not end")
    }

    fn select(&self, selection: &Selection) -> Vec<RawPid> {
        ProcessTree::read(self.proc.0.as_fd()).select(selection)
    }

    /// Kills the selected processes, and waits a while for them to go.
    pub(crate) async fn kill_and_wait(&self, selection: Selection) {
        let mut dying = self.select(&selection);
        self.send_signals(Kill::Selected(selection));
        if let Some(init) = &self.init {
            let _ = init.sync().await;
        }
        for _ in 0..2000 {
            dying.retain(|&pid| self.proc.is_alive(pid));
            if dying.is_empty() {
                return;
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    pub(crate) async fn kill_commands_without_landlock(&self) {
        if self.commands.executor().is_some_and(|executor| !executor.has_landlock) {
            self.send_signals(Kill::All { signal: libc::SIGKILL });
            self.kill_and_wait(Selection::default()).await;
        }
    }

    /// Kills the command, or the process that one has left, that has the most memory, if it has
    /// `least_bytes`. Where that has not helped, kills them all. Returns whether to wait for the
    /// memory to be freed.
    pub(crate) fn kill_largest_command(&self, least_bytes: u64) -> bool {
        let Some(executor) = self.commands.executor() else { return false };
        if self.commands.is_freeing_memory(|pid| self.proc.is_alive(pid)) {
            return true;
        }
        let (tree, running) = (ProcessTree::read(self.proc.0.as_fd()), self.commands.running());
        let attempt = self.commands.note_attempt_to_free();
        if attempt > MAX_SINGLE_KILLS {
            let except = vec![executor.pid_in_sandbox];
            let all = Selection { except, ..Selection::trees(self.commands.roots()) };
            let processes = tree.select(&all);
            for command in running {
                command.stop(Stop::Memory);
            }
            self.send_signals(Kill::Selected(all));
            let may_help = attempt == MAX_SINGLE_KILLS + 1 && !processes.is_empty();
            if may_help {
                self.commands.note_memory_kill(processes);
            }
            return may_help;
        }
        let roots =
            tree.children(executor.pid_in_sandbox).chain(running.iter().map(|it| it.monitor));
        let trees = roots.map(|root| {
            let mut processes = tree.select(&Selection::trees(vec![root]));
            processes.retain(|&pid| self.proc.is_alive(pid));
            (
                processes.iter().map(|&pid| self.proc.resident_bytes(pid)).sum::<u64>(),
                root,
                processes,
            )
        });
        let largest =
            trees.filter(|(bytes, _, all)| *bytes >= least_bytes && !all.is_empty()).max();
        let Some((_, root, processes)) = largest else { return false };
        running.iter().filter(|it| it.monitor == root).for_each(|it| it.stop(Stop::Memory));
        self.send_signals(Kill::Selected(Selection::trees(vec![root])));
        self.commands.note_memory_kill(processes);
        true
    }

    /// The CPU time of `root` and its descendants. Those that have ended are counted in `root`'s.
    pub(crate) fn tree_cpu(&self, root: RawPid, have_ended: bool) -> Duration {
        let all = if have_ended { vec![root] } else { self.select(&Selection::trees(vec![root])) };
        all.into_iter().map(|pid| self.proc.cpu_with_children(pid)).sum()
    }

    pub(crate) fn measure(&self) -> Result<Measurement> {
        let (all, disk_bytes) = (self.select(&Selection::default()), self.workdir.used_bytes()?);
        let memory_bytes = match &self.cgroup {
            Some(cgroup) => cgroup.memory(disk_bytes)?,
            None => all.iter().map(|&pid| self.proc.resident_bytes(pid)).sum::<u64>() + disk_bytes,
        };
        let cpu = all.iter().map(|&pid| self.proc.cpu_with_children(pid)).sum();
        Ok(Measurement { memory_bytes, disk_bytes, cpu })
    }

    /// How many of its processes the kernel has killed for lack of memory.
    pub(crate) fn oom_kills(&self) -> u64 {
        self.cgroup.as_ref().and_then(|cgroup| cgroup.oom_kills().ok()).unwrap_or(0)
    }

    pub(crate) fn is_running_cell(&self) -> bool {
        self.runner.try_lock().is_err()
    }

    /// Whether a pause would hold up a command, or a process or thread that a cell has started.
    pub(crate) fn is_at_work(&self) -> bool {
        let runner = lock(&self.process).live_pid().and_then(|pid| self.pid_in_sandbox(pid));
        let executor = self.commands.executor().map(|it| it.pid_in_sandbox);
        !self.commands.running().is_empty()
            || self.proc.has_waking_thread(&runner.into_iter().chain(executor).collect::<Vec<_>>())
    }

    fn pid_in_sandbox(&self, pid: Pid) -> Option<RawPid> {
        if self.init.is_none() {
            return Some(pid.as_raw_pid());
        }
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let ids = status.lines().find_map(|line| line.strip_prefix("NSpid:"))?;
        ids.split_ascii_whitespace().last()?.parse().ok()
    }

    /// The forbidden system calls that commands have tried since this was last asked.
    pub(crate) fn commands_forbidden_calls(&self) -> Vec<u32> {
        self.commands.executor().map(|it| it.forbidden_calls.take()).unwrap_or_default()
    }

    /// Kills every process, for good.
    pub(crate) fn kill(&self) {
        self.init
            .as_ref()
            .map_or_else(|| self.send_signals(Kill::All { signal: libc::SIGKILL }), Init::kill);
    }

    /// Kills every process, and waits until the kernel has ended the namespaces' last one.
    pub(crate) async fn destroy(&self) -> Result<()> {
        let init = self.init.as_ref().context("a container that was a sandbox cannot be reused")?;
        init.kill();
        self.exited().await?;
        init.gone().await
    }

    /// Why the agent cannot `verb` the file at `path`.
    pub(crate) fn file_failure(&self, verb: &str, path: &str, error: &io::Error) -> Failure {
        failure::of_file(verb, path, error, self.limits.disk_bytes)
    }
}
