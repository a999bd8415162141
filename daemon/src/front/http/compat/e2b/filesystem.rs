//! envd's operations on files and folders.

use axum::Json;
use axum::response::Response;
use emberd_proto::api::{
    Entry, EntryKind, Failure, FailureKind, ListFolder, MakeFolder, MovePath, RemovePath, StatPath,
};
use emberd_proto::link::MAX_LISTED_FILES;
use emberd_proto::link::paths::USER_HOME;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::access::{Sandbox, USER};
use crate::front::http::body::JsonBody;
use crate::front::http::error::Result;
use crate::front::http::stream;
use crate::types::timestamp;

/// A file's metadata is in its extended attributes, as in E2B.
pub(super) const ATTRIBUTE_PREFIX: &str = "user.e2b.";

#[derive(Deserialize)]
pub(super) struct PathRequest {
    #[serde(default)]
    path: String,
    #[serde(default)]
    depth: u32,
}

#[derive(Deserialize)]
pub(super) struct MoveRequest {
    source: String,
    destination: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct EntryInfo {
    name: String,
    path: String,
    /// Of what it leads to, where it is a link.
    r#type: &'static str,
    size: u64,
    mode: u32,
    permissions: String,
    owner: &'static str,
    group: &'static str,
    modified_time: String,
    is_symlink: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    symlink_target: Option<String>,
    metadata: Map<String, Value>,
}

#[derive(Serialize)]
struct Listing {
    entries: Vec<EntryInfo>,
}

/// A relative path, and `~`, are in the user's home.
pub(super) fn absolute(path: &str) -> String {
    match path {
        "" | "~" => USER_HOME.into(),
        _ if path.starts_with('/') => path.into(),
        _ => format!("{USER_HOME}/{}", path.strip_prefix("~/").unwrap_or(path)),
    }
}

async fn describe(Sandbox { id, requester }: Sandbox, path: &str) -> Result<Json<Value>> {
    let entry =
        requester.api.ask(StatPath { id, path: absolute(path).into(), no_follow: true }).await?;
    Ok(Json(json!({"entry": EntryInfo::from(entry)})))
}

pub(super) async fn stat(
    sandbox: Sandbox,
    JsonBody(request): JsonBody<PathRequest>,
) -> Result<Json<Value>> {
    describe(sandbox, &request.path).await
}

pub(super) async fn list(
    Sandbox { id, requester }: Sandbox,
    JsonBody(PathRequest { path, depth }): JsonBody<PathRequest>,
) -> Result<Response> {
    let listed = requester.api.ask(ListFolder { id, path: absolute(&path).into(), depth }).await?;
    // The client cannot be told that a list was cut.
    if !listed.complete {
        let message =
            format!("{path:?} has over {MAX_LISTED_FILES} entries, or some cannot be read");
        return Err(Failure::new(FailureKind::TooLarge, message).with_hint("lower `depth`").into());
    }
    let entries = listed.entries.into_iter().map(Into::into).collect();
    stream::json(requester.owner(), Listing { entries }).await
}

pub(super) async fn make_folder(
    sandbox: Sandbox,
    JsonBody(PathRequest { path, .. }): JsonBody<PathRequest>,
) -> Result<Json<Value>> {
    let make = |recursive| {
        let (id, path) = (sandbox.id.clone(), absolute(&path).into());
        sandbox.requester.api.ask(MakeFolder { id, path, recursive })
    };
    // Only the first form says that the folder exists already.
    match make(false).await {
        Err(failure) if failure.errno.as_deref() == Some("ENOENT") => make(true).await?,
        made => made?,
    };
    describe(sandbox, &path).await
}

pub(super) async fn rename(
    sandbox: Sandbox,
    JsonBody(MoveRequest { source, destination }): JsonBody<MoveRequest>,
) -> Result<Json<Value>> {
    let (from, to) = (absolute(&source).into(), absolute(&destination).into());
    sandbox.requester.api.ask(MovePath { id: sandbox.id.clone(), from, to }).await?;
    describe(sandbox, &destination).await
}

pub(super) async fn remove(
    Sandbox { id, requester }: Sandbox,
    JsonBody(PathRequest { path, .. }): JsonBody<PathRequest>,
) -> Result<Json<Value>> {
    // Or a variable that happened to be empty would cost the whole home.
    let path = if path.is_empty() { path } else { absolute(&path) };
    match requester.api.ask(RemovePath { id, path: path.into(), recursive: true }).await {
        Err(failure) if failure.errno.as_deref() != Some("ENOENT") => Err(failure.into()),
        _ => Ok(Json(json!({}))),
    }
}

impl From<Entry> for EntryInfo {
    fn from(entry: Entry) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let (path, owner) = (text(&entry.path), if entry.is_own { USER } else { "root" });
        let metadata = entry.attributes.iter().filter_map(|(name, value)| {
            Some((name.strip_prefix(ATTRIBUTE_PREFIX)?.into(), text(value).into()))
        });
        Self {
            name: path.rsplit('/').next().unwrap_or_default().into(),
            path,
            r#type: match entry.resolved.as_ref().map_or(entry.kind, |(_, kind)| *kind) {
                EntryKind::Folder => "FILE_TYPE_DIRECTORY",
                EntryKind::Link => "FILE_TYPE_SYMLINK",
                // Clients leave an entry of no type out of a listing.
                EntryKind::File | EntryKind::Other => "FILE_TYPE_FILE",
            },
            size: entry.size,
            mode: entry.mode & 0o777,
            permissions: permissions(&entry),
            owner,
            group: owner,
            modified_time: timestamp(entry.modified),
            is_symlink: entry.kind == EntryKind::Link,
            metadata: metadata.collect(),
            symlink_target: entry.resolved.map(|(end, _)| end).or(entry.target).map(|it| text(&it)),
        }
    }
}

/// As Go prints a mode.
fn permissions(entry: &Entry) -> String {
    let kind = match entry.kind {
        EntryKind::Folder => 'd',
        EntryKind::Link => 'L',
        EntryKind::File | EntryKind::Other => '-',
    };
    let bits = "rwxrwxrwx"
        .char_indices()
        .map(|(at, letter)| if entry.mode & (0o400 >> at) == 0 { '-' } else { letter });
    [kind].into_iter().chain(bits).collect()
}
