//! The engine runtime: Docker or Podman builds the walls, through its API.

mod hardening;
mod walls;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use bollard::Docker;
use bollard::models::{ImageInspect, SystemInfoCgroupVersionEnum};
use bollard::query_parameters::ListContainersOptionsBuilder;
use emberd_proto::Failure;
use futures_util::future::try_join_all;
use tokio::time::timeout;

use super::home::Home;
use super::{Blueprint, Launched, Runtime, apparmor, image};
use crate::config::{RuntimeChoice, Settings};

/// The image that `emberd image build` makes.
pub const BUILT_IMAGE: &str = "emberd-sandbox:latest";

/// Holds the id of the daemon that made a container.
const OWNER_LABEL: &str = "emberd.daemon";
const ANSWER_TIME: Duration = Duration::from_secs(20);
const PING_TIME: Duration = Duration::from_secs(5);

pub(super) struct Engine {
    api: Docker,
    home: Arc<Home>,
    name: &'static str,
    limiter: &'static str,
    has_apparmor: bool,
    /// By id, so that the pool stays alike when the tag moves.
    image: String,
    /// The image's own `PATH`.
    path: String,
    /// Where the image asks for volumes.
    volumes: Vec<String>,
}

/// The API of the engine at `DOCKER_HOST`, or at the usual place for `choice`.
pub async fn connect(choice: RuntimeChoice) -> Result<Docker, Failure> {
    let reach = async |api: Result<Docker, bollard::errors::Error>| -> Result<Docker> {
        Ok(timeout(ANSWER_TIME, api?.negotiate_version()).await.context("it does not answer")??)
    };
    let reached = match choice {
        RuntimeChoice::Docker => reach(Docker::connect_with_defaults()).await,
        RuntimeChoice::Podman => reach(Docker::connect_with_podman_defaults()).await,
        RuntimeChoice::Auto | RuntimeChoice::Embedded => {
            match reach(Docker::connect_with_defaults()).await {
                Err(why) => reach(Docker::connect_with_podman_defaults()).await.map_err(|_| why),
                docker => docker,
            }
        }
    };
    reached.map_err(|error| {
        Failure::unavailable(error.context("cannot reach a container engine"))
            .with_hint("start it, point DOCKER_HOST at it, or set EMBERD_RUNTIME=embedded")
    })
}

impl Engine {
    pub(super) async fn open(settings: &Settings, home: Arc<Home>) -> Result<Self, Failure> {
        let api = connect(settings.runtime).await?;
        // A paused container cannot notice that its daemon has died.
        sweep(&api, &home).await.map_err(Failure::unavailable)?;
        let image = find_image(&api, settings.image.as_deref()).await?;
        Self::describe(api, home, image).await.map_err(Failure::unavailable)
    }

    async fn describe(api: Docker, home: Arc<Home>, image: ImageInspect) -> Result<Self> {
        home.note_engine_use()?;
        let (info, version) = tokio::try_join!(api.info(), api.version())?;
        let is_podman = version.components.iter().flatten().any(|it| it.name.contains("Podman"));
        let is_v2 = info.cgroup_version == Some(SystemInfoCgroupVersionEnum::_2);
        let config = image.config.unwrap_or_default();
        let env = config.env.unwrap_or_default();
        let path = env.iter().find_map(|variable| variable.strip_prefix("PATH="));
        Ok(Self {
            api,
            home,
            name: if is_podman { "podman" } else { "docker" },
            limiter: if is_v2 { "cgroup v2" } else { "cgroup v1" },
            has_apparmor: info.security_options.iter().flatten().any(|it| it.contains("apparmor")),
            image: image.id.context("the engine gave the image no id")?,
            path: path.unwrap_or("/usr/local/bin:/usr/bin:/bin").to_owned(),
            volumes: config.volumes.unwrap_or_default(),
        })
    }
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

async fn sweep(api: &Docker, home: &Home) -> Result<()> {
    let filters = HashMap::from([("label", vec![format!("{OWNER_LABEL}={}", home.id)])]);
    let options = ListContainersOptionsBuilder::new().all(true).filters(&filters).build();
    let ours = api.list_containers(Some(options)).await.context("cannot list containers")?;
    let removals = ours.iter().filter_map(|it| it.id.as_deref()).map(|id| walls::remove(api, id));
    try_join_all(removals).await.map(drop)
}

/// For a daemon that uses no engine now, where an earlier one did.
pub(super) async fn sweep_if_reachable(home: &Home) {
    if let Ok(api) = connect(RuntimeChoice::Auto).await
        && let Err(error) = sweep(&api, home).await
    {
        tracing::warn!("cannot remove an earlier daemon's containers: {error:#}");
    }
}

#[async_trait]
impl Runtime for Engine {
    fn name(&self) -> &'static str {
        self.name
    }

    fn limiter(&self) -> &'static str {
        self.limiter
    }

    fn nesting_hint(&self) -> String {
        if self.has_apparmor {
            return format!("run `{}`, then restart emberd", apparmor::install_command());
        }
        apparmor::namespace_hint()
    }

    async fn engine_answers(&self) -> Option<bool> {
        Some(matches!(timeout(PING_TIME, self.api.ping()).await, Ok(Ok(_))))
    }

    async fn launch(&self, blueprint: &Blueprint, memory_bytes: u64) -> Result<Launched, Failure> {
        let (walls, link) = walls::start(self, blueprint, memory_bytes).await?;
        let setup = blueprint.setup(&self.home, "python3", &self.path, true);
        Ok(Launched { walls: Box::new(walls), link, setup })
    }

    async fn sweep(&self) -> Result<()> {
        sweep(&self.api, &self.home).await
    }
}
