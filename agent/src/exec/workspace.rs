//! What a session does beside its interpreter: commands, its whole file system, and its ports.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use emberd_proto::api::{Change, Event, Failure, FailureKind, Outcome, Status};
use emberd_proto::codec::CHUNK;
use emberd_proto::link::{FromAgent, Report, SandboxId, WatchOperation, WorkspaceOperation};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream, UnixStream};
use tokio::time::{sleep, timeout};

use super::channel::Replies;
use super::commands::{Command, Reader, Stop};
use super::factory::Factory;
use super::input::Input;
use super::launch::Launch;
use super::sandbox::Sandbox;
use super::sync::lock;
use super::{fs, interpreter_image, launch, watchdog};
use crate::confine::init_commands::{self, Kill};

/// How long a background command waits for its first reader, once the output that is kept is full.
const FIRST_READER_TIME: Duration = Duration::from_secs(1);
const CONNECT_TIME: Duration = Duration::from_secs(5);

/// `neighbour` finds another sandbox of the container.
pub(crate) async fn perform(
    factory: &Factory,
    (sandbox, neighbour): (Arc<Sandbox>, impl FnOnce(SandboxId) -> Result<Arc<Sandbox>>),
    memory_bytes: u64,
    operation: WorkspaceOperation,
    replies: &Replies,
    input: Input,
) -> Result<Report> {
    let mut report = Report::ok();
    match operation {
        WorkspaceOperation::Run { command, may_install } => {
            let (pip, installer) = installer_socket(may_install)?;
            let launch = Launch { command, is_background: false, memory_bytes, installer };
            report = tokio::select! {
                biased;
                outcome = run(factory, &sandbox, launch, replies, input) => outcome?.into(),
                never = sandbox.installs.serve(pip, replies) => never,
            };
        }
        WorkspaceOperation::Start { command, stdin } => {
            watchdog::prepare_for_worker(&sandbox, memory_bytes)?;
            let (pip, installer) = installer_socket(command.install_when_followed)?;
            let launch = Launch { command, is_background: true, memory_bytes, installer };
            let (command, reader) = launch::start(factory, &sandbox, launch).await?;
            *lock(&command.pip) = pip;
            report.commands.push(command.info.clone());
            sandbox.commands.spawn(async move {
                sleep(FIRST_READER_TIME).await;
                drop(reader);
            });
            if let Some(bytes) = stdin {
                sandbox
                    .commands
                    .spawn(async move { _ = feed(&command, Input::whole(bytes), true).await });
            }
        }
        WorkspaceOperation::List => report.commands = sandbox.commands.list(),
        WorkspaceOperation::Follow { command, only_new } => {
            let command = sandbox.commands.find(&command)?;
            let (reader, pip) = (command.reader(only_new), lock(&command.pip).take());
            let installs = sandbox.installs.clone();
            drop(sandbox);
            replies.send(FromAgent::Event(Event::Attached)).await?;
            report = tokio::select! {
                biased;
                outcome = follow(reader, replies) => outcome.into(),
                never = installs.serve(pip, replies) => never,
            };
        }
        WorkspaceOperation::Stdin { command, close } => {
            let command = sandbox.commands.find(&command)?;
            tokio::select! {
                biased;
                fed = feed(&command, input, close) => fed?,
                () = replies.closed() => {}
            }
        }
        WorkspaceOperation::Signal { command, signal } => {
            let command = sandbox.commands.find(&command)?;
            send_signal(&sandbox, &command, signal).await?;
        }
        WorkspaceOperation::Resize { command, size } => {
            sandbox.commands.find(&command)?.resize(size)?;
        }
        WorkspaceOperation::Connect { port } => {
            let stream = connect(&sandbox, port).await?;
            drop(sandbox);
            tokio::select! {
                relayed = relay(stream, replies, input) => relayed?,
                () = replies.closed() => {}
            }
        }
        WorkspaceOperation::CheckInterpreter => interpreter_image::check(&sandbox).await?,
        WorkspaceOperation::SaveInterpreter { seed } => {
            interpreter_image::save(&sandbox, seed, memory_bytes, (replies, input)).await?;
        }
        WorkspaceOperation::LoadInterpreter(loading) => {
            interpreter_image::load(factory, &sandbox, loading, memory_bytes, (replies, input))
                .await?;
        }
        WorkspaceOperation::CopyInterpreter { from, loading } => {
            // Its session may just have ended, which is no fault of this container's.
            let from = neighbour(from).map_err(|why| Failure::new(FailureKind::Conflict, why))?;
            interpreter_image::copy(factory, (&from, &sandbox), loading, memory_bytes, replies)
                .await?;
        }
        WorkspaceOperation::KillEverything => interpreter_image::kill_everything(&sandbox).await?,
        WorkspaceOperation::Fs(operation) if fs::is_needless(factory, &sandbox, &operation) => {}
        WorkspaceOperation::Fs(operation) => {
            watchdog::prepare_for_worker(&sandbox, memory_bytes)?;
            report =
                fs::perform(factory, &sandbox, operation, memory_bytes, replies, input).await?;
        }
        WorkspaceOperation::Watch(operation) => {
            watchdog::prepare_for_worker(&sandbox, memory_bytes)?;
            report.changes = watch(factory, &sandbox, operation, replies).await?;
        }
        WorkspaceOperation::Measure => report.measurement = Some(sandbox.measure()?),
        WorkspaceOperation::CheckForWork => {
            report.is_at_work = sandbox.is_at_work();
            if report.is_at_work {
                watchdog::start(&sandbox, memory_bytes);
            }
        }
    }
    Ok(report)
}

async fn send_signal(sandbox: &Sandbox, command: &Command, signal: u8) -> Result<()> {
    if !command.is_running() {
        return Err(command.conflict("").into());
    } else if i32::from(signal) == libc::SIGKILL {
        command.stop(Stop::Killed);
        command.ended().await;
    } else {
        let leader = command.info.pid.cast_signed();
        sandbox.send_signals(Kill::Group { leader, signal: signal.into() });
    }
    Ok(())
}

/// The agent's end of the socket for a command's `pip`, and the command's.
fn installer_socket(is_wanted: bool) -> Result<(Option<UnixStream>, Option<OwnedFd>)> {
    let (ours, theirs) = is_wanted.then(UnixStream::pair).transpose()?.unzip();
    Ok((ours, theirs.map(UnixStream::into_std).transpose()?.map(OwnedFd::from)))
}

async fn watch(
    factory: &Factory,
    sandbox: &Sandbox,
    operation: WatchOperation,
    replies: &Replies,
) -> Result<Vec<Change>> {
    let stop = |watch| {
        let waiting = sandbox.watches.stop(watch)?;
        waiting.inspect(|&pid| sandbox.send_signals(Kill::Process { pid, signal: libc::SIGKILL }));
        anyhow::Ok(())
    };
    match operation {
        WatchOperation::Start { watch, path, recursive } => {
            let worker = {
                let _starting = sandbox.commands.starting.lock().await;
                factory.fork_worker(sandbox, &[]).await?
            };
            sandbox.watches.start(watch, worker, path, recursive).await?;
        }
        WatchOperation::Take { watch, wait } => {
            let mut take = pin!(sandbox.watches.take(watch, wait));
            tokio::select! {
                changes = &mut take => return Ok(changes?),
                () = replies.closed(), if wait => stop(watch)?,
            }
        }
        WatchOperation::Stop { watch } => stop(watch)?,
    }
    Ok(Vec::new())
}

/// Runs a command in the foreground, and lists the files that have changed.
async fn run(
    factory: &Factory,
    sandbox: &Arc<Sandbox>,
    launch: Launch,
    replies: &Replies,
    input: Input,
) -> Result<Outcome> {
    watchdog::prepare_for_worker(sandbox, launch.memory_bytes)?;
    let (command, reader) = launch::start(factory, sandbox, launch).await?;
    let feed = async {
        // A command need not read its input.
        let _ = feed(&command, input, true).await;
        std::future::pending().await
    };
    let mut outcome = tokio::select! {
        biased;
        outcome = feed => outcome,
        outcome = follow(reader, replies) => outcome,
    };
    if command.is_running() {
        command.stop(Stop::Cancelled);
    } else if !sandbox.is_running_cell() {
        let changed = sandbox.known_files.lock().await.update(&sandbox.workdir).await;
        outcome.limits_hit.extend(sandbox.workdir.send(changed, None, replies).await?);
    }
    Ok(outcome)
}

/// Sends a command's output until it ends, or the daemon stops listening.
async fn follow(reader: Reader, replies: &Replies) -> Outcome {
    loop {
        let sent = tokio::select! {
            biased;
            () = replies.closed() => false,
            next = reader.next() => match next {
                Ok(event) => replies.send(FromAgent::Event(event)).await.is_ok(),
                Err(outcome) => return outcome,
            },
        };
        if !sent {
            return Outcome::new(Status::Cancelled);
        }
    }
}

async fn feed(command: &Command, mut input: Input, close: bool) -> Result<(), Failure> {
    let write_all = async {
        let closed = || command.conflict("has closed its stdin");
        while let Some(bytes) = input.next(u64::MAX).await {
            let mut stdin = command.stdin.lock().await;
            stdin.as_mut().ok_or_else(closed)?.write(&bytes).await.map_err(|_| closed())?;
        }
        // Input that was cut short must not look whole.
        if close
            && input.is_committed
            && let Some(stdin) = command.stdin.lock().await.take()
        {
            stdin.close().await;
        }
        Ok(())
    };
    tokio::select! {
        biased;
        written = write_all => written,
        () = command.ended() => Err(command.conflict("")),
    }
}

/// Connects to `port` on the sandbox's own loopback, by IPv4 or else by IPv6.
async fn connect(sandbox: &Sandbox, port: u16) -> Result<TcpStream, Failure> {
    for address in
        [SocketAddr::from((Ipv4Addr::LOCALHOST, port)), (Ipv6Addr::LOCALHOST, port).into()]
    {
        let attempt = async {
            let socket = match &sandbox.init {
                Some(init) => init.tcp_socket(address.is_ipv6()).await?,
                None => init_commands::tcp_socket(address.is_ipv6())?,
            };
            anyhow::Ok(TcpSocket::from_std_stream(socket.into()).connect(address).await?)
        };
        if let Ok(Ok(stream)) = timeout(CONNECT_TIME, attempt).await {
            return Ok(stream);
        }
    }
    let failure = Failure::new(
        FailureKind::Conflict,
        format!("nothing in the session listens on port {port}"),
    );
    Err(Failure { errno: Some("ECONNREFUSED".into()), ..failure })
}

/// Ends when the sandbox's side has no more to send.
async fn relay(mut stream: TcpStream, replies: &Replies, mut input: Input) -> Result<()> {
    let _ = stream.set_nodelay(true);
    let (mut reader, mut writer) = stream.split();
    let send = async {
        while let Some(bytes) = input.next(u64::MAX).await
            && writer.write_all(&bytes).await.is_ok()
        {}
        let _ = writer.shutdown().await;
        std::future::pending().await
    };
    let receive = async {
        replies.send(FromAgent::Event(Event::Attached)).await?;
        loop {
            let mut chunk = Vec::with_capacity(CHUNK);
            if !matches!(reader.read_buf(&mut chunk).await, Ok(1..)) {
                return Ok(());
            }
            replies.send(FromAgent::Event(Event::Stdout(chunk))).await?;
        }
    };
    tokio::select! {
        ended = receive => ended,
        ended = send => ended,
    }
}
