//! Any `emberd.toml` or `.env` is read, or is refused as invalid.

#![no_main]

#[path = "../../daemon/src/config/files.rs"]
mod files;

/// What `files` needs of its sibling, which needs the rest of the daemon.
mod layers {
    pub enum Raw {
        Text(String),
        Unquoted(String),
        Unreadable(&'static str),
        Table,
    }

    pub type Values = std::collections::BTreeMap<String, Raw>;
}

use std::fs;
use std::sync::LazyLock;

use emberd_proto::FailureKind;
use tempfile::NamedTempFile;

static FILE: LazyLock<NamedTempFile> = LazyLock::new(|| NamedTempFile::new().unwrap());

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    fs::write(FILE.path(), data).unwrap();
    for read in [files::read_toml, files::read_env] {
        if let Err(failure) = read(FILE.path()) {
            assert_eq!(failure.kind, FailureKind::Invalid, "{failure}");
        }
    }
});
