//! A file of whole lines, rotated by size. Several daemons may share it, and anyone may move it away.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::config::AuditSettings;

pub(super) struct Journal {
    path: PathBuf,
    file_bytes: u64,
    /// How many are kept, counting the one that is being written.
    files: u32,
}

impl Journal {
    pub(super) fn open(settings: &AuditSettings) -> Result<Self> {
        let AuditSettings { file, file_bytes, files, .. } = settings.clone();
        let journal = Self { path: file, file_bytes, files };
        let why = || format!("cannot open the audit log {} (audit.file)", journal.path.display());
        journal.file().with_context(why)?;
        Ok(journal)
    }

    /// Writes all of `lines` or none.
    pub(super) fn append(&self, lines: &[u8]) -> Result<()> {
        self.try_append(lines).with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn try_append(&self, lines: &[u8]) -> io::Result<()> {
        loop {
            let mut file = self.file()?;
            if !file.metadata()?.is_file() {
                return file.write_all(lines);
            }
            file.lock()?;
            let (held, named) = (file.metadata()?, fs::metadata(&self.path));
            if !named.is_ok_and(|named| named.ino() == held.ino()) {
                // It was rotated while we waited for the lock.
                continue;
            }
            let length = held.len();
            if length > 0 && length + lines.len() as u64 > self.file_bytes {
                self.rotate()?;
                continue;
            }
            // A crash may have cut the last line short, and it must not spoil the next.
            let mut last = [b'\n'];
            if length > 0 {
                file.read_exact_at(&mut last, length - 1)?;
            }
            let mend: &[u8] = if last == [b'\n'] { b"" } else { b"\n" };
            let written = file.write_all(mend).and_then(|()| file.write_all(lines));
            return written.inspect_err(|_| drop(file.set_len(length)));
        }
    }

    fn file(&self) -> io::Result<File> {
        if let Some(folder) = self.path.parent() {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        }
        File::options().read(true).append(true).create(true).mode(0o600).open(&self.path)
    }

    fn rotate(&self) -> io::Result<()> {
        let numbered = |number: u32| self.path.with_added_extension(number.to_string());
        // Only up to the first gap, so that a rotation that keeps failing costs one file at most.
        let free = (1..self.files).find(|&number| !numbered(number).exists());
        for number in (1..free.unwrap_or(self.files - 1)).rev() {
            fs::rename(numbered(number), numbered(number + 1))?;
        }
        fs::rename(&self.path, numbered(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_file_gives_way_and_a_cut_line_is_ended() {
        let folder = tempfile::tempdir().unwrap();
        let journal = Journal { path: folder.path().join("a.jsonl"), file_bytes: 4, files: 3 };
        let read = |name| fs::read_to_string(folder.path().join(name)).ok();
        (1..=7).for_each(|number| journal.append(format!("{number}\n").as_bytes()).unwrap());
        let kept = ["a.jsonl", "a.jsonl.1", "a.jsonl.2", "a.jsonl.3"].map(read);
        assert_eq!(kept, [Some("7\n".into()), Some("5\n6\n".into()), Some("3\n4\n".into()), None]);

        fs::write(&journal.path, "{").unwrap();
        journal.append(b"8\n").unwrap();
        assert_eq!(read("a.jsonl").unwrap(), "{\n8\n");
    }

    #[test]
    fn writers_that_share_a_file_lose_no_line_to_rotation() {
        let folder = tempfile::tempdir().unwrap();
        std::thread::scope(|scope| {
            for writer in 0..4 {
                let journal = Journal { path: folder.path().join("a"), file_bytes: 70, files: 99 };
                let lines = (0..100).map(move |number| format!("{writer} {number:04}\n"));
                scope.spawn(move || lines.for_each(|it| journal.append(it.as_bytes()).unwrap()));
            }
        });
        let files = fs::read_dir(folder.path()).unwrap();
        let all: String = files.map(|it| fs::read_to_string(it.unwrap().path()).unwrap()).collect();
        assert_eq!(all.lines().collect::<std::collections::BTreeSet<_>>().len(), 400);
        assert_eq!(all.len(), 400 * 7);
    }
}
