//! What differs between systems. The rest of the crate compiles on any Unix.
//!
//! Sandboxes are always on Linux. Elsewhere the daemon has them in an engine's virtual machine, or on
//! another host, so the agent and its seccomp programs are Linux's there too.

pub(crate) mod syscalls;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "elsewhere.rs")]
mod system;

use emberd_proto::api::Failure;

pub(crate) use self::system::{
    MOST_OPEN_FILES, NOEXEC, OWN_DESCRIPTORS, detach_mount, is_marked, listener_family,
    namespace_ids, open_own_program, other_groups, return_large_blocks, signal_name,
};

pub(crate) const IS_LINUX: bool = cfg!(target_os = "linux");

/// The static program that `build.rs` made. It is empty where that had no linker for Linux.
pub(crate) const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/emberd-agent"));

/// Stops a command before it looks for a daemon of its own, or starts one.
pub(crate) fn check_has_daemon() -> Result<(), Failure> {
    if !AGENT.is_empty() {
        return Ok(());
    }
    Err(Failure::unavailable("this build of emberd has no agent for Linux, which sandboxes need")
        .with_hint(
            "use a daemon on Linux, with --url or EMBERD_URL, or build as docs/platforms.md says",
        ))
}
