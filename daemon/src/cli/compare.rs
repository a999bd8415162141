//! Whether a running daemon is the one that a client's settings ask for.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;
use std::{env, fmt};

use emberd_proto::api::DaemonStatus;

use crate::config::{Entry, Loaded, Origin, Scope};

const ENGINE_VARIABLE: &str = "DOCKER_HOST";

/// Tells this executable from any other. Copies of one, as in two virtual environments, are alike.
pub(super) fn build() -> String {
    let identify = |mut file: File| -> io::Result<String> {
        let (metadata, mut page) = (file.metadata()?, [0; 4096]);
        file.read_exact(&mut page)?;
        let by_time = || format!("{:x}-{:x}", metadata.mtime(), metadata.mtime_nsec());
        Ok(format!("{:x}-{}", metadata.size(), build_id(&page).map_or_else(by_time, hex::encode)))
    };
    crate::platform::open_own_program().and_then(identify).unwrap_or_default()
}

/// The linker's hash of the program, from the ELF note in its first page.
fn build_id(page: &[u8]) -> Option<&[u8]> {
    // The name's length and the hash's, then the type `NT_GNU_BUILD_ID` and the name.
    let is_note =
        |it: &[u8]| it.starts_with(b"\x04\0\0\0") && it.ends_with(b"\0\0\0\x03\0\0\0GNU\0");
    let start = page.windows(16).position(is_note)?;
    page.get(start + 16..)?.get(..page[start + 4].into())
}

/// What a daemon with these settings reports.
pub(super) fn published(loaded: &Loaded) -> Vec<(String, String)> {
    let shared = entries(loaded).filter(|entry| entry.scope != Scope::Local);
    shared.map(|entry| (entry.key, entry.value)).collect()
}

/// The settings, and the variable that picks the engine as surely as they do.
fn entries(loaded: &Loaded) -> impl Iterator<Item = Entry> {
    let value = env::var(ENGINE_VARIABLE).unwrap_or_default();
    let origin =
        if value.is_empty() { Origin::Default } else { Origin::Variable(ENGINE_VARIABLE.into()) };
    let engine = Entry { key: "engine".into(), value, origin, scope: Scope::Daemon };
    let resolve = |mut entry: Entry| {
        if entry.key == "python" {
            entry.value = real_path(&entry.value);
        }
        entry
    };
    loaded.entries.iter().cloned().map(resolve).chain([engine])
}

/// Virtual environments that were made from one Python give the same sandboxes.
fn real_path(python: &str) -> String {
    let real = python.starts_with('/').then(|| fs::canonicalize(python).ok()).flatten();
    real.map_or_else(|| python.into(), |path| path.to_string_lossy().into_owned())
}

/// Whether the client chose this value. The system's file is the operator's, who may have
/// overridden it for `emberd serve`.
pub(super) fn is_chosen(entry: &Entry, daemon: &DaemonStatus) -> bool {
    match &entry.origin {
        Origin::Default => false,
        Origin::File(path) => daemon.auto_started || !path.starts_with("/etc/emberd"),
        _ => true,
    }
}

/// The settings that travel with a request, where the client chose them.
#[derive(Debug, Clone)]
pub(super) struct Choices {
    pub(super) profile: Option<String>,
    pub(super) timeout: Option<Duration>,
    pub(super) memory_bytes: Option<u64>,
}

impl Choices {
    /// `usual_profile` is the one that the daemon takes where none is chosen.
    pub(super) fn new(loaded: &Loaded, daemon: &DaemonStatus, usual_profile: &str) -> Self {
        let chosen = |key: &str| loaded.entry(key).filter(|entry| is_chosen(entry, daemon));
        let profile = chosen("profile").and(loaded.settings.profile.clone());
        let name = profile.as_deref().unwrap_or(usual_profile);
        // Within the files, a profile's own limit is the more particular.
        let applies = |key| {
            chosen(key).is_some_and(|entry| {
                !matches!(entry.origin, Origin::File(_))
                    || loaded.entry(&format!("profiles.{name}.{key}")).is_none()
            })
        };
        Self {
            timeout: applies("timeout").then_some(loaded.settings.limits.timeout),
            memory_bytes: applies("memory").then_some(loaded.settings.limits.memory_bytes),
            profile,
        }
    }
}

/// A reason not to use a daemon.
#[derive(Debug)]
pub(super) enum Difference {
    Build,
    Setting { ours: Entry, theirs: String },
}

impl Difference {
    /// Whether a daemon that cannot be replaced may be used all the same: nobody asked for this.
    pub(super) fn is_tolerable(&self) -> bool {
        match self {
            Self::Build => true,
            Self::Setting { ours, .. } => ours.key == "python" && ours.origin == Origin::Default,
        }
    }
}

/// A daemon that a client started must be the one that this client would start. One that an
/// operator started need only agree with what the client chose. A tolerable difference is given
/// only where there is no other.
pub(super) fn difference(loaded: &Loaded, daemon: &DaemonStatus) -> Option<Difference> {
    let is_other_build = daemon.auto_started && daemon.build != build();
    let mut tolerable = is_other_build.then_some(Difference::Build);
    let mut theirs: BTreeMap<&str, &str> =
        daemon.settings.iter().map(|(key, value)| (key.as_str(), value.as_str())).collect();
    for ours in entries(loaded) {
        let theirs = match theirs.remove(ours.key.as_str()) {
            // An older release knows fewer settings, and reports Python's path as it found it.
            None if is_other_build && ours.origin == Origin::Default => continue,
            Some(python) if ours.key == "python" => real_path(python),
            value => value.unwrap_or_default().into(),
        };
        if ours.value != theirs && matters(&ours, daemon) {
            let difference = Difference::Setting { ours, theirs };
            if !difference.is_tolerable() {
                return Some(difference);
            }
            tolerable.get_or_insert(difference);
        }
    }
    let Some((key, value)) = theirs.pop_first().filter(|_| daemon.auto_started) else {
        return tolerable;
    };
    let (key, origin) = (key.into(), Origin::Default);
    let ours = Entry { key, value: String::new(), origin, scope: Scope::Daemon };
    Some(Difference::Setting { ours, theirs: value.into() })
}

fn matters(ours: &Entry, daemon: &DaemonStatus) -> bool {
    let is_chosen = is_chosen(ours, daemon);
    match ours.key.as_str() {
        _ if ours.scope != Scope::Daemon => false,
        // The daemon's `auto` came to what the client asks for.
        "runtime" if ours.value == daemon.runtime => false,
        "reuse" if ours.value == daemon.reuse => false,
        // These defaults follow each process's PATH and cgroup, and are nobody's wish.
        "python" if daemon.runtime != "embedded" => is_chosen,
        "max_sandboxes" | "cores" => is_chosen,
        _ => is_chosen || daemon.auto_started,
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Setting { ours: Entry { key, value, origin, .. }, theirs } = self else {
            return formatter.write_str("the running daemon is another build of emberd");
        };
        let [ours, theirs] =
            [value, theirs].map(|text| if text.is_empty() { "unset" } else { text });
        write!(formatter, "`{key}` is {ours} here ({origin}), but {theirs} in the running daemon")
    }
}
