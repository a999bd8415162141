//! A workspace on disk: a file system of its own in a sparse file, so that the kernel holds its limit.
//!
//! The file has no name and the host's mount lasts only while the container starts. So the kernel
//! frees all of it when the container ends, even if the daemon has crashed.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use emberd_proto::api::Failure;
use emberd_proto::link::{Mount, SANDBOX_ID, paths};
use tokio::process::Command;

use super::read_only;
use crate::platform;

/// A new, empty workspace. It is mounted on the host until this is dropped.
pub struct WorkspaceDisk {
    folder: PathBuf,
}

impl WorkspaceDisk {
    /// Makes one of `bytes` below `parent`.
    pub async fn create(parent: &Path, bytes: u64) -> Result<Self, Failure> {
        if !rustix::process::geteuid().is_root() {
            return Err(Failure::unavailable(
                "a workspace on disk needs a daemon that runs as root",
            )
            .with_hint("leave `workspace` out of the profile, or grant it a writable folder"));
        }
        let disk = Self { folder: parent.join(uuid::Uuid::new_v4().simple().to_string()) };
        disk.format_and_mount(bytes).await.map_err(|error| {
            Failure::unavailable(error.context("cannot make a workspace on disk"))
                .with_hint("it needs mkfs.ext4, mount and loop devices")
        })?;
        Ok(disk)
    }

    async fn format_and_mount(&self, bytes: u64) -> Result<()> {
        // It is root's, so a container that missed the mount cannot write to the host's disk.
        fs::create_dir_all(&self.folder)?;
        let image = self.folder.with_extension("img");
        File::create_new(&image)?.set_len(bytes)?;
        let options = format!("lazy_itable_init=1,nodiscard,root_owner={SANDBOX_ID}:{SANDBOX_ID}");
        let mut format = Command::new("mkfs.ext4");
        run(format
            .args(["-q", "-m0", "-O", "^has_journal,^resize_inode", "-E", &options])
            .arg(&image))
        .await?;
        let mut mount = Command::new("mount");
        run(mount
            .args(["-t", "ext4", "-o", "loop,nosuid,nodev,noinit_itable"])
            .args([&image, &self.folder]))
        .await?;
        fs::remove_file(image)?;
        Ok(fs::remove_dir(self.folder.join("lost+found"))?)
    }

    pub fn mount(&self) -> Mount {
        Mount { writable: true, ..read_only(&self.folder, paths::WORKDIR) }
    }
}

impl Drop for WorkspaceDisk {
    fn drop(&mut self) {
        // Each fails where an earlier step did not get that far.
        let _ = platform::detach_mount(&self.folder);
        let _ = fs::remove_dir(&self.folder);
        let _ = fs::remove_file(self.folder.with_extension("img"));
    }
}

/// Removes those that a daemon was making when it died.
pub(super) fn sweep(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        drop(WorkspaceDisk { folder: entry.path() });
    }
}

async fn run(command: &mut Command) -> Result<()> {
    let name = command.as_std().get_program().display().to_string();
    let output = command.output().await.with_context(|| format!("cannot run {name}"))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
