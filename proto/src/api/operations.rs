//! The table of requests, each with the type of its reply.

#![allow(clippy::wildcard_imports, reason = "the table names every one")]

use super::command::*;
use super::fs::*;
use super::run::{Outcome, RunRequest};
use super::session::*;
use super::snapshot::*;
use super::status::*;
use super::tools::*;

/// A request, as the type that it is made from.
pub trait Operation: Into<Request> {
    type Reply: TryFrom<Reply>;
}

macro_rules! requests {
    ($($tag:literal => $variant:ident($type:ident) -> $reply:ident,)*) => {
        choice! {
            #[allow(clippy::large_enum_variant, reason = "each is taken apart at once")]
            Request { $($tag => $variant(request: $type)),* }
        }
        $(
            impl From<$type> for Request {
                fn from(request: $type) -> Self {
                    Self::$variant(request)
                }
            }

            impl Operation for $type {
                type Reply = $reply;
            }
        )*
    };
}

macro_rules! replies {
    ($($tag:literal => $type:ident,)*) => {
        choice! {
            #[allow(clippy::large_enum_variant, reason = "each is taken apart at once")]
            Reply { $($tag => $type(reply: $type)),* }
        }
        $(
            impl From<$type> for Reply {
                fn from(reply: $type) -> Self {
                    Self::$type(reply)
                }
            }

            impl TryFrom<Reply> for $type {
                type Error = ();

                fn try_from(reply: Reply) -> Result<Self, ()> {
                    if let Reply::$type(reply) = reply { Ok(reply) } else { Err(()) }
                }
            }
        )*
    };
}

requests! {
    0 => Run(RunRequest) -> Outcome,
    1 => GetStatus(GetStatus) -> DaemonStatus,
    2 => Stop(Stop) -> Stopping,
    3 => OpenTether(OpenTether) -> Tether,
    4 => DescribeProfile(DescribeProfile) -> ProfileInfo,
    5 => CreateSession(CreateSession) -> SessionInfo,
    6 => ListSessions(ListSessions) -> SessionList,
    7 => GetSession(GetSession) -> SessionInfo,
    8 => RemoveSession(RemoveSession) -> Done,
    9 => Cell(Cell) -> CellOutcome,
    10 => Interrupt(Interrupt) -> Done,
    11 => Undo(Undo) -> CellOutcome,
    12 => Install(Install) -> Installed,
    13 => WriteFile(WriteFile) -> Written,
    14 => ReadFile(ReadFile) -> Done,
    15 => ListFiles(ListFiles) -> Listed,
    16 => DeleteFile(DeleteFile) -> Done,
    17 => UpdateSession(UpdateSession) -> SessionInfo,
    18 => Complete(Complete) -> Completions,
    19 => MeasureSession(MeasureSession) -> Measurement,
    20 => RunCommand(RunCommand) -> Outcome,
    21 => StartCommand(StartCommand) -> CommandInfo,
    22 => ListCommands(ListCommands) -> CommandList,
    23 => FollowCommand(FollowCommand) -> Outcome,
    24 => WriteStdin(WriteStdin) -> Done,
    25 => SignalCommand(SignalCommand) -> Done,
    26 => ResizeTerminal(ResizeTerminal) -> Done,
    27 => ConnectPort(ConnectPort) -> Done,
    28 => StatPath(StatPath) -> Entry,
    29 => ListFolder(ListFolder) -> Entries,
    30 => MakeFolder(MakeFolder) -> Done,
    31 => MovePath(MovePath) -> Done,
    32 => CopyPath(CopyPath) -> Done,
    33 => RemovePath(RemovePath) -> Done,
    34 => ReadArchive(ReadArchive) -> Done,
    35 => WriteArchive(WriteArchive) -> Done,
    36 => SetAttributes(SetAttributes) -> Done,
    37 => StartWatch(StartWatch) -> Watch,
    38 => TakeChanges(TakeChanges) -> Changes,
    39 => StopWatch(StopWatch) -> Done,
    40 => AnswerTool(AnswerTool) -> Suspension,
    41 => Suspendable(Suspendable) -> Suspension,
    50 => CreateSnapshot(CreateSnapshot) -> SnapshotInfo,
    51 => ListSnapshots(ListSnapshots) -> SnapshotList,
    52 => DeleteSnapshot(DeleteSnapshot) -> Done,
    53 => Restore(Restore) -> Done,
    54 => Fork(Fork) -> Forked,
    60 => Restart(Restart) -> Stopping,
    61 => ResumeTether(ResumeTether) -> Tether,
}

replies! {
    0 => Done,
    1 => Outcome,
    2 => DaemonStatus,
    3 => Stopping,
    4 => Tether,
    5 => ProfileInfo,
    6 => SessionInfo,
    7 => SessionList,
    8 => CellOutcome,
    9 => Installed,
    10 => Written,
    11 => Listed,
    18 => Completions,
    19 => Measurement,
    20 => CommandInfo,
    21 => CommandList,
    22 => Entry,
    23 => Entries,
    24 => Watch,
    25 => Changes,
    40 => Suspension,
    50 => SnapshotInfo,
    51 => SnapshotList,
    52 => Forked,
}

records! {
    record Done {}
}

/// For whoever passes requests on without looking at them.
impl Operation for Request {
    type Reply = Reply;
}

impl Request {
    /// The session that it is about.
    pub fn session(&self) -> Option<&str> {
        match self {
            Self::CreateSession(CreateSession { id, .. })
            | Self::ListSnapshots(ListSnapshots { id })
            | Self::Cell(Cell { session: id, .. }) => id.as_deref(),
            Self::GetSession(GetSession { id })
            | Self::RemoveSession(RemoveSession { id, .. })
            | Self::Interrupt(Interrupt { id })
            | Self::Undo(Undo { id })
            | Self::Complete(Complete { id, .. })
            | Self::Install(Install { id, .. })
            | Self::WriteFile(WriteFile { id, .. })
            | Self::ReadFile(ReadFile { id, .. })
            | Self::ListFiles(ListFiles { id, .. })
            | Self::RunCommand(RunCommand { id, .. })
            | Self::StartCommand(StartCommand { id, .. })
            | Self::ListCommands(ListCommands { id })
            | Self::FollowCommand(FollowCommand { id, .. })
            | Self::WriteStdin(WriteStdin { id, .. })
            | Self::SignalCommand(SignalCommand { id, .. })
            | Self::ResizeTerminal(ResizeTerminal { id, .. })
            | Self::ConnectPort(ConnectPort { id, .. })
            | Self::StatPath(StatPath { id, .. })
            | Self::ListFolder(ListFolder { id, .. })
            | Self::MakeFolder(MakeFolder { id, .. })
            | Self::MovePath(MovePath { id, .. })
            | Self::CopyPath(CopyPath { id, .. })
            | Self::RemovePath(RemovePath { id, .. })
            | Self::ReadArchive(ReadArchive { id, .. })
            | Self::WriteArchive(WriteArchive { id, .. })
            | Self::UpdateSession(UpdateSession { id, .. })
            | Self::MeasureSession(MeasureSession { id })
            | Self::SetAttributes(SetAttributes { id, .. })
            | Self::StartWatch(StartWatch { id, .. })
            | Self::TakeChanges(TakeChanges { id, .. })
            | Self::StopWatch(StopWatch { id, .. })
            | Self::CreateSnapshot(CreateSnapshot { id, .. })
            | Self::DeleteSnapshot(DeleteSnapshot { id, .. })
            | Self::Restore(Restore { id, .. })
            | Self::Fork(Fork { id, .. })
            | Self::DeleteFile(DeleteFile { id, .. }) => Some(id),
            Self::Suspendable(it) => it.cell.as_ref()?.session.as_deref(),
            Self::Run(_)
            | Self::AnswerTool(_)
            | Self::GetStatus(_)
            | Self::Stop(_)
            | Self::Restart(_)
            | Self::OpenTether(_)
            | Self::ResumeTether(_)
            | Self::DescribeProfile(_)
            | Self::ListSessions(_)
            | Self::Unknown => None,
        }
    }

    /// Whether a stream of input goes with it.
    pub fn has_input(&self) -> bool {
        matches!(
            self,
            Self::Run(_)
                | Self::WriteFile(_)
                | Self::RunCommand(_)
                | Self::WriteStdin(_)
                | Self::ConnectPort(_)
                | Self::WriteArchive(_)
        )
    }
}
