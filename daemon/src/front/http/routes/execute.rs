//! A cell, with its output as it comes.

use axum::http::{HeaderMap, Method};
use axum::response::Response;
use emberd_proto::api::{Cell, SessionOptions, Suspendable};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::tool_calls::{self, ResultOrCalls};
use super::transcript::{self, ExecuteLine};
use super::{Requester, runs};
use crate::front::http::body::JsonBody;
use crate::front::http::error::Result;
use crate::front::http::stream::{self, JSON, NDJSON, SSE};
use crate::front::http::table::{Content, Route};
use crate::front::json;

/// Code to run as a notebook's cell.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ExecuteRequest {
    code: String,
    /// An unknown id makes a session of that name. Without one the sandbox is thrown away.
    session_id: Option<String>,
    /// In seconds.
    timeout: Option<f64>,
    /// For a session that this call makes.
    profile: Option<String>,
    tools: Option<Vec<json::Tool>>,
    /// The seconds that one call of a tool may wait for its answer; 300 by default.
    tool_timeout: Option<f64>,
    /// What `input()` reads.
    stdin: Option<String>,
    /// Whether what the cell displays comes only in `outputs`, and not also in `stdout` or `images`.
    outputs_only: Option<bool>,
}

pub(super) fn routes() -> Vec<Route> {
    let request = json!({"code": "x = 21\nprint(x * 2)", "session_id": "notebook"});
    let line = json!({"text": "42\n", "stream": "stdout"});
    let result = runs::example("42\n", json!({"state": "kept", "session_created": true}));
    vec![
        Route::new(Method::POST, "/api/v1/execute", "execute", execute)
            .about("Run a cell. `Accept` chooses between lines, events and the result alone")
            .takes(Content::json::<ExecuteRequest>(request))
            .gives(200, Content::of::<ExecuteLine>(NDJSON, line.clone()))
            .gives(200, Content::text(SSE, &format!("data: {line}\n\n")))
            .gives(200, Content::json::<ResultOrCalls>(result))
            .refuses(&[404, 409, 410, 422, 429]),
    ]
}

async fn execute(
    requester: Requester,
    headers: HeaderMap,
    JsonBody(request): JsonBody<ExecuteRequest>,
) -> Result<Response> {
    let cell = Cell {
        tools: request.tools.into_iter().flatten().map(Into::into).collect(),
        tool_timeout: request
            .tool_timeout
            .map(|it| json::seconds("tool_timeout", it))
            .transpose()?,
        session: request.session_id,
        create: Some(SessionOptions { profile: request.profile, ..SessionOptions::default() }),
        code: request.code,
        stdin: request.stdin.unwrap_or_default().into(),
        outputs_only: request.outputs_only.unwrap_or_default(),
        timeout: request.timeout.map(|value| json::seconds("timeout", value)).transpose()?,
        ..Cell::default()
    };
    let owner = requester.owner();
    if !cell.tools.is_empty() && stream::accepted(&headers, &[NDJSON, SSE, JSON]) == Some(JSON) {
        let request = Suspendable { cell: Some(cell), run: None };
        return tool_calls::respond(owner, requester.api.start(request)).await;
    }
    transcript::answer(owner, &headers, requester.api.start(cell)).await
}
