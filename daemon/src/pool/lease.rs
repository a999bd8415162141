//! A request's hold on the pool: first a place in the queue, then a container.

use std::ops::Deref;
use std::sync::Arc;

use emberd_proto::Failure;
use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio::time::Instant;

use super::driver::{Answer, Driver};
use super::machine::{Condition, Event, Id, Ticket};
use super::{Lifecycle, Owner};

/// The sole use of a container. Dropped without [`release`](Self::release), it is destroyed.
#[must_use = "dropping a lease destroys its container"]
pub struct Lease<L: Lifecycle> {
    driver: Arc<Driver<L>>,
    id: Id,
    container: Arc<L::Container>,
    condition: Condition,
}

impl<L: Lifecycle> Lease<L> {
    /// Hands the container back after a clean end, to be recycled where the pool allows.
    pub fn release(mut self) {
        self.condition = Condition::Used;
    }
}

impl<L: Lifecycle> Deref for Lease<L> {
    type Target = L::Container;

    fn deref(&self) -> &Self::Target {
        &self.container
    }
}

impl<L: Lifecycle> Drop for Lease<L> {
    fn drop(&mut self) {
        self.driver.handle(Event::Returned(self.id, self.condition));
    }
}

pub(super) async fn acquire<L: Lifecycle>(
    driver: &Arc<Driver<L>>,
    owner: Owner,
) -> Result<Lease<L>, Failure> {
    let began = Instant::now();
    let (ticket, answer) = driver.request(owner);
    let mut place = Place { driver, ticket, answer };
    let (id, container) = (&mut place.answer).await.map_err(Failure::internal)??;
    driver.meters.wait_time.record(began.elapsed());
    Ok(Lease { driver: Arc::clone(driver), id, container, condition: Condition::Suspect })
}

/// A place in the queue, given up on drop.
struct Place<'a, L: Lifecycle> {
    driver: &'a Arc<Driver<L>>,
    ticket: Ticket,
    answer: oneshot::Receiver<Answer<L::Container>>,
}

impl<L: Lifecycle> Drop for Place<'_, L> {
    fn drop(&mut self) {
        let mut unread = self.answer.try_recv();
        if matches!(unread, Err(TryRecvError::Empty)) {
            self.driver.handle(Event::Cancelled(self.ticket));
            // A grant may have come in between. None can come now.
            unread = self.answer.try_recv();
        }
        if let Ok(Ok((id, _))) = unread {
            self.driver.handle(Event::Returned(id, Condition::Untouched));
        }
    }
}
