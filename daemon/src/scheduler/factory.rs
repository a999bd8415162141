//! Makes one profile's containers.

use std::sync::Arc;

use async_trait::async_trait;
use emberd_proto::api::Failure;
use emberd_proto::link::ContainerLimits;
use parking_lot::Mutex;

use crate::config::{Folder, Profile, Workspace};
use crate::egress::Network;
use crate::environments::{Environment, EnvironmentMounts, Environments};
use crate::runtime::{ContainerSpec, Runtime};
use crate::sandbox::{Container, Sandbox};
use crate::scheduler::pool::Lifecycle;

pub(super) struct Factory {
    runtime: Arc<dyn Runtime>,
    environments: Arc<Environments>,
    spec: ContainerSpec,
    /// The profile's packages. A refresh replaces them.
    base: Mutex<Option<Arc<Environment>>>,
}

/// A container, with the environments that it has.
pub(super) struct PooledContainer {
    pub(super) container: Arc<Container>,
    mounts: EnvironmentMounts,
}

/// A sandbox, with the environments that it has.
pub(super) struct PooledSandbox {
    pub(super) sandbox: Sandbox,
    pub(super) mounts: EnvironmentMounts,
}

/// A container with the profile's Python and limits, and nothing else of it.
pub(super) fn bare_spec(profile: &Profile, recycles: bool) -> ContainerSpec {
    let limits = profile.limits;
    ContainerSpec {
        recycles,
        oci_runtime: profile.oci_runtime.clone(),
        capacity: 1,
        preload: Vec::new(),
        env: Vec::new(),
        python: profile.python.as_ref().map(|own| own.executable.clone()),
        mounts: profile.python.iter().flat_map(|own| own.closure.clone()).collect(),
        network: Network::default(),
        limits: ContainerLimits {
            millicpus: limits.millicpus,
            processes: limits.processes,
            disk_bytes: limits.disk_bytes,
        },
        has_disk: false,
        memory_bytes: limits.memory_bytes,
    }
}

pub(super) fn spec(profile: &Profile, network: Network, recycles: bool) -> ContainerSpec {
    let mut spec = bare_spec(profile, recycles);
    spec.preload.clone_from(&profile.preload);
    spec.mounts.extend(profile.grants.folders.iter().map(Folder::mount));
    spec.has_disk = profile.workspace == Workspace::Disk;
    spec.network = network;
    spec
}

impl Factory {
    pub(super) fn new(
        runtime: Arc<dyn Runtime>,
        environments: Arc<Environments>,
        spec: ContainerSpec,
        base: Option<Arc<Environment>>,
    ) -> Self {
        Self { runtime, environments, spec, base: base.into() }
    }

    pub(super) fn base(&self) -> Option<Arc<Environment>> {
        self.base.lock().clone()
    }

    pub(super) fn set_base(&self, base: Option<Arc<Environment>>) {
        *self.base.lock() = base;
    }
}

#[async_trait]
impl Lifecycle for Factory {
    type Container = PooledContainer;
    type Sandbox = PooledSandbox;

    async fn start(&self) -> Result<PooledContainer, Failure> {
        let mounts = self.environments.mounts(self.base(), self.spec.recycles)?;
        let mut spec = self.spec.clone();
        spec.mounts.extend(mounts.mounts());
        Ok(PooledContainer {
            container: Container::start(&*self.runtime, &spec).await?.into(),
            mounts,
        })
    }

    async fn pause(&self, pooled: &PooledContainer) -> Result<(), Failure> {
        pooled.container.set_paused(true).await
    }

    async fn thaw(&self, pooled: &PooledContainer) -> Result<(), Failure> {
        pooled.container.set_paused(false).await
    }

    fn lend(&self, pooled: &Arc<PooledContainer>) -> PooledSandbox {
        let sandbox = Sandbox::take(&pooled.container);
        PooledSandbox { sandbox, mounts: pooled.mounts.for_sandbox() }
    }

    fn take_back(&self, PooledSandbox { sandbox, mounts }: &PooledSandbox, is_used: bool) -> bool {
        sandbox.give_back(is_used);
        // Its profile's packages may have been refreshed.
        let is_current = mounts.base().map(|it| it.id()) == self.base().as_ref().map(|it| it.id());
        is_current && sandbox.taint().is_none()
    }

    async fn recycle(&self, pooled: &PooledContainer, is_pressed: bool) -> Result<(), Failure> {
        pooled.container.recycle(is_pressed).await
    }

    async fn died(&self, pooled: &PooledContainer) {
        pooled.container.died().await;
    }

    async fn destroy(&self, pooled: &PooledContainer) {
        pooled.container.destroy().await;
    }
}
