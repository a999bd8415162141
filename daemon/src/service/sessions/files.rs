//! A session's files. They can be moved while a cell runs.

use std::sync::Arc;

use emberd_proto::codec::CHUNK;
use emberd_proto::link::{self, Budget, FileOperation, FromAgent, Report, SandboxId, ToAgent};
use emberd_proto::session::SessionReply;
use emberd_proto::units::Size;
use emberd_proto::{Failure, FailureKind, Status, check_path};
use futures_util::StreamExt;
use tokio::time::timeout;

use super::cancelled;
use super::session::{End, Session, Tenancy, Visit};
use crate::service::relay::{Relayed, TRANSFER_TIME, Terms, relay};
use crate::service::{Exchange, Service};

impl Service {
    /// Reads, lists or deletes.
    pub(super) async fn use_files(
        &self,
        session: &Arc<Session>,
        operation: FileOperation,
        mut exchange: Exchange,
    ) -> Result<SessionReply, Failure> {
        let (path, is_listing) = match &operation {
            FileOperation::List { folder } => (folder.as_ref(), true),
            FileOperation::Read { path }
            | FileOperation::Write { path, .. }
            | FileOperation::Delete { path } => (Some(path), false),
        };
        path.map(|path| check(path)).transpose()?;
        let visit = self.visit(session, &mut exchange).await?;
        let operation = |sandbox| ToAgent::Files(sandbox, operation);
        let outcome = self.operate(&visit, operation, exchange).await?.outcome;
        match outcome.status {
            Status::Ok if is_listing => {
                Ok(SessionReply::Listed { complete: outcome.limits_hit.is_empty() })
            }
            Status::Ok => Ok(SessionReply::Done),
            _ => Err(cancelled()),
        }
    }

    /// Carries out an operation that runs none of the user's code.
    pub(super) async fn operate(
        &self,
        visit: &Visit,
        operation: impl FnOnce(SandboxId) -> ToAgent,
        exchange: Exchange,
    ) -> Result<Report, Failure> {
        let Tenancy { container, profile, memory_bytes, .. } = &*visit.tenancy;
        let budget =
            Budget { timeout: TRANSFER_TIME, cpu_timeout: None, memory_bytes: *memory_bytes };
        let limits = profile.limits;
        let terms = Terms { budget, limits, uncapped_output: false, file_bytes: None, place: None };
        let operation = operation(container.id());
        let Relayed { answer, is_sound } =
            relay(container, operation, &terms, exchange, &self.activity.evicted).await;
        if !is_sound {
            visit.session().end(End::unsound(answer.as_ref().err()));
            return Err(visit.session().ended_failure());
        }
        answer
    }

    pub(super) async fn write_file(
        &self,
        session: &Arc<Session>,
        path: Vec<u8>,
        size: Option<u64>,
        mut exchange: Exchange,
    ) -> Result<SessionReply, Failure> {
        check(&path)?;
        let visit = self.visit(session, &mut exchange).await?;
        let (container, disk) = (&visit.tenancy.container, visit.tenancy.profile.limits.disk_bytes);
        if let Some(size) = size.filter(|&size| size > disk) {
            let message =
                format!("a file of {} is over the disk limit of {}", Size(size), Size(disk));
            return Err(Failure::new(FailureKind::TooLarge, message));
        }
        let write = FileOperation::Write { path, memory_bytes: visit.tenancy.memory_bytes };
        let (sender, mut receiver) = container.begin(ToAgent::Files(container.id(), write)).await?;
        let uploaded = tokio::select! {
            uploaded = upload(sender, size, exchange) => uploaded,
            () = session.ended() => return Err(session.ended_failure()),
        };
        match (timeout(TRANSFER_TIME, receiver.recv()).await, uploaded) {
            (Ok(Ok(FromAgent::Finished(_))), Ok(size)) => Ok(SessionReply::Written { size }),
            (_, Err(failure)) | (Ok(Ok(FromAgent::Failed(failure))), _) => Err(failure),
            _ => Err(Failure::internal("the sandbox failed during the upload")),
        }
    }
}

/// Sends the input, and commits it if it was whole. Where the agent stops taking it, the agent says why.
async fn upload(
    sender: link::Sender<ToAgent>,
    size: Option<u64>,
    exchange: Exchange,
) -> Result<u64, Failure> {
    let Exchange { mut input, cancel, .. } = exchange;
    let stalled =
        |_| Failure::invalid(format!("the upload stalled for {} s", TRANSFER_TIME.as_secs()));
    let mut sent = 0;
    loop {
        let next = cancel.run_until_cancelled(timeout(TRANSFER_TIME, input.next())).await;
        let Some(bytes) = next.ok_or_else(cancelled)?.map_err(stalled)? else { break };
        sent += bytes.len() as u64;
        for chunk in bytes.chunks(CHUNK) {
            let passed = timeout(TRANSFER_TIME, sender.send(ToAgent::Input(chunk.to_vec()))).await;
            if !matches!(passed, Ok(Ok(()))) {
                return Ok(sent);
            }
        }
    }
    if cancel.is_cancelled() {
        return Err(cancelled());
    } else if let Some(size) = size.filter(|&size| size != sent) {
        return Err(Failure::invalid(format!("the upload had {sent} bytes, not {size}")));
    }
    let _ = timeout(TRANSFER_TIME, sender.send(ToAgent::Commit)).await;
    Ok(sent)
}

fn check(path: &[u8]) -> Result<(), Failure> {
    check_path(path).map(drop).map_err(|why| {
        let shown = String::from_utf8_lossy(&path[..path.len().min(200)]);
        Failure::invalid(format!("cannot use the path {shown:?}: {why}"))
            .with_hint("give a path relative to /sandbox")
    })
}
