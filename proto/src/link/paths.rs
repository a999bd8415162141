//! Fixed places inside a container.

/// The agent and its Python package, read-only.
pub const PAYLOAD: &str = "/.emberd/bin";
pub const BOOT: &str = "/.emberd/bin/boot.py";
pub const AGENT: &str = "/.emberd/bin/emberd-agent";
/// Where an engine's container finds the daemon. It accepts the agent's link and lifeline, and no more.
pub const LINK: &str = "/.emberd/link";
/// The container's own cgroup, read-only.
pub const CGROUP: &str = "/sys/fs/cgroup";
/// Where sandboxes share a container: the parent of their cgroups, read-only and hidden from them.
pub const SANDBOX_CGROUPS: &str = "/.emberd/cgroups";
/// The working directory and home.
pub const WORKDIR: &str = "/sandbox";
/// Other products' names for it, where models and frameworks expect to write.
pub const WORKDIR_ALIASES: [&str; 3] = ["/mnt/data", "/workspace", USER_HOME];
pub const USER_HOME: &str = "/home/user";
/// In an engine: where the image's links for those lead, and from where others lead on.
pub const ALIASES: &str = "/.emberd/aliases";
/// Where Python looks for packages, as `PYTHONUSERBASE`.
pub const ENVIRONMENT: &str = "/.emberd/env";
/// Every environment, by name. The agent hides it from sandboxes.
pub const STORE: &str = "/.emberd/store";
/// Holds the next three, read-only.
pub const SYSTEM: &str = "/.emberd/system";
/// What a nested sandbox has as `/sys`.
pub const SYSFS: &str = "/.emberd/system/sys";
/// On `PATH`. Its `python` and `pip` are links to the agent, which executes the interpreter.
pub const COMMANDS: &str = "/.emberd/system/bin";
/// Where `pip` in a command is.
pub const SHIMS: &str = "/.emberd/bin/shims";
/// The programs of the projects that `pip` has installed from a session's own files.
pub const PROJECT_COMMANDS: &str = "/tmp/.emberd-projects/bin";
/// Holds [`Setup::python`](super::Setup::python).
pub const INTERPRETER: &str = "/.emberd/system/interpreter";
/// A scratch folder, unless a mount lies at, in or above it.
pub const VAR_TMP: &str = "/var/tmp";
/// The folders that a sandbox may write.
pub const SCRATCH: [&str; 4] = [WORKDIR, "/tmp", "/dev/shm", VAR_TMP];
