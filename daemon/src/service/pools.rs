//! A pool for each profile in use, and the probe that decides whether containers are recycled.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::sync::Arc;

use async_trait::async_trait;
use emberd_proto::link::ContainerLimits;
use emberd_proto::{Failure, FailureKind};
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::{ServiceStatus, job};
use crate::config::{Folder, Profile, Reuse, Settings};
use crate::pool::{Lifecycle, Pool, Shape};
use crate::runtime::{Blueprint, Container, Runtime};

pub(super) struct Pools {
    runtime: Arc<dyn Runtime>,
    shape: Shape,
    python_version: String,
    by_profile: Mutex<BTreeMap<String, Arc<Pool<Supply>>>>,
}

/// Makes one profile's containers.
pub(super) struct Supply {
    runtime: Arc<dyn Runtime>,
    blueprint: Blueprint,
}

impl Pools {
    /// Starts the default profile's pool.
    pub(super) async fn start(
        runtime: Arc<dyn Runtime>,
        settings: &Settings,
    ) -> Result<Self, Failure> {
        let profile = job::profile(settings, None)?;
        let (recycles, first) = match probe(&*runtime, profile, settings.reuse).await {
            Ok(probed) => probed,
            Err(failure) => {
                sweep(&*runtime).await;
                return Err(failure);
            }
        };
        let shape = Shape {
            settings: settings.pool,
            // Seats admit one sandbox past the limit where the other kind holds them all.
            max: settings.max_sandboxes + 1,
            recycles,
            parallel_starts: std::thread::available_parallelism().map_or(1, NonZero::get),
        };
        let python_version = first.python_version().to_owned();
        let pools = Self { runtime, shape, python_version, by_profile: Mutex::default() };
        pools.get_or_start(profile, Some(first));
        Ok(pools)
    }

    pub(super) fn get(&self, profile: &Profile) -> Arc<Pool<Supply>> {
        self.get_or_start(profile, None)
    }

    fn get_or_start(&self, profile: &Profile, first: Option<Container>) -> Arc<Pool<Supply>> {
        let mut pools = self.by_profile.lock();
        let pool = pools.entry(profile.name.clone()).or_insert_with(|| {
            let blueprint = blueprint(profile, self.shape.recycles);
            let supply = Supply { runtime: self.runtime.clone(), blueprint };
            Arc::new(Pool::new(profile.name.clone(), supply, self.shape, first))
        });
        pool.clone()
    }

    pub(super) fn status(&self) -> ServiceStatus {
        let reuse = if self.shape.recycles { Reuse::Recycle } else { Reuse::Never };
        ServiceStatus {
            runtime: self.runtime.name().to_owned(),
            reuse: reuse.name().to_owned(),
            limits: self.runtime.limiter().to_owned(),
            python_version: self.python_version.clone(),
            pools: self.by_profile.lock().values().map(|pool| pool.status()).collect(),
        }
    }

    pub(super) async fn shutdown(&self) {
        let pools: Vec<_> = self.by_profile.lock().values().cloned().collect();
        join_all(pools.iter().map(|pool| pool.shutdown())).await;
        sweep(&*self.runtime).await;
    }
}

async fn sweep(runtime: &dyn Runtime) {
    if let Err(error) = runtime.sweep().await {
        tracing::warn!("cannot clean up; the next start will: {error:#}");
    }
}

/// Starts a real container. Returns it, and whether it can be recycled.
async fn probe(
    runtime: &dyn Runtime,
    profile: &Profile,
    reuse: Option<Reuse>,
) -> Result<(bool, Container), Failure> {
    let start = async |recycles| Container::start(runtime, &blueprint(profile, recycles)).await;
    let recycles = reuse != Some(Reuse::Never);
    match start(recycles).await {
        Err(why) if reuse.is_none() && why.kind == FailureKind::Unavailable => {
            let container = start(false).await?;
            let fix = why.hint.as_deref().unwrap_or("allow nested user namespaces");
            tracing::warn!("using reuse = never, which is slower ({why}). For recycle: {fix}");
            Ok((false, container))
        }
        started => Ok((recycles, started?)),
    }
}

fn blueprint(profile: &Profile, recycles: bool) -> Blueprint {
    let limits = profile.limits;
    Blueprint {
        recycles,
        preload: profile.preload.clone(),
        env: Vec::new(),
        mounts: profile.grants.folders.iter().map(Folder::mount).collect(),
        network: profile.grants.network.clone(),
        limits: ContainerLimits {
            millicpus: limits.millicpus,
            processes: limits.processes,
            disk_bytes: limits.disk_bytes,
        },
        memory_bytes: limits.memory_bytes,
    }
}

#[async_trait]
impl Lifecycle for Supply {
    type Container = Container;

    async fn start(&self) -> Result<Container, Failure> {
        Container::start(&*self.runtime, &self.blueprint).await
    }

    async fn pause(&self, container: &Container) -> Result<(), Failure> {
        container.set_paused(true).await
    }

    async fn thaw(&self, container: &Container) -> Result<(), Failure> {
        container.set_paused(false).await
    }

    async fn recycle(&self, container: &Container) -> Result<(), Failure> {
        container.recycle().await
    }

    async fn died(&self, container: &Container) {
        container.died().await;
    }

    async fn destroy(&self, container: &Container) {
        container.destroy().await;
    }
}
