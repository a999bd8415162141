//! The files of an environment: only folders and regular files, readable by all, written once.

use std::cell::Cell;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use walkdir::WalkDir;

const BYTECODE_FOLDER: &str = "__pycache__";
/// For all that precedes a file in an archive. The `tar` crate reads a name of any length.
const MAX_HEADERS: u64 = 32 << 10;

/// Everything below `root`, by its path from there. A folder comes before its contents.
pub(super) fn entries(root: &Path) -> impl Iterator<Item = io::Result<(PathBuf, Metadata)>> {
    WalkDir::new(root).min_depth(1).into_iter().map(move |entry| {
        let entry = entry?;
        let path = entry.path().strip_prefix(root).map_err(io::Error::other)?;
        Ok((path.to_owned(), entry.metadata()?))
    })
}

/// Its space on disk. What vanishes meanwhile counts for nothing.
pub(super) fn size(root: &Path) -> u64 {
    entries(root).flatten().map(|(_, metadata)| metadata.blocks() * 512).sum()
}

fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// Makes a folder, and those above it, that the sandbox's user can read whatever our umask.
pub(super) fn make_folder(path: &Path) -> io::Result<()> {
    if !path.is_dir() {
        path.parent().map_or(Ok(()), make_folder)?;
        fs::create_dir(path)?;
        set_mode(path, 0o755)?;
    }
    Ok(())
}

/// Writes a new file in the place of any old one, whose other links keep their contents.
pub(super) fn write(path: &Path, mut contents: impl Read) -> io::Result<()> {
    path.parent().map_or(Ok(()), make_folder)?;
    let _ = fs::remove_file(path);
    io::copy(&mut contents, &mut File::create_new(path)?)?;
    set_mode(path, 0o644)
}

pub(super) fn keep_only_execute_bit(path: &Path, mode: u32) -> io::Result<()> {
    set_mode(path, if mode & 0o100 == 0 { 0o644 } else { 0o755 })
}

/// Makes what uv installed plain. Bytecode that came in a wheel goes, since environments share
/// bytecode wherever their sources agree.
pub(super) fn sanitise(root: &Path) -> Result<()> {
    for (name, metadata) in entries(root).collect::<io::Result<Vec<_>>>()? {
        let path = root.join(&name);
        if name.iter().any(|part| part == BYTECODE_FOLDER) {
            let _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
        } else if metadata.is_dir() {
            set_mode(&path, 0o755)?;
        } else {
            ensure!(metadata.is_file(), "{} is not a regular file", name.display());
            keep_only_execute_bit(&path, metadata.mode())?;
        }
    }
    Ok(())
}

/// Where an interpreter whose cache tag is `tag` looks for the bytecode of `source`.
pub(super) fn bytecode_of(source: &Path, tag: &str) -> PathBuf {
    let name = source.with_extension(format!("{tag}.pyc"));
    source.with_file_name(BYTECODE_FOLDER).join(name.file_name().unwrap_or_default())
}

/// Replaces each file that `base` has too with a link to that one, so that both share disk and
/// page cache, and takes over its bytecode. Returns the sources that are left to compile.
pub(super) fn share_with(root: &Path, base: Option<&Path>, tag: &str) -> io::Result<Vec<PathBuf>> {
    let mut uncompiled = Vec::new();
    for (name, metadata) in entries(root).collect::<io::Result<Vec<_>>>()? {
        let path = root.join(&name);
        // Packages' own tests are a third of the data profile, and nobody imports them.
        let is_source = metadata.is_file()
            && name.extension().is_some_and(|ending| ending == "py")
            && !name.iter().any(|part| part == "tests");
        match base.filter(|base| is_same_file(&path, &metadata, &base.join(&name))) {
            Some(base) => {
                fs::remove_file(&path)?;
                fs::hard_link(base.join(&name), &path)?;
                let bytecode = bytecode_of(&name, tag);
                if is_source && base.join(&bytecode).is_file() {
                    make_folder(&path.with_file_name(BYTECODE_FOLDER))?;
                    fs::hard_link(base.join(&bytecode), root.join(&bytecode))?;
                }
            }
            None if is_source => uncompiled.push(name),
            None => {}
        }
    }
    Ok(uncompiled)
}

fn is_same_file(path: &Path, metadata: &Metadata, other: &Path) -> bool {
    let is_alike =
        |other: Metadata| (other.len(), other.mode()) == (metadata.len(), metadata.mode());
    metadata.is_file()
        && other.metadata().is_ok_and(is_alike)
        && matches!((digest(path), digest(other)), (Ok(ours), Ok(theirs)) if ours == theirs)
}

/// A file's SHA-256, in constant memory.
pub(super) fn digest(path: &Path) -> io::Result<[u8; 32]> {
    let (mut file, mut hash) =
        (BufReader::with_capacity(64 << 10, File::open(path)?), Sha256::new());
    while let piece @ [_, ..] = file.fill_buf()? {
        hash.update(piece);
        let length = piece.len();
        file.consume(length);
    }
    Ok(hash.finalize().into())
}

/// Copies a tree, as links to its files.
pub(super) fn link(from: &Path, to: &Path) -> io::Result<()> {
    make_folder(to)?;
    entries(from).try_for_each(|entry| match entry? {
        (name, metadata) if metadata.is_dir() => make_folder(&to.join(name)),
        (name, _) => fs::hard_link(from.join(&name), to.join(name)),
    })
}

/// Adds links to those of `from`'s files that are `wanted`, where `to` has nothing of that name.
pub(super) fn fill_from(from: &Path, to: &Path, wanted: impl Fn(&Path) -> bool) -> io::Result<()> {
    entries(from).try_for_each(|entry| match entry? {
        (name, _) if !wanted(&name) || to.join(&name).exists() => Ok(()),
        (name, metadata) if metadata.is_dir() => make_folder(&to.join(name)),
        (name, _) => fs::hard_link(from.join(&name), to.join(name)),
    })
}

/// Unpacks what a sandbox sent. It gets to choose contents, and names that are `expected`.
pub(super) fn unpack(
    archive: impl Read,
    root: &Path,
    mut expected: impl FnMut(&Path) -> bool,
) -> Result<()> {
    let left = Cell::new(MAX_HEADERS);
    for entry in tar::Archive::new(Metered(archive, &left)).entries()? {
        let entry = entry?;
        left.set(entry.size().saturating_add(MAX_HEADERS));
        let name = entry.path()?.into_owned();
        let is_file = entry.header().entry_type().is_file();
        let shown = name.to_string_lossy().escape_debug().to_string();
        ensure!(is_file && expected(&name), "the build sent an unexpected file: {shown}");
        write(&root.join(&name), entry).with_context(|| format!("cannot write {shown}"))?;
    }
    Ok(())
}

/// A reader, and how much more of it may be read.
struct Metered<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(count as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("the build sent too long a name"))?);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_bounded_and_contents_are_not() {
        let (root, contents) = (tempfile::tempdir().unwrap(), vec![7; 1 << 20]);
        let (long, endless) = ("a".repeat(200), "b".repeat(1 << 20));
        let mut archive = tar::Builder::new(Vec::new());
        for name in [&long, &endless] {
            let mut header = tar::Header::new_gnu();
            header.set_size(contents.len() as u64);
            archive.append_data(&mut header, name, &contents[..]).unwrap();
        }
        let refused = unpack(&archive.into_inner().unwrap()[..], root.path(), |_| true);
        assert_eq!(refused.unwrap_err().to_string(), "the build sent too long a name");
        assert_eq!(digest(&root.path().join(long)).unwrap()[..], Sha256::digest(contents)[..]);
    }
}
