//! envd's watches on folders: as a stream, or for a client that polls.

use std::sync::Arc;

use axum::Json;
use axum::response::Response;
use emberd_proto::api::{Change, ChangeKind, Failure, StartWatch, StopWatch, TakeChanges};
use futures_util::stream::{iter, try_unfold};
use futures_util::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::access::Sandbox;
use super::connect::{self, Enveloped};
use super::filesystem::{EntryInfo, absolute};
use crate::front::http::body::JsonBody;
use crate::front::http::error::{ApiError, Result};
use crate::front::http::stream;
use crate::service::Api;

/// Ends the id of a watcher whose events have entries.
const WITH_ENTRIES: &str = "-entries";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct WatchRequest {
    #[serde(default)]
    path: String,
    #[serde(default)]
    recursive: bool,
    #[serde(default)]
    include_entry: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct WatcherRequest {
    watcher_id: String,
}

#[derive(Serialize)]
struct FilesystemEvent {
    name: String,
    r#type: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    entry: Option<EntryInfo>,
}

#[derive(Serialize)]
struct Events {
    events: Vec<FilesystemEvent>,
}

/// The watch of a stream, which stops with it.
struct Streamed {
    api: Arc<dyn Api>,
    id: String,
    watch_id: u64,
    /// A take that is cancelled stops it. Another request could resume a paused sandbox.
    is_between_takes: bool,
}

async fn start(Sandbox { id, requester }: &Sandbox, request: &WatchRequest) -> Result<u64> {
    let (id, path) = (id.clone(), absolute(&request.path).into());
    Ok(requester.api.ask(StartWatch { id, path, recursive: request.recursive }).await?.watch_id)
}

pub(super) async fn stream(
    sandbox: Sandbox,
    Enveloped(request): Enveloped<WatchRequest>,
) -> Result<Response> {
    let (watch_id, with_entries) = (start(&sandbox, &request).await?, request.include_entry);
    let watch =
        Streamed { api: sandbox.requester.api, id: sandbox.id, watch_id, is_between_takes: true };
    let batches = try_unfold(watch, move |mut watch| async move {
        let take = TakeChanges { id: watch.id.clone(), watch_id, wait: true };
        watch.is_between_takes = false;
        let taken = watch.api.ask(take).await?;
        watch.is_between_takes = true;
        let message =
            move |change| Ok(json!({"filesystem": FilesystemEvent::new(change, with_entries)}));
        Ok::<_, ApiError>(Some((iter(taken.changes).map(message), watch)))
    });
    let messages = iter([Ok(json!({"start": {}}))]).chain(batches.try_flatten());
    Ok(connect::respond(messages, &json!({"keepalive": {}})))
}

pub(super) async fn create(
    sandbox: Sandbox,
    JsonBody(request): JsonBody<WatchRequest>,
) -> Result<Json<Value>> {
    let flag = if request.include_entry { WITH_ENTRIES } else { "" };
    Ok(Json(json!({"watcherId": format!("{}{flag}", start(&sandbox, &request).await?)})))
}

pub(super) async fn events(
    Sandbox { id, requester }: Sandbox,
    JsonBody(request): JsonBody<WatcherRequest>,
) -> Result<Response> {
    let (watch_id, with_entries) = request.parse()?;
    let changes = requester.api.ask(TakeChanges { id, watch_id, wait: false }).await?.changes;
    let events = changes.into_iter().map(|it| FilesystemEvent::new(it, with_entries)).collect();
    stream::json(requester.owner(), Events { events }).await
}

pub(super) async fn remove(
    Sandbox { id, requester }: Sandbox,
    JsonBody(request): JsonBody<WatcherRequest>,
) -> Result<Json<Value>> {
    requester.api.ask(StopWatch { id, watch_id: request.parse()?.0 }).await?;
    Ok(Json(json!({})))
}

impl WatcherRequest {
    fn parse(&self) -> Result<(u64, bool), Failure> {
        let watch = self.watcher_id.trim_end_matches(WITH_ENTRIES).parse();
        let watch = watch.map_err(|_| Failure::invalid("that is no watcher's id"))?;
        Ok((watch, self.watcher_id.ends_with(WITH_ENTRIES)))
    }
}

impl FilesystemEvent {
    fn new(Change { name, kind, entry }: Change, with_entry: bool) -> Self {
        Self {
            name: String::from_utf8_lossy(&name).into(),
            r#type: match kind {
                ChangeKind::Created => "EVENT_TYPE_CREATE",
                ChangeKind::Written => "EVENT_TYPE_WRITE",
                ChangeKind::Removed => "EVENT_TYPE_REMOVE",
                ChangeKind::MovedAway => "EVENT_TYPE_RENAME",
                ChangeKind::Metadata => "EVENT_TYPE_CHMOD",
            },
            entry: entry.filter(|_| with_entry).map(Into::into),
        }
    }
}

impl Drop for Streamed {
    fn drop(&mut self) {
        let stop = StopWatch { id: std::mem::take(&mut self.id), watch_id: self.watch_id };
        let api = self.api.clone();
        if self.is_between_takes {
            tokio::spawn(async move { api.ask(stop).await });
        }
    }
}
