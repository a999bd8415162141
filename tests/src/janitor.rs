//! Cleans up after a [`Home`](crate::Home), even if the test process is killed.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

/// Waits for the end of its input, whose last line is the daemon's process id or empty.
const SCRIPT: &str = r#"
emberd=$1 folder=$2 has_engine=$3
while read -r line; do daemon=$line; done
timeout 60 "$emberd" stop || { [ -n "$daemon" ] && kill "$daemon" && sleep 2; }
if $has_engine; then
    docker ps -aq --filter "label=emberd.socket=$EMBERD_SOCKET" | xargs -r docker rm -f
    docker volume ls -q --filter "label=emberd.socket=$EMBERD_SOCKET" | xargs -r docker volume rm
fi
chmod -R u+rwX "$folder"
rm -rf "$folder"
"#;

/// A process that holds a pipe from this one, which the kernel closes however this one ends.
#[derive(Debug)]
pub(crate) struct Janitor(Child);

impl Janitor {
    /// `shell` is `sh`, with the environment in which `emberd stop` finds the daemon.
    pub(crate) fn hire(mut shell: Command, binary: &Path, folder: &Path, has_engine: bool) -> Self {
        shell.args(["-c", SCRIPT, "janitor"]).args([binary, folder]).arg(has_engine.to_string());
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // A group of its own keeps Ctrl-C from reaching it.
        Self(shell.process_group(0).spawn().expect("sh starts"))
    }

    /// Names the daemon, in case it has to be stopped before it listens.
    pub(crate) fn watch(&self, daemon: Option<u32>) {
        let mut pipe = self.0.stdin.as_ref().expect("the pipe is open");
        let line = daemon.map(|pid| pid.to_string()).unwrap_or_default();
        writeln!(pipe, "{line}").expect("the janitor listens");
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        let _ = self.0.wait();
    }
}
