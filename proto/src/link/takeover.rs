//! How a daemon takes over the agent of an earlier one.
//!
//! Beside its link, an agent has a second connection, the *lifeline*. It exits when that closes. When
//! only the link closes, it waits for an empty frame on the lifeline, which carries a new link as a
//! descriptor. On that link it sends a [`Hello`], and obeys each [`Order`].
//!
//! The two ends may be of any two releases, so the types here never change.

use super::SandboxId;
use crate::codec::{Decode, Encode};

/// The version of all that follows [`Order::Resume`]. A daemon resumes only an agent that has its own.
///
/// Raise it when a message changes its bytes or its meaning. A new operation at the end of
/// [`ToAgent`](super::ToAgent) does not count, since an older agent refuses it.
pub const LINK_VERSION: u32 = 1;

#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub struct Hello {
    pub link_version: u32,
    pub sandboxes: Vec<SandboxId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub enum Order {
    /// The link carries channels from here on, and the sandboxes run again.
    Resume,
    /// Kills the sandbox's processes, and answers with its working directory as [`Exported`] frames.
    Export(SandboxId),
}

/// Part of a tar archive.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub enum Exported {
    Bytes(Vec<u8>),
    End(Result<(), String>),
}
