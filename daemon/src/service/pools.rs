//! A pool for each profile in use, and the probe that decides whether containers are recycled.

use std::num::NonZero;
use std::sync::Arc;

use emberd_proto::{Event, Failure, FailureKind};
use futures_util::future::join_all;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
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
    targets: Mutex<Vec<(Profile, Arc<Target>)>>,
    /// `None` after the shutdown.
    by_profile: Mutex<Option<Vec<Entry>>>,
}

/// A profile that a reload has changed is another one, though it has the same name.
type Entry = (Profile, Arc<Pool<Supply>>);

fn find<T: Clone>(entries: &[(Profile, T)], profile: &Profile) -> Option<T> {
    entries.iter().find(|(known, _)| known == profile).map(|(_, value)| value.clone())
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
        let pools = Self {
            python_version: first.python_version().to_owned(),
            targets: Mutex::default(),
            by_profile: Some(Vec::new()).into(),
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
        let running = self.by_profile.lock().as_ref().and_then(|it| find(it, profile));
        if let Some(pool) = running
            && pool.lifecycle().base().is_none_or(|base| self.environments.is_current(&base))
        {
            return Ok(pool);
        }
        self.open(profile, self.base(profile, events).await?, None)
    }

    async fn base(
        &self,
        profile: &Profile,
        events: &mpsc::Sender<Event>,
    ) -> Result<Option<Arc<Environment>>, Failure> {
        // No key has this name, so no key's builds go first.
        let operator = Owner("the operator".into());
        self.extend(&operator, profile, None, &profile.packages, events).await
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
        self.environments.get(owner, &self.target(profile), base, added, events).await.map(Some)
    }

    pub(super) fn target(&self, profile: &Profile) -> Arc<Target> {
        let mut targets = self.targets.lock();
        find(&targets, profile).unwrap_or_else(|| {
            let blueprint = supply::bare_blueprint(profile, self.shape.recycles);
            let target = Arc::new(self.environments.target(self.runtime.clone(), blueprint));
            targets.push((profile.clone(), target.clone()));
            target
        })
    }

    pub(super) fn is_open(&self, name: &str) -> bool {
        self.by_profile.lock().iter().flatten().any(|(profile, _)| profile.name == name)
    }

    /// Proves that a container of `profile` can start.
    pub(super) async fn try_out(&self, profile: &Profile) -> Result<(), Failure> {
        let (unheard, _) = mpsc::channel(1);
        let base = self.base(profile, &unheard).await?;
        self.supply(profile, base).start().await?.destroy().await;
        Ok(())
    }

    /// Closes the pools of profiles that `settings` no longer have, once nobody uses them.
    pub(super) async fn retire_outdated(&self, settings: &Settings) {
        // The names of emberd's own profiles start with a dot.
        let is_current = |profile: &Profile| {
            profile.name.starts_with('.') || settings.profiles.get(&profile.name) == Some(profile)
        };
        self.targets.lock().retain(|(profile, _)| is_current(profile));
        let is_spent = |(profile, pool): &mut Entry| {
            !is_current(profile) && Arc::strong_count(pool) == 1 && pool.status().busy == 0
        };
        let spent: Vec<Entry> = self
            .by_profile
            .lock()
            .iter_mut()
            .flat_map(|all| all.extract_if(.., is_spent))
            .collect();
        join_all(spent.iter().map(|(_, pool)| pool.shutdown())).await;
    }

    fn supply(&self, profile: &Profile, base: Option<Arc<Environment>>) -> Supply {
        let Shape { recycles, capacity, .. } = self.shape;
        let blueprint = Blueprint { capacity, ..supply::blueprint(profile, recycles) };
        Supply::new(self.runtime.clone(), self.environments.clone(), blueprint, base)
    }

    fn open(
        &self,
        profile: &Profile,
        base: Option<Arc<Environment>>,
        first: Option<Furnished>,
    ) -> Result<Arc<Pool<Supply>>, Failure> {
        let mut pools = self.by_profile.lock();
        let pools = pools.as_mut().ok_or_else(activity::stopping)?;
        let pool = find(pools, profile).unwrap_or_else(|| {
            let supply = self.supply(profile, base.clone());
            let pool = Arc::new(Pool::new(profile.name.clone(), supply, self.shape, first));
            // Ahead of any older one of its name.
            let place = pools.partition_point(|(other, _)| other.name < profile.name);
            pools.insert(place, (profile.clone(), pool.clone()));
            pool
        });
        pool.lifecycle().set_base(base);
        Ok(pool)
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
            pools: pools.iter().flatten().map(|(_, pool)| pool.status()).collect(),
        }
    }

    pub(super) async fn engine_answers(&self) -> Option<bool> {
        self.runtime.engine_answers().await
    }

    pub(super) async fn shutdown(&self) {
        self.environments.stop().await;
        let pools = self.by_profile.lock().take().unwrap_or_default();
        join_all(pools.iter().map(|(_, pool)| pool.shutdown())).await;
        sweep(&*self.runtime).await;
    }
}

/// `pool.capacity`, or as many sandboxes as an agent could have the descriptors for.
fn capacity(settings: &Settings) -> u32 {
    const DESCRIPTORS_EACH: u64 = 32;
    let most = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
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
