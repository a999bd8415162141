//! The addresses that belong to this program: its code, its stack, and then its tables.

use core::ops::Range;

use crate::error::{Error, Result};
use crate::sys::PAGE;

/// Far from where the kernel puts programs, heaps and libraries. `snapshot.py` has mapped it.
pub const WINDOW: Range<usize> = 0x2000_0000_0000..0x2000_4000_0000;
pub const STACK_TOP: usize = WINDOW.start + (2 << 20);

/// A type for which any bytes are a value, and which has no padding.
///
/// # Safety
///
/// It must be made of integers of one size.
pub unsafe trait Plain: Copy {}

// SAFETY: they are integers.
unsafe impl Plain for u8 {}
// SAFETY: as above.
unsafe impl Plain for usize {}
// SAFETY: an array adds no padding.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

pub fn bytes<T: Plain>(values: &[T]) -> &[u8] {
    // SAFETY: `T` has no padding.
    unsafe { core::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

pub fn bytes_mut<T: Plain>(values: &mut [T]) -> &mut [u8] {
    // SAFETY: any bytes are a `T`.
    unsafe { core::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size_of_val(values)) }
}

/// Hands out the window's memory, which is zero and costs nothing until it is touched. Make only one.
pub struct Allocator {
    next: usize,
}

impl Allocator {
    pub fn new() -> Self {
        Self { next: STACK_TOP }
    }

    /// It starts on a page of its own.
    pub fn take<T: Plain>(&mut self, count: usize) -> Result<&'static mut [T]> {
        let (start, size) = (self.next, count.saturating_mul(size_of::<T>()));
        if size > WINDOW.end - start {
            return Err(Error::new("it has too much memory"));
        }
        self.next += size.next_multiple_of(PAGE);
        // SAFETY: the range is mapped, aligned, and given out once.
        Ok(unsafe { core::slice::from_raw_parts_mut(start as *mut T, count) })
    }

    pub fn list<T: Plain>(&mut self, capacity: usize) -> Result<List<T>> {
        Ok(List { slots: self.take(capacity)?, length: 0 })
    }
}

/// A vector with a fixed capacity.
pub struct List<T: 'static> {
    slots: &'static mut [T],
    length: usize,
}

impl<T: Plain> List<T> {
    pub fn push(&mut self, value: T) -> Result<()> {
        *self.slots.get_mut(self.length).ok_or(Error::new("it has too many mappings"))? = value;
        self.length += 1;
        Ok(())
    }

    pub fn items(&mut self) -> &mut [T] {
        &mut self.slots[..self.length]
    }

    pub fn finish(self) -> &'static mut [T] {
        &mut self.slots[..self.length]
    }
}
