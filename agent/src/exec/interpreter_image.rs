//! Saves a session's interpreter as an image, and loads one. `snapshot.py` is the other half.
//!
//! The agent only passes an image's bytes on. It is loaded by a runner that has been confined and
//! checked as any other, so it gains no more than a cell would.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use emberd_proto::api::{Event, Failure, FailureKind, Limit, LimitHit};
use emberd_proto::codec::CHUNK;
use emberd_proto::link::{FromAgent, JobLimits, Loading, image_time};
use rustix::process::Pid;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::channel::Replies;
use super::checkpoint::Point;
use super::commands::Stop;
use super::factory::Factory;
use super::input::Input;
use super::runner::Runner;
use super::sandbox::Sandbox;
use super::{cell, watchdog};
use crate::confine::init_commands::Kill;
use crate::confine::process_tree::Selection;
use crate::confine::python_messages::{Control, number, text};

/// How long a runner has to take an order, and to answer once its image has stopped flowing.
const ANSWER_TIME: Duration = Duration::from_secs(20);
const MAX_REASON: usize = 1000;

pub(crate) async fn check(sandbox: &Sandbox) -> Result<()> {
    let mut runner = sandbox.runner.lock().await;
    if begin_save(sandbox, &mut runner, ("check", 0)).await?.is_some() {
        end_save(sandbox, &mut runner).await?;
    }
    Ok(())
}

/// Says `Attached` and then serves the image, unless the session has no variables.
pub(crate) async fn save(
    sandbox: &Sandbox,
    seed: u64,
    memory_bytes: u64,
    (replies, input): (&Replies, Input),
) -> Result<()> {
    let mut runner = sandbox.runner.lock().await;
    let Some(image) = begin_save(sandbox, &mut runner, ("save", seed)).await? else {
        return Ok(());
    };
    let flow = async {
        if replies.send(FromAgent::Event(Event::Attached)).await.is_ok() {
            tunnel(image, replies, input).await;
        }
    };
    let flow = within_limits(sandbox, &mut runner, memory_bytes, replies, flow).await;
    end_save(sandbox, &mut runner).await?;
    flow.map_err(|why| refusal(&why).into())
}

/// The sandbox must have run no cell since it was made, or since [`kill_everything`].
pub(crate) async fn load(
    factory: &Factory,
    sandbox: &Arc<Sandbox>,
    loading: Loading,
    memory_bytes: u64,
    (replies, input): (&Replies, Input),
) -> Result<()> {
    let mut runner = sandbox.runner.lock().await;
    let image = begin_load(factory, sandbox, &mut runner, loading, memory_bytes).await?;
    let flow = tunnel(image, replies, input);
    let flow = within_limits(sandbox, &mut runner, memory_bytes, replies, flow).await;
    end_load(sandbox, &mut runner, flow, memory_bytes).await
}

/// As [`save`] and [`load`] together, for two sandboxes of this container. The bytes go through the
/// agent even so: a socket between the two would outlast the copy.
pub(crate) async fn copy(
    factory: &Factory,
    (from, to): (&Sandbox, &Arc<Sandbox>),
    loading: Loading,
    memory_bytes: u64,
    replies: &Replies,
) -> Result<()> {
    let (mut saver, mut loader) = (from.runner.lock().await, to.runner.lock().await);
    let Some(mut source) = begin_save(from, &mut saver, ("save", loading.seed)).await? else {
        return Ok(());
    };
    let flow = async {
        let mut sink = begin_load(factory, to, &mut loader, loading, memory_bytes).await?;
        let flow = async move {
            let _ = copy_bidirectional_with_sizes(&mut source, &mut sink, 4 * CHUNK, CHUNK).await;
        };
        anyhow::Ok(within_limits(to, &mut loader, memory_bytes, replies, flow).await)
    };
    let flow = Box::pin(watchdog::check_during(from, &mut saver.meter, flow)).await;
    let load = async { end_load(to, &mut loader, flow?, memory_bytes).await };
    let (saved, loaded) = tokio::join!(end_save(from, &mut saver), load);
    saved.and(loaded)
}

/// Ends the interpreter, its checkpoint, and every command and other process.
pub(crate) async fn kill_everything(sandbox: &Sandbox) -> Result<()> {
    let mut runner = sandbox.runner.lock().await;
    let _starting = sandbox.commands.starting.lock().await;
    let commands = sandbox.commands.running();
    for command in &commands {
        command.stop(Stop::Killed);
    }
    sandbox.checkpoints.set(Point::None);
    runner.is_lost = true;
    sandbox.send_signals(Kill::All { signal: libc::SIGKILL });
    sandbox.confirm_kill()?;
    if sandbox.commands.executor().is_some() {
        sandbox.kill_and_wait(Selection::default()).await;
    }
    for command in commands {
        command.ended().await;
    }
    sandbox.wait_until_only(0).await
}

/// Returns the image's socket, or `None` where no cell has left any variables.
async fn begin_save(
    sandbox: &Sandbox,
    runner: &mut Runner,
    (verb, seed): (&str, u64),
) -> Result<Option<UnixStream>, Failure> {
    if runner.is_lost || runner.stdin.is_some() {
        return Ok(None);
    }
    let begin = async {
        ensure!(!sandbox.has_exited(), "its interpreter has died since the last cell");
        ensure!(!runner.owes_answer, "its interpreter has yet to answer an earlier request");
        let inode = |pipe: BorrowedFd| rustix::fs::fstat(pipe).map(|it| it.st_ino.to_string());
        let (stdout, stderr) = (inode(runner.stdout.as_fd())?, inode(runner.stderr.as_fd())?);
        runner.owes_answer = true;
        order(&mut runner.control, &[verb, &seed.to_string(), &stdout, &stderr]).await
    };
    begin.await.map(Some).map_err(|why| refusal(&why))
}

async fn end_save(sandbox: &Sandbox, runner: &mut Runner) -> Result<()> {
    let Runner { control, meter, owes_answer, .. } = runner;
    let verdict = async {
        let answer = tokio::select! {
            biased;
            answer = timeout(ANSWER_TIME, control.skip_to(b"saved")) => answer.ok(),
            _ = sandbox.exited() => None,
        };
        let answer = answer.and_then(Result::ok).flatten();
        let answer = answer.context("its interpreter did not answer")?;
        *owes_answer = false;
        match answer.fields()[..] {
            [_, b""] => Ok(()),
            [_, why] => bail!(reason(why)),
            _ => bail!("its interpreter misused emberd's control descriptor"),
        }
    };
    Ok(watchdog::check_during(sandbox, meter, verdict).await.map_err(|why| refusal(&why))?)
}

async fn begin_load(
    factory: &Factory,
    sandbox: &Arc<Sandbox>,
    runner: &mut Runner,
    Loading { seed, reseeds, checkpoint }: Loading,
    memory_bytes: u64,
) -> Result<UnixStream> {
    let is_blank = cell::prepare(factory, sandbox, runner, checkpoint, memory_bytes).await?;
    let begin = async {
        ensure!(is_blank, "a cell has run in the new session meanwhile");
        runner.meter.start_again()?;
        let flag = |is_set| if is_set { "yes" } else { "" };
        let fields = ["load", &seed.to_string(), flag(reseeds), flag(checkpoint)];
        order(&mut runner.control, &fields).await
    };
    Ok(begin.await.map_err(|why| load_failure(&why))?)
}

/// Makes the process that has the image the runner, or leaves the session without one.
async fn end_load(
    sandbox: &Sandbox,
    runner: &mut Runner,
    flow: Result<()>,
    memory_bytes: u64,
) -> Result<()> {
    let Runner { control, meter, .. } = runner;
    let take_over = async {
        flow?;
        let answer = control.next().await.ok().flatten().context("its interpreter died")?;
        let pid = match answer.fields()[..] {
            [b"loaded", pid] => number(pid).ok().filter(|&pid| pid > 1).and_then(Pid::from_raw),
            [b"failed", why] => bail!(reason(why)),
            _ => None,
        };
        if sandbox.init.is_none() {
            // The agent reaps here, and can wait for only one runner at a time.
            sandbox.exited().await?;
        }
        sandbox.adopt(pid.context("its interpreter misused emberd's control descriptor")?).await
    };
    let adopted = watchdog::check_during(sandbox, meter, timeout(ANSWER_TIME, take_over)).await;
    let mut loaded = adopted.context("its interpreter did not answer").flatten();
    loaded = loaded.and_then(|pid| meter.follow(pid).map(|()| pid));
    meter.require_memory();
    let limits = JobLimits { timeout: Duration::MAX, cpu_timeout: None, memory_bytes };
    let failure = if meter.sample(&limits, &sandbox.checkpoints)? == Some(Limit::Memory) {
        let hit = LimitHit { limit: Limit::Memory, value: memory_bytes };
        Failure::new(FailureKind::TooLarge, format!("cannot load the copy: {hit}"))
    } else if let Err(why) = loaded {
        load_failure(&why)
    } else {
        return Ok(());
    };
    sandbox.kill_processes();
    runner.is_lost = true;
    sandbox.confirm_kill()?;
    Err(failure.into())
}

/// Sends a runner an order with one end of a new socket, and returns the other.
async fn order(control: &mut Control, fields: &[&str]) -> Result<UnixStream> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    let fields: Vec<_> = fields.iter().map(|field| field.as_bytes()).collect();
    let sent = timeout(ANSWER_TIME, control.send(&fields, &[theirs.as_fd()])).await;
    ensure!(matches!(sent, Ok(Ok(()))), "its interpreter does not listen");
    ours.set_nonblocking(true)?;
    Ok(UnixStream::from_std(ours)?)
}

/// Waits for an image to stop flowing, with the sandbox held to its limits.
async fn within_limits(
    sandbox: &Sandbox,
    runner: &mut Runner,
    memory_bytes: u64,
    replies: &Replies,
    flow: impl Future<Output = ()>,
) -> Result<()> {
    let time = image_time(memory_bytes);
    tokio::select! {
        flow = watchdog::check_during(sandbox, &mut runner.meter, timeout(time, flow)) => {
            flow.ok().with_context(|| format!("it took over {} s", time.as_secs()))
        }
        () = replies.closed() => bail!("the request was cancelled"),
    }
}

/// Joins the runner's socket to the daemon, until the runner closes it.
async fn tunnel(mut image: UnixStream, replies: &Replies, mut input: Input) {
    let (mut reader, mut writer) = image.split();
    let send = async {
        while let Some(bytes) = input.next(u64::MAX).await
            && writer.write_all(&bytes).await.is_ok()
        {}
        let _ = writer.shutdown().await;
        std::future::pending::<()>().await;
    };
    let receive = async {
        loop {
            let mut chunk = Vec::with_capacity(CHUNK);
            if !matches!(reader.read_buf(&mut chunk).await, Ok(1..))
                || replies.send(FromAgent::Event(Event::Stdout(chunk))).await.is_err()
            {
                return;
            }
        }
    };
    tokio::select! {
        () = receive => {}
        () = send => {}
    }
}

fn reason(field: &[u8]) -> String {
    text(&field[..field.len().min(MAX_REASON)])
}

fn refusal(why: &anyhow::Error) -> Failure {
    Failure::new(FailureKind::Conflict, format!("the session cannot be copied: {why}"))
        .with_hint("the session is unchanged; end or close that, and try again")
}

fn load_failure(why: &anyhow::Error) -> Failure {
    Failure::new(FailureKind::Conflict, format!("cannot load the copy: {why}"))
}
