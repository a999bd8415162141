//! One session: its place in a container, who is using it, and how it ended.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use emberd_proto::api::{Done, Failure, FailureKind, SessionInfo, SessionOptions};
use parking_lot::Mutex;
use tokio::sync::{self, Notify, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::idle;
use super::restart::{Notice, Storage};
use crate::config::Profile;
use crate::sandbox::{Sandbox, Taint, cancelled};
use crate::scheduler::{ContainerId, Lease, QuotaPermit};
use crate::service::checks::Imports;
use crate::types::Owner;

pub(in crate::service) struct Session {
    /// `None` for a sandbox that serves one cell.
    pub(super) id: Option<String>,
    pub(in crate::service) owner: Owner,
    pub(super) options: SessionOptions,
    /// Cancelled when whoever the session is tethered to has gone.
    pub(super) tether: CancellationToken,
    /// Held by a cell or an install. Its queue is first come, first served.
    pub(super) turn: sync::Mutex<()>,
    /// Held while the sandbox is being acquired, paused or resumed.
    pub(super) slot: sync::Mutex<Option<Arc<SessionSandbox>>>,
    pub(super) state: Mutex<SessionState>,
    /// For a fork: where its original ran, and so where it shares the most memory.
    pub(super) preferred_container: OnceLock<ContainerId>,
    pub(super) woken: Notify,
    pub(super) imports: Imports,
    /// Follows `state.info.is_suspended`, for requests to wait on.
    pub(super) is_suspended: watch::Sender<bool>,
    /// Locked before `state`.
    pub(super) storage: Mutex<Storage>,
    /// Cancelled once it is the next daemon's.
    pub(super) handed_over: CancellationToken,
    end: watch::Sender<Option<End>>,
}

/// A session's sandbox.
pub(in crate::service) struct SessionSandbox {
    pub(in crate::service) lease: Lease,
    pub(in crate::service) profile: Profile,
    /// Held by an install, since a command's does not wait for the session's turn.
    pub(in crate::service) installing: sync::Mutex<()>,
    pub(super) memory_bytes: u64,
    pub(super) idle_timeout: Duration,
    pub(super) permit: Mutex<Option<QuotaPermit>>,
    /// Cancelled once the permit is free.
    pub(super) released: CancellationToken,
}

pub(super) struct SessionState {
    pub(super) info: SessionInfo,
    pub(super) last_used: Instant,
    /// The totals of its cells, beside those in `info`.
    pub(super) wall: Duration,
    pub(super) peak_memory_bytes: u64,
    pub(super) users: usize,
    /// How many commands are running in the foreground.
    pub(super) commands: usize,
    /// Cancels the cell that is running.
    pub(super) running: Option<CancellationToken>,
    /// Whether the last cell was rejected or cancelled before the sandbox saw it.
    pub(super) skipped_last_cell: bool,
    /// Whether a background command has been started that may install packages.
    pub(super) installs_in_background: bool,
    pub(super) notice: Option<Notice>,
    pub(super) is_restoring: bool,
    /// Those of `execution_count` that ran in the session that it was forked from.
    pub(super) inherited_cells: u64,
}

#[derive(Debug, Clone)]
pub(super) enum End {
    Removed,
    Idle(Duration),
    LifetimeOver,
    Untethered,
    Failed(String),
    /// It never got a sandbox.
    NotCreated(Failure),
}

/// Keeps a session awake and unexpired.
pub(in crate::service) struct SessionUse {
    pub(in crate::service) sandbox: Arc<SessionSandbox>,
    count: UserCount,
}

struct UserCount(Arc<Session>);

impl SessionSandbox {
    pub(super) fn new(
        lease: Lease,
        permit: QuotaPermit,
        profile: Profile,
        memory_bytes: u64,
        idle_timeout: Duration,
    ) -> Self {
        let (permit, released) = (Some(permit).into(), CancellationToken::new());
        Self { lease, profile, installing: ().into(), memory_bytes, idle_timeout, permit, released }
    }

    pub(super) fn handle(&self) -> &Sandbox {
        self.lease.sandbox()
    }
}

impl Session {
    pub(super) fn new(
        id: Option<String>,
        owner: Owner,
        options: SessionOptions,
        tether: CancellationToken,
    ) -> Arc<Self> {
        let now = SystemTime::now();
        let info = SessionInfo {
            id: id.clone().unwrap_or_default(),
            profile: options.profile.clone().unwrap_or_default(),
            created_at: now,
            last_used: now,
            is_busy: false,
            is_paused: false,
            execution_count: 0,
            idle_timeout: Duration::ZERO,
            memory_bytes: options.memory_bytes.unwrap_or_default(),
            cpu: Duration::ZERO,
            ended: None,
            labels: options.labels.clone(),
            ends_at: options.lifetime.map(|lifetime| now + lifetime),
            is_suspended: false,
            suspend_at_end: options.suspend_at_end,
            resume_on_use: options.resume_on_use,
        };
        let state = SessionState {
            info,
            last_used: Instant::now(),
            wall: Duration::ZERO,
            peak_memory_bytes: 0,
            users: 0,
            commands: 0,
            running: None,
            skipped_last_cell: false,
            installs_in_background: false,
            notice: None,
            is_restoring: false,
            inherited_cells: 0,
        };
        Arc::new(Self {
            id,
            owner,
            options,
            tether,
            turn: ().into(),
            slot: None.into(),
            state: state.into(),
            preferred_container: OnceLock::new(),
            woken: Notify::new(),
            imports: Imports::default(),
            is_suspended: watch::Sender::new(false),
            storage: Storage::Pending(None).into(),
            handed_over: CancellationToken::new(),
            end: watch::Sender::new(None),
        })
    }

    pub(in crate::service) fn info(&self) -> SessionInfo {
        let state = self.state.lock();
        let ended = self.ending().map(|end| end.to_string());
        SessionInfo {
            is_busy: state.running.is_some() || state.commands > 0,
            ended,
            ..state.info.clone()
        }
    }

    /// Wakes the sandbox, or has `acquire` get one where there is none yet.
    pub(super) async fn wake(
        self: &Arc<Self>,
        acquire: impl Future<Output = Result<SessionSandbox, Failure>>,
    ) -> Result<SessionUse, Failure> {
        self.state.lock().users += 1;
        let count = UserCount(self.clone());
        let mut slot = self.slot.lock().await;
        if self.ending().is_some() {
            return Err(self.ended_failure());
        }
        self.check_not_suspended()?;
        let sandbox = match &*slot {
            Some(sandbox) => sandbox.clone(),
            None => slot.insert(self.start(acquire.await)?).clone(),
        };
        if self.state.lock().info.is_paused {
            if let Err(failure) = sandbox.handle().set_paused(false).await {
                self.end(End::Failed(failure.message));
                return Err(self.ended_failure());
            }
            self.state.lock().info.is_paused = false;
            self.woken.notify_one();
        }
        Ok(SessionUse { sandbox, count })
    }

    fn start(
        self: &Arc<Self>,
        acquired: Result<SessionSandbox, Failure>,
    ) -> Result<Arc<SessionSandbox>, Failure> {
        let sandbox = Arc::new(acquired.inspect_err(|why| self.end(End::NotCreated(why.clone())))?);
        let info = &mut self.state.lock().info;
        info.profile.clone_from(&sandbox.profile.name);
        // The wait for a sandbox does not count.
        info.ends_at = self.options.lifetime.map(|lifetime| SystemTime::now() + lifetime);
        (info.memory_bytes, info.idle_timeout) = (sandbox.memory_bytes, sandbox.idle_timeout);
        tokio::spawn(idle::watch(self.clone(), sandbox.clone()));
        Ok(sandbox)
    }

    pub(in crate::service) async fn remove(&self, force: bool) -> Result<Done, Failure> {
        if !force && self.info().is_busy {
            return Err(Failure::new(FailureKind::Conflict, "the session is running code")
                .with_hint("interrupt it first, or remove it with force"));
        }
        self.end(End::Removed);
        self.released().await;
        Ok(Done {})
    }

    pub(in crate::service) fn interrupt(&self) {
        self.state.lock().running.iter().for_each(CancellationToken::cancel);
    }

    /// The first reason given is the one that counts.
    pub(super) fn end(&self, why: End) {
        self.end.send_modify(|end| _ = end.get_or_insert(why));
    }

    pub(super) fn ending(&self) -> Option<End> {
        self.end.borrow().clone()
    }

    pub(super) async fn ended(&self) {
        let _ = self.end.subscribe().wait_for(Option::is_some).await;
    }

    /// Completes when a session that has ended no longer counts against any limit.
    async fn released(&self) {
        let released = self.slot.lock().await.as_ref().map(|sandbox| sandbox.released.clone());
        if let Some(released) = released {
            released.cancelled().await;
        }
    }

    pub(super) fn ended_failure(&self) -> Failure {
        let id = self.id.as_deref().unwrap_or_default();
        let (kind, end) = match self.ending().unwrap_or(End::Removed) {
            End::NotCreated(failure) => return failure,
            End::Removed => (FailureKind::NotFound, End::Removed),
            end => (FailureKind::Expired, end),
        };
        Failure::new(kind, format!("the session {id:?} {end}; its variables and files are gone"))
            .with_hint("make a new session, and run its earlier code again")
    }
}

impl SessionUse {
    /// Ends the session if its agent has failed, and returns whether it has.
    pub(super) fn end_if_broken(&self, cause: Option<&Failure>) -> bool {
        let is_broken = self.sandbox.handle().taint() == Some(Taint::AgentFault);
        if is_broken {
            let why = cause.map_or("its container failed", |failure| &failure.message);
            self.session().end(End::Failed(why.into()));
        }
        is_broken
    }

    pub(in crate::service) fn has_run_code(&self) -> bool {
        self.session().state.lock().info.execution_count > 0
    }

    pub(in crate::service) fn session(&self) -> &Session {
        &self.count.0
    }
}

impl Drop for UserCount {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.users -= 1;
        (state.last_used, state.info.last_used) = (Instant::now(), SystemTime::now());
        let has_no_sandbox = state.users == 0 && state.info.idle_timeout.is_zero();
        drop(state);
        // Without a sandbox it has no idle watcher, so nothing else would ever end it.
        if has_no_sandbox {
            self.0.end(End::NotCreated(cancelled()));
        }
    }
}

impl fmt::Display for End {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Removed => write!(formatter, "was removed"),
            Self::Idle(time) => write!(formatter, "expired after {} s idle", time.as_secs_f64()),
            Self::LifetimeOver => write!(formatter, "reached the end of its lifetime"),
            Self::Untethered => write!(formatter, "ended when its client left"),
            Self::Failed(why) => write!(formatter, "was lost: {why}"),
            Self::NotCreated(why) => write!(formatter, "could not be made: {why}"),
        }
    }
}
