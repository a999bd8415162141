//! Snapshots of a session, going back to one, and forks.

use axum::Json;
use axum::http::Method;
use emberd_proto::api::{
    CreateSnapshot, DeleteSnapshot, Fork, ListSnapshots, Restore, SnapshotInfo,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Requester;
use super::sessions::{Done, Target};
use crate::front::http::body::JsonBody;
use crate::front::http::error::Result;
use crate::front::http::table::{Content, Route};
use crate::front::json;
use crate::types::timestamp;

const SNAPSHOTS: &str = "/api/v1/sessions/{session_id}/snapshots";
const SNAPSHOT: &str = "/api/v1/sessions/{session_id}/snapshots/{name}";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewSnapshot {
    name: String,
    /// Whether it takes the place of one with that name.
    replace: Option<bool>,
    /// Whether it outlives its session, until it is deleted.
    keep: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SnapshotName {
    name: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewBranches {
    /// How many sessions to make: 1 unless it is given.
    #[serde(default, deserialize_with = "json::whole")]
    count: Option<u64>,
    /// The snapshot to begin from, in place of the session as it is now.
    snapshot: Option<String>,
    /// The seconds that each stays without work, in place of this session's.
    idle_timeout: Option<f64>,
    /// Whether `random` and `numpy.random` carry on where they were, and are not seeded anew.
    keep_random_state: Option<bool>,
}

/// A session's variables, packages and files at one moment.
#[derive(Serialize, JsonSchema)]
struct Snapshot {
    session_id: String,
    name: String,
    profile: String,
    #[schemars(extend("format" = "date-time"))]
    created_at: String,
    /// In bytes, on the daemon's disk.
    size: u64,
    /// Whether it outlives its session.
    keep: bool,
}

#[derive(Serialize, JsonSchema)]
struct SnapshotList {
    /// Oldest first.
    snapshots: Vec<Snapshot>,
}

#[derive(Serialize, JsonSchema)]
struct Branches {
    session_ids: Vec<String>,
}

pub(super) fn routes() -> Vec<Route> {
    let snapshot = json!({
        "session_id": "notebook", "name": "loaded", "profile": "data",
        "created_at": "2026-01-02T03:04:05Z", "size": 99_614_720, "keep": false,
    });
    let list = || Content::json::<SnapshotList>(json!({"snapshots": [snapshot]}));
    let branches = json!({"session_ids": ["0b9f6c1e-5d0a-4c57-9a3e-7f1d2b8c4e60"]});
    vec![
        Route::new(Method::POST, "/api/v1/sessions/{session_id}/fork", "fork", fork)
            .about("Make new sessions with this one's variables, packages and files")
            .may_take(Content::json::<NewBranches>(json!({"count": 1})))
            .gives(200, Content::json::<Branches>(branches))
            .refuses(&[409, 429]),
        Route::new(Method::POST, SNAPSHOTS, "create_snapshot", create)
            .about("Keep the variables, packages and files as they are now")
            .takes(Content::json::<NewSnapshot>(json!({"name": "loaded"})))
            .gives(200, Content::json::<Snapshot>(snapshot.clone()))
            .refuses(&[409, 429]),
        Route::new(Method::GET, SNAPSHOTS, "list_snapshots", list_of_session)
            .about("List a session's snapshots")
            .gives(200, list()),
        Route::new(Method::DELETE, SNAPSHOT, "delete_snapshot", delete)
            .about("Delete a snapshot")
            .gives(200, Done::example("the snapshot was deleted")),
        Route::new(Method::POST, "/api/v1/sessions/{session_id}/restore", "restore", restore)
            .about("End the session's processes, and go back to a snapshot")
            .takes(Content::json::<SnapshotName>(json!({"name": "loaded"})))
            .gives(200, Done::example("the session was restored"))
            .refuses(&[409, 429]),
        Route::new(Method::GET, "/api/v1/snapshots", "list_all_snapshots", list_all)
            .about("List this key's snapshots, those of ended sessions too")
            .gives(200, list()),
    ]
}

async fn fork(
    requester: Requester,
    Target { id, .. }: Target,
    JsonBody(new): JsonBody<NewBranches>,
) -> Result<Json<Branches>> {
    let fork = Fork {
        id,
        count: new.count.map(|count| count.try_into().unwrap_or(u32::MAX)),
        snapshot: new.snapshot,
        idle_timeout: new.idle_timeout.map(|it| json::seconds("idle_timeout", it)).transpose()?,
        keep_random_state: new.keep_random_state.unwrap_or(false),
        ..Fork::default()
    };
    Ok(Json(Branches { session_ids: requester.api.ask(fork).await?.session_ids }))
}

async fn create(
    requester: Requester,
    Target { id, .. }: Target,
    JsonBody(NewSnapshot { name, replace, keep }): JsonBody<NewSnapshot>,
) -> Result<Json<Snapshot>> {
    let (replace, keep) = (replace.unwrap_or(false), keep.unwrap_or(false));
    Ok(Json(requester.api.ask(CreateSnapshot { id, name, replace, keep }).await?.into()))
}

async fn list_of_session(
    requester: Requester,
    Target { id, .. }: Target,
) -> Result<Json<SnapshotList>> {
    list(&requester, Some(id)).await
}

async fn list_all(requester: Requester) -> Result<Json<SnapshotList>> {
    list(&requester, None).await
}

async fn list(requester: &Requester, id: Option<String>) -> Result<Json<SnapshotList>> {
    let found = requester.api.ask(ListSnapshots { id }).await?.snapshots;
    Ok(Json(SnapshotList { snapshots: found.into_iter().map(Into::into).collect() }))
}

async fn delete(requester: Requester, Target { id, path, .. }: Target) -> Result<Json<Done>> {
    let name = String::from_utf8_lossy(&path).into_owned();
    requester.api.ask(DeleteSnapshot { id, name }).await?;
    Ok(Json(Done { message: "the snapshot was deleted".into() }))
}

async fn restore(
    requester: Requester,
    Target { id, .. }: Target,
    JsonBody(SnapshotName { name }): JsonBody<SnapshotName>,
) -> Result<Json<Done>> {
    requester.api.ask(Restore { id, name }).await?;
    Ok(Json(Done { message: "the session was restored".into() }))
}

impl From<SnapshotInfo> for Snapshot {
    fn from(info: SnapshotInfo) -> Self {
        let SnapshotInfo { session_id, name, profile, created_at, bytes, is_kept } = info;
        let created_at = timestamp(created_at);
        Self { session_id, name, profile, created_at, size: bytes, keep: is_kept }
    }
}
