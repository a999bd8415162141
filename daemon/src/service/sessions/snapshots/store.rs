//! The snapshots that have names, by owner.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use emberd_proto::api::{Failure, FailureKind, SnapshotInfo};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::blob::Space;
use super::transfer::Image;
use crate::config::Settings;
use crate::service::sessions::session::Session;
use crate::types::Owner;

/// For each owner. Each holds a descriptor of the daemon's.
const MAX_SNAPSHOTS: usize = 256;
/// How many names a hint lists.
const MAX_HINTED: usize = 20;

pub struct Snapshots {
    pub(super) space: Arc<Space>,
    entries: Arc<Entries>,
}

/// Oldest first.
type Entries = Mutex<BTreeMap<Owner, Vec<Entry>>>;

struct Entry {
    snapshot: Arc<Snapshot>,
    /// Frees its space when its session ends.
    _remover: Option<AbortOnDropHandle<()>>,
}

pub(super) struct Snapshot {
    pub(super) session: Arc<Session>,
    pub(super) image: Image,
    info: SnapshotInfo,
}

impl Snapshot {
    pub(super) fn new(session: Arc<Session>, name: String, image: Image, is_kept: bool) -> Self {
        let info = SnapshotInfo {
            session_id: session.id.clone().unwrap_or_default(),
            name,
            profile: image.profile.clone(),
            created_at: SystemTime::now(),
            bytes: image.size(),
            is_kept,
        };
        Self { session, image, info }
    }

    fn is_named(&self, (id, name): (&str, &str)) -> bool {
        self.info.session_id == id && self.info.name == name
    }
}

impl Snapshots {
    pub fn new(settings: &Settings) -> Self {
        let space = Space::new(settings.state_dir.clone(), settings.snapshot_bytes);
        Self { space, entries: Arc::default() }
    }

    fn with<T>(&self, owner: &Owner, action: impl FnOnce(&mut Vec<Entry>) -> T) -> T {
        action(&mut current(&self.entries, owner))
    }

    /// Those of the session `id`, or else all.
    pub fn list(&self, owner: &Owner, id: Option<&str>) -> Vec<SnapshotInfo> {
        self.with(owner, |entries| {
            let all = entries.iter().map(|entry| &entry.snapshot.info);
            all.filter(|info| id.is_none_or(|id| info.session_id == id)).cloned().collect()
        })
    }

    pub fn has_any(&self, owner: &Owner, id: &str) -> bool {
        self.with(owner, |entries| entries.iter().any(|it| it.snapshot.info.session_id == id))
    }

    pub(in crate::service) fn is_empty(&self) -> bool {
        self.entries.lock().values().all(Vec::is_empty)
    }

    pub(super) fn find(
        &self,
        owner: &Owner,
        id: &str,
        name: &str,
    ) -> Result<Arc<Snapshot>, Failure> {
        let found = self.with(owner, |entries| {
            entries.iter().map(|it| &it.snapshot).find(|it| it.is_named((id, name))).cloned()
        });
        found.ok_or_else(|| {
            let newest = self.list(owner, Some(id)).into_iter().rev().take(MAX_HINTED);
            let hint = match newest.map(|info| info.name).collect::<Vec<_>>().join(", ") {
                names if names.is_empty() => "the session has none".into(),
                names => format!("the session has {names}"),
            };
            Failure::new(FailureKind::NotFound, format!("there is no snapshot {name:?}"))
                .with_hint(hint)
        })
    }

    /// Whether [`Self::insert`] would succeed now.
    pub(super) fn check_room(
        &self,
        owner: &Owner,
        named: (&str, &str),
        may_replace: bool,
    ) -> Result<(), Failure> {
        self.with(owner, |entries| check_room(entries, named, may_replace))
    }

    pub(super) fn insert(&self, new: Snapshot, may_replace: bool) -> Result<SnapshotInfo, Failure> {
        let (session, info) = (new.session.clone(), new.info.clone());
        let named = (&*info.session_id, &*info.name);
        self.with(&session.owner, |entries| {
            check_room(entries, named, may_replace)?;
            entries.retain(|entry| !entry.snapshot.is_named(named));
            let (all, session) = (self.entries.clone(), session.clone());
            let remove = async move {
                session.ended().await;
                drop(current(&all, &session.owner));
            };
            let remover = (!info.is_kept).then(|| AbortOnDropHandle::new(tokio::spawn(remove)));
            entries.push(Entry { snapshot: new.into(), _remover: remover });
            Ok(info.clone())
        })
    }

    /// Its space is free once no request is reading it.
    pub(super) fn remove(&self, snapshot: &Snapshot) {
        self.with(&snapshot.session.owner, |entries| {
            entries.retain(|entry| !std::ptr::eq(&raw const *entry.snapshot, snapshot));
        });
    }

    pub(in crate::service) fn remove_those_of(&self, owner: &Owner) {
        self.entries.lock().remove(owner);
    }
}

/// The owner's entries, less those that have ended with their sessions.
fn current<'a>(all: &'a Entries, owner: &Owner) -> parking_lot::MappedMutexGuard<'a, Vec<Entry>> {
    parking_lot::MutexGuard::map(all.lock(), |all| {
        let entries = all.entry(owner.clone()).or_default();
        entries.retain(|it| it.snapshot.info.is_kept || it.snapshot.session.ending().is_none());
        entries
    })
}

fn check_room(entries: &[Entry], named: (&str, &str), may_replace: bool) -> Result<(), Failure> {
    let is_taken = entries.iter().any(|entry| entry.snapshot.is_named(named));
    if is_taken && !may_replace {
        let message = format!("there is a snapshot {:?} already", named.1);
        return Err(Failure::new(FailureKind::Conflict, message).with_hint("set `replace`"));
    } else if !is_taken && entries.len() >= MAX_SNAPSHOTS {
        let message = format!("this key is at its limit of {MAX_SNAPSHOTS} snapshots");
        return Err(Failure::new(FailureKind::Busy, message)
            .with_hint("delete a snapshot that you no longer need"));
    }
    Ok(())
}
