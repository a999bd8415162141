//! Mounting, with errors that name the place.

use std::ffi::CString;
use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{CWD, FileType, fstat};
use rustix::io::Errno;
use rustix::mount::{self, MountAttrFlags, MountFlags, MoveMountFlags, OpenTreeFlags};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::sys;

const READ_ONLY: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_RDONLY;
const NONE: MountAttrFlags = MountAttrFlags::empty();

/// Neither set-user-id programs nor devices.
pub(super) const NOSUID_NODEV: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

pub(super) fn enter(namespace: BorrowedFd) -> Result<()> {
    move_into_link_name_space(namespace, Some(LinkNameSpaceType::Mount))
        .context("cannot enter a mount namespace")
}

/// Mounts a new file system of `kind`.
pub(super) fn mount_new(kind: &str, target: &str, flags: MountFlags, options: &str) -> Result<()> {
    mount::mount(kind, target, kind, flags, CString::new(options)?.as_c_str())
        .with_context(|| format!("cannot mount {kind} on {target}"))
}

/// Covers a file or folder, if there is one, with an empty one.
pub(super) fn mask(path: &str) -> Result<()> {
    match mount::mount_bind("/dev/null", path) {
        Err(Errno::NOENT) => Ok(()),
        Err(Errno::NOTDIR) => {
            mount_new("tmpfs", path, NOSUID_NODEV | MountFlags::RDONLY, "mode=555")
        }
        other => other.with_context(|| format!("cannot mask {path}")),
    }
}

/// A copy of the mounts at and below a path, not yet attached anywhere.
pub(super) struct Tree(OwnedFd);

impl Tree {
    pub(super) fn copy(source: &str, writable: bool) -> Result<Self> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_RECURSIVE;
        let copy = || -> Result<Self> {
            let tree = Self(mount::open_tree(CWD, source, flags)?);
            let mut set = MountAttrFlags::MOUNT_ATTR_NOSUID;
            set.set(READ_ONLY, !writable);
            set.set(MountAttrFlags::MOUNT_ATTR_NODEV, tree.kind()? != FileType::CharacterDevice);
            sys::change_mount(tree.0.as_fd(), set, NONE, true)?;
            Ok(tree)
        };
        copy().with_context(|| format!("cannot mount {source}"))
    }

    pub(super) fn map_ids(&self, user_namespace: &OwnedFd) -> std::io::Result<()> {
        sys::map_mount_ids(self.0.as_fd(), user_namespace.as_fd())
    }

    fn kind(&self) -> Result<FileType> {
        Ok(FileType::from_raw_mode(fstat(&self.0)?.st_mode))
    }

    /// Attaches the tree at `target`, making a mount point where there is none.
    pub(super) fn attach(self, target: &Path) -> Result<()> {
        let attach = || -> Result<()> {
            if self.kind()? == FileType::Directory {
                fs::create_dir_all(target)?;
            } else if !target.exists() {
                write_file(target, "")?;
            }
            let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
            Ok(mount::move_mount(&self.0, "", CWD, target, flags)?)
        };
        attach().with_context(|| format!("cannot mount on {}", target.display()))
    }
}

pub(super) fn make_parents(path: &Path) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

pub(super) fn write_file(path: &Path, contents: &str) -> std::io::Result<()> {
    make_parents(path)?;
    fs::write(path, contents)
}

/// Makes every mount read-only but those at the paths in `except`.
pub(super) fn make_all_read_only<'a>(except: impl IntoIterator<Item = &'a str>) -> Result<()> {
    sys::change_mount(fs::File::open("/")?.as_fd(), READ_ONLY, NONE, true)
        .context("cannot make the root read-only")?;
    for path in except {
        mount::open_tree(CWD, path, OpenTreeFlags::OPEN_TREE_CLOEXEC)
            .map_err(Into::into)
            .and_then(|mount| sys::change_mount(mount.as_fd(), NONE, READ_ONLY, false))
            .with_context(|| format!("cannot make {path} writable"))?;
    }
    Ok(())
}

/// Keeps mounts made here from reaching the parent namespace, and its later ones from coming in.
pub(super) fn stop_propagation() -> Result<()> {
    let flags = mount::MountPropagationFlags::PRIVATE | mount::MountPropagationFlags::REC;
    mount::mount_change("/", flags).context("cannot make the mounts private")
}
