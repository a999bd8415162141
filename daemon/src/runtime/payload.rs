//! The agent and its Python, which `build.rs` puts inside this binary.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::platform::AGENT;

pub(super) const AGENT_NAME: &str = "emberd-agent";

const PYTHON: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/python.rs"));

pub(super) fn unpack(folder: &Path) -> io::Result<()> {
    public_file(&folder.join(AGENT_NAME), AGENT, 0o555)?;
    PYTHON.iter().try_for_each(|(name, source)| public_file(&folder.join(name), source, 0o444))
}

/// Makes a folder that the sandbox's user can read once it is mounted, whatever our umask.
pub(super) fn public_folder(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

pub fn public_file(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    path.parent().map_or(Ok(()), public_folder)?;
    fs::write(path, contents)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}
