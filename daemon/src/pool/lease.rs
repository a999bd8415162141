//! A request's hold on the pool: first a place in the queue, then a sandbox.

use std::ops::Deref;
use std::sync::Arc;

use emberd_proto::Failure;
use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio::time::Instant;

use super::driver::{Answer, Driver};
use super::machine::{Condition, Event, Id, Ticket};
use super::{Lifecycle, Owner};

/// The use of a sandbox. Dropped without [`release`](Self::release), its container serves no more.
#[must_use = "dropping a lease destroys its container"]
pub struct Lease<L: Lifecycle> {
    driver: Arc<Driver<L>>,
    id: Id,
    sandbox: L::Sandbox,
    condition: Condition,
}

impl<L: Lifecycle> Lease<L> {
    /// Hands the sandbox back after a clean end, for its container to be recycled where the pool allows.
    pub fn release(mut self) {
        self.condition = Condition::Used;
    }
}

impl<L: Lifecycle> Deref for Lease<L> {
    type Target = L::Sandbox;

    fn deref(&self) -> &Self::Target {
        &self.sandbox
    }
}

impl<L: Lifecycle> Drop for Lease<L> {
    fn drop(&mut self) {
        let is_current = self.driver.lifecycle.take_back(&self.sandbox, true);
        let condition = if is_current { self.condition } else { Condition::Suspect };
        self.driver.handle(Event::Returned(self.id, condition));
    }
}

pub(super) async fn acquire<L: Lifecycle>(
    driver: &Arc<Driver<L>>,
    owner: Owner,
) -> Result<Lease<L>, Failure> {
    let began = Instant::now();
    let (ticket, answer) = driver.request(owner);
    let mut place = Place { driver, ticket, answer };
    let (id, sandbox) = (&mut place.answer).await.map_err(Failure::internal)??;
    driver.meters.wait_time.record(began.elapsed());
    Ok(Lease { driver: Arc::clone(driver), id, sandbox, condition: Condition::Suspect })
}

/// A place in the queue, given up on drop.
struct Place<'a, L: Lifecycle> {
    driver: &'a Arc<Driver<L>>,
    ticket: Ticket,
    answer: oneshot::Receiver<Answer<L>>,
}

impl<L: Lifecycle> Drop for Place<'_, L> {
    fn drop(&mut self) {
        let mut unread = self.answer.try_recv();
        if matches!(unread, Err(TryRecvError::Empty)) {
            self.driver.handle(Event::Cancelled(self.ticket));
            // A grant may have come in between. None can come now.
            unread = self.answer.try_recv();
        }
        if let Ok(Ok((id, sandbox))) = unread {
            self.driver.lifecycle.take_back(&sandbox, false);
            self.driver.handle(Event::Returned(id, Condition::Untouched));
        }
    }
}
