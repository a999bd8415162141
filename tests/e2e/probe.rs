//! Small Python programs that look at their sandbox.

use emberd_proto::Script;
use emberd_testkit::{Daemon, Running, host};

/// `code`, with the helpers of `probe.py` in scope.
pub(crate) fn probe(code: &str) -> Script {
    Script::new(format!("{}\n{code}", include_str!("probe.py")))
}

/// `text` as `in_memory` takes it.
pub(crate) fn backwards(text: &str) -> String {
    text.chars().rev().collect()
}

/// A sandbox that waits, and its runner's process id on the host.
pub(crate) struct Bystander {
    running: Running,
    pub(crate) pid: u32,
}

impl Bystander {
    pub(crate) fn start(daemon: &Daemon) -> Self {
        let name = host::unique_name();
        let code = format!("take_name({name:?}); print('here', flush=True); print(input())");
        let mut running = daemon.start(probe(&code).timeout(2 * emberd_testkit::PATIENCE));
        assert_eq!(running.read_line(), "here");
        let pids = host::processes_named(&name);
        assert_eq!(pids.len(), 1, "the host sees the runner");
        Self { running, pid: pids[0] }
    }

    /// Lets it end, and asserts that nothing has harmed it.
    #[track_caller]
    pub(crate) fn assert_unharmed(mut self) {
        self.running.write_line("still here");
        assert_eq!(self.running.finish().ok(), "still here\n");
    }
}
