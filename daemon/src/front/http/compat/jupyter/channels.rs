//! A kernel's WebSocket. Its requests are served in order, and each is answered on this socket alone.

use std::sync::{Arc, LazyLock};

use axum::extract::Path;
use axum::extract::ws::{self, CloseFrame, WebSocket, WebSocketUpgrade, close_code};
use axum::response::Response;
use emberd_proto::api::{
    Cell, Complete, DescribeProfile, ErrorInfo, Event, Failure, FailureKind, GetSession, Interrupt,
};
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc};

use super::messages::{self, Message, Request};
use crate::fair_semaphore::{FairPermit, FairSemaphore};
use crate::front::http::compat::cell::{self, CellOutput, Piece};
use crate::front::http::error::Result;
use crate::front::http::requester::Requester;
use crate::front::json;

const MAX_SOCKETS: u32 = 1024;
/// For one request, and for those that wait together.
const MAX_BYTES: usize = 1 << 20;
/// The least that a request counts for, which bounds their number too.
const LEAST_COST: usize = 1 << 10;

static SOCKETS: LazyLock<FairSemaphore> = LazyLock::new(|| FairSemaphore::new(MAX_SOCKETS));
/// The mebibytes that all sockets' buffers may have, beyond the first of each.
static BUFFERS: LazyLock<FairSemaphore> = LazyLock::new(|| FairSemaphore::new(512));

type Queued = (Request, OwnedSemaphorePermit);

struct Connection {
    requester: Requester,
    id: String,
    profile: String,
    writer: Mutex<Writer>,
}

struct Writer {
    sink: SplitSink<WebSocket, ws::Message>,
    /// The socket's buffer stays as large as its largest message. These are for its mebibytes.
    permits: Vec<FairPermit>,
}

pub(super) async fn open(
    requester: Requester,
    Path(id): Path<String>,
    upgrade: WebSocketUpgrade,
) -> Result<Response> {
    let profile = requester.api.ask(GetSession { id: id.clone() }).await?.profile;
    let permit = SOCKETS.try_take(requester.owner(), 1).ok_or_else(|| {
        Failure::new(
            FailureKind::Busy,
            format!("this key has its share of {MAX_SOCKETS} WebSockets"),
        )
    })?;
    let upgrade =
        upgrade.read_buffer_size(8 << 10).max_frame_size(MAX_BYTES).max_message_size(MAX_BYTES);
    Ok(upgrade.on_upgrade(async move |socket| {
        let (sink, stream) = socket.split();
        let connection = Connection {
            requester,
            id,
            profile,
            writer: Writer { sink, permits: Vec::new() }.into(),
        };
        let (queue, queued) = mpsc::unbounded_channel();
        tokio::join!(connection.receive(stream, queue), connection.serve(queued));
        drop(permit);
    }))
}

impl Connection {
    /// Goes on reading during a cell, since pings have to be answered and interrupts obeyed.
    async fn receive(
        &self,
        mut stream: SplitStream<WebSocket>,
        queue: mpsc::UnboundedSender<Queued>,
    ) {
        let room = Arc::new(Semaphore::new(MAX_BYTES));
        let reason = loop {
            let bytes = match stream.next().await {
                None | Some(Ok(ws::Message::Close(_))) => break String::new(),
                Some(Ok(ws::Message::Ping(_) | ws::Message::Pong(_))) => {
                    // Or the answers to a client that does not read would pile up.
                    let _ = self.writer.lock().await.sink.flush().await;
                    continue;
                }
                Some(Ok(message)) => message.into_data(),
                Some(Err(error)) => break error.to_string(),
            };
            let request: Request = match json::parse(&bytes) {
                Ok(request) => request,
                Err(failure) => break failure.message,
            };
            if request.header.msg_type == "interrupt_request" {
                let done = self.requester.api.ask(Interrupt { id: self.id.clone() }).await;
                self.reply(&request, done.map(|_| json!({"status": "ok"}))).await;
                continue;
            }
            let cost = u32::try_from(bytes.len().max(LEAST_COST)).unwrap_or(u32::MAX);
            let Ok(permit) = room.clone().try_acquire_many_owned(cost) else {
                break "over 1 MiB of requests are waiting".into();
            };
            let _ = queue.send((request, permit));
        };
        self.writer.lock().await.close(&reason).await;
    }

    /// As in Jupyter, what has been sent still runs when its client has left.
    async fn serve(&self, mut queued: mpsc::UnboundedReceiver<Queued>) {
        // How many of the next requests were waiting when a cell failed.
        let mut to_abort = 0_usize;
        while let Some((mut request, _room)) = queued.recv().await {
            let is_aborted = to_abort > 0;
            to_abort = to_abort.saturating_sub(1);
            self.send(&request, Message::status("busy")).await;
            let reply = match &*request.header.msg_type {
                "execute_request" if is_aborted => Ok(json!({"status": "aborted"})),
                "execute_request" => {
                    let reply = self.execute(&mut request).await;
                    if reply["status"] == "error" && request.content.stop_on_error != Some(false) {
                        to_abort = queued.len();
                    }
                    Ok(reply)
                }
                "kernel_info_request" => self.kernel_info().await,
                "complete_request" => self.complete(&request).await,
                "comm_info_request" => Ok(json!({"status": "ok", "comms": {}})),
                "history_request" => Ok(json!({"status": "ok", "history": []})),
                "is_complete_request" => Ok(json!({"status": "unknown"})),
                other => Err(Failure::invalid(format!("emberd's kernels take no {other:.40}"))),
            };
            self.reply(&request, reply).await;
            self.send(&request, Message::status("idle")).await;
        }
    }

    /// Returns the content of the reply.
    async fn execute(&self, request: &mut Request) -> Value {
        let (code, is_silent) = (std::mem::take(&mut request.content.code), request.content.silent);
        let cell = Cell { code: code.clone(), ..cell::in_session(&self.requester, &self.id) };
        let (mut output, mut number) = (CellOutput::new(self.requester.api.start(cell)), 0);
        let error: Option<ErrorInfo> = loop {
            let text = |name, text| Message::new("stream", &json!({"name": name, "text": text}));
            let message = match output.next().await {
                Ok(Some(Piece::Stdout(it))) => text("stdout", it),
                Ok(Some(Piece::Stderr(it))) => text("stderr", it),
                Ok(Some(Piece::Other(Event::CellNumber(it)))) if number == 0 => {
                    number = it;
                    Message::new("execute_input", &json!({"code": code, "execution_count": number}))
                }
                Ok(Some(Piece::Other(Event::Display(it)))) => Message::display(it, number),
                Ok(Some(Piece::Other(Event::ClearOutput { wait }))) => {
                    Message::new("clear_output", &json!({"wait": wait}))
                }
                Ok(Some(Piece::Other(_))) => continue,
                Ok(Some(Piece::End(cell))) => break cell::error(*cell),
                Ok(None) => break None,
                Err(failure) => break Some(cell::error_of(failure)),
            };
            if !is_silent {
                self.send(request, message).await;
            }
        };
        let ok = || json!({"status": "ok", "payload": [], "user_expressions": {}});
        let mut reply = error.as_ref().map_or_else(ok, messages::error);
        if error.is_some() {
            self.send(request, Message::new("error", &reply)).await;
        }
        reply["execution_count"] = number.into();
        reply
    }

    async fn kernel_info(&self) -> Result<Value, Failure> {
        let profile =
            self.requester.api.ask(DescribeProfile { profile: Some(self.profile.clone()) }).await?;
        Ok(messages::kernel_info(&profile.python_version))
    }

    async fn complete(&self, Request { content, .. }: &Request) -> Result<Value, Failure> {
        let before: Vec<_> =
            content.code.chars().take(content.cursor_pos.unwrap_or(usize::MAX)).collect();
        let is_in_name = |letter: &&char| letter.is_alphanumeric() || "_.".contains(**letter);
        let start = before.len() - before.iter().rev().take_while(is_in_name).count();
        let typed = before[start..].iter().collect();
        let names = self.requester.api.ask(Complete { id: self.id.clone(), typed }).await?.names;
        Ok(json!({
            "status": "ok", "matches": names, "metadata": {},
            "cursor_start": start, "cursor_end": before.len(),
        }))
    }

    /// Only a message whose type ends in `_request` has a reply.
    async fn reply(&self, request: &Request, content: Result<Value, Failure>) {
        if let Some(stem) = request.header.msg_type.strip_suffix("_request") {
            let content =
                content.unwrap_or_else(|failure| messages::error(&cell::error_of(failure)));
            self.send(request, Message::new(&format!("{stem}_reply"), &content)).await;
        }
    }

    async fn send(&self, request: &Request, message: Message) {
        let text = message.encode(request, &self.id);
        drop(message);
        let mut writer = self.writer.lock().await;
        while writer.permits.len() < text.len() >> 20 {
            match BUFFERS.try_take(self.requester.owner(), 1) {
                Some(permit) => writer.permits.push(permit),
                None => {
                    return writer
                        .close("large messages fill this key's buffers; close some sockets")
                        .await;
                }
            }
        }
        // A client that has left misses it.
        let _ = writer.sink.send(ws::Message::text(text)).await;
    }
}

impl Writer {
    async fn close(&mut self, reason: &str) {
        let code = if reason.is_empty() { close_code::NORMAL } else { close_code::POLICY };
        // A frame that closes has room for 123 bytes.
        let reason = reason[..reason.floor_char_boundary(120)].into();
        let _ = self.sink.send(ws::Message::Close(Some(CloseFrame { code, reason }))).await;
        let _ = self.sink.close().await;
    }
}
