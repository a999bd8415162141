//! Commands in a session. They run beside its interpreter, and several can run at once.

use std::time::{Duration, SystemTime};

use super::run::Outcome;
use crate::codec::{Decode, Encode};

records! {
    /// Exactly one of `shell` and `argv` is given.
    request Command {
        /// Text for bash, or for sh where there is no bash.
        shell: Option<String>,
        argv: Vec<String>,
        /// Absolute, or relative to `/sandbox`.
        cwd: Option<String>,
        env: Vec<(String, String)>,
        /// Without it a background command has no limit, and any other has its profile's.
        timeout: Option<Duration>,
        /// With a terminal, all output is `Stdout`.
        terminal: Option<TerminalSize>,
        /// Lets `pip install` work in the background. It waits until the command is followed.
        install_when_followed: bool,
    }

    /// Runs a command to its end, as a cell is run. The request's input is its stdin.
    request RunCommand {
        id: String,
        command: Command,
        /// Send all output, however long, for a client that does not keep it in memory.
        uncapped_output: bool,
    }

    /// Starts a command in the background. With `stdin` that is all of its input. Without it, its
    /// stdin stays open for [`WriteStdin`].
    request StartCommand { id: String, command: Command, stdin: Option<Vec<u8>> }

    request ListCommands { id: String }

    /// Emits `Attached`, the output that is still kept unless `only_new`, and the rest as it
    /// comes. Cancelling it leaves the command running. Here and below, the decimal `pid` of a command
    /// does as well as its `command_id`.
    request FollowCommand { id: String, command_id: String, only_new: bool, uncapped_output: bool }

    /// The request's input goes to the command.
    request WriteStdin { id: String, command_id: String, close: bool }

    /// Signals the command's process group. `SIGKILL` ends all its descendants too.
    request SignalCommand { id: String, command_id: String, signal: u8 }

    request ResizeTerminal { id: String, command_id: String, size: TerminalSize }

    /// Connects to a TCP port on the session's loopback. The request's input goes to it, and what it
    /// sends is emitted as `Stdout`, after `Attached`.
    request ConnectPort { id: String, port: u16 }

    record CommandInfo {
        command_id: String,
        /// As the sandbox sees it.
        pid: u32,
        /// The shell text, or the arguments with spaces between. A long one is cut.
        command: String,
        started_at: SystemTime,
        is_background: bool,
        has_terminal: bool,
        /// Absent while it runs.
        outcome: Option<Outcome>,
    }

    /// Oldest first: those that are running, and the latest background ones that have ended.
    record CommandList { commands: Vec<CommandInfo> }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

impl Default for TerminalSize {
    fn default() -> Self {
        Self { rows: 24, columns: 80 }
    }
}

impl Command {
    pub fn shell(text: impl Into<String>) -> Self {
        Self { shell: Some(text.into()), ..Self::default() }
    }

    pub fn argv(arguments: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { argv: arguments.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// What it runs, for a person to read.
    pub fn text(&self) -> String {
        self.shell.clone().unwrap_or_else(|| self.argv.join(" "))
    }
}
