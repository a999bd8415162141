//! A session's whole file system, with the sandbox's own rights.
//!
//! A path is absolute, or relative to `/sandbox`. Links lead where they do for the sandbox. A failure
//! has the system's name for it in [`Failure::errno`](super::Failure::errno).

use std::time::SystemTime;

use crate::codec::{Decode, Encode};

pub const MAX_AWAITED_CHANGES: usize = 256;

records! {
    /// Describes what a link leads to, or with `no_follow` the link itself.
    request StatPath { id: String, path: Vec<u8>, no_follow: bool }

    /// Lists `depth` levels, or one where that is 0. Links in the folder are not followed.
    request ListFolder { id: String, path: Vec<u8>, depth: u32 }

    /// With `recursive` its parents are made too, and it may exist already.
    request MakeFolder { id: String, path: Vec<u8>, recursive: bool }

    /// `to` is the new path itself, not the folder to move into. Its parents are made.
    request MovePath { id: String, from: Vec<u8>, to: Vec<u8> }

    /// As [`MovePath`]. A folder needs `recursive`.
    request CopyPath { id: String, from: Vec<u8>, to: Vec<u8>, recursive: bool }

    /// Removes a link and not what it leads to. A folder that is not empty needs `recursive`.
    request RemovePath { id: String, path: Vec<u8>, recursive: bool }

    /// Emits a tar archive of what is in a folder, as `Stdout` events.
    request ReadArchive { id: String, path: Vec<u8> }

    /// Unpacks the request's input, a tar archive, into a folder, which is made if need be.
    request WriteArchive { id: String, path: Vec<u8> }

    /// Gives a file these extended attributes, whose names start with `user.`.
    request SetAttributes { id: String, path: Vec<u8>, attributes: Vec<(String, Vec<u8>)> }

    /// Begins to note the changes in a folder.
    request StartWatch { id: String, path: Vec<u8>, recursive: bool }

    /// Takes the changes since the last call. With `wait`, it waits a while for the first and takes
    /// at most [`MAX_AWAITED_CHANGES`], and cancelling it stops the watch.
    request TakeChanges { id: String, watch_id: u64, wait: bool }

    request StopWatch { id: String, watch_id: u64 }

    record Watch { watch_id: u64 }

    /// Oldest first.
    record Changes { changes: Vec<Change> }

    record Change {
        /// Relative to the watched folder.
        name: Vec<u8>,
        kind: ChangeKind,
        /// What was there just after the change, if anything.
        entry: Option<Entry>,
    }

    record Entry {
        /// Absolute.
        path: Vec<u8>,
        kind: EntryKind,
        size: u64,
        /// The permission bits, such as `0o644`.
        mode: u32,
        modified: SystemTime,
        /// What the path holds, where it is a link.
        target: Option<Vec<u8>>,
        /// For a link that is not broken: the absolute path that it leads to, and what is there.
        resolved: Option<(Vec<u8>, EntryKind)>,
        /// Whether the sandbox's user owns it.
        is_own: bool,
        /// The extended attributes whose names start with `user.`.
        attributes: Vec<(String, Vec<u8>)>,
    }

    /// Each folder is followed by what is in it, in the order of the names.
    record Entries { entries: Vec<Entry>, complete: bool }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub enum EntryKind {
    File,
    Folder,
    Link,
    /// A device, a socket or a FIFO.
    Other,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub enum ChangeKind {
    /// It was made, or moved here.
    Created,
    Written,
    Removed,
    MovedAway,
    /// Its mode, times or attributes.
    Metadata,
}
