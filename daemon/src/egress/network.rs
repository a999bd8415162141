//! What a container may reach, and what it is given to do so.

use std::fmt;
use std::sync::Arc;

use emberd_proto::link::{Mount, PROXY_PORT};

use super::Authority;
use crate::config::SecretGrant;
use crate::types::AllowList;

const BUNDLE: &str = "/.emberd/certificates.pem";
/// Each names the roots to one family of clients.
const BUNDLE_VARIABLES: [&str; 5] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
];

/// The default reaches nothing, and has no proxy.
#[derive(Debug, Clone, Default)]
pub struct Network {
    pub allowed: AllowList,
    pub secrets: Option<Secrets>,
}

#[derive(Clone)]
pub struct Secrets {
    pub grants: Arc<[SecretGrant]>,
    pub authority: Arc<Authority>,
}

impl Network {
    /// The variables that send a program's HTTP clients to the proxy, and the secrets' placeholders.
    pub fn environment(&self) -> Vec<(String, String)> {
        if self.allowed.is_empty() {
            return Vec::new();
        }
        let url = format!("http://127.0.0.1:{PROXY_PORT}");
        // These stay the sandbox's own, unless the operator has granted the host's.
        let own =
            ["localhost", "127.0.0.1", "::1"].into_iter().filter(|it| !self.allowed.names(it));
        let own = own.collect::<Vec<_>>().join(",");
        let mut variables = Vec::new();
        for (name, value) in [("http_proxy", &url), ("https_proxy", &url), ("no_proxy", &own)] {
            variables.extend([name.to_owned(), name.to_uppercase()].map(|it| (it, value.clone())));
        }
        if let Some(Secrets { grants, .. }) = &self.secrets {
            variables.extend(BUNDLE_VARIABLES.map(|name| (name.into(), BUNDLE.into())));
            variables.extend(grants.iter().map(|it| (it.name.clone(), it.placeholder.clone())));
        }
        variables
    }

    /// The roots that its sandboxes trust, where they are not the image's.
    pub fn mount(&self) -> Option<Mount> {
        let source = self.secrets.as_ref()?.authority.bundle.to_string_lossy().into_owned();
        Some(Mount { source, target: BUNDLE.into(), writable: false, as_owner: false })
    }
}

impl From<AllowList> for Network {
    fn from(allowed: AllowList) -> Self {
        Self { allowed, secrets: None }
    }
}

impl fmt::Debug for Secrets {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(self.grants.iter().map(|it| &it.name)).finish()
    }
}
