//! Linux's system calls on x86-64, and the few functions of a C library that the compiler calls.

use core::arch::{asm, global_asm};
use core::ops::Range;

pub const PAGE: usize = 4096;

pub const PROT_READ: usize = 1;
pub const PROT_WRITE: usize = 2;
pub const PROT_EXEC: usize = 4;

const READ: usize = 0;
const OPEN: usize = 2;
const CLOSE: usize = 3;
const STAT: usize = 4;
pub const MMAP: usize = 9;
const MPROTECT: usize = 10;
pub const MUNMAP: usize = 11;
pub const BRK: usize = 12;
pub const RT_SIGACTION: usize = 13;
const RT_SIGPROCMASK: usize = 14;
const PREAD: usize = 17;
pub const READV: usize = 19;
pub const WRITEV: usize = 20;
pub const MREMAP: usize = 25;
pub const MADVISE: usize = 28;
pub const UMASK: usize = 95;
pub const SIGALTSTACK: usize = 131;
pub const PRCTL: usize = 157;
pub const ARCH_PRCTL: usize = 158;
pub const SET_TID_ADDRESS: usize = 218;
const EXIT_GROUP: usize = 231;
pub const SET_ROBUST_LIST: usize = 273;
pub const PRLIMIT: usize = 302;
pub const RSEQ: usize = 334;

const SIG_BLOCK: usize = 0;
pub const EPIPE: usize = 32;
pub const ECONNRESET: usize = 104;

/// The error is an `errno`. Every signal is blocked, so it is never `EINTR`.
pub type Result<T> = core::result::Result<T, usize>;

/// A `struct iovec`: an address and a length.
pub type Span = [usize; 2];

/// # Safety
///
/// Whatever the call writes to or unmaps must not be in use by this program.
pub unsafe fn call<const N: usize>(number: usize, arguments: [usize; N]) -> Result<usize> {
    let at = |index| arguments.get(index).copied().unwrap_or(0);
    let result: isize;
    // SAFETY: the kernel changes only these registers, and the memory that the caller answers for.
    unsafe {
        asm!(
            "syscall", inlateout("rax") number => result,
            in("rdi") at(0), in("rsi") at(1), in("rdx") at(2),
            in("r10") at(3), in("r8") at(4), in("r9") at(5),
            lateout("rcx") _, lateout("r11") _, options(nostack),
        );
    }
    if (-4095..0).contains(&result) {
        Err(result.unsigned_abs())
    } else {
        Ok(result.cast_unsigned())
    }
}

pub fn exit() -> ! {
    loop {
        // SAFETY: it touches no memory.
        let _ = unsafe { call(EXIT_GROUP, [1]) };
    }
}

pub fn span(bytes: &[u8]) -> Span {
    [bytes.as_ptr() as usize, bytes.len()]
}

pub fn span_mut(bytes: &mut [u8]) -> Span {
    [bytes.as_mut_ptr() as usize, bytes.len()]
}

/// Repeats [`READV`] or [`WRITEV`] until all of `spans`, at most 1,024, have been moved.
///
/// # Safety
///
/// As for [`call`].
pub unsafe fn transfer(number: usize, descriptor: usize, mut spans: &mut [Span]) -> Result<()> {
    while spans.iter().any(|span| span[1] > 0) {
        // SAFETY: the caller answers for the spans.
        let mut moved =
            unsafe { call(number, [descriptor, spans.as_ptr() as usize, spans.len()]) }?;
        if moved == 0 {
            return Err(EPIPE);
        }
        while let Some([address, length]) = spans.first_mut() {
            if *length > moved {
                (*address, *length) = (*address + moved, *length - moved);
                break;
            }
            moved -= *length;
            spans = &mut spans[1..];
        }
    }
    Ok(())
}

pub fn write_all(descriptor: usize, bytes: &[u8]) -> Result<()> {
    // SAFETY: the kernel only reads.
    unsafe { transfer(WRITEV, descriptor, &mut [span(bytes)]) }
}

pub fn read_exact(descriptor: usize, bytes: &mut [u8]) -> Result<()> {
    // SAFETY: the bytes are ours to change.
    unsafe { transfer(READV, descriptor, &mut [span_mut(bytes)]) }
}

/// `range` must lie outside this program's window.
pub fn protect(range: Range<usize>, protection: usize) -> Result<()> {
    // SAFETY: this program uses no memory but its window's.
    unsafe { call(MPROTECT, [range.start, range.len(), protection]) }.map(drop)
}

/// False for a page that lies past the end of its file, which would raise `SIGBUS`.
pub fn is_readable(page: usize) -> bool {
    // SAFETY: the kernel reads a set of signals there. They are all blocked already.
    unsafe { call(RT_SIGPROCMASK, [SIG_BLOCK, page, 0, 8]) }.is_ok()
}

/// What tells one version of a file from another, in any container.
pub type Version = [usize; 3];

/// The inode and version of a regular file. `path` must be followed by a NUL byte.
pub fn identify(path: &[u8]) -> Option<(usize, Version)> {
    let mut stat = [0_usize; 18];
    // SAFETY: `stat` has the size of the kernel's structure.
    unsafe { call(STAT, [path.as_ptr() as usize, stat.as_mut_ptr() as usize]) }.ok()?;
    let (inode, mode, size, modified) = (stat[1], stat[3], stat[6], [stat[11], stat[12]]);
    (mode & 0o170_000 == 0o100_000).then_some((inode, [size, modified[0], modified[1]]))
}

pub struct File(pub usize);

impl File {
    /// `path` must be followed by a NUL byte.
    pub fn open(path: &[u8], is_writable: bool) -> Result<Self> {
        // SAFETY: the kernel only reads.
        unsafe { call(OPEN, [path.as_ptr() as usize, if is_writable { 2 } else { 0 }]) }.map(Self)
    }

    pub fn read(&self, buffer: &mut [u8]) -> Result<usize> {
        let [address, length] = span_mut(buffer);
        // SAFETY: the buffer is ours to change.
        unsafe { call(READ, [self.0, address, length]) }
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: usize) -> Result<usize> {
        let [address, length] = span_mut(buffer);
        // SAFETY: as above.
        unsafe { call(PREAD, [self.0, address, length, offset]) }
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: it touches no memory.
        let _ = unsafe { call(CLOSE, [self.0]) };
    }
}

global_asm!(
    ".text",
    ".globl memcpy, memmove, memset, memcmp, bcmp, rust_eh_personality",
    "memmove:",
    "mov rax, rdi; sub rax, rsi; cmp rax, rdx; jae memcpy",
    "mov rax, rdi; mov rcx, rdx; lea rdi, [rdi + rdx - 1]; lea rsi, [rsi + rdx - 1]",
    "std; rep movsb; cld; ret",
    "memcpy:",
    "mov rax, rdi; mov rcx, rdx; rep movsb; ret",
    "memset:",
    "mov r8, rdi; mov eax, esi; mov rcx, rdx; rep stosb; mov rax, r8; ret",
    "memcmp:",
    "bcmp:",
    "xor eax, eax",
    "2: test rdx, rdx; jz 3f",
    "movzx eax, byte ptr [rdi]; movzx ecx, byte ptr [rsi]; inc rdi; inc rsi; dec rdx",
    "sub eax, ecx; jz 2b",
    "3: ret",
    "rust_eh_personality: ud2",
);
