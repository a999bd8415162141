//! Snapshots and forks. E2B's snapshots outlive their sandboxes, and serve as templates.

use std::time::Duration;

use axum::Json;
use axum::extract::Path;
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use emberd_proto::api::{
    CreateSnapshot, DeleteSnapshot, Failure, FailureKind, Fork, GetSession, ListSnapshots,
    SessionInfo, SessionOptions, SnapshotInfo,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::access::{sandbox_id, session_id};
use super::description::{CONTEXT, IDEMPOTENCY_KEY, USUAL_TIMEOUT, with_token};
use super::errors::unsupported;
use super::listing::{Paging, position};
use crate::front::http::body::JsonBody;
use crate::front::http::compat::query;
use crate::front::http::error::Result;
use crate::front::http::requester::Requester;

/// Begins the name of a snapshot that its client did not name.
const UNNAMED: char = '@';

#[derive(Deserialize)]
pub(super) struct NewSnapshot {
    name: Option<String>,
    memory: Option<bool>,
}

#[derive(Deserialize)]
pub(super) struct NewForks {
    timeout: Option<u64>,
    count: Option<u32>,
}

#[derive(Deserialize)]
struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
}

/// Neither part can have a `~`.
fn id_of(snapshot: &SnapshotInfo) -> String {
    format!("{}~{}", sandbox_id(&snapshot.session_id), snapshot.name)
}

fn describe(snapshot: &SnapshotInfo) -> Value {
    let name = Some(&snapshot.name).filter(|name| !name.starts_with(UNNAMED));
    json!({"snapshotID": id_of(snapshot), "names": name.as_slice()})
}

/// Those that outlive their sessions, oldest first.
async fn kept(requester: &Requester) -> Result<Vec<SnapshotInfo>> {
    let mut snapshots = requester.api.ask(ListSnapshots { id: None }).await?.snapshots;
    snapshots.retain(|it| it.is_kept);
    Ok(snapshots)
}

/// The snapshot that has this id, or the newest that has this name.
pub(super) async fn find(requester: &Requester, template: &str) -> Result<Option<SnapshotInfo>> {
    Ok(kept(requester).await?.into_iter().rfind(|it| it.name == template || id_of(it) == template))
}

pub(super) async fn create(
    requester: Requester,
    Path(id): Path<String>,
    JsonBody(NewSnapshot { name, memory }): JsonBody<NewSnapshot>,
) -> Result<(StatusCode, Json<Value>)> {
    if memory == Some(false) {
        return Err(unsupported("a snapshot of emberd's has the variables as well as the files"));
    }
    let name = name.unwrap_or_else(|| format!("{UNNAMED}{}", uuid::Uuid::new_v4()));
    let request = CreateSnapshot { id: session_id(&id), name, replace: true, keep: true };
    Ok((StatusCode::CREATED, Json(describe(&requester.api.ask(request).await?))))
}

pub(super) async fn list(requester: Requester, uri: Uri) -> Result<Response> {
    let Filter { sandbox, name } = query(&uri)?;
    let mut snapshots = kept(&requester).await?;
    snapshots.retain(|it| {
        sandbox.as_ref().is_none_or(|id| session_id(id) == it.session_id)
            && name.as_ref().is_none_or(|name| *name == it.name)
    });
    let position = |it: &SnapshotInfo| position(it.created_at, &id_of(it));
    query::<Paging>(&uri)?.answer(&requester, snapshots, position, describe).await
}

pub(super) async fn delete(
    requester: Requester,
    Path(template): Path<String>,
) -> Result<StatusCode> {
    let missing = || Failure::new(FailureKind::NotFound, "there is no such snapshot");
    let snapshot = find(&requester, &template).await?.ok_or_else(missing)?;
    requester.api.ask(DeleteSnapshot { id: snapshot.session_id, name: snapshot.name }).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// A new sandbox that begins as `snapshot`.
pub(super) async fn start(
    requester: &Requester,
    snapshot: SnapshotInfo,
    options: SessionOptions,
) -> Result<SessionInfo> {
    let SessionOptions { labels, lifetime, suspend_at_end, resume_on_use, .. } = options;
    if !options.env.is_empty() || options.memory_bytes.is_some() {
        return Err(unsupported(
            "a sandbox that begins as a snapshot keeps its `envs` and its memory limit",
        ));
    }
    let fork = Fork {
        id: snapshot.session_id,
        snapshot: Some(snapshot.name),
        idle_timeout: options.idle_timeout,
        labels,
        lifetime,
        suspend_at_end: Some(suspend_at_end),
        resume_on_use: Some(resume_on_use),
        ..Fork::default()
    };
    let id = requester.api.ask(fork).await?.session_ids.pop().unwrap_or_default();
    Ok(requester.api.ask(GetSession { id }).await?)
}

pub(super) async fn fork(
    requester: Requester,
    Path(id): Path<String>,
    JsonBody(NewForks { timeout, count }): JsonBody<NewForks>,
) -> Result<(StatusCode, Json<Vec<Value>>)> {
    let SessionInfo { id, mut labels, .. } =
        requester.api.ask(GetSession { id: session_id(&id) }).await?;
    labels.retain(|(name, _)| name != IDEMPOTENCY_KEY && !name.starts_with(CONTEXT));
    let lifetime = Some(Duration::from_secs(timeout.unwrap_or(USUAL_TIMEOUT)));
    let forked = requester.api.ask(Fork { id, count, labels, lifetime, ..Fork::default() }).await?;
    let mut forks = Vec::new();
    for id in forked.session_ids {
        forks.push(match requester.api.ask(GetSession { id }).await {
            Ok(session) => json!({"sandbox": with_token(&session, &requester)}),
            Err(failure) => json!({"error": {"code": 500, "message": failure.message}}),
        });
    }
    Ok((StatusCode::CREATED, Json(forks)))
}
