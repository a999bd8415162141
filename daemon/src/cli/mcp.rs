//! `emberd mcp`

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use emberd_proto::api::{Cell, Event, SessionOptions, Step};

use super::remote_api::RemoteApi;
use super::report;
use super::stdio::Stdin;
use crate::config::Sources;
use crate::front::mcp;
use crate::service::Api;

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// The kind of sandbox to use
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// Limit each sandbox's memory
    #[arg(long, value_name = "MB", allow_negative_numbers = true)]
    memory: Option<String>,
    #[command(flatten)]
    folders: super::folders::Args,
    /// Read settings from this file of NAME=VALUE lines
    #[arg(long, value_name = "FILE")]
    env_file: Option<PathBuf>,
    /// Make the tools of the MCP servers in this `mcpServers` file functions in cells
    #[arg(long, value_name = "FILE")]
    tools: Option<PathBuf>,
}

pub(super) async fn run(args: Args) -> Result<()> {
    let sources = Sources::with_flags([("profile", args.profile), ("memory", args.memory)]);
    let mut sources = Sources { env_file: args.env_file, ..sources };
    let loaded = args.folders.load(&mut sources)?;
    let profile = loaded.settings.profile.clone();
    let upstreams = args.tools.map(|file| mcp::Upstreams::start(&file, &loaded.settings.trust));
    let upstreams = upstreams.transpose()?.map(Arc::new);
    let api = Arc::new(RemoteApi::new(sources, loaded));
    tokio::spawn(warm_up(api.clone(), profile));
    let Some(upstreams) = upstreams else {
        return Box::pin(mcp::serve_stdio(api, None, Stdin::default())).await;
    };
    let api = Arc::new(mcp::WithFunctions { api, upstreams: upstreams.clone() });
    let served = Box::pin(mcp::serve_stdio(api, Some(upstreams.clone()), Stdin::default())).await;
    upstreams.stop().await;
    served
}

/// Starts the daemon and builds the profile while the model is still thinking.
async fn warm_up(api: Arc<dyn Api>, profile: Option<String>) {
    let create = Some(SessionOptions { profile, ..SessionOptions::default() });
    let mut call = api.start(Cell { create, ..Cell::default() });
    loop {
        match call.next().await {
            Ok(Step::Event(Event::Progress(line))) => report::note(line),
            Ok(Step::Event(_)) => {}
            Ok(Step::Done(_)) => return,
            Err(failure) => {
                report::error(&failure.into());
                return;
            }
        }
    }
}
