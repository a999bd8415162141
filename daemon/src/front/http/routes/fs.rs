//! A session's whole file system.

use axum::Json;
use axum::body::Body;
use axum::http::{Method, header};
use axum::response::{IntoResponse, Response};
use emberd_proto::api::{
    self as wire, CopyPath, EntryKind, Event, Failure, ListFolder, MakeFolder, MovePath, Operation,
    ReadArchive, RemovePath, StatPath, Step, WriteArchive,
};
use futures_util::StreamExt;
use futures_util::stream::{iter, try_unfold};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Requester;
use super::sessions::{Done, Target};
use crate::front::http::body::JsonBody;
use crate::front::http::error::Result;
use crate::front::http::stream;
use crate::front::http::table::{Content, Route};
use crate::front::http::transfer::{BYTES, upload};
use crate::front::json::{Base64, Text};
use crate::types::timestamp;

const ARCHIVE: &str = "/api/v1/sessions/{session_id}/archive/{*path}";
const TAR: &str = "application/x-tar";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct StatRequest {
    /// Absolute, or relative to `/sandbox`.
    path: String,
    /// With `false`, a link itself is described and not what it leads to.
    follow_links: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct PathRequest {
    /// Absolute, or relative to `/sandbox`.
    path: String,
    recursive: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct MoveRequest {
    from: String,
    /// The new path itself, not the folder to put it in.
    to: String,
    /// Needed to copy a folder.
    recursive: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
struct Entry {
    /// Absolute.
    path: Text,
    #[serde(skip_serializing_if = "Option::is_none")]
    path_base64: Option<Base64>,
    /// `file`, `directory`, `symlink` or `other`.
    r#type: &'static str,
    size: u64,
    /// The permission bits. 420 is 0o644.
    mode: u32,
    modified: String,
    /// What the path holds, where it is a link.
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<Text>,
}

#[derive(Serialize, JsonSchema)]
struct EntryList {
    entries: Vec<Entry>,
    /// Whether there are more entries than a list may have, or some could not be read.
    truncated: bool,
}

pub(super) fn routes() -> Vec<Route> {
    let entry = json!({
        "path": "/sandbox/data.csv", "type": "file", "size": 4, "mode": 420,
        "modified": "2026-01-02T03:04:05Z",
    });
    let folder = || Content::json::<PathRequest>(json!({"path": "/tmp/out", "recursive": true}));
    let pair = || Content::json::<MoveRequest>(json!({"from": "data.csv", "to": "/tmp/data.csv"}));
    let routes = [
        Route::new(Method::POST, "/api/v1/sessions/{session_id}/fs/stat", "stat", stat)
            .about("Describe a file or a folder")
            .takes(Content::json::<StatRequest>(json!({"path": "data.csv"})))
            .gives(200, Content::json::<Entry>(entry.clone())),
        Route::new(Method::POST, "/api/v1/sessions/{session_id}/fs/list", "list_folder", list)
            .about("List a folder")
            .takes(Content::json::<PathRequest>(json!({"path": "/sandbox"})))
            .gives(
                200,
                Content::json::<EntryList>(json!({"entries": [entry], "truncated": false})),
            ),
        Route::new(Method::POST, "/api/v1/sessions/{session_id}/fs/mkdir", "make_folder", mkdir)
            .about("Make a folder. With `recursive` its parents too, and it may exist already")
            .takes(folder())
            .gives(200, Done::example("the folder was made")),
        Route::new(Method::POST, "/api/v1/sessions/{session_id}/fs/move", "move", rename)
            .about("Move a file or a folder")
            .takes(pair())
            .gives(200, Done::example("it was moved")),
        Route::new(Method::POST, "/api/v1/sessions/{session_id}/fs/copy", "copy", copy)
            .about("Copy a file, or with `recursive` a folder")
            .takes(pair())
            .gives(200, Done::example("it was copied")),
        Route::new(Method::POST, "/api/v1/sessions/{session_id}/fs/remove", "remove", remove)
            .about("Remove a file, a link or an empty folder, or with `recursive` any folder")
            .takes(folder())
            .gives(200, Done::example("it was removed")),
        Route::new(Method::GET, ARCHIVE, "read_archive", read_archive)
            .about("Read what is in a folder, as a tar archive")
            .gives(200, Content::text(TAR, "")),
        Route::new(Method::PUT, ARCHIVE, "write_archive", write_archive)
            .about("Unpack a tar archive into a folder")
            .may_take(Content::text(BYTES, ""))
            .gives(200, Done::example("the archive was unpacked")),
    ];
    routes.map(|route| route.refuses(&[409, 413, 429])).into()
}

async fn stat(
    requester: Requester,
    Target { id, .. }: Target,
    JsonBody(StatRequest { path, follow_links }): JsonBody<StatRequest>,
) -> Result<Json<Entry>> {
    let stat = StatPath { id, path: path.into(), no_follow: follow_links == Some(false) };
    Ok(Json(requester.api.ask(stat).await?.into()))
}

async fn list(
    requester: Requester,
    Target { id, .. }: Target,
    JsonBody(PathRequest { path, recursive }): JsonBody<PathRequest>,
) -> Result<Response> {
    let depth = if recursive == Some(true) { u32::MAX } else { 1 };
    let listed = requester.api.ask(ListFolder { id, path: path.into(), depth }).await?;
    let entries = listed.entries.into_iter().map(Entry::from).collect();
    stream::json(requester.owner(), EntryList { entries, truncated: !listed.complete }).await
}

async fn done(requester: Requester, request: impl Operation, message: &str) -> Result<Json<Done>> {
    requester.api.ask(request).await?;
    Ok(Json(Done { message: message.into() }))
}

async fn mkdir(
    requester: Requester,
    Target { id, .. }: Target,
    JsonBody(PathRequest { path, recursive }): JsonBody<PathRequest>,
) -> Result<Json<Done>> {
    let request = MakeFolder { id, path: path.into(), recursive: recursive == Some(true) };
    done(requester, request, "the folder was made").await
}

async fn rename(
    requester: Requester,
    Target { id, .. }: Target,
    JsonBody(MoveRequest { from, to, .. }): JsonBody<MoveRequest>,
) -> Result<Json<Done>> {
    done(requester, MovePath { id, from: from.into(), to: to.into() }, "it was moved").await
}

async fn copy(
    requester: Requester,
    Target { id, .. }: Target,
    JsonBody(MoveRequest { from, to, recursive }): JsonBody<MoveRequest>,
) -> Result<Json<Done>> {
    let request =
        CopyPath { id, from: from.into(), to: to.into(), recursive: recursive == Some(true) };
    done(requester, request, "it was copied").await
}

async fn remove(
    requester: Requester,
    Target { id, .. }: Target,
    JsonBody(PathRequest { path, recursive }): JsonBody<PathRequest>,
) -> Result<Json<Done>> {
    let request = RemovePath { id, path: path.into(), recursive: recursive == Some(true) };
    done(requester, request, "it was removed").await
}

async fn read_archive(requester: Requester, Target { id, path, .. }: Target) -> Result<Response> {
    let mut call = requester.api.start(ReadArchive { id, path });
    // The status waits for the first bytes, so that a refusal has its own.
    let Step::Event(Event::Stdout(first)) = call.next().await? else {
        return Err(Failure::internal("the sandbox sent no archive").into());
    };
    let rest = try_unfold(call, |mut call| async {
        call.next().await.map(|step| match step {
            Step::Event(Event::Stdout(bytes)) => Some((bytes, call)),
            _ => None,
        })
    });
    let headers = [
        (header::CONTENT_TYPE, TAR),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CONTENT_DISPOSITION, "attachment"),
    ];
    Ok((headers, Body::from_stream(iter([Ok(first)]).chain(rest))).into_response())
}

async fn write_archive(
    requester: Requester,
    Target { id, path, .. }: Target,
    body: Body,
) -> Result<Json<Done>> {
    upload(&requester, WriteArchive { id, path }, body).await?;
    Ok(Json(Done { message: "the archive was unpacked".into() }))
}

impl From<wire::Entry> for Entry {
    fn from(entry: wire::Entry) -> Self {
        let path = Text(entry.path.into());
        Self {
            path_base64: path.exact_bytes(),
            path,
            r#type: match entry.kind {
                EntryKind::File => "file",
                EntryKind::Folder => "directory",
                EntryKind::Link => "symlink",
                EntryKind::Other => "other",
            },
            size: entry.size,
            mode: entry.mode,
            modified: timestamp(entry.modified),
            target: entry.target.map(|target| Text(target.into())),
        }
    }
}
