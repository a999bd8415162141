//! What the daemon and an agent say to each other.

use std::time::Duration;

use super::{CellJob, FileOperation, Job, WorkspaceOperation};
use crate::api::{
    Change, CommandInfo, Display, Entry, Event, Failure, Image, Measurement, Outcome, State, Status,
};
use crate::codec::{Decode, Encode};

/// The processes that checkpoints take beside the user's: two copies, and one that makes the next.
pub const CHECKPOINT_PROCESSES: u32 = 3;

/// The most files that a result lists.
pub const MAX_LISTED_FILES: usize = 10_000;

/// The most bytes of figures in one result, as [`image_cost`] counts them.
pub const MAX_IMAGE_BYTES: u64 = 32 << 20;

/// Each figure counts as at least 32 KiB, which bounds their number too.
pub fn image_cost(image: &Image) -> u64 {
    (image.data.len() as u64).max(32 << 10)
}

/// The most bytes of displays in one result, as [`display_cost`] counts them.
pub const MAX_DISPLAY_BYTES: u64 = 32 << 20;

/// The least that a display, or one of its forms, counts for.
pub const LEAST_DISPLAY_COST: u64 = 2 << 10;

pub fn display_cost(display: &Display) -> u64 {
    let forms = display.data.iter().map(|it| (it.content.len() as u64).max(LEAST_DISPLAY_COST));
    forms.sum::<u64>().max(LEAST_DISPLAY_COST) + display.metadata.len() as u64
}

/// The most installs that one cell or command may ask for.
pub const MAX_INSTALLS: u32 = 32;

/// Pairs an install with its answer, since a cell and several commands may each wait for one.
pub type InstallId = u64;

/// Names a sandbox within its container.
pub type SandboxId = u64;

/// A sandbox that is to be made.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct Spare {
    pub id: SandboxId,
    /// Whether it takes its page faults ahead of the request, which costs time and memory in all.
    pub is_warm: bool,
}

/// From the daemon. Each channel starts with an operation; only its input follows.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub enum ToAgent {
    /// Destroys the `used` sandboxes, checks that nothing is left of them, and makes a confined
    /// `spare`. Answered by [`FromAgent::Prepared`].
    Prepare { used: Vec<SandboxId>, spare: Option<Spare> },
    /// Answered by events, then [`FromAgent::Finished`].
    Run(SandboxId, Job),
    /// Runs code in the sandbox's interpreter, which is kept. Answered as a run is.
    Cell(SandboxId, CellJob),
    /// Answered by file events, then [`FromAgent::Finished`].
    Undo(SandboxId),
    /// Answered by [`FromAgent::Finished`], whose value has a name on each line.
    Complete(SandboxId, String),
    /// Answers [`FromAgent::Install`], with what to tell the user. Not answered.
    Installed(SandboxId, InstallId, Result<String, String>),
    /// Answered by file events, then [`FromAgent::Finished`].
    Files(SandboxId, FileOperation),
    /// Answered by any events, then [`FromAgent::Finished`]. Closing the channel cancels it.
    Workspace { sandbox: SandboxId, memory_bytes: u64, operation: WorkspaceOperation },
    /// The part of pausing a sandbox, or resuming it, that no freezer does. Not answered.
    SetPaused(SandboxId, bool),
    /// Mounts the environment of this name in `paths::STORE` on the sandbox's
    /// `paths::ENVIRONMENT`. Answered by [`FromAgent::Attached`].
    Attach(SandboxId, String),
    /// Ends what the sandbox is running as `cancelled`. Not answered.
    Cancel(SandboxId),
    /// Moves the time limit of what the sandbox is running, for a delay that was not its fault. More
    /// of these may follow on the channel. Not answered.
    Extend(SandboxId, Duration),
    /// Gives the sandbox's next run or cell a socket for calling tools. Answered by
    /// [`FromAgent::Attached`]; the channel is then a [tunnel](super::tunnel) to that socket.
    OpenTools(SandboxId),
    /// Part of an operation's input, which ends when the daemon closes its half of the channel.
    Input(Vec<u8>),
    /// Says that the input of a file or an archive was whole.
    Commit,
    /// Answers [`FromAgent::JoinCgroup`].
    JoinedCgroup(Result<(), Failure>),
    /// Makes `paths::USER_HOME` a mount, where it can be. Answered by [`FromAgent::Attached`].
    MountHome(SandboxId),
    /// Waits for a cell that an earlier daemon began. Answered by [`FromAgent::LastCell`].
    AwaitLastCell(SandboxId),
}

/// From an agent.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
#[allow(clippy::large_enum_variant, reason = "each is decoded and taken apart at once")]
pub enum FromAgent {
    Prepared,
    Attached,
    /// The input is in place and the clock is running. Sent only for a job that waits for some.
    Started,
    Event(Event),
    Finished(Report),
    /// Can stand in for any last message.
    Failed(Failure),
    /// What a program sent to the proxy, on a channel that the agent opened for its connection.
    Outbound(Vec<u8>),
    /// The code has begun to wait, or to compute again.
    Computing(bool),
    /// Asks that the runner with this id in the container be moved into a sandbox's cgroup. These
    /// come on the first channel that a shared container's agent opens.
    JoinCgroup(SandboxId, u32),
    /// The numbers of the calls that raise an alarm, where the sandbox has tried some.
    Forbidden(Vec<u32>),
    /// A cell waits, with its clock stopped, for these requirements: one on each line.
    Install(InstallId, String),
    LastCell(Option<LastCell>),
}

/// How a sandbox's latest cell ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct LastCell {
    /// Counted from 1.
    pub number: u64,
    pub status: Status,
    pub state: State,
    /// Whether its daemon had gone by then, and no other has been told.
    pub is_unreported: bool,
}

/// How an operation ended.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub struct Report {
    pub outcome: Outcome,
    /// A cell's last expression.
    pub value: Option<String>,
    /// What became of a cell's interpreter.
    pub state: State,
    /// Whether `value` was sent in no display.
    pub is_value_plain: bool,
    /// Why the next cell will have no checkpoint.
    pub no_checkpoint: Option<String>,
    pub commands: Vec<CommandInfo>,
    pub entries: Vec<Entry>,
    /// Whether a process or thread of the user's would be held up by a pause.
    pub is_at_work: bool,
    pub measurement: Option<Measurement>,
    pub changes: Vec<Change>,
}

impl Report {
    pub fn ok() -> Self {
        Outcome::new(Status::Ok).into()
    }
}

impl From<Outcome> for Report {
    fn from(outcome: Outcome) -> Self {
        Self {
            outcome,
            value: None,
            state: State::Lost,
            is_value_plain: false,
            no_checkpoint: None,
            commands: Vec::new(),
            entries: Vec::new(),
            is_at_work: false,
            measurement: None,
            changes: Vec::new(),
        }
    }
}
