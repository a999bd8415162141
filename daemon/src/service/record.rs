//! Every request leaves one record, however it ends.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use emberd_proto::api::{Command, Failure, FailureKind, Outcome, Reply, Request};

use super::{Caller, validation};
use crate::sandbox::cancelled;
use crate::telemetry::{self, Code, Ending, Front, Incidents, Peer, Record, TraceParent, excerpt};

/// What a front knows of an HTTP request, or of a connection that speaks in frames.
#[derive(Debug)]
pub struct RequestSource {
    pub front: Front,
    pub peer: Option<Peer>,
    trace: Option<TraceParent>,
    /// An HTTP request has an id before the service sees it.
    id: Option<String>,
    caller: OnceLock<Arc<str>>,
    has_record: AtomicBool,
}

/// A request in progress. Its record is sent when this is dropped.
pub struct RequestRecord {
    record: Option<Box<Record>>,
    began: Instant,
}

fn new_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

impl RequestSource {
    pub fn connection(front: Front, peer: Option<Peer>) -> Self {
        let (caller, has_record) = Default::default();
        Self { front, peer, trace: None, id: None, caller, has_record }
    }

    pub fn request(front: Front, peer: Option<Peer>, trace: Option<TraceParent>) -> Self {
        Self { trace, id: Some(new_id()), ..Self::connection(front, peer) }
    }

    pub fn id(&self) -> Option<&str> {
        self.id.as_deref()
    }

    /// Records a request that ended in its front. Does nothing where the service has a record of it.
    pub fn end_early(&self, subject: &str, ending: Ending) {
        if self.id.is_none() || !self.has_record.load(Relaxed) {
            let mut record = RequestRecord::new(self, "request", false);
            record.record().subject = Some(excerpt(subject));
            record.record().ending = ending;
        }
    }

    pub(super) fn identify(&self, caller: &Caller) {
        self.caller.get_or_init(|| caller.owner.name());
    }
}

impl From<&Failure> for Ending {
    fn from(failure: &Failure) -> Self {
        Self::Failed { code: failure.kind.name(), message: excerpt(&failure.message) }
    }
}

impl RequestRecord {
    /// The first record of an HTTP request has that request's id, unless it is one of a batch.
    fn new(source: &RequestSource, operation: &'static str, is_in_batch: bool) -> Self {
        let is_part = source.has_record.swap(true, Relaxed) || is_in_batch;
        let (id, parent_id) = match source.id.clone() {
            Some(id) if !is_part => (id, None),
            parent_id => (new_id(), parent_id),
        };
        let record = Record {
            id,
            parent_id,
            trace: source.trace,
            began: SystemTime::now(),
            took: Duration::ZERO,
            front: source.front,
            peer: source.peer,
            caller: source.caller.get().cloned(),
            operation,
            subject: None,
            session: None,
            profile: None,
            code: None,
            ending: Ending::Abandoned,
            incidents: Vec::new(),
        };
        Self { record: Some(record.into()), began: Instant::now() }
    }

    pub fn begin(caller: &Caller, request: &Request) -> Self {
        let named = |path: &[u8]| Some(excerpt(&String::from_utf8_lossy(path)));
        let (operation, subject) = match request {
            Request::Run(run) => ("run", listed(&run.requirements)),
            Request::CreateSession(_) => ("create_session", None),
            Request::Cell(_) => ("cell", None),
            Request::ListSessions(_) => ("list_sessions", None),
            Request::GetSession(_) => ("get_session", None),
            Request::RemoveSession(_) => ("remove_session", None),
            Request::Interrupt(_) => ("interrupt", None),
            Request::Undo(_) => ("undo", None),
            Request::Complete(_) => ("complete", None),
            Request::Install(it) => ("install", listed(&it.packages)),
            Request::WriteFile(it) => ("write_file", named(&it.path)),
            Request::ReadFile(it) => ("read_file", named(&it.path)),
            Request::DeleteFile(it) => ("delete_file", named(&it.path)),
            Request::ListFiles(it) => ("list_files", it.folder.as_deref().and_then(named)),
            Request::RunCommand(_) => ("command", None),
            Request::StartCommand(_) => ("start_command", None),
            Request::ListCommands(_) => ("list_commands", None),
            Request::FollowCommand(it) => ("follow_command", Some(excerpt(&it.command_id))),
            Request::WriteStdin(it) => ("write_stdin", Some(excerpt(&it.command_id))),
            Request::SignalCommand(it) => {
                ("signal_command", Some(excerpt(&format!("{} {}", it.command_id, it.signal))))
            }
            Request::ResizeTerminal(it) => ("resize_terminal", Some(excerpt(&it.command_id))),
            Request::ConnectPort(it) => ("connect_port", Some(it.port.to_string())),
            Request::StatPath(it) => ("stat", named(&it.path)),
            Request::ListFolder(it) => ("list_folder", named(&it.path)),
            Request::MakeFolder(it) => ("make_folder", named(&it.path)),
            Request::MovePath(it) => ("move", named(&[&it.from[..], b" -> ", &it.to].concat())),
            Request::CopyPath(it) => ("copy", named(&[&it.from[..], b" -> ", &it.to].concat())),
            Request::RemovePath(it) => ("remove", named(&it.path)),
            Request::ReadArchive(it) => ("read_archive", named(&it.path)),
            Request::WriteArchive(it) => ("write_archive", named(&it.path)),
            Request::SetAttributes(it) => ("set_attributes", named(&it.path)),
            Request::StartWatch(it) => ("start_watch", named(&it.path)),
            Request::TakeChanges(_) => ("take_changes", None),
            Request::StopWatch(_) => ("stop_watch", None),
            Request::UpdateSession(it) => {
                let verb = |is_suspended| if is_suspended { "suspend" } else { "resume" };
                ("update_session", it.suspended.map(|it| verb(it).into()))
            }
            Request::MeasureSession(_) => ("measure_session", None),
            Request::CreateSnapshot(it) => ("create_snapshot", Some(excerpt(&it.name))),
            Request::ListSnapshots(_) => ("list_snapshots", None),
            Request::DeleteSnapshot(it) => ("delete_snapshot", Some(excerpt(&it.name))),
            Request::Restore(it) => ("restore", Some(excerpt(&it.name))),
            Request::Fork(it) => ("fork", it.snapshot.as_deref().map(excerpt)),
            Request::AnswerTool(it) => ("answer_tool", Some(excerpt(&it.call_id))),
            Request::Suspendable(_) => ("suspendable", None),
            Request::DescribeProfile(_) => ("describe_profile", None),
            Request::GetStatus(_)
            | Request::Stop(_)
            | Request::Restart(_)
            | Request::OpenTether(_)
            | Request::ResumeTether(_)
            | Request::Unknown => ("request", None),
        };
        let is_in_batch = matches!(request, Request::Run(run) if run.is_in_batch);
        let mut begun = Self::new(&caller.source, operation, is_in_batch);
        let record = begun.record();
        (record.session, record.subject) = (request.session().map(excerpt), subject);
        record.code = match request {
            Request::Run(run) => noted(&run.code),
            Request::Cell(cell) => noted(cell.code.as_bytes()),
            Request::RunCommand(it) => noted_command(&it.command),
            Request::StartCommand(it) => noted_command(&it.command),
            _ => None,
        };
        begun
    }

    /// Records a batch's run that was refused before it could be made.
    pub(super) fn refuse_in_batch(caller: &Caller, failure: Failure) -> Failure {
        Self::new(&caller.source, "run", true).failed(failure)
    }

    pub(super) fn id(&mut self) -> &str {
        &self.record().id
    }

    pub(super) fn set_profile(&mut self, name: &str) {
        self.record().profile = Some(name.into());
    }

    pub(super) fn claim(&mut self, incidents: &Incidents) {
        let record = self.record();
        record.incidents.extend(incidents.claim(record.caller.clone()));
    }

    /// Records the answer, and gives an outcome in it the request's id.
    pub fn end(mut self, answer: Result<Reply, Failure>) -> Result<Reply, Failure> {
        let mut reply = answer.map_err(|failure| self.failed(failure))?;
        let record = self.record();
        record.ending = Ending::Done;
        match &mut reply {
            Reply::SessionInfo(session) => {
                record.session = Some(session.id.clone());
                record.profile = Some(session.profile.clone());
            }
            // An undo is answered as a cell is, but runs no code.
            Reply::CellOutcome(cell) if record.operation == "undo" => {
                cell.outcome.request_id.clone_from(&record.id);
            }
            Reply::CellOutcome(cell) => self.ran(&mut cell.outcome),
            Reply::CommandInfo(started) => record.subject = Some(excerpt(&started.command_id)),
            Reply::Forked(forked) => {
                let from = record.subject.iter().map(|snapshot| format!("{snapshot} ->"));
                let words: Vec<_> = from.chain(forked.session_ids.iter().cloned()).collect();
                // Not cut, since an auditor needs every branch. Their number is bounded.
                record.subject = Some(words.join(" "));
            }
            Reply::Outcome(outcome) => self.ran(outcome),
            _ => {}
        }
        Ok(reply)
    }

    fn failed(&mut self, failure: Failure) -> Failure {
        if failure == cancelled() {
            return failure;
        }
        let record = self.record();
        record.ending = (&failure).into();
        let Record { id: request_id, operation, .. } = &*record;
        let kind = failure.kind.name();
        if !matches!(failure.kind, FailureKind::Internal | FailureKind::Unavailable) {
            tracing::debug!(request_id, operation, kind, "refused a request: {failure}");
            return failure;
        }
        tracing::warn!(request_id, operation, kind, "a request failed: {failure}");
        if failure.kind == FailureKind::Internal && failure.hint.is_none() {
            return failure.with_hint(format!("in the daemon's log this is request {request_id}"));
        }
        failure
    }

    fn ran(&mut self, outcome: &mut Outcome) {
        let Outcome { status, usage, .. } = *outcome;
        let mut limits_hit = Vec::new();
        for hit in &outcome.limits_hit {
            if !limits_hit.contains(&hit.limit) {
                limits_hit.push(hit.limit);
            }
        }
        let record = self.record();
        record.ending = Ending::Ran { status, exit_code: outcome.exit_code(), usage, limits_hit };
        tracing::debug!(request_id = record.id, status = status.name(), ?usage, "a run finished");
        outcome.request_id.clone_from(&record.id);
    }

    fn record(&mut self) -> &mut Record {
        self.record.as_mut().expect("only dropping takes it")
    }
}

impl Drop for RequestRecord {
    fn drop(&mut self) {
        if let Some(record) = self.record.take().filter(|record| record.front != Front::Probe) {
            telemetry::record(Record { took: self.began.elapsed(), ..*record });
        }
    }
}

/// The text of code that is too large to run is not kept: it could crowd others' records out of the log.
fn noted(code: &[u8]) -> Option<Code> {
    Code::of(code, validation::check_code(code).is_ok())
}

/// Arguments are quoted as for a shell, so that the log shows where each ends.
fn noted_command(command: &Command) -> Option<Code> {
    let quoted = || shlex::try_join(command.argv.iter().map(String::as_str)).ok();
    noted(command.shell.clone().or_else(quoted).unwrap_or_else(|| command.text()).as_bytes())
}

fn listed(requirements: &[String]) -> Option<String> {
    (!requirements.is_empty()).then(|| excerpt(&requirements.join(" ")))
}
