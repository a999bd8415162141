//! Sees to it that every request leaves one record, however it ends.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use emberd_proto::session::{SessionReply, SessionRequest};
use emberd_proto::{Failure, FailureKind, Outcome, RunRequest};

use super::admission::Lane;
use super::{Caller, activity, job};
use crate::pool::Owner;
use crate::telemetry::{self, Code, Ending, Front, Incidents, Peer, Record, TraceParent, excerpt};

/// What a front knows of an HTTP request, or of a connection that speaks in frames.
#[derive(Debug)]
pub struct Arrival {
    pub front: Front,
    pub peer: Option<Peer>,
    trace: Option<TraceParent>,
    /// An HTTP request has an id before the service sees it.
    id: Option<String>,
    caller: OnceLock<Arc<str>>,
    has_record: AtomicBool,
}

/// A request in progress. Its record is sent when this is dropped.
pub(super) struct Attempt {
    record: Option<Box<Record>>,
    began: Instant,
}

fn new_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

impl Arrival {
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
            let mut attempt = Attempt::new(self, "request", false);
            attempt.record().subject = Some(excerpt(subject));
            attempt.record().ending = ending;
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

impl Attempt {
    /// The first attempt of an HTTP request has that request's id, unless it is one of a batch.
    fn new(arrival: &Arrival, operation: &'static str, is_in_batch: bool) -> Self {
        let is_part = arrival.has_record.swap(true, Relaxed) || is_in_batch;
        let (id, parent_id) = match arrival.id.clone() {
            Some(id) if !is_part => (id, None),
            parent_id => (new_id(), parent_id),
        };
        let record = Record {
            id,
            parent_id,
            trace: arrival.trace,
            began: SystemTime::now(),
            took: Duration::ZERO,
            front: arrival.front,
            peer: arrival.peer,
            caller: arrival.caller.get().cloned(),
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

    pub(super) fn begin(caller: &Caller, operation: &'static str) -> Self {
        Self::new(&caller.arrival, operation, caller.lane == Lane::Batch)
    }

    pub(super) fn of_run(caller: &Caller, request: &RunRequest) -> Self {
        let mut attempt = Self::begin(caller, "run");
        attempt.record().code = noted(&request.code);
        attempt.record().subject = listed(&request.requirements);
        attempt
    }

    pub(super) fn of_session(caller: &Caller, request: &SessionRequest) -> Self {
        use SessionRequest as Request;
        let named = |path: &[u8]| Some(excerpt(&String::from_utf8_lossy(path)));
        let (operation, session, subject) = match request {
            Request::Create { id, .. } => ("create_session", id.as_ref(), None),
            Request::Execute(cell) => ("cell", cell.session.as_ref(), None),
            Request::List { .. } => ("list_sessions", None, None),
            Request::Get { id } => ("get_session", Some(id), None),
            Request::Remove { id, .. } => ("remove_session", Some(id), None),
            Request::Interrupt { id } => ("interrupt", Some(id), None),
            Request::Undo { id } => ("undo", Some(id), None),
            Request::Install { id, packages, .. } => ("install", Some(id), listed(packages)),
            Request::WriteFile { id, path, .. } => ("write_file", Some(id), named(path)),
            Request::ReadFile { id, path } => ("read_file", Some(id), named(path)),
            Request::DeleteFile { id, path } => ("delete_file", Some(id), named(path)),
            Request::ListFiles { id, folder } => {
                ("list_files", Some(id), folder.as_deref().and_then(named))
            }
            Request::Describe { .. } => ("describe_profile", None, None),
        };
        let mut attempt = Self::begin(caller, operation);
        let record = attempt.record();
        (record.session, record.subject) = (session.map(|id| excerpt(id)), subject);
        if let Request::Execute(cell) = request {
            record.code = noted(cell.code.as_bytes());
        }
        attempt
    }

    pub(super) fn set_profile(&mut self, name: &str) {
        self.record().profile = Some(name.into());
    }

    pub(super) fn claim(&mut self, incidents: &Incidents) {
        let record = self.record();
        record.incidents.extend(incidents.claim(record.caller.clone()));
    }

    pub(super) fn end_run(mut self, answer: Result<Outcome, Failure>) -> Result<Outcome, Failure> {
        let outcome = answer.map_err(|failure| self.failed(failure))?;
        Ok(self.ran(outcome))
    }

    pub(super) fn end_session(
        mut self,
        answer: Result<SessionReply, Failure>,
    ) -> Result<SessionReply, Failure> {
        let mut reply = answer.map_err(|failure| self.failed(failure))?;
        self.record().ending = Ending::Done;
        if let SessionReply::Session(session) = &reply {
            self.record().session = Some(session.id.clone());
            self.record().profile = Some(session.profile.clone());
        } else if let SessionReply::Cell(mut cell) = reply {
            // An undo is answered as a cell is, but runs no code.
            if self.record().operation == "cell" {
                cell.outcome = self.ran(cell.outcome);
            }
            cell.outcome.request_id.clone_from(&self.record().id);
            reply = SessionReply::Cell(cell);
        }
        Ok(reply)
    }

    pub(super) fn failed(&mut self, failure: Failure) -> Failure {
        if failure == activity::cancelled() {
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

    fn ran(&mut self, outcome: Outcome) -> Outcome {
        let Outcome { status, usage, .. } = outcome;
        let mut limits_hit = Vec::new();
        for hit in &outcome.limits_hit {
            if !limits_hit.contains(&hit.limit) {
                limits_hit.push(hit.limit);
            }
        }
        let record = self.record();
        record.ending = Ending::Ran { status, exit_code: outcome.exit_code(), usage, limits_hit };
        tracing::debug!(request_id = record.id, status = status.name(), ?usage, "a run finished");
        Outcome { request_id: record.id.clone(), ..outcome }
    }

    fn record(&mut self) -> &mut Record {
        self.record.as_mut().expect("only dropping takes it")
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        if let Some(record) = self.record.take().filter(|record| record.front != Front::Probe) {
            telemetry::record(Record { took: self.began.elapsed(), ..*record });
        }
    }
}

/// Code that is too large to run could crowd others' records out of the log.
fn noted(code: &[u8]) -> Option<Code> {
    Code::of(code, job::check_code(code).is_ok())
}

fn listed(requirements: &[String]) -> Option<String> {
    (!requirements.is_empty()).then(|| excerpt(&requirements.join(" ")))
}

impl Owner {
    /// What records call it.
    pub(super) fn name(&self) -> Arc<str> {
        if self.0.is_empty() { "local".into() } else { self.0.clone() }
    }
}
