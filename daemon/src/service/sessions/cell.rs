//! One cell, in its turn.

use std::sync::Arc;
use std::time::Instant;

use emberd_proto::api::{
    Cell, CellContext, CellOutcome, Completions, Event, Failure, FailureKind, Outcome,
    SessionOptions, State, Status,
};
use emberd_proto::link::{CellJob, JobLimits, Report, ToAgent};
use tokio_util::sync::CancellationToken;

use super::installer::SessionInstaller;
use super::magics;
use super::session::{End, Session, SessionUse};
use crate::sandbox::{Installer, OperationLimits, cancelled};
use crate::scheduler::{Admitted, Lane};
use crate::service::tools::Toolbox;
use crate::service::{Caller, RequestRecord, Service, validation};
use crate::types::Streams;

const MAX_STDIN: usize = 4 << 20;
const MAX_CONTEXT_NAME: usize = 128;
const MAX_CWD: usize = 4095;
/// For completions.
const MAX_TYPED: usize = 300;
const MAX_NAMES: usize = 1000;

impl Service {
    pub(in crate::service) async fn execute(
        &self,
        caller: &Caller,
        mut cell: Cell,
        mut streams: Streams,
        record: &mut RequestRecord,
    ) -> Result<CellOutcome, Failure> {
        let queued = Instant::now();
        check_context(&cell)?;
        let tools = Toolbox::new(std::mem::take(&mut cell.tools), cell.tool_timeout)?;
        let entered = caller.enter(&self.admission, Lane::Interactive);
        let Some((admitted, _permit)) =
            streams.cancel.run_until_cancelled(entered).await.transpose()?
        else {
            let (outcome, state) = (not_run().outcome, State::Kept);
            return Ok(cell_outcome(Report { state, ..outcome.into() }));
        };
        let (session, session_created) = self.session_for(caller, &cell)?;
        let _throwaway = session.id.is_none().then(|| Throwaway(&session));
        if session_created {
            self.confirm(caller, &session)?;
        }
        let turn = tokio::select! {
            biased;
            turn = session.turn.lock() => Some(turn),
            () = streams.cancel.cancelled() => None,
        };
        let report = if turn.is_some() {
            let in_use = self.wake_for(&session, &mut streams, true).await?;
            self.renew(caller)?;
            let queue = queued.elapsed();
            record.set_profile(&in_use.sandbox.profile.name);
            let report =
                Box::pin(self.run_cell(&in_use, &admitted, (cell, &tools), streams, record)).await;
            record.claim(in_use.sandbox.handle().incidents());
            let is_usual = report.as_ref().is_ok_and(|it| it.state == State::Kept);
            if !is_usual || session.state.lock().skipped_last_cell {
                in_use.save();
            }
            let mut report = report?;
            report.outcome.usage.queue = queue;
            report
        } else {
            not_run()
        };
        Ok(CellOutcome { session_created, ..conclude(&session, report) })
    }

    pub(in crate::service) async fn undo(
        &self,
        session: &Arc<Session>,
        mut streams: Streams,
    ) -> Result<CellOutcome, Failure> {
        if !session.options.checkpoint {
            return Err(Failure::new(FailureKind::Conflict, "the session keeps no checkpoints")
                .with_hint("make a session with `checkpoint` on"));
        }
        let turn = streams.cancel.run_until_cancelled(session.turn.lock()).await;
        let _turn = turn.ok_or_else(cancelled)?;
        let in_use = self.wake(session, &mut streams).await?;
        if std::mem::take(&mut session.state.lock().skipped_last_cell) {
            in_use.save();
            let unchanged = Report { state: State::RolledBack, ..Outcome::new(Status::Ok).into() };
            return Ok(conclude(session, unchanged));
        }
        Ok(conclude(session, self.operate(&in_use, ToAgent::Undo, streams).await?))
    }

    pub(in crate::service) async fn complete_name(
        &self,
        session: &Arc<Session>,
        typed: String,
        mut streams: Streams,
    ) -> Result<Completions, Failure> {
        let is_name = typed.chars().all(|c| c.is_alphanumeric() || c == '_' || c == '.');
        if !is_name || typed.len() > MAX_TYPED {
            return Ok(Completions { names: Vec::new() });
        }
        let turn = streams.cancel.run_until_cancelled(session.turn.lock()).await;
        let _turn = turn.ok_or_else(cancelled)?;
        let in_use = self.wake(session, &mut streams).await?;
        let report = self.operate(&in_use, |id| ToAgent::Complete(id, typed), streams).await?;
        let names = report.value.unwrap_or_default();
        Ok(Completions { names: names.lines().take(MAX_NAMES).map(Into::into).collect() })
    }

    /// Checks the cell first, so that a wrong one makes no session. Also says whether it is new.
    fn session_for(&self, caller: &Caller, cell: &Cell) -> Result<(Arc<Session>, bool), Failure> {
        validation::check_code(cell.code.as_bytes())?;
        if cell.stdin.len() > MAX_STDIN {
            return Err(Failure::new(FailureKind::TooLarge, "a cell's stdin may have up to 4 MiB")
                .with_hint("upload it as a file"));
        }
        validation::check_command_line(&[], &cell.env)?;
        let limits = self.settings().limits;
        let timeout = cell.timeout.unwrap_or(limits.timeout);
        let job_limits =
            JobLimits { timeout, cpu_timeout: None, memory_bytes: limits.memory_bytes };
        validation::check_job_limits(&self.settings(), &job_limits)?;
        let create = cell.create.clone().map(|it| self.checked(caller, it)).transpose()?;

        let (owner, wanted) =
            (&caller.owner, cell.create.as_ref().and_then(|it| it.profile.as_ref()));
        let (session, is_new) = match (cell.session.clone(), create) {
            (Some(id), Some(options)) => self.sessions.find_or_create(caller, id, options)?,
            (Some(id), None) => (self.sessions.find(owner, &id)?, false),
            (None, options) => {
                let untethered = CancellationToken::new();
                let options = SessionOptions { checkpoint: false, ..options.unwrap_or_default() };
                let options = self.checked(caller, options)?;
                (Session::new(None, owner.clone(), options, untethered), true)
            }
        };
        if let Some(wanted) = wanted {
            let has = session.info().profile;
            if !has.is_empty() && has != *wanted {
                let message = format!("the session has the profile {has:?}, not {wanted:?}");
                return Err(Failure::new(FailureKind::Conflict, message));
            }
        }
        Ok((session, is_new))
    }

    async fn run_cell(
        &self,
        in_use: &SessionUse,
        admitted: &Admitted<'_>,
        (cell, tools): (Cell, &Toolbox),
        streams: Streams,
        record: &mut RequestRecord,
    ) -> Result<Report, Failure> {
        let (session, sandbox) = (in_use.session(), &in_use.sandbox);
        let streams = Streams { cancel: streams.cancel.child_token(), ..streams };
        let _running = Running::new(session, streams.cancel.clone());
        session.state.lock().skipped_last_cell = true;
        let mut code = cell.code;
        let installs = magics::split_installs(&code);
        let python = installs.as_ref().map_or(&code, |(_, rest)| rest);
        let checks = self.check_cell(&session.owner, &sandbox.profile, python, &session.imports);
        let Some(checked) = streams.cancel.run_until_cancelled(checks).await.transpose()? else {
            return Ok(not_run());
        };
        if let Some(rejection) = checked.rejection() {
            return Ok(Report { state: State::Kept, ..rejection.into() });
        }
        if !session.imports.is_empty() {
            in_use.save();
        }
        if let Some((packages, rest)) = installs {
            let install = self.install(in_use, packages, None, &streams.events);
            let Some(message) = streams.cancel.run_until_cancelled(Box::pin(install)).await else {
                return Ok(not_run());
            };
            let message = message?;
            code = if let Some(redirected) = magics::with_message(&code, &rest, &message) {
                redirected
            } else {
                // A client that is gone has cancelled the cell.
                let _ = streams.events.send(Event::Stdout(format!("{message}\n").into())).await;
                rest
            };
        }

        let limits = sandbox.profile.limits;
        let timeout = cell.timeout.unwrap_or(limits.timeout);
        let job_limits =
            JobLimits { timeout, cpu_timeout: None, memory_bytes: sandbox.memory_bytes };
        admitted.await_core(&sandbox.profile.name).await;
        let may_install = magics::mentions_install(&code);
        let events = streams.events.clone();
        let installer = SessionInstaller { service: self, in_use, events, deadline: None };
        let installer = may_install.then_some::<&dyn Installer>(&installer);
        let (file_bytes, output_bytes) = (limits.disk_bytes, Some(limits.output_bytes));
        let limits = OperationLimits { job_limits, file_bytes, output_bytes, core: Some(admitted) };
        let job = CellJob {
            code,
            limits: job_limits,
            checkpoint: session.options.checkpoint,
            stdin: cell.stdin,
            outputs_only: cell.outputs_only,
            may_install,
            env: session.options.env.clone(),
            cell_env: cell.env,
            context: cell.context.unwrap_or_default(),
            extract_data: cell.extract_data,
        };
        let operation = ToAgent::Cell(sandbox.handle().id(), job);
        let (handle, events) = (sandbox.handle(), streams.events.clone());
        let work = handle.perform_with(operation, &limits, streams, self.evicted(), installer);
        let answer =
            tools.serve(&self.tool_calls, (&session.owner, record), (handle, events), work).await;
        in_use.end_if_broken(answer.as_ref().err());
        let mut report = answer?;
        report.outcome.error.iter_mut().for_each(magics::suggest_install);
        let mut state = session.state.lock();
        state.skipped_last_cell = false;
        state.info.execution_count += 1;
        state.info.cpu = state.info.cpu.saturating_add(report.outcome.usage.cpu);
        state.wall = state.wall.saturating_add(report.outcome.usage.wall);
        state.peak_memory_bytes =
            state.peak_memory_bytes.max(report.outcome.usage.peak_memory_bytes);
        Ok(Report { outcome: checked.annotate(report.outcome), ..report })
    }
}

fn check_context(cell: &Cell) -> Result<(), Failure> {
    let Some(CellContext { name, cwd }) = &cell.context else { return Ok(()) };
    if name.len() > MAX_CONTEXT_NAME || cwd.len() > MAX_CWD || cwd.contains('\0') {
        return Err(Failure::invalid("a context's name is too long, or its `cwd` is no path"));
    }
    if !(name.is_empty() || cell.tools.is_empty()) {
        return Err(Failure::invalid("only the session's own interpreter can call tools"));
    }
    Ok(())
}

fn conclude(session: &Session, report: Report) -> CellOutcome {
    let is_kept = session.id.is_some() && session.ending().is_none();
    cell_outcome(if is_kept { report } else { Report { state: State::Lost, ..report } })
}

fn cell_outcome(report: Report) -> CellOutcome {
    let Report { outcome, value, state, is_value_plain, no_checkpoint, .. } = report;
    CellOutcome { outcome, value, state, session_created: false, is_value_plain, no_checkpoint }
}

/// A cell that was cancelled before it began.
fn not_run() -> Report {
    Report { state: State::Kept, ..Outcome::new(Status::Cancelled).into() }
}

/// Ends a session that serves one cell, however that cell's call ends.
struct Throwaway<'a>(&'a Session);

impl Drop for Throwaway<'_> {
    fn drop(&mut self) {
        self.0.end(End::Removed);
    }
}

/// Marks a session as busy.
struct Running<'a>(&'a Session);

impl<'a> Running<'a> {
    fn new(session: &'a Session, cancel: CancellationToken) -> Self {
        session.state.lock().running = Some(cancel);
        Self(session)
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.state.lock().running = None;
    }
}
