//! Where Podman's copy of Docker's API falls short, its own API.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::body::{Body, Bytes, to_bytes};
use hyper::client::conn::http1;
use hyper::{Method, Request, header};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::UnixStream;
use tokio::time::timeout;

const REQUEST_TIME: Duration = Duration::from_mins(2);
const MAX_ANSWER_BYTES: usize = 64 << 20;

#[derive(Debug, Clone)]
pub(super) struct Podman {
    socket: PathBuf,
}

impl Podman {
    pub(super) fn at(socket: &str) -> Self {
        Self { socket: socket.into() }
    }

    /// Podman has states that Docker's listing cannot hold, and one would fail all of it.
    pub(super) async fn containers(&self, filters: &str) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Listed {
            #[serde(rename = "Id")]
            id: String,
        }
        let filters = utf8_percent_encode(filters, NON_ALPHANUMERIC);
        let path = format!("containers/json?all=true&filters={filters}");
        let answer = self.call(Method::GET, &path, String::new()).await?;
        let listed: Vec<Listed> = serde_json::from_slice(&answer)?;
        Ok(listed.into_iter().map(|container| container.id).collect())
    }

    /// Podman 4 lacks Docker's route for this.
    pub(super) async fn set_limits(&self, id: &str, memory: i64, tasks: i64) -> Result<()> {
        let resources = json!({
            "memory": {"limit": memory, "swap": memory},
            "pids": {"limit": tasks},
        });
        let path = format!("containers/{id}/update");
        self.call(Method::POST, &path, resources.to_string()).await.map(drop)
    }

    /// Docker's route tells only whether the host has AppArmor. Without root, Podman cannot use it.
    pub(super) async fn applies_apparmor(&self) -> Result<bool> {
        let answer = self.call(Method::GET, "info", String::new()).await?;
        let info: Value = serde_json::from_slice(&answer)?;
        let applies = info["host"]["security"]["apparmorEnabled"].as_bool();
        applies.context("Podman does not say whether it uses AppArmor")
    }

    async fn call(&self, method: Method, path: &str, body: String) -> Result<Bytes> {
        let request = Request::builder()
            .method(method)
            .uri(format!("/v4.3.0/libpod/{path}"))
            .header(header::HOST, "podman")
            .header(header::CONTENT_TYPE, "application/json")
            .body(Body::from(body))?;
        let exchange = async {
            let stream = UnixStream::connect(&self.socket).await?;
            let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            let (head, body) = sender.send_request(request).await?.into_parts();
            let answer = to_bytes(Body::new(body), MAX_ANSWER_BYTES).await?;
            let text = String::from_utf8_lossy(&answer);
            ensure!(head.status.is_success(), "Podman answered {}: {}", head.status, text.trim());
            Ok(answer)
        };
        timeout(REQUEST_TIME, exchange).await.context("Podman does not answer")?
    }
}
