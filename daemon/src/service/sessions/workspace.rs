//! What commands and file operations have in common. They do not wait for a cell's turn.

use std::sync::Arc;
use std::time::{Duration, Instant};

use emberd_proto::api::{Failure, FailureKind, Measurement, Status};
use emberd_proto::link::{JobLimits, Report, WorkspaceOperation};

use super::installer::SessionInstaller;
use super::session::{Session, SessionUse};
use crate::sandbox::{Installer, OperationLimits, cancelled};
use crate::service::Service;
use crate::types::Streams;

/// How long the agent may take over an operation that is quick, starting its process included.
pub(super) const QUICK: Duration = Duration::from_mins(1);
/// For one that lasts as long as its client wants.
pub(super) const OPEN_ENDED: Duration = Duration::from_hours(365 * 24);
/// How many requests a session serves at once. Each holds buffers in its agent.
const MAX_AT_ONCE: usize = 256;

pub(super) struct Work {
    pub(super) operation: WorkspaceOperation,
    /// After this the agent counts as failed.
    pub(super) time: Duration,
    /// Whether the profile's limit on output applies.
    pub(super) is_capped: bool,
    /// Of the input, where the client has stated it.
    pub(super) size: Option<u64>,
}

impl Work {
    pub(super) fn new(operation: WorkspaceOperation, time: Duration) -> Self {
        Self { operation, time, is_capped: false, size: None }
    }
}

impl Service {
    /// Returns the agent's report, and how many bytes of input there were.
    pub(super) async fn work_in(
        &self,
        in_use: &SessionUse,
        Work { operation, time, is_capped, size }: Work,
        streams: Streams,
    ) -> Result<(Report, u64), Failure> {
        let (session, sandbox) = (in_use.session(), &in_use.sandbox);
        if session.state.lock().users > MAX_AT_ONCE {
            let message =
                format!("the session is serving {MAX_AT_ONCE} requests, which is the most");
            return Err(Failure::new(FailureKind::Busy, message));
        }
        let limits = OperationLimits {
            job_limits: JobLimits {
                timeout: time,
                cpu_timeout: None,
                memory_bytes: sandbox.memory_bytes,
            },
            // A granted folder may hold a file of any size, and no front keeps it in memory.
            file_bytes: if matches!(operation, WorkspaceOperation::Fs(_)) { u64::MAX } else { 0 },
            output_bytes: is_capped.then_some(sandbox.profile.limits.output_bytes),
            core: None,
        };
        let (may_install, deadline) = match operation {
            WorkspaceOperation::Run { may_install, .. } => {
                (may_install, Instant::now().checked_add(time.saturating_sub(QUICK)))
            }
            WorkspaceOperation::Follow { .. } => {
                (session.state.lock().installs_in_background, None)
            }
            _ => (false, None),
        };
        let events = streams.events.clone();
        let installer = SessionInstaller { service: self, in_use, events, deadline };
        let installer = may_install.then_some::<&dyn Installer>(&installer);
        let answer = tokio::select! {
            biased;
            () = session.ended() => return Err(session.ended_failure()),
            failure = session.suspended() => return Err(failure),
            answer = sandbox.handle().work(operation, size, &limits, streams, self.evicted(), installer) => answer,
        };
        if in_use.end_if_broken(answer.as_ref().err()) {
            return Err(session.ended_failure());
        }
        answer
    }

    pub(in crate::service) async fn measure(
        &self,
        session: &Arc<Session>,
        streams: Streams,
    ) -> Result<Measurement, Failure> {
        let work = Work::new(WorkspaceOperation::Measure, QUICK);
        let measured = self.complete(session, work, streams).await?.0.measurement;
        measured.ok_or_else(|| Failure::internal("the agent measured nothing"))
    }

    /// As [`Self::work_in`], for work that has no outcome of its own: being cancelled is a failure.
    pub(super) async fn complete(
        &self,
        session: &Arc<Session>,
        work: Work,
        mut streams: Streams,
    ) -> Result<(Report, u64), Failure> {
        let in_use = self.wake(session, &mut streams).await?;
        let (report, input_bytes) = self.work_in(&in_use, work, streams).await?;
        (report.outcome.status == Status::Ok).then_some((report, input_bytes)).ok_or_else(cancelled)
    }
}
