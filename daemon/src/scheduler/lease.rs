//! A request's hold on a sandbox from a profile's pool.

use std::sync::Arc;

use emberd_proto::api::Failure;

use super::factory::{Factory, PooledSandbox};
use super::pool::{self, ContainerId, Pool};
use super::taken_over;
use crate::environments::{Environment, EnvironmentMounts};
use crate::sandbox::Sandbox;
use crate::types::Owner;

pub struct ProfilePool(pub(super) Arc<Pool<Factory>>);

/// Dropping it gives the sandbox back. Its [taint](Sandbox::taint) decides the container's fate.
pub struct Lease(pub(super) Source);

pub(super) enum Source {
    Pool(pool::Lease<Factory>),
    EarlierDaemon(taken_over::Lease),
}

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
            let lease = Lease(Source::Pool(self.0.acquire(owner.clone(), preferred).await?));
            // A neighbour in a shared container may have raised an alert. Dropping this retires it.
            if lease.sandbox().taint().is_none() {
                return Ok(lease);
            }
        }
    }
}

impl Lease {
    fn get(&self) -> &PooledSandbox {
        match &self.0 {
            Source::Pool(lease) => lease.get(),
            Source::EarlierDaemon(lease) => &lease.sandbox,
        }
    }

    pub fn mounts(&self) -> &EnvironmentMounts {
        &self.get().mounts
    }

    pub fn sandbox(&self) -> &Sandbox {
        &self.get().sandbox
    }

    pub fn container(&self) -> Option<ContainerId> {
        match &self.0 {
            Source::Pool(lease) => Some(lease.container()),
            Source::EarlierDaemon(_) => None,
        }
    }

    /// The packages that the sandbox sees now.
    pub fn environment(&self) -> Option<Arc<Environment>> {
        self.get().mounts.current()
    }

    /// Gives the sandbox `environment`, unless it has that already.
    pub async fn attach(&self, environment: Option<&Arc<Environment>>) -> Result<(), Failure> {
        let Some(environment) = environment else { return Ok(()) };
        self.get().mounts.attach(self.sandbox(), environment).await
    }
}
