//! The pinned uv and ruff. Both are static programs, so they run on the host and in any image.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use emberd_proto::api::Failure;
use sha2::{Digest, Sha256};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use super::host;
use super::store::TOOLS;
use crate::config::{Index, Packages};
use crate::platform;

const FETCH: &str = include_str!("python/fetch_tool.py");

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tool {
    Uv,
    Ruff,
}

/// A release, and the SHA-256 of the program in its musllinux wheel for each processor.
struct Pin {
    name: &'static str,
    version: &'static str,
    x86_64: &'static str,
    aarch64: &'static str,
}

const UV: Pin = Pin {
    name: "uv",
    version: "0.13.15",
    x86_64: "be196a44ad79ce40a1a83441a55f1469c0d988de81ee4a723a1b5feecb78d711",
    aarch64: "a4c4f6c41e233c74432c56cb0cdf178c0702d723fc208d7164ee1df14fef63a7",
};

const RUFF: Pin = Pin {
    name: "ruff",
    version: "0.17.8",
    x86_64: "688999d40ef0c32544a73aee045aefa8e83014908c00bafbc9e0dd2ca161f5d2",
    aarch64: "2e7658822b34ce218b3c0f8127734a422b1ae401ddda8853b11174a952753e20",
};

impl Tool {
    pub(super) const ALL: [Self; 2] = [Self::Uv, Self::Ruff];

    fn pin(self) -> &'static Pin {
        match self {
            Self::Uv => &UV,
            Self::Ruff => &RUFF,
        }
    }

    /// Its name among the store's tools.
    pub(super) fn file_name(self) -> String {
        format!("{}-{}", self.pin().name, self.pin().version)
    }

    /// The program at `path`, if it is the pinned one.
    pub(super) fn read(self, path: &Path) -> Option<Vec<u8>> {
        fs::read(path).ok().filter(|program| self.pin().matches(program))
    }
}

impl Pin {
    fn matches(&self, program: &[u8]) -> bool {
        let expected = if cfg!(target_arch = "aarch64") { self.aarch64 } else { self.x86_64 };
        hex::encode(Sha256::digest(program)) == expected
    }
}

/// Finds or installs each tool, when it is first wanted.
#[derive(Debug)]
pub struct Tools {
    settings: Packages,
    uv: OnceCell<PathBuf>,
    ruff: OnceCell<PathBuf>,
}

impl Tools {
    pub fn new(settings: &Packages) -> Self {
        Self {
            uv: OnceCell::new_with(settings.uv.clone()),
            ruff: OnceCell::new_with(settings.ruff.clone()),
            settings: settings.clone(),
        }
    }

    /// The program's path on the host. It can be mounted into a container.
    pub async fn get(&self, tool: Tool) -> Result<&Path, Failure> {
        let found = match tool {
            Tool::Uv => &self.uv,
            Tool::Ruff => &self.ruff,
        };
        let Pin { name, version, .. } = tool.pin();
        let path = found.get_or_try_init(|| self.install(tool)).await.map_err(|error| {
            let hint = format!("set `packages.{name}` to a static build of {name}");
            Failure::unavailable(error.context(format!("cannot install {name} {version}")))
                .with_hint(hint)
        })?;
        Ok(path)
    }

    /// The uv that runs on the host. The pinned one is Linux's, so another system needs its own build of
    /// that release: it is given the answers that the pinned one got from a sandbox's Python.
    pub(super) async fn uv_on_host(&self) -> Result<PathBuf, Failure> {
        if platform::IS_LINUX {
            return self.get(Tool::Uv).await.map(Into::into);
        }
        let said = host::command("uv", &self.settings).arg("--version").output().await;
        let said = said.map(|it| it.stdout).unwrap_or_default();
        if String::from_utf8_lossy(&said).split_whitespace().nth(1) == Some(UV.version) {
            return Ok("uv".into());
        }
        Err(Failure::unavailable(format!("packages need uv {} on the daemon's PATH", UV.version))
            .with_hint(format!("run `pip install uv=={}`", UV.version)))
    }

    async fn install(&self, tool: Tool) -> Result<PathBuf> {
        let (pin, path) = (tool.pin(), self.settings.store.join(TOOLS).join(tool.file_name()));
        let installed = path.clone();
        if spawn_blocking(move || tool.read(&installed)).await?.is_some() {
            return Ok(path);
        }
        let on_path = spawn_blocking(move || tool.read(&which::which(pin.name).ok()?)).await?;
        let program = match on_path {
            Some(program) => program,
            None => self.fetch(pin).await?,
        };
        spawn_blocking(move || {
            ensure!(pin.matches(&program), "the index's copy does not have the pinned hash");
            place(&program, &path).with_context(|| format!("cannot write {}", path.display()))?;
            Ok(path)
        })
        .await?
    }

    async fn fetch(&self, pin: &Pin) -> Result<Vec<u8>> {
        tracing::info!(tool = pin.name, version = pin.version, "fetching a tool");
        let mut python = host::command("python3", &self.settings);
        python.args(["-I", "-c", FETCH, pin.name, pin.version, std::env::consts::ARCH]);
        // Other users can read a command line.
        match &self.settings.index {
            Index::Url(url) => python.env("INDEX", url.expose()),
            Index::Folder(folder) => python.env("INDEX", folder),
        };
        let output = python.output().await.context("cannot run python3 to fetch it")?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(output.stdout)
    }
}

pub(super) fn place(program: &[u8], path: &Path) -> Result<()> {
    let folder = path.parent().context("it has no folder")?;
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(program)?;
    file.as_file().set_permissions(Permissions::from_mode(0o555))?;
    Ok(file.into_temp_path().persist(path)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_server_image_has_the_pinned_releases() {
        let pins = format!("for tool in uv={} ruff={};", UV.version, RUFF.version);
        assert!(include_str!("../../../images/server/Dockerfile").contains(&pins));
    }
}
