//! Programs that fetch from the index on the host.

use std::ffi::OsStr;
use std::process::Stdio;

use tokio::process::Command;
use url::Url;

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

/// `text` with each web address cut down to its host. The rest may hold the operator's token.
pub(super) fn without_tokens(text: &str) -> String {
    let (mut safe, mut rest) = (String::new(), text);
    while let Some(start) = ["http://", "https://"].iter().filter_map(|it| rest.find(it)).min() {
        let (before, url) = rest.split_at(start);
        let length = url.find(char::is_whitespace).unwrap_or(url.len());
        let length = url[..length].trim_end_matches(['`', '\'', '"', ')', ',', '.', ':']).len();
        let origin = Url::parse(&url[..length]).map(|url| url.origin().ascii_serialization());
        safe.extend([before, &origin.unwrap_or_default(), "/…"]);
        rest = &url[length..];
    }
    safe + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_keeps_only_its_host() {
        let text =
            "Failed to fetch: `https://me:pw@a.test:81/token/b/`\n(http://c.test?token). http://";
        assert_eq!(
            without_tokens(text),
            "Failed to fetch: `https://a.test:81/…`\n(http://c.test/…). /…"
        );
    }
}
