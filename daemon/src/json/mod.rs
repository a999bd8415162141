//! Requests and results as JSON, kept apart from the wire types so that each can change alone.

mod request;
mod result;
mod time;

pub use request::RunRequest;
pub use result::RunResult;
pub use time::timestamp;
