//! The one container that may write to the volume. It runs no user's code, and ends with the daemon.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use bollard::Docker;
use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, Mount, MountType, MountVolumeOptions,
};
use bollard::query_parameters::UploadToContainerOptionsBuilder;
use emberd_proto::codec::CHUNK;
use emberd_proto::units::MIB;
use futures_util::{FutureExt, StreamExt};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::time::timeout;
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::archive::{self, Copy};
use super::attach::{Attached, Stderr, over_stdio};
use crate::runtime::engine::{PYTHON, container};
use crate::runtime::system::Processors;

const TARGET: &str = "/.emberd-volume";
const ANSWER_TIME: Duration = Duration::from_mins(5);
const UPLOAD_TIME: Duration = Duration::from_hours(1);
const LONGEST_ANSWER: usize = 16 << 20;

pub(super) struct Caretaker {
    api: Docker,
    id: String,
    lines: FramedRead<UnixStream, LinesCodec>,
    stderr: Stderr,
}

#[derive(Deserialize)]
pub(super) struct Inventory {
    /// The places of the copies that are whole.
    pub(super) marks: Vec<PathBuf>,
    pub(super) processors: Processors,
}

impl Caretaker {
    /// `base` has the image and the labels.
    pub(super) async fn start(
        api: &Docker,
        base: ContainerCreateBody,
        volume: &str,
    ) -> Result<(Self, Inventory)> {
        let id = api.create_container(None, request(base, volume)).await?.id;
        let started = async {
            let Attached { stdio, stderr } = Attached::to(api, &id).await?;
            api.start_container(&id, None).await?;
            let lines = FramedRead::new(stdio, LinesCodec::new_with_max_length(LONGEST_ANSWER));
            let mut caretaker = Self { api: api.clone(), id: id.clone(), lines, stderr };
            let inventory = caretaker.answer().await?;
            Ok((caretaker, inventory))
        };
        let started = started.await;
        if started.is_err() {
            let _ = container::remove(api, &id).await;
        }
        started
    }

    pub(super) fn has_ended(&mut self) -> bool {
        self.lines.next().now_or_never().is_some()
    }

    /// See [`archive::write`].
    pub(super) async fn upload(&self, copy: Copy, earlier: Vec<Copy>) -> Result<()> {
        let (writer, reader) = tokio::io::duplex(4 * CHUNK);
        let writer = std::io::BufWriter::with_capacity(CHUNK, SyncIoBridge::new(writer));
        let written = tokio::task::spawn_blocking(move || archive::write(writer, &copy, &earlier));
        let body = bollard::body_try_stream(ReaderStream::with_capacity(reader, CHUNK));
        let options = UploadToContainerOptionsBuilder::new().path(TARGET).build();
        let api = self.api.clone().with_timeout(UPLOAD_TIME);
        api.upload_to_container(&self.id, Some(options), body).await?;
        Ok(written.await??)
    }

    /// Removes a copy, or a folder of them.
    pub(super) async fn remove(&mut self, place: &Path) -> Result<()> {
        self.order("remove", place).await
    }

    /// Records that a copy is whole, for the next [`Inventory`].
    pub(super) async fn mark(&mut self, place: &Path) -> Result<()> {
        self.order("mark", place).await
    }

    async fn order(&mut self, verb: &str, place: &Path) -> Result<()> {
        let line = serde_json::to_string(&(verb, place))? + "\n";
        self.lines.get_mut().write_all(line.as_bytes()).await?;
        self.answer().await
    }

    async fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        let line = timeout(ANSWER_TIME, self.lines.next())
            .await
            .context("its container does not answer")?;
        let line =
            line.with_context(|| format!("its container has ended: {}", self.stderr.text()))?;
        Ok(serde_json::from_str(&line?)?)
    }
}

fn request(base: ContainerCreateBody, volume: &str) -> ContainerCreateBody {
    let volume = Mount {
        typ: Some(MountType::VOLUME),
        source: Some(volume.into()),
        target: Some(TARGET.into()),
        volume_options: Some(MountVolumeOptions { no_copy: Some(true), ..Default::default() }),
        ..Default::default()
    };
    let host = HostConfig {
        mounts: Some(vec![volume]),
        auto_remove: Some(true),
        cap_drop: Some(vec!["ALL".into()]),
        // To empty a folder that is read-only.
        cap_add: Some(vec!["DAC_OVERRIDE".into()]),
        security_opt: Some(vec!["no-new-privileges".into()]),
        readonly_rootfs: Some(true),
        network_mode: Some("none".into()),
        memory: Some((256 * MIB).cast_signed()),
        ..Default::default()
    };
    let mut request = ContainerCreateBody {
        entrypoint: Some([PYTHON, "-I", "-S", "-c"].map(Into::into).into()),
        cmd: Some(vec![include_str!("caretaker.py").into()]),
        user: Some("0:0".into()),
        working_dir: Some(TARGET.into()),
        healthcheck: Some(HealthConfig { test: Some(vec!["NONE".into()]), ..Default::default() }),
        host_config: Some(host),
        ..base
    };
    over_stdio(&mut request);
    request
}
