//! Carries a command, a file operation or a connection between a client and an agent.
//!
//! Many of these can run beside a cell, so each is cancelled by closing its own channel.

use std::future::pending;
use std::time::Duration;

use emberd_proto::api::{Failure, Limit, Outcome, Status};
use emberd_proto::codec::CHUNK;
use emberd_proto::link::{self, FromAgent, FsAction, Report, ToAgent, WorkspaceOperation};
use futures_util::StreamExt;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::conversation::Fault;
use super::delivery::{Delivery, Installer, OperationLimits};
use super::extension::Extension;
use super::handle::{Sandbox, Taint};
use crate::types::{Input, Streams};

/// How long an agent may take to say whether its sandbox is at work.
const CHECK_TIME: Duration = Duration::from_secs(10);

impl Sandbox {
    /// Has the agent do `operation`, and passes on its input and events. Input that is not of the
    /// stated `size` counts as cut short. Cancelling `evicted` cancels it too.
    pub async fn work(
        &self,
        operation: WorkspaceOperation,
        size: Option<u64>,
        limits: &OperationLimits<'_>,
        Streams { input, events, cancel }: Streams,
        evicted: &CancellationToken,
        installer: Option<&dyn Installer>,
    ) -> Result<(Report, u64), Failure> {
        let extension = Extension::default();
        let mut delivery = Delivery::new(limits, &events, &cancel, &extension);
        delivery.installer = installer.map(|installer| (installer, self));
        match &operation {
            WorkspaceOperation::Follow { .. }
            | WorkspaceOperation::Connect { .. }
            | WorkspaceOperation::SaveInterpreter { .. } => {
                delivery.expects_attached = true;
            }
            WorkspaceOperation::Fs(it) if it.action == FsAction::Read => {
                delivery.file_name = Some(it.path.clone());
            }
            _ => {}
        }
        let memory_bytes = limits.job_limits.memory_bytes;
        let begun = self.container.begin(ToAgent::Workspace {
            sandbox: self.id(),
            memory_bytes,
            operation,
        });
        let (sender, conversation) =
            begun.await.inspect_err(|_| self.add_taint(Taint::AgentFault))?;
        let mut sent = 0;
        let ending = tokio::select! {
            biased;
            () = cancel.cancelled() => None,
            () = evicted.cancelled() => None,
            () = events.closed() => None,
            failure = feed(input, sender, size, &cancel, &mut sent) => return Err(failure),
            ending = delivery.receive(conversation) => Some(ending),
        };
        let report = match ending {
            None => Outcome::new(Status::Cancelled).into(),
            Some(Ok(report)) => report,
            Some(Err(Fault::Refused(failure))) => return Err(failure),
            Some(Err(Fault::Broken(why))) => {
                self.add_taint(Taint::AgentFault);
                return Err(Failure::internal(format!("the sandbox failed: {why}")));
            }
        };
        let ran_out = report.outcome.limits_hit.iter().any(|hit| hit.limit == Limit::Memory);
        if ran_out && self.container.sandbox_cgroups.is_none() {
            self.add_taint(Taint::OutOfMemory);
        }
        Ok((Report { outcome: delivery.finish(report.outcome).await?, ..report }, sent))
    }

    /// Whether a pause would hold up a command, or a process or thread that a cell has started. The
    /// agent then keeps the sandbox within `memory_bytes`. An agent that does not answer means no.
    pub async fn is_at_work(&self, memory_bytes: u64) -> bool {
        let ask = async {
            let operation = WorkspaceOperation::CheckForWork;
            let check = ToAgent::Workspace { sandbox: self.id(), memory_bytes, operation };
            self.container.begin(check).await.ok()?.1.next().await.ok()
        };
        matches!(timeout(CHECK_TIME, ask).await, Ok(Some(FromAgent::Finished(it))) if it.is_at_work)
    }
}

/// Passes on the input, and commits it if it was whole. Completes only if it was of the wrong size.
async fn feed(
    mut input: Input,
    sender: link::Sender<ToAgent>,
    size: Option<u64>,
    cancel: &CancellationToken,
    sent: &mut u64,
) -> Failure {
    while let Some(bytes) = input.next().await {
        *sent += bytes.len() as u64;
        for chunk in bytes.chunks(CHUNK) {
            // Where the agent stops taking it, the agent says why.
            if sender.send(ToAgent::Input(chunk.to_vec())).await.is_err() {
                return pending().await;
            }
        }
    }
    if !cancel.is_cancelled() {
        if let Some(size) = size.filter(|size| size != sent) {
            return Failure::invalid(format!("the upload had {sent} bytes, not {size}"));
        }
        let _ = sender.send(ToAgent::Commit).await;
    }
    pending().await
}
