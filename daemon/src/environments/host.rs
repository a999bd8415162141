//! Programs that fetch from the index on the host.

use std::ffi::OsStr;
use std::process::Stdio;

use tokio::process::Command;

use crate::config::Packages;

/// What a program gets of the daemon's environment: how to reach the index, and no other option.
const PASSED_ON: [&str; 15] = [
    "HOME",
    "PATH",
    "NETRC",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "SSL_CLIENT_CERT",
    "UV_HTTP_TIMEOUT",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
    "http_proxy",
    "https_proxy",
    "all_proxy",
    "no_proxy",
];

/// A command that honours the operator's proxy and certificates, and dies when it is dropped.
pub(super) fn command(program: impl AsRef<OsStr>, settings: &Packages) -> Command {
    let mut command = Command::new(program);
    let passed_on = PASSED_ON.iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
    command.env_clear().envs(passed_on).stdin(Stdio::null()).kill_on_drop(true);
    if let Some(bundle) = &settings.ca_bundle {
        command.env("SSL_CERT_FILE", bundle);
    }
    command
}
