//! Any other Unix. It has no embedded runtime, cgroups or systemd.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use nix::sys::signal::Signal;
use rustix::fs::StatVfsMountFlags;
use rustix::net::AddressFamily;
use tokio::net::UnixStream;

pub(crate) const NOEXEC: StatVfsMountFlags = StatVfsMountFlags::empty();
pub(crate) const OWN_DESCRIPTORS: &str = "/dev/fd";
/// macOS reports no hard limit, and yet may refuse more than this.
pub(crate) const MOST_OPEN_FILES: Option<libc::rlim_t> = Some(10_240);

pub(crate) fn open_own_program() -> io::Result<File> {
    File::open(std::env::current_exe()?)
}

/// A sandbox's signal has Linux's number, and only these have the same one here.
pub(crate) fn signal_name(number: i32) -> Option<&'static str> {
    let is_shared = matches!(number, 1..=6 | 8 | 9 | 11 | 13..=15 | 24..=28);
    Signal::try_from(number).ok().filter(|_| is_shared).map(Signal::as_str)
}

pub(crate) fn return_large_blocks() {}

pub(crate) fn detach_mount(_: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn namespace_ids(_: u32) -> Vec<u32> {
    Vec::new()
}

pub(crate) fn is_marked(_: &Path, _: &str) -> bool {
    false
}

pub(crate) fn listener_family(_: &OwnedFd) -> Option<AddressFamily> {
    None
}

pub(crate) fn other_groups(_: &UnixStream) -> io::Result<Vec<u32>> {
    Err(io::ErrorKind::Unsupported.into())
}
