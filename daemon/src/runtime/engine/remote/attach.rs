//! A container's stdin and stdout, as a socket.

use std::io;
use std::sync::Arc;

use anyhow::Result;
use bollard::Docker;
use bollard::container::{AttachContainerResults, LogOutput};
use bollard::models::{ContainerCreateBody, HostConfigLogConfig};
use bollard::query_parameters::AttachContainerOptionsBuilder;
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

/// How much of the end of stderr is kept.
const KEPT_ERRORS: usize = 4096;

pub(crate) struct Attached {
    /// Closing it closes the container's stdin.
    pub(crate) stdio: UnixStream,
    pub(crate) stderr: Stderr,
}

#[derive(Clone, Default)]
pub(crate) struct Stderr(Arc<Mutex<Vec<u8>>>);

/// Has a container's stdin stay open for one client.
pub(crate) fn over_stdio(request: &mut ContainerCreateBody) {
    (request.open_stdin, request.stdin_once, request.tty) = (Some(true), Some(true), Some(false));
    // The engine would otherwise keep all that every user's program prints.
    let no_log = HostConfigLogConfig { typ: Some("none".into()), config: None };
    request.host_config.get_or_insert_default().log_config = Some(no_log);
}

impl Attached {
    /// Call it before the container starts, or its first output is lost.
    pub(crate) async fn to(api: &Docker, container: &str) -> Result<Self> {
        let all =
            AttachContainerOptionsBuilder::new().stream(true).stdin(true).stdout(true).stderr(true);
        let streams = api.attach_container(container, Some(all.build())).await?;
        let ((stdio, ours), stderr) = (UnixStream::pair()?, Stderr::default());
        tokio::spawn(relay(streams, ours, stderr.clone()));
        Ok(Self { stdio, stderr })
    }
}

/// Until either end closes. The other learns of that when its own does.
async fn relay(
    mut engine: AttachContainerResults,
    mut socket: UnixStream,
    stderr: Stderr,
) -> io::Result<()> {
    let (mut reader, mut writer) = socket.split();
    let receive = async {
        while let Some(Ok(output)) = engine.output.next().await {
            match output {
                LogOutput::StdOut { message } => writer.write_all(&message).await?,
                other => stderr.push(other.as_ref()),
            }
        }
        Ok(())
    };
    tokio::select! {
        received = receive => received,
        sent = tokio::io::copy(&mut reader, &mut engine.input) => sent.map(drop),
    }
}

impl Stderr {
    fn push(&self, bytes: &[u8]) {
        let mut kept = self.0.lock();
        kept.extend(bytes);
        let excess = kept.len().saturating_sub(KEPT_ERRORS);
        kept.drain(..excess);
    }

    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.lock()).trim().into()
    }
}
