//! The binary, the interpreter and the daemons that are measured.

use std::env;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use emberd_testkit::{Daemon, Mode, Rig};

pub struct Setup {
    binary: PathBuf,
    /// `BENCH_PYTHON`, or Debian's, which is also the one in the image built without a registry.
    pub python: PathBuf,
    /// The same interpreter, in an environment with the baselines' packages.
    pub python_with_packages: PathBuf,
}

pub(crate) fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the crate is in the repository")
}

fn run(command: &mut Command) -> Result<()> {
    let status = command.current_dir(repository()).status();
    ensure!(
        status.with_context(|| format!("cannot run {command:?}"))?.success(),
        "{command:?} failed"
    );
    Ok(())
}

impl Setup {
    /// Builds the release binary, unless `BENCH_EMBERD` names one, and installs the baselines.
    pub fn new() -> Result<Self> {
        let path = |variable| env::var_os(variable).map(PathBuf::from);
        let target = repository().join(path("CARGO_TARGET_DIR").unwrap_or("target".into()));
        if path("BENCH_EMBERD").is_none() {
            run(Command::new("cargo").args(["build", "--release", "--package", "emberd"]))?;
        }
        let python = path("BENCH_PYTHON").unwrap_or("/usr/bin/python3".into());
        let packages = target.join("bench-venv");
        let python_with_packages = packages.join("bin/python");
        if !packages.join("complete").exists() {
            run(Command::new(&python).args(["-m", "venv"]).arg(&packages))?;
            let pip = || {
                let mut pip = Command::new(&python_with_packages);
                pip.args(["-m", "pip", "--quiet"]);
                pip
            };
            run(pip().args(["install", "-r", "benches/requirements.txt"]))?;
            // Its `.pth` file would slow every start of the baseline.
            run(pip().args(["uninstall", "--yes", "setuptools"]))?;
            std::fs::write(packages.join("complete"), "")?;
        }
        let binary = path("BENCH_EMBERD").unwrap_or(target.join("release/emberd"));
        Ok(Self { binary, python, python_with_packages })
    }

    /// A daemon with the default settings but for `settings`, and its HTTP address.
    pub fn serve(&self, mode: Mode, settings: &[(&str, &str)]) -> Result<(Daemon, SocketAddr)> {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let home = Rig::new(&self.binary, mode)
            .home()
            .unset("EMBERD_POOL_SIZE")
            .unset("EMBERD_MAX_SANDBOXES")
            .set("EMBERD_PYTHON", &self.python)
            .set("EMBERD_PORT", address.port().to_string());
        let home = settings.iter().fold(home, |home, (name, value)| home.set(name, value));
        Ok((home.serve(), address))
    }
}
