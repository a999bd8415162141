//! Making, listing and ending sessions, and installing packages in them.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::FromRequestParts;
use axum::http::Method;
use axum::http::request::Parts;
use axum::response::Response;
use emberd_proto::api::{
    CreateSession, GetSession, Install, Interrupt, ListSessions, RemoveSession, SessionOptions,
    Undo,
};
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Requester, runs};
use crate::front::http::body::JsonBody;
use crate::front::http::error::{ApiError, Result};
use crate::front::http::stream;
use crate::front::http::table::{Content, Route};
use crate::front::json::{self, RunResult, Session, SessionList};

const SESSIONS: &str = "/api/v1/sessions";
const SESSION: &str = "/api/v1/sessions/{session_id}";

/// What a route that begins `/api/v1/sessions/ID` names.
pub(super) struct Target {
    pub(super) id: String,
    /// What follows `/files/`, `/archive/` or `/snapshots/`. A file's name need not be UTF-8.
    pub(super) path: Vec<u8>,
    pub(super) command_id: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewSession {
    /// Without one, the daemon makes one up.
    session_id: Option<String>,
    profile: Option<String>,
    /// The seconds that it stays without work.
    idle_timeout: Option<f64>,
    #[serde(default, deserialize_with = "json::whole")]
    memory_mb: Option<u64>,
    /// Whether a cell that kills the interpreter is rolled back, and the last cell can be undone.
    checkpoint: Option<bool>,
    /// Variables for its cells and commands.
    env: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Packages {
    /// Each as a line of `requirements.txt` would have it.
    packages: Vec<String>,
    /// In seconds.
    timeout: Option<f64>,
}

/// What was done.
#[derive(Serialize, JsonSchema)]
pub(super) struct Done {
    pub(super) message: String,
}

pub(super) fn routes() -> Vec<Route> {
    let session = json!({
        "session_id": "notebook", "profile": "data", "created_at": "2026-01-02T03:04:05Z",
        "last_activity": "2026-01-02T03:04:05Z", "is_busy": false, "is_paused": false,
        "execution_count": 0, "idle_timeout": 600.0, "memory_mb": 512, "cpu_ms": 0,
    });
    let sessions = json!({"sessions": {"notebook": session}, "total": 1});
    let undone = runs::example("", json!({"state": "rolled_back", "session_created": false}));
    vec![
        Route::new(Method::POST, SESSIONS, "create_session", create)
            .about("Make a session")
            .may_take(Content::json::<NewSession>(
                json!({"session_id": "notebook", "idle_timeout": 600}),
            ))
            .gives(200, Content::json::<Session>(session.clone()))
            .refuses(&[409, 422, 429]),
        Route::new(Method::GET, SESSIONS, "list_sessions", list)
            .about("List this key's sessions")
            .gives(200, Content::json::<SessionList>(sessions)),
        Route::new(Method::GET, SESSION, "get_session", get)
            .about("Describe a session")
            .gives(200, Content::json::<Session>(session)),
        Route::new(Method::DELETE, SESSION, "delete_session", remove)
            .about("End a session, and any cell that it is running")
            .gives(200, Done::example("the session has ended")),
        Route::new(Method::POST, "/api/v1/sessions/{session_id}/interrupt", "interrupt", interrupt)
            .about("End the running cell, if there is one, as `cancelled`")
            .gives(200, Done::example("the session was interrupted")),
        Route::new(Method::POST, "/api/v1/sessions/{session_id}/undo", "undo", undo)
            .about("Put the variables back to before the last cell. `files` stay as it left them")
            .gives(200, Content::json::<RunResult>(undone))
            .refuses(&[409]),
        Route::new(Method::POST, "/api/v1/sessions/{session_id}/packages", "install", install)
            .about("Install packages in a session")
            .takes(Content::json::<Packages>(json!({"packages": ["humanize"]})))
            .gives(200, Done::example("installed humanize"))
            .refuses(&[409, 422, 429]),
    ]
}

async fn create(
    requester: Requester,
    JsonBody(new): JsonBody<NewSession>,
) -> Result<Json<Session>> {
    let options = SessionOptions {
        profile: new.profile,
        idle_timeout: new.idle_timeout.map(|it| json::seconds("idle_timeout", it)).transpose()?,
        memory_bytes: new.memory_mb.map(json::memory_bytes).transpose()?,
        env: new.env.into_iter().flatten().collect(),
        checkpoint: new.checkpoint.unwrap_or(false),
        ..SessionOptions::default()
    };
    Ok(Json(requester.api.ask(CreateSession { id: new.session_id, options }).await?.into()))
}

async fn get(requester: Requester, Target { id, .. }: Target) -> Result<Json<Session>> {
    Ok(Json(requester.api.ask(GetSession { id }).await?.into()))
}

async fn list(requester: Requester) -> Result<Response> {
    let list = requester.api.ask(ListSessions::default()).await?;
    stream::json(requester.owner(), SessionList::from(list.sessions)).await
}

async fn remove(requester: Requester, Target { id, .. }: Target) -> Result<Json<Done>> {
    requester.api.ask(RemoveSession { id, force: true }).await?;
    Ok(Json(Done { message: "the session has ended".into() }))
}

async fn interrupt(requester: Requester, Target { id, .. }: Target) -> Result<Json<Done>> {
    requester.api.ask(Interrupt { id }).await?;
    Ok(Json(Done { message: "the session was interrupted".into() }))
}

async fn undo(requester: Requester, Target { id, .. }: Target) -> Result<Response> {
    let (cell, output) = requester.api.start(Undo { id }).capture(requester.owner()).await?;
    stream::json(requester.owner(), RunResult::of_cell(cell, output)).await
}

async fn install(
    requester: Requester,
    Target { id, .. }: Target,
    JsonBody(Packages { packages, timeout }): JsonBody<Packages>,
) -> Result<Json<Done>> {
    let timeout = timeout.map(|value| json::seconds("timeout", value)).transpose()?;
    let installed = requester.api.ask(Install { id, packages, timeout }).await?;
    Ok(Json(Done { message: installed.message }))
}

impl<S: Sync> FromRequestParts<S> for Target {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let rest = parts.uri.path().get(SESSIONS.len() + 1..).unwrap_or_default();
        let (id, rest) = rest.split_once('/').unwrap_or((rest, ""));
        let rest = rest.split_once('/').map_or("", |(_, rest)| rest);
        let command_id = rest.split('/').next().unwrap_or_default();
        Ok(Self {
            command_id: percent_decode_str(command_id).decode_utf8_lossy().into_owned(),
            id: percent_decode_str(id).decode_utf8_lossy().into_owned(),
            path: percent_decode_str(rest).collect(),
        })
    }
}

impl Done {
    pub(super) fn example(message: &str) -> Content {
        Content::json::<Self>(json!({"message": message}))
    }
}
