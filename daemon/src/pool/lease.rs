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
        self.set_sound(true);
    }

    /// Says whether dropping the lease now would be a clean end.
    pub fn set_sound(&mut self, is_sound: bool) {
        self.condition = if is_sound { Condition::Used } else { Condition::Suspect };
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
        self.driver.take_back(self.id, &self.sandbox, self.condition);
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
            self.driver.take_back(id, &sandbox, Condition::Untouched);
        }
    }
}
