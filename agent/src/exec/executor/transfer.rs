//! One file's contents, in and out.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use emberd_proto::codec::{self, CHUNK};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, fchmod, linkat};
use rustix::io::Errno;

use super::messages::{FromWorker, Upload};

/// The most that is read of a file that claims to be empty, as those in `/proc` do.
const MAX_UNSIZED: u64 = 1 << 20;
/// As many as the kernel follows.
const MAX_LINKS: usize = 40;

/// How the names of drafts start. A watch tells from them whether the file existed.
pub(super) const DRAFT_OF_NEW: &str = ".emberd-upload-new-";
pub(super) const DRAFT_OF_OLD: &str = ".emberd-upload-by-";

/// Reads an upload. One that is not committed ends in an error.
pub(super) struct FromClient<'a> {
    agent: &'a UnixStream,
    unread: io::Cursor<Vec<u8>>,
    is_committed: bool,
}

impl<'a> FromClient<'a> {
    pub(super) fn new(agent: &'a UnixStream) -> Self {
        Self { agent, unread: io::Cursor::default(), is_committed: false }
    }
}

impl Read for FromClient<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.unread.read(buffer)?;
            if count > 0 || self.is_committed || buffer.is_empty() {
                return Ok(count);
            }
            match codec::read_blocking(&mut self.agent) {
                Ok(Upload::Data(bytes)) => self.unread = io::Cursor::new(bytes),
                Ok(Upload::Commit) => self.is_committed = true,
                Err(_) => return Err(io::Error::other("the upload was cut short")),
            }
        }
    }
}

/// Sends what is written to it.
pub(super) struct ToClient<'a>(pub(super) &'a UnixStream);

impl Write for ToClient<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK)];
        FromWorker::Data(chunk.to_vec()).send(self.0).map(|()| chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Opens a regular file, without waiting on a FIFO.
fn open_regular(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    match file.metadata()? {
        found if found.is_file() => Ok(file),
        found if found.is_dir() => Err(Errno::ISDIR.into()),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

/// Refuses a file that is mostly holes and claims more than `disk_bytes`.
pub(super) fn open_to_read(path: &Path, disk_bytes: u64) -> io::Result<File> {
    let file = open_regular(path, OpenOptions::new().read(true))?;
    let found = file.metadata()?;
    check_density(found.len(), found.blocks() * 512, disk_bytes).map(|()| file)
}

/// Refuses a size of over `disk_bytes` of which little is `stored`.
pub(super) fn check_density(claimed: u64, stored: u64, disk_bytes: u64) -> io::Result<()> {
    if claimed > disk_bytes && stored < claimed / 16 {
        return Err(Errno::FBIG.into());
    }
    Ok(())
}

/// Exactly `size` bytes of `file`, whatever becomes of it.
pub(super) fn exactly(file: File, size: u64) -> impl Read {
    file.chain(io::repeat(0)).take(size)
}

pub(super) fn read(path: &Path, disk_bytes: u64, agent: &UnixStream) -> io::Result<()> {
    let file = open_to_read(path, disk_bytes)?;
    let size = file.metadata()?.len();
    if size <= MAX_UNSIZED {
        let mut contents = Vec::new();
        file.take(MAX_UNSIZED).read_to_end(&mut contents)?;
        FromWorker::Opened(contents.len() as u64).send(agent)?;
        return ToClient(agent).write_all(&contents);
    }
    FromWorker::Opened(size).send(agent)?;
    copy(&mut exactly(file, size), &mut ToClient(agent))
}

/// Replaces the file that `path` leads to, which keeps its mode, or makes it with `new_mode`. Where it
/// can, it writes a draft first, so that a failure leaves the older file as it was.
pub(super) fn write(path: &Path, contents: &mut impl Read, new_mode: u32) -> io::Result<()> {
    let path = follow_links(path)?;
    let folder = make_parents(&path)?;
    let old = match open_regular(&path, OpenOptions::new().write(true)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        opened => Some(opened?),
    };
    let found = old.as_ref().map(File::metadata).transpose()?;
    let mode = Mode::from(found.as_ref().map_or(new_mode, MetadataExt::mode) & 0o777);
    let prefix = if old.is_some() { DRAFT_OF_OLD } else { DRAFT_OF_NEW };
    let name = folder.join(format!("{prefix}{}", std::process::id()));
    // A new file would lose the old one's other names, and its owner.
    let own_id = rustix::process::geteuid().as_raw();
    let must_stay = found.is_some_and(|it| it.nlink() > 1 || it.uid() != own_id);
    let draft = if must_stay { Err(Errno::PERM.into()) } else { open_draft(folder, &name) };
    let (mut draft, is_named) = match (draft, old) {
        (Err(_), Some(mut old)) => return old.set_len(0).and_then(|()| copy(contents, &mut old)),
        (draft, _) => draft?,
    };
    let mut finish = || {
        copy(contents, &mut draft)?;
        fchmod(&draft, mode)?;
        if !is_named {
            let unnamed = format!("/proc/self/fd/{}", draft.as_raw_fd());
            linkat(CWD, unnamed, CWD, &name, AtFlags::SYMLINK_FOLLOW)?;
        }
        fs::rename(&name, &path)
    };
    finish().inspect_err(|_| _ = fs::remove_file(&name))
}

/// A file without a name, which vanishes if this process is killed, or else one called `name`.
fn open_draft(folder: &Path, name: &Path) -> io::Result<(File, bool)> {
    match rustix::fs::open(folder, OFlags::TMPFILE | OFlags::WRONLY, Mode::from(0o600)) {
        Ok(unnamed) => Ok((unnamed.into(), false)),
        Err(_) => Ok((File::create_new(name)?, true)),
    }
}

/// Makes the folders above `path`, and returns the nearest.
pub(super) fn make_parents(path: &Path) -> io::Result<&Path> {
    let folder = path.parent().ok_or(Errno::ISDIR)?;
    match fs::create_dir_all(folder) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Err(Errno::NOTDIR.into()),
        made => made.map(|()| folder),
    }
}

/// Where `path` leads, even if nothing is there yet.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        let Ok(target) = path.read_link() else { return Ok(path) };
        path.pop();
        path.push(target);
    }
    Err(Errno::LOOP.into())
}

/// `io::copy` would use small buffers, and try calls that a sandbox does not have.
pub(super) fn copy(from: &mut impl Read, to: &mut impl Write) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            count => to.write_all(&buffer[..count])?,
        }
    }
}

/// The system's error behind a failed step of a walk.
pub(super) fn walk_error(error: walkdir::Error) -> io::Error {
    error.into_io_error().unwrap_or_else(|| Errno::LOOP.into())
}
