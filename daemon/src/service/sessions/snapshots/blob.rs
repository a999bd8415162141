//! Bytes in a file without a name, which count against the space for snapshots.
//!
//! Reads and writes block, but each is short and goes to the page cache.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use emberd_proto::api::{Failure, FailureKind};
use emberd_proto::units::{MIB, Size};

use crate::fair_semaphore::{FairPermit, FairSemaphore};
use crate::types::Owner;

/// Where blobs are kept.
pub(super) struct Space {
    folder: PathBuf,
    bytes: u64,
    mebibytes: FairSemaphore,
}

pub(super) struct Blob {
    space: Arc<Space>,
    owner: Owner,
    /// Absent while it is empty.
    file: Option<File>,
    size: u64,
    most: u64,
    /// One for each mebibyte.
    permits: Vec<FairPermit>,
}

impl Space {
    pub(super) fn new(folder: PathBuf, bytes: u64) -> Arc<Self> {
        let mebibytes = FairSemaphore::new((bytes / MIB).try_into().unwrap_or(u32::MAX));
        Arc::new(Self { folder, bytes, mebibytes })
    }

    pub(super) fn new_blob(self: &Arc<Self>, owner: &Owner, most: u64) -> Blob {
        Blob {
            space: self.clone(),
            owner: owner.clone(),
            file: None,
            size: 0,
            most,
            permits: Vec::new(),
        }
    }

    fn full(&self) -> Failure {
        let all = Size(self.bytes);
        let message =
            format!("the copy does not fit in this key's share of {all} (snapshot_space)");
        Failure::new(FailureKind::TooLarge, message)
            .with_hint("delete a snapshot that you no longer need")
    }
}

impl Blob {
    pub(super) fn size(&self) -> u64 {
        self.size
    }

    pub(super) fn append(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        let (space, end) = (&self.space, self.size + bytes.len() as u64);
        if end > self.most {
            let message = format!(
                "the copy is over {}, which is more than the session may hold",
                Size(self.most)
            );
            return Err(Failure::new(FailureKind::TooLarge, message));
        }
        while (self.permits.len() as u64) < end.div_ceil(MIB) {
            let permit = space.mebibytes.try_take(&self.owner, 1);
            self.permits.push(permit.ok_or_else(|| space.full())?);
        }
        let unwritable = |error| {
            Failure::unavailable(format!("cannot write to {}: {error}", space.folder.display()))
        };
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile_in(&space.folder).map_err(unwritable)?),
        };
        file.write_all_at(bytes, self.size).map_err(unwritable)?;
        self.size = end;
        Ok(())
    }

    pub(super) fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.as_ref().ok_or(io::ErrorKind::UnexpectedEof)?.read_exact_at(buffer, offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_blob_stops_at_its_own_limit_though_there_is_space() {
        let space = Space::new(std::env::temp_dir(), 64 * MIB);
        let mut blob = space.new_blob(&Owner("a".into()), 10);
        blob.append(&[0; 10]).unwrap();
        assert_eq!(blob.append(&[0]).unwrap_err().kind, FailureKind::TooLarge);
    }
}
