//! The Python that an environment is for. Only a sandbox knows it: the host's may be another
//! version with another C library, or there may be none.

use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;
use tokio::sync::OnceCell;

use super::workshop::Workshop;

/// Where a chore finds uv.
pub(super) const UV: &str = "/.emberd/uv";

/// Gives uv the answer that the sandbox's Python gave, whatever uv asks. So no package's code could
/// run through it.
const STAND_IN: &str = "#!/bin/sh\nIFS= read -r answer < \"$0.json\"\nprintf '%s\\n' \"$answer\"\n";

/// One profile's Python, each fact asked for once.
pub struct Target {
    pub(super) workshop: Workshop,
    identity: OnceCell<Identity>,
    answer_for_uv: OnceCell<Vec<u8>>,
}

#[derive(Debug, Deserialize)]
pub(super) struct Identity {
    /// Pythons that have the same one can share environments.
    pub(super) name: String,
    pub(super) version: String,
    pub(super) cache_tag: String,
    /// The folder of packages, within an environment.
    pub(super) site: PathBuf,
}

impl Target {
    pub(super) fn new(workshop: Workshop) -> Self {
        Self { workshop, identity: OnceCell::new(), answer_for_uv: OnceCell::new() }
    }

    pub(super) async fn identity(&self) -> Result<&Identity> {
        let ask = async || -> Result<Identity> {
            let answer = self.workshop.clone().run(include_str!("python/identify.py"), b"").await?;
            Ok(serde_json::from_reader(answer)?)
        };
        self.identity.get_or_try_init(ask).await.context("cannot identify the sandbox's Python")
    }

    /// Puts a program in `folder` that uv on the host takes for the sandbox's Python.
    pub(super) async fn stand_in(&self, uv: &Path, folder: &Path) -> Result<PathBuf> {
        let ask = async || -> Result<Vec<u8>> {
            let workshop = self.workshop.clone().showing(uv, UV);
            let mut answer = Vec::new();
            workshop
                .run(include_str!("python/interview.py"), b"")
                .await?
                .read_to_end(&mut answer)?;
            Ok(answer)
        };
        let answer = self.answer_for_uv.get_or_try_init(ask).await;
        std::fs::write(folder.join("python.json"), answer.context("uv cannot use its Python")?)?;
        let path = folder.join("python");
        let mut file =
            std::fs::File::options().write(true).create_new(true).mode(0o700).open(&path)?;
        file.write_all(STAND_IN.as_bytes())?;
        Ok(path)
    }
}
