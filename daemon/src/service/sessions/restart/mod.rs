//! Sessions that outlast the daemon.
//!
//! A daemon can be killed at any time, so each live session has a `record` in the `store`, which this
//! file keeps up to date. The next daemon's `takeover` resumes the session in its container. Where that
//! cannot be, `relocation` moves its files to a new one.

mod record;
mod relocation;
mod store;
mod takeover;

use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::sync::Arc;

use emberd_proto::api::{Event, Failure, FailureKind};
use tokio::sync::mpsc;

pub(super) use self::record::Notice;
use self::record::{Basis, FixedLimits, Header, Lifetime, Record, Totals, VERSION};
pub(in crate::service) use self::store::{Found, Store};
pub use self::store::{end_waiting_sessions, has_waiting_sessions};
use super::session::{Session, SessionSandbox, SessionUse};
use crate::environments::StoredMounts;
use crate::runtime::Location;
use crate::service::Service;

const HALF_RESTORED: &str =
    "the daemon restarted during a restore: the session may have lost its variables and files";

/// Whether a session is in the store.
pub(super) enum Storage {
    /// Not yet. It has a key where an earlier daemon gave it one.
    Pending(Option<String>),
    Stored {
        store: Arc<Store>,
        key: String,
        basis: Box<Basis>,
    },
    /// It has ended, or is the next daemon's.
    Closed,
}

impl Service {
    fn stores_sessions(&self) -> bool {
        self.store.is_enabled && !self.pools.is_remote()
    }

    /// Stores the session, unless that has been done.
    pub(super) fn begin_storing(&self, session: &Session, sandbox: &SessionSandbox) {
        if session.id.is_none() || !self.stores_sessions() {
            return;
        }
        let mut storage = session.storage.lock();
        let Storage::Pending(key) = &mut *storage else { return };
        let key = key.take().unwrap_or_else(|| uuid::Uuid::new_v4().simple().to_string());
        let basis = Basis::of(self, &sandbox.profile).into();
        *storage = Storage::Stored { store: self.store.clone(), key, basis };
        drop(storage);
        session.save(sandbox);
    }

    /// Gives every session to a new keeper, if the last has died.
    pub(in crate::service) async fn replace_lost_keeper(&self) {
        if !self.store.keeper.has_forgotten() {
            return;
        }
        for session in self.sessions.all() {
            if let Some(sandbox) = session.stored_sandbox().await {
                session.save(&sandbox);
            }
        }
    }

    /// Leaves the stored sessions to the next daemon, and returns where their containers are.
    pub(in crate::service) async fn hand_over_sessions(&self) -> Vec<Location> {
        let mut kept = Vec::new();
        for session in self.sessions.all() {
            // With this lock, its idle watcher is not in the middle of pausing or expiring it.
            let slot = session.slot.lock().await;
            if let Some(sandbox) = slot.clone().filter(|_| session.ending().is_none())
                && session.save(&sandbox)
            {
                *session.storage.lock() = Storage::Closed;
                session.handed_over.cancel();
                sandbox.handle().hand_over();
                kept.push(sandbox.handle().stored_container().location.clone());
                // Dropping it would give the sandbox back, and remove its packages.
                std::mem::forget(sandbox);
            }
        }
        tracing::info!(sessions = kept.len(), "leaving sessions to the next daemon");
        kept
    }
}

impl Session {
    /// Brings its record up to date. Returns whether the next daemon would find it.
    pub(super) fn save(&self, sandbox: &SessionSandbox) -> bool {
        let storage = self.storage.lock();
        let Storage::Stored { store, key, basis } = &*storage else { return false };
        let saved = sandbox.lease.mounts().stored().and_then(|(mounts, locks)| {
            let lifeline = sandbox.handle().lifeline().ok_or(ErrorKind::Unsupported)?.as_fd();
            let files: Vec<_> =
                [lifeline].into_iter().chain(locks.iter().map(AsFd::as_fd)).collect();
            store.save(key, &self.record(sandbox, (**basis).clone(), mounts), &files)
        });
        saved
            .inspect_err(
                |error| tracing::warn!(%error, "cannot store a session; a restart may lose it"),
            )
            .is_ok()
    }

    /// Takes a session that has ended out of the store.
    pub(super) fn remove_record(&self) {
        if let Storage::Stored { store, key, .. } =
            std::mem::replace(&mut *self.storage.lock(), Storage::Closed)
        {
            store.remove(&key);
        }
    }

    pub(super) async fn stored_sandbox(&self) -> Option<Arc<SessionSandbox>> {
        // One that is not stored may hold its slot for as long as its packages build.
        let is_stored = matches!(*self.storage.lock(), Storage::Stored { .. });
        if is_stored { self.slot.lock().await.clone() } else { None }
    }

    fn record(&self, sandbox: &SessionSandbox, basis: Basis, mounts: StoredMounts) -> Record {
        let (state, limits, handle) = (self.state.lock(), sandbox.profile.limits, sandbox.handle());
        Record {
            header: Header {
                version: VERSION,
                owner: self.owner.0.to_string(),
                id: state.info.id.clone(),
            },
            profile: sandbox.profile.name.clone(),
            basis,
            limits: FixedLimits {
                memory_bytes: sandbox.memory_bytes,
                millicpus: limits.millicpus,
                processes: limits.processes,
                disk_bytes: limits.disk_bytes,
            },
            idle_timeout: sandbox.idle_timeout,
            tether: self.options.tether,
            checkpoint: self.options.checkpoint,
            env: self.options.env.clone(),
            labels: state.info.labels.clone(),
            mount_home: self.options.mount_home,
            lifetime: Lifetime {
                length: self.options.lifetime,
                ends_at: state.info.ends_at,
                is_suspended: state.info.is_suspended,
                suspend_at_end: self.options.suspend_at_end,
                resume_on_use: self.options.resume_on_use,
            },
            created_at: state.info.created_at,
            totals: Totals {
                cells: state.info.execution_count,
                inherited_cells: state.inherited_cells,
                cpu: state.info.cpu,
                wall: state.wall,
                peak_memory_bytes: state.peak_memory_bytes,
            },
            skipped_last_cell: state.skipped_last_cell,
            installs_in_background: state.installs_in_background,
            imports: self.imports.known(),
            notice: state
                .is_restoring
                .then(|| Notice::Loss(HALF_RESTORED.into()))
                .or(state.notice.clone()),
            mounts,
            sandbox: Some((handle.id(), handle.stored_container().clone())),
        }
    }
}

impl SessionUse {
    /// Call it after any change that the next daemon could not do without.
    pub(in crate::service) fn save(&self) {
        self.session().save(&self.sandbox);
    }

    /// A daemon that takes the session over in between tells its next call that it is not whole.
    pub(super) fn set_restoring(&self, is_restoring: bool) {
        self.session().state.lock().is_restoring = is_restoring;
        self.save();
    }

    /// Finishes a branch, whose original had run this many cells.
    pub(super) fn inherit_cells(&self, count: u64) {
        let mut state = self.session().state.lock();
        (state.info.execution_count, state.inherited_cells) = (count, count);
        drop(state);
        self.save();
    }

    /// Tells the first call after a restart what that has done to the session. The first cell is told
    /// of a loss too.
    pub(super) fn give_notice(
        &self,
        events: &mpsc::Sender<Event>,
        is_cell: bool,
    ) -> Result<(), Failure> {
        let mut state = self.session().state.lock();
        let is_due = |notice: &mut Notice| is_cell || !matches!(notice, Notice::LossForCell(_));
        let Some(notice) = state.notice.take_if(is_due) else { return Ok(()) };
        if let Notice::Loss(message) = &notice
            && !is_cell
        {
            state.notice = Some(Notice::LossForCell(message.clone()));
        }
        drop(state);
        self.save();
        match notice {
            Notice::Loss(message) | Notice::LossForCell(message) => {
                Err(Failure::new(FailureKind::Conflict, message)
                    .with_hint("this call did nothing, and the session can be used again"))
            }
            Notice::Remark(line) => {
                let _ = events.try_send(Event::Progress(line));
                Ok(())
            }
        }
    }
}
