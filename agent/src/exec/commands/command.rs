//! One command, as the agent keeps it.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use emberd_proto::api::{CommandInfo, Event, Failure, FailureKind, Outcome, TerminalSize};
use rustix::process::RawPid;
use tokio::sync::{self, Notify, watch};

use super::output::OutputLog;
use super::stdio::{self, Stdin};
use crate::exec::sync::lock;

pub(crate) struct Command {
    /// As it was at the start.
    pub(crate) info: CommandInfo,
    /// The worker from which all its processes descend while it runs.
    pub(crate) monitor: RawPid,
    pub(crate) state: watch::Sender<State>,
    /// `None` once it is closed.
    pub(crate) stdin: sync::Mutex<Option<Stdin>>,
    pub(crate) terminal: Mutex<Option<OwnedFd>>,
    /// For a background command that may install, until its first follower takes it.
    pub(crate) pip: Mutex<Option<tokio::net::UnixStream>>,
    /// Wakes its supervisor once [`State::stop`] is set.
    pub(crate) stopped: Notify,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) output: OutputLog,
    pub(crate) stop: Option<Stop>,
    pub(crate) outcome: Option<Outcome>,
}

/// Why the agent ends a command.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stop {
    Timeout,
    Memory,
    Cancelled,
    /// The client sent `SIGKILL`.
    Killed,
}

/// A place in a command's output. The command waits for it rather than drop what it has not read.
pub(crate) struct Reader {
    command: Arc<Command>,
    id: u64,
    /// Whether it began after output that is no longer kept.
    missed_some: bool,
}

impl Command {
    pub(crate) fn is_running(&self) -> bool {
        self.state.borrow().outcome.is_none()
    }

    pub(crate) fn current_info(&self) -> CommandInfo {
        CommandInfo { outcome: self.state.borrow().outcome.clone(), ..self.info.clone() }
    }

    /// Has it and all its descendants killed. The first reason counts.
    pub(crate) fn stop(&self, why: Stop) {
        self.state.send_modify(|state| _ = state.stop.get_or_insert(why));
        self.stopped.notify_one();
    }

    pub(crate) async fn ended(&self) {
        let _ = self.state.subscribe().wait_for(|state| state.outcome.is_some()).await;
    }

    pub(crate) fn resize(&self, size: TerminalSize) -> Result<(), Failure> {
        let terminal = lock(&self.terminal);
        let terminal = terminal.as_ref().ok_or_else(|| self.conflict("has no terminal"))?;
        stdio::resize(terminal.as_fd(), size).map_err(Failure::internal)
    }

    /// The failure where it is in no state for a request. `why` is for one that is still running.
    pub(crate) fn conflict(&self, why: &str) -> Failure {
        let (why, errno) =
            if self.is_running() { (why, None) } else { ("has ended", Some("ESRCH")) };
        let message = format!("the command {} {why}", self.info.command_id);
        Failure { errno: errno.map(Into::into), ..Failure::new(FailureKind::Conflict, message) }
    }

    pub(crate) fn reader(self: &Arc<Self>, only_new: bool) -> Reader {
        let (mut id, mut missed_some) = (0, false);
        self.state.send_modify(|State { output, .. }| {
            (id, missed_some) = (output.add_reader(only_new), !only_new && output.start() > 0);
        });
        Reader { command: self.clone(), id, missed_some }
    }
}

impl Reader {
    /// The next output, or the outcome once there is no more.
    pub(crate) async fn next(&self) -> Result<Event, Outcome> {
        let (state, mut event) = (&self.command.state, None);
        let has_news =
            |state: &State| state.outcome.is_some() || state.output.has_more_for(self.id);
        let _ = state.subscribe().wait_for(has_news).await;
        state.send_modify(|state| event = state.output.read(self.id));
        event.ok_or_else(|| {
            let outcome = state.borrow().outcome.clone().expect("there is no other news");
            Outcome { truncated: self.missed_some, ..outcome }
        })
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.command.state.send_modify(|state| state.output.remove_reader(self.id));
    }
}
