//! What a sandbox must prevent. The guards that are limits are in [`crate::limits`].
//!
//! Each denial has a control that succeeds, and each probe aims only at what its test has made.

mod failing_closed;
mod files;
mod forgery;
mod identity;
mod neighbours;
mod network;
mod parent_death;
mod stalling;
mod syscalls;
mod transfer;
