//! A daemon's own folder: its identity, and the files that it mounts into every container.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use emberd_proto::link::{HOSTNAME, Mount, SANDBOX_ID, paths};
use sha2::{Digest, Sha256};

use super::{Location, payload, read_only, workspace_disk};
use crate::config::Settings;

/// What an earlier daemon's `run` is renamed to, with its id.
const EARLIER_RUN: &str = "run-";

/// Whoever holds the lock on a socket owns its folder.
#[derive(Debug)]
pub(super) struct DaemonDir {
    /// Marks what this daemon makes. A later daemon on the same socket has the same one, and so
    /// finds its orphans; one that only shares an engine does not.
    pub(super) id: String,
    pub(super) user: String,
    pub(super) socket: PathBuf,
    /// Tells this daemon's files in `run` from those of earlier ones.
    pub(super) run_id: String,
    folder: PathBuf,
}

/// The folder of the daemon with these settings.
pub fn folder(settings: &Settings) -> PathBuf {
    let name = hex::encode(Sha256::digest(settings.socket.as_os_str().as_encoded_bytes()));
    settings.state_dir.join("daemons").join(&name[..12])
}

/// The same, made where it is absent, and checked.
pub fn private_folder(settings: &Settings) -> Result<PathBuf> {
    let folder = folder(settings);
    let prepare = || {
        ensure!(folder.to_str().is_some(), "its name is not UTF-8");
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        // The agent is executed from here, so nobody else may be able to swap it.
        let user = nix::unistd::geteuid().as_raw();
        for above in folder.ancestors().take(3) {
            let owner = above.metadata()?.uid();
            ensure!(owner == user || owner == 0, "{} belongs to another user", above.display());
        }
        Ok(())
    };
    prepare().with_context(|| cannot_prepare(&folder)).map(|()| folder.clone())
}

fn cannot_prepare(folder: &Path) -> String {
    format!("cannot prepare the state folder {}", folder.display())
}

fn new_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()[..12].to_owned()
}

impl DaemonDir {
    pub(super) fn open(settings: &Settings, kept: &[Location]) -> Result<Self> {
        let folder = private_folder(settings)?;
        Self::prepare(settings, folder.clone(), kept).with_context(|| cannot_prepare(&folder))
    }

    fn prepare(settings: &Settings, folder: PathBuf, kept: &[Location]) -> Result<Self> {
        let id = match fs::read_to_string(folder.join("id")) {
            Ok(id) if !id.is_empty() => id,
            _ => {
                let id = new_id();
                fs::write(folder.join("id"), &id)?;
                id
            }
        };
        let (user, socket) = (settings.user.clone(), settings.socket.clone());
        let dir = Self { id, user, socket, run_id: new_id(), folder };
        workspace_disk::sweep(&dir.disks());
        // Containers that are kept have these mounted, and a mount follows its folder.
        if let Ok(earlier) = fs::read_to_string(dir.path("run/id")) {
            fs::rename(dir.path("run"), dir.path(format!("{EARLIER_RUN}{earlier}")))?;
        }
        dir.sweep_earlier_runs(kept)?;
        dir.write_run_files()?;
        Ok(dir)
    }

    /// Removes the files of earlier daemons that none of the `kept` containers has.
    pub(super) fn sweep_earlier_runs(&self, kept: &[Location]) -> std::io::Result<()> {
        for entry in fs::read_dir(&self.folder)?.flatten() {
            if let Some(id) = entry.file_name().to_str().and_then(|it| it.strip_prefix(EARLIER_RUN))
                && kept.iter().all(|location| location.run_id != id)
            {
                fs::remove_dir_all(entry.path())?;
            }
        }
        Ok(())
    }

    fn write_run_files(&self) -> Result<()> {
        let run = self.path("run");
        if run.exists() {
            fs::remove_dir_all(&run)?;
        }
        payload::unpack(&run.join("bin"))?;
        fs::write(run.join("id"), &self.run_id)?;
        payload::public_folder(&self.empty_folder())?;
        payload::public_folder(&self.links())?;
        payload::public_folder(&self.aliases())?;
        for name in
            paths::WORKDIR_ALIASES.into_iter().filter_map(|alias| Path::new(alias).file_name())
        {
            symlink(paths::WORKDIR, self.aliases().join(name))?;
        }
        for (name, contents) in self.etc_files() {
            payload::public_file(&run.join(name), contents.as_bytes(), 0o444)?;
        }
        Ok(())
    }

    fn etc_files(&self) -> [(&'static str, String); 3] {
        let (user, id, home) = (&self.user, SANDBOX_ID, paths::WORKDIR);
        let others = "root:x:0:0::/root:/bin/false\nnobody:x:65534:65534::/:/bin/false";
        [
            ("passwd", format!("{user}:x:{id}:{id}::{home}:/bin/sh\n{others}\n")),
            ("group", format!("{user}:x:{id}:\nroot:x:0:\nnogroup:x:65534:\n")),
            ("hosts", format!("127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {HOSTNAME}\n")),
        ]
    }

    /// What every container has of this folder.
    pub(super) fn mounts(&self) -> Vec<Mount> {
        let run = self.path("run");
        let etc =
            self.etc_files().map(|(name, _)| read_only(run.join(name), format!("/etc/{name}")));
        [read_only(run.join("bin"), paths::PAYLOAD)].into_iter().chain(etc).collect()
    }

    pub(super) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.join(name)
    }

    pub(super) fn agent(&self) -> PathBuf {
        self.path("run/bin").join(payload::AGENT_NAME)
    }

    pub(super) fn empty_folder(&self) -> PathBuf {
        self.path("run/empty")
    }

    /// What an engine's container has as [`paths::ALIASES`].
    pub(super) fn aliases(&self) -> PathBuf {
        self.path("run/aliases")
    }

    pub(super) fn disks(&self) -> PathBuf {
        self.path("disks")
    }

    /// Where agents in an engine find their sockets.
    pub(super) fn links(&self) -> PathBuf {
        self.path("run/links")
    }

    /// Whether a daemon with this folder has made containers in an engine.
    pub(super) fn used_engine(&self) -> bool {
        self.path("used-engine").exists()
    }

    pub(super) fn note_engine_use(&self) -> std::io::Result<()> {
        fs::write(self.path("used-engine"), "")
    }
}
