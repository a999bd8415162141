//! Packages without wheels. Their build runs their code, so it happens in a sandbox that reaches
//! only the index and has a cache of its own. Only wheels come out, for this environment alone.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::json;
use url::Url;

use super::build::{Build, in_tree, is_file_named};
use super::target::UV;
use super::tree;
use super::uv::Uv;
use crate::config::{Index, Packages, SourceBuilds};
use crate::types::{AllowList, Rule};

const INDEX_FOLDER: &str = "/.emberd/index";
const CERTIFICATES: &str = "/.emberd/certificates.pem";
const SYSTEM_CERTIFICATES: [&str; 2] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"];
const MAX_WHEELS: usize = 200;

/// Adds the wheels that are lacking, as uv has said in `why`, to its folder of them.
pub(super) async fn build_wheels(
    build: &Build,
    uv: &Uv<'_>,
    preferred: &str,
    why: anyhow::Error,
) -> Result<()> {
    if uv.settings.source_builds == SourceBuilds::Off {
        return Err(anyhow!("{why}\n`packages.source_builds` is off"));
    }
    let mut build_sandbox = build.target.build_sandbox.clone().showing(uv.program, UV);
    let env = match &uv.settings.index {
        Index::Folder(folder) => {
            build_sandbox = build_sandbox.showing(folder, INDEX_FOLDER);
            json!({"UV_FIND_LINKS": INDEX_FOLDER, "UV_OFFLINE": "1"})
        }
        Index::Url(url) => {
            let url = Url::parse(url.expose())?;
            ensure!(
                url.username().is_empty() && url.password().is_none() && url.query().is_none(),
                "{why}\nnothing is built from source, since its code could read the index's password"
            );
            build_sandbox.spec.network = index_hosts(&url).await?.into();
            let mut env = json!({"UV_DEFAULT_INDEX": url.as_str()});
            if let Some(bundle) = certificates(uv.settings) {
                build_sandbox = build_sandbox.showing(&bundle, CERTIFICATES);
                env["SSL_CERT_FILE"] = CERTIFICATES.into();
            }
            env
        }
    };
    build.progress.say("building from source, in a sandbox");
    let (wanted, constraints) = (build.wanted.brief(), build.wanted.constraints_file());
    let order =
        json!({"wanted": wanted, "constraints": constraints, "preferred": preferred, "env": env});
    let script = include_str!("python/build_wheels.py");
    let archive = build_sandbox.run(script, order.to_string().as_bytes()).await?;
    let built = uv.folder.join("built");
    let mut names = 0..MAX_WHEELS;
    tree::make_folder(&built)?;
    let is_wheel = move |name: &Path| is_file_named(name, "whl") && names.next().is_some();
    in_tree(&built, move |built| tree::unpack(archive, built, is_wheel)).await?;
    for entry in tree::entries(&built) {
        let (name, _) = entry?;
        // A wheel that the base has is in its lock, by its hash.
        if !uv.wheels.join(&name).exists() {
            std::fs::rename(built.join(&name), uv.wheels.join(name))?;
        }
    }
    Ok(())
}

/// The index's host and, for the public index, the host of its files. Their addresses are listed
/// too, since an operator's index may well have a private one.
async fn index_hosts(index: &Url) -> Result<AllowList> {
    let (host, port) = index.host_str().zip(index.port_or_known_default()).context("no host")?;
    let mut rules = vec![format!("{host}:{port}")];
    rules.extend((host == "pypi.org").then(|| "files.pythonhosted.org:443".into()));
    for name in rules.clone() {
        let addresses = tokio::net::lookup_host(name).await.into_iter().flatten();
        rules.extend(addresses.map(|address| address.to_string()));
    }
    let rules: Result<Vec<Rule>, _> = rules.iter().map(|rule| rule.parse()).collect();
    Ok(AllowList::new("a source build", rules.map_err(anyhow::Error::msg)?))
}

/// What uv on the host trusts.
fn certificates(settings: &Packages) -> Option<PathBuf> {
    let chosen = settings.ca_bundle.clone().or(std::env::var_os("SSL_CERT_FILE").map(Into::into));
    chosen.into_iter().chain(SYSTEM_CERTIFICATES.map(Into::into)).find(|it| Path::is_file(it))
}
