//! A profile's secrets: values that the proxy sends for a sandbox, which has only placeholders.

use std::fs::File;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use emberd_proto::api::Failure;
use hyper::header::HeaderName;
use sha2::{Digest, Sha256};

use super::Scope::Daemon;
use super::grants::{join, list};
use super::kinds::{self, Input, Kind, kind};
use super::reader::{Reader, row};
use super::{Origin, Secret};
use crate::types::Rule;

/// A shorter value would be masked wherever it came up by chance, and that would give it away.
const LENGTHS: RangeInclusive<usize> = 8..=8192;

const VARIABLE: Kind<String> = Kind { is_secret: true, ..kind(variable, String::clone) };
const HOSTS: Kind<Vec<Rule>> = kind(|input| list(input, host), |hosts| join(hosts));
const HEADERS: Kind<Vec<HeaderName>> = kind(|input| list(input, header), |names| join(names));

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SecretGrant {
    /// The sandbox's variable.
    pub name: String,
    /// What that holds. It is the same for every daemon, so it outlasts a restart.
    pub placeholder: String,
    source: Source,
    pub hosts: Vec<Rule>,
    /// `None`: any.
    pub headers: Option<Vec<HeaderName>>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Source {
    /// A client reads the settings too, and need not have the variable.
    Variable(Option<(Secret, Origin)>),
    File(PathBuf),
}

pub(super) fn read(from: &mut Reader, profile: &str) -> Result<Vec<SecretGrant>, Failure> {
    let parent = format!("profiles.{profile}.secrets");
    from.tables(&parent, &VARIABLE)?.into_iter().map(|name| read_one(from, &parent, name)).collect()
}

fn read_one(from: &mut Reader, parent: &str, name: String) -> Result<SecretGrant, Failure> {
    let key = |field: &str| format!("{parent}.{name}.{field}");
    let lacks = |what: &str| Failure::invalid(format!("`[{parent}.{name}]` needs {what}"));
    let variable = from.optional(row(key("from_env"), Daemon, VARIABLE))?;
    let file = from.optional(row(key("from_file"), Daemon, kinds::PATH))?;
    let hosts = from.get(row(key("hosts"), Daemon, HOSTS), Vec::new())?;
    let headers = from.optional(row(key("headers"), Daemon, HEADERS))?;
    let source = match (variable, file) {
        (Some(variable), None) => Source::Variable(from.foreign_variable(&variable)),
        (None, Some(file)) => Source::File(file),
        _ => return Err(lacks("one of `from_env` and `from_file`")),
    };
    if hosts.is_empty() {
        return Err(lacks("the `hosts` that its value may be sent to"));
    }
    // With its hash, no name's placeholder is the start of another's.
    let placeholder = format!("emberd_secret_{name}_{}", hex::encode(&Sha256::digest(&name)[..4]));
    Ok(SecretGrant { name, placeholder, source, hosts, headers })
}

impl SecretGrant {
    /// The value as it is now. No error quotes any of it.
    pub fn value(&self) -> Result<Secret> {
        let text = match &self.source {
            Source::Variable(found) => {
                found.as_ref().context("its `from_env` variable is not set")?.0.expose().into()
            }
            Source::File(file) => {
                read_start(file).with_context(|| format!("cannot read {}", file.display()))?
            }
        };
        let (value, (least, most)) = (text.trim(), LENGTHS.into_inner());
        let is_plain = value.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ');
        ensure!(is_plain, "its value goes in a header, so it must be one line of ASCII");
        ensure!(LENGTHS.contains(&value.len()), "its value must have {least} to {most} characters");
        Ok(Secret(value.into()))
    }

    pub fn as_seen_inside(&self) -> String {
        format!("{} (for {})", self.name, join(&self.hosts))
    }

    /// The file that holds the value, if one does.
    pub fn file(&self) -> Option<&Path> {
        match &self.source {
            Source::File(file) | Source::Variable(Some((_, Origin::EnvFile(file)))) => Some(file),
            Source::Variable(_) => None,
        }
    }
}

/// More than a value can be, in any encoding.
fn read_start(file: &Path) -> std::io::Result<String> {
    let mut bytes = Vec::new();
    File::open(file)?.take(4 * *LENGTHS.end() as u64).read_to_end(&mut bytes)?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into())
}

fn variable(input: &Input) -> Result<String, String> {
    let name = input.text;
    let is_name = name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    is_name
        .then(|| name.into())
        .ok_or_else(|| "expected a variable's name, such as API_TOKEN".into())
}

fn host(text: &str) -> Result<Rule, String> {
    let rule = Some(text.parse()?).filter(Rule::is_specific);
    rule.ok_or_else(|| "name the hosts; a secret is not sent to `*` or to a range".into())
}

fn header(text: &str) -> Result<HeaderName, String> {
    text.parse().map_err(|_| "expected a header's name, such as Authorization".into())
}
