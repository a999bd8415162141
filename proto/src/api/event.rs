//! What a request emits before its reply.

use super::Display;
use crate::{Image, OutputFile};

choice! {
    Event {
        0 => Stdout(bytes: Vec<u8>),
        1 => Stderr(bytes: Vec<u8>),
        /// A file that is new, changed or asked for. Where `has_data` is set, `size` bytes of
        /// [`Event::FileData`] follow.
        2 => File { path: Vec<u8>, size: u64, has_data: bool },
        3 => FileData(bytes: Vec<u8>),
        4 => Image(image: Image),
        /// A line from emberd itself about a slow step, for someone who is waiting.
        5 => Progress(line: String),
        /// Unless the cell has `outputs_only`, its text follows as `Stdout`, or its picture as `Image`.
        10 => Display(display: Display),
        /// Asks that the cell's earlier output be wiped: now, or with `wait` as the next comes.
        11 => ClearOutput { wait: bool },
        /// The cell's number in its interpreter, from 1. Only a cell that has `outputs_only` gets it.
        12 => CellNumber(number: u64),
        /// The request has reached its command or port, and misses nothing that comes from now on.
        20 => Attached,
        /// The code waits until this has had an [`AnswerTool`](super::AnswerTool).
        40 => ToolCall(call: super::ToolCall),
    }
}

/// All of a request's events, in memory.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Output {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub images: Vec<Image>,
    pub files: Vec<OutputFile>,
    pub displays: Vec<Display>,
}

impl Output {
    pub fn push(&mut self, event: Event) {
        match event {
            Event::Stdout(bytes) => self.stdout.extend(bytes),
            Event::Stderr(bytes) => self.stderr.extend(bytes),
            Event::Image(image) => self.images.push(image),
            Event::Display(display) => self.displays.push(display),
            Event::File { path, size, has_data } => {
                self.files.push(OutputFile { path, size, data: has_data.then(Vec::new) });
            }
            Event::FileData(bytes) => {
                let last = self.files.last_mut().and_then(|file| file.data.as_mut());
                if let Some(data) = last {
                    data.extend(bytes);
                }
            }
            _ => {}
        }
    }
}
