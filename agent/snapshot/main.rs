//! Saves a process's memory as an image, and replaces a process's memory with one. x86-64 only.
//!
//! `snapshot.py` maps this program into a runner and calls it. It has the sandbox's rights and no
//! more, so nothing here is a guard: a hostile image gains what a hostile cell has already.
//!
//! Loading unmaps the C library and the stack, so the program uses neither. It lives in a window of
//! addresses that is the same in every process, and that no image includes.
//!
//! An [`image`] is read by ranges. The loader asks only for the pages that it lacks, so a fork of the
//! same template keeps sharing the rest with that template.
//!
//! `daemon/build.rs` compiles it with `rustc` alone: cargo would link it as it does the tests.

#![no_std]
#![no_main]

mod error;
mod image;
mod load;
mod pages;
mod process;
mod regions;
mod save;
mod sys;
mod window;

use core::arch::global_asm;

use crate::error::Error;

/// What `snapshot.py` passes.
#[derive(Clone, Copy)]
#[repr(C)]
struct Arguments {
    /// 0 to save. Otherwise it loads, and the saved process's call returns this value.
    resume_with: usize,
    /// Where the image goes to or comes from.
    socket: usize,
    /// Gets a message for the agent if the program ends the process.
    report: usize,
    /// Chooses the pages' hash function. Saver and loader have the same.
    seed: u64,
    /// glibc's `__rseq_offset` and `__rseq_size`.
    rseq_offset: isize,
    rseq_size: usize,
}

// The entry point pushes what a C function must preserve, and leaves the process's own stack alone
// from then on. `resume` is its other half, in another process.
global_asm!(
    ".section .text.entry, \"ax\"",
    ".globl _start, resume",
    "_start:",
    "push rbx; push rbp; push r12; push r13; push r14; push r15",
    "sub rsp, 8; stmxcsr [rsp]; fnstcw [rsp + 4]",
    "mov rsi, rsp",
    "movabs rsp, {stack}",
    "call {main}",
    "resume:",
    "mov rsp, rdi; mov rax, rsi",
    "ldmxcsr [rsp]; fldcw [rsp + 4]; add rsp, 8",
    "pop r15; pop r14; pop r13; pop r12; pop rbp; pop rbx",
    "ret",
    stack = const window::STACK_TOP,
    main = sym main,
);

unsafe extern "C" {
    fn resume(stack_pointer: usize, result: usize) -> !;
}

extern "C" fn main(arguments: *const Arguments, stack_pointer: usize) -> ! {
    // SAFETY: the caller passes one. It is copied, since loading replaces the memory that it is in.
    let arguments = unsafe { arguments.read_volatile() };
    let outcome = if arguments.resume_with == 0 {
        save::save(&arguments, stack_pointer)
    } else {
        // SAFETY: the memory is now that of a process which had called the entry point.
        load::load(&arguments).map(|saved| unsafe { resume(saved, arguments.resume_with) })
    };
    let reason = outcome.err().unwrap_or(Error::NONE);
    reason.report(arguments.report);
    sys::exit()
}

/// Only an image that is not whole leads here. The agent sees the process die.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    sys::exit()
}
