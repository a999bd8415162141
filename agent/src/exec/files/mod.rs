//! Files in and out of `/sandbox`.
//!
//! The sandbox controls everything below it, so each path is opened one part at a time, no link is
//! followed, and only regular files are read.

mod known;
mod walk;
mod watch;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::Result;
use emberd_proto::api::{Event, Limit, LimitHit, check_path};
use emberd_proto::codec::CHUNK;
use emberd_proto::link::{FromAgent, LinkError, MAX_LISTED_FILES};
use rustix::fs::{self, FileType, Mode, OFlags, Stat, Timespec, Timestamps};
use rustix::io::Errno;

pub(crate) use self::known::KnownFiles;
use self::walk::{Found, Walk};
use crate::exec::channel::Replies;

/// Ends a walk that a running process keeps feeding.
const MAX_ENTRIES: usize = 1 << 18;

/// The flags for opening a name that the sandbox controls.
pub(crate) const UNTRUSTED: OFlags =
    OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::CLOEXEC);
const FOLDER: OFlags = UNTRUSTED.union(OFlags::DIRECTORY);

/// The names of uploads in progress start with this, and are not listed.
const DRAFT_PREFIX: &str = ".emberd-upload-";

pub(crate) struct Workdir {
    folder: OwnedFd,
    drafts: AtomicU64,
}

/// Paths with their sizes, in order.
pub(crate) type Listing = Vec<(Vec<u8>, u64)>;

/// The regular files at one moment.
#[derive(Default)]
pub(crate) struct Snapshot(BTreeMap<Vec<u8>, Stamp>);

/// Changes whenever a file's contents do.
#[derive(PartialEq)]
struct Stamp {
    inode: u64,
    size: u64,
    modified: (i64, u64),
}

impl Stamp {
    fn of(stat: &Stat) -> Self {
        let modified = (stat.st_mtime, stat.st_mtime_nsec);
        Self { inode: stat.st_ino, size: stat.st_size.cast_unsigned(), modified }
    }
}

/// `stat` with its time a nanosecond off, and that time. The clock that stamps files moves in ticks,
/// so a write within the present one would otherwise not show.
fn mark(mut stat: Stat) -> (Stat, Timestamps) {
    stat.st_mtime_nsec ^= 1;
    let time = Timespec { tv_sec: stat.st_mtime, tv_nsec: stat.st_mtime_nsec.cast_signed() };
    // With both times set, a watch on the folder would report a change of mode.
    let unchanged = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT };
    (stat, Timestamps { last_access: unchanged, last_modification: time })
}

fn is(stat: &Stat, kind: FileType) -> bool {
    FileType::from_raw_mode(stat.st_mode) == kind
}

impl Workdir {
    /// False where it cannot be listed.
    pub(crate) fn is_empty(&self) -> bool {
        let is_dot = |entry: fs::DirEntry| matches!(entry.file_name().to_bytes(), b"." | b"..");
        fs::Dir::read_from(&self.folder).is_ok_and(|mut all| all.all(|it| it.is_ok_and(is_dot)))
    }

    /// Makes it this process's working directory.
    pub(crate) fn enter(&self) -> io::Result<()> {
        Ok(rustix::process::fchdir(&self.folder)?)
    }

    pub(crate) fn open(root: BorrowedFd, scratch_folder: &str) -> io::Result<Self> {
        let folder = fs::openat(root, &scratch_folder[1..], FOLDER, Mode::empty())?;
        Ok(Self { folder, drafts: 0.into() })
    }

    /// The folder that holds `path`, made if `create` allows, and the name within it.
    pub(crate) fn locate<'a>(
        &self,
        path: &'a [u8],
        create: bool,
    ) -> io::Result<(OwnedFd, &'a [u8])> {
        let parts = check_path(path).map_err(io::Error::other)?;
        let (name, parents) = parts.split_last().expect("a checked path has a name");
        let mut folder = self.folder.try_clone()?;
        for &parent in parents {
            if create {
                match fs::mkdirat(&folder, parent, 0o755.into()) {
                    Err(Errno::EXIST) => {}
                    other => other?,
                }
            }
            folder = fs::openat(folder, parent, FOLDER, Mode::empty())?;
        }
        Ok((folder, name))
    }

    /// Opens the regular file at `path`. With `OFlags::CREATE`, its folders are made too.
    fn open_file(&self, path: &[u8], flags: OFlags) -> io::Result<File> {
        let create = flags.contains(OFlags::CREATE);
        let (folder, name) = self.locate(path, create)?;
        let mode = if create { 0o644.into() } else { Mode::empty() };
        let file = fs::openat(folder, name, flags | UNTRUSTED, mode)?;
        match FileType::from_raw_mode(fs::fstat(&file)?.st_mode) {
            FileType::RegularFile => Ok(file.into()),
            FileType::Directory => Err(Errno::ISDIR.into()),
            _ => Err(io::Error::other("it is not a regular file")),
        }
    }

    pub(crate) fn create(&self, path: &[u8]) -> io::Result<File> {
        self.open_file(path, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)
    }

    pub(crate) fn open_to_read(&self, path: &[u8]) -> io::Result<File> {
        self.open_file(path, OFlags::RDONLY)
    }

    /// The memory that its files take.
    pub(crate) fn used_bytes(&self) -> io::Result<u64> {
        const EXT4: fs::FsWord = 0xef53;
        if fs::fstatfs(&self.folder)?.f_type == EXT4 {
            return Ok(0);
        }
        let disk = fs::fstatvfs(&self.folder)?;
        Ok(disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize)
    }

    pub(crate) fn draft_name(&self) -> String {
        format!("{DRAFT_PREFIX}{}", self.drafts.fetch_add(1, Relaxed))
    }

    pub(crate) async fn snapshot(&self) -> Snapshot {
        self.snapshot_within(MAX_ENTRIES).await.0
    }

    /// A snapshot that looks at no more than `entries`, and whether that was enough.
    pub(crate) async fn snapshot_within(&self, entries: usize) -> (Snapshot, bool) {
        let mut snapshot = Snapshot::default();
        let note = |found: Found| _ = snapshot.0.insert(found.path, Stamp::of(&found.stat));
        let is_whole =
            Walk::new(self.folder.as_fd(), Vec::new(), entries).run(|_, _| {}, note).await;
        (snapshot, is_whole)
    }

    /// Sends `files`, with their contents while `data_budget` lasts: sparse files and hard links can
    /// claim more than the disk holds. Returns the limit that cut the list, if one did.
    pub(crate) async fn send(
        &self,
        files: Listing,
        mut data_budget: Option<u64>,
        replies: &Replies,
    ) -> Result<Option<LimitHit>, LinkError> {
        let is_cut = files.len() > MAX_LISTED_FILES;
        for (path, size) in files.into_iter().take(MAX_LISTED_FILES) {
            let left = data_budget.and_then(|limits| limits.checked_sub(size));
            let file = left.and_then(|_| self.open_to_read(&path).ok());
            if file.is_some() {
                data_budget = left;
            }
            send_file(path, size, file, replies).await?;
            // Opening a deep file is slow, and sending need never wait.
            tokio::task::coop::consume_budget().await;
        }
        Ok(is_cut.then_some(LimitHit { limit: Limit::ListedFiles, value: MAX_LISTED_FILES as u64 }))
    }
}

impl Snapshot {
    pub(crate) fn changes_since(&self, before: &Self) -> Listing {
        let changed = self.0.iter().filter(|&(path, stamp)| before.0.get(path) != Some(stamp));
        changed.map(|(path, stamp)| (path.clone(), stamp.size)).collect()
    }

    /// Records a file that has just been written, so that only later changes show.
    pub(crate) fn record(&mut self, path: &[u8], file: &File) -> io::Result<()> {
        let (stat, times) = mark(fs::fstat(file)?);
        fs::futimens(file, &times)?;
        let path = check_path(path).map_err(io::Error::other)?.join(&b'/');
        self.0.insert(path, Stamp::of(&stat));
        Ok(())
    }
}

/// Lists a file. If `file` is given, exactly `size` bytes of it follow, whatever becomes of it.
pub(crate) async fn send_file(
    path: Vec<u8>,
    size: u64,
    file: Option<File>,
    replies: &Replies,
) -> Result<(), LinkError> {
    replies.send(FromAgent::Event(Event::File { path, size, has_data: file.is_some() })).await?;
    let Some(file) = file else { return Ok(()) };
    let mut contents = file.chain(io::repeat(0)).take(size);
    while contents.limit() > 0 {
        let mut chunk = Vec::with_capacity(CHUNK);
        let read = contents.by_ref().take(CHUNK as u64).read_to_end(&mut chunk);
        read.map_err(|error| LinkError::Broken(error.to_string()))?;
        replies.send(FromAgent::Event(Event::FileData(chunk))).await?;
    }
    Ok(())
}
