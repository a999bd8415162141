//! Containers, from an engine or from namespaces.

pub mod apparmor;
mod cgroup;
mod daemon_dir;
mod descriptors;
mod embedded;
pub mod engine;
pub mod image;
pub mod keeper;
mod location;
pub mod nix;
mod payload;
mod sandbox_cgroups;
mod system;
mod workspace_disk;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use emberd_proto::api::Failure;
use emberd_proto::link::{CHECKPOINT_PROCESSES, ContainerLimits, Mount, Setup, paths};
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

use self::cgroup::{Cgroup, Controllers};
use self::daemon_dir::DaemonDir;
pub use self::daemon_dir::{folder as daemon_folder, private_folder};
use self::embedded::Embedded;
use self::engine::Engine;
pub use self::location::{Address, Lifeline, Location};
pub use self::payload::public_file;
pub use self::sandbox_cgroups::SandboxCgroups;
pub use self::workspace_disk::WorkspaceDisk;
use crate::config::{RuntimeChoice, Settings};
use crate::egress::Network;
use crate::platform::{self, syscalls};

/// The limiter where the kernel limits memory and processes, and the agent the processors.
pub const WITHOUT_CPU_CONTROLLER: &str = "cgroup v2 without cpu";

const SPARE_BYTES: u64 = 16 << 20;

/// What a container is to have.
#[derive(Debug, Clone)]
pub struct ContainerSpec {
    /// Whether it may serve more than one request.
    pub recycles: bool,
    /// How many requests it may serve at once.
    pub capacity: u32,
    /// An interpreter among the `mounts`, in place of the runtime's own.
    pub python: Option<String>,
    /// What an engine runs it with, in place of its usual one.
    pub oci_runtime: Option<String>,
    pub preload: Vec<String>,
    /// Variables beside those that every sandbox has.
    pub env: Vec<(String, String)>,
    /// Files and folders of the host beside those that every container has.
    pub mounts: Vec<Mount>,
    /// The hosts that its sandboxes may reach, through the daemon's proxy.
    pub network: Network,
    pub limits: ContainerLimits,
    /// Whether its working directory is a [`WorkspaceDisk`]. It may then serve only one request.
    pub has_disk: bool,
    /// What a sandbox may use unless its request says otherwise.
    pub memory_bytes: u64,
}

/// A way to make containers.
#[async_trait]
pub trait Runtime: Send + Sync {
    /// `docker`, `podman` or `embedded`.
    fn name(&self) -> &'static str;

    /// What enforces the limits on memory and processors.
    fn limiter(&self) -> &'static str;

    /// What to do where a sandbox's namespaces cannot be made.
    fn nesting_hint(&self) -> String;

    /// Whether its containers have only copies of the daemon's files, and no lifeline.
    fn is_remote(&self) -> bool {
        false
    }

    /// The cgroup below which the daemon may make others.
    fn cgroup(&self) -> Option<&Cgroup>;

    /// Where a [`WorkspaceDisk`] is made.
    fn disks_folder(&self) -> PathBuf;

    /// Whether the engine answers, where there is one.
    async fn engine_answers(&self) -> Option<bool> {
        None
    }

    /// Starts an agent in a container whose hard limit is `memory_bytes`.
    async fn launch(&self, spec: &ContainerSpec, memory_bytes: u64) -> Result<Launched, Failure>;

    /// Removes whatever this daemon, or a dead one with its socket, has left, but the `kept` containers.
    async fn sweep(&self, kept: &[Location]) -> anyhow::Result<()>;
}

/// An agent that is waiting to be told its `setup`.
pub struct Launched {
    pub handle: Box<dyn ContainerHandle>,
    pub link: UnixStream,
    pub lifeline: Option<Lifeline>,
    pub setup: Setup,
    pub location: Location,
}

/// The hard limits of a cgroup that depend on the request.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct CgroupLimits {
    pub memory_bytes: u64,
    pub processes: u32,
}

/// What one request's sandbox may use.
#[derive(Debug, Clone, Copy, Default)]
pub struct SandboxLimits {
    pub memory_bytes: u64,
    /// Checkpoints get as much memory again, and processes of their own.
    pub checkpoints: bool,
    /// The size of a file for stdin, which takes memory beside the sandbox's own.
    pub stdin_bytes: u64,
}

impl SandboxLimits {
    /// The hard limits that leave room for these. They are never below the `usual` ones.
    pub fn hard(self, usual: CgroupLimits, headroom: u64) -> CgroupLimits {
        let (copies, processes) = if self.checkpoints { (2, CHECKPOINT_PROCESSES) } else { (1, 0) };
        CgroupLimits {
            memory_bytes: usual.memory_bytes.max(self.memory_bytes * copies + self.stdin_bytes)
                + headroom,
            processes: usual.processes + processes,
        }
    }
}

/// A container, seen from outside.
#[async_trait]
pub trait ContainerHandle: Send + Sync {
    async fn set_paused(&self, paused: bool) -> anyhow::Result<()>;

    async fn set_limits(&self, limits: CgroupLimits) -> anyhow::Result<()>;

    /// Whether gVisor runs it, whose `runsc` may lack the command that changes limits.
    fn is_gvisor(&self) -> bool {
        false
    }

    /// Call it when a folder that it has mounted has changed, or has gained the environment `source`.
    async fn update(&self, _source: &Path) -> anyhow::Result<()> {
        Ok(())
    }

    /// Whether the kernel has killed a process for lack of memory.
    async fn ran_out_of_memory(&self) -> bool;

    /// What the agent printed as it died.
    async fn stderr(&self) -> String;

    async fn destroy(&self) -> anyhow::Result<()>;
}

/// The runtime that `settings` ask for, with nothing left in it of an earlier daemon but the `kept`
/// containers.
pub async fn open(settings: &Settings, kept: &[Location]) -> Result<Arc<dyn Runtime>, Failure> {
    let dir = Arc::new(DaemonDir::open(settings, kept).map_err(Failure::unavailable)?);
    // A dead daemon may have used the other runtime.
    cgroup::sweep(&dir, &Location::cgroups(kept)).await.map_err(Failure::unavailable)?;
    let needs_engine = settings.profiles.values().find(|profile| profile.oci_runtime.is_some());
    if settings.runtime != RuntimeChoice::Embedded {
        // An image or an OCI runtime that was asked for by name is not something to do without.
        let is_optional = platform::IS_LINUX
            && settings.runtime == RuntimeChoice::Auto
            && settings.image.is_none()
            && needs_engine.is_none();
        match Engine::open(settings, dir.clone(), is_optional, kept).await {
            Ok(engine) => return Ok(Arc::new(engine)),
            Err(why) if is_optional => tracing::info!("using the embedded runtime: {why}"),
            Err(failure) => return Err(failure),
        }
    } else if !platform::IS_LINUX {
        return Err(Failure::invalid("the embedded runtime needs Linux")
            .with_hint("set EMBERD_RUNTIME=docker"));
    } else if let Some(profile) = needs_engine {
        let why = format!("`profiles.{}.oci_runtime` needs a container engine", profile.name);
        return Err(Failure::invalid(why).with_hint("set EMBERD_RUNTIME to docker or podman"));
    } else if dir.used_engine() {
        engine::sweep_if_reachable(&dir, kept).await;
    }
    Ok(Arc::new(Embedded::open(settings, dir).await?))
}

impl ContainerSpec {
    fn is_shared(&self) -> bool {
        self.capacity > 1
    }

    /// A shared container's own cgroup has emberd's processes and none of the users'. It is charged
    /// for what each spare touches before it is moved, and for the files that the agent writes.
    pub fn container_memory(&self) -> u64 {
        let sandboxes = if self.is_shared() { u64::from(self.capacity) + 1 } else { 0 };
        self.memory_bytes + sandboxes * (SPARE_BYTES + self.limits.disk_bytes)
    }

    pub fn container_processes(&self, nested: bool) -> u32 {
        // An init for each sandbox, and a runner that has yet to be moved.
        self.limits.all_processes(nested) + 2 * (self.capacity - 1)
    }

    fn container_millicpus(&self) -> u32 {
        // Making spares must not use up the time that the agent needs for its neighbours.
        if self.is_shared() { 4000 } else { self.limits.millicpus }
    }

    /// How many processors a sandbox is told that it has.
    fn processors(&self) -> u32 {
        self.limits.millicpus.div_ceil(1000).max(1)
    }

    /// The part of an agent's setup that is the same in every runtime. `path` is its `PATH`.
    fn setup(
        &self,
        dir: &DaemonDir,
        python: &str,
        path: &str,
        cgroup: Option<Controllers>,
    ) -> Setup {
        use paths::{COMMANDS, ENVIRONMENT, PROJECT_COMMANDS, WORKDIR};
        let (has_cgroup, has_cpu_controller) = (cgroup.is_some(), cgroup == Some(Controllers::All));
        let own = self.python.as_deref().and_then(|python| python.rsplit_once('/'));
        let path = own.map_or_else(|| path.to_owned(), |(folder, _)| format!("{folder}:{path}"));
        let threads = self.processors().to_string();
        let env = [
            ("HOME", WORKDIR),
            ("PATH", &format!("{COMMANDS}:{ENVIRONMENT}/bin:{path}:{PROJECT_COMMANDS}")),
            ("LANG", "C.UTF-8"),
            ("USER", &dir.user),
            ("LOGNAME", &dir.user),
            ("PYTHONUSERBASE", ENVIRONMENT),
            ("MPLBACKEND", "Agg"),
            // These libraries would otherwise start a thread for each of the host's processors.
            ("OMP_NUM_THREADS", &threads),
            ("OPENBLAS_NUM_THREADS", &threads),
            ("MKL_NUM_THREADS", &threads),
            // From 3.13, Python sizes its pools by the affinity mask, which is the host's.
            ("PYTHON_CPU_COUNT", &threads),
        ];
        let env = env.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned()));
        let env = env.chain(self.network.environment());
        let writable = self.mounts.iter().filter(|mount| mount.writable);
        Setup {
            rootfs: None,
            nested: self.recycles,
            python: self.python.as_deref().unwrap_or(python).to_owned(),
            env: env.chain(self.env.iter().cloned()).collect(),
            preload: self.preload.clone(),
            syscall_filter: syscalls::sandbox_filter(syscalls::Surroundings {
                has_cgroup,
                has_cpu_controller,
                has_writable_grants: writable.clone().next().is_some(),
            }),
            has_cgroup,
            has_cpu_controller,
            is_shared: self.is_shared(),
            limits: self.limits,
            scratch: scratch_folders(&self.mounts),
            writable: writable.map(|mount| mount.target.clone()).collect(),
            has_proxy: !self.network.allowed.is_empty(),
        }
    }
}

/// The scratch folders of a container that has `mounts`.
fn scratch_folders<'a>(mounts: impl IntoIterator<Item = &'a Mount>) -> Vec<String> {
    let targets: Vec<_> = mounts.into_iter().map(|mount| Path::new(&mount.target)).collect();
    let is_taken = |folder: &str| match folder {
        paths::WORKDIR => targets.contains(&Path::new(folder)),
        paths::VAR_TMP => {
            targets.iter().any(|it| it.starts_with(folder) || Path::new(folder).starts_with(it))
        }
        _ => false,
    };
    paths::SCRATCH.into_iter().filter(|it| !is_taken(it)).map(Into::into).collect()
}

/// A read-only view of `source` at `target`.
fn read_only(source: impl AsRef<Path>, target: impl Into<String>) -> Mount {
    let source = source.as_ref().to_string_lossy().into_owned();
    Mount { source, target: target.into(), writable: false, as_owner: false }
}
