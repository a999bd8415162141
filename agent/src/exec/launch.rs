//! Starts a command, collects its output, and decides how it ended.

use std::fmt::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use emberd_proto::api::{self, CommandInfo, ErrorInfo, Exit, Failure, Limit, Outcome, Status};
use emberd_proto::codec::{self, CHUNK};
use emberd_proto::link::{JobLimits, paths};
use emberd_proto::units::Size;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use super::commands::{Command, Reader, State, Stdio, Stop, Stream};
use super::executor::messages::{FromWorker, Program, Task};
use super::factory::Factory;
use super::runner::decode_wait_status;
use super::sandbox::Sandbox;
use super::sync::lock;
use super::worker::{self, Worker};
use crate::confine::process_tree::Selection;
use crate::confine::{START_TIME, root_of};

/// How much of a command's text a listing shows.
const MAX_LISTED_TEXT: usize = 1000;
/// The most that can be waiting in a pipe, which the user can enlarge.
const MAX_PIPE: usize = 1 << 20;
/// The wait after each read of output that nobody wants, so that a flood costs the agent little.
const DISCARD_INTERVAL: Duration = Duration::from_millis(1);
/// With this many tasks, the output of what a command leaves running is closed and not discarded.
const MAX_TASKS: usize = 192;

type Outputs = Vec<(Stream, AsyncFd<OwnedFd>)>;

pub(crate) struct Launch {
    pub(crate) command: api::Command,
    pub(crate) is_background: bool,
    pub(crate) memory_bytes: u64,
    /// Its `pip`'s end of a socket, where it may install.
    pub(crate) installer: Option<OwnedFd>,
}

/// Returns the command, and a reader that has missed nothing.
pub(crate) async fn start(
    factory: &Factory,
    sandbox: &Arc<Sandbox>,
    Launch { command: spec, is_background, memory_bytes, installer }: Launch,
) -> Result<(Arc<Command>, Reader)> {
    let _starting = sandbox.commands.starting.lock().await;
    let (command_id, mut text) = (sandbox.commands.next_id()?, spec.text());
    text.truncate(text.floor_char_boundary(MAX_LISTED_TEXT));
    text.shrink_to_fit();
    let root = root_of(sandbox.init.as_ref())?;
    let (Stdio { stdin, outputs, terminal }, theirs) = Stdio::open(root.as_fd(), spec.terminal)
        .map_err(|error| Failure::invalid(format!("cannot open a terminal or a pipe: {error}")))?;

    let (started, oom_kills) = (Instant::now(), sandbox.oom_kills());
    let streams: Vec<_> = theirs.iter().chain(&installer).map(AsFd::as_fd).collect();
    let mut worker = factory.fork_worker(sandbox, &streams).await?;
    drop((theirs, installer));
    let limits = JobLimits {
        timeout: spec.timeout.unwrap_or(Duration::MAX),
        cpu_timeout: None,
        memory_bytes,
    };
    let pid = send_program(factory, sandbox, &mut worker, spec).await?;

    let info = CommandInfo {
        command_id,
        pid,
        command: text,
        started_at: SystemTime::now(),
        is_background,
        has_terminal: terminal.is_some(),
        outcome: None,
    };
    let command = Arc::new(Command {
        info,
        monitor: worker.pid,
        state: watch::Sender::default(),
        stdin: Some(stdin).into(),
        terminal: terminal.into(),
        pip: None.into(),
        stopped: Notify::new(),
    });
    let reader = command.reader(false);
    sandbox.commands.insert(command.clone());
    let running = Running {
        sandbox: Arc::downgrade(sandbox),
        command: command.clone(),
        limits,
        started,
        oom_kills,
    };
    sandbox.commands.spawn(running.supervise(worker, outputs));
    Ok((command, reader))
}

/// Returns the command's pid.
async fn send_program(
    factory: &Factory,
    sandbox: &Sandbox,
    worker: &mut Worker,
    api::Command { shell, argv, cwd, env, terminal, .. }: api::Command,
) -> Result<u32, Failure> {
    let term = terminal.map(|_| ("TERM".into(), "xterm-256color".into()));
    let mut env: Vec<_> = factory.setup.env.iter().cloned().chain(term).chain(env).collect();
    if argv.iter().chain(&shell).any(|text| names_pip(text)) {
        // For `python -m pip`. Other commands are spared the extra entry in `sys.path`.
        let own = env.iter().rfind(|(name, _)| name == "PYTHONPATH").map(|it| format!(":{}", it.1));
        env.push(("PYTHONPATH".into(), format!("{}{}", paths::SHIMS, own.unwrap_or_default())));
    }
    let program = Program { shell, argv, cwd: cwd.clone(), env, has_terminal: terminal.is_some() };
    let answer = timeout(START_TIME, async {
        codec::write(&mut worker.requests, &Task::Command(program)).await.ok()?;
        worker.answers.next().await
    });
    match answer.await {
        Ok(Some(FromWorker::Started(pid @ 2..))) => Ok(pid.cast_unsigned()),
        Ok(Some(FromWorker::Failed { errno: Some(libc::EAGAIN), .. })) => {
            Err(worker::no_process(&sandbox.limits))
        }
        Ok(Some(FromWorker::Failed { errno, message })) => {
            let (cwd, error) = (cwd.as_deref(), worker::reported_error(errno, &message));
            Err(sandbox.file_failure("run a command in", cwd.unwrap_or(paths::WORKDIR), &error))
        }
        // Another command has stopped or killed the monitor. Whatever that may yet start is
        // supervised under the monitor's id.
        _ => Ok(worker.pid.cast_unsigned()),
    }
}

fn names_pip(text: &str) -> bool {
    text.split(|it: char| !it.is_alphanumeric()).any(|word| word == "pip" || word == "mpip")
}

struct Running {
    /// Weak, because the sandbox owns this task.
    sandbox: Weak<Sandbox>,
    command: Arc<Command>,
    limits: JobLimits,
    started: Instant,
    /// The cgroup's count at the start.
    oom_kills: u64,
}

impl Running {
    async fn supervise(self, mut worker: Worker, outputs: Outputs) {
        let command = self.command.clone();
        let collect = async {
            match &outputs[..] {
                [both] => collect(&command, both).await,
                pipes => {
                    _ = tokio::join!(collect(&command, &pipes[0]), collect(&command, &pipes[1]));
                }
            }
            std::future::pending::<()>().await;
        };
        let time_left = self.limits.timeout.saturating_sub(self.started.elapsed());
        let exit = tokio::select! {
            biased;
            () = command.stopped.notified() => None,
            answer = worker.answers.next() => match answer {
                Some(FromWorker::Exited(status)) => Some(decode_wait_status(status)),
                _ => None,
            },
            () = sleep(time_left) => {
                command.stop(Stop::Timeout);
                None
            }
            () = collect => None,
        };
        let Some(sandbox) = self.sandbox.upgrade() else { return };
        let (wall, cpu) =
            (self.started.elapsed(), sandbox.tree_cpu(command.monitor, exit.is_some()));
        if exit.is_none() {
            sandbox.kill_and_wait(self.processes(&sandbox)).await;
        }
        drop(worker);
        let mut outcome = self.outcome(&sandbox, exit);
        (outcome.usage.wall, outcome.usage.cpu) = (wall, cpu);
        let may_discard = sandbox.commands.task_count() < MAX_TASKS;
        drop(sandbox);

        command.state.send_modify(|state| {
            for output in &outputs {
                collect_rest(state, output);
            }
            state.outcome = Some(outcome);
        });
        lock(&command.terminal).take();
        command.stdin.lock().await.take();
        drop((command, self));
        // A server that the command has left running would die of a closed pipe.
        if may_discard {
            let [first, last] = [outputs.first(), outputs.last()];
            tokio::join!(discard(first), discard(last));
        }
    }

    /// The processes to kill, where the command has not ended by itself.
    fn processes(&self, sandbox: &Sandbox) -> Selection {
        let own = vec![self.command.monitor, self.command.info.pid.cast_signed()];
        let executor = sandbox.commands.executor().map(|it| it.pid_in_sandbox);
        if self.command.state.borrow().stop.is_some() {
            return Selection::trees(own);
        }
        // Its monitor was killed, so its orphans cannot be told from those of ended commands.
        let others = sandbox.commands.running().into_iter().map(|it| it.monitor);
        Selection {
            except_trees: others.filter(|other| !own.contains(other)).collect(),
            within: Some(own.into_iter().chain(executor).collect()),
            except: executor.into_iter().collect(),
        }
    }

    fn outcome(&self, sandbox: &Sandbox, exit: Option<Exit>) -> Outcome {
        let ended = |status, exit| Outcome { exit: Some(exit), ..Outcome::new(status) };
        let killed = |signal, why: String| Outcome {
            error: Some(ErrorInfo::new("Killed", why)),
            ..ended(Status::Killed, Exit::Signal(signal))
        };
        let stop = self.command.state.borrow().stop;
        let mut outcome = match (stop, exit) {
            (Some(Stop::Timeout), _) => self.limits.overrun(Limit::Time),
            (Some(Stop::Memory), _) => self.limits.overrun(Limit::Memory),
            (Some(Stop::Cancelled), _) => Outcome::new(Status::Cancelled),
            (Some(Stop::Killed), _) => killed(9, "signal 9 ended the command".into()),
            (None, Some(exit @ Exit::Code(0))) => ended(Status::Ok, exit),
            (None, None | Some(Exit::Signal(9) | Exit::Code(137)))
                if sandbox.oom_kills() > self.oom_kills =>
            {
                self.limits.overrun(Limit::Memory)
            }
            (None, Some(exit @ Exit::Code(_))) => ended(Status::Error, exit),
            (None, Some(Exit::Signal(signal))) => {
                killed(signal, format!("signal {signal} ended the command"))
            }
            (None, None) => killed(9, "the command's parent process was killed".into()),
        };
        // While a cell runs, the meter's figures are the cell's.
        if let Ok(mut runner) = sandbox.runner.try_lock() {
            let meter = &mut runner.meter;
            let _ = meter.sample(&self.limits, &sandbox.checkpoints);
            let (usage, limits_hit) = meter.finish(self.started.elapsed());
            outcome.usage.peak_memory_bytes = usage.peak_memory_bytes;
            outcome.limits_hit.extend(limits_hit);
            if let (Status::MemoryLimit, Some(error)) = (outcome.status, &mut outcome.error)
                && let Some(files) = meter.files_over_limit(self.limits.memory_bytes)
            {
                let (files, folders) = (Size(files), paths::SCRATCH.join(", "));
                let _ = write!(
                    error.message,
                    "; files count as memory, and those in {folders} take {files}"
                );
            }
        }
        outcome
    }
}

/// Adds what comes out of `output` to the command's log, until its end.
async fn collect(command: &Command, (stream, output): &(Stream, AsyncFd<OwnedFd>)) {
    let mut changes = command.state.subscribe();
    loop {
        let _ = changes.wait_for(|state| !state.output.is_full()).await;
        let Some(bytes) = read(output).await else { return };
        command.state.send_modify(|state| state.output.push(*stream, &bytes));
        if command.state.borrow().output.is_overflowing() {
            sleep(DISCARD_INTERVAL).await;
        } else {
            tokio::task::yield_now().await;
        }
    }
}

/// Adds what is already waiting. A child that keeps the pipe open does not hold up the answer.
fn collect_rest(state: &mut State, (stream, output): &(Stream, AsyncFd<OwnedFd>)) {
    let mut taken = 0;
    while taken < MAX_PIPE
        && let Ok(bytes) = read_now(output.get_ref())
        && !bytes.is_empty()
    {
        state.output.push(*stream, &bytes);
        taken += bytes.len();
    }
}

async fn discard(output: Option<&(Stream, AsyncFd<OwnedFd>)>) {
    while let Some((_, output)) = output
        && read(output).await.is_some()
    {
        sleep(DISCARD_INTERVAL).await;
    }
}

/// `None` at the end, which for a terminal is an error.
async fn read(output: &AsyncFd<OwnedFd>) -> Option<Vec<u8>> {
    loop {
        let mut ready = output.ready(Interest::READABLE).await.ok()?;
        let was_closed = ready.ready().is_read_closed();
        match ready.try_io(|output| read_now(output.get_ref())) {
            Ok(read) => return read.ok().filter(|bytes| !bytes.is_empty()),
            // Once closed it counts as ready for good, even if it has been opened again.
            Err(_) if was_closed => sleep(10 * DISCARD_INTERVAL).await,
            Err(_) => {}
        }
    }
}

fn read_now(output: &OwnedFd) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(CHUNK);
    rustix::io::read(output, rustix::buffer::spare_capacity(&mut bytes))?;
    Ok(bytes)
}
