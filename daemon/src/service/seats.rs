//! The limit on live sandboxes, which runs and sessions share without starving each other.

use std::collections::HashMap;
use std::sync::Arc;

use emberd_proto::{Failure, FailureKind};
use parking_lot::Mutex;
use tokio::sync::{self, OwnedSemaphorePermit, Semaphore};

pub(super) struct Seats {
    limit: usize,
    queue: usize,
    shared: Arc<Semaphore>,
    runs: Arc<Kind>,
    sessions: Arc<Kind>,
    session_quota: Arc<Semaphore>,
    /// Runs that wait, by profile.
    waiting: Mutex<HashMap<String, u32>>,
}

/// Runs, or sessions.
#[derive(Default)]
struct Kind {
    /// Only its holder waits for a shared seat, so the two kinds take turns.
    front: sync::Mutex<()>,
    seated: sync::watch::Sender<usize>,
}

/// Held for as long as a sandbox lives.
pub(super) struct Seat {
    kind: Arc<Kind>,
    shared: Option<OwnedSemaphorePermit>,
    _quota: Option<OwnedSemaphorePermit>,
}

struct Waiting<'a>(&'a Seats, &'a str);

impl Seats {
    pub(super) fn new(limit: usize, queue: usize) -> Self {
        Self {
            limit,
            queue,
            shared: Semaphore::new(limit).into(),
            runs: Arc::default(),
            sessions: Arc::default(),
            session_quota: Semaphore::new(limit).into(),
            waiting: Mutex::default(),
        }
    }

    pub(super) async fn for_run(&self, profile: &str) -> Result<Seat, Failure> {
        let mut seat = std::pin::pin!(self.take(&self.runs, None));
        if let std::task::Poll::Ready(seat) = futures_util::poll!(&mut seat) {
            return Ok(seat);
        }
        let _waiting = self.join_queue(profile)?;
        Ok(seat.await)
    }

    pub(super) async fn for_session(&self) -> Result<Seat, Failure> {
        let quota = self.session_quota.clone().try_acquire_owned().map_err(|_| {
            let message =
                format!("the limit of {} sandboxes (max_sandboxes) is reached", self.limit);
            Failure::new(FailureKind::Busy, message)
                .with_hint("remove a session that you no longer need")
        })?;
        Ok(self.take(&self.sessions, Some(quota)).await)
    }

    pub(super) fn taken(&self) -> usize {
        *self.runs.seated.borrow() + *self.sessions.seated.borrow()
    }

    pub(super) fn waiting(&self, profile: &str) -> u32 {
        self.waiting.lock().get(profile).copied().unwrap_or(0)
    }

    /// A kind that has no sandbox gets one even where the other holds every seat.
    async fn take(&self, kind: &Arc<Kind>, quota: Option<OwnedSemaphorePermit>) -> Seat {
        let _front = kind.front.lock().await;
        let mut seated = kind.seated.subscribe();
        let shared = tokio::select! {
            biased;
            permit = self.shared.clone().acquire_owned() => permit.ok(),
            _ = seated.wait_for(|&seated| seated == 0) => None,
        };
        kind.seated.send_modify(|seated| *seated += 1);
        Seat { kind: kind.clone(), shared, _quota: quota }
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

impl Drop for Seat {
    fn drop(&mut self) {
        // The shared seat goes first, so that the next of this kind takes it and not the extra one.
        self.shared = None;
        self.kind.seated.send_modify(|seated| *seated -= 1);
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
    async fn sessions_that_hold_every_seat_leave_one_for_runs() {
        let seats = Seats::new(2, 1);
        let _sessions = [seats.for_session().await.unwrap(), seats.for_session().await.unwrap()];
        assert!(seats.for_session().await.is_err_and(|it| it.message.contains("limit of 2")));
        let run = seats.for_run("p").await.unwrap();
        let mut second = std::pin::pin!(seats.for_run("p"));
        assert!(second.as_mut().now_or_never().is_none());
        assert!(seats.for_run("p").await.is_err_and(|it| it.kind == FailureKind::Busy));
        drop(run);
        second.await.unwrap();
        assert_eq!(seats.waiting("p"), 0);
    }

    #[tokio::test]
    async fn a_session_does_not_wait_behind_a_queue_of_runs() {
        let seats = Seats::new(2, 9);
        let runs = [seats.for_run("p").await.unwrap(), seats.for_run("p").await.unwrap()];
        let mut queued: Vec<_> = (0..5).map(|_| Box::pin(seats.for_run("p"))).collect();
        assert!(queued.iter_mut().all(|run| run.now_or_never().is_none()));
        let _first = seats.for_session().await.unwrap();
        let mut second = std::pin::pin!(seats.for_session());
        assert!(second.as_mut().now_or_never().is_none());
        drop(runs);
        assert!(second.now_or_never().is_some());
    }
}
