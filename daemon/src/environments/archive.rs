//! Environments as one tar archive, for a host that cannot reach an index.
//!
//! ```text
//! emberd-environments.json   the format's version, the records and the locks
//! trees/ID/…                 each environment
//! tools/…                    uv and ruff, whose hashes are checked when they are used
//! end                        shows that nothing was cut off
//! ```

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::requirements::Requirements;
use super::store::{self, Record, Store};
use super::tree;

const FORMAT: u64 = 1;
const CONTENTS: &str = "emberd-environments.json";
const END: &str = "end";

#[derive(Serialize, Deserialize)]
struct Contents {
    format: u64,
    /// By key.
    records: BTreeMap<String, Record>,
    /// By environment.
    locks: BTreeMap<String, String>,
}

/// Writes the environments with these `ids`.
pub fn export(store: &Store, ids: &[String], output: impl Write) -> Result<()> {
    let mut records: BTreeMap<_, _> = store.records()?.into_iter().collect();
    records.retain(|_, record| ids.contains(&record.environment));
    let locks = ids.iter().map(|id| Ok((id.clone(), store.lock(id)?.to_string())));
    let contents = Contents { format: FORMAT, records, locks: locks.collect::<Result<_>>()? };

    let mut archive = tar::Builder::new(output);
    archive.mode(tar::HeaderMode::Deterministic);
    archive.sparse(false);
    append(&mut archive, CONTENTS, &serde_json::to_vec(&contents)?)?;
    for id in ids {
        let held = store.hold(id).with_context(|| format!("{id} has been removed"))?;
        archive.append_dir_all(format!("trees/{id}"), &held.path)?;
    }
    for tool in fs::read_dir(store.tools()).into_iter().flatten() {
        let tool = tool?;
        let name = Path::new("tools").join(tool.file_name());
        archive.append_file(name, &mut File::open(tool.path())?)?;
    }
    append(&mut archive, END, b"")?;
    Ok(archive.into_inner()?.flush()?)
}

fn append(archive: &mut tar::Builder<impl Write>, name: &str, contents: &[u8]) -> Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_size(contents.len() as u64);
    header.set_mode(0o644);
    Ok(archive.append_data(&mut header, name, contents)?)
}

/// Adds an archive's environments, or none of them if it is damaged. Returns their number.
pub fn import(store: &Store, input: impl Read) -> Result<usize> {
    let scratch = store.scratch()?;
    let mut archive = tar::Archive::new(input);
    let mut entries = archive.entries()?;
    let first = entries.next().and_then(Result::ok);
    let first = first.filter(|entry| *entry.path_bytes() == *CONTENTS.as_bytes());
    let contents = read_contents(first.context("`emberd env export` did not write it")?)?;
    for entry in entries {
        unpack(entry.context("it is damaged or cut short")?, scratch.path())?;
    }
    ensure!(scratch.path().join(END).exists(), "it is cut short");

    let mut held = Vec::new();
    for (id, lock) in &contents.locks {
        held.push(store.commit(id, &scratch.path().join("trees").join(id))?);
        store.write_lock(id, &Requirements::parse([lock])?)?;
    }
    contents.records.iter().try_for_each(|(key, record)| store.write_record(key, record))?;
    fs::create_dir_all(store.tools())?;
    for tool in fs::read_dir(scratch.path().join("tools")).into_iter().flatten() {
        let tool = tool?;
        fs::rename(tool.path(), store.tools().join(tool.file_name()))?;
    }
    Ok(held.len())
}

fn read_contents(entry: impl Read) -> Result<Contents> {
    let json: serde_json::Value = serde_json::from_reader(entry).context("it is damaged")?;
    let format = &json["format"];
    ensure!(*format == FORMAT, "its format is version {format}, and this emberd reads {FORMAT}");
    let contents: Contents = serde_json::from_value(json).context("it is damaged")?;
    let is_sound =
        contents.locks.keys().chain(contents.records.keys()).all(|it| store::is_name(it))
            && contents.records.values().all(|it| contents.locks.contains_key(&it.environment));
    ensure!(is_sound, "it is damaged");
    Ok(contents)
}

fn unpack(entry: tar::Entry<impl Read>, folder: &Path) -> Result<()> {
    let (name, kind, mode) =
        (entry.path()?.into_owned(), entry.header().entry_type(), entry.header().mode()?);
    let stays_inside = name.components().all(|part| matches!(part, Component::Normal(_)));
    let is_plain = stays_inside && (kind.is_dir() || kind.is_file());
    ensure!(is_plain, "{} is no plain file within the archive", name.display());
    let path = folder.join(name);
    if kind.is_dir() {
        return Ok(tree::make_folder(&path)?);
    }
    tree::write(&path, entry)?;
    Ok(tree::keep_only_execute_bit(&path, mode)?)
}
