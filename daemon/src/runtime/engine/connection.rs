//! Finds an engine, and learns which kind it is.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bollard::errors::Error::DockerResponseServerError;
use bollard::models::{ContainerInspectResponse, SystemInfo};
use bollard::query_parameters::ListContainersOptionsBuilder;
use bollard::{API_DEFAULT_VERSION, Docker};
use emberd_proto::api::Failure;
use tokio::time::timeout;

use super::podman::Podman;
use super::{SOCKET_LABEL, addresses, transport};
use crate::config::RuntimeChoice;

pub(super) const ANSWER_TIME: Duration = Duration::from_secs(20);
pub(super) const REQUEST_SECONDS: u64 = 120;

/// An engine that has answered.
#[derive(Debug, Clone)]
pub struct Connection {
    /// Docker's API, most of which Podman speaks too.
    pub api: Docker,
    pub version: String,
    pub(super) address: String,
    pub(super) podman: Option<Podman>,
}

/// The engine at `DOCKER_HOST`, or at the usual place for `choice`.
pub async fn connect(choice: RuntimeChoice) -> Result<Connection, Failure> {
    let mut first_error = None;
    for host in addresses::candidates(choice) {
        match reach(&host, choice).await {
            Ok(connection) => return Ok(connection),
            Err(error) => _ = first_error.get_or_insert(error),
        }
    }
    let error = first_error.expect("every choice has a place");
    let start = match choice {
        RuntimeChoice::Podman => "run `systemctl [--user] enable --now podman.socket`",
        _ => "start it",
    };
    Err(Failure::unavailable(error.context("cannot reach a container engine"))
        .with_hint(format!("{start}, point DOCKER_HOST at it, or set EMBERD_RUNTIME=embedded")))
}

pub(super) async fn reach(host: &str, choice: RuntimeChoice) -> Result<Connection> {
    let socket = host.strip_prefix("unix://");
    let api = match socket {
        Some(socket) => Docker::connect_with_unix(socket, REQUEST_SECONDS, API_DEFAULT_VERSION)?,
        None => transport::client(host)?,
    };
    let greet = async {
        let api = api.negotiate_version().await?;
        anyhow::Ok((api.version().await?, api))
    };
    let (version, api) = timeout(ANSWER_TIME, greet).await.context("it does not answer")??;
    let is_podman = version.components.iter().flatten().any(|it| it.name.contains("Podman"));
    ensure!(is_podman || choice != RuntimeChoice::Podman, "the engine at {host} is not Podman");
    let podman = is_podman.then(|| socket.map(Podman::at).context("Podman needs a unix socket"));
    Ok(Connection {
        api,
        address: host.to_owned(),
        version: version.version.unwrap_or_default(),
        podman: podman.transpose()?,
    })
}

impl Connection {
    pub fn name(&self) -> &'static str {
        if self.podman.is_some() { "podman" } else { "docker" }
    }

    /// The engine's account of itself, with only the security features that it can apply.
    pub async fn info(&self) -> Result<SystemInfo> {
        let mut info = self.api.info().await?;
        let is_apparmor = |feature: &String| feature.contains("apparmor");
        if let (Some(podman), Some(features)) = (&self.podman, &mut info.security_options)
            && features.iter().any(is_apparmor)
            && !podman.applies_apparmor().await?
        {
            features.retain(|feature| !is_apparmor(feature));
        }
        Ok(info)
    }

    /// The engine's account of each live container of the daemon on `socket`.
    pub async fn inspect_all(&self, socket: &Path) -> Result<Vec<ContainerInspectResponse>> {
        let mut inspected = Vec::new();
        for id in self.containers(SOCKET_LABEL, &socket.to_string_lossy()).await? {
            match self.api.inspect_container(&id, None).await {
                // It has been destroyed since.
                Err(DockerResponseServerError { status_code: 404, .. }) => {}
                container => inspected.push(container.context("cannot inspect a container")?),
            }
        }
        // An engine fills some of the settings in only as it starts a container.
        inspected.retain(|it| it.state.as_ref().is_some_and(|state| state.pid > Some(0)));
        Ok(inspected)
    }

    /// The ids of the containers, in any state, that have a label with this value.
    pub(super) async fn containers(&self, label: &str, value: &str) -> Result<Vec<String>> {
        let filters = HashMap::from([("label", vec![format!("{label}={value}")])]);
        let listed = if let Some(podman) = &self.podman {
            podman.containers(&serde_json::to_string(&filters)?).await
        } else {
            let options = ListContainersOptionsBuilder::new().all(true).filters(&filters).build();
            let listed = self.api.list_containers(Some(options)).await;
            listed.map(|all| all.into_iter().filter_map(|it| it.id).collect()).map_err(Into::into)
        };
        listed.context("cannot list containers")
    }
}
