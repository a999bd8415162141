//! What the daemon and an agent say to each other.

use std::time::Duration;

use super::paths;
use crate::api::{
    CellContext, Change, Command, CommandInfo, Display, Entry, ErrorInfo, Event, Failure, Image,
    InputFile, Language, Limit, LimitHit, Measurement, Outcome, State, Status, TerminalSize,
};
use crate::codec::{Decode, Encode};

/// The user and group id of everything in a container. No distribution hands this one out.
pub const SANDBOX_ID: u32 = 61_000;

/// The devices that a sandbox has.
pub const DEVICES: [&str; 5] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];

pub const HOSTNAME: &str = "sandbox";

/// Where a sandbox finds the proxy on its own loopback: above the ports that the kernel hands out.
pub const PROXY_PORT: u16 = 61_080;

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

/// The first frame: everything that is fixed for the life of a container.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
#[expect(clippy::struct_excessive_bools, reason = "they are separate facts about the container")]
pub struct Setup {
    /// What the agent builds the container from, where no engine has built it.
    pub rootfs: Option<RootFs>,
    /// Whether each sandbox gets namespaces of its own. Otherwise the container is the sandbox.
    pub nested: bool,
    /// The interpreter, as a path or a name on `PATH`.
    pub python: String,
    /// The whole environment of the template, and so of every sandbox.
    pub env: Vec<(String, String)>,
    pub preload: Vec<String>,
    /// The seccomp program for sandboxes, as the kernel takes it.
    pub syscall_filter: Vec<u8>,
    /// Whether the cgroup at [`paths::CGROUP`] is the container's own and enforces its limits.
    pub has_cgroup: bool,
    /// Whether that cgroup limits the processors too.
    pub has_cpu_controller: bool,
    /// Whether it holds many sandboxes at once, each in a cgroup that is named by its id.
    pub is_shared: bool,
    pub limits: ContainerLimits,
    /// Those of [`paths::SCRATCH`] that its sandboxes have.
    pub scratch: Vec<String>,
    /// Folders that a sandbox may write, beside the scratch folders.
    pub writable: Vec<String>,
    /// Whether connections to [`PROXY_PORT`] are relayed to the daemon.
    pub has_proxy: bool,
}

/// The root file system and seccomp filter of an embedded container.
#[derive(Debug, Clone, Default, PartialEq, Eq, Encode, Decode)]
pub struct RootFs {
    /// In order: a later entry may lie inside an earlier one.
    pub entries: Vec<RootEntry>,
    /// The seccomp program for the whole container.
    pub syscall_filter: Vec<u8>,
}

/// One thing in the root of an embedded container.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub enum RootEntry {
    Mount(Mount),
    Link { path: String, target: String },
    File { path: String, contents: String },
}

/// A file or folder of the host, shown inside a container.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub struct Mount {
    pub source: String,
    pub target: String,
    pub writable: bool,
    /// Whether the sandbox's user stands for the folder's owner in it. Only an embedded container of
    /// root's has to do anything for that: in another user's, the sandbox's user is that user.
    pub as_owner: bool,
}

/// The limits that no request can change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct ContainerLimits {
    /// In thousandths of a processor.
    pub millicpus: u32,
    /// A sandbox's processes and threads together.
    pub processes: u32,
    /// For each scratch folder.
    pub disk_bytes: u64,
}

impl ContainerLimits {
    /// The files and folders that each scratch folder may hold: one for each page.
    pub fn files(&self) -> u64 {
        (self.disk_bytes / 4096).max(64)
    }

    /// The tmpfs options of a scratch folder.
    pub fn scratch_options(&self) -> String {
        format!("size={},nr_inodes={}", self.disk_bytes, self.files())
    }

    /// A sandbox's processes and emberd's own: the agent and, where `nested`, the builder, the
    /// template and the init.
    pub fn all_processes(&self, nested: bool) -> u32 {
        self.processes + if nested { 4 } else { 1 }
    }
}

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
    /// Mounts the environment of this name in [`paths::STORE`] on the sandbox's
    /// [`paths::ENVIRONMENT`]. Answered by [`FromAgent::Attached`].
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
    /// Makes [`paths::USER_HOME`] a mount, where it can be. Answered by [`FromAgent::Attached`].
    MountHome(SandboxId),
    /// Waits for a cell that an earlier daemon began. Answered by [`FromAgent::LastCell`].
    AwaitLastCell(SandboxId),
}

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
    /// Answered in [`Report::commands`], as `List` is.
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
    /// Answered in [`Report::is_at_work`].
    CheckForWork,
    /// Answered in [`Report::measurement`].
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
    /// Answered in [`Report::changes`].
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
    /// Answered in [`Report::entries`], as `List` is.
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

/// A run, with every default filled in.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub struct Job {
    pub code: Vec<u8>,
    pub language: Language,
    /// What the code's file is called, in [`paths::WORKDIR`].
    pub script_name: String,
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
    /// A path that is absolute lies in one of the [`paths::SCRATCH`] folders.
    pub files: Vec<InputFile>,
    /// Where this is known, stdin is a file of this size and not a pipe.
    pub stdin_bytes: Option<u64>,
    pub limits: JobLimits,
    /// Whether the stack may grow as far as the memory limit.
    pub large_stack: bool,
    pub returned: ReturnedFiles,
}

/// The files that a run's result has.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub enum ReturnedFiles {
    /// The new and changed ones in [`paths::WORKDIR`].
    Changed { with_data: bool },
    /// Those of these paths that name a file, with their data.
    Named(Vec<String>),
}

impl Job {
    /// `python main.py`, with nothing else in and no file's contents out.
    pub fn new(code: impl Into<Vec<u8>>, limits: JobLimits) -> Self {
        Self {
            code: code.into(),
            language: Language::Python,
            script_name: "main.py".into(),
            args: Vec::new(),
            env: Vec::new(),
            files: Vec::new(),
            stdin_bytes: None,
            limits,
            large_stack: false,
            returned: ReturnedFiles::Changed { with_data: false },
        }
    }
}

/// The scratch folder that holds `path`, and the rest of it. A relative one is in the working
/// directory.
pub fn split_scratch(path: &str) -> Option<(&'static str, &str)> {
    if !path.starts_with('/') {
        return Some((paths::WORKDIR, path));
    }
    let below = |folder| Some((folder, path.strip_prefix(folder)?.strip_prefix('/')?));
    paths::SCRATCH.into_iter().find_map(below)
}

#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
#[expect(clippy::struct_excessive_bools, reason = "they are separate options")]
pub struct CellJob {
    pub code: String,
    pub limits: JobLimits,
    /// Whether the session keeps checkpoints. It is the same for all of a session's cells.
    pub checkpoint: bool,
    pub stdin: Vec<u8>,
    pub outputs_only: bool,
    /// Whether its code may ask for packages.
    pub may_install: bool,
    /// The session's variables, for an interpreter that is new.
    pub env: Vec<(String, String)>,
    /// For this cell alone.
    pub cell_env: Vec<(String, String)>,
    pub context: CellContext,
    pub extract_data: bool,
}

/// The limits that a request may set.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct JobLimits {
    pub timeout: Duration,
    pub cpu_timeout: Option<Duration>,
    pub memory_bytes: u64,
}

impl JobLimits {
    /// The outcome of a program that was ended for going past `limit`.
    pub fn overrun(&self, limit: Limit) -> Outcome {
        let millis = |time: Duration| u64::try_from(time.as_millis()).unwrap_or(u64::MAX);
        let (status, name, value) = match (limit, self.cpu_timeout) {
            (Limit::Memory, _) => (Status::MemoryLimit, "MemoryLimit", self.memory_bytes),
            (Limit::CpuTime, Some(time)) => (Status::Timeout, "Timeout", millis(time)),
            _ => (Status::Timeout, "Timeout", millis(self.timeout)),
        };
        let hit = LimitHit { limit, value };
        let error = Some(ErrorInfo::new(name, hit));
        Outcome { error, limits_hit: vec![hit], ..Outcome::new(status) }
    }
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

/// The agent's answer to [`Setup`]. A guard that cannot be had is `Unavailable`, and an
/// interpreter or a preload that does not load is `Invalid`.
pub type SetupReply = Result<Greeting, Failure>;

/// What a container turned out to hold.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub struct Greeting {
    pub python_version: String,
    /// The memory that the container uses with no sandbox in it.
    pub baseline_bytes: u64,
}
