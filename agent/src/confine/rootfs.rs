//! The embedded runtime's container: the namespaces, root file system and seccomp filter that an
//! engine would have made.

use std::collections::HashMap;
use std::fs;
use std::os::fd::BorrowedFd;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use emberd_proto::link::{Mount, RootEntry, RootFs, SANDBOX_ID, Setup, paths};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::mount::{MountFlags, UnmountFlags, unmount};
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitOptions};
use rustix::thread::UnshareFlags;

use super::mounts::{self, NOSUID_NODEV, Tree};
use super::{privileges, sys};

/// Where the new root is put together. Every host has it, and this namespace is private.
const STAGE: &str = "/tmp";

/// Returns in PID 1 of the new container. The calling process stays outside, to end it.
pub(super) fn enter(root: &RootFs, setup: &Setup, lifeline: BorrowedFd) -> Result<()> {
    let namespaces = UnshareFlags::NEWNS
        | UnshareFlags::NEWPID
        | UnshareFlags::NEWNET
        | UnshareFlags::NEWIPC
        | UnshareFlags::NEWUTS;
    // Root builds it as root, because its Python may lie where no other user can look.
    let is_root = process::geteuid().is_root();
    process::setsid().context("cannot leave the daemon's session")?;
    let mut mappings = HashMap::new();
    if is_root {
        // Before the new PID namespace, whose first process must be the agent.
        for mount in mounts_of(root).filter(|mount| mount.as_owner) {
            let found = fs::metadata(&mount.source)
                .with_context(|| format!("cannot mount {}", mount.source))?;
            mappings.insert(&mount.target, privileges::owner_mapping(found.uid(), found.gid())?);
        }
        sys::unshare(namespaces).context("cannot make namespaces")?;
    } else {
        privileges::enter_user_namespace(namespaces)?;
    }
    if let Some(agent) = sys::fork(UnshareFlags::empty()).context("cannot start the container")? {
        kill_on_hangup(agent, lifeline);
    }
    mounts::stop_propagation()?;
    build_root(root, setup, mappings)?;
    leave_host_root().context("cannot change to the container's root")?;
    if is_root {
        privileges::leave_root()?;
    }
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    sys::install_filter(&root.syscall_filter).context("cannot install the seccomp filter")
}

/// Kills the container when its lifeline closes, and exits once nothing is left of it.
fn kill_on_hangup(agent: Pid, lifeline: BorrowedFd) -> ! {
    if let Ok(exited) = process::pidfd_open(agent, PidfdFlags::empty()) {
        let mut either =
            [PollFd::new(&exited, PollFlags::IN), PollFd::new(&lifeline, PollFlags::RDHUP)];
        let _ = rustix::io::retry_on_intr(|| poll(&mut either, None));
    }
    let _ = process::kill_process(agent, Signal::KILL);
    let _ = process::waitpid(Some(agent), WaitOptions::empty());
    std::process::exit(0)
}

fn mounts_of(root: &RootFs) -> impl Iterator<Item = &Mount> {
    root.entries
        .iter()
        .filter_map(|it| if let RootEntry::Mount(mount) = it { Some(mount) } else { None })
}

/// `mappings` has a user namespace for each target that is to be mounted as its owner.
fn build_root(root: &RootFs, setup: &Setup, mut mappings: HashMap<&String, OwnedFd>) -> Result<()> {
    // The sources are copied before the stage covers any of them.
    let mut trees = Vec::new();
    for mount in mounts_of(root) {
        let tree = Tree::copy(&mount.source, mount.writable)?;
        // Where the file system cannot do that, a read-only folder shows what any user may read.
        if let Some(Err(error)) = mappings.remove(&mount.target).map(|it| tree.map_ids(&it))
            && mount.writable
        {
            bail!(
                "cannot make {} writable: its file system has no id-mapped mounts ({error}); run emberd as the folder's owner and not as root",
                mount.source
            );
        }
        trees.push(tree);
    }
    let mut trees = trees.into_iter();
    mounts::mount_new("tmpfs", STAGE, NOSUID_NODEV, "mode=755")?;
    // The template's scratch folders. Each sandbox covers them with its own.
    let scratch = format!("{},mode=755,uid={SANDBOX_ID}", setup.limits.scratch_options());
    for folder in [paths::WORKDIR, "/tmp"] {
        mount_staged("tmpfs", folder, NOSUID_NODEV, &scratch)?;
    }
    mount_staged("proc", "/proc", NOSUID_NODEV | MountFlags::NOEXEC, "")?;
    // Covered later, when the root is read-only.
    for folder in ["/sys", paths::VAR_TMP] {
        fs::create_dir_all(staged(folder))?;
    }
    for entry in &root.entries {
        match entry {
            RootEntry::Mount(mount) => {
                trees.next().expect("one tree for each mount").attach(&staged(&mount.target))?;
            }
            RootEntry::Link { path, target } => {
                mounts::make_parents(&staged(path))?;
                std::os::unix::fs::symlink(target, staged(path))
                    .with_context(|| format!("cannot link {path}"))?;
            }
            RootEntry::File { path, contents } => {
                mounts::write_file(&staged(path), contents)
                    .with_context(|| format!("cannot write {path}"))?;
            }
        }
    }
    Ok(())
}

fn staged(path: &str) -> PathBuf {
    Path::new(STAGE).join(path.trim_start_matches('/'))
}

fn mount_staged(kind: &str, path: &str, flags: MountFlags, options: &str) -> Result<()> {
    fs::create_dir_all(staged(path))?;
    mounts::mount_new(kind, &staged(path).to_string_lossy(), flags, options)
}

fn leave_host_root() -> rustix::io::Result<()> {
    process::chdir(STAGE)?;
    process::pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    rustix::mount::mount_remount("/", MountFlags::BIND | MountFlags::RDONLY | NOSUID_NODEV, "")?;
    process::chdir("/")
}
