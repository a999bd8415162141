//! Requests and results as JSON, kept apart from the wire types so that each can change alone.

mod error;
mod parse;
mod request;
mod result;
mod session;
mod time;

pub use error::{BatchLine, ErrorBody};
pub use parse::{parse, without_byte_order_mark};
pub use request::{RunRequest, file_data, memory_bytes, seconds};
pub use result::{File, RunResult, Usage, milliseconds};
pub use session::{Session, SessionList};
pub use time::timestamp;
