//! A request's hold on the pool: first a place in the queue, then a sandbox.

use std::sync::Arc;

use emberd_proto::api::Failure;
use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio::time::Instant;

use super::driver::{Answer, Driver};
use super::machine::{Condition, Event, Id, Ticket};
use super::{Lifecycle, Owner};

/// Names one of a pool's containers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ContainerId(Id);

/// The use of a sandbox, which goes back to the pool when this is dropped.
pub struct Lease<L: Lifecycle> {
    driver: Arc<Driver<L>>,
    id: Id,
    sandbox: L::Sandbox,
}

impl<L: Lifecycle> Lease<L> {
    pub fn get(&self) -> &L::Sandbox {
        &self.sandbox
    }

    pub fn container(&self) -> ContainerId {
        ContainerId(self.id)
    }
}

impl<L: Lifecycle> Drop for Lease<L> {
    fn drop(&mut self) {
        self.driver.take_back(self.id, &self.sandbox, Condition::Used);
    }
}

pub(super) async fn acquire<L: Lifecycle>(
    driver: &Arc<Driver<L>>,
    owner: Owner,
    preferred: Option<ContainerId>,
) -> Result<Lease<L>, Failure> {
    let began = Instant::now();
    let (ticket, answer) = driver.request(owner, preferred.map(|it| it.0));
    let mut entry = QueueEntry { driver, ticket, answer };
    let (id, sandbox) = (&mut entry.answer).await.map_err(Failure::internal)??;
    driver.metrics.wait_time.record(began.elapsed());
    Ok(Lease { driver: Arc::clone(driver), id, sandbox })
}

/// A place in the queue, given up on drop.
struct QueueEntry<'a, L: Lifecycle> {
    driver: &'a Arc<Driver<L>>,
    ticket: Ticket,
    answer: oneshot::Receiver<Answer<L>>,
}

impl<L: Lifecycle> Drop for QueueEntry<'_, L> {
    fn drop(&mut self) {
        let mut unread = self.answer.try_recv();
        if matches!(unread, Err(TryRecvError::Empty)) {
            self.driver.handle(Event::Cancelled(self.ticket));
            // A grant may have come in between. None can come now.
            unread = self.answer.try_recv();
        }
        if let Ok(Ok((id, sandbox))) = unread {
            self.driver.take_back(id, &sandbox, Condition::Untouched);
        }
    }
}
