//! The ways in. Each translates its protocol to calls on the service, and has no policy of its own.

pub mod http;
pub mod mcp;
pub mod socket;
