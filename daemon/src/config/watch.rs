//! The audit log, alerts and traces.

use std::path::{Path, PathBuf};
use std::time::Duration;

use emberd_proto::api::Failure;
use emberd_proto::units::MIB;

use super::Scope::Daemon;
use super::Secret;
use super::kinds::{self, Choice, Input, Kind, kind};
use super::reader::{Reader, row};

/// A URL may have a password or a token in it.
const ENDPOINT: Kind<Secret> = Kind { is_secret: true, ..kind(endpoint, kinds::KEY.show) };
const EVENTS: Kind<u32> = kinds::count::<_, 0, 1_000_000_000>();

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AuditSettings {
    pub mode: AuditMode,
    pub code: AuditCode,
    pub file: PathBuf,
    pub file_bytes: u64,
    pub files: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AuditMode {
    Off,
    On,
    /// Work is refused while the log cannot be written.
    Required,
}

/// What a record keeps of a request's code.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AuditCode {
    Hash,
    Full,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AlertSettings {
    pub webhook: Option<Secret>,
    /// The time within which events add up, and between two announcements of one alert.
    pub interval: Duration,
    pub limit_hits: u32,
    pub failed_keys: u32,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TraceSettings {
    pub endpoint: Option<Secret>,
}

impl Choice for AuditMode {
    const WORDS: &[(&str, Self)] =
        &[("on", Self::On), ("off", Self::Off), ("required", Self::Required)];
}

impl Choice for AuditCode {
    const WORDS: &[(&str, Self)] = &[("hash", Self::Hash), ("full", Self::Full)];
}

#[rustfmt::skip]
pub(super) fn audit(from: &mut Reader, state_dir: &Path) -> Result<AuditSettings, Failure> {
    Ok(AuditSettings {
        mode: from.get(row("audit.mode", Daemon, kinds::choice()), AuditMode::On)?,
        code: from.get(row("audit.code", Daemon, kinds::choice()), AuditCode::Hash)?,
        file: from.get(row("audit.file", Daemon, kinds::PATH), state_dir.join("audit.jsonl"))?,
        file_bytes: from.get(row("audit.file_size", Daemon, kinds::DISK), 64 * MIB)?,
        files: from.get(row("audit.files", Daemon, kinds::count::<_, 2, 10_000>()), 5)?,
    })
}

#[rustfmt::skip]
pub(super) fn alerts(from: &mut Reader) -> Result<AlertSettings, Failure> {
    Ok(AlertSettings {
        webhook: from.optional(row("alerts.webhook", Daemon, ENDPOINT))?,
        interval: from.get(row("alerts.interval", Daemon, kinds::SECONDS), Duration::from_mins(1))?,
        limit_hits: from.get(row("alerts.limit_hits", Daemon, EVENTS), 20)?,
        failed_keys: from.get(row("alerts.failed_keys", Daemon, EVENTS), 10)?,
    })
}

pub(super) fn traces(from: &mut Reader) -> Result<TraceSettings, Failure> {
    Ok(TraceSettings { endpoint: from.optional(row("traces.endpoint", Daemon, ENDPOINT))? })
}

fn endpoint(input: &Input) -> Result<Secret, String> {
    let uri = input.text.parse::<hyper::Uri>().ok().filter(|_| url::Url::parse(input.text).is_ok());
    match uri.as_ref().and_then(|uri| uri.scheme_str()) {
        Some("http" | "https") => Ok(Secret(input.text.into())),
        _ => Err("expected a URL such as http://127.0.0.1:4318".into()),
    }
}
