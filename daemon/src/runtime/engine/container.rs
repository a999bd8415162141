//! One container in an engine.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use bollard::Docker;
use bollard::errors::Error::DockerResponseServerError;
use bollard::models::{ContainerUpdateBody, HostConfig};
use bollard::query_parameters::{
    CreateContainerOptionsBuilder, LogsOptionsBuilder, RemoveContainerOptionsBuilder,
};
use emberd_proto::api::Failure;
use emberd_proto::link::{STDIO_LINK, paths};
use futures_util::StreamExt;
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use super::agent_socket::AgentSocket;
use super::leftovers::Leftovers;
use super::podman::Podman;
use super::remote::{self, Attached, Copies, Stderr};
use super::{Connection, Engine, connection, hardening, trial};
use crate::config::RuntimeChoice;
use crate::runtime::{CgroupLimits, ContainerHandle, ContainerSpec, Lifeline, Runtime, read_only};

const PAUSE_ATTEMPTS: u32 = 5;
const CONNECT_TIME: Duration = Duration::from_mins(1);

pub(super) struct EngineContainer {
    api: Docker,
    podman: Option<Podman>,
    pub(super) id: String,
    is_gvisor: bool,
    leftovers: Leftovers,
    /// These two are for a remote engine.
    copies: Option<Copies>,
    stderr: Option<Stderr>,
}

/// An agent's link and, in a local engine, its lifeline.
type Connections = (UnixStream, Option<Lifeline>);

/// Makes and starts a container, and connects to its agent.
pub(super) async fn start(
    engine: &Engine,
    spec: &ContainerSpec,
    memory_bytes: u64,
) -> Result<(EngineContainer, Connections), Failure> {
    let mut mounts = hardening::mounts(engine, spec).map_err(Failure::unavailable)?;
    let (mut socket, mut copies) = (None, None);
    if let Some(volume) = &engine.volume {
        if engine.uses_gvisor(spec) {
            let why = "under gVisor a sandbox could open the pipes by which a remote engine's agent is reached";
            return Err(Failure::invalid(why).with_hint("run the daemon on the engine's host"));
        }
        copies = Some(volume.provide(&mut mounts).await.map_err(|why| explain(engine, &why))?);
    } else {
        let opened = AgentSocket::open(&engine.dir.links()).map_err(Failure::unavailable)?;
        mounts.push(read_only(&socket.insert(opened).path, paths::LINK));
    }
    let mut request = hardening::request(engine, spec, memory_bytes, mounts);
    if socket.is_none() {
        request.cmd = Some(vec![STDIO_LINK.into()]);
        remote::over_stdio(&mut request);
    }
    let asked = request.host_config.clone().unwrap_or_default();
    let Connection { api, podman, .. } = engine.connection.clone();
    // If the engine's answer is lost, the container can be removed only by its name.
    let name = format!("emberd-{}", uuid::Uuid::new_v4().simple());
    let options = CreateContainerOptionsBuilder::new().name(&name).build();
    let created = api.create_container(Some(options), request).await;
    let created = created.inspect_err(|_| engine.leftovers.add(&name));
    let id = created.map_err(|error| explain(engine, &error.into()))?.id;
    let (is_gvisor, leftovers) = (engine.uses_gvisor(spec), engine.leftovers.clone());
    let mut handle =
        EngineContainer { api, podman, id, is_gvisor, leftovers, copies, stderr: None };
    match handle.start_and_connect(&asked, socket).await {
        Ok(connections) => Ok((handle, connections)),
        Err(error) => {
            let _ = handle.destroy().await;
            Err(explain(engine, &error))
        }
    }
}

/// A container that an earlier daemon started, in the engine at `host`.
pub(in crate::runtime) async fn find(
    host: &str,
    id: &str,
    is_gvisor: bool,
) -> Result<Box<dyn ContainerHandle>> {
    let Connection { api, podman, .. } = reach(host).await?;
    let leftovers = Leftovers::new(api.clone());
    Ok(Box::new(EngineContainer {
        api,
        podman,
        id: id.into(),
        is_gvisor,
        leftovers,
        copies: None,
        stderr: None,
    }))
}

/// Pauses such a container, unless it is paused or has stopped.
pub(in crate::runtime) async fn ensure_paused(host: &str, id: &str) -> Result<()> {
    let api = reach(host).await?.api;
    let is_running = async || {
        let state = api.inspect_container(id, None).await?.state.unwrap_or_default();
        anyhow::Ok(state.running == Some(true) && state.paused != Some(true))
    };
    // A dead daemon's request may get there first.
    if is_running().await? && api.pause_container(id).await.is_err() && is_running().await? {
        bail!("the engine does not pause it");
    }
    Ok(())
}

/// Asking an engine for its version is slow, so that is done once for all of its containers.
async fn reach(host: &str) -> Result<Connection> {
    static LATEST: tokio::sync::Mutex<Option<Connection>> = tokio::sync::Mutex::const_new(None);
    let mut latest = LATEST.lock().await;
    match latest.as_ref().filter(|connection| connection.address == host) {
        Some(connection) => Ok(connection.clone()),
        None => Ok(latest.insert(connection::reach(host, RuntimeChoice::Auto).await?).clone()),
    }
}

fn explain(engine: &Engine, error: &anyhow::Error) -> Failure {
    let failure = Failure::unavailable(format!("cannot start a container: {error:#}"));
    let says = |words| failure.message.to_lowercase().contains(words);
    if says(remote::NO_SOURCE) && engine.volume.is_none() {
        failure.with_hint(
            "the engine does not see the daemon's files at the same paths; share them, or set \
             EMBERD_REMOTE_ENGINE=true to have them copied",
        )
    } else if says("apparmor") {
        failure.with_hint(engine.nesting_hint())
    } else if engine.has_selinux && (says("permission denied") || says("its agent died")) {
        failure.with_hint(trial::SELINUX_HINT)
    } else {
        failure
    }
}

impl EngineContainer {
    async fn start(&self, asked: &HostConfig) -> Result<()> {
        self.api.start_container(&self.id, None).await?;
        let granted = self.api.inspect_container(&self.id, None).await?.host_config;
        hardening::check_granted(asked, &granted.unwrap_or_default())
    }

    async fn start_and_connect(
        &mut self,
        asked: &HostConfig,
        socket: Option<AgentSocket>,
    ) -> Result<Connections> {
        let Some(socket) = socket else {
            let Attached { stdio, stderr } = Attached::to(&self.api, &self.id).await?;
            self.stderr = Some(stderr);
            return self.start(asked).await.map(|()| (stdio, None));
        };
        self.start(asked).await?;
        tokio::select! {
            biased;
            accepted = timeout(CONNECT_TIME, socket.accept()) => {
                let (link, lifeline) = accepted.context("its agent did not connect")??;
                Ok((link, Some(lifeline)))
            }
            () = self.stopped() => bail!("its agent died: {}", self.stderr().await),
        }
    }

    async fn stopped(&self) {
        self.api.wait_container(&self.id, None).next().await;
    }
}

#[async_trait]
impl ContainerHandle for EngineContainer {
    async fn set_paused(&self, paused: bool) -> Result<()> {
        if !paused {
            return Ok(self.api.unpause_container(&self.id).await?);
        }
        // On a busy host with cgroup v1, runc gives up on a slow freeze and thaws the container.
        for _ in 1..PAUSE_ATTEMPTS {
            if self.api.pause_container(&self.id).await.is_ok() {
                return Ok(());
            }
        }
        Ok(self.api.pause_container(&self.id).await?)
    }

    async fn set_limits(&self, limits: CgroupLimits) -> Result<()> {
        let (memory, processes) = (limits.memory_bytes.cast_signed(), limits.processes.into());
        let tasks = if self.is_gvisor { hardening::gvisor_tasks(processes) } else { processes };
        if let Some(podman) = &self.podman {
            return podman.set_limits(&self.id, memory, tasks).await;
        }
        let update = ContainerUpdateBody {
            memory: Some(memory),
            memory_swap: Some(memory),
            pids_limit: Some(tasks),
            ..Default::default()
        };
        Ok(self.api.update_container(&self.id, update).await?)
    }

    fn is_gvisor(&self) -> bool {
        self.is_gvisor
    }

    async fn ran_out_of_memory(&self) -> bool {
        // The engine records this when the container stops, a moment after the link breaks.
        let _ = timeout(Duration::from_secs(2), self.stopped()).await;
        let inspected = self.api.inspect_container(&self.id, None).await;
        inspected.ok().and_then(|it| it.state?.oom_killed) == Some(true)
    }

    async fn update(&self, source: &Path) -> Result<()> {
        let Some(copies) = &self.copies else { return Ok(()) };
        copies.update(source).await
    }

    async fn stderr(&self) -> String {
        if let Some(stderr) = &self.stderr {
            return stderr.text();
        }
        let options = LogsOptionsBuilder::new().stderr(true).tail("20").build();
        let lines = self.api.logs(&self.id, Some(options)).take(20);
        let lines = lines.map(|line| line.map(|line| line.to_string()).unwrap_or_default());
        lines.collect::<String>().await.trim().to_owned()
    }

    async fn destroy(&self) -> Result<()> {
        remove(&self.api, &self.id).await.inspect_err(|_| self.leftovers.add(&self.id))
    }
}

/// Removes a container in any state, and waits until it is gone.
pub(super) async fn remove(api: &Docker, id: &str) -> Result<()> {
    let options = RemoveContainerOptionsBuilder::new().force(true).v(true).build();
    let mut attempts = 1..50;
    loop {
        match api.remove_container(id, Some(options.clone())).await {
            Ok(()) | Err(DockerResponseServerError { status_code: 404, .. }) => return Ok(()),
            // Someone else is removing it, or Podman was surprised to see it stop by itself.
            Err(DockerResponseServerError { status_code, message })
                if (status_code == 409 || message.contains("state improper"))
                    && attempts.next().is_some() =>
            {
                sleep(Duration::from_millis(100)).await;
            }
            Err(error) => return Err(error).context("cannot remove a container"),
        }
    }
}
