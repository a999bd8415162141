//! What the agent does for the daemon, inside the sandboxes that [`crate::confine`] has made.
//!
//! [`server`] takes each operation from the link. A [`run`] or a [`cell`] goes to a sandbox's
//! [`runner`], and the [`supervisor`] holds it to its limits with the [`meter`]. A session's
//! commands and file operations ([`workspace`]) each go to a [`worker`], a fork of its [`executor`].

mod cell;
mod channel;
mod checkpoint;
mod commands;
mod completion;
pub(crate) mod connection;
pub(crate) mod container;
mod deadline;
mod display;
pub(crate) mod executor;
mod factory;
mod failure;
mod files;
mod fs;
mod input;
mod installs;
mod interpreter_image;
mod launch;
mod meter;
mod outbox;
mod output;
mod placement;
mod proxy;
pub(crate) mod python_command;
mod rollback;
mod run;
mod runner;
mod sandbox;
pub(crate) mod server;
mod supervisor;
mod sync;
mod takeover;
mod tools;
mod transfer;
mod watchdog;
mod watches;
mod worker;
mod workspace;
