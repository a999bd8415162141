//! The worker for one watch. It keeps a folder's changes until the agent asks for them.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use emberd_proto::api::{Change, ChangeKind, MAX_AWAITED_CHANGES};
use emberd_proto::codec;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use walkdir::WalkDir;

use super::messages::{FromWorker, MAX_FRAME, TakeChanges, WATCH_WAIT};
use super::transfer::{DRAFT_OF_NEW, DRAFT_OF_OLD};
use super::{fs, paths};

const WANTED: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::ONLYDIR)
    .union(WatchFlags::EXCL_UNLINK);

struct Watch {
    inotify: OwnedFd,
    folder: PathBuf,
    /// The client's name for the folder.
    shown: PathBuf,
    is_recursive: bool,
    /// Each watched folder, relative to `folder`.
    folders: HashMap<i32, PathBuf>,
    /// The cookie of an upload's rename, and what the upload amounts to.
    upload: Option<(u32, &'static [ChangeKind])>,
    changes: Vec<Change>,
    bytes: usize,
}

/// Returns when the agent hangs up, or a change would be missed.
pub(super) fn run(path: &[u8], is_recursive: bool, mut agent: &UnixStream) -> io::Result<()> {
    let mut watch = Watch {
        inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?,
        folder: paths::resolve(path),
        shown: paths::absolute(path),
        is_recursive,
        folders: HashMap::new(),
        upload: None,
        changes: Vec::new(),
        bytes: 0,
    };
    watch.add(Path::new(""))?;
    watch.add_below(Path::new(""), false)?;
    FromWorker::Changes(Vec::new()).send(agent)?;
    loop {
        let mut ready =
            [PollFd::new(&agent, PollFlags::IN), PollFd::new(&watch.inotify, PollFlags::IN)];
        poll(&mut ready, None)?;
        let is_asked = !ready[0].revents().is_empty();
        watch.collect()?;
        if is_asked {
            let Ok(TakeChanges { wait }) = codec::read_blocking(&mut agent) else { return Ok(()) };
            if wait && watch.changes.is_empty() {
                let most = Timespec::try_from(WATCH_WAIT).ok();
                poll(&mut [PollFd::new(&watch.inotify, PollFlags::IN)], most.as_ref())?;
                watch.collect()?;
            }
            let most = if wait { MAX_AWAITED_CHANGES } else { usize::MAX };
            let taken: Vec<_> = watch.changes.drain(..most.min(watch.changes.len())).collect();
            watch.bytes -= taken.iter().map(size_in_frame).sum::<usize>();
            FromWorker::Changes(taken).send(agent)?;
        }
    }
}

impl Watch {
    fn add(&mut self, name: &Path) -> io::Result<()> {
        match inotify::add_watch(&self.inotify, self.folder.join(name), WANTED) {
            Ok(number) => self.folders.insert(number, name.into()),
            Err(Errno::NOSPC) => return Err(io::Error::other("it has too many folders")),
            // One below the top may have gone already.
            Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) if name != Path::new("") => None,
            Err(error) => return Err(error.into()),
        };
        Ok(())
    }

    /// What a folder that `is_new` holds has come before its watch, so that is reported too.
    fn add_below(&mut self, name: &Path, is_new: bool) -> io::Result<()> {
        if !self.is_recursive {
            return Ok(());
        }
        let top = self.folder.join(name);
        for found in WalkDir::new(&top).min_depth(1).into_iter().flatten() {
            let name = name.join(found.path().strip_prefix(&top).unwrap_or(found.path()));
            if found.file_type().is_dir() {
                self.add(&name)?;
            }
            if is_new {
                self.note(&name, ChangeKind::Created)?;
            }
            if is_new && found.file_type().is_file() {
                self.note(&name, ChangeKind::Written)?;
            }
        }
        Ok(())
    }

    fn collect(&mut self) -> io::Result<()> {
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut reader = inotify::Reader::new(self.inotify.try_clone()?, &mut buffer);
        loop {
            match reader.next() {
                Ok(event) => self.handle(&event)?,
                Err(Errno::AGAIN) => return Ok(()),
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn handle(&mut self, event: &inotify::Event<'_>) -> io::Result<()> {
        use ChangeKind::{Created, Metadata, MovedAway, Removed, Written};
        let is = |flag| event.events().intersects(flag);
        if is(ReadFlags::QUEUE_OVERFLOW) {
            return Err(overflow());
        } else if is(ReadFlags::IGNORED) {
            self.folders.remove(&event.wd());
        }
        let Some((folder, name)) = self.folders.get(&event.wd()).zip(event.file_name()) else {
            return Ok(());
        };
        let drafts =
            [(DRAFT_OF_NEW, &[Created, Metadata, Written][..]), (DRAFT_OF_OLD, &[Written])];
        let draft =
            drafts.iter().find(|(prefix, _)| name.to_bytes().starts_with(prefix.as_bytes()));
        if let Some((_, kinds)) = draft {
            self.upload = Some((event.cookie(), kinds));
            return Ok(());
        }
        // The kernel calls a file that has no name yet, such as a draft, `#` and a number.
        let may_be_unnamed = is(ReadFlags::ATTRIB) && name.to_bytes().starts_with(b"#");
        let name = folder.join(OsStr::from_bytes(name.to_bytes()));
        if may_be_unnamed && self.folder.join(&name).symlink_metadata().is_err() {
            return Ok(());
        }
        let kinds = match self.upload {
            Some((cookie, kinds)) if is(ReadFlags::MOVED_TO) && cookie == event.cookie() => kinds,
            _ if is(ReadFlags::CREATE | ReadFlags::MOVED_TO) => &[Created],
            _ if is(ReadFlags::MODIFY) => &[Written],
            _ if is(ReadFlags::DELETE) => &[Removed],
            _ if is(ReadFlags::MOVED_FROM) => &[MovedAway],
            _ => &[Metadata],
        };
        kinds.iter().try_for_each(|&kind| self.note(&name, kind))?;
        match kinds {
            [Created] if is(ReadFlags::ISDIR) && self.is_recursive => {
                self.add(&name).and_then(|()| self.add_below(&name, true))
            }
            [MovedAway] if is(ReadFlags::ISDIR) => {
                self.folders.retain(|_, folder| !folder.starts_with(&name));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn note(&mut self, name: &Path, kind: ChangeKind) -> io::Result<()> {
        let path = self.folder.join(name);
        let is_gone = matches!(kind, ChangeKind::Removed | ChangeKind::MovedAway);
        let found = path.symlink_metadata().ok().filter(|_| !is_gone);
        let entry = found.map(|found| fs::entry(self.shown.join(name), &path, &found));
        let name = name.as_os_str().as_bytes().to_vec();
        // A file that is written bit by bit counts once.
        let repeated = self.changes.pop_if(|last| last.kind == kind && last.name == name);
        self.bytes -= repeated.as_ref().map_or(0, size_in_frame);
        let change = Change { name, kind, entry };
        self.bytes += size_in_frame(&change);
        self.changes.push(change);
        if self.bytes > MAX_FRAME { Err(overflow()) } else { Ok(()) }
    }
}

fn size_in_frame(change: &Change) -> usize {
    32 + change.name.len() + change.entry.as_ref().map_or(0, fs::size_in_frame)
}

fn overflow() -> io::Error {
    io::Error::other("more has changed than a watch can keep, so it has ended")
}
