//! Loads settings on a made-up machine whose folders are temporary.

mod documents;
mod files;
mod precedence;
mod values;

use std::fs;
use std::path::PathBuf;

use emberd_proto::units::GIB;
use tempfile::TempDir;

use super::*;

const USER_FILE: &str = "home/emberd.toml";
const SYSTEM_FILE: &str = "etc/emberd.toml";

struct Setup {
    root: TempDir,
    machine: Machine,
    sources: Sources,
}

fn client() -> Setup {
    let root = tempfile::tempdir().unwrap();
    let machine = Machine {
        variables: [].into(),
        working_dir: root.path().into(),
        home: Some("/home/me".into()),
        config_dirs: vec![root.path().join("home"), root.path().join("etc")],
        socket_dir: "/run/user/7/emberd".into(),
        state_dir: "/home/me/.cache/emberd".into(),
        memory_bytes: Some(8 * GIB),
    };
    Setup { root, machine, sources: Sources::default() }
}

fn server() -> Setup {
    Setup { sources: Sources { serve: true, ..Sources::default() }, ..client() }
}

impl Setup {
    fn set(mut self, name: &str, value: &str) -> Self {
        self.machine.variables.insert(name.into(), value.into());
        self
    }

    fn flag(mut self, key: &'static str, value: &str) -> Self {
        self.sources.flags.push((key, value.into()));
        self
    }

    fn file(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
        self
    }

    fn toml(self, text: &str) -> Self {
        self.file(USER_FILE, text)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn load(&self) -> Loaded {
        load_on(&self.machine, &self.sources).unwrap()
    }

    fn settings(&self) -> Settings {
        self.load().settings
    }

    fn value(&self, key: &str) -> String {
        self.load().entry(key).unwrap().value.clone()
    }

    /// The message and the hint, with paths that start at the temporary folder.
    fn error(&self) -> String {
        let failure = load_on(&self.machine, &self.sources).unwrap_err();
        let text = format!("{} | {}", failure.message, failure.hint.unwrap_or_default());
        text.replace(&format!("{}/", self.root.path().display()), "")
    }

    #[track_caller]
    fn fails_with(&self, expected: &str) {
        let error = self.error();
        assert!(error.contains(expected), "{error}");
    }
}
