//! The system calls that have no safe wrapper. All of the agent's `unsafe` is here.
//!
//! The agent never starts a thread, which is what makes forking and unsharing sound.

#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

use libc::{c_int, c_long};
use rustix::mount::MountAttrFlags;
use rustix::net::{AddressFamily, SocketType};
use rustix::process::Pid;
use rustix::thread::UnshareFlags;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

fn check(result: impl Into<c_long>) -> io::Result<c_long> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

/// Closes descriptors above 2. The caller must never again use or drop a value that owns one.
fn close_above_stdio() {
    // SAFETY: both callers own no other descriptor from here on. A kernel without `close_range`
    // (gVisor) is only met under an engine, which passes no descriptors, and there the one fork
    // executes a program, which closes the rest.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
}

/// Undoes what the parent may have left, so that every sandbox starts alike. Call it first.
pub(crate) fn reset_inherited_state() {
    close_above_stdio();
    rustix::process::umask(0o022.into());
    reset_signals();
}

/// Unblocks every signal, and gives each but `SIGPIPE` its default action.
pub(crate) fn reset_signals() {
    let mut none = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set, and default actions run none of our code.
    unsafe {
        libc::sigemptyset(none.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, none.as_ptr(), std::ptr::null_mut());
        for signal in (1..=libc::SIGRTMAX()).filter(|&signal| signal != libc::SIGPIPE) {
            libc::signal(signal, libc::SIG_DFL);
        }
    }
}

/// Leaves only `SIGKILL` and `SIGSTOP` able to affect this process.
pub(crate) fn block_all_signals() {
    let mut all = MaybeUninit::uninit();
    // SAFETY: `sigfillset` initialises the set.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, all.as_ptr(), std::ptr::null_mut());
    }
}

/// Keeps freed buffers for the next request. By default glibc returns them to the kernel at once, and
/// each chunk of a stream then costs its page faults again.
pub(crate) fn keep_freed_buffers() {
    // SAFETY: it takes only numbers.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
    }
}

/// Gives the heap's free pages back to the kernel.
pub(crate) fn trim_heap() {
    // SAFETY: it touches only memory that the allocator holds as free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Has the kernel reap the children of this process and of its forks.
pub(crate) fn reap_children_automatically() {
    // SAFETY: ignoring a signal runs none of our code.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
}

/// Undoes [`reap_children_automatically`].
pub(crate) fn keep_children_for_wait() {
    // SAFETY: the default action runs none of our code.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
}

/// Leaves reaping to this process, and returns a descriptor that is readable when a child has ended.
pub(super) fn watch_children() -> io::Result<OwnedFd> {
    let mut signals = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set, and nothing else owns the new descriptor.
    unsafe {
        libc::sigemptyset(signals.as_mut_ptr());
        libc::sigaddset(signals.as_mut_ptr(), libc::SIGCHLD);
        libc::sigprocmask(libc::SIG_BLOCK, signals.as_ptr(), std::ptr::null_mut());
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        let descriptor = libc::signalfd(-1, signals.as_ptr(), libc::SFD_CLOEXEC);
        check(descriptor).map(|_| OwnedFd::from_raw_fd(descriptor))
    }
}

pub(super) fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: the hazard is another thread that shares the descriptor table, and there is none.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces) }?)
}

/// Forks, with the child in new `namespaces`. Returns `None` in the child.
pub(crate) fn fork(namespaces: UnshareFlags) -> io::Result<Option<Pid>> {
    let flags = c_long::from(namespaces.bits()) | c_long::from(libc::SIGCHLD);
    // SAFETY: without a stack or CLONE_VM this is `fork`, and with one thread no lock is held.
    let pid = check(unsafe { libc::syscall(libc::SYS_clone, flags, 0, 0, 0, 0) })?;
    Ok(Pid::from_raw(pid.try_into().expect("a process id fits an int")))
}

/// Runs `child` in a fork in new `namespaces`, with `socket` as stdin and nothing open above 2.
/// `child` must not use a descriptor that it did not open itself.
pub(crate) fn spawn(
    namespaces: UnshareFlags,
    socket: BorrowedFd,
    child: impl FnOnce(BorrowedFd),
) -> io::Result<()> {
    if fork(namespaces)?.is_some() {
        return Ok(());
    }
    if rustix::stdio::dup2_stdin(socket).is_ok() {
        close_above_stdio();
        let _ = catch_unwind(AssertUnwindSafe(|| child(rustix::stdio::stdin())));
    }
    // SAFETY: leaving without unwinding keeps the parent's values from closing descriptors again.
    unsafe { libc::_exit(0) }
}

/// Sets and clears flags on the mount at `mount`, and on all below it where `recursive`.
pub(super) fn change_mount(
    mount: BorrowedFd,
    set: MountAttrFlags,
    clear: MountAttrFlags,
    recursive: bool,
) -> io::Result<()> {
    set_mount_attributes(mount, [set.bits().into(), clear.bits().into(), 0, 0], recursive)
}

fn set_mount_attributes(
    mount: BorrowedFd,
    attributes: [u64; 4],
    recursive: bool,
) -> io::Result<()> {
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let (mount, size) = (mount.as_raw_fd(), size_of_val(&attributes));
    // SAFETY: `attributes` is laid out as `struct mount_attr`, and the kernel only reads it.
    check(unsafe {
        libc::syscall(libc::SYS_mount_setattr, mount, c"".as_ptr(), flags, &attributes, size)
    })
    .map(drop)
}

/// Shows the owners of the files in a detached `mount` as `user_namespace` maps them.
pub(super) fn map_mount_ids(mount: BorrowedFd, user_namespace: BorrowedFd) -> io::Result<()> {
    let namespace = user_namespace.as_raw_fd().cast_unsigned().into();
    set_mount_attributes(mount, [libc::MOUNT_ATTR_IDMAP, 0, 0, namespace], false)
}

/// Lets a task wait until `descriptor` is readable.
pub(crate) fn watch_readable(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    watch(descriptor, Interest::READABLE)
}

pub(crate) fn watch(descriptor: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the descriptor is owned, and no caller replaces it, so it stays open and the same.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, interest) }?)
}

pub(super) fn bring_up_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let mut request = [0_u8; size_of::<libc::ifreq>()];
    request[..2].copy_from_slice(b"lo");
    let up = i16::try_from(libc::IFF_UP).expect("interface flags fit a short");
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&up.to_ne_bytes());
    // SAFETY: `request` is a whole `struct ifreq`, which the kernel copies in.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) }).map(drop)
}

fn filter_program(program: &[u8]) -> io::Result<libc::sock_fprog> {
    let len =
        (program.len() / size_of::<libc::sock_filter>()).try_into().map_err(io::Error::other)?;
    Ok(libc::sock_fprog { len, filter: program.as_ptr().cast_mut().cast() })
}

/// Confines this process and its descendants with a seccomp `program`.
pub(super) fn install_filter(program: &[u8]) -> io::Result<()> {
    let program = filter_program(program)?;
    let mode: c_int = libc::SECCOMP_MODE_FILTER.cast_signed();
    // SAFETY: `filter` points at `len` instructions, which the kernel copies and checks.
    check(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &program) }).map(drop)
}

/// As [`install_filter`], and returns the listener for the filter's notifications.
pub(super) fn install_filter_with_listener(program: &[u8]) -> io::Result<OwnedFd> {
    let program = filter_program(program)?;
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: as in `install_filter`, and nothing else owns the new descriptor.
    unsafe {
        let listener = check(libc::syscall(libc::SYS_seccomp, mode, flags, &program))?;
        Ok(OwnedFd::from_raw_fd(listener.try_into().expect("a descriptor fits an int")))
    }
}

/// Confines this process and its descendants with a Landlock `ruleset`.
pub(super) fn enforce_landlock(ruleset: BorrowedFd) -> io::Result<()> {
    // SAFETY: both arguments are plain numbers.
    check(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) })
        .map(drop)
}

/// Fails the call that waits on a seccomp `listener` with `EPERM`, and returns its number.
pub(super) fn refuse_notified_call(listener: BorrowedFd) -> io::Result<u32> {
    let listener = listener.as_raw_fd();
    // SAFETY: both structures are plain numbers, and each request names the size of its own.
    unsafe {
        let mut call: libc::seccomp_notif = std::mem::zeroed();
        check(libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call))?;
        let answer =
            libc::seccomp_notif_resp { id: call.id, val: 0, error: -libc::EPERM, flags: 0 };
        // A caller that has gone meanwhile still made the call.
        libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &answer);
        Ok(call.data.nr.cast_unsigned())
    }
}
