//! Environments: sets of packages, locked, built once and mounted read-only.
//!
//! | Step | Where | Runs a package's code |
//! |---|---|---|
//! | Describe the Python (`target`) | a sandbox | no |
//! | Resolve, download and unpack wheels (`uv`) | the host | no |
//! | Build what has no wheel (`source`) | a sandbox | yes |
//! | Compile to bytecode (`build`) | a sandbox | no |
//! | List matplotlib's fonts (`build`) | a sandbox | yes |
//!
//! The `store` keeps the result, and `mounts` shows it to sandboxes.

pub mod archive;
mod build;
mod build_sandbox;
mod host;
mod inline;
mod mounts;
mod source;
mod store;
mod stored;
mod target;
mod tools;
mod tree;
mod uv;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use emberd_proto::api::{Event, Failure, FailureKind};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::build::Build;
use self::build_sandbox::BuildSandbox;
pub use self::inline::InlineMetadata;
pub use self::mounts::EnvironmentMounts;
use self::store::Held;
pub use self::store::{Listed, Record, Store};
pub use self::stored::{StoredEnvironment, StoredMounts};
pub use self::target::Target;
pub use self::tools::{Tool, Tools};
use crate::config::Packages;
use crate::fair_semaphore::FairSemaphore;
use crate::runtime::{ContainerSpec, Runtime};
use crate::types::Owner;
use crate::types::Requirements;

const PARALLEL_BUILDS: u32 = 4;
/// For each owner.
const MAX_WAITING_BUILDS: usize = 64;
/// How long a build may go without a line of progress.
const QUIET_TIME: Duration = Duration::from_secs(10);
/// How often to look whether another daemon has finished the same build.
const CLAIM_INTERVAL: Duration = Duration::from_millis(100);

/// An environment that stays in the store while this lives.
#[derive(Debug)]
pub struct Environment {
    tree: Held,
    key: String,
    record: Record,
    /// All that was asked of it, its base's requirements included.
    requirements: Requirements,
}

pub struct Environments {
    pub tools: Tools,
    pub store: Store,
    settings: Packages,
    /// The builds in progress, by key, each with the first to ask for it.
    builds: Mutex<HashMap<String, (Owner, watch::Receiver<State>)>>,
    build_slots: FairSemaphore,
    stopping: CancellationToken,
}

#[derive(Debug, Clone)]
enum State {
    Working(String),
    Done(Result<Arc<Environment>, Failure>),
}

/// Tells all who wait for a build what it is doing.
struct Progress(watch::Sender<State>);

impl Progress {
    fn say(&self, line: impl Into<String>) {
        self.0.send_replace(State::Working(line.into()));
    }
}

impl Environment {
    pub fn id(&self) -> &str {
        &self.record.environment
    }

    fn path(&self) -> &Path {
        &self.tree.path
    }
}

impl Environments {
    pub fn open(settings: &Packages) -> Result<Arc<Self>, Failure> {
        let store = Store::open(&settings.store).map_err(Failure::unavailable)?;
        debug_assert_eq!(store.trees(), settings.environments());
        let swept = store.clone();
        tokio::task::spawn_blocking(move || swept.sweep());
        Ok(Arc::new(Self {
            tools: Tools::new(settings),
            store,
            settings: settings.clone(),
            builds: Mutex::default(),
            build_slots: FairSemaphore::new(PARALLEL_BUILDS),
            stopping: CancellationToken::new(),
        }))
    }

    /// The Python of the containers that `runtime` makes to `spec`.
    pub fn target(&self, runtime: Arc<dyn Runtime>, spec: ContainerSpec) -> Target {
        let store = self.store.clone();
        Target::new(BuildSandbox::new(runtime, spec, store, self.settings.build_timeout))
    }

    /// How environments get into one new container.
    pub fn mounts(
        &self,
        base: Option<Arc<Environment>>,
        recycles: bool,
    ) -> Result<EnvironmentMounts, Failure> {
        let mounts = EnvironmentMounts::new(self.store.clone(), base, recycles);
        mounts.context("cannot write to the package store").map_err(Failure::unavailable)
    }

    /// False once `emberd env refresh` has asked for its requirements to be resolved anew.
    pub fn is_current(&self, environment: &Environment) -> bool {
        self.store.record(&environment.key).is_some_and(|it| it.environment == environment.id())
    }

    /// The environment that has `added` and, as far as that allows, all of `base` as it is.
    /// A build goes on even if all who wait for it leave.
    pub async fn get(
        self: &Arc<Self>,
        owner: &Owner,
        target: &Arc<Target>,
        base: Option<Arc<Environment>>,
        added: &Requirements,
        events: &mpsc::Sender<Event>,
    ) -> Result<Arc<Environment>, Failure> {
        let python = &target.identity().await.map_err(Failure::unavailable)?.name;
        let (base_id, wanted) = match &base {
            Some(base) => (base.id(), base.requirements.overridden_by(added)),
            None => ("", added.clone()),
        };
        let key = store::name_of(&[python, base_id, &wanted.to_string()]);
        if let Some(environment) = self.cached(&key, &wanted) {
            return Ok(environment);
        }
        let state = {
            let mut builds = self.builds.lock();
            if let Some((_, state)) = builds.get(&key) {
                state.clone()
            } else if builds.values().filter(|(requester, _)| requester == owner).count()
                >= MAX_WAITING_BUILDS
            {
                let message = format!("{MAX_WAITING_BUILDS} environments are waiting to be built");
                return Err(Failure::new(FailureKind::Busy, message));
            } else {
                let (progress, state) = watch::channel(State::Working("waiting to build".into()));
                builds.insert(key.clone(), (owner.clone(), state.clone()));
                let (environments, target) = (self.clone(), target.clone());
                let progress = Progress(progress);
                let build = Build { environments, target, key, wanted, base, progress };
                tokio::spawn(run_build(build, owner.clone()));
                state
            }
        };
        follow(state, events).await
    }

    /// What each build that `owner` began is doing.
    pub fn steps(&self, owner: &Owner) -> Vec<String> {
        let step = |(requester, state): &(Owner, watch::Receiver<State>)| match &*state.borrow() {
            State::Working(step) if requester == owner => Some(step.clone()),
            _ => None,
        };
        self.builds.lock().values().filter_map(step).collect()
    }

    /// Abandons every build.
    pub async fn stop(&self) {
        self.stopping.cancel();
        let builds: Vec<_> = self.builds.lock().values().cloned().collect();
        for (_, mut state) in builds {
            let _ = state.wait_for(|state| matches!(state, State::Done(_))).await;
        }
    }

    fn cached(&self, key: &str, wanted: &Requirements) -> Option<Arc<Environment>> {
        let record = self.store.record(key)?;
        let tree = self.store.hold(&record.environment)?;
        Some(Arc::new(Environment { tree, key: key.into(), record, requirements: wanted.clone() }))
    }
}

impl Target {
    pub async fn python_version(&self) -> Result<&str, Failure> {
        Ok(&self.identity().await.map_err(Failure::unavailable)?.version)
    }
}

/// Runs a build, and tells those who wait for it the result.
async fn run_build(build: Build, owner: Owner) {
    let Build { environments, key, wanted, progress, .. } = &build;
    let began = Instant::now();
    let built = tokio::select! {
        biased;
        () = environments.stopping.cancelled() => Err(Failure::unavailable("the daemon is stopping").into()),
        built = in_turn(&build, &owner) => built,
    };
    let outcome = if built.is_ok() { "built" } else { "failed" };
    metrics::counter!("emberd_environment_builds_total", "outcome" => outcome).increment(1);
    let (requirements, took) = (wanted.summary(), began.elapsed());
    tracing::info!(requirements, outcome, ?took, "an environment's build ended");
    let built = built.map_err(|error| match error.downcast_ref::<Failure>() {
        Some(failure) if failure.kind != FailureKind::Invalid => failure.clone(),
        _ => Failure::new(
            FailureKind::Unprocessable,
            error.context(format!("cannot install {requirements}")),
        ),
    });
    let built = built.map_err(|why| Failure { message: host::without_tokens(&why.message), ..why });
    let (store, most) = (environments.store.clone(), environments.settings.store_bytes);
    if let Ok(Err(error)) = tokio::task::spawn_blocking(move || store.shrink_to(most)).await {
        tracing::warn!("cannot shrink the package store: {error}");
    }
    environments.builds.lock().remove(key);
    progress.0.send_replace(State::Done(built));
}

/// Builds once few enough builds are running here, and no other daemon is building the same.
async fn in_turn(build: &Build, owner: &Owner) -> Result<Arc<Environment>> {
    let Build { environments, key, wanted, .. } = build;
    let _turn = environments.build_slots.take(owner, 1).await;
    let _claim = loop {
        match environments.store.try_claim(key)? {
            Some(claim) => break claim,
            None => sleep(CLAIM_INTERVAL).await,
        }
    };
    if let Some(environment) = environments.cached(key, wanted) {
        return Ok(environment);
    }
    let limit = environments.settings.build_timeout;
    let Ok(built) = timeout(limit, build.run()).await else {
        bail!("it took over `packages.build_timeout`, {limit:?}")
    };
    let (tree, record) = built?;
    environments.store.write_record(key, &record)?;
    Ok(Arc::new(Environment { tree, key: key.clone(), record, requirements: wanted.clone() }))
}

/// Passes on a build's progress until it ends.
async fn follow(
    mut state: watch::Receiver<State>,
    events: &mpsc::Sender<Event>,
) -> Result<Arc<Environment>, Failure> {
    let began = Instant::now();
    loop {
        let changed = timeout(QUIET_TIME, state.changed()).await;
        let now = state.borrow_and_update().clone();
        let line = match (now, changed) {
            (State::Done(built), _) => return built,
            (State::Working(line), Ok(Ok(()))) => line,
            (State::Working(line), Err(_)) => format!("{line} ({} s)", began.elapsed().as_secs()),
            (State::Working(_), Ok(Err(_))) => return Err(Failure::internal("the build was lost")),
        };
        // Progress is not worth waiting for a slow reader.
        let _ = events.try_send(Event::Progress(line));
    }
}
