//! A cell as a notebook's client wants it: text, displays, and at most one error.

use std::collections::VecDeque;

use emberd_proto::api::{
    Cell, CellContext, CellOutcome, ErrorInfo, Event, Failure, FailureKind, Limit, Representation,
    State, Status, Step,
};
use serde_json::value::{RawValue, to_raw_value};

use crate::front::http::requester::Requester;
use crate::front::json::{ErrorBody, Utf8};
use crate::service::Call;

pub(super) enum Piece {
    Stdout(String),
    Stderr(String),
    Other(Event),
    /// The last.
    End(Box<CellOutcome>),
}

/// A running cell. Dropping it interrupts the cell.
pub(super) struct CellOutput {
    /// `None` once it has ended.
    call: Option<Call<CellOutcome>>,
    stdout: Utf8,
    stderr: Utf8,
    ready: VecDeque<Piece>,
}

/// These clients keep the time themselves, so the cell has the longest limit that it may.
pub(super) fn in_session(requester: &Requester, id: &str) -> Cell {
    let timeout = Some(requester.service.settings().max_timeout);
    Cell { session: Some(id.into()), timeout, outputs_only: true, ..Cell::default() }
}

pub(super) async fn restart(
    requester: &Requester,
    id: &str,
    context: Option<CellContext>,
) -> Result<(), Failure> {
    // Its folder may be gone, or may never have existed.
    let context = context.map(|context| CellContext { cwd: String::new(), ..context });
    let cell = Cell { code: "%restart".into(), context, ..in_session(requester, id) };
    let ended = requester.api.ask(cell).await?;
    if ended.outcome.status == Status::Ok || ended.state != State::Kept {
        return Ok(());
    }
    let why = error(ended).map(|it| format!("{}: {}", it.name, it.message)).unwrap_or_default();
    Err(Failure::new(FailureKind::Conflict, format!("cannot restart the interpreter: {why}")))
}

impl CellOutput {
    pub(super) fn new(call: Call<CellOutcome>) -> Self {
        Self {
            call: Some(call),
            stdout: Utf8::default(),
            stderr: Utf8::default(),
            ready: VecDeque::new(),
        }
    }

    /// `None` after the end, and after a failure. Safe to cancel.
    pub(super) async fn next(&mut self) -> Result<Option<Piece>, Failure> {
        while self.ready.is_empty()
            && let Some(call) = &mut self.call
        {
            match call.next().await.inspect_err(|_| self.call = None)? {
                Step::Event(Event::Stdout(bytes)) => {
                    self.ready.push_back(Piece::Stdout(self.stdout.decode(&bytes)));
                }
                Step::Event(Event::Stderr(bytes)) => {
                    self.ready.push_back(Piece::Stderr(self.stderr.decode(&bytes)));
                }
                Step::Event(event) => self.ready.push_back(Piece::Other(event)),
                Step::Done(cell) => self.end(cell),
            }
            self.ready.retain(
                |it| !matches!(it, Piece::Stdout(text) | Piece::Stderr(text) if text.is_empty()),
            );
        }
        Ok(self.ready.pop_front())
    }

    fn end(&mut self, cell: CellOutcome) {
        self.call = None;
        self.ready
            .extend([Piece::Stdout(self.stdout.finish()), Piece::Stderr(self.stderr.finish())]);
        // These clients have no field for it.
        let cuts = cell
            .outcome
            .limits_hit
            .iter()
            .filter(|hit| matches!(hit.limit, Limit::Output | Limit::Images));
        let notes =
            cuts.map(|hit| Piece::Stderr(format!("emberd: {hit}, so some output is left out\n")));
        self.ready.extend(notes);
        self.ready.push_back(Piece::End(cell.into()));
    }
}

impl Piece {
    pub(super) fn is_cancellation(&self) -> bool {
        matches!(self, Self::End(cell) if cell.outcome.status == Status::Cancelled)
    }
}

/// What went wrong, if anything did. Its traceback is never empty, since some clients show only that.
pub(super) fn error(CellOutcome { outcome, state, .. }: CellOutcome) -> Option<ErrorInfo> {
    let mut error = match (outcome.status, outcome.error) {
        (Status::Ok, _) => return None,
        (_, Some(error)) => error,
        (Status::Cancelled, None) => ErrorInfo::new("KeyboardInterrupt", ""),
        (status, None) => ErrorInfo::new("Error", status.name()),
    };
    if state == State::Lost {
        error.message.push_str("; the interpreter was restarted, and its variables are gone");
    }
    if error.traceback.is_empty() || !matches!(outcome.status, Status::Error | Status::Cancelled) {
        error.traceback.push(format!("{}: {}", error.name, error.message));
    }
    Some(error)
}

/// For a failure that comes when the answer has begun.
pub(super) fn error_of(failure: Failure) -> ErrorInfo {
    let message = ErrorBody::from(failure).text();
    ErrorInfo {
        traceback: vec![format!("SandboxError: {message}")],
        name: "SandboxError".into(),
        message,
    }
}

/// JSON is copied and not parsed into values, which could take thirty times its size.
pub(super) fn as_json(
    Representation { mime_type, content, is_json }: Representation,
) -> (String, Box<RawValue>) {
    let json = if is_json { RawValue::from_string(content) } else { to_raw_value(&content) };
    (mime_type, json.unwrap_or_default())
}
