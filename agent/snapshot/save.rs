//! Serves this process's memory as an image. The process is a fork that is made for this.

use crate::Arguments;
use crate::error::{Context, Error, Result};
use crate::image::{Header, MAX_RANGES};
use crate::pages::{self, Page};
use crate::regions::Layout;
use crate::sys::{self, PAGE, Span};
use crate::window::{Allocator, bytes, bytes_mut};

const CUT_SHORT: &str = "cannot send the image";

pub fn save(arguments: &Arguments, stack_pointer: usize) -> Result<()> {
    match serve(arguments, stack_pointer) {
        // A reader that has gone has its own reason to report.
        Err(error) if error.is_hang_up() => Ok(()),
        served => served,
    }
}

fn serve(arguments: &Arguments, stack_pointer: usize) -> Result<()> {
    let mut allocator = Allocator::new();
    let header = allocator.take::<Header>(1)?;
    header[0].process.capture(stack_pointer)?;
    let Layout { regions, names } = Layout::of_this_process(&mut allocator)?;
    let capacity = regions.iter().map(|region| region.changed_pages).sum();
    let pages = pages::scan(&mut regions.iter(), capacity, arguments.seed, &mut allocator)?;
    (header[0].regions, header[0].name_bytes, header[0].pages) =
        (regions.len(), names.len(), pages.len());

    let image = Image { tables: [bytes(header), bytes(regions), names, bytes(pages)], pages };
    let mut writer = Writer { socket: arguments.socket, spans: [[0; 2]; MAX_RANGES], count: 0 };
    let ranges = allocator.take::<[usize; 2]>(MAX_RANGES)?;
    loop {
        let mut count = [0_usize];
        sys::read_exact(arguments.socket, bytes_mut(&mut count)).context(CUT_SHORT)?;
        let ranges = ranges.get_mut(..count[0]).ok_or(Error::new(CUT_SHORT))?;
        if ranges.is_empty() {
            return Ok(());
        }
        sys::read_exact(arguments.socket, bytes_mut(ranges)).context(CUT_SHORT)?;
        for &[mut offset, length] in &*ranges {
            let end = offset.saturating_add(length);
            while let Some([address, available]) = image.locate(offset).filter(|_| offset < end) {
                let length = available.min(end - offset);
                writer.push([address, length])?;
                offset += length;
            }
        }
        writer.flush()?;
    }
}

struct Image {
    tables: [&'static [u8]; 4],
    pages: &'static [Page],
}

impl Image {
    /// The memory that holds the image from `offset` to the end of that table or page.
    fn locate(&self, mut offset: usize) -> Option<Span> {
        for table in self.tables {
            if offset < table.len() {
                return Some(sys::span(&table[offset..]));
            }
            offset -= table.len();
        }
        Some([self.pages.get(offset / PAGE)?.address + offset % PAGE, PAGE - offset % PAGE])
    }
}

/// Gathers spans, so that many go in one call.
struct Writer {
    socket: usize,
    spans: [Span; MAX_RANGES],
    count: usize,
}

impl Writer {
    fn push(&mut self, span: Span) -> Result<()> {
        match self.spans[..self.count].last_mut() {
            Some([address, length]) if *address + *length == span[0] => *length += span[1],
            _ => {
                if self.count == MAX_RANGES {
                    self.flush()?;
                }
                self.spans[self.count] = span;
                self.count += 1;
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let spans = &mut self.spans[..core::mem::take(&mut self.count)];
        // SAFETY: the kernel only reads.
        unsafe { sys::transfer(sys::WRITEV, self.socket, spans) }.context(CUT_SHORT)
    }
}
