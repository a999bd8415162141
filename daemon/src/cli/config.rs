//! `emberd config`

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::Result;

use super::stdio;
use crate::config::{self, Entry, Sources};

/// A value wider than this pushes its own origin to the right, and no other.
const VALUE_WIDTH: usize = 24;

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    files: Files,
    /// Read `.env` and the aliases too, as `emberd serve` does
    #[arg(long)]
    serve: bool,
}

/// The options that name files of settings.
#[derive(Debug, clap::Args)]
pub(super) struct Files {
    /// Read this file instead of emberd.toml
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Read this file instead of .env
    #[arg(long, value_name = "FILE")]
    env_file: Option<PathBuf>,
}

impl Files {
    pub(super) fn into_sources(self) -> Sources {
        Sources { config_file: self.config, env_file: self.env_file, ..Sources::default() }
    }
}

pub(super) fn run(args: Args) -> Result<()> {
    let mut entries =
        config::load(&Sources { serve: args.serve, ..args.files.into_sources() })?.entries;
    entries.sort_by(|one, other| one.key.cmp(&other.key));
    let key_width = entries.iter().map(|entry| entry.key.len()).max().unwrap_or(0);
    let mut text = String::new();
    for Entry { key, value, origin, .. } in &entries {
        let value = if value.is_empty() { "-" } else { value };
        writeln!(text, "{key:key_width$}  {value:VALUE_WIDTH$}  ({origin})")?;
    }
    Ok(stdio::print(text)?)
}
