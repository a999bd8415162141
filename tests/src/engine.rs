//! The Docker engine, seen through its own command line and so apart from the daemon's view.

use std::env;
use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::sync::{LazyLock, OnceLock};

use crate::Exited;

/// The image that `emberd image build` makes.
pub const IMAGE: &str = "emberd-sandbox:latest";

/// For `docker run`. Podman would otherwise ask for higher limits than root may set everywhere.
pub const MODEST_LIMITS: [&str; 2] = ["--ulimit=nofile=1024:4096", "--ulimit=nproc=4096"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Container {
    pub id: String,
    /// `running`, `paused`, `exited` and so on.
    pub state: String,
}

pub fn docker<'a>(args: impl IntoIterator<Item = &'a str>) -> Exited {
    Exited::of(Command::new("docker").args(args), b"")
}

/// Whether `DOCKER_HOST` is the Podman service that `scripts/with-podman` has started.
pub fn is_podman() -> bool {
    env::var_os("TEST_ENGINE").is_some_and(|engine| engine == "podman")
}

pub(crate) fn answers() -> bool {
    static ANSWERS: LazyLock<bool> = LazyLock::new(|| {
        Command::new("docker").arg("version").output().is_ok_and(|output| output.status.success())
    });
    *ANSWERS
}

pub(crate) fn containers(socket: &Path) -> Vec<Container> {
    let label = format!("label=emberd.socket={}", socket.display());
    let listing = docker(["ps", "--all", "--filter", &label, "--format", "{{.ID}} {{.State}}"]);
    let rows = listing.ok().lines().filter_map(|line| line.split_once(' '));
    rows.map(|(id, state)| Container { id: id.to_owned(), state: state.to_owned() }).collect()
}

/// Builds [`IMAGE`] if it is missing, once among all the test processes on this machine.
pub(crate) fn ensure_image(binary: &Path) {
    static BUILT: OnceLock<Result<(), Exited>> = OnceLock::new();
    let built = BUILT.get_or_init(|| {
        let name = format!("emberd-test-image-{}.lock", nix::unistd::Uid::effective());
        let lock = File::create(env::temp_dir().join(name)).expect("a lock file");
        lock.lock().expect("a lock");
        if docker(["image", "inspect", IMAGE]).status.success() {
            return Ok(());
        }
        // A build may outlast the usual patience.
        let build = Command::new(binary).args(["image", "build"]).output();
        let build = Exited::from(build.expect("the binary starts"));
        if build.status.success() { Ok(()) } else { Err(build) }
    });
    if let Err(build) = built {
        panic!("`emberd image build` failed: {build}");
    }
}
