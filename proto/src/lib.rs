//! What emberd's processes say to each other, and a client for the daemon's socket.
//!
//! - [`socket`] is the public protocol between a client and the daemon; [`Client`] speaks it.
//! - [`link`] is the private one between the daemon and the agent in each container.
//! - [`replica`] is the one between daemons that pass each other requests.
//!
//! All are length-prefixed frames ([`codec`]) that carry the same [`Event`]s and [`Outcome`]s.
//!
//! ```no_run
//! use emberd_proto::{Client, Script};
//!
//! # async fn example() -> Result<(), emberd_proto::ClientError> {
//! let mut client = Client::connect("/run/emberd/emberd.sock").await?;
//! let result = client.run(Script::new("print(input())").stdin("hi\n")).await?;
//! assert_eq!(result.output.stdout, b"hi\n");
//! # Ok(())
//! # }
//! ```

mod client;
pub mod codec;
mod collect;
mod failure;
pub mod handshake;
pub mod link;
mod outcome;
pub mod replica;
mod request;
pub mod session;
pub mod socket;
pub mod units;

pub use client::{Client, ClientError, RunResult};
pub use collect::{Output, OutputFile};
pub use failure::{Failure, FailureKind};
pub use outcome::{
    Diagnostic, ErrorInfo, Event, Exit, Image, Limit, LimitHit, Outcome, Status, Usage,
};
pub use request::{InputFile, PathError, RunRequest, Script, check_path};
