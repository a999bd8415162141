//! Environments: sets of packages, locked, built once and mounted read-only.

mod host;
mod tools;

pub use self::tools::{Tool, Tools};
