//! Snapshots of a session's variables and files, and new sessions that begin as copies.
//!
//! Each request that reads or changes a live session waits for its running cell. A session that
//! cannot be copied faithfully is a `Conflict`, and is left as it was.

use std::time::{Duration, SystemTime};

records! {
    /// Keeps the session's variables, packages and files as they are now.
    request CreateSnapshot {
        id: String,
        name: String,
        /// Without it, a name that is taken is a `Conflict`.
        replace: bool,
        /// Whether it outlives its session. Only [`Fork`] can use it then.
        keep: bool,
    }

    /// Those of one session, which may have ended, or else all of the caller's.
    request ListSnapshots { id: Option<String> }

    request DeleteSnapshot { id: String, name: String }

    /// Ends all of the session's processes, and puts back the variables and files of a snapshot.
    request Restore { id: String, name: String }

    /// Makes new sessions that begin as copies: all of them, or none.
    request Fork {
        id: String,
        /// One, unless it is given.
        count: Option<u32>,
        /// The snapshot to begin from, in place of the session as it is now.
        snapshot: Option<String>,
        /// In place of the session's own.
        idle_timeout: Option<Duration>,
        /// Whether `random` and `numpy.random` carry on where they were, and are not seeded anew.
        keep_random_state: bool,
        /// Those of each new session. It gets none of its parent's, which may hold that one's secrets.
        labels: Vec<(String, String)>,
        /// These are in place of what the session was made with.
        lifetime: Option<Duration>,
        suspend_at_end: Option<bool>,
        resume_on_use: Option<bool>,
    }

    record SnapshotInfo {
        session_id: String,
        name: String,
        profile: String,
        created_at: SystemTime,
        /// On the daemon's disk.
        bytes: u64,
        /// Whether it outlives its session.
        is_kept: bool,
    }

    /// Oldest first.
    record SnapshotList { snapshots: Vec<SnapshotInfo> }

    record Forked { session_ids: Vec<String> }
}
