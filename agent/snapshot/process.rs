//! What the kernel keeps for a process and its memory relies on. `snapshot.py` sees to descriptors.

use crate::Arguments;
use crate::error::{Context, Result};
use crate::regions::number;
use crate::sys::{self, File, call};
use crate::window::bytes_mut;

const PR_SET_MM: usize = 35;
const PR_SET_MM_MAP: usize = 14;
const PR_SET_MM_MAP_SIZE: usize = 15;
const ARCH_SET_FS: usize = 0x1002;
const ARCH_GET_FS: usize = 0x1003;
const ARCH_GET_XCOMP_PERM: usize = 0x1022;
const ARCH_REQ_XCOMP_PERM: usize = 0x1023;
/// AMX's registers, which a process must ask for.
const XFEATURE_TILE_DATA: usize = 18;
const RSEQ_SIGNATURE: usize = 0x5305_3053;
const RSEQ_UNREGISTER: usize = 1;
const SIGKILL: usize = 9;
const SIGSTOP: usize = 19;

const NO_SUPPORT: &str = "this host's kernel lacks CONFIG_CHECKPOINT_RESTORE";

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Process {
    pub stack_pointer: usize,
    thread_pointer: usize,
    /// The first eleven fields of `struct prctl_mm_map`: the bounds of the heap, the stack and so on.
    bounds: [usize; 11],
    auxiliary_vector: [usize; 64],
    auxiliary_bytes: usize,
    signal_actions: [[usize; 4]; 64],
    signal_stack: [usize; 3],
    limits: [[usize; 2]; 16],
    umask: usize,
    processor_features: usize,
}

fn address<T>(value: &mut T) -> usize {
    core::ptr::from_mut(value) as usize
}

fn thread_pointer() -> Result<usize> {
    let mut pointer = 0;
    // SAFETY: the kernel writes one word.
    unsafe { call(sys::ARCH_PRCTL, [ARCH_GET_FS, address(&mut pointer)]) }
        .context("cannot read the thread pointer")?;
    Ok(pointer)
}

impl Process {
    pub fn capture(&mut self, stack_pointer: usize) -> Result<()> {
        (self.stack_pointer, self.thread_pointer) = (stack_pointer, thread_pointer()?);
        let read = |path: &[u8], buffer: &mut [u8]| File::open(path, false)?.read(buffer);
        let (mut stat, failed) = ([0; 2048], "cannot read the process's state");
        let length = read(b"/proc/self/stat\0", &mut stat).context(failed)?;
        let after_name = stat[..length].rsplit(|&byte| byte == b')').next().unwrap_or_default();
        // By their numbers in proc(5). The heap's end is not among them.
        let field = |index: usize| after_name.split(|&byte| byte == b' ').nth(index - 2);
        self.bounds = [26, 27, 45, 46, 47, 47, 28, 48, 49, 50, 51]
            .map(|index| number(field(index).unwrap_or_default(), 10));
        self.auxiliary_bytes =
            read(b"/proc/self/auxv\0", bytes_mut(&mut self.auxiliary_vector)).context(failed)?;
        // SAFETY: each call writes only the field that it is given, which has the kernel's layout.
        unsafe {
            call(sys::PRCTL, [PR_SET_MM, PR_SET_MM_MAP_SIZE, address(&mut 0_u32)])
                .context(NO_SUPPORT)?;
            self.bounds[5] = call(sys::BRK, [0]).context(failed)?;
            for (signal, action) in (1..).zip(&mut self.signal_actions) {
                call(sys::RT_SIGACTION, [signal, 0, address(action), 8]).context(failed)?;
            }
            call(sys::SIGALTSTACK, [0, address(&mut self.signal_stack)]).context(failed)?;
            for (resource, limit) in self.limits.iter_mut().enumerate() {
                call(sys::PRLIMIT, [0, resource, 0, address(limit)]).context(failed)?;
            }
            self.umask = call(sys::UMASK, [0]).context(failed)?;
            // An older kernel has no features to ask for.
            let features = address(&mut self.processor_features);
            let _ = call(sys::ARCH_PRCTL, [ARCH_GET_XCOMP_PERM, features]);
        }
        Ok(())
    }

    /// Call it once the memory is in place. The thread's id and its list of robust mutexes are left
    /// to the C library, which sets both in the fork that follows.
    pub fn apply(mut self, arguments: &Arguments) -> Result<()> {
        let failed = "cannot set the process's state";
        let mut map = [0; 13];
        map[..11].copy_from_slice(&self.bounds);
        map[11] = address(&mut self.auxiliary_vector);
        // The high half is a descriptor for another executable, and -1 for none.
        map[12] = self.auxiliary_bytes | 0xffff_ffff << 32;
        // SAFETY: the kernel writes only `own`. This program uses no thread-local data, heap or signal.
        unsafe {
            call(sys::PRCTL, [PR_SET_MM, PR_SET_MM_MAP, address(&mut map), size_of_val(&map)])
                .context(NO_SUPPORT)?;
            call(sys::ARCH_PRCTL, [ARCH_SET_FS, self.thread_pointer]).context(failed)?;
            for (signal, action) in (1..).zip(&mut self.signal_actions) {
                if !matches!(signal, SIGKILL | SIGSTOP) {
                    call(sys::RT_SIGACTION, [signal, address(action), 0, 8]).context(failed)?;
                }
            }
            call(sys::SIGALTSTACK, [address(&mut self.signal_stack), 0]).context(failed)?;
            for (resource, saved) in self.limits.into_iter().enumerate() {
                let mut own = [0_usize; 2];
                call(sys::PRLIMIT, [0, resource, 0, address(&mut own)]).context(failed)?;
                let mut limit = saved.map(|value| value.min(own[1]));
                call(sys::PRLIMIT, [0, resource, address(&mut limit), 0]).context(failed)?;
            }
            call(sys::UMASK, [self.umask]).context(failed)?;
            if self.processor_features & 1 << XFEATURE_TILE_DATA != 0 {
                call(sys::ARCH_PRCTL, [ARCH_REQ_XCOMP_PERM, XFEATURE_TILE_DATA]).context(failed)?;
            }
        }
        register_rseq(arguments, 0)
    }
}

/// Has the kernel forget the addresses in this thread's memory that it writes to by itself.
pub fn detach_from_memory(arguments: &Arguments) -> Result<()> {
    // SAFETY: null pointers turn both off.
    unsafe { call(sys::SET_TID_ADDRESS, [0]).and(call(sys::SET_ROBUST_LIST, [0, 24])) }
        .context("cannot set the thread's state")?;
    register_rseq(arguments, RSEQ_UNREGISTER)
}

fn register_rseq(arguments: &Arguments, flags: usize) -> Result<()> {
    if arguments.rseq_size == 0 {
        return Ok(());
    }
    let area = thread_pointer()?.wrapping_add_signed(arguments.rseq_offset);
    // SAFETY: the area is glibc's, which registers at least the 32 bytes of the first version.
    unsafe { call(sys::RSEQ, [area, arguments.rseq_size.max(32), flags, RSEQ_SIGNATURE]) }
        .map(drop)
        .context("cannot move the thread's restartable sequences")
}
