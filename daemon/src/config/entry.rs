//! The account of one setting: its value, where that came from, and whom it concerns.

use std::fmt;
use std::path::PathBuf;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    /// The dotted TOML key. A profile has entries only for the limits that it sets itself.
    pub key: String,
    /// The same text however the value was spelled. Empty where there is none; never a secret.
    pub value: String,
    pub origin: Origin,
    pub scope: Scope,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Origin {
    Default,
    File(PathBuf),
    EnvFile(PathBuf),
    Variable(String),
    Flag,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// Fixed when the daemon starts, so a client must not use a daemon that has another value.
    Daemon,
    /// A client can send it with each request.
    Request,
    /// Concerns only the process that reads it: the client, or `serve`.
    Local,
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => formatter.write_str("default"),
            Self::File(path) | Self::EnvFile(path) => path.display().fmt(formatter),
            Self::Variable(name) => formatter.write_str(name),
            Self::Flag => formatter.write_str("command line"),
        }
    }
}
