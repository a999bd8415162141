//! Settings: what they are, and where they come from.
//!
//! `layers` gathers the text that flags, variables and files offer. `table` has a row for each
//! setting, which `reader` fills from the first layer that names it, with a parser from `kinds`.
//! `checks` then looks at the settings together.

mod checks;
mod entry;
mod files;
mod grants;
mod kinds;
mod layers;
mod machine;
mod packages;
mod policy;
mod reader;
mod replicas;
mod secrets;
mod settings;
mod table;
#[cfg(test)]
mod tests;
mod watch;

use std::path::PathBuf;

use emberd_proto::api::Failure;

pub use entry::{Entry, Origin, Scope};
pub use grants::{Folder, Grants, real};
pub use kinds::{parse_size, whole_number};
use machine::Machine;
pub use machine::cgroup_memory_limit;
pub use packages::{Index, Packages, SourceBuilds, earlier_packages};
pub use policy::{Policy, Severity};
use reader::Reader;
pub use replicas::ReplicaSettings;
pub use secrets::SecretGrant;
pub use settings::*;
pub use watch::{AlertSettings, AuditCode, AuditMode, AuditSettings, TraceSettings};

/// What the command line adds to the environment and the usual files.
#[derive(Debug, Clone, Default)]
pub struct Sources {
    /// Read in place of the user's and the system's `emberd.toml`.
    pub config_file: Option<PathBuf>,
    /// Read in place of `./.env`. Turns the aliases on.
    pub env_file: Option<PathBuf>,
    /// Whether this is `emberd serve`, which reads `./.env` and the aliases.
    pub serve: bool,
    /// Whether this is a daemon that one client starts for all. It leaves the settings that
    /// travel with a request at their defaults.
    pub for_any_client: bool,
    /// The key of a daemon that is given none, unless it has replicas: each would have another.
    pub fallback_key: Option<Secret>,
    /// Values from flags, each under its TOML key.
    pub flags: Vec<(&'static str, String)>,
}

impl Sources {
    /// The usual ones, and those of `flags` that were given.
    pub fn with_flags(flags: impl IntoIterator<Item = (&'static str, Option<String>)>) -> Self {
        let flags = flags.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        Self { flags, ..Self::default() }
    }
}

/// The effective settings, and an account of each.
#[derive(Debug, Clone)]
pub struct Loaded {
    pub settings: Settings,
    pub entries: Vec<Entry>,
}

/// Reads and checks the settings of this process.
pub fn load(sources: &Sources) -> Result<Loaded, Failure> {
    load_on(&Machine::current(), sources)
}

fn load_on(machine: &Machine, sources: &Sources) -> Result<Loaded, Failure> {
    let layers = layers::gather(machine, sources)?;
    let places = layers::places(machine, sources, &layers);
    let mut reader = Reader::new(machine, layers, sources.for_any_client);
    let mut settings = table::read(&mut reader, machine)?;
    grants::add_common(&mut reader, &mut settings)?;
    grants::protect(&settings, &places)?;
    if settings.all_keys().next().is_none() && settings.replicas.is_none() {
        settings.api_key.clone_from(&sources.fallback_key);
    }
    let loaded = Loaded { settings, entries: reader.finish()? };
    checks::check(&loaded, sources.serve)?;
    Ok(loaded)
}

impl Loaded {
    /// The entry with this dotted TOML key.
    pub fn entry(&self, key: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.key == key)
    }
}
