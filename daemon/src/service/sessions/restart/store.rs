//! The stored sessions: a record in a file, and a lifeline with the keeper, under one key.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use emberd_proto::api::Failure;
use tokio::task::spawn_blocking;

use super::record::{Header, Record, VERSION};
use crate::config::{Folder, Settings};
use crate::runtime::keeper::Keeper;
use crate::runtime::{self, Lifeline, Location};

const FOLDER: &str = "sessions";

pub(in crate::service) struct Store {
    folder: PathBuf,
    pub(super) keeper: Keeper,
    /// Whether this daemon's sessions are to outlast it.
    pub(super) is_enabled: bool,
}

/// A session that an earlier daemon has left.
pub(in crate::service) struct Found {
    pub(super) key: String,
    pub(super) header: Header,
    /// `None` where this release cannot read it.
    pub(super) record: Option<Record>,
    /// Or why its container is lost.
    pub(super) lifeline: Result<Lifeline, &'static str>,
}

impl Store {
    /// The caller must hold the socket's lock.
    pub(in crate::service) async fn open(
        settings: &Settings,
    ) -> Result<(Arc<Self>, Vec<Found>), Failure> {
        let settings = settings.clone();
        let opened =
            spawn_blocking(move || Self::read(&settings)).await.map_err(Failure::internal)?;
        opened.map_err(Failure::unavailable)
    }

    fn read(settings: &Settings) -> Result<(Arc<Self>, Vec<Found>)> {
        let own = runtime::private_folder(settings)?;
        let (keeper, mut lifelines) = Keeper::open(&own, settings.restart_timeout)
            .context("cannot reach the sessions of an earlier daemon")?;
        // While a replica is away the others give its sessions' names to new ones.
        let is_enabled = !settings.restart_timeout.is_zero() && settings.replicas.is_none();
        if !is_enabled {
            keeper.end();
            lifelines.clear();
        }
        let store = Self { folder: own.join(FOLDER), keeper, is_enabled };
        let mut found = Vec::new();
        for entry in fs::read_dir(&store.folder).into_iter().flatten().flatten() {
            let name = entry.file_name();
            if !entry.path().with_extension("json").exists() {
                // A draft or an archive of a session that is gone.
                let _ = fs::remove_file(entry.path());
            }
            let Some(key) = name.to_str().and_then(|it| it.strip_suffix(".json")) else { continue };
            let text = fs::read(entry.path()).unwrap_or_default();
            // A host that loses power may leave an empty file.
            let Ok(header) = serde_json::from_slice::<Header>(&text) else {
                store.remove(key);
                continue;
            };
            let record = serde_json::from_slice(&text).ok().filter(|_| header.version == VERSION);
            let lifeline =
                lifelines.remove(key).ok_or("the daemon ended, and no other took it over");
            found.push(Found { key: key.into(), header, record, lifeline });
        }
        for key in lifelines.keys() {
            store.keeper.release(key);
        }
        found.sort_by_key(|it| it.record.as_ref().map(|record| record.created_at));
        Ok((store.into(), found))
    }

    /// The keeper holds `files` open, of which the first is the lifeline of the record's container.
    pub(super) fn save(&self, key: &str, record: &Record, files: &[BorrowedFd]) -> io::Result<()> {
        let draft = self.path(key, "new");
        self.create(&draft)?.write_all(&serde_json::to_vec(record)?)?;
        fs::rename(draft, self.path(key, "json"))?;
        match &record.sandbox {
            Some((_, container)) => self.keeper.hold(key, &container.location, files),
            None => Ok(()),
        }
    }

    pub(super) fn remove(&self, key: &str) {
        let _ = fs::remove_file(self.path(key, "json"));
        self.keeper.release(key);
    }

    /// Where a session's files wait for a new sandbox.
    pub(super) fn archive(&self, key: &str) -> PathBuf {
        self.path(key, "tar")
    }

    /// A session's variables and files are its owner's secrets.
    pub(super) fn create(&self, path: &Path) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
    }

    /// Ends every stored session, and the keeper.
    pub(in crate::service) async fn clear(self: Arc<Self>) {
        let clear = move || {
            self.keeper.end();
            let _ = fs::remove_dir_all(&self.folder);
        };
        let _ = spawn_blocking(clear).await;
    }

    fn path(&self, key: &str, extension: &str) -> PathBuf {
        self.folder.join(key).with_extension(extension)
    }
}

impl Found {
    /// Where its container is, if that may be alive.
    pub(in crate::service) fn location(&self) -> Option<Location> {
        let (_, container) = self.record.as_ref()?.sandbox.as_ref()?;
        self.lifeline.as_ref().ok().map(|_| container.location.clone())
    }

    /// Gives its container up if that can write above one of the `granted` folders. Containers mount
    /// those by path, and once it is thawed it could swap part of that path for a link.
    pub(in crate::service) fn keep_from(&mut self, granted: &[Folder]) {
        let writable = self.record.as_ref().map_or(&[][..], |record| &record.basis.writable);
        let mut above = granted.iter().flat_map(|folder| folder.source.ancestors().skip(1));
        if above.any(|path| writable.iter().any(|it| it == path)) {
            self.lifeline = Err("a folder is now granted that lies in one which it could write");
        }
    }
}

/// Whether sessions wait for a daemon. Ask only where none is running.
pub fn has_waiting_sessions(settings: &Settings) -> bool {
    let folder = runtime::daemon_folder(settings);
    // One that is moving to a new sandbox needs no keeper.
    let has_records = fs::read_dir(folder.join(FOLDER)).is_ok_and(|mut all| all.next().is_some());
    has_records || Keeper::is_running(&folder)
}

/// Ends the sessions that wait for a daemon. The caller must hold the socket's lock.
pub async fn end_waiting_sessions(settings: &Settings) -> Result<(), Failure> {
    Store::open(settings).await?.0.clear().await;
    Ok(())
}
