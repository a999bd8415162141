//! Sends JSON to a server that the operator has named.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;
use ureq::Agent;

use crate::tls::Trust;

const TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Endpoint {
    agent: Agent,
    /// It may hold a secret, so no error quotes it.
    url: String,
}

impl Endpoint {
    pub(super) fn new(url: String, trust: &Trust) -> Result<Self> {
        let config = Agent::config_builder().timeout_global(Some(TIMEOUT));
        let config = config.proxy(None).max_redirects(0).http_status_as_error(false);
        Ok(Self { agent: config.tls_config(trust.for_ureq()?).build().into(), url })
    }

    pub(super) fn post(&self, body: &Value) -> Result<()> {
        let request = self.agent.post(&self.url).content_type("application/json");
        let status = request.send(body.to_string())?.status();
        ensure!(status.is_success(), "the server answered {status}");
        Ok(())
    }
}
