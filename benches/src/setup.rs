//! The binary, the interpreter, the programs and the daemons that are measured.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::num::NonZero;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use emberd_testkit::{Daemon, Mode, Rig, eventually};

use crate::snippets::Snippet;
use crate::workload::read_programs;

pub struct Setup {
    binary: PathBuf,
    /// `BENCH_PYTHON`, or Debian's, which is also the one in the image built without a registry.
    pub python: PathBuf,
    packages: PathBuf,
    python_with_packages: PathBuf,
    /// Those of `BENCH_PROGRAMS`, if it is set.
    pub programs: Option<Vec<Snippet>>,
    /// Those of `BENCH_SETTINGS`.
    settings: Vec<(String, String)>,
}

pub(crate) fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the crate is in the repository")
}

pub(crate) fn sdk_source() -> PathBuf {
    repository().join("sdk/python/src")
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
    /// Reads the variables that the crate's comment lists, and builds the binary if none is named.
    pub fn new() -> Result<Self> {
        // Cargo starts a benchmark in its crate's folder.
        let path = |variable| env::var_os(variable).map(|it| repository().join(it));
        let programs = path("BENCH_PROGRAMS").map(|path| programs(&path)).transpose()?;
        let target = path("CARGO_TARGET_DIR").unwrap_or(repository().join("target"));
        if path("BENCH_EMBERD").is_none() {
            run(Command::new("cargo").args(["build", "--profile=dist", "--package=emberd"]))?;
        }
        let binary = path::absolute(path("BENCH_EMBERD").unwrap_or(target.join("dist/emberd")))?;
        ensure!(binary.is_file(), "there is no {}", binary.display());
        let python = env::var_os("BENCH_PYTHON").map_or("/usr/bin/python3".into(), PathBuf::from);
        let packages = target.join("bench-venv");
        let python_with_packages = packages.join("bin/python");
        Ok(Self { binary, python, packages, python_with_packages, programs, settings: settings()? })
    }

    /// The same interpreter, in an environment with the baselines' packages. Installs them once.
    pub(crate) fn python_with_packages(&self) -> Result<&Path> {
        let wanted = repository().join("benches/requirements.txt");
        let installed = self.packages.join("requirements.txt");
        if fs::read(&installed).ok() != Some(fs::read(&wanted)?) {
            run(Command::new(&self.python).args(["-m", "venv"]).arg(&self.packages))?;
            let pip = || {
                let mut pip = Command::new(&self.python_with_packages);
                pip.args(["-m", "pip", "--quiet"]);
                pip
            };
            run(pip().args(["install", "-r"]).arg(&wanted))?;
            // Its `.pth` file would slow every start of the baseline.
            run(pip().args(["uninstall", "--yes", "setuptools"]))?;
            fs::copy(wanted, installed)?;
        }
        Ok(&self.python_with_packages)
    }

    /// A daemon with the default settings but for `settings`, and its HTTP address.
    ///
    /// A mode that recycles leaves `reuse` to the daemon.
    pub fn serve(&self, mode: Mode, settings: &[(&str, &str)]) -> Result<(Daemon, SocketAddr)> {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let home = Rig::new(&self.binary, mode)
            .home()
            .unset("EMBERD_POOL_SIZE")
            .unset("EMBERD_MAX_SANDBOXES")
            .set("EMBERD_PYTHON", &self.python)
            .set("EMBERD_PORT", address.port().to_string());
        let home = if mode.reuse() == "recycle" { home.unset("EMBERD_REUSE") } else { home };
        let home = self.settings.iter().fold(home, |home, (name, value)| home.set(name, value));
        let home = settings.iter().fold(home, |home, (name, value)| home.set(name, value));
        Ok((home.serve(), address))
    }
}

/// Waits until no container is being started or cleaned.
pub fn await_rest(daemon: &Daemon) {
    let is_resting = || daemon.status().pools.iter().all(|it| it.starting + it.recycling == 0);
    eventually("the pools are at rest", is_resting);
}

fn programs(path: &Path) -> Result<Vec<Snippet>> {
    let step = env::var("BENCH_STEP").map_or(Ok(NonZero::<usize>::MIN), |it| it.parse());
    let step = step.context("BENCH_STEP is not a positive number")?;
    Ok(read_programs(path)?.into_iter().step_by(step.get()).collect())
}

fn settings() -> Result<Vec<(String, String)>> {
    let setting = |word: &str| {
        let (name, value) = word.split_once('=').context("BENCH_SETTINGS takes NAME=VALUE")?;
        Ok((name.into(), value.into()))
    };
    env::var("BENCH_SETTINGS").unwrap_or_default().split_whitespace().map(setting).collect()
}
