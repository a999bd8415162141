//! Linux's numbers. `libc` has those of the system that the daemon is built for.

pub(super) const EPERM: i32 = 1;
pub(super) const ENOSYS: i32 = 38;

pub(super) const BPF_LD: u32 = 0x00;
pub(super) const BPF_ALU: u32 = 0x04;
pub(super) const BPF_JMP: u32 = 0x05;
pub(super) const BPF_RET: u32 = 0x06;
pub(super) const BPF_W: u32 = 0x00;
pub(super) const BPF_ABS: u32 = 0x20;
pub(super) const BPF_AND: u32 = 0x50;
pub(super) const BPF_JA: u32 = 0x00;
pub(super) const BPF_JEQ: u32 = 0x10;
pub(super) const BPF_JGE: u32 = 0x30;

pub(super) const SECCOMP_RET_ERRNO: u32 = 0x0005_0000;
pub(super) const SECCOMP_RET_USER_NOTIF: u32 = 0x7fc0_0000;
pub(super) const SECCOMP_RET_ALLOW: u32 = 0x7fff_0000;

/// A build for Linux fails if one of them is wrong.
#[cfg(target_os = "linux")]
const _: () = {
    macro_rules! check {
        ($($name:ident)*) => { $(assert!($name == libc::$name);)* };
    }
    check!(EPERM ENOSYS BPF_LD BPF_ALU BPF_JMP BPF_RET BPF_W BPF_ABS BPF_AND BPF_JA BPF_JEQ BPF_JGE);
    check!(SECCOMP_RET_ERRNO SECCOMP_RET_USER_NOTIF SECCOMP_RET_ALLOW);
};
