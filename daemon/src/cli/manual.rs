//! `emberd manual`

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;

use super::Cli;

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// Where to write them, such as /usr/local/share/man/man1
    folder: PathBuf,
}

pub(super) fn run(Args { folder }: &Args) -> Result<()> {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), folder))
        .with_context(|| format!("cannot write to {}", folder.display()))
}
