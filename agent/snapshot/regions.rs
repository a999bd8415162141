//! A process's mappings, from `/proc/self/smaps`.

use core::ops::Range;

use crate::error::{Context, Error, Result};
use crate::sys::{self, File, PAGE, PROT_EXEC, PROT_READ, PROT_WRITE, Version};
use crate::window::{Allocator, List, Plain, WINDOW};

const MAX_REGIONS: usize = 1 << 16;
const MAX_NAME_BYTES: usize = 8 << 20;
/// The end of the addresses that a process gets without asking for more.
pub const TOP: usize = 0x7fff_ffff_f000;

/// What a region holds where the image has no page for it.
pub mod kind {
    pub const ANONYMOUS: usize = 0;
    /// A file that can be opened by its name.
    pub const FILE: usize = 1;
    /// A file that has been deleted or replaced. The image has all of its pages.
    pub const LOST_FILE: usize = 2;
    /// The vDSO and its data, which can only be moved.
    pub const KERNEL: usize = 3;
}

pub mod flag {
    pub const SHARED: usize = 1;
    /// A shared mapping of a file that was opened for writing.
    pub const WRITES_FILE: usize = 1 << 1;
    pub const GROWS_DOWN: usize = 1 << 2;
    pub const NO_RESERVE: usize = 1 << 3;
    /// Generators of secrets rely on these two to notice a fork.
    pub const WIPE_ON_FORK: usize = 1 << 4;
    pub const DROPPABLE: usize = 1 << 5;
    pub const HUGE_PAGES: usize = 1 << 6;
    pub const NO_HUGE_PAGES: usize = 1 << 7;
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Region {
    pub start: usize,
    pub end: usize,
    pub protection: usize,
    pub kind: usize,
    pub flags: usize,
    /// In the file.
    pub offset: usize,
    pub version: Version,
    /// Where its name lies among the names. A NUL byte follows each.
    name: [usize; 2],
    /// How many of its pages may differ from what its kind gives.
    pub changed_pages: usize,
}

// SAFETY: every field is a `usize`.
unsafe impl Plain for Region {}

impl Region {
    pub fn range(&self) -> Range<usize> {
        self.start..self.end
    }

    pub fn has(&self, flag: usize) -> bool {
        self.flags & flag != 0
    }
}

pub struct Layout {
    /// In the order of their addresses.
    pub regions: &'static [Region],
    pub names: &'static [u8],
}

impl Layout {
    pub fn of_this_process(allocator: &mut Allocator) -> Result<Self> {
        let (regions, names) = (allocator.list(MAX_REGIONS)?, allocator.list(MAX_NAME_BYTES)?);
        let mut parser = Parser { regions, names, current: None, last_file: None, odd: None };
        for_each_line(allocator.take(64 << 10)?, |line| parser.feed(line))?;
        let layout = Self { regions: parser.regions.finish(), names: parser.names.finish() };
        match parser.odd {
            Some(odd) => Err(Error::new("a device or an unusual kind of memory is mapped")
                .about(layout.name(&odd))),
            None => Ok(layout),
        }
    }

    pub fn name(&self, region: &Region) -> &'static [u8] {
        &self.names[region.name[0]..region.name[1]]
    }
}

fn for_each_line(buffer: &mut [u8], mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let unreadable = "this host does not show a process its mappings";
    let file = File::open(b"/proc/self/smaps\0", false).context(unreadable)?;
    let mut held = 0;
    loop {
        let count = file.read(&mut buffer[held..]).context(unreadable)?;
        if count == 0 {
            return if held == 0 { Ok(()) } else { Err(Error::new(unreadable)) };
        }
        let (mut start, end) = (0, held + count);
        while let Some(length) = buffer[start..end].iter().position(|&byte| byte == b'\n') {
            visit(&buffer[start..start + length])?;
            start += length + 1;
        }
        buffer.copy_within(start..end, 0);
        held = end - start;
    }
}

/// The number that `text` starts with.
pub fn number(text: &[u8], radix: u32) -> usize {
    let digits = text.iter().map_while(|&byte| char::from(byte).to_digit(radix));
    digits.fold(0, |sum, digit| sum.wrapping_mul(radix as usize).wrapping_add(digit as usize))
}

struct Parser {
    regions: List<Region>,
    names: List<u8>,
    /// The region whose lines are being read.
    current: Option<Region>,
    /// The inode of the last file, and its region. A library has several in a row.
    last_file: Option<(usize, Region)>,
    /// One that cannot be copied.
    odd: Option<Region>,
}

impl Parser {
    fn feed(&mut self, line: &[u8]) -> Result<()> {
        if matches!(line.first(), Some(b'0'..=b'9' | b'a'..=b'f')) {
            return self.begin(line);
        }
        let Some(region) = &mut self.current else { return Ok(()) };
        if let Some(size) = line.strip_prefix(b"Anonymous:").or(line.strip_prefix(b"Swap:")) {
            region.changed_pages += number(size.trim_ascii_start(), 10) * 1024 / PAGE;
        } else if let Some(flags) = line.strip_prefix(b"VmFlags:") {
            for name in flags.split(|&byte| byte == b' ') {
                region.flags |= match name {
                    b"sh" => flag::WRITES_FILE,
                    b"gd" => flag::GROWS_DOWN,
                    b"nr" => flag::NO_RESERVE,
                    b"wf" => flag::WIPE_ON_FORK,
                    b"dp" => flag::DROPPABLE,
                    b"hg" => flag::HUGE_PAGES,
                    b"nh" => flag::NO_HUGE_PAGES,
                    // Devices, hugetlbfs and shadow stacks.
                    b"io" | b"pf" | b"ht" | b"ss" if region.kind != kind::KERNEL => {
                        self.odd = Some(*region);
                        0
                    }
                    _ => 0,
                };
            }
            if region.kind == kind::LOST_FILE {
                region.changed_pages = region.range().len() / PAGE;
            }
            self.regions.push(*region)?;
            self.current = None;
        }
        Ok(())
    }

    /// Takes a line such as `7f00-7f80 rw-p 0000 08:01 1234    /name`.
    fn begin(&mut self, line: &[u8]) -> Result<()> {
        if self.current.is_some() {
            return Err(Error::new("this host does not show a mapping's flags"));
        }
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let [range, access, offset, _, inode, name] =
            core::array::from_fn(|_| fields.next().unwrap_or_default());
        let mut bounds = range.split(|&byte| byte == b'-').map(|bound| number(bound, 16));
        let (start, end) = (bounds.next().unwrap_or(0), bounds.next().unwrap_or(0));
        let (inode, name) = (number(inode, 10), name.trim_ascii_start());
        if WINDOW.contains(&start) || name == b"[vsyscall]" {
            return Ok(());
        }
        let given = |letter, value| if access.contains(&letter) { value } else { 0 };
        let mut region = Region {
            start,
            end,
            protection: given(b'r', PROT_READ) | given(b'w', PROT_WRITE) | given(b'x', PROT_EXEC),
            flags: given(b's', flag::SHARED),
            offset: number(offset, 16),
            ..Region::default()
        };
        match self.last_file {
            Some((last_inode, last @ Region { name: [from, to], .. }))
                if last_inode == inode && self.names.items()[from..to] == *name =>
            {
                (region.name, region.kind, region.version) = (last.name, last.kind, last.version);
            }
            _ => self.classify(&mut region, inode, name)?,
        }
        if end > TOP {
            self.odd = Some(region);
        }
        self.current = Some(region);
        Ok(())
    }

    fn classify(&mut self, region: &mut Region, inode: usize, name: &[u8]) -> Result<()> {
        let from = self.names.items().len();
        name.iter().chain(&[0]).try_for_each(|&byte| self.names.push(byte))?;
        region.name = [from, from + name.len()];
        if name.starts_with(b"/") {
            (region.kind, region.version) = match sys::identify(&self.names.items()[from..]) {
                Some((found, version)) if found == inode => (kind::FILE, version),
                _ => (kind::LOST_FILE, Version::default()),
            };
            self.last_file = Some((inode, *region));
        } else if name == b"[vdso]" || name.starts_with(b"[vvar") {
            region.kind = kind::KERNEL;
        } else if !(matches!(name, b"" | b"[heap]" | b"[stack]") || name.starts_with(b"[anon:")) {
            self.odd = Some(*region);
        }
        Ok(())
    }
}
