//! Runs a command to its end.

use std::fmt;
use std::io::Write;
use std::process::{Command, ExitStatus, Output, Stdio};
use std::sync::mpsc;
use std::thread;

use nix::sys::signal::Signal;

use crate::{PATIENCE, host};

/// A command that has ended.
#[derive(Debug, Clone)]
pub struct Exited {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    /// Exact, where `stdout` is lossy.
    pub stdout_bytes: Vec<u8>,
}

impl Exited {
    /// Runs `command` with `stdin`. Panics if it outlasts [`PATIENCE`].
    pub fn of(command: &mut Command, stdin: &[u8]) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let (pid, mut pipe) = (child.id(), child.stdin.take().expect("stdin is a pipe"));
        let stdin = stdin.to_vec();
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || pipe.write_all(&stdin));
        thread::spawn(move || sender.send(child.wait_with_output()).is_ok());
        let Ok(output) = receiver.recv_timeout(PATIENCE) else {
            host::signal(pid, Signal::SIGKILL);
            panic!("{command:?} did not end");
        };
        output.expect("a child can be waited for").into()
    }

    /// The exit code. Panics if a signal ended the command.
    #[track_caller]
    pub fn code(&self) -> i32 {
        self.status.code().unwrap_or_else(|| panic!("{self}"))
    }

    /// The stdout of a command that must have succeeded.
    #[track_caller]
    pub fn ok(&self) -> &str {
        assert!(self.status.success(), "{self}");
        &self.stdout
    }

    /// The stderr of a command that must have exited with `code`.
    #[track_caller]
    pub fn failed(&self, code: i32) -> &str {
        assert_eq!(self.status.code(), Some(code), "{self}");
        &self.stderr
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self}"))
    }
}

impl From<Output> for Exited {
    fn from(output: Output) -> Self {
        Self {
            status: output.status,
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
            stdout_bytes: output.stdout,
        }
    }
}

impl fmt::Display for Exited {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { status, stdout, stderr, .. } = self;
        write!(formatter, "{status}\n--- stdout\n{stdout:.4000}\n--- stderr\n{stderr:.4000}")
    }
}
