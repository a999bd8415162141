//! What the agent and a worker say to each other, in frames on a stream socket of their own.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use emberd_proto::api::{Change, Entry};
use emberd_proto::codec::{self, Decode, Encode};
use emberd_proto::link::FsOperation;
use rustix::process::RawPid;

/// The most bytes in a frame from a worker. A listing is the largest.
pub(crate) const MAX_FRAME: usize = 4 << 20;

/// How long a watch waits for a change, where it is asked to.
pub(crate) const WATCH_WAIT: Duration = Duration::from_secs(20);

/// The agent's first frame.
#[derive(Encode, Decode)]
pub(crate) enum Task {
    Command(Program),
    Fs {
        operation: FsOperation,
        disk_bytes: u64,
        own_folders: Vec<String>,
    },
    /// Answered by empty [`FromWorker::Changes`] once it has begun.
    Watch {
        path: Vec<u8>,
        recursive: bool,
    },
}

/// The agent's later frames, for a watch.
#[derive(Encode, Decode)]
pub(crate) struct TakeChanges {
    pub(crate) wait: bool,
}

#[derive(Encode, Decode)]
pub(crate) struct Program {
    pub(crate) shell: Option<String>,
    pub(crate) argv: Vec<String>,
    pub(crate) cwd: Option<String>,
    /// All of it. Of two with one name, the later counts.
    pub(crate) env: Vec<(String, String)>,
    pub(crate) has_terminal: bool,
}

/// The agent's later frames, for a file or an archive.
#[derive(Encode, Decode)]
pub(crate) enum Upload {
    Data(Vec<u8>),
    /// Without it the upload was cut short.
    Commit,
}

#[derive(Encode, Decode)]
pub(crate) enum FromWorker {
    /// The first frame: the worker's own id.
    Forked(RawPid),
    /// The command's id.
    Started(RawPid),
    /// The command's wait status.
    Exited(i32),
    /// The size of the file whose data follows.
    Opened(u64),
    Data(Vec<u8>),
    Done {
        entries: Vec<Entry>,
        is_complete: bool,
    },
    Changes(Vec<Change>),
    /// Can stand in for any of the others.
    Failed {
        errno: Option<i32>,
        message: String,
    },
}

impl FromWorker {
    pub(super) fn send(&self, mut agent: &UnixStream) -> io::Result<()> {
        agent.write_all(&codec::encode(self).map_err(io::Error::other)?)
    }
}

impl From<io::Error> for FromWorker {
    fn from(error: io::Error) -> Self {
        // The tar crate wraps the system's error in its own.
        let causes =
            || std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
        let errno = causes().find_map(|it| it.downcast_ref::<io::Error>()?.raw_os_error());
        Self::Failed { errno, message: error.to_string() }
    }
}
