//! One script in a fresh sandbox.

mod batch;

use std::time::Instant;

use emberd_proto::api::{Failure, Language, Outcome, RunRequest, Status};
use emberd_proto::link::{Job, ToAgent};
use emberd_proto::units::MIB;

pub use self::batch::{Batch, Verdict, check_batch_size};
use super::checks::{CheckOptions, Checked};
use super::packages::Dependencies;
use super::tools::Toolbox;
use super::{Caller, RequestRecord, Service, validation};
use crate::runtime::SandboxLimits;
use crate::sandbox::{OperationLimits, release_if_slow};
use crate::scheduler::{Lane, stopping};
use crate::telemetry::Front;
use crate::types::Streams;

impl Service {
    /// Runs a script as `python main.py`, in a sandbox that nobody has used.
    pub(super) async fn run(
        &self,
        caller: &Caller,
        mut request: RunRequest,
        streams: Streams,
        record: &mut RequestRecord,
    ) -> Result<Outcome, Failure> {
        let settings = self.settings();
        let profile = settings.profile_named(caller.profile(request.profile.as_deref())?)?;
        record.set_profile(&profile.name);
        let output_bytes = (!request.uncapped_output).then_some(profile.limits.output_bytes);
        let (lane, mut needs) = (lane(caller, &request), Dependencies::of(&request)?);
        let options = CheckOptions { format: request.format, lint: request.lint };
        let tools = Toolbox::new(std::mem::take(&mut request.tools), request.tool_timeout)?;
        let mut job = validation::job(&settings, profile, request)?;
        needs.add_for(job.language, profile)?;

        let queued = Instant::now();
        let checks = async {
            let (admitted, permit) = caller.enter(&self.admission, lane).await?;
            // The core comes first, so that those who wait for one take no container.
            admitted.await_core(&profile.name).await;
            let checked = if job.language == Language::Bash {
                Checked::default()
            } else {
                let checks = self.check_script(&caller.owner, profile, &mut job.code, options);
                release_if_slow(Some(&admitted), checks).await?.knowing(&tools)
            };
            Ok::<_, Failure>((checked, admitted, permit))
        };
        let checks = streams.cancel.run_until_cancelled(checks).await.transpose()?;
        let Some((checked, admitted, _permit)) = checks else {
            return Ok(Outcome::new(Status::Cancelled));
        };
        if let Some(rejection) = checked.rejection() {
            return Ok(rejection);
        }
        let acquire = async {
            self.check_python(profile, &needs).await?;
            let pool = self.pools.get(profile, &streams.events).await?;
            let (base, added, events) = (pool.environment(), &needs.requirements, &streams.events);
            let environment =
                self.pools.extend(&caller.owner, profile, base, added, events).await?;
            let permit = self.quota.for_run(&profile.name).await?;
            let lease = pool.acquire(&caller.owner).await?;
            lease.attach(environment.as_ref()).await?;
            Ok::<_, Failure>((lease, permit))
        };
        let acquire = async {
            let acquired = release_if_slow(Some(&admitted), Box::pin(acquire)).await?;
            admitted.await_core(&profile.name).await;
            Ok::<_, Failure>(acquired)
        };
        let (lease, _permit) = tokio::select! {
            biased;
            () = streams.cancel.cancelled() => return Ok(Outcome::new(Status::Cancelled)),
            acquired = acquire => acquired?,
            () = self.evicted().cancelled() => return Err(stopping()),
        };
        // The key may have been withdrawn during the wait.
        self.renew(caller)?;
        let sandbox = lease.sandbox();
        sandbox.set_limits(sandbox_limits(&job)).await?;
        let queue = queued.elapsed();

        let (job_limits, file_bytes) = (job.limits, profile.limits.disk_bytes);
        let limits =
            OperationLimits { job_limits, file_bytes, output_bytes, core: Some(&admitted) };
        let operation = ToAgent::Run(sandbox.id(), job);
        let events = streams.events.clone();
        let work = sandbox.perform(operation, &limits, streams, self.evicted());
        let report =
            tools.serve(&self.tool_calls, (&caller.owner, record), (sandbox, events), work).await;
        record.claim(sandbox.incidents());
        // Before the quota's permit, so that the next run finds this container on its way back.
        drop(lease);
        let mut outcome = checked.annotate(report?.outcome);
        outcome.usage.queue = queue;
        if outcome.status == Status::Ok {
            self.readiness.record(Ok(()));
        }
        Ok(outcome)
    }
}

fn lane(caller: &Caller, request: &RunRequest) -> Lane {
    match caller.source.front {
        Front::Probe => Lane::Interactive,
        _ if request.is_in_batch => Lane::Batch,
        _ => Lane::Single,
    }
}

/// A file for stdin is in memory too. A small one fits in the headroom of the usual hard limit.
fn sandbox_limits(job: &Job) -> SandboxLimits {
    let stdin_bytes = job.stdin_bytes.filter(|&bytes| bytes > 4 * MIB).unwrap_or(0);
    SandboxLimits { memory_bytes: job.limits.memory_bytes, checkpoints: false, stdin_bytes }
}
