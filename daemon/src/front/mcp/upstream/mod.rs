//! `emberd mcp --tools`: other MCP servers, whose tools are functions in cells.
//!
//! `config` reads the file, each `server` keeps its connection and its `function`s, and `api` offers
//! those to each cell. All of it runs in the `emberd mcp` process, so neither the daemon nor a
//! sandbox sees a credential.

mod api;
mod config;
mod function;
mod http;
mod jsonc;
mod search;
mod server;

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use futures_util::future::join_all;

pub use self::api::WithFunctions;
use self::server::Server;
use crate::tls::Trust;

pub struct Upstreams(Vec<Arc<Server>>);

impl Upstreams {
    /// Fails only where the file itself is wrong. The servers start in the background.
    pub fn start(file: &Path, trust: &Trust) -> Result<Self> {
        let mut servers: Vec<Arc<Server>> = Vec::new();
        for (name, entry) in config::read(file)? {
            let is_taken = |prefix: &str| servers.iter().any(|other| other.prefix == prefix);
            let prefix = function::unique(function::identifier(&name), is_taken);
            servers.push(Arc::new(Server::new(name, prefix, entry, trust.clone())));
        }
        for server in &servers {
            let server = server.clone();
            tokio::spawn(async move { server.connect().await });
        }
        Ok(Self(servers))
    }

    pub async fn stop(&self) {
        join_all(self.0.iter().map(|server| server.stop())).await;
    }
}
