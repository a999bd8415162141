//! The binary in one mode, and the daemon that tests share in that mode.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, thread};

use parking_lot::Mutex;

use crate::{Daemon, Home, IntoScript, Mode, Ran, Running, engine};

/// A value in the environment of every daemon, which no sandbox may find.
pub const CANARY: &str = "canary-in-the-daemons-environment";

/// The binary under test, in one [`Mode`].
#[derive(Debug)]
pub struct Rig {
    binary: PathBuf,
    pub mode: Mode,
}

/// Says loudly that the calling test cannot run on this machine. In CI, panics.
pub fn skip(why: &str) {
    assert!(env::var_os("CI").is_none(), "{why}, and CI may skip nothing");
    let test = thread::current();
    // libtest captures `eprintln!`, but not a write to the stream itself.
    let _ = writeln!(io::stderr(), "SKIPPED, {why}: {}", test.name().unwrap_or("?"));
}

impl Rig {
    pub fn new(binary: impl Into<PathBuf>, mode: Mode) -> Self {
        Self { binary: binary.into(), mode }
    }

    pub fn binary(&self) -> &Path {
        &self.binary
    }

    /// Whether this machine can run the mode. Where it cannot, says so loudly; in CI, panics.
    pub fn is_available(&self) -> bool {
        let lack = if self.mode.has_engine() && !engine::answers() {
            "no Docker engine"
        } else if self.mode.shares() && !nix::unistd::Uid::effective().is_root() {
            "shared containers are tested as root"
        } else {
            return true;
        };
        skip(lack);
        false
    }

    /// Fresh folders and settings for this mode, with no daemon yet.
    pub fn home(&self) -> Home {
        if self.mode.has_engine() {
            engine::ensure_image(&self.binary);
        }
        Home::new(&self.binary, self.mode)
    }

    /// The daemon that lives until this process ends. Its profiles are in `shared.toml`.
    pub fn shared(&self) -> &'static Daemon {
        self.slot().get_or_init(|| {
            // One test's endless loop must not keep another's run waiting.
            let home = self.home().set("EMBERD_CORES", "8");
            // With one shared container, whatever runs at once is a neighbour.
            let home = home.set("EMBERD_POOL_SIZE", if self.mode.shares() { "1" } else { "2" });
            let home = home.set("EMBERD_MAX_SANDBOXES", "64");
            let daemon = home.config(include_str!("shared.toml")).serve();
            // A first build may outlast any test's patience. The tests that need it report a failure.
            let _ = daemon.command().args(["run", "--profile", "data", "-c", ""]).output();
            daemon
        })
    }

    /// [`Daemon::run`] on the shared daemon.
    #[track_caller]
    pub fn run(&self, script: impl IntoScript) -> Ran {
        self.shared().run(script)
    }

    /// [`Daemon::start`] on the shared daemon.
    pub fn start(&self, script: impl IntoScript) -> Running {
        self.shared().start(script)
    }

    fn slot(&self) -> &'static OnceLock<Daemon> {
        static SLOTS: Mutex<BTreeMap<Mode, &OnceLock<Daemon>>> = Mutex::new(BTreeMap::new());
        SLOTS.lock().entry(self.mode).or_insert_with(|| Box::leak(Box::default()))
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if thread::panicking()
            && let Some(daemon) = self.slot().get()
        {
            daemon.show_log();
        }
    }
}
