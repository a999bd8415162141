//! An image is a [`Header`], the regions, their names, the list of pages, and those pages' bytes.
//!
//! Its reader sends requests, each a count and that many pairs of an offset and a length, all as
//! little-endian `u64`s. The answer is those bytes, as far as the image has them. A count of 0 ends it.
//! `daemon/src/service/sessions/snapshots/ranges.rs` speaks this too, and knows nothing else of an image.

use crate::process::Process;
use crate::window::Plain;

/// The most ranges in one request.
pub const MAX_RANGES: usize = 1024;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Header {
    pub regions: usize,
    pub name_bytes: usize,
    pub pages: usize,
    pub process: Process,
}

// SAFETY: it is made of `usize`s.
unsafe impl Plain for Header {}
