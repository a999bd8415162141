//! Takes over the sessions that an earlier daemon has left.

use std::future::ready;
use std::sync::Arc;

use anyhow::{Context, Result};
use emberd_proto::api::{SessionOptions, State};
use emberd_proto::link::{LastCell, SandboxId};
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream;

use super::Storage;
use super::record::{Basis, FixedLimits, Notice, Record};
use super::store::Found;
use crate::config::{Limits, Profile};
use crate::environments::EnvironmentMounts;
use crate::runtime::Lifeline;
use crate::sandbox::{StoredContainer, WaitingContainer};
use crate::scheduler::Lease;
use crate::service::Service;
use crate::service::sessions::idle;
use crate::service::sessions::session::{End, Session, SessionSandbox};
use crate::types::Owner;

const PARALLEL_CONTAINERS: usize = 16;

/// A stored session that this daemon has registered, and has yet to give a sandbox.
pub(super) struct Adopted {
    pub(super) key: String,
    pub(super) record: Record,
    pub(super) session: Arc<Session>,
}

/// A container that may be alive. Its sessions have one owner and one profile.
struct Group {
    container: StoredContainer,
    lifeline: Lifeline,
    sessions: Vec<(SandboxId, Adopted)>,
}

struct Resumable {
    id: SandboxId,
    adopted: Adopted,
    profile: Profile,
    mounts: EnvironmentMounts,
}

impl Service {
    /// Returns once each session has been resumed, has begun to move, or is known to be lost.
    pub(in crate::service) async fn take_over_sessions(self: &Arc<Self>, found: Vec<Found>) {
        let (mut groups, count) = (Vec::<Group>::new(), found.len());
        for Found { key, header, record, lifeline } in found {
            let owner = Owner(header.owner.into());
            let options = record.as_ref().map_or_else(SessionOptions::default, Record::options);
            let session = self.sessions.adopt(owner, header.id, options);
            let Some(record) = record else {
                self.end_as_lost(
                    &key,
                    &session,
                    "this release cannot read what an earlier daemon stored",
                );
                continue;
            };
            restore(&session, &key, &record);
            match (record.sandbox.clone(), lifeline) {
                (None, _) => self.begin_import(Adopted { key, record, session }).await,
                (Some(_), Err(why)) => self.end_as_lost(&key, &session, why),
                (Some((id, container)), Ok(lifeline)) => {
                    let member = (id, Adopted { key, record, session });
                    match groups.iter_mut().find(|group| group.container == container) {
                        Some(group) => group.sessions.push(member),
                        None => groups.push(Group { container, lifeline, sessions: vec![member] }),
                    }
                }
            }
        }
        let groups = stream::iter(groups);
        groups
            .for_each_concurrent(PARALLEL_CONTAINERS, |group| self.take_over_container(group))
            .await;
        if count > 0 {
            tracing::info!(found = count, live = self.sessions.live(), "took over sessions");
        }
    }

    async fn take_over_container(self: &Arc<Self>, Group { container, lifeline, sessions }: Group) {
        let location = container.location.clone();
        let greet = async {
            self.keys.named(&sessions[0].1.session.owner).context("its key was withdrawn")?;
            WaitingContainer::greet(container, lifeline.clone()).await
        };
        let (mut is_resumed, mut exported) = (false, Vec::new());
        match greet.await {
            Ok(mut waiting) => {
                let mut resumable = Vec::new();
                for (id, adopted) in sessions {
                    match self.plan(&waiting, id, &adopted.record) {
                        Ok((profile, mounts)) => {
                            resumable.push(Resumable { id, adopted, profile, mounts });
                        }
                        Err(why) => {
                            exported.extend(self.export(&mut waiting, id, adopted, why).await);
                        }
                    }
                }
                is_resumed = self.resume(waiting, resumable).await;
            }
            Err(why) => sessions.iter().for_each(|(_, adopted)| self.lose(adopted, &why)),
        }
        if !is_resumed {
            location.destroy(&lifeline).await;
        }
        for adopted in exported {
            self.store.keeper.release(&adopted.key);
            self.begin_import(adopted).await;
        }
    }

    /// What a session needs to go on in its container, or why it cannot.
    fn plan(
        &self,
        container: &WaitingContainer,
        id: SandboxId,
        record: &Record,
    ) -> Result<(Profile, EnvironmentMounts), &'static str> {
        container.check_resumable(id)?;
        let settings = self.settings();
        let profile = settings.profiles.get(&record.profile).ok_or("its profile is gone")?;
        if !self.keys.named(&record.owner()).is_some_and(|key| key.may_use(&record.profile)) {
            return Err("its key may no longer use its profile");
        }
        if let Some(change) = record.basis.change(&Basis::of(self, profile)) {
            return Err(change);
        }
        let mounts = self.pools.environments.reopen(&record.mounts);
        let FixedLimits { millicpus, processes, disk_bytes, .. } = record.limits;
        let limits = Limits { millicpus, processes, disk_bytes, ..profile.limits };
        Ok((
            Profile { limits, ..profile.clone() },
            mounts.or(Err("its packages have been removed"))?,
        ))
    }

    /// Returns whether the container is in use again.
    async fn resume(&self, waiting: WaitingContainer, sessions: Vec<Resumable>) -> bool {
        let Some(network) = sessions.first().map(|it| self.pools.networks.of(&it.profile)) else {
            return false;
        };
        let ids: Vec<_> = sessions.iter().map(|it| it.id).collect();
        let container = match async { waiting.resume(&ids, network?).await }.await {
            Ok(container) => container,
            Err(why) => {
                for session in &sessions {
                    self.lose(&session.adopted, &why);
                }
                return false;
            }
        };
        let (sandboxes, sessions): (_, Vec<_>) =
            sessions.into_iter().map(|it| ((it.id, it.mounts), (it.adopted, it.profile))).unzip();
        let leases = self.pools.take_over(container, sandboxes).into_iter().zip(sessions);
        join_all(
            leases.map(|(lease, (adopted, profile))| self.resume_session(adopted, lease, profile)),
        )
        .await;
        true
    }

    async fn resume_session(&self, adopted: Adopted, lease: Lease, profile: Profile) {
        let Adopted { key, record, session } = &adopted;
        match lease.sandbox().last_cell().await {
            Ok(Some(last)) => account_for(session, last),
            Ok(None) => {}
            Err(why) => return self.lose(&adopted, &why.into()),
        }
        let (permit, memory_bytes) = (self.quota.for_earlier_session(), record.limits.memory_bytes);
        let sandbox =
            SessionSandbox::new(lease, permit, profile, memory_bytes, record.idle_timeout);
        match session.wake(ready(Ok(sandbox))).await {
            Ok(in_use) => {
                restore_lifetime(session, record);
                self.begin_storing(session, &in_use.sandbox);
            }
            // A later session has its name.
            Err(_) => self.store.remove(key),
        }
    }

    pub(super) fn lose(&self, Adopted { key, session, .. }: &Adopted, why: &anyhow::Error) {
        self.end_as_lost(key, session, &format!("{why:#}"));
    }

    /// Ends a session that has no sandbox. Its next call says `why`.
    fn end_as_lost(&self, key: &str, session: &Session, why: &str) {
        tracing::warn!(session = session.id, why, "a session was lost in the restart");
        session.end(End::Failed(why.into()));
        self.store.remove(key);
        idle::note_totals(session);
    }
}

/// Gives a new session the history that is in its record.
fn restore(session: &Session, key: &str, record: &Record) {
    *session.storage.lock() = Storage::Pending(Some(key.into()));
    session.imports.remember(record.imports.clone());
    let (mut state, totals) = (session.state.lock(), record.totals);
    state.info.created_at = record.created_at;
    (state.info.execution_count, state.info.cpu) = (totals.cells, totals.cpu);
    (state.wall, state.peak_memory_bytes) = (totals.wall, totals.peak_memory_bytes);
    state.inherited_cells = totals.inherited_cells;
    state.skipped_last_cell = record.skipped_last_cell;
    state.installs_in_background = record.installs_in_background;
    state.notice.clone_from(&record.notice);
}

/// Call it once the session has its sandbox, which begins a new lifetime.
pub(super) fn restore_lifetime(session: &Session, Record { lifetime, .. }: &Record) {
    let info = &mut session.state.lock().info;
    (info.ends_at, info.is_suspended) = (lifetime.ends_at, lifetime.is_suspended);
    session.is_suspended.send_replace(lifetime.is_suspended);
    session.woken.notify_one();
}

/// Catches up with a cell that has ended since the record was written, whose answer may not have
/// reached its client. A cell that loses variables is recorded before it is answered.
fn account_for(session: &Session, last: LastCell) {
    let mut state = session.state.lock();
    let count = last.number.saturating_add(state.inherited_cells);
    if count <= state.info.execution_count && !last.is_unreported {
        return;
    }
    state.info.execution_count = state.info.execution_count.max(count);
    state.skipped_last_cell = false;
    let ended = format!(
        "the daemon restarted during the last cell, which ended as `{}`",
        last.status.name()
    );
    state.notice = match last.state {
        State::Kept if last.is_unreported => {
            Some(Notice::Remark(format!("{ended}; the variables are as it left them")))
        }
        State::Kept => return,
        State::RolledBack => {
            Some(Notice::Loss(format!("{ended}; the variables are as they were before it")))
        }
        State::Lost => Some(Notice::Loss(format!(
            "{ended}; the variables are lost, and the files and packages are kept"
        ))),
    };
}
