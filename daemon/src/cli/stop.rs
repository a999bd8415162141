//! `emberd stop`

use anyhow::Result;
use emberd_proto::api::StopWhen;

use super::{connect, report};
use crate::config::{self, Sources};
use crate::front::socket::SocketLock;
use crate::service;

pub(super) async fn run() -> Result<()> {
    let loaded = config::load(&Sources::default())?;
    let settings = &loaded.settings;
    loop {
        if let Some((client, _)) = connect::running(&loaded).await? {
            return Ok(client.stop(StopWhen::Always).await?);
        } else if !service::has_waiting_sessions(settings) {
            report::note(connect::none_running(&loaded));
            return Ok(());
        } else if let Some(_lock) = SocketLock::try_acquire(settings)? {
            return Ok(service::end_waiting_sessions(settings).await?);
        }
    }
}
