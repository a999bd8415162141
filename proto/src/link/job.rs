//! A run or a cell, as an agent is given it.

use std::time::Duration;

use super::paths;
use crate::api::{CellContext, ErrorInfo, InputFile, Language, Limit, LimitHit, Outcome, Status};
use crate::codec::{Decode, Encode};

/// A run, with every default filled in.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub struct Job {
    pub code: Vec<u8>,
    pub language: Language,
    /// What the code's file is called, in [`paths::WORKDIR`].
    pub script_name: String,
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
    /// A path that is absolute lies in one of the [`paths::SCRATCH`] folders.
    pub files: Vec<InputFile>,
    /// Where this is known, stdin is a file of this size and not a pipe.
    pub stdin_bytes: Option<u64>,
    pub limits: JobLimits,
    /// Whether the stack may grow as far as the memory limit.
    pub large_stack: bool,
    pub returned: ReturnedFiles,
}

/// The files that a run's result has.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub enum ReturnedFiles {
    /// The new and changed ones in [`paths::WORKDIR`].
    Changed { with_data: bool },
    /// Those of these paths that name a file, with their data.
    Named(Vec<String>),
}

impl Job {
    /// `python main.py`, with nothing else in and no file's contents out.
    pub fn new(code: impl Into<Vec<u8>>, limits: JobLimits) -> Self {
        Self {
            code: code.into(),
            language: Language::Python,
            script_name: "main.py".into(),
            args: Vec::new(),
            env: Vec::new(),
            files: Vec::new(),
            stdin_bytes: None,
            limits,
            large_stack: false,
            returned: ReturnedFiles::Changed { with_data: false },
        }
    }
}

/// The scratch folder that holds `path`, and the rest of it. A relative one is in the working
/// directory.
pub fn split_scratch(path: &str) -> Option<(&'static str, &str)> {
    if !path.starts_with('/') {
        return Some((paths::WORKDIR, path));
    }
    let below = |folder| Some((folder, path.strip_prefix(folder)?.strip_prefix('/')?));
    paths::SCRATCH.into_iter().find_map(below)
}

#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
#[expect(clippy::struct_excessive_bools, reason = "they are separate options")]
pub struct CellJob {
    pub code: String,
    pub limits: JobLimits,
    /// Whether the session keeps checkpoints. It is the same for all of a session's cells.
    pub checkpoint: bool,
    pub stdin: Vec<u8>,
    pub outputs_only: bool,
    /// Whether its code may ask for packages.
    pub may_install: bool,
    /// The session's variables, for an interpreter that is new.
    pub env: Vec<(String, String)>,
    /// For this cell alone.
    pub cell_env: Vec<(String, String)>,
    pub context: CellContext,
    pub extract_data: bool,
}

/// The limits that a request may set.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct JobLimits {
    pub timeout: Duration,
    pub cpu_timeout: Option<Duration>,
    pub memory_bytes: u64,
}

impl JobLimits {
    /// The outcome of a program that was ended for going past `limit`.
    pub fn overrun(&self, limit: Limit) -> Outcome {
        let millis = |time: Duration| u64::try_from(time.as_millis()).unwrap_or(u64::MAX);
        let (status, name, value) = match (limit, self.cpu_timeout) {
            (Limit::Memory, _) => (Status::MemoryLimit, "MemoryLimit", self.memory_bytes),
            (Limit::CpuTime, Some(time)) => (Status::Timeout, "Timeout", millis(time)),
            _ => (Status::Timeout, "Timeout", millis(self.timeout)),
        };
        let hit = LimitHit { limit, value };
        let error = Some(ErrorInfo::new(name, hit));
        Outcome { error, limits_hit: vec![hit], ..Outcome::new(status) }
    }
}
