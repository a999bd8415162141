//! Commands in a session.

use std::collections::BTreeMap;

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, Method, Uri};
use axum::response::{IntoResponse, Response};
use emberd_proto::api::{
    self as wire, Command, Failure, FollowCommand, ListCommands, ResizeTerminal, RunCommand,
    SignalCommand, StartCommand, TerminalSize, WriteStdin,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::sessions::{Done, Target};
use super::transcript::{self, ExecuteLine};
use super::{Requester, runs};
use crate::front::http::body::JsonBody;
use crate::front::http::error::Result;
use crate::front::http::stream::{self, JSON, NDJSON, SSE};
use crate::front::http::table::{Content, Route};
use crate::front::http::transfer::{BYTES, upload};
use crate::front::json::{self, RunResult};
use crate::types::{input_of, timestamp};

const COMMANDS: &str = "/api/v1/sessions/{session_id}/commands";

/// By their numbers on Linux, from 1.
const SIGNALS: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
    "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG",
    "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];

/// A command. It has either `command` or `argv`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct CommandRequest {
    /// Text for bash, or for sh where there is no bash.
    command: Option<String>,
    argv: Option<Vec<String>>,
    /// Absolute, or relative to `/sandbox`.
    cwd: Option<String>,
    env: Option<BTreeMap<String, String>>,
    /// All of its input. Without it, the stdin of a background command stays open.
    stdin: Option<String>,
    /// In place of `stdin`, for bytes that are not text.
    stdin_base64: Option<String>,
    /// In seconds. Without it a background command has no limit.
    timeout: Option<f64>,
    /// Whether to answer as soon as it has started.
    background: Option<bool>,
    pty: Option<Terminal>,
}

/// Whether it has a terminal, or the size of one.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
enum Terminal {
    Wanted(bool),
    Sized(Size),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Size {
    rows: u16,
    columns: u16,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SignalRequest {
    signal: Signal,
}

/// A number, or a name such as `TERM` or `SIGTERM`.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
enum Signal {
    Number(u8),
    Name(String),
}

#[derive(Serialize, JsonSchema)]
struct CommandInfo {
    command_id: String,
    /// As the sandbox sees it.
    pid: u32,
    command: String,
    started_at: String,
    background: bool,
    pty: bool,
    /// `running`, or the status of its result.
    status: &'static str,
    /// Null while it runs, and where emberd ended it for its time limit.
    exit_code: Option<u8>,
}

#[derive(Serialize, JsonSchema)]
struct CommandList {
    commands: Vec<CommandInfo>,
}

/// The result of a command or, for one in the background, its start.
#[derive(JsonSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it only describes the answers")]
enum CommandAnswer {
    Ended(Box<RunResult>),
    Started(CommandInfo),
}

pub(super) fn routes() -> Vec<Route> {
    let line = json!({"text": "hi\n", "stream": "stdout"});
    let result = runs::example("hi\n", json!({}));
    let streams = |route: Route| {
        route
            .gives(200, Content::of::<ExecuteLine>(NDJSON, line.clone()))
            .gives(200, Content::text(SSE, &format!("data: {line}\n\n")))
    };
    let info = json!({
        "command_id": "cmd-1", "pid": 5, "command": "sleep 60", "started_at": "2026-01-02T03:04:05Z",
        "background": true, "pty": false, "status": "running", "exit_code": null,
    });
    vec![
        streams(Route::new(Method::POST, COMMANDS, "run_command", run))
            .about("Run a command, or start it in the background. `Accept` chooses as for a cell")
            .takes(Content::json::<CommandRequest>(json!({"command": "echo hi"})))
            .gives(200, Content::json::<CommandAnswer>(result.clone()))
            .refuses(&[409, 429]),
        Route::new(Method::GET, COMMANDS, "list_commands", list)
            .about("List the running commands, and the latest background ones that have ended")
            .gives(200, Content::json::<CommandList>(json!({"commands": [info]}))),
        streams(Route::new(
            Method::GET,
            "/api/v1/sessions/{session_id}/commands/{command_id}",
            "follow_command",
            follow,
        ))
        .about("Stream a command's output from its start, and then its result")
        .gives(200, Content::json::<RunResult>(result)),
        Route::new(
            Method::POST,
            "/api/v1/sessions/{session_id}/commands/{command_id}/stdin",
            "write_stdin",
            stdin,
        )
        .about("Write to a command's stdin. With `?close=true`, then close it")
        .may_take(Content::text(BYTES, "yes\n"))
        .gives(200, Done::example("the input was written"))
        .refuses(&[409]),
        Route::new(
            Method::POST,
            "/api/v1/sessions/{session_id}/commands/{command_id}/signal",
            "signal_command",
            signal,
        )
        .about("Signal a command's process group. `KILL` ends all its descendants")
        .takes(Content::json::<SignalRequest>(json!({"signal": "TERM"})))
        .gives(200, Done::example("the signal was sent"))
        .refuses(&[409]),
        Route::new(
            Method::POST,
            "/api/v1/sessions/{session_id}/commands/{command_id}/resize",
            "resize_terminal",
            resize,
        )
        .about("Set the size of a command's terminal")
        .takes(Content::json::<Size>(json!({"rows": 40, "columns": 120})))
        .gives(200, Done::example("the terminal was resized"))
        .refuses(&[409]),
    ]
}

async fn run(
    requester: Requester,
    Target { id, .. }: Target,
    headers: HeaderMap,
    JsonBody(request): JsonBody<CommandRequest>,
) -> Result<Response> {
    let stdin = match (request.stdin, request.stdin_base64) {
        (Some(_), Some(_)) => {
            return Err(Failure::invalid("give `stdin` or `stdin_base64`, not both").into());
        }
        (_, Some(base64)) => Some(json::decode_base64("`stdin_base64`", base64)?),
        (text, None) => text.map(String::into_bytes),
    };
    if request.command.is_some() == request.argv.is_some() {
        return Err(Failure::invalid("give either `command` or `argv`").into());
    }
    let command = Command {
        shell: request.command,
        argv: request.argv.unwrap_or_default(),
        cwd: request.cwd,
        env: request.env.into_iter().flatten().collect(),
        timeout: request.timeout.map(|value| json::seconds("timeout", value)).transpose()?,
        terminal: match request.pty {
            Some(Terminal::Sized(size)) => Some(size.into()),
            Some(Terminal::Wanted(true)) => Some(TerminalSize::default()),
            Some(Terminal::Wanted(false)) | None => None,
        },
        ..Command::default()
    };
    if request.background == Some(true) {
        let started = requester.api.ask(StartCommand { id, command, stdin }).await?;
        return Ok(Json(CommandInfo::from(started)).into_response());
    }
    let run = RunCommand { id, command, ..RunCommand::default() };
    let call = requester.api.start_with(run, input_of(stdin.into_iter().map(Into::into).collect()));
    transcript::answer(requester.owner(), &headers, call).await
}

async fn list(requester: Requester, Target { id, .. }: Target) -> Result<Response> {
    let listed = requester.api.ask(ListCommands { id }).await?;
    let commands = listed.commands.into_iter().map(CommandInfo::from).collect();
    stream::json(requester.owner(), CommandList { commands }).await
}

async fn follow(
    requester: Requester,
    Target { id, command_id, .. }: Target,
    headers: HeaderMap,
) -> Result<Response> {
    // A limit on output would hold back the latest lines until the command ends.
    let uncapped_output = stream::accepted(&headers, &[NDJSON, SSE, JSON]) != Some(JSON);
    let follow = FollowCommand { id, command_id, only_new: false, uncapped_output };
    transcript::answer(requester.owner(), &headers, requester.api.start(follow)).await
}

async fn stdin(
    requester: Requester,
    Target { id, command_id, .. }: Target,
    uri: Uri,
    body: Body,
) -> Result<Json<Done>> {
    let close = match uri.query().unwrap_or_default() {
        "" | "close=false" | "close=0" => false,
        "close" | "close=true" | "close=True" | "close=1" => true,
        _ => return Err(Failure::invalid("the only parameter is `close=true`").into()),
    };
    upload(&requester, WriteStdin { id, command_id, close }, body).await?;
    Ok(Json(Done { message: "the input was written".into() }))
}

async fn signal(
    requester: Requester,
    Target { id, command_id, .. }: Target,
    JsonBody(request): JsonBody<SignalRequest>,
) -> Result<Json<Done>> {
    let signal = match request.signal {
        Signal::Number(number) => number,
        Signal::Name(given) => {
            let name = given.to_uppercase();
            let found = (1..).zip(SIGNALS).find(|(_, it)| *it == name.trim_start_matches("SIG"));
            let number = found.map(|(number, _)| number).or(given.parse().ok());
            number.ok_or_else(|| Failure::invalid(format!("there is no signal {given:.40?}")))?
        }
    };
    requester.api.ask(SignalCommand { id, command_id, signal }).await?;
    Ok(Json(Done { message: "the signal was sent".into() }))
}

async fn resize(
    requester: Requester,
    Target { id, command_id, .. }: Target,
    JsonBody(size): JsonBody<Size>,
) -> Result<Json<Done>> {
    requester.api.ask(ResizeTerminal { id, command_id, size: size.into() }).await?;
    Ok(Json(Done { message: "the terminal was resized".into() }))
}

impl From<Size> for TerminalSize {
    fn from(Size { rows, columns }: Size) -> Self {
        Self { rows, columns }
    }
}

impl From<wire::CommandInfo> for CommandInfo {
    fn from(info: wire::CommandInfo) -> Self {
        Self {
            command_id: info.command_id,
            pid: info.pid,
            command: info.command,
            started_at: timestamp(info.started_at),
            background: info.is_background,
            pty: info.has_terminal,
            status: info.outcome.as_ref().map_or("running", |outcome| outcome.status.name()),
            exit_code: info.outcome.as_ref().and_then(json::exit_code),
        }
    }
}
