//! Sessions by owner and name. One that has ended is remembered, so that a later call learns why.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use emberd_proto::api::{Failure, FailureKind, SessionInfo, SessionOptions};
use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::session::{End, Session};
use crate::service::Caller;
use crate::types::Owner;

const MAX_ID: usize = 128;
/// The least number of an owner's ended sessions that are remembered.
const REMEMBERED: usize = 1000;
/// How long after a restart a client has to resume its tether. It does so with its next call.
const RESUME_TIME: Duration = Duration::from_hours(1);

#[derive(Default)]
pub struct Sessions(Mutex<BTreeMap<Owner, OwnerSessions>>);

/// One owner's sessions.
#[derive(Default)]
struct OwnerSessions {
    entries: HashMap<String, Entry>,
    /// The number of entries at which the old ones are next forgotten.
    tidy_at: usize,
    tethers: HashMap<u64, CancellationToken>,
    /// For each tether of an earlier daemon that no client has resumed: what stops its timer.
    unclaimed: HashMap<u64, DropGuard>,
}

struct Entry {
    session: Arc<Session>,
    /// Whether a call has been told that the session has ended.
    is_end_reported: bool,
}

/// Sessions that are made with this end when it is dropped.
pub struct TetherGuard {
    id: u64,
    guard: DropGuard,
}

impl TetherGuard {
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Lets go of the tether without ending its sessions.
    pub fn disarm(self) {
        self.guard.disarm();
    }
}

impl Sessions {
    fn with<T>(&self, owner: &Owner, action: impl FnOnce(&mut OwnerSessions) -> T) -> T {
        action(self.0.lock().entry(owner.clone()).or_default())
    }

    pub(super) fn create(
        &self,
        caller: &Caller,
        id: Option<String>,
        options: SessionOptions,
    ) -> Result<Arc<Session>, Failure> {
        let id = id.unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
        self.with(&caller.owner, |owned| {
            if owned.entries.get(&id).is_some_and(|entry| entry.session.ending().is_none()) {
                let message = format!("there is a session {id:?} already");
                return Err(Failure::new(FailureKind::Conflict, message));
            }
            owned.insert(caller, id, options)
        })
    }

    pub(in crate::service) fn find(
        &self,
        owner: &Owner,
        id: &str,
    ) -> Result<Arc<Session>, Failure> {
        self.with(owner, |owned| owned.find(id))
    }

    /// The session, and whether it is new.
    pub(super) fn find_or_create(
        &self,
        caller: &Caller,
        id: String,
        options: SessionOptions,
    ) -> Result<(Arc<Session>, bool), Failure> {
        self.with(&caller.owner, |owned| match owned.find(&id) {
            Err(failure) if failure.kind == FailureKind::NotFound => {
                Ok((owned.insert(caller, id, options)?, true))
            }
            found => Ok((found?, false)),
        })
    }

    /// Whether there is such a session, or one whose end no client has been told of.
    pub fn has(&self, owner: &Owner, id: &str) -> bool {
        let is_known = |entry: &Entry| {
            !entry.is_end_reported
                && !matches!(entry.session.ending(), Some(End::Removed | End::NotCreated(_)))
        };
        self.with(owner, |owned| owned.entries.get(id).is_some_and(is_known))
    }

    /// Of the sessions that have not ended.
    pub fn ids(&self, owner: &Owner) -> Vec<String> {
        self.with(owner, |owned| {
            let live = owned.entries.iter().filter(|(_, entry)| entry.session.ending().is_none());
            live.map(|(id, _)| id.clone()).collect()
        })
    }

    pub fn has_tether(&self, owner: &Owner, tether: u64) -> bool {
        self.with(owner, |owned| owned.tethers.contains_key(&tether))
    }

    pub fn list(&self, owner: &Owner, include_ended: bool) -> Vec<SessionInfo> {
        let mut listed: Vec<_> = self.with(owner, |owned| {
            let sessions = owned.entries.values().map(|entry| &entry.session);
            let wanted = sessions.filter(|session| match session.ending() {
                Some(end) => include_ended && !matches!(end, End::NotCreated(_)),
                None => true,
            });
            wanted.map(|session| session.info()).collect()
        });
        listed.sort_by_key(|info| info.created_at);
        listed
    }

    /// The owner's sessions that are made with this tether end when it is dropped.
    pub fn tether(&self, owner: &Owner) -> TetherGuard {
        // Random, so that a tether of an earlier daemon is never mistaken for one of ours.
        let (id, token) = (uuid::Uuid::new_v4().as_u64_pair().1, CancellationToken::new());
        self.with(owner, |owned| {
            owned.tethers.retain(|_, token| !token.is_cancelled());
            owned.tethers.insert(id, token.clone());
        });
        TetherGuard { id, guard: token.drop_guard() }
    }

    /// Gives a tether of an earlier daemon a new holder.
    pub fn resume_tether(&self, owner: &Owner, id: u64) -> Result<TetherGuard, Failure> {
        let token = self.with(owner, |owned| {
            owned.unclaimed.remove(&id)?;
            owned.tethers.get(&id).filter(|token| !token.is_cancelled()).cloned()
        });
        let unknown = || Failure::new(FailureKind::NotFound, "no session waits for this tether");
        Ok(TetherGuard { id, guard: token.ok_or_else(unknown)?.drop_guard() })
    }

    /// Registers a session of an earlier daemon, whatever the limits now are.
    pub(super) fn adopt(&self, owner: Owner, id: String, options: SessionOptions) -> Arc<Session> {
        self.with(&owner.clone(), |owned| {
            let tether = options.tether.map(|id| owned.unclaimed_tether(id)).unwrap_or_default();
            let session = Session::new(Some(id.clone()), owner, options, tether);
            let entry = Entry { session: session.clone(), is_end_reported: false };
            // The daemon may have died between giving a name again and removing the old record.
            if let Some(old) = owned.entries.insert(id, entry) {
                old.session.end(End::Removed);
            }
            session
        })
    }

    pub(super) fn all(&self) -> Vec<Arc<Session>> {
        let owners = self.0.lock();
        owners
            .values()
            .flat_map(|owned| owned.entries.values())
            .map(|it| it.session.clone())
            .collect()
    }

    pub(in crate::service) fn is_empty(&self) -> bool {
        self.all().iter().all(|session| session.ending().is_some())
    }

    pub(in crate::service) fn live(&self) -> usize {
        self.all().iter().filter(|session| session.ending().is_none()).count()
    }

    pub(in crate::service) fn end_those_of(&self, owner: &Owner, why: &str) {
        for session in self.all().iter().filter(|session| session.owner == *owner) {
            session.end(End::Failed(why.into()));
        }
    }

    pub(in crate::service) fn end_all(&self) {
        for session in self.all() {
            session.end(End::Failed("the daemon stopped".into()));
        }
    }
}

impl OwnerSessions {
    fn unclaimed_tether(&mut self, id: u64) -> CancellationToken {
        let tether = self.tethers.entry(id).or_default().clone();
        self.unclaimed.entry(id).or_insert_with(|| {
            let (tether, claimed) = (tether.clone(), CancellationToken::new());
            tokio::spawn(claimed.clone().run_until_cancelled_owned(async move {
                tokio::time::sleep(RESUME_TIME).await;
                tether.cancel();
            }));
            claimed.drop_guard()
        });
        tether
    }

    fn find(&mut self, id: &str) -> Result<Arc<Session>, Failure> {
        check_id(id)?;
        let unknown = || Failure::new(FailureKind::NotFound, format!("there is no session {id:?}"));
        let entry = self.entries.get_mut(id).ok_or_else(unknown)?;
        match entry.session.ending() {
            None => Ok(entry.session.clone()),
            Some(End::NotCreated(_)) => Err(unknown()),
            Some(_) if std::mem::replace(&mut entry.is_end_reported, true) => {
                Err(Failure { kind: FailureKind::NotFound, ..entry.session.ended_failure() })
            }
            Some(_) => Err(entry.session.ended_failure()),
        }
    }

    fn insert(
        &mut self,
        caller: &Caller,
        id: String,
        options: SessionOptions,
    ) -> Result<Arc<Session>, Failure> {
        check_id(&id)?;
        let live = self.entries.values().filter(|entry| entry.session.ending().is_none());
        if let Some(most) = caller.max_sessions().filter(|&most| live.count() >= most) {
            let message = format!("this key is at its limit of {most} sessions");
            return Err(Failure::new(FailureKind::Busy, message)
                .with_hint("remove a session that you no longer need"));
        }
        let tether = match options.tether {
            Some(tether) => self.tethers.get(&tether).cloned(),
            None => Some(CancellationToken::new()),
        };
        let tether = tether.filter(|tether| !tether.is_cancelled());
        let tether =
            tether.ok_or_else(|| Failure::invalid("the tether's connection has closed"))?;
        self.forget_the_oldest();
        let session = Session::new(Some(id.clone()), caller.owner.clone(), options, tether);
        self.entries.insert(id, Entry { session: session.clone(), is_end_reported: false });
        Ok(session)
    }

    fn forget_the_oldest(&mut self) {
        if self.entries.len() < self.tidy_at {
            return;
        }
        let ended = self.entries.iter().filter_map(|(id, entry)| {
            // An unexpected end that no client has been told of is kept longest.
            let is_unreported = !entry.is_end_reported
                && entry.session.ending().is_some_and(|end| end.is_unexpected());
            entry
                .session
                .ending()
                .map(|_| (is_unreported, entry.session.info().last_used, id.clone()))
        });
        let mut ended: Vec<_> = ended.collect();
        ended.sort_unstable();
        for (_, _, id) in ended.iter().rev().skip(REMEMBERED) {
            self.entries.remove(id);
        }
        self.tidy_at = self.entries.len() + REMEMBERED;
    }
}

impl End {
    fn is_unexpected(&self) -> bool {
        matches!(self, Self::Idle(_) | Self::Failed(_))
    }
}

pub fn check_id(id: &str) -> Result<(), Failure> {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.:@".contains(letter);
    if (1..=MAX_ID).contains(&id.len()) && id.chars().all(is_allowed) && !matches!(id, "." | "..") {
        return Ok(());
    }
    let shown: String = id.chars().take(MAX_ID).collect();
    Err(Failure::invalid(format!(
        "{shown:?} cannot name a session: use 1 to {MAX_ID} letters, digits and any of - _ . : @"
    )))
}
