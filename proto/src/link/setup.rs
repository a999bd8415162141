//! The first exchange on a link: what a container is to be, and what it turned out to hold.

use crate::api::Failure;
use crate::codec::{Decode, Encode};

/// The user and group id of everything in a container. No distribution hands this one out.
pub const SANDBOX_ID: u32 = 61_000;

/// The devices that a sandbox has.
pub const DEVICES: [&str; 5] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];

pub const HOSTNAME: &str = "sandbox";

/// Where a sandbox finds the proxy on its own loopback: above the ports that the kernel hands out.
pub const PROXY_PORT: u16 = 61_080;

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
    /// Whether the cgroup at [`CGROUP`](super::paths::CGROUP) is the container's own and enforces its limits.
    pub has_cgroup: bool,
    /// Whether that cgroup limits the processors too.
    pub has_cpu_controller: bool,
    /// Whether it holds many sandboxes at once, each in a cgroup that is named by its id.
    pub is_shared: bool,
    pub limits: ContainerLimits,
    /// Those of [`SCRATCH`](super::paths::SCRATCH) that its sandboxes have.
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
