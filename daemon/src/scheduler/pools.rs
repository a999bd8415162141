//! A pool for each profile in use, and the probe that decides whether containers are recycled.

use std::num::NonZero;
use std::sync::Arc;

use emberd_proto::api::{Event, Failure, FailureKind, PoolStatus};
use emberd_proto::link::SandboxId;
use futures_util::future::join_all;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::sync::mpsc;

use super::factory::{self, Factory, PooledContainer};
use super::lease::{Lease, ProfilePool, Source};
use super::networks::Networks;
use super::pool::{Lifecycle, Pool, Shape};
use super::taken_over::TakenOver;
use crate::config::{Profile, Reuse, Settings, Workspace};
use crate::environments::{Environment, EnvironmentMounts, Environments, Target};
use crate::runtime::{ContainerSpec, Location, Runtime};
use crate::sandbox::Container;
use crate::types::{Owner, Requirements};

pub struct Pools {
    runtime: Arc<dyn Runtime>,
    pub environments: Arc<Environments>,
    pub networks: Networks,
    shape: Shape,
    python_version: String,
    /// Each profile's Python.
    targets: Mutex<Vec<(Profile, Arc<Target>)>>,
    /// `None` after the shutdown.
    by_profile: Mutex<Option<Vec<Entry>>>,
    taken_over: TakenOver,
}

#[derive(Debug, Clone)]
pub struct RuntimeStatus {
    pub runtime: String,
    pub reuse: String,
    pub limits: String,
    pub python_version: String,
    pub pools: Vec<PoolStatus>,
}

pub fn stopping() -> Failure {
    Failure::unavailable("the daemon is stopping")
}

/// A profile that a reload has changed is another one, though it has the same name.
type Entry = (Profile, Arc<Pool<Factory>>);

fn find<T: Clone>(entries: &[(Profile, T)], profile: &Profile) -> Option<T> {
    entries.iter().find(|(known, _)| known == profile).map(|(_, value)| value.clone())
}

/// Who asks for a profile's own packages. No key has this name, so no key's builds go first.
fn operator() -> Owner {
    Owner("the operator".into())
}

impl Pools {
    /// Starts the default profile's pool, unless that would wait for packages. A failure leaves the
    /// `kept` containers alone.
    pub async fn start(
        runtime: Arc<dyn Runtime>,
        settings: &Settings,
        kept: &[Location],
    ) -> Result<Self, Failure> {
        let profile = settings.profile_named(None)?;
        let environments = Environments::open(&settings.packages)?;
        let capacity = if settings.reuse == Some(Reuse::Share) { capacity(settings) } else { 1 };
        let networks = Networks::new(settings);
        let probed = async {
            settings.profiles.values().try_for_each(|it| check_possible(&*runtime, it))?;
            let spec = if can_be_probed(profile) {
                factory::spec(profile, networks.of(profile)?, false)
            } else {
                factory::bare_spec(profile, false)
            };
            probe(&runtime, &environments, &ContainerSpec { capacity, ..spec }, settings.reuse)
                .await
        };
        let (recycles, first) = match probed.await {
            Ok(probed) => probed,
            Err(failure) => {
                sweep(&*runtime, kept).await;
                return Err(failure);
            }
        };
        let shape = Shape {
            settings: settings.pool,
            max: settings.max_sandboxes,
            // For the one sandbox that the quota gives runs while sessions fill it, or the reverse.
            overflow: 1,
            recycles,
            capacity,
            parallel_starts: std::thread::available_parallelism().map_or(1, NonZero::get),
        };
        let pools = Self {
            python_version: first.container.python_version().to_owned(),
            targets: Mutex::default(),
            by_profile: Some(Vec::new()).into(),
            taken_over: TakenOver::default(),
            runtime,
            environments,
            networks,
            shape,
        };
        if can_be_probed(profile) {
            pools.open(profile, None, Some(first))?;
        } else {
            first.container.destroy().await;
        }
        Ok(pools)
    }

    /// The profile's pool. Its packages are built first, where they have to be.
    pub async fn get(
        &self,
        profile: &Profile,
        events: &mpsc::Sender<Event>,
    ) -> Result<ProfilePool, Failure> {
        let running = self.by_profile.lock().as_ref().and_then(|it| find(it, profile));
        if let Some(pool) = running
            && pool.lifecycle().base().is_none_or(|base| self.environments.is_current(&base))
        {
            return Ok(ProfilePool(pool));
        }
        self.open(profile, Box::pin(self.base(profile, events)).await?, None).map(ProfilePool)
    }

    async fn base(
        &self,
        profile: &Profile,
        events: &mpsc::Sender<Event>,
    ) -> Result<Option<Arc<Environment>>, Failure> {
        let built = self.extend(&operator(), profile, None, &profile.packages, events).await;
        let Err(failure) = &built else { return built };
        let Some(earlier) = crate::config::earlier_packages(&profile.packages) else {
            return built;
        };
        let base = self.extend(&operator(), profile, None, &earlier, events).await?;
        tracing::warn!("the profile data has only the packages of the first release: {failure}");
        Ok(base)
    }

    /// What each build of a profile's own packages is doing.
    pub fn profile_builds(&self) -> Vec<String> {
        self.environments.steps(&operator())
    }

    /// The environment of `profile` that is `base` with `added`.
    pub async fn extend(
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

    pub fn target(&self, profile: &Profile) -> Arc<Target> {
        let mut targets = self.targets.lock();
        find(&targets, profile).unwrap_or_else(|| {
            let spec = factory::bare_spec(profile, self.shape.recycles);
            let target = Arc::new(self.environments.target(self.runtime.clone(), spec));
            targets.push((profile.clone(), target.clone()));
            target
        })
    }

    pub fn is_open(&self, name: &str) -> bool {
        self.by_profile.lock().iter().flatten().any(|(profile, _)| profile.name == name)
    }

    /// Proves that a container of `profile` can start.
    pub async fn try_out(&self, profile: &Profile) -> Result<(), Failure> {
        let (unheard, _) = mpsc::channel(1);
        let base = self.base(profile, &unheard).await?;
        self.factory(profile, base)?.start().await?.container.destroy().await;
        Ok(())
    }

    /// Closes the pools of profiles that `settings` no longer have, once nobody uses them.
    pub async fn retire_outdated(&self, settings: &Settings) {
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

    fn shape_for(&self, profile: &Profile) -> Shape {
        match profile.workspace {
            Workspace::Memory => self.shape,
            // A disk belongs to the container, so a second sandbox would find the first one's files.
            Workspace::Disk => Shape { recycles: false, capacity: 1, ..self.shape },
        }
    }

    fn factory(
        &self,
        profile: &Profile,
        base: Option<Arc<Environment>>,
    ) -> Result<Factory, Failure> {
        let Shape { recycles, capacity, .. } = self.shape_for(profile);
        check_possible(&*self.runtime, profile)?;
        let spec = factory::spec(profile, self.networks.of(profile)?, recycles);
        let spec = ContainerSpec { capacity, ..spec };
        Ok(Factory::new(self.runtime.clone(), self.environments.clone(), spec, base))
    }

    fn open(
        &self,
        profile: &Profile,
        base: Option<Arc<Environment>>,
        first: Option<PooledContainer>,
    ) -> Result<Arc<Pool<Factory>>, Failure> {
        let factory = self.factory(profile, base.clone())?;
        let mut pools = self.by_profile.lock();
        let pools = pools.as_mut().ok_or_else(stopping)?;
        let pool = find(pools, profile).unwrap_or_else(|| {
            let pool =
                Arc::new(Pool::new(profile.name.clone(), factory, self.shape_for(profile), first));
            // It goes ahead of any older pool of the same name.
            let place = pools.partition_point(|(other, _)| other.name < profile.name);
            pools.insert(place, (profile.clone(), pool.clone()));
            pool
        });
        pool.lifecycle().set_base(base);
        Ok(pool)
    }

    pub fn status(&self) -> RuntimeStatus {
        let reuse = match (self.shape.recycles, self.shape.capacity) {
            (false, _) => Reuse::Never,
            (true, 1) => Reuse::Recycle,
            (true, _) => Reuse::Share,
        };
        let pools = self.by_profile.lock();
        RuntimeStatus {
            runtime: self.runtime.name().to_owned(),
            reuse: reuse.name().to_owned(),
            limits: self.runtime.limiter().to_owned(),
            python_version: self.python_version.clone(),
            pools: pools.iter().flatten().map(|(_, pool)| pool.status()).collect(),
        }
    }

    /// The runtime's name, and the version of its own Python.
    pub fn runtime_and_python(&self) -> (&str, &str) {
        (self.runtime.name(), &self.python_version)
    }

    pub fn is_remote(&self) -> bool {
        self.runtime.is_remote()
    }

    pub async fn engine_answers(&self) -> Option<bool> {
        self.runtime.engine_answers().await
    }

    /// Looks after a container of an earlier daemon, and returns a lease for each of its `sandboxes`.
    pub fn take_over(
        &self,
        container: Container,
        sandboxes: Vec<(SandboxId, EnvironmentMounts)>,
    ) -> Vec<Lease> {
        let leases = self.taken_over.add(container, sandboxes);
        leases.into_iter().map(|lease| Lease(Source::EarlierDaemon(lease))).collect()
    }

    /// Destroys every container but those that have been handed over, which are at `kept`.
    pub async fn shutdown(&self, kept: &[Location]) {
        self.environments.stop().await;
        let pools = self.by_profile.lock().take().unwrap_or_default();
        let pooled = join_all(pools.iter().map(|(_, pool)| pool.shutdown()));
        tokio::join!(pooled, self.taken_over.shutdown());
        sweep(&*self.runtime, kept).await;
    }
}

/// `pool.capacity`, or as many sandboxes as an agent could have the descriptors for.
fn capacity(settings: &Settings) -> u32 {
    const DESCRIPTORS_EACH: u64 = 32;
    let most = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let fitting = u32::try_from(most / DESCRIPTORS_EACH).unwrap_or(u32::MAX);
    settings.pool.capacity.min(fitting.max(2))
}

async fn sweep(runtime: &dyn Runtime, kept: &[Location]) {
    if let Err(error) = runtime.sweep(kept).await {
        tracing::warn!("cannot clean up; the next start will: {error:#}");
    }
}

/// A copy of a folder would go out of date, and what a sandbox wrote to it would be lost.
fn check_possible(runtime: &dyn Runtime, profile: &Profile) -> Result<(), Failure> {
    let setting = match (&profile.grants.folders[..], profile.workspace) {
        // emberd's own profiles are granted only programs, which never change.
        _ if !runtime.is_remote() || profile.name.starts_with('.') => return Ok(()),
        ([], Workspace::Memory) => return Ok(()),
        ([], Workspace::Disk) => "`workspace = \"disk\"`",
        _ => "`folders`",
    };
    let why = format!(
        "the profile {} has {setting}, and the engine cannot see the daemon's files",
        profile.name
    );
    Err(Failure::invalid(why)
        .with_hint("send files with each request, or run the daemon on the engine's host"))
}

/// Preloads cannot be tried without their packages, and a container with a disk is never recycled.
fn can_be_probed(profile: &Profile) -> bool {
    profile.packages.is_empty() && profile.workspace == Workspace::Memory
}

/// Starts a real container. Returns it, and whether it can be recycled.
async fn probe(
    runtime: &Arc<dyn Runtime>,
    environments: &Arc<Environments>,
    spec: &ContainerSpec,
    reuse: Option<Reuse>,
) -> Result<(bool, PooledContainer), Failure> {
    let start = async |recycles| {
        let spec = ContainerSpec { recycles, ..spec.clone() };
        Factory::new(runtime.clone(), environments.clone(), spec, None).start().await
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
