//! `save_snapshot`, `restore_snapshot` and `fork_sandbox`

#![expect(clippy::doc_markdown, reason = "the model reads these")]

use emberd_proto::api::{
    CreateSnapshot, Failure, FailureKind, Fork, GetSession, Operation, Restore,
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::Answer;
use crate::front::mcp::call::Call;
use crate::front::mcp::connection::Change;
use crate::front::mcp::reply::Reply;

#[derive(Deserialize, JsonSchema)]
pub(in crate::front::mcp) struct SnapshotArguments {
    /// The snapshot's name: letters, digits, - and _
    name: String,
    /// A sandbox from create_sandbox
    sandbox_id: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub(in crate::front::mcp) struct ForkArguments {
    /// How many sandboxes to make
    #[schemars(extend("default" = 1))]
    count: Option<u32>,
    /// A snapshot to begin from, in place of the sandbox as it is now
    snapshot: Option<String>,
    /// A sandbox from create_sandbox
    sandbox_id: Option<String>,
}

pub(super) async fn save(call: &Call, arguments: SnapshotArguments) -> Answer {
    let (sandbox, name) = (call.sandbox(arguments.sandbox_id).await?, arguments.name);
    let request = CreateSnapshot { id: sandbox.id.clone(), name, replace: true, keep: false };
    let message = format!("Snapshot {} was saved", ask(call, &sandbox.id, request).await?.name);
    Ok(Reply::success(json!({"message": message, "sandbox_id": sandbox.id})))
}

pub(super) async fn restore(call: &Call, arguments: SnapshotArguments) -> Answer {
    let (sandbox, name) = (call.sandbox(arguments.sandbox_id).await?, arguments.name);
    ask(call, &sandbox.id, Restore { id: sandbox.id.clone(), name: name.clone() }).await?;
    call.announce(Change::Resources);
    let message = format!("The variables and files are those of snapshot {name}");
    Ok(Reply::success(json!({"message": message, "sandbox_id": sandbox.id})))
}

pub(super) async fn fork(call: &Call, arguments: ForkArguments) -> Answer {
    let ForkArguments { count, snapshot, sandbox_id } = arguments;
    let sandbox = call.sandbox(sandbox_id).await?;
    let request = Fork { id: sandbox.id.clone(), count, snapshot, ..Fork::default() };
    let ids = ask(call, &sandbox.id, request).await?.session_ids;
    if let Some(connection) = &call.connection {
        for id in &ids {
            connection.note_made(id);
        }
    }
    call.announce(Change::Resources);
    Ok(Reply::success(json!({"sandbox_ids": ids})))
}

/// As [`Call::ask_in`], where what is missing may be a snapshot and is never a file.
async fn ask<O: Operation>(call: &Call, id: &str, request: O) -> Result<O::Reply, Failure> {
    match call.ask(request).await {
        Ok((reply, _)) => Ok(reply),
        Err(failure) if matches!(failure.kind, FailureKind::NotFound | FailureKind::Expired) => {
            Err(call.ask_in(id, GetSession { id: id.into() }).await.err().unwrap_or(failure))
        }
        Err(failure) => Err(failure),
    }
}
