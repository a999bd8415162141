//! The limit on live sandboxes, which runs and sessions share without starving each other.

use std::collections::HashMap;
use std::sync::Arc;

use emberd_proto::api::{Failure, FailureKind};
use parking_lot::Mutex;
use tokio::sync::{self, OwnedSemaphorePermit, Semaphore};

pub struct Quota {
    limit: usize,
    queue: usize,
    shared: Arc<Semaphore>,
    runs: Arc<Kind>,
    sessions: Arc<Kind>,
    session_slots: Arc<Semaphore>,
    /// Runs that wait, by profile.
    waiting: Mutex<HashMap<String, u32>>,
}

/// Runs, or sessions.
#[derive(Default)]
struct Kind {
    /// Only its holder waits for a shared permit, so the two kinds take turns.
    front: sync::Mutex<()>,
    live: sync::watch::Sender<usize>,
}

/// Held for as long as a sandbox lives.
pub struct QuotaPermit {
    kind: Arc<Kind>,
    shared: Option<OwnedSemaphorePermit>,
    _quota: Option<OwnedSemaphorePermit>,
}

struct Waiting<'a>(&'a Quota, &'a str);

impl Quota {
    pub fn new(limit: usize, queue: usize) -> Self {
        Self {
            limit,
            queue,
            shared: Semaphore::new(limit).into(),
            runs: Arc::default(),
            sessions: Arc::default(),
            session_slots: Semaphore::new(limit).into(),
            waiting: Mutex::default(),
        }
    }

    pub async fn for_run(&self, profile: &str) -> Result<QuotaPermit, Failure> {
        let mut permit = std::pin::pin!(self.take(&self.runs, None));
        if let std::task::Poll::Ready(permit) = futures_util::poll!(&mut permit) {
            return Ok(permit);
        }
        let _waiting = self.join_queue(profile)?;
        Ok(permit.await)
    }

    pub async fn for_session(&self) -> Result<QuotaPermit, Failure> {
        let quota = self.session_slots.clone().try_acquire_owned().map_err(|_| {
            let message =
                format!("the limit of {} sandboxes (max_sandboxes) is reached", self.limit);
            Failure::new(FailureKind::Busy, message)
                .with_hint("remove a session that you no longer need")
        })?;
        Ok(self.take(&self.sessions, Some(quota)).await)
    }

    /// For a session that already exists. It gets one even past a limit that has been lowered.
    pub fn for_earlier_session(&self) -> QuotaPermit {
        let [shared, quota] =
            [&self.shared, &self.session_slots].map(|it| it.clone().try_acquire_owned().ok());
        self.sessions.live.send_modify(|live| *live += 1);
        QuotaPermit { kind: self.sessions.clone(), shared, _quota: quota }
    }

    pub fn taken(&self) -> usize {
        *self.runs.live.borrow() + *self.sessions.live.borrow()
    }

    pub fn waiting(&self, profile: &str) -> u32 {
        self.waiting.lock().get(profile).copied().unwrap_or(0)
    }

    /// A kind that has no sandbox gets one even where the other holds every permit.
    async fn take(&self, kind: &Arc<Kind>, quota: Option<OwnedSemaphorePermit>) -> QuotaPermit {
        let _front = kind.front.lock().await;
        let mut live = kind.live.subscribe();
        let shared = tokio::select! {
            biased;
            permit = self.shared.clone().acquire_owned() => permit.ok(),
            _ = live.wait_for(|&live| live == 0) => None,
        };
        kind.live.send_modify(|live| *live += 1);
        QuotaPermit { kind: kind.clone(), shared, _quota: quota }
    }

    fn join_queue<'a>(&'a self, profile: &'a str) -> Result<Waiting<'a>, Failure> {
        let mut waiting = self.waiting.lock();
        if waiting.values().map(|&count| count as usize).sum::<usize>() >= self.queue {
            let message =
                format!("the queue is full: {} requests are waiting (pool.queue)", self.queue);
            return Err(Failure::new(FailureKind::Busy, message));
        }
        *waiting.entry(profile.to_owned()).or_default() += 1;
        Ok(Waiting(self, profile))
    }
}

impl Drop for QuotaPermit {
    fn drop(&mut self) {
        // The shared permit goes first, so that the next of this kind takes it and not the extra one.
        self.shared = None;
        self.kind.live.send_modify(|live| *live -= 1);
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.lock().entry(self.1.to_owned()).and_modify(|count| *count -= 1);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn sessions_that_hold_every_permit_leave_one_for_runs() {
        let quota = Quota::new(2, 1);
        let _sessions = [quota.for_session().await.unwrap(), quota.for_session().await.unwrap()];
        assert!(quota.for_session().await.is_err_and(|it| it.message.contains("limit of 2")));
        let run = quota.for_run("p").await.unwrap();
        let mut second = std::pin::pin!(quota.for_run("p"));
        assert!(second.as_mut().now_or_never().is_none());
        assert!(quota.for_run("p").await.is_err_and(|it| it.kind == FailureKind::Busy));
        drop(run);
        second.await.unwrap();
        assert_eq!(quota.waiting("p"), 0);
    }

    #[tokio::test]
    async fn a_session_does_not_wait_behind_a_queue_of_runs() {
        let quota = Quota::new(2, 9);
        let runs = [quota.for_run("p").await.unwrap(), quota.for_run("p").await.unwrap()];
        let mut queued: Vec<_> = (0..5).map(|_| Box::pin(quota.for_run("p"))).collect();
        assert!(queued.iter_mut().all(|run| run.now_or_never().is_none()));
        let _first = quota.for_session().await.unwrap();
        let mut second = std::pin::pin!(quota.for_session());
        assert!(second.as_mut().now_or_never().is_none());
        drop(runs);
        assert!(second.now_or_never().is_some());
    }
}
