//! One script in a fresh sandbox.

use std::time::Instant;

use emberd_proto::link::ToAgent;
use emberd_proto::{Failure, Outcome, RunRequest, Status};

use super::attempt::Attempt;
use super::checks::Wishes;
use super::install::Needs;
use super::relay::{Relayed, Terms, relay};
use super::{Caller, Exchange, Service, activity, job};
use crate::runtime::Room;

impl Service {
    /// Runs a script as `python main.py`, in a sandbox that nobody has used.
    pub async fn run(
        &self,
        caller: &Caller,
        request: RunRequest,
        exchange: Exchange,
    ) -> Result<Outcome, Failure> {
        let mut attempt = Attempt::of_run(caller, &request);
        let answer = self.perform(caller, request, exchange, &mut attempt).await;
        if answer.as_ref().is_ok_and(|outcome| outcome.status == Status::Ok) {
            self.readiness.record(Ok(()));
        }
        attempt.end_run(answer)
    }

    async fn perform(
        &self,
        caller: &Caller,
        request: RunRequest,
        exchange: Exchange,
        attempt: &mut Attempt,
    ) -> Result<Outcome, Failure> {
        let _work = self.activity.begin()?;
        let settings = self.settings();
        let profile = job::profile(&settings, caller.profile(request.profile.as_deref())?)?;
        attempt.set_profile(&profile.name);
        let uncapped_output = request.uncapped_output;
        let needs = Needs::of(&request)?;
        let wishes = Wishes { format: request.format, lint: request.lint };
        let mut job = job::job(&settings, profile, request)?;
        let file_bytes = job.files.iter().map(|file| file.size).reduce(u64::saturating_add);

        let queued = Instant::now();
        let checks = async {
            let place = self.admission.enter(caller, caller.lane).await?;
            // The core comes first, so that those who wait for one take no container.
            place.await_core(&profile.name).await;
            let checks = self.check_script(&caller.owner, profile, &mut job.code, wishes);
            Ok::<_, Failure>((place.aside(checks).await?, place))
        };
        let checks = exchange.cancel.run_until_cancelled(checks).await.transpose()?;
        let Some((checked, place)) = checks else {
            return Ok(Outcome::new(Status::Cancelled));
        };
        if let Some(rejection) = checked.rejection() {
            return Ok(rejection);
        }
        let sandbox = async {
            self.check_python(profile, &needs).await?;
            let pool = self.pools.get(profile, &exchange.events).await?;
            let base = pool.lifecycle().base();
            let (added, events) = (&needs.requirements, &exchange.events);
            let environment =
                self.pools.extend(&caller.owner, profile, base, added, events).await?;
            let seat = self.seats.for_run(&profile.name).await?;
            let mut container = pool.acquire(caller.owner.clone()).await?;
            // Until code runs, a cancel need not cost the container.
            container.set_sound(true);
            container.attach(environment.as_ref()).await?;
            Ok::<_, Failure>((container, seat))
        };
        let admitted = async {
            let sandbox = place.aside(sandbox).await?;
            place.await_core(&profile.name).await;
            Ok::<_, Failure>(sandbox)
        };
        let (mut container, _seat) = tokio::select! {
            biased;
            () = exchange.cancel.cancelled() => return Ok(Outcome::new(Status::Cancelled)),
            admitted = admitted => admitted?,
            () = self.activity.evicted.cancelled() => return Err(activity::stopping()),
        };
        // It may have waited for long.
        self.renew(caller)?;
        container.set_sound(false);
        container.allow(Room::of(job.budget.memory_bytes)).await?;
        let queue = queued.elapsed();

        let (budget, limits, place) = (job.budget, profile.limits, Some(&place));
        let terms = Terms { budget, limits, uncapped_output, file_bytes, place };
        let operation = ToAgent::Run(container.id(), job);
        let Relayed { answer, is_sound } =
            relay(&container, operation, &terms, exchange, &self.activity.evicted).await;
        attempt.claim(&container.incidents);
        let is_spoiled = answer.as_ref().is_ok_and(|it| container.is_spoiled_by(&it.outcome));
        if is_sound && !is_spoiled && !container.incidents.is_suspect() {
            container.release();
        }
        let mut outcome = checked.annotate(answer?.outcome);
        outcome.usage.queue = queue;
        Ok(outcome)
    }
}
