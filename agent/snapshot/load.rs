//! Replaces this process's memory with an image's. After a failure the process can only exit.

use core::ops::Range;

use crate::error::{Context, Error, Result};
use crate::image::{Header, MAX_RANGES};
use crate::pages::{self, Page};
use crate::regions::{Layout, Region, TOP, flag, kind};
use crate::sys::{self, File, PAGE, PROT_READ, PROT_WRITE, Span, call};
use crate::window::{Allocator, Plain, WINDOW, bytes, bytes_mut};
use crate::{Arguments, process};

const MAP_SHARED: usize = 1;
const MAP_PRIVATE: usize = 2;
const MAP_DROPPABLE: usize = 8;
const MAP_ANONYMOUS: usize = 0x20;
const MAP_GROWSDOWN: usize = 0x100;
const MAP_NORESERVE: usize = 0x4000;
const MAP_FIXED_NOREPLACE: usize = 0x10_0000;
const MREMAP_TO_ADDRESS: usize = 3;
const MADV_DONTNEED: usize = 4;
const MADV_HUGEPAGE: usize = 14;
const MADV_NOHUGEPAGE: usize = 15;
const MADV_WIPEONFORK: usize = 18;

const CUT_SHORT: &str = "the image was cut short";
const UNMAPPABLE: &str = "cannot map its memory";

/// Returns the saved process's stack pointer.
pub fn load(arguments: &Arguments) -> Result<usize> {
    let mut allocator = Allocator::new();
    process::detach_from_memory(arguments)?;
    // Before the first request, so that a live saver does the same meanwhile.
    let own = Layout::of_this_process(&mut allocator)?;
    let mut keepable = own.regions.iter().filter(|region| region.kind != kind::LOST_FILE);
    let capacity = keepable.clone().map(|region| region.changed_pages).sum();
    let own_pages = pages::scan(&mut keepable, capacity, arguments.seed, &mut allocator)?;

    let mut reader = Reader::new(arguments.socket);
    let header = reader.table::<Header>(1, &mut allocator)?;
    let regions = reader.table(header[0].regions, &mut allocator)?;
    let names = reader.table(header[0].name_bytes, &mut allocator)?;
    let pages = reader.table::<Page>(header[0].pages, &mut allocator)?;
    let saved = Layout { regions, names };

    let is_kept = |region: &Region| is_in_place(region, &saved, &own);
    lay_out(&saved, &own, is_kept, &mut allocator)?;
    for region in saved.regions.iter().filter(|region| region.kind != kind::KERNEL) {
        let present = if is_kept(region) { &own_pages[within(own_pages, region)] } else { &[] };
        fill(region, pages, present, &mut reader)?;
    }
    reader.finish()?;
    for region in saved.regions.iter().filter(|region| region.kind != kind::KERNEL) {
        sys::protect(region.range(), region.protection).context(UNMAPPABLE)?;
    }
    header[0].process.apply(arguments)?;
    Ok(header[0].process.stack_pointer)
}

/// Whether this process has a mapping that can serve as the saved `region`, but for its pages.
fn is_in_place(region: &Region, saved: &Layout, own: &Layout) -> bool {
    let found = own.regions.get(own.regions.partition_point(|it| it.end <= region.start));
    let Some(found) = found.filter(|it| it.start <= region.start && region.end <= it.end) else {
        return false;
    };
    let is_same_object = || own.name(found) == saved.name(region);
    (found.kind, found.flags) == (region.kind, region.flags)
        && match region.kind {
            kind::ANONYMOUS => true,
            kind::FILE => {
                found.offset + (region.start - found.start) == region.offset
                    && found.version == region.version
                    && is_same_object()
            }
            kind::KERNEL => found.range() == region.range() && is_same_object(),
            _ => false,
        }
}

/// Leaves the process with the saved regions and the window, and nothing else.
fn lay_out(
    saved: &Layout,
    own: &Layout,
    is_kept: impl Fn(&Region) -> bool,
    allocator: &mut Allocator,
) -> Result<()> {
    // The C library holds pointers into the vDSO. It waits in the window while its place is cleared.
    let mut parked = allocator.list::<[usize; 3]>(8)?;
    for region in saved.regions.iter().filter(|it| it.kind == kind::KERNEL && !is_kept(it)) {
        let (name, size) = (saved.name(region), region.range().len());
        let found = own.regions.iter().find(|it| own.name(it) == name && it.range().len() == size);
        let found = found.ok_or(Error::new("it was saved under another kernel"))?;
        let [place, _] = sys::span_mut(allocator.take(size)?);
        parked.push([place, size, region.start])?;
        move_mapping([found.start, size, place])?;
    }

    let mut cleared = 0;
    for kept in saved.regions.iter().filter(|it| is_kept(it)).map(Region::range) {
        unmap(cleared..kept.start)?;
        cleared = kept.end;
    }
    unmap(cleared..TOP)?;

    parked.finish().iter().copied().try_for_each(move_mapping)?;
    let mut missing = saved.regions.iter().filter(|it| it.kind != kind::KERNEL && !is_kept(it));
    missing.try_for_each(|region| map(region, saved.name(region)))
}

fn move_mapping([from, size, to]: [usize; 3]) -> Result<()> {
    // SAFETY: this program uses neither the vDSO nor the place that it goes to.
    let moved = unsafe { call(sys::MREMAP, [from, size, size, MREMAP_TO_ADDRESS, to]) };
    moved.map(drop).context("this host's kernel does not let a process move its vDSO")
}

/// Spares the window.
fn unmap(range: Range<usize>) -> Result<()> {
    let parts = [range.start..range.end.min(WINDOW.start), range.start.max(WINDOW.end)..range.end];
    for part in parts.into_iter().filter(|part| !part.is_empty()) {
        // SAFETY: this program uses no memory but its window's.
        unsafe { call(sys::MUNMAP, [part.start, part.len()]) }.context(UNMAPPABLE)?;
    }
    Ok(())
}

fn map(region: &Region, name: &'static [u8]) -> Result<()> {
    let mut file = None;
    if region.kind == kind::FILE {
        // A shared mapping shows its file as that is now, whoever has changed it.
        let is_same = |(_, version)| region.has(flag::SHARED) || version == region.version;
        if !sys::identify(name).is_some_and(is_same) {
            return Err(Error::new("a file that it has mapped has changed").about(name));
        }
        let opened = File::open(name, region.has(flag::WRITES_FILE));
        file = Some(opened.context("cannot open a mapped file").map_err(|it| it.about(name))?);
    }
    let given = |flag, value| if region.has(flag) { value } else { 0 };
    let sharing = given(flag::SHARED, MAP_SHARED) | given(flag::DROPPABLE, MAP_DROPPABLE);
    let flags = if sharing == 0 { MAP_PRIVATE } else { sharing }
        | given(flag::GROWS_DOWN, MAP_GROWSDOWN)
        | given(flag::NO_RESERVE, MAP_NORESERVE)
        | MAP_FIXED_NOREPLACE;
    let (flags, descriptor, offset) = match &file {
        Some(file) => (flags, file.0, region.offset),
        None => (flags | MAP_ANONYMOUS, usize::MAX, 0),
    };
    let (start, size) = (region.start, region.range().len());
    // SAFETY: it replaces nothing.
    unsafe { call(sys::MMAP, [start, size, region.protection, flags, descriptor, offset]) }
        .context(UNMAPPABLE)
        .map_err(|error| error.about(name))?;
    let advice = [
        (flag::WIPE_ON_FORK, MADV_WIPEONFORK),
        (flag::HUGE_PAGES, MADV_HUGEPAGE),
        (flag::NO_HUGE_PAGES, MADV_NOHUGEPAGE),
    ];
    let mut advice = advice.into_iter().filter(|&(flag, _)| region.has(flag));
    advice.try_for_each(|(_, advice)| advise(region.range(), advice))
}

fn advise(range: Range<usize>, advice: usize) -> Result<()> {
    // SAFETY: the range is a saved region's, and so outside the window.
    unsafe { call(sys::MADVISE, [range.start, range.len(), advice]) }.map(drop).context(UNMAPPABLE)
}

/// Which of `pages` lie in `region`.
fn within(pages: &[Page], region: &Region) -> Range<usize> {
    let first_from = |address| pages.partition_point(|page| page.address < address);
    first_from(region.start)..first_from(region.end)
}

/// Asks for the saved pages of `region` that are not `present`, and drops those that were not saved.
fn fill(region: &Region, pages: &[Page], present: &[Page], reader: &mut Reader) -> Result<()> {
    let drop_page = |page: &Page| advise(page.address..page.address + PAGE, MADV_DONTNEED);
    let (mut present, mut is_writable) = (present.iter().peekable(), false);
    for index in within(pages, region) {
        let page = &pages[index];
        while let Some(extra) = present.next_if(|it| it.address < page.address) {
            drop_page(extra)?;
        }
        if present.next_if(|it| it.address == page.address) == Some(page) {
            continue;
        }
        if !core::mem::replace(&mut is_writable, true) {
            sys::protect(region.range(), PROT_READ | PROT_WRITE).context(UNMAPPABLE)?;
        }
        reader.ask(reader.tables_end + index * PAGE, [page.address, PAGE])?;
    }
    present.try_for_each(drop_page)
}

/// Gathers ranges of the image, and reads each to where it belongs.
struct Reader {
    socket: usize,
    tables_end: usize,
    ranges: [[usize; 2]; MAX_RANGES],
    targets: [Span; MAX_RANGES],
    count: usize,
}

impl Reader {
    fn new(socket: usize) -> Self {
        let none = [[0; 2]; MAX_RANGES];
        Self { socket, tables_end: 0, ranges: none, targets: none, count: 0 }
    }

    /// Reads the image's next table.
    fn table<T: Plain>(&mut self, count: usize, from: &mut Allocator) -> Result<&'static mut [T]> {
        let table = from.take(count)?;
        self.ask(self.tables_end, sys::span_mut(bytes_mut(table)))?;
        self.flush()?;
        self.tables_end += size_of_val(table);
        Ok(table)
    }

    fn ask(&mut self, offset: usize, [address, length]: Span) -> Result<()> {
        if let Some(last) = self.count.checked_sub(1)
            && let ([start, size], [target, _]) = (self.ranges[last], self.targets[last])
            && (start + size, target + size) == (offset, address)
        {
            (self.ranges[last][1], self.targets[last][1]) = (size + length, size + length);
            return Ok(());
        }
        if self.count == MAX_RANGES {
            self.flush()?;
        }
        (self.ranges[self.count], self.targets[self.count]) = ([offset, length], [address, length]);
        self.count += 1;
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let count = [core::mem::take(&mut self.count)];
        if count == [0] {
            return Ok(());
        }
        let mut request = [bytes(&count), bytes(&self.ranges[..count[0]])].map(sys::span);
        // SAFETY: each target is the table that is being read, or lies outside the window.
        unsafe {
            sys::transfer(sys::WRITEV, self.socket, &mut request).context(CUT_SHORT)?;
            sys::transfer(sys::READV, self.socket, &mut self.targets[..count[0]]).context(CUT_SHORT)
        }
    }

    fn finish(mut self) -> Result<()> {
        self.flush()?;
        sys::write_all(self.socket, bytes(&[0_usize])).context(CUT_SHORT)
    }
}
