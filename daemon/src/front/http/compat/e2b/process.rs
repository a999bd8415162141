//! envd's processes and terminals. Each is a background command, which its stream follows.

use std::collections::BTreeMap;
use std::io;

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use emberd_proto::api::{
    Command, CommandInfo, Event, Exit, Failure, FailureKind, FollowCommand, ListCommands, Outcome,
    ResizeTerminal, SignalCommand, StartCommand, Status, Step, TerminalSize, WriteStdin,
};
use emberd_proto::link::paths::USER_HOME;
use futures_util::StreamExt;
use futures_util::stream::{iter, try_unfold};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::codec::FramedRead;
use tokio_util::io::StreamReader;

use super::access::Sandbox;
use super::connect::{self, Enveloped};
use super::filesystem::absolute;
use crate::front::http::body::{Incoming, JsonBody};
use crate::front::http::error::Result;
use crate::front::{json, request_memory};
use crate::types::input_of;

const BASH: &str = "/bin/bash";
/// For one message of a stream of input.
const MAX_INPUT: usize = 8 << 20;

#[derive(Deserialize)]
pub(super) struct StartRequest {
    process: Config,
    pty: Option<Terminal>,
    /// Whether stdin stays open. Old clients leave it out, and mean yes.
    stdin: Option<bool>,
}

#[derive(Deserialize)]
struct Config {
    cmd: String,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Deserialize)]
struct Terminal {
    size: Size,
}

#[derive(Deserialize)]
struct Size {
    #[serde(default)]
    cols: u16,
    #[serde(default)]
    rows: u16,
}

/// Any request about one process.
#[derive(Deserialize)]
pub(super) struct ProcessRequest {
    process: Selector,
    pty: Option<Terminal>,
    input: Option<Input>,
    signal: Option<Signal>,
}

#[derive(Deserialize)]
struct Selector {
    pid: u32,
}

#[derive(Deserialize)]
struct Input {
    /// In base64.
    #[serde(default, alias = "pty")]
    stdin: String,
}

#[derive(Clone, Copy, Deserialize)]
enum Signal {
    #[serde(rename = "SIGNAL_SIGKILL")]
    Kill = 9,
    #[serde(rename = "SIGNAL_SIGTERM")]
    Terminate = 15,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum InputMessage {
    Start { process: Selector },
    Data { input: Input },
    KeepAlive {},
}

pub(super) async fn start(
    sandbox: Sandbox,
    headers: HeaderMap,
    Enveloped(StartRequest { process, pty, stdin }): Enveloped<StartRequest>,
) -> Result<Response> {
    let stdin = (stdin == Some(false) && pty.is_none()).then(Vec::new);
    let command = Command {
        timeout: connect::deadline(&headers),
        terminal: pty.map(Into::into),
        install_when_followed: true,
        ..process.into()
    };
    let started =
        sandbox.requester.api.ask(StartCommand { id: sandbox.id.clone(), command, stdin }).await?;
    follow(sandbox, started, false).await
}

pub(super) async fn connect(
    sandbox: Sandbox,
    Enveloped(request): Enveloped<ProcessRequest>,
) -> Result<Response> {
    let pid = request.process.pid;
    let found = running(&sandbox).await?.into_iter().find(|command| command.pid == pid);
    let missing = Failure::new(FailureKind::NotFound, format!("no process has the pid {pid}"));
    follow(sandbox, found.ok_or(Failure { errno: Some("ESRCH".into()), ..missing })?, true).await
}

async fn follow(
    Sandbox { id, requester }: Sandbox,
    command: CommandInfo,
    only_new: bool,
) -> Result<Response> {
    let CommandInfo { command_id, pid, has_terminal, .. } = command;
    let mut call =
        requester.api.start(FollowCommand { id, command_id, only_new, uncapped_output: true });
    // Only once it is attached may the client learn the pid, and so cause more output.
    let Step::Event(Event::Attached) = call.next().await? else {
        return Err(Failure::unavailable("the daemon is stopping").into());
    };
    let events = try_unfold(Some(call), move |call| async move {
        let Some(mut call) = call else { return Ok(None) };
        loop {
            let (stream, bytes) = match call.next().await? {
                Step::Event(Event::Stdout(bytes)) if has_terminal => ("pty", bytes),
                Step::Event(Event::Stdout(bytes)) => ("stdout", bytes),
                Step::Event(Event::Stderr(bytes)) => ("stderr", bytes),
                Step::Event(_) => continue,
                Step::Done(outcome) => return Ok(Some((json!({"end": ending(&outcome)?}), None))),
            };
            return Ok(Some((
                json!({"data": {stream: BASE64_STANDARD.encode(bytes)}}),
                Some(call),
            )));
        }
    });
    let events = iter([Ok(json!({"start": {"pid": pid}}))]).chain(events);
    let messages = events.map(|event: Result<Value>| event.map(|event| json!({"event": event})));
    Ok(connect::respond(messages, &json!({"event": {"keepalive": {}}})))
}

fn ending(outcome: &Outcome) -> Result<Value> {
    match (outcome.status, outcome.exit) {
        (Status::Timeout, _) => Err(connect::deadline_exceeded()),
        (Status::Cancelled, _) => Err(Failure::unavailable("the daemon is stopping").into()),
        _ if outcome.truncated => Err(Failure::internal("the start of the output was lost").into()),
        (_, Some(Exit::Code(code))) => {
            let status = format!("exit status {code}");
            let error = (code != 0).then_some(&status);
            Ok(json!({"exitCode": code, "exited": true, "status": status, "error": error}))
        }
        _ => {
            let why = outcome.error.as_ref().map_or("killed", |error| &error.message);
            Ok(json!({"exitCode": -1, "exited": false, "status": why, "error": why}))
        }
    }
}

async fn running(Sandbox { id, requester }: &Sandbox) -> Result<Vec<CommandInfo>> {
    let mut commands = requester.api.ask(ListCommands { id: id.clone() }).await?.commands;
    commands.retain(|command| command.outcome.is_none());
    Ok(commands)
}

pub(super) async fn list(sandbox: Sandbox) -> Result<Json<Value>> {
    let describe = |CommandInfo { pid, command, has_terminal, .. }| {
        let args = if has_terminal { json!(["-i", "-l"]) } else { json!(["-l", "-c", command]) };
        json!({"pid": pid, "config": {"cmd": BASH, "args": args}})
    };
    Ok(Json(
        json!({"processes": running(&sandbox).await?.into_iter().map(describe).collect::<Value>()}),
    ))
}

pub(super) async fn update(
    Sandbox { id, requester }: Sandbox,
    JsonBody(ProcessRequest { process, pty, .. }): JsonBody<ProcessRequest>,
) -> Result<Json<Value>> {
    if let Some(size) = pty.map(Into::into) {
        requester.api.ask(ResizeTerminal { id, command_id: process.pid.to_string(), size }).await?;
    }
    Ok(Json(json!({})))
}

pub(super) async fn send_signal(
    Sandbox { id, requester }: Sandbox,
    JsonBody(ProcessRequest { process, signal, .. }): JsonBody<ProcessRequest>,
) -> Result<Json<Value>> {
    let signal = signal.ok_or_else(|| Failure::invalid("`signal` is missing"))? as u8;
    requester.api.ask(SignalCommand { id, command_id: process.pid.to_string(), signal }).await?;
    Ok(Json(json!({})))
}

pub(super) async fn send_input(
    sandbox: Sandbox,
    JsonBody(ProcessRequest { process, input, .. }): JsonBody<ProcessRequest>,
) -> Result<Json<Value>> {
    write(&sandbox, &process, input.map(|it| it.stdin).unwrap_or_default()).await?;
    Ok(Json(json!({})))
}

pub(super) async fn close_stdin(
    Sandbox { id, requester }: Sandbox,
    JsonBody(ProcessRequest { process, .. }): JsonBody<ProcessRequest>,
) -> Result<Json<Value>> {
    requester.api.ask(WriteStdin { id, command_id: process.pid.to_string(), close: true }).await?;
    Ok(Json(json!({})))
}

pub(super) async fn stream_input(sandbox: Sandbox, body: Body) -> Result<Response> {
    let _memory = request_memory::reserve(sandbox.requester.owner(), 2 * MAX_INPUT as u64).await?;
    let chunks = try_unfold(Incoming::new(body), async |mut incoming| {
        let chunk = incoming.next().await.map_err(|error| io::Error::other(error.body.text()))?;
        io::Result::Ok(chunk.map(|chunk| (chunk, incoming)))
    });
    let mut messages =
        FramedRead::new(StreamReader::new(chunks.boxed()), connect::codec(MAX_INPUT));
    let mut target = None;
    while let Some(message) = messages.next().await {
        let message =
            message.map_err(|error| Failure::invalid(format!("the input is broken: {error}")))?;
        match (json::parse(&message)?, &target) {
            (InputMessage::Start { process }, _) => target = Some(process),
            (InputMessage::Data { input }, Some(process)) => {
                write(&sandbox, process, input.stdin).await?;
            }
            (InputMessage::Data { .. }, None) => {
                return Err(Failure::invalid("the input names no process").into());
            }
            (InputMessage::KeepAlive {}, _) => {}
        }
    }
    let answer = [connect::envelope(&json!({})), connect::end(None)].concat();
    Ok(([(header::CONTENT_TYPE, connect::STREAM)], answer).into_response())
}

async fn write(sandbox: &Sandbox, process: &Selector, base64: String) -> Result<()> {
    let input = input_of(vec![json::decode_base64("the input", base64)?.into()]);
    let write =
        WriteStdin { id: sandbox.id.clone(), command_id: process.pid.to_string(), close: false };
    sandbox.requester.api.start_with(write, input).reply().await?;
    Ok(())
}

impl From<Config> for Command {
    /// Clients ask for a login shell, which is left out: `/etc/profile` would replace the `PATH`
    /// that has the sandbox's Python and packages.
    fn from(Config { cmd, mut args, envs, cwd }: Config) -> Self {
        let words: Vec<_> = args.iter().map(String::as_str).collect();
        let command = match (&*cmd, &words[..]) {
            (BASH, ["-l", "-c", _]) => Self::shell(args.swap_remove(2)),
            (BASH, ["-i", "-l"]) => Self::argv([BASH, "-i"]),
            _ => Self::argv([cmd].into_iter().chain(args)),
        };
        let env = [("HOME".into(), USER_HOME.into())].into_iter().chain(envs).collect();
        Self { cwd: Some(absolute(&cwd.unwrap_or_default())), env, ..command }
    }
}

impl From<Terminal> for TerminalSize {
    fn from(Terminal { size }: Terminal) -> Self {
        Self { rows: size.rows, columns: size.cols }
    }
}
