//! Environments on disk. Any number of daemons and commands may use one store at once.
//!
//! ```text
//! v1/requests/KEY   which lock a Python and a set of requirements resolved to
//! v1/locks/ID       the versions and hashes; it outlives the environment
//! v1/trees/ID/      the environment, complete or absent
//! v1/scratch/       builds in progress, and what is on its way out
//! v1/downloads/     uv's cache
//! ```
//!
//! Whoever uses a folder holds a lock on it, which the kernel releases even after a kill. Only a
//! folder that nobody holds is removed.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::tree;
use crate::types::Requirements;

/// Within a tree.
pub(super) const OWN_FOLDER: &str = ".emberd";
pub(super) const SIZE_FILE: &str = ".emberd/size";
/// Beside `v1`, since programs have no format of ours.
pub(super) const TOOLS: &str = "tools";
const NAME_LENGTH: usize = 32;

#[derive(Debug, Clone)]
pub struct Store {
    root: PathBuf,
}

/// What a request resolved to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub environment: String,
    pub python: String,
    pub requirements: Vec<String>,
    /// Whether a wheel was built, which no later build would match byte for byte.
    pub from_source: bool,
}

/// A folder that is not removed while this lives.
#[derive(Debug)]
pub(super) struct Held {
    pub(super) path: PathBuf,
    pub(super) lock: File,
}

/// A folder that is removed with this, or by the next sweep.
#[derive(Debug)]
pub(super) struct Scratch(pub(super) Held);

/// An environment in the store.
#[derive(Debug)]
pub struct Listed {
    pub id: String,
    pub bytes: u64,
    pub last_used: SystemTime,
}

/// A collision-resistant name for `parts`.
pub(super) fn name_of(parts: &[&str]) -> String {
    hex::encode(Sha256::digest(parts.join("\0")))[..NAME_LENGTH].to_owned()
}

/// The name of the environment that has `lock` for the Python of this name.
pub(super) fn id_of(python: &str, lock: &Requirements) -> String {
    name_of(&[python, &lock.to_string()])
}

pub(super) fn is_name(text: &str) -> bool {
    text.len() == NAME_LENGTH && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self> {
        let store = Self { root: folder.join("v1") };
        let prepare = || -> Result<()> {
            for part in ["requests", "locks", "trees", "scratch", "building"] {
                DirBuilder::new().recursive(true).mode(0o700).create(store.root.join(part))?;
            }
            // Programs are executed from here.
            let owner = folder.metadata()?.uid();
            let is_ours = owner == 0 || owner == nix::unistd::geteuid().as_raw();
            ensure!(is_ours, "it belongs to another user");
            fs::create_dir_all(store.empty_tree())?;
            for mounted in [store.trees(), store.empty_tree()] {
                fs::set_permissions(mounted, Permissions::from_mode(0o755))?;
            }
            Ok(())
        };
        prepare().with_context(|| format!("cannot use the package store {}", folder.display()))?;
        Ok(store)
    }

    pub(super) fn trees(&self) -> PathBuf {
        self.root.join("trees")
    }

    pub(super) fn tools(&self) -> PathBuf {
        self.root.with_file_name(TOOLS)
    }

    /// The environment of a profile that has no packages.
    pub(super) fn empty_tree(&self) -> PathBuf {
        self.root.join("trees/empty")
    }

    pub(super) fn record(&self, key: &str) -> Option<Record> {
        serde_json::from_slice(&fs::read(self.root.join("requests").join(key)).ok()?).ok()
    }

    /// Every record, with its key.
    pub fn records(&self) -> io::Result<Vec<(String, Record)>> {
        let keys = self.names_in("requests")?.into_iter();
        Ok(keys.filter_map(|key| self.record(&key).map(|record| (key, record))).collect())
    }

    pub(super) fn write_record(&self, key: &str, record: &Record) -> Result<()> {
        self.write(&format!("requests/{key}"), &serde_json::to_vec(record)?)
    }

    /// Has the requirements resolved anew when they are next asked for.
    pub fn forget(&self, key: &str) -> io::Result<()> {
        fs::remove_file(self.root.join("requests").join(key))
    }

    pub fn lock(&self, id: &str) -> Result<Requirements> {
        let text = fs::read_to_string(self.root.join("locks").join(id));
        Ok(Requirements::parse([text.with_context(|| format!("cannot read the lock of {id}"))?])?)
    }

    pub(super) fn write_lock(&self, id: &str, lock: &Requirements) -> Result<()> {
        self.write(&format!("locks/{id}"), lock.to_string().as_bytes())
    }

    fn write(&self, name: &str, contents: &[u8]) -> Result<()> {
        let scratch = self.scratch()?;
        let path = scratch.path().join("file");
        let mut file = File::create(&path)?;
        file.write_all(contents)?;
        file.sync_data()?;
        Ok(fs::rename(path, self.root.join(name))?)
    }

    /// The environment, if it is there. This counts as a use.
    pub(super) fn hold(&self, id: &str) -> Option<Held> {
        let held = Held::shared(self.trees().join(id)).ok()?;
        let _ = held.lock.set_modified(SystemTime::now());
        Some(held)
    }

    /// Moves a finished `tree` into the store, unless one with its id is there already.
    pub(super) fn commit(&self, id: &str, tree: &Path) -> Result<Held> {
        tree::write(&tree.join(SIZE_FILE), tree::size(tree).to_string().as_bytes())?;
        // Held from before it can be seen, so that nobody evicts it on arrival.
        let _arriving = Held::shared(tree.to_owned())?;
        let moved = fs::rename(tree, self.trees().join(id));
        self.hold(id).with_context(|| format!("cannot store the environment: {moved:?}"))
    }

    pub(super) fn scratch(&self) -> io::Result<Scratch> {
        let name = uuid::Uuid::new_v4().simple().to_string();
        Held::made(&self.root.join("scratch").join(name)).map(Scratch)
    }

    pub(super) fn downloads(&self) -> io::Result<Held> {
        Held::made(&self.root.join("downloads"))
    }

    /// The sole right to build `key`, unless another daemon has it.
    pub(super) fn try_claim(&self, key: &str) -> io::Result<Option<File>> {
        // A bounded number of files, which therefore need never be removed.
        let file = File::create(self.root.join("building").join(&key[..3]))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    /// The most recently used first.
    pub fn list(&self) -> io::Result<Vec<Listed>> {
        let describe = |id: String| {
            let tree = self.trees().join(&id);
            let bytes = fs::read_to_string(tree.join(SIZE_FILE)).ok()?.parse().ok()?;
            Some(Listed { id, bytes, last_used: tree.metadata().ok()?.modified().ok()? })
        };
        let mut all: Vec<_> = self.names_in("trees")?.into_iter().filter_map(describe).collect();
        all.sort_by_key(|listed| std::cmp::Reverse(listed.last_used));
        Ok(all)
    }

    /// Removes what nobody holds until the store is within `most` bytes: downloads past a quarter
    /// of that, then the environments unused for longest. Returns those environments.
    pub(super) fn shrink_to(&self, most: u64) -> io::Result<Vec<Listed>> {
        self.sweep()?;
        let downloads = self.root.join("downloads");
        let mut total = tree::size(&downloads);
        if total > most / 4 && self.remove(&downloads)? {
            total = 0;
        }
        let all = self.list()?;
        total += all.iter().map(|listed| listed.bytes).sum::<u64>();
        let mut removed = Vec::new();
        for listed in all.into_iter().rev() {
            if total > most && self.remove(&self.trees().join(&listed.id))? {
                total -= listed.bytes;
                removed.push(listed);
            }
        }
        Ok(removed)
    }

    /// Removes all that is not in use, but for the locks that a request would come back to.
    pub fn prune(&self) -> io::Result<Vec<Listed>> {
        let removed = self.shrink_to(0)?;
        let wanted: HashSet<_> =
            self.records()?.into_iter().map(|(_, it)| it.environment).collect();
        for id in self.names_in("locks")? {
            if !wanted.contains(&id) && !self.trees().join(&id).exists() {
                fs::remove_file(self.root.join("locks").join(id))?;
            }
        }
        Ok(removed)
    }

    /// Removes what killed builds have left.
    pub(super) fn sweep(&self) -> io::Result<()> {
        for name in self.names_in("scratch")? {
            self.remove(&self.root.join("scratch").join(name))?;
        }
        Ok(())
    }

    /// Removes a folder unless it is held. It vanishes at once, so no part of it is ever used.
    fn remove(&self, folder: &Path) -> io::Result<bool> {
        let Ok(lock) = File::open(folder) else { return Ok(false) };
        if lock.try_lock().is_err() || !is_at(&lock, folder) {
            return Ok(false);
        }
        let bin = self.scratch()?;
        fs::rename(folder, bin.path().join("removed"))?;
        drop(lock);
        Ok(true)
    }

    fn names_in(&self, part: &str) -> io::Result<Vec<String>> {
        let names = fs::read_dir(self.root.join(part))?.flatten().map(|entry| entry.file_name());
        Ok(names.filter_map(|name| name.into_string().ok()).filter(|name| is_name(name)).collect())
    }
}

impl Held {
    pub(super) fn shared(path: PathBuf) -> io::Result<Self> {
        let lock = File::open(&path)?;
        // Only a removal locks it otherwise, and only for a rename.
        lock.lock_shared()?;
        if is_at(&lock, &path) {
            Ok(Self { path, lock })
        } else {
            Err(io::ErrorKind::NotFound.into())
        }
    }

    fn made(path: &Path) -> io::Result<Self> {
        loop {
            fs::create_dir_all(path)?;
            match Self::shared(path.to_owned()) {
                // A sweep removed the folder before it was locked.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                held => return held,
            }
        }
    }
}

fn is_at(file: &File, path: &Path) -> bool {
    matches!((file.metadata(), path.metadata()), (Ok(ours), Ok(there)) if ours.ino() == there.ino())
}

impl Scratch {
    pub(super) fn path(&self) -> &Path {
        &self.0.path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let path = self.0.path.clone();
        let remove = move || drop(fs::remove_dir_all(path));
        match tokio::runtime::Handle::try_current() {
            Ok(runtime) => drop(runtime.spawn_blocking(remove)),
            Err(_) => remove(),
        }
    }
}
