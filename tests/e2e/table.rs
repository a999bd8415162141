//! Programs kept in TOML tables, and a way to check many of them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use emberd_proto::Script;
use serde::Deserialize;
use serde::de::DeserializeOwned;

/// A request, as a table gives it.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Program {
    pub(crate) code: String,
    /// Saves the code with one byte for each character, and so not as UTF-8.
    pub(crate) latin1: bool,
    pub(crate) stdin: String,
    pub(crate) stdin_repeats: Option<usize>,
    pub(crate) args: Vec<String>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) files: BTreeMap<String, String>,
    pub(crate) profile: Option<String>,
    pub(crate) timeout: Option<f64>,
    pub(crate) memory_mb: Option<u64>,
}

impl Program {
    pub(crate) fn source(&self) -> Vec<u8> {
        if self.latin1 {
            self.code.chars().map(|character| u8::try_from(character).unwrap()).collect()
        } else {
            self.code.clone().into_bytes()
        }
    }

    pub(crate) fn input(&self) -> String {
        self.stdin.repeat(self.stdin_repeats.unwrap_or(1))
    }

    pub(crate) fn script(&self) -> Script {
        let mut script = Script::new(self.source()).stdin(self.input()).args(&self.args);
        script.request.env.extend(self.env.clone());
        script.request.profile.clone_from(&self.profile);
        script.request.timeout = self.timeout.map(Duration::from_secs_f64);
        script.request.memory_bytes = self.memory_mb.map(|megabytes| megabytes << 20);
        self.files.iter().fold(script, |script, (path, data)| script.file(path, data))
    }
}

/// The tables of a TOML file, by name.
pub(crate) fn parse<T: DeserializeOwned>(toml: &str) -> BTreeMap<String, T> {
    let tables: BTreeMap<String, T> = toml::from_str(toml).unwrap();
    assert!(!tables.is_empty());
    tables
}

/// Checks a few entries at a time, and fails with the faults of them all.
#[track_caller]
pub(crate) fn check_all<T: Sync>(
    entries: &BTreeMap<String, T>,
    faults_of: impl Fn(&str, &T) -> Vec<String> + Sync,
) {
    let next = AtomicUsize::new(0);
    let work = || {
        let mut faults = Vec::new();
        while let Some((name, entry)) = entries.iter().nth(next.fetch_add(1, Ordering::Relaxed)) {
            faults.extend(faults_of(name, entry).iter().map(|fault| format!("[{name}] {fault}")));
        }
        faults
    };
    let faults = thread::scope(|scope| {
        [(); 3].map(|()| scope.spawn(work)).map(|worker| worker.join().unwrap()).concat()
    });
    assert!(faults.is_empty(), "{} faults:\n\n{}", faults.len(), faults.join("\n\n"));
}
