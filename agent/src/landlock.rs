//! Landlock: a second fence around the file system, where the kernel has it.

use std::os::fd::{BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use emberd_proto::link::paths;
use landlock::{
    ABI, Access, AccessFs, BitFlags, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope,
};
use rustix::fs::{Mode, OFlags, openat};

/// A kernel with an older version enforces the part that it knows.
const VERSION: ABI = ABI::V6;

/// The rules for a sandbox whose root is `root`, or `None` on a kernel without Landlock.
pub(crate) fn ruleset(root: BorrowedFd, writable: &[String]) -> Result<Option<OwnedFd>> {
    build(root, writable).context("cannot make the Landlock rules")
}

fn build(root: BorrowedFd, writable: &[String]) -> Result<Option<OwnedFd>> {
    let everything = AccessFs::from_all(VERSION);
    let beneath = |path: &str, access: BitFlags<AccessFs>| -> Result<_> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        Ok(PathBeneath::new(openat(root, format!(".{path}"), flags, Mode::empty())?, access))
    };
    let use_devices = AccessFs::WriteFile | AccessFs::Truncate | AccessFs::IoctlDev;
    let mut rules = Ruleset::default()
        .handle_access(everything)?
        .scope(Scope::from_all(VERSION))?
        .create()?
        .add_rule(beneath("/", AccessFs::from_read(VERSION))?)?
        .add_rule(beneath("/dev", use_devices)?)?;
    for folder in paths::SCRATCH.into_iter().chain(writable.iter().map(String::as_str)) {
        rules = rules.add_rule(beneath(folder, everything)?)?;
    }
    Ok(rules.into())
}
