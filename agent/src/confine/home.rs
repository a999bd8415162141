//! `/home/user` as a second mount of the working directory. As a link it can be entered, but
//! `getcwd` then gives the other name.

use std::fs;
use std::path::Path;

use anyhow::Result;
use emberd_proto::link::paths::{USER_HOME, WORKDIR};
use rustix::mount::{MountFlags, mount_bind_recursive, mount_remount};

use super::mounts::{self, NOSUID_NODEV};

const HOMES: &str = "/home";

/// Call it in the mount namespace of a sandbox that has run nothing. It leaves `/home` alone if
/// that holds anything but the link, or is not the container's own.
pub(super) fn mount() -> Result<()> {
    let leads_to = |path, end| fs::canonicalize(path).is_ok_and(|it| it == Path::new(end));
    if !(leads_to(HOMES, HOMES) && leads_to(USER_HOME, WORKDIR)) || fs::read_dir(HOMES)?.count() > 1
    {
        return Ok(());
    }
    mounts::mount_new("tmpfs", HOMES, NOSUID_NODEV, "mode=755")?;
    fs::create_dir(USER_HOME)?;
    mount_remount(HOMES, NOSUID_NODEV | MountFlags::RDONLY, "")?;
    Ok(mount_bind_recursive(WORKDIR, USER_HOME)?)
}
