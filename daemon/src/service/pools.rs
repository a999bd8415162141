//! A pool for each profile in use, and the probe that decides whether containers are recycled.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::sync::Arc;

use emberd_proto::{Event, Failure, FailureKind};
use futures_util::future::join_all;
use nix::sys::resource::{Resource, getrlimit};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::supply::{self, Furnished, Supply};
use super::{ServiceStatus, activity, job};
use crate::config::{Profile, Reuse, Settings};
use crate::environments::{Environment, Environments, Requirements, Target};
use crate::pool::{Lifecycle, Owner, Pool, Shape};
use crate::runtime::{Blueprint, Runtime};

pub(super) struct Pools {
    runtime: Arc<dyn Runtime>,
    pub(super) environments: Arc<Environments>,
    shape: Shape,
    python_version: String,
    /// Each profile's Python.
    targets: BTreeMap<String, Arc<Target>>,
    /// `None` after the shutdown.
    by_profile: Mutex<Option<BTreeMap<String, Arc<Pool<Supply>>>>>,
}

impl Pools {
    /// Starts the default profile's pool, unless that would wait for packages.
    pub(super) async fn start(
        runtime: Arc<dyn Runtime>,
        settings: &Settings,
    ) -> Result<Self, Failure> {
        let profile = job::profile(settings, None)?;
        let environments = Environments::open(&settings.packages)?;
        let capacity = if settings.reuse == Some(Reuse::Share) { capacity(settings) } else { 1 };
        let probed = probe(&runtime, &environments, profile, settings.reuse, capacity).await;
        let (recycles, first) = match probed {
            Ok(probed) => probed,
            Err(failure) => {
                sweep(&*runtime).await;
                return Err(failure);
            }
        };
        let shape = Shape {
            settings: settings.pool,
            max: settings.max_sandboxes,
            // For the seat that runs or sessions get where the other kind holds them all.
            overflow: 1,
            recycles,
            capacity,
            parallel_starts: std::thread::available_parallelism().map_or(1, NonZero::get),
        };
        let targets = settings.profiles.values().map(|profile| {
            let blueprint = supply::bare_blueprint(profile, recycles);
            (profile.name.clone(), Arc::new(environments.target(runtime.clone(), blueprint)))
        });
        let pools = Self {
            python_version: first.python_version().to_owned(),
            targets: targets.collect(),
            by_profile: Some(BTreeMap::new()).into(),
            runtime,
            environments,
            shape,
        };
        if profile.packages.is_empty() {
            pools.open(profile, None, Some(first))?;
        } else {
            first.destroy().await;
        }
        Ok(pools)
    }

    /// The profile's pool. Its packages are built first, where they have to be.
    pub(super) async fn get(
        &self,
        profile: &Profile,
        events: &mpsc::Sender<Event>,
    ) -> Result<Arc<Pool<Supply>>, Failure> {
        let running = self.by_profile.lock().as_ref().and_then(|it| it.get(&profile.name).cloned());
        if let Some(pool) = running
            && pool.lifecycle().base().is_none_or(|base| self.environments.is_current(&base))
        {
            return Ok(pool);
        }
        // No key has this name, so no key's builds go first.
        let operator = Owner("the operator".into());
        let base = self.extend(&operator, profile, None, &profile.packages, events).await?;
        self.open(profile, base, None)
    }

    /// The environment of `profile` that is `base` with `added`.
    pub(super) async fn extend(
        &self,
        owner: &Owner,
        profile: &Profile,
        base: Option<Arc<Environment>>,
        added: &Requirements,
        events: &mpsc::Sender<Event>,
    ) -> Result<Option<Arc<Environment>>, Failure> {
        if added.is_empty() {
            return Ok(base);
        }
        self.environments.get(owner, self.target(profile), base, added, events).await.map(Some)
    }

    pub(super) fn target(&self, profile: &Profile) -> &Arc<Target> {
        &self.targets[&profile.name]
    }

    fn open(
        &self,
        profile: &Profile,
        base: Option<Arc<Environment>>,
        first: Option<Furnished>,
    ) -> Result<Arc<Pool<Supply>>, Failure> {
        let mut pools = self.by_profile.lock();
        let entry = pools.as_mut().ok_or_else(activity::stopping)?.entry(profile.name.clone());
        let pool = entry.or_insert_with(|| {
            let Shape { recycles, capacity, .. } = self.shape;
            let blueprint = Blueprint { capacity, ..supply::blueprint(profile, recycles) };
            let (runtime, environments) = (self.runtime.clone(), self.environments.clone());
            let supply = Supply::new(runtime, environments, blueprint, base.clone());
            Arc::new(Pool::new(profile.name.clone(), supply, self.shape, first))
        });
        pool.lifecycle().set_base(base);
        Ok(pool.clone())
    }

    pub(super) fn status(&self) -> ServiceStatus {
        let reuse = match (self.shape.recycles, self.shape.capacity) {
            (false, _) => Reuse::Never,
            (true, 1) => Reuse::Recycle,
            (true, _) => Reuse::Share,
        };
        let pools = self.by_profile.lock();
        ServiceStatus {
            runtime: self.runtime.name().to_owned(),
            reuse: reuse.name().to_owned(),
            limits: self.runtime.limiter().to_owned(),
            python_version: self.python_version.clone(),
            pools: pools.iter().flat_map(BTreeMap::values).map(|pool| pool.status()).collect(),
        }
    }

    pub(super) async fn engine_answers(&self) -> Option<bool> {
        self.runtime.engine_answers().await
    }

    pub(super) async fn shutdown(&self) {
        self.environments.stop().await;
        let pools = self.by_profile.lock().take().unwrap_or_default();
        join_all(pools.values().map(|pool| pool.shutdown())).await;
        sweep(&*self.runtime).await;
    }
}

/// `pool.capacity`, or as many sandboxes as an agent could have the descriptors for.
fn capacity(settings: &Settings) -> u32 {
    const DESCRIPTORS_EACH: u64 = 32;
    let most = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(_, hard)| hard);
    let fitting = u32::try_from(most / DESCRIPTORS_EACH).unwrap_or(u32::MAX);
    settings.pool.capacity.min(fitting.max(2))
}

async fn sweep(runtime: &dyn Runtime) {
    if let Err(error) = runtime.sweep().await {
        tracing::warn!("cannot clean up; the next start will: {error:#}");
    }
}

/// Starts a real container. Returns it, and whether it can be recycled.
async fn probe(
    runtime: &Arc<dyn Runtime>,
    environments: &Arc<Environments>,
    profile: &Profile,
    reuse: Option<Reuse>,
    capacity: u32,
) -> Result<(bool, Furnished), Failure> {
    // Preloads cannot be tried without their packages.
    let blueprint =
        if profile.packages.is_empty() { supply::blueprint } else { supply::bare_blueprint };
    let start = async |recycles| {
        let blueprint = Blueprint { capacity, ..blueprint(profile, recycles) };
        Supply::new(runtime.clone(), environments.clone(), blueprint, None).start().await
    };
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
