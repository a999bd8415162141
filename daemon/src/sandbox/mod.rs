//! A sandbox as a request holds it, and the conversation with the agent of its container.
//! Nothing that comes out of a container is trusted.
//!
//! [`Sandbox`] is the one handle, and alone decides whether its container may be used again. Each
//! `operation` on it reads the agent through a `conversation`, and passes events on by `delivery`.

mod container;
mod conversation;
mod delivery;
mod display;
mod extension;
mod handle;
mod operation;
mod stopwatch;
mod takeover;
mod tool_channel;
mod truncation;
mod upload;
mod workspace;

pub use self::container::{Container, StoredContainer};
pub use self::extension::{CoreShare, MAX_RUNS_PER_CORE, release_if_slow};
pub use self::handle::{Sandbox, Taint};
pub use self::operation::{Installer, OperationLimits, TRANSFER_TIME, cancelled};
pub use self::stopwatch::Stopwatch;
pub use self::takeover::WaitingContainer;
pub use self::tool_channel::{ToolReader, ToolWriter};
