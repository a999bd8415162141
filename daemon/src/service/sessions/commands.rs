//! A session's commands and ports.

use std::sync::Arc;

use emberd_proto::api::{
    Command, CommandInfo, CommandList, Done, Failure, FollowCommand, Outcome, Reply, Request,
    RunCommand, StartCommand, Status,
};
use emberd_proto::link::WorkspaceOperation;

use super::magics;
use super::session::{Session, SessionUse};
use super::workspace::{OPEN_ENDED, QUICK, Work};
use crate::scheduler::Lane;
use crate::service::{Caller, RequestRecord, Service, validation};
use crate::types::Streams;

impl Service {
    pub(in crate::service) async fn run_command(
        &self,
        caller: &Caller,
        session: &Arc<Session>,
        RunCommand { command, uncapped_output, .. }: RunCommand,
        mut streams: Streams,
        record: &mut RequestRecord,
    ) -> Result<Outcome, Failure> {
        let entered = caller.enter(&self.admission, Lane::Interactive);
        // A command takes none of the cores that runs queue for: most wait far more than they compute.
        let Some((admitted, _permit)) =
            streams.cancel.run_until_cancelled(entered).await.transpose()?
        else {
            return Ok(Outcome::new(Status::Cancelled));
        };
        drop(admitted);
        let in_use = self.wake(session, &mut streams).await?;
        let mut command = checked_command(&in_use, command, record)?;
        let timeout = *command.timeout.get_or_insert(in_use.sandbox.profile.limits.timeout);
        validation::check_time(&self.settings(), "timeout", timeout)?;

        let _busy = Busy::new(session);
        let may_install = magics::mentions_install(&command.text());
        let run = Work::new(WorkspaceOperation::Run { command, may_install }, timeout + QUICK);
        let answer =
            self.work_in(&in_use, Work { is_capped: !uncapped_output, ..run }, streams).await;
        record.claim(in_use.sandbox.handle().incidents());
        let outcome = answer?.0.outcome;
        let mut state = session.state.lock();
        state.info.cpu = state.info.cpu.saturating_add(outcome.usage.cpu);
        state.peak_memory_bytes = state.peak_memory_bytes.max(outcome.usage.peak_memory_bytes);
        Ok(outcome)
    }

    pub(in crate::service) async fn start_command(
        &self,
        caller: &Caller,
        session: &Arc<Session>,
        StartCommand { command, stdin, .. }: StartCommand,
        mut streams: Streams,
        record: &mut RequestRecord,
    ) -> Result<CommandInfo, Failure> {
        caller.charge(Lane::Interactive).await?;
        validation::check_background_stdin(stdin.as_deref())?;
        let in_use = self.wake(session, &mut streams).await?;
        let mut command = checked_command(&in_use, command, record)?;
        command.install_when_followed &= magics::mentions_install(&command.text());
        if command.install_when_followed {
            session.state.lock().installs_in_background = true;
            in_use.save();
        }
        let start = Work::new(WorkspaceOperation::Start { command, stdin }, QUICK);
        let started = self.complete(session, start, streams).await?.0.commands.pop();
        started.ok_or_else(|| Failure::internal("the agent named no command"))
    }

    pub(in crate::service) async fn follow_command(
        &self,
        session: &Arc<Session>,
        FollowCommand { command_id, only_new, uncapped_output, .. }: FollowCommand,
        mut streams: Streams,
        record: &mut RequestRecord,
    ) -> Result<Outcome, Failure> {
        let in_use = self.wake(session, &mut streams).await?;
        let follow = WorkspaceOperation::Follow { command: short(command_id)?, only_new };
        let follow = Work { is_capped: !uncapped_output, ..Work::new(follow, OPEN_ENDED) };
        let answer = self.work_in(&in_use, follow, streams).await;
        record.claim(in_use.sandbox.handle().incidents());
        Ok(answer?.0.outcome)
    }

    /// The requests that only act on a command or a port.
    pub(in crate::service) async fn control_command(
        &self,
        session: &Arc<Session>,
        request: Request,
        streams: Streams,
    ) -> Result<Reply, Failure> {
        use WorkspaceOperation::{Connect, List, Resize, Signal, Stdin};
        let is_listing = matches!(request, Request::ListCommands(_));
        let work = match request {
            Request::WriteStdin(it) => {
                Work::new(Stdin { command: short(it.command_id)?, close: it.close }, OPEN_ENDED)
            }
            Request::SignalCommand(it) if (1..=31).contains(&it.signal) => {
                Work::new(Signal { command: short(it.command_id)?, signal: it.signal }, QUICK)
            }
            Request::SignalCommand(_) => return Err(Failure::invalid("a signal is from 1 to 31")),
            Request::ResizeTerminal(it) => {
                Work::new(Resize { command: short(it.command_id)?, size: it.size }, QUICK)
            }
            Request::ConnectPort(it) => Work::new(Connect { port: it.port }, OPEN_ENDED),
            _ => Work::new(List, QUICK),
        };
        let commands = self.complete(session, work, streams).await?.0.commands;
        Ok(if is_listing { CommandList { commands }.into() } else { Done {}.into() })
    }
}

/// `command`, with the session's variables below its own.
fn checked_command(
    in_use: &SessionUse,
    mut command: Command,
    record: &mut RequestRecord,
) -> Result<Command, Failure> {
    record.set_profile(&in_use.sandbox.profile.name);
    command.env.splice(..0, in_use.session().options.env.iter().cloned());
    validation::check_command(&command, &in_use.sandbox.profile.policy).map(|()| command)
}

fn short(command_id: String) -> Result<String, Failure> {
    (command_id.len() <= 64)
        .then_some(command_id)
        .ok_or_else(|| Failure::invalid("that is no command's id"))
}

/// Marks a session as running a command in the foreground.
struct Busy<'a>(&'a Session);

impl<'a> Busy<'a> {
    fn new(session: &'a Session) -> Self {
        session.state.lock().commands += 1;
        Self(session)
    }
}

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0.state.lock().commands -= 1;
    }
}
