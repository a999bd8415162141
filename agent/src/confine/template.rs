//! The agent's side of the template, the Python process that runners are forked from.

use std::io::{PipeReader, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use emberd_proto::link::{Setup, paths};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Access, access};
use rustix::process::{self, Pid, PidfdFlags, WaitOptions};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Mutex;

use super::python_messages::{self, Message};
use super::socket::{self, AsyncSocket};
use super::sys;

/// How much of the end of what Python printed goes into an error.
const KEPT_OUTPUT: usize = 4096;

/// A template that has imported its preloads.
pub(crate) struct LoadedTemplate {
    socket: OwnedFd,
    pid: Pid,
    /// The interpreter's path.
    pub(crate) python: String,
    pub(crate) python_version: String,
}

impl LoadedTemplate {
    /// Blocks until it has loaded, or the daemon has hung up on `link`.
    pub(crate) fn start(setup: &Setup, link: Option<BorrowedFd>) -> Result<Self> {
        let (socket, theirs) = socket::pair()?;
        let (output, output_end) = std::io::pipe()?;
        let python = find_python(setup)?;
        let child = Command::new(&python)
            .args([paths::BOOT, "template"])
            .env_clear()
            .envs(setup.env.iter().cloned())
            .current_dir(paths::WORKDIR)
            .stdin(theirs)
            .stdout(output_end.try_clone()?)
            .stderr(output_end)
            .spawn()
            .with_context(|| format!("cannot start {} in the container", setup.python))?;
        let preload = setup.preload.join(" ");
        // A Python that is already dead is reported below, with what it printed.
        let _ = socket::send_bytes(
            &socket,
            &python_messages::encode(&[b"load", &setup.syscall_filter, preload.as_bytes()]),
            &[],
        );
        let answer = await_answer(&socket, output, link)?;
        let python_version =
            python_messages::text(answer.expect(b"ready")?.first().context("no version")?);
        Ok(Self { socket, pid: Pid::from_child(&child), python, python_version })
    }
}

/// Looks on the `PATH`, but not among the packages: they may bring a program of any name, and the
/// template starts unconfined.
fn find_python(Setup { python, env, .. }: &Setup) -> Result<String> {
    if python.contains('/') {
        return Ok(python.clone());
    }
    let path = env.iter().rfind(|(name, _)| name == "PATH").map_or("", |(_, value)| value);
    let folders = path.split(':').filter(|folder| !folder.starts_with(paths::ENVIRONMENT));
    let mut places = folders.map(|folder| format!("{folder}/{python}"));
    let found = places.find(|place| access(place, Access::EXEC_OK).is_ok());
    found.with_context(|| format!("cannot start {python} in the container: it is not on the PATH"))
}

/// Waits for the template's first message, and keeps what it prints from blocking it.
fn await_answer(
    socket: &OwnedFd,
    mut output: PipeReader,
    link: Option<BorrowedFd>,
) -> Result<Message> {
    let (mut printed, mut is_printing) = (Vec::new(), true);
    loop {
        // A pipe at its end is always ready, and the template closes it before it has warmed up.
        let watched = if is_printing { output.as_fd() } else { socket.as_fd() };
        let mut ready = [
            PollFd::from_borrowed_fd(watched, PollFlags::IN),
            PollFd::new(socket, PollFlags::IN),
            PollFd::from_borrowed_fd(link.unwrap_or(socket.as_fd()), PollFlags::RDHUP),
        ];
        poll(&mut ready, None)?;
        let [has_output, has_answer, hung_up] = ready.map(|it| !it.revents().is_empty());
        let mut chunk = [0; KEPT_OUTPUT];
        let count = if has_output { output.read(&mut chunk)? } else { 0 };
        is_printing &= !has_output || count > 0;
        printed.extend(&chunk[..count]);
        printed.drain(..printed.len().saturating_sub(KEPT_OUTPUT));
        if hung_up && link.is_some() {
            bail!("the daemon hung up");
        } else if has_answer && count == 0 {
            let (body, _) = socket::receive_body(socket).ok().with_context(|| {
                format!(
                    "Python ended while it was loading:\n{}",
                    python_messages::text(&printed).trim()
                )
            })?;
            return Ok(Message::new(body)?);
        }
    }
}

/// A template that forks runners on request.
pub(crate) struct Template {
    /// Locked from each question to its answer.
    socket: Mutex<AsyncSocket>,
    pub(crate) pid: Pid,
}

impl Template {
    pub(crate) fn new(loaded: LoadedTemplate) -> Result<Self> {
        Ok(Self { socket: Mutex::new(AsyncSocket::new(loaded.socket)?), pid: loaded.pid })
    }

    /// Starts a runner with the descriptors that `confine.py` lists. It is a fork where there are
    /// namespaces to join, and otherwise the template itself.
    pub(super) async fn start_runner(
        &self,
        streams: [BorrowedFd<'_>; 4],
        ruleset: Option<BorrowedFd<'_>>,
        namespaces: &[OwnedFd],
        is_warm: bool,
    ) -> Result<Pid> {
        let mut descriptors = streams.to_vec();
        descriptors.extend(ruleset);
        descriptors.extend(namespaces.iter().map(AsFd::as_fd));
        let has_ruleset: &[u8] = if ruleset.is_some() { b"landlock" } else { b"" };
        let warmth: &[u8] = if is_warm { b"warm" } else { b"" };
        let pid = self.ask(&[b"start", has_ruleset, warmth], &descriptors).await?;
        Pid::from_raw(pid).context("the template named no runner")
    }

    /// Waits for `runner` to end, and returns its wait status.
    pub(crate) async fn wait(self: Arc<Self>, runner: Pid) -> Result<i32> {
        if runner == self.pid {
            return reap_until(runner).await;
        }
        let process = sys::watch_readable(process::pidfd_open(runner, PidfdFlags::empty())?)?;
        drop(process.readable().await?);
        self.ask(&[b"reap", runner.to_string().as_bytes()], &[]).await
    }

    async fn ask(&self, question: &[&[u8]], descriptors: &[BorrowedFd<'_>]) -> Result<i32> {
        let socket = self.socket.lock().await;
        socket::send_bytes(&*socket, &python_messages::encode(question), descriptors)
            .context("the template has died")?;
        let (body, _) = socket.receive_body().await.context("the template has died")?;
        let answer = Message::new(body)?;
        python_messages::number(answer.expect(b"done")?.first().context("the answer is empty")?)
    }
}

/// Reaps every orphan, as PID 1 must, and returns the wait status of `child`.
pub(crate) async fn reap_until(child: Pid) -> Result<i32> {
    let mut exits = signal(SignalKind::child())?;
    loop {
        while let Some((pid, status)) = process::wait(WaitOptions::NOHANG)? {
            if pid == child {
                return Ok(status.as_raw());
            }
        }
        exits.recv().await;
    }
}
