//! The code interpreter: cells, and the contexts that they run in.

use std::collections::BTreeMap;
use std::time::SystemTime;

use axum::Json;
use axum::extract::Path;
use axum::response::Response;
use emberd_proto::api::{
    Cell, CellContext, Display, ErrorInfo, Event, Failure, FailureKind, GetSession, UpdateSession,
};
use emberd_proto::link::paths::USER_HOME;
use futures_util::StreamExt;
use futures_util::stream::{iter, try_unfold};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::access::Sandbox;
use super::description::{CONTEXT, labelled};
use super::errors::{self, unsupported};
use super::filesystem::absolute;
use crate::front::http::body::JsonBody;
use crate::front::http::compat::cell::{self, CellOutput, Piece};
use crate::front::http::error::Result;
use crate::front::http::stream::{self, NDJSON};

/// The id of the session's own interpreter.
const DEFAULT: &str = "default";
/// E2B's name for each MIME type. Others go into `extra`.
const FORMATS: [(&str, &str); 12] = [
    ("text/plain", "text"),
    ("text/html", "html"),
    ("text/markdown", "markdown"),
    ("image/svg+xml", "svg"),
    ("image/png", "png"),
    ("image/jpeg", "jpeg"),
    ("application/pdf", "pdf"),
    ("text/latex", "latex"),
    ("application/json", "json"),
    ("application/javascript", "javascript"),
    ("e2b/data", "data"),
    ("e2b/chart", "chart"),
];

#[derive(Deserialize)]
pub(super) struct ExecuteRequest {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
pub(super) struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Line {
    NumberOfExecutions {
        execution_count: u64,
    },
    Stdout {
        text: String,
        timestamp: u128,
    },
    Stderr {
        text: String,
        timestamp: u128,
    },
    Result {
        is_main_result: bool,
        #[serde(flatten)]
        formats: BTreeMap<&'static str, Box<RawValue>>,
        extra: BTreeMap<String, Box<RawValue>>,
    },
    Error {
        name: String,
        value: String,
        traceback: String,
    },
}

pub(super) async fn execute(
    sandbox: Sandbox,
    JsonBody(request): JsonBody<ExecuteRequest>,
) -> Result<Response> {
    check_language(request.language.as_deref())?;
    let home = ("HOME".to_owned(), USER_HOME.to_owned());
    let cell = Cell {
        context: Some(find(&sandbox, request.context_id.as_deref().unwrap_or(DEFAULT)).await?),
        code: request.code,
        env: [home].into_iter().chain(request.env_vars.into_iter().flatten()).collect(),
        extract_data: true,
        ..cell::in_session(&sandbox.requester, &sandbox.id)
    };
    let mut output = CellOutput::new(sandbox.requester.api.start(cell));
    // The status waits for the first piece, so that a refusal has its own.
    let first = output.next().await?;
    let Sandbox { id, requester } = sandbox;
    let (owner, api) = (requester.owner().clone(), requester.api);
    let lines = try_unfold((first, output, api, id), async |(first, mut output, api, id)| {
        let piece = match first {
            Some(piece) => Ok(Some(piece)),
            None => output.next().await,
        };
        let lines = match piece {
            Ok(None) => return Ok(None),
            Ok(Some(piece)) => {
                if piece.is_cancellation() {
                    // Where the sandbox was killed, the client expects the connection to break.
                    api.ask(GetSession { id: id.clone() }).await?;
                }
                Line::of(piece)
            }
            Err(failure) if errors::is_not_running(&failure.clone().into()) => {
                return Err(failure);
            }
            Err(failure) => Some(cell::error_of(failure).into()),
        };
        Ok(Some((lines, (None, output, api, id))))
    });
    let lines = lines.flat_map(|line: Result<Option<Line>, Failure>| iter(line.transpose()));
    let rendered = lines.then(move |line| {
        let owner = owner.clone();
        async move { stream::item(&owner, NDJSON, line?).await }
    });
    Ok(stream::respond(NDJSON, rendered))
}

impl Line {
    fn of(piece: Piece) -> Option<Self> {
        let timestamp = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        Some(match piece {
            Piece::Stdout(text) => Self::Stdout { text, timestamp },
            Piece::Stderr(text) => Self::Stderr { text, timestamp },
            Piece::Other(Event::CellNumber(execution_count)) => {
                Self::NumberOfExecutions { execution_count }
            }
            Piece::Other(Event::Display(display)) if !display.is_update => display.into(),
            Piece::Other(_) => return None,
            Piece::End(cell) => cell::error(*cell)?.into(),
        })
    }
}

impl From<ErrorInfo> for Line {
    fn from(ErrorInfo { name, message, traceback }: ErrorInfo) -> Self {
        Self::Error { name, value: message, traceback: traceback.join("\n") }
    }
}

impl From<Display> for Line {
    fn from(display: Display) -> Self {
        let (mut formats, mut extra) = (BTreeMap::new(), BTreeMap::new());
        for mut form in display.data {
            if form.mime_type == "text/plain" && !form.is_json {
                form.content = unquoted(&form.content).into();
            }
            let (mime_type, content) = cell::as_json(form);
            match FORMATS.iter().find(|(known, _)| *known == mime_type) {
                Some((_, name)) => formats.insert(*name, content),
                None => extra.insert(mime_type, content),
            };
        }
        Self::Result { is_main_result: display.is_result, formats, extra }
    }
}

/// E2B gives the text of a string without its quotes.
fn unquoted(text: &str) -> &str {
    let within = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    within('\'').or_else(|| within('"')).unwrap_or(text)
}

fn check_language(language: Option<&str>) -> Result<()> {
    match language.map(str::to_lowercase).as_deref() {
        None | Some("" | "python" | "python3" | "py") => Ok(()),
        Some("bash") => {
            Err(unsupported("emberd's contexts are Python: use `commands.run` for bash"))
        }
        Some(other) => Err(unsupported(&format!("emberd runs only Python, and not {other:.40}"))),
    }
}

async fn find(Sandbox { id, requester }: &Sandbox, name: &str) -> Result<CellContext> {
    if name == DEFAULT {
        return Ok(CellContext { name: String::new(), cwd: USER_HOME.into() });
    }
    let session = requester.api.ask(GetSession { id: id.clone() }).await?;
    let found = labelled(&session, CONTEXT).find(|(known, _)| *known == name);
    let missing = Failure::new(FailureKind::NotFound, format!("there is no context {name:.80}"));
    let (name, cwd) = found.ok_or(Failure { errno: Some("ESRCH".into()), ..missing })?;
    Ok(CellContext { name: name.into(), cwd: cwd.into() })
}

fn describe((id, cwd): (&str, &str)) -> Value {
    json!({"id": id, "language": "python", "cwd": cwd})
}

async fn set_label(
    Sandbox { id, requester }: &Sandbox,
    context: &str,
    cwd: Option<String>,
) -> Result<()> {
    let labels = vec![(format!("{CONTEXT}{context}"), cwd)];
    requester.api.ask(UpdateSession { id: id.clone(), labels, ..UpdateSession::default() }).await?;
    Ok(())
}

/// Its interpreter starts with its first cell.
pub(super) async fn create_context(
    sandbox: Sandbox,
    JsonBody(new): JsonBody<NewContext>,
) -> Result<Json<Value>> {
    check_language(new.language.as_deref())?;
    let (name, cwd) = (uuid::Uuid::new_v4().to_string(), absolute(&new.cwd.unwrap_or_default()));
    set_label(&sandbox, &name, Some(cwd.clone())).await?;
    Ok(Json(describe((&name, &cwd))))
}

pub(super) async fn list_contexts(Sandbox { id, requester }: Sandbox) -> Result<Json<Value>> {
    let session = requester.api.ask(GetSession { id }).await?;
    Ok(Json(
        [(DEFAULT, USER_HOME)]
            .into_iter()
            .chain(labelled(&session, CONTEXT))
            .map(describe)
            .collect(),
    ))
}

pub(super) async fn restart_context(
    sandbox: Sandbox,
    Path(name): Path<String>,
) -> Result<Json<()>> {
    let context = Some(find(&sandbox, &name).await?);
    Ok(Json(cell::restart(&sandbox.requester, &sandbox.id, context).await?))
}

pub(super) async fn remove_context(sandbox: Sandbox, Path(name): Path<String>) -> Result<Json<()>> {
    let context = Some(find(&sandbox, &name).await?);
    set_label(&sandbox, &name, None).await?;
    Ok(Json(cell::restart(&sandbox.requester, &sandbox.id, context).await?))
}
