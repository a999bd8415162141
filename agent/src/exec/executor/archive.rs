//! Whole folders in and out, as tar archives.

use std::collections::HashSet;
use std::fs;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use emberd_proto::codec::CHUNK;
use rustix::io::Errno;
use walkdir::WalkDir;

use super::transfer;

/// Links are stored as links. Devices, sockets and FIFOs are left out.
pub(crate) fn pack(folder: &Path, disk_bytes: u64, client: impl Write) -> io::Result<()> {
    if !folder.metadata()?.is_dir() {
        return Err(Errno::NOTDIR.into());
    }
    let mut archive = tar::Builder::new(BufWriter::with_capacity(CHUNK, client));
    let (mut claimed, mut stored, mut linked) = (0_u64, 0_u64, HashSet::new());
    let mut append = |entry: walkdir::DirEntry| {
        let (found, mut header) = (entry.metadata()?, tar::Header::new_gnu());
        let name = entry.path().strip_prefix(folder).map_err(io::Error::other)?;
        header.set_metadata(&found);
        if found.is_file() {
            // Many sparse files, or many names of one file, would make an archive of any size.
            claimed = claimed.saturating_add(found.len());
            if found.nlink() == 1 || linked.insert((found.dev(), found.ino())) {
                stored += found.blocks() * 512;
            }
            transfer::check_density(claimed, stored, disk_bytes)?;
            let file = transfer::open_to_read(entry.path(), disk_bytes)?;
            archive.append_data(&mut header, name, transfer::exactly(file, found.len()))
        } else if found.is_dir() {
            archive.append_data(&mut header, name, io::empty())
        } else if found.is_symlink() {
            archive.append_link(&mut header, name, entry.path().read_link()?)
        } else {
            Ok(())
        }
    };
    let mut entries = WalkDir::new(folder).min_depth(1).sort_by_file_name().into_iter();
    if let Err(error) = entries.try_for_each(|entry| append(entry.map_err(transfer::walk_error)?)) {
        // Dropping it would write the end marker, and part of a folder would look whole.
        std::mem::forget(archive);
        return Err(error);
    }
    archive.into_inner()?.flush()
}

/// An entry whose path would leave `folder` is skipped or refused.
pub(super) fn unpack(folder: &Path, mut client: impl Read) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    tar::Archive::new(&mut client).unpack(folder)?;
    // Only reading to the end shows that the upload was whole.
    transfer::copy(&mut client, &mut io::sink())
}
