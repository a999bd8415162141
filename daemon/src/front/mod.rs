//! The ways in. Each translates its protocol to calls on the service, and has no policy of its own.
//!
//! `server` accepts connections, and gives each to `http` or to the `socket` protocol.

mod daemon;
pub mod http;
pub mod json;
pub mod mcp;
mod request_memory;
mod server;
pub mod socket;
mod stopping;

pub use self::daemon::Identity;
pub use self::server::{Listeners, serve};
pub use self::stopping::{Exit, Stopping};
