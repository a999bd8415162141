//! The worker for one file operation.

use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use emberd_proto::api::{Entry, EntryKind};
use emberd_proto::link::{FsAction, FsOperation, MAX_LISTED_FILES};
use rustix::io::Errno;
use walkdir::WalkDir;

use super::messages::{FromWorker, MAX_FRAME};
use super::transfer::{self, FromClient, ToClient, make_parents, walk_error};
use super::{archive, attributes, paths, scratch};

/// Returns the last frame.
pub(super) fn perform(
    FsOperation { path, action }: FsOperation,
    disk_bytes: u64,
    own_folders: &[String],
    agent: &UnixStream,
) -> io::Result<FromWorker> {
    let names_a_folder = path.ends_with(b"/");
    let (asked, path) = (paths::absolute(&path), paths::resolve(&path));
    match action {
        FsAction::Stat { no_follow } => {
            let found = if no_follow { path.symlink_metadata() } else { path.metadata() };
            let entries = vec![entry(asked, &path, &found?)];
            return Ok(FromWorker::Done { entries, is_complete: true });
        }
        FsAction::List { depth } => return list(&asked, &path, depth),
        FsAction::Read => transfer::read(&path, disk_bytes, agent),
        FsAction::Write if names_a_folder => Err(Errno::ISDIR.into()),
        FsAction::Write => transfer::write(&path, &mut FromClient::new(agent), 0o644),
        FsAction::MakeFolder { recursive: true } => fs::create_dir_all(path),
        FsAction::MakeFolder { recursive: false } => fs::create_dir(path),
        FsAction::Move { to } => rename(&path, &paths::resolve(&to), disk_bytes),
        FsAction::Copy { recursive: false, .. } if path.is_dir() => Err(Errno::ISDIR.into()),
        FsAction::Copy { to, .. } => copy(&path, &paths::resolve(&to), disk_bytes),
        FsAction::Remove { recursive } => remove(&path, recursive),
        FsAction::SetAttributes(attributes) => attributes::set(&path, &attributes),
        FsAction::Unlink => fs::remove_file(path),
        FsAction::ReadArchive => archive::pack(&path, disk_bytes, ToClient(agent)),
        FsAction::WriteArchive => archive::unpack(&path, FromClient::new(agent)),
        FsAction::SaveScratch => scratch::save(own_folders, ToClient(agent)),
        FsAction::LoadScratch { is_empty: true } => scratch::clear(own_folders),
        FsAction::LoadScratch { is_empty: false } => scratch::clear(own_folders)
            .and_then(|()| scratch::load(own_folders, FromClient::new(agent))),
    }?;
    Ok(FromWorker::Done { entries: Vec::new(), is_complete: true })
}

/// `shown` is the client's name for `path`.
pub(super) fn entry(shown: PathBuf, path: &Path, found: &Metadata) -> Entry {
    let bytes = |path: PathBuf| path.into_os_string().into_vec();
    let target = path.read_link().ok();
    let resolved = target.as_ref().and_then(|_| path.canonicalize().ok());
    // A frame has no form for a time before 1970.
    let since = found.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    Entry {
        path: bytes(shown),
        kind: kind_of(found),
        size: found.len(),
        mode: found.mode() & 0o7777,
        modified: UNIX_EPOCH + since.unwrap_or(Duration::ZERO),
        target: target.map(bytes),
        resolved: resolved.and_then(|end| Some((bytes(end), kind_of(&path.metadata().ok()?)))),
        is_own: found.uid() == rustix::process::geteuid().as_raw(),
        attributes: attributes::of(path),
    }
}

fn kind_of(found: &Metadata) -> EntryKind {
    match found.file_type() {
        kind if kind.is_file() => EntryKind::File,
        kind if kind.is_dir() => EntryKind::Folder,
        kind if kind.is_symlink() => EntryKind::Link,
        _ => EntryKind::Other,
    }
}

/// No less than it takes in a frame.
pub(super) fn size_in_frame(entry: &Entry) -> usize {
    let links = entry.target.iter().chain(entry.resolved.iter().map(|(path, _)| path));
    let attributes = entry.attributes.iter().map(|(name, value)| 16 + name.len() + value.len());
    128 + entry.path.len() + links.map(Vec::len).chain(attributes).sum::<usize>()
}

fn list(shown: &Path, folder: &Path, depth: u32) -> io::Result<FromWorker> {
    fs::read_dir(folder)?;
    let walk = WalkDir::new(folder).min_depth(1).max_depth(depth.max(1) as usize);
    let (mut entries, mut is_complete, mut bytes) = (Vec::new(), true, 0);
    for found in walk.sort_by_file_name() {
        let described = found.and_then(|found| {
            let name = found.path().strip_prefix(folder).unwrap_or(found.path());
            Ok(entry(shown.join(name), found.path(), &found.metadata()?))
        });
        match described.map_err(walk_error) {
            Ok(entry) => {
                bytes += size_in_frame(&entry);
                if entries.len() == MAX_LISTED_FILES || bytes > MAX_FRAME {
                    return Ok(FromWorker::Done { entries, is_complete: false });
                }
                entries.push(entry);
            }
            Err(error) => is_complete &= error.kind() == io::ErrorKind::NotFound,
        }
    }
    Ok(FromWorker::Done { entries, is_complete })
}

fn remove(path: &Path, recursive: bool) -> io::Result<()> {
    match (path.symlink_metadata()?.is_dir(), recursive) {
        (false, _) => fs::remove_file(path),
        (true, false) => fs::remove_dir(path),
        (true, true) => fs::remove_dir_all(path),
    }
}

/// Each scratch folder is a file system of its own, so between two this copies and then removes.
fn rename(from: &Path, to: &Path, disk_bytes: u64) -> io::Result<()> {
    let found = from.symlink_metadata()?;
    make_parents(to)?;
    match fs::rename(from, to) {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {}
        renamed => return renamed,
    }
    // Find out now if it cannot be removed, as `rename` would have.
    rustix::fs::access(from.parent().unwrap_or(from), rustix::fs::Access::WRITE_OK)?;
    match to.symlink_metadata() {
        Ok(_) if found.is_dir() => fs::remove_dir(to)?,
        Ok(old) if old.is_symlink() => fs::remove_file(to)?,
        _ => {}
    }
    if found.is_symlink() { copy_link(from, to) } else { copy(from, to, disk_bytes) }?;
    remove(from, true)
}

/// Copies what `from` leads to. Links inside a folder stay links.
fn copy(from: &Path, to: &Path, disk_bytes: u64) -> io::Result<()> {
    let copy_file = |from: &Path, to: &Path| {
        let mut file = transfer::open_to_read(from, disk_bytes)?;
        let mode = file.metadata()?.mode();
        transfer::write(to, &mut file, mode)
    };
    if !from.metadata()?.is_dir() {
        return copy_file(from, to);
    }
    let from = from.canonicalize()?;
    let nearest = to.ancestors().find_map(|folder| folder.canonicalize().ok());
    if nearest.is_some_and(|folder| folder.starts_with(&from)) {
        return Err(io::Error::other("a folder cannot be copied into itself"));
    }
    for found in WalkDir::new(&from) {
        let found = found.map_err(walk_error)?;
        let to: PathBuf = to
            .components()
            .chain(found.path().components().skip(from.components().count()))
            .collect();
        if found.file_type().is_symlink() {
            copy_link(found.path(), &to)?;
        } else if !found.file_type().is_dir() {
            copy_file(found.path(), &to)?;
        } else if !to.is_dir() {
            fs::create_dir_all(&to)?;
            let mode = found.metadata().map_err(walk_error)?.mode();
            fs::set_permissions(&to, Permissions::from_mode(mode & 0o777 | 0o700))?;
        }
    }
    Ok(())
}

fn copy_link(from: &Path, to: &Path) -> io::Result<()> {
    let target = from.read_link()?;
    let _ = fs::remove_file(to);
    symlink(target, to)
}
