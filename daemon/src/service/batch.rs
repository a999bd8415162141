//! Many runs, each in a fresh sandbox, a few at a time.

use std::collections::BTreeMap;
use std::iter::Enumerate;
use std::sync::Arc;

use emberd_proto::{Failure, FailureKind, Outcome, Output, Script, Status};
use tokio::task::{AbortHandle, JoinSet};

use super::attempt::Attempt;
use super::{Call, Caller, Service};
use crate::config::Settings;

const MAX_RUNS: usize = 100_000;

/// How one run of a batch ended.
pub type Verdict = Result<(Outcome, Output), Failure>;

/// A batch in progress. It takes a script only when it can start it. Dropping it cancels the rest.
pub struct Batch<I> {
    service: Arc<Service>,
    caller: Caller,
    /// `None` once no more are to start.
    scripts: Option<Enumerate<I>>,
    stop_on_failure: bool,
    tasks: JoinSet<(usize, Verdict)>,
    running: BTreeMap<usize, AbortHandle>,
}

pub fn check_batch_size(runs: usize) -> Result<(), Failure> {
    if runs > MAX_RUNS {
        let message = format!("{runs} runs are over a batch's limit of {MAX_RUNS}");
        return Err(Failure::new(FailureKind::TooLarge, message));
    }
    Ok(())
}

impl Service {
    /// [`Service::run`], for a script whose input is in memory.
    pub fn start_run(self: &Arc<Self>, caller: Caller, script: Script) -> Call<Outcome> {
        let (service, (request, input)) = (self.clone(), script.into_parts());
        Call::start(input, |exchange| async move { service.run(&caller, request, exchange).await })
    }

    /// With `stop_on_failure`, a run that is not `ok` ends those after it. Those before it finish,
    /// so the first failure is the same however they were scheduled.
    pub fn batch<I: ExactSizeIterator<Item = Result<Script, Failure>>>(
        self: &Arc<Self>,
        caller: &Caller,
        scripts: I,
        stop_on_failure: bool,
    ) -> Result<Batch<I>, Failure> {
        check_batch_size(scripts.len())?;
        Ok(Batch {
            service: self.clone(),
            caller: caller.in_batch(),
            scripts: Some(scripts.enumerate()),
            stop_on_failure,
            tasks: JoinSet::new(),
            running: BTreeMap::new(),
        })
    }

    /// The runs that a batch has under way: enough to fill the cores though some sleep, and few
    /// enough to leave sandboxes for others.
    pub fn batch_width(&self) -> usize {
        let Settings { cores, max_sandboxes, .. } = *self.settings();
        (max_sandboxes / 2).clamp(cores, 4 * cores)
    }
}

impl<I: Iterator<Item = Result<Script, Failure>>> Batch<I> {
    /// The next run to end, with its position in the batch.
    pub async fn next(&mut self) -> Option<(usize, Verdict)> {
        loop {
            self.fill();
            let (index, verdict) = match self.tasks.join_next().await? {
                Ok(ended) => ended,
                Err(error) if error.is_cancelled() => continue,
                Err(error) => std::panic::resume_unwind(error.into_panic()),
            };
            if self.running.remove(&index).is_none() {
                continue;
            }
            let is_ok = verdict.as_ref().is_ok_and(|(outcome, _)| outcome.status == Status::Ok);
            if self.stop_on_failure && !is_ok {
                self.scripts = None;
                self.running.split_off(&index).values().for_each(AbortHandle::abort);
            }
            return Some((index, verdict));
        }
    }

    fn fill(&mut self) {
        while self.running.len() < self.service.batch_width()
            && let Some((index, script)) = self.scripts.as_mut().and_then(Iterator::next)
        {
            let call = script
                .and_then(|script| {
                    Ok(self.service.start_run(self.service.renew(&self.caller)?, script))
                })
                .map_err(|failure| Attempt::begin(&self.caller, "run").failed(failure));
            let verdict = async { call?.collect().await };
            self.running.insert(index, self.tasks.spawn(async move { (index, verdict.await) }));
        }
    }
}
