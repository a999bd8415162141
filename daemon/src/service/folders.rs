//! Refuses a granted folder that would give a sandbox more than files.

use std::collections::VecDeque;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use emberd_proto::api::Failure;

use crate::config::{Folder, SecretGrant, Settings, real};

/// How many of a folder's entries are looked at, nearest first.
const MOST_INSPECTED: usize = 100_000;
const KERNEL_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];

/// Checks each profile's folders, and replaces their sources by the real paths that were checked.
/// Sandboxes may still have the `earlier` ones. Returns all that they may have from now on.
pub(super) fn vet(
    settings: &mut Settings,
    earlier: &[Folder],
    secret_files: &[PathBuf],
) -> Result<Vec<Folder>, Failure> {
    let all = settings.profiles.values().flat_map(|profile| &profile.grants.folders).chain(earlier);
    let writable: Vec<_> = all.filter(|it| it.writable).map(|it| real(&it.source)).collect();
    let private = [
        ("the daemon's socket", real(&settings.socket)),
        ("the daemon's state", real(&settings.state_dir)),
        ("the audit log", real(&settings.audit.file)),
        ("the package store", real(&settings.packages.store)),
    ];
    let all = settings.profiles.values().flat_map(|profile| &profile.grants.folders).chain(earlier);
    for source in all.map(|folder| real(&folder.source)) {
        if let Some(file) =
            secret_files.iter().find(|file| file.ancestors().any(|it| real(it) == source))
        {
            let (file, source) = (file.display(), source.display());
            return Err(Failure::invalid(format!(
                "{file} holds a secret, and sandboxes are granted {source}"
            )));
        }
    }
    for Folder { source, .. } in earlier {
        check_way(source, &writable).map_err(|why| {
            Failure::invalid(why.context(format!("{} has been granted", source.display())))
        })?;
    }
    let mut granted = earlier.to_vec();
    for profile in settings.profiles.values_mut() {
        for folder in &mut profile.grants.folders {
            folder.source = check(folder, &private, &writable).map_err(|why| {
                let (name, source) = (&profile.name, folder.source.display());
                Failure::invalid(why.context(format!("the profile {name} cannot grant {source}")))
            })?;
            if !granted.contains(folder) {
                granted.push(folder.clone());
            }
        }
    }
    Ok(granted)
}

/// Where the listener's key and the secrets are read from: each file, and its path as it was written.
pub(super) fn secret_files(settings: &Settings) -> Vec<PathBuf> {
    let secrets = settings.profiles.values().flat_map(|profile| &profile.grants.secrets);
    let key = settings.certificate.iter().map(|files| files.key.as_path());
    let files = secrets.filter_map(SecretGrant::file).chain(key);
    files.flat_map(|file| [real(file), file.into()]).collect()
}

fn check(folder: &Folder, private: &[(&str, PathBuf)], writable: &[PathBuf]) -> Result<PathBuf> {
    let source = folder.source.canonicalize()?;
    ensure!(source.is_dir(), "it is not a folder");
    source.to_str().context("its real path is not UTF-8")?;
    let kernel = KERNEL_FOLDERS.map(|path| ("the kernel's files", path.into()));
    for (what, path) in private.iter().chain(&kernel) {
        let overlaps = path.starts_with(&source) || source.starts_with(path);
        ensure!(!overlaps, "it would expose {what}, at {}", path.display());
    }
    check_way(&folder.source, writable)?;
    check_way(&source, writable)?;
    if let Some(found_path) = find_socket_or_fifo(&source) {
        bail!(
            "{} is a socket or a FIFO, which leads to a process on the host",
            found_path.display()
        );
    }
    Ok(source)
}

/// Containers mount folders by path, so no sandbox may be able to swap part of that path for a link.
fn check_way(source: &Path, writable: &[PathBuf]) -> Result<()> {
    match source.ancestors().skip(1).find(|above| writable.contains(&real(above))) {
        Some(above) => bail!("it lies in {}, which sandboxes may write", above.display()),
        None => Ok(()),
    }
}

/// A read-only mount does not stop a socket or a FIFO from being used.
fn find_socket_or_fifo(source: &Path) -> Option<PathBuf> {
    let mut folders = VecDeque::from([source.to_owned()]);
    let mut left = MOST_INSPECTED;
    while let Some(folder) = folders.pop_front() {
        for entry in folder.read_dir().into_iter().flatten().flatten() {
            if left == 0 {
                let folder = source.display();
                tracing::warn!(%folder, "only {MOST_INSPECTED} entries were searched for sockets and FIFOs");
                return None;
            }
            left -= 1;
            match entry.file_type() {
                Ok(kind) if kind.is_socket() || kind.is_fifo() => return Some(entry.path()),
                Ok(kind) if kind.is_dir() => folders.push_back(entry.path()),
                _ => {}
            }
        }
    }
    None
}
