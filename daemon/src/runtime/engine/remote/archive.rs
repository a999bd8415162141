//! A file or a folder of the daemon's, as a tar archive for the volume.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType, Header};
use walkdir::{DirEntry, WalkDir};

/// A path on the host, and that of its copy within the volume.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Copy {
    pub(super) source: PathBuf,
    pub(super) place: PathBuf,
}

/// A file that is also in one of the `earlier` copies becomes a link to it, as it is on the host.
pub(super) fn write(to: impl Write, copy: &Copy, earlier: &[Copy]) -> io::Result<()> {
    let copied: LazyCell<HashMap<_, _>, _> = LazyCell::new(|| {
        let files = earlier.iter().flat_map(Copy::entries).flatten().filter(|(_, it)| it.is_file());
        files.map(|(file, metadata)| ((metadata.dev(), metadata.ino()), file.place)).collect()
    });
    let mut archive = Builder::new(to);
    for entry in copy.entries() {
        let (Copy { source, place }, metadata) = entry?;
        let mut header = header(EntryType::Regular, metadata.mode());
        // Python checks bytecode against it.
        header.set_mtime(metadata.mtime().try_into().unwrap_or(0));
        if metadata.is_dir() {
            header.set_entry_type(EntryType::Directory);
            archive.append_data(&mut header, place, io::empty())?;
        } else if metadata.is_symlink() {
            header.set_entry_type(EntryType::Symlink);
            archive.append_link(&mut header, place, source.read_link()?)?;
        } else if metadata.nlink() > 1
            && let Some(same) = copied.get(&(metadata.dev(), metadata.ino()))
        {
            header.set_entry_type(EntryType::Link);
            archive.append_link(&mut header, place, same)?;
        } else if metadata.is_file() {
            header.set_size(metadata.len());
            archive.append_data(
                &mut header,
                place,
                io::Read::take(File::open(source)?, metadata.len()),
            )?;
        }
    }
    archive.into_inner()?.flush()
}

/// Of something empty that root owns, so that no sandbox does.
fn header(kind: EntryType, mode: u32) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode & 0o777);
    header.set_size(0);
    header.set_uid(0);
    header.set_gid(0);
    header
}

impl Copy {
    /// Itself and all that is in it. Only a link at the top is followed, as by a mount.
    fn entries(&self) -> impl Iterator<Item = io::Result<(Self, Metadata)>> {
        // A folder may be sent over a copy that is in use. Its links then move only once their new
        // targets are whole, and a link to `.`, which takes the place of an old target, comes last.
        let turn = |entry: &DirEntry| {
            entry
                .path_is_symlink()
                .then(|| entry.path().read_link().is_ok_and(|to| to == Path::new(".")))
        };
        WalkDir::new(&self.source).sort_by_key(turn).into_iter().map(|entry| {
            let entry = entry?;
            let metadata =
                if entry.depth() == 0 { self.source.metadata()? } else { entry.metadata()? };
            let below = entry.path().strip_prefix(&self.source).expect("it was found there");
            let place = self.place.components().chain(below.components()).collect();
            Ok((Self { source: entry.into_path(), place }, metadata))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn what_an_earlier_copy_has_is_not_sent_again() {
        let folder = tempfile::tempdir().unwrap();
        let [base, new] = ["base", "new"]
            .map(|name| Copy { source: folder.path().join(name), place: name.into() });
        for copy in [&base, &new] {
            fs::create_dir(&copy.source).unwrap();
            fs::write(copy.source.join("own"), "12").unwrap();
        }
        fs::hard_link(base.source.join("own"), new.source.join("same")).unwrap();
        std::os::unix::fs::symlink("/etc", new.source.join("link")).unwrap();
        std::os::unix::fs::symlink(".", new.source.join("a")).unwrap();
        let mut bytes = Vec::new();
        write(&mut bytes, &new, &[base]).unwrap();

        let describe = |entry: io::Result<tar::Entry<_>>| {
            let entry = entry.unwrap();
            let (kind, link) = (entry.header().entry_type(), entry.link_name().unwrap());
            format!(
                "{} {kind:?} {} {}",
                entry.path().unwrap().display(),
                entry.size(),
                link.unwrap_or_default().display()
            )
        };
        let mut found: Vec<_> =
            tar::Archive::new(&*bytes).entries().unwrap().map(describe).collect();
        assert_eq!(found.split_off(3), ["new/link Symlink 0 /etc", "new/a Symlink 0 ."]);
        found.sort();
        assert_eq!(found, ["new Directory 0 ", "new/own Regular 2 ", "new/same Link 0 base/own"]);
    }
}
