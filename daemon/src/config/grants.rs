//! What a profile grants its sandboxes: folders of the host, hosts on the network, and secrets.

use std::fmt;
use std::path::{Component, Path, PathBuf};

use emberd_proto::api::Failure;
use emberd_proto::link::{Mount, paths};

use super::Scope::Daemon;
use super::kinds::{Input, Kind, kind};
use super::reader::{Reader, row};
use super::{SecretGrant, Settings};
use crate::types::{AllowList, Rule};

/// The places in a sandbox that are emberd's, the kernel's or the interpreter's.
const TAKEN: [&str; 11] = [
    "/.emberd", "/bin", "/dev", "/etc", "/lib", "/lib64", "/nix", "/proc", "/sbin", "/sys", "/usr",
];

const FOLDERS: Kind<Vec<Folder>> = kind(folders, |folders| join(folders));
const RULES: Kind<Vec<Rule>> = kind(|input| list(input, str::parse), |rules| join(rules));

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Grants {
    pub folders: Vec<Folder>,
    /// The secrets' hosts are among these.
    pub network: AllowList,
    pub secrets: Vec<SecretGrant>,
}

/// A folder of the host at `source`, which sandboxes see at `target`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Folder {
    pub source: PathBuf,
    pub target: PathBuf,
    pub writable: bool,
    /// Whether sandboxes have the rights of the folder's owner in it, and not those of a stranger.
    pub as_owner: bool,
}

/// Adds the top-level `folders` to every profile.
pub(super) fn add_common(from: &mut Reader, settings: &mut Settings) -> Result<(), Failure> {
    let common = from.get(row("folders", Daemon, FOLDERS), Vec::new())?;
    for (name, profile) in &mut settings.profiles {
        let folders = &mut profile.grants.folders;
        folders.extend(common.iter().map(|it| Folder { as_owner: true, ..it.clone() }));
        check_apart(folders)
            .map_err(|why| Failure::invalid(format!("in the profile {name}, {why}")))?;
    }
    Ok(())
}

pub(super) fn read(from: &mut Reader, profile: &str) -> Result<Grants, Failure> {
    let key = |field: &str| format!("profiles.{profile}.{field}");
    let folders = from.inherit(row(key("folders"), Daemon, FOLDERS), Vec::new())?;
    let mut rules = from.inherit(row(key("network"), Daemon, RULES), Vec::new())?;
    let secrets = super::secrets::read(from, profile)?;
    for host in secrets.iter().flat_map(|secret| &secret.hosts) {
        if !rules.contains(host) && !rules.contains(&host.for_tls()) {
            rules.push(host.for_tls());
        }
    }
    Ok(Grants { folders, network: AllowList::new(profile, rules), secrets })
}

pub(super) fn list<T>(
    input: &Input,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Vec<T>, String> {
    if !input.is_quoted && matches!(input.text, "true" | "false") {
        return Err("expected a list".into());
    }
    let items = input.text.split(',').map(str::trim).filter(|item| !item.is_empty());
    items.map(|item| parse(item).map_err(|why| format!("in {item:?}: {why}"))).collect()
}

pub(super) fn join(items: &[impl ToString]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

fn folders(input: &Input) -> Result<Vec<Folder>, String> {
    let folders = list(input, |text| folder(input, text))?;
    check_apart(&folders).map(|()| folders)
}

fn check_apart(folders: &[Folder]) -> Result<(), String> {
    for (index, one) in folders.iter().enumerate() {
        if let Some(other) = folders[..index].iter().find(|it| overlap(&it.target, &one.target)) {
            return Err(format!("{} and {} overlap", other.target.display(), one.target.display()));
        }
    }
    Ok(())
}

fn folder(input: &Input, text: &str) -> Result<Folder, String> {
    let (source, target, writable) = match text.split(':').collect::<Vec<_>>()[..] {
        [source, target] | [source, target, "ro"] if !source.is_empty() => (source, target, false),
        [source, target, "rw"] if !source.is_empty() => (source, target, true),
        _ => return Err("expected SOURCE:TARGET or SOURCE:TARGET:rw, without commas".into()),
    };
    let target: PathBuf = Path::new(target).components().collect();
    if !target.is_absolute() || target.components().any(|part| part == Component::ParentDir) {
        return Err("the target must be an absolute path without `..`".into());
    }
    let mut taken = TAKEN.into_iter().chain(paths::SCRATCH).filter(|it| *it != paths::VAR_TMP);
    if let Some(taken) = taken.find(|taken| overlap(Path::new(taken), &target)) {
        return Err(format!("a sandbox has its own {taken}; choose a target such as /data"));
    }
    Ok(Folder { source: input.machine.path(input.base, source), target, writable, as_owner: false })
}

/// Refuses a writable folder that holds one of the `places` that settings are read from.
pub(super) fn protect(settings: &Settings, places: &[PathBuf]) -> Result<(), Failure> {
    for profile in settings.profiles.values() {
        for Folder { source, .. } in profile.grants.folders.iter().filter(|it| it.writable) {
            if let Some(place) = places.iter().find(|it| real(it).starts_with(real(source))) {
                return Err(Failure::invalid(format!(
                    "the profile {} cannot grant {}: a sandbox could write {}, and grant itself more",
                    profile.name,
                    source.display(),
                    place.display(),
                )));
            }
        }
    }
    Ok(())
}

/// `path` with the links resolved in as much of it as exists.
pub fn real(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => real(parent).join(name),
        _ => path.into(),
    })
}

fn overlap(one: &Path, other: &Path) -> bool {
    one.starts_with(other) || other.starts_with(one)
}

impl Folder {
    /// For whoever writes the code, who need not know the host's paths.
    pub fn as_seen_inside(&self) -> String {
        let access = if self.writable { "writable" } else { "read-only" };
        format!("{} ({access})", self.target.display())
    }

    pub fn mount(&self) -> Mount {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        Mount {
            source: text(&self.source),
            target: text(&self.target),
            writable: self.writable,
            as_owner: self.as_owner,
        }
    }
}

impl fmt::Display for Folder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let access = if self.writable { "rw" } else { "ro" };
        write!(formatter, "{}:{}:{access}", self.source.display(), self.target.display())
    }
}
