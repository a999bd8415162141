//! All of a session's own files, out as one stream and in again.
//!
//! Unlike an [`archive`](super::archive), it keeps hard links, holes, FIFOs, extended attributes and
//! times to the nanosecond. A mapped file is known again by its time.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use emberd_proto::codec::{self, CHUNK, Decode, Encode};
use rustix::fs::{AtFlags, CWD, Mode, SeekFrom, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;
use walkdir::{DirEntryExt, WalkDir};

/// The most bytes in an extended attribute, and in the list of their names.
const MAX_ATTRIBUTE: usize = 64 << 10;

#[derive(Encode, Decode)]
enum Item {
    Entry(Entry),
    /// Of the last entry.
    Attribute {
        name: Vec<u8>,
        value: Vec<u8>,
    },
    /// Of the last file.
    Data {
        offset: u64,
        bytes: Vec<u8>,
    },
    End,
}

#[derive(Encode, Decode)]
struct Entry {
    path: Vec<u8>,
    kind: Kind,
    mode: u32,
    /// Of the last access, and of the last change.
    times: [(i64, i64); 2],
}

#[derive(Encode, Decode)]
enum Kind {
    Folder,
    File { size: u64 },
    HardLink { to: Vec<u8> },
    Symlink { to: Vec<u8> },
    Fifo,
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// The message alone travels to the client, so it has to name the file.
fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::other(format!("{}: {error}", path.display()))
}

/// Sockets are left out, since their listeners are.
pub(super) fn save(folders: &[String], client: impl Write) -> io::Result<()> {
    let mut saver =
        Saver { client: BufWriter::with_capacity(CHUNK, client), first_names: HashMap::new() };
    // In the order in which they were made, which is what a listing goes by.
    let walks = folders.iter().map(|it| WalkDir::new(it).sort_by_key(DirEntryExt::ino));
    for entry in walks.flatten() {
        let (path, saved) = match entry {
            Ok(entry) => (entry.path().to_owned(), saver.save(entry.path())),
            Err(error) => (
                error.path().unwrap_or(Path::new("/")).to_owned(),
                Err(super::transfer::walk_error(error)),
            ),
        };
        match saved {
            // A command that is running has removed it.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            saved => saved.map_err(at(&path))?,
        }
    }
    saver.send(&Item::End)?;
    saver.client.flush()
}

struct Saver<W: Write> {
    client: BufWriter<W>,
    /// Of the files that have several, by device and inode.
    first_names: HashMap<(u64, u64), Vec<u8>>,
}

impl<W: Write> Saver<W> {
    fn send(&mut self, item: &Item) -> io::Result<()> {
        self.client.write_all(&codec::encode(item).map_err(io::Error::other)?)
    }

    fn save(&mut self, path: &Path) -> io::Result<()> {
        let (found, name) = (path.symlink_metadata()?, path.as_os_str().as_bytes());
        let (identity, mut file) = ((found.dev(), found.ino()), None);
        let kind = if found.is_dir() {
            Kind::Folder
        } else if let Some(first) = self.first_names.get(&identity) {
            return self.send_entry(name, Kind::HardLink { to: first.clone() }, &found);
        } else if found.is_file() {
            let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOATIME;
            file = Some(OpenOptions::new().read(true).custom_flags(flags).open(path)?);
            Kind::File { size: found.len() }
        } else if found.is_symlink() {
            Kind::Symlink { to: path.read_link()?.into_os_string().into_vec() }
        } else if found.file_type().is_fifo() {
            Kind::Fifo
        } else {
            return Ok(());
        };
        if !found.is_dir() && found.nlink() > 1 {
            self.first_names.insert(identity, name.to_vec());
        }
        self.send_entry(name, kind, &found)?;
        self.send_attributes(path)?;
        file.map_or(Ok(()), |file| self.send_data(&file, found.len()))
    }

    fn send_entry(&mut self, path: &[u8], kind: Kind, found: &Metadata) -> io::Result<()> {
        let times = [(found.atime(), found.atime_nsec()), (found.mtime(), found.mtime_nsec())];
        self.send(&Item::Entry(Entry { path: path.to_vec(), kind, mode: found.mode(), times }))
    }

    fn send_attributes(&mut self, path: &Path) -> io::Result<()> {
        use rustix::buffer::spare_capacity;
        let mut names = Vec::with_capacity(MAX_ATTRIBUTE);
        match rustix::fs::llistxattr(path, spare_capacity(&mut names)) {
            Ok(_) | Err(Errno::NOTSUP) => {}
            Err(error) => return Err(error.into()),
        }
        for name in names.split(|&byte| byte == 0).filter(|name| name.starts_with(b"user.")) {
            let mut value = Vec::with_capacity(MAX_ATTRIBUTE);
            rustix::fs::lgetxattr(path, name, spare_capacity(&mut value))?;
            self.send(&Item::Attribute { name: name.to_vec(), value })?;
        }
        Ok(())
    }

    fn send_data(&mut self, file: &File, size: u64) -> io::Result<()> {
        let (mut offset, mut next_hole) = (0, 0);
        while offset < size {
            if offset >= next_hole {
                match rustix::fs::seek(file, SeekFrom::Data(offset)) {
                    Err(Errno::NXIO) => break,
                    data => offset = data?,
                }
                next_hole = rustix::fs::seek(file, SeekFrom::Hole(offset))?;
            }
            let left = next_hole.min(size).saturating_sub(offset);
            let mut bytes = vec![0; usize::try_from(left).map_or(CHUNK, |it| it.min(CHUNK))];
            let count = file.read_at(&mut bytes, offset)?;
            if count == 0 {
                break;
            }
            bytes.truncate(count);
            self.send(&Item::Data { offset, bytes })?;
            offset += count as u64;
        }
        Ok(())
    }
}

/// Empties `folders`. No folder of the host's can be granted inside one.
pub(super) fn clear(folders: &[String]) -> io::Result<()> {
    for folder in folders.iter().map(Path::new) {
        allow_changes(folder);
        let entries = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        for path in entries.map_err(at(folder))?.iter().map(fs::DirEntry::path) {
            let is_folder = path.symlink_metadata().is_ok_and(|it| it.is_dir());
            if is_folder { fs::remove_dir_all(&path) } else { fs::remove_file(&path) }
                .map_err(at(&path))?;
        }
    }
    Ok(())
}

/// Gives the owner every right in `folder` and in the folders below it.
fn allow_changes(folder: &Path) {
    let mut unvisited = vec![folder.to_owned()];
    while let Some(folder) = unvisited.pop() {
        if let Ok(found) = folder.metadata()
            && found.mode() & 0o700 != 0o700
        {
            let _ = fs::set_permissions(&folder, Permissions::from_mode(found.mode() | 0o700));
        }
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let folders = entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()));
        unvisited.extend(folders.map(|it| it.path()));
    }
}

/// Makes what [`save`] has sent, in folders that are empty.
pub(super) fn load(folders: &[String], mut client: impl Read) -> io::Result<()> {
    let (mut entries, mut file) = (Vec::<Entry>::new(), None::<File>);
    let is_root = |entry: &Entry| folders.iter().any(|it| it.as_bytes() == entry.path);
    loop {
        let last = entries.last().map_or(Path::new("/"), |entry| as_path(&entry.path));
        match (codec::read_blocking(&mut client).map_err(io::Error::other)?, &file) {
            (Item::Entry(entry), _) => {
                if !is_root(&entry) {
                    file = make(&entry).map_err(at(as_path(&entry.path)))?;
                }
                entries.push(entry);
            }
            (Item::Attribute { name, value }, _) => {
                let set = rustix::fs::lsetxattr(last, name, &value, XattrFlags::empty());
                set.map_err(io::Error::from).map_err(at(last))?;
            }
            (Item::Data { offset, bytes }, Some(file)) => {
                file.write_all_at(&bytes, offset).map_err(at(last))?;
            }
            (Item::Data { .. }, None) => return Err(io::ErrorKind::InvalidData.into()),
            (Item::End, _) => break,
        }
    }
    // Last, and from the inside out: a folder's mode may forbid changes, and each moves its time.
    for entry in entries.iter().rev() {
        match set_metadata(entry) {
            // An engine's scratch folders may be root's.
            Err(_) if is_root(entry) => {}
            set => set.map_err(at(as_path(&entry.path)))?,
        }
    }
    Ok(())
}

fn make(Entry { path, kind, .. }: &Entry) -> io::Result<Option<File>> {
    let path = as_path(path);
    match kind {
        Kind::File { size } => {
            let file = File::create_new(path)?;
            return file.set_len(*size).map(|()| Some(file));
        }
        Kind::Folder => fs::create_dir(path)?,
        Kind::HardLink { to } => fs::hard_link(as_path(to), path)?,
        Kind::Symlink { to } => std::os::unix::fs::symlink(as_path(to), path)?,
        Kind::Fifo => rustix::fs::mkfifoat(CWD, path, Mode::RUSR)?,
    }
    Ok(None)
}

fn set_metadata(Entry { path, kind, mode, times }: &Entry) -> io::Result<()> {
    if matches!(kind, Kind::Folder | Kind::File { .. } | Kind::Fifo) {
        fs::set_permissions(as_path(path), Permissions::from_mode(mode & 0o7777))?;
    }
    let [last_access, last_modification] =
        times.map(|(tv_sec, tv_nsec)| Timespec { tv_sec, tv_nsec });
    let times = Timestamps { last_access, last_modification };
    Ok(rustix::fs::utimensat(CWD, as_path(path), &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
