//! Where an engine may be listening.

use std::path::{Path, PathBuf};
use std::{env, fs};

use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::config::RuntimeChoice;
use crate::platform;

pub(super) const SYSTEM_DOCKER: &str = "unix:///var/run/docker.sock";
/// Docker Desktop's, whose containers are in a virtual machine.
const DESKTOP_CONTEXT: &str = "desktop-linux";

/// The address of a Docker context.
#[derive(Debug, PartialEq)]
enum Context {
    Local(String),
    Remote(String),
}

/// The addresses to try for `choice`, in order.
pub(super) fn candidates(choice: RuntimeChoice) -> Vec<String> {
    if let Some(host) = variable("DOCKER_HOST") {
        return vec![host];
    }
    let context = config_folder().and_then(|it| of_context(&it, variable("DOCKER_CONTEXT")));
    let (local, remote) = match context {
        Some(Context::Local(host)) => (Some(host), None),
        Some(Context::Remote(host)) => (None, Some(host)),
        None => (None, None),
    };
    let user_folder = dirs::runtime_dir().filter(|_| !nix::unistd::geteuid().is_root());
    let mut all = in_order(choice, local, user_folder.as_deref());
    // On Linux, `auto` would only pass it over.
    all.extend(remote.filter(|_| choice == RuntimeChoice::Docker || !platform::IS_LINUX));
    all
}

/// That of Docker's own client.
pub(super) fn config_folder() -> Option<PathBuf> {
    variable("DOCKER_CONFIG").map(PathBuf::from).or_else(|| Some(dirs::home_dir()?.join(".docker")))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn in_order(choice: RuntimeChoice, context: Option<String>, user: Option<&Path>) -> Vec<String> {
    use RuntimeChoice::{Docker, Podman};
    let rootless = |name| user.map(|folder| format!("unix://{}", folder.join(name).display()));
    let all = [
        (Docker, context),
        (Docker, Some(SYSTEM_DOCKER.to_owned())),
        (Podman, rootless("podman/podman.sock")),
        (Podman, Some("unix:///run/podman/podman.sock".to_owned())),
        (Docker, rootless("docker.sock")),
    ];
    let is_wanted = |engine| engine == choice || !matches!(choice, Docker | Podman);
    all.into_iter().filter_map(|(engine, host)| host.filter(|_| is_wanted(engine))).collect()
}

/// The context that is `named`, or else current. One over TCP is left out: it has certificates of its own.
fn of_context(config: &Path, named: Option<String>) -> Option<Context> {
    let read = |path: &str, pointer: &str| {
        let json: Value = serde_json::from_slice(&fs::read(config.join(path)).ok()?).ok()?;
        json.pointer(pointer)?.as_str().map(str::to_owned)
    };
    let name = named.or_else(|| read("config.json", "/currentContext"))?;
    let file = format!("contexts/meta/{}/meta.json", hex::encode(Sha256::digest(&name)));
    let host = read(&file, "/Endpoints/docker/Host")?;
    match host.split_once("://")?.0 {
        "unix" if name != DESKTOP_CONTEXT => Some(Context::Local(host)),
        "unix" | "ssh" => Some(Context::Remote(host)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_choice_has_its_own_engines_sockets() {
        let of = |choice| in_order(choice, Some("context".into()), Some(Path::new("/u")));
        assert_eq!(of(RuntimeChoice::Docker), ["context", SYSTEM_DOCKER, "unix:///u/docker.sock"]);
        let podman = ["unix:///u/podman/podman.sock", "unix:///run/podman/podman.sock"];
        assert_eq!(of(RuntimeChoice::Podman), podman);
        assert_eq!(of(RuntimeChoice::Auto).len(), 5);
    }

    #[test]
    fn a_context_is_known_for_local_or_remote() {
        let config = tempfile::tempdir().unwrap();
        let contexts = [("near", "unix:///a"), ("far", "ssh://b"), (DESKTOP_CONTEXT, "unix:///c")];
        for (name, host) in contexts {
            let id = hex::encode(Sha256::digest(name));
            let folder = config.path().join("contexts/meta").join(id);
            fs::create_dir_all(&folder).unwrap();
            let meta = serde_json::json!({"Name": name, "Endpoints": {"docker": {"Host": host}}});
            fs::write(folder.join("meta.json"), meta.to_string()).unwrap();
        }
        fs::write(config.path().join("config.json"), r#"{"currentContext": "near"}"#).unwrap();
        assert_eq!(of_context(config.path(), None), Some(Context::Local("unix:///a".into())));
        for (name, host) in &contexts[1..] {
            let found = of_context(config.path(), Some((*name).into()));
            assert_eq!(found, Some(Context::Remote((*host).into())));
        }
        assert_eq!(of_context(config.path(), Some("default".into())), None);
    }
}
