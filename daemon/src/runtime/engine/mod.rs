//! The engine runtime: Docker or Podman makes the containers, through its API.

mod addresses;
mod agent_socket;
mod connection;
mod container;
mod hardening;
mod leftovers;
mod podman;
mod remote;
mod transport;
mod trial;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use bollard::Docker;
use bollard::models::{ImageInspect, SystemInfo, SystemInfoCgroupVersionEnum};
use emberd_proto::api::Failure;
use futures_util::future::try_join_all;
use tokio::time::timeout;

pub use self::connection::{Connection, connect};
pub(super) use self::container::{ensure_paused, find};
use super::cgroup::{self, Cgroup, Controllers};
use super::daemon_dir::DaemonDir;
use super::{
    Address, ContainerSpec, Launched, Location, Runtime, apparmor, image, payload, sandbox_cgroups,
};
use crate::config::{Reuse, RuntimeChoice, Settings};
use crate::platform::syscalls;

/// The image that `emberd image build` makes.
pub const BUILT_IMAGE: &str = "emberd-sandbox:latest";

/// Holds the id of the daemon that made a container.
const OWNER_LABEL: &str = "emberd.daemon";
/// Holds the path of its socket.
const SOCKET_LABEL: &str = "emberd.socket";
/// An image's interpreter, on its own `PATH`.
const PYTHON: &str = "python3";
const PING_TIME: Duration = Duration::from_secs(5);

pub(super) struct Engine {
    leftovers: leftovers::Leftovers,
    connection: Connection,
    dir: Arc<DaemonDir>,
    /// The profile under which a container may nest namespaces, as this engine takes it.
    seccomp: String,
    limiter: &'static str,
    has_apparmor: bool,
    has_selinux: bool,
    usual_oci_runtime: String,
    /// By id, so that the pool stays alike when the tag moves.
    image: String,
    /// The image's own `PATH`.
    path: String,
    /// Where the image asks for volumes.
    volumes: Vec<String>,
    /// Only for sandboxes that share a container.
    cgroup: Option<Cgroup>,
    has_health_check: bool,
    /// Only where the engine cannot see the daemon's files.
    volume: Option<Arc<remote::Volume>>,
}

impl Engine {
    /// An engine that `is_optional` is tried now, while another runtime can still take its place.
    pub(super) async fn open(
        settings: &Settings,
        dir: Arc<DaemonDir>,
        is_optional: bool,
        kept: &[Location],
    ) -> Result<Self, Failure> {
        let connection = connect(settings.runtime).await?;
        tracing::info!(address = connection.address, "found {}", connection.name());
        // A paused container cannot notice that its daemon has died.
        sweep(&connection, &dir, kept).await.map_err(Failure::unavailable)?;
        let info = connection.info().await.map_err(Failure::unavailable)?;
        for name in settings.profiles.values().filter_map(|it| it.oci_runtime.as_deref()) {
            check_oci_runtime(&connection, &info, name)?;
        }
        let image = find_image(&connection.api, settings.image.as_deref()).await?;
        let mut engine =
            Self::describe(connection, &info, dir, image).map_err(Failure::unavailable)?;
        let Self { connection, dir, image, .. } = &engine;
        let is_remote = match settings.remote_engine {
            Some(is_remote) => is_remote,
            None => {
                remote::detect(connection, &info, dir, image).await.map_err(Failure::unavailable)?
            }
        };
        if is_remote {
            // The embedded runtime is faster, and sends no code to a host that nobody chose for it.
            if is_optional && settings.remote_engine.is_none() {
                let why = "the engine cannot see the daemon's files; EMBERD_RUNTIME=docker uses it even so";
                return Err(Failure::unavailable(why));
            }
            remote::check(connection, &info, settings)?;
            tracing::info!(
                "the engine is remote: files are copied to it, and sessions end with this daemon"
            );
            let store = settings.packages.environments();
            let volume =
                remote::Volume::open(connection.api.clone(), dir.clone(), image.clone(), store);
            engine.volume = Some(volume.await.map_err(Failure::unavailable)?);
        }
        if is_optional && trial::is_due(&engine.connection.address, &info) {
            trial::run(&engine).await?;
        }
        if settings.reuse == Some(Reuse::Share) {
            let claimed = cgroup::claim(&engine.dir, Controllers::All).await;
            engine.cgroup = Some(claimed.map_err(sandbox_cgroups::refusal)?);
        }
        Ok(engine)
    }

    fn describe(
        connection: Connection,
        info: &SystemInfo,
        dir: Arc<DaemonDir>,
        image: ImageInspect,
    ) -> Result<Self> {
        dir.note_engine_use()?;
        let seccomp = if connection.podman.is_some() {
            // Podman takes a file's name where Docker takes its contents.
            let file = dir.path("run/seccomp.json");
            payload::public_file(&file, syscalls::container_profile().as_bytes(), 0o444)?;
            file.to_string_lossy().into_owned()
        } else {
            syscalls::container_profile()
        };
        let is_v2 = info.cgroup_version == Some(SystemInfoCgroupVersionEnum::_2);
        let config = image.config.unwrap_or_default();
        let env = config.env.unwrap_or_default();
        let path = env.iter().find_map(|variable| variable.strip_prefix("PATH="));
        Ok(Self {
            leftovers: leftovers::Leftovers::new(connection.api.clone()),
            connection,
            dir,
            seccomp,
            limiter: if is_v2 { "cgroup v2" } else { "cgroup v1" },
            has_apparmor: info.security_options.iter().flatten().any(|it| it.contains("apparmor")),
            has_selinux: trial::has_selinux(info),
            usual_oci_runtime: info.default_runtime.clone().unwrap_or_default(),
            image: image.id.context("the engine gave the image no id")?,
            path: path.unwrap_or("/usr/local/bin:/usr/bin:/bin").to_owned(),
            has_health_check: config.healthcheck.is_some(),
            volumes: config.volumes.unwrap_or_default(),
            cgroup: None,
            volume: None,
        })
    }

    fn uses_gvisor(&self, spec: &ContainerSpec) -> bool {
        spec.oci_runtime.as_ref().unwrap_or(&self.usual_oci_runtime).starts_with("runsc")
    }
}

fn check_oci_runtime(
    connection: &Connection,
    info: &SystemInfo,
    name: &str,
) -> Result<(), Failure> {
    if connection.podman.is_some() {
        // Podman would accept the request, and silently use its own OCI runtime.
        let used = info.default_runtime.as_deref().unwrap_or_default();
        if used != name {
            let why = format!("a profile's `oci_runtime` is {name}, but this Podman uses {used}");
            let hint =
                format!("its API offers no choice; run `podman --runtime {name} system service`");
            return Err(Failure::unavailable(why).with_hint(hint));
        }
    } else if !info.runtimes.as_ref().is_some_and(|known| known.contains_key(name)) {
        return Err(Failure::unavailable(format!("the engine has no OCI runtime {name}"))
            .with_hint("add it to `runtimes` in /etc/docker/daemon.json, and reload Docker"));
    }
    Ok(())
}

async fn find_image(api: &Docker, named: Option<&str>) -> Result<ImageInspect, Failure> {
    if named.is_none()
        && let Ok(built) = api.inspect_image(BUILT_IMAGE).await
    {
        return Ok(built);
    }
    let name = named.unwrap_or(image::STOCK_BASE);
    let obtain = async {
        let images = image::Builder::new(api.clone(), |line: &str| tracing::info!("{line}"));
        images.obtain(name, true).await?;
        anyhow::Ok(api.inspect_image(name).await?)
    };
    obtain.await.map_err(|error| {
        Failure::unavailable(error)
            .with_hint("run `emberd image build`, or set EMBERD_IMAGE to an image with Python")
    })
}

async fn sweep(connection: &Connection, dir: &DaemonDir, kept: &[Location]) -> Result<()> {
    let mut ours = connection.containers(OWNER_LABEL, &dir.id).await?;
    ours.retain(|id| !kept.iter().any(|location| location.is_engines(id)));
    try_join_all(ours.iter().map(|id| container::remove(&connection.api, id))).await.map(drop)
}

/// Removes what an earlier daemon left in an engine, for a daemon that uses none.
pub(super) async fn sweep_if_reachable(dir: &DaemonDir, kept: &[Location]) {
    if let Ok(connection) = connect(RuntimeChoice::Auto).await
        && let Err(error) = sweep(&connection, dir, kept).await
    {
        tracing::warn!("cannot remove an earlier daemon's containers: {error:#}");
    }
}

#[async_trait]
impl Runtime for Engine {
    fn name(&self) -> &'static str {
        self.connection.name()
    }

    fn limiter(&self) -> &'static str {
        self.limiter
    }

    fn is_remote(&self) -> bool {
        self.volume.is_some()
    }

    fn cgroup(&self) -> Option<&Cgroup> {
        self.cgroup.as_ref()
    }

    fn nesting_hint(&self) -> String {
        if self.has_apparmor && self.is_remote() {
            return "run `emberd apparmor install` as root on the engine's host, then restart emberd".into();
        } else if self.has_apparmor {
            return format!("run `{}`, then restart emberd", apparmor::install_command());
        }
        apparmor::namespace_hint()
    }

    async fn engine_answers(&self) -> Option<bool> {
        Some(matches!(timeout(PING_TIME, self.connection.api.ping()).await, Ok(Ok(_))))
    }

    fn disks_folder(&self) -> PathBuf {
        self.dir.disks()
    }

    async fn launch(&self, spec: &ContainerSpec, memory_bytes: u64) -> Result<Launched, Failure> {
        let (handle, (link, lifeline)) = container::start(self, spec, memory_bytes).await?;
        // gVisor's kernel hides the cgroup that holds it, so there the agent measures through /proc.
        let cgroup = (!self.uses_gvisor(spec)).then_some(Controllers::All);
        let setup = spec.setup(&self.dir, PYTHON, &self.path, cgroup);
        // An agent in a PID namespace that the daemon cannot see into has the id 0.
        let agent = link.peer_cred().ok().filter(|_| !self.is_remote());
        let member = agent.and_then(|agent| agent.pid()).unwrap_or(0).cast_unsigned();
        let (host, id) = (self.connection.address.clone(), handle.id.clone());
        let location = Location {
            address: Address::Engine { host, id, is_gvisor: self.uses_gvisor(spec) },
            member,
            sandbox_cgroups: None,
            run_id: self.dir.run_id.clone(),
        };
        Ok(Launched { handle: Box::new(handle), link, lifeline, setup, location })
    }

    async fn sweep(&self, kept: &[Location]) -> Result<()> {
        cgroup::sweep(&self.dir, &Location::cgroups(kept)).await?;
        sweep(&self.connection, &self.dir, kept).await?;
        if let Some(volume) = &self.volume {
            volume.close().await?;
        }
        Ok(self.dir.sweep_earlier_runs(kept)?)
    }
}
