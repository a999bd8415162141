//! `emberd restart`

use anyhow::{Result, bail};
use emberd_proto::api::{Failure, StopWhen};

use super::connect;
use crate::config::{self, Sources};

pub(super) async fn run() -> Result<()> {
    let sources = Sources::default();
    let loaded = config::load(&sources)?;
    if let Some((mut client, daemon)) = connect::running(&loaded).await? {
        client.restart(StopWhen::Always).await?;
        if !daemon.auto_started {
            if connect::running(&loaded).await?.is_none() {
                let hint = "its log says why; its sessions wait for a daemon for `restart_timeout` seconds";
                bail!(Failure::unavailable("the daemon did not start again").with_hint(hint));
            }
            return Ok(());
        }
    }
    connect::suitable(&sources, &loaded).await.map(drop)
}
