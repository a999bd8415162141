//! Makes one profile's containers.

use std::ops::Deref;
use std::sync::Arc;

use async_trait::async_trait;
use emberd_proto::Failure;
use emberd_proto::link::ContainerLimits;
use parking_lot::Mutex;

use crate::config::{Folder, Profile};
use crate::egress::AllowList;
use crate::environments::{Environment, Environments, Shelf};
use crate::pool::Lifecycle;
use crate::runtime::{Blueprint, Container, Runtime, Sandbox};

pub(super) struct Supply {
    runtime: Arc<dyn Runtime>,
    environments: Arc<Environments>,
    blueprint: Blueprint,
    /// The profile's packages. A refresh replaces them.
    base: Mutex<Option<Arc<Environment>>>,
}

/// A container, with the environments that it has.
pub(super) struct Furnished {
    container: Arc<Container>,
    shelf: Shelf,
}

/// A sandbox, with the environments that it has.
pub(super) struct Rented {
    sandbox: Sandbox,
    pub(super) shelf: Shelf,
}

/// A container with the profile's Python and limits, and nothing else of it.
pub(super) fn bare_blueprint(profile: &Profile, recycles: bool) -> Blueprint {
    let limits = profile.limits;
    Blueprint {
        recycles,
        oci_runtime: profile.oci_runtime.clone(),
        capacity: 1,
        preload: Vec::new(),
        env: Vec::new(),
        python: profile.python.as_ref().map(|own| own.executable.clone()),
        mounts: profile.python.iter().flat_map(|own| own.closure.clone()).collect(),
        network: AllowList::default(),
        limits: ContainerLimits {
            millicpus: limits.millicpus,
            processes: limits.processes,
            disk_bytes: limits.disk_bytes,
        },
        memory_bytes: limits.memory_bytes,
    }
}

pub(super) fn blueprint(profile: &Profile, recycles: bool) -> Blueprint {
    let mut blueprint = bare_blueprint(profile, recycles);
    blueprint.preload.clone_from(&profile.preload);
    blueprint.mounts.extend(profile.grants.folders.iter().map(Folder::mount));
    blueprint.network = profile.grants.network.clone();
    blueprint
}

impl Supply {
    pub(super) fn new(
        runtime: Arc<dyn Runtime>,
        environments: Arc<Environments>,
        blueprint: Blueprint,
        base: Option<Arc<Environment>>,
    ) -> Self {
        Self { runtime, environments, blueprint, base: base.into() }
    }

    pub(super) fn base(&self) -> Option<Arc<Environment>> {
        self.base.lock().clone()
    }

    pub(super) fn set_base(&self, base: Option<Arc<Environment>>) {
        *self.base.lock() = base;
    }
}

impl Rented {
    /// Gives the sandbox `environment`, unless it has that already.
    pub(super) async fn attach(
        &self,
        environment: Option<&Arc<Environment>>,
    ) -> Result<(), Failure> {
        let Some(environment) = environment else { return Ok(()) };
        self.shelf.attach(&self.sandbox, environment).await
    }
}

impl Deref for Furnished {
    type Target = Container;

    fn deref(&self) -> &Container {
        &self.container
    }
}

impl Deref for Rented {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

#[async_trait]
impl Lifecycle for Supply {
    type Container = Furnished;
    type Sandbox = Rented;

    async fn start(&self) -> Result<Furnished, Failure> {
        let shelf = self.environments.shelf(self.base(), self.blueprint.recycles)?;
        let mut blueprint = self.blueprint.clone();
        blueprint.mounts.extend(shelf.mounts());
        Ok(Furnished {
            container: Container::start(&*self.runtime, &blueprint).await?.into(),
            shelf,
        })
    }

    async fn pause(&self, container: &Furnished) -> Result<(), Failure> {
        container.set_paused(true).await
    }

    async fn thaw(&self, container: &Furnished) -> Result<(), Failure> {
        container.set_paused(false).await
    }

    fn lend(&self, furnished: &Arc<Furnished>) -> Rented {
        Rented { sandbox: furnished.container.lend(), shelf: furnished.shelf.for_sandbox() }
    }

    fn take_back(&self, sandbox: &Rented, is_used: bool) -> bool {
        sandbox.give_back(is_used);
        // Its profile's packages may have been refreshed.
        sandbox.shelf.base().map(|base| base.id()) == self.base().as_ref().map(|base| base.id())
    }

    async fn recycle(&self, container: &Furnished, is_awaited: bool) -> Result<(), Failure> {
        container.recycle(is_awaited).await
    }

    async fn died(&self, container: &Furnished) {
        container.died().await;
    }

    async fn destroy(&self, container: &Furnished) {
        container.destroy().await;
    }
}
