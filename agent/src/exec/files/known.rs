//! Finds the files that a cell has changed, at a cost that does not grow with the others.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{self, AtFlags, FileType, Mode};

use super::walk::{Found, Walk};
use super::watch::Watch;
use super::{FOLDER, Listing, MAX_ENTRIES, Snapshot, Stamp, Workdir, is, mark};

/// So few entries are walked each time. A user may have only 128 inotify instances.
const FEW: usize = 128;

/// A session's files as they were last reported.
#[derive(Default)]
pub(crate) struct KnownFiles {
    files: Snapshot,
    /// Present only while it covers every folder.
    watch: Option<Watch>,
    /// Whether the kernel has refused to watch a folder.
    is_unwatchable: bool,
}

/// What one update has found so far.
#[derive(Default)]
struct Findings {
    changed: Listing,
    entries: usize,
    /// Whether a changed file has another name, of which inotify says nothing.
    has_hard_link: bool,
    leaves_times: bool,
}

impl KnownFiles {
    /// Records a file that the client has written, which is no cell's change.
    pub(crate) fn record(&mut self, path: &[u8], file: &File) -> io::Result<()> {
        self.files.record(path, file)
    }

    /// Returns the files that are new or changed since the last call.
    pub(crate) async fn update(&mut self, workdir: &Workdir) -> Listing {
        self.find_changes(workdir, Findings::default()).await
    }

    /// As [`Self::update`], for files that were copied with their times. Those need no mark.
    pub(crate) async fn record_copies(&mut self, workdir: &Workdir) {
        self.find_changes(workdir, Findings { leaves_times: true, ..Findings::default() }).await;
    }

    async fn find_changes(&mut self, workdir: &Workdir, mut findings: Findings) -> Listing {
        let root = workdir.folder.as_fd();
        if let Some(paths) = self.watch.as_mut().and_then(Watch::touched) {
            for path in paths {
                self.examine(workdir, path, &mut findings).await;
                tokio::task::coop::consume_budget().await;
            }
            if findings.has_hard_link {
                self.walk(root, Vec::new(), &mut findings).await;
            }
        } else {
            if self.watch.is_some() {
                // A new one has none of the events that the walk makes needless.
                self.watch = Watch::new().ok();
            }
            self.walk(root, Vec::new(), &mut findings).await;
            if findings.entries > FEW && self.watch.is_none() && !self.is_unwatchable {
                self.watch = Watch::new().ok();
                if self.watch.is_some() {
                    self.walk(root, Vec::new(), &mut findings).await;
                }
            }
        }
        // A file that a thread is writing can be found twice. The later size counts.
        findings.changed.reverse();
        findings.changed.sort_by(|one, other| one.0.cmp(&other.0));
        findings.changed.dedup_by(|one, other| one.0 == other.0);
        findings.changed
    }

    /// Looks at whatever is now at `path`.
    async fn examine(&mut self, workdir: &Workdir, path: Vec<u8>, findings: &mut Findings) {
        let (before, prefix) = (self.files.0.remove(&path), [&path[..], b"/"].concat());
        let Ok((folder, name)) = workdir.locate(&path, false) else { return };
        if let Ok(below) = fs::openat(&folder, name, FOLDER, Mode::empty()) {
            return self.walk(below.as_fd(), prefix, findings).await;
        }
        self.files.take_below(&prefix);
        if let Ok(stat) = fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW)
            && is(&stat, FileType::RegularFile)
        {
            let found = Found { folder: folder.as_fd(), name, path: path.clone(), stat };
            let stamp = findings.compare(&found, before.as_ref());
            self.files.0.insert(path.clone(), stamp);
        }
    }

    async fn walk(&mut self, folder: BorrowedFd<'_>, prefix: Vec<u8>, findings: &mut Findings) {
        let Self { files, watch, is_unwatchable } = self;
        let (before, mut folders) = (files.take_below(&prefix), 0);
        let enter = |folder: BorrowedFd, prefix: &[u8]| {
            folders += 1;
            *is_unwatchable |= watch.take_if(|it| it.add(folder, prefix).is_err()).is_some();
        };
        let entries = MAX_ENTRIES.saturating_sub(findings.entries);
        let note = |found: Found| {
            let stamp = findings.compare(&found, before.0.get(&found.path));
            files.0.insert(found.path, stamp);
        };
        Walk::new(folder, prefix, entries).run(enter, note).await;
        findings.entries += folders;
    }
}

impl Findings {
    /// Lists the file if it is not as it was `before`, and returns its stamp.
    fn compare(
        &mut self,
        Found { folder, name, path, stat }: &Found,
        before: Option<&Stamp>,
    ) -> Stamp {
        self.entries += 1;
        if before == Some(&Stamp::of(stat)) {
            return Stamp::of(stat);
        }
        self.changed.push((path.clone(), stat.st_size.cast_unsigned()));
        if stat.st_nlink > 1 {
            // A mark would look like a change under its other names.
            self.has_hard_link = true;
            return Stamp::of(stat);
        }
        if self.leaves_times {
            return Stamp::of(stat);
        }
        let (marked, times) = mark(*stat);
        // A file that cannot be marked keeps its plain stamp.
        let is_marked = fs::utimensat(folder, *name, &times, AtFlags::SYMLINK_NOFOLLOW).is_ok();
        Stamp::of(if is_marked { &marked } else { stat })
    }
}

impl Snapshot {
    /// Removes and returns the files whose paths start with `prefix`.
    fn take_below(&mut self, prefix: &[u8]) -> Self {
        let Some((slash, folder)) = prefix.split_last() else { return std::mem::take(self) };
        let paths = prefix.to_vec()..[folder, &[slash + 1]].concat();
        Self(self.0.extract_if(paths, |_, _| true).collect())
    }
}
