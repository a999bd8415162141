//! What a session does beside its cells: files, commands, watches and images.

use std::time::Duration;

use super::SandboxId;
use crate::api::{Command, TerminalSize};
use crate::codec::{Decode, Encode};

#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub enum FileOperation {
    /// Files count toward the session's `memory_bytes`.
    Write {
        path: Vec<u8>,
        memory_bytes: u64,
    },
    Read {
        path: Vec<u8>,
    },
    List {
        folder: Option<Vec<u8>>,
    },
    Delete {
        path: Vec<u8>,
    },
}

/// What a session does beside its interpreter. `command` is a command's id or its pid.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub enum WorkspaceOperation {
    /// Its input is the command's stdin.
    Run {
        command: Command,
        may_install: bool,
    },
    /// Answered in `Report::commands`, as `List` is.
    Start {
        command: Command,
        stdin: Option<Vec<u8>>,
    },
    List,
    Follow {
        command: String,
        only_new: bool,
    },
    Stdin {
        command: String,
        close: bool,
    },
    Signal {
        command: String,
        signal: u8,
    },
    Resize {
        command: String,
        size: TerminalSize,
    },
    Connect {
        port: u16,
    },
    Fs(FsOperation),
    /// Answered in `Report::is_at_work`.
    CheckForWork,
    /// Answered in `Report::measurement`.
    Measure,
    Watch(WatchOperation),
    /// Says `Attached`, unless the session has no variables. Its input is then a loader's requests,
    /// and its stdout their answers.
    SaveInterpreter {
        seed: u64,
    },
    /// Its stdout is the loader's requests, and its input their answers.
    LoadInterpreter(Loading),
    /// Both of those, from another sandbox of the same container.
    CopyInterpreter {
        from: SandboxId,
        loading: Loading,
    },
    /// Ends the interpreter, and every command and other process.
    KillEverything,
    /// Fails where a thread or a child of the interpreter's could be changing the files.
    CheckInterpreter,
}

/// How an interpreter's image is to be loaded.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct Loading {
    /// The one that it was saved with.
    pub seed: u64,
    /// Whether its random generators are seeded anew.
    pub reseeds: bool,
    pub checkpoint: bool,
}

/// How long the image of a session with this memory limit may take to move.
pub fn image_time(memory_bytes: u64) -> Duration {
    Duration::from_secs(60 + (memory_bytes >> 24))
}

/// The daemon numbers a session's watches.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub enum WatchOperation {
    Start {
        watch: u64,
        path: Vec<u8>,
        recursive: bool,
    },
    /// Answered in `Report::changes`.
    Take {
        watch: u64,
        wait: bool,
    },
    Stop {
        watch: u64,
    },
}

/// A file operation that a process in the sandbox carries out. [`crate::api`] describes each.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub struct FsOperation {
    pub path: Vec<u8>,
    pub action: FsAction,
}

#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub enum FsAction {
    Read,
    Write,
    /// Answered in `Report::entries`, as `List` is.
    Stat {
        no_follow: bool,
    },
    List {
        depth: u32,
    },
    MakeFolder {
        recursive: bool,
    },
    Move {
        to: Vec<u8>,
    },
    Copy {
        to: Vec<u8>,
        recursive: bool,
    },
    Remove {
        recursive: bool,
    },
    /// As `Remove`, but never of a folder.
    Unlink,
    ReadArchive,
    WriteArchive,
    SetAttributes(Vec<(String, Vec<u8>)>),
    /// All of the session's own files, as stdout. There is none where it has no files.
    SaveScratch,
    /// Replaces them with the input, which `SaveScratch` has made.
    LoadScratch {
        is_empty: bool,
    },
}

impl FsAction {
    pub fn verb(&self) -> &'static str {
        match self {
            Self::Read | Self::ReadArchive => "read",
            Self::Write | Self::WriteArchive => "write",
            Self::SetAttributes(_) => "set the attributes of",
            Self::Stat { .. } => "stat",
            Self::List { .. } => "list",
            Self::MakeFolder { .. } => "make",
            Self::Move { .. } => "move",
            Self::Copy { .. } => "copy",
            Self::Remove { .. } | Self::Unlink => "remove",
            Self::SaveScratch | Self::LoadScratch { .. } => "copy the session's files below",
        }
    }

    pub fn changes_files(&self) -> bool {
        !matches!(
            self,
            Self::Read
                | Self::ReadArchive
                | Self::SaveScratch
                | Self::Stat { .. }
                | Self::List { .. }
        )
    }
}
