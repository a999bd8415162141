//! The effective settings, checked and with every default filled in.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use emberd_proto::api::Failure;
use tracing::level_filters::LevelFilter;

use crate::tls::{CertificateFiles, Trust};

#[derive(Debug, Clone, PartialEq)]
pub struct Settings {
    pub socket: PathBuf,
    /// A group whose members may open the socket too.
    pub socket_group: Option<String>,
    pub state_dir: PathBuf,
    /// The space there for all snapshots together.
    pub snapshot_bytes: u64,
    /// Where `serve` listens for HTTP.
    pub host: IpAddr,
    pub port: u16,
    /// With one, that port speaks HTTPS.
    pub certificate: Option<CertificateFiles>,
    pub trust: Trust,
    pub api_key: Option<Secret>,
    /// The keys that have names, and may have limits.
    pub keys: BTreeMap<String, KeySettings>,
    /// The other daemons that `serve` shares its sessions with.
    pub replicas: Option<super::ReplicaSettings>,
    /// A remote daemon, for a client to use in place of the socket.
    pub url: Option<String>,
    pub log_level: LevelFilter,
    pub log_format: LogFormat,
    pub audit: super::AuditSettings,
    pub alerts: super::AlertSettings,
    pub traces: super::TraceSettings,
    /// How long work may go on once the daemon is stopping.
    pub drain_timeout: Duration,
    /// How long sessions wait for the next daemon. With zero they end with this one.
    pub restart_timeout: Duration,
    /// How long a daemon that a client started stays without work.
    pub idle_exit: Duration,
    /// How long a session stays without work.
    pub idle_timeout: Duration,
    pub runtime: RuntimeChoice,
    /// Whether the engine cannot see the daemon's files. `None`: the daemon finds out.
    pub remote_engine: Option<bool>,
    /// `None`: the image that `emberd image build` made, else the stock one.
    pub image: Option<String>,
    /// The embedded runtime's interpreter: a path, or a name on `PATH`.
    pub python: PathBuf,
    /// Whether the embedded runtime uses cgroups.
    pub cgroups: CgroupChoice,
    /// The profile of requests that name none.
    pub profile: Option<String>,
    /// `None`: the fastest that the host supports.
    pub reuse: Option<Reuse>,
    /// Live sessions and runs together.
    pub max_sandboxes: usize,
    /// How many runs may compute at once.
    pub cores: usize,
    /// The name of the user inside a sandbox.
    pub user: String,
    /// The top-level limits, which each profile inherits unless it sets its own.
    pub limits: Limits,
    /// The most that a request may ask for.
    pub max_timeout: Duration,
    pub max_memory_bytes: u64,
    pub pool: PoolSettings,
    pub packages: super::Packages,
    /// The built-in profiles and the operator's.
    pub profiles: BTreeMap<String, Profile>,
}

/// An API key, and what its holder may do. `None` sets no limit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KeySettings {
    pub key: Secret,
    pub profiles: Option<Vec<String>>,
    /// Runs and cells at once.
    pub concurrency: Option<usize>,
    /// Requests a minute.
    pub rate: Option<u32>,
    /// Live sessions.
    pub sessions: Option<usize>,
}

/// Text that never prints.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub(super) String);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RuntimeChoice {
    Auto,
    Docker,
    Podman,
    Embedded,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CgroupChoice {
    /// Where the daemon may; otherwise the agent's watchdog enforces the limits.
    Auto,
    Required,
    Off,
}

/// What becomes of a container after a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reuse {
    Recycle,
    Never,
    /// As `Recycle`, with many sandboxes in a container at once.
    Share,
}

/// The shape of each profile's pool.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PoolSettings {
    /// Containers kept however idle the daemon is.
    pub size: usize,
    /// Idle containers kept thawed; the rest are paused.
    pub thawed: usize,
    /// Requests that may wait for a container.
    pub queue: usize,
    /// How long a container beyond `thawed` stays idle before it is paused.
    pub pause_after: Duration,
    /// How long a container beyond `size` stays idle before it is destroyed.
    pub shrink_after: Duration,
    /// A container is destroyed after this many requests, or at this age.
    pub max_uses: u64,
    pub max_age: Duration,
    /// The most sandboxes in a container under [`Reuse::Share`].
    pub capacity: u32,
}

/// A kind of sandbox. Each profile has its own pool.
#[derive(Debug, Clone, PartialEq)]
pub struct Profile {
    pub name: String,
    /// What its environment is built from.
    pub packages: crate::types::Requirements,
    /// Modules that the template imports ahead of time.
    pub preload: Vec<String>,
    pub grants: super::Grants,
    pub policy: super::Policy,
    /// A Nix installable, and the Python that it turned out to be when the service started.
    pub nix: Option<String>,
    pub python: Option<OwnPython>,
    /// The engine's name for what runs its containers, such as `runsc`.
    pub oci_runtime: Option<String>,
    pub workspace: Workspace,
    pub limits: Limits,
}

/// Where a sandbox's working directory is kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Workspace {
    Memory,
    Disk,
}

impl super::kinds::Choice for Workspace {
    const WORDS: &[(&str, Self)] = &[("memory", Self::Memory), ("disk", Self::Disk)];
}

/// A profile's Python, where it is not the runtime's.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OwnPython {
    pub executable: String,
    pub version: String,
    /// All that it needs of the host.
    pub closure: Vec<emberd_proto::link::Mount>,
}

/// A profile's limits. A request may set its own time and memory, up to the ceilings.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    pub timeout: Duration,
    pub memory_bytes: u64,
    /// In thousandths of a processor.
    pub millicpus: u32,
    pub processes: u32,
    /// For each scratch folder.
    pub disk_bytes: u64,
    /// For each of stdout and stderr.
    pub output_bytes: u64,
}

impl Settings {
    /// The profile `name`, or without one the profile of runs that name none.
    pub fn profile_named(&self, name: Option<&str>) -> Result<&Profile, Failure> {
        let name = name.or(self.profile.as_deref()).unwrap_or("default");
        self.profiles.get(name).ok_or_else(|| {
            let known: Vec<&str> = self.profiles.keys().map(String::as_str).collect();
            Failure::invalid(format!("there is no profile {name:?}"))
                .with_hint(format!("the profiles are {}", known.join(", ")))
        })
    }

    /// `api_key` and the named keys, each under the name of its setting.
    pub fn all_keys(&self) -> impl Iterator<Item = (String, KeySettings)> {
        let unlimited = |key| KeySettings {
            key,
            profiles: None,
            concurrency: None,
            rate: None,
            sessions: None,
        };
        let plain = self.api_key.clone().map(|key| ("api_key".to_owned(), unlimited(key)));
        let named = self.keys.iter().map(|(name, key)| (format!("keys.{name}"), key.clone()));
        plain.into_iter().chain(named)
    }
}

impl Secret {
    pub fn random() -> Self {
        Self(uuid::Uuid::new_v4().simple().to_string())
    }

    pub fn from_variable(name: &str) -> Option<Self> {
        std::env::var(name).ok().map(Self)
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("<redacted>")
    }
}

impl Reuse {
    pub fn name(self) -> &'static str {
        match self {
            Self::Recycle => "recycle",
            Self::Never => "never",
            Self::Share => "share",
        }
    }
}
