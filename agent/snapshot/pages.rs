//! Finds the pages that a process has written, and hashes them.

use core::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};

use crate::error::{Context, Error, Result};
use crate::regions::{Region, kind};
use crate::sys::{self, File, PAGE, PROT_READ};
use crate::window::{Allocator, Plain, bytes_mut};

const WORDS: usize = PAGE / 8;

// Bits of an entry in `/proc/self/pagemap`.
const PRESENT: usize = 1 << 63;
const SWAPPED: usize = 1 << 62;
const OF_A_FILE: usize = 1 << 61;
const GUARD: usize = 1 << 58;

#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Page {
    pub address: usize,
    hash: [u64; 2],
}

// SAFETY: every field has 64 bits.
unsafe impl Plain for Page {}

/// The pages of `regions` that their files or zeros would not give, in order. It leaves them readable.
pub fn scan(
    regions: &mut dyn Iterator<Item = &Region>,
    capacity: usize,
    seed: u64,
    allocator: &mut Allocator,
) -> Result<&'static [Page]> {
    let unreadable = "this host does not show a process its pages";
    let pagemap = File::open(b"/proc/self/pagemap\0", false).context(unreadable)?;
    let (mut pages, entries) = (allocator.list(capacity)?, allocator.take::<usize>(8192)?);
    let hasher = Hasher::new(seed);
    let zeros = hasher.hash(&[0; WORDS]);
    for region in regions.filter(|it| it.changed_pages > 0 && it.kind != kind::KERNEL) {
        if region.protection & PROT_READ == 0 {
            sys::protect(region.range(), region.protection | PROT_READ)
                .context("some of its memory cannot be read")?;
        }
        for start in region.range().step_by(entries.len() * PAGE) {
            let count = entries.len().min((region.end - start) / PAGE);
            let buffer = bytes_mut(&mut entries[..count]);
            if pagemap.read_at(buffer, start / PAGE * 8).context(unreadable)? != count * 8 {
                return Err(Error::new(unreadable));
            }
            for (address, &entry) in (start..).step_by(PAGE).zip(&entries[..count]) {
                let is_wanted = match region.kind {
                    kind::LOST_FILE => sys::is_readable(address),
                    _ => entry & (PRESENT | SWAPPED) != 0 && entry & (OF_A_FILE | GUARD) == 0,
                };
                if is_wanted {
                    // SAFETY: the page is mapped and readable, and no other thread runs.
                    let hash = hasher.hash(unsafe { &*(address as *const [u64; WORDS]) });
                    if hash != zeros || region.kind == kind::FILE {
                        pages.push(Page { address, hash })?;
                    }
                }
            }
        }
    }
    Ok(pages.finish())
}

/// NH, the universal hash of UMAC. Under a random key, two pages collide once in 2^64.
struct Hasher {
    key: [u64; WORDS],
}

impl Hasher {
    /// `SplitMix64` stretches the seed.
    fn new(mut seed: u64) -> Self {
        let next = |_| {
            seed = seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
            let mixed = (seed ^ (seed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            mixed ^ (mixed >> 31)
        };
        Self { key: core::array::from_fn(next) }
    }

    #[expect(clippy::cast_possible_truncation, reason = "it returns the two halves")]
    fn hash(&self, page: &[u64; WORDS]) -> [u64; 2] {
        let mut sum = 0_u128;
        for (line, key) in page.as_chunks::<8>().0.iter().zip(self.key.as_chunks::<8>().0) {
            // The processor's own prefetching stops at the end of a page.
            // SAFETY: a prefetch never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().wrapping_add(WORDS).cast()) };
            let keyed = |index: usize| u128::from(line[index].wrapping_add(key[index]));
            for first in [0, 2, 4, 6] {
                sum = sum.wrapping_add(keyed(first) * keyed(first + 1));
            }
        }
        [sum as u64, (sum >> 64) as u64]
    }
}
