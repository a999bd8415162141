//! The protocol between the daemon and an agent, over one plain byte stream.
//!
//! The daemon sends a [`Setup`] frame and gets a [`SetupReply`]. From then on the stream carries many
//! channels (see [`Link`]), one for each operation.
//!
//! An agent can outlive the daemon that started it, and then meets a later build. See [`takeover`].

mod job;
mod messages;
mod mux;
pub mod paths;
mod setup;
pub mod takeover;
pub mod tunnel;
mod workspace;

pub use job::*;
pub use messages::*;
pub use mux::{Channel, Incoming, Link, LinkError, Receiver, Sender, Side};
pub use setup::*;
pub use workspace::*;

/// The agent's argument, in the place of a socket's path, where the link is its stdin and stdout.
pub const STDIO_LINK: &str = "-";
