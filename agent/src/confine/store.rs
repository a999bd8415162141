//! The store of environments. Only the builder can reach it, and a sandbox sees one at a time.

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::BorrowedFd;

use anyhow::{Context, Result, ensure};
use emberd_proto::link::paths;
use rustix::fs::{CWD, fstat, stat};
use rustix::mount::{self, MoveMountFlags, OpenTreeFlags, UnmountFlags};

use super::mounts;

pub(super) struct Store {
    folder: File,
    /// The inode of the environment that the container was made with.
    base: u64,
}

impl Store {
    /// Opens the store, if the container has one, and hides it from every later sandbox.
    pub(super) fn hide() -> Result<Option<Self>> {
        let folder = match File::open(paths::STORE) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            folder => folder?,
        };
        mounts::mask(paths::STORE)?;
        let base = stat(paths::ENVIRONMENT)?.st_ino;
        Ok(Some(Self { folder, base }))
    }

    /// Enters a sandbox's mount `namespace`, and mounts an environment there. The copy is
    /// read-only, as the store is.
    pub(super) fn mount_in(&self, namespace: BorrowedFd, name: &str) -> Result<()> {
        ensure!(name.bytes().all(|it| it.is_ascii_hexdigit()), "that is no environment's name");
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let tree = mount::open_tree(&self.folder, name, flags).context("no such environment")?;
        mounts::enter(namespace)?;
        // Unmount the previous environment first. The daemon may delete its folder, and the kernel
        // would then detach every mount that is stacked on it.
        if stat(paths::ENVIRONMENT)?.st_ino != self.base {
            mount::unmount(paths::ENVIRONMENT, UnmountFlags::DETACH)?;
        }
        if fstat(&tree)?.st_ino == self.base {
            return Ok(());
        }
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
        mount::move_mount(tree, "", CWD, paths::ENVIRONMENT, flags)
            .context("cannot mount the environment")
    }
}
