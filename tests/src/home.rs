//! The folders and environment of one daemon and its clients.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use nix::unistd::Uid;

use crate::janitor::Janitor;
use crate::{CANARY, Daemon, Exited, Mode, engine, host};

/// The user and group that root becomes for [`Mode::Unprivileged`].
const NOBODY: u32 = 65_534;

/// The variables that say where programs, the engine and the package index are.
const INHERITED: [&str; 9] = [
    "PATH",
    "DOCKER_HOST",
    "EMBERD_REMOTE_ENGINE",
    "UV_DEFAULT_INDEX",
    "PIP_INDEX_URL",
    "SSL_CERT_FILE",
    "HTTPS_PROXY",
    "https_proxy",
    "NO_PROXY",
];

/// A temporary folder with its own socket, state and settings. Nothing of the user's reaches it.
///
/// When it is dropped, or the process ends, any daemon on its socket stops and the folder goes.
#[derive(Debug)]
pub struct Home {
    pub(crate) janitor: Janitor,
    launcher: Launcher,
    binary: PathBuf,
    pub mode: Mode,
}

/// Starts programs as the home's user, in its folder and with its environment.
#[derive(Debug)]
struct Launcher {
    folder: PathBuf,
    user: Option<u32>,
    env: BTreeMap<String, OsString>,
}

impl Launcher {
    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(&self.env).current_dir(&self.folder);
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        command
    }
}

impl Home {
    pub(crate) fn new(binary: &Path, mode: Mode) -> Self {
        let folder = tempfile::Builder::new().prefix("emberd-test-").tempdir();
        let folder = folder.expect("a temporary folder").keep();
        fs::set_permissions(&folder, PermissionsExt::from_mode(0o755)).expect("our own folder");
        let user = (mode == Mode::Unprivileged && Uid::effective().is_root()).then_some(NOBODY);
        let binary =
            user.map_or_else(|| binary.to_owned(), |user| hand_over(binary, &folder, user));
        let launcher = Launcher { env: environment(&folder, &binary, mode, user), folder, user };
        let shell = launcher.command("/bin/sh");
        let janitor = Janitor::hire(shell, &binary, &launcher.folder, mode.has_engine());
        Self { janitor, launcher, binary, mode }
    }

    /// Sets a variable for the daemon and its clients.
    #[must_use]
    pub fn set(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.launcher.env.insert(name.to_owned(), value.as_ref().to_owned());
        self
    }

    #[must_use]
    pub fn unset(mut self, name: &str) -> Self {
        self.launcher.env.remove(name);
        self
    }

    /// Makes `toml` the configuration file.
    #[must_use]
    pub fn config(self, toml: &str) -> Self {
        let path = self.write("test.toml", toml);
        self.set("EMBERD_CONFIG", path)
    }

    /// Writes a file under [`Self::folder`], and returns its path.
    pub fn write(&self, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder().join(name);
        fs::create_dir_all(path.parent().expect("a file has a folder")).expect("our own folder");
        fs::write(&path, contents).expect("our own folder");
        path
    }

    /// The working directory and `HOME` of every command.
    pub fn folder(&self) -> &Path {
        &self.launcher.folder
    }

    pub fn binary(&self) -> &Path {
        &self.binary
    }

    pub fn socket(&self) -> &Path {
        self.path_in("EMBERD_SOCKET")
    }

    pub fn state_dir(&self) -> &Path {
        self.path_in("EMBERD_STATE_DIR")
    }

    /// Shared by all homes of one user, unless it has been set.
    pub fn package_store(&self) -> &Path {
        self.path_in("EMBERD_PACKAGES_STORE")
    }

    /// The embedded runtime's interpreter.
    pub fn python(&self) -> &Path {
        self.path_in("EMBERD_PYTHON")
    }

    /// `emberd`, ready for its arguments.
    pub fn command(&self) -> Command {
        self.program(&self.binary)
    }

    /// Another program, with the same user, folder and environment.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        self.launcher.command(program)
    }

    /// Runs `emberd` to its end, with an empty stdin.
    pub fn cli(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Exited {
        Exited::of(self.command().args(args), b"")
    }

    /// Starts `emberd serve`, and waits until it answers.
    #[track_caller]
    pub fn serve(self) -> Daemon {
        match self.try_serve() {
            Ok(daemon) => daemon,
            Err(exited) => panic!("the daemon did not start: {exited}"),
        }
    }

    /// As [`Self::serve`], for a daemon that may refuse to start.
    pub fn try_serve(self) -> Result<Daemon, Exited> {
        let command = self.command();
        Daemon::launch(self, command)
    }

    /// As [`Self::try_serve`], through a `wrapper` that execs its further arguments.
    pub fn try_serve_under(self, wrapper: &[&str]) -> Result<Daemon, Exited> {
        let mut command = self.program(wrapper[0]);
        command.args(&wrapper[1..]).arg(&self.binary);
        Daemon::launch(self, command)
    }

    /// The engine's containers that belong to this socket, in any state.
    pub fn containers(&self) -> Vec<engine::Container> {
        engine::containers(self.socket())
    }

    fn path_in(&self, variable: &str) -> &Path {
        Path::new(&self.launcher.env[variable])
    }
}

/// Gives `folder` to `user`, with a copy of `binary` that it can reach.
fn hand_over(binary: &Path, folder: &Path, user: u32) -> PathBuf {
    let copy = folder.join("emberd");
    // Were this process to write it, another thread's fork could hold it open: "text file busy".
    Exited::of(Command::new("install").args([binary, &copy]), b"").ok();
    chown(folder, Some(user), Some(user)).expect("root may give a folder away");
    copy
}

/// The store that daemons share from run to run, so that `data` is built once for each Python.
fn shared_store(binary: &Path, user: Option<u32>) -> PathBuf {
    match user {
        // Another user may be unable to reach the build folder.
        Some(user) => env::temp_dir().join(format!("emberd-test-store-{user}")),
        None => binary.ancestors().nth(2).expect("it is in target/PROFILE").join("test-store"),
    }
}

fn environment(
    folder: &Path,
    binary: &Path,
    mode: Mode,
    user: Option<u32>,
) -> BTreeMap<String, OsString> {
    // Root's own interpreter may lie where no other user can read it.
    let python = if user.is_some() { Path::new("/usr/bin/python3") } else { host::python() };
    let could_have_cgroups = mode == Mode::Unprivileged && user.is_none();
    let ours: [(&str, OsString); _] = [
        ("HOME", folder.into()),
        ("XDG_CONFIG_HOME", folder.join("config").into()),
        ("TEST_CANARY", CANARY.into()),
        ("EMBERD_SOCKET", folder.join("emberd.sock").into()),
        ("EMBERD_STATE_DIR", folder.join("state").into()),
        ("EMBERD_PACKAGES_STORE", shared_store(binary, user).into()),
        ("EMBERD_PORT", "0".into()),
        ("EMBERD_RUNTIME", mode.runtime().into()),
        ("EMBERD_REUSE", mode.reuse().into()),
        ("EMBERD_IMAGE", engine::IMAGE.into()),
        ("EMBERD_PYTHON", python.into()),
        ("EMBERD_CGROUPS", if could_have_cgroups { "off" } else { "auto" }.into()),
        ("EMBERD_POOL_SIZE", "1".into()),
        ("EMBERD_MAX_SANDBOXES", "8".into()),
    ];
    let inherited = INHERITED.map(|name| Some((name, env::var_os(name)?)));
    // For `scripts/coverage`. Processes add their counts to a few files, which users cannot share.
    let counts = env::var_os("TEST_COVERAGE").map(|folder| {
        let files = format!("{}-%8m.profraw", user.unwrap_or_default());
        ("LLVM_PROFILE_FILE", Path::new(&folder).join(files).into())
    });
    let all = ours.into_iter().chain(inherited.into_iter().flatten()).chain(counts);
    all.map(|(name, value)| (name.to_owned(), value)).collect()
}
