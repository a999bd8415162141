//! Linux.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use nix::sys::signal::Signal;
use rustix::fs::StatVfsMountFlags;
use rustix::mount::{UnmountFlags, unmount};
use rustix::net::{AddressFamily, sockopt};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::net::UnixStream;

pub(crate) const NOEXEC: StatVfsMountFlags = StatVfsMountFlags::NOEXEC;
pub(crate) const OWN_DESCRIPTORS: &str = "/proc/self/fd";
pub(crate) const MOST_OPEN_FILES: Option<libc::rlim_t> = None;

/// Even if an upgrade has replaced its file.
pub(crate) fn open_own_program() -> io::Result<File> {
    File::open("/proc/self/exe")
}

/// Has each large block go back to the kernel when it is freed. By default glibc raises its threshold
/// to the largest block so far, and each thread's arena then keeps several of them.
#[expect(unsafe_code, reason = "no safe wrapper has mallopt")]
pub(crate) fn return_large_blocks() {
    // SAFETY: it takes only numbers, and locks the allocator.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
    }
}

/// The name of a signal that a sandbox got.
pub(crate) fn signal_name(number: i32) -> Option<&'static str> {
    Signal::try_from(number).ok().map(Signal::as_str)
}

pub(crate) fn detach_mount(folder: &Path) -> io::Result<()> {
    Ok(unmount(folder, UnmountFlags::DETACH)?)
}

/// A process's id in each of its PID namespaces, from ours inward. A pidfd tells them even where
/// `/proc` hides the process, as systemd's `ProtectProc` does with one that is not dumpable.
pub(crate) fn namespace_ids(pid: u32) -> Vec<u32> {
    let ids = || -> Option<Vec<u32>> {
        let process = pidfd_open(Pid::from_raw(pid.try_into().ok()?)?, PidfdFlags::empty()).ok()?;
        let details =
            std::fs::read_to_string(format!("/proc/self/fdinfo/{}", process.as_raw_fd())).ok()?;
        let ids = details.lines().find_map(|line| line.strip_prefix("NSpid:"))?;
        ids.split_whitespace().map(|id| id.parse().ok()).collect()
    };
    ids().unwrap_or_default()
}

/// Whether the extended attribute `name` is `1`.
pub(crate) fn is_marked(path: &Path, name: &str) -> bool {
    let mut value = [0];
    rustix::fs::getxattr(path, name, &mut value).is_ok() && value == *b"1"
}

/// `None` for anything but a socket that listens.
pub(crate) fn listener_family(socket: &OwnedFd) -> Option<AddressFamily> {
    sockopt::socket_acceptconn(socket).ok()?.then(|| sockopt::socket_domain(socket).ok())?
}

/// The supplementary groups that the peer had when it connected.
#[expect(unsafe_code, reason = "no safe wrapper has SO_PEERGROUPS")]
pub(crate) fn other_groups(peer: &UnixStream) -> io::Result<Vec<u32>> {
    /// The kernel's `NGROUPS_MAX`.
    const MAX_GROUPS: u32 = 1 << 16;
    let mut groups = vec![0_u32; MAX_GROUPS as usize];
    let mut bytes: libc::socklen_t = MAX_GROUPS * 4;
    // SAFETY: the kernel writes at most `bytes` bytes, which is the size of `groups`.
    nix::errno::Errno::result(unsafe {
        let (level, option) = (libc::SOL_SOCKET, libc::SO_PEERGROUPS);
        libc::getsockopt(
            peer.as_raw_fd(),
            level,
            option,
            groups.as_mut_ptr().cast(),
            &raw mut bytes,
        )
    })?;
    groups.truncate(bytes as usize / 4);
    Ok(groups)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_peers_groups_are_those_of_its_process() {
        let (peer, _) = UnixStream::pair().unwrap();
        let ours: Vec<u32> =
            nix::unistd::getgroups().unwrap().into_iter().map(Into::into).collect();
        assert_eq!(other_groups(&peer).unwrap(), ours);
    }
}
