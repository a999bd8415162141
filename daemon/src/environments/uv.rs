//! uv on the host, where it resolves and unpacks wheels and never builds anything.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::build_sandbox::printable;
use super::{Progress, host, tree};
use crate::config::{Index, Packages};
use crate::types::Requirements;

/// How much of uv's explanation is kept.
const KEPT_ERRORS: usize = 16 << 10;
const MEASURING_INTERVAL: Duration = Duration::from_secs(2);

/// uv, set up for one build.
pub(super) struct Uv<'a> {
    /// For a sandbox.
    pub(super) program: &'a Path,
    pub(super) on_host: PathBuf,
    pub(super) settings: &'a Packages,
    pub(super) progress: &'a Progress,
    pub(super) python: PathBuf,
    /// Holds nothing of the host's, and is where uv runs.
    pub(super) folder: &'a Path,
    pub(super) cache: &'a Path,
    /// Wheels that were built for this environment alone.
    pub(super) wheels: PathBuf,
}

/// Whether resolving failed only because this uv may not build.
pub(super) fn lacks_wheels(error: &anyhow::Error) -> bool {
    error.to_string().contains("--no-build")
}

impl Uv<'_> {
    /// Versions and hashes for `wanted`, as close to the `preferred` lock as they can be.
    pub(super) async fn resolve(
        &self,
        wanted: &Requirements,
        preferred: &str,
    ) -> Result<Requirements> {
        fs::write(self.folder.join("wanted.in"), wanted.brief().join("\n"))?;
        fs::write(self.folder.join("constraints.txt"), wanted.constraints_file())?;
        fs::write(self.folder.join("lock.txt"), preferred)?;
        let mut uv = self.command("compile");
        // uv warns of an empty file.
        if wanted.constraints().next().is_some() {
            uv.args(["--constraints", "constraints.txt"]);
        }
        uv.args(["wanted.in", "--output-file", "lock.txt", "--generate-hashes", "--refresh"]);
        self.finish(uv.args(["--no-header", "--no-annotate"])).await?;
        let lock = Requirements::parse([fs::read_to_string(self.folder.join("lock.txt"))?])?;
        // uv does not look at the hashes in its input.
        let narrow = |locked: &crate::types::Requirement| {
            let mut locked = locked.clone();
            let all = wanted.iter().chain(wanted.constraints());
            for asked in all.filter(|it| it.name == locked.name && !it.hashes.is_empty()) {
                locked.hashes.retain(|hash| asked.hashes.contains(hash));
            }
            ensure!(
                !locked.hashes.is_empty(),
                "no file of {} has the given hashes",
                locked.brief()
            );
            Ok(locked)
        };
        lock.iter().map(narrow).collect()
    }

    /// Installs exactly `lock` in `tree`.
    pub(super) async fn install(&self, lock: &Requirements, tree: &Path) -> Result<()> {
        fs::write(self.folder.join("lock.txt"), lock.to_string())?;
        let mut uv = self.command("install");
        uv.args(["--requirements", "lock.txt", "--require-hashes", "--no-deps"]);
        // Through a link, one wheel that overwrites another's file could change the shared cache.
        uv.args(["--link-mode", "copy", "--prefix"]).arg(tree);
        self.finish(&mut uv).await
    }

    async fn finish(&self, uv: &mut Command) -> Result<()> {
        tokio::select! {
            ended = self.follow(uv) => ended,
            () = self.overgrown() => bail!("its downloads are over `packages.store_size`"),
        }
    }

    /// Completes if what uv has unpacked outgrows the whole store, as a zip bomb would.
    async fn overgrown(&self) {
        loop {
            sleep(MEASURING_INTERVAL).await;
            let cache = self.cache.to_owned();
            let size = spawn_blocking(move || tree::size(&cache)).await;
            if size.is_ok_and(|size| size > self.settings.store_bytes) {
                return;
            }
        }
    }

    fn command(&self, verb: &str) -> Command {
        let mut uv = host::command(&self.on_host, self.settings);
        uv.current_dir(self.folder).args(["pip", verb, "--no-build", "--no-config"]);
        uv.args(["--no-python-downloads", "--system-certs", "--color", "never"]);
        uv.arg("--python").arg(&self.python).arg("--cache-dir").arg(self.cache);
        uv.arg("--find-links").arg(&self.wheels).env("UV_NO_WRAP", "1");
        match &self.settings.index {
            // Other users can read a command line.
            Index::Url(url) => uv.env("UV_DEFAULT_INDEX", url.expose()),
            Index::Folder(folder) => uv.args(["--no-index", "--find-links"]).arg(folder),
        };
        uv
    }

    async fn follow(&self, uv: &mut Command) -> Result<()> {
        let child = uv.stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot run {}", self.on_host.display()))?;
        let mut lines = BufReader::new(child.stderr.take().expect("it is a pipe")).split(b'\n');
        let (mut explanation, mut has_downloaded) = (String::new(), false);
        while let Some(line) = lines.next_segment().await? {
            let line = printable(&line);
            if let Some(file) = line.strip_prefix("Downloading ") {
                has_downloaded = true;
                self.progress.say(format!("downloading {file}"));
            } else if line.starts_with("Prepared ") && has_downloaded {
                self.progress.say("unpacking");
            } else if explanation.len() < KEPT_ERRORS && !is_chatter(&line) {
                explanation.extend([&line, "\n"]);
            }
        }
        let status = child.wait().await?;
        ensure!(status.success() || !explanation.is_empty(), "uv ended with {status}");
        ensure!(status.success(), "{}", explanation.trim().trim_start_matches("error: "));
        Ok(())
    }
}

fn is_chatter(line: &str) -> bool {
    line.is_empty() || ["Using ", "Resolved ", "Downloaded "].iter().any(|it| line.starts_with(it))
}
