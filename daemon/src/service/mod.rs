//! The one API behind every front. All policy is here.

mod activity;
mod api;
mod capture;
mod checks;
mod dispatch;
mod folders;
mod gauges;
mod health;
mod keys;
mod packages;
mod record;
mod reload;
mod runs;
mod secrets;
mod sessions;
mod tools;
mod validation;

use std::sync::Arc;
use std::time::Duration;

use emberd_proto::api::Failure;
use parking_lot::RwLock;
use tokio_util::sync::CancellationToken;

use self::activity::Activity;
pub use self::activity::Work;
pub use self::api::{Api, Call};
pub use self::capture::{Capture, Captured, CapturedDisplay, CapturedFile};
use self::health::Readiness;
pub use self::keys::Caller;
use self::keys::Keys;
pub use self::record::{RequestRecord, RequestSource};
use self::reload::History;
pub use self::reload::is_reloadable;
pub use self::runs::{Batch, Verdict, check_batch_size};
pub use self::sessions::{
    Sessions, Snapshots, TetherGuard, check_id, end_waiting_sessions, has_waiting_sessions,
};
pub use self::tools::ToolCalls;
use crate::config::Settings;
use crate::scheduler::{Admission, Pools, Quota, RuntimeStatus};
use crate::types::Owner;
use crate::{runtime, spool};

pub struct Service {
    /// A reload replaces them whole. A request keeps those that it began with.
    settings: RwLock<Arc<Settings>>,
    history: tokio::sync::Mutex<History>,
    pools: Pools,
    keys: Keys,
    admission: Admission,
    readiness: Readiness,
    quota: Quota,
    sessions: Sessions,
    snapshots: Snapshots,
    store: Arc<sessions::Store>,
    tool_calls: ToolCalls,
    activity: Activity,
    data_failure: parking_lot::Mutex<packages::BuildFailure>,
}

impl Service {
    /// Returns once a first container has proved that sandboxes can be made. The caller must hold
    /// the socket's lock, since this takes over the sessions of any other daemon with that socket, and
    /// removes its other containers.
    pub async fn start(mut settings: Settings) -> Result<Arc<Self>, Failure> {
        let written = settings.profiles.clone();
        secrets::check(&settings)?;
        // First, since any sandboxes of an earlier daemon are frozen once it is open.
        let (store, mut found) = sessions::Store::open(&settings).await?;
        let secret_files = folders::secret_files(&settings);
        let granted = folders::vet(&mut settings, &[], &secret_files)?;
        for session in &mut found {
            session.keep_from(&granted);
        }
        let kept: Vec<_> = found.iter().filter_map(sessions::Found::location).collect();
        let runtime = runtime::open(&settings, &kept).await?;
        packages::trust_ca_file(&mut settings)?;
        spool::use_folder(settings.state_dir.clone());
        runtime::nix::realise_all(&mut settings).await?;
        let pools = Pools::start(runtime, &settings, &kept).await?;
        let quota = Quota::new(settings.max_sandboxes, settings.pool.queue);
        let service = Self {
            keys: Keys::new(&settings),
            snapshots: Snapshots::new(&settings),
            admission: Admission::new(&settings),
            readiness: Readiness::default(),
            settings: Arc::new(settings).into(),
            history: History { written, granted }.into(),
            pools,
            quota,
            sessions: Sessions::default(),
            store,
            tool_calls: ToolCalls::default(),
            activity: Activity::default(),
            data_failure: None.into(),
        };
        let RuntimeStatus { runtime, reuse, limits, python_version: python, .. } = service.status();
        tracing::info!(runtime, reuse, limits, python, "sandboxes are ready");
        let service = Arc::new(service);
        Box::pin(service.take_over_sessions(found)).await;
        service.warm_up();
        service.start_upkeep();
        Ok(service)
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.read().clone()
    }

    pub fn has_keys(&self) -> bool {
        !self.keys.is_empty()
    }

    pub fn holder_of(&self, key: &[u8]) -> Option<Caller> {
        self.keys.holder_of(key)
    }

    /// Everyone who can come from the network.
    pub fn callers(&self) -> Vec<Caller> {
        self.keys.callers()
    }

    /// What a caller from the network may do now: its key may have changed since it connected.
    pub fn renew(&self, caller: &Caller) -> Result<Caller, Failure> {
        self.keys.renew(caller)
    }

    /// The caller whose sessions are `owner`'s.
    pub fn caller_named(&self, owner: &Owner) -> Option<Caller> {
        self.keys.named(owner)
    }

    pub fn sessions(&self) -> &Sessions {
        &self.sessions
    }

    pub fn snapshots(&self) -> &Snapshots {
        &self.snapshots
    }

    /// Has a shutdown wait until the result is dropped.
    pub fn begin_work(&self) -> Result<Work<'_>, Failure> {
        self.activity.begin()
    }

    /// Cancelled when a shutdown waits no longer for the work in progress.
    pub fn evicted(&self) -> &CancellationToken {
        &self.activity.evicted
    }

    /// Fails where no new work may begin.
    pub fn check_open(&self) -> Result<(), Failure> {
        self.activity.check_open()
    }

    pub fn status(&self) -> RuntimeStatus {
        let mut status = self.pools.status();
        // After a reload two pools may have one name. Waiting requests count for the first, the newer.
        for named in status.pools.chunk_by_mut(|one, other| one.profile == other.profile) {
            let pool = &mut named[0];
            pool.queued +=
                self.admission.waiting(&pool.profile) + self.quota.waiting(&pool.profile);
        }
        status
    }

    /// How long the service has had no work, or `None` while it has some.
    pub fn idle_for(&self) -> Option<Duration> {
        self.activity.idle_for().filter(|_| self.sessions.is_empty() && self.snapshots.is_empty())
    }

    /// Refuses new work, lets what is running finish for a while, and destroys every container. If it
    /// then `keeps_sessions`, theirs are left for the next daemon.
    pub async fn shutdown(&self, keeps_sessions: impl FnOnce() -> bool) {
        self.activity.drain(self.settings().drain_timeout).await;
        let keeps_sessions = keeps_sessions();
        let kept = if keeps_sessions { self.hand_over_sessions().await } else { Vec::new() };
        self.sessions.end_all();
        self.pools.shutdown(&kept).await;
        if !keeps_sessions {
            self.store.clone().clear().await;
        }
    }
}
