//! How environments get into one container.
//!
//! A container that is recycled has its profile's environment at [`paths::ENVIRONMENT`], and the
//! whole store where only the agent sees it. The agent mounts another environment over the first.
//!
//! A container that is used once may be unable to mount, and must not see the store. Its
//! [`paths::ENVIRONMENT`] is a folder of its own, with links that the daemon points elsewhere.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use emberd_proto::api::Failure;
use emberd_proto::link::{Mount, paths};
use parking_lot::Mutex;

use super::build_sandbox::read_only;
use super::store::{Scratch, Store};
use super::{Environment, tree};
use crate::sandbox::Sandbox;

/// Where a container that is used once has its profile's environment.
const BASE: &str = "/.emberd/base";
/// The parts of an environment that programs look for.
const PARTS: [&str; 6] = ["lib", "bin", "share", "include", "etc", ".emberd"];

pub struct EnvironmentMounts {
    pub(super) base: Option<Arc<Environment>>,
    /// Absent where the agent mounts.
    pub(super) own_folder: Option<Arc<Scratch>>,
    pub(super) store: Store,
    /// What the present sandbox was last given. Files that it has open outlive the earlier ones.
    pub(super) attached: Mutex<Option<Arc<Environment>>>,
}

impl EnvironmentMounts {
    pub(super) fn new(
        store: Store,
        base: Option<Arc<Environment>>,
        recycles: bool,
    ) -> io::Result<Self> {
        let own_folder = (!recycles).then(|| store.scratch().map(Arc::new)).transpose()?;
        let mounts = Self { base, own_folder, store, attached: Mutex::default() };
        if let Some(folder) = mounts.links() {
            tree::make_folder(&folder)?;
            if mounts.base.is_some() {
                point(&folder, Path::new(BASE))?;
            }
        }
        Ok(mounts)
    }

    /// The profile's environment, as it was when the container was made.
    pub fn base(&self) -> Option<&Arc<Environment>> {
        self.base.as_ref()
    }

    /// What the sandbox sees now.
    pub fn current(&self) -> Option<Arc<Environment>> {
        self.attached.lock().as_ref().or(self.base()).cloned()
    }

    pub fn mounts(&self) -> Vec<Mount> {
        let base = self.base.as_deref().map(Environment::path);
        match self.links() {
            Some(folder) => {
                let base = base.map(|base| read_only(base, BASE));
                [read_only(&folder, paths::ENVIRONMENT)].into_iter().chain(base).collect()
            }
            None => vec![
                read_only(base.unwrap_or(&self.store.empty_tree()), paths::ENVIRONMENT),
                read_only(&self.store.trees(), paths::STORE),
            ],
        }
    }

    /// Shows `environment` to the container's sandbox. The runner notices before it next runs code.
    pub async fn attach(
        &self,
        sandbox: &Sandbox,
        environment: &Arc<Environment>,
    ) -> Result<(), Failure> {
        if self.current().is_some_and(|current| current.id() == environment.id()) {
            // The files are the same, though what was asked of them may not be.
        } else if let Some(folder) = self.links() {
            let (old, new, links) =
                (self.attached.lock().clone(), environment.clone(), folder.clone());
            let copy = move || replace_copy(&links, old.as_deref(), &new);
            let copied = tokio::task::spawn_blocking(copy).await.map_err(Failure::internal)?;
            copied
                .map_err(|error| Failure::internal(format!("cannot attach packages: {error}")))?;
            sandbox.update_mount(&folder).await?;
        } else {
            sandbox.update_mount(environment.path()).await?;
            sandbox.attach(environment.id()).await?;
        }
        *self.attached.lock() = Some(environment.clone());
        Ok(())
    }

    /// The same, for a sandbox that has been given nothing yet.
    #[must_use]
    pub fn for_sandbox(&self) -> Self {
        let (base, own_folder) = (self.base.clone(), self.own_folder.clone());
        Self { base, own_folder, store: self.store.clone(), attached: Mutex::default() }
    }

    fn links(&self) -> Option<PathBuf> {
        self.own_folder.as_ref().map(|folder| folder.path().join("env"))
    }
}

/// Puts a copy of `new` in `folder`, in the place of any of `old`.
fn replace_copy(folder: &Path, old: Option<&Environment>, new: &Environment) -> io::Result<()> {
    let copy = folder.join(new.id());
    let _ = fs::remove_dir_all(&copy);
    tree::link(new.path(), &copy)?;
    point(folder, Path::new(new.id()))?;
    if let Some(old) = old.map(|old| folder.join(old.id())).filter(|old| old.exists()) {
        fs::remove_dir_all(&old)?;
        // A loaded module may have resolved its own path.
        std::os::unix::fs::symlink(".", old)?;
    }
    Ok(())
}

/// Points the links in `folder` at the environment that the container sees as `seen`. One for a part
/// that it lacks dangles. Removing it would leave the old link in a remote engine's copy.
fn point(folder: &Path, seen: &Path) -> io::Result<()> {
    let new = folder.join("new");
    for part in PARTS {
        std::os::unix::fs::symlink(seen.join(part), &new)?;
        fs::rename(&new, folder.join(part))?;
    }
    Ok(())
}
