//! A request's hold on a sandbox from a profile's pool.

use std::sync::Arc;

use emberd_proto::api::Failure;

use super::factory::Factory;
use super::pool::{self, ContainerId, Pool};
use crate::environments::Environment;
use crate::sandbox::Sandbox;
use crate::types::Owner;

pub struct ProfilePool(pub(super) Arc<Pool<Factory>>);

/// Dropping it gives the sandbox back. Its [taint](Sandbox::taint) decides the container's fate.
pub struct Lease(pool::Lease<Factory>);

impl ProfilePool {
    /// The profile's packages.
    pub fn environment(&self) -> Option<Arc<Environment>> {
        self.0.lifecycle().base()
    }

    /// Takes a sandbox, waiting in the queue if none is free. Safe to cancel.
    pub async fn acquire(&self, owner: &Owner) -> Result<Lease, Failure> {
        self.acquire_from(owner, None).await
    }

    /// As [`Self::acquire`], from the `preferred` container if that has a spare or is making one.
    pub async fn acquire_from(
        &self,
        owner: &Owner,
        preferred: Option<ContainerId>,
    ) -> Result<Lease, Failure> {
        loop {
            let lease = Lease(self.0.acquire(owner.clone(), preferred).await?);
            // A neighbour in a shared container may have raised an alert. Dropping this retires it.
            if lease.sandbox().taint().is_none() {
                return Ok(lease);
            }
        }
    }
}

impl Lease {
    pub fn sandbox(&self) -> &Sandbox {
        &self.0.get().sandbox
    }

    pub fn container(&self) -> Option<ContainerId> {
        Some(self.0.container())
    }

    /// The packages that the sandbox sees now.
    pub fn environment(&self) -> Option<Arc<Environment>> {
        self.0.get().mounts.current()
    }

    /// Gives the sandbox `environment`, unless it has that already.
    pub async fn attach(&self, environment: Option<&Arc<Environment>>) -> Result<(), Failure> {
        let Some(environment) = environment else { return Ok(()) };
        self.0.get().mounts.attach(self.sandbox(), environment).await
    }
}
