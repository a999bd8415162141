//! Keeps containers warm, and lends out their sandboxes. A container serves only one owner.
//!
//! Every decision is made by `machine`, which does no I/O and reads no clock. `driver` feeds it
//! events under one lock, and `worker`, a task for each container, makes the [`Lifecycle`] calls.

mod driver;
mod lease;
mod machine;
mod metrics;
#[cfg(test)]
mod tests;
mod worker;

use std::sync::Arc;

use async_trait::async_trait;
use emberd_proto::api::{Failure, PoolStatus};

use self::driver::Driver;
pub use self::lease::{ContainerId, Lease};
use self::machine::Event;
use crate::config::PoolSettings;
use crate::types::Owner;

/// What a pool needs done to its containers.
///
/// For one container the pool makes one call at a time, beside `died`. It drops a call that takes
/// too long or whose container dies, and then calls `destroy`.
#[async_trait]
pub trait Lifecycle: Send + Sync + 'static {
    type Container: Send + Sync + 'static;
    type Sandbox: Send + Sync + 'static;

    /// Starts a container with a spare sandbox waiting. Never dropped half-way, since that could
    /// leak the container, so it must bound its own time.
    async fn start(&self) -> Result<Self::Container, Failure>;

    async fn pause(&self, container: &Self::Container) -> Result<(), Failure>;

    async fn thaw(&self, container: &Self::Container) -> Result<(), Failure>;

    /// Takes the container's spare. Called under the pool's lock.
    fn lend(&self, container: &Arc<Self::Container>) -> Self::Sandbox;

    /// Leaves a sandbox for the next `recycle` or, if it is not used, as a spare again. Returns
    /// whether its container may serve further requests.
    fn take_back(&self, sandbox: &Self::Sandbox, is_used: bool) -> bool;

    /// Checks that nothing is left of the used sandboxes, and makes a spare where there is none.
    async fn recycle(&self, container: &Self::Container, is_pressed: bool) -> Result<(), Failure>;

    /// Completes if the container dies by itself.
    async fn died(&self, container: &Self::Container);

    /// Removes a container in any state: paused, dead, or still leased.
    async fn destroy(&self, container: &Self::Container);
}

/// How many containers a pool keeps, and what becomes of a used one.
#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub settings: PoolSettings,
    /// The most containers that exist at once, counting those on their way in or out.
    pub max: usize,
    /// Containers past `max`, started only for a request that finds every other one leased.
    pub overflow: usize,
    /// Whether a container may serve more than one request.
    pub recycles: bool,
    /// How many requests it may serve at once.
    pub capacity: u32,
    /// The most containers that start at once.
    pub parallel_starts: usize,
}

/// The containers of one profile. Dropping it begins a [shutdown](Self::shutdown).
pub struct Pool<L: Lifecycle> {
    driver: Arc<Driver<L>>,
}

impl<L: Lifecycle> Pool<L> {
    /// Begins to fill a pool on the current tokio runtime. `first` is a container already started.
    pub fn new(profile: String, lifecycle: L, shape: Shape, first: Option<L::Container>) -> Self {
        Self { driver: Driver::spawn(profile, lifecycle, shape, first) }
    }

    /// Takes a sandbox, waiting in the queue if none is free. Cancel-safe.
    /// It is from the `preferred` container if that has a spare, or is making one.
    pub async fn acquire(
        &self,
        owner: Owner,
        preferred: Option<ContainerId>,
    ) -> Result<Lease<L>, Failure> {
        lease::acquire(&self.driver, owner, preferred).await
    }

    pub fn status(&self) -> PoolStatus {
        self.driver.status()
    }

    pub fn lifecycle(&self) -> &L {
        &self.driver.lifecycle
    }

    /// Fails the waiters, and returns once every container is destroyed. It does not wait for
    /// leases: their containers are destroyed under them.
    pub async fn shutdown(&self) {
        self.driver.handle(Event::Close);
        self.driver.finished.cancelled().await;
    }
}

impl<L: Lifecycle> Drop for Pool<L> {
    fn drop(&mut self) {
        self.driver.handle(Event::Close);
    }
}
