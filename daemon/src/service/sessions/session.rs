//! One session: its place in a container, who is using it, and how it ended.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use emberd_proto::session::{SessionInfo, SessionOptions};
use emberd_proto::{Failure, FailureKind};
use parking_lot::Mutex;
use tokio::sync::{self, Notify, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::keeper;
use crate::config::Profile;
use crate::pool::{Lease, Owner};
use crate::service::checks::Imports;
use crate::service::seats::Seat;
use crate::service::supply::Supply;

pub(in crate::service) struct Session {
    /// `None` for a sandbox that serves one cell.
    pub(super) id: Option<String>,
    pub(in crate::service) owner: Owner,
    pub(super) options: SessionOptions,
    /// Cancelled when whoever the session is tethered to has gone.
    pub(super) tether: CancellationToken,
    /// Held by a cell or an install. Its queue is first come, first served.
    pub(super) turn: sync::Mutex<()>,
    /// Held while the sandbox is being got, paused or woken.
    pub(super) home: sync::Mutex<Option<Arc<Tenancy>>>,
    pub(super) facts: Mutex<Facts>,
    pub(super) woken: Notify,
    pub(super) imports: Imports,
    end: watch::Sender<Option<End>>,
}

/// A session's sandbox.
pub(in crate::service) struct Tenancy {
    pub(in crate::service) container: Lease<Supply>,
    pub(in crate::service) profile: Profile,
    pub(super) memory_bytes: u64,
    pub(super) idle_timeout: Duration,
    pub(super) seat: Mutex<Option<Seat>>,
    /// Cancelled once the seat is free.
    pub(super) vacated: CancellationToken,
}

pub(super) struct Facts {
    pub(super) info: SessionInfo,
    pub(super) last_used: Instant,
    /// The totals of its cells, beside those in `info`.
    pub(super) wall: Duration,
    pub(super) peak_memory_bytes: u64,
    pub(super) visitors: usize,
    /// Cancels the cell that is running.
    pub(super) running: Option<CancellationToken>,
    /// Whether the container must not be recycled.
    pub(super) is_spoiled: bool,
    /// Whether the last cell was rejected or cancelled before the sandbox saw it.
    pub(super) skipped_last_cell: bool,
}

#[derive(Debug, Clone)]
pub(super) enum End {
    Removed,
    Idle(Duration),
    Untethered,
    Failed(String),
    /// It never got a sandbox.
    Unborn(Failure),
}

/// Keeps a session awake and unexpired.
pub(in crate::service) struct Visit {
    pub(in crate::service) tenancy: Arc<Tenancy>,
    presence: Presence,
}

struct Presence(Arc<Session>);

impl Tenancy {
    pub(super) fn new(
        container: Lease<Supply>,
        seat: Seat,
        profile: Profile,
        memory_bytes: u64,
        idle_timeout: Duration,
    ) -> Self {
        let (seat, vacated) = (Some(seat).into(), CancellationToken::new());
        Self { container, profile, memory_bytes, idle_timeout, seat, vacated }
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
        };
        let facts = Facts {
            info,
            last_used: Instant::now(),
            wall: Duration::ZERO,
            peak_memory_bytes: 0,
            visitors: 0,
            running: None,
            is_spoiled: false,
            skipped_last_cell: false,
        };
        Arc::new(Self {
            id,
            owner,
            options,
            tether,
            turn: ().into(),
            home: None.into(),
            facts: facts.into(),
            woken: Notify::new(),
            imports: Imports::default(),
            end: watch::Sender::new(None),
        })
    }

    pub(super) fn info(&self) -> SessionInfo {
        let facts = self.facts.lock();
        let ended = self.ending().map(|end| end.to_string());
        SessionInfo { is_busy: facts.running.is_some(), ended, ..facts.info.clone() }
    }

    /// Wakes the sandbox, or has `house` get one where there is none yet.
    pub(super) async fn visit(
        self: &Arc<Self>,
        house: impl Future<Output = Result<Tenancy, Failure>>,
    ) -> Result<Visit, Failure> {
        self.facts.lock().visitors += 1;
        let presence = Presence(self.clone());
        let mut home = self.home.lock().await;
        if self.ending().is_some() {
            return Err(self.ended_failure());
        }
        let tenancy = match &*home {
            Some(tenancy) => tenancy.clone(),
            None => home.insert(self.move_in(house.await)?).clone(),
        };
        if self.facts.lock().info.is_paused {
            if let Err(failure) = tenancy.container.set_paused(false).await {
                self.end(End::Failed(failure.message));
                return Err(self.ended_failure());
            }
            self.facts.lock().info.is_paused = false;
            self.woken.notify_one();
        }
        Ok(Visit { tenancy, presence })
    }

    fn move_in(
        self: &Arc<Self>,
        housed: Result<Tenancy, Failure>,
    ) -> Result<Arc<Tenancy>, Failure> {
        let tenancy = Arc::new(housed.inspect_err(|why| self.end(End::Unborn(why.clone())))?);
        let info = &mut self.facts.lock().info;
        info.profile.clone_from(&tenancy.profile.name);
        (info.memory_bytes, info.idle_timeout) = (tenancy.memory_bytes, tenancy.idle_timeout);
        tokio::spawn(keeper::keep(self.clone(), tenancy.clone()));
        Ok(tenancy)
    }

    pub(super) fn interrupt(&self) {
        self.facts.lock().running.iter().for_each(CancellationToken::cancel);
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
    pub(super) async fn vacated(&self) {
        let vacated = self.home.lock().await.as_ref().map(|tenancy| tenancy.vacated.clone());
        if let Some(vacated) = vacated {
            vacated.cancelled().await;
        }
    }

    pub(super) fn ended_failure(&self) -> Failure {
        let id = self.id.as_deref().unwrap_or_default();
        let (kind, end) = match self.ending().unwrap_or(End::Removed) {
            End::Unborn(failure) => return failure,
            End::Removed => (FailureKind::NotFound, End::Removed),
            end => (FailureKind::Expired, end),
        };
        Failure::new(kind, format!("the session {id:?} {end}; its variables and files are gone"))
            .with_hint("make a new session, and run its earlier code again")
    }
}

impl End {
    /// After an operation that the container did not see through.
    pub(super) fn unsound(cause: Option<&Failure>) -> Self {
        Self::Failed(cause.map_or("its container failed", |failure| &failure.message).into())
    }
}

impl Visit {
    pub(in crate::service) fn has_run_code(&self) -> bool {
        self.session().facts.lock().info.execution_count > 0
    }

    pub(in crate::service) fn session(&self) -> &Session {
        &self.presence.0
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        let mut facts = self.0.facts.lock();
        facts.visitors -= 1;
        (facts.last_used, facts.info.last_used) = (Instant::now(), SystemTime::now());
        let is_homeless = facts.visitors == 0 && facts.info.idle_timeout.is_zero();
        drop(facts);
        // Its only visitor was dropped before it had a sandbox, so no keeper will ever end it.
        if is_homeless {
            self.0.end(End::Unborn(super::cancelled()));
        }
    }
}

impl fmt::Display for End {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Removed => write!(formatter, "was removed"),
            Self::Idle(time) => write!(formatter, "expired after {} s idle", time.as_secs_f64()),
            Self::Untethered => write!(formatter, "ended when its client left"),
            Self::Failed(why) => write!(formatter, "was lost: {why}"),
            Self::Unborn(why) => write!(formatter, "could not be made: {why}"),
        }
    }
}
