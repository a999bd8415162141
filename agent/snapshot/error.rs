//! Why a process cannot be saved or loaded.

use crate::sys;

pub type Result<T> = core::result::Result<T, Error>;

#[derive(Clone, Copy)]
pub struct Error {
    what: &'static str,
    /// A file or a mapping.
    subject: &'static [u8],
    errno: usize,
}

impl Error {
    /// What a saver reports when it has succeeded.
    pub const NONE: Self = Self::new("");

    pub const fn new(what: &'static str) -> Self {
        Self { what, subject: b"", errno: 0 }
    }

    pub fn about(self, subject: &'static [u8]) -> Self {
        Self { subject, ..self }
    }

    pub fn is_hang_up(self) -> bool {
        matches!(self.errno, sys::EPIPE | sys::ECONNRESET)
    }

    /// Writes the message `["failed", text]`, in the format of `python_messages.rs`.
    pub fn report(self, descriptor: usize) {
        const TEXT: usize = 18;
        let (mut message, mut end) = ([0; 1024], TEXT);
        let mut append = |part: &[u8]| {
            message[end..][..part.len()].copy_from_slice(part);
            end += part.len();
        };
        append(self.what.as_bytes());
        if !self.subject.is_empty() {
            append(b": ");
            append(&self.subject[..self.subject.len().min(500)]);
        }
        if self.errno != 0 {
            append(b" (errno ");
            let digits = [100, 10, 1].into_iter().filter(|&unit| self.errno >= unit);
            digits.for_each(|unit| append(&[b"0123456789"[self.errno / unit % 10]]));
            append(b")");
        }
        for (at, length) in [(0, end - 4), (4, 6), (14, end - TEXT)] {
            message[at..at + 4].copy_from_slice(&length.to_le_bytes()[..4]);
        }
        message[8..14].copy_from_slice(b"failed");
        let _ = sys::write_all(descriptor, &message[..end]);
    }
}

/// Turns a system call's `errno` into an error.
pub trait Context<T> {
    fn context(self, what: &'static str) -> Result<T>;
}

impl<T> Context<T> for sys::Result<T> {
    fn context(self, what: &'static str) -> Result<T> {
        self.map_err(|errno| Error { errno, ..Error::new(what) })
    }
}
