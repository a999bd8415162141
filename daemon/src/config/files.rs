//! Reads `emberd.toml` and `.env` into names and unparsed values.
//!
//! No message here quotes a line, since any line may hold a secret.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use emberd_proto::Failure;
use emberd_proto::units::{MIB, Size};

use super::layers::{Raw, Values};

const MAX_FILE_BYTES: u64 = MIB;

pub(super) fn read_toml(path: &Path) -> Result<Values, Failure> {
    let text = read_text(path)?;
    let table = text.parse::<toml::Table>().map_err(|error| {
        let line = line_at(text.as_bytes(), error.span().map_or(0, |span| span.start));
        let (path, problem) = (path.display(), error.message());
        Failure::invalid(format!("line {line} of {path} is not valid TOML: {problem}"))
    })?;
    let mut values = Values::new();
    flatten("", table, &mut values);
    Ok(values)
}

fn flatten(prefix: &str, table: toml::Table, values: &mut Values) {
    for (name, value) in table {
        let key = format!("{prefix}{name}");
        let raw = match value {
            toml::Value::String(text) => Raw::Text(text),
            toml::Value::Table(members) => {
                flatten(&format!("{key}."), members, values);
                Raw::Table
            }
            toml::Value::Array(items) => {
                let words: Option<Vec<_>> = items.iter().map(toml::Value::as_str).collect();
                let list = words.map(|words| Raw::Unquoted(words.join(", ")));
                list.unwrap_or(Raw::Unreadable("a list holds only text in quotes"))
            }
            scalar => Raw::Unquoted(scalar.to_string()),
        };
        values.insert(key, raw);
    }
}

/// Each line is parsed alone, so that one meant for another program can neither fail nor, with an
/// open quote, swallow ours.
pub(super) fn read_env(path: &Path) -> Result<Values, Failure> {
    Ok(read_text(path)?.lines().filter_map(env_line).collect())
}

fn env_line(line: &str) -> Option<(String, Raw)> {
    let line = line.trim();
    let line = line.strip_prefix("export ").map_or(line, str::trim_start);
    let end = line.find(|c: char| c == '=' || c == ':' || c == '#' || c.is_whitespace());
    let (name, rest) = line.split_at(end.unwrap_or(line.len()));
    if name.is_empty() {
        return None;
    }
    let value = rest.trim_start_matches([' ', '\t', '=']);
    let uncommented = value.split_once(" #").map_or(value, |(value, _)| value);
    // Expanding it would silently cut a key such as `ab$cd` short.
    let raw = if !value.starts_with(['\'', '#']) && uncommented.contains('$') {
        Raw::Unreadable("`$` is not expanded; to keep it, put the value in single quotes")
    } else if let Some(Ok((_, value))) = dotenvy::from_read_iter(line.as_bytes()).next() {
        Raw::Text(value)
    } else {
        Raw::Unreadable(
            "expected NAME=VALUE on one line, with quotes around a value that has spaces",
        )
    };
    Some((name.into(), raw))
}

fn read_text(path: &Path) -> Result<String, Failure> {
    let name = path.display();
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| Failure::invalid(format!("cannot read {name}: {error}")))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        let limit = Size(MAX_FILE_BYTES);
        return Err(Failure::invalid(format!("{name} is over the limit of {limit} for settings")));
    }
    let text = str::from_utf8(&bytes).map_err(|error| {
        let line = line_at(&bytes, error.valid_up_to());
        Failure::invalid(format!("line {line} of {name} is not UTF-8"))
            .with_hint("save the file as UTF-8")
    })?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

fn line_at(text: &[u8], offset: usize) -> usize {
    text[..offset.min(text.len())].split(|&byte| byte == b'\n').count()
}
